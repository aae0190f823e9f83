//! Launches for attention and rope.

use std::ops::Range;

use surefoot_core::{CacheFormat, HeadTransform, PAGE_TOKENS, Pairing, Result, Value};
use surefoot_gpu::{Angles, AttentionOp, RopeOp};

use super::attention_extras::{Chosen, Extras};
use super::{IS_NATIVE, Launch, Lowering, Resource, Span, TILE_TOKENS, When, table};
use crate::kernels::Defines;
use crate::layout::cache_parts;

/// With more sequences than this, their own workgroups fill the GPU and none is split.
const MOST_SPLIT_SEQUENCES: usize = 8;

/// Up to this width a thread takes a head's dot product alone faster than its workgroup does together.
const SHORT_HEAD: usize = 64;

/// The sums of a wider head leave `attention_cooperative` registers for only so many positions at a time.
const WIDE_HEAD: usize = 128;
const WIDE_HEAD_KEYS: usize = 16;

/// That kernel's mask is a word for the positions that it stages, which must be whole groups.
const LONGEST_MASKED_GROUP: usize = 16;

/// From this length of a step's longest sequence on, tiles are joined. It is an estimate.
const JOINED_FROM: usize = 256;

/// The buffers of a launch that attends, with plain queries: the batch, the queries, the cache and the output.
const LEAST_BUFFERS: usize = 4;

/// Stands for no limit to what a query sees.
const UNLIMITED: usize = u32::MAX as usize;

/// Rows that are read head by head.
#[derive(Clone, Copy)]
struct Source {
    /// In the shader.
    name: &'static str,
    buffer: Resource,
    width: usize,
    transform: HeadTransform,
}

/// The heads of an attention op whose keys and values lie in one buffer.
struct Heads {
    /// The queries, the keys and the values.
    sources: [Source; 3],
    output: Value,
    gate: Option<Value>,
    extras: Extras,
    head_dim: usize,
    scale: f32,
    /// Query heads for each key head.
    sharing: usize,
    kv_heads: Range<usize>,
    buffer: Resource,
    is_quantized: bool,
    /// The page table, and how many there are. With none, the buffer is a workspace and attention is full.
    paging: Option<(usize, usize)>,
    /// See [`AttentionOp`]. Each is [`UNLIMITED`] at most.
    window: usize,
    ahead: usize,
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
            .set("FIRST_KV_HEAD", self.kv_heads.start)
            .set("WINDOW", self.window);
        match self.paging {
            Some((table, tables)) => launch.set("TABLE", table).set("TABLES", tables),
            None => launch.set("FULL", true),
        };
    }

    fn attend(&self, launch: &mut Launch) {
        self.bind_cache(launch);
        launch.set("SHARING", self.sharing).set("SCALE", self.scale).set("AHEAD", self.ahead);
        self.extras.add_bias(launch);
        launch.flops_a_position = 4 * (self.query_heads() * self.head_dim) as u64;
    }

    /// The same for a launch that takes each token on its own, and so reads only what an indexer chose for it.
    fn attend_by_token(&self, launch: &mut Launch) {
        self.attend(launch);
        if let Some(chosen) = self.extras.chosen() {
            chosen.define(launch);
            launch.flops = std::mem::take(&mut launch.flops_a_position) * chosen.budget() as u64;
        }
    }
}

