//! The grammar of a reply that may think, call tools and answer.
//!
//! It agrees with the [reader](crate::reading): whatever that takes for a call names a tool that exists and has
//! well-formed arguments, and so can be streamed before it is complete.

use serde_json::Value;
use surefoot_core::Result;

use super::calls::{Calls, ToolShape};
use super::lark::{Rules, either, quoted};
use super::limits;
use crate::dialect::{Channels, Framing, Place, Thinking};

/// What a reply may be.
#[derive(Default)]
pub struct Shape<'a> {
    /// The thinking that it may start with, which is free.
    pub thinking: Option<Thinking>,
    /// What stands around its answer.
    pub framing: Framing,
    /// The JSON Schema of its answer, if that is not free text.
    pub schema: Option<&'a Value>,
    /// The calls that it may make.
    pub tools: Option<ToolShape<'a>>,
}

impl Shape<'_> {
    /// `None` if any text will do. Schemas are checked against the limits first.
    pub fn rules(&self) -> Result<Option<String>> {
        if self.schema.is_none() && self.tools.is_none() {
            return Ok(None);
        }
        let arguments = self.tools.iter().flat_map(|tools| tools.arguments.iter().flatten());
        limits::check(&Vec::from_iter(arguments.map(|&(arguments, _)| arguments).chain(self.schema)))?;
        let mut rules = Rules::new();
        let calls = self.tools.as_ref().map(|tools| tools.add(self.framing, &mut rules)).transpose()?;
        let value = self.schema.map(|schema| rules.json(schema, true)).transpose()?;
        let must_call = self.tools.as_ref().is_some_and(|tools| tools.must_call);
        let is_free = value.is_none() && !must_call;
        let thinking = self.thinking.filter(|it| is_free || it.is_native);
        let value = value.filter(|_| !must_call);
        let mut writer = Writer { rules, thinking, framing: self.framing, calls, value, is_free };
        let start = match self.framing.channels() {
            Some(channels) => writer.messages(channels),
            None => writer.reply(),
        };
        Ok(Some(writer.rules.finish(&start)))
    }
}

/// A mark that may end an answer, and the rule for what then follows.
type Close<'a> = Option<(&'a str, &'a str)>;

struct Writer {
    rules: Rules,
    thinking: Option<Thinking>,
    framing: Framing,
    calls: Option<Calls>,
    /// The rule for the answer, if it may be given and has a schema.
    value: Option<String>,
    /// The answer is any text. Otherwise the reply is held to a value or to calls.
    is_free: bool,
}

impl Writer {
    fn calls_in(&self, place: Place) -> Option<&Calls> {
        self.calls.as_ref().filter(|calls| calls.style.place == place)
    }

    /// A reply that has no channels.
    fn reply(&mut self) -> String {
        let Some(Thinking { marks, has_begun, .. }) = self.thinking else {
            // SentencePiece starts a text with a space.
            return format!("{}{}", if self.is_free { "" } else { "\" \"? " }, self.opening(false, ""));
        };
        let (blanks, open) = (if self.is_free { "" } else { "BLANKS? " }, quoted(marks.open));
        let after = format!("{blanks}{}", self.opening(true, ""));
        let thought = self.thought(marks.close, &after);
        match (has_begun, self.is_free) {
            (true, _) => thought,
            (false, false) => format!("BLANKS? ({open} {thought} | {})", self.opening(false, "")),
            (false, true) => {
                let unthinking = self.opening(false, &format!(" & ~(SPACE {open} REST)"));
                format!("{} {thought} | {unthinking}", self.rules.terminal(format!("LAYOUT {open}")))
            }
        }
    }

    /// A reply that is a series of messages.
    fn messages(&mut self, channels: &Channels) -> String {
        let (message, start, end) = (self.rules.declare(), quoted(channels.start), quoted(channels.end));
        let next = format!("{start} {message}");
        let thought = self.thought(channels.end, &next);
        let mut kinds = vec![format!("{} {thought}", self.rules.frame(channels.thinking))];
        let mut answer = format!("{end} {next}");
        if self.is_free || self.value.is_some() || self.calls_in(Place::Message).is_none() {
            let more = if self.is_free { format!("({next})?") } else { String::new() };
            answer = self.answer(Some((channels.end, &more)), "");
            kinds.push(format!("{} {answer}", self.rules.frame(channels.answer)));
        }
        if let Some(Calls { group, may_call_many, .. }) = self.calls_in(Place::Message) {
            let more = if *may_call_many { format!("({next})?") } else { String::new() };
            kinds.push(format!("{group} ({end} {more})?"));
        }
        self.rules.define(&message, &either(kinds));
        match self.thinking {
            None => answer,
            Some(Thinking { has_begun: true, .. }) => thought,
            Some(_) => format!("{start}? {message}"),
        }
    }

