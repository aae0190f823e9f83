//! Decoders like Llama and Qwen 3.5, and an encoder like BERT, with random weights.

use std::collections::HashMap;

use surefoot_core::{
    Activation, Backend, Bindings, DeltaTables, ExpertStack, Format, Graph, GraphBuilder, HeadOrder, Index,
    Norm, NormKind, PIECE_ROWS, Pairing, Plan, Pooling, Projection, Result, Role, Rope, Routing, StateInfo,
    Value,
};

pub struct Shape {
    pub layers: usize,
    pub hidden: usize,
    pub ffn: usize,
    /// Query heads, key heads, and the values in each.
    pub heads: [usize; 3],
    pub vocabulary: usize,
    /// The key heads, value heads and head size of Gated DeltaNet, which then takes three layers in four.
    pub delta: Option<[usize; 3]>,
    /// How many experts there are and how many are chosen, beside a shared one.
    pub experts: Option<[usize; 2]>,
}

/// The table of a DeltaNet's rates of decay, which are negative.
const DECAY: &str = "decay";

fn norm(g: &mut GraphBuilder, x: Value) -> Result<Value> {
    let gain = g.table("gain", 1, g.shape(x).width)?;
    g.norm(x, Norm { kind: NormKind::Rms, gain, bias: None, epsilon: 1e-5 })
}

pub fn linear(g: &mut GraphBuilder, format: Format, name: &str, x: Value, rows: usize) -> Result<Value> {
    let weight = g.matrix(name, format, rows, g.shape(x).width)?;
    g.linear(x, Projection { weight, bias: None })
}

fn feed_forward(g: &mut GraphBuilder, format: Format, x: Value, inner: usize) -> Result<Value> {
    let (gate, up) = (linear(g, format, "gate", x, inner)?, linear(g, format, "up", x, inner)?);
    let gate = g.activation(gate, Activation::Silu);
    let gated = g.multiply(gate, up)?;
    linear(g, format, "down", gated, g.shape(x).width)
}

pub fn delta_net(
    g: &mut GraphBuilder,
    format: Format,
    x: Value,
    [keys, heads, size]: [usize; 3],
) -> Result<Value> {
    let info = StateInfo::new([keys, size], [heads, size], 4);
    let [input, gate, decay, strength] =
        [info.channels(), heads * size, heads, heads].map(|rows| linear(g, format, "delta in", x, rows));
    let norm = Norm { kind: NormKind::Rms, gain: g.table("gain", 1, size)?, bias: None, epsilon: 1e-5 };
    let convolution = g.table("convolution", info.taps, info.channels())?;
    let tables = DeltaTables::new(convolution, g.table("bias", 1, heads)?, g.table(DECAY, 1, heads)?, norm);
    g.delta_net([input?, gate?, decay?, strength?], info, tables, HeadOrder::Tiled)
}

impl Shape {
    /// One with attention and a feed-forward block in every layer.
    pub const fn dense(
        layers: usize,
        [hidden, ffn]: [usize; 2],
        heads: [usize; 3],
        vocabulary: usize,
    ) -> Self {
        Self { layers, hidden, ffn, heads, vocabulary, delta: None, experts: None }
    }

    fn attention(&self, g: &mut GraphBuilder, format: Format, x: Value, rope: Rope) -> Result<Value> {
        let [heads, kv_heads, head_dim] = self.heads;
        let query = linear(g, format, "qkv", x, heads * head_dim)?;
        let key = linear(g, format, "k", x, kv_heads * head_dim)?;
        let value = linear(g, format, "v", x, kv_heads * head_dim)?;
        let (turned, scale) =
            ([g.rope(query, rope)?, g.rope(key, rope)?, value], (head_dim as f32).sqrt().recip());
        if self.delta.is_none() {
            return g.attention(turned, head_dim, None, scale);
        }
        let gate = linear(g, format, "attention gate", x, heads * head_dim)?;
        g.gated_attention(turned, Some(gate), head_dim, None, scale)
    }

    pub fn mixture(&self, g: &mut GraphBuilder, format: Format, x: Value) -> Result<Value> {
        let dense = feed_forward(g, format, x, self.ffn)?;
        let Some([count, chosen]) = self.experts else { return Ok(dense) };
        let scores = linear(g, Format::F32, "router", x, count)?;
        let shared = [dense, linear(g, Format::F32, "score", x, 1)?];
        let choices = g.route(scores, Routing::new(chosen, true))?;
        let [gate, up, down] = [[self.ffn, self.hidden], [self.ffn, self.hidden], [self.hidden, self.ffn]]
            .map(|[rows, cols]| g.matrix("experts", format, count * ExpertStack::stride(rows), cols));
        g.experts(x, choices, ExpertStack::new(count, [gate?, up?, down?], Activation::Silu), Some(shared))
    }

