//! Times each kernel of a model beside its floor: the time that its bytes or its arithmetic would
//! take at the best rates measured on this machine, whichever is longer.
//!
//!     cargo bench -p surefoot-cpu -- THREADS INSTRUCTION_SET MODEL:FORMAT:STEP...
//!
//! A step is `SEQUENCESxTOKENS@DEPTH`: `llama-1b:q4_k:1x512@0` is a prefill and
//! `smollm2-135m:bf16:8x1@64` decodes eight sequences. Several steps may follow, with commas between. A case
//! that ends with `:q8_0` has the 8-bit cache.

mod floors;
#[allow(dead_code, reason = "the floors use a part of it")]
#[path = "../../src/memory.rs"]
mod memory;
mod model;
#[allow(dead_code, reason = "the floors use a part of it")]
#[path = "../../src/simd/mod.rs"]
mod simd;

use std::error::Error;
use std::time::Instant;

use floors::Floors;
use model::Shape;
use surefoot_core::{
    Backend, CacheFormat, Format, Graph, Limits, Node, Op, Output, PAGE_TOKENS, Plan, Sampling, StateSlots,
    Step,
};

type Build = fn(&Shape, Format, usize) -> surefoot_core::Result<Graph>;

#[rustfmt::skip]
const MODELS: [(&str, Build, Shape); 8] = [
    ("smollm2-135m", Shape::decoder, Shape::dense(30, [576, 1536], [9, 3, 64], 49_152)),
    ("qwen3-0.6b", Shape::decoder, Shape::dense(28, [1024, 3072], [16, 8, 128], 151_936)),
    ("llama-1b", Shape::decoder, Shape::dense(16, [2048, 8192], [32, 8, 64], 128_256)),
    ("qwen3.5-0.8b", Shape::decoder, Shape { delta: Some([16, 16, 128]), ..Shape::dense(24, [1024, 3584], [8, 2, 256], 248_320) }),
    // Four of its forty layers.
    ("qwen3.5-35b-a3b", Shape::decoder, Shape { delta: Some([16, 32, 128]), experts: Some([256, 8]), ..Shape::dense(4, [2048, 512], [16, 2, 256], 248_320) }),
    ("minilm", Shape::encoder, Shape::dense(6, [384, 1536], [12, 12, 32], 30_522)),
    // One layer of each vision tower.
    ("smolvlm-tower", Shape::encoder, Shape::dense(1, [768, 3072], [12, 12, 64], 8192)),
    ("qwen3.5-tower", Shape::encoder, Shape::dense(1, [1152, 4304], [16, 16, 72], 8192)),
];
const DEFAULT_CASES: [&str; 5] = [
    "smollm2-135m:bf16:1x1@64,8x1@64,1x512@0",
    "smollm2-135m:q8_0:1x1@64,1x512@0",
    "qwen3-0.6b:q4_k:1x1@64,1x512@0",
    "qwen3.5-35b-a3b:q4_k:1x1@64,1x512@0",
    "minilm:f32:8x64@0",
];
/// A step is repeated for this long.
const SECONDS: f64 = 0.4;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Clone, Copy)]
struct Size {
    sequences: usize,
    tokens: usize,
    depth: usize,
}

impl Size {
    fn parse(text: &str) -> Result<Self> {
        match text.split(['x', '@']).map(str::parse).collect::<std::result::Result<Vec<_>, _>>()?[..] {
            [sequences, tokens, depth] if sequences * tokens > 0 => Ok(Self { sequences, tokens, depth }),
            _ => Err(format!("{text} is not SEQUENCESxTOKENS@DEPTH").into()),
        }
    }

    /// Each sequence has a slot and `pages` pages of its own, and samples from a nearly flat distribution.
    fn step(self, graph: &Graph, pages: usize) -> Step {
        let (mut step, tokens) = (Step::default(), (0..self.tokens as u32).collect::<Vec<_>>());
        for sequence in 0..self.sequences {
            let table: Vec<_> = (sequence * pages..(sequence + 1) * pages).map(|page| page as u32).collect();
            let rows = step.push_sequence(&tokens, self.depth, &vec![table; graph.windows().len()], None);
            if !graph.states().is_empty() {
                step.set_slots(StateSlots { read: sequence as u32, write: sequence as u32 });
            }
            step.want(rows.end - 1, Sampling { temperature: 1.0, top_p: 0.9, ..Sampling::GREEDY }, &[], &[]);
        }
        step
    }
}

