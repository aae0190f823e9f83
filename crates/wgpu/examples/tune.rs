//! Times Llama-shaped layers on a Vulkan adapter, for choosing the rows of the tuning table.
//!
//! `tune SIZE FORMAT TOKENS DEPTH [TUNING…]`, as in `tune 1b q4_k 1 64 "" matvec_lanes=32`, prints
//! for each tuning the microseconds that a layer takes, and those of each of its kernels alone.

use std::error::Error;
use std::time::Instant;

use surefoot_core::{
    Activation, Backend, Bindings, Format, Graph, GraphBuilder, Index, Limits, Norm, NormKind, Output,
    PAGE_TOKENS, PIECE_ROWS, Pairing, Plan, Program, Projection, Result, Role, Rope, Sampling, Step,
    WeightInfo,
};
use surefoot_wgpu::{Api, Switches};

const LAYERS: usize = 16;

/// Layers repeat their weights after this many, which is still more than a GPU's cache holds.
const DISTINCT_LAYERS: usize = 4;

fn graph([width, hidden, head_dim]: [usize; 3], format: Format, positions: usize) -> Result<Graph> {
    let mut graph = GraphBuilder::new();
    let norm = Norm { kind: NormKind::Rms, gain: graph.table("gain", 1, width)?, bias: None, epsilon: 1e-5 };
    let rope =
        Rope { table: graph.table("rope", positions, head_dim)?, head_dim, pairing: Pairing::Adjacent };
    let kv = 8 * head_dim;
    let shapes =
        [[width; 2], [kv, width], [kv, width], [width; 2], [hidden, width], [hidden, width], [width, hidden]];
    let mut projections = vec![];
    for [rows, cols] in shapes.repeat(DISTINCT_LAYERS) {
        projections.push(Projection { weight: graph.matrix("matrix", format, rows, cols)?, bias: None });
    }
    let embedding = graph.matrix("embedding", format, PIECE_ROWS, width)?;
    let mut x = graph.embed(embedding, Index::Token, 1.0)?;
    for &[q, k, v, out, gate, up, down] in projections.as_chunks().0.iter().cycle().take(LAYERS) {
        let normed = graph.norm(x, norm)?;
        let (q, k, v) = (graph.linear(normed, q)?, graph.linear(normed, k)?, graph.linear(normed, v)?);
        let heads = [graph.rope(q, rope)?, graph.rope(k, rope)?, v];
        let attended = graph.attention(heads, head_dim, None, 0.1)?;
        let out = graph.linear(attended, out)?;
        x = graph.add(x, out)?;
        let normed = graph.norm(x, norm)?;
        let (gate, up) = (graph.linear(normed, gate)?, graph.linear(normed, up)?);
        let gate = graph.activation(gate, Activation::Silu);
        let product = graph.multiply(gate, up)?;
        let down = graph.linear(product, down)?;
        x = graph.add(x, down)?;
    }
    let last = graph.select(x)?;
    graph.finish_sampling(last)
}

/// One piece of a weight: a few rows of noise, repeated.
fn piece(info: &WeightInfo) -> Result<Vec<u8>> {
    let spread = if info.role == Role::Matrix { 3.0 / (info.cols as f32).sqrt() } else { 1.0 };
    let noise = |i: usize| ((i as f32 * 12.9898).sin() * 43758.547).fract() * 0.5 * spread;
    let (values, mut bytes) = (Vec::from_iter((0..4 * info.cols).map(noise)), vec![0; 4 * info.row_bytes()]);
    info.format.encode(&values, &mut bytes)?;
    Ok(bytes.repeat(PIECE_ROWS / 4))
}

fn load(backend: &dyn Backend, graph: &Graph, pages: usize) -> Result<Bindings> {
    let upload = |info: &WeightInfo| {
        let (weight, piece) = (backend.create_weight(info)?, piece(info)?);
        for first in (0..info.rows).step_by(PIECE_ROWS) {
            backend.upload(&weight, first, &piece[..PIECE_ROWS.min(info.rows - first) * info.row_bytes()])?;
        }
        Ok(weight)
    };
    let weights = std::thread::scope(|scope| {
        let threads: Vec<_> = graph.weights().iter().map(|info| scope.spawn(|| upload(info))).collect();
        threads.into_iter().flat_map(|thread| thread.join()).collect::<Result<_>>()
    })?;
    let caches =
        graph.caches().iter().map(|info| backend.create_cache(info, pages)).collect::<Result<_>>()?;
    Ok(Bindings { weights, caches })
}

fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    1e6 * seconds[seconds.len() / 2]
}

/// One tuning's programs, plain and profiled, each after its first step has compiled its kernels.
fn prepare(
    backend: &dyn Backend,
    plan: &Plan,
    bindings: &Bindings,
    step: &Step,
) -> Result<[Box<dyn Program>; 2]> {
    let warm = |profiled| {
        let mut program = backend.compile(plan.clone().with_profile(profiled), bindings.clone())?;
        program.run(step)?;
        program.wait(&mut Output::default())?;
        Ok::<_, surefoot_core::Error>(program)
    };
    Ok([warm(false)?, warm(true)?])
}

fn measure([mut plain, mut profiled]: [Box<dyn Program>; 2], step: &Step) -> Result<String> {
    let (mut recording, mut running, mut output) = (vec![], vec![], Output::default());
    for _ in 0..if step.tokens().len() < 64 { 15 } else { 3 } {
        let start = Instant::now();
        plain.run(step)?;
        let submitted = Instant::now();
        plain.wait(&mut output)?;
        recording.push((submitted - start).as_secs_f64() / LAYERS as f64);
        running.push(submitted.elapsed().as_secs_f64() / LAYERS as f64);
    }
    let mut line = format!("record {:.1}, run {:.1}:", median(recording), median(running));

    profiled.run(step)?;
    profiled.wait(&mut output)?;
    // The embedding comes before the layers; the selection and two sampling kernels come after.
    let layers = &output.dispatches[1..output.dispatches.len() - 3];
    for (i, dispatch) in layers.iter().enumerate().take(layers.len() / LAYERS) {
        let times = layers[i..].iter().step_by(layers.len() / LAYERS).map(|dispatch| dispatch.seconds);
        line += &format!(" {:.6} {:.1}", dispatch.kernel, median(times.collect()));
    }
    Ok(line)
}

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [size, format, tokens, depth, tunings @ ..] = &args[..] else {
        return Err("usage: tune SIZE FORMAT TOKENS DEPTH [TUNING…]".into());
    };
    let sizes = [("tiny", [256, 512, 32]), ("1b", [2048, 8192, 64]), ("8b", [4096, 14336, 128])];
    let (_, shape) =
        sizes.into_iter().find(|known| known.0 == size).ok_or("the sizes are tiny, 1b and 8b")?;
    let format =
        Format::ALL.into_iter().find(|known| known.name() == format).ok_or("that is not a format")?;
    let (tokens, depth) = (tokens.parse::<std::num::NonZero<usize>>()?.get(), depth.parse()?);
    let graph = graph(shape, format, depth + tokens)?;
    let backend = surefoot_wgpu::open_with(Api::Vulkan, 0, "vulkan:0", &Switches::from_env()?)?;
    let pages = (depth + tokens).div_ceil(PAGE_TOKENS);
    let limits = Limits { tokens, sequences: 1, outputs: 1, context: depth + tokens, pages: vec![pages] };
    let (plan, bindings) = (Plan::new(&graph, backend.fusions(), limits)?, load(&backend, &graph, pages)?);
    let (mut step, ids) = (Step::default(), Vec::from_iter((0..tokens).map(|i| (i % PIECE_ROWS) as u32)));
    step.push_sequence(&ids, depth, &[Vec::from_iter(0..pages as u32)], None);
    step.want(tokens - 1, Sampling::GREEDY, &[], &[]);

    // Compiling takes far longer than timing, so all the tunings compile at once.
    let prepared: Vec<_> = std::thread::scope(|scope| {
        let prepare = |tuning: &str| prepare(&backend.retuned(tuning)?, &plan, &bindings, &step);
        let threads: Vec<_> = tunings.iter().map(|tuning| scope.spawn(move || prepare(tuning))).collect();
        threads.into_iter().flat_map(|thread| thread.join()).collect()
    });
    for (tuning, programs) in tunings.iter().zip(prepared) {
        let line = programs.and_then(|programs| measure(programs, &step));
        let line = line.unwrap_or_else(|error| error.to_string());
        println!("{size} {format} {tokens}@{depth} [{tuning}] {line}");
    }
    Ok(())
}
