//! Launches of routing and experts: `kernels/experts_direct.cu` for a few tokens, and `experts_sorted.cu` for more.

use bytemuck::{Pod, Zeroable};
use surefoot_core::{Plan, Result, Rows, Value, WeightId};
use surefoot_gpu::activation_code;

use super::Lowering;
use super::expert_tiling::{Direct, MOST_EXPERTS, Sizes};
use super::folding::{Chooser, Duty, Folding, Mixture, unbiased};
use super::linear::{Part, Product};
use super::tiling::{self, Matmul, Matvec, Work};
use crate::kernels::{Formats, Kernel, Launch, threads_for};
use crate::layout::{Layout, SLAB_COLS};
use crate::memory::Address;

/// `route` has a thread for each expert, and a warp for each token.
const ROUTE_THREADS: usize = MOST_EXPERTS;
const SUM_THREADS: usize = 256;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Routing {
    scores: Address,
    choices: Address,
    count: u32,
    chosen: u32,
    normalized: u32,
    padding: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Weighing {
    bias: Address,
    factors: Address,
    is_sigmoid: u32,
    epsilon: f32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Gating {
    kind: u32,
    activation: u32,
    numbers: [f32; 2],
}

impl Gating {
    fn of(stack: &surefoot_core::ExpertStack) -> Self {
        let (kind, numbers) = match stack.gating {
            surefoot_core::Gating::Plain => (0, [0.0; 2]),
            surefoot_core::Gating::Clamped { limit, alpha } => (1, [limit, alpha]),
            surefoot_core::Gating::SoftCapped { gate, up } => (2, [gate, up]),
        };
        Self { kind, activation: activation_code(Some(stack.activation)), numbers }
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Experts {
    product: Product,
    routing: Routing,
    shared_input: Address,
    shared_scores: Address,
    shared_results: Address,
    residual: Address,
    output: Address,
    weighing: Weighing,
    gating: Gating,
    biases: [Address; 3],
    bias_choices: Address,
}

impl Experts {
    /// Whether it routes by more than a softmax.
    fn is_weighed(&self) -> bool {
        self.weighing.is_sigmoid != 0 || self.weighing.factors != 0
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Sort {
    experts: Experts,
    counts: Address,
    starts: Address,
    places: Address,
    runs: Address,
    run_tokens: u32,
    most_runs: u32,
    members: u32,
    padding: u32,
    ups: Address,
}

/// What a layer's experts need in passing. Kernels leave the counts at zero.
pub struct ExpertSpace {
    scores: Address,
    shared_scores: Address,
    choices: Address,
    counts: Address,
    starts: Address,
    places: Address,
    runs: Address,
    token_scales: Address,
    /// As wide as the stream: the router's input as F16, then the first product's, and then the second's results.
    wide: Address,
    /// The first product's results, and the same as F16.
    shared_inner: Address,
    inner: Address,
    inner_halves: Address,
    /// The ups' results, if `inner` has only the gates'.
    ups: Address,
    /// The most bytes that the input of either product takes as F16.
    pub halves_bytes: usize,
}

impl ExpertSpace {
    /// `take` gives the address of so many bytes.
    pub fn new(plan: &Plan, folding: &Folding, mut take: impl FnMut(usize) -> Address) -> Self {
        let (graph, limits) = (plan.graph(), plan.limits());
        let layers = folding.duties.iter().filter_map(|duty| {
            let Duty::Mix(mixture) = duty else { return None };
            let rows = graph.shape(mixture.input).rows;
            Some(Sizes::of(graph, mixture, if rows == Rows::Tokens { limits.tokens } else { limits.outputs }))
        });
        let layers: Vec<_> = layers.collect();
        let largest = |bytes: &dyn Fn(&Sizes) -> usize| layers.iter().map(bytes).max().unwrap_or(0);
        let mut most = |bytes: &dyn Fn(&Sizes) -> usize| take(largest(bytes));
        let halves = |cols: usize| 2 * cols.next_multiple_of(SLAB_COLS);
        Self {
            scores: most(&|it| 4 * it.tokens * it.count),
            shared_scores: most(&|it| 4 * it.tokens),
            choices: most(&|it| 8 * it.tokens * it.chosen),
            counts: most(&|_| 4 * MOST_EXPERTS),
            starts: most(&|_| 4 * MOST_EXPERTS),
            places: most(&|it| 4 * it.tokens * it.chosen),
            runs: most(&|it| 16 * it.most_runs(tiling::RUNS[0])),
            token_scales: most(&|it| 4 * it.most_places()),
            wide: most(&|it| it.most_places() * halves(it.width).max(4 * it.width)),
            shared_inner: most(&|it| 4 * it.tokens * it.shared_inner),
            inner: most(&|it| 4 * it.most_places() * it.inner),
            inner_halves: most(&|it| it.most_places() * halves(it.inner.max(it.shared_inner))),
            ups: most(&|it| if it.is_joined { 0 } else { 4 * it.most_places() * it.inner }),
            halves_bytes: largest(&|it| {
                let cols = it.width.max(it.inner).max(it.shared_inner);
                it.most_places().max(tiling::most_padded(it.tokens)) * halves(cols)
            }),
        }
    }
}

/// One op's two products, with the stack's matrices in them.
#[derive(Clone, Copy)]
struct Layer<'a> {
    sizes: Sizes,
    mixture: &'a Mixture,
    up: Experts,
    down: Experts,
}

impl Lowering<'_> {
    pub(super) fn route(&mut self, scores: Value, routing: surefoot_core::Routing, output: Value) {
        let (tokens, count) = self.size(scores);
        let mut sort = Sort::default();
        sort.experts.product.tokens = tokens as u32;
        (sort.experts.routing, sort.experts.weighing) =
            self.routing(routing, count, [scores, output].map(|it| self.bound.value(it)));
        self.launch_route(&sort);
    }

    fn routing(
        &self,
        routing: surefoot_core::Routing,
        count: usize,
        [scores, choices]: [Address; 2],
    ) -> (Routing, Weighing) {
        let weighing = Weighing {
            bias: self.bound.table(routing.sigmoid.and_then(|it| it.bias)),
            factors: self.bound.table(routing.factors),
            is_sigmoid: routing.sigmoid.is_some().into(),
            epsilon: routing.sigmoid.map_or(0.0, |it| it.epsilon),
        };
        let (count, chosen, normalized) = (count as u32, routing.chosen as u32, routing.normalized.into());
        (Routing { scores, choices, count, chosen, normalized, padding: 0 }, weighing)
    }

    fn launch_route(&mut self, sort: &Sort) {
        let blocks = (sort.experts.product.tokens as usize).div_ceil(ROUTE_THREADS / 32);
        let name = if sort.experts.is_weighed() { "route_extended" } else { "route" };
        self.launch(name, [blocks, 1, 1], ROUTE_THREADS, sort);
    }

    pub(super) fn experts(&mut self, mixture: &Mixture, output: Value) -> Result<()> {
        let (bound, space, tokens) = (self.bound, &self.bound.workspace.experts, self.size(output).0);
        if tokens == 0 {
            return Ok(());
        }
        let (stack, sizes) = (mixture.stack, Sizes::of(self.graph, mixture, tokens));
        let mut up = Experts {
            product: self.product(bound.value(mixture.input), tokens, sizes.width),
            routing: Routing { count: sizes.count as u32, chosen: sizes.chosen as u32, ..Routing::default() },
            shared_input: space.shared_inner,
            output: bound.value(output),
            gating: Gating::of(&stack),
            biases: mixture.biases.map_or([0; 3], |it| [it.gate, it.up, it.down].map(|it| bound.table(it))),
            ..Experts::default()
        };
        (up.product.halves, up.product.token_scales) = (space.wide, space.token_scales);
        if let Some(norm) = mixture.norm {
            (up.product.gain, up.product.epsilon) = (bound.table(norm.gain), norm.epsilon);
            up.residual = up.product.input;
        }
        match mixture.chooser {
            Chooser::Router { routing, .. } => {
                (up.routing, up.weighing) = self.routing(routing, sizes.count, [space.scores, space.choices]);
                up.shared_scores = space.shared_scores;
            }
            Chooser::Earlier { choices, shared } => {
                up.routing.choices = bound.value(choices);
                up.bias_choices = mixture.biases.map_or(0, |it| bound.value(it.choices));
                [up.shared_results, up.shared_scores] =
                    shared.map_or([0; 2], |it| it.map(|it| bound.value(it)));
            }
        }
        let mut down = Experts { product: self.product(space.inner, tokens, sizes.inner), ..up };
        (down.product.halves, down.product.token_scales) = (space.inner_halves, space.token_scales);
        let mut layer = Layer { sizes, mixture, up, down };
        let layouts = self.give(&mut layer, 0, [stack.gate, stack.up, stack.down], space.inner)?;
        if self.is_exact() || !self.direct(layer, layouts)? {
            self.sorted(layer)?;
        }
        Ok(())
    }

    /// Whether F32 matrices must go through `matmul_exact`.
    pub(super) fn is_exact(&self) -> bool {
        self.bound.workspace.remainders.is_some()
    }

    /// Gives the two products a gate, up and down from part `first` on. Returns one expert's gate and down.
    fn give(
        &self,
        layer: &mut Layer,
        first: usize,
        [gate, up, down]: [WeightId; 3],
        inner: Address,
    ) -> Result<[Layout; 2]> {
        let rows = self.graph.weight(down).cols;
        let (gate, up) = (self.part(unbiased(gate), rows, inner)?, self.part(unbiased(up), rows, inner)?);
        let down = self.part(unbiased(down), layer.sizes.width, self.bound.workspace.experts.wide)?;
        (layer.up.product.parts[first], layer.up.product.parts[first + 1]) = (gate.0, up.0);
        layer.down.product.parts[first] = down.0;
        Ok([gate.1, down.1])
    }

    /// The product that gives a mixture's scores, if it has one. If it `is_direct`, it also has the shared expert's gate
    /// and up.
    fn router(&self, layer: &Layer, is_direct: bool) -> Result<Option<(Product, Work)>> {
        let Chooser::Router { router, shared, .. } = layer.mixture.chooser else { return Ok(None) };
        let (space, mut product, mut matrices) = (&self.bound.workspace.experts, layer.up.product, vec![]);
        product.parts = Default::default();
        if let Some([gate, up, _]) = shared.filter(|_| is_direct).map(|it| it.matrices.map(unbiased)) {
            matrices.extend([(gate, space.shared_inner), (up, 0)]);
            product.activation = layer.up.gating.activation;
        }
        matrices.push((router, space.scores));
        matrices.extend(shared.map(|shared| (unbiased(shared.score), space.shared_scores)));
        let work = self.fill(&mut product, matrices)?;
        Ok(Some((product, work)))
    }

    /// Launches nothing, and returns `false`, if the tokens are better sorted.
    fn direct(&mut self, layer: Layer, [gate_layout, down_layout]: [Layout; 2]) -> Result<bool> {
        let (Layer { sizes, mixture, mut up, mut down }, target) = (layer, self.bound.target);
        let (wide, shared) = (self.bound.workspace.experts.wide, mixture.shared());
        let shared =
            shared.map(|shared| self.part(unbiased(shared.matrices[2]), sizes.width, wide)).transpose()?;
        let Some(direct) = Direct::choose(&sizes, gate_layout, down_layout, shared.map(|it| it.1), target)
        else {
            return Ok(false);
        };
        if let Some((product, work)) = self.router(&layer, true)? {
            let Some(matvec) = Matvec::choose(&work, target) else { return Ok(false) };
            if sizes.tokens == 1 || !self.batch(product, &work) {
                self.matvec(product, &work, matvec.spread(sizes.tokens, target));
            }
        }
        // The first block only writes the choices.
        let (mut before, expert_blocks) = (1, direct.up.for_rows(sizes.inner));
        if let Some((mut part, _)) = shared {
            part.first_block = before as u32;
            // Its blocks have no partner's tiles to take, so they take twice their own.
            before += direct.up.for_rows(sizes.width).div_ceil(2);
            (up.product.parts[2], up.product.shared_cols, down.shared_results) =
                (part, sizes.shared_inner as u32, wide);
        }
        (up.product.parts[0].first_block, up.product.run_blocks) = (before as u32, expert_blocks as u32);
        up.product.activation = up.gating.activation;
        let mut formats = [
            Formats::of([&gate_layout].into_iter().chain(shared.as_ref().map(|it| &it.1))),
            Formats::of([&down_layout]),
        ];
        // The extended kernels have all else that is not plain, too.
        for (formats, extends) in
            formats.iter_mut().zip([up.is_weighed() || !mixture.is_plain(), mixture.biases.is_some()])
        {
            *formats = if extends { Formats::Extended } else { *formats };
        }
        let kernels = [Kernel::Matvec("experts_up", formats[0]), Kernel::Matvec("experts_down", formats[1])];
        for (kernel, mut experts, matvec, blocks) in [
            (kernels[0], up, direct.up, before + sizes.chosen * expert_blocks),
            (kernels[1], down, direct.down, direct.down.for_rows(sizes.width)),
        ] {
            (experts.product.block_tiles, experts.product.depth) =
                (matvec.block_tiles as u32, matvec.depth as u32);
            let launch = Launch::new(kernel, [blocks, sizes.tokens, 1], 32 * matvec.warps, &experts);
            self.push(launch.with_shared_bytes(matvec.shared_bytes));
        }
        Ok(true)
    }

    fn sorted(&mut self, mut layer: Layer) -> Result<()> {
        let (space, sizes) = (&self.bound.workspace.experts, layer.sizes);
        if let Some((product, work)) = self.router(&layer, false)? {
            self.multiply(product, &work);
        }
        if let Some(shared) = layer.mixture.shared() {
            self.give(&mut layer, 2, shared.matrices, space.shared_inner)?;
        }
        layer.up.product.activation = if sizes.is_joined { layer.up.gating.activation } else { 0 };
        layer.up.product.shared_cols = sizes.width as u32;
        layer.down.product.shared_cols = sizes.shared_inner as u32;
        let run_tokens = if self.is_exact() { Matmul::EXACT_TOKENS } else { sizes.run_tokens() };
        let (most_runs, inner) = (sizes.most_runs(run_tokens), sizes.inner.max(sizes.shared_inner));
        let sort = |mut experts: Experts, run_blocks: usize| {
            let (product, &ExpertSpace { counts, starts, places, runs, ups, .. }) =
                (&mut experts.product, space);
            (product.runs, product.run_blocks) = (runs, run_blocks as u32);
            (product.padded_tokens, product.split_slabs) = (sizes.most_places() as u32, u32::MAX);
            let [run_tokens, most_runs, members] =
                [run_tokens, most_runs, sizes.members()].map(|it| it as u32);
            Sort { experts, counts, starts, places, runs, run_tokens, most_runs, members, padding: 0, ups }
        };
        let up = sort(layer.up, inner.div_ceil(Matmul::ROWS * if sizes.is_joined { 1 } else { 2 }));
        let down = sort(layer.down, sizes.width.div_ceil(2 * Matmul::ROWS));
        let multiply = |lowering: &mut Self, product: &Product| {
            lowering.launch_matmul(2, run_tokens, [most_runs * product.run_blocks as usize, 1, 1], product);
        };
        let threads = |cols: usize| threads_for(cols.div_ceil(16)).min(512);
        self.launch_route(&up);
        self.launch("gather_tokens", [sizes.tokens, 1, 1], threads(sizes.width), &up);
        if sizes.is_joined {
            multiply(self, &up.experts.product);
        } else {
            for (mut part, output) in up.experts.product.parts.into_iter().zip([space.inner, space.ups]) {
                let mut product = up.experts.product;
                part.output = output;
                product.parts = [part, Part::default(), Part::default(), Part::default()];
                multiply(self, &product);
            }
        }
        let prepare = if sizes.is_joined { "prepare_places" } else { "join_places" };
        self.launch(prepare, [sizes.tokens, sizes.members(), 1], threads(inner), &down);
        multiply(self, &down.experts.product);
        // With few tokens, a thread for each column; with many, fewer blocks to start.
        let columns = if sizes.tokens < 256 { SUM_THREADS } else { 4 * SUM_THREADS };
        let sum = if layer.mixture.biases.is_some() { "sum_biased_places" } else { "sum_places" };
        self.launch(sum, [sizes.tokens, sizes.width.div_ceil(columns), 1], SUM_THREADS, &down);
        Ok(())
    }
}
