//! config.json: both generations of it, as people save it, and what is refused.

use std::fs;

use serde_json::{Value, json};
use surefoot_core::ErrorKind;
use surefoot_models::families::parse_config;
use surefoot_models::{Scaling, Spec};

use crate::editable::GgufFile;
use crate::fixture::{FOLDER, Fixture, assert_refused, open};
use crate::logits::Model;

fn spec(config: Value) -> surefoot_core::Result<Spec> {
    parse_config(config.to_string().as_bytes()).map(|(_, spec)| spec)
}

#[test]
fn transformers_4_and_5_give_equal_logits() {
    let folders = fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().path());
    let folders: Vec<_> = folders.filter(|folder| folder.join("config.json").exists()).collect();
    assert_eq!(folders.len(), 30);
    for folder in folders {
        let fixture = Fixture(folder.file_name().unwrap().to_str().unwrap().to_owned().leak());
        let (old, new, copy) = (fixture.json("transformers4"), fixture.json("config"), fixture.copy());
        let is_of_5_alone = fixture.0.starts_with("gemma4");
        assert!(
            (is_of_5_alone || !old.to_string().contains("rope_parameters"))
                && !new.to_string().contains("rope_scaling")
        );
        fs::write(copy.path().join("config.json"), old.to_string()).unwrap();
        let [old, new] = [copy.path(), &folder].map(|path| Model::of(&open(path).unwrap()).reference());
        assert_eq!(old, new, "{fixture:?}");
    }
}

#[test]
fn a_byte_order_mark_and_windows_line_ends_change_nothing() {
    let (fixture, copy) = (Fixture("llama"), Fixture("llama").copy());
    for file in ["config.json", "model.safetensors.index.json"] {
        let text = String::from_utf8(fixture.bytes(file)).unwrap().replace('\n', "\r\n");
        fs::write(copy.path().join(file), format!("\u{feff}{text}")).unwrap();
    }
    assert_eq!(
        Model::of(&open(copy.path()).unwrap()).reference(),
        Model::of(&fixture.safetensors()).reference()
    );
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    for (name, settings, words) in [
        ("mistral", json!({"model_type": "jamba"}), &["\"jamba\"", "llama, mistral, qwen2"][..]),
        (
            "mistral",
            json!({"architectures": ["MistralForSequenceClassification"]}),
            &["SequenceClassification"],
        ),
        ("mistral", json!({"quantization_config": {"quant_method": "gptq"}}), &["gptq", "GGUF", ".quant("]),
        ("mistral", json!({"quantization_config": {"quant_method": "awq"}}), &["awq", "GGUF", ".quant("]),
        ("mistral", json!({"configuration_files": ["config.4.0.0.json"]}), &["config.4.0.0.json"]),
        (
            "gemma3_multimodal",
            json!({"text_config": {"quantization_config": {"quant_method": "hqq"}}}),
            &["hqq"],
        ),
        ("mistral", json!({"hidden_act": "relu2"}), &["hidden_act", "relu2", "silu"]),
        ("mistral", json!({"attention_bias": true}), &["attention_bias"]),
        ("mistral", json!({"is_causal": false}), &["is_causal"]),
        ("mistral", json!({"partial_rotary_factor": 0.5}), &["partial_rotary_factor"]),
        ("mistral", json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), &["dynamic", "yarn"]),
        ("qwen2", json!({"rope_parameters": {"mrope_section": [4, 6, 6]}}), &["mrope_section"]),
        ("qwen2", json!({"layer_types": ["full_attention", "linear_attention"]}), &["linear_attention"]),
        ("qwen3", json!({"mlp_bias": true}), &["mlp_bias"]),
        ("llama_3", json!({"sliding_window": 16}), &["sliding_window"]),
        ("llama_3", json!({"rope_interleaved": true}), &["rope_interleaved"]),
        ("gemma3", json!({"final_logit_softcapping": 30.0}), &["final_logit_softcapping"]),
        ("gemma3", json!({"attn_logit_softcapping": 50}), &["attn_logit_softcapping"]),
        ("gemma3", json!({"use_bidirectional_attention": true}), &["use_bidirectional_attention"]),
        ("gemma3", json!({"rope_parameters": {"rope_theta": 5}}), &["rope_parameters.rope_theta"]),
        ("gpt2", json!({"scale_attn_by_inverse_layer_idx": true}), &["scale_attn_by_inverse_layer_idx"]),
        ("gpt2", json!({"add_cross_attention": true}), &["add_cross_attention"]),
    ] {
        assert_refused(Fixture(name).with_settings(settings), words);
    }
}

