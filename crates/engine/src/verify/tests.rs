use surefoot_files::Location;

use super::*;

/// The difference between the reference and itself, with the weight `spoilt` set to `byte` throughout.
fn difference(spoilt: Option<(&str, u8)>) -> Option<Difference> {
    let checkpoint = Checkpoint::open(&Location::Folder("tests/models/fixtures/gpt2".into())).unwrap();
    let (reference, options) = (Reference, LoadOptions::default());
    let sizing = Sizing { context: Some(12), scored_rows: 12, ..Sizing::default() };
    let layout = Sizer { checkpoint: &checkpoint, sizing: &sizing, backend: &reference, free: None }
        .fit()
        .unwrap();
    let (graph, limits) = (&layout.graph, layout.plan.limits());
    let side = || Side::new(&reference, graph, &layout.weights, &options).unwrap();
    let mut device = side();
    if let Some((name, byte)) = spoilt {
        let (index, weight) = graph.weights().iter().enumerate().find(|(_, it)| it.name == name).unwrap();
        device.weights[index] = reference.create_weight(weight).unwrap();
        reference.upload(&device.weights[index], 0, &vec![byte; weight.bytes() as usize]).unwrap();
    }
    let prompt = &arbitrary_tokens(0, 12, graph.vocabulary());
    Comparison { device, reference: side(), graph, limits, prompt, report: &|_, _| () }.run().unwrap().difference
}

#[test]
fn the_op_that_is_at_fault_is_named() {
    assert_eq!(difference(None), None);
    for name in ["position_embd", "blk.0.attn_q", "blk.0.ffn_down", "blk.1.attn_k", "blk.1.ffn_up"] {
        // Zeros, and then NaN.
        for byte in [0, 0xff] {
            let op = difference(Some((name, byte))).unwrap().op;
            assert!(op.contains(name), "{name} was spoilt with {byte}, and {op} was blamed");
        }
    }
}
