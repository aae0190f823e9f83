//! Launches for attention and rope.

use std::ops::Range;

use surefoot_core::{Attention, CacheInfo, HeadTransform, PAGE_TOKENS, Pairing, Result, Rope, Value};

use super::{Launch, Lowering, Resource, Span, When, refusal, table};
use crate::batch::TILE_TOKENS;
use crate::placement::Parts;
use crate::shader::Defines;
use crate::target::Target;

/// The widest head, for which a workgroup still has a thread for each quad within WebGPU's limits.
const WIDEST_HEAD: usize = 512;

/// With more sequences than this, their own workgroups fill the GPU and none is split.
const MOST_SPLIT_SEQUENCES: usize = 8;

/// A value that is read head by head: its name in the shader, and what is done to each head.
type Source = (&'static str, Value, HeadTransform);

pub(super) fn check(target: &Target, cache: &CacheInfo) -> Result<()> {
    let widest = WIDEST_HEAD.min(4 * target.most_threads());
    if cache.head_dim <= widest {
        return Ok(());
    }
    let why =
        format!("its heads have {} values, and the wgpu back end takes {widest} at most", cache.head_dim);
    Err(refusal("cannot run attention".to_owned(), why))
}

/// One buffer of one layer's cache.
struct CachePart<'a> {
    op: &'a Attention,
    info: &'a CacheInfo,
    part: usize,
    kv_heads: Range<usize>,
}

impl CachePart<'_> {
    fn query_heads(&self) -> usize {
        self.kv_heads.len() * self.op.heads / self.info.kv_heads
    }

    fn queries(&self) -> Source {
        ("queries", self.op.query, self.op.query_transform)
    }

    fn keys_and_values(&self) -> [Source; 2] {
        [("keys", self.op.key, self.op.key_transform), ("values", self.op.value, HeadTransform::default())]
    }
}

