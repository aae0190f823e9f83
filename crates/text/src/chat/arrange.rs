//! Puts a conversation in a form of which its template writes every message, in its place.
//!
//! Many templates pass over a second system message or the text beside a call, or insist that roles alternate. Each
//! change here answers one such [habit](Habits), and depends only on a turn and its neighbour.

use std::cell::Cell;

use surefoot_core::Result;

use super::probe::Habits;
use super::{ChatFormat, Message, described, exchanges};
use crate::ChatOptions;

/// Between two texts that become one turn.
const GAP: &str = "\n\n";
/// The assistant's turn between a tool's result and a user's text, for templates that demand one.
const ACKNOWLEDGEMENT: &str = "Understood.";

struct Arranger<'a> {
    habits: Habits<'a>,
    /// The first change that a user might not expect.
    change: Cell<Option<&'static str>>,
}

impl Arranger<'_> {
    fn note(&self, change: &'static str) {
        self.change.set(self.change.get().or(Some(change)));
    }

    /// Whether the template can write the shape `good` and not `bad`.
    fn prefers(&self, good: &str, bad: &str) -> bool {
        !self.habits.keeps(bad) && self.habits.keeps(good)
    }

    /// Those at the start become one if they must. A later one becomes a user's turn in its place, which keeps
    /// the prefix.
    fn place_systems(&self, messages: Vec<Message>) -> Vec<Message> {
        let leading = messages.iter().take_while(|it| it.role == "system").count();
        let is_readable = self.habits.keeps("u");
        let mut placed = Vec::<Message>::with_capacity(messages.len());
        for (index, mut message) in messages.into_iter().enumerate() {
            let is_system = message.role == "system";
            let joins = match index {
                0 => false,
                _ if !self.habits.has_system => index < leading || index == leading && message.role == "user",
                _ => index < leading && is_readable && !self.habits.keeps_second_system(),
            };
            let moves = match index < leading {
                true => !self.habits.has_system,
                false => is_system && is_readable && !self.habits.keeps_later_systems(),
            };
            if joins || moves {
                self.note("system messages are joined or written as the user's");
            }
            if moves {
                message.role = "user".into();
            }
            match placed.last_mut() {
                Some(last) if joins => last.join(GAP, message),
                _ => placed.push(message),
            }
        }
        placed
    }

    fn alternate(&self, messages: Vec<Message>) -> Vec<Message> {
        let mut turns = Vec::<Message>::with_capacity(messages.len());
        for message in messages {
            let is_empty = message.is_blank() && message.calls.is_empty() && message.thought.is_none();
            if message.role == "assistant" && is_empty && self.prefers("uau", "ueu") {
                continue;
            }
            let Some(last) = turns.last_mut() else {
                turns.push(message);
                continue;
            };
            let (joins, needs_answer) = match (last.role.as_str(), message.role.as_str()) {
                ("user", "user") => (self.prefers("uau", "uuauu"), false),
                ("tool", "user") => (false, self.prefers("ucrau", "ucru")),
                ("assistant", "user") if !last.calls.is_empty() => (false, self.prefers("ucau", "ucu")),
                ("assistant", "assistant")
                    if last.calls.is_empty() && last.is_context_only == message.is_context_only =>
                {
                    let (good, bad) =
                        if message.calls.is_empty() { ("uau", "uaau") } else { ("ucra", "uacra") };
                    // Gemma 4's ends a turn after a text, and starts none before the call that follows.
                    let inserts = || self.prefers("ucr", "utr") && self.habits.call_lead().is_some();
                    (self.prefers(good, bad) || !message.calls.is_empty() && inserts(), false)
                }
                _ => (false, false),
            };
            if joins {
                self.note("turns of the same role are joined");
                last.join(GAP, message);
                continue;
            }
            if needs_answer {
                self.note("a short turn of the assistant's stands between a tool's result and a user's text");
                turns.push(Message::new("assistant", ACKNOWLEDGEMENT).context_only());
            }
            turns.push(message);
        }
        turns
    }

    /// Finds a place for the text beside calls, and gives each call a turn with its result if it must have one.
    fn place_calls(&self, messages: Vec<Message>) -> Vec<Message> {
        let (mut turns, mut rest) = (Vec::with_capacity(messages.len()), messages.into_iter().peekable());
        while let Some(mut message) = rest.next() {
            let blank = |it: &Message| Message {
                number: it.number,
                is_context_only: it.is_context_only,
                ..Message::new("assistant", "")
            };
            if !message.calls.is_empty() && !message.is_blank() {
                if self.prefers("ucr", "utr") {
                    message.call_lead = self.habits.call_lead();
                    if message.call_lead.is_none() {
                        self.note("text and calls get turns of their own");
                        let calls = Message { calls: std::mem::take(&mut message.calls), ..blank(&message) };
                        turns.push(std::mem::replace(&mut message, calls));
                    }
                } else if self.prefers("utr", "ubr") && !message.has_images() {
                    // gpt-oss's has one place for both, and writes either as thinking.
                    message.make_text_thinking(GAP);
                }
            }
            if message.calls.len() < 2 || !self.prefers("ucr", "udrr") {
                turns.push(message);
                continue;
            }
            self.note("each call gets a turn of its own");
            let (others, blank) = (message.calls.split_off(1), blank(&message));
            let others = others.into_iter().map(|call| Message { calls: vec![call], ..blank.clone() });
            for turn in [message].into_iter().chain(others) {
                let result = rest.next_if(|next| exchanges::answers(next, &turn.calls[0]));
                turns.extend([turn].into_iter().chain(result));
            }
        }
        turns
    }
}

impl ChatFormat {
    /// The conversation in a form of which the template writes every text, call and tool.
    pub(super) fn without_loss(&self, messages: Vec<Message>, options: &ChatOptions) -> Result<Vec<Message>> {
        let has_tools = options.own_tools().is_some();
        let habits = Habits { format: self, has_tools, has_system: false };
        let has_calls = messages.iter().any(|it| !it.calls.is_empty() || it.role == "tool");
        let mut messages = exchanges::paired(messages, || !habits.keeps("ulr") && habits.keeps("ucr"));
        if options.describes_tools {
            messages = described::conversation(messages, options.tools.as_deref().unwrap_or_default());
        } else if let Some(style) = self.call_style.filter(|_| has_calls && !habits.keeps("uc")) {
            messages.iter_mut().for_each(|message| described::write_calls(message, style));
            if !habits.keeps("uar") {
                messages = described::conversation(messages, &[]);
            }
        }

        let attempt = |has_system, messages| {
            let arranger = Arranger { habits: Habits { has_system, ..habits }, change: Cell::default() };
            let arranged = arranger.place_calls(arranger.alternate(arranger.place_systems(messages)));
            self.check_whole(&arranged, options)?;
            if let Some(change) = arranger.change.get() {
                let warn =
                    || tracing::warn!("{change}, since the chat template has no place for them as they are");
                self.has_warned.call_once(warn);
            }
            Ok(arranged)
        };
        // Mistral Nemo's writes a system message only before a user's last turn, and so not before a result.
        let shapes = if has_tools || has_calls { &["u", "ucr"][..] } else { &["u"] };
        let keeps = |shape: &&str| Habits { has_system: true, ..habits }.keeps(shape) || !habits.keeps(shape);
        if messages.first().is_some_and(|it| it.role == "system") && shapes.iter().all(keeps) {
            return attempt(true, messages.clone())
                .or_else(|refusal| attempt(false, messages).map_err(|_: surefoot_core::Error| refusal));
        }
        attempt(false, messages)
    }
}