#[test]
fn a_value_that_no_model_can_have_is_named() {
    for (settings, words) in [
        (json!({"hidden_size": "48"}), &["hidden_size", "\"48\""][..]),
        (json!({"hidden_size": -48}), &["hidden_size", "-48"]),
        (json!({"vocab_size": null}), &["no vocab_size"]),
        (json!({"num_attention_heads": 0}), &["query heads is 0"]),
        (json!({"num_key_value_heads": 2}), &["3 query heads", "2 key heads"]),
        (json!({"num_hidden_layers": 1u64 << 60}), &["layers", "limit is 1024"]),
        (json!({"head_dim": 31}), &["rope", "31"]),
        (json!({"sliding_window": 0}), &["window is 0"]),
        (json!({"rms_norm_eps": -1}), &["epsilon"]),
        (json!({"rope_theta": 0}), &["base"]),
        (json!({"rope_scaling": {"type": "linear"}}), &["no factor"]),
        (json!({"rope_scaling": {"type": "linear", "factor": 0}}), &["factor is 0"]),
        (json!({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}), &["[16]"]),
        (json!({"layer_types": ["full_attention"]}), &["1 layers of 2"]),
    ] {
        assert_refused(Fixture("mistral").with_settings(settings), words);
    }
}

/// Gemma 3's multimodal checkpoints give only the settings that differ from transformers' defaults.
#[test]
fn absent_keys_take_the_defaults_of_transformers() {
    let text = json!({"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024});
    let gemma = spec(json!({"model_type": "gemma3", "text_config": text})).unwrap();
    let (first, windows) = (gemma.attention().next().unwrap(), |spec: &Spec| {
        Vec::from_iter(spec.attention().map(|it| it.window))
    });
    assert_eq!((first.heads, first.kv_heads, first.head_dim, gemma.vocabulary), (8, 4, 256, 262_208));
    assert_eq!((gemma.context, first.scale, gemma.tied), (131_072, 0.0625, true));
    assert_eq!(windows(&gemma)[4..7], [Some(1024), None, Some(1024)]);
    assert_eq!(Vec::from_iter(gemma.ropes().iter().map(|rope| rope.base)), [1e6, 1e4]);

    assert_eq!(windows(&spec(json!({"model_type": "mistral"})).unwrap()), [Some(4096); 32]);
    let gpt2 = spec(json!({"model_type": "gpt2", "n_embd": 1200.0})).unwrap();
    assert_eq!(gpt2.layers[0].dense().unwrap().width, 4800);
}

#[test]
fn the_first_names_of_longrope_are_understood() {
    for name in ["su", "yarn"] {
        let rope = json!({"type": name, "short_factor": vec![1; 48], "long_factor": vec![2; 48]});
        let phi = spec(json!({"model_type": "phi3", "rope_scaling": rope})).unwrap();
        assert!(matches!(phi.ropes()[0].scaling, Scaling::Long { original: 4096, .. }));
    }
}

#[test]
fn yarn_lengthens_the_context_whether_or_not_the_files_say_so() {
    let (fixture, left) = (Fixture("llama_yarn"), json!({"max_position_embeddings": 64}));
    let mut newer = fixture.json("config");
    newer["max_position_embeddings"] = 64.into();
    let gguf = || GgufFile::read(&fixture.gguf_path()).set("llama.context_length", 64u32);
    for checkpoint in [
        fixture.with_settings(left),
        fixture.with_settings(json!({"max_position_embeddings": 64, "sliding_window": 64})),
        fixture.with_settings(
            json!({"max_position_embeddings": 64, "rope_scaling": {"type": "yarn", "factor": 4}}),
        ),
        fixture.with_config(&newer),
        gguf().open(),
        gguf().without("llama.rope.scaling.original_context_length").open(),
    ]
    .map(Result::unwrap)
    {
        assert_eq!((checkpoint.spec().default_context(), checkpoint.spec().longest_context()), (256, 256));
        Model::of(&checkpoint).assert_gives("YaRN", &fixture.expected("logits"));
    }
}

#[test]
fn linear_scaling_allows_a_longer_context_when_one_is_asked_for() {
    let fixture = Fixture("llama_linear");
    let factor = fixture.json("transformers4")["rope_scaling"]["factor"].as_f64().unwrap();
    let checkpoint = fixture.with_settings(json!({"max_position_embeddings": 100})).unwrap();
    let contexts = (checkpoint.spec().default_context(), checkpoint.spec().longest_context());
    assert_eq!(contexts, (100, (100.0 * factor) as usize));
    Model::of(&checkpoint).assert_gives("linear", &fixture.expected("logits"));
}

#[test]
fn a_context_longer_than_the_models_is_refused() {
    let checkpoint = Fixture("gpt2").safetensors();
    assert_eq!(checkpoint.build(160, None).unwrap().0.positions(), 160);
    for context in [0, 161] {
        assert_eq!(checkpoint.build(context, None).unwrap_err().kind(), ErrorKind::Usage);
    }
}
