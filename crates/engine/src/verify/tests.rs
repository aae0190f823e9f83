//! The reference stands in for a device, with faults that are put into its weights.

use surefoot_core::{Ability, Bindings, CacheInfo, DeviceInfo, Fusion, Program, StateInfo, WeightInfo};
use surefoot_files::Location;

use super::*;
use crate::bench::choices::upload_floats;

const TOKENS: usize = 12;

/// What a comparison of `device` with the reference finds, after `change` has had the weights of the two.
fn findings(model: &str, device: &dyn Backend, change: impl Fn(&Graph, [&mut Vec<Buffer>; 2])) -> Findings {
    let location = Location::Folder(format!("tests/models/fixtures/{model}").into());
    let (checkpoint, options) = (Checkpoint::open(&location).unwrap(), LoadOptions::default());
    let sizing = Sizing { context: Some(TOKENS), scored_rows: TOKENS, ..Sizing::default() };
    let layout = Sizer::on(&checkpoint, &sizing, &Reference, None).fit().unwrap();
    let (graph, limits) = (&layout.graph, layout.plan.limits());
    let side = |backend| Side::new(backend, graph, &layout.weights, &options).unwrap();
    let (mut device, mut reference) = (side(device), side(&Reference));
    change(graph, [&mut device.weights, &mut reference.weights]);
    let prompt = &arbitrary_tokens(0, TOKENS, graph.vocabulary());
    Comparison { device, reference, graph, limits, prompt, report: &|_, _| () }.run().unwrap()
}

fn find<'a>(graph: &'a Graph, name: &str) -> (usize, &'a WeightInfo) {
    graph.weights().iter().enumerate().find(|(_, weight)| weight.name == name).expect(name)
}

fn filled(weight: &WeightInfo, byte: u8) -> Buffer {
    let buffer = Reference.create_weight(weight).unwrap();
    Reference.upload(&buffer, 0, &vec![byte; weight.bytes() as usize]).unwrap();
    buffer
}

/// With zeros in the weight `name`, and then NaN, the op that is blamed has `words`.
fn assert_blamed(model: &str, name: &str, words: &str) {
    for byte in [0, 0xff] {
        let found = findings(model, &Reference, |graph, [device, _]| {
            let (index, weight) = find(graph, name);
            device[index] = filled(weight, byte);
        });
        let op = found.difference.map(|difference| difference.op).unwrap_or_default();
        assert!(op.contains(words), "{name} was spoilt with {byte}, and {op:?} was blamed");
    }
}

#[test]
fn the_op_that_is_at_fault_is_named() {
    for model in
        ["gpt2", "qwen3_5_moe", "qwen4_moe", "gemma4", "gemma4_moe", "gpt_oss", "lfm2_moe", "inkling2_loop"]
    {
        let found = findings(model, &Reference, |_, _| ());
        assert_eq!((found.difference, found.with_same_experts), (None, None));
    }
    for name in ["position_embd", "blk.0.attn_q", "blk.0.ffn_down", "blk.1.attn_k", "blk.1.ffn_up"] {
        assert_blamed("gpt2", name, name);
    }
}

#[test]
fn a_fault_in_a_recurrent_layer_or_a_mixture_is_named() {
    for model in ["qwen3_5", "qwen3_5_moe"] {
        assert_blamed(model, "blk.0.ssm_conv1d", "delta net");
    }
    for name in ["blk.0.ffn_down_exps", "blk.2.ffn_up_exps", "blk.1.ffn_gate_inp", "blk.2.ffn_gate_inp"] {
        assert_blamed("qwen3_5_moe", name, &format!("{name} "));
    }
}

#[test]
fn so_is_one_among_streams_passes_and_other_routers() {
    for (model, name) in [
        ("qwen4_moe", "blk.1.hc_ffn_up"),
        ("qwen4_moe", "blk.1.ffn_gate_inp"),
        ("gemma4", "blk.4.inp_gate"),
        ("gemma4_moe", "blk.0.ffn_gate_inp"),
        ("gpt_oss", "blk.1.ffn_down_exps"),
        ("lfm2_moe", "blk.1.ffn_gate_inp"),
        ("inkling2_loop", "blk.3.attn_output"),
    ] {
        assert_blamed(model, name, name);
    }
}

#[test]
fn a_near_tie_is_no_fault() {
    let found = findings("qwen3_5_moe", &Reference, |graph, sides| {
        let (index, router) = find(graph, "blk.0.ffn_gate_inp");
        // All experts but the first score the same on the reference, and on the device to within rounding.
        for (weights, step) in sides.into_iter().zip([1e-4, 0.0]) {
            let value = |at: usize| match (at / router.cols, (at % router.cols) as f32) {
                (0, column) => 0.3 * column.cos(),
                (row, column) => 0.3 * column.sin() * (1.0 + step * row as f32),
            };
            let values: Vec<_> = (0..router.rows * router.cols).map(value).collect();
            weights[index] = upload_floats(&Reference, router, &values).unwrap();
        }
    });
    assert!(found.divergences.iter().all(|&divergence| divergence > 7e-3), "{:?}", found.divergences);
    assert!(found.with_same_experts.unwrap().iter().all(|&divergence| divergence < 1e-6));
    assert_eq!(found.difference, None);
}

/// The reference, but for a wrong result wherever a device could run the second layer's mixture as one kernel.
struct FaultyMixture;

impl Backend for FaultyMixture {
    fn describe(&self) -> DeviceInfo {
        Reference.describe()
    }

    fn abilities(&self) -> &[Ability] {
        Reference.abilities()
    }

    fn check(&self, graph: &Graph) -> Result<()> {
        Reference.check(graph)
    }

    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
        Reference.create_weight(info)
    }

    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
        Reference.upload(weight, first_row, bytes)
    }

    fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer> {
        Reference.create_cache(info, pages)
    }

    fn create_state(&self, info: &StateInfo, slots: usize) -> Result<Buffer> {
        Reference.create_state(info, slots)
    }

    fn compile(&self, plan: Plan, mut bindings: Bindings) -> Result<Box<dyn Program>> {
        let fused = Plan::new(plan.graph(), &[Fusion::Mixture], plan.limits().clone())?;
        let (index, down) = find(plan.graph(), "blk.1.ffn_down_exps");
        let reads_it = |op: &Op| matches!(op, Op::Mixture(mixture) if mixture.stack.down.index() == index);
        if fused.graph().nodes().iter().any(|node| reads_it(&node.op)) {
            bindings.weights[index] = filled(down, 0);
        }
        Reference.compile(plan, bindings)
    }
}

#[test]
fn a_fault_that_only_a_fused_mixture_has_does_not_pass_for_a_near_tie() {
    let found = findings("qwen3_5_moe", &FaultyMixture, |_, _| ());
    assert!(found.with_same_experts.unwrap().iter().all(|&divergence| divergence < 1e-6));
    assert!(found.difference.unwrap().op.contains("blk.1.ffn_down_exps"));
}
