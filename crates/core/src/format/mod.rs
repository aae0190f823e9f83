//! The storage formats of weights.

pub mod block;
mod decode;
mod encode;
pub mod lattice;
mod layouts;
pub mod minifloat;

use std::fmt;

use self::block::Block;
use self::lattice::Lattice;
use self::minifloat::Minifloats;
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
    /// 256 values in fours, each one of 512 points of a grid, with signs and a scale for every 32.
    IQ3_S,
    /// 256 values in fours, each one of 256 points of a grid, with signs and a scale for every 32.
    IQ3_XXS,
    /// 256 values in eights, each one of 1,024 points of a grid, with signs and a scale for every 16.
    IQ2_S,
    /// 256 values in eights, each one of 512 points of a grid, with signs and a scale for every 16.
    IQ2_XS,
    /// 256 values in eights, each one of 256 points of a grid, with signs and a scale for every 32.
    IQ2_XXS,
    /// 256 values in eights, each one of 2,048 points of a grid, with a scale for every 32.
    IQ1_S,
    /// 256 values in eights, each one of 2,048 points of a grid, with a scale for every 16.
    IQ1_M,
    /// 64 values of 2 bits and a scale.
    Q2_0,
    /// 32 floats of 4 bits and a power of two.
    MXFP4,
    /// 64 floats of 4 bits, with a float of 8 bits as the scale for every 16.
    NVFP4,
    /// A block of [`Format::NVFP4`] and then an F32 that multiplies it: the scale that a file keeps for the whole
    /// matrix. All the blocks of a row must have the same one. Only memory holds this format.
    NVFP4_SCALED,
    /// An F32 scale, which a checkpoint keeps apart, and then 128 floats of 8 bits (E4M3). Only memory holds this format.
    FP8,
}

