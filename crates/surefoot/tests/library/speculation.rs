//! Speculation with real kernels. The scheduler's tests force drafts in every state that a sequence can be in.

use std::path::Path;

use surefoot::{ErrorKind, Model, ModelBuilder, Options, Reply};

use crate::card;
use crate::tiny::{self, letters};

const NEWER: [&str; 6] = ["qwen4_moe", "gemma4", "gpt_oss", "lfm2", "muse_glimmer", "inkling2_loop"];

fn on(folder: &Path, device: &str) -> ModelBuilder {
    Model::builder(folder).device(device).context(512).batch_size(3)
}

fn rename_token(folder: &Path, [old, new]: [&str; 2]) {
    let path = folder.join("tokenizer.json");
    std::fs::write(
        &path,
        std::fs::read_to_string(&path).unwrap().replace(&format!("{old:?}"), &format!("{new:?}")),
    )
    .unwrap();
}

/// A model that can write a JSON string.
fn quoting(name: &str) -> tempfile::TempDir {
    let folder = tiny::forgetful(name);
    rename_token(folder.path(), ["Z", "\""]);
    folder
}

/// Two letters are so likely that the reply repeats itself, though not always in the same way.
fn repetitive() -> Options {
    Options::new().max_tokens(120).ignore_eos(true).seed(7).logit_bias(20, 12.0).logit_bias(31, 9.0)
}

