//! Launches for routing and experts. The choices never leave the device.
//!
//! In a step of a few tokens, each reads its own experts, in two launches. In a longer one the pairs of a token
//! and an expert are sorted by expert, so that tiled products unpack each weight once for many tokens.

use std::ops::RangeInclusive;

use surefoot_core::{
    ExpertStack, Experts, Graph, Mixture, Norm, Op, Projection, Result, Routing, SharedExpert, Value,
    WeightId,
};
use surefoot_gpu::{activation_name, refusal};

use super::gating::{Biases, Join};
use super::linear::{Grouping, PLAIN_TILE, PRODUCT_WORKSPACES, Product, Segment};
use super::matvec::{Load, Teams, takes_dot};
use super::{Choice, IS_NATIVE, Launch, Lowering, Resource, Span, When, table};
use crate::kernels::Defines;

/// The kernels that route and sort keep two words for each expert in workgroup memory, and `route` two for each
/// that is chosen.
const MOST_EXPERTS: usize = 1024;
const MOST_CHOSEN: usize = 64;

/// What passes between a mixture's launches.
#[derive(Clone, Copy)]
enum Workspace {
    Scores,
    SharedScore,
    Choices,
    Sorted,
    Between,
    Results,
    SharedResult,
}

/// An [`Experts`] or a [`Mixture`] after its routing, for one span of rows.
struct Block {
    input: Resource,
    norm: Option<Norm>,
    residual: Option<Resource>,
    output: Resource,
    width: usize,
    span: Span,
    choices: Resource,
    choice: Choice,
    stack: ExpertStack,
    /// The shared expert's matrices, if its result is still to be computed.
    shared_expert: Option<SharedExpert>,
    /// Its result and its score.
    shared: Option<[Resource; 2]>,
    biases: Option<Biases>,
}

/// A segment of the stack or of the shared expert, as the kernels for a few tokens see it.
struct Source {
    segment: Segment,
    is_shared: bool,
    /// The experts that a token takes from it, and the rows from one expert to the next.
    ranks: usize,
    stride: usize,
    /// Where those experts' inner values start in a token's row.
    first_col: usize,
}

impl Source {
    fn bind(&self, launch: &mut Launch, s: usize) -> Defines {
        let defines = self.segment.bind(launch, s).with("SHARED", self.is_shared).with("RANKS", self.ranks);
        defines.with("STRIDE", self.stride).with("FIRST_COL", self.first_col)
    }
}

pub(super) fn check(graph: &Graph) -> Result<()> {
    let mut choices = graph.nodes().iter().filter_map(|node| match node.op {
        Op::Route { scores, routing } => Some((graph.shape(scores).width, routing.chosen)),
        Op::Mixture(Mixture { stack, routing, .. }) => Some((stack.count, routing.chosen)),
        _ => None,
    });
    let Some((experts, chosen)) = choices.find(|it| it.0 > MOST_EXPERTS || it.1 > MOST_CHOSEN) else {
        return Ok(());
    };
    let why = format!(
        "a layer chooses {chosen} of {experts} experts, and the wgpu back end takes {MOST_CHOSEN} of {MOST_EXPERTS} \
         at most"
    );
    Err(refusal("cannot run a mixture of experts", why))
}