    /// Every matrix has the one format.
    pub fn encoder(&self, format: Format, _context: usize) -> Result<Graph> {
        let (mut graph, head_dim) = (GraphBuilder::new(), self.heads[2]);
        let g = &mut graph;
        let embedding = g.matrix("words", format, self.vocabulary, self.hidden)?;
        let mut x = g.embed(embedding, Index::Token, 1.0)?;
        for _ in 0..self.layers {
            let [query, key, value] = ["qkv", "k", "v"].map(|name| linear(g, format, name, x, self.hidden));
            let attended =
                g.full_attention([query?, key?, value?], head_dim, (head_dim as f32).sqrt().recip())?;
            let projected = linear(g, format, "out", attended, self.hidden)?;
            x = g.add(x, projected).and_then(|sum| norm(g, sum))?;
            let inner = linear(g, format, "up", x, self.ffn)?;
            let inner = g.activation(inner, Activation::GeluErf);
            let projected = linear(g, format, "down", inner, self.hidden)?;
            x = g.add(x, projected).and_then(|sum| norm(g, sum))?;
        }
        let pooled = g.pool(x, Pooling::Mean)?;
        graph.finish(pooled)
    }

    /// Every matrix but a router has the one format.
    pub fn decoder(&self, format: Format, context: usize) -> Result<Graph> {
        let (mut graph, head_dim) = (GraphBuilder::new(), self.heads[2]);
        let g = &mut graph;
        let embedding = g.matrix("output", format, self.vocabulary, self.hidden)?;
        let rope = Rope::new(g.table("rope", context, head_dim)?, head_dim, Pairing::Halves);
        let mut x = g.embed(embedding, Index::Token, 1.0)?;
        for layer in 0..self.layers {
            let normed = norm(g, x)?;
            let mixed = match self.delta {
                Some(heads) if layer % 4 < 3 => delta_net(g, format, normed, heads)?,
                _ => self.attention(g, format, normed, rope)?,
            };
            let projected = linear(g, format, "out", mixed, self.hidden)?;
            x = g.add(x, projected)?;
            let normed = norm(g, x)?;
            let update = self.mixture(g, format, normed)?;
            x = g.add(x, update)?;
        }
        let selected = g.select(x)?;
        let normed = norm(g, selected)?;
        let logits = g.linear(normed, Projection { weight: embedding, bias: None })?;
        graph.finish_sampling(logits)
    }
}

/// So many random values with a spread near 0.02, in any format, by trying random blocks.
pub fn noise(format: Format, values: usize) -> Result<Vec<u8>> {
    let (count, mut state) = (values / format.block_len(), 1u64);
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize
    };
    let (mut blocks, mut values) = (vec![], vec![0.0; format.block_len()]);
    while blocks.len() < 251 {
        let block: Vec<u8> = (0..format.block_bytes()).map(|_| random() as u8).collect();
        format.decode(&block, &mut values)?;
        if values.iter().all(|value| value.abs() < 0.2) && values.iter().any(|value| value.abs() > 0.005) {
            blocks.push(block);
        }
    }
    Ok((0..count).flat_map(|_| &blocks[random() % blocks.len()]).copied().collect())
}

/// Creates and fills the weights of a plan, and makes its caches and states.
pub fn bind(backend: &dyn Backend, plan: &Plan) -> Result<Bindings> {
    let (infos, mut weights, mut noises) = (plan.graph().weights(), vec![], HashMap::new());
    let piece_values = PIECE_ROWS * infos.iter().map(|info| info.cols).max().unwrap_or(0);
    for info in infos {
        let weight = backend.create_weight(info)?;
        if info.role == Role::Table {
            let value: f32 = if info.name == DECAY { -0.1 } else { 0.7 };
            backend.upload(&weight, 0, bytemuck::cast_slice(&vec![value; info.rows * info.cols]))?;
        } else {
            let format = info.format;
            let noise = noises.entry(format).or_insert_with(|| noise(format, 2 * piece_values));
            let noise = noise.as_ref().map_err(Clone::clone)?;
            for first in (0..info.rows).step_by(PIECE_ROWS) {
                // Pieces differ, so that tokens and experts do.
                let block = (weights.len() + first / PIECE_ROWS) % (piece_values / format.block_len());
                let len = PIECE_ROWS.min(info.rows - first) * info.row_bytes();
                backend.upload(&weight, first, &noise[block * format.block_bytes()..][..len])?;
            }
        }
        weights.push(weight);
    }
    Bindings::for_plan(weights, plan, backend)
}
