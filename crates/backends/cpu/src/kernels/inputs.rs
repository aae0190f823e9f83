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
}

impl Form {
    pub const ALL: [Self; 4] = [Self::Floats, Self::Pairs, Self::Bytes, Self::Shorts];

    /// The columns in a chunk of rows that have `cols`, and the words that one row takes in it.
    pub const fn chunk(self, cols: usize) -> (usize, usize) {
        match self {
            Self::Floats => (cols, cols),
            Self::Pairs => (cols, cols.div_ceil(2)),
            _ => (CHUNK_COLUMNS, CHUNK_GROUPS * group_words(self)),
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
            _ => columns / GROUP * group_words(self),
        };
        let (chunk_cols, chunk_words) = self.chunk(cols);
        let start =
            (columns.start / chunk_cols * rows + row) * chunk_words + words(columns.start % chunk_cols);
        start..start + words(columns.len())
    }
}

/// Sets `remainders` to the differences between `values` and their `rounded` form, [`Form::Bytes`].
pub fn subtract_rounded(values: &[f32], rounded: &[u32], remainders: &mut [f32]) {
    let groups =
        values.as_chunks::<GROUP>().0.iter().zip(rounded.as_chunks::<{ group_words(Form::Bytes) }>().0);
    for ((values, words), remainders) in groups.zip(remainders.as_chunks_mut::<GROUP>().0) {
        let (scale, levels) =
            (f32::from_bits(words[0]), bytemuck::cast_slice::<_, i8>(&words[FIRST_INPUT..]));
        *remainders = std::array::from_fn(|i| values[i] - scale * f32::from(levels[i]));
    }
}

/// The input of a product.
pub struct Inputs<'a> {
    pub rows: usize,
    pub cols: usize,
    /// The rows to multiply.
    pub tokens: Range<usize>,
    /// In each of [`Form::ALL`] that is needed.
    pub forms: [&'a [u32]; 4],
    /// What rounding to [`Form::Bytes`] left of each value, in that form too. It is empty unless it was asked for.
    pub remainders: &'a [u32],
}

impl<'a> Inputs<'a> {
    /// All of some rows, for matrices that take the form that `words` are in.
    pub fn in_one_form(rows: usize, cols: usize, words: &'a [u32]) -> Self {
        Self { rows, cols, tokens: 0..rows, forms: [words; 4], remainders: &[] }
    }

    /// The input from the first token's place in a chunk onwards.
    #[inline]
    pub fn chunk(&self, form: Form, chunk: usize) -> &[u32] {
        &self.forms[form as usize][(chunk * self.rows + self.tokens.start) * form.chunk(self.cols).1..]
    }

    pub fn are_many(&self) -> bool {
        self.rows > FEW_TOKENS
    }
}
