//! Gemma 4's last layers write no cache, so the rows of a prompt need not go through them.

use std::collections::BTreeSet;

use surefoot_core::{Limits, Op, Output, PAGE_TOKENS, Plan, Sampling, Step};

use crate::fixture::{Fixture, TOKENS};
use crate::logits::{DEVICES, Model};

#[test]
fn a_step_that_wants_no_rows_skips_them_and_leaves_the_same_cache() {
    let (model, expected) =
        (Model::of(&Fixture("gemma4").safetensors()), Fixture("gemma4").expected("logits"));
    let (last, pages) = (TOKENS.len() - 1, TOKENS.len().div_ceil(PAGE_TOKENS));
    let (expected, tables) =
        (&expected[expected.len() / TOKENS.len() * last..], vec![Vec::from_iter(0..pages as u32); 2]);
    for device in DEVICES.iter() {
        let limits = Limits::new(last, 1, 1, TOKENS.len(), vec![pages; tables.len()]);
        let plan = Plan::for_backend(&model.0, device.as_ref(), limits).unwrap().with_profile(true);
        let mut program = model.compile_plan(device.as_ref(), plan.clone()).unwrap();
        let mut run = |step: &Step| {
            let mut output = Output::default();
            program.run(step).and_then(|()| program.wait(&mut output)).unwrap();
            let attends = |&node: &usize| matches!(plan.graph().nodes()[node].op, Op::Attention(_));
            let layers: BTreeSet<_> = output.dispatches.iter().map(|it| it.node).filter(attends).collect();
            (layers.len(), output.values)
        };
        let mut step = Step::default();
        step.push_sequence(&TOKENS[..last], 0, &tables, None);
        assert_eq!(run(&step).0, 4);

        step.clear();
        step.push_sequence(&TOKENS[last..], last, &tables, None);
        step.want(0, Sampling::GREEDY, &[], &[]);
        step.read_output();
        let (layers, logits) = run(&step);
        let error = logits.iter().zip(expected).map(|(got, wanted)| (got - wanted).abs()).fold(0.0, f32::max);
        assert_eq!((layers, logits.len()), (6, expected.len()));
        assert!(error < 0.03, "{} is {error} off", device.describe().id);
    }
}
