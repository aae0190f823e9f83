//! The back end as the engine sees it, on every instruction set that this processor has.

#[path = "cpu/extensions.rs"]
mod extensions;
#[path = "../benches/kernels/model.rs"]
mod model;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use surefoot_core::reference::Reference;
use surefoot_core::{
    AttentionExtras, Backend, Bindings, CacheFormat, CacheInfo, ErrorKind, Format, GraphBuilder, Index,
    Limits, Output, Penalty, Plan, Program, Projection, Role, Routing, Sampling, StateInfo, StateSlots, Step,
    Value, WeightInfo, conformance,
};
use surefoot_cpu::{instruction_sets, open, open_with};

const TINY: model::Shape = model::Shape::dense(2, [64, 96], [4, 2, 24], 90);
/// Its experts get more rows of a whole context than fit in one group.
const HYBRID: model::Shape =
    model::Shape { layers: 4, delta: Some([2, 4, 24]), experts: Some([6, 3]), ..TINY };
/// A head has a whole group of the 8-bit cache, and a short one.
const WIDE_HEADS: model::Shape = model::Shape::dense(2, [64, 96], [2, 2, 42], 90);
/// Past the first segment of attention.
const CONTEXT: usize = 300;
const PAGES: [u32; 5] = [3, 0, 4, 1, 2];

/// Every case, or those whose names contain a part of `SUREFOOT_TEST_CASES`.
#[test]
fn every_instruction_set_conforms() {
    let backends: Vec<_> = instruction_sets().iter().map(|set| open_with(3, set).unwrap()).collect();
    let backends: Vec<_> = backends.iter().map(|backend| &**backend).collect();
    for filter in std::env::var("SUREFOOT_TEST_CASES").unwrap_or_default().split('|') {
        let report = conformance::run_on_all(&backends, filter);
        // Matrices stream from the host to a card, never to the CPU.
        let is_excused = |line: &String| line.starts_with("streamed ") && line.ends_with(": no streaming");
        assert!(report.passed() && report.undeclared.iter().all(is_excused), "{filter:?}: {report}");
        println!("{:?}, {filter:?}: {report}", instruction_sets());
    }
}

/// A job that emulates a processor names the kernels that it means to test.
#[test]
fn the_best_kernels_are_chosen() {
    let sets = instruction_sets();
    let best = std::env::var("SUREFOOT_TEST_BEST_KERNELS").unwrap_or(sets[0].to_owned());
    assert_eq!((open(1).unwrap().describe().kernels, sets.last()), (best, Some(&"portable")));
}

fn tiny_plan(backend: &dyn Backend, shape: &model::Shape, format: Format) -> Plan {
    plan_with_cache(backend, shape, format, CacheFormat::F16)
}

fn plan_with_cache(backend: &dyn Backend, shape: &model::Shape, format: Format, cache: CacheFormat) -> Plan {
    let limits = Limits::new(CONTEXT, 1, CONTEXT, CONTEXT, vec![PAGES.len()]).with_state_slots(1);
    Plan::for_backend(&shape.decoder(format, CONTEXT).unwrap().with_cache_format(cache), backend, limits)
        .unwrap()
}

fn compile(backend: &dyn Backend, plan: Plan) -> Box<dyn Program> {
    let bindings = model::bind(backend, &plan).unwrap();
    backend.compile(plan, bindings).unwrap()
}

fn run(program: &mut dyn Program, step: &Step) -> Output {
    let mut output = Output::default();
    program.run(step).unwrap();
    program.wait(&mut output).unwrap();
    output
}

/// A step that samples from each of the positions, and reads their logits.
fn feed(shape: &model::Shape, positions: std::ops::Range<usize>) -> Step {
    let mut step = Step::default();
    let tokens: Vec<_> =
        positions.clone().map(|position| (position * position % TINY.vocabulary) as u32).collect();
    let sampling = Sampling { temperature: 1.0, top_k: 20, top_p: 0.9, ..Sampling::GREEDY };
    for row in step.push_sequence(&tokens, positions.start, &[PAGES], None) {
        step.want(row, sampling, &[Penalty { token: 1, subtract: 0.5 }], &[]);
    }
    if shape.delta.is_some() {
        step.set_slots(StateSlots { read: 0, write: 0 });
    }
    step.read_output();
    step
}

