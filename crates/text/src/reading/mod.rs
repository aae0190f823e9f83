//! Reads a reply, as its text comes, into thinking, an answer and tool calls, and finds where it stops.
//!
//! Text is held back until its meaning is certain, so the result does not depend on how it was cut into tokens.

mod frame;
mod nesting;
mod stop;
#[cfg(test)]
mod tests;

use crate::dialect::{BLANKS, CallStyle, MOST_BLANKS, Piece, Thinking};
use surefoot_core::Result;

use self::frame::{Found, follow, follow_mark};
pub use self::nesting::Nesting;
pub use self::stop::StopStrings;

/// The tools that a reply may call.
#[derive(Clone, Debug)]
pub struct Callable {
    /// How the model writes a call.
    pub style: CallStyle,
    /// Their names.
    pub names: Vec<String>,
}

/// A call of a tool that a reply makes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// A name for this call that no other has, by which its result refers to it.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// The arguments, as the text of a JSON object.
    pub arguments: String,
    /// Whether the arguments came to their end. They do not if the reply was cut short within them.
    pub is_whole: bool,
}

/// A reply's text, whole and in its parts. Each only ever grows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// All of it with its marks, up to the stop string.
    pub text: String,
    /// The thinking, if the reply has begun to think.
    pub reasoning: Option<String>,
    /// What is neither thinking nor a call, nor the marks and blanks around those.
    pub answer: String,
    /// The calls.
    pub calls: Vec<ToolCall>,
}

/// How much of a [`Reading`] somebody has had.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bookmark {
    text: usize,
    reasoning: usize,
    answer: usize,
    calls: usize,
    /// Of the last of those calls.
    arguments: usize,
}

impl Reading {
    /// All that has come after `bookmark`, which moves to the end. If a call had begun before, it comes first,
    /// with no name and perhaps no more arguments.
    pub fn since(&self, bookmark: &mut Bookmark) -> Self {
        let mut calls = self.calls[bookmark.calls.saturating_sub(1)..].iter();
        let begun = (bookmark.calls > 0).then(|| calls.next()).flatten().map(|call| ToolCall {
            arguments: call.arguments[bookmark.arguments..].into(),
            is_whole: call.is_whole,
            ..ToolCall::default()
        });
        let news = Self {
            text: self.text[bookmark.text..].into(),
            reasoning: self.reasoning.as_ref().map(|reasoning| reasoning[bookmark.reasoning..].into()),
            answer: self.answer[bookmark.answer..].into(),
            calls: begun.into_iter().chain(calls.cloned()).collect(),
        };
        *bookmark = Bookmark {
            text: self.text.len(),
            reasoning: self.reasoning.as_ref().map_or(0, String::len),
            answer: self.answer.len(),
            calls: self.calls.len(),
            arguments: self.calls.last().map_or(0, |call| call.arguments.len()),
        };
        news
    }
}