/// A node's label, and its floor in seconds.
fn cost(plan: &Plan, node: &Node, step: &Step, size: Size, floors: Floors) -> (String, f64) {
    let graph = plan.graph();
    match node.op {
        Op::Linear(_) | Op::Gated { .. } | Op::Experts(_) => {
            let matrices: Vec<_> = node.op.matrices().into_iter().map(|id| graph.weight(id)).collect();
            let bytes: u64 = matrices.iter().map(|info| info.bytes()).sum();
            let products = matrices.iter().map(|info| info.rows * info.cols).sum::<usize>() as f64;
            let rate = match matrices[0].format {
                Format::F32 | Format::F16 | Format::FP8 => floors.float_operations,
                Format::BF16 => floors.bf16_operations,
                _ => floors.integer_operations,
            };
            let rows = plan.rows(node.outputs[0], step) as f64;
            // The share of the weights that a row uses, and that which any row does if routing is even.
            let used = match node.op {
                Op::Experts(op) => (graph.shape(op.choices).width / 2) as f64 / op.stack.count as f64,
                _ => 1.0,
            };
            let read = (1.0 - (1.0 - used).powf(rows)) * bytes as f64;
            (matrices[0].name.clone(), (read / floors.bytes).max(2.0 * used * products * rows / rate))
        }
        Op::DeltaNet(op) => {
            let info = graph.state(op.state);
            let bytes = (size.sequences as u64 * info.slot_bytes()) as f64;
            // An entry is decayed, added to, and read for a key and for a query.
            let operations = 7 * step.tokens().len() * info.value_heads * info.key_dim * info.value_dim;
            ("delta net".to_owned(), (bytes / floors.bytes).max(operations as f64 / floors.float_operations))
        }
        Op::Attention(op) => {
            let (cache, end) = (graph.cache(op.cache), size.depth + size.tokens);
            let bytes = (size.sequences * end) as f64 * cache.page_bytes() as f64 / PAGE_TOKENS as f64;
            let pairs = (size.sequences * size.tokens * (size.depth + end + 1)) as f64 / 2.0;
            let operations = 4.0 * pairs * (op.heads * cache.head_dim) as f64;
            ("attention".to_owned(), (bytes / floors.bytes).max(operations / floors.float_operations))
        }
        Op::FullAttention(op) => {
            let operations = 4 * size.sequences * size.tokens.pow(2) * op.heads * op.head_dim;
            ("attention".to_owned(), operations as f64 / floors.float_operations)
        }
        _ => {
            let value = *node.outputs.first().unwrap_or(&graph.output());
            (
                node.op.name().to_owned(),
                (4 * plan.rows(value, step) * graph.shape(value).width) as f64 / floors.bytes,
            )
        }
    }
}

/// The launches of one kind: the same op of every layer.
struct Kernel {
    label: String,
    floor: f64,
    times: Vec<f64>,
}

/// The first decile, which leaves out what other programs on the machine have slowed.
fn undisturbed(times: &mut [f64]) -> f64 {
    *times.select_nth_unstable_by(times.len() / 10, f64::total_cmp).1
}

