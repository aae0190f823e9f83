//! What happens when a driver misbehaves. `.ci/opencl` tests the kernels, on a real one.

use surefoot_core::{
    Activation, AttentionExtras, Backend, Bindings, DeltaTables, DeviceKind, ErrorKind, ExpertStack, Format,
    Graph, GraphBuilder, HeadOrder, Index, Limits, Norm, NormKind, Output, Plan, Program, Projection, Result,
    Role, Routing, Sampling, StateInfo, StateSlots, Step, WeightInfo,
};

use crate::device::{Device, OpenClBackend};
use crate::driver::fake::{API, STATE, State};
use crate::driver::key;
use crate::enumerate;

fn open(settings: &str) -> Result<OpenClBackend> {
    Device::open(Some(&API), 0, "opencl:0", settings).map(OpenClBackend)
}

/// A Llama layer's first half, on top of a tied embedding.
fn plan() -> Result<Plan> {
    let mut g = GraphBuilder::new();
    let (weight, gain) = (g.matrix("embedding", Format::Q8_0, 64, 64)?, g.table("gain", 1, 64)?);
    let x = g.embed(weight, Index::Token, 1.0)?;
    let x = g.norm(x, Norm { kind: NormKind::Rms, gain, bias: None, epsilon: 1e-5 })?;
    let x = g.linear(x, Projection { weight, bias: None })?;
    let x = g.attention([x; 3], 32, None, 1.0)?;
    let logits = g.select(x)?;
    let limits = Limits::new(4, 1, 4, 64, vec![1]);
    Ok(Plan::new(&g.finish_sampling(logits)?, &surefoot_core::Fusion::ALL, limits)?.with_profile(true))
}

/// Attention with an 8-bit cache, whose input has been to the host and back.
fn in_two_legs() -> Result<Plan> {
    let mut g = GraphBuilder::new();
    let weight = g.matrix("embedding", Format::F32, 8, 52)?;
    let x = g.embed(weight, Index::Token, 1.0)?;
    let x = g.exchange(&[x], &[g.shape(x)])[0];
    let x = g.attention([x; 3], 26, None, 1.0)?;
    let logits = g.select(x)?;
    let graph = g.finish_sampling(logits)?.with_cache_format(surefoot_core::CacheFormat::Q8_0);
    Ok(Plan::new(&graph, &[], Limits::new(4, 1, 4, 128, vec![2]))?.with_profile(true))
}

/// Gated DeltaNet, gated attention and `experts` experts of 32×64, of which two are chosen.
fn hybrid_graph(state: StateInfo, experts: usize) -> Result<Graph> {
    let (mut g, heads) = (GraphBuilder::new(), state.value_heads);
    let mut input = |width| {
        let weight = g.matrix("embedding", Format::F32, 8, width)?;
        g.embed(weight, Index::Token, 1.0)
    };
    let (inputs, scores) =
        ([input(state.channels())?, input(64)?, input(heads)?, input(heads)?], input(experts)?);
    let norm =
        Norm { kind: NormKind::Rms, gain: g.table("gain", 1, state.value_dim)?, bias: None, epsilon: 1e-5 };
    let (taps, decay) = (g.table("taps", state.taps, state.channels())?, g.table("decay", 1, heads)?);
    let x = g.delta_net(inputs, state, DeltaTables::new(taps, decay, decay, norm), HeadOrder::Tiled)?;
    let x = g.gated_attention([x; 3], Some(x), 32, None, 1.0)?;
    let choices = g.route(scores, Routing::new(2, true))?;
    let up = g.matrix("up", Format::F32, 32 * experts, 64)?;
    let down = g.matrix("down", Format::F32, 64 * experts, 32)?;
    let x = g.experts(x, choices, ExpertStack::new(experts, [up, up, down], Activation::Silu), None)?;
    let logits = g.select(x)?;
    g.finish_sampling(logits)
}

/// Each of its two value heads takes 16 kB a slot, and an expert 8 kB of each stack.
fn hybrid(tokens: usize, slots: usize, experts: usize) -> Result<Plan> {
    let limits = Limits::new(tokens, 1, 1, 128, vec![2]).with_state_slots(slots);
    Ok(Plan::new(&hybrid_graph(StateInfo::new([1, 128], [2, 32], 4), experts)?, &[], limits)?
        .with_profile(true))
}

