//! Splits a reply into thinking, content and tool calls, as its text comes.

use surefoot_engine::Thinking;

use super::dialect::{CallStyle, THINK_CLOSE, THINK_OPEN};
use crate::http::body::Nesting;

/// No text is empty.
#[derive(Debug, PartialEq, Eq)]
pub enum Part<'a> {
    Reasoning(&'a str),
    Content(&'a str),
    /// A call of this tool begins.
    Call(&'a str),
    /// More of the latest call's JSON.
    Arguments(&'a str),
}

enum State {
    /// The reply may still turn out to start with thinking.
    Undecided,
    Reasoning,
    Content,
    Arguments(Nesting),
    /// Between a call's arguments and its end.
    Tail,
}

pub struct Splitter {
    state: State,
    /// Text that may yet turn out to be a marker, or the blanks before one.
    held: String,
    /// Whether blanks are dropped, as they are after a marker.
    skips_blanks: bool,
    /// Each tool's name, with what a call of it starts with. Empty once no call can come.
    heads: Vec<(String, String)>,
    style: CallStyle,
}

/// Where `marker` first starts in `text`, or may start if more text comes; and whether it is whole.
fn find(text: &str, marker: &str) -> Option<(usize, bool)> {
    let tail = text.ceil_char_boundary(text.len().saturating_sub(marker.len()));
    let partial =
        || text[tail..].char_indices().map(|(at, _)| tail + at).find(|&at| marker.starts_with(&text[at..]));
    text.find(marker).map(|at| (at, true)).or_else(|| partial().map(|at| (at, false)))
}

impl Splitter {
    pub fn new<'a>(
        thinking: Option<Thinking>,
        tools: Option<(impl Iterator<Item = &'a str>, CallStyle)>,
    ) -> Self {
        let state = match thinking {
            Some(Thinking { open: Some(_), .. }) => State::Undecided,
            Some(Thinking { open: None, .. }) => State::Reasoning,
            None => State::Content,
        };
        let (names, style) = tools.unzip();
        let style = style.unwrap_or(CallStyle::Tagged);
        let heads = names.into_iter().flatten().map(|name| (name.to_owned(), style.head(name))).collect();
        Self { skips_blanks: matches!(state, State::Reasoning), state, held: String::new(), heads, style }
    }

    /// Whether the text so far stops short of the end of a call's arguments.
    pub fn is_within_call(&self) -> bool {
        matches!(self.state, State::Arguments(_))
    }

    /// Gives `emit` all that is now certain; and all the rest too, if this text `is_last`.
    pub fn push(&mut self, text: &str, is_last: bool, emit: &mut impl FnMut(Part<'_>)) {
        self.held += text;
        loop {
            if self.skips_blanks {
                self.held.drain(..self.held.len() - self.held.trim_start().len());
                self.skips_blanks = self.held.is_empty();
            }
            let (used, next) = self.read(is_last, emit);
            self.held.drain(..used);
            let Some(next) = next else { return };
            // Content that follows no marker is passed on exactly.
            self.skips_blanks = !matches!((&self.state, &next), (State::Undecided, State::Content));
            self.state = next;
        }
    }

    /// Reads what belongs to this state. Returns how many bytes that was, and the next state if it is over.
    fn read(&mut self, is_last: bool, emit: &mut impl FnMut(Part<'_>)) -> (usize, Option<State>) {
        let held = self.held.as_str();
        // The text before a marker, or before what may become one, less the blanks that would lead up to it.
        let before = |found: Option<(usize, bool)>| match found {
            Some((at, true)) => held[..at].trim_end(),
            _ if is_last => held,
            _ => held[..found.map_or(held.len(), |(at, _)| at)].trim_end(),
        };
        match &mut self.state {
            State::Undecided => match held.trim_start() {
                text if text.starts_with(THINK_OPEN) => {
                    (held.len() - text.len() + THINK_OPEN.len(), Some(State::Reasoning))
                }
                text if THINK_OPEN.starts_with(text) && !is_last => (0, None),
                _ => (0, Some(State::Content)),
            },
            State::Reasoning => {
                let found = find(held, THINK_CLOSE);
                let text = before(found);
                if !text.is_empty() {
                    emit(Part::Reasoning(text));
                }
                match found {
                    Some((at, true)) => (at + THINK_CLOSE.len(), Some(State::Content)),
                    _ => (text.len(), None),
                }
            }
            State::Content => {
                let start = held.len() - held.trim_start().len();
                let found = self.heads.iter().filter_map(|tool| Some((find(held, &tool.1)?, tool)));
                let found = found.filter(|((at, _), _)| self.style == CallStyle::Tagged || *at == start);
                let found = found.min_by_key(|&((at, is_whole), _)| (at, !is_whole));
                let text = if self.heads.is_empty() { held } else { before(found.map(|(place, _)| place)) };
                if !text.is_empty() {
                    emit(Part::Content(text));
                }
                if let Some(((at, true), (name, head))) = found {
                    emit(Part::Call(name));
                    return (at + head.len(), Some(State::Arguments(Nesting::default())));
                }
                if self.style != CallStyle::Tagged && !text.is_empty() {
                    self.heads.clear();
                }
                (text.len(), None)
            }
            State::Arguments(nesting) => {
                let end =
                    held.bytes().position(|byte| nesting.pass(byte) && byte == b'}' && nesting.depth == 0);
                let text = &held[..end.map_or(held.len(), |end| end + 1)];
                if !text.is_empty() {
                    emit(Part::Arguments(text));
                }
                (text.len(), end.map(|_| State::Tail))
            }
            State::Tail => match held.find(self.style.tail()) {
                Some(at) => (at + self.style.tail().len(), Some(State::Content)),
                None => (0, None),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAY_THINK: Option<Thinking> = Some(Thinking { open: Some(0), close: 1 });
    const THINKS: Option<Thinking> = Some(Thinking { open: None, close: 1 });

    /// The parts of `text`, joined up and marked, which must be the same in pieces of any size.
    fn split(thinking: Option<Thinking>, style: Option<CallStyle>, text: &str) -> String {
        let in_pieces = |size: usize| {
            let mut splitter = Splitter::new(thinking, style.map(|style| (["f", "fg"].into_iter(), style)));
            let (mut shown, mut latest) = (String::new(), "");
            let mut emit = |part: Part<'_>| {
                let (mark, text) = match part {
                    Part::Reasoning(text) => ("«thought»", text),
                    Part::Content(text) => ("«said»", text),
                    Part::Call(name) => ("«call»", name),
                    Part::Arguments(text) => ("«with»", text),
                };
                assert!(!text.is_empty());
                shown += if std::mem::replace(&mut latest, mark) == mark { "" } else { mark };
                shown += text;
            };
            for piece in text.chars().collect::<Vec<_>>().chunks(size) {
                splitter.push(&String::from_iter(piece), false, &mut emit);
            }
            splitter.push("", true, &mut emit);
            shown
        };
        (2..=text.len()).for_each(|size| assert_eq!(in_pieces(size), in_pieces(1), "in pieces of {size}"));
        in_pieces(1)
    }

    #[test]
    fn thinking_is_set_apart_only_at_the_start() {
        assert_eq!(
            split(MAY_THINK, None, "<think>\nné <b\n\n c\n</think>\n\nOui. \n"),
            "«thought»né <b\n\n c«said»Oui. \n"
        );
        assert_eq!(split(THINKS, None, "\nHm.</think>a</think>"), "«thought»Hm.«said»a</think>");
        assert_eq!(split(MAY_THINK, None, "<think>\n\n</think>\n\nNo."), "«said»No.");
        assert_eq!(split(MAY_THINK, None, "<think>Cut sho</thi"), "«thought»Cut sho</thi");
        for text in [" <thin", "\n <b>a <think>b</think>"] {
            assert_eq!(split(MAY_THINK, None, text), format!("«said»{text}"));
        }
        assert_eq!(split(None, None, "<think>a</think> "), "«said»<think>a</think> ");
    }

    #[test]
    fn tagged_calls_come_among_text_and_may_quote_their_own_marks() {
        let call = |name, arguments| {
            format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
        };
        let awkward = r#"{"a": ["}\"\\", {"é": "</tool_call>"}]}"#;
        let text = format!("<think>Both.</think>\n1 < 2.\n{}\n{}\n", call("fg", awkward), call("f", "{}"));
        assert_eq!(
            split(MAY_THINK, Some(CallStyle::Tagged), &text),
            format!("«thought»Both.«said»1 < 2.«call»fg«with»{awkward}«call»f«with»{{}}")
        );
        for text in [call("h", "{}"), "a <tool_call>\n{\"name\": \"f".into()] {
            assert_eq!(split(None, Some(CallStyle::Tagged), &text), format!("«said»{text}"));
        }
    }

    #[test]
    fn a_bare_call_is_the_whole_reply() {
        let (style, call) = (Some(CallStyle::Bare(None)), r#"{"name": "f", "parameters": {"a": {}}}"#);
        assert_eq!(split(None, style, &format!("\n{call}")), r#"«call»f«with»{"a": {}}"#);
        for text in [format!("Write {call} to call."), r#"{"name": "fox"}"#.into()] {
            assert_eq!(split(None, style, &text), format!("«said»{text}"));
        }
    }
}
