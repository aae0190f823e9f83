//! A real driver's limits and faults, on the first adapter of this platform's first API.

#[allow(dead_code, reason = "the conformance suite runs most of these ops")]
#[path = "../src/tests/extended.rs"]
mod extended;
#[path = "../src/tests/model.rs"]
mod model;

use extended::Extra;
use model::{Design, limits, load, step};
use surefoot_core::array::{Array, DType, Elementwise, Function};
use surefoot_core::reference::Reference;
use surefoot_core::{
    Activation, Backend, Bindings, CacheFormat, ErrorKind, Format, Graph, GraphBuilder, Index, Limits,
    Output, Plan, Program, Result, Role, Rows, STEPS_IN_FLIGHT, Sampling, Shape, Step, WeightInfo,
    conformance,
};
use surefoot_wgpu::{Api, Switches, WgpuBackend};

/// With the features of `SUREFOOT_WGPU_FEATURES`.
fn open(tuning: &str) -> WgpuBackend {
    let api = [Api::Metal, Api::Vulkan].into_iter().find(|api| api.is_compiled()).unwrap();
    let features = std::env::var("SUREFOOT_WGPU_FEATURES").unwrap_or_default();
    surefoot_wgpu::open_with(api, 0, "gpu:0", &Switches::parse(&features, tuning).unwrap()).unwrap()
}

fn compile(backend: &dyn Backend, graph: &Graph, limits: Limits) -> Result<Box<dyn Program>> {
    let plan = Plan::new(graph, backend.fusions(), limits)?;
    let bindings = load(backend, &plan)?;
    backend.compile(plan, bindings)
}

/// The outputs of one sequence that is fed in steps of `counts` tokens, for the last `wanted` of each.
fn outputs(backend: &dyn Backend, graph: &Graph, counts: &[usize], wanted: usize) -> Result<Vec<Output>> {
    let most = counts.iter().copied().max().unwrap();
    let mut program = compile(backend, graph, limits(graph, most, wanted, counts.iter().sum()))?;
    let mut start = 0;
    let run = |&count: &usize| {
        let (mut step, mut output) = (step(graph, start, count, wanted.min(count)), Output::default());
        step.read_output();
        start += count;
        program.run(&step)?;
        program.wait(&mut output).map(|()| output)
    };
    counts.iter().map(run).collect()
}

#[track_caller]
fn assert_as_reference(backend: &dyn Backend, graph: &Graph, counts: &[usize], wanted: usize) {
    let [actual, expected] = [backend, &Reference].map(|it| outputs(it, graph, counts, wanted).unwrap());
    let width = graph.shape(graph.output()).width;
    for (actual, expected) in actual.iter().zip(&expected) {
        assert_eq!(
            (actual.values.len(), actual.tokens.len()),
            (expected.values.len(), expected.tokens.len())
        );
        for (row, (actual, expected)) in
            actual.values.chunks(width).zip(expected.values.chunks(width)).enumerate()
        {
            let error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
            let relative = (error / expected.iter().map(|x| x * x).sum::<f32>()).sqrt();
            assert!(relative < 3e-3, "row {row} is off by {relative:e}");
        }
    }
}

#[test]
fn weights_caches_and_logits_are_split_at_the_binding_limit() {
    // The head takes 8 buffers, the gate 2, the cache 2 and the logits 2.
    let design = Design { vocabulary: 1000, hidden: 256, positions: 256, ..Design::SMALL };
    assert_as_reference(&open("binding_bytes=65536"), &design.graph().unwrap(), &[60, 60, 20, 1, 3], 20);
}

