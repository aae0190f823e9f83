//! Weights in their final layout: a table as it is, and a matrix in [`panels`].

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use surefoot_core::panels::{self, Panels};
use surefoot_core::{Error, PIECE_ROWS, Result, Role, WeightInfo};

use crate::kernels::KernelFormat;
use crate::memory::{Arena, Block};
use crate::simd::LANES;

/// The states of a piece.
const EMPTY: u8 = 0;
const FILLING: u8 = 1;
const FILLED: u8 = 2;

/// A matrix or a table, which is filled piece by piece and then only read.
pub struct Weight {
    info: WeightInfo,
    format: KernelFormat,
    memory: Block,
    pieces: Vec<AtomicU8>,
}

/// The bytes that a weight takes here.
pub fn stored_bytes(info: &WeightInfo) -> u64 {
    stored_rows(info.role, info.rows) as u64 * panels::row_bytes(info) as u64
}

fn stored_rows(role: Role, rows: usize) -> usize {
    if role == Role::Matrix { rows.next_multiple_of(LANES) } else { rows }
}

impl Weight {
    #[cfg(not(target_family = "wasm"))]
    pub fn info(&self) -> &WeightInfo {
        &self.info
    }

    pub fn new(arena: &Arena, info: &WeightInfo) -> Result<Self> {
        let undeclared =
            || Error::internal(format!("cannot store {}", info.name), "its format has no kernel");
        let format = KernelFormat::of(info.format).ok_or_else(undeclared)?;
        let memory = arena.allocate(&info.name, stored_bytes(info))?;
        let pieces = (0..info.rows.div_ceil(PIECE_ROWS)).map(|_| AtomicU8::new(EMPTY)).collect();
        Ok(Self { info: info.clone(), format, memory, pieces })
    }

    /// See [`Backend::upload`](surefoot_core::Backend::upload).
    pub fn upload(&self, first_row: usize, bytes: &[u8]) -> Result<()> {
        let WeightInfo { ref name, role, format, .. } = self.info;
        let (row_bytes, end) = (self.info.row_bytes(), first_row + self.info.piece_rows(first_row, bytes)?);
        let pieces = &self.pieces[first_row / PIECE_ROWS..end.div_ceil(PIECE_ROWS)];
        if !pieces.iter().all(|piece| piece.compare_exchange(EMPTY, FILLING, Relaxed, Relaxed).is_ok()) {
            return Err(Error::internal(format!("cannot upload {name}"), "some rows were uploaded before"));
        }
        let stride = panels::row_bytes(&self.info);
        // SAFETY: the whole block is read only through `Filled`, which needs these pieces to be filled.
        let memory = unsafe { self.memory.shared() };
        // SAFETY: this call alone has claimed the pieces, and no panel spans two pieces.
        let target = unsafe { memory.part(first_row * stride..stored_rows(role, end) * stride) };
        if role == Role::Matrix {
            for (rows, panel) in bytes.chunks(LANES * row_bytes).zip(target.chunks_exact_mut(LANES * stride))
            {
                panels::pack(format, rows, row_bytes, panel);
            }
        } else {
            target.copy_from_slice(bytes);
        }
        pieces.iter().for_each(|piece| piece.store(FILLED, Release));
        Ok(())
    }
}

/// A weight that has been wholly uploaded.
pub struct Filled(Arc<Weight>);

impl Filled {
    /// Checks that `weight` is complete, and is what the graph expects.
    pub fn new(weight: Arc<Weight>, expected: &WeightInfo) -> Result<Self> {
        let facts = |info: &WeightInfo| (info.role, info.format, info.rows, info.cols);
        let complete = weight.pieces.iter().all(|piece| piece.load(Acquire) == FILLED);
        if complete && facts(&weight.info) == facts(expected) {
            return Ok(Self(weight));
        }
        let why = "its buffer has another shape or format, or is not wholly uploaded";
        Err(Error::internal(format!("cannot bind {}", expected.name), why))
    }

    pub fn info(&self) -> &WeightInfo {
        &self.0.info
    }

    pub fn format(&self) -> KernelFormat {
        self.0.format
    }

    /// The values of a table.
    pub fn table(&self) -> &[f32] {
        self.0.memory.as_slice()
    }

    /// Some panels of a matrix.
    pub fn panels(&self, range: Range<usize>) -> &[u8] {
        let panel_bytes = LANES * panels::row_bytes(self.info());
        &self.0.memory.as_slice()[range.start * panel_bytes..range.end * panel_bytes]
    }

    /// Writes one row of a matrix to `bytes`, as a file holds it.
    pub fn read_row(&self, row: usize, bytes: &mut [u8]) {
        panels::read_row(self.info().format, self.panels(row / LANES..row / LANES + 1), row % LANES, bytes);
    }
}

impl Panels for Filled {
    fn info(&self) -> &WeightInfo {
        &self.0.info
    }

    fn bytes(&self) -> &[u8] {
        self.0.memory.as_slice()
    }
}
