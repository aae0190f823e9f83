//! How weights, caches and recurrent states lie in a device's memory. `formats.cl`, `cache.cl` and
//! `delta_net.cl` read them.

use std::iter::repeat_n;

use surefoot_core::{CacheInfo, Format, PAGE_TOKENS, Result, Role, StateInfo, WeightInfo};
use surefoot_gpu::{Parts, undeclared};

/// The formats that it runs.
pub(crate) const FORMATS: [Format; 27] = {
    use Format::*;
    [
        F32,
        F16,
        BF16,
        Q8_0,
        Q4_0,
        Q4_1,
        Q5_0,
        Q5_1,
        Q2_K,
        Q3_K,
        Q4_K,
        Q5_K,
        Q6_K,
        IQ4_NL,
        IQ4_XS,
        IQ3_S,
        IQ3_XXS,
        IQ2_S,
        IQ2_XS,
        IQ2_XXS,
        IQ1_S,
        IQ1_M,
        Q2_0,
        MXFP4,
        NVFP4,
        NVFP4_SCALED,
        FP8,
    ]
};

/// Rows of a matrix that are interleaved. Eight vectors of 16 bytes fill a GPU's cache line.
pub(crate) const TILE_ROWS: usize = 8;

/// Values of a row that a thread unpacks at once. A float format is stored in blocks of as many.
pub(crate) const UNIT: usize = 32;

/// Values of a head that are loaded at once.
pub(crate) const HEAD_PIECE: usize = 8;

/// The values and the bytes in a block.
pub(crate) fn block(format: Format) -> (usize, usize) {
    let len = format.block_len().max(UNIT);
    (len, len / format.block_len() * format.block_bytes())
}

/// The lengths of the pieces that a block is cut into: vectors of 16 bytes that line up with its levels. The
/// bytes before those are cut into rising powers of two, and the bytes after them into falling ones. A lattice is read
/// in words, and MXFP4's odd size leaves its vectors aligned only to eight bytes.
fn pieces(format: Format) -> impl Iterator<Item = usize> {
    let (before, vector) = match (format.block(), format.minifloats()) {
        (Some(block), _) => (block.levels.low.at % 16, 16),
        (_, Some(block)) => (block.elements.at, if format == Format::MXFP4 { 8 } else { 16 }),
        _ => format.lattice().map_or((0, 16), |block| (block.bytes % 4, 4)),
    };
    let rest = block(format).1 - before;
    let powers = |bytes: usize| [1, 2, 4, 8].into_iter().filter(move |power| bytes & power != 0);
    powers(before).chain(repeat_n(vector, rest / vector)).chain(powers(rest % vector).rev())
}

/// The bytes that each row of a matrix takes.
fn stored_row_bytes(info: &WeightInfo) -> usize {
    let (len, bytes) = block(info.format);
    info.cols.div_ceil(len) * bytes
}

/// How a weight is dealt out over buffers of `buffer_bytes`.
pub(crate) fn weight_parts(info: &WeightInfo, buffer_bytes: usize) -> Result<Parts> {
    match info.role {
        Role::Table => Ok(Parts::of_table(info)),
        _ if !FORMATS.contains(&info.format) => Err(undeclared(info.format)),
        _ => Ok(Parts::of_matrix(info.rows, TILE_ROWS, stored_row_bytes(info) as u64, buffer_bytes)),
    }
}

/// Whole rows of a matrix, as files hold them, in tiles. What the rows do not fill is zero.
pub(crate) fn repack(info: &WeightInfo, rows: &[u8]) -> Vec<u8> {
    let (row_bytes, (_, block_bytes)) = (info.row_bytes(), block(info.format));
    let pieces: Vec<usize> = pieces(info.format).collect();
    let tile_bytes = TILE_ROWS * stored_row_bytes(info);
    let mut packed = vec![0; rows.len().div_ceil(TILE_ROWS * row_bytes) * tile_bytes];
    for (tile, rows) in packed.chunks_mut(tile_bytes).zip(rows.chunks(TILE_ROWS * row_bytes)) {
        for (lane, row) in rows.chunks(row_bytes).enumerate() {
            for (mut to, mut from) in tile.chunks_mut(TILE_ROWS * block_bytes).zip(row.chunks(block_bytes)) {
                for &len in &pieces {
                    let (piece, rest) = from.split_at(len.min(from.len()));
                    let place = &mut to[lane * len..];
                    // A length that the compiler knows makes a copy one move, not a call.
                    match piece.len() {
                        16 => place[..16].copy_from_slice(piece),
                        8 => place[..8].copy_from_slice(piece),
                        4 => place[..4].copy_from_slice(piece),
                        other => place[..other].copy_from_slice(piece),
                    }
                    (to, from) = (&mut to[TILE_ROWS * len..], rest);
                }
            }
        }
    }
    packed
}

/// The bytes of the keys in `pages` pages. The values take as many.
pub(crate) fn cache_bytes(info: &CacheInfo, pages: usize) -> u64 {
    let head = info.format.head_bytes(info.head_dim.next_multiple_of(HEAD_PIECE));
    let page = PAGE_TOKENS as u64 * (info.kv_heads * head) as u64;
    page.saturating_mul(pages as u64)
}

/// How a state's matrices are dealt out over buffers of `buffer_bytes`. They are cut between value heads, so that
/// the slot that a head reads and the one that it writes lie in the same buffer.
pub(crate) fn state_parts(info: &StateInfo, slots: usize, buffer_bytes: usize) -> Parts {
    let head = 4 * info.key_dim as u64 * info.value_dim as u64;
    Parts::new(info.value_heads, head.saturating_mul(slots as u64), buffer_bytes)
}

/// The bytes of the rows that one slot's convolution still needs.
pub(crate) fn slot_history_bytes(info: &StateInfo) -> u64 {
    (4 * (info.taps as u64 - 1)).saturating_mul(info.channels() as u64)
}

/// The same for all slots. OpenCL has no empty buffers.
pub(crate) fn history_bytes(info: &StateInfo, slots: usize) -> u64 {
    slot_history_bytes(info).saturating_mul(slots as u64).max(4)
}