#[test]
fn logits_do_not_depend_on_threads_or_on_the_size_of_steps() {
    use Format::{BF16, Q5_1, Q8_0};
    let models = [(&TINY, BF16), (&TINY, Q8_0), (&TINY, Q5_1), (&HYBRID, BF16), (&HYBRID, Q5_1)];
    let models = models.map(|(shape, format)| (shape, format, CacheFormat::F16));
    let models = [&models[..], &[(&WIDE_HEADS, BF16, CacheFormat::Q8_0)]].concat();
    for (set, &(shape, format, cache)) in
        instruction_sets().into_iter().flat_map(|set| models.iter().map(move |model| (set, model)))
    {
        let logits = |threads: usize, ends: &[usize]| {
            let backend = open_with(threads, set).unwrap();
            let mut program = compile(&*backend, plan_with_cache(&*backend, shape, format, cache));
            ends.windows(2)
                .flat_map(|ends| run(&mut *program, &feed(shape, ends[0]..ends[1])).values)
                .collect::<Vec<_>>()
        };
        let whole = logits(1, &[0, CONTEXT]);
        assert!(whole.len() == CONTEXT * TINY.vocabulary && whole.iter().any(|logit| logit.abs() > 0.1));
        assert!(
            whole == logits(3, &[0, 1, 3, 6, 14, 37, 250, 259, 260, 261, CONTEXT]),
            "{set}, {format}, {cache}"
        );
        // From eight threads on, experts are cut into more tasks.
        assert!(whole[..6 * TINY.vocabulary] == logits(8, &[0, 1, 2, 6]), "{set}, {format}, {cache}");
    }
}

/// The product of rows of `inputs` with a matrix whose rows are all `row`.
fn project(backend: &dyn Backend, format: Format, row: &[u8], inputs: &[f32]) -> Vec<f32> {
    let cols = row.len() / format.block_bytes() * format.block_len();
    let (mut g, tokens) = (GraphBuilder::new(), inputs.len() / cols);
    let (table, weight) =
        (g.matrix("in", Format::F32, tokens, cols).unwrap(), g.matrix("w", format, 3, cols).unwrap());
    let embedded = g.embed(table, Index::Token, 1.0).unwrap();
    let projected = g.linear(embedded, Projection { weight, bias: None }).unwrap();
    let selected = g.select(projected).unwrap();
    let mut step = Step::default();
    for row in step.push_sequence::<[u32; 0]>(&Vec::from_iter(0..tokens as u32), 0, &[], None) {
        step.want(row, Sampling::GREEDY, &[], &[]);
    }
    step.read_output();
    let data = [bytemuck::cast_slice(inputs), &row.repeat(3)[..]];
    run(&mut *load(backend, &g.finish(selected).unwrap(), &data, tokens), &step).values
}

fn load(
    backend: &dyn Backend,
    graph: &surefoot_core::Graph,
    data: &[&[u8]],
    tokens: usize,
) -> Box<dyn Program> {
    let upload = |(info, bytes): (&WeightInfo, &&[u8])| {
        let weight = backend.create_weight(info).unwrap();
        backend.upload(&weight, 0, bytes).unwrap();
        weight
    };
    let limits = Limits::new(tokens, 1, tokens, tokens, vec![]);
    let bindings = Bindings::new(graph.weights().iter().zip(data).map(upload).collect(), vec![]);
    backend.compile(Plan::for_backend(graph, backend, limits).unwrap(), bindings).unwrap()
}

/// One token and several take different kernels.
#[test]
fn every_format_gives_a_token_the_same_bits_alone_and_among_others() {
    const COLS: usize = 768;
    let inputs = Vec::from_iter((0..11 * COLS).map(|i| (i * i % 251) as f32 / 125.0 - 1.0));
    for format in Format::ALL {
        let row = model::noise(format, COLS).unwrap();
        for set in instruction_sets() {
            let backend = open_with(1, set).unwrap();
            let alone = inputs.chunks(COLS).flat_map(|input| project(&*backend, format, &row, input));
            assert_eq!(Vec::from_iter(alone), project(&*backend, format, &row, &inputs), "{set}, {format}");
        }
    }
}