    /// Thinking up to the mark `close`, and then `after`; or up to a call, if that may end it.
    fn thought(&mut self, close: &str, after: &str) -> String {
        let mut ways = vec![format!("{} {after}", self.rules.lazy(format!("ANY {}", quoted(close))))];
        if let Some(calls) = self.calls.clone().filter(|calls| calls.style.ends_thinking) {
            let more = match (calls.may_call_many, self.is_free) {
                (false, _) => String::new(),
                (true, true) => self.unwrapped(""),
                (true, false) => format!("(BLANKS? {})* BLANKS?", calls.group),
            };
            for (mark, rest) in calls.marked.iter().take(1) {
                ways.push(format!("{} {rest} {more}", self.rules.lazy(format!("ANY {}", quoted(mark)))));
            }
        }
        self.rules.rule(either(ways))
    }

    /// What follows any thinking. Free text must also match `but`, which keeps it from starting as other things do.
    fn opening(&mut self, has_thought: bool, but: &str) -> String {
        let (mut ways, mut but) = (vec![], but.to_owned());
        if let Some(wrapper) =
            self.framing.wrapper(has_thought).filter(|_| self.is_free || self.value.is_some())
        {
            let after = if self.is_free { self.unwrapped("") } else { String::new() };
            let (open, answer) = (quoted(wrapper.open), self.answer(Some((wrapper.close, &after)), ""));
            let lead =
                if self.is_free { self.rules.terminal(format!("LAYOUT {open}")) } else { open.clone() };
            ways.push(format!("{lead} {}{answer}", if self.is_free { "" } else { "BLANKS? " }));
            but += &format!(" & ~(SPACE {open} REST)");
        }
        if let Some((start, call)) =
            self.calls.as_ref().and_then(|it| it.alone.as_ref()).filter(|_| self.is_free)
        {
            ways.push(call.clone());
            but += &format!(" & ~(SPACE {start} REST)");
        }
        ways.push(self.unwrapped(&but));
        self.rules.rule(either(ways))
    }

    /// An answer that no mark has opened.
    fn unwrapped(&mut self, but: &str) -> String {
        self.answer(self.framing.close().map(|mark| (mark, "")), but)
    }

    /// The answer, with any calls that stand in it.
    fn answer(&mut self, close: Close, but: &str) -> String {
        let calls = self.calls.clone().filter(|calls| calls.style.place != Place::Message);
        if !self.is_free {
            let end =
                close.map(|(mark, after)| format!("(BLANKS? {} {after})?", quoted(mark))).unwrap_or_default();
            let calls = calls.map(|Calls { group, may_call_many, .. }| match may_call_many {
                // A model that ends its last call with a new line must not have to make another.
                true => format!("{group} (BLANKS? {group})* BLANKS?"),
                false => group,
            });
            return self.rules.rule(format!("{} {end}", either(self.value.clone().into_iter().chain(calls))));
        }
        let (name, mut ways) =
            (self.rules.declare(), vec![self.rules.terminal(format!("/(?s:.+)/{but}")) + "?"]);
        let mut ends = Vec::from_iter(close.map(|(mark, after)| (mark.to_owned(), after.to_owned())));
        if let Some(calls) = calls.filter(|calls| calls.style.place == Place::AmongText) {
            let more = match calls.may_call_many {
                false => String::new(),
                true if but.is_empty() => name.clone(),
                true => self.answer(close, ""),
            };
            ends.extend(calls.marked.into_iter().map(|(mark, rest)| (mark, format!("{rest} {more}"))));
        }
        for (mark, after) in ends {
            ways.push(format!("{} {after}", self.rules.lazy(format!("(ANY {}){but}", quoted(&mark)))));
        }
        self.rules.define(&name, &either(ways));
        name
    }
}
