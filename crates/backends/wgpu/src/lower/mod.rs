//! Lowers a plan to kernel launches. Nothing here touches a device.
//!
//! A node gets launches for each kind of step (one token, a few, many), and a step runs those whose
//! [`When`] it meets. Shapes are constants in the shaders, so equal layers share their pipelines.

mod attention;
mod attention_extras;
mod convolution;
#[cfg(not(target_family = "wasm"))]
mod exchange;
mod experts;
mod expression;
mod gating;
mod indexer;
mod linear;
mod matvec;
mod recurrent;
mod rows;
mod sample;

use std::ops::RangeInclusive;

use surefoot_core::batch::Counts;
use surefoot_core::{Graph, Limits, Node, Op, Plan, Result, Rows, Value, WeightId};
use surefoot_gpu::{AttentionOp, LinearOp, RopeOp, activation_name, refusal, undeclared};

use crate::kernels::{Defines, Kernel};
use crate::layout::weight_parts;
use crate::target::Target;

/// False in a browser, which declares fewer abilities. Testing it keeps their code out of that module.
pub(crate) const IS_NATIVE: bool = cfg!(not(target_family = "wasm"));

/// A tile of the batch is up to this many neighbouring tokens of one sequence.
pub(crate) const TILE_TOKENS: usize = 32;

/// The widest head, for which a workgroup still has a thread for each quad within WebGPU's limits.
const WIDEST_HEAD: usize = 512;

/// A buffer that a launch binds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Resource {
    /// The step.
    Step,
    /// The token of each output.
    Sampled,
    /// One of the plan's slots. Outputs that are too large for one binding continue in further bands.
    Slot {
        slot: usize,
        band: usize,
    },
    /// The points of the lattice formats.
    #[cfg(not(target_family = "wasm"))]
    Lattices,
    /// Passes something from one launch of a node to the next.
    Workspace(usize),
    /// One of the schedule's lists of words.
    Constants(usize),
    Weight {
        index: usize,
        part: usize,
    },
    Cache {
        index: usize,
        part: usize,
    },
    State {
        index: usize,
        part: usize,
    },
}

/// The rows that a launch works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Span {
    Tokens,
    /// Up to `most` tokens, from `first` on.
    SomeTokens {
        first: usize,
        most: usize,
    },
    Tiles,
    Sequences,
    Outputs {
        band: usize,
        band_rows: usize,
    },
}

impl Span {
    pub fn rows(self, counts: Counts) -> usize {
        match self {
            Self::Tokens => counts.tokens,
            Self::SomeTokens { first, most } => counts.tokens.saturating_sub(first).min(most),
            Self::Tiles => counts.tiles,
            Self::Sequences => counts.sequences,
            Self::Outputs { band, band_rows } => {
                counts.outputs.saturating_sub(band * band_rows).min(band_rows)
            }
        }
    }

    fn band(self) -> usize {
        if let Self::Outputs { band, .. } = self { band } else { 0 }
    }
}

/// The steps that a launch is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum When {
    /// Those that give its span this many rows.
    Rows(RangeInclusive<usize>),
    /// Those in which some sequence has several tokens.
    Prefill,
    /// Those with one token a sequence. They are split if they have at most `rows` sequences and one
    /// is longer than `positions`.
    Decode { split: bool, rows: usize, positions: usize },
}

impl When {
    const DECODE: Self = Self::Decode { split: false, rows: 0, positions: 0 };
}

/// How many experts there are, and how many each row chooses. A *pair* is a row with one of its experts.
#[derive(Clone, Copy, Debug)]
struct Choice {
    experts: usize,
    chosen: usize,
}