/// Blocks whose levels are all at one end of their range, times inputs that are too, give the
/// largest sums that an integer lane can meet.
#[test]
fn extreme_levels_times_huge_inputs_do_not_saturate() {
    for format in Format::ALL.into_iter().filter(|format| !format.is_float()) {
        for filler in [0xff, 0x80, 0x7f, 0x00] {
            // Scales that are floats must be finite. They lie in the first four or the last four bytes.
            let (mut block, last) = (vec![filler; format.block_bytes()], format.block_bytes() - 4);
            let (at, scales) = match format {
                Format::Q2_K | Format::Q3_K | Format::Q6_K | Format::IQ1_M => (last, [0, 0x20, 0, 0x20]),
                Format::MXFP4 => (0, [120, filler, filler, filler]),
                Format::NVFP4 => (0, [0x38, filler, 0x01, filler]),
                Format::NVFP4_SCALED => (last, 0.25f32.to_le_bytes()),
                _ => (0, [0, 0x20, 0, 0x20]),
            };
            block[at..at + 4].copy_from_slice(&scales);
            for inputs in [&[1e6][..], &[1e6, -1e6, 1e6, -1e6, -1e-20]] {
                let inputs: Vec<f32> =
                    inputs.iter().flat_map(|&input| vec![input; format.block_len()]).collect();
                let expected = project(&Reference, format, &block, &inputs);
                for set in instruction_sets() {
                    let got = project(&*open_with(1, set).unwrap(), format, &block, &inputs);
                    let close =
                        |(got, expected): (&f32, &f32)| (got - expected).abs() <= 1e-4 * expected.abs();
                    assert!(
                        got.iter().zip(&expected).all(close),
                        "{set}, {format}, {filler}: {got:?}, not {expected:?}"
                    );
                }
            }
        }
    }
}

/// Holds if `output` is closer to the reference than one rounding to 8 bits would leave it, which is several
/// thousandths, and has the same bits token by token.
fn assert_refined(mut g: GraphBuilder, output: Value) {
    const TOKENS: u32 = 20;
    let selected = g.select(output).unwrap();
    let graph = g.finish(selected).unwrap();
    let values = |backend: &dyn Backend, step_tokens: u32| {
        let ([tokens, slots], mut values) = ([TOKENS as usize, graph.states().len()], vec![]);
        let tables = vec![[0]; graph.windows().len()];
        let limits = Limits::new(tokens, 1, tokens, tokens, vec![1; tables.len()]).with_state_slots(slots);
        let mut program = compile(backend, Plan::for_backend(&graph, backend, limits).unwrap());
        for start in (0..TOKENS).step_by(step_tokens as usize) {
            let (mut step, tokens) = (Step::default(), Vec::from_iter(start..start + step_tokens));
            for row in step.push_sequence(&tokens, start as usize, &tables, None) {
                step.want(row, Sampling::GREEDY, &[], &[]);
            }
            if slots > 0 {
                step.set_slots(StateSlots { read: 0, write: 0 });
            }
            step.read_output();
            values.extend(run(&mut *program, &step).values);
        }
        values
    };
    let expected = values(&Reference, TOKENS);
    let size: f32 = expected.iter().map(|value| value * value).sum();
    for set in instruction_sets() {
        let backend = open_with(2, set).unwrap();
        let got = values(&*backend, TOKENS);
        let error: f32 = got.iter().zip(&expected).map(|(got, expected)| (got - expected).powi(2)).sum();
        assert!((error / size).sqrt() < 5e-4, "{set}: {}", (error / size).sqrt());
        assert!(got == values(&*backend, 1), "{set}");
    }
}

/// A graph that starts with rows of this `width`.
fn embedded(width: usize) -> (GraphBuilder, Value) {
    let mut g = GraphBuilder::new();
    let table = g.matrix("in", Format::F32, HYBRID.vocabulary, width).unwrap();
    let rows = g.embed(table, Index::Token, 10.0).unwrap();
    (g, rows)
}

#[test]
fn the_output_of_a_delta_net_is_projected_with_finer_rounding() {
    let (mut g, rows) = embedded(64);
    let mixed = model::delta_net(&mut g, Format::F32, rows, [2, 18, 32]).unwrap();
    let projected = model::linear(&mut g, Format::Q4_0, "out", mixed, HYBRID.vocabulary).unwrap();
    assert_refined(g, projected);
}

#[test]
fn so_is_everything_up_to_the_first_experts_or_the_second_if_two_are_chosen() {
    for (format, hidden, ffn, chosen, layers) in
        [(Format::Q4_0, 288, 352, 2, 2), (Format::Q3_K, 512, 512, 3, 1)]
    {
        let (mut g, rows) = embedded(hidden);
        let shape = model::Shape { hidden, ffn, experts: Some([chosen; 2]), ..TINY };
        let mixed = (0..layers).try_fold(rows, |rows, _| shape.mixture(&mut g, format, rows)).unwrap();
        assert_refined(g, mixed);
    }
}