fn run_case(backend: &dyn Backend, case: &str, floors: Floors) -> Result<()> {
    let (model, format, steps, cache) = match case.split(':').collect::<Vec<_>>()[..] {
        [model, format, steps] => (model, format, steps, CacheFormat::F16),
        [model, format, steps, cache] => (model, format, steps, cache.parse()?),
        _ => return Err(format!("{case} is not MODEL:FORMAT:STEP or MODEL:FORMAT:STEP:CACHE").into()),
    };
    let (_, build, shape) = MODELS.iter().find(|(name, ..)| *name == model).ok_or("unknown model")?;
    let format = Format::ALL.into_iter().find(|known| known.name() == format).ok_or("unknown format")?;
    let sizes = steps.split(',').map(Size::parse).collect::<Result<Vec<_>>>()?;
    let most = |of: fn(&Size) -> usize| sizes.iter().map(of).max().unwrap_or(1);
    let (context, sequences) = (most(|size| size.depth + size.tokens), most(|size| size.sequences));
    let (tokens, pages) = (most(|size| size.sequences * size.tokens).max(256), context.div_ceil(PAGE_TOKENS));
    let graph = build(shape, format, context)?.with_cache_format(cache);
    let tables = graph.windows().len();
    let limits = Limits::new(tokens, sequences, sequences, context, vec![sequences * pages; tables]);
    let plan = Plan::for_backend(&graph, backend, limits.with_state_slots(sequences))?.with_profile(true);
    let mut program = backend.compile(plan.clone(), model::bind(backend, &plan)?)?;
    let mut output = Output::default();
    for (size, name) in sizes.into_iter().zip(steps.split(',')) {
        // Memory that was never written is all one page of zeros, which would always be in cache.
        let stride = (tokens / size.sequences).min(size.depth).max(1);
        for depth in (0..size.depth).step_by(stride) {
            program
                .run(&Size { tokens: stride.min(size.depth - depth), depth, ..size }.step(&graph, pages))?;
            program.wait(&mut output)?;
        }
        let (step, start) = (size.step(&graph, pages), Instant::now());
        let mut kernels: Vec<Kernel> = vec![];
        let mut steps = vec![];
        while steps.len() < 2 || start.elapsed().as_secs_f64() < SECONDS {
            program.run(&step)?;
            program.wait(&mut output)?;
            steps.push(output.dispatches.iter().map(|dispatch| dispatch.seconds).sum());
            for dispatch in &output.dispatches {
                let (label, floor) = cost(&plan, &plan.graph().nodes()[dispatch.node], &step, size, floors);
                match kernels.iter_mut().find(|kernel| kernel.label == label) {
                    Some(kernel) => kernel.times.push(dispatch.seconds),
                    None => kernels.push(Kernel { label, floor, times: vec![dispatch.seconds] }),
                }
            }
        }
        let seconds = undisturbed(&mut steps);
        println!("{model} {format} {name}: {:.1} tokens a second", step.tokens().len() as f64 / seconds);
        for Kernel { label, floor, mut times } in kernels {
            let (time, launches) = (undisturbed(&mut times), times.len() / steps.len());
            let floor = format!(", floor {:8.1} µs ({:3.0}%)", 1e6 * floor, 100.0 * floor / time);
            if time * launches as f64 > seconds / 200.0 {
                println!("  {label:10}{launches:3} × {:8.1} µs{floor}", 1e6 * time);
            }
        }
    }
    Ok(())
}

fn measure_floors(set: &str, threads: usize) -> surefoot_core::Result<Floors> {
    #[cfg(target_arch = "x86_64")]
    if let Some(s) = simd::avx2::Avx2::detect().filter(|_| set == "avx2") {
        return floors::measure::<_, 6>(s, threads);
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(s) = simd::avx512::Avx512::detect(set == "avx512_bf16").filter(|_| set.starts_with("avx512"))
    {
        return floors::measure::<_, 14>(s, threads);
    }
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    match (set, simd::neon::Neon::<true>::detect(), simd::neon::Neon::<false>::detect()) {
        ("neon_dot", Some(s), _) => return floors::measure::<_, 6>(s, threads),
        ("neon", _, Some(s)) => return floors::measure::<_, 6>(s, threads),
        _ => {}
    }
    floors::measure::<_, 2>(simd::portable::Portable, threads)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let threads =
        arguments.first().map_or(Ok(std::thread::available_parallelism()?.get()), |text| text.parse())?;
    let set = arguments.get(1).map_or(surefoot_cpu::instruction_sets()[0], String::as_str);
    let (backend, floors) = (surefoot_cpu::open_with(threads, set)?, measure_floors(set, threads)?);
    println!(
        "{}, {set}, {threads} threads. Floors: {:.1} GB/s, {:.0} GFLOP/s, {:.0} on BF16, {:.0} on bytes",
        backend.describe().name,
        floors.bytes / 1e9,
        floors.float_operations / 1e9,
        floors.bf16_operations / 1e9,
        floors.integer_operations / 1e9,
    );
    let given: Vec<&str> = arguments.iter().skip(2).map(String::as_str).collect();
    let cases = if given.is_empty() { &DEFAULT_CASES[..] } else { &given };
    cases.iter().try_for_each(|case| run_case(&*backend, case, floors))
}
