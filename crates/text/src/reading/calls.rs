//! The calls that a reply may make, and the reader of one call's arguments.

use std::sync::Arc;

use serde_json::Value;

use super::Nesting;
use super::literal::Progress;
use super::pairs::Pairs;
use super::schema::Signature;
use crate::dialect::{Arguments, CallStyle, Frame};

/// A call needs a grammar, which WebAssembly cannot have. So its module is spared the code that reads one.
const CAN_CALL: bool = !cfg!(target_family = "wasm");

/// The tools that a reply may call. Clones share them.
#[derive(Clone, Debug)]
pub struct Callable {
    pub(crate) style: &'static CallStyle,
    pub(crate) names: Arc<[String]>,
    /// One for each name, unless the arguments are JSON.
    pub(crate) signatures: Arc<[Signature]>,
    pub(super) frames: Arc<Frames>,
}

impl Callable {
    /// Each tool is a name and the JSON Schema of its arguments.
    pub fn new(style: &'static CallStyle, tools: &[(&str, &Value)]) -> Self {
        let typed = tools.iter().filter(|_| CAN_CALL && style.arguments != Arguments::Json);
        let signatures = typed.map(|(_, schema)| Signature::of(schema)).collect();
        Self {
            style,
            names: tools.iter().map(|&(name, _)| name.into()).collect(),
            signatures,
            frames: Arc::new(Frames::new(style)),
        }
    }
}

/// A style's frames, joined as the reader meets them.
#[derive(Debug)]
pub(super) struct Frames {
    /// What a group of calls starts with.
    pub marks: Vec<String>,
    /// All before the first call's arguments, all between those of two calls, and all after the last call's.
    pub first: Frame,
    pub next: Option<Frame>,
    pub last: Frame,
}

impl Frames {
    fn new(style: &CallStyle) -> Self {
        let (open, tail) = (Frame::new(style.open), Frame::new(style.tail));
        Self {
            marks: open.by_marks().into_iter().map(|(mark, _)| mark).collect(),
            first: open.then(style.head),
            next: style.between.map(|between| tail.then(between).then(style.head)),
            last: tail.then(style.close),
        }
    }
}

/// Turns one call's arguments into the text of a JSON object.
pub(super) enum CallReader {
    Json(Nesting),
    Pairs(Box<Pairs>),
}

impl CallReader {
    /// `None` if there is no such tool.
    pub fn new(callable: &Callable, name: &str) -> Option<Self> {
        let index = callable.names.iter().position(|known| known == name).filter(|_| CAN_CALL)?;
        let pairs =
            callable.signatures.get(index).and_then(|signature| Pairs::new(callable.style, signature));
        Some(pairs.map_or(Self::Json(Nesting::default()), |pairs| Self::Pairs(Box::new(pairs))))
    }

    /// Adds to `json` what is certain of `text`, and returns how many bytes that took. The caller keeps the rest.
    pub fn push(&mut self, text: &str, json: &mut String) -> (usize, Progress) {
        match self {
            Self::Pairs(pairs) if CAN_CALL => pairs.push(text, json),
            Self::Json(nesting) if nesting.depth > 0 || text.is_empty() || text.starts_with('{') => {
                let end = text.bytes().position(|byte| nesting.pass(byte) && nesting.depth == 0);
                let len = end.map_or(text.len(), |end| end + 1);
                *json += &text[..len];
                (len, end.map_or(Progress::Open, |_| Progress::Done))
            }
            _ => (0, Progress::Broken),
        }
    }
}
