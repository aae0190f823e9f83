//! Times layers of published shapes on a Vulkan adapter, for choosing the rows of the tuning table.
//!
//! `tune SIZE FORMAT TOKENS DEPTH [TUNING…]`, as in `tune 1b q4_k 1 64 "" matvec_lanes=32`, prints
//! for each tuning the microseconds that a layer takes, and those of each of its kernels alone.

#[path = "../src/tests/model.rs"]
mod model;

use std::error::Error;
use std::time::{Duration, Instant};

use model::{Design, Experts};
use surefoot_core::{
    Backend, Bindings, CacheFormat, Format, HeadOrder, Output, Plan, Program, Result, StateInfo, Step,
};
use surefoot_wgpu::{Api, Switches};

const LAYERS: usize = 16;

/// These layers' weights are more than a GPU's cache holds.
const DISTINCT_LAYERS: usize = 4;

/// Llama's layers, Qwen 3.5's two kinds of layer, and those of Qwen3 MoE and Mixtral.
fn designs() -> [(&'static str, Design); 10] {
    let llama = |hidden, head_dim| Design { hidden, head_dim, heads: 32, kv_heads: 8, ..Design::SMALL };
    let qwen = Design { heads: 16, head_dim: 256, normed_heads: true, is_gated: true, ..Design::SMALL };
    let recurrent = Some((StateInfo::new([16, 128], [32, 128], 4), HeadOrder::Tiled));
    let experts = |count, chosen, has_shared| Some(Experts { count, chosen, has_shared });
    let dense = Design { width: Some(2560), hidden: 9216, kv_heads: 4, ..qwen };
    let sparse = Design { width: Some(2048), hidden: 512, experts: experts(256, 8, true), ..qwen };
    [
        ("tiny", llama(512, 8)),
        ("1b", llama(8192, 64)),
        ("8b", llama(14336, 128)),
        ("8b-q8_0-cache", Design { cache: CacheFormat::Q8_0, ..llama(14336, 128) }),
        ("4b-attention", dense),
        ("4b-delta", Design { recurrent, ..dense }),
        ("35b-attention", sparse),
        ("35b-delta", Design { recurrent, ..sparse }),
        (
            "30b",
            Design { width: Some(2048), kv_heads: 4, experts: experts(128, 8, false), ..llama(768, 128) },
        ),
        ("8x7b", Design { experts: experts(8, 2, false), ..llama(14336, 128) }),
    ]
}

/// A GPU that was idle takes a while to raise its clock, and until then runs several times slower.
const WARM_UP: Duration = Duration::from_millis(500);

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
    let start = Instant::now();
    while start.elapsed() < WARM_UP {
        plain.run(step)?;
        plain.wait(&mut output)?;
    }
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
        line += &format!(" {} {:.1}", dispatch.kernel, median(times.collect()));
    }
    Ok(line)
}

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [size, format, tokens, depth, tunings @ ..] = &args[..] else {
        return Err("usage: tune SIZE FORMAT TOKENS DEPTH [TUNING…]".into());
    };
    let unknown = || format!("the sizes are {}", designs().map(|known| known.0).join(", "));
    let (_, design) = designs().into_iter().find(|known| known.0 == size).ok_or_else(unknown)?;
    let format =
        Format::ALL.into_iter().find(|known| known.name() == format).ok_or("that is not a format")?;
    let (tokens, depth) = (tokens.parse::<std::num::NonZero<usize>>()?.get(), depth.parse()?);
    let (layers, distinct_layers, positions) = (LAYERS, DISTINCT_LAYERS, depth + tokens);
    let graph = Design { format, layers, distinct_layers, positions, ..design }.graph()?;
    let backend = surefoot_wgpu::open_with(Api::Vulkan, 0, "vulkan:0", &Switches::from_env()?)?;
    let plan = Plan::new(&graph, backend.fusions(), model::limits(&graph, tokens, 1, positions))?;
    let (bindings, step) = (model::load(&backend, &plan)?, model::step(&graph, depth, tokens, 1));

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
