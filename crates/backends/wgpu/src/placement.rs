//! Cuts weights and caches into parts that each fit in one binding.

use std::ops::Range;

use surefoot_core::{Bytes, CacheInfo, Error, ErrorKind, PAGE_TOKENS, PIECE_ROWS, Result, Role, WeightInfo};

use crate::layout::Layout;
use crate::target::Target;

/// A weight's rows, or a cache's heads, dealt out over buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Parts {
    items: usize,
    per_part: usize,
    pub item_bytes: u64,
}

impl Parts {
    pub fn of_weight(target: &Target, info: &WeightInfo) -> Result<Self> {
        let what = || format!("cannot hold {}", info.name);
        if info.role == Role::Table {
            require_binding(target, info.bytes(), what, "it", "Try a smaller --context.")?;
            return Ok(Self { items: info.rows, per_part: info.rows, item_bytes: info.row_bytes() as u64 });
        }
        let row_bytes = Layout::new(info.format, info.cols).row_bytes as u64;
        require_binding(target, row_bytes, what, "one row", "")?;
        let parts = Self::new(target, info.rows, row_bytes);
        // Whole tiles in every part but the last, where there is room for them.
        let whole =
            Some(parts.per_part / PIECE_ROWS * PIECE_ROWS).filter(|&rows| rows > 0 && parts.len() > 1);
        Ok(Self { per_part: whole.unwrap_or(parts.per_part), ..parts })
    }

    pub fn of_cache(target: &Target, info: &CacheInfo, pages: usize) -> Result<Self> {
        let head_bytes = (2 * 2 * PAGE_TOKENS * info.head_dim.next_multiple_of(4)) as u64;
        let head_bytes = head_bytes.saturating_mul(pages as u64);
        let what = || "cannot hold the KV cache".to_owned();
        require_binding(target, head_bytes, what, "one head", "Try a smaller --context.")?;
        Ok(Self::new(target, info.kv_heads, head_bytes))
    }

    fn new(target: &Target, items: usize, item_bytes: u64) -> Self {
        let per_part = (target.binding_bytes as u64 / item_bytes.max(1)) as usize;
        Self { items, per_part: per_part.clamp(1, items.max(1)), item_bytes }
    }

    pub fn len(&self) -> usize {
        self.items.div_ceil(self.per_part)
    }

    /// The items of each part.
    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let Self { items, per_part, .. } = *self;
        (0..items).step_by(per_part).map(move |first| first..items.min(first + per_part))
    }

    pub fn bytes(&self) -> u64 {
        self.item_bytes.saturating_mul(self.items as u64)
    }
}

/// Refuses something that cannot be cut and is larger than a binding. As with too little memory, a
/// smaller context or another device may do.
pub(crate) fn require_binding(
    target: &Target,
    bytes: u64,
    what: impl FnOnce() -> String,
    piece: &str,
    fix: &str,
) -> Result<()> {
    let limit = target.binding_bytes as u64;
    if bytes <= limit {
        return Ok(());
    }
    let why = format!("{piece} takes {}, and this device's buffers end at {}", Bytes(bytes), Bytes(limit));
    let fix = format!("{fix} Another device may have higher limits: see `surefoot devices`.");
    Err(Error::new(ErrorKind::OutOfMemory, what(), why, fix.trim_start()))
}
