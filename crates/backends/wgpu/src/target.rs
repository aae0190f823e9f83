//! What kernels are chosen for: an adapter's features and limits, and the tile sizes that suit it.

use std::ops::RangeInclusive;

use surefoot_core::{Bytes, DeviceKind, Error, ErrorKind, Result};
use surefoot_gpu::tuning;

use crate::blocks::{Blocks, PAGE_BYTES};
use crate::lower::IS_NATIVE;
use crate::matrix_units::Shape;
use crate::switches::{Features, Switches, TUNING};

pub(crate) const AMD: u32 = 0x1002;
pub(crate) const APPLE: u32 = 0x106b;
pub(crate) const INTEL: u32 = 0x8086;
pub(crate) const NVIDIA: u32 = 0x10de;

/// Kernels index bytes and words in 32 bits.
const LARGEST_BINDING: u64 = (1 << 31) - 16;

/// What an adapter says of itself.
#[derive(Clone, Debug)]
pub(crate) struct Offer {
    pub vendor: u32,
    pub kind: DeviceKind,
    pub limits: wgpu::Limits,
    /// The widths that a subgroup may have.
    pub subgroups: Option<RangeInclusive<usize>>,
    pub dot: bool,
    /// The shapes of its matrix units, for F16 operands and F32 sums.
    pub matrix_shapes: Vec<Shape>,
    /// Whether such a matrix may be loaded from an array of another type, as only SPIR-V allows.
    pub packed_tiles: bool,
    /// Whether wgpu packs its buffers into [blocks](crate::blocks).
    pub has_blocks: bool,
}

/// The share of a product that one workgroup of `matmul_cooperative` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tile {
    /// Subgroups along the tokens and along the rows.
    pub teams: [usize; 2],
    /// Fragments that each subgroup keeps, along the tokens and along the rows.
    pub fragments: [usize; 2],
    /// Columns staged at a time.
    pub depth: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tuning {
    /// Threads in a workgroup of the kernels that have no size of their own.
    pub threads: usize,
    /// The workgroups that it takes to keep the whole GPU busy.
    pub busy_groups: usize,
    pub matvec_threads: usize,
    /// The most threads that share a row.
    pub matvec_lanes: usize,
    /// The least chunks of a quantized row that a thread takes, where that leaves enough workgroups.
    pub matvec_chunks: usize,
    /// The most 16-byte vectors of weights that a thread has in flight.
    pub matvec_vectors: usize,
    /// The most lanes and vectors where it takes several tokens.
    pub batch_lanes: usize,
    pub batch_vectors: usize,
    /// The most tokens for which `matvec` beats a tiled product.
    pub matvec_tokens: usize,
    /// A product takes the largest that gives it enough workgroups.
    pub huge_tile: Option<Tile>,
    pub large_tile: Tile,
    pub small_tile: Tile,
    /// For experts that get too few rows to fill the large tile.
    pub expert_tile: Tile,
    /// The most rows that an expert gets on average in a step that is not sorted for the matrix units.
    pub expert_rows: usize,
    /// The most threads that share a row in `experts_down`.
    pub expert_lanes: usize,
    /// The most threads that share a column of DeltaNet's matrix, in decode and in prefill.
    pub delta_lanes: [usize; 2],
    /// Threads in a workgroup of DeltaNet's prefill, and the most tokens that it stages at a time.
    pub delta_threads: usize,
    pub delta_tokens: usize,
    /// The most fragments of a tile's depth that are unrolled.
    pub unrolled: usize,
    /// The longest context that one workgroup attends to alone, and the splits of a longer one.
    pub unsplit_positions: usize,
    pub splits: usize,
    /// The splits of `attention_grouped`, which has fewer workgroups for each.
    pub grouped_splits: usize,
    /// The loads that a thread of `attention_decode` has in flight.
    pub cache_loads: usize,
    /// The most queries in a workgroup of `attention_prefill`.
    pub queries: usize,
    /// The widest head that `attention_cooperative` takes whole, the most heads in one of its workgroups,
    /// and the positions that it stages at a time.
    pub matrix_head_dim: usize,
    pub group_heads: usize,
    pub keys: usize,
    /// The slices in which it takes a wider head, or 0 if it takes none. They need the registers of a head of that
    /// width, and were not measured.
    pub slice_dim: usize,
    /// Up to this many times an indexer's budget, masking every key on the matrix units takes less time than
    /// gathering each token's own in F32. It follows from their rates, and was not measured.
    pub masked_budgets: usize,
    /// The most that the indexer's scores take.
    pub score_bytes: usize,
    pub draw_threads: usize,
    pub step_tokens: usize,
    /// The most arithmetic in one submission, and its time at the device's [pace](crate::pace).
    pub submission_megaflops: usize,
    pub submission_micros: usize,
    /// How long the host polls for what a leg sends before it sleeps.
    pub spin_micros: usize,
    /// The most threads that fill staging memory with rows.
    pub stream_threads: usize,
}

