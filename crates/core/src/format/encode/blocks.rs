//! One encoder for each block format. `layouts` describes what they write.

use half::f16;

use super::lanes::{LANES, Lanes, reciprocal, round_to_bytes};
use super::search::{Best, Grid, Groups};

/// The steps around its rounded value that a K format tries for a group's integer scale or offset.
const NUDGES: [f32; 3] = [0.0, -1.0, 1.0];

/// The nearest finite F16.
fn half(x: f32) -> f16 {
    f16::from_f32(x.clamp(f16::MIN.to_f32(), f16::MAX.to_f32()))
}

/// The F16 for `x / steps`, taken one further from zero if `x` would otherwise round to more than
/// `steps` of it, which happens among the coarse subnormal numbers.
fn unit(x: f32, steps: f32) -> f16 {
    let nearest = half(x / steps);
    let short = nearest.to_f32().abs() * (steps.abs() + 0.5) <= x.abs() && x != 0.0;
    if short && !nearest.is_normal() { f16::from_bits(nearest.to_bits() + 1) } else { nearest }
}

/// Stores bits `shift..shift + BITS` of each level, in runs of `RUN` bytes that fill from their lowest
/// bits: see [`Bits`](crate::block::Bits).
fn pack<const RUN: usize, const BITS: usize>(levels: &[u8], shift: usize, bytes: &mut [u8]) {
    let runs = levels.as_chunks::<RUN>().0.chunks_exact(8 / BITS);
    for (to, from) in bytes.as_chunks_mut::<RUN>().0.iter_mut().zip(runs) {
        let mut run = [0; RUN];
        for (place, levels) in from.iter().enumerate() {
            for (byte, level) in run.iter_mut().zip(levels) {
                *byte |= (level >> shift & ((1 << BITS) - 1)) << (place * BITS);
            }
        }
        *to = run;
    }
}

/// At eight bits a search gains too little to pay for itself at load time. Each stage runs over the
/// whole batch, so that no block waits for its own divisions.
pub(super) fn q8_0(values: &[[f32; 32]], blocks: &mut [[u8; 34]]) {
    let mut peaks = [0.0; LANES];
    for (peak, values) in peaks.iter_mut().zip(values) {
        let magnitudes = values.as_chunks().0.iter().map(|&part| Lanes(part).map(f32::abs));
        *peak = magnitudes.fold(Lanes::default(), Lanes::max).greatest();
    }
    let scales = peaks.map(|peak| unit(peak, 127.0));
    let slopes = Lanes(scales.map(f16::to_f32)).reciprocal();
    for (j, (block, values)) in blocks.iter_mut().zip(values).enumerate() {
        block[..2].copy_from_slice(&scales[j].to_le_bytes());
        round_to_bytes(values, slopes.0[j], &mut block[2..]);
    }
}

/// Fits up to [`LANES`] blocks with levels of `bits` bits and a scale, which it stores.
fn scaled<const BYTES: usize>(
    values: &[[f32; 32]],
    blocks: &mut [[u8; BYTES]],
    bits: u32,
    store_levels: impl Fn(&[u8; 32], &mut [u8]),
) {
    let groups = Groups::new(values, -1 << (bits - 1), (1 << (bits - 1)) - 1);
    let scales = groups.fit_scale().0.map(half);
    let levels = groups.levels(Grid { scale: Lanes(scales.map(f16::to_f32)), offset: Lanes::default() });
    for ((block, scale), levels) in blocks.iter_mut().zip(scales).zip(&levels) {
        block[..2].copy_from_slice(&scale.to_le_bytes());
        store_levels(levels, &mut block[2..]);
    }
}

fn five_bits(levels: &[u8; 32], bytes: &mut [u8]) {
    pack::<1, 1>(levels, 4, &mut bytes[..4]);
    pack::<16, 4>(levels, 0, &mut bytes[4..]);
}

pub(super) fn q4_0(values: &[[f32; 32]], blocks: &mut [[u8; 18]]) {
    scaled(values, blocks, 4, |levels, bytes| pack::<16, 4>(levels, 0, bytes));
}

pub(super) fn q5_0(values: &[[f32; 32]], blocks: &mut [[u8; 22]]) {
    scaled(values, blocks, 5, five_bits);
}