impl Choice {
    /// The most tiles of `lines` that the pairs of `rows` can take, when each tile has one expert.
    fn most_tiles(self, rows: usize, lines: usize) -> usize {
        let pairs = rows.saturating_mul(self.chosen);
        pairs.min(pairs.saturating_add(self.experts * (lines - 1)) / lines)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub node: usize,
    pub kernel: Kernel,
    /// By the names that the shader declares.
    pub buffers: Vec<(String, Resource)>,
    span: Span,
    when: When,
    /// It is also only for steps whose longest sequence has so many positions.
    depths: RangeInclusive<usize>,
    /// It takes `groups` workgroups for every `block_rows` rows, or with a `choice` for every tile of so many pairs.
    groups: usize,
    block_rows: usize,
    choice: Option<Choice>,
    /// It takes all those again for every so many positions of the longest sequence.
    block_positions: usize,
    /// Its arithmetic for each token, and for each position that a token sees.
    flops: u64,
    flops_a_position: u64,
}

impl Launch {
    /// Its workgroups in a step; 0 if it is not for that step.
    pub fn groups(&self, counts: Counts) -> usize {
        let (count, decodes) = (self.span.rows(counts), counts.tokens == counts.sequences);
        let runs = match self.when {
            When::Rows(ref range) => range.contains(&count),
            When::Prefill => !decodes,
            When::Decode { split, rows, positions } => {
                decodes && split == (count <= rows && counts.longest > positions)
            }
        };
        let blocks = match self.choice {
            _ if !runs || !self.depths.contains(&counts.longest) => return 0,
            Some(choice) => choice.most_tiles(count, self.block_rows),
            None => count.div_ceil(self.block_rows),
        };
        self.groups.saturating_mul(blocks).saturating_mul(counts.longest.div_ceil(self.block_positions))
    }

    pub fn flops(&self, counts: Counts) -> u64 {
        let rows = if let Span::Tiles | Span::Sequences = self.span {
            counts.tokens
        } else {
            self.span.rows(counts)
        };
        let each = self.flops + self.flops_a_position.saturating_mul(counts.longest as u64);
        each.saturating_mul(rows as u64)
    }

    fn set(&mut self, name: &'static str, value: impl Into<crate::kernels::Definition>) -> &mut Self {
        self.kernel.defines.set(name, value);
        self
    }

    fn bind(&mut self, name: impl Into<String>, resource: Resource) -> &mut Self {
        self.buffers.push((name.into(), resource));
        self
    }

    /// Binds what `formats.wgsl` needs besides the matrices of this layout.
    #[cfg(not(target_family = "wasm"))]
    fn bind_lattices(&mut self, layout: &crate::layout::Layout) {
        if layout.format.lattice().is_some() && self.buffers.iter().all(|it| it.1 != Resource::Lattices) {
            self.set("LATTICES", true).bind("lattices", Resource::Lattices);
        }
    }

    /// Gives each row enough workgroups for `threads` threads in all.
    fn spread(&mut self, threads: usize, group_threads: usize) -> &mut Self {
        self.groups_a_row(threads.div_ceil(group_threads))
    }

    fn groups_a_row(&mut self, groups: usize) -> &mut Self {
        self.groups = groups;
        self.set("GROUPS", groups)
    }

