//! Every family and kind of rope against transformers, and proof that each test can fail.

use surefoot_core::{NormKind, Pairing};
use surefoot_models::{Biases, Checkpoint, Scaling, Spec};

use crate::fixture::{Fixture, TOKENS};
use crate::logits::{BLOCK_BOUND, Model, mean_kl};

/// Takes one thing out of a model.
type Removal = (&'static str, fn(&mut Spec));

const PAIRING: Removal = ("the order of Q and K rows", |spec| {
    spec.pairing = if spec.pairing == Pairing::Halves { Pairing::Adjacent } else { Pairing::Halves };
});
const ROPE_BASE: Removal = ("rope's base", |spec| spec.rope.as_mut().unwrap().base = 1e4);
const SCALING: Removal = ("rope scaling", |spec| spec.rope.as_mut().unwrap().scaling = Scaling::None);
const MAGNITUDE: Removal = ("rope's attention factor", |spec| spec.rope.as_mut().unwrap().magnitude = 1.0);
const WINDOW_ROPE: Removal = ("the windowed layers' rope", |spec| spec.window_rope = None);
const WINDOW: Removal =
    ("the window", |spec| spec.windows.iter_mut().flatten().for_each(|window| *window = usize::MAX));
const WINDOW_EDGE: Removal =
    ("the window's last position", |spec| spec.windows.iter_mut().flatten().for_each(|window| *window -= 1));
const QKV_BIAS: Removal = ("the QKV bias", |spec| spec.biases.qkv = false);
const OTHER_BIASES: Removal =
    ("the other biases", |spec| spec.biases = Biases { qkv: true, ..Biases::default() });
const HEAD_NORMS: Removal = ("the head norms", |spec| spec.head_norms = false);
const POST_NORMS: Removal = ("the post norms", |spec| spec.post_norms = false);
const EMBEDDING_SCALE: Removal = ("the embedding's scale", |spec| spec.embedding_scale = 1.0);
const QUERY_SCALE: Removal =
    ("query_pre_attn_scalar", |spec| spec.attention_scale = (spec.head_dim as f32).powf(-0.5));
const LAYER_NORM: Removal = ("LayerNorm's mean and bias", |spec| spec.norm = NormKind::Rms);
const EPSILON: Removal = ("epsilon", |spec| spec.epsilon = 0.0);

/// The model passes everywhere, and after any one removal it would fail even the loosest bound.
fn check(label: &str, checkpoint: &Checkpoint, expected: &[f32], removals: &[Removal]) {
    Model::of(checkpoint).assert_gives_everywhere(label, expected);
    for (name, remove) in removals {
        let mut spec = checkpoint.spec().clone();
        remove(&mut spec);
        let divergence =
            mean_kl(expected, &Model::of(&checkpoint.clone().with_spec(spec).unwrap()).reference());
        println!("{label}, without {name}: mean KL {divergence:.1e}");
        assert!(divergence > BLOCK_BOUND, "{label} has a mean KL of only {divergence:.1e} without {name}");
    }
}

/// From safetensors, and from the GGUF file that llama.cpp was checked on.
fn check_both(name: &'static str, removals: &[Removal]) {
    let (fixture, expected) = (Fixture(name), Fixture(name).expected("logits"));
    check(&format!("{name}, safetensors"), &fixture.safetensors(), &expected, removals);
    check(&format!("{name}, GGUF"), &fixture.gguf(), &expected, removals);
}

fn check_variant(name: &'static str, variant: &str, removals: &[Removal]) {
    let fixture = Fixture(name);
    let checkpoint = fixture.with_config(&fixture.json(variant)).unwrap();
    check(&format!("{name}, {variant}"), &checkpoint, &fixture.expected(variant), removals);
}

#[test]
fn llama() {
    check_both("llama", &[PAIRING, ROPE_BASE, EPSILON]);
}

#[test]
fn llama_with_linear_rope_and_biases() {
    check_both("llama_linear", &[SCALING, QKV_BIAS, OTHER_BIASES]);
}

#[test]
fn llama_3() {
    check_both("llama_3", &[SCALING]);
}

#[test]
fn llama_with_yarn() {
    check_both("llama_yarn", &[SCALING, MAGNITUDE]);
    check_variant("llama_yarn", "tuned", &[SCALING, MAGNITUDE]);
    check_variant("llama_yarn", "magnitude", &[MAGNITUDE]);
}

#[test]
fn mistral() {
    check_both("mistral", &[PAIRING]);
    check_variant("mistral", "window", &[WINDOW, WINDOW_EDGE]);
}

#[test]
fn qwen2() {
    check_both("qwen2", &[QKV_BIAS, PAIRING]);
    check_variant("qwen2", "window", &[WINDOW]);
}

#[test]
fn qwen3() {
    check_both("qwen3", &[HEAD_NORMS]);
    check_variant("qwen3", "yarn", &[SCALING]);
}

#[test]
fn gemma3() {
    check_both(
        "gemma3",
        &[SCALING, WINDOW, WINDOW_EDGE, WINDOW_ROPE, HEAD_NORMS, POST_NORMS, EMBEDDING_SCALE],
    );
}

#[test]
fn gemma3_out_of_a_multimodal_checkpoint() {
    let fixture = Fixture("gemma3_multimodal");
    let checkpoint = fixture.safetensors();
    assert_eq!(checkpoint.warnings(), []);
    check(fixture.0, &checkpoint, &fixture.expected("logits"), &[SCALING, WINDOW, QUERY_SCALE]);
}

#[test]
fn phi3() {
    check_both("phi3", &[PAIRING]);
    check_variant("phi3", "window", &[WINDOW]);
}

#[test]
fn phi3_with_longrope() {
    check_both("phi3_longrope", &[SCALING, MAGNITUDE]);
    // Here the context is exactly the original one, the longest that takes the short factors.
    check_variant("phi3_longrope", "short", &[SCALING]);
    let checkpoint = Fixture("phi3_longrope").safetensors();
    assert_eq!((checkpoint.spec().default_context(), checkpoint.spec().context), (96, 256));
    assert!(TOKENS.len() > 96);
}

#[test]
fn gpt2() {
    check_both("gpt2", &[QKV_BIAS, OTHER_BIASES, LAYER_NORM]);
    check_variant("gpt2", "erf", &[]);
}
