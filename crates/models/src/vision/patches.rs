//! What the tower is given for a tile.
//!
//! Its patches come token by token, and within a token row by row. Attention does not mind their order, and so a token's
//! patches, side by side, are simply the tower's output with wider rows.

use super::spec::{AxialRope, PatchOrder, Positions, VisionSpec};
use crate::rope::Rotary;

/// A row for each patch.
#[derive(Clone, Debug, Default)]
pub struct Patches {
    /// The rows of the table of positions that it takes by [token](surefoot_core::Index::Token).
    pub tokens: Vec<u32>,
    /// Those that it takes by segment, if any.
    pub segments: Vec<u32>,
    /// What the graph's first exchange receives.
    pub values: Vec<Vec<f32>>,
}

impl Patches {
    /// Becomes those of a tile with this `rgb`, and so many columns and rows of tokens. It keeps its memory, since new pages
    /// would take longer than the work.
    pub(super) fn fill(&mut self, spec: &VisionSpec, head_dim: usize, rgb: &[u8], grid: [usize; 2]) {
        let (merge, sides) = (spec.merge, grid.map(|tokens| tokens * spec.merge));
        let place = |at: usize| {
            let (token, within) = (at / merge.pow(2), at % merge.pow(2));
            [token % grid[0] * merge + within % merge, token / grid[0] * merge + within / merge]
        };
        let places = Vec::from_iter((0..sides[0] * sides[1]).map(place));
        let each =
            |row: &dyn Fn([usize; 2]) -> usize| places.iter().map(|&place| row(place) as u32).collect();
        let is_stretched = matches!(spec.positions, Positions::Stretched(_));
        self.values.resize(1 + usize::from(spec.rope.is_some()) + usize::from(is_stretched), vec![]);
        pixels(spec, rgb, sides[0], &places, &mut self.values[0]);
        if let Some(rope) = spec.rope {
            angles(rope, head_dim, sides, &places, &mut self.values[1]);
        }
        (self.tokens, self.segments) = match spec.positions {
            Positions::Fixed => (each(&|[column, row]| row * sides[0] + column), vec![]),
            Positions::Axes(rows) => (each(&|[column, _]| column), each(&|[_, row]| rows + row)),
            Positions::Stretched(side) => {
                self.values.last_mut().into_iter().for_each(|shares| blends(side, sides, &places, shares));
                (vec![0; places.len()], vec![])
            }
        };
    }
}

fn pixels(spec: &VisionSpec, rgb: &[u8], columns: usize, places: &[[usize; 2]], values: &mut Vec<f32>) {
    let (side, processor) = (spec.patch, spec.processor);
    let levels: [[f32; 256]; 3] = std::array::from_fn(|channel| {
        std::array::from_fn(|level| {
            (level as f32 / 255.0 - processor.mean[channel]) / processor.deviation[channel]
        })
    });
    values.resize(rgb.len(), 0.0);
    let rgb = rgb.as_chunks::<3>().0;
    for (patch, [column, row]) in values.chunks_mut(3 * side * side).zip(places) {
        for line in 0..side {
            let pixels = &rgb[((row * side + line) * columns + column) * side..][..side];
            for (channel, levels) in levels.iter().enumerate() {
                let set = |(value, pixel): (&mut f32, &[u8; 3])| *value = levels[usize::from(pixel[channel])];
                match spec.patch_order {
                    PatchOrder::Pixels => {
                        patch[3 * line * side + channel..].iter_mut().step_by(3).zip(pixels).for_each(set)
                    }
                    _ => patch[(channel * side + line) * side..].iter_mut().zip(pixels).for_each(set),
                }
            }
        }
    }
}

/// As [`Op::Rotate`](surefoot_core::Op::Rotate) takes them.
fn angles(rope: AxialRope, head_dim: usize, sides: [usize; 2], places: &[[usize; 2]], angles: &mut Vec<f32>) {
    let frequencies = Rotary::plain(rope.base, head_dim / 2).unscaled_frequencies();
    let of = |position: usize, function: fn(f32) -> f32| {
        Vec::from_iter(frequencies.iter().map(|frequency| function(position as f32 * frequency)))
    };
    let table = Vec::from_iter((0..sides[0].max(sides[1])).map(|at| [of(at, f32::cos), of(at, f32::sin)]));
    angles.clear();
    for place in places {
        let [[across_cos, across_sin], [down_cos, down_sin]] = place.map(|at| &table[at]);
        let parts = match rope.has_separate_halves {
            true => [across_cos, across_sin, down_cos, down_sin],
            false => [down_cos, across_cos, down_sin, across_sin],
        };
        parts.into_iter().for_each(|part| angles.extend_from_slice(part));
    }
}

/// For each patch, its share of each of the table's `side` columns, and then of each of its rows.
fn blends(side: usize, sides: [usize; 2], places: &[[usize; 2]], shares: &mut Vec<f32>) {
    shares.clear();
    shares.resize(places.len() * 2 * side, 0.0);
    let axes = places.iter().flat_map(|place| place.iter().zip(sides));
    for (shares, (&at, len)) in shares.chunks_mut(side).zip(axes) {
        let exact = (at * (side - 1)) as f32 / (len - 1).max(1) as f32;
        shares[exact as usize] = 1.0 - exact.fract();
        shares[(exact as usize + 1).min(side - 1)] += exact.fract();
    }
}