    /// Binds buffers whose rows of `cols` the kernel reads through `input.wgsl`.
    fn inputs(&mut self, cols: usize, inputs: &[(&'static str, Resource)]) -> &mut Self {
        for &(name, resource) in inputs {
            self.bind(name, resource);
        }
        let names: Vec<_> = inputs.iter().map(|&(name, _)| Defines::default().with("NAME", name)).collect();
        self.set("INPUTS", names).set("COLS", cols).set("WHOLE_QUADS", cols.is_multiple_of(4))
    }

    /// What `tile.wgsl` needs.
    fn fragments(&mut self, target: &Target, side: usize) -> &mut Self {
        if let Some(widths) = target.subgroups.as_ref().filter(|widths| widths.start() == widths.end()) {
            self.set("SUBGROUPS", false).set("FIXED_WIDTH", *widths.end());
        }
        for (parts, own) in ["ROW_PARTS", "COL_PARTS", "DEPTH_PARTS"].into_iter().zip(target.matrix_shape) {
            self.set(parts, side / own);
        }
        self.set("FRAGMENT", if target.matrix_shape == [8; 3] { "coop_mat8x8" } else { "coop_mat16x16" })
            .set("SIDE", side)
            .set("PACKED_TILES", target.packed_tiles)
    }

    /// Names the functions of `reduce.wgsl` that the kernel calls.
    fn reductions(&mut self, names: &[&'static str]) -> &mut Self {
        let define = |&name: &&'static str| {
            let (kind, combine, subgroup, identity) = match name {
                "sum_all" => ("f32", "a + b", "subgroupAdd", "0.0"),
                "max_all" => ("f32", "max(a, b)", "subgroupMax", "LOWEST"),
                "sum_each" => ("vec4<f32>", "a + b", "subgroupAdd", "vec4(0.0)"),
                "max_each" => ("vec4<f32>", "max(a, b)", "subgroupMax", "vec4(LOWEST)"),
                _ => ("u32", "max(a, b)", "subgroupMax", "0u"),
            };
            let defines = Defines::default().with("NAME", name).with("TYPE", kind).with("COMBINE", combine);
            defines.with("SUBGROUP", subgroup).with("IDENTITY", identity)
        };
        self.set("REDUCTIONS", names.iter().map(define).collect::<Vec<_>>())
    }
}

#[derive(Debug, Default)]
pub(crate) struct Schedule {
    pub launches: Vec<Launch>,
    /// The buffers that a program owns, but for the batch, with their bytes.
    pub scratch: std::collections::BTreeMap<Resource, u64>,
    /// What each [`Resource::Constants`] is filled with when the program is compiled.
    pub constants: Vec<Vec<u32>>,
    /// The buffer and the span of each band of the values that last to the end of a step.
    kept: Vec<(Value, Vec<(Resource, Span)>)>,
    /// What ends each leg but the last.
    #[cfg(not(target_family = "wasm"))]
    pub exchanges: Vec<exchange::Exchange>,
    /// The most bytes in the first band that an exchange sends, in the second, and so on.
    #[cfg(not(target_family = "wasm"))]
    pub sent_bytes: Vec<u64>,
}

/// Refuses a size that no limits would let `target` run.
pub(crate) fn check(target: &Target, graph: &Graph) -> Result<()> {
    let widest = WIDEST_HEAD.min(4 * target.most_threads());
    if let Some(head_dim) = AttentionOp::all(graph).map(|(_, op)| op.head_dim).find(|&it| it > widest) {
        let why = format!("its heads have {head_dim} values, and the wgpu back end takes {widest} at most");
        return Err(refusal("cannot run attention", why));
    }
    if IS_NATIVE {
        attention_extras::check(graph)?;
    }
    experts::check(graph)?;
    recurrent::check(graph)?;
    graph.weights().iter().try_for_each(|weight| weight_parts(target, weight).map(drop))
}

impl Schedule {
    /// `fits_f16` says whether a matrix's values survive being rounded to F16.
    pub fn new(target: &Target, plan: &Plan, fits_f16: &dyn Fn(WeightId) -> bool) -> Result<Self> {
        let graph = plan.graph();
        check(target, graph)?;
        let has_experts = graph.expert_format().is_some();
        let is_sharp = graph.nodes().iter().any(|node| matches!(node.op, Op::Attention(op) if op.is_sharp));
        let values = graph.nodes().iter().flat_map(|node| &node.outputs).map(|&value| graph.shape(value));
        let widest = values.filter(|shape| shape.rows == Rows::Outputs).map(|shape| shape.width).max();
        // Workspaces pad their rows, but to no more than this.
        let row_bytes = 4 * widest.unwrap_or(1).next_multiple_of(128);
        let band_rows = (target.binding_bytes / row_bytes).clamp(1, plan.limits().outputs);
        let mut lowering = Lowering {
            target,
            plan,
            fits_f16,
            has_experts,
            is_sharp,
            band_rows,
            node: 0,
            schedule: Self::default(),
        };
        lowering.reserve(Resource::Sampled, 4 * plan.limits().outputs as u64);
        #[cfg(not(target_family = "wasm"))]
        if graph.weights().iter().any(|weight| weight.format.lattice().is_some()) {
            lowering.reserve(Resource::Lattices, 8 * crate::planes::points().count() as u64);
        }
        for (at, node) in graph.nodes().iter().enumerate() {
            lowering.node = at;
            #[cfg(not(target_family = "wasm"))]
            if let Op::Exchange(sent) = &node.op {
                lowering.exchange(sent, &node.outputs);
                continue;
            }
            let first = node.outputs.first().copied().unwrap_or(graph.output());
            lowering.spans(first).into_iter().try_for_each(|span| lowering.lower(node, span))?;
        }
        for value in graph.kept() {
            let bands =
                lowering.spans(value).into_iter().map(|span| (lowering.value(value, span), span)).collect();
            lowering.schedule.kept.push((value, bands));
        }
        let largest = lowering.schedule.scratch.values().copied().max().unwrap_or(0);
        let what = || format!("cannot run steps of {} tokens", plan.limits().tokens);
        target.require_binding(largest, what, "one activation", "")?;
        Ok(lowering.schedule)
    }

    /// The buffers of a value that lasts to the end of a step.
    pub fn bands(&self, value: Option<Value>) -> &[(Resource, Span)] {
        self.kept.iter().find(|it| Some(it.0) == value).map_or(&[], |it| &it.1)
    }

    /// The launches of a step, each with its workgroups.
    pub fn due(&self, counts: Counts) -> impl Iterator<Item = (usize, usize)> {
        let groups = self.launches.iter().map(move |launch| launch.groups(counts));
        groups.enumerate().filter(|&(_, groups)| groups > 0)
    }

    /// Cuts the launches that are [due](Self::due) into runs of at most `budget` flops, or of one launch. The budget is
    /// asked for as each run is taken.
    pub fn submissions<'a>(
        &self,
        due: &'a [(usize, usize)],
        counts: Counts,
        budget: impl Fn() -> u64,
    ) -> impl Iterator<Item = &'a [(usize, usize)]> {
        let flops = move |&(at, _): &(usize, usize)| self.launches[at].flops(counts);
        let mut spent = 0;
        due.chunk_by(move |last, next| {
            spent = flops(last).saturating_add(spent);
            let joins = flops(next).saturating_add(spent) <= budget();
            spent *= u64::from(joins);
            joins
        })
    }
}

struct Lowering<'a> {
    target: &'a Target,
    plan: &'a Plan,
    fits_f16: &'a dyn Fn(WeightId) -> bool,
    /// Rounding flips a router's near ties. Activations of 8 bits, or F32 products in F16, flip so many that the
    /// model leaves its bound, so a graph with experts has 16 bits and F32.
    has_experts: bool,
    /// Whether any attention is.
    is_sharp: bool,
    band_rows: usize,
    /// The node that is being lowered.
    node: usize,
    schedule: Schedule,
}

