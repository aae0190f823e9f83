//! Sees to it that no message vanishes in a template.
//!
//! Many templates pass over a role that they do not know, a second system message, or the text beside a call. So a
//! conversation is first rendered with a number in place of each text. If one is missing, the conversation is
//! put another way, and if no way has them all it is refused.

use std::collections::BTreeSet;

use serde_json::json;
use surefoot_core::{Error, ErrorKind, Result};
use surefoot_files::message::quoted;

use super::marks::Reach;
use super::{Call, ChatFormat, Message};
use crate::ChatOptions;

/// Each probe is this and a number of seven digits. No filter changes digits.
const PROBE: &str = "90817";
const PROBE_DIGITS: usize = 7;

/// What becomes of system messages.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Systems {
    AsGiven,
    /// Those at the start become one, and a later one is a user's turn in its place, which keeps the prefix.
    LaterAsTurns,
    /// The same, but joined to a user's turn beside it, for templates that make the roles alternate.
    LaterJoined,
    AllJoined,
}

#[derive(Clone, Copy)]
struct Arrangement {
    systems: Systems,
    /// An assistant's text and each of its calls get a turn of their own.
    splits_calls: bool,
}

impl Arrangement {
    /// From the least change to the most.
    fn all() -> impl Iterator<Item = Self> {
        use Systems::*;
        let with = |splits_calls| {
            [AsGiven, LaterAsTurns, LaterJoined, AllJoined].map(|systems| Self { systems, splits_calls })
        };
        [false, true].into_iter().flat_map(with)
    }

    fn apply(self, messages: Vec<Message>) -> Vec<Message> {
        let (mut arranged, mut follows_system) = (Vec::<Message>::new(), false);
        for mut message in messages {
            let is_system = message.role == "system" && self.systems != Systems::AsGiven;
            let leads =
                self.systems != Systems::AllJoined && arranged.last().is_none_or(|it| it.role == "system");
            if is_system && !leads {
                message.role = "user".into();
            }
            let beside_system = std::mem::replace(&mut follows_system, is_system) || is_system;
            let joins = beside_system && (message.role == "system" || self.systems != Systems::LaterAsTurns);
            match arranged.last_mut() {
                Some(last) if joins && last.role == message.role => {
                    last.content.extend(["\n\n", &message.content])
                }
                _ if self.splits_calls && !message.calls.is_empty() => {
                    let kept = usize::from(message.content.trim().is_empty());
                    let (calls, is_context_only) = (message.calls.split_off(kept), message.is_context_only);
                    let turn = |call| Message {
                        calls: vec![call],
                        is_context_only,
                        ..Message::new("assistant", "")
                    };
                    arranged.push(message);
                    arranged.extend(calls.into_iter().map(turn));
                }
                _ => arranged.push(message),
            }
        }
        arranged
    }
}

/// A conversation of the same shape, with probes for its texts.
struct Probed {
    messages: Vec<Message>,
    options: ChatOptions,
    /// What each probe stands for.
    meanings: Vec<String>,
}

impl Probed {
    fn new(messages: &[Message], options: &ChatOptions) -> Self {
        let mut meanings = vec![];
        let mut probe = |meaning: String| {
            meanings.push(meaning);
            format!("{PROBE}{:0PROBE_DIGITS$}", meanings.len() - 1)
        };
        let mut probed = vec![];
        for (number, message) in (1..).zip(messages) {
            let text = || format!("the text of message {number}, whose role is {}", quoted(&message.role));
            let content = if message.content.trim().is_empty() { String::new() } else { probe(text()) };
            let call = |call: &Call| Call {
                arguments: json!({ "a": probe(format!("a tool call of message {number}")) }).to_string(),
                id: call.id.clone(),
                name: call.name.clone(),
            };
            let (calls, other) = (message.calls.iter().map(call).collect(), message.other.clone());
            probed.push(Message { calls, other, ..Message::new(&message.role, content) });
        }
        let tools = options.tools.as_ref().map(|tools| {
            tools.iter().take(1).map(|_| super::sample::tool(&probe("the tools".into()))).collect()
        });
        let options = ChatOptions { tools, variables: options.variables.clone(), ..*options };
        Self { messages: probed, options, meanings }
    }

    fn first_missing(&self, text: &str) -> Option<&str> {
        let number = |(at, _)| text.get(at + PROBE.len()..)?.get(..PROBE_DIGITS)?.parse::<usize>().ok();
        let found: BTreeSet<_> = text.match_indices(PROBE).filter_map(number).collect();
        (0..self.meanings.len())
            .find(|index| !found.contains(index))
            .map(|index| self.meanings[index].as_str())
    }
}

impl ChatFormat {
    /// The conversation in a form of which the template writes every text, call and tool.
    pub(super) fn without_loss(&self, messages: Vec<Message>, options: &ChatOptions) -> Result<Vec<Message>> {
        let probed = Probed::new(&messages, options);
        let attempt = |messages: &[Message]| {
            let text = self.render(&self.tagged(messages, &probed.options, Reach::Names))?.text;
            probed.first_missing(&text).map_or(Ok(()), |missing| {
                let what = format!("{} cannot write this conversation", self.template.title());
                let fix = "Leave that out, or use a template that writes it.";
                Err(Error::new(ErrorKind::Input, what, format!("it would leave out {missing}"), fix))
            })
        };
        let Err(refusal) = attempt(&probed.messages) else { return Ok(messages) };
        let mut tried = vec![probed.messages.clone()];
        for arrangement in Arrangement::all() {
            let arranged = arrangement.apply(probed.messages.clone());
            if !tried.contains(&arranged) && attempt(&arranged).is_ok() {
                self.has_warned.call_once(|| {
                    let how = match arrangement.systems {
                        Systems::AsGiven => "text and calls get turns of their own",
                        _ => "system messages are joined or written as the user's",
                    };
                    let why = refusal.problem().why();
                    tracing::warn!(
                        "{how}, since the chat template has no place for them as they are ({why})"
                    );
                });
                return Ok(arrangement.apply(messages));
            }
            tried.push(arranged);
        }
        Err(refusal)
    }
}
