//! Transformers of any shape with made-up weights, for the tests and for `examples/tune.rs`.

use surefoot_core::{
    Activation, Backend, Bindings, Format, Graph, GraphBuilder, Index, Limits, Norm, NormKind, PAGE_TOKENS,
    PIECE_ROWS, Pairing, Pooling, Projection, Result, Role, Rope, Sampling, Step, Value, WeightInfo,
};

#[derive(Clone, Copy, Debug)]
pub struct Design {
    pub format: Format,
    pub layers: usize,
    /// Layers repeat their matrices after this many.
    pub distinct_layers: usize,
    pub vocabulary: usize,
    pub positions: usize,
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
        hidden: 512,
        heads: 4,
        kv_heads: 2,
        head_dim: 64,
        norm: NormKind::Rms,
        activation: Activation::Silu,
        rope: Some(Pairing::Adjacent),
        normed_heads: false,
        pooling: None,
    };

    pub fn graph(&self) -> Result<Graph> {
        let Self { format, hidden, head_dim, .. } = *self;
        let (mut graph, width, kv) = (GraphBuilder::new(), self.heads * head_dim, self.kv_heads * head_dim);
        let mut embed = |index, rows| {
            let weight = graph.matrix("embedding", format, rows, width)?;
            graph.embed(weight, index, 1.0)
        };
        let mut x = embed(Index::Token, self.vocabulary)?;
        let rope = if let Some(pairing) = self.rope {
            Some(Rope::new(graph.table("rope", self.positions, head_dim)?, head_dim, pairing))
        } else {
            for learnt in [embed(Index::Position, self.positions)?, embed(Index::Segment, 2)?] {
                x = graph.add(x, learnt)?;
            }
            None
        };
        let shapes = [
            [width; 2],
            [kv, width],
            [kv, width],
            [width; 2],
            [hidden, width],
            [hidden, width],
            [width, hidden],
        ];
        let projections = shapes.repeat(self.distinct_layers).into_iter();
        let projections: Vec<_> =
            projections.map(|shape| self.projection(&mut graph, shape)).collect::<Result<_>>()?;

        for &[q, k, v, out, gate, up, down] in projections.as_chunks().0.iter().cycle().take(self.layers) {
            let normed = norm(&mut graph, x, self.norm, width)?;
            let mut heads = [graph.linear(normed, q)?, graph.linear(normed, k)?, graph.linear(normed, v)?];
            for head in &mut heads[..2] {
                if self.normed_heads {
                    *head = norm(&mut graph, *head, NormKind::Rms, head_dim)?;
                }
                if let Some(rope) = rope {
                    *head = graph.rope(*head, rope)?;
                }
            }
            let attended = match self.pooling {
                Some(_) => graph.full_attention(heads, head_dim, 0.1)?,
                None => graph.attention(heads, head_dim, None, 0.1)?,
            };
            let out = graph.linear(attended, out)?;
            x = graph.add(x, out)?;
            let normed = norm(&mut graph, x, self.norm, width)?;
            let (gate, up) = (graph.linear(normed, gate)?, graph.linear(normed, up)?);
            let gate = graph.activation(gate, self.activation);
            let product = graph.multiply(gate, up)?;
            let down = graph.linear(product, down)?;
            x = graph.add(x, down)?;
        }
        if let Some(pooling) = self.pooling {
            let pooled = graph.pool(x, pooling)?;
            return graph.finish(pooled);
        }
        let (last, head) = (graph.select(x)?, self.projection(&mut graph, [self.vocabulary, width])?);
        let logits = graph.linear(last, head)?;
        graph.finish_sampling(logits)
    }

    fn projection(&self, graph: &mut GraphBuilder, [rows, cols]: [usize; 2]) -> Result<Projection> {
        let bias = (self.norm == NormKind::Layer).then(|| graph.table("bias", 1, rows)).transpose()?;
        Ok(Projection { weight: graph.matrix("matrix", self.format, rows, cols)?, bias })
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
    Limits::new(tokens, 1, outputs, context, pages)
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
    step
}

/// Rows of noise, which a weight repeats. Their number divides no tile and no part of a weight.
fn noise(seed: usize, info: &WeightInfo) -> Result<Vec<u8>> {
    const ROWS: usize = 13;
    let spread = if info.role == Role::Matrix { 3.0 / (info.cols as f32).sqrt() } else { 1.0 };
    let value = |i: usize| ((i as f32 * 12.9898 + seed as f32).sin() * 43758.547).fract() * 0.5 * spread;
    let mut bytes = vec![0; ROWS * info.row_bytes()];
    info.format.encode(&Vec::from_iter((0..ROWS * info.cols).map(value)), &mut bytes)?;
    Ok(bytes)
}

pub fn load(backend: &dyn Backend, graph: &Graph, limits: &Limits) -> Result<Bindings> {
    let upload = |(seed, info): (usize, &WeightInfo)| {
        let (weight, noise) = (backend.create_weight(info)?, noise(seed, info)?);
        let mut rows = noise.chunks(info.row_bytes()).cycle().take(info.rows);
        for first in (0..info.rows).step_by(PIECE_ROWS) {
            backend.upload(&weight, first, &Vec::from_iter(rows.by_ref().take(PIECE_ROWS)).concat())?;
        }
        Ok(weight)
    };
    let weights = std::thread::scope(|scope| {
        let weights = graph.weights().iter().enumerate();
        let threads: Vec<_> = weights.map(|weight| scope.spawn(move || upload(weight))).collect();
        threads.into_iter().flat_map(|thread| thread.join()).collect::<Result<_>>()
    })?;
    let caches = graph.caches().iter().map(|info| backend.create_cache(info, limits.pages[info.table]));
    Ok(Bindings::new(weights, caches.collect::<Result<_>>()?))
}
