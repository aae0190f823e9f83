//! Launches for attention and rope.

use std::ops::Range;

use surefoot_core::{CacheFormat, HeadTransform, PAGE_TOKENS, Pairing, Result, Rope, Value};
use surefoot_gpu::AttentionOp;

use super::{Launch, Lowering, Resource, Span, TILE_TOKENS, When, table};
use crate::kernels::Defines;
use crate::layout::cache_parts;

/// With more sequences than this, their own workgroups fill the GPU and none is split.
const MOST_SPLIT_SEQUENCES: usize = 8;

/// Up to this width a thread takes a head's dot product alone faster than its workgroup does together.
const SHORT_HEAD: usize = 64;

/// The sums of a wider head leave `attention_cooperative` registers for only so many positions at a time.
const WIDE_HEAD: usize = 128;
const WIDE_HEAD_KEYS: usize = 16;

/// A value that is read head by head: its name in the shader, and what is done to each head.
type Source = (&'static str, (Value, HeadTransform));

/// The heads of an attention op whose keys and values lie in one buffer.
struct Heads {
    /// The queries, the keys and the values.
    sources: [Source; 3],
    output: Value,
    gate: Option<Value>,
    head_dim: usize,
    scale: f32,
    /// Query heads for each key head.
    sharing: usize,
    kv_heads: Range<usize>,
    buffer: Resource,
    is_quantized: bool,
    /// The page table and the window. With none, the buffer is a workspace and attention is full.
    paging: Option<(usize, usize)>,
}

impl Heads {
    fn query_heads(&self) -> usize {
        self.kv_heads.len() * self.sharing
    }

    fn bind_cache(&self, launch: &mut Launch) {
        launch
            .bind("cache", self.buffer)
            .set("Q8", self.is_quantized)
            .set("PAGE_TOKENS", PAGE_TOKENS)
            .set("KV_HEADS", self.kv_heads.len())
            .set("FIRST_KV_HEAD", self.kv_heads.start);
        match self.paging {
            Some((table, window)) => launch.set("TABLE", table).set("WINDOW", window),
            None => launch.set("FULL", true),
        };
    }

    fn attend(&self, launch: &mut Launch) {
        self.bind_cache(launch);
        launch.set("SHARING", self.sharing).set("SCALE", self.scale);
        launch.flops_a_position = 4 * (self.query_heads() * self.head_dim) as u64;
    }
}

impl Lowering<'_> {
    pub(super) fn rope(&mut self, input: Value, rope: Rope, output: Value) {
        let sources = [("input", (input, HeadTransform { norm: None, rope: Some(rope) }))];
        let mut launch = self.quad_launch("rope", self.width(input) / rope.head_dim, rope.head_dim);
        self.read_heads(&mut launch, rope.head_dim, &sources);
        self.write_heads(&mut launch, rope.head_dim, output, None);
        self.push(launch);
    }

    pub(super) fn attention(&mut self, op: &AttentionOp, output: Value) -> Result<()> {
        let (limits, tuning) = (self.plan.limits(), &self.target.tuning);
        let heads = |kv_heads, buffer, paging| Heads {
            sources: [("queries", op.inputs[0]), ("keys", op.inputs[1]), ("values", op.inputs[2])],
            output,
            gate: op.gate,
            head_dim: op.head_dim,
            scale: op.scale,
            sharing: op.heads / op.kv_heads,
            kv_heads,
            buffer,
            is_quantized: op.cache.is_some_and(|(_, info)| info.format == CacheFormat::Q8_0),
            paging,
        };
        let Some((id, info)) = op.cache else {
            let rows = limits.tokens.next_multiple_of(PAGE_TOKENS);
            let buffer = self.workspace(0, rows, op.heads * op.head_dim.next_multiple_of(4));
            self.prefill(&heads(0..op.heads, buffer, None), When::Rows(1..=usize::MAX));
            return Ok(());
        };
        let parts = cache_parts(self.target, &info, limits.pages[info.table])?;
        let splits = limits.context.min(info.window.unwrap_or(usize::MAX)) > tuning.unsplit_positions;
        let rows = if splits { MOST_SPLIT_SEQUENCES.min(limits.sequences) } else { 0 };
        let decode = |split| When::Decode { split, rows, positions: tuning.unsplit_positions };
        let grouped_threads = self.grouped_threads(op, info.format);
        let shares = if grouped_threads.is_some() { tuning.grouped_splits } else { tuning.splits };
        let partial_words = op.heads * shares * (info.head_dim.next_multiple_of(4) + 4);
        let partials = splits.then(|| self.workspace(0, rows, partial_words));

        for (part, kv_heads) in parts.iter().enumerate() {
            let paging = (info.table, info.window.unwrap_or(usize::MAX).min(u32::MAX as usize));
            let heads = heads(kv_heads, Resource::Cache { index: id.index(), part }, Some(paging));
            self.decode(&heads, decode(false), None);
            match (partials, grouped_threads) {
                (Some(partials), Some(threads)) => self.grouped(&heads, decode(true), partials, threads),
                (Some(_), None) => self.decode(&heads, decode(true), partials),
                (None, _) => (),
            }
            if limits.tokens > 1 {
                self.prefill(&heads, When::Prefill);
            }
        }
        if let Some(partials) = partials {
            let mut launch = self.quad_launch("attention_merge", op.heads, info.head_dim);
            self.read_heads(&mut launch, info.head_dim, &[]);
            self.write_heads(&mut launch, info.head_dim, output, op.gate);
            launch.bind("partials", partials).set("SPLITS", shares).when = decode(true);
            self.push(launch);
        }
        Ok(())
    }

    fn decode(&mut self, heads: &Heads, when: When, partials: Option<Resource>) {
        let (tuning, head_dim) = (&self.target.tuning, heads.head_dim);
        let slice_lanes = head_dim.div_ceil(4).next_power_of_two();
        let splits = if partials.is_some() { tuning.splits } else { 1 };
        let (groups, mut threads) = (head_dim.div_ceil(CacheFormat::GROUP), tuning.threads.max(slice_lanes));
        // With an 8-bit cache each thread shares a weight for each group, beside three words of its own.
        let shared_bytes = |threads| 12 * head_dim + threads * (16 * groups.div_ceil(4) + 12) + 256;
        while heads.is_quantized && threads > slice_lanes && shared_bytes(threads) > self.target.shared_bytes
        {
            threads /= 2;
        }
        let mut launch = self.launch("attention_decode", threads, Span::Tokens);
        if heads.is_quantized {
            launch.set("GROUP_LOADS", (tuning.cache_loads / 4).clamp(1, groups));
        }
        launch.groups_a_row(heads.query_heads() * splits).reductions(&["sum_all", "max_all"]).when =
            when.clone();
        launch
            .set("ONE_HEAD", true)
            .set("LONG_HEADS", head_dim > SHORT_HEAD)
            .set("SPLITS", splits)
            .set("SLICE_LANES", slice_lanes)
            .set("LOADS", tuning.cache_loads.min(slice_lanes));
        heads.attend(&mut launch);
        if let Some(partials) = partials {
            let all_heads = self.width(heads.output) / head_dim;
            launch.set("SPLIT", true).set("ALL_HEADS", all_heads).bind("partials", partials);
        } else {
            self.write_heads(&mut launch, head_dim, heads.output, heads.gate);
        }

        // It writes the cache itself if it has bindings to spare, and one rope table serves both.
        let mut fused = launch.clone();
        self.read_heads(fused.set("WRITES_CACHE", true), head_dim, &heads.sources);
        let tables = heads.sources.map(|(_, (_, head))| head.rope.map(|rope| rope.table));
        if fused.buffers.len() <= self.target.buffers && tables[0] == tables[1] {
            return self.push(fused);
        }
        self.cache_write(heads, when);
        self.read_heads(&mut launch, head_dim, &heads.sources[..1]);
        self.push(launch);
    }

    /// The threads of `attention_grouped`, if it suits these heads and its workgroup memory fits.
    fn grouped_threads(&self, op: &AttentionOp, format: CacheFormat) -> Option<usize> {
        let suits = cfg!(not(target_family = "wasm"))
            && format == CacheFormat::Q8_0
            && op.heads > op.kv_heads
            && op.head_dim.is_multiple_of(CacheFormat::GROUP);
        let (most, least) = (self.target.tuning.threads, (op.head_dim / 4).next_power_of_two().max(64));
        let fits = |threads: &usize| 16 * op.head_dim + 56 * threads + 1024 <= self.target.shared_bytes;
        [most, most / 2].map(|threads| threads.max(least)).into_iter().find(fits).filter(|_| suits)
    }

    fn grouped(&mut self, heads: &Heads, when: When, partials: Resource, threads: usize) {
        let (tuning, quads) = (&self.target.tuning, heads.head_dim / 4);
        self.cache_write(heads, when.clone());
        let mut launch = self.launch("attention_grouped", threads, Span::Tokens);
        launch
            .groups_a_row(heads.kv_heads.len() * heads.sharing.div_ceil(4) * tuning.grouped_splits)
            .reductions(&["sum_all", "sum_each", "max_each"])
            .bind("partials", partials)
            .set("ONE_HEAD", true)
            .set("ALL_HEADS", self.width(heads.output) / heads.head_dim)
            .set("SPLITS", tuning.grouped_splits)
            .set("SLICE_LANES", quads.next_power_of_two())
            .set("KEY_LOADS", tuning.cache_loads.min(1 << quads.trailing_zeros()))
            .set("LOADS", tuning.cache_loads.min(quads.next_power_of_two()))
            .when = when;
        heads.attend(&mut launch);
        self.read_heads(&mut launch, heads.head_dim, &heads.sources[..1]);
        self.push(launch);
    }

    fn prefill(&mut self, heads: &Heads, when: When) {
        self.cache_write(heads, when.clone());
        let mut launch = self.cooperative_flash(heads).unwrap_or_else(|| self.plain_flash(heads));
        launch.when = when;
        heads.attend(&mut launch);
        self.read_heads(&mut launch, heads.head_dim, &heads.sources[..1]);
        self.write_heads(&mut launch, heads.head_dim, heads.output, heads.gate);
        self.push(launch);
    }

    fn plain_flash(&self, heads: &Heads) -> Launch {
        let (target, quads) = (self.target, heads.head_dim.div_ceil(4));
        let room = (target.shared_bytes / (16 * quads + 4 * PAGE_TOKENS + 64)).min(target.most_threads() / 4);
        let queries = target.tuning.queries.min(1 << room.max(4).ilog2());
        let mut launch = self.launch("attention_prefill", 4 * queries, Span::Tiles);
        launch
            .groups_a_row(heads.query_heads() * TILE_TOKENS / queries)
            .set("LANE_QUADS", quads.div_ceil(16));
        launch
    }

    /// `None` where there are no matrix units, or the head is too wide.
    fn cooperative_flash(&self, heads: &Heads) -> Option<Launch> {
        let target = self.target;
        let keys = if heads.head_dim > WIDE_HEAD { WIDE_HEAD_KEYS } else { target.tuning.keys };
        let (side, widest) = (target.matrix_side?, *target.subgroups.as_ref()?.end());
        (heads.head_dim <= target.tuning.matrix_head_dim).then_some(())?;
        let fragments = heads.head_dim.div_ceil(side);
        let threads = |group_heads: usize| TILE_TOKENS * group_heads / side * widest;
        let fits = |&group_heads: &usize| {
            let (lines, pitch) = (TILE_TOKENS * group_heads, fragments * side + 8);
            let halves = (2 * keys * pitch + lines * (keys + 8)).max(lines * pitch);
            let words = keys * lines + 4 * keys.max(lines) + threads(group_heads) + 4;
            heads.sharing.is_multiple_of(group_heads)
                && 2 * halves + 4 * words <= target.shared_bytes
                && (lines..=target.most_threads().min(lines * keys / 8)).contains(&threads(group_heads))
        };
        let group_heads = (1..=target.tuning.group_heads).rev().find(fits)?;

        // The sums pass through shared memory as many fragments at a time as the scores do.
        let indices: Vec<_> = (0..fragments).map(|index| Defines::default().with("INDEX", index)).collect();
        let passes =
            indices.chunks(keys / side).map(|pass| Defines::default().with("FRAGMENTS", pass.to_vec()));
        let mut launch = self.launch("attention_cooperative", threads(group_heads), Span::Tiles);
        launch
            .groups_a_row(heads.query_heads() / group_heads)
            .fragments(target, side)
            .set("TILE_TOKENS", TILE_TOKENS)
            .set("GROUP_HEADS", group_heads)
            .set("KEYS", keys)
            .set("KEY_FRAGMENTS", keys / side)
            .set("HEAD_FRAGMENTS", fragments)
            .set("PASSES", passes.collect::<Vec<_>>())
            .set("LOADS", (keys * fragments * side / 8).div_ceil(threads(group_heads)))
            .set("BINARY_SCALE", heads.scale * std::f32::consts::LOG2_E);
        Some(launch)
    }

    fn cache_write(&mut self, heads: &Heads, when: When) {
        let padded = heads.head_dim.next_multiple_of(if heads.is_quantized { CacheFormat::GROUP } else { 1 });
        let mut launch = self.quad_launch("cache_write", heads.kv_heads.len(), padded);
        launch.set("WRITES_CACHE", true).when = when;
        heads.bind_cache(&mut launch);
        self.read_heads(&mut launch, heads.head_dim, &heads.sources[1..]);
        self.push(launch);
    }

    /// A launch with a thread for each quad of each token's heads.
    fn quad_launch(&self, kernel: &'static str, heads: usize, head_dim: usize) -> Launch {
        const THREADS: usize = 64;
        let mut launch = self.launch(kernel, THREADS, Span::Tokens);
        launch.spread(heads * head_dim.div_ceil(4), THREADS);
        launch
    }

    /// The sources that turn must share their rope table.
    fn read_heads(&mut self, launch: &mut Launch, head_dim: usize, sources: &[Source]) {
        if let Some(rope) = sources.iter().find_map(|(_, (_, transform))| transform.rope) {
            launch.bind("rope", table(rope.table)).set("ROTARY_DIM", self.graph().weight(rope.table).cols);
        }
        let mut list = vec![];
        for (h, &(name, (value, HeadTransform { norm, rope }))) in sources.iter().enumerate() {
            let mut defines =
                Defines::default().with("NAME", name).with("HEADS", self.width(value) / head_dim);
            launch.bind(name, self.value(value, Span::Tokens));
            if let Some(norm) = norm {
                launch.bind(format!("gain{h}"), table(norm.gain));
                defines.set("NORM", true).set("EPSILON", norm.epsilon);
            }
            if let Some(rope) = rope {
                defines.set("TURNS", true).set("ADJACENT", rope.pairing == Pairing::Adjacent);
            }
            list.push(defines);
        }
        launch.set("HEAD_DIM", head_dim).set("SOURCES", list);
    }

    fn write_heads(&mut self, launch: &mut Launch, head_dim: usize, output: Value, gate: Option<Value>) {
        if let Some(gate) = gate {
            launch.set("GATE", true).bind("gate", self.value(gate, Span::Tokens));
        }
        launch
            .set("OUTPUT_HEADS", self.width(output) / head_dim)
            .bind("output", self.value(output, Span::Tokens));
    }
}