enum State {
    /// The reply may still turn out to start with this mark, and to think until that one.
    Undecided(&'static str, &'static str),
    Reasoning(&'static str),
    Answer,
    /// What comes before a call's arguments, or may yet turn out to.
    Head,
    Arguments(Nesting),
    Tail,
    Stopped,
}

/// The ways in which a call may be written.
struct Frame {
    callable: Callable,
    head: Vec<Piece>,
    tail: Vec<Piece>,
}

/// Reads one reply, as its text comes.
pub struct Reader {
    state: State,
    /// Text that may yet turn out to be a mark, or the blanks before one.
    held: String,
    /// Whether blanks are layout, as they are after a mark.
    skips_blanks: bool,
    /// `None` once no call can come.
    frame: Option<Frame>,
    stop: StopStrings,
}

/// How much of `text` is certain to come before `mark` and the blanks that lead up to it; and where a whole
/// mark starts.
fn before_mark(text: &str, mark: &str, is_last: bool) -> (usize, Option<usize>) {
    let whole = text.find(mark);
    if whole.is_none() && is_last {
        return (text.len(), None);
    }
    let may_start = |&at: &usize| text.get(at..).is_some_and(|rest| mark.starts_with(rest));
    let partial = || (text.len().saturating_sub(mark.len())..text.len()).find(may_start);
    let end = whole.or_else(partial).unwrap_or(text.len());
    (text[..end].trim_end_matches(BLANKS).len().max(end.saturating_sub(MOST_BLANKS)), whole)
}

impl Reader {
    /// Stop strings apply to the answer alone, but one that is a mark ends the reply at that mark.
    pub fn new(thinking: Option<Thinking>, callable: Option<Callable>, stops: &[String]) -> Result<Self> {
        let frame =
            callable.map(|it| Frame { head: it.style.head(&it.names), tail: it.style.tail(), callable: it });
        let (held, stop) = (String::new(), StopStrings::new(stops)?);
        let mut reader = Self { state: State::Answer, held, skips_blanks: false, frame, stop };
        reader.state = match thinking {
            Some(Thinking { marks, has_begun: true, .. }) => State::Reasoning(marks.close),
            Some(Thinking { marks, has_begun: false, .. }) => State::Undecided(marks.open, marks.close),
            None => reader.after_thinking(),
        };
        reader.skips_blanks = matches!(reader.state, State::Reasoning(_));
        Ok(reader)
    }

    /// The stop string that has ended the reply.
    pub fn stop_string(&self) -> Option<&str> {
        self.stop.found()
    }

    /// Whether the text so far ends within thinking.
    pub fn is_thinking(&self) -> bool {
        matches!(self.state, State::Reasoning(_))
    }

    fn style(&self) -> Option<CallStyle> {
        self.frame.as_ref().map(|frame| frame.callable.style)
    }

    fn after_thinking(&self) -> State {
        if self.style() == Some(CallStyle::Bare) { State::Head } else { State::Answer }
    }

    /// Adds to `reading` all that is now certain; and all the rest too, if this text `is_last`.
    /// Returns whether a stop string has ended the reply.
    pub fn push(&mut self, text: &str, is_last: bool, reading: &mut Reading) -> bool {
        let (mut held, mut done) = (std::mem::take(&mut self.held), 0);
        held += text;
        while !matches!(self.state, State::Stopped) {
            if self.skips_blanks {
                let blanks = held.len() - done - held[done..].trim_start_matches(BLANKS).len();
                reading.text += &held[done..done + blanks];
                done += blanks;
                self.skips_blanks = done == held.len();
            }
            let (used, next) = self.read(&held[done..], is_last, reading);
            done += used;
            let Some(next) = next else { break };
            self.state = next;
        }
        held.drain(..done);
        self.held = held;
        let has_stopped = matches!(self.state, State::Stopped);
        if is_last && !has_stopped {
            self.release_answer(reading);
        }
        has_stopped
    }

    /// Reads what belongs to this state. Returns how many bytes that was, and the next state if it is over.
    fn read(&mut self, held: &str, is_last: bool, reading: &mut Reading) -> (usize, Option<State>) {
        match &mut self.state {
            &mut State::Undecided(open, close) => match follow_mark(held, open) {
                Found::Whole { len, .. } => {
                    self.pass_mark(&held[..len], open, State::Reasoning(close), reading)
                }
                Found::Partly if !is_last => (0, None),
                _ => (0, Some(self.after_thinking())),
            },
            &mut State::Reasoning(close) => {
                let (len, mark) = before_mark(held, close, is_last);
                *reading.reasoning.get_or_insert_default() += &held[..len];
                reading.text += &held[..len];
                let Some(at) = mark else { return (len, None) };
                let end = at + close.len();
                (end, self.pass_mark(&held[len..end], close, self.after_thinking(), reading).1)
            }
            State::Answer => {
                let (len, mark) = match self.style() {
                    Some(style) => before_mark(held, style.open(), is_last),
                    None => (held.len(), None),
                };
                let has_stopped = self.answer(&held[..len], reading);
                (len, has_stopped.then_some(State::Stopped).or(mark.map(|_| State::Head)))
            }
            State::Head => self.read_head(held, is_last, reading),
            State::Arguments(nesting) => {
                let end =
                    held.bytes().position(|byte| nesting.pass(byte) && byte == b'}' && nesting.depth == 0);
                let text = &held[..end.map_or(held.len(), |end| end + 1)];
                reading.text += text;
                if let Some(call) = reading.calls.last_mut() {
                    call.arguments += text;
                    call.is_whole = end.is_some();
                }
                (text.len(), end.map(|_| State::Tail))
            }
            State::Tail => self.read_tail(held, is_last, reading),
            State::Stopped => (0, None),
        }
    }

