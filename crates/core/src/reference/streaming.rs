//! Windows onto the host's matrices, whose rows are simply taken out of their panels.

use std::sync::{Arc, Mutex};

use super::host::{filled, lock};
use super::{Reference, Weight};
use crate::panels::{self, PANEL_ROWS};
use crate::streaming::{Copier, Origin, RowCopy, Streaming, Window};
use crate::{Buffer, Error, Result, WeightInfo};

impl Streaming for Reference {
    fn weight_bytes(&self, info: &WeightInfo) -> u64 {
        info.bytes()
    }

    fn create_overlaid(&self, windows: &[Window]) -> Result<Vec<Buffer>> {
        let largest = windows.iter().map(|window| window.info.bytes()).max().unwrap_or(0);
        let bytes = Arc::new(Mutex::new(filled(largest, u8::MAX)?));
        let weight =
            |Window { info, source }| Weight { info, bytes: Arc::clone(&bytes), source: Some(source) };
        Ok(windows.iter().cloned().map(weight).map(Buffer::new).collect())
    }

    fn create_copier(&self, _: u64) -> Result<Box<dyn Copier>> {
        Ok(Box::new(Self))
    }
}

impl Copier for Reference {
    fn start(&mut self, copies: &[RowCopy<'_>]) -> Result<()> {
        copy(copies)
    }

    fn is_done(&mut self, _: bool) -> Result<bool> {
        Ok(true)
    }
}

pub(super) fn copy(copies: &[RowCopy<'_>]) -> Result<()> {
    for copy in copies {
        let to = copy.to.get::<Weight>()?;
        let source =
            to.source.as_ref().ok_or_else(|| Error::internal("cannot copy rows", "that is no window"))?;
        let (size, mut target) = (to.info.row_bytes(), lock(&to.bytes));
        let rows = copy.rows.clone().zip(target.chunks_exact_mut(size).skip(copy.first_row));
        match copy.from {
            Origin::Host => {
                copy.check(source.info(), &to.info)?;
                for (row, bytes) in rows {
                    let (first, lane) = (row - row % PANEL_ROWS, row % PANEL_ROWS);
                    panels::read_row(to.info.format, source.rows(first..row + 1), lane, bytes);
                }
            }
            Origin::Window(from) => {
                let from = from.get::<Weight>()?;
                copy.check(&from.info, &to.info)?;
                rows.for_each(|(row, bytes)| bytes.copy_from_slice(&lock(&from.bytes)[row * size..][..size]));
            }
        }
    }
    Ok(())
}
