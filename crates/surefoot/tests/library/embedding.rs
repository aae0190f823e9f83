//! Embedding and ranking, against what sentence-transformers gives for the same tiny models.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use serde_json::Value;
use surefoot::{EmbedOptions, Embedder, ErrorKind, Reranker};

static EXPECTED: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("fixtures/embedding/expected.json")).unwrap());

/// The place among the texts of the one that is too long for every model.
const LONG: usize = 4;

pub fn path(model: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/library/fixtures/embedding", model].iter().collect()
}

pub fn texts() -> Vec<&'static str> {
    EXPECTED["texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect()
}

pub fn expected<T: FromIterator<Vec<f32>>>(model: &str, key: &str) -> T {
    let row = |row: &Value| match row {
        Value::Array(_) => serde_json::from_value(row.clone()).unwrap(),
        _ => vec![row.as_f64().unwrap() as f32],
    };
    EXPECTED[model][key].as_array().unwrap().iter().map(row).collect()
}

pub fn devices() -> Vec<String> {
    std::env::var("SUREFOOT_TEST_DEVICES").unwrap_or("cpu".into()).split(',').map(str::to_owned).collect()
}

pub fn cutting() -> EmbedOptions {
    EmbedOptions::new().truncate(true)
}

fn on_cpu(model: &str) -> Embedder {
    Embedder::builder(path(model)).device("cpu").load().unwrap()
}

/// The distance between two vectors, relative to the length of the second.
pub fn distance(got: &[f32], wanted: &[f32]) -> f32 {
    assert_eq!(got.len(), wanted.len());
    let square = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>();
    (square(&mut got.iter().zip(wanted).map(|(a, b)| a - b)) / square(&mut wanted.iter().copied())).sqrt()
}

/// A distance of 0.005 is a cosine of 0.99999, and also holds the vectors' lengths.
#[track_caller]
pub fn assert_near<'a>(got: impl Iterator<Item = &'a [f32]>, wanted: &[Vec<f32>], what: &str) {
    let distances: Vec<_> = got.zip(wanted).map(|(got, wanted)| distance(got, wanted)).collect();
    assert!(
        distances.len() == wanted.len() && distances.iter().all(|&it| it < 5e-3),
        "{what}: {distances:?}"
    );
}

#[test]
fn every_kind_of_model_gives_the_vectors_of_sentence_transformers() {
    for device in devices() {
        for name in ["bert_mean", "bert_dense", "roberta_max", "xlm_prompts", "qwen3_last"] {
            let model = Embedder::builder(path(name)).device(&device).load().unwrap();
            let (wanted, what): (Vec<_>, _) = (expected(name, "vectors"), format!("{name} on {device}"));
            assert_eq!((model.warnings(), model.dimensions()), (&[][..], wanted[0].len()), "{what}");
            assert_eq!(model.max_tokens(), EXPECTED[name]["max_tokens"], "{what}");
            assert_near(model.embed(&texts(), &cutting()).unwrap().iter(), &wanted, &what);
            let alone: Vec<_> =
                texts().iter().map(|text| model.embed(&[text], &cutting()).unwrap()).collect();
            assert_near(alone.iter().map(|vectors| &vectors[0]), &wanted, &format!("{what}, alone"));
            if !EXPECTED[name]["queries"].is_null() {
                let queries = model.embed(&texts(), &cutting().prompt_name("query")).unwrap();
                let typed = model.embed(&texts(), &cutting().input_type("search_query")).unwrap();
                assert_eq!(typed.as_flat(), queries.as_flat(), "{what}");
                assert_near(
                    queries.iter(),
                    &expected::<Vec<_>>(name, "queries"),
                    &format!("{what}, queries"),
                );
            }
        }
    }
}

#[test]
fn cross_encoders_give_the_scores_of_sentence_transformers() {
    for device in devices() {
        for (file, name) in ["bert_rerank", "xlm_rerank", "xlm_rerank.gguf"]
            .map(|file| (file, file.trim_end_matches(".gguf")))
        {
            let model = Reranker::builder(path(file)).device(&device).load().unwrap();
            let ranking = model.rerank(EXPECTED["query"].as_str().unwrap(), &texts(), &cutting()).unwrap();
            let (logits, scores): (Vec<_>, Vec<_>) = (expected(name, "logits"), expected(name, "scores"));
            assert!(ranking.len() == logits.len() && ranking.is_sorted_by(|a, b| a.score() >= b.score()));
            for ranked in ranking {
                let errors =
                    [ranked.logit() - logits[ranked.index()][0], ranked.score() - scores[ranked.index()][0]];
                assert!(
                    errors.iter().all(|error| error.abs() < 5e-3),
                    "{file} on {device}: {ranked:?}, {errors:?}"
                );
                assert!(ranked.index() != LONG || ranked.token_count().dropped() > 0);
            }
        }
    }
}

