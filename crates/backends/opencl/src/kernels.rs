//! Puts the files of `kernels/` together into programs.
//!
//! Sizes are arguments, not constants, so a model needs only a few programs and one or two for each of its
//! formats, and the driver's own cache of them serves every model. Each form of expression is a small program too.

use std::ffi::CStr;

use surefoot_core::batch::NO_STATE;
use surefoot_core::lattice::{Fields, Lattice};
use surefoot_core::sampling::LARGEST_NOISE;
use surefoot_core::{
    Activation, CacheFormat, Format, Index, LENGTH_EPSILON, NOT_FINITE, PAGE_TOKENS, Pooling, SAMPLED,
    WeightInfo,
};
use surefoot_gpu::lattices::{Located, biased_points, located_fields};
use surefoot_gpu::{activation_code, activation_name, index_code, pooling_code};

use crate::layout::{self, FORMATS, HEAD_PIECE, TILE_ROWS, UNIT};
use crate::target::{THREADS, Target};

/// A group of `matmul` takes twice this many rows, and this many tokens.
pub(crate) const MATMUL_SPAN: usize = 64;
pub(crate) const MATMUL_TOKENS: usize = 64;

/// Queries in a tile of `attention_prefill`.
pub(crate) const TILE_TOKENS: usize = 64;

/// Stands for the page table of attention that has no cache.
pub(crate) const NO_TABLE: usize = u32::MAX as usize;

/// Routing keeps two words for each expert in local memory.
pub(crate) const MOST_EXPERTS: usize = 1024;

/// The numbers by which `routed.cl` knows the gatings that are not plain.
pub(crate) const CLAMPED: usize = 1;
pub(crate) const SOFT_CAPPED: usize = 2;

/// `delta_convolve` keeps a channel's taps in registers.
pub(crate) const MOST_TAPS: usize = 4;

/// The columns of a head's matrix that a group of `delta_rule` takes, with a thread for each 16 keys.
pub(crate) const DELTA_COLUMNS: usize = 32;
pub(crate) const LONGEST_KEY: usize = 16 * THREADS / DELTA_COLUMNS;

macro_rules! files {
    ($($name:literal),*) => {
        concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!("../kernels/", $name))),*)
    };
}

/// What is compiled as one program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    /// Every kernel that reads plain matrices of one format. Ragged rows are not whole units long.
    Matrix {
        format: Format,
        ragged: bool,
    },
    /// The products with a stack of experts in one format. Extended ones take biases and any gating.
    Stack {
        format: Format,
        ragged: bool,
        extended: bool,
    },
    Rows,
    /// An expression, as the definitions that `map.cl` needs.
    Map {
        definitions: String,
        sums: bool,
    },
    Attention(AttentionKind),
    Indexer,
    Convolution,
    Routing,
    DeltaNet,
    Sample,
    Arrays,
}

/// What the kernels of attention are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AttentionKind {
    pub format: CacheFormat,
    pub sinks: bool,
    pub bias: bool,
    pub distance_bias: bool,
    pub selection: bool,
}

/// An instance of `matvec.cl`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matvec {
    pub name: &'static str,
    pub tokens: usize,
    pub slices: usize,
    normed: bool,
}

impl Matvec {
    /// For one token. A `wide` one has more threads for each row, for matrices too short to fill the device.
    pub fn single(target: &Target, normed: bool, wide: bool) -> Self {
        let (name, slices) = match (normed, wide && target.wide_slices > target.slices) {
            (false, false) => ("matvec", target.slices),
            (true, false) => ("matvec_normed", target.slices),
            (false, true) => ("matvec_wide", target.wide_slices),
            // The norm takes too many registers for a larger group.
            (true, true) => ("matvec_normed_wide", target.wide_slices.min(THREADS / TILE_ROWS)),
        };
        Self { name, tokens: 1, slices, normed }
    }

    /// For a few tokens.
    pub const BATCHED: Self =
        Self { name: "matvec_batched", tokens: 4, slices: THREADS / TILE_ROWS, normed: false };

