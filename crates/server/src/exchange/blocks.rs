//! A reply as a list of blocks that open, grow and close one after another, as agents' APIs have it.

use surefoot::{Event, FinishReason, Reply};

#[derive(Clone, PartialEq)]
pub enum Kind {
    Thinking,
    Text,
    Call { id: String, name: String },
}

pub struct Block {
    pub kind: Kind,
    /// Of a call, its arguments.
    pub text: String,
    /// The reply was not cut short within it.
    pub is_whole: bool,
}

/// What has happened to the block in this place.
pub enum Change {
    Open(usize),
    More(usize, String),
    Close(usize),
}

#[derive(Default)]
pub struct Blocks {
    pub all: Vec<Block>,
}

impl Blocks {
    /// Those of a reply that has ended.
    pub fn of(reply: &Reply) -> Self {
        let texts = [(Kind::Thinking, reply.reasoning().unwrap_or_default()), (Kind::Text, reply.answer())];
        let calls = reply.tool_calls().iter();
        let calls = calls.map(|it| (Kind::Call { id: it.id.clone(), name: it.name.clone() }, &*it.arguments));
        let parts = texts.into_iter().filter(|(_, text)| !text.is_empty()).chain(calls);
        let all = parts.map(|(kind, text)| Block { kind, text: text.into(), is_whole: true }).collect();
        let mut blocks = Self { all };
        blocks.end(reply, &mut vec![]);
        blocks
    }

    /// Takes in a step's `events`, and the reply if it has come to its `end`.
    pub fn update(&mut self, events: Vec<Event>, end: Option<&Reply>) -> Vec<Change> {
        let mut changes = vec![];
        for event in events {
            let (kind, text) = match event {
                Event::Reasoning(text) => (Kind::Thinking, Some(text)),
                Event::Answer(text) => (Kind::Text, Some(text)),
                Event::ToolCall { id, name, .. } => (Kind::Call { id, name }, None),
                // They follow their call with no other text between.
                Event::ToolArguments { text, .. } => {
                    self.extend(Some(text), &mut changes);
                    continue;
                }
                _ => continue,
            };
            if self.all.last().is_none_or(|last| last.kind != kind) {
                changes.extend(self.all.len().checked_sub(1).map(Change::Close));
                self.open(kind, &mut changes);
            }
            self.extend(text, &mut changes);
        }
        end.inspect(|reply| self.end(reply, &mut changes));
        changes
    }

    fn open(&mut self, kind: Kind, changes: &mut Vec<Change>) {
        changes.push(Change::Open(self.all.len()));
        self.all.push(Block { kind, text: String::new(), is_whole: true });
    }

    fn extend(&mut self, text: Option<String>, changes: &mut Vec<Change>) {
        if let (Some(text), Some(last)) = (text, self.all.last_mut()) {
            last.text += &text;
            changes.push(Change::More(self.all.len() - 1, text));
        }
    }

    /// A reply with nothing in it has an empty text, since clients read the first block without looking.
    fn end(&mut self, reply: &Reply, changes: &mut Vec<Change>) {
        if self.all.is_empty() {
            self.open(Kind::Text, changes);
        }
        let last = self.all.len() - 1;
        self.all[last].is_whole = match self.all[last].kind {
            Kind::Call { .. } => reply.tool_calls().last().is_some_and(|call| call.is_whole),
            _ => reply.finish_reason() == FinishReason::Stop,
        };
        changes.push(Change::Close(last));
    }
}