#[test]
fn stacks_states_windows_and_exchanges_are_split_at_the_binding_limit() {
    // Each stack takes two buffers, cut within an expert, and with eight bindings each has launches of its own.
    // The state takes two, and two heads that share a key lie apart.
    for (tuning, case) in [
        ("binding_bytes=33000,buffers=8,grid=17", "mixture f32 f32 [3 of 5"),
        ("binding_bytes=80000,grid=17", "delta net with checkpoints [16]"),
        // The larger of its two programs has a buffer for each head of a cache, and the smaller one has not.
        ("binding_bytes=1600000", "swap of pages and slots"),
        // Each key head has a buffer of its own, and the indexer's rows go in several bands.
        ("binding_bytes=80000,score_bytes=3100,grid=17", "attention with a selection of 3,"),
        // The windows' parts end within panels, and at other rows than the copies do.
        ("binding_bytes=60000,grid=17", "streamed f32"),
        // Values for outputs cross in two bands, and legs take several submissions.
        ("binding_bytes=39000,submission_megaflops=1", "exchange of all rows"),
    ] {
        let report = conformance::run_matching(&open(tuning), case);
        assert!(report.passed(), "{report}");
    }
}

#[test]
fn the_state_of_a_convolution_is_split_at_the_binding_limit() {
    let mut graph = GraphBuilder::new();
    let (weight, taps) =
        (graph.matrix("x", Format::F32, 50, 200).unwrap(), graph.table("taps", 4, 200).unwrap());
    let embedded = graph.embed(weight, Index::Token, 1.0).unwrap();
    let convolved = graph.convolution(embedded, taps, 3, None).unwrap();
    let rows = graph.select(convolved).unwrap();
    // Its seven runs of channels take three buffers.
    assert_as_reference(&open("binding_bytes=4096"), &graph.finish(rows).unwrap(), &[4, 1, 4, 3, 1, 4], 4);
}

#[test]
fn attention_with_every_extra_runs_within_eight_bindings() {
    for extra in [Extra::Bias(5), Extra::Indexer([1, 4])] {
        let graph = extended::graph(|graph| extended::attention(graph, [2, 1, 32], extra));
        assert_as_reference(&open("buffers=8"), &graph, &[40, 1], 40);
    }
}

/// These scores are exact whole numbers near 2²³, so the choice often hangs on their last bits.
#[test]
fn the_indexer_tells_the_closest_scores_apart() {
    const TOKENS: usize = 499;
    let mut graph = GraphBuilder::new();
    let inputs = [(); 2].map(|()| {
        let weight = graph.matrix("embedding", Format::F32, TOKENS, 4).unwrap();
        graph.embed(weight, Index::Token, 1.0).unwrap()
    });
    let groups = graph.indexer(inputs, 1, 100).unwrap().groups;
    let rows = graph.select(groups).unwrap();
    let graph = graph.finish(rows).unwrap();
    let choices = |backend: &dyn Backend| {
        let plan = Plan::new(&graph, &[], limits(&graph, 400, 400, 801)).unwrap();
        let upload = |(info, least): (_, usize)| {
            let value = |at: usize| (least + at * at * at % 10_007 % (2048 - least)) as f32;
            let weight = backend.create_weight(info).unwrap();
            backend
                .upload(&weight, 0, bytemuck::cast_slice(&Vec::from_iter((0..4 * TOKENS).map(value))))
                .unwrap();
            weight
        };
        let weights = graph.weights().iter().zip([0, 2040]).map(upload).collect();
        let mut program =
            backend.compile(plan.clone(), Bindings::for_plan(weights, &plan, backend).unwrap()).unwrap();
        [(0, 400), (400, 400), (800, 1)].map(|(start, count)| {
            let (mut step, mut output) = (step(&graph, start, count, count), Output::default());
            step.read_output();
            program.run(&step).and_then(|()| program.wait(&mut output)).unwrap();
            output.values
        })
    };
    assert!(choices(&open("score_bytes=500000")) == choices(&Reference));
}

#[test]
fn a_matrix_over_128_mib_runs_within_the_default_limit() {
    let mut graph = GraphBuilder::new();
    let weight = graph.matrix("tied", Format::F32, 140_000, 256).unwrap();
    let embedded = graph.embed(weight, Index::Token, 1.0).unwrap();
    let last = graph.select(embedded).unwrap();
    let logits = graph.linear(last, surefoot_core::Projection { weight, bias: None }).unwrap();
    // The last of these tokens lies in the second buffer.
    assert_as_reference(&open("binding_bytes=134217728"), &graph.finish(logits).unwrap(), &[17, 1], 1);
}

