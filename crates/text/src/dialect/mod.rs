//! The marks by which a reply sets its thinking, its answer and its tool calls apart. A mark is known by its name,
//! whether a model has a special token for it, has an ordinary one, or spells it out.
//!
//! Each family's way is a row of a table, in `thinking.rs` and `calls.rs`. The [reader](crate::reading) and the
//! grammar both work from the rows, and neither knows a family.

mod calls;
mod frame;
mod thinking;
#[cfg(feature = "templates")]
mod write;

pub use self::calls::{Arguments, CallStyle, Place, Quote, Syntax};
pub use self::frame::{Found, Frame, LONGEST_WORD, NOT_IN_KEYS, Piece, follow_mark, key_length};
pub use self::thinking::{Channels, Framing, Thinking, ThinkingMarks, Wrapper};

/// The characters that are layout beside a mark.
pub const BLANKS: [char; 4] = [' ', '\t', '\r', '\n'];
/// Of those before a mark or within a [`Frame`], so many are layout. Any more are text.
pub const MOST_BLANKS: usize = 32;

/// How one model writes its replies.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dialect {
    /// If its tokenizer or its template has any.
    pub thinking: Option<ThinkingMarks>,
    /// What stands around its answer.
    pub framing: Framing,
    /// If its template has tools, and their way is known.
    pub calls: Option<&'static CallStyle>,
}

impl Dialect {
    /// A text that has every mark of its own.
    pub fn marks(&self) -> String {
        let mut marks = Vec::from_iter(self.thinking.iter().flat_map(|marks| [marks.open, marks.close]));
        match self.framing {
            Framing::Plain => {}
            Framing::Wrapped(wrapper) => marks.extend([wrapper.open, wrapper.close]),
            Framing::Channels(it) => marks.extend([it.start, it.thinking, it.answer, it.end]),
        }
        marks.extend(self.calls.iter().flat_map(|style| style.frames()));
        marks.join("\n")
    }

    /// A text that has the marks that a reply's text keeps: its own, and the commonest of any model's.
    pub fn shown_marks(&self) -> String {
        let thinking = ThinkingMarks::COMMON.iter().flat_map(|marks| [marks.open, marks.close]);
        let common = thinking.chain([CallStyle::USUAL.open, CallStyle::USUAL.close, CallStyle::LLAMA.open]);
        self.marks() + &common.collect::<String>()
    }

    /// The names of tokens that end a reply, whether or not the model's files say so.
    pub fn ends(&self) -> impl Iterator<Item = &'static str> {
        let of_channels = self.framing.channels().map_or(&[][..], |channels| channels.ends);
        of_channels.iter().chain(self.calls.map_or(&[][..], |style| style.ends)).copied()
    }
}
