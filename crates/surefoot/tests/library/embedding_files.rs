//! Embedding models from memory, and files that must be followed or refused.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};
use surefoot::{EmbedOptions, Embedder, ErrorKind, Reranker};

use crate::embedding::{assert_near, cutting, expected, path, texts};

pub type Files = BTreeMap<String, Vec<u8>>;

pub fn files(model: &str) -> Files {
    let (mut files, mut paths) = (Files::new(), vec![path(model)]);
    while let Some(next) = paths.pop() {
        if next.is_dir() {
            paths.extend(fs::read_dir(next).unwrap().map(|entry| entry.unwrap().path()));
        } else {
            let name = next.strip_prefix(path(model)).unwrap().to_str().unwrap().replace('\\', "/");
            files.insert(name, fs::read(next).unwrap());
        }
    }
    files
}

/// The model with one value of one file changed. `key` is a key or an index, or several with slashes.
fn edited(model: &str, file: &str, key: &str, value: Value) -> Files {
    with_value(files(model), file, key, value)
}

pub fn with_value(mut files: Files, file: &str, key: &str, value: Value) -> Files {
    let mut json: Value = serde_json::from_slice(&files[file]).unwrap();
    *key.split('/').fold(&mut json, |json, key| match key.parse::<usize>() {
        Ok(index) => &mut json[index],
        Err(_) => &mut json[key],
    }) = value;
    files.insert(file.to_owned(), json.to_string().into());
    files
}

fn load(files: Files) -> surefoot::Result<Embedder> {
    Embedder::from_files(files).device("cpu").load()
}

#[test]
fn models_load_from_bytes() {
    for name in ["bert_dense", "qwen3_last"] {
        let vectors = load(files(name)).unwrap().embed(&texts(), &cutting()).unwrap();
        assert_near(vectors.iter(), &expected::<Vec<_>>(name, "vectors"), name);
    }
    let gguf = load([("any".to_owned(), fs::read(path("bert_mean.gguf")).unwrap())].into()).unwrap();
    let wanted: Vec<_> = expected("bert_mean", "vectors");
    assert_near(gguf.embed(&texts()[..1], &cutting()).unwrap().iter(), &wanted[..1], "GGUF");
}

/// A folder that holds `files`.
pub fn folder(files: &Files) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    }
    folder
}

/// A model with an adapter beside its weights; the adapter with the model's settings alone; and the rows that
/// sentence-transformers gives. See `make_adapter_forms.py`.
pub fn adapted(form: &str, pointer: &str) -> ([Files; 2], Vec<Vec<f32>>) {
    let all: Value = serde_json::from_str(include_str!("fixtures/adapter_forms/expected.json")).unwrap();
    let (known, adapter) = (all.pointer(pointer).unwrap(), format!("../adapter_forms/{form}"));
    let base = known["base"].as_str().unwrap();
    let mut beside = files(base);
    beside.extend(edited(&adapter, "adapter_config.json", "base_model_name_or_path", json!(path(base))));
    let mut alone = beside.clone();
    alone.retain(|name, _| {
        !["config.json", "model.safetensors"].contains(&&**name) && !name.starts_with("token")
    });
    ([beside, alone], serde_json::from_value(known["rows"].clone()).unwrap())
}

#[test]
fn an_adapter_is_applied_beside_the_weights_or_alone() {
    for form in ["bert", "bert_whole", "qwen3"] {
        let ([beside, alone], wanted) = adapted(form, &format!("/embedders/{form}"));
        let on_disk = |files| Embedder::builder(folder(files).path()).device("cpu").load();
        for (model, notices) in [(on_disk(&beside), 1), (on_disk(&alone), 0), (load(beside.clone()), 1)] {
            let model = model.unwrap();
            assert_eq!(model.warnings().len(), notices);
            assert_near(model.embed(&texts(), &cutting()).unwrap().iter(), &wanted, form);
        }
    }
}

#[test]
fn an_adapter_brings_the_head_of_a_cross_encoder() {
    let (layouts, wanted) = adapted("reranker", "/reranker");
    for mut files in layouts {
        files.retain(|name, _| !["modules.json", "sentence_bert_config.json"].contains(&&**name));
        let model = Reranker::builder(folder(&files).path()).device("cpu").load().unwrap();
        let ranked = model.rerank("Where is the cat?", &texts(), &cutting()).unwrap();
        assert_eq!(ranked.len(), wanted.len());
        for found in ranked.iter() {
            assert!((found.logit() - wanted[found.index()][0]).abs() < 5e-3, "{found:?}");
        }
    }
}

#[test]
fn another_models_adapter_is_refused() {
    let mut mixed = files("bert_mean");
    mixed.extend(files("../adapter_forms/qwen3"));
    assert!(load(mixed).unwrap_err().to_string().contains("no place for"));
}