/// A convolution, and attention to 4 groups of 4 positions that an indexer chooses.
fn indexed() -> Result<Plan> {
    let mut g = GraphBuilder::new();
    let (weight, taps) = (g.matrix("embedding", Format::F32, 8, 32)?, g.table("taps", 3, 32)?);
    let x = g.embed(weight, Index::Token, 1.0)?;
    let x = g.convolution(x, taps, 2, None)?;
    let extras = AttentionExtras { selection: Some(g.indexer([x; 2], 4, 4)?), ..Default::default() };
    let x = g.attention_with([x; 3], extras, 32, None, 1.0)?;
    let logits = g.select(x)?;
    let limits = Limits::new(100, 1, 1, 128, vec![2]).with_state_slots(1);
    Ok(Plan::new(&g.finish_sampling(logits)?, &[], limits)?.with_profile(true))
}

fn bindings(backend: &OpenClBackend, plan: &Plan) -> Result<Bindings> {
    let mut weights = vec![];
    for info in plan.graph().weights() {
        let weight = backend.create_weight(info)?;
        backend.upload(&weight, 0, &vec![0; info.bytes() as usize])?;
        weights.push(weight);
    }
    Bindings::for_plan(weights, plan, backend)
}

fn compile(backend: &OpenClBackend, plan: &Plan) -> Result<Box<dyn Program>> {
    backend.compile(plan.clone(), bindings(backend, plan)?)
}

fn load(backend: &OpenClBackend) -> Result<Box<dyn Program>> {
    compile(backend, &plan()?)
}

