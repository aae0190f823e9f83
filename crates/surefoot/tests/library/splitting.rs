//! Models that span a stand-in card and the CPU. The arithmetic of each kind of split is tested in the engine.

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;

use surefoot::{Device, Embedder, ErrorKind, Finetune, Model, ModelBuilder, Options};

use crate::card;
use crate::checkpoints::{assert_as_alone, in_letters};
use crate::tiny::{self, letters};

fn on(folder: &Path, device: &str) -> ModelBuilder {
    Model::builder(folder).device(device).context(256).batch_size(2)
}

#[test]
fn a_model_that_is_too_large_for_its_card_runs_split_and_says_how() {
    card::register("tight:0");
    let folder = tiny::forgetful("qwen3_moe");
    let limit = card::limit_for_a_cache(folder.path(), "tight:0");
    let limited = |device| on(folder.path(), device).memory_limit("tight:0", limit).load();
    let refusal = limited("tight:0").unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
    assert!(refusal.problem().fix().contains(".device(\"tight:0+cpu\")"), "{refusal}");

    let model = limited("tight:0+cpu").unwrap();
    let [card, host] = model.placement() else { panic!("{:?}", model.placement()) };
    assert_eq!([model.device().id(), &card.id, &host.id], ["tight:0", "tight:0", "cpu"]);
    assert!(card.memory <= limit && host.holds.contains("the experts of"), "{card:?}, {host:?}");
    tiny::assert_close(&model.logits(&tiny::prompt()).unwrap(), &tiny::logits("qwen3_moe"));

    let before = model.expert_cache().unwrap();
    let prompts = [letters(0, 150), letters(1, 9)];
    let replies = model.batch(&prompts, &in_letters(20));
    assert!(model.generate(&prompts[0], &in_letters(1)).unwrap().cached_tokens() >= 128);
    replies.into_iter().for_each(|reply| assert_as_alone(&model, &reply.unwrap()));
    let counts = model.expert_cache().unwrap().since(before);
    assert!(counts.hits > 0 && counts.misses > 0, "{counts:?}");
}

#[test]
fn a_table_that_stays_in_its_file_is_named() {
    let _cards = ["one:0", "other:0"].map(card::register);
    for (name, table) in
        [("qwen4_moe", "the n-gram table (4 kB)"), ("gemma4", "the per-layer embeddings (13 kB)")]
    {
        for device in ["cpu", "one:0+other:0"] {
            let model = on(tiny::model(name).path(), device).load().unwrap();
            let holds = &model.placement()[0].holds;
            assert!(holds.ends_with(&format!("with {table} read from the file")), "{holds}");
            // The folder is gone by now, as it is when a model is updated while it runs.
            tiny::assert_close(&model.logits(&tiny::prompt()).unwrap(), &tiny::logits(name));
        }
    }
}

#[test]
fn a_device_that_fails_in_a_split_ends_the_work_and_nothing_moves() {
    let (_, is_lost) = (card::register("sound:0"), card::register("frail:0"));
    let folder = tiny::model("qwen3");
    let model = on(folder.path(), "sound:0+frail:0").load().unwrap();
    let (placement, options) = (model.placement().to_vec(), Options::new().max_tokens(100));
    let mut stream = model.stream("a", &options).unwrap();
    stream.next().unwrap().unwrap();
    is_lost.store(true, SeqCst);
    let failure = stream.finish().unwrap_err();
    is_lost.store(false, SeqCst);
    for error in [failure, model.generate("b", &options).unwrap_err()] {
        assert!(error.kind() == ErrorKind::Device && error.to_string().contains("frail:0"), "{error}");
    }
    assert_eq!(model.placement(), placement);
}

#[test]
fn work_that_runs_on_one_device_refuses_several() {
    card::register("single:0");
    let (both, folder) = ("single:0+cpu", tiny::model("qwen3"));
    let training = Finetune::new(folder.path(), tiny::adapter("texts.jsonl"), folder.path().join("adapter"));
    for (error, purpose) in [
        (Device::open(both).unwrap_err(), "tensors"),
        (
            Embedder::builder("tests/library/fixtures/embedding/bert_mean").device(both).load().unwrap_err(),
            "embeds",
        ),
        (training.device(both).run().unwrap_err(), "fine-tuning"),
    ] {
        let what = error.problem().what();
        assert!(error.kind() == ErrorKind::Usage && what.contains(both) && what.contains(purpose), "{error}");
    }
}

#[test]
fn prefixes_of_a_split_come_back_from_the_host_and_from_disk() {
    let _cards = ["left:0", "right:0"].map(card::register);
    for name in ["gemma3", "qwen3_5", "qwen4_moe", "gemma4"] {
        let (folder, cache) = (tiny::forgetful(name), tempfile::tempdir().unwrap());
        let builder = || on(folder.path(), "left:0+right:0").context(640).batch_size(1);
        let after_others = |builder: ModelBuilder, prompts: usize| {
            let model = builder.load().unwrap();
            (0..prompts).for_each(|seed| drop(model.generate(&letters(seed, 600), &in_letters(2)).unwrap()));
            model.generate(&(letters(0, 590) + "Go"), &in_letters(8)).unwrap()
        };
        let (stayed, from_host) =
            (after_others(builder(), 1), after_others(builder().host_cache(1 << 30), 3));
        after_others(builder().prompt_cache(cache.path()), 1);
        for reply in [from_host, after_others(builder().prompt_cache(cache.path()), 0)] {
            assert_eq!((reply.cached_tokens(), reply.logprobs()), (576, stayed.logprobs()), "{name}");
        }
    }
}