impl Lowering<'_> {
    pub(super) fn rope(&mut self, op: &RopeOp, output: Value) {
        let source = self.source("input", (op.input, HeadTransform::default()));
        let output = self.value(output, Span::Tokens);
        let (angles, sets) = match op.angles {
            Angles::Table(id) => (table(id), 0),
            Angles::Given(value, sets) => (self.value(value, Span::Tokens), sets),
        };
        let mut launch = self.transform(source, op.head_dim, output);
        launch.bind("rope", angles).set("SETS", sets).set("ROTARY_DIM", op.rotary_dim);
        launch.set("TURNS", true).set("ADJACENT", op.is_adjacent);
        self.push(launch);
    }

    fn source(&mut self, name: &'static str, (value, transform): (Value, HeadTransform)) -> Source {
        Source { name, buffer: self.value(value, Span::Tokens), width: self.width(value), transform }
    }

    fn transform(&self, source: Source, head_dim: usize, output: Resource) -> Launch {
        let mut launch = self.quad_launch("rope", source.width / head_dim, head_dim);
        self.read_heads(&mut launch, head_dim, &[Source { name: "input", ..source }]);
        launch.set("OUTPUT_HEADS", source.width / head_dim).bind("output", output);
        launch
    }

    /// The queries. Where a launch cannot bind their norm and rope beside the extras, those get one of their own.
    fn queries(&mut self, op: &AttentionOp, extras: &Extras) -> Source {
        let source @ Source { transform, .. } = self.source("queries", op.inputs[0]);
        let more = [op.gate.is_some(), transform.norm.is_some(), transform.rope.is_some()].map(usize::from);
        if !IS_NATIVE || LEAST_BUFFERS + more.iter().sum::<usize>() + extras.buffers() <= self.target.buffers
        {
            return source;
        }
        let buffer = self.workspace(1, self.plan.limits().tokens, source.width);
        self.push(self.transform(source, op.head_dim, buffer));
        Source { buffer, transform: HeadTransform::default(), ..source }
    }

    pub(super) fn attention(&mut self, op: &AttentionOp, output: Value) -> Result<()> {
        let (limits, tuning, extras) = (self.plan.limits(), &self.target.tuning, self.extras(op));
        let sources = [
            self.queries(op, &extras),
            self.source("keys", op.inputs[1]),
            self.source("values", op.inputs[2]),
        ];
        let [window, ahead] =
            [op.window, op.ahead].map(|most| most.map_or(UNLIMITED, |most| most.min(UNLIMITED)));
        let heads = |kv_heads, buffer, paging| Heads {
            sources,
            output,
            gate: op.gate,
            extras,
            head_dim: op.head_dim,
            scale: op.scale,
            sharing: op.heads / op.kv_heads,
            kv_heads,
            buffer,
            is_quantized: op.cache.is_some_and(|(_, info)| info.format == CacheFormat::Q8_0),
            paging,
            window,
            ahead,
        };
        let Some((id, info)) = op.cache else {
            let rows = limits.tokens.next_multiple_of(PAGE_TOKENS);
            let buffer = self.workspace(0, rows, op.kv_heads * op.head_dim.next_multiple_of(4));
            self.prefill(&heads(0..op.kv_heads, buffer, None), When::Rows(1..=usize::MAX));
            return Ok(());
        };
        let parts = cache_parts(self.target, &info, limits.pages[info.table])?;
        let most_seen = info.window.or(extras.chosen().map(Chosen::budget)).unwrap_or(usize::MAX);
        let splits = limits.context.min(most_seen) > tuning.unsplit_positions;
        let rows = if splits { MOST_SPLIT_SEQUENCES.min(limits.sequences) } else { 0 };
        let decode = |split| When::Decode { split, rows, positions: tuning.unsplit_positions };
        let grouped_threads = self
            .grouped_threads(op.heads / op.kv_heads, op.head_dim)
            .filter(|_| info.format == CacheFormat::Q8_0);
        let shares = if grouped_threads.is_some() { tuning.grouped_splits } else { tuning.splits };
        let partial_words = op.heads * shares * (info.head_dim.next_multiple_of(4) + 4);
        let partials = splits.then(|| self.workspace(0, rows, partial_words));

        for (part, kv_heads) in parts.iter().enumerate() {
            let paging = (info.table, self.graph().windows().len());
            let heads = heads(kv_heads, Resource::Cache { index: id.index(), part }, Some(paging));
            self.decode(&heads, decode(false), None);
            match (partials, grouped_threads) {
                (Some(_), Some(threads)) => {
                    self.cache_write(&heads, decode(true));
                    let launch = self.grouped(&heads, partials, threads);
                    self.push(Launch { when: decode(true), ..launch });
                }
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
            self.write_heads(&mut launch, &heads(0..0, partials, None));
            launch.bind("partials", partials).set("SPLITS", shares).when = decode(true);
            self.push(launch);
        }
        Ok(())
    }

    fn decode(&mut self, heads: &Heads, when: When, partials: Option<Resource>) {
        let mut launch = Launch { when: when.clone(), ..self.ungrouped(heads, partials) };
        // It writes the cache itself if it has bindings to spare, and one rope table serves both. That way a token
        // always sees itself, which an indexer may not want.
        let mut fused = launch.clone();
        self.read_heads(fused.set("WRITES_CACHE", true), heads.head_dim, &heads.sources);
        let tables = heads.sources.map(|source| source.transform.rope.map(|rope| rope.table));
        let may_write = heads.extras.chosen().is_none() && !heads.extras.is_cached();
        if may_write && fused.buffers.len() <= self.target.buffers && tables[0] == tables[1] {
            return self.push(fused);
        }
        self.cache_write(heads, when);
        self.read_heads(&mut launch, heads.head_dim, &heads.sources[..1]);
        self.push(launch);
    }

    /// `attention_decode`, with its sources still to be bound.
    fn ungrouped(&mut self, heads: &Heads, partials: Option<Resource>) -> Launch {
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
        launch
            .groups_a_row(heads.query_heads() * splits)
            .reductions(&["sum_all", "max_all"])
            .set("LONG_HEADS", head_dim > SHORT_HEAD)
            .set("SPLITS", splits)
            .set("SLICE_LANES", slice_lanes)
            .set("LOADS", tuning.cache_loads.min(slice_lanes));
        self.attends_by_token(&mut launch, heads, partials);
        launch
    }

    /// What the two kernels that take each token on its own have in common.
    fn attends_by_token(&mut self, launch: &mut Launch, heads: &Heads, partials: Option<Resource>) {
        heads.attend_by_token(launch.set("ONE_HEAD", true));
        if let Some(partials) = partials {
            let all_heads = self.width(heads.output) / heads.head_dim;
            launch.set("SPLIT", true).set("ALL_HEADS", all_heads).bind("partials", partials);
        } else {
            self.write_heads(launch, heads);
        }
    }

    /// The threads of `attention_grouped`, if it suits these heads and its workgroup memory fits.
    fn grouped_threads(&self, sharing: usize, head_dim: usize) -> Option<usize> {
        let suits = IS_NATIVE && sharing > 1 && head_dim.is_multiple_of(CacheFormat::GROUP);
        let (most, least) = (self.target.tuning.threads, (head_dim / 4).next_power_of_two().max(64));
        let fits = |threads: &usize| 16 * head_dim + 56 * threads + 1024 <= self.target.shared_bytes;
        [most, most / 2].map(|threads| threads.max(least)).into_iter().find(fits).filter(|_| suits)
    }

    fn grouped(&mut self, heads: &Heads, partials: Option<Resource>, threads: usize) -> Launch {
        let (tuning, quads) = (&self.target.tuning, heads.head_dim / 4);
        let splits = if partials.is_some() { tuning.grouped_splits } else { 1 };
        let mut launch = self.launch("attention_grouped", threads, Span::Tokens);
        launch
            .groups_a_row(heads.kv_heads.len() * heads.sharing.div_ceil(4) * splits)
            .reductions(&["sum_all", "sum_each", "max_each"])
            .set("SPLITS", splits)
            .set("SLICE_LANES", quads.next_power_of_two())
            .set("KEY_LOADS", tuning.cache_loads.min(1 << quads.trailing_zeros()))
            .set("LOADS", tuning.cache_loads.min(quads.next_power_of_two()));
        self.attends_by_token(&mut launch, heads, partials);
        self.read_heads(&mut launch, heads.head_dim, &heads.sources[..1]);
        launch
    }

    fn prefill(&mut self, heads: &Heads, when: When) {
        self.cache_write(heads, when.clone());
        let launch = self.cooperative_flash(heads, 1).unwrap_or_else(|| self.plain_flash(heads));
        let launch = self.bind_flash(launch, heads, when.clone());
        if let Some(chosen) = heads.extras.chosen() {
            return self.prefill_chosen(heads, chosen, launch);
        }
        let Some(joined) = self.joined_flash(heads) else { return self.push(launch) };
        let joined = self.bind_flash(joined, heads, when);
        self.push(Launch { depths: 0..=JOINED_FROM - 1, ..launch });
        self.push(Launch { depths: JOINED_FROM..=usize::MAX, ..joined });
    }

    fn bind_flash(&mut self, mut launch: Launch, heads: &Heads, when: When) -> Launch {
        heads.attend(&mut launch);
        self.read_heads(&mut launch, heads.head_dim, &heads.sources[..1]);
        self.write_heads(&mut launch, heads);
        Launch { when, ..launch }
    }

    /// Without a cache, heads that share no keys would give a workgroup fewer lines than it is tuned for. It then takes
    /// several tiles in place of several heads.
    fn joined_flash(&self, heads: &Heads) -> Option<Launch> {
        let most = self.target.tuning.group_heads;
        let suits =
            heads.paging.is_none() && heads.ahead >= JOINED_FROM && !heads.sharing.is_multiple_of(most);
        (IS_NATIVE && suits && self.plan.limits().context >= JOINED_FROM).then_some(())?;
        (2..=most).rev().find_map(|tiles| self.cooperative_flash(heads, tiles))
    }

    /// `flash` serves while the indexer leaves nothing out, and on the matrix units a while longer with a mask.
    /// Beyond that each token gathers its own positions, so that its cost stops growing.
    fn prefill_chosen(&mut self, heads: &Heads, chosen: Chosen, flash: Launch) {
        let (budget, context) = (chosen.budget(), self.plan.limits().context);
        let masks = flash.kernel.name == "attention_cooperative"
            && chosen.group <= LONGEST_MASKED_GROUP
            && self.staged_keys(heads) <= u32::BITS as usize;
        let most_masked = if masks { budget * self.target.tuning.masked_budgets } else { budget };
        if budget < most_masked.min(context) {
            let mut masked = Launch { depths: budget + 1..=most_masked, ..flash.clone() };
            chosen.define(&mut masked);
            self.push(masked);
        }
        self.push(Launch { depths: 0..=budget, ..flash });
        if most_masked < context {
            let launch = if let Some(threads) = self.grouped_threads(heads.sharing, heads.head_dim) {
                self.grouped(heads, None, threads)
            } else {
                let mut launch = self.ungrouped(heads, None);
                self.read_heads(&mut launch, heads.head_dim, &heads.sources[..1]);
                launch
            };
            self.push(Launch { when: When::Prefill, depths: most_masked + 1..=usize::MAX, ..launch });
        }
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

    fn staged_keys(&self, heads: &Heads) -> usize {
        if heads.head_dim > WIDE_HEAD { WIDE_HEAD_KEYS } else { self.target.tuning.keys }
    }

    /// `None` where there are no matrix units, or the head is too wide for so many `tiles` at once.
    fn cooperative_flash(&self, heads: &Heads, tiles: usize) -> Option<Launch> {
        let (target, keys, tokens) = (self.target, self.staged_keys(heads), tiles * TILE_TOKENS);
        let (side, widest) = (target.matrix_side?, *target.subgroups.as_ref()?.end());
        let is_sliced = heads.head_dim > target.tuning.matrix_head_dim;
        (!is_sliced || target.tuning.slice_dim > 0).then_some(())?;
        // It divides a bias by the scale.
        (!heads.extras.has_bias() || heads.scale.is_normal()).then_some(())?;
        // A slice's sums leave in whole boards, which would otherwise spill into the next one's.
        let slice_dim =
            if is_sliced { target.tuning.slice_dim.next_multiple_of(keys) } else { heads.head_dim };
        let (slices, fragments) = (heads.head_dim.div_ceil(slice_dim), slice_dim.div_ceil(side));
        let threads = |group_heads: usize| slices * tokens * group_heads / side * widest;
        let fits = |&group_heads: &usize| {
            let (lines, pitch) = (tokens * group_heads, slices * fragments * side + 8);
            let halves = (2 * keys * pitch + lines * (keys + 8)).max(lines * pitch);
            let words = slices * (keys * lines + 4 * keys.max(lines)) + threads(group_heads) + 4;
            heads.sharing.is_multiple_of(group_heads)
                && 2 * halves + 4 * words <= target.shared_bytes
                && threads(group_heads) <= target.most_threads()
                && (lines..=lines * keys / 8).contains(&(threads(group_heads) / slices))
        };
        let group_heads = (1..=target.tuning.group_heads / tiles).rev().find(fits)?;

        // The sums pass through shared memory as many fragments at a time as the scores do.
        let indices: Vec<_> = (0..fragments).map(|index| Defines::default().with("INDEX", index)).collect();
        let passes =
            indices.chunks(keys / side).map(|pass| Defines::default().with("FRAGMENTS", pass.to_vec()));
        let mut launch = self.launch("attention_cooperative", threads(group_heads), Span::Tiles);
        launch
            .groups_a_row(heads.query_heads() / group_heads)
            .fragments(target, side)
            .set("TILE_TOKENS", tokens)
            .set("JOINED", tiles > 1)
            .set("GROUP_HEADS", group_heads)
            .set("KEYS", keys)
            .set("KEY_FRAGMENTS", keys / side)
            .set("HEAD_FRAGMENTS", fragments)
            .set("SLICES", slices)
            .set("SLICED", slices > 1)
            .set("PASSES", passes.collect::<Vec<_>>())
            .set("LOADS", (keys * slices * fragments * side / 8).div_ceil(threads(group_heads)))
            .set("BINARY_SCALE", heads.scale * std::f32::consts::LOG2_E);
        Some(launch)
    }

    fn cache_write(&mut self, heads: &Heads, when: When) {
        if heads.extras.is_cached() {
            return;
        }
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
    fn read_heads(&self, launch: &mut Launch, head_dim: usize, sources: &[Source]) {
        if let Some(rope) = sources.iter().find_map(|source| source.transform.rope) {
            launch.bind("rope", table(rope.table)).set("ROTARY_DIM", self.graph().weight(rope.table).cols);
        }
        let mut list = vec![];
        for (h, &Source { name, buffer, width, transform }) in sources.iter().enumerate() {
            let HeadTransform { norm, rope } = transform;
            let mut defines = Defines::default().with("NAME", name).with("HEADS", width / head_dim);
            launch.bind(name, buffer);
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

    fn write_heads(&mut self, launch: &mut Launch, heads: &Heads) {
        let &Heads { head_dim, output, gate, .. } = heads;
        heads.extras.add_sinks(launch);
        if let Some(gate) = gate {
            launch.set("GATE", true).bind("gate", self.value(gate, Span::Tokens));
        }
        launch
            .set("OUTPUT_HEADS", self.width(output) / head_dim)
            .bind("output", self.value(output, Span::Tokens));
    }
}