impl Tuning {
    /// Only NVIDIA's row was measured, on an H100 and an H200. The others follow from each design's subgroup
    /// width, shared memory and size.
    fn new(offer: &Offer) -> Self {
        let tile = |teams, fragments, depth| Tile { teams, fragments, depth };
        let integrated = Self {
            threads: 128,
            busy_groups: 64,
            matvec_threads: 128,
            matvec_lanes: 32,
            matvec_chunks: 1,
            matvec_vectors: 8,
            batch_lanes: 32,
            batch_vectors: 4,
            matvec_tokens: 8,
            huge_tile: None,
            large_tile: tile([2, 2], [2, 2], 32),
            small_tile: tile([2, 2], [1, 2], 32),
            expert_tile: tile([1, 4], [2, 2], 32),
            expert_rows: 2,
            expert_lanes: 32,
            delta_lanes: [2, 8],
            delta_threads: 128,
            delta_tokens: 8,
            unrolled: 4,
            unsplit_positions: 512,
            splits: 4,
            grouped_splits: 8,
            cache_loads: 8,
            queries: 16,
            matrix_head_dim: 128,
            group_heads: 1,
            keys: 32,
            slice_dim: 0,
            masked_budgets: 4,
            score_bytes: 64 << 20,
            draw_threads: 256,
            step_tokens: 128,
            submission_megaflops: 20_000,
            submission_micros: 100_000,
            spin_micros: 2_000,
            stream_threads: 8,
        };
        let discrete = Self {
            threads: 256,
            busy_groups: 128,
            matvec_threads: 256,
            matvec_lanes: 64,
            matvec_tokens: 16,
            large_tile: tile([2, 2], [4, 2], 32),
            expert_lanes: 64,
            delta_lanes: [4, 8],
            delta_threads: 256,
            delta_tokens: 16,
            splits: 8,
            grouped_splits: 16,
            cache_loads: 16,
            queries: 32,
            group_heads: 2,
            draw_threads: 1024,
            step_tokens: 512,
            submission_megaflops: 200_000,
            ..integrated
        };
        match (offer.kind, offer.vendor) {
            // A software driver compiles slowly, and switches between threads at every barrier.
            (DeviceKind::Software, _) => Self {
                threads: 64,
                busy_groups: 4,
                matvec_threads: 64,
                matvec_lanes: 16,
                matvec_vectors: 4,
                batch_lanes: 16,
                batch_vectors: 2,
                expert_lanes: 16,
                delta_lanes: [4, 4],
                delta_threads: 64,
                unrolled: 1,
                cache_loads: 2,
                matrix_head_dim: 16,
                keys: 16,
                draw_threads: 64,
                submission_megaflops: 2_000,
                // It has no watchdog.
                submission_micros: usize::MAX,
                spin_micros: 0,
                ..integrated
            },
            (DeviceKind::Discrete, NVIDIA) => Self {
                busy_groups: 256,
                huge_tile: Some(tile([2, 2], [4, 4], 64)),
                submission_megaflops: if offer.matrix_shapes.is_empty() { 200_000 } else { 1_000_000 },
                small_tile: tile([2, 2], [2, 2], 64),
                splits: 16,
                grouped_splits: 32,
                matrix_head_dim: 256,
                slice_dim: 128,
                matvec_chunks: 2,
                expert_tile: tile([1, 2], [2, 2], 32),
                ..discrete
            },
            (DeviceKind::Discrete, _) => discrete,
            (_, APPLE) => Self {
                large_tile: tile([2, 2], [4, 4], 32),
                small_tile: tile([2, 2], [2, 2], 32),
                step_tokens: 256,
                ..integrated
            },
            (_, AMD) => Self { matvec_threads: 256, matvec_lanes: 64, ..integrated },
            _ => integrated,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Target {
    /// The limits to open the device with.
    pub limits: wgpu::Limits,
    pub subgroups: Option<RangeInclusive<usize>>,
    pub dot: bool,
    /// The side of a kernel's fragments, and the shape of their parts, which is one of those on offer.
    pub matrix_side: Option<usize>,
    pub matrix_shape: Shape,
    matrix_shapes: Vec<Shape>,
    pub packed_tiles: bool,
    pub binding_bytes: usize,
    /// Storage buffers in one launch.
    pub buffers: usize,
    pub shared_bytes: usize,
    /// Workgroups in one dimension of a launch.
    pub grid: usize,
    /// Stands in for the device's memory, if not zero.
    pub memory_bytes: usize,
    pub blocks: Blocks,
    pub tuning: Tuning,
}

impl Target {
    pub fn new(offer: &Offer, switches: &Switches) -> Result<Self> {
        let allowed = switches.features.unwrap_or(Features { subgroups: true, dot: true, matrix: true });
        let mut limits = offer.limits.clone();
        if switches.is_baseline() {
            limits = limits.or_worse_values_from(&wgpu::Limits::defaults());
        }
        let subgroups = offer.subgroups.clone().filter(|_| allowed.subgroups || allowed.matrix);
        let binding_bytes =
            limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(LARGEST_BINDING);
        let page_bytes = if offer.has_blocks && offer.kind != DeviceKind::Software { PAGE_BYTES } else { 0 };
        let largest = offer.matrix_shapes.iter().copied().max_by_key(|&[m, n, k]| (m * n * k, m));
        let shape = largest.filter(|_| IS_NATIVE && allowed.matrix && subgroups.is_some());
        let target = Self {
            dot: offer.dot && allowed.dot,
            matrix_side: shape.and_then(|shape| shape.into_iter().max()),
            matrix_shape: shape.unwrap_or_default(),
            matrix_shapes: offer.matrix_shapes.clone(),
            packed_tiles: offer.packed_tiles,
            subgroups,
            binding_bytes: binding_bytes as usize,
            buffers: limits.max_storage_buffers_per_shader_stage as usize,
            shared_bytes: limits.max_compute_workgroup_storage_size as usize,
            grid: limits.max_compute_workgroups_per_dimension.min(65_535) as usize,
            memory_bytes: 0,
            blocks: Blocks { page_bytes },
            tuning: Tuning::new(offer),
            limits,
        };
        target.adjusted(switches)
    }

    /// With the limits and sizes that `switches` names.
    pub fn adjusted(mut self, switches: &Switches) -> Result<Self> {
        self.adjust(&switches.tuning)?;
        let most = 1 << self.most_threads().max(1).ilog2();
        let Tuning { threads, matvec_threads, draw_threads, delta_threads, .. } = &mut self.tuning;
        [threads, matvec_threads, draw_threads, delta_threads]
            .into_iter()
            .for_each(|threads| *threads = most.min(*threads));
        Ok(self)
    }

    pub fn most_threads(&self) -> usize {
        self.limits.max_compute_invocations_per_workgroup.min(self.limits.max_compute_workgroup_size_x)
            as usize
    }

    /// Refuses something that cannot be cut and is larger than a binding. As with too little memory, a
    /// smaller context or another device may do.
    pub fn require_binding(
        &self,
        bytes: u64,
        what: impl FnOnce() -> String,
        piece: &str,
        fix: &str,
    ) -> Result<()> {
        let limit = self.binding_bytes as u64;
        if bytes <= limit {
            return Ok(());
        }
        let why =
            format!("{piece} takes {}, and this device's buffers end at {}", Bytes(bytes), Bytes(limit));
        let fix = format!("{fix} Another device may have higher limits: see `surefoot devices`.");
        Err(Error::new(ErrorKind::OutOfMemory, what(), why, fix.trim_start()))
    }

    /// The features in use, such as `subgroup32+dot+matrix16`.
    pub fn kernels(&self) -> String {
        let subgroups = self.subgroups.as_ref().map(|widths| match (widths.start(), widths.end()) {
            (least, most) if least == most => format!("subgroup{least}"),
            (least, most) => format!("subgroup{least}-{most}"),
        });
        let matrix = self.matrix_side.map(|side| match self.matrix_shape {
            [m, n, k] if IS_NATIVE && [m, n, k] != [side; 3] => format!("matrix{m}x{n}x{k}"),
            _ => format!("matrix{side}"),
        });
        let used: Vec<_> =
            [subgroups, self.dot.then(|| "dot".to_owned()), matrix].into_iter().flatten().collect();
        if used.is_empty() { "baseline".to_owned() } else { used.join("+") }
    }

    /// Limits can only be lowered, and sizes only set to ones that the kernels are right for.
    fn adjust(&mut self, list: &str) -> Result<()> {
        let mut packed_tiles = usize::from(self.packed_tiles);
        let (mut side, [matrix_rows, matrix_cols, matrix_depth]) =
            (self.matrix_side.unwrap_or(16), &mut self.matrix_shape);
        let tuning = &mut self.tuning;
        let Tile { teams: [large_a, large_b], fragments: [large_c, large_d], depth: large_depth } =
            &mut tuning.large_tile;
        let Tile { teams: [small_a, small_b], fragments: [small_c, small_d], depth: small_depth } =
            &mut tuning.small_tile;
        let Tile { teams: [expert_a, expert_b], fragments: [expert_c, expert_d], depth: expert_depth } =
            &mut tuning.expert_tile;
        let [decode_lanes, prefill_lanes] = &mut tuning.delta_lanes;
        let mut numbers = [
            ("binding_bytes", 4096..=self.binding_bytes, &mut self.binding_bytes),
            ("buffers", 8..=self.buffers, &mut self.buffers),
            ("grid", 16..=self.grid, &mut self.grid),
            ("memory_bytes", 1..=usize::MAX, &mut self.memory_bytes),
            ("page_bytes", 0..=1 << 30, &mut self.blocks.page_bytes),
            ("packed_tiles", 0..=packed_tiles, &mut packed_tiles),
            ("busy_groups", 1..=65_536, &mut tuning.busy_groups),
            ("matvec_chunks", 1..=8, &mut tuning.matvec_chunks),
            ("matvec_tokens", 1..=64, &mut tuning.matvec_tokens),
            ("expert_rows", 0..=64, &mut tuning.expert_rows),
            ("unsplit_positions", 1..=65_536, &mut tuning.unsplit_positions),
            ("matrix_head_dim", 0..=256, &mut tuning.matrix_head_dim),
            ("slice_dim", 0..=256, &mut tuning.slice_dim),
            ("group_heads", 1..=4, &mut tuning.group_heads),
            ("masked_budgets", 1..=1024, &mut tuning.masked_budgets),
            ("score_bytes", 1..=1 << 30, &mut tuning.score_bytes),
            ("splits", 2..=64, &mut tuning.splits),
            ("grouped_splits", 2..=64, &mut tuning.grouped_splits),
            ("step_tokens", 1..=8192, &mut tuning.step_tokens),
            ("submission_megaflops", 1..=usize::MAX, &mut tuning.submission_megaflops),
            ("submission_micros", 1..=usize::MAX, &mut tuning.submission_micros),
            ("spin_micros", 0..=1_000_000, &mut tuning.spin_micros),
            ("stream_threads", 1..=64, &mut tuning.stream_threads),
        ];
        let mut powers_of_two = [
            ("matrix_side", side..=16, &mut side),
            ("matrix_rows", 8..=16, matrix_rows),
            ("matrix_cols", 8..=16, matrix_cols),
            ("matrix_depth", 8..=16, matrix_depth),
            ("threads", 64..=512, &mut tuning.threads),
            ("matvec_threads", 64..=1024, &mut tuning.matvec_threads),
            ("matvec_lanes", 8..=1024, &mut tuning.matvec_lanes),
            ("matvec_vectors", 1..=32, &mut tuning.matvec_vectors),
            ("batch_lanes", 8..=1024, &mut tuning.batch_lanes),
            ("batch_vectors", 1..=32, &mut tuning.batch_vectors),
            ("cache_loads", 1..=32, &mut tuning.cache_loads),
            ("unrolled", 1..=8, &mut tuning.unrolled),
            ("queries", 4..=32, &mut tuning.queries),
            ("keys", 16..=64, &mut tuning.keys),
            ("draw_threads", 64..=1024, &mut tuning.draw_threads),
            ("large_token_teams", 1..=8, large_a),
            ("large_row_teams", 2..=8, large_b),
            ("large_token_fragments", 1..=8, large_c),
            ("large_row_fragments", 2..=8, large_d),
            ("large_depth", 32..=128, large_depth),
            ("small_token_teams", 1..=8, small_a),
            ("small_row_teams", 2..=8, small_b),
            ("small_token_fragments", 1..=8, small_c),
            ("small_row_fragments", 2..=8, small_d),
            ("small_depth", 32..=128, small_depth),
            ("expert_token_teams", 1..=8, expert_a),
            ("expert_row_teams", 2..=8, expert_b),
            ("expert_token_fragments", 1..=8, expert_c),
            ("expert_row_fragments", 2..=8, expert_d),
            ("expert_depth", 32..=128, expert_depth),
            ("expert_lanes", 8..=1024, &mut tuning.expert_lanes),
            ("delta_decode_lanes", 1..=32, decode_lanes),
            ("delta_prefill_lanes", 1..=32, prefill_lanes),
            ("delta_threads", 64..=1024, &mut tuning.delta_threads),
            ("delta_tokens", 1..=32, &mut tuning.delta_tokens),
        ];
        tuning::apply(TUNING, list, &mut numbers, &mut powers_of_two)?;
        self.packed_tiles = packed_tiles == 1;
        self.matrix_side = self.matrix_side.and(Some(side));
        if IS_NATIVE && self.matrix_shape != [0; 3] && !self.matrix_shapes.contains(&self.matrix_shape) {
            let why = format!("the device's matrices have the shapes {:?}", self.matrix_shapes);
            return Err(tuning::refusal(TUNING, why, "Name one of those."));
        }
        Ok(())
    }
}