/// Runs the first `tokens` of a sequence.
fn start(program: &mut dyn Program, plan: &Plan, tokens: usize) -> Result<Output> {
    let (mut step, mut output) = (Step::default(), Output::default());
    step.push_sequence(&vec![1; tokens], 0, &[[0, 1]], None);
    if !plan.graph().states().is_empty() {
        step.set_slots(StateSlots { read: 0, write: 0 });
    }
    step.want(0, Sampling::GREEDY, &[], &[]);
    step.read_output();
    program.run(&step)?;
    for leg in 1..plan.legs() {
        let mut values = vec![vec![]; plan.leg(leg).received.len()];
        program.sent(&step, &mut values)?;
        program.resume(&step, &values.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
    }
    program.is_ready()?;
    program.wait(&mut output).map(|()| output)
}

fn decode(program: &mut dyn Program) -> Result<Output> {
    start(program, &plan()?, 1)
}

/// The kernels that a step of `tokens` launches for the op `name`.
fn launches(settings: &str, plan: &Plan, tokens: usize, name: &str) -> String {
    let output = start(compile(&open(settings).unwrap(), plan).unwrap().as_mut(), plan, tokens).unwrap();
    let of_op = output.dispatches.iter().filter(|it| plan.graph().nodes()[it.node].op.name() == name);
    of_op.map(|it| it.kernel.as_str()).collect::<Vec<_>>().join(" ")
}

fn answer(answers: &[(u32, &[u8])]) {
    STATE.set(State {
        answers: answers.iter().map(|&(key, bytes)| (key, bytes.to_vec())).collect(),
        ..State::default()
    });
}

#[test]
fn a_fault_in_any_call_is_an_error_and_leaks_nothing() {
    fail_each_call(&plan().unwrap());
}

#[test]
fn so_is_a_fault_with_experts_and_a_recurrent_state() {
    fail_each_call(&hybrid(1, 1, 2).unwrap());
}

#[test]
fn so_is_a_fault_in_an_exchange() {
    fail_each_call(&in_two_legs().unwrap());
}

#[test]
fn a_profile_has_every_leg() {
    let of = |op| launches("", &in_two_legs().unwrap(), 1, op);
    assert_eq!([of("embed"), of("attention")], ["embed", "cache_write attention_decode"]);
}

fn fail_each_call(plan: &Plan) {
    // Gives the number of calls before anything is dropped.
    let session = || -> Result<usize> {
        let mut program = compile(&open("")?, plan)?;
        start(program.as_mut(), plan, 1)?;
        Ok(STATE.with_borrow(|state| state.calls))
    };
    let calls = session().unwrap();
    for from in 0..calls + 40 {
        for status in [-5, -4, -9999, 0] {
            STATE.set(State { fails: Some((from, status)), ..State::default() });
            match session() {
                // The last call before the end is a release, whose failure harms nobody.
                Ok(_) => assert!(status == 0 || from + 1 >= calls, "call {from} of {calls} failed unnoticed"),
                Err(error) => {
                    let kinds = [ErrorKind::Device, ErrorKind::OutOfMemory];
                    assert!(kinds.contains(&error.kind()), "call {from}: {error}");
                    assert!(
                        status == 0 || error.to_string().contains(&format!("failed with {status}")),
                        "{error}"
                    );
                }
            }
            assert_eq!(STATE.with_borrow(|state| state.objects.len()), 0, "after call {from} failed");
        }
    }
}

#[test]
fn a_program_that_has_failed_stays_failed() {
    let mut program = load(&open("").unwrap()).unwrap();
    decode(program.as_mut()).unwrap();
    STATE.with_borrow_mut(|state| state.fails = Some((state.calls + 4, -5)));
    let error = decode(program.as_mut()).unwrap_err();
    assert_eq!((error.kind(), error.problem().what()), (ErrorKind::Device, "opencl:0 cannot run a step"));
    STATE.with_borrow_mut(|state| state.fails = None);
    assert_eq!(decode(program.as_mut()).unwrap_err(), error);
}

#[test]
fn a_profile_names_each_launch_and_its_node() {
    let output = decode(load(&open("").unwrap()).unwrap().as_mut()).unwrap();
    let launches: Vec<_> = output.dispatches.iter().map(|it| format!("{} {}", it.node, it.kernel)).collect();
    let expected =
        "0 embed, 1 matvec_normed, 2 cache_write, 2 attention_decode, 3 pool, 4 sample_rank, 4 sample_draw";
    assert_eq!(launches.join(", "), expected);
}

#[test]
fn the_footprint_is_what_is_held_until_it_is_dropped() {
    for plan in [plan(), hybrid(100, 3, 16), hybrid(1, 200, 2), in_two_legs(), indexed()].map(Result::unwrap)
    {
        let backend = open("").unwrap();
        let program = compile(&backend, &plan).unwrap();
        assert_eq!(backend.peak_bytes(), Some(backend.footprint(&plan).total()));
        drop(program);
        assert_eq!(backend.held_bytes(), Some(0));
    }
}

#[test]
fn the_pairs_for_each_expert_choose_the_kernel() {
    let plan = hybrid(100, 1, 16).unwrap();
    for (tokens, expected) in [
        ([1, 8], "matvec matvec expert_sum"),
        ([9, 64], "expert_sort matvec_batched matvec_batched expert_sum"),
        ([65, 100], "expert_sort matmul matmul expert_sum"),
    ] {
        assert_eq!(tokens.map(|tokens| launches("", &plan, tokens, "experts")), [expected; 2]);
    }
}

#[test]
fn an_indexer_scores_only_past_its_budget_and_a_batch_of_rows_at_a_time() {
    let of = |tokens| {
        ["indexer", "attention"].map(|op| launches("indexed_rows=50", &indexed().unwrap(), tokens, op))
    };
    assert_eq!(of(19), ["index_write index_choose", "cache_write attention_prefill"]);
    assert_eq!(of(20), ["index_write index_score index_choose", "cache_write attention_decode"]);
    assert_eq!(of(51)[0], "index_write index_score index_choose index_score index_choose");
}

#[test]
fn a_stack_or_a_state_larger_than_a_buffer_is_split() {
    let launches = |slots, name| launches("buffer_bytes=300000", &hybrid(1, slots, 40).unwrap(), 1, name);
    assert_eq!(launches(9, "experts"), "matvec matvec matvec matvec expert_sum");
    assert_eq!(launches(9, "delta net"), "delta_convolve delta_rule norm gate");
    assert_eq!(launches(10, "delta net"), "delta_convolve delta_rule delta_rule norm gate");

    let error = compile(&open("buffer_bytes=300000").unwrap(), &hybrid(1, 19, 2).unwrap()).err().unwrap();
    let refusal = (ErrorKind::OutOfMemory, "opencl:0 cannot hold the recurrent state");
    assert_eq!((error.kind(), error.problem().what()), refusal);
}

#[test]
fn sizes_past_the_kernels_are_refused_by_name() {
    let check = |key_dim, taps, experts| {
        let graph = hybrid_graph(StateInfo::new([1, key_dim], [2, 32], taps), experts).unwrap();
        open("").unwrap().check(&graph)
    };
    check(128, 4, 1024).unwrap();
    for (checked, op, limit) in [
        (check(129, 4, 8), "delta net", "key heads of up to 128"),
        (check(128, 5, 8), "delta net", "up to 4 taps"),
        (check(128, 4, 1025), "route", "up to 1024 experts"),
    ] {
        let error = checked.unwrap_err();
        assert!(error.problem().what().contains(op) && error.problem().why().contains(limit), "{error}");
    }
}

#[test]
fn a_state_of_another_device_or_size_is_refused() {
    let (backend, other, plan) = (open("").unwrap(), open("").unwrap(), hybrid(1, 2, 2).unwrap());
    let (info, shorter) = (plan.graph().states()[0], StateInfo::new([1, 64], [2, 32], 4));
    for (maker, info, slots) in
        [(&other, info, 2), (&backend, shorter, 2), (&backend, info, 1), (&backend, info, 3)]
    {
        let mut bindings = bindings(&backend, &plan).unwrap();
        bindings.states = vec![maker.create_state(&info, slots).unwrap()];
        assert_eq!(backend.compile(plan.clone(), bindings).err().unwrap().kind(), ErrorKind::Internal);
    }
}

#[test]
fn memory_is_never_overcommitted() {
    let backend = open("").unwrap();
    let weight = |role, mebibytes: usize| {
        let info = WeightInfo::new("w", role, Format::F32, [256 * mebibytes, 1024]);
        backend.create_weight(&info)
    };
    // The device has 16 MiB, in buffers of up to 4.
    let _split = weight(Role::Matrix, 10).unwrap();
    for (role, why) in
        [(Role::Table, "one buffer of 7 MB, and the limit is 4 MB"), (Role::Matrix, "2 MB of 17 MB is left")]
    {
        let error = weight(role, 7).unwrap_err();
        assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains(why), "{error}");
    }
    weight(Role::Matrix, 6).unwrap();
}

