//! The kernels by name, and one launch of one.

use std::fmt;

use bytemuck::Pod;
use surefoot_core::CacheFormat;

use crate::layout::Layout;
use crate::target::Generation;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// One that has no variants and no dynamic shared memory.
    Plain(&'static str),
    /// One that has a variant for each padded head size.
    ForHeads(&'static str, usize),
    /// One that also has a variant for each format of the cache, and takes up to so many KiB of dynamic shared memory.
    ForCache { name: &'static str, format: CacheFormat, size: usize, kibibytes: usize },
    /// Fine-tuning's attention or a derivative of it, for a padded head size.
    Attend(&'static str, usize),
    /// One that has no variants, and takes up to so many KiB of dynamic shared memory.
    Dynamic(&'static str, usize),
    /// `matvec`, or one of those that read experts as it does.
    Matvec(&'static str, Formats),
    /// A product of up to so many tokens, which reads its weights as `matvec` does.
    Batch(usize),
    /// A product of F16 or BF16 arrays.
    HalfProduct(&'static str),
    /// A warp takes `tiles` tiles of weights, and a block `tokens` tokens.
    Matmul { tiles: usize, tokens: usize, formats: Formats },
}

/// Which variant of a product's kernel. Those of matmul read either the basic formats or the others,
/// and the other extended ones read both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Formats {
    Basic,
    Extended,
}

impl Formats {
    pub fn of<'a>(matrices: impl IntoIterator<Item = &'a Layout>) -> Self {
        if matrices.into_iter().any(Layout::is_extended) { Self::Extended } else { Self::Basic }
    }

    fn suffix(self) -> &'static str {
        if self == Self::Extended { "_extended" } else { "" }
    }
}

impl Kernel {
    pub const MATVEC: Self = Self::Matvec("matvec", Formats::Basic);

    /// The dynamic shared memory that a block may ask for. For matmul it is `SHARED_BYTES` in its source.
    pub fn most_shared_bytes(self, generation: Generation) -> usize {
        1024 * match (self, generation) {
            (Self::Plain(_) | Self::ForHeads(..), _) => 0,
            (Self::Dynamic(_, kibibytes) | Self::ForCache { kibibytes, .. }, _) => kibibytes,
            (Self::Attend(_, size), _) => 34 + size / 4,
            (Self::HalfProduct(_), Generation::Hopper) => 192,
            (Self::HalfProduct(_), _) => 96,
            (Self::Matvec(..) | Self::Batch(_), Generation::Turing) => 64,
            (Self::Matmul { .. }, Generation::Turing) => 32,
            (_, Generation::Ampere) => 99,
            (Self::Matmul { tiles, tokens, .. }, Generation::Hopper) if tiles == 1 || tokens < 64 => 112,
            (_, Generation::Hopper) => 227,
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(name) | Self::Dynamic(name, _) | Self::HalfProduct(name) => f.write_str(name),
            Self::ForHeads(name, size) | Self::Attend(name, size) => write!(f, "{name}_{size}"),
            Self::ForCache { name, format: CacheFormat::F16, size, .. } => write!(f, "{name}_{size}"),
            Self::ForCache { name, format, size, .. } => write!(f, "{name}_{format}_{size}"),
            Self::Matvec(name, formats) => write!(f, "{name}{}", formats.suffix()),
            Self::Batch(tokens) => write!(f, "matvec_{tokens}"),
            Self::Matmul { tiles, tokens, formats } => {
                write!(f, "matmul{}_{tiles}x{tokens}", formats.suffix())
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
    /// The kernel's one struct.
    pub parameters: Vec<u8>,
    /// The node of the graph that it serves.
    pub node: usize,
}

impl Launch {
    pub fn new(kernel: Kernel, grid: [usize; 3], threads: usize, parameters: &impl Pod) -> Self {
        Self {
            kernel,
            // The driver refuses a grid that is too large, so it must not wrap into one that is not.
            grid: grid.map(|side| u32::try_from(side).unwrap_or(u32::MAX)),
            threads: threads as u32,
            shared_bytes: 0,
            parameters: bytemuck::bytes_of(parameters).to_vec(),
            node: 0,
        }
    }

    pub fn with_shared_bytes(self, bytes: usize) -> Self {
        Self { shared_bytes: bytes as u32, ..self }
    }

    /// With all the shared memory that its kernel may ask for.
    pub fn with_most_shared(self, generation: Generation) -> Self {
        Self { shared_bytes: self.kernel.most_shared_bytes(generation) as u32, ..self }
    }
}

/// Whole warps for `count` threads, within a block's limit.
pub fn threads_for(count: usize) -> usize {
    count.next_multiple_of(32).clamp(32, 1024)
}