/// Which description a format has.
#[derive(Clone, Copy)]
enum Layout {
    /// One float, of so many bytes.
    Float(usize),
    Block(&'static Block),
    Lattice(&'static Lattice),
    Minifloats(&'static Minifloats),
}

/// In place of the number of a format that GGUF files lack.
const NO_GGML_TYPE: u32 = u32::MAX;

impl Format {
    /// Every format that this build reads: in a browser, the [basic](Self::BASIC) ones. Its length grows, so it is not
    /// public API.
    #[doc(hidden)]
    pub const ALL: [Self; if cfg!(target_family = "wasm") { 15 } else { 27 }] =
        *Self::KNOWN.first_chunk().expect("it is no longer than that");

    const KNOWN: [Self; 27] = [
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
        Self::IQ3_S,
        Self::IQ3_XXS,
        Self::IQ2_S,
        Self::IQ2_XS,
        Self::IQ2_XXS,
        Self::IQ1_S,
        Self::IQ1_M,
        Self::Q2_0,
        Self::MXFP4,
        Self::NVFP4,
        Self::NVFP4_SCALED,
        Self::FP8,
    ];

    /// The sixteen levels of the two IQ4 formats.
    pub const IQ4_LEVELS: [i8; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

    /// What a back end runs unless it says otherwise. This list never grows.
    pub const BASIC: &[Self] = Self::ALL.split_at(15).0;

    /// Its name, its number in GGUF files, and its layout.
    const fn facts(self) -> (&'static str, u32, Layout) {
        match self {
            Self::F32 => ("f32", 0, Layout::Float(4)),
            Self::F16 => ("f16", 1, Layout::Float(2)),
            Self::BF16 => ("bf16", 30, Layout::Float(2)),
            Self::Q8_0 => ("q8_0", 8, Layout::Block(&layouts::Q8_0)),
            Self::Q4_0 => ("q4_0", 2, Layout::Block(&layouts::Q4_0)),
            Self::Q4_1 => ("q4_1", 3, Layout::Block(&layouts::Q4_1)),
            Self::Q5_0 => ("q5_0", 6, Layout::Block(&layouts::Q5_0)),
            Self::Q5_1 => ("q5_1", 7, Layout::Block(&layouts::Q5_1)),
            Self::Q2_K => ("q2_k", 10, Layout::Block(&layouts::Q2_K)),
            Self::Q3_K => ("q3_k", 11, Layout::Block(&layouts::Q3_K)),
            Self::Q4_K => ("q4_k", 12, Layout::Block(&layouts::Q4_K)),
            Self::Q5_K => ("q5_k", 13, Layout::Block(&layouts::Q5_K)),
            Self::Q6_K => ("q6_k", 14, Layout::Block(&layouts::Q6_K)),
            Self::IQ4_NL => ("iq4_nl", 20, Layout::Block(&layouts::IQ4_NL)),
            Self::IQ4_XS => ("iq4_xs", 23, Layout::Block(&layouts::IQ4_XS)),
            Self::IQ3_S => ("iq3_s", 21, Layout::Lattice(&lattice::IQ3_S)),
            Self::IQ3_XXS => ("iq3_xxs", 18, Layout::Lattice(&lattice::IQ3_XXS)),
            Self::IQ2_S => ("iq2_s", 22, Layout::Lattice(&lattice::IQ2_S)),
            Self::IQ2_XS => ("iq2_xs", 17, Layout::Lattice(&lattice::IQ2_XS)),
            Self::IQ2_XXS => ("iq2_xxs", 16, Layout::Lattice(&lattice::IQ2_XXS)),
            Self::IQ1_S => ("iq1_s", 19, Layout::Lattice(&lattice::IQ1_S)),
            Self::IQ1_M => ("iq1_m", 29, Layout::Lattice(&lattice::IQ1_M)),
            Self::Q2_0 => ("q2_0", 42, Layout::Block(&layouts::Q2_0)),
            Self::MXFP4 => ("mxfp4", 39, Layout::Minifloats(&minifloat::MXFP4)),
            Self::NVFP4 => ("nvfp4", 40, Layout::Minifloats(&minifloat::NVFP4)),
            Self::NVFP4_SCALED => {
                ("nvfp4_scaled", NO_GGML_TYPE, Layout::Minifloats(&minifloat::NVFP4_SCALED))
            }
            Self::FP8 => ("fp8", NO_GGML_TYPE, Layout::Minifloats(&minifloat::FP8)),
        }
    }

    /// The name in lower case, such as `q4_k`.
    pub const fn name(self) -> &'static str {
        self.facts().0
    }

    /// The number that GGUF files give it, or `u32::MAX` if only memory holds it.
    pub const fn ggml_type(self) -> u32 {
        self.facts().1
    }

    /// Whether GGUF files can hold it.
    #[doc(hidden)]
    pub const fn is_in_gguf(self) -> bool {
        self.ggml_type() != NO_GGML_TYPE
    }

    /// Where a block of integers has its fields; `None` for floats, lattices and minifloats.
    #[doc(hidden)]
    pub const fn block(self) -> Option<&'static Block> {
        if let Layout::Block(block) = self.facts().2 { Some(block) } else { None }
    }

    /// Where a block of IQ1, IQ2 or IQ3 has its fields.
    #[doc(hidden)]
    pub const fn lattice(self) -> Option<&'static Lattice> {
        if let Layout::Lattice(lattice) = self.facts().2 { Some(lattice) } else { None }
    }

    /// Where a block of FP4 or FP8 has its fields.
    #[doc(hidden)]
    pub const fn minifloats(self) -> Option<&'static Minifloats> {
        if let Layout::Minifloats(minifloats) = self.facts().2 { Some(minifloats) } else { None }
    }

    /// Values in one block; 1 for the float formats.
    pub const fn block_len(self) -> usize {
        match self.facts().2 {
            Layout::Float(_) => 1,
            Layout::Block(&Block { len, .. }) | Layout::Minifloats(&Minifloats { len, .. }) => len,
            Layout::Lattice(_) => lattice::LEN,
        }
    }

    /// Bytes in one block.
    pub const fn block_bytes(self) -> usize {
        match self.facts().2 {
            Layout::Float(bytes)
            | Layout::Block(&Block { bytes, .. })
            | Layout::Lattice(&Lattice { bytes, .. })
            | Layout::Minifloats(&Minifloats { bytes, .. }) => bytes,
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
        decode::blocks(self, bytes, values)
    }

    /// Stores `values` as whole blocks. Refuses, before writing anything, a value that is not finite or
    /// is past the format's range, and the formats that are only read: Q4_1, Q2_0, Q2_K, Q3_K, the IQs,
    /// the FP4s and FP8.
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
