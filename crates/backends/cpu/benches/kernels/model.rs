//! A Llama-like decoder and a BERT-like encoder, with random weights.

use surefoot_core::{
    Activation, Backend, Bindings, Format, Graph, GraphBuilder, Index, Norm, NormKind, Pairing, Plan,
    Pooling, Projection, Result, Role, Rope, Value, WeightInfo,
};

pub struct Shape {
    pub layers: usize,
    pub hidden: usize,
    pub ffn: usize,
    /// Query heads, key heads, and the values in each.
    pub heads: [usize; 3],
    pub vocabulary: usize,
}

fn norm(g: &mut GraphBuilder, x: Value) -> Result<Value> {
    let gain = g.table("gain", 1, g.shape(x).width)?;
    g.norm(x, Norm { kind: NormKind::Rms, gain, bias: None, epsilon: 1e-5 })
}

fn linear(g: &mut GraphBuilder, format: Format, name: &str, x: Value, rows: usize) -> Result<Value> {
    let weight = g.matrix(name, format, rows, g.shape(x).width)?;
    g.linear(x, Projection { weight, bias: None })
}

impl Shape {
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

    /// Every matrix has the one format.
    pub fn decoder(&self, format: Format, context: usize) -> Result<Graph> {
        let (mut graph, [heads, kv_heads, head_dim]) = (GraphBuilder::new(), self.heads);
        let g = &mut graph;
        let embedding = g.matrix("output", format, self.vocabulary, self.hidden)?;
        let rope = Rope::new(g.table("rope", context, head_dim)?, head_dim, Pairing::Halves);
        let mut x = g.embed(embedding, Index::Token, 1.0)?;
        for _ in 0..self.layers {
            let normed = norm(g, x)?;
            let query = linear(g, format, "qkv", normed, heads * head_dim)?;
            let key = linear(g, format, "k", normed, kv_heads * head_dim)?;
            let value = linear(g, format, "v", normed, kv_heads * head_dim)?;
            let turned = [g.rope(query, rope)?, g.rope(key, rope)?, value];
            let attended = g.attention(turned, head_dim, None, (head_dim as f32).sqrt().recip())?;
            let projected = linear(g, format, "out", attended, self.hidden)?;
            x = g.add(x, projected)?;
            let normed = norm(g, x)?;
            let (gate, up) =
                (linear(g, format, "gate", normed, self.ffn)?, linear(g, format, "up", normed, self.ffn)?);
            let gate = g.activation(gate, Activation::Silu);
            let gated = g.multiply(gate, up)?;
            let projected = linear(g, format, "down", gated, self.hidden)?;
            x = g.add(x, projected)?;
        }
        let selected = g.select(x)?;
        let normed = norm(g, selected)?;
        let logits = g.linear(normed, Projection { weight: embedding, bias: None })?;
        graph.finish_sampling(logits)
    }
}

/// Rows of random values with a spread near 0.02, in any format, by trying random blocks.
fn random_rows(info: &WeightInfo, rows: usize) -> Result<Vec<u8>> {
    let (format, mut state) = (info.format, 1u64);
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
    let count = rows * info.cols / format.block_len();
    Ok((0..count).flat_map(|_| &blocks[random() % blocks.len()]).copied().collect())
}

/// Creates and fills the weights and caches of a plan.
pub fn bind(backend: &dyn Backend, plan: &Plan) -> Result<Bindings> {
    let (mut bindings, weights) = (Bindings::default(), plan.graph().weights());
    let widest = weights.iter().filter(|info| info.role == Role::Matrix).max_by_key(|info| info.cols);
    let noise = widest.map_or(Ok(vec![]), |info| random_rows(info, surefoot_core::PIECE_ROWS))?;
    for info in weights {
        let weight = backend.create_weight(info)?;
        if info.role == Role::Table {
            backend.upload(&weight, 0, bytemuck::cast_slice(&vec![0.7f32; info.rows * info.cols]))?;
        } else {
            for first in (0..info.rows).step_by(surefoot_core::PIECE_ROWS) {
                let rows = surefoot_core::PIECE_ROWS.min(info.rows - first);
                backend.upload(&weight, first, &noise[..rows * info.row_bytes()])?;
            }
        }
        bindings.weights.push(weight);
    }
    for info in plan.graph().caches() {
        bindings.caches.push(backend.create_cache(info, plan.limits().pages[info.table])?);
    }
    Ok(bindings)
}