pub(super) fn q5_1(values: &[[f32; 32]], blocks: &mut [[u8; 24]]) {
    let groups = Groups::new(values, 0, 31);
    let fit = groups.fit_grid(f32::MAX);
    let (scales, offsets) = (fit.scale.0.map(half), fit.offset.0.map(half));
    let grid = Grid { scale: Lanes(scales.map(f16::to_f32)), offset: Lanes(offsets.map(f16::to_f32)) };
    for (j, (block, levels)) in blocks.iter_mut().zip(&groups.levels(grid)).enumerate() {
        block[..2].copy_from_slice(&scales[j].to_le_bytes());
        block[2..4].copy_from_slice(&offsets[j].to_le_bytes());
        five_bits(levels, &mut block[4..]);
    }
}

/// The part that Q4_K and Q5_K share: fills the first 16 bytes, and gives the levels.
fn scaled_by_32(values: &[f32; 256], highest: i8, block: &mut [u8]) -> [[u8; 32]; LANES] {
    let groups = Groups::new(values.as_chunks().0, 0, highest);
    let fit = groups.fit_grid(0.0);
    let depth = fit.offset * -1.0;
    let units = [fit.scale, depth].map(|lanes| unit(lanes.greatest(), 63.0));
    let [scale_unit, depth_unit] = units.map(f16::to_f32);

    let mut best = Best::new();
    for nudge in NUDGES {
        let scale = (fit.scale * reciprocal(scale_unit) + nudge).nearest(0.0, 63.0);
        // A changed scale turns the grid about its middle, not about its lowest level.
        let depth = depth + (scale * scale_unit - fit.scale) * (f32::from(highest) / 2.0);
        for nudge in NUDGES {
            let offset = (depth * reciprocal(depth_unit) + nudge).nearest(0.0, 63.0);
            let error = groups.error(Grid { scale: scale * scale_unit, offset: offset * -depth_unit });
            best.offer(error, Grid { scale, offset });
        }
    }

    block[..2].copy_from_slice(&units[0].to_le_bytes());
    block[2..4].copy_from_slice(&units[1].to_le_bytes());
    let (scales, depths) = (best.grid.scale.bytes(), best.grid.offset.bytes());
    for j in 0..4 {
        block[4 + j] = scales[j] | scales[j + 4] >> 4 << 6;
        block[8 + j] = depths[j] | depths[j + 4] >> 4 << 6;
        block[12 + j] = scales[j + 4] & 15 | depths[j + 4] << 4;
    }
    groups.levels(Grid { scale: best.grid.scale * scale_unit, offset: best.grid.offset * -depth_unit })
}

pub(super) fn q4_k(values: &[f32; 256], block: &mut [u8; 144]) {
    let levels = scaled_by_32(values, 15, block);
    pack::<32, 4>(levels.as_flattened(), 0, &mut block[16..]);
}

pub(super) fn q5_k(values: &[f32; 256], block: &mut [u8; 176]) {
    let levels = scaled_by_32(values, 31, block);
    pack::<32, 1>(levels.as_flattened(), 4, &mut block[16..48]);
    pack::<32, 4>(levels.as_flattened(), 0, &mut block[48..]);
}

pub(super) fn q6_k(values: &[f32; 256], block: &mut [u8; 210]) {
    let (first, second) = values.as_chunks::<16>().0.split_at(LANES);
    let halves = [first, second].map(|groups| Groups::new(groups, -32, 31));
    let fits = halves.each_ref().map(Groups::fit_scale);
    let peak = fits.iter().flat_map(|fit| fit.0).fold(0.0, |a: f32, b| if b.abs() > a.abs() { b } else { a });
    let stored_unit = unit(peak, -128.0);
    let scale_unit = stored_unit.to_f32();
    let grid = |scale| Grid { scale, offset: Lanes::default() };

    for (i, (groups, fit)) in halves.iter().zip(fits).enumerate() {
        let mut best = Best::new();
        for nudge in NUDGES {
            let scale = (fit * reciprocal(scale_unit) + nudge).nearest(-128.0, 127.0);
            best.offer(groups.error(grid(scale * scale_unit)), grid(scale));
        }
        let levels = groups.levels(grid(best.grid.scale * scale_unit));
        pack::<64, 4>(levels.as_flattened(), 0, &mut block[64 * i..][..64]);
        pack::<32, 2>(levels.as_flattened(), 4, &mut block[128 + 32 * i..][..32]);
        block[192 + LANES * i..][..LANES].copy_from_slice(&best.grid.scale.bytes());
    }
    block[208..].copy_from_slice(&stored_unit.to_le_bytes());
}
