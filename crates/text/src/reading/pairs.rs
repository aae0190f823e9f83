//! Rewrites arguments that a model writes one by one as a JSON object, as their text comes.

use super::literal::{Literal, Progress, push_escaped};
use super::schema::{Signature, Types};
use crate::dialect::{Arguments, BLANKS, CallStyle, Found, Frame, Syntax, follow_mark};

/// Raw text that may yet turn out to be a value of another type than a string.
struct Guess {
    types: Types,
    text: String,
    literal: Literal,
    /// The bytes of the text that the literal has taken, and what it has made of them.
    used: usize,
    json: String,
}

impl Guess {
    fn new(types: Types) -> Self {
        Self {
            types,
            text: String::new(),
            literal: Literal::new(&Syntax::PRINTED),
            used: 0,
            json: String::new(),
        }
    }

    /// `Done` if the text so far is such a value, and `Broken` if no more text can make it one.
    fn push(&mut self, text: &str, is_last: bool) -> Progress {
        self.text += text;
        let (len, progress) = self.literal.push(&self.text[self.used..], is_last, &mut self.json);
        self.used += len;
        let (rest, found) = (&self.text[self.used..], Types::of_text(&self.json));
        let is_string = match self.types.has(Types::STRING) {
            // Where a string will do, the text must be exactly another value of the schema's.
            true => {
                let has_more = progress == Progress::Done && !rest.is_empty();
                has_more || self.text.starts_with(BLANKS) || found == Types::STRING || !self.types.has(found)
            }
            false if progress == Progress::Done => {
                self.used = self.text.len() - rest.trim_start_matches(BLANKS).len();
                self.used < self.text.len()
            }
            false => false,
        };
        if is_string { Progress::Broken } else { progress }
    }
}

enum State {
    /// Before a key or the call's tail.
    Between,
    /// Before raw text, whose key is one of the [containers](Signature::containers) or is not.
    RawStart { types: Types, is_container: bool },
    /// Within raw text, which is a string once there is no guess.
    Raw(Option<Guess>),
    /// Within a literal, whose JSON is held only while the schema may give it another type.
    Literal { literal: Literal, types: Types, held: String },
}

/// Reads the arguments of one call, up to its tail.
pub(super) struct Pairs {
    style: &'static CallStyle,
    signature: Signature,
    /// What must come next for there to be another argument, and for there to be none.
    key: Frame,
    tail: Frame,
    /// What ends raw text.
    raw_ends: [Frame; 2],
    count: usize,
    state: State,
}

/// A literal's JSON, with the type that the schema has for it if the model has written another.
fn retyped(json: &str, types: Types) -> Option<String> {
    match Types::of_text(json) {
        found if types.has(found) => None,
        Types::STRING => {
            let mut guess = Guess::new(types);
            let is_whole = guess.push(&serde_json::from_str::<String>(json).ok()?, true) == Progress::Done;
            (is_whole && types.has(Types::of_text(&guess.json))).then_some(guess.json)
        }
        found if found.has(Types::NUMBER.or(Types::BOOLEAN)) && types.has(Types::STRING) => {
            Some(format!("\"{json}\""))
        }
        _ => None,
    }
}

impl Pairs {
    /// `None` for a style whose arguments are JSON.
    pub fn new(style: &'static CallStyle, signature: &Signature) -> Option<Self> {
        let (key, close) = match style.arguments {
            Arguments::Json => return None,
            Arguments::Raw { key, close, .. } => (Frame::new(key), Frame::new(close)),
            Arguments::Literals { key, .. } => (Frame::new(key), Frame::new("")),
        };
        let (raw_ends, tail) = ([close.then(&key.mark()), close.then(style.tail)], Frame::new(style.tail));
        Some(Self {
            style,
            signature: signature.clone(),
            key,
            tail,
            raw_ends,
            count: 0,
            state: State::Between,
        })
    }

    /// Adds to `json` what is certain of `text`, and returns how many bytes that took. The caller keeps the rest.
    pub fn push(&mut self, text: &str, json: &mut String) -> (usize, Progress) {
        let mut used = 0;
        loop {
            let (len, next) = self.step(&text[used..], json);
            used += len;
            match next {
                Ok(state) => self.state = state,
                Err(progress) => return (used, progress),
            }
        }
    }

