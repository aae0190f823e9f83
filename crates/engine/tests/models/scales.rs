//! The residual scale and the logit scale, which graphs fold into other numbers.

use surefoot_models::{Checkpoint, Spec};

use crate::editable::GgufFile;
use crate::fixture::{Fixture, assert_refused};
use crate::logits::Model;

fn with_scales(
    checkpoint: Checkpoint,
    residual_scale: f32,
    logit_scale: f32,
) -> surefoot_core::Result<Checkpoint> {
    let spec = Spec { residual_scale, logit_scale, ..checkpoint.spec().clone() };
    checkpoint.with_spec(spec)
}

/// The last tensors of each block, and the output norm, are scaled by the inverses, which leaves the model as it was.
#[test]
fn they_are_exact_with_every_kind_of_norm_and_position() {
    for (name, last) in [
        ("llama_linear", ["attn_output.", "ffn_down."]),
        ("gpt2", ["attn_output.", "ffn_down."]),
        ("gemma3", ["post_attention_norm.", "post_ffw_norm."]),
    ] {
        let file = GgufFile::read(&Fixture(name).gguf_path()).scaled("output_norm.", 8.0);
        let file = last.into_iter().fold(file, |file, part| file.scaled(part, 5.0));
        let checkpoint = with_scales(file.open().unwrap(), 0.2, 0.125).unwrap();
        Model::of(&checkpoint).assert_gives(name, &Fixture(name).expected("logits"));
    }
}

#[test]
fn what_cannot_be_folded_is_refused() {
    let scaled = |residual, logit| with_scales(Fixture("mistral").safetensors(), residual, logit);
    assert_refused(scaled(-0.5, 1.0), &["residual scale is -0.5"]);
    assert_refused(scaled(1e-30, 1.0), &["1e-30", "exactly"]);
    assert_refused(scaled(1.0, f32::INFINITY), &["logits' scale is inf"]);
    assert_refused(scaled(0.5, 1.0).unwrap().build_layer(8, 0), &["one layer alone"]);
}