    fn read_head(&mut self, held: &str, is_last: bool, reading: &mut Reading) -> (usize, Option<State>) {
        let Some(Frame { callable, head, .. }) = &self.frame else { return (0, Some(State::Answer)) };
        let (style, open) = (callable.style, callable.style.open());
        let opened = if let Found::Whole { len, .. } = follow_mark(held, open) { Some(len) } else { None };
        if opened.is_some() && self.stop.ends_at_mark(open) {
            self.release_answer(reading);
            return (0, Some(State::Stopped));
        }
        let (len, next) = match (follow(held, head), opened) {
            (Found::Whole { len, choices }, _) => {
                let name = callable.names[choices[CallStyle::NAME_PIECE]].clone();
                reading.calls.push(ToolCall { name, ..ToolCall::default() });
                (len, State::Arguments(Nesting::default()))
            }
            (Found::Partly, _) if !is_last => return (0, None),
            // A call that is cut off before its arguments is no part of the answer.
            (Found::Partly, Some(_)) => (held.len(), State::Answer),
            (_, Some(len)) if style == CallStyle::Tagged => {
                let has_stopped = self.answer(&held[..len], reading);
                return (len, Some(if has_stopped { State::Stopped } else { State::Answer }));
            }
            _ => {
                self.frame = None;
                return (0, Some(State::Answer));
            }
        };
        self.release_answer(reading);
        self.pass_mark(&held[..len], open, next, reading)
    }

    fn read_tail(&mut self, held: &str, is_last: bool, reading: &mut Reading) -> (usize, Option<State>) {
        let Some(Frame { callable, tail, .. }) = &self.frame else { return (0, Some(State::Answer)) };
        let (len, close) = match follow(held, tail) {
            Found::Whole { len, .. } => (len, callable.style.close()),
            Found::Partly if is_last => (held.len(), None),
            Found::Partly => return (0, None),
            Found::No => (0, None),
        };
        self.frame.take_if(|frame| frame.callable.style == CallStyle::Bare);
        self.pass_mark(&held[..len], close.unwrap_or_default(), State::Answer, reading)
    }

    /// Moves past `layout`, which ends with `mark` if it has that.
    fn pass_mark(
        &mut self,
        layout: &str,
        mark: &str,
        next: State,
        reading: &mut Reading,
    ) -> (usize, Option<State>) {
        let stopped = layout.strip_suffix(mark).filter(|_| self.stop.ends_at_mark(mark));
        reading.text += stopped.unwrap_or(layout);
        self.skips_blanks = true;
        (layout.len(), Some(if stopped.is_some() { State::Stopped } else { next }))
    }

    /// Returns whether that brought a stop string.
    fn answer(&mut self, text: &str, reading: &mut Reading) -> bool {
        let from = reading.answer.len();
        let has_stopped = self.stop.push(text, &mut reading.answer);
        reading.text += &reading.answer[from..];
        has_stopped
    }

    /// The answer ends or pauses here, so what might have started a stop string does not.
    fn release_answer(&mut self, reading: &mut Reading) {
        let from = reading.answer.len();
        self.stop.finish(&mut reading.answer);
        reading.text += &reading.answer[from..];
    }
}
