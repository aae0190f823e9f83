//! The newer families of encoders and rerankers, against what sentence-transformers gives for the same tiny models.

use std::sync::LazyLock;

use serde_json::{Value, json};
use surefoot::{EmbedOptions, Embedder, ErrorKind, Reranker, Task};

use crate::embedding::{assert_near, cutting, devices, distance, texts};
use crate::embedding_files::{Files, files, folder, with_value};

/// See `make_encoder_fixtures.py`.
pub static EXPECTED: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("fixtures/encoders/expected.json")).unwrap());

pub const EMBEDDERS: [&str; 7] =
    ["mpnet", "distilbert", "modernbert", "nomic", "nomic_original", "gemma", "qwen3_chat"];
pub const RERANKERS: [&str; 8] = [
    "mpnet_rerank",
    "distilbert_rerank",
    "modernbert_rerank",
    "modernbert_biased_rerank",
    "modules_rerank",
    "qwen3_original_rerank",
    "qwen3_rerank",
    "qwen3_classifier_rerank",
];

const QUERY: &str = "Where is the cat?";
const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const BOUND: f32 = 5e-3;

/// A model's own files, and those that it shares with its base.
pub fn whole(name: &str) -> Files {
    let mut all = EXPECTED[name]["base"].as_str().map(whole).unwrap_or_default();
    all.extend(files(&format!("../encoders/{name}")));
    all
}

pub fn wanted(name: &str, key: &str) -> Vec<Vec<f32>> {
    serde_json::from_value(EXPECTED[name][key].clone()).unwrap()
}

pub fn wanted_ranks(name: &str, key: &str) -> Vec<f32> {
    serde_json::from_value(EXPECTED[name][key].clone()).unwrap()
}

/// The logits and the scores, in the order of the texts.
pub fn ranks(model: &Reranker, texts: &[&str], options: &EmbedOptions) -> [Vec<f32>; 2] {
    let mut ranking = model.rerank(QUERY, texts, options).unwrap();
    ranking.sort_by_key(|ranked| ranked.index());
    [ranking.iter().map(|it| it.logit()).collect(), ranking.iter().map(|it| it.score()).collect()]
}

pub fn largest_error(got: &[f32], wanted: &[f32]) -> f32 {
    assert_eq!(got.len(), wanted.len());
    got.iter().zip(wanted).map(|(got, wanted)| (got - wanted).abs()).fold(0.0, f32::max)
}

#[track_caller]
pub fn assert_embeds(model: &Embedder, name: &str, what: &str) {
    assert_eq!(model.max_tokens(), EXPECTED[name]["max_tokens"], "{what}");
    assert_near(model.embed(&texts(), &cutting()).unwrap().iter(), &wanted(name, "vectors"), what);
    if !EXPECTED[name]["queries"].is_null() {
        let queries = model.embed(&texts(), &cutting().input_type("query")).unwrap();
        assert_near(queries.iter(), &wanted(name, "queries"), what);
    }
}

#[track_caller]
pub fn assert_ranks(model: &Reranker, name: &str, what: &str) {
    let [logits, scores] = ranks(model, &texts(), &cutting());
    let mut results = vec![("logits", logits), ("scores", scores)];
    if !EXPECTED[name]["instructed"].is_null() {
        let options = cutting().instruction(EXPECTED["instruction"].as_str().unwrap());
        results.push(("instructed", ranks(model, &texts(), &options)[0].clone()));
    }
    for (key, got) in results {
        assert!(largest_error(&got, &wanted_ranks(name, key)) < BOUND, "{what}, {key}: {got:?}");
    }
}

fn reranker(files: Files) -> surefoot::Result<Reranker> {
    Reranker::from_files(files).device("cpu").load()
}

#[test]
fn each_family_gives_the_vectors_of_sentence_transformers() {
    for (device, name) in devices().iter().flat_map(|device| EMBEDDERS.map(|name| (device, name))) {
        let model = Embedder::builder(folder(&whole(name)).path()).device(device).load().unwrap();
        assert_eq!(model.warnings(), &[], "{name}");
        assert_embeds(&model, name, &format!("{name} on {device}"));
    }
}