impl Lowering<'_> {
    pub(super) fn route(
        &mut self,
        [scores, choices]: [Resource; 2],
        experts: usize,
        routing: Routing,
        span: Span,
    ) {
        let threads = experts.next_power_of_two().clamp(64, self.target.tuning.threads);
        let mut launch = self.launch("route", threads, span);
        launch
            .bind("scores", scores)
            .bind("choices", choices)
            .reductions(&["sum_all"])
            .set("EXPERTS", experts)
            .set("CHOSEN", routing.chosen)
            .set("NORMALIZED", routing.normalized)
            .set("OVER_ALL", !routing.normalized && routing.sigmoid.is_none());
        if let Some(sigmoid) = routing.sigmoid.filter(|_| IS_NATIVE) {
            // The weights are divided by this, plus their sum if they are normalized.
            launch.set("SIGMOID", true).set("ADDED", if routing.normalized { sigmoid.epsilon } else { 1.0 });
            if let Some(bias) = sigmoid.bias {
                launch.set("BIASED", true).bind("bias", table(bias));
            }
        }
        if let Some(factors) = routing.factors.filter(|_| IS_NATIVE) {
            launch.set("FACTORS", true).bind("factors", table(factors));
        }
        self.push(launch);
    }

    pub(super) fn experts(&mut self, op: &Experts, output: Value, span: Span) -> Result<()> {
        let block = Block {
            input: self.value(op.input, span),
            norm: None,
            residual: None,
            output: self.value(output, span),
            width: self.width(output),
            span,
            choices: self.value(op.choices, span),
            choice: Choice { experts: op.stack.count, chosen: self.width(op.choices) / 2 },
            stack: op.stack,
            shared_expert: None,
            shared: op.shared.map(|values| values.map(|value| self.value(value, span))),
            biases: op.biases.filter(|_| IS_NATIVE).map(|tables| Biases {
                tables,
                numbers: (tables.choices != op.choices).then(|| self.value(tables.choices, span)),
            }),
        };
        self.block(&block)
    }

    pub(super) fn mixture(&mut self, op: &Mixture, output: Value, span: Span) -> Result<()> {
        let (input, width, rows) = (self.value(op.input, span), self.width(output), self.most_rows(span));
        let choice @ Choice { experts, chosen } =
            Choice { experts: op.stack.count, chosen: op.routing.chosen };
        let (scores, choices) =
            (self.room(Workspace::Scores, rows, experts), self.room(Workspace::Choices, rows, 2 * chosen));
        let (mut segments, mut shared) = (self.unbiased(&[op.router], scores, experts)?, None);
        if let Some(expert) = op.shared {
            let score = self.room(Workspace::SharedScore, rows, 1);
            segments.extend(self.unbiased(&[expert.score], score, 1)?);
            shared = Some([self.room(Workspace::SharedResult, rows, width), score]);
        }
        self.multiply(&Product { norm: Some(op.norm), ..Product::new(input, width, span, segments) }, 1);
        self.route([scores, choices], experts, op.routing, span);
        let (output, norm, residual) = (self.value(output, span), Some(op.norm), Some(input));
        let (stack, shared_expert) = (op.stack, op.shared);
        self.block(&Block {
            input,
            norm,
            residual,
            output,
            width,
            span,
            choices,
            choice,
            stack,
            shared_expert,
            shared,
            biases: None,
        })
    }

    fn room(&mut self, workspace: Workspace, rows: usize, words: usize) -> Resource {
        self.workspace(PRODUCT_WORKSPACES + workspace as usize, rows, words)
    }

    fn unbiased(&self, matrices: &[WeightId], output: Resource, width: usize) -> Result<Vec<Segment>> {
        let projections = Vec::from_iter(matrices.iter().map(|&weight| Projection { weight, bias: None }));
        self.segments(&projections, output, width)
    }

    /// The two products of a feed-forward block, or of a stack of them.
    fn feed_forward(
        &self,
        block: &Block,
        [gate, up, down]: [WeightId; 3],
        output: Resource,
    ) -> Result<[Product; 2]> {
        let between = Resource::Workspace(PRODUCT_WORKSPACES + Workspace::Between as usize);
        let (inner, &Block { width, span, .. }) = (self.graph().weight(down).cols, block);
        let first = Product::new(block.input, width, span, self.unbiased(&[gate, up], between, inner)?);
        let join = Join::of(&block.stack, block.biases, block.choice.chosen, inner);
        let activation = Some(join.map_or(block.stack.activation, |join| join.activation()));
        Ok([
            Product { norm: block.norm, activation, join, ..first },
            Product::new(between, inner, span, self.unbiased(&[down], output, width)?),
        ])
    }

    fn block(&mut self, block: &Block) -> Result<()> {
        let (tuning, ExpertStack { gate, up, down, .. }) = (&self.target.tuning, block.stack);
        let results = Resource::Workspace(PRODUCT_WORKSPACES + Workspace::Results as usize);
        let stack = self.feed_forward(block, [gate, up, down], results)?;
        if let Some(join) = stack[0].join.filter(|join| IS_NATIVE && !join.fits(self.target, &stack)) {
            return self.unjoined(block, join, stack);
        }
        let shared = block.shared_expert.zip(block.shared);
        let shared =
            shared.map(|(it, [result, _])| self.feed_forward(block, [it.gate, it.up, it.down], result));
        let shared = shared.transpose()?;

        // The steps in which an expert gets so many rows on average end at this many tokens.
        let tokens_for = |rows: usize| (rows * block.choice.experts / block.choice.chosen).max(1);
        let lines_of = |tile| self.extent(&stack[0], tile).and(self.extent(&stack[1], tile)).map(|it| it[0]);
        let (small, large) = (lines_of(tuning.expert_tile), lines_of(tuning.large_tile));
        // Tokens that go to an expert one by one share no loads, as those of `matvec` do.
        let few = tokens_for(if small.is_some() { tuning.expert_rows } else { tuning.matvec_tokens.min(8) });
        let most = self.most_rows(block.span);
        self.by_token(block, &stack, shared.as_ref(), few.min(most));
        if most <= few {
            return Ok(());
        }

        if let Some(products) = &shared {
            self.room(Workspace::Between, most, products[1].cols);
            products.iter().for_each(|product| self.multiply(product, few + 1));
        }
        self.room(Workspace::Between, most, block.choice.chosen * stack[1].cols);
        self.room(Workspace::Results, most, block.choice.chosen * block.width);
        let mut stack = stack;
        if let Some(lines) = small {
            // The large tile pays once it is more than half full.
            let most_small = large.map_or(most, |lines| tokens_for(lines / 2).clamp(few, most));
            let tiles = [
                (tuning.expert_tile, Some(lines), few + 1..=most_small),
                (tuning.large_tile, large, most_small + 1..=most),
            ];
            for (tile, lines, counts) in tiles {
                let Some(lines) = lines.filter(|_| !counts.is_empty()) else { continue };
                self.sort(block, &mut stack, lines, &counts);
                stack.iter().for_each(|product| self.cooperative_tiles(product, tile, counts.clone()));
            }
        } else {
            self.sort(block, &mut stack, PLAIN_TILE, &(few + 1..=most));
            stack.iter().for_each(|product| self.plain_tiles(product, few + 1..=most));
        }
        self.sum_results(block, results, few + 1..=most);
        Ok(())
    }

    /// For a device with too few bindings for the biases: every step is sorted, and gate and up are joined afterwards.
    fn unjoined(&mut self, block: &Block, join: Join, mut stack: [Product; 2]) -> Result<()> {
        let (most, chosen, inner) = (self.most_rows(block.span), block.choice.chosen, stack[1].cols);
        let between = self.room(Workspace::Between, most, chosen * inner);
        // It has the gates until they are joined.
        let results = self.room(Workspace::Results, most, chosen * inner.max(block.width));
        self.sort(block, &mut stack, PLAIN_TILE, &(1..=most));
        for (matrix, output) in [(block.stack.gate, results), (block.stack.up, between)] {
            let own =
                Product::new(block.input, block.width, block.span, self.unbiased(&[matrix], output, inner)?);
            self.plain_tiles(&Product { grouping: stack[0].grouping, ..own }, 1..=most);
        }
        let threads = self.target.tuning.threads;
        let mut launch = self.launch("experts_join", threads, block.span);
        join.define(block.chooses(&mut launch).bind("gates", results).bind("output", between));
        launch.spread(chosen * inner, threads);
        self.push(launch);
        self.plain_tiles(&stack[1], 1..=most);
        self.sum_results(block, results, 1..=most);
        Ok(())
    }

    fn sum_results(&mut self, block: &Block, results: Resource, counts: RangeInclusive<usize>) {
        let threads = self.target.tuning.threads;
        let mut sum = self.launch("experts_sum", threads, block.span);
        block.ends(sum.spread(block.width, threads).bind("results", results), block.shared);
        sum.when = When::Rows(counts);
        self.push(sum);
    }

    /// Sorts the pairs into tiles of `lines`, and has the stack's products go by that list.
    fn sort(
        &mut self,
        block: &Block,
        stack: &mut [Product; 2],
        lines: usize,
        counts: &RangeInclusive<usize>,
    ) {
        let (choice, most) = (block.choice, *counts.end());
        let pairs_at = 1 + 3 * choice.most_tiles(most, lines);
        let sorted = self.room(Workspace::Sorted, 1, pairs_at + most * choice.chosen);
        let mut launch = self.launch("experts_sort", self.target.tuning.draw_threads, block.span);
        block.chooses(&mut launch).bind("sorted", sorted);
        launch.set("EXPERTS", choice.experts).set("TILE_LINES", lines).set("PAIRS_AT", pairs_at);
        (launch.when, launch.block_rows) = (When::Rows(counts.clone()), most);
        self.push(launch);
        for (product, input_rows) in stack.iter_mut().zip([1, choice.chosen]) {
            product.grouping = Some(Grouping { choice, sorted, pairs_at, input_rows });
        }
    }

    /// Launches for steps of up to `most` tokens.
    fn by_token(&mut self, block: &Block, stack: &[Product; 2], shared: Option<&[Product; 2]>, most: usize) {
        let (target, chosen, counts) = (self.target, block.choice.chosen, 1..=most);
        let (stride, shared_inner) = (ExpertStack::stride(stack[1].cols), shared.map_or(0, |it| it[1].cols));
        let cols = chosen * stride + shared_inner;
        let between = self.room(Workspace::Between, most, cols);
        let sources = |which: usize, strides: [usize; 2]| {
            let own = [(Some(stack), chosen, 0), (shared, 1, chosen * stride)].into_iter().zip(strides);
            let mut sources = vec![];
            for (at, ((products, ranks, first_col), stride)) in own.enumerate() {
                let segments = products.iter().flat_map(|products| products[which].segments.clone());
                sources.extend(segments.map(|segment| Source {
                    segment,
                    is_shared: at == 1,
                    ranks,
                    stride,
                    first_col,
                }));
            }
            sources
        };
        let teams = |sources: &[Source], rows, chunks, most_lanes| {
            let segments = Vec::from_iter(sources.iter().map(|source| source.segment.clone()));
            Teams::new(target, &segments, Load { tokens: 1, rows, chunks, most_lanes, is_refined: true })
        };
        let flops = 2 * cols as u64 * block.width as u64;

        let ups = sources(0, [stride, shared_inner]);
        let up_teams = teams(&ups, cols, ups[0].segment.layout.chunks, target.tuning.matvec_lanes);
        let mut up = self.team_launch("experts_up", &stack[0], &up_teams, &counts);
        block.chooses(&mut up).bind("output", between).set("OUTPUT_COLS", cols).set("MATRICES", 2);
        match stack[0].join.filter(|_| IS_NATIVE) {
            Some(join) => join.define(&mut up),
            None => _ = up.set(activation_name(block.stack.activation), true),
        }
        up.when = When::Rows(counts.clone());
        self.push_sources(&up, &ups, 2 * flops, |launch, sources, _| {
            let (mut list, mut groups) = (vec![], 0);
            for (s, source) in sources.iter().enumerate() {
                let (group_rows, own) = up_teams.share(&source.segment);
                let defines = source.bind(launch, s).and(own).with("FIRST_GROUP", groups);
                groups += source.ranks * source.stride.div_ceil(group_rows);
                list.push(defines.with("END_GROUP", groups));
            }
            if let Some([_, score]) = block.shared.filter(|_| sources.iter().any(|source| source.is_shared)) {
                launch.set("SCORED", true).bind("shared_score", score);
            }
            launch.groups_a_row(groups).set("SEGMENTS", list);
        });

        let downs = sources(1, [ExpertStack::stride(block.width), block.width]);
        let chunks = chosen * downs[0].segment.layout.chunks;
        let down_teams = teams(&downs, block.width, chunks, target.tuning.expert_lanes);
        let row = Product::new(between, cols, block.span, vec![]);
        let mut down = self.team_launch("experts_down", &row, &down_teams, &counts);
        down.spread(block.width, down_teams.group_rows()).set("GROUP_ROWS", down_teams.group_rows());
        down.set("MATRICES", 1).when = When::Rows(counts);
        self.push_sources(&down, &downs, flops, |launch, sources, is_first| {
            let defines = |(s, source): (usize, &Source)| {
                source.bind(launch, s).with("DOT", takes_dot(target, &source.segment))
            };
            let list = Vec::from_iter(sources.iter().enumerate().map(defines));
            launch.set("SEGMENTS", list);
            if is_first {
                block.ends(launch, block.shared.filter(|_| shared.is_none()));
            } else {
                block.writes(launch).set("CONTINUES", true);
            }
        });
    }

    /// Completes `launch` once for all the `sources`, or, where it cannot bind them all, once for each.
    /// `complete` is told whether it has the first. The launches share `flops`.
    fn push_sources(
        &mut self,
        launch: &Launch,
        sources: &[Source],
        flops: u64,
        complete: impl Fn(&mut Launch, &[Source], bool),
    ) {
        let completed = |(at, some): (usize, &[Source])| {
            let mut launch =
                Launch { flops: flops * some.len() as u64 / sources.len() as u64, ..launch.clone() };
            complete(&mut launch, some, at == 0);
            launch
        };
        let whole = completed((0, sources));
        if whole.buffers.len() <= self.target.buffers {
            return self.push(whole);
        }
        sources.chunks(1).enumerate().for_each(|source| self.push(completed(source)));
    }
}

/// What `choices.wgsl` needs.
impl Block {
    fn chooses<'a>(&self, launch: &'a mut Launch) -> &'a mut Launch {
        launch.bind("choices", self.choices).set("CHOSEN", self.choice.chosen)
    }

    fn writes<'a>(&self, launch: &'a mut Launch) -> &'a mut Launch {
        self.chooses(launch).bind("output", self.output).set("WIDTH", self.width)
    }

    /// Has the launch write its sums plus the residual, the biases and the result of a `shared` expert.
    fn ends(&self, launch: &mut Launch, shared: Option<[Resource; 2]>) {
        self.writes(launch);
        if let Some(residual) = self.residual {
            launch.set("RESIDUAL", true).bind("residual", residual);
        }
        if let Some(biases) = self.biases.filter(|_| IS_NATIVE) {
            biases.add_to_results(launch);
        }
        if let Some([result, score]) = shared {
            launch.set("SHARED_RESULT", true).bind("shared_result", result).bind("shared_score", score);
        }
    }
}
