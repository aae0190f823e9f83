//! Reads a reply, as its text comes, into thinking, an answer and tool calls, and finds where it stops.
//!
//! Text is held back until its meaning is certain, so the result does not depend on how it was cut into tokens.

mod calls;
mod literal;
mod nesting;
mod pairs;
mod parts;
pub(crate) mod schema;
mod stop;
#[cfg(test)]
pub(crate) mod tests;

use surefoot_core::Result;

pub use self::calls::Callable;
use self::calls::{CallReader, Frames};
use self::literal::Progress;
pub use self::nesting::Nesting;
pub use self::parts::{Bookmark, Reading, ToolCall};
pub use self::stop::StopStrings;
use crate::dialect::{BLANKS, Channels, Found, Frame, Framing, MOST_BLANKS, Place, Thinking, follow_mark};

/// What comes between the texts of two messages of one kind.
const BETWEEN_MESSAGES: &str = "\n\n";

enum State {
    /// The reply may still turn out to start with this mark, and so to think.
    Undecided(&'static str),
    Reasoning,
    /// Before the answer, which may start with a mark.
    Opening {
        has_thought: bool,
    },
    /// Before the text of a message.
    Header,
    Answer,
    /// Within a string of an answer that is JSON, where nothing is a mark.
    Quoted(Nesting),
    /// What comes before a call's arguments, or may yet turn out to.
    Head,
    Arguments(CallReader),
    Tail,
    Stopped,
}

/// How many bytes a state has read, and the next state if it is over.
type Step = (usize, Option<State>);

/// Reads one reply, as its text comes.
pub struct Reader {
    state: State,
    /// Text that may yet turn out to be a mark, or the blanks before one.
    held: String,
    /// Whether blanks are layout, as they are after a mark.
    skips_blanks: bool,
    /// A message has begun, and has no text yet.
    is_new_message: bool,
    is_json: bool,
    framing: Framing,
    /// The marks that end the thinking and the answer.
    thinking_close: Option<&'static str>,
    answer_close: Option<&'static str>,
    /// `None` once no call can come.
    callable: Option<Callable>,
    /// With channels, the headers of thinking, of the answer and of a call.
    headers: Vec<Frame>,
    stop: StopStrings,
}

/// How much of `text` is certain to come before any of `marks` and the blanks that lead up to it; and the first
/// whole mark, with the place where it ends.
fn before_mark<'a>(text: &str, marks: &[&'a str], is_last: bool) -> (usize, Option<(&'a str, usize)>) {
    let meet = |(at, _)| {
        let rest: &str = &text[at..];
        let whole = marks.iter().find(|mark| rest.starts_with(**mark)).map(|&mark| (mark, at + mark.len()));
        let may_come = !is_last && marks.iter().any(|mark| mark.starts_with(rest));
        (whole.is_some() || may_come).then_some((at, whole))
    };
    match text.char_indices().find_map(meet) {
        None if is_last || marks.is_empty() => (text.len(), None),
        met => {
            let (end, whole) = met.unwrap_or((text.len(), None));
            (text[..end].trim_end_matches(BLANKS).len().max(end.saturating_sub(MOST_BLANKS)), whole)
        }
    }
}

fn headers(channels: &Channels, callable: Option<&Callable>) -> Vec<Frame> {
    let start = Frame::new(&format!("«{}¦»~«{}¦»", channels.end, channels.start));
    let style = callable.map(|it| it.style).filter(|style| style.place == Place::Message);
    let call = style.map(|style| start.then(style.open).then(style.head));
    [start.then(channels.thinking), start.then(channels.answer)].into_iter().chain(call).collect()
}

impl Reader {
    /// Stop strings apply to the answer alone, but one that is a mark ends the reply at that mark.
    pub fn new(
        thinking: Option<Thinking>,
        framing: Framing,
        callable: Option<Callable>,
        stops: &[String],
    ) -> Result<Self> {
        let state = match (thinking, framing.channels()) {
            (Some(Thinking { has_begun: true, .. }), _) => State::Reasoning,
            (Some(_), Some(_)) => State::Header,
            (Some(thinking), None) => State::Undecided(thinking.marks.open),
            (None, _) => State::Opening { has_thought: false },
        };
        Ok(Self {
            skips_blanks: matches!(state, State::Reasoning),
            state,
            held: String::new(),
            is_new_message: false,
            is_json: false,
            framing,
            thinking_close: thinking.map(|it| it.marks.close).or(framing.channels().map(|it| it.end)),
            answer_close: framing.close(),
            headers: framing
                .channels()
                .map(|channels| headers(channels, callable.as_ref()))
                .unwrap_or_default(),
            callable,
            stop: StopStrings::new(stops)?,
        })
    }

    /// Says whether the answer is held to be JSON. Its strings may then have anything in them.
    pub fn with_json(self, is_json: bool) -> Self {
        Self { is_json, ..self }
    }

    /// The stop string that has ended the reply.
    pub fn stop_string(&self) -> Option<&str> {
        self.stop.found()
    }

    /// Whether the text so far ends within thinking.
    pub fn is_thinking(&self) -> bool {
        matches!(self.state, State::Reasoning)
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

    fn calls_in(&self, place: Place) -> Option<&Callable> {
        self.callable.as_ref().filter(|callable| callable.style.place == place)
    }

    fn read(&mut self, held: &str, is_last: bool, reading: &mut Reading) -> Step {
        match &mut self.state {
            State::Undecided(open) => match follow_mark(held, open) {
                Found::Whole { len, .. } => self.pass_frame(&held[..len], State::Reasoning, reading),
                Found::Partly if !is_last => (0, None),
                _ => (0, Some(State::Opening { has_thought: false })),
            },
            State::Reasoning => self.read_reasoning(held, is_last, reading),
            &mut State::Opening { has_thought } => {
                let wrapper = self.framing.wrapper(has_thought);
                match wrapper.map(|it| (follow_mark(held, it.open), it.close)) {
                    Some((Found::Whole { len, .. }, close)) => {
                        self.answer_close = Some(close);
                        self.pass_frame(&held[..len], State::Answer, reading)
                    }
                    Some((Found::Partly, _)) if !is_last => (0, None),
                    _ => (0, Some(self.calls_in(Place::Alone).map_or(State::Answer, |_| State::Head))),
                }
            }
            State::Header => self.read_header(held, is_last, reading),
            State::Answer => self.read_answer(held, is_last, reading),
            State::Quoted(nesting) => {
                let end = held.bytes().position(|byte| nesting.pass(byte)).map(|at| at + 1);
                let len = end.unwrap_or(held.len());
                let has_stopped = self.answer(&held[..len], reading);
                (len, has_stopped.then_some(State::Stopped).or(end.map(|_| State::Answer)))
            }
            State::Head => self.read_head(held, is_last, reading),
            State::Arguments(arguments) => {
                let Some(call) = reading.calls.last_mut() else { return (0, Some(State::Answer)) };
                let (len, progress) = arguments.push(held, &mut call.arguments);
                let (len, next) = match progress {
                    // What is still uncertain is left out, so the arguments are a start of the whole ones.
                    Progress::Open => (if is_last { held.len() } else { len }, None),
                    Progress::Done => (len, Some(State::Tail)),
                    Progress::Broken => (len, Some(State::Answer)),
                };
                call.is_whole = progress == Progress::Done;
                reading.text += &held[..len];
                (len, next)
            }
            State::Tail => self.read_tail(held, is_last, reading),
            State::Stopped => (0, None),
        }
    }

    fn read_reasoning(&mut self, held: &str, is_last: bool, reading: &mut Reading) -> Step {
        let callable = self.callable.as_ref().filter(|callable| callable.style.ends_thinking);
        let open = callable.and_then(|callable| callable.frames.marks.first()).map(String::as_str);
        let marks = [self.thinking_close.unwrap_or_default(), open.unwrap_or_default()];
        let (len, mark) = before_mark(held, &marks[..1 + usize::from(open.is_some())], is_last);
        let reasoning = reading.reasoning.get_or_insert_default();
        if len > 0 && std::mem::take(&mut self.is_new_message) && !reasoning.is_empty() {
            *reasoning += BETWEEN_MESSAGES;
        }
        *reasoning += &held[..len];
        reading.text += &held[..len];
        match mark {
            None => (len, None),
            Some((mark, _)) if Some(mark) == open => (len, Some(State::Head)),
            Some((_, end)) => {
                let next =
                    self.framing.channels().map_or(State::Opening { has_thought: true }, |_| State::Header);
                (end, self.pass_frame(&held[len..end], next, reading).1)
            }
        }
    }

    fn read_header(&mut self, held: &str, is_last: bool, reading: &mut Reading) -> Step {
        let names = self.callable.as_ref().map_or(&[][..], |callable| &callable.names);
        let [thinking, answer, call] =
            [0, 1, 2].map(|at| self.headers.get(at).map_or(Found::No, |it| it.follow(held, names)));
        let (len, next) = match thinking.or(answer).or(call) {
            found @ Found::Whole { len, .. } if found == thinking => (len, State::Reasoning),
            found @ Found::Whole { len, .. } if found == answer => (len, State::Answer),
            Found::Whole { len, word } => return self.begin_call(&held[..len], word, reading),
            Found::Partly if !is_last => return (0, None),
            Found::Partly => (held.len(), State::Answer),
            Found::No => return (0, Some(State::Answer)),
        };
        self.is_new_message = true;
        self.pass_frame(&held[..len], next, reading)
    }

    fn read_answer(&mut self, held: &str, is_last: bool, reading: &mut Reading) -> Step {
        let opens = self.calls_in(Place::AmongText).into_iter().flat_map(|callable| &callable.frames.marks);
        let mut marks = Vec::from_iter(opens.map(String::as_str).chain(self.answer_close));
        marks.extend((self.is_json && !marks.is_empty()).then_some("\""));
        let (len, mark) = before_mark(held, &marks, is_last);
        if let Some(("\"", end)) = mark {
            let has_stopped = self.answer(&held[..end - 1], reading);
            return (
                end - 1,
                Some(if has_stopped { State::Stopped } else { State::Quoted(Nesting::default()) }),
            );
        }
        let mark = mark.map(|(mark, end)| (Some(mark) == self.answer_close, end));
        match (self.answer(&held[..len], reading), mark) {
            (true, _) => (len, Some(State::Stopped)),
            (false, None) => (len, None),
            (false, Some((false, _))) => (len, Some(State::Head)),
            (false, Some((true, end))) => {
                self.release_answer(reading);
                self.answer_close = self.framing.close();
                let next = self.framing.channels().map_or(State::Answer, |_| State::Header);
                (end, self.pass_frame(&held[len..end], next, reading).1)
            }
        }
    }

    fn read_head(&mut self, held: &str, is_last: bool, reading: &mut Reading) -> Step {
        let Some(callable) = &self.callable else { return (0, Some(State::Answer)) };
        let Frames { marks, first, .. } = &*callable.frames;
        let text = held.trim_start_matches(BLANKS);
        let mark =
            marks.iter().find(|mark| text.starts_with(*mark) && held.len() - text.len() <= MOST_BLANKS);
        if mark.is_some_and(|mark| self.stop.end_in_frame(mark).is_some()) {
            self.release_answer(reading);
            return (0, Some(State::Stopped));
        }
        match (first.follow(held, &callable.names), mark) {
            (Found::Whole { len, word }, _) => self.begin_call(&held[..len], word, reading),
            (Found::Partly, _) if !is_last => (0, None),
            // A call that is cut off before its arguments is no part of the answer.
            (Found::Partly, Some(_)) => {
                self.release_answer(reading);
                self.pass_frame(held, State::Answer, reading)
            }
            (_, Some(mark)) if callable.style.place == Place::AmongText => {
                let len = held.len() - text.len() + mark.len();
                (len, Some(if self.answer(&held[..len], reading) { State::Stopped } else { State::Answer }))
            }
            _ => {
                self.callable = None;
                (0, Some(State::Answer))
            }
        }
    }

    /// Moves past the `frame` before the arguments of a call of the tool `name`.
    fn begin_call(&mut self, frame: &str, name: &str, reading: &mut Reading) -> Step {
        self.release_answer(reading);
        let arguments = self.callable.as_ref().and_then(|callable| CallReader::new(callable, name));
        let step = self.pass_frame(frame, arguments.map_or(State::Answer, State::Arguments), reading);
        if matches!(step.1, Some(State::Arguments(_))) {
            reading.calls.push(ToolCall { name: name.into(), ..ToolCall::default() });
        }
        step
    }

    fn read_tail(&mut self, held: &str, is_last: bool, reading: &mut Reading) -> Step {
        let Some(callable) = &self.callable else { return (0, Some(State::Answer)) };
        let Frames { next, last, .. } = &*callable.frames;
        let next = next.as_ref().map_or(Found::No, |next| next.follow(held, &callable.names));
        let len = match last.follow(held, &[]).or(next) {
            Found::Whole { len, word: "" } => len,
            Found::Whole { len, word } => return self.begin_call(&held[..len], word, reading),
            Found::Partly if is_last => held.len(),
            Found::Partly => return (0, None),
            Found::No => 0,
        };
        let channels = self.framing.channels().filter(|_| callable.style.place == Place::Message);
        self.callable.take_if(|callable| callable.style.place == Place::Alone);
        self.pass_frame(&held[..len], channels.map_or(State::Answer, |_| State::Header), reading)
    }

    /// Moves past `frame`, which is marks and layout.
    fn pass_frame(&mut self, frame: &str, next: State, reading: &mut Reading) -> Step {
        let end = self.stop.end_in_frame(frame);
        reading.text += &frame[..end.unwrap_or(frame.len())];
        self.skips_blanks = true;
        (frame.len(), Some(if end.is_some() { State::Stopped } else { next }))
    }

    /// Returns whether that brought a stop string.
    fn answer(&mut self, text: &str, reading: &mut Reading) -> bool {
        if !text.is_empty() && std::mem::take(&mut self.is_new_message) && !reading.answer.is_empty() {
            reading.answer += BETWEEN_MESSAGES;
        }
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