/// Under each kind of setting: one reply alone, and three together.
fn replies(model: &Model) -> Vec<Reply> {
    let (warm, prompts) = (repetitive().temperature(0.9), [letters(0, 50), letters(1, 3), letters(2, 9)]);
    // The first rounds come before any has been timed. Whether later ones pay depends on the machine.
    let first = model.generate("a", &Options::new().max_tokens(20).ignore_eos(true).seed(1)).unwrap();
    let unstopped = model.generate(&prompts[0], &warm).unwrap();
    let settings = [
        repetitive().temperature(0.0),
        warm.clone().top_k(5).top_p(0.95).repeat_penalty(1.1).frequency_penalty(0.05),
        warm.clone().stop(&unstopped.text()[60..75]),
        Options::new()
            .seed(1)
            .temperature(0.5)
            .json_schema(r#"{"type": "string", "pattern": "^(abc+d){20}$"}"#)
            .max_tokens(120),
        warm.logprobs(2),
    ];
    let each =
        |options| [model.generate(&prompts[0], options)].into_iter().chain(model.batch(&prompts, options));
    [first, unstopped].into_iter().chain(settings.iter().flat_map(each).map(Result::unwrap)).collect()
}

fn assert_same(found: &[Reply], expected: &[Reply], case: &str) {
    let essence =
        |it: &Reply| (it.text().to_owned(), it.tokens().to_vec(), it.finish_reason(), it.logprobs().to_vec());
    found
        .iter()
        .zip(expected)
        .for_each(|(found, expected)| assert_eq!(essence(found), essence(expected), "{case}"));
    assert!(
        expected.iter().all(|it| it.drafted() == 0) && found.iter().all(|it| it.accepted() <= it.drafted())
    );
    assert!(found.iter().any(|it| it.drafted() > 0), "{case}");
}

#[test]
fn replies_are_those_of_plain_decoding() {
    let small = quoting("llama_3");
    for name in ["llama_3", "mistral", "qwen3_moe", "qwen3_5", "qwen3_5_moe"].into_iter().chain(NEWER) {
        let folder = quoting(name);
        let builder = || on(folder.path(), "cpu");
        let expected = replies(&builder().speculate("off").load().unwrap());
        for (source, builder) in [
            ("default", builder()),
            ("itself", builder().draft(folder.path())),
            ("another", builder().draft(small.path())),
        ] {
            let found = replies(&builder.load().unwrap());
            assert_same(&found, &expected, &format!("{name}, {source}"));
            assert!(source != "itself" || found[0].accepted() > 0, "{name}");
        }
    }
}

#[test]
fn a_head_and_a_split_change_no_reply() {
    let _cards = ["front:0", "back:0"].map(card::register);
    let folder = quoting("qwen3_5_moe");
    for device in ["cpu", "front:0+back:0"] {
        let expected = replies(&on(folder.path(), device).speculate("off").load().unwrap());
        for mode in ["mtp", "lookup"] {
            let model = on(folder.path(), device).speculate(mode).load().unwrap();
            assert_eq!(model.placement()[0].holds.contains("the prediction head"), mode == "mtp");
            assert_same(&replies(&model), &expected, &format!("{device}, {mode}"));
        }
    }
}

/// A card rounds differently in steps of different sizes, so each token is judged by the CPU's logits before it.
fn assert_verified(folder: &Path, builder: ModelBuilder, prompt_len: usize) {
    let options = Options::new().temperature(0.0).max_tokens(24).ignore_eos(true).presence_penalty(0.01);
    let context = prompt_len + 61;
    let reply = builder.context(context).load().unwrap().generate(&letters(0, prompt_len), &options).unwrap();
    let judge = on(folder, "cpu").context(context).load().unwrap();
    let logits = judge.logits(&[reply.prompt_tokens(), reply.tokens()].concat()).unwrap();
    let rows = &logits[reply.prompt_tokens().len() - 1..];
    reply.tokens().iter().zip(rows).for_each(|(&token, row)| tiny::assert_greedy(token, row));
    assert!(reply.drafted() > 0);
}

#[test]
fn each_device_verifies_drafts_by_the_models_own_logits() {
    let (dense, hybrid) = (tiny::model("llama_3"), tiny::model("qwen3_5_moe"));
    for device in tiny::devices() {
        assert_verified(hybrid.path(), on(hybrid.path(), &device).speculate("mtp"), 3);
        for folder in [dense.path(), hybrid.path()] {
            assert_verified(folder, on(folder, &device).draft(folder), 3);
        }
    }
}

/// The longer prompt ends past Qwen4's budget and each window, and its rounds come at the end of a page.
#[test]
fn wrong_drafts_leave_nothing_behind_in_any_family() {
    let small = tiny::forgetful("llama_3");
    for (device, name) in tiny::devices().iter().flat_map(|it| NEWER.map(|name| (it, name))) {
        let folder = tiny::forgetful(name);
        for (draft, prompt_len) in [(&small, 3), (&small, 121), (&folder, 121)] {
            println!("{device}, {name}, {prompt_len}");
            assert_verified(folder.path(), on(folder.path(), device).draft(draft.path()), prompt_len);
        }
    }
}

#[test]
fn a_source_that_cannot_be_had_is_refused() {
    let (folder, other) = (tiny::model("llama_3"), tiny::model("llama_3"));
    rename_token(other.path(), ["q", "qq"]);
    let builder = || Model::builder(folder.path()).device("cpu");
    for (builder, kind, words) in [
        (builder().speculate("fast"), ErrorKind::Usage, "auto, off, lookup or mtp"),
        (builder().speculate("mtp"), ErrorKind::Model, "has no prediction head"),
        (builder().speculate("off").draft(folder.path()), ErrorKind::Usage, "no effect"),
        (builder().draft(other.path()), ErrorKind::Model, "is not the model's"),
    ] {
        let error = builder.load().unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_damaged_head_beside_the_model_is_named() {
    let folder = tiny::model("qwen3_5");
    let (model, head) = (folder.path().join("model.gguf"), folder.path().join("mtp-model.gguf"));
    let whole = std::fs::read(tiny::fixture("heads/qwen3_5/mtp-model.gguf")).unwrap();
    std::fs::copy(tiny::fixture("qwen3_5/model.gguf"), &model).unwrap();
    std::fs::write(&head, &whole[..whole.len() / 2]).unwrap();
    let builder = || Model::builder(&model).device("cpu").without_tokenizer();
    assert!(builder().load().unwrap().warnings().iter().any(|it| it.why().contains("mtp-model.gguf")));
    assert!(builder().speculate("mtp").load().unwrap_err().to_string().contains("mtp-model.gguf"));
    std::fs::write(&head, whole).unwrap();
    assert!(builder().load().unwrap().placement()[0].holds.contains("the prediction head"));
}
