//! Windows onto matrices that the host holds, and the copies that fill them.

mod copier;
mod feeder;
mod repack;

use std::ops::Range;
use std::sync::Arc;

use surefoot_core::streaming::{Copier, Origin, RowCopy, Streaming, Window};
use surefoot_core::{Buffer, Error, Result, WeightInfo};

use crate::context::Context;
use crate::layout::weight_parts;
use crate::memory::{Allocator, Split};
use crate::target::Target;
use crate::weights::Weight;

pub(crate) use feeder::Feeder;
#[cfg(test)]
pub(crate) use repack::kernel as repack_kernel;

/// A [`RowCopy`] that has been checked. Without `from` its rows are the host's.
pub(crate) struct Rows {
    from: Option<Arc<Weight>>,
    rows: Range<usize>,
    to: Arc<Weight>,
    first_row: usize,
}

pub(crate) fn checked(allocator: &Arc<Allocator>, copies: &[RowCopy<'_>]) -> Result<Vec<Rows>> {
    let foreign = || Error::internal("cannot copy rows", "that is not a window of this device");
    let window = |buffer: &Buffer| {
        let is_own = |it: &Arc<Weight>| it.memory.buffers.iter().all(|buffer| buffer.is_on(allocator));
        Some(buffer.get::<Weight>()?).filter(is_own).ok_or_else(foreign)
    };
    let check = |copy: &RowCopy<'_>| {
        let to = window(copy.to)?;
        let from = if let Origin::Window(from) = copy.from { Some(window(from)?) } else { None };
        let source = to.source.as_ref().ok_or_else(foreign)?.info();
        copy.check(from.as_ref().map_or(source, |from| &from.info), &to.info)?;
        Ok(Rows { from, rows: copy.rows.clone(), to, first_row: copy.first_row })
    };
    copies.iter().map(check).collect()
}

/// The buffers of windows that share them: the first holds each window's first part, and so on.
fn overlaid_sizes<'a>(target: &Target, infos: impl Iterator<Item = &'a WeightInfo>) -> Result<Vec<u64>> {
    let mut sizes = vec![];
    for info in infos {
        for (part, bytes) in weight_parts(target, info)?.sizes().enumerate() {
            sizes.resize(sizes.len().max(part + 1), 0);
            sizes[part] = bytes.max(sizes[part]);
        }
    }
    Ok(sizes)
}

impl Streaming for Context {
    fn weight_bytes(&self, info: &WeightInfo) -> u64 {
        self.overlaid_bytes(&[info])
    }

    fn overlaid_bytes(&self, infos: &[&WeightInfo]) -> u64 {
        let target = &self.allocator.device.target;
        // A shape that has no layout is refused when its window is made.
        let unpadded = |_| infos.iter().map(|info| info.bytes()).max().unwrap_or(0);
        overlaid_sizes(target, infos.iter().copied())
            .map_or_else(unpadded, |sizes| target.blocks.total(sizes))
    }

    fn create_overlaid(&self, windows: &[Window]) -> Result<Vec<Buffer>> {
        let (allocator, target) = (&self.allocator, &self.allocator.device.target);
        let sizes = overlaid_sizes(target, windows.iter().map(|window| &window.info))?;
        let shared = allocator.buffers("hold the weights that it streams", &sizes)?;
        let create = |window: &Window| {
            let parts = weight_parts(target, &window.info)?;
            let memory = Split { buffers: shared[..parts.iter().count()].to_vec(), parts };
            Weight::window(allocator, window, memory).map(Buffer::new)
        };
        windows.iter().map(create).collect()
    }

    fn create_copier(&self, staging: u64) -> Result<Box<dyn Copier>> {
        Ok(Box::new(copier::WgpuCopier::new(self, staging)?))
    }
}
