//! How lattices and minifloats lie on the device, and what their shaders need to know. A browser has neither.
//!
//! Their bits stay in the order of a file. A row has two planes: the *body* of each block, which is whole words, and
//! then the *rest* of each, which is its scales or its unit.

use std::ops::Range;

use surefoot_core::Format;
use surefoot_core::lattice::Lattice;
use surefoot_core::minifloat::{Minifloats, Scale};
use surefoot_core::panels::PANEL_ROWS;
use surefoot_gpu::lattices::{Located, biased_points, located_fields};

use crate::kernels::Defines;
use crate::layout::CHUNK;

/// The most bytes in a block of minifloats.
const MOST_BLOCK_BYTES: usize = Format::FP8.block_bytes();

#[derive(Clone, Debug)]
pub(crate) struct Planes {
    format: Format,
    /// Those bytes of a block.
    body: Range<usize>,
    block_bytes: usize,
}

impl Planes {
    pub const fn of(format: Format) -> Option<Self> {
        let body = match (format.lattice(), format.minifloats()) {
            (Some(&Lattice { bytes, .. }), _) => bytes % 4..bytes,
            (_, Some(&Minifloats { len, elements, .. })) => {
                elements.at..elements.at + len / 8 * elements.width
            }
            _ => return None,
        };
        Some(Self { format, body, block_bytes: format.block_bytes() })
    }

    /// Repacks one row, as files hold it.
    #[inline(always)]
    pub fn put_row(&self, from: &[u8], to: &mut [u8]) {
        let (Range { start, end }, rest_bytes) = (self.body.clone(), self.block_bytes - self.body.len());
        let (bodies, rests) = to.split_at_mut(from.len() / self.block_bytes * self.body.len());
        let pairs = from.chunks_exact(self.block_bytes).zip(bodies.chunks_exact_mut(end - start));
        for (index, (block, body)) in pairs.enumerate() {
            body.copy_from_slice(&block[start..end]);
            let (before, after) = rests[index * rest_bytes..][..rest_bytes].split_at_mut(start);
            before.copy_from_slice(&block[..start]);
            after.copy_from_slice(&block[end..]);
        }
    }

    /// Adds what the shaders need for rows of so many `chunks`.
    pub fn define(&self, defines: &mut Defines, chunks: usize) {
        let (block_chunks, body_words) = (self.format.block_len() / CHUNK, self.body.len() / 4);
        defines
            .set("BODY_AT", self.body.start)
            .set("BODY_WORDS", body_words)
            .set("BLOCK_BYTES", self.block_bytes)
            .set("BLOCK_CHUNKS", block_chunks)
            .set("RESTS_AT", chunks / block_chunks * body_words)
            .set("REST_BYTES", self.block_bytes - self.body.len())
            .set("SIGNED", true);
        if let Some(&Minifloats { scales, unit, .. }) = self.format.minifloats() {
            defines.set("MINIFLOATS", true).set("FP8", scales.is_none()).set("HAS_UNIT", unit.is_some());
            defines.set("E8M0", matches!(scales, Some((_, Scale::E8M0))));
        }
        let Some(lattice) = self.format.lattice() else { return };
        let field = |Located { name, fields, span }| {
            let named = Defines::default().with("NAME", name).with("SPAN", span).with("AT", fields.at);
            named.with("WIDTH", fields.width).with("STEP", fields.step).with("STRIDE", fields.stride)
        };
        let before = Format::ALL.into_iter().take_while(|&it| it != self.format).filter_map(Format::lattice);
        defines
            .set("LATTICE", true)
            .set("FIELDS", located_fields(lattice).map(field).collect::<Vec<_>>())
            .set("FIRST_POINT", before.map(|it| it.grid.len()).sum::<usize>())
            .set("SHORT_POINTS", lattice.point_len == 4)
            .set("HIGH_FROM", lattice.high.map_or(0, |_| lattice.low.width))
            .set("SIGN_MOVES", lattice.signs.width == 1)
            .set("SEVEN_SIGNS", lattice.signs.width == 7)
            .set("UNIT_AT", lattice.unit.at)
            .set("UNIT_STEP", lattice.unit.step)
            .set("FACTOR", lattice.factor);
    }
}

/// The buffer `lattices`: the points of every lattice format, in the order of [`Format::ALL`].
pub(crate) fn points() -> impl Iterator<Item = [u32; 2]> {
    Format::ALL.into_iter().filter_map(Format::lattice).flat_map(biased_points)
}

/// A bound on the magnitudes in whole blocks of minifloats, which are a file's or else whole panels. It comes from the
/// scales, and passes over groups of zeros, which may have any.
pub(crate) fn magnitude_bound(it: &Minifloats, bytes: &[u8], in_panels: bool) -> f32 {
    let (rows, lead) = (if in_panels { PANEL_ROWS } else { 1 }, it.bytes % 4);
    let (largest_element, mut bound) = (if it.elements.width == 4 { 12.0 } else { 480.0 }, 0f32);
    let mut block = [0; MOST_BLOCK_BYTES];
    for side_by_side in bytes.chunks_exact(rows * it.bytes) {
        for lane in 0..rows {
            let gather = |block: &mut [u8], part: Range<usize>| {
                for at in part {
                    let (width, within) = if at < lead { (lead, at) } else { (4, (at - lead) % 4) };
                    block[at] = side_by_side[rows * (at - within) + lane * width + within];
                }
            };
            let end = it.elements.at + it.len / 8 * it.elements.width;
            gather(&mut block, 0..it.elements.at);
            gather(&mut block, end..it.bytes);
            for group in 0..it.len / it.group {
                let own = largest_element * it.factor(&block, group).abs();
                if own > bound {
                    gather(&mut block, it.elements.at..end);
                    let is_zero = (0..it.group).all(|i| it.element(&block, group * it.group + i) == 0.0);
                    bound = if is_zero { bound } else { own };
                }
            }
        }
    }
    bound
}

#[cfg(test)]
mod tests {
    use surefoot_core::panels;

    use super::*;

    #[test]
    fn the_bound_follows_the_largest_group_that_is_not_zeros() {
        let (format, mut rows) = (Format::MXFP4, [[0u8; 17]; 2 * PANEL_ROWS]);
        (rows[3][0], rows[3][9]) = (100, 0x10);
        (rows[8][0], rows[8][16]) = (90, 0x07);
        // Negative zeros.
        (rows[21][0], rows[21][5]) = (140, 0x88);
        let (rows, mut panel) = (rows.as_flattened(), [0; 34 * PANEL_ROWS]);
        panels::pack(format, rows, 34, &mut panel);
        for (bytes, in_panels) in [(rows, false), (&panel[..], true)] {
            assert_eq!(magnitude_bound(format.minifloats().unwrap(), bytes, in_panels), 6.0 * 2f32.powi(-27));
        }
    }
}
