//! Transformers of any shape with made-up weights, for the tests and for `examples/tune.rs`.

use surefoot_core::{
    Activation, Backend, Bindings, CacheFormat, DeltaTables, ExpertStack, Format, Graph, GraphBuilder,
    HeadOrder, Index, Limits, Norm, NormKind, PAGE_TOKENS, PIECE_ROWS, Pairing, Plan, Pooling, Projection,
    Result, Role, Rope, Routing, Sampling, StateInfo, StateSlots, Step, Value, WeightId, WeightInfo,
};

/// The names of weights whose rows all differ, and of those whose values are not above zero.
const VARIED: &str = "varied";
const NEGATIVE: &str = "negative";

/// What takes the place of a layer's feed-forward block.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub count: usize,
    pub chosen: usize,
    /// With a shared expert, the weights of the chosen ones are also normalized.
    pub has_shared: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Design {
    pub format: Format,
    pub layers: usize,
    /// Layers repeat their matrices after this many.
    pub distinct_layers: usize,
    pub vocabulary: usize,
    pub positions: usize,
    /// That of the residual stream, if it is not that of all the heads.
    pub width: Option<usize>,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// With layer norms, projections have biases too.
    pub norm: NormKind,
    pub activation: Activation,
    /// With none, positions and segments are embedded.
    pub rope: Option<Pairing>,
    pub normed_heads: bool,
    pub is_gated: bool,
    pub cache: CacheFormat,
    /// Gated DeltaNet in place of attention.
    pub recurrent: Option<(StateInfo, HeadOrder)>,
    pub experts: Option<Experts>,
    /// Makes it an encoder.
    pub pooling: Option<Pooling>,
}

impl Design {
    pub const SMALL: Self = Self {
        format: Format::F16,
        layers: 1,
        distinct_layers: 1,
        vocabulary: 1000,
        positions: 1024,
        width: None,
        hidden: 512,
        heads: 4,
        kv_heads: 2,
        head_dim: 64,
        norm: NormKind::Rms,
        activation: Activation::Silu,
        rope: Some(Pairing::Adjacent),
        normed_heads: false,
        is_gated: false,
        cache: CacheFormat::F16,
        recurrent: None,
        experts: None,
        pooling: None,
    };

    pub fn graph(&self) -> Result<Graph> {
        let width = self.width.unwrap_or(self.heads * self.head_dim);
        let mut graph = GraphBuilder::new();
        // Large embeddings let the token decide the routing, so that varied tokens reach every expert.
        let scale = if self.experts.is_some() { 1000.0 } else { 1.0 };
        let mut embed = |index, rows| {
            let weight = graph.matrix(
                if self.experts.is_some() { VARIED } else { "embedding" },
                self.format,
                rows,
                width,
            )?;
            graph.embed(weight, index, scale)
        };
        let mut x = embed(Index::Token, self.vocabulary)?;
        let rope = if let Some(pairing) = self.rope {
            Some(Rope::new(graph.table("rope", self.positions, self.head_dim)?, self.head_dim, pairing))
        } else {
            for learnt in [embed(Index::Position, self.positions)?, embed(Index::Segment, 2)?] {
                x = graph.add(x, learnt)?;
            }
            None
        };
        let mut layers = Layers { design: self, graph, width, matrices: vec![], taken: 0 };
        for layer in 0..self.layers {
            if layer % self.distinct_layers == 0 {
                layers.taken = 0;
            }
            let normed = norm(&mut layers.graph, x, self.norm, width)?;
            let mixed = match self.recurrent {
                Some((info, order)) => layers.delta_net(normed, info, order)?,
                None => layers.attention(normed, rope)?,
            };
            let update = layers.project(mixed, width)?;
            x = layers.graph.add(x, update)?;
            let normed = norm(&mut layers.graph, x, self.norm, width)?;
            let update = match self.experts {
                Some(experts) => layers.experts(normed, experts)?,
                None => layers.feed_forward(normed)?,
            };
            x = layers.graph.add(x, update)?;
        }
        if let Some(pooling) = self.pooling {
            let pooled = layers.graph.pool(x, pooling)?;
            return layers.graph.finish(pooled);
        }
        layers.taken = layers.matrices.len();
        let last = layers.graph.select(x)?;
        let logits = layers.project(last, self.vocabulary)?;
        Ok(layers.graph.finish_sampling(logits)?.with_cache_format(self.cache))
    }
}