#[test]
fn gguf_and_quantized_weights_give_the_same_vectors() {
    let wanted: Vec<_> = expected("bert_mean", "vectors");
    let gguf = Embedder::builder(path("bert_mean.gguf")).device("cpu").max_tokens(40).load().unwrap();
    assert_near(gguf.embed(&texts(), &cutting()).unwrap().iter(), &wanted, "GGUF");

    let quantized = Embedder::builder(path("bert_mean")).device("cpu").quant("q8_0").load().unwrap();
    for (got, wanted) in quantized.embed(&texts(), &cutting()).unwrap().iter().zip(&wanted) {
        assert!((1e-4..0.04).contains(&distance(got, wanted)), "{}", distance(got, wanted));
    }
}

#[test]
fn order_holds_over_many_steps_and_many_callers() {
    // With 48 tokens a step, the decoder takes its long text in five parts.
    for (device, name) in devices().iter().flat_map(|device| [(device, "bert_mean"), (device, "qwen3_last")])
    {
        let model = Embedder::builder(path(name)).device(device).batch_tokens(48).load().unwrap();
        let (texts, wanted): (_, Vec<_>) = (texts(), expected(name, "vectors"));
        std::thread::scope(|scope| {
            for caller in 1..5 {
                let picks = (0..15 * caller).map(|at| (at * caller + at / 7) % texts.len());
                let (texts, wanted): (Vec<_>, Vec<_>) =
                    picks.map(|at| (texts[at], wanted[at].clone())).unzip();
                let model = model.clone();
                scope.spawn(move || {
                    assert_near(model.embed(&texts, &cutting()).unwrap().iter(), &wanted, name)
                });
            }
        });
    }
}

#[test]
fn the_caller_chooses_truncation_or_an_error() {
    let (model, lengths) = (on_cpu("bert_mean"), &EXPECTED["bert_mean"]["lengths"]);
    let error = model.embed(&texts(), &EmbedOptions::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ContextLength);
    assert!(
        error.to_string().contains(&format!("index 4: it has {} tokens, and the limit is 40", lengths[LONG])),
        "{error}"
    );

    for (at, count) in model.embed(&texts(), &cutting()).unwrap().token_counts().enumerate() {
        let length = lengths[at].as_u64().unwrap() as usize;
        assert_eq!((count.used(), count.dropped()), (length.min(40), length.saturating_sub(40)));
        assert_eq!(model.tokenize(texts()[at], &EmbedOptions::new()).unwrap().len(), length);
    }
    assert!(model.embed(&[""; 0], &EmbedOptions::new()).unwrap().is_empty());
}

#[test]
fn offsets_are_in_the_text_and_not_in_its_prompt() {
    let (model, text) = (on_cpu("bert_mean"), "Été, 你 ok");
    let tokens = model.tokenize(text, &EmbedOptions::new().prompt("query: ")).unwrap();
    let pieces: String = tokens.iter().map(|token| &text[token.range()]).collect();
    assert_eq!(pieces, "Été,你ok");
    assert!(tokens.len() > model.tokenize(text, &EmbedOptions::new()).unwrap().len());
}

#[test]
fn prompts_dimensions_and_normalizing_follow_the_options() {
    let (model, text) = (on_cpu("xlm_prompts"), &texts()[..1]);
    assert_eq!(model.prompts().collect::<Vec<_>>(), [("document", "the passage: "), ("query", "query: ")]);
    let query = &expected::<Vec<_>>("xlm_prompts", "queries")[0][..5];
    let length = query.iter().map(|value| value * value).sum::<f32>().sqrt();
    let short =
        model.embed(text, &EmbedOptions::new().prompt("query: ").dimensions(5).normalize(true)).unwrap();
    assert_near(short.iter(), &[query.iter().map(|value| value / length).collect()], "cut and normalized");

    for (options, words) in [
        (EmbedOptions::new().prompt_name("passage"), "prompts are document, query"),
        (EmbedOptions::new().input_type("image"), "Give one of query"),
        (EmbedOptions::new().max_tokens_per_doc(9), "only for ranking"),
        (EmbedOptions::new().dimensions(33), "this model has 32"),
        (EmbedOptions::new().dimensions(0), "this model has 32"),
    ] {
        let error = model.embed(text, &options).unwrap_err();
        assert!(error.kind() == ErrorKind::Usage && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_cancelled_call_stops_and_harms_no_later_one() {
    let model = Embedder::builder(path("qwen3_last")).device("cpu").batch_tokens(48).load().unwrap();
    let (flag, seen) = (Arc::new(AtomicBool::new(false)), Arc::new(Mutex::new(vec![])));
    let (stop, record) = (Arc::clone(&flag), Arc::clone(&seen));
    let options = cutting().cancel_flag(flag).on_progress(move |done, total| {
        record.lock().unwrap().push((done, total));
        stop.store(done == 1, Relaxed);
    });
    assert_eq!(model.embed(&[texts()[LONG]; 100], &options).unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(seen.lock().unwrap().last(), Some(&(1, 100)));
    let wanted: Vec<_> = expected("qwen3_last", "vectors");
    assert_near(model.embed(&texts(), &cutting()).unwrap().iter(), &wanted, "after cancelling");
}
