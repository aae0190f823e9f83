//! Models that span a test device and the CPU, in every way that shares can be cut.

use std::sync::Arc;

use surefoot_core::reference::Reference;
use surefoot_core::split::{Hosted, Shares};
use surefoot_core::{Backend, Limits, PAGE_TOKENS};
use surefoot_engine::Split;
use surefoot_models::{Adapter, Adapters, Checkpoint};

use crate::fixture::{Fixture, TOKENS};
use crate::logits::{DEVICES, Model, assert_within};

const CARD: usize = 0;
const HOST: usize = 1;

/// A step of 13 tokens is computed by the CPU, and the whole prompt streams.
const STREAMS_FROM: usize = 14;

fn split(card: &Arc<dyn Backend>, model: &Model, shares: &Shares) -> Split {
    let host = Arc::clone(surefoot_devices::select(&"cpu".parse().unwrap(), Some(2)).unwrap().backend());
    let (tokens, pages) = (TOKENS.len(), vec![TOKENS.len().div_ceil(PAGE_TOKENS); model.0.windows().len()]);
    let limits = Limits::new(tokens, 1, tokens, tokens, pages).with_state_slots(1);
    Split::new(vec![Arc::clone(card), host], &model.0, shares.clone(), &limits).unwrap()
}

/// Runs the prompt whole, 13 tokens at a time and token by token, on each card that can take `shares`. The same split
/// runs all three, so the last finds the caches as the others left them.
fn check(label: &str, checkpoint: &Checkpoint, expected: &[f32], shares: &Shares) {
    let model = Model::of(checkpoint);
    for card in [Arc::new(Reference) as _].iter().chain(&*DEVICES) {
        if shares.hosted.is_some() && card.streaming().is_none() {
            continue;
        }
        let split = split(card, &model, shares);
        for chunk in [13, 1, TOKENS.len()] {
            let label = format!("{label}, {}+cpu, {chunk} tokens a step", card.describe().id);
            let logits = model.run(&split, chunk).unwrap_or_else(|error| panic!("{label}: {error}"));
            assert_within(&label, expected, &logits, model.bound());
        }
        let counts = split.expert_cache();
        let is_cached = shares.hosted.as_ref().is_some_and(|hosted| hosted.cached > 0);
        assert_eq!(counts.is_some_and(|it| it.hits > 0 && it.misses > 0), is_cached, "{label}: {counts:?}");
    }
}

fn hosting(layers: usize, first: usize, cached: usize) -> Shares {
    let hosted =
        Hosted { card: CARD, host: HOST, layers: first..layers, cached, streams_from: Some(STREAMS_FROM) };
    Shares { embedding: HOST, layers: vec![CARD; layers], head: CARD, hosted: Some(hosted) }
}

fn check_fixture(name: &'static str, shares: impl Fn(usize) -> Shares) {
    let checkpoint = Fixture(name).safetensors();
    check(name, &checkpoint, &Fixture(name).expected("logits"), &shares(checkpoint.spec().layers.len()));
}

#[test]
fn whole_layers_go_to_either_device() {
    for (name, ends) in [
        ("gemma3", CARD),
        ("gpt2", HOST),
        ("qwen3_5_moe", CARD),
        ("qwen4_exp", HOST),
        ("gemma4", CARD),
        ("inkling2_loop", CARD),
    ] {
        let layers = |count: usize| {
            Vec::from_iter((0..count).map(|layer| if layer < count / 2 { CARD } else { HOST }))
        };
        check_fixture(name, |count| Shares {
            embedding: ends,
            layers: layers(count),
            head: ends,
            hosted: None,
        });
    }
}

#[test]
fn dense_blocks_are_hosted() {
    for name in ["qwen3_5", "gemma3", "gpt2", "qwen4", "gemma4"] {
        check_fixture(name, |layers| hosting(layers, layers / 3, 0));
    }
}

#[test]
fn experts_are_hosted_with_a_cache_and_without() {
    for (name, cached) in [("qwen3_5_moe", 3), ("qwen3_5_moe", 0), ("qwen3_moe_mixed", 4), ("mixtral", 3)] {
        check_fixture(name, |layers| hosting(layers, 0, cached));
    }
}

#[test]
fn experts_with_biases_factors_and_passes_are_hosted() {
    for (name, cached) in
        [("gpt_oss", 3), ("gemma4_moe", 3), ("qwen4_moe", 3), ("lfm2_moe", 3), ("inkling2_loop", 0)]
    {
        check_fixture(name, |layers| hosting(layers, 0, cached));
    }
}

#[test]
fn block_formats_stream() {
    let checkpoint = Fixture("blocks").gguf();
    check(
        "blocks",
        &checkpoint,
        &Fixture("blocks").expected("logits"),
        &hosting(checkpoint.spec().layers.len(), 0, 0),
    );
}

#[test]
fn experts_whose_scales_were_stored_apart_are_hosted() {
    use crate::scaled::{FP8, with_scaled_nvfp4};

    check("fp8", &FP8.safetensors(), &FP8.expected("logits"), &hosting(2, 0, 2));
    let [stored, exact] = with_scaled_nvfp4().map(|file| file.open().unwrap());
    check("scaled nvfp4", &stored, &Model::of(&exact).reference(), &hosting(1, 0, 2));
}

/// The same adapted model whole on the reference is held to PEFT in `adapters`.
#[test]
fn adapters_follow_their_blocks() {
    for (name, cached) in [("qwen3_5", 0), ("qwen3_5_moe", 3)] {
        let base = Fixture(name).safetensors();
        let adapter = Adapter::open(format!("tests/models/adapter_fixtures/{name}").as_ref(), &base).unwrap();
        let checkpoint = base.with_adapters(Adapters::Always(adapter));
        let shares = hosting(checkpoint.spec().layers.len(), 0, cached);
        check(name, &checkpoint, &Model::of(&checkpoint).reference(), &shares);
    }
}
