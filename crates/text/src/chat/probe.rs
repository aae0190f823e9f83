//! Finds out what a template does with a conversation, by rendering its shape with a number in place of each text.
//!
//! The shapes of a few turns give the template's *habits*. A conversation is arranged by those alone, never by what
//! else is in it, so its start is written in the same way however long it grows.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use serde_json::{Value, json};
use surefoot_core::{Error, ErrorKind, Result};
use surefoot_files::message::quoted;

use super::effort::ThinkingControls;
use super::marks::Reach;
use super::message::Thought;
use super::thought::ThoughtForm;
use super::{Call, ChatFormat, Message};
use crate::ChatOptions;

/// Each probe is this and a number of seven digits. No filter changes digits.
const PROBE: &str = "90817";
const PROBE_DIGITS: usize = 7;
/// The name of the tool that every shape calls.
const TOOL: &str = "sounding";

pub(super) fn probe(number: usize) -> String {
    format!("{PROBE}{number:0PROBE_DIGITS$}")
}

/// A tool that any template can write.
pub(super) fn tool(description: &str, parameters: Value) -> Value {
    json!({ "type": "function", "function": { "name": TOOL, "description": description, "parameters": parameters } })
}

pub(super) fn simple_tool(description: &str) -> Value {
    let properties = json!({ "a": { "type": "string", "description": "Any." } });
    tool(description, json!({ "type": "object", "properties": properties, "required": ["a"] }))
}

/// What is known of a template so far. Each part is probed when it is first needed.
#[derive(Default)]
pub(super) struct Findings {
    /// By the shape, and whether there are tools.
    shapes: Mutex<HashMap<(String, bool), Arc<Written>>>,
    pub thought_form: OnceLock<ThoughtForm>,
    pub controls: OnceLock<ThinkingControls>,
    pub writes_schemas_whole: OnceLock<bool>,
    pub hides_keywords: OnceLock<bool>,
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub image_layout: OnceLock<Option<super::images::ImageLayout>>,
}

/// A conversation with probes for its texts. Number 0 stands for the tools, and the others count up.
struct Probed {
    messages: Vec<Message>,
    options: ChatOptions,
    /// For each probe but the first, its message's place, and whether it stands for a call.
    meanings: Vec<(usize, bool)>,
}

impl Probed {
    fn new(messages: &[Message], options: &ChatOptions) -> Self {
        let mut meanings = vec![];
        let mut next = |meaning| {
            meanings.push(meaning);
            probe(meanings.len())
        };
        let mut probed = vec![];
        for (place, message) in messages.iter().enumerate() {
            let content = if message.is_blank() { String::new() } else { next((place, false)) };
            let call = |call: &Call| Call {
                arguments: json!({ "a": next((place, true)) }).to_string(),
                id: call.id.clone(),
                name: call.name.clone(),
            };
            probed.push(Message {
                calls: message.calls.iter().map(call).collect(),
                other: message.other.clone(),
                thought: message.thought.as_ref().map(|it| Thought {
                    text: "Hm.".into(),
                    gap: "".into(),
                    ..*it
                }),
                call_lead: message.call_lead.clone(),
                ..Message::new(&message.role, content)
            });
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            if let Some(turn) = probed.last_mut() {
                turn.images.clone_from(&message.images);
                turn.embed_images(usize::MAX);
            }
        }
        let mut tool = simple_tool(&probe(0));
        tool["function"]["name"] = format!("t{}", probe(0)).into();
        let tools = options.own_tools().map(|tools| Vec::from_iter(tools.first().map(|_| tool)));
        let options = ChatOptions { tools, variables: options.variables.clone(), ..*options };
        Self { messages: probed, options, meanings }
    }

    fn write(&self, format: &ChatFormat) -> Result<Written> {
        let text = format.render(&format.tagged(&self.messages, &self.options, Reach::Names))?.text;
        let mut places = BTreeMap::<usize, Vec<usize>>::new();
        for (at, _) in text.match_indices(PROBE) {
            let number = text[at + PROBE.len()..].get(..PROBE_DIGITS).and_then(|digits| digits.parse().ok());
            number.inspect(|&number| places.entry(number).or_default().push(at));
        }
        let first = usize::from(self.options.tools.as_ref().is_none_or(Vec::is_empty));
        let missing = (first..=self.meanings.len()).find(|number| !places.contains_key(number));
        // The tools, and a system message at the start, may stand anywhere.
        let skipped = usize::from(self.messages.first().is_some_and(|it| it.role == "system"));
        let is_in_order = places.range(1 + skipped..).map(|(_, all)| all[0]).is_sorted();
        Ok(Written { is_kept: missing.is_none() && is_in_order, text, places, missing })
    }
}

/// What a template made of a [`Probed`]. All is empty if it refused.
#[derive(Default)]
struct Written {
    text: String,
    /// The offsets of each probe.
    places: BTreeMap<usize, Vec<usize>>,
    missing: Option<usize>,
    /// It has every probe, in their order.
    is_kept: bool,
}