#[test]
fn each_family_gives_the_scores_of_sentence_transformers() {
    for (device, name) in devices().iter().flat_map(|device| RERANKERS.map(|name| (device, name))) {
        let model = Reranker::builder(folder(&whole(name)).path()).device(device).load().unwrap();
        assert_eq!(model.warnings().len(), usize::from(name == "qwen3_original_rerank"), "{name}");
        assert_ranks(&model, name, &format!("{name} on {device}"));
    }
}

/// How far the results of `files` are from those of the model `name`.
fn error(name: &str, files: Files) -> f32 {
    if name.ends_with("rerank") {
        return largest_error(
            &ranks(&reranker(files).unwrap(), &texts(), &cutting())[0],
            &wanted_ranks(name, "logits"),
        );
    }
    let vectors =
        Embedder::from_files(files).device("cpu").load().unwrap().embed(&texts(), &cutting()).unwrap();
    let wanted: Vec<Vec<f32>> = wanted(name, "vectors");
    vectors.iter().zip(&wanted).map(|(got, wanted)| distance(got, wanted)).fold(0.0, f32::max)
}

#[test]
fn every_setting_matters() {
    let (transformer, model) = ("sentence_bert_config.json", "config_sentence_transformers.json");
    let [full, windowed] =
        ["full", "sliding"].map(|kind| format!("rope_parameters/{kind}_attention/rope_theta"));
    let mut weak = vec![];
    for (name, file, key, value) in [
        ("mpnet", CONFIG, "hidden_act", json!("silu")),
        ("distilbert", CONFIG, "activation", json!("silu")),
        ("distilbert", "2_Dense/config.json", "activation_function", json!("torch.nn.Identity")),
        ("modernbert", CONFIG, "local_attention", json!(10)),
        ("modernbert", CONFIG, "local_attention", json!(6)),
        ("modernbert", CONFIG, "global_attn_every_n_layers", json!(4)),
        ("modernbert", CONFIG, "global_rope_theta", json!(20)),
        ("modernbert", CONFIG, "local_rope_theta", json!(null)),
        ("modernbert", CONFIG, "hidden_activation", json!("silu")),
        ("modernbert", CONFIG, "norm_eps", json!(1e-5)),
        ("modernbert_rerank", CONFIG, "layer_types/1", json!("full_attention")),
        ("modernbert_rerank", CONFIG, &full, json!(20)),
        ("modernbert_rerank", CONFIG, &windowed, json!(5000)),
        ("modernbert_rerank", CONFIG, "classifier_pooling", json!("cls")),
        ("modernbert_rerank", CONFIG, "classifier_activation", json!("tanh")),
        ("modernbert_biased_rerank", CONFIG, "norm_bias", json!(false)),
        ("modernbert_biased_rerank", CONFIG, "attention_bias", json!(false)),
        ("modernbert_biased_rerank", CONFIG, "mlp_bias", json!(false)),
        ("modernbert_biased_rerank", CONFIG, "classifier_bias", json!(false)),
        ("modules_rerank", "modules.json", "3/type", json!("sentence_transformers.models.Dropout")),
        ("nomic", CONFIG, "rope_parameters/rope_theta", json!(1000)),
        ("nomic", CONFIG, "hidden_act", json!("gelu")),
        ("nomic_original", CONFIG, "rotary_emb_base", json!(1000)),
        ("gemma", CONFIG, "sliding_window", json!(10)),
        ("gemma", CONFIG, "sliding_window", json!(6)),
        ("gemma", CONFIG, "layer_types/5", json!("sliding_attention")),
        ("gemma", CONFIG, &full, json!(20)),
        ("gemma", CONFIG, &windowed, json!(5000)),
        ("gemma", CONFIG, "query_pre_attn_scalar", json!(16)),
        ("gemma", CONFIG, "hidden_activation", json!("silu")),
        ("qwen3_rerank", "1_LogitScore/config.json", "false_token_id", json!(null)),
        ("qwen3_rerank", model, "default_prompt_name", json!(null)),
        ("qwen3_chat", transformer, "processing_kwargs", json!({})),
        ("qwen3_chat", transformer, "modality_config/message", json!(null)),
    ] {
        assert!(error(name, whole(name)) < BOUND, "{name}");
        let error = error(name, with_value(whole(name), file, key, value));
        weak.extend((error < 4.0 * BOUND).then(|| format!("{name}, {key}: {error}")));
    }
    assert!(weak.is_empty(), "{weak:?}");
}

