//! Graphs with the ops that Llama and Qwen 3.5 lack, for the tests with a driver and without.

use surefoot_core::split::{Hosted, Shares};
use surefoot_core::{
    Activation, AttentionExtras, CacheFormat, Columns, DeltaGate, DeltaTables, ExpertStack, Expression,
    Format, FullAttentionExtras, Function, Gating, Graph, GraphBuilder, HeadOrder, Index, Norm, NormKind,
    Pairing, RelativeBias, Result, Rope, Routing, Section, SigmoidRouting, Sinks, StateInfo, Value,
};

pub fn graph(output: impl FnOnce(&mut GraphBuilder) -> Result<Value>) -> Graph {
    let mut graph = GraphBuilder::new();
    let output = output(&mut graph).and_then(|output| graph.select(output)).unwrap();
    graph.finish(output).unwrap()
}

pub fn input(graph: &mut GraphBuilder, width: usize) -> Result<Value> {
    let weight = graph.matrix("input", Format::F32, 8, width)?;
    graph.embed(weight, Index::Token, 1.0)
}

fn rms_norm(graph: &mut GraphBuilder, len: usize) -> Result<Norm> {
    Ok(Norm { kind: NormKind::Rms, gain: graph.table("gain", 1, len)?, bias: None, epsilon: 1e-6 })
}

/// Every kind of term, in maps and in sums of long and short runs.
fn expressions(graph: &mut GraphBuilder) -> Result<Value> {
    use Function::{Exp, InverseRoot, Log, Reciprocal, Sigmoid, SignedRoot};
    let (x, gain) = (input(graph, 8192)?, graph.table("gain", 1, 2048)?);
    let gained = Expression::from(x) * Expression::Table(gain, Columns::tiled(0, 2048));
    let [long, short] = [graph.sum(4, 2048, gained.clone())?, graph.sum(512, 16, gained.clone())?];
    let start = (gained + Expression::Position).min(f32::INFINITY).through(Activation::Tanh);
    let applied =
        [Sigmoid, Exp, Log, Reciprocal, InverseRoot, SignedRoot].into_iter().fold(start, Expression::apply);
    let sums = Expression::Columns(long, Columns::stretched(4, 2048))
        .max(Expression::Columns(short, Columns::stretched(512, 16)));
    graph.map(applied + sums.through(Activation::Silu))
}

fn recurrences(graph: &mut GraphBuilder) -> Result<Value> {
    let info = StateInfo::new([1, 128], [2, 128], 4);
    let (x, weights) = (input(graph, info.channels())?, graph.table("taps", 4, info.channels())?);
    let (dilated, dynamic) = (graph.convolution(x, weights, 3, None)?, input(graph, 8)?);
    let convolved = graph.convolution(dilated, weights, 1, Some(dynamic))?;
    let (gate, rate, table) = (input(graph, 256)?, input(graph, 2)?, graph.table("rates", 1, 2)?);
    let tables = DeltaTables::new(weights, table, table, rms_norm(graph, 128)?);
    graph.delta_net_with([convolved, gate, rate, rate], info, tables, HeadOrder::Tiled, DeltaGate::Sigmoid)
}

#[derive(Clone, Copy)]
pub enum Extra {
    /// One of this width.
    Bias(usize),
    /// One with these heads of 256, which chooses so many groups of 4.
    Indexer([usize; 2]),
}