impl<'a> Lowering<'a> {
    fn lower(&mut self, node: &Node, span: Span) -> Result<()> {
        let outputs = &node.outputs;
        match node.op {
            Op::Input => _ = self.value(outputs[0], span),
            Op::Embed { weight, index, scale } => self.embed(weight, index, scale, outputs[0])?,
            Op::Norm { input, norm } => self.norm(input, norm, outputs[0], span),
            Op::Activation { input, activation } => {
                self.map(&[input], outputs[0], span, (activation_name(activation), true.into()));
            }
            Op::Add(a, b) => self.map(&[a, b], outputs[0], span, ("OPERATOR", "+".into())),
            Op::Multiply(a, b) => self.map(&[a, b], outputs[0], span, ("OPERATOR", "*".into())),
            Op::Select(input) => self.map(&[input], outputs[0], span, ("SELECT", true.into())),
            Op::Pool { input, pooling } => self.pool(input, pooling, outputs[0], span),
            Op::Sample(logits) => self.sample(logits, span),
            Op::Route { scores, routing } => {
                let buffers = [scores, outputs[0]].map(|value| self.value(value, span));
                self.route(buffers, self.width(scores), routing, span);
            }
            Op::Experts(ref op) => self.experts(op, outputs[0], span)?,
            Op::Mixture(ref op) => self.mixture(op, outputs[0], span)?,
            Op::DeltaNet(ref op) => self.delta_net(op, outputs[0])?,
            Op::Map(ref expression) if IS_NATIVE => self.expression_map(expression, outputs[0], span),
            Op::Sum { ref terms, run } if IS_NATIVE => self.expression_sum(terms, run, outputs[0], span),
            Op::Convolution(ref op) if IS_NATIVE => self.convolution(op, outputs[0])?,
            Op::Indexer(ref op) if IS_NATIVE => self.indexer(op, outputs[0])?,
            _ => match (
                LinearOp::of(node),
                AttentionOp::of(self.graph(), node),
                RopeOp::of(self.graph(), node),
            ) {
                (Some(op), ..) => self.linear(&op, span)?,
                (_, Some(op), _) => self.attention(&op, outputs[0])?,
                (.., Some(op)) => self.rope(&op, outputs[0]),
                _ => return Err(undeclared(node.op.name())),
            },
        }
        Ok(())
    }