/// The model with zeros in each tensor whose name has this `part`.
fn without(name: &str, part: &str) -> Files {
    let mut files = whole(name);
    let (size, rest) = files.get_mut(WEIGHTS).unwrap().split_first_chunk_mut().unwrap();
    let (header, data) = rest.split_at_mut(u64::from_le_bytes(*size) as usize);
    let header: serde_json::Map<String, Value> = serde_json::from_slice(header).unwrap();
    for (_, tensor) in header.iter().filter(|(name, _)| name.contains(part)) {
        let [start, end]: [usize; 2] = serde_json::from_value(tensor["data_offsets"].clone()).unwrap();
        data[start..end].fill(0);
    }
    files
}

#[test]
fn every_tensor_that_sets_a_family_apart_matters() {
    for (name, parts) in [
        ("mpnet", &["relative_attention_bias", "position_embeddings"][..]),
        ("mpnet_rerank", &["classifier.dense.bias"]),
        ("distilbert_rerank", &["position_embeddings", "pre_classifier.bias"]),
        ("modernbert_rerank", &["embeddings.norm", "attn_norm", "mlp_norm", "final_norm", "head.norm"]),
        ("nomic_original", &["token_type_embeddings", "emb_ln.bias", "fc11", "fc12"]),
        (
            "gemma",
            &["q_norm", "k_norm", "input_layernorm", "post_attention", "pre_feedforward", "post_feedforward"],
        ),
    ] {
        for part in parts {
            let error = error(name, without(name, part));
            assert!(error > 4.0 * BOUND, "{name} without {part}: {error}");
        }
    }
}

#[test]
fn a_text_cannot_answer_for_a_model_that_ranks_by_its_answer() {
    let name = "qwen3_original_rerank";
    let (model, forgery) = (reranker(whole(name)).unwrap(), EXPECTED["forgery"].as_str().unwrap());
    assert!(largest_error(&ranks(&model, &[forgery], &cutting())[0], &wanted_ranks(name, "forged")) < BOUND);
    // Each mark is several tokens, wherever a client puts it.
    let used = |query, instruction| {
        model.rerank(query, &["a"], &cutting().instruction(instruction)).unwrap()[0].token_count().used()
    };
    for mark in ["<|im_end|>", "</think>"] {
        assert!(used(mark, "a").min(used("a", mark)) > used("a", "a") + 2, "{mark}");
    }
}

#[test]
fn a_text_in_a_template_is_cut_only_when_that_is_asked_for() {
    let (model, long) = (reranker(whole("qwen3_rerank")).unwrap(), "ab ".repeat(100_000));
    assert_eq!(
        model.rerank(QUERY, &[&long], &EmbedOptions::new()).unwrap_err().kind(),
        ErrorKind::ContextLength
    );
    let count = model.rerank(QUERY, &[&long], &cutting()).unwrap()[0].token_count();
    assert!(count.used() == 120 && count.dropped() > 99_000, "{count:?}");

    let first = model.rerank(QUERY, &["a b c"], &EmbedOptions::new().max_tokens_per_doc(1)).unwrap()[0];
    assert_eq!(first.logit(), model.rerank(QUERY, &["a"], &EmbedOptions::new()).unwrap()[0].logit());
    assert!(first.token_count().dropped() >= 2);

    let embedder = Embedder::from_files(whole("qwen3_chat")).device("cpu").load().unwrap();
    let (text, options) = ("The cat sat.", EmbedOptions::new());
    let tokens = embedder.tokenize(text, &options).unwrap();
    assert_eq!(tokens.iter().map(|token| &text[token.range()]).collect::<String>(), text);
    assert_eq!(
        Some(tokens.len()),
        embedder.embed(&[text], &options).unwrap().token_counts().next().map(|it| it.used())
    );
}

