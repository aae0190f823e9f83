//! The input of a product, in the forms that the weights' formats take.

use std::ops::Range;

use super::blocks::{GROUP, QUADS};

/// How many bytes of weights have been asked for ahead of their use, in all streams together: enough to
/// span the latency of memory. Tuned on Zen 5 and Sapphire Rapids.
pub const PREFETCH_BYTES: usize = 6144;
/// Up to this many tokens, a product waits for memory as much as for arithmetic.
const FEW_TOKENS: usize = 24;

/// Groups in a chunk of columns. Unpacked, a panel's chunk takes 10 to 17 kB of L1.
pub const CHUNK_GROUPS: usize = 16;
pub const CHUNK_COLUMNS: usize = CHUNK_GROUPS * GROUP;

/// A group of rounded inputs is its scale, which is NaN if any input was not finite; the sum of all
/// its levels, of the first half and of the second; and from here, a word for each dot product.
pub const FIRST_INPUT: usize = 4;

/// In [`Form::Shorts`] this word has no sum, but the dot product of the group's two halves, negated, as an integer.
pub const CROSS_TERM: usize = 2;

/// Words in a group of rounded inputs.
pub const fn group_words(form: Form) -> usize {
    FIRST_INPUT + if matches!(form, Form::Shorts) { 2 * QUADS } else { QUADS }
}

/// How the input of a product is laid out for a weight format: by chunk of columns, then by row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// As it is, in one chunk.
    Floats,
    /// Rounded to BF16, in one chunk.
    Pairs,
    /// Rounded to 8 bits.
    Bytes,
    /// Rounded to 12 bits, and held in 16.
    Shorts,
    /// Each group of [`Form::Bytes`] is followed by another, of what rounding left over. Both meet the same
    /// weights, which gives the input about 16 bits.
    Refined,
}

impl Form {
    /// The forms that one op may need. Each is at its [`index`](Self::index).
    pub const fn all(is_refined: bool) -> [Self; 4] {
        [Self::Floats, Self::Pairs, Self::Bytes.within(is_refined), Self::Shorts]
    }

    pub const fn index(self) -> usize {
        if matches!(self, Self::Refined) { Self::Bytes as usize } else { self as usize }
    }

    /// What takes its place in an op that may be refined.
    pub const fn within(self, is_refined: bool) -> Self {
        if is_refined && matches!(self, Self::Bytes) { Self::Refined } else { self }
    }

    /// The groups of rounded inputs for each group of columns.
    pub const fn passes(self) -> usize {
        if matches!(self, Self::Refined) { 2 } else { 1 }
    }

    /// The columns in a chunk of rows that have `cols`, and the words that one row takes in it.
    pub const fn chunk(self, cols: usize) -> (usize, usize) {
        match self {
            Self::Floats => (cols, cols),
            Self::Pairs => (cols, cols.div_ceil(2)),
            _ => (CHUNK_COLUMNS / self.passes(), CHUNK_GROUPS * group_words(self)),
        }
    }

    /// Words that one row takes in all chunks.
    pub const fn row_words(self, cols: usize) -> usize {
        let (chunk_cols, words) = self.chunk(cols);
        cols.div_ceil(chunk_cols) * words
    }

    /// The words that hold some `columns` of one row. They start a group, and lie in one chunk.
    pub fn place(self, [rows, cols]: [usize; 2], row: usize, columns: Range<usize>) -> Range<usize> {
        let words = |columns: usize| match self {
            Self::Floats | Self::Pairs => self.chunk(columns).1,
            _ => columns / GROUP * self.passes() * group_words(self),
        };
        let (chunk_cols, chunk_words) = self.chunk(cols);
        let start =
            (columns.start / chunk_cols * rows + row) * chunk_words + words(columns.start % chunk_cols);
        start..start + words(columns.len())
    }
}

/// The input of a product.
pub struct Inputs<'a> {
    pub rows: usize,
    pub cols: usize,
    /// The rows to multiply.
    pub tokens: Range<usize>,
    /// In each of [`Form::all`] that is needed.
    pub forms: [&'a [u32]; 4],
    pub is_refined: bool,
}

impl<'a> Inputs<'a> {
    /// All of some rows, for matrices that take the `form` that `words` are in.
    pub fn in_one_form(form: Form, rows: usize, cols: usize, words: &'a [u32]) -> Self {
        Self { rows, cols, tokens: 0..rows, forms: [words; 4], is_refined: form == Form::Refined }
    }

    /// The input from the first token's place in a chunk onwards.
    #[inline]
    pub fn chunk(&self, form: Form, chunk: usize) -> &[u32] {
        &self.forms[form.index()][(chunk * self.rows + self.tokens.start) * form.chunk(self.cols).1..]
    }

    pub fn are_many(&self) -> bool {
        self.rows > FEW_TOKENS
    }
}
