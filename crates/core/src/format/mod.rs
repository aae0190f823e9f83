//! The storage formats of weights.

pub mod block;
mod decode;
mod encode;
mod layouts;

use std::fmt;

use self::block::Block;
use crate::{Error, ErrorKind, Result};

/// How a weight's numbers are stored. A block never spans two rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(non_camel_case_types, reason = "these are the names that the field uses")]
#[non_exhaustive]
pub enum Format {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an F32.
    BF16,
    /// 32 signed bytes and a scale.
    Q8_0,
    /// 32 values of 4 bits and a scale.
    Q4_0,
    /// 32 values of 4 bits, a scale and an offset.
    Q4_1,
    /// 32 values of 5 bits and a scale.
    Q5_0,
    /// 32 values of 5 bits, a scale and an offset.
    Q5_1,
    /// 256 values of 2 bits, with a scale and an offset for every 16.
    Q2_K,
    /// 256 values of 3 bits, with a scale for every 16.
    Q3_K,
    /// 256 values of 4 bits, with a scale and an offset for every 32.
    Q4_K,
    /// 256 values of 5 bits, with a scale and an offset for every 32.
    Q5_K,
    /// 256 values of 6 bits, with a scale for every 16.
    Q6_K,
    /// 32 indices into [`Format::IQ4_LEVELS`] and a scale.
    IQ4_NL,
    /// 256 indices into [`Format::IQ4_LEVELS`], with a scale for every 32.
    IQ4_XS,
}

impl Format {
    /// Every format. Its length grows, so it is not public API.
    #[doc(hidden)]
    pub const ALL: [Self; 15] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
    ];

    /// The sixteen levels of the two IQ4 formats.
    pub const IQ4_LEVELS: [i8; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

    /// What a back end runs unless it says otherwise. This list never grows.
    pub const BASIC: &[Self] = Self::ALL.split_at(15).0;

    /// Its name, its number in GGUF files, and its block.
    const fn facts(self) -> (&'static str, u32, Option<&'static Block>) {
        match self {
            Self::F32 => ("f32", 0, None),
            Self::F16 => ("f16", 1, None),
            Self::BF16 => ("bf16", 30, None),
            Self::Q8_0 => ("q8_0", 8, Some(&layouts::Q8_0)),
            Self::Q4_0 => ("q4_0", 2, Some(&layouts::Q4_0)),
            Self::Q4_1 => ("q4_1", 3, Some(&layouts::Q4_1)),
            Self::Q5_0 => ("q5_0", 6, Some(&layouts::Q5_0)),
            Self::Q5_1 => ("q5_1", 7, Some(&layouts::Q5_1)),
            Self::Q2_K => ("q2_k", 10, Some(&layouts::Q2_K)),
            Self::Q3_K => ("q3_k", 11, Some(&layouts::Q3_K)),
            Self::Q4_K => ("q4_k", 12, Some(&layouts::Q4_K)),
            Self::Q5_K => ("q5_k", 13, Some(&layouts::Q5_K)),
            Self::Q6_K => ("q6_k", 14, Some(&layouts::Q6_K)),
            Self::IQ4_NL => ("iq4_nl", 20, Some(&layouts::IQ4_NL)),
            Self::IQ4_XS => ("iq4_xs", 23, Some(&layouts::IQ4_XS)),
        }
    }

    /// The name in lower case, such as `q4_k`.
    pub const fn name(self) -> &'static str {
        self.facts().0
    }

    /// The number that GGUF files give it.
    pub const fn ggml_type(self) -> u32 {
        self.facts().1
    }

    /// Where a block has its fields; `None` for the float formats.
    #[doc(hidden)]
    pub const fn block(self) -> Option<&'static Block> {
        self.facts().2
    }

    /// Values in one block; 1 for the float formats.
    pub const fn block_len(self) -> usize {
        if let Some(block) = self.block() { block.len } else { 1 }
    }

    /// Bytes in one block.
    pub const fn block_bytes(self) -> usize {
        match self.block() {
            Some(block) => block.bytes,
            None if matches!(self, Self::F32) => 4,
            None => 2,
        }
    }

    /// Whether this is F32, F16 or BF16.
    pub const fn is_float(self) -> bool {
        self.block_len() == 1
    }

    /// The bytes that `len` values take, unless they end inside a block or the size overflows.
    pub fn bytes(self, len: usize) -> Option<usize> {
        len.is_multiple_of(self.block_len())
            .then(|| (len / self.block_len()).checked_mul(self.block_bytes()))?
    }

    /// Expands whole blocks, which may be at any alignment, into `values`.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) -> Result<()> {
        self.check_lengths(bytes.len(), values.len())?;
        decode::blocks(self, bytes, values);
        Ok(())
    }

    /// Stores `values` as whole blocks. Refuses, before writing anything, a value that is not finite or
    /// is past the format's range, and the formats that are only read: Q4_1, Q2_K, Q3_K and the IQ4s.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) -> Result<()> {
        self.check_lengths(bytes.len(), values.len())?;
        encode::blocks(self, values, bytes)
    }

    fn check_lengths(self, bytes: usize, values: usize) -> Result<()> {
        if self.bytes(values) == Some(bytes) {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Shape,
            format!("cannot convert between {values} values and {bytes} bytes of {self}"),
            format!("a block holds {} values in {} bytes", self.block_len(), self.block_bytes()),
            "Pass the same number of whole blocks on both sides.",
        ))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
