//! How weights and caches lie in a device's memory. `kernels/parts/weights.cl` and `cache.cl` read them.

use std::iter::repeat_n;

use surefoot_core::{CacheInfo, Format, PAGE_TOKENS, PIECE_ROWS, Role, WeightInfo};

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

/// The lengths of the pieces that a block is cut into: vectors of 16 bytes, and its scales around them.
fn pieces(format: Format) -> impl Iterator<Item = usize> {
    let (before, after): (&[usize], &[usize]) = match format {
        Format::F32 | Format::F16 | Format::BF16 | Format::Q4_K | Format::Q5_K => (&[], &[]),
        Format::Q8_0 | Format::Q4_0 | Format::IQ4_NL => (&[2], &[]),
        Format::Q4_1 => (&[4], &[]),
        Format::Q5_0 => (&[2, 4], &[]),
        Format::Q5_1 => (&[4, 4], &[]),
        Format::IQ4_XS => (&[8], &[]),
        Format::Q2_K => (&[], &[4]),
        Format::Q3_K => (&[], &[8, 4, 2]),
        Format::Q6_K => (&[], &[2]),
        _ => unreachable!("the conformance suite runs every format"),
    };
    let vectors = (block(format).1 - before.iter().chain(after).sum::<usize>()) / 16;
    before.iter().copied().chain(repeat_n(16, vectors)).chain(after.iter().copied())
}

/// The bytes that `rows` rows of a weight take.
pub(crate) fn stored_bytes(info: &WeightInfo, rows: usize) -> u64 {
    if info.role == Role::Table {
        return rows as u64 * info.row_bytes() as u64;
    }
    let (len, bytes) = block(info.format);
    rows.next_multiple_of(TILE_ROWS) as u64 * (info.cols.div_ceil(len) * bytes) as u64
}

/// The rows in each buffer of a weight but its last. Only a matrix can have several, and they part
/// where its uploads do.
pub(crate) fn part_rows(info: &WeightInfo, buffer_bytes: usize) -> usize {
    if info.role == Role::Table || stored_bytes(info, info.rows) <= buffer_bytes as u64 {
        return info.rows;
    }
    let pieces = buffer_bytes as u64 / stored_bytes(info, PIECE_ROWS);
    (pieces.max(1) as usize * PIECE_ROWS).min(info.rows)
}

/// The first row and the number of rows in each buffer of a weight.
pub(crate) fn parts(info: &WeightInfo, buffer_bytes: usize) -> impl Iterator<Item = (usize, usize)> {
    let (all, each) = (info.rows, part_rows(info, buffer_bytes));
    (0..all).step_by(each).map(move |first| (first, each.min(all - first)))
}

/// Whole rows of a matrix, as files hold them, in tiles. What the rows do not fill is zero.
pub(crate) fn repack(info: &WeightInfo, rows: &[u8]) -> Vec<u8> {
    let (row_bytes, (_, block_bytes)) = (info.row_bytes(), block(info.format));
    let pieces: Vec<usize> = pieces(info.format).collect();
    let mut packed = vec![0; stored_bytes(info, rows.len() / row_bytes) as usize];
    let tiles = packed.chunks_mut(stored_bytes(info, TILE_ROWS) as usize);
    for (tile, rows) in tiles.zip(rows.chunks(TILE_ROWS * row_bytes)) {
        for (lane, row) in rows.chunks(row_bytes).enumerate() {
            for (mut to, mut from) in tile.chunks_mut(TILE_ROWS * block_bytes).zip(row.chunks(block_bytes)) {
                for &len in &pieces {
                    let (piece, rest) = from.split_at(len.min(from.len()));
                    match <[u8; 16]>::try_from(piece) {
                        // A length that the compiler knows makes this one move, not a call.
                        Ok(vector) => to[lane * 16..][..16].copy_from_slice(&vector),
                        Err(_) => to[lane * len..][..piece.len()].copy_from_slice(piece),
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
    let page = 2 * PAGE_TOKENS as u64 * (info.kv_heads * info.head_dim.next_multiple_of(HEAD_PIECE)) as u64;
    page.saturating_mul(pages as u64)
}
