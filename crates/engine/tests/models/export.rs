//! What `quantize` is given to write, against the GGUF files that llama.cpp was checked on.

use surefoot_core::Format;
use surefoot_models::Checkpoint;

use crate::editable::{GgufFile, Tensor};
use crate::fixture::{Fixture, MODELS, assert_refused};
use crate::logits::Model;

/// In F32, read in pieces that cut through heads.
pub fn exported(checkpoint: &Checkpoint) -> GgufFile {
    let export = checkpoint.export().unwrap();
    let mut piece = vec![];
    export.tensors.iter().fold(GgufFile::with_keys(&export.metadata), |file, tensor| {
        let mut bytes = vec![];
        for first in (0..tensor.rows()).step_by(21) {
            tensor.read(first..tensor.rows().min(first + 21), Format::F32, &mut piece).unwrap();
            bytes.extend(&piece);
        }
        file.add(&tensor.name, Tensor { shape: tensor.shape.clone(), code: Format::F32.ggml_type(), bytes })
    })
}

/// The fixture's own GGUF file, in the form that `quantize` writes.
fn converted(fixture: Fixture) -> GgufFile {
    let mut file = GgufFile::read(&fixture.gguf_path());
    if fixture.0 != "inkling2_loop" {
        return file.parted();
    }
    // llama.cpp reads its experts only when merged, needs no padding of its vocabulary, and takes a row for a vector.
    let rows = fixture.gguf().spec().vocabulary;
    for (name, tensor) in &mut file.tensors {
        if ["token_embd.weight", "output.weight"].contains(&name.as_str()) {
            tensor.bytes.truncate(tensor.bytes.len() / tensor.shape[0] * rows);
            tensor.shape[0] = rows;
        } else if name.ends_with("attn_res_query.weight") && tensor.shape.len() == 1 {
            tensor.shape.insert(0, 1);
        }
    }
    file
}

#[test]
fn tensors_have_the_names_and_the_order_that_llama_cpp_reads() {
    for fixture in MODELS.into_iter().chain(["llama", "llama_linear", "mistral", "qwen3"]).map(Fixture) {
        let mut theirs = converted(fixture);
        // The layer after the model's own is its prediction head.
        let head = format!("blk.{}.", fixture.gguf().spec().layers.len());
        theirs.tensors.retain(|name, _| !name.starts_with(&head));
        for source in [fixture.safetensors(), fixture.gguf()] {
            let ours = exported(&source);
            assert!(ours.tensors.keys().eq(theirs.tensors.keys()), "{fixture:?}");
            for ((name, ours), theirs) in ours.tensors.iter().zip(theirs.tensors.values()) {
                // The converter computes the gains that are stored less one, and decays, in the F16 of their source.
                let is_rounded = ["qwen3_5", "qwen4", "muse"].iter().any(|it| fixture.0.starts_with(it))
                    && (name.contains("norm") || name.ends_with("ssm_a"));
                let close =
                    |(a, b): (f32, f32)| (a - b).abs() <= if is_rounded { 5e-4 } else { 1e-5 } * b.abs();
                let equal =
                    ours.shape == theirs.shape && ours.values().into_iter().zip(theirs.values()).all(close);
                assert!(equal, "{name} of {fixture:?}");
            }
            assert_eq!(source.export().unwrap().warnings, []);
            Model::of(&ours.open().unwrap()).assert_gives(fixture.0, &fixture.expected("logits"));
        }
    }
}

#[test]
fn a_setting_that_llama_cpp_ignores_is_kept_with_a_warning() {
    for (name, config, logits, key) in [
        ("mistral", "window", "window", "llama.attention.sliding_window"),
        ("qwen2", "window", "window", "qwen2.attention.sliding_window"),
        ("phi3", "window", "window", "phi3.attention.sliding_window"),
        ("llama_yarn", "tuned", "tuned", "llama.rope.scaling.yarn_beta_fast"),
        ("qwen3_moe", "unnormalized", "unnormalized", "qwen3moe.expert_weights_norm"),
        ("gpt2", "erf", "erf", "gpt2.hidden_activation"),
        ("gemma3_multimodal", "config", "logits", "gemma3.attention.scale"),
    ] {
        let fixture = Fixture(name);
        let checkpoint = fixture.with_config(&fixture.json(config)).unwrap();
        let warnings = checkpoint.export().unwrap().warnings;
        assert!(warnings.iter().any(|warning| warning.why().ends_with(key)), "{warnings:?}");
        Model::of(&exported(&checkpoint).open().unwrap()).assert_gives(name, &fixture.expected(logits));
    }
}

#[test]
fn the_keys_of_experts_and_of_delta_net_are_the_converters() {
    for fixture in ["mixtral", "granitemoe", "qwen3_moe", "qwen3_5"].map(Fixture) {
        let (ours, theirs) = (exported(&fixture.safetensors()), GgufFile::read(&fixture.gguf_path()));
        let pieces =
            [".expert_", ".ssm.", ".recurrent_layers", ".full_attention_interval", ".rope.dimension_"];
        let keys =
            Vec::from_iter(theirs.keys.iter().filter(|(key, _)| pieces.iter().any(|it| key.contains(it))));
        assert!(keys.len() >= 3, "{fixture:?}");
        keys.into_iter().for_each(|(key, value)| assert_eq!(ours.keys.get(key), Some(value), "{key}"));
    }
}

#[test]
fn a_model_that_llama_cpp_could_not_run_is_not_written() {
    assert_refused(Fixture("qwen3_moe_mixed").safetensors().export(), &["layers differ", "safetensors"]);
}