    /// Returns the bytes that were read, and the next state if this one is over.
    fn step(&mut self, text: &str, json: &mut String) -> (usize, Result<State, Progress>) {
        let (padding, close) = match self.style.arguments {
            Arguments::Raw { padding, close, .. } => (padding, close),
            _ => ([""; 2], ""),
        };
        match &mut self.state {
            State::Between => self.between(text, close, json),
            &mut State::RawStart { types, is_container } => {
                match if is_container { follow_mark(text, "[").or(follow_mark(text, "{")) } else { Found::No }
                {
                    Found::Whole { .. } => {
                        let literal = Literal::new(&Syntax::PRINTED);
                        (0, Ok(State::Literal { literal, types: Types::ALL, held: String::new() }))
                    }
                    Found::Partly => (0, Err(Progress::Open)),
                    _ if text.len() < padding[0].len() && padding[0].starts_with(text) => {
                        (0, Err(Progress::Open))
                    }
                    _ => {
                        let guess = (types != Types::STRING).then(|| Guess::new(types));
                        json.extend(guess.is_none().then_some('"'));
                        (
                            if text.starts_with(padding[0]) { padding[0].len() } else { 0 },
                            Ok(State::Raw(guess)),
                        )
                    }
                }
            }
            State::Raw(guess) => {
                let (len, end) = before_end(text, padding[1], close, &self.raw_ends);
                match guess.as_mut().map(|guess| guess.push(&text[..len], end.is_some())) {
                    None => push_escaped(&text[..len], json),
                    Some(Progress::Done) if end.is_some() => json.extend(guess.as_ref().map(|it| &*it.json)),
                    Some(Progress::Open | Progress::Done) if end.is_none() => {}
                    Some(_) => {
                        json.push('"');
                        push_escaped(&guess.take().map(|it| it.text).unwrap_or_default(), json);
                    }
                }
                json.extend((end.is_some() && guess.is_none()).then_some('"'));
                end.map_or((len, Err(Progress::Open)), |end| (end, Ok(State::Between)))
            }
            State::Literal { literal, types, held } => {
                let (len, progress) = literal.push(text, false, held);
                if progress == Progress::Done {
                    *json += &retyped(held, *types).unwrap_or(std::mem::take(held));
                    return (len, Ok(State::Between));
                }
                let may_change = held.starts_with('"') && !types.has(Types::STRING);
                if !held.is_empty() && !may_change {
                    *types = Types::ALL;
                    json.extend(held.drain(..));
                }
                (len, Err(progress))
            }
        }
    }

    fn between(&mut self, text: &str, close: &str, json: &mut String) -> (usize, Result<State, Progress>) {
        let at = match follow_mark(text, close) {
            _ if self.count == 0 || close.is_empty() => 0,
            Found::Whole { len, .. } => len,
            Found::Partly => return (0, Err(Progress::Open)),
            Found::No => return (0, Err(Progress::Broken)),
        };
        match (self.tail.follow(&text[at..], &[]), self.key.follow(&text[at..], &[])) {
            (Found::Whole { .. }, _) => {
                *json += if self.count == 0 { "{}" } else { "}" };
                (at, Err(Progress::Done))
            }
            (_, Found::Whole { len, word }) => {
                *json += if self.count == 0 { "{\"" } else { ", \"" };
                push_escaped(word, json);
                *json += "\": ";
                self.count += 1;
                let types = self.signature.types(word);
                let state = match self.style.arguments {
                    Arguments::Literals { key, syntax } => {
                        self.key = Frame::new(",").then(key);
                        State::Literal { literal: Literal::new(syntax), types, held: String::new() }
                    }
                    _ => State::RawStart {
                        types,
                        is_container: self.signature.containers().any(|it| it == word),
                    },
                };
                (at + len, Ok(state))
            }
            (Found::No, Found::No) => (0, Err(Progress::Broken)),
            _ => (0, Err(Progress::Open)),
        }
    }
}

/// How much of `text` is certain to be raw text; and where the mark `close` starts, if one of `ends` does there.
fn before_end(text: &str, padding: &str, close: &str, ends: &[Frame; 2]) -> (usize, Option<usize>) {
    for (at, _) in text.char_indices() {
        let rest = &text[at..];
        if rest.len() <= padding.len() && padding.starts_with(rest) {
            return (at, None);
        }
        for mark in rest.strip_prefix(padding).into_iter().chain([rest]) {
            if mark.starts_with(close) || close.starts_with(mark) {
                match ends[0].follow(mark, &[]).or(ends[1].follow(mark, &[])) {
                    Found::Whole { .. } => return (at, Some(text.len() - mark.len())),
                    Found::Partly => return (at, None),
                    Found::No => {}
                }
            }
        }
    }
    (text.len(), None)
}
