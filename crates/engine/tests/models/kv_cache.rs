//! The 8-bit cache: what it does to whole models, to their memory, and to values that it cannot hold.

use surefoot_core::{
    Backend, Bindings, CacheFormat, Format, GraphBuilder, Index, Limits, Output, Plan, Sampling, Step,
};
use surefoot_engine::{LoadOptions, Sizing, Text};

use crate::fixture::{Fixture, TOKENS};
use crate::logits::{DEVICES, Model, QUANTIZED_CACHE_COST, assert_within, mean_kl};

#[test]
fn each_kind_of_family_stays_within_its_bound() {
    // Plain, with windows, with recurrent layers, with experts, with an indexer, and with shared caches.
    for name in ["llama", "gemma3", "qwen3_5", "qwen3_moe", "qwen4", "gemma4"] {
        let Model(graph, weights) = Model::of(&Fixture(name).safetensors());
        let model = Model(graph.with_cache_format(CacheFormat::Q8_0), weights);
        model.assert_gives_everywhere(
            &format!("{name} with an 8-bit cache"),
            &Fixture(name).expected("logits"),
        );
    }
}

#[test]
fn the_setting_halves_the_cache_and_rounds_what_it_holds() {
    let fixture = Fixture("qwen3");
    for device in DEVICES.iter().map(|device| device.describe().id) {
        let [(half_bytes, half), (bytes, logits)] = [CacheFormat::F16, CacheFormat::Q8_0].map(|kv_cache| {
            let sizing = Sizing { kv_cache, context: Some(TOKENS.len()), ..Sizing::default() };
            let options =
                LoadOptions { device: Some(device.clone()), sizing, text: Text::None, ..Default::default() };
            let model = surefoot_engine::load(fixture.folder().to_str().unwrap(), &options).unwrap();
            let mut logits = vec![];
            let keep = |rows: &[f32]| {
                logits.extend_from_slice(rows);
                Ok(())
            };
            model.engine.score(&TOKENS, 0, 50, keep).unwrap();
            (model.placement.footprint.cache, logits)
        });
        // 32 values and their scale take 34 bytes in place of 64, and a back end may pad either a little.
        assert!(
            (34..=36).contains(&((64 * bytes + half_bytes / 2) / half_bytes)),
            "{device}: {bytes} bytes, and {half_bytes} in F16"
        );
        assert_within(
            &format!("{device}, the 8-bit cache against F16"),
            &half,
            &logits,
            QUANTIZED_CACHE_COST,
        );
        assert!(mean_kl(&half, &logits) > 1e-5, "{device} has not rounded to 8 bits");
    }
}

/// The first result of attention over `tokens` equal values that start with `first`, which it should equal.
fn attended(backend: &dyn Backend, tokens: usize, first: f32) -> f32 {
    const WIDTH: usize = 64;
    let (mut g, mut rows) = (GraphBuilder::new(), [[0.5_f32; WIDTH]; 2]);
    rows[1][0] = first;
    let [plain, wild] = [(); 2].map(|()| {
        let weight = g.matrix("rows", Format::F32, 1, WIDTH).unwrap();
        g.embed(weight, Index::Token, 1.0).unwrap()
    });
    let mixed = g.attention([plain, plain, wild], WIDTH, None, 0.1).unwrap();
    let selected = g.select(mixed).unwrap();
    let graph = g.finish(selected).unwrap().with_cache_format(CacheFormat::Q8_0);
    let plan = Plan::for_backend(&graph, backend, Limits::new(tokens, 1, 1, tokens, vec![1])).unwrap();
    let weights = graph.weights().iter().zip(rows).map(|(info, row)| {
        let weight = backend.create_weight(info).unwrap();
        backend.upload(&weight, 0, row.map(f32::to_le_bytes).as_flattened()).unwrap();
        weight
    });
    let bindings = Bindings::for_plan(weights.collect(), &plan, backend).unwrap();
    let (mut program, mut step, mut output) =
        (plan.compile(backend, bindings).unwrap(), Step::default(), Output::default());
    step.push_sequence(&vec![0; tokens], 0, &[[0]], None);
    step.want(tokens - 1, Sampling::GREEDY, &[], &[]);
    step.read_output();
    program.run(&step).and_then(|()| program.wait(&mut output)).unwrap();
    output.values[0]
}

/// Logits that are not finite end a reply with an error. A wrong number would go unnoticed.
#[test]
fn a_value_that_cannot_be_held_never_becomes_a_wrong_number() {
    for (device, tokens) in DEVICES.iter().flat_map(|device| [(device, 1), (device, 40)]) {
        for value in [6e4, -1e5, 1e9, f32::NEG_INFINITY, f32::NAN] {
            let found = attended(device.as_ref(), tokens, value);
            let is_excused = !found.is_finite() && value != 6e4;
            let label = format!("{}, {tokens} tokens", device.describe().id);
            assert!(is_excused || (found / value - 1.0).abs() < 1e-2, "{label}: {value} became {found}");
        }
    }
}
