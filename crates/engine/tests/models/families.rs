//! Every family and kind of rope against transformers, and proof that each test can fail.

use std::fs;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use surefoot_core::{Activation, HeadOrder, NormKind, Pairing};
use surefoot_files::gguf::Gguf;
use surefoot_models::{
    Attention, Checkpoint, DeltaNet, Dense, Experts, FeedForward, Mixer, Norm, Rotary, Scaling, Spec,
};

use crate::editable::GgufFile;
use crate::fixture::{FOLDER, Fixture, TOKENS};
use crate::logits::{BLOCK_BOUND, Model, mean_kl};

/// Takes one thing out of a model.
type Removal = (&'static str, fn(&mut Spec));

fn attention(spec: &mut Spec, edit: fn(&mut Attention)) {
    spec.attention_mut().for_each(edit);
}

/// Edits the rope of the layers that see furthest.
fn rope(spec: &mut Spec, edit: fn(&mut Rotary)) {
    let old = spec.ropes()[0].clone();
    let mut new = old.clone();
    edit(Arc::make_mut(&mut new));
    let ropes = spec.attention_mut().flat_map(|attention| &mut attention.rope);
    ropes.filter(|rope| Arc::ptr_eq(rope, &old)).for_each(|rope| *rope = new.clone());
}

fn norms(spec: &mut Spec, edit: fn(&mut Norm)) {
    for norms in spec.layers.iter_mut().flat_map(|it| [&mut it.mixer_norms, &mut it.feed_forward_norms]) {
        edit(&mut norms.before);
    }
    edit(&mut spec.output_norm);
}

fn experts(spec: &mut Spec, edit: fn(&mut Experts)) {
    for layer in &mut spec.layers {
        if let FeedForward::Experts(experts) = &mut layer.feed_forward {
            edit(experts);
        }
    }
}

fn delta_nets(spec: &mut Spec, edit: fn(&mut DeltaNet)) {
    for layer in &mut spec.layers {
        if let Mixer::DeltaNet(net) = &mut layer.mixer {
            edit(net);
        }
    }
}

const PAIRING: Removal = ("the order of Q and K rows", |spec| {
    attention(spec, |it| {
        it.pairing = if it.pairing == Pairing::Halves { Pairing::Adjacent } else { Pairing::Halves }
    });
});
const ROPE_BASE: Removal = ("rope's base", |spec| rope(spec, |it| it.base = 1e4));
const SCALING: Removal = ("rope scaling", |spec| rope(spec, |it| it.scaling = Scaling::None));
const MAGNITUDE: Removal = ("rope's attention factor", |spec| rope(spec, |it| it.magnitude = 1.0));
const WINDOW_ROPE: Removal = ("the windowed layers' rope", |spec| {
    let rope = spec.ropes()[0].clone();
    spec.attention_mut().for_each(|it| it.rope = Some(rope.clone()));
});
const WINDOW: Removal = ("the window", |spec| attention(spec, |it| it.window = None));
const WINDOW_EDGE: Removal = ("the window's last position", |spec| {
    attention(spec, |it| it.window = it.window.map(|window| window - 1))
});
const QKV_BIAS: Removal = ("the QKV bias", |spec| attention(spec, |it| it.qkv_bias = false));
const OTHER_BIASES: Removal = ("the other biases", |spec| {
    attention(spec, |it| it.output_bias = false);
    for layer in &mut spec.layers {
        layer.feed_forward = FeedForward::Dense(Dense { bias: false, ..*layer.dense().unwrap() });
    }
});
const HEAD_NORMS: Removal = ("the head norms", |spec| attention(spec, |it| it.head_norm = None));
const POST_NORMS: Removal = ("the post norms", |spec| {
    spec.layers.iter_mut().for_each(|it| (it.mixer_norms.after, it.feed_forward_norms.after) = (None, None));
});
const EMBEDDING_SCALE: Removal = ("the embedding's scale", |spec| spec.embedding_scale = 1.0);
const RESIDUAL_SCALE: Removal = ("the residual scale", |spec| spec.residual_scale = 1.0);
const LOGIT_SCALE: Removal = ("the logits' scale", |spec| spec.logit_scale = 1.0);
const QUERY_SCALE: Removal =
    ("the attention's own scale", |spec| attention(spec, |it| it.scale = (it.head_dim as f32).powf(-0.5)));
const LAYER_NORM: Removal = ("LayerNorm's mean and bias", |spec| norms(spec, |it| it.kind = NormKind::Rms));
const EPSILON: Removal = ("epsilon", |spec| norms(spec, |it| it.epsilon = 0.0));
const LAST_EXPERT: Removal = ("the last chosen expert", |spec| experts(spec, |it| it.routing.chosen -= 1));
const CHOICE: Removal = ("the choice of experts", |spec| experts(spec, |it| it.routing.chosen = it.count));
const WEIGHING: Removal = ("the experts' weighing", |spec| experts(spec, |it| it.routing.normalized ^= true));
const EXPERT_FUNCTION: Removal =
    ("the experts' function", |spec| experts(spec, |it| it.activation = Activation::GeluErf));
const SHARED_EXPERT: Removal = ("the shared expert", |spec| experts(spec, |it| it.shared_width = None));
const ATTENTION_GATE: Removal = ("attention's gate", |spec| attention(spec, |it| it.gated = false));
const PARTIAL_ROPE: Removal = ("rope's share of a head", |spec| rope(spec, |it| it.dims *= 4));
const DELTA_EPSILON: Removal = ("DeltaNet's epsilon", |spec| delta_nets(spec, |it| it.norm.epsilon = 0.0));
const HEAD_ORDER: Removal = ("the order of value heads", |spec| {
    delta_nets(spec, |it| {
        it.order = if it.order == HeadOrder::Tiled { HeadOrder::Grouped } else { HeadOrder::Tiled }
    });
});

/// The model passes everywhere, and after any one removal it would fail even the loosest bound.
fn check(label: &str, checkpoint: &Checkpoint, expected: &[f32], removals: &[Removal]) {
    Model::of(checkpoint).assert_gives_everywhere(label, expected);
    for (name, remove) in removals {
        let mut spec = checkpoint.spec().clone();
        remove(&mut spec);
        assert_fails(label, name, &checkpoint.clone().with_spec(spec).unwrap(), expected);
    }
}

fn assert_fails(label: &str, removed: &str, checkpoint: &Checkpoint, expected: &[f32]) {
    let divergence = mean_kl(expected, &Model::of(checkpoint).reference());
    println!("{label}, without {removed}: mean KL {divergence:.1e}");
    assert!(divergence > BLOCK_BOUND, "{label} has a mean KL of only {divergence:.1e} without {removed}");
}

/// For mechanisms that no spec can leave out: the model fails with zeros in the tensors that have one of `parts`.
fn check_tensors(name: &'static str, parts: &[&str]) {
    let file = GgufFile::read(&Fixture(name).gguf_path()).parted();
    for part in parts {
        let checkpoint = file.clone().scaled(part, 0.0).open().unwrap();
        assert_fails(name, part, &checkpoint, &Fixture(name).expected("logits"));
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

#[test]
fn granite() {
    check_both("granite", &[EMBEDDING_SCALE, QUERY_SCALE, RESIDUAL_SCALE, LOGIT_SCALE, PAIRING, EPSILON]);
}

#[test]
fn mixtral() {
    check_both("mixtral", &[LAST_EXPERT, CHOICE, WEIGHING, EXPERT_FUNCTION, PAIRING]);
    check_variant("mixtral", "window", &[WINDOW]);
}

#[test]
fn granite_moe() {
    check_both(
        "granitemoe",
        &[LAST_EXPERT, EMBEDDING_SCALE, QUERY_SCALE, RESIDUAL_SCALE, LOGIT_SCALE, PAIRING],
    );
    check_tensors("granitemoe", &["ffn_gate_inp"]);
}

#[test]
fn qwen3_moe() {
    check_both("qwen3_moe", &[LAST_EXPERT, CHOICE, WEIGHING, HEAD_NORMS, PAIRING]);
    check_variant("qwen3_moe", "unnormalized", &[WEIGHING]);
}

#[test]
fn qwen3_moe_with_dense_layers() {
    let fixture = Fixture("qwen3_moe_mixed");
    let checkpoint = fixture.safetensors();
    let sparse = Vec::from_iter(checkpoint.spec().layers.iter().map(|layer| layer.experts().is_some()));
    assert_eq!(sparse, [false, true, false, false]);
    check(fixture.0, &checkpoint, &fixture.expected("logits"), &[LAST_EXPERT, WINDOW]);
}

#[test]
fn qwen3_5() {
    check_both("qwen3_5", &[HEAD_ORDER, DELTA_EPSILON, ATTENTION_GATE, PARTIAL_ROPE, HEAD_NORMS, PAIRING]);
    check_tensors("qwen3_5", &[".ssm_a", ".ssm_alpha", ".ssm_beta", ".ssm_dt"]);
}

#[test]
fn qwen3_5_moe() {
    check_both(
        "qwen3_5_moe",
        &[HEAD_ORDER, ATTENTION_GATE, PARTIAL_ROPE, LAST_EXPERT, WEIGHING, SHARED_EXPERT],
    );
    check_tensors("qwen3_5_moe", &["ffn_gate_inp_shexp"]);
    // It has a vision tower and a prediction head, which are left out knowingly.
    assert_eq!(Fixture("qwen3_5_moe").safetensors().warnings(), []);
}

/// A file that only Surefoot had read would prove nothing about other people's.
#[test]
fn the_gguf_files_are_those_that_llama_cpp_agreed_on() {
    let table = String::from_utf8(Fixture("").bytes("llama_cpp.tsv")).unwrap();
    let folders = fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap());
    let has_gguf = |name| !["gemma3_multimodal", "qwen3_moe_mixed"].map(Into::into).contains(&name);
    for folder in folders.filter(|entry| entry.path().is_dir() && has_gguf(entry.file_name())) {
        let name = &*folder.file_name().into_string().unwrap().leak();
        let file = Gguf::open(&Fixture(name).gguf_path()).unwrap();
        let bytes: Vec<_> = file.parts.iter().flat_map(|part| fs::read(part).unwrap()).collect();
        let digest = format!("{:x}", Sha256::digest(bytes));
        let recorded = |line: &str| line.starts_with(&format!("{name}\t")) && line.ends_with(&digest);
        assert!(table.lines().any(recorded), "{name} changed: run bench/llama_cpp_fixtures.py");
    }
}

/// Gemma 3's activations are this large. Every weight and the cache stay within F16's range.
#[test]
fn activations_past_the_range_of_f16_change_nothing() {
    let reopened = |file: &GgufFile, embedding_scale| {
        let checkpoint = file.open().unwrap();
        let mut spec = Spec { embedding_scale, ..checkpoint.spec().clone() };
        EPSILON.1(&mut spec);
        Model::of(&checkpoint.with_spec(spec).unwrap())
    };
    let file = GgufFile::read(&Fixture("llama_yarn").gguf_path());
    let expected = reopened(&file, 1.0).reference();
    // The residual stream and the down projection's input grow by 2^18, and the norms undo that.
    let powers = [("attn_v.", 6), ("attn_output.", 12), ("ffn_norm.", 6), ("ffn_gate.", -6), ("ffn_up.", 12)];
    let file = powers.into_iter().fold(file, |file, (part, power)| file.scaled(part, 2f32.powi(power)));
    reopened(&file, 2f32.powi(18)).assert_gives_everywhere("large activations", &expected);
}