#[test]
fn launches_of_more_than_65535_workgroups_are_right() {
    let mut graph = GraphBuilder::new();
    let weight = graph.matrix("embedding", Format::F32, 1000, 4).unwrap();
    let embedded = graph.embed(weight, Index::Token, 1.0).unwrap();
    let activated = graph.activation(embedded, Activation::Silu);
    let rows = graph.select(activated).unwrap();
    // Each of the three launches has a workgroup for each token.
    assert_as_reference(&open(""), &graph.finish(rows).unwrap(), &[65_535, 65_536, 151_936], 151_936);
}

#[test]
fn every_kernel_is_right_on_a_folded_grid_and_in_many_submissions() {
    let backend = open("grid=17,submission_megaflops=1,unsplit_positions=64");
    assert_as_reference(&backend, &Design::SMALL.graph().unwrap(), &[300, 1, 5], 20);
}

/// At a microsecond for each submission, every device is as weak as one that a watchdog would stop.
#[test]
fn submissions_follow_the_measured_speed_and_long_launches_are_cut() {
    let graph = Design::SMALL.graph().unwrap();
    let submissions = |backend: &WgpuBackend| {
        let before = backend.submission().unwrap();
        assert_as_reference(backend, &graph, &[300, 1], 20);
        backend.submission().unwrap() - before
    };
    let (whole, weak) = (open("submission_megaflops=1"), open("submission_micros=1,grid=17"));
    let (guess, [launches, pieces]) = (weak.budget(), [&whole, &weak].map(submissions));
    assert!(pieces > 5 * launches, "{pieces} submissions against {launches}");
    assert_ne!(weak.budget(), guess);
}

#[test]
fn work_that_a_driver_skips_without_a_word_is_an_error() {
    let graph = Design::SMALL.graph().unwrap();
    // The whole of a step, and only the first of its submissions.
    for tuning in ["", "submission_megaflops=1"] {
        let backend = open(tuning);
        let mut program = compile(&backend, &graph, limits(&graph, 30, 1, 64)).unwrap();
        let mut run = |start| {
            program.run(&step(&graph, start, 30, 1)).and_then(|()| program.wait(&mut Output::default()))
        };
        run(0).unwrap();
        backend.lose_submission(1);
        let error = run(30).unwrap_err();
        assert!(error.to_string().contains("gpu:0 stopped working: its driver skipped work"), "{error}");
    }
    let backend = open("");
    let arrays = backend.arrays().unwrap();
    let array = Array::new(arrays.upload(&[0; 16]).unwrap(), DType::F32, &[2, 2]).unwrap();
    backend.lose_submission(1);
    let sums = arrays.elementwise(&Elementwise::folding(Function::Add, &array, 0).unwrap()).unwrap();
    assert_eq!(arrays.download(&sums, &mut [0; 8]).unwrap_err().kind(), ErrorKind::Device);
}

#[test]
fn a_lost_device_fails_every_call_and_the_health_check() {
    let (backend, graph) = (open(""), Design::SMALL.graph().unwrap());
    conformance::known_answer(&backend).unwrap();
    let mut program = compile(&backend, &graph, limits(&graph, 1, 1, 64)).unwrap();
    program.run(&step(&graph, 0, 1, 1)).unwrap();
    let _ = backend.guarded(wgpu::Device::destroy);
    // The step that was under way may still finish. No later one can.
    let _ = program.wait(&mut Output::default());
    let errors = [
        program.run(&step(&graph, 1, 1, 1)).unwrap_err(),
        program.wait(&mut Output::default()).unwrap_err(),
        backend.create_weight(&graph.weights()[0]).unwrap_err(),
        conformance::known_answer(&backend).unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Device, "{error}");
        assert!(error.to_string().contains("gpu:0 stopped working"), "{error}");
    }
    conformance::known_answer(&open("")).unwrap();
}

