//! Prefixes that leave the device for the host's memory or the disk, and come back.

use std::fs;
use std::path::Path;

use surefoot::{ErrorKind, Model, ModelBuilder, Options, Reply, json};

use crate::checkpoints::{assert_as_alone, in_letters};
use crate::tiny::{self, letters};

/// A plain model, one with windows in most layers, one with windows in all, a hybrid, one whose slots also hold its last
/// tokens, and one with shared caches.
const MODELS: [&str; 6] = ["qwen3", "gemma3", "mistral", "qwen3_5", "qwen4_moe", "gemma4"];

fn builder(folder: &Path, device: &str) -> ModelBuilder {
    Model::builder(folder).device(device).context(1024).batch_size(1)
}

fn ask(model: &Model, seed: usize) -> Reply {
    model.generate(&letters(seed, 800), &in_letters(20)).unwrap()
}

#[test]
fn a_reply_from_a_restored_prefix_is_that_from_one_that_never_left() {
    for (device, name) in tiny::devices().iter().flat_map(|it| MODELS.map(|name| (it, name))) {
        let (folder, cache) = (tiny::forgetful(name), tempfile::tempdir().unwrap());
        let builder = || builder(folder.path(), device);
        // It parts from the first prompt within a page, where every kind of model goes on from that page's start.
        let next = |model: &Model| model.generate(&(letters(0, 780) + "Go"), &in_letters(20)).unwrap();
        let stayed = builder().load().unwrap();
        ask(&stayed, 0);
        let expected = next(&stayed);
        assert_eq!(expected.cached_tokens(), 768, "{name} on {device}");
        assert_as_alone(&stayed, &expected);

        let pushed_out = |builder: ModelBuilder| {
            let model = builder.load().unwrap();
            (0..4).for_each(|seed| drop(ask(&model, seed)));
            model
        };
        assert_eq!(next(&pushed_out(builder())).cached_tokens(), 0);
        let from_host = next(&pushed_out(builder().host_cache(1 << 30)));
        drop(pushed_out(builder().prompt_cache(cache.path())));
        // The first process reads it when it is asked for, and the second finds it on the device already.
        let [read, preloaded] = [(); 2].map(|()| next(&builder().prompt_cache(cache.path()).load().unwrap()));
        for reply in [from_host, read, preloaded] {
            assert_eq!(reply.cached_tokens(), 768, "{name} on {device}");
            assert_eq!(reply.logprobs(), expected.logprobs(), "{name} on {device}");
        }
    }
}

#[test]
fn only_the_same_weights_and_arithmetic_find_a_prefix_on_disk() {
    let (folder, cache) = (tiny::forgetful("qwen3"), tempfile::tempdir().unwrap());
    let same = || builder(folder.path(), "cpu").prompt_cache(cache.path());
    let hits = |builder: ModelBuilder| ask(&builder.load().unwrap(), 0).cached_tokens() > 0;
    assert_eq!([hits(same()), hits(same()), hits(same().context(2000).batch_size(3))], [false, true, true]);
    assert!(!hits(same().quant("q8_0")));
    for (key, value) in [
        ("rms_norm_eps", json!(0.001)),
        ("rope_parameters", json!({ "rope_type": "default", "rope_theta": 12345.0 })),
    ] {
        tiny::configure(folder.path(), key, value);
        assert_eq!([hits(same()), hits(same())], [false, true], "{key}");
    }

    // One bit changes, in a file that keeps its name, its size and its time.
    let path = folder.path().join("model.safetensors");
    let (mut bytes, time) = (fs::read(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
    let last = bytes.len() - 4;
    bytes[last] ^= 1;
    fs::write(&path, bytes).unwrap();
    fs::File::options().write(true).open(&path).unwrap().set_modified(time).unwrap();
    assert!(!hits(same()));
}

#[test]
fn a_context_that_changes_the_rope_has_prefixes_of_its_own() {
    let (folder, cache) = (tiny::forgetful("phi3_longrope"), tempfile::tempdir().unwrap());
    let (config, key) = (folder.path().join("config.json"), r#""original_max_position_embeddings":"#);
    let text = fs::read_to_string(&config).unwrap();
    fs::write(&config, text.replace(&format!("{key}96"), &format!("{key}1024"))).unwrap();
    let hits = |context| {
        let model = builder(folder.path(), "cpu").context(context).prompt_cache(cache.path()).load().unwrap();
        ask(&model, 0).cached_tokens() > 0
    };
    assert_eq!([1024, 1000, 2048, 4096].map(hits), [false, true, false, true]);
}

#[test]
fn an_adapter_finds_only_its_own_prefixes_on_disk() {
    let (folder, cache) = (tiny::forgetful("qwen3"), tempfile::tempdir().unwrap());
    let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    for (copy, alpha) in [(&first, 3), (&second, 5)] {
        let [config, weights] = ["adapter_config.json", "adapter_model.safetensors"];
        fs::copy(tiny::adapter("qwen3").join(weights), copy.path().join(weights)).unwrap();
        let text = fs::read(tiny::adapter("qwen3").join(config)).unwrap();
        let mut settings: surefoot::Value = serde_json::from_slice(&text).unwrap();
        settings["lora_alpha"] = alpha.into();
        fs::write(copy.path().join(config), settings.to_string()).unwrap();
    }
    let hits = |adapters: [&Path; 2], options: Options| {
        let model =
            builder(folder.path(), "cpu").adapters(adapters).prompt_cache(cache.path()).load().unwrap();
        model.generate(&letters(0, 400), &options.max_tokens(1)).unwrap().cached_tokens() > 0
    };
    let ([first, second], with) = ([first.path(), second.path()], |index| Options::new().adapter(index));
    assert_eq!([0, 0, 1].map(|index| hits([first, second], with(index))), [false, true, false]);
    assert!(!hits([first, second], Options::new()));
    assert!(!hits([second, first], with(0)));
}

#[test]
fn a_prefix_is_written_soon_after_its_reply_with_no_call() {
    let (folder, cache) = (tiny::forgetful("qwen3_5"), tempfile::tempdir().unwrap());
    let load = || builder(folder.path(), "cpu").prompt_cache(cache.path()).load().unwrap();
    let model = load();
    ask(&model, 0);
    let is_listed = || {
        let mut files = cache.path().join("surefoot-prompts").read_dir().unwrap();
        files.any(|file| file.unwrap().path().extension().is_some_and(|it| it == "tokens"))
    };
    assert!((0..3000).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        is_listed()
    }));
    assert!(ask(&load(), 0).cached_tokens() >= 704);
}

#[test]
fn settings_that_cannot_work_are_refused_before_the_model_is_read() {
    let (file, folder) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
    let refusal = |builder: ModelBuilder| builder.load().map(drop).unwrap_err();
    let missing = || Model::builder("no such model");
    let error = refusal(missing().prompt_cache(file.path()));
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("cannot keep prompts in"), "{error}");
    for builder in
        [missing().prompt_cache_size(1000), missing().prompt_cache(folder.path()).prompt_cache_size(0)]
    {
        assert!(refusal(builder).to_string().contains("cannot use .prompt_cache_size(..)"));
    }
}
