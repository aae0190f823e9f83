//! Times Llama-shaped layers on a Vulkan adapter, for choosing the rows of the tuning table.
//!
//! `tune SIZE FORMAT TOKENS DEPTH [TUNING…]`, as in `tune 1b q4_k 1 64 "" matvec_lanes=32`, prints
//! for each tuning the microseconds that a layer takes, and those of each of its kernels alone.

#[path = "../src/tests/model.rs"]
mod model;

use std::error::Error;
use std::time::Instant;

use model::Design;
use surefoot_core::{Backend, Bindings, Format, Output, Plan, Program, Result, Step};
use surefoot_wgpu::{Api, Switches};

const LAYERS: usize = 16;

/// These layers' weights are more than a GPU's cache holds.
const DISTINCT_LAYERS: usize = 4;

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
    // The embedding comes before the layers; the selection, the head and two sampling kernels come after.
    let layers = &output.dispatches[1..output.dispatches.len() - 4];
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
    let sizes = [("tiny", [512, 8]), ("1b", [8192, 64]), ("8b", [14336, 128])];
    let (_, [hidden, head_dim]) =
        sizes.into_iter().find(|known| known.0 == size).ok_or("the sizes are tiny, 1b and 8b")?;
    let format =
        Format::ALL.into_iter().find(|known| known.name() == format).ok_or("that is not a format")?;
    let (tokens, depth) = (tokens.parse::<std::num::NonZero<usize>>()?.get(), depth.parse()?);
    let (layers, distinct_layers, positions) = (LAYERS, DISTINCT_LAYERS, depth + tokens);
    let llama = Design { layers, distinct_layers, positions, heads: 32, kv_heads: 8, ..Design::SMALL };
    let graph = Design { format, hidden, head_dim, ..llama }.graph()?;
    let backend = surefoot_wgpu::open_with(Api::Vulkan, 0, "vulkan:0", &Switches::from_env()?)?;
    let plan = Plan::new(&graph, backend.fusions(), model::limits(&graph, tokens, 1, positions))?;
    let (bindings, step) =
        (model::load(&backend, &graph, plan.limits())?, model::step(&graph, depth, tokens, 1));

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