#[test]
fn older_names_and_harmless_arguments_are_followed_beside_a_stale_index() {
    let arguments = json!({"trust_remote_code": true});
    let mut files = edited("bert_mean", "sentence_bert_config.json", "tokenizer_args", arguments);
    let settings = files.remove("sentence_bert_config.json").unwrap();
    files.insert("sentence_distilbert_config.json".into(), settings);
    files
        .insert("model.safetensors.index.json".into(), r#"{"weight_map": {"a": "gone.safetensors"}}"#.into());
    let model = Embedder::builder(folder(&files).path()).device("cpu").load().unwrap();
    let vectors = model.embed(&texts(), &cutting()).unwrap();
    assert_near(vectors.iter(), &expected::<Vec<_>>("bert_mean", "vectors"), "older names");
}

#[test]
fn the_length_limit_is_that_of_sentence_transformers_within_the_positions() {
    let limit = |value| load(edited("bert_mean", "sentence_bert_config.json", "max_seq_length", value));
    assert_eq!(
        [json!(60), json!(null), json!(500)].map(|value| limit(value).unwrap().max_tokens()),
        [60, 48, 64]
    );
    let error = Embedder::builder(path("bert_mean")).device("cpu").max_tokens(65).load().unwrap_err();
    assert!(error.kind() == ErrorKind::Usage && error.to_string().contains("positions for 64"), "{error}");
}

#[test]
fn a_model_without_modules_is_pooled_with_a_warning() {
    let mut plain = files("bert_mean");
    plain.remove("modules.json");
    let model = load(plain).unwrap();
    assert!(model.warnings()[0].to_string().contains("the mean of its tokens"));
    let vectors = model.embed(&texts(), &cutting().normalize(true)).unwrap();
    assert_near(vectors.iter(), &expected::<Vec<_>>("bert_mean", "vectors"), "no modules");
}

#[test]
fn a_text_with_no_tokens_keeps_its_place() {
    let model = load(edited("qwen3_last", "tokenizer.json", "post_processor", json!(null))).unwrap();
    let vectors = model.embed(&["", "a", ""], &EmbedOptions::new()).unwrap();
    assert_eq!(vectors.iter().map(|vector| vector == [0.0; 32]).collect::<Vec<_>>(), [true, false, true]);
}

#[test]
fn what_cannot_be_followed_is_refused_by_name() {
    let (pooling, dense) = ("1_Pooling/config.json", "2_Dense/config.json");
    for (model, file, key, value, words) in [
        ("bert_mean", "modules.json", "2/type", json!("sentence_transformers.models.LSTM"), "models.LSTM"),
        ("bert_mean", "modules.json", "1/type", json!("mine.Pooling"), "mine.Pooling"),
        ("bert_mean", "modules.json", "1/path", json!("../1_Pooling"), "../1_Pooling"),
        ("bert_mean", "modules.json", "1/path", json!("elsewhere"), "no elsewhere/config.json"),
        ("bert_mean", pooling, "pooling_mode_cls_token", json!(true), "cls and mean"),
        (
            "bert_mean",
            "config.json",
            "position_embedding_type",
            json!("relative_key"),
            "position_embedding_type",
        ),
        ("bert_mean", "config.json", "is_decoder", json!(true), "is_decoder"),
        ("bert_mean", "config.json", "model_type", json!("albert"), "\"albert\" model"),
        ("bert_mean", "config.json", "num_hidden_layers", json!(3), "encoder.layer.2"),
        ("bert_mean", "config.json", "num_attention_heads", json!(0), "heads is 0"),
        ("roberta_max", "config.json", "pad_token_id", json!(1e30), "positions is 0"),
        ("bert_dense", pooling, "pooling_mode", json!("weightedmean"), "weightedmean"),
        ("bert_dense", dense, "activation_function", json!("torch.nn.Mish"), "Mish"),
        ("bert_dense", dense, "use_residual", json!(true), "use_residual"),
        ("bert_dense", dense, "out_features", json!(0), "[0, 32] is expected"),
        ("bert_dense", "sentence_bert_config.json", "query_length", json!(8), "query_length"),
        (
            "xlm_prompts",
            "config_sentence_transformers.json",
            "default_prompt_name",
            json!("x"),
            "default prompt",
        ),
        (
            "bert_dense",
            "sentence_bert_config.json",
            "model_args/variant",
            json!("fp16"),
            "model_args.variant",
        ),
        ("bert_dense", "sentence_bert_config.json", "tokenizer_name_or_path", json!("a"), "tokenizer_name"),
        (
            "bert_dense",
            "sentence_bert_config.json",
            "transformer_task",
            json!("fill-mask"),
            "transformer_task",
        ),
        ("bert_dense", "config_sentence_transformers.json", "model_type", json!("ColBERT"), "ColBERT"),
        ("bert_mean", "config.json", "configuration_files", json!(["config.4.json"]), "config.4.json"),
        ("bert_mean", "config.json", "transformers_weights", json!("a.safetensors"), "no a.safetensors"),
        ("qwen3_last", pooling, "pooling_mode", json!("mean"), "last token"),
        ("qwen3_last", "config.json", "is_causal", json!(false), "is_causal"),
    ] {
        let error = load(edited(model, file, key, value)).unwrap_err();
        assert!(error.kind() == ErrorKind::Model && error.to_string().contains(words), "{key}: {error}");
    }
}

#[test]
fn missing_and_cut_files_and_the_wrong_kind_of_model_are_errors() {
    for file in ["config.json", "tokenizer.json", "model.safetensors", "2_Dense/model.safetensors"] {
        let (mut lacking, mut cut) = (files("bert_dense"), files("bert_dense"));
        lacking.remove(file);
        cut.get_mut(file).unwrap().truncate(200);
        for error in [lacking, cut].map(|files| load(files).unwrap_err()) {
            assert!(error.kind() == ErrorKind::Model && error.to_string().contains(file), "{error}");
        }
    }
    assert!(load(files("bert_rerank")).unwrap_err().to_string().contains("it is a cross-encoder"));
    let error = Reranker::from_files(files("bert_mean")).device("cpu").load().unwrap_err();
    assert!(error.to_string().contains("no head that scores"), "{error}");
}

#[test]
fn a_result_that_is_not_finite_is_an_error() {
    let mut files = files("bert_dense");
    let weights = files.get_mut("3_Dense/model.safetensors").unwrap();
    weights.splice(weights.len() - 4.., f32::INFINITY.to_le_bytes());
    assert_eq!(load(files).unwrap().embed(&["a"], &cutting()).unwrap_err().kind(), ErrorKind::NotFinite);
}