/// Normed, turned and gated, and with sinks, which is as many bindings as attention can ask for.
pub fn attention(
    graph: &mut GraphBuilder,
    [heads, kv_heads, head_dim]: [usize; 3],
    extra: Extra,
) -> Result<Value> {
    let rope = Rope::new(graph.table("rope", 1 << 18, 8)?, head_dim, Pairing::Halves);
    let mut turned = |heads: usize| {
        let (x, norm) = (input(graph, heads * head_dim)?, rms_norm(graph, head_dim)?);
        graph.norm(x, norm).and_then(|normed| graph.rope(normed, rope))
    };
    let inputs = [turned(heads)?, turned(kv_heads)?, input(graph, kv_heads * head_dim)?];
    let (gate, sinks) = (input(graph, heads * head_dim)?, Sinks::Fixed(graph.table("sinks", 1, heads)?));
    let mut extras = AttentionExtras { gate: Some(gate), sinks: Some(sinks), ..Default::default() };
    match extra {
        Extra::Bias(width) => {
            let (query, table) = (input(graph, heads * width)?, graph.table("bias", 1024, width)?);
            extras.bias = Some(RelativeBias { query, table });
        }
        Extra::Indexer([heads, chosen]) => {
            let inputs = [input(graph, heads * 256)?, input(graph, 256)?];
            extras.selection = Some(graph.indexer(inputs, 4, chosen)?);
        }
    }
    graph.attention_with(inputs, extras, head_dim, None, 0.1)
}

/// A tower's layer, and one whose rows see ahead in a cache.
fn two_ways(graph: &mut GraphBuilder) -> Result<Value> {
    let (x, angles) = (input(graph, 144)?, input(graph, 72)?);
    let turned = graph.rotate(x, angles, 36, 36, Pairing::Halves)?;
    let extras = FullAttentionExtras { reach: Some(300), bias: Some(graph.table("bias", 2, 257)?) };
    let x = graph.full_attention_with([turned; 3], 72, 0.1, extras)?;
    graph.attention_with([x; 3], AttentionExtras { sees_ahead: true, ..Default::default() }, 72, Some(9), 0.1)
}

/// With biases, and a router that has factors.
fn experts(graph: &mut GraphBuilder, format: Format, gating: Gating, mut routing: Routing) -> Result<Value> {
    let (x, scores, table) = (input(graph, 256)?, input(graph, 32)?, graph.table("by expert", 1, 32)?);
    if gating != Gating::Plain {
        routing.sigmoid = Some(SigmoidRouting { bias: Some(table), epsilon: 1e-6 });
    }
    routing.factors = Some(table);
    graph.begin(Section::FeedForward(0));
    let (choices, stack) = (graph.route(scores, routing)?, graph.matrix("stack", format, 32 * 256, 256)?);
    let mut stack = ExpertStack::new(32, [stack; 3], Activation::Silu);
    stack.gating = gating;
    let biases = [graph.table("biases", 32, 256)?; 3];
    graph.biased_experts(x, choices, stack, None, Some(biases))
}

pub fn graphs() -> Vec<Graph> {
    let (clamped, capped) =
        (Gating::Clamped { limit: 7.0, alpha: 1.7 }, Gating::SoftCapped { gate: 1.0, up: 2.0 });
    let mut graphs = vec![graph(expressions), graph(recurrences), graph(two_ways)];
    for (format, gating, normalized) in
        [(Format::MXFP4, clamped, true), (Format::IQ2_XS, Gating::Plain, true), (Format::Q4_K, capped, false)]
    {
        graphs.push(graph(|graph| experts(graph, format, gating, Routing::new(4, normalized))));
    }
    // In a card's cache of those experts, the biases go by other choices than the matrices.
    let hosted = Hosted { card: 0, host: 1, layers: 0..1, cached: 8, streams_from: None };
    let shares = Shares { embedding: 0, layers: vec![0], head: 0, hosted: Some(hosted) };
    let parts = graph(|graph| experts(graph, Format::MXFP4, clamped, Routing::new(4, true)))
        .cut(&shares, false)
        .parts;
    graphs.extend(parts.into_iter().filter(|part| part.device == 0).map(|part| part.graph));
    for (sizes, extra, format) in [
        ([24, 8, 128], Extra::Bias(16), CacheFormat::F16),
        ([2, 1, 512], Extra::Bias(5), CacheFormat::Q8_0),
        ([16, 2, 256], Extra::Indexer([4, 140]), CacheFormat::Q8_0),
        ([2, 2, 64], Extra::Indexer([16, 16]), CacheFormat::F16),
        ([2, 1, 64], Extra::Indexer([3, 16]), CacheFormat::F16),
    ] {
        graphs.push(graph(|graph| attention(graph, sizes, extra)).with_cache_format(format));
    }
    graphs
}