impl Lowering<'_> {
    pub(super) fn rope(&mut self, input: Value, rope: Rope, output: Value) {
        let sources = [("input", input, HeadTransform { norm: None, rope: Some(rope) })];
        let mut launch = self.quad_launch("rope", self.width(input) / rope.head_dim, rope.head_dim);
        self.read_heads(&mut launch, rope.head_dim, &sources);
        self.write_heads(&mut launch, rope.head_dim, output);
        self.push(launch);
    }

    pub(super) fn attention(&mut self, op: &Attention, output: Value) -> Result<()> {
        let (info, limits, tuning) = (self.graph().cache(op.cache), self.plan.limits(), &self.target.tuning);
        let parts = Parts::of_cache(self.target, info, limits.pages[info.table])?;
        let splits = limits.context.min(info.window.unwrap_or(usize::MAX)) > tuning.unsplit_positions;
        let rows = if splits { MOST_SPLIT_SEQUENCES.min(limits.sequences) } else { 0 };
        let decode = |split| When::Decode { split, rows, positions: tuning.unsplit_positions };
        let partial_words = op.heads * tuning.splits * (info.head_dim.next_multiple_of(4) + 4);
        let partials = splits.then(|| self.workspace(0, rows, partial_words));

        for (part, kv_heads) in parts.iter().enumerate() {
            let cache = CachePart { op, info, part, kv_heads };
            self.decode(&cache, decode(false), None, output);
            if splits {
                self.decode(&cache, decode(true), partials, output);
            }
            if limits.tokens > 1 {
                self.cache_write(&cache, When::Prefill);
                self.prefill(&cache, output);
            }
        }
        if let Some(partials) = partials {
            let mut launch = self.quad_launch("attention_merge", op.heads, info.head_dim);
            self.read_heads(&mut launch, info.head_dim, &[]);
            self.write_heads(&mut launch, info.head_dim, output);
            launch.bind("partials", partials).set("SPLITS", tuning.splits).when = decode(true);
            self.push(launch);
        }
        Ok(())
    }

    fn decode(&mut self, cache: &CachePart, when: When, partials: Option<Resource>, output: Value) {
        let (tuning, head_dim) = (&self.target.tuning, cache.info.head_dim);
        let slice_lanes = head_dim.div_ceil(4).next_power_of_two();
        let splits = if partials.is_some() { tuning.splits } else { 1 };
        let mut launch = self.launch("attention_decode", tuning.threads.max(slice_lanes), Span::Tokens);
        launch.groups_a_row(cache.query_heads() * splits).reductions(&["sum_all", "max_all"]).when =
            when.clone();
        launch.set("SPLITS", splits).set("SLICE_LANES", slice_lanes);
        self.attend(&mut launch, cache);
        if let Some(partials) = partials {
            launch.set("SPLIT", true).set("ALL_HEADS", cache.op.heads).bind("partials", partials);
        } else {
            self.write_heads(&mut launch, head_dim, output);
        }

        // It writes the cache itself if it has bindings to spare, and one rope table serves both.
        let mut fused = launch.clone();
        let [keys, values] = cache.keys_and_values();
        self.read_heads(fused.set("WRITES_CACHE", true), head_dim, &[cache.queries(), keys, values]);
        let tables =
            [cache.op.query_transform, cache.op.key_transform].map(|head| head.rope.map(|rope| rope.table));
        if fused.buffers.len() <= self.target.buffers && tables[0] == tables[1] {
            return self.push(fused);
        }
        self.cache_write(cache, when);
        self.read_heads(&mut launch, head_dim, &[cache.queries()]);
        self.push(launch);
    }

    fn prefill(&mut self, cache: &CachePart, output: Value) {
        let (target, head_dim) = (self.target, cache.info.head_dim);
        let quads = head_dim.div_ceil(4);
        let room = (target.shared_bytes / (16 * quads + 4 * PAGE_TOKENS + 64)).min(target.most_threads() / 4);
        let queries = target.tuning.queries.min(1 << room.max(4).ilog2());
        let mut launch = self.launch("attention_prefill", 4 * queries, Span::Tiles);
        launch
            .groups_a_row(cache.query_heads() * TILE_TOKENS / queries)
            .set("LANE_QUADS", quads.div_ceil(16));
        launch.when = When::Prefill;
        self.attend(&mut launch, cache);
        self.read_heads(&mut launch, head_dim, &[cache.queries()]);
        self.write_heads(&mut launch, head_dim, output);
        self.push(launch);
    }

    fn cache_write(&mut self, cache: &CachePart, when: When) {
        let mut launch = self.quad_launch("cache_write", cache.kv_heads.len(), cache.info.head_dim);
        launch.set("WRITES_CACHE", true).when = when;
        bind_cache(&mut launch, cache);
        self.read_heads(&mut launch, cache.info.head_dim, &cache.keys_and_values());
        self.push(launch);
    }

    /// A launch with a thread for each quad of each token's heads.
    fn quad_launch(&self, kernel: &'static str, heads: usize, head_dim: usize) -> Launch {
        const THREADS: usize = 64;
        let mut launch = self.launch(kernel, THREADS, Span::Tokens);
        launch.spread(heads * head_dim.div_ceil(4), THREADS);
        launch
    }

    fn attend(&self, launch: &mut Launch, cache: &CachePart) {
        bind_cache(launch, cache);
        launch.set("SHARING", cache.op.heads / cache.info.kv_heads).set("SCALE", cache.op.scale);
        launch.cost.flops_a_position = 4 * (cache.query_heads() * cache.info.head_dim) as u64;
    }

    /// The sources that turn must share their rope table.
    fn read_heads(&mut self, launch: &mut Launch, head_dim: usize, sources: &[Source]) {
        if let Some(rope) = sources.iter().find_map(|(.., transform)| transform.rope) {
            launch.bind("rope", table(rope.table)).set("ROTARY_DIM", self.graph().weight(rope.table).cols);
        }
        let mut list = vec![];
        for (h, &(name, value, HeadTransform { norm, rope })) in sources.iter().enumerate() {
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

    fn write_heads(&mut self, launch: &mut Launch, head_dim: usize, output: Value) {
        launch
            .set("OUTPUT_HEADS", self.width(output) / head_dim)
            .bind("output", self.value(output, Span::Tokens));
    }
}

fn bind_cache(launch: &mut Launch, cache: &CachePart) {
    launch
        .bind("cache", Resource::Cache { index: cache.op.cache.index(), part: cache.part })
        .set("PAGE_TOKENS", PAGE_TOKENS)
        .set("TABLE", cache.info.table)
        .set("WINDOW", cache.info.window.unwrap_or(usize::MAX).min(u32::MAX as usize))
        .set("KV_HEADS", cache.kv_heads.len())
        .set("FIRST_KV_HEAD", cache.kv_heads.start);
}