    /// For one token of an expert, and for a few. Experts have short rows, which few threads can share.
    pub fn routed(target: &Target) -> [Self; 2] {
        [Self::single(target, false, false), Self { slices: target.slices, ..Self::BATCHED }]
    }

    fn text(self) -> String {
        let Self { name, tokens, slices, normed } = self;
        let settings = [
            ("NAME", name.to_owned()),
            ("TOKENS", tokens.to_string()),
            ("SLICES", slices.to_string()),
            ("NORMED", u8::from(normed).to_string()),
        ];
        let define = |(name, value)| format!("#undef {name}\n#define {name} {value}\n");
        settings.map(define).concat() + files!("matvec.cl")
    }
}

fn defines(numbers: impl IntoIterator<Item = (impl AsRef<str>, usize)>) -> String {
    numbers.into_iter().map(|(name, number)| format!("#define {} {number}u\n", name.as_ref())).collect()
}

/// What the programs that read `format` start with.
fn format_text(format: Format, ragged: bool, target: &Target) -> String {
    let (block_len, block_bytes) = layout::block(format);
    let minifloats = format.minifloats().map(|_| files!("parts/minifloats.cl").to_owned());
    let own_file = format.lattice().map(lattice_text).or(minifloats);
    let levels = Format::IQ4_LEVELS.map(|level| level.cast_unsigned() ^ 0x80);
    let levels: Vec<_> =
        levels.as_chunks().0.iter().map(|&four| format!("{}u", u32::from_le_bytes(four))).collect();
    let mut text = defines(FORMATS.map(|format| (format.name().to_uppercase(), format as usize)));
    text += &defines([
        ("FORMAT", format as usize),
        ("BLOCK_LEN", block_len),
        ("BLOCK_BYTES", block_bytes),
        ("RAGGED", ragged.into()),
        ("APART", own_file.is_some().into()),
        ("TILE_ROWS", TILE_ROWS),
        ("MATMUL_SPAN", MATMUL_SPAN),
        ("MATMUL_TOKENS", MATMUL_TOKENS),
        ("CONVERT_BY_BITS", target.convert_by_bits),
        ("BY_POSITION", index_code(Index::Position) as usize),
        ("BY_SEGMENT", index_code(Index::Segment) as usize),
    ]);
    text += &format!("#define IQ4_LEVELS {}\n", levels.join(", "));
    text + files!("parts/formats.cl") + &own_file.unwrap_or_default() + files!("parts/product.cl")
}

fn lattice_text(lattice: &Lattice) -> String {
    let unit = Located { name: "UNIT", fields: lattice.unit, span: 0 };
    let numbers = located_fields(lattice).chain([unit]).flat_map(|Located { name, fields, span }| {
        let Fields { at, width, step, stride } = fields;
        [("AT", at), ("WIDTH", width), ("STEP", step), ("STRIDE", stride), ("SPAN", span)]
            .map(|(what, number)| (format!("{name}_{what}"), number))
    });
    let points: Vec<_> = biased_points(lattice).map(|[x, y]| format!("(uint2)({x}u, {y}u)")).collect();
    let (factor, points) = (lattice.factor, points.join(",\n"));
    defines(numbers)
        + &format!("#define FACTOR {factor:?}f\nconstant uint2 POINTS[] = {{{points}}};\n")
        + files!("parts/lattices.cl")
}

fn dense_text(target: &Target) -> String {
    let mut text = files!("parts/dense.cl", "embed.cl", "matmul.cl").to_owned();
    for normed in [false, true] {
        let mut instances = vec![Matvec::single(target, normed, false), Matvec::single(target, normed, true)];
        instances.dedup_by_key(|instance| instance.name);
        text.extend(instances.into_iter().map(Matvec::text));
    }
    text += &Matvec::BATCHED.text();
    text
}