#[test]
fn buffers_of_another_device_or_plan_are_refused() {
    let (backend, other, plan) = (open("").unwrap(), open("").unwrap(), plan().unwrap());
    let mut swapped = bindings(&backend, &plan).unwrap();
    swapped.weights.reverse();
    for bindings in [bindings(&other, &plan).unwrap(), swapped, Bindings::default()] {
        assert_eq!(backend.compile(plan.clone(), bindings).err().unwrap().kind(), ErrorKind::Internal);
    }
}

#[test]
fn a_compiler_that_fails_is_quoted() {
    STATE.with_borrow_mut(|state| state.compiler_fails = true);
    let error = load(&open("").unwrap()).err().unwrap().to_string();
    assert!(error.contains("CL_BUILD_PROGRAM_FAILURE") && error.contains("error: no such type"), "{error}");
}

#[test]
fn a_device_that_falls_short_is_listed_and_refused() {
    let cases: [(u32, &[u8], &str); 5] = [
        (key::OPENCL_C_VERSION, b"OpenCL C 1.1 Mesa", "it has OpenCL C 1.1 Mesa, and 1.2 is needed"),
        (key::MAX_WORK_GROUP_SIZE, &[64], "hold 64 threads"),
        (key::LOCAL_MEM_SIZE, &[0, 64], "16 kB of local memory"),
        (key::COMPILER_AVAILABLE, &[0], "no compiler"),
        (key::NAME, &[b'x'; 2 << 20], "clGetDeviceInfo gave no valid result"),
    ];
    for (key, bytes, why) in cases {
        answer(&[(key, bytes)]);
        let problem = enumerate::list(&API).unwrap().remove(0).0.problem.unwrap();
        assert!(problem.why().contains(why), "{problem}");
        assert_eq!(open("").err().unwrap().problem(), &problem);
    }
    answer(&[]);
    for (api, why) in [(None, "no OpenCL library"), (Some(&API), "are 0 to 0")] {
        let error = Device::open(api, 1, "opencl:1", "").err().unwrap();
        assert!(error.kind() == ErrorKind::Device && error.to_string().contains(why), "{error}");
    }
}

#[test]
fn extensions_give_the_address_and_the_free_memory() {
    let device = || enumerate::list(&API).unwrap().remove(0).0;
    let plain = device();
    assert_eq!(
        (plain.name.as_str(), plain.kind, plain.pci, plain.free),
        ("Fake GPU", DeviceKind::Discrete, None, None)
    );
    let address = bytemuck::bytes_of(&[1u32, 0x3b, 2, 1]);
    answer(&[(key::EXTENSIONS, b"cl_khr_pci_bus_info"), (key::PCI_BUS_INFO_KHR, address), (key::TYPE, &[2])]);
    assert_eq!((device().pci.unwrap().as_str(), device().kind), ("0001:3b:02.1", DeviceKind::Software));
    let topology = [&[1][..], &[0; 20], &[0xc1, 0, 0]].concat();
    answer(&[
        (key::EXTENSIONS, b"cl_khr_fp64 cl_amd_device_attribute_query"),
        (key::TOPOLOGY_AMD, &topology),
        (key::GLOBAL_FREE_MEMORY_AMD, &[255; 8]),
    ]);
    // This driver claims more free memory than it has.
    assert_eq!((device().pci.unwrap().as_str(), device().free), ("0000:c1:00.0", Some(16 << 20)));
    assert_eq!(open("").unwrap().memory().unwrap().free, 16 << 20);
}

#[test]
fn tuning_is_applied_or_refused() {
    assert_eq!(open(" step_tokens=77, slices=8,").unwrap().step_tokens(), 77);
    for bad in ["slice=8", "slices", "slices=0", "slices=-1", "buffer_bytes=99999999"] {
        assert_eq!(open(bad).err().unwrap().kind(), ErrorKind::Usage, "{bad}");
    }
}