    fn graph(&self) -> &'a Graph {
        self.plan.graph()
    }

    fn width(&self, value: Value) -> usize {
        self.graph().shape(value).width
    }

    fn spans(&self, value: Value) -> Vec<Span> {
        let band_rows = self.band_rows;
        let bands = 0..self.plan.limits().outputs.div_ceil(band_rows);
        match self.graph().shape(value).rows {
            Rows::Tokens => vec![Span::Tokens],
            Rows::Outputs => bands.map(|band| Span::Outputs { band, band_rows }).collect(),
        }
    }

    /// The most rows that any step gives `span`.
    fn most_rows(&self, span: Span) -> usize {
        let &Limits { tokens, outputs, sequences, context: longest, .. } = self.plan.limits();
        span.rows(Counts { tokens, outputs, sequences, tiles: tokens, tile_tokens: TILE_TOKENS, longest })
    }

    fn reserve(&mut self, resource: Resource, bytes: u64) -> Resource {
        let size = self.schedule.scratch.entry(resource).or_default();
        *size = bytes.next_multiple_of(16).max(*size);
        resource
    }

    /// Room for `words` 32-bit words for each of `rows`.
    fn workspace(&mut self, index: usize, rows: usize, words: usize) -> Resource {
        self.reserve(Resource::Workspace(index), 4 * rows as u64 * words as u64)
    }

    /// A buffer of numbers that would otherwise cost each of their launches a shader of its own.
    fn constants(&mut self, words: Vec<u32>) -> Resource {
        let (lists, bytes) = (&mut self.schedule.constants, 4 * words.len() as u64);
        let index = lists.iter().position(|known| *known == words).unwrap_or_else(|| {
            lists.push(words);
            lists.len() - 1
        });
        self.reserve(Resource::Constants(index), bytes)
    }

    fn value(&mut self, value: Value, span: Span) -> Resource {
        let shape = self.graph().shape(value);
        let span = if shape.rows == Rows::Tokens { Span::Tokens } else { span };
        let slot = Resource::Slot { slot: self.plan.slot(value), band: span.band() };
        self.reserve(slot, 4 * self.most_rows(span) as u64 * shape.width as u64)
    }

    /// A launch for every step, with one workgroup a row and the batch bound.
    fn launch(&self, kernel: &'static str, threads: usize, span: Span) -> Launch {
        let mut launch = Launch {
            node: self.node,
            kernel: Kernel { name: kernel, defines: Defines::default() },
            buffers: vec![],
            span,
            when: When::Rows(1..=usize::MAX),
            depths: 0..=usize::MAX,
            groups: 1,
            block_rows: 1,
            choice: None,
            block_positions: usize::MAX,
            flops: 0,
            flops_a_position: 0,
        };
        launch.bind("batch", Resource::Step).set("THREADS", threads).set("WRAP", self.target.grid);
        launch.set("SUBGROUPS", self.target.subgroups.is_some());
        if let Span::Outputs { band, band_rows } = span {
            // With one band its height never matters, and leaving it out lets plans share pipelines.
            let banded = band_rows < self.plan.limits().outputs;
            launch
                .set("FIRST_OUTPUT", band * band_rows)
                .set("BAND_ROWS", if banded { band_rows } else { u32::MAX as usize });
        }
        launch
    }

    fn push(&mut self, launch: Launch) {
        self.schedule.launches.push(launch);
    }
}

fn table(id: WeightId) -> Resource {
    Resource::Weight { index: id.index(), part: 0 }
}