impl Source {
    pub fn of_matrix(info: &WeightInfo) -> Self {
        Self::Matrix { format: info.format, ragged: !info.cols.is_multiple_of(UNIT) }
    }

    pub fn of_stack(info: &WeightInfo, extended: bool) -> Self {
        Self::Stack { format: info.format, ragged: !info.cols.is_multiple_of(UNIT), extended }
    }

    pub fn text(&self, target: &Target) -> String {
        let mut text = defines([
            ("UNROLLS", target.unroll),
            ("THREADS", THREADS),
            ("PAGE_TOKENS", PAGE_TOKENS),
            ("NO_TABLE", NO_TABLE),
            ("SAMPLED", SAMPLED as usize),
            ("NOT_FINITE", NOT_FINITE as usize),
            ("POOL_FIRST", pooling_code(None) as usize),
            ("POOL_MEAN", pooling_code(Some(Pooling::Mean)) as usize),
            ("POOL_MAX", pooling_code(Some(Pooling::Max)) as usize),
        ]);
        let activations = [Activation::Silu, Activation::GeluTanh, Activation::GeluErf];
        text += &defines(activations.map(|it| (activation_name(it), activation_code(Some(it)) as usize)));
        text += &format!("#define LARGEST_NOISE {LARGEST_NOISE:?}f\n");
        text += files!("parts/base.cl");
        match *self {
            Self::Matrix { format, ragged } => {
                text + &format_text(format, ragged, target) + &dense_text(target)
            }
            Self::Stack { format, ragged, extended } => {
                text += &defines([("EXTENDED", extended.into()), ("CLAMPED", CLAMPED)]);
                text += &format_text(format, ragged, target);
                text += files!("parts/choices.cl", "parts/routed.cl", "matmul.cl");
                text + &Matvec::routed(target).map(Matvec::text).concat()
            }
            Self::Rows => text + files!("parts/heads.cl", "rows.cl"),
            Self::Map { ref definitions, sums } => {
                text + &defines([("SUMS", sums.into())]) + definitions + files!("map.cl")
            }
            Self::Indexer => text + files!("indexer.cl"),
            Self::Convolution => {
                text + &defines([("NO_STATE", NO_STATE as usize)]) + files!("convolution.cl")
            }
            Self::Attention(AttentionKind { format, sinks, bias, distance_bias, selection }) => {
                text += &defines([
                    ("SINKS", sinks.into()),
                    ("BIAS", bias.into()),
                    ("DISTANCE_BIAS", distance_bias.into()),
                    ("SELECTION", selection.into()),
                    ("QUANTIZED", (format == CacheFormat::Q8_0).into()),
                    ("GROUP_PIECES", CacheFormat::GROUP / HEAD_PIECE),
                ]);
                text += files!("parts/heads.cl", "parts/cache.cl", "parts/extras.cl", "cache_write.cl");
                text + files!("attention_decode.cl", "attention_prefill.cl")
            }
            Self::Routing => {
                text + &defines([("MOST_EXPERTS", MOST_EXPERTS)]) + files!("parts/choices.cl", "routing.cl")
            }
            Self::DeltaNet => {
                text += &defines([
                    ("MOST_TAPS", MOST_TAPS),
                    ("DELTA_COLUMNS", DELTA_COLUMNS),
                    ("NO_STATE", NO_STATE as usize),
                ]);
                text += &format!("#define LENGTH_EPSILON {LENGTH_EPSILON:?}f\n");
                text + files!("delta_net.cl")
            }
            Self::Sample => text + files!("sample.cl"),
            Self::Arrays => text + files!("arrays.cl"),
        }
    }

    /// Warnings are off because some compilers print them to standard error.
    pub fn options(&self, target: &Target) -> &'static CStr {
        // A penalty must make the same ties as on any other device.
        if *self == Self::Sample && target.divides_exactly {
            c"-cl-std=CL1.2 -w -cl-fp32-correctly-rounded-divide-sqrt"
        } else {
            c"-cl-std=CL1.2 -w"
        }
    }
}