/// A design's layers under construction.
struct Layers<'a> {
    design: &'a Design,
    graph: GraphBuilder,
    width: usize,
    /// Those of the distinct layers, and how many of them the present turn through those layers has used.
    matrices: Vec<WeightId>,
    taken: usize,
}

impl Layers<'_> {
    fn matrix(&mut self, name: &str, format: Format, rows: usize, cols: usize) -> Result<WeightId> {
        if self.taken == self.matrices.len() {
            self.matrices.push(self.graph.matrix(name, format, rows, cols)?);
        }
        self.taken += 1;
        Ok(self.matrices[self.taken - 1])
    }

    fn project(&mut self, input: Value, rows: usize) -> Result<Value> {
        let bias =
            (self.design.norm == NormKind::Layer).then(|| self.graph.table("bias", 1, rows)).transpose()?;
        let weight = self.matrix("matrix", self.design.format, rows, self.graph.shape(input).width)?;
        self.graph.linear(input, Projection { weight, bias })
    }

    fn attention(&mut self, x: Value, rope: Option<Rope>) -> Result<Value> {
        let Design { heads, kv_heads, head_dim, normed_heads, is_gated, pooling, .. } = *self.design;
        let (all, kv) = (heads * head_dim, kv_heads * head_dim);
        let mut heads = [self.project(x, all)?, self.project(x, kv)?, self.project(x, kv)?];
        let gate = is_gated.then(|| self.project(x, all)).transpose()?;
        for head in &mut heads[..2] {
            if normed_heads {
                *head = norm(&mut self.graph, *head, NormKind::Rms, head_dim)?;
            }
            if let Some(rope) = rope {
                *head = self.graph.rope(*head, rope)?;
            }
        }
        match pooling {
            Some(_) => self.graph.full_attention(heads, head_dim, 0.1),
            None => self.graph.gated_attention(heads, gate, head_dim, None, 0.1),
        }
    }

    fn delta_net(&mut self, x: Value, info: StateInfo, order: HeadOrder) -> Result<Value> {
        let (heads, channels) = (info.value_heads, info.channels());
        let [input, gate] = [self.project(x, channels)?, self.project(x, heads * info.value_dim)?];
        let [decay, strength] = [self.project(x, heads)?, self.project(x, heads)?];
        let gain = self.graph.table("gain", 1, info.value_dim)?;
        let tables = DeltaTables::new(
            self.graph.table("convolution", info.taps, channels)?,
            self.graph.table("bias", 1, heads)?,
            self.graph.table(NEGATIVE, 1, heads)?,
            Norm { kind: NormKind::Rms, gain, bias: None, epsilon: 1e-5 },
        );
        self.graph.delta_net([input, gate, decay, strength], info, tables, order)
    }

    fn feed_forward(&mut self, x: Value) -> Result<Value> {
        let (gate, up) = (self.project(x, self.design.hidden)?, self.project(x, self.design.hidden)?);
        let gate = self.graph.activation(gate, self.design.activation);
        let product = self.graph.multiply(gate, up)?;
        self.project(product, self.width)
    }

    fn score(&mut self, x: Value, rows: usize) -> Result<Value> {
        let weight = self.matrix(VARIED, Format::F32, rows, self.width)?;
        self.graph.linear(x, Projection { weight, bias: None })
    }

    fn experts(&mut self, x: Value, Experts { count, chosen, has_shared }: Experts) -> Result<Value> {
        let (Design { format, hidden, activation, .. }, width) = (*self.design, self.width);
        let scores = self.score(x, count)?;
        let choices = self.graph.route(scores, Routing::new(chosen, has_shared))?;
        let mut stack = |rows, cols| self.matrix("stack", format, count * ExpertStack::stride(rows), cols);
        let matrices = [stack(hidden, width)?, stack(hidden, width)?, stack(width, hidden)?];
        let shared = if has_shared { Some([self.feed_forward(x)?, self.score(x, 1)?]) } else { None };
        self.graph.experts(x, choices, ExpertStack::new(count, matrices, activation), shared)
    }
}