#[test]
fn so_are_the_queries_and_keys_of_sharp_attention() {
    for format in [Format::Q4_0, Format::BF16] {
        let (mut g, rows) = embedded(64);
        let inputs = ["q", "k", "v"].map(|name| model::linear(&mut g, format, name, rows, 64).unwrap());
        let extras = AttentionExtras { is_sharp: true, ..Default::default() };
        let mixed = g.attention_with(inputs, extras, 32, None, 0.1).unwrap();
        assert_refined(g, mixed);
    }
}

#[test]
fn the_inputs_of_bf16_matrices_are_not_rounded_in_a_model_with_experts() {
    let logits = |backend: &dyn Backend| {
        run(&mut *compile(backend, tiny_plan(backend, &HYBRID, Format::BF16)), &feed(&HYBRID, 0..1)).values
    };
    let expected = logits(&Reference);
    let largest = expected.iter().fold(0.0_f32, |largest, logit| largest.max(logit.abs()));
    for set in instruction_sets() {
        let mut pairs = logits(&*open_with(1, set).unwrap()).into_iter().zip(&expected);
        assert!(pairs.all(|(found, expected)| (found - expected).abs() < 2e-4 * largest), "{set}");
    }
}

#[test]
fn rounding_inputs_does_not_hide_one_that_is_not_finite() {
    for set in instruction_sets() {
        let backend = open_with(1, set).unwrap();
        for format in [Format::Q8_0, Format::Q4_0] {
            for (at, bad) in [(0, f32::NAN), (29, f32::NAN), (17, f32::INFINITY)] {
                let mut inputs = [1.0; 32];
                inputs[at] = bad;
                let got = project(&*backend, format, &vec![0x21; format.block_bytes()], &inputs);
                assert!(!got[0].is_finite(), "{set}, {format}: {bad} at {at} gave {}", got[0]);
            }
        }
    }
}

/// Experts are indexed by the choices, so those must exist and differ whatever the scores are.
#[test]
fn a_score_that_is_not_finite_gives_distinct_experts_and_no_finite_weight() {
    for (at, bad) in [(0, f32::NAN), (1, -f32::NAN), (19, f32::NAN), (7, f32::INFINITY)] {
        let mut scores: Vec<f32> = (0..20).map(|expert| (expert * 7 % 20) as f32).collect();
        scores[at] = bad;
        let mut g = GraphBuilder::new();
        let table = g.matrix("scores", Format::F32, 1, scores.len()).unwrap();
        let embedded = g.embed(table, Index::Token, 1.0).unwrap();
        let choices = g.route(embedded, Routing::new(3, true)).unwrap();
        let selected = g.select(choices).unwrap();
        let (graph, mut step) = (g.finish(selected).unwrap(), Step::default());
        step.push_sequence::<[u32; 0]>(&[0], 0, &[], None);
        step.want(0, Sampling::GREEDY, &[], &[]);
        step.read_output();
        let got =
            run(&mut *load(&*open(1).unwrap(), &graph, &[bytemuck::cast_slice(&scores)], 1), &step).values;
        let chosen = (0..20).filter(|&expert| got[..3].contains(&(expert as f32))).count();
        assert!(chosen == 3 && got[3..].iter().all(|weight| !weight.is_finite()), "{bad} at {at}: {got:?}");
    }
}

