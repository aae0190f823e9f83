//! A layer's keys and values, and the formats in which they are kept.

use std::fmt;
use std::str::FromStr;

use super::{Graph, Op};
use crate::{Error, ErrorKind, PAGE_TOKENS, Result, setting};

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CacheFormat {
    /// Rounded to F16.
    #[default]
    F16,
    /// A signed byte for each value. Each [group](Self::GROUP) of a head has an F16 scale, which is its largest
    /// magnitude over 127, and a value is the nearest multiple of that from -127 to 127 times. A group that holds a NaN,
    /// or whose scale overflows, has a scale that is not finite, so it spoils the result as it would in F16.
    Q8_0,
}

impl CacheFormat {
    /// Neighbouring values of a head that share a scale. A head's last group may be shorter.
    pub const GROUP: usize = 32;

    /// The name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
        }
    }

    /// The bytes of one key or value of so many numbers, with no padding.
    pub fn head_bytes(self, head_dim: usize) -> usize {
        match self {
            Self::F16 => 2 * head_dim,
            Self::Q8_0 => head_dim + 2 * head_dim.div_ceil(Self::GROUP),
        }
    }
}

impl fmt::Display for CacheFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for CacheFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        [Self::F16, Self::Q8_0].into_iter().find(|it| it.name().eq_ignore_ascii_case(name.trim())).ok_or_else(
            || {
                let (what, fix) =
                    (format!("cannot use {}", setting("kv_cache").to(name)), "Give f16 or q8_0.");
                Error::new(ErrorKind::Usage, what, "that is not a format of the cache", fix)
            },
        )
    }
}

/// One layer's keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheInfo {
    /// Key heads, and as many value heads.
    pub kv_heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// How many positions a query sees, its own included; `None` is all of them.
    pub window: Option<usize>,
    /// Which of a sequence's page tables it uses: the index of `window` in [`Graph::windows`].
    pub table: usize,
    /// How it is stored. F16, for a back end without [`Ability::QuantizedCache`](crate::Ability).
    pub format: CacheFormat,
}

impl CacheInfo {
    /// One in F16 that has these fields.
    pub fn new(kv_heads: usize, head_dim: usize, window: Option<usize>, table: usize) -> Self {
        Self { kv_heads, head_dim, window, table, format: CacheFormat::F16 }
    }

    /// Bytes in one page: keys and values for [`PAGE_TOKENS`] positions.
    pub fn page_bytes(&self) -> u64 {
        (2 * PAGE_TOKENS) as u64 * self.kv_heads as u64 * self.format.head_bytes(self.head_dim) as u64
    }

    /// The first position that the query at `position` sees.
    pub fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

impl Graph {
    /// This graph with every attention's cache in `format`.
    #[doc(hidden)]
    pub fn with_cache_format(mut self, format: CacheFormat) -> Self {
        for node in &self.nodes {
            if let Op::Attention(attention) = node.op {
                self.caches[attention.cache.0].format = format;
            }
        }
        self
    }
}