fn norm(graph: &mut GraphBuilder, input: Value, kind: NormKind, len: usize) -> Result<Value> {
    let bias = (kind == NormKind::Layer).then(|| graph.table("bias", 1, len)).transpose()?;
    let gain = graph.table("gain", 1, len)?;
    graph.norm(input, Norm { kind, gain, bias, epsilon: 1e-5 })
}

/// For one sequence of `context` positions, with `outputs` of a step's `tokens` wanted.
pub fn limits(graph: &Graph, tokens: usize, outputs: usize, context: usize) -> Limits {
    let pages = vec![context.div_ceil(PAGE_TOKENS); graph.windows().len()];
    Limits::new(tokens, 1, outputs, context, pages).with_state_slots(graph.states().len().min(1))
}

/// That sequence's `tokens` from position `start`, of which the last `outputs` are wanted.
pub fn step(graph: &Graph, start: usize, tokens: usize, outputs: usize) -> Step {
    let ids = Vec::from_iter((start..start + tokens).map(|at| (at * 7919 % graph.vocabulary()) as u32));
    let table = Vec::from_iter(0..(start + tokens).div_ceil(PAGE_TOKENS) as u32);
    let mut step = Step::default();
    for row in
        step.push_sequence(&ids, start, &vec![table; graph.windows().len()], None).skip(tokens - outputs)
    {
        step.want(row, Sampling::GREEDY, &[], &[]);
    }
    if !graph.states().is_empty() {
        step.set_slots(StateSlots { read: 0, write: 0 });
    }
    step
}

/// Rows of noise, which a weight repeats. Their number divides no tile and no part of a weight.
fn noise(seed: usize, info: &WeightInfo) -> Result<Vec<u8>> {
    let rows = if info.name == VARIED { info.rows } else { 13 };
    let spread = if info.role == Role::Matrix { 3.0 / (info.cols as f32).sqrt() } else { 1.0 };
    let value = |i: usize| ((i as f32 * 12.9898 + seed as f32).sin() * 43758.547).fract() * 0.5 * spread;
    let signed = |value: f32| if info.name == NEGATIVE { -value.abs() } else { value };
    let mut bytes = vec![0; rows * info.row_bytes()];
    info.format.encode(&Vec::from_iter((0..rows * info.cols).map(value).map(signed)), &mut bytes)?;
    Ok(bytes)
}

pub fn load(backend: &dyn Backend, plan: &Plan) -> Result<Bindings> {
    let upload = |(seed, info): (usize, &WeightInfo)| {
        let (weight, noise) = (backend.create_weight(info)?, noise(seed, info)?);
        let mut rows = noise.chunks(info.row_bytes()).cycle().take(info.rows);
        for first in (0..info.rows).step_by(PIECE_ROWS) {
            backend.upload(&weight, first, &Vec::from_iter(rows.by_ref().take(PIECE_ROWS)).concat())?;
        }
        Ok(weight)
    };
    let weights = std::thread::scope(|scope| {
        let weights = plan.graph().weights().iter().enumerate();
        let threads: Vec<_> = weights.map(|weight| scope.spawn(move || upload(weight))).collect();
        threads.into_iter().flat_map(|thread| thread.join()).collect::<Result<_>>()
    })?;
    Bindings::for_plan(weights, plan, backend)
}