/// The sampler skips blocks and rejects winners where the reference sorts, and must pick the same tokens.
#[test]
fn draws_are_those_of_the_reference() {
    const VOCABULARY: usize = 3001;
    let logits: Vec<f32> =
        (0..VOCABULARY).map(|id| (id * id % 1009) as f32 / 200.0 + (id % 97 / 96 * 3) as f32).collect();
    let mut g = GraphBuilder::new();
    let table = g.matrix("logits", Format::F32, 1, VOCABULARY).unwrap();
    let embedded = g.embed(table, Index::Token, 1.0).unwrap();
    let selected = g.select(embedded).unwrap();
    let graph = g.finish_sampling(selected).unwrap();
    let mut step = Step::default();
    for row in step.push_sequence::<[u32; 0]>(&[0; 420], 0, &[], None) {
        let (temperature, top_k) = ([0.5, 1.0, 30.0][row % 3], [0, 1, 40, 900][row % 4]);
        let (top_p, min_p) = ([1.0, 0.9, 0.5, 0.1, 0.0][row % 5], if row % 7 == 0 { 0.05 } else { 0.0 });
        let mask = if row % 11 == 0 { vec![0x0f00_00f1; VOCABULARY.div_ceil(32)] } else { vec![] };
        step.want(
            row,
            Sampling { temperature, top_k, top_p, min_p, repeat_penalty: 1.0, seed: 7 },
            &[],
            &mask,
        );
    }
    let draw = |backend: &dyn Backend| {
        run(&mut *load(backend, &graph, &[bytemuck::cast_slice(&logits)], 420), &step).tokens
    };
    let expected = draw(&Reference);
    instruction_sets()
        .into_iter()
        .for_each(|set| assert_eq!(draw(&*open_with(2, set).unwrap()), expected, "{set}"));
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn decoding_allocates_nothing() {
    let backend = open(1).unwrap();
    assert_decodes_without_allocating(compile(&*backend, tiny_plan(&*backend, &HYBRID, Format::Q4_0)));
}

fn assert_decodes_without_allocating(mut program: Box<dyn Program>) {
    let mut output = Output::default();
    let counts = (0..CONTEXT).map(|position| {
        let (step, before) = (feed(&HYBRID, position..position + 1), ALLOCATIONS.get());
        program.run(&step).unwrap();
        program.wait(&mut output).unwrap();
        ALLOCATIONS.get() - before
    });
    // The first three steps each give one of the three outputs in circulation its vectors.
    assert_eq!(counts.collect::<Vec<_>>().iter().rposition(|&count| count > 0), Some(2));
}

#[test]
fn a_profile_lists_every_node() {
    let backend = open(2).unwrap();
    let plan = tiny_plan(&*backend, &TINY, Format::F16).with_profile(true);
    let nodes = plan.graph().nodes().len();
    let dispatches = run(&mut *compile(&*backend, plan), &feed(&TINY, 0..1)).dispatches;
    assert!(dispatches.iter().map(|dispatch| dispatch.node).eq(0..nodes));
    assert_eq!(dispatches[1].kernel, format!("gemv_{}", backend.describe().kernels));
}

#[test]
fn an_activation_runs_with_the_product_before_it() {
    let limits = Limits::new(9, 1, 1, 9, vec![]);
    let graph = model::Shape { heads: [4, 4, 16], ..TINY }.encoder(Format::F32, 9).unwrap();
    let mut step = Step::default();
    step.push_sequence::<[u32; 0]>(&[3, 1, 4, 1, 5, 9, 2, 6, 5], 0, &[], None);
    step.want(0, Sampling::GREEDY, &[], &[]);
    step.read_output();
    let [ours, expected] = [&*open(2).unwrap(), &Reference].map(|backend: &dyn Backend| {
        let plan = Plan::new(&graph, &[], limits.clone()).unwrap().with_profile(true);
        run(&mut *compile(backend, plan), &step)
    });
    assert_eq!(ours.dispatches.len(), graph.nodes().len() - TINY.layers);
    assert_eq!(ours.values.len(), TINY.hidden);
    assert!(ours.values.iter().zip(&expected.values).all(|(a, b)| (a - b).abs() < 1e-4));
}

#[test]
fn what_cannot_be_done_is_an_error() {
    assert_eq!(open(0).err().unwrap().kind(), ErrorKind::Usage);
    assert!(open_with(1, "mmx").err().unwrap().to_string().contains("portable"));
    let backend = open(1).unwrap();
    let cache = CacheInfo::new(1 << 12, 1 << 12, None, 0);
    assert_eq!(backend.create_cache(&cache, 1 << 30).unwrap_err().kind(), ErrorKind::OutOfMemory);
    let state = StateInfo::new([1 << 12, 1 << 12], [1 << 12, 1 << 12], 4);
    assert_eq!(backend.create_state(&state, 1 << 30).unwrap_err().kind(), ErrorKind::OutOfMemory);
    let info = WeightInfo::new("w", Role::Matrix, Format::F32, [1, 1]);
    let weight = backend.create_weight(&info).unwrap();
    backend.upload(&weight, 0, &[0; 4]).unwrap();
    assert_eq!(backend.upload(&weight, 0, &[0; 4]).unwrap_err().kind(), ErrorKind::Internal);
    let plan = tiny_plan(&*backend, &TINY, Format::F16);
    let mut bindings = model::bind(&*backend, &plan).unwrap();
    bindings.weights[0] = backend.create_weight(&plan.graph().weights()[0]).unwrap();
    assert!(backend.compile(plan, bindings).err().unwrap().to_string().contains("not wholly uploaded"));
}