#[test]
fn running_out_of_memory_is_an_error_that_the_device_outlives() {
    let backend = open("memory_bytes=3000000");
    let info = WeightInfo::new("large", Role::Matrix, Format::F16, [1000, 1024]);
    let first = backend.create_weight(&info).unwrap();
    let error = backend.create_weight(&info).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(
        error.to_string().contains("cannot hold large") && error.to_string().contains("is free"),
        "{error}"
    );
    drop(first);
    assert_eq!(backend.memory().unwrap().free, 3_000_000);

    // The weights fit, and a step's activations do not.
    let graph = Design::SMALL.graph().unwrap();
    let error = compile(&backend, &graph, limits(&graph, 512, 512, 512)).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(error.to_string().contains("activations"), "{error}");
    conformance::known_answer(&backend).unwrap();
}

#[test]
fn the_footprint_is_what_a_program_takes() {
    let design = Design { format: Format::Q6_K, cache: CacheFormat::Q8_0, ..Design::SMALL };
    for (tuning, graph, staging) in
        [("", design.graph().unwrap(), 0), ("page_bytes=65536", in_legs(), 9 << 20)]
    {
        let backend = open(tuning);
        let plan =
            Plan::new(&graph, backend.fusions(), limits(&graph, 100, 4, 1000)).unwrap().with_staging(staging);
        let (footprint, bindings) = (backend.footprint(&plan), load(&backend, &plan).unwrap());
        let _program = backend.compile(plan, bindings).unwrap();
        assert!(backend.peak_bytes().unwrap().abs_diff(footprint.total()) < 256);
    }
}

/// Sends each token's embedding, and gives the sum of that and what it receives.
fn in_legs() -> Graph {
    let mut graph = GraphBuilder::new();
    let weight = graph.matrix("embedding", Format::F32, 1000, 1024).unwrap();
    let embedded = graph.embed(weight, Index::Token, 1.0).unwrap();
    let received = graph.exchange(&[embedded], &[graph.shape(embedded)])[0];
    let sum = graph.add(embedded, received).unwrap();
    graph.exchange(&[sum], &[]);
    let rows = graph.select(sum).unwrap();
    graph.finish(rows).unwrap()
}

#[test]
fn a_step_in_legs_is_profiled_and_can_be_given_up() {
    let (backend, graph) = (open(""), in_legs());
    // Its values take two lanes.
    let mut step = step(&graph, 0, 600, 600);
    step.read_output();
    for is_profiled in [false, true] {
        let plan = Plan::new(&graph, &[], limits(&graph, 600, 600, 600)).unwrap().with_profile(is_profiled);
        let mut program = backend.compile(plan.clone(), load(&backend, &plan).unwrap()).unwrap();
        let (mut sent, mut output) = ([vec![]], Output::default());
        assert!(program.sent(&step, &mut sent).is_err() && program.resume(&step, &[]).is_err());
        for is_read in [false, true, false, true] {
            program.run(&step).unwrap();
            if is_read {
                program.sent(&step, &mut sent).unwrap();
            }
        }
        program.resume(&step, &[&sent[0]]).unwrap();
        program.resume(&step, &[]).unwrap();
        program.wait(&mut output).unwrap();
        assert!(sent[0].len() == 600 * 1024 && sent[0].iter().any(|&value| value != 0.0));
        assert!(output.values.iter().copied().eq(sent[0].iter().map(|value| 2.0 * value)));
        let nodes = Vec::from_iter(output.dispatches.iter().map(|dispatch| dispatch.node));
        assert_eq!(nodes, if is_profiled { vec![0, 2, 4] } else { vec![] });
    }
}

