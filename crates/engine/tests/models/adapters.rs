//! Adapters that hold more than updates of linear layers, against PEFT. See `make_adapter_forms.py`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};
use surefoot_core::{Backend, Result};
use surefoot_files::ADAPTER_FILES;
use surefoot_models::{Adapter, Adapters, Checkpoint, Spec};
use tempfile::TempDir;

use crate::editable::{GgufFile, SafetensorsFile};
use crate::export::exported;
use crate::fixture::{Fixture, TOKENS, assert_refused, open};
use crate::logits::{DEVICES, Model};

const FORMS: &str = "../surefoot/tests/library/fixtures/adapter_forms";
/// Those of hybrids and of mixtures of experts. See `make_adapters.py`.
const OF_NEWER_FAMILIES: &str = "tests/models/adapter_fixtures";
const MISTRAL: Fixture = Fixture("mistral");

/// A prompt, and the logits after each of its tokens.
struct Expected(Vec<u32>, Vec<f32>);

fn forms() -> serde_json::Map<String, Value> {
    let all: Value =
        serde_json::from_slice(&fs::read(Path::new(FORMS).join("expected.json")).unwrap()).unwrap();
    all["decoders"].as_object().unwrap().clone()
}

fn folder(form: &str) -> PathBuf {
    Path::new(FORMS).join(form)
}

fn base(form: &str) -> Fixture {
    Fixture(forms()[form]["base"].as_str().unwrap().to_owned().leak())
}