impl Written {
    fn before(&self, number: usize) -> Option<&str> {
        self.places.get(&number).map(|all| &self.text[..all[0]])
    }
}

/// The conversation that has a turn for each letter of `shape`.
///
/// `s`, `u`, `a` and `r` are a system message, a user's text, an assistant's text and a result. The others are the
/// assistant's too: `e` is empty, `c` a call, `l` a call with a long id, `d` two calls, `t` text and a call, and `b`
/// both thinking and text beside a call.
fn conversation(shape: &str) -> Vec<Message> {
    let (mut unanswered, mut calls) = (VecDeque::new(), 0);
    let turn = |letter| {
        let role = match letter {
            's' => "system",
            'u' => "user",
            'r' => "tool",
            _ => "assistant",
        };
        let mut turn = Message::new(role, if "ecld".contains(letter) { "" } else { "?" });
        for _ in 0..usize::from("cldtb".contains(letter)) + usize::from(letter == 'd') {
            calls += 1;
            let id = if letter == 'l' { format!("call_{calls:024}") } else { format!("call{calls:05}") };
            turn.calls.push(Call::new(&id, TOOL, ""));
            unanswered.push_back(id);
        }
        if letter == 'r' {
            turn.other
                .insert("tool_call_id".into(), unanswered.pop_front().unwrap_or("call00000".into()).into());
            turn.other.insert("name".into(), TOOL.into());
        }
        turn.with_reasoning(if letter == 'b' { "?" } else { "" })
    };
    shape.chars().map(turn).collect()
}

/// Answers questions about a template, for conversations that start in one way.
#[derive(Clone, Copy)]
pub(super) struct Habits<'a> {
    pub format: &'a ChatFormat,
    pub has_tools: bool,
    /// Every shape comes after a system message.
    pub has_system: bool,
}

impl Habits<'_> {
    fn written(&self, shape: &str) -> Arc<Written> {
        let shape = if self.has_system { format!("s{shape}") } else { shape.into() };
        let mut shapes = self.format.findings.shapes.lock().unwrap_or_else(PoisonError::into_inner);
        let write = |(shape, has_tools): &(String, bool)| {
            let options =
                ChatOptions { tools: has_tools.then(|| vec![Value::Null]), ..ChatOptions::default() };
            Arc::new(Probed::new(&conversation(shape), &options).write(self.format).unwrap_or_default())
        };
        Arc::clone(shapes.entry((shape, self.has_tools)).or_insert_with_key(write))
    }

    /// Whether it writes all of a [`conversation`] of this shape, in order.
    pub fn keeps(&self, shape: &str) -> bool {
        self.written(shape).is_kept
    }

    /// Whether a system message in mid-conversation stays in its place, changes nothing before it, and does not
    /// bring the tools again.
    pub fn keeps_later_systems(&self) -> bool {
        let [without, with] = ["uau", "uasu"].map(|shape| self.written(shape));
        let answer = 2 + usize::from(self.has_system);
        let tools = |written: &Written| written.places.get(&0).map(Vec::len);
        with.is_kept
            && self.keeps("usaus")
            && (!self.has_tools || !self.keeps("ucr") || self.keeps("uscrs"))
            && with.before(answer) == without.before(answer)
            && tools(&with) == tools(&without)
    }

    /// Llama 3's takes whatever follows the first system message for the user's turn.
    pub fn keeps_second_system(&self) -> bool {
        self.keeps("su") && self.keeps_later_systems() && self.written("su").text != self.written("uu").text
    }

    /// What it writes from the place where an assistant's text would start to the name in a call, if that is a mark
    /// before which text can stand.
    pub fn call_lead(&self) -> Option<String> {
        let [text, call] = ["ua", "uc"].map(|shape| self.written(shape));
        let start = text.before(2 + usize::from(self.has_system))?;
        let (lead, _) = call.text.strip_prefix(start)?.split_once(TOOL)?;
        lead.starts_with(['<', '[']).then(|| lead.to_owned())
    }
}

impl ChatFormat {
    /// Refuses a conversation of which the template would not write every text, call and tool.
    pub(super) fn check_whole(&self, messages: &[Message], options: &ChatOptions) -> Result<()> {
        let probed = Probed::new(messages, options);
        let Some(missing) = probed.write(self)?.missing else { return Ok(()) };
        let meaning = missing.checked_sub(1).map(|index| probed.meanings[index]);
        let missing = match meaning.map(|(place, is_call)| (&messages[place], is_call)) {
            None => "the tools".to_owned(),
            Some((it, true)) => format!("a tool call of message {}", it.number),
            Some((it, false)) => {
                format!("the text of message {}, whose role is {}", it.number, quoted(&it.role))
            }
        };
        let what = format!("{} cannot write this conversation", self.template.title());
        let fix = "Leave that out, or use a template that writes it.";
        Err(Error::new(ErrorKind::Input, what, format!("it would leave out {missing}"), fix))
    }

    /// Whether the template shows the model its tools and writes calls and results, in whatever way.
    pub fn writes_tools(&self) -> bool {
        Habits { format: self, has_tools: true, has_system: false }.keeps("ucr")
    }
}