#[test]
fn rows_from_the_host_cost_a_decoding_step_no_submission() {
    const WIDTH: usize = 10_752;
    let backend = open("");
    let submissions = |sequences: usize, receives: bool| {
        let mut graph = GraphBuilder::new();
        let received =
            receives.then(|| graph.exchange(&[], &[Shape { rows: Rows::Tokens, width: WIDTH }])[0]);
        let weight = graph.matrix("embedding", Format::F32, 8, WIDTH).unwrap();
        let embedded = graph.embed(weight, Index::Token, 1.0).unwrap();
        let rows = graph.select(received.unwrap_or(embedded)).unwrap();
        let limits = Limits::new(sequences, sequences, sequences, 1, vec![]);
        let mut program = compile(&backend, &graph.finish(rows).unwrap(), limits).unwrap();
        let (mut step, mut output) = (Step::default(), Output::default());
        for row in 0..sequences {
            step.push_sequence::<&[u32]>(&[0], 0, &[], None);
            step.want(row, Sampling::GREEDY, &[], &[]);
        }
        step.read_output();
        let (values, before) =
            (Vec::from_iter((0..sequences * WIDTH).map(|at| at as f32)), backend.submission());
        program.run(&step).unwrap();
        if receives {
            program.resume(&step, &[&values]).unwrap();
        }
        program.wait(&mut output).unwrap();
        assert_eq!(output.values == values, receives);
        backend.submission().unwrap() - before.unwrap()
    };
    assert_eq!([submissions(1, true), submissions(16, true)], [submissions(1, false); 2]);
}

#[test]
fn validation_failures_and_panics_become_errors() {
    let backend = open("");
    let source = wgpu::ShaderSource::Wgsl("fn main( {".into());
    let invalid = wgpu::ShaderModuleDescriptor { label: None, source };
    let error = backend.guarded(|device| drop(device.create_shader_module(invalid))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Device);
    assert!(error.to_string().contains("gpu:0 cannot take a test: Validation Error"), "{error}");
    conformance::known_answer(&backend).unwrap();

    let error = backend.guarded(|_| panic!("a fault in the driver")).unwrap_err();
    assert!(error.to_string().contains("a fault in the driver"), "{error}");
    assert_eq!(conformance::known_answer(&backend).unwrap_err().kind(), ErrorKind::Device);
}

#[test]
fn buffers_of_another_plan_or_device_are_refused() {
    let (backend, graph) = (open(""), Design::SMALL.graph().unwrap());
    let plan = Plan::new(&graph, &[], limits(&graph, 1, 1, 128)).unwrap();
    let narrower = Design { hidden: 256, ..Design::SMALL }.graph().unwrap();
    let wrong = [
        load(&backend, &Plan::new(&narrower, &[], plan.limits().clone()).unwrap()),
        load(&backend, &Plan::new(&graph, &[], limits(&graph, 1, 1, 64)).unwrap()),
        load(&open(""), &plan),
    ];
    for bindings in wrong {
        let error = backend.compile(plan.clone(), bindings.unwrap()).err().unwrap();
        assert!(error.to_string().contains("another plan or device"), "{error}");
    }
}

/// A browser can only poll.
#[test]
fn steps_finish_by_polling_alone_and_compile_only_what_they_need() {
    let (backend, graph) = (open(""), Design::SMALL.graph().unwrap());
    let mut program = compile(&backend, &graph, limits(&graph, 64, 1, 64)).unwrap();
    assert_eq!(backend.compiled_kernels(), [""; 0]);
    for start in 0..STEPS_IN_FLIGHT {
        program.run(&step(&graph, start, 1, 1)).unwrap();
    }
    assert!(program.run(&step(&graph, STEPS_IN_FLIGHT, 1, 1)).is_err());
    for _ in 0..STEPS_IN_FLIGHT {
        while !program.is_ready().unwrap() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        let mut output = Output::default();
        program.wait(&mut output).unwrap();
        assert_eq!(output.tokens.len(), 1);
    }
    let kernels = backend.compiled_kernels();
    assert!(kernels.contains(&"matvec") && !kernels.iter().any(|kernel| kernel.starts_with("matmul")));
}