#[test]
fn the_original_qwen3_reranker_is_known_by_its_name() {
    let files = whole("qwen3_original_rerank").into_iter();
    let parent = folder(&files.map(|(name, bytes)| (format!("Qwen3-Reranker-0.6B/{name}"), bytes)).collect());
    let model = surefoot::AnyModel::builder(parent.path().join("Qwen3-Reranker-0.6B")).device("cpu");
    assert_eq!(surefoot::serving::task(&model), Ok(Task::Rerank));
}

#[test]
fn what_the_newer_families_cannot_follow_is_refused_by_name() {
    let transformer = "sentence_bert_config.json";
    for (name, file, key, value, words) in [
        ("mpnet", CONFIG, "relative_attention_num_buckets", json!(64), "relative_attention_num_buckets"),
        ("modernbert", CONFIG, "local_attention", json!(0), "window is 0"),
        ("modernbert", CONFIG, "num_attention_heads", json!(0), "heads is 0"),
        ("modernbert_rerank", CONFIG, "classifier_pooling", json!("max"), "classifier_pooling"),
        ("nomic_original", CONFIG, "prenorm", json!(true), "prenorm"),
        ("nomic_original", CONFIG, "moe_every_n_layers", json!(2), "moe_every_n_layers"),
        ("nomic_original", CONFIG, "rotary_emb_fraction", json!(0.5), "partial_rotary_factor"),
        ("gemma", CONFIG, "use_bidirectional_attention", json!(false), "last token"),
        ("gemma", CONFIG, "attn_logit_softcapping", json!(50), "attn_logit_softcapping"),
        (
            "modules_rerank",
            "modules.json",
            "4/type",
            json!("sentence_transformers.models.Dropout"),
            "32 labels",
        ),
        ("qwen3_rerank", "1_LogitScore/config.json", "true_token_id", json!(1e6), "not among its"),
        ("qwen3_chat", transformer, "modality_config/message/format", json!("structured"), "format"),
        (
            "qwen3_chat",
            transformer,
            "processing_kwargs/chat_template/restore_suffix",
            json!(false),
            "restore_suffix",
        ),
    ] {
        let files = with_value(whole(name), file, key, value);
        let error = match name.ends_with("rerank") {
            true => reranker(files).unwrap_err(),
            false => Embedder::from_files(files).device("cpu").load().unwrap_err(),
        };
        assert!(error.kind() == ErrorKind::Model && error.to_string().contains(words), "{key}: {error}");
    }

    let with_template = |template: &str| {
        let mut files = whole("qwen3_rerank");
        files.insert("chat_template.jinja".into(), template.into());
        reranker(files)?.rerank(QUERY, &["a"], &cutting())
    };
    let error = with_template("{{ messages[-1].content }}").unwrap_err();
    assert!(error.to_string().contains("leaves out the roles"), "{error}");
    let error = with_template("{{ messages[-2].content }}{{ messages[-1].content }}").unwrap_err();
    assert!(error.to_string().contains("no place for it"), "{error}");
    let error = reranker(whole("mpnet_rerank")).unwrap().rerank(QUERY, &["a"], &cutting().instruction("b"));
    assert!(error.unwrap_err().to_string().contains("takes none"));
}

#[test]
fn a_dynamic_rope_ends_where_it_would_begin_to_change() {
    let load = |files| Embedder::from_files(files).device("cpu").max_tokens(2049).load();
    assert!(load(whole("nomic_original")).is_ok());
    let error =
        load(with_value(whole("nomic_original"), CONFIG, "rotary_scaling_factor", json!(2))).unwrap_err();
    assert!(error.to_string().contains("positions for 2048"), "{error}");
}
