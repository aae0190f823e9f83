//! The marks by which a reply sets its thinking and its tool calls apart. A mark is known by its name,
//! whether a model has a special token for it, has an ordinary one, or spells it out.

/// What stands around a model's thinking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThinkingMarks {
    /// Before it.
    pub open: &'static str,
    /// After it.
    pub close: &'static str,
}

impl ThinkingMarks {
    /// Qwen's and DeepSeek's, which models without marks of their own imitate.
    pub const USUAL: Self = Self { open: "<think>", close: "</think>" };
    /// The usual ones, and Mistral's.
    pub const ALL: [Self; 2] = [Self::USUAL, Self { open: "[THINK]", close: "[/THINK]" }];
}

/// The thinking that a reply may start with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thinking {
    /// What stands around it.
    pub marks: ThinkingMarks,
    /// The prompt ends with the opening mark.
    pub has_begun: bool,
    /// The model's tokenizer or template has these marks. Any other model can only imitate them.
    pub is_native: bool,
}

/// A way to write a call, which is a JSON object of a tool's name and its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallStyle {
    /// Qwen's: any number of calls, each between marks, among other text.
    Tagged,
    /// Llama 3's: the whole reply is one call, with or without the opening mark.
    Bare,
}

/// One piece of a call's frame, which blanks may come before.
#[derive(Clone, Debug)]
pub struct Piece {
    /// The ways to write it. None starts with another.
    pub spellings: Vec<String>,
    /// It may be left out.
    pub is_optional: bool,
}

impl Piece {
    fn of(spellings: &[&str]) -> Self {
        Self { spellings: spellings.iter().map(|&text| text.to_owned()).collect(), is_optional: false }
    }
}

/// The characters that are layout beside a mark.
pub const BLANKS: [char; 4] = [' ', '\t', '\r', '\n'];
/// Of those before a mark or a [`Piece`], so many are layout. Any more are text.
pub const MOST_BLANKS: usize = 32;

impl CallStyle {
    /// Every style.
    pub const ALL: [Self; 2] = [Self::Tagged, Self::Bare];
    /// Which of [`Self::head`] is the tool's name.
    pub const NAME_PIECE: usize = 5;

    /// The mark before a call.
    pub fn open(self) -> &'static str {
        if self == Self::Tagged { "<tool_call>" } else { "<|python_tag|>" }
    }

    /// The mark after it.
    pub fn close(self) -> Option<&'static str> {
        (self == Self::Tagged).then_some("</tool_call>")
    }

    /// What templates write between the opening mark and the arguments.
    pub fn written_head(self, name: &str) -> String {
        match self {
            Self::Tagged => format!("\n{{\"name\": \"{name}\", \"arguments\": "),
            Self::Bare => format!("{{\"name\": \"{name}\", \"parameters\": "),
        }
    }

    /// All that models write before the arguments of a call of one of `names`.
    pub fn head(self, names: &[impl AsRef<str>]) -> Vec<Piece> {
        let names = names.iter().map(|name| format!("\"{}\"", name.as_ref())).collect();
        vec![
            Piece { is_optional: self == Self::Bare, ..Piece::of(&[self.open()]) },
            Piece::of(&["{"]),
            Piece { is_optional: true, ..Piece::of(&[r#""type": "function","#, r#""type":"function","#]) },
            Piece::of(&[r#""name""#]),
            Piece::of(&[":"]),
            Piece { spellings: names, is_optional: false },
            Piece::of(&[","]),
            Piece::of(&[r#""arguments""#, r#""parameters""#]),
            Piece::of(&[":"]),
        ]
    }

    /// All that comes after the arguments.
    pub fn tail(self) -> Vec<Piece> {
        ["}"].into_iter().chain(self.close()).map(|text| Piece::of(&[text])).collect()
    }
}

/// The name of every mark that a reply may have.
pub fn reply_marks() -> impl Iterator<Item = &'static str> {
    let thinking = ThinkingMarks::ALL.into_iter().flat_map(|marks| [marks.open, marks.close]);
    thinking.chain(CallStyle::ALL.into_iter().flat_map(|style| [Some(style.open()), style.close()]).flatten())
}
