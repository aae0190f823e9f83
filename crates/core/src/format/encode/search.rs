//! The search for each group's grid: value ≈ `scale × level + offset`.
//!
//! A trial pins the group's extremes near the outermost levels, rounds every value, and solves for the
//! grid by weighted least squares. A value weighs its square plus twice the group's mean square:
//! with equal weights the fit would clip the large values, to which a model is most sensitive.

use super::lanes::{LANES, Lanes};

/// How far past the lowest level a trial without an offset puts the value of greatest magnitude.
/// These and [`MARGINS`] were tuned on the matrices of GPT-2 and SmolLM2-135M.
const PEAK_MARGINS: [f32; 12] = [0.0, 0.25, -0.25, 0.55, -0.6, -0.9, -1.15, -1.8, -2.1, -2.9, -3.2, -4.0];

/// How far past its outermost level a trial with an offset puts each extreme.
const MARGINS: [f32; 4] = [0.0, 0.3, -0.35, -0.8];

/// Evenly spaced levels for each lane.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Grid {
    pub scale: Lanes,
    pub offset: Lanes,
}

/// The grid with the least cost so far in each lane. Of equals, the first stays.
pub(super) struct Best {
    cost: Lanes,
    pub grid: Grid,
}

impl Best {
    pub fn new() -> Self {
        Self { cost: Lanes::splat(f32::INFINITY), grid: Grid::default() }
    }

    #[inline(always)]
    pub fn offer(&mut self, cost: Lanes, grid: Grid) {
        self.grid.scale = cost.if_below(self.cost, grid.scale, self.grid.scale);
        self.grid.offset = cost.if_below(self.cost, grid.offset, self.grid.offset);
        self.cost = cost.min(self.cost);
    }
}

/// Up to [`LANES`] groups of `N` values, to be rounded to the levels from `lowest` to `highest`.
pub(super) struct Groups<const N: usize> {
    values: [Lanes; N],
    weights: [Lanes; N],
    least: Lanes,
    greatest: Lanes,
    lowest: f32,
    highest: f32,
}

impl<const N: usize> Groups<N> {
    pub fn new(groups: &[[f32; N]], lowest: i8, highest: i8) -> Self {
        let values = Lanes::from_groups(groups);
        let (mut least, mut greatest, mut squares) = (values[0], values[0], Lanes::default());
        for &x in &values {
            (least, greatest) = (least.min(x), greatest.max(x));
            squares += x * x;
        }
        let per_square = (squares * (2.0 / N as f32)).reciprocal();
        let weights = values.map(|x| x * x * per_square + 1.0);
        Self { values, weights, least, greatest, lowest: lowest.into(), highest: highest.into() }
    }

    /// The best scale without an offset. There is one more level below zero than above it, so the
    /// scale takes the sign that sends the value of greatest magnitude there.
    pub fn fit_scale(&self) -> Lanes {
        let peak = (self.least + self.greatest).if_below(Lanes::default(), self.least, self.greatest);
        let per_peak = peak.reciprocal();
        let mut best = Best::new();
        for margin in PEAK_MARGINS {
            let slope = per_peak * (self.lowest - margin);
            let (mut level_value, mut level_level) = (Lanes::default(), Lanes::default());
            for (&x, &weight) in self.values.iter().zip(&self.weights) {
                let level = (x * slope).nearest(self.lowest, self.highest);
                level_value += weight * level * x;
                level_level += weight * level * level;
            }
            let scale = level_value * level_level.reciprocal();
            best.offer(scale * level_value * -1.0, Grid { scale, offset: Lanes::default() });
        }
        best.grid.scale
    }

    /// The best grid whose offset is at most `ceiling`, for levels that start at 0.
    pub fn fit_grid(&self, ceiling: f32) -> Grid {
        let ceiling = Lanes::splat(ceiling);
        let base = self.least.min(ceiling);
        let per_range = (self.greatest - base).reciprocal();
        // Measured from the base, so that a large mean does not cancel the precision of the sums.
        let heights = self.values.map(|x| x - base);
        let (mut total, mut height_sum) = (Lanes::default(), Lanes::default());
        for (&height, &weight) in heights.iter().zip(&self.weights) {
            total += weight;
            height_sum += weight * height;
        }
        let per_total = total.reciprocal();
        let mut best = Best::new();
        for (below, above) in MARGINS.into_iter().flat_map(|below| MARGINS.map(|above| (below, above))) {
            let slope = per_range * (self.highest + below + above);
            let [mut level_sum, mut level_level, mut level_height] = [Lanes::default(); 3];
            for (&height, &weight) in heights.iter().zip(&self.weights) {
                let level = (height * slope - below).nearest(0.0, self.highest);
                level_sum += weight * level;
                level_level += weight * level * level;
                level_height += weight * level * height;
            }
            let spread = level_level - level_sum * level_sum * per_total;
            // Two distinct levels give a spread of 0.5 or more; less is the rounding error of none.
            let per_spread = spread.if_below(Lanes::splat(0.25), Lanes::default(), spread.reciprocal());
            let free_scale = (level_height - level_sum * height_sum * per_total) * per_spread;
            let free_offset = (height_sum - free_scale * level_sum) * per_total;
            let offset = free_offset.min(ceiling - base);
            let scale = (level_height - offset * level_sum) * level_level.reciprocal();
            // The weighted squared error, less the part that all trials share.
            let cost = offset * (offset * total - height_sum * 2.0) - scale * scale * level_level;
            best.offer(cost, Grid { scale, offset: offset + base });
        }
        best.grid
    }

    /// The weighted squared error of rounding to `grid`.
    pub fn error(&self, grid: Grid) -> Lanes {
        let slope = grid.scale.reciprocal();
        let mut sum = Lanes::default();
        for (&x, &weight) in self.values.iter().zip(&self.weights) {
            let height = x - grid.offset;
            let miss = (height * slope).nearest(self.lowest, self.highest) * grid.scale - height;
            sum += weight * miss * miss;
        }
        sum
    }

    /// Each group's nearest levels on `grid`, counted from the lowest.
    pub fn levels(&self, grid: Grid) -> [[u8; N]; LANES] {
        let slope = grid.scale.reciprocal();
        let mut groups = [[0; N]; LANES];
        for (i, &x) in self.values.iter().enumerate() {
            let levels = ((x - grid.offset) * slope).nearest(self.lowest, self.highest) - self.lowest;
            for (group, level) in groups.iter_mut().zip(levels.bytes()) {
                group[i] = level;
            }
        }
        groups
    }
}