impl Expected {
    fn of(form: &str) -> Self {
        let bytes = fs::read(folder(form).join("logits.f32")).unwrap();
        let tokens = serde_json::from_value(forms()[form]["tokens"].clone()).unwrap();
        Self(tokens, bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
    }

    fn of_base(base: Fixture) -> Self {
        Self(TOKENS[..9].to_vec(), base.expected("logits")[..9 * 67].to_vec())
    }
}

#[track_caller]
fn assert_gives(label: &str, checkpoint: &Checkpoint, sequences: &[(Option<u32>, Expected)]) {
    assert_gives_on(&[], label, checkpoint, sequences);
}

/// Runs all the sequences in one step, each with the adapter that it names, on the reference and `devices`.
#[track_caller]
fn assert_gives_on(
    devices: &[Arc<dyn Backend>],
    label: &str,
    checkpoint: &Checkpoint,
    sequences: &[(Option<u32>, Expected)],
) {
    let prompts: Vec<_> = sequences.iter().map(|(adapter, it)| (*adapter, &it.0[..])).collect();
    // The reference comes first. Devices round activations, and these logits have a spread of about 3.
    let bounds = [0.05].into_iter().chain(std::iter::repeat(0.25));
    for ((device, logits), bound) in Model::of(checkpoint).together(&prompts, devices).into_iter().zip(bounds)
    {
        let mut rows = logits.chunks(checkpoint.spec().vocabulary);
        for (adapter, Expected(tokens, expected)) in sequences {
            for wanted in expected.chunks(expected.len() / tokens.len()) {
                let (own, absent) = rows.next().unwrap().split_at(wanted.len());
                let error = own.iter().zip(wanted).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
                assert!(error < bound, "{label}, adapter {adapter:?}, {device}: a logit is off by {error}");
                assert!(absent.iter().all(|&logit| logit < -1e4), "{label}, {device}: {absent:?}");
            }
        }
    }
}

fn adapted(checkpoint: Checkpoint, folder: &Path) -> Result<Checkpoint> {
    let adapter = Adapter::open(folder, &checkpoint)?;
    Ok(checkpoint.with_adapters(Adapters::Always(adapter)))
}

fn copy_adapter(form: &str, to: &Path) {
    ADAPTER_FILES.iter().for_each(|file| _ = fs::copy(folder(form).join(file), to.join(file)).unwrap());
}

/// The adapter with these settings replaced, and without these tensors.
fn edited(form: &str, settings: Value, lacking: &[&str]) -> Result<Checkpoint> {
    let copy = TempDir::new().unwrap();
    let [weights, config] = ADAPTER_FILES.map(|file| fs::read(folder(form).join(file)).unwrap());
    let mut config: Value = serde_json::from_slice(&config).unwrap();
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let without = |file: SafetensorsFile, name| file.without(&format!("base_model.model.{name}"));
    let weights = lacking.iter().fold(SafetensorsFile::parse(&weights), without);
    fs::write(copy.path().join(ADAPTER_FILES[0]), weights.bytes()).unwrap();
    fs::write(copy.path().join(ADAPTER_FILES[1]), config.to_string()).unwrap();
    adapted(base(form).safetensors(), copy.path())
}

#[test]
fn every_form_gives_pefts_logits_on_either_kind_of_file() {
    assert_eq!(forms().len(), 14);
    for form in forms().keys() {
        for checkpoint in [base(form).safetensors(), base(form).gguf()] {
            assert_gives(form, &adapted(checkpoint, &folder(form)).unwrap(), &[(None, Expected::of(form))]);
        }
    }
}

#[test]
fn so_does_each_in_one_step_with_the_others_and_the_base_model() {
    for name in ["mistral", "qwen3", "gemma3", "gpt2", "phi3"] {
        let own: Vec<_> = forms().keys().filter(|form| base(form).0 == name).cloned().collect();
        // One graph goes to the devices, since a software driver takes half a minute to compile each.
        let devices = if name == "qwen3" { &DEVICES[..] } else { &[] };
        for (checkpoint, devices) in [(Fixture(name).safetensors(), devices), (Fixture(name).gguf(), &[])] {
            let choices = own.iter().map(|form| Adapter::open(&folder(form), &checkpoint).unwrap()).collect();
            let mut sequences: Vec<_> =
                (0..).map(Some).zip(own.iter().map(|form| Expected::of(form))).collect();
            sequences.insert(1, (None, Expected::of_base(Fixture(name))));
            assert_gives_on(devices, name, &checkpoint.with_adapters(Adapters::Choices(choices)), &sequences);
        }
    }
}

#[test]
fn an_adapter_beside_the_weights_is_applied_with_a_notice() {
    for form in forms().keys() {
        let copy = base(form).copy();
        copy_adapter(form, copy.path());
        let merged = open(copy.path()).unwrap();
        assert!(merged.warnings()[0].what().contains("adapter"));
        assert_gives(form, &merged, &[(None, Expected::of(form))]);
        assert_gives(form, &merged.with_adapters(Adapters::None), &[(None, Expected::of(form))]);
    }
}

#[test]
fn another_adapter_takes_the_place_of_the_models_own() {
    let copy = MISTRAL.copy();
    copy_adapter("both", copy.path());
    let model = open(copy.path()).unwrap();
    for (form, given) in [("both", copy.path()), ("layers", &folder("layers"))] {
        assert_gives(form, &adapted(model.clone(), given).unwrap(), &[(None, Expected::of(form))]);
    }
    let choices = Adapters::Choices(vec![Adapter::open(&folder("grown"), &model).unwrap()]);
    let sequences = [(None, Expected::of("both")), (Some(0), Expected::of("grown"))];
    assert_gives("choices", &model.with_adapters(choices), &sequences);
}

/// The adapter `layers` has an output norm of its own, into which that scale must be folded too.
#[test]
fn the_logit_scale_applies_with_every_adapter() {
    let halved =
        |Expected(tokens, logits)| Expected(tokens, logits.iter().map(|logit| logit / 2.0).collect());
    let model = MISTRAL.safetensors();
    let model = model.clone().with_spec(Spec { logit_scale: 0.5, ..model.spec().clone() }).unwrap();
    for form in ["layers", "both"] {
        assert_gives(
            form,
            &adapted(model.clone(), &folder(form)).unwrap(),
            &[(None, halved(Expected::of(form)))],
        );
        let choices = Adapters::Choices(vec![Adapter::open(&folder(form), &model).unwrap()]);
        let sequences = [(None, halved(Expected::of_base(MISTRAL))), (Some(0), halved(Expected::of(form)))];
        assert_gives(form, &model.clone().with_adapters(choices), &sequences);
    }
}

#[test]
fn a_tie_that_holds_keeps_one_matrix() {
    let forms = ["kept_tied", "new_tokens", "tied_head", "tied_embedding"];
    let is_tied = |form| adapted(base(form).safetensors(), &folder(form)).unwrap().spec().tied;
    assert_eq!(forms.map(is_tied), [true, true, false, false]);
}

#[test]
fn a_saved_matrix_that_has_not_changed_is_not_held_twice() {
    let folder = folder("../adapters/llama_3_head");
    assert!(!Adapter::open(&folder, &Fixture("llama_3").safetensors()).unwrap().replaces_weights());
}

#[test]
fn matrices_that_the_configuration_does_not_target_are_left_out_as_in_peft() {
    let second = ['A', 'B'].map(|factor| format!("model.layers.1.self_attn.v_proj.lora_{factor}.weight"));
    let one_layer = json!({"layers_to_transform": [0]});
    let lacking = edited("layers", one_layer.clone(), &[&second[0], &second[1]]).unwrap();
    for settings in [one_layer, json!({"exclude_modules": ["1.self_attn.v_proj"]})] {
        let narrowed = edited("layers", settings, &[]).unwrap();
        assert!(narrowed.warnings()[0].why().contains("layers.1.self_attn.v_proj"));
        assert_eq!(Model::of(&narrowed).reference(), Model::of(&lacking).reference());
    }
}

#[test]
fn an_adapter_that_leaves_a_weight_unknown_is_refused_by_name() {
    let tokens = |tokens: Value| json!({ "trainable_token_indices": tokens });
    for (form, settings, lacking, words) in [
        ("layers", json!({}), &["model.norm.weight"][..], &["modules_to_save", "model.norm"][..]),
        ("grown", json!({}), &["lm_head.weight"], &["token 67", "lm_head"]),
        ("new_tokens", tokens(json!([69, 1, 67])), &[], &["token 68"]),
        ("new_tokens", tokens(json!([1, 2])), &[], &["[2, 32] is expected"]),
        ("new_tokens", tokens(json!([1, 2, u64::MAX])), &[], &["vocabulary"]),
        ("new_tokens", tokens(json!("all")), &[], &["trainable_token_indices"]),
    ] {
        assert_refused(edited(form, settings, lacking), words);
    }
    assert_refused(
        adapted(Fixture("qwen3").safetensors(), &folder("grown")),
        &["is expected", "\"mistral\""],
    );
}

#[test]
fn half_an_adapter_beside_the_weights_is_named() {
    let copy = MISTRAL.copy();
    copy_adapter("both", copy.path());
    fs::rename(copy.path().join(ADAPTER_FILES[0]), copy.path().join("adapter_model.bin")).unwrap();
    assert_refused(open(copy.path()), &["adapter_model.bin", "pickle"]);
    fs::remove_file(copy.path().join("adapter_model.bin")).unwrap();
    assert_refused(open(copy.path()), &[ADAPTER_FILES[0]]);
}

#[test]
fn the_dense_matrices_of_hybrids_and_of_mixtures_take_adapters() {
    for (name, base) in [
        ("mixtral", "mixtral"),
        ("qwen3_5", "qwen3_5"),
        ("qwen3_5_whole", "qwen3_5"),
        ("qwen3_5_moe", "qwen3_5_moe"),
        ("qwen4", "qwen4"),
        ("gemma4", "gemma4"),
        ("lfm2", "lfm2"),
        ("inkling2_loop", "inkling2_loop"),
    ] {
        let (folder, base) = (Path::new(OF_NEWER_FAMILIES).join(name), Fixture(base));
        let logits = fs::read(folder.join("logits.f32")).unwrap();
        let expected = || {
            Expected(
                TOKENS[..12].to_vec(),
                logits.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            )
        };
        // GGUF cannot hold a Qwen4 without experts, and only the older families' files may fuse Q, K and V.
        let has_gguf = name != "qwen4";
        let mut checkpoints = vec![base.safetensors()];
        checkpoints.extend(has_gguf.then(|| base.gguf()));
        if name == "mixtral" || name.starts_with("qwen3_5") {
            checkpoints.push(GgufFile::read(&base.gguf_path()).parted().with_fused_qkv().open().unwrap());
        }
        for checkpoint in checkpoints {
            let always = adapted(checkpoint.clone(), &folder).unwrap();
            assert_gives(name, &always, &[(None, expected())]);
            if has_gguf {
                assert_gives(name, &exported(&always).open().unwrap(), &[(None, expected())]);
            }

            let choices = Adapters::Choices(vec![Adapter::open(&folder, &checkpoint).unwrap()]);
            let chooser = checkpoint.with_adapters(choices);
            if name == "qwen3_5_whole" {
                let error = chooser.build(12, None).unwrap_err().to_string();
                assert!(error.contains("norm within a DeltaNet layer"), "{error}");
            } else {
                assert_gives(name, &chooser, &[(Some(0), expected()), (None, Expected::of_base(base))]);
            }
        }
    }
}

#[test]
fn an_adapter_of_experts_or_of_a_router_is_refused_by_name() {
    let of_experts = Path::new(OF_NEWER_FAMILIES).join("qwen3_moe_experts");
    assert_refused(
        adapted(Fixture("qwen3_moe").safetensors(), &of_experts),
        &["target_parameters", "merge_and_unload"],
    );

    // Under transformers 4 each expert's matrices, and the router, were modules that PEFT could adapt.
    for module in ["block_sparse_moe.experts.0.w1", "block_sparse_moe.gate", "mlp.gate"] {
        let (copy, source) = (TempDir::new().unwrap(), Path::new(OF_NEWER_FAMILIES).join("mixtral"));
        let name = |module| format!("base_model.model.model.layers.0.{module}.lora_A.weight");
        let weights = SafetensorsFile::parse(&fs::read(source.join(ADAPTER_FILES[0])).unwrap());
        let weights = weights.copy(&name("self_attn.k_proj"), &name(module));
        fs::write(copy.path().join(ADAPTER_FILES[0]), weights.bytes()).unwrap();
        fs::copy(source.join(ADAPTER_FILES[1]), copy.path().join(ADAPTER_FILES[1])).unwrap();
        assert_refused(
            adapted(Fixture("mixtral").gguf(), copy.path()),
            &[module, "adapters of experts", "merge_and_unload"],
        );
    }
}
