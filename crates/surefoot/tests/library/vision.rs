//! Vision models against transformers, and their prefixes. `make_vision_fixtures.py` makes the models and their results.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use surefoot::{ErrorKind, Image, Message, Model, ModelBuilder, Options, Reply};
use tempfile::TempDir;

use crate::{card, tiny};

const MODELS: [&str; 5] = ["smolvlm", "gemma3", "gemma4", "gemma4_small", "qwen3_5"];
const VOCABULARY: usize = 288;
const REPLY_TOKENS: usize = 12;

/// That of F16 weights.
const BOUND: f64 = 1e-3;

fn fixture(name: &str) -> PathBuf {
    Path::new("tests/library/fixtures/vision").join(name)
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn copy(folder: &Path) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap).filter(|it| it.path().is_file()) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    copy
}

fn on(path: impl AsRef<Path>, device: &str) -> ModelBuilder {
    Model::builder(path).device(device).context(2048).batch_size(4)
}

fn picture(name: &str) -> Image {
    Image::open(fixture(name)).unwrap()
}

/// One colour, but for a single pixel.
fn dotted(width: usize, height: usize, dot: u8) -> Image {
    let mut pixels = [90, 140, 200].repeat(width * height);
    pixels[0] = dot;
    Image::from_rgb(width, height, pixels).unwrap()
}

fn conversation() -> Vec<Message> {
    vec![
        Message::user("What is this?").with_image(picture("wide.png")),
        Message::assistant("Waves."),
        Message::user("\nAnd?").with_image(picture("tall.png")),
    ]
}

fn greedy() -> Options {
    Options::new().temperature(0.0).max_tokens(REPLY_TOKENS).logprobs(VOCABULARY)
}

fn logprobs(reply: &Reply) -> Vec<f32> {
    let mut all = vec![f32::NAN; reply.logprobs().len() * VOCABULARY];
    for (row, scored) in all.chunks_mut(VOCABULARY).zip(reply.logprobs()) {
        scored.top.iter().for_each(|it| row[it.token as usize] = it.logprob);
    }
    all
}

/// The mean KL divergence of `reply` from the log probabilities that are `expected`.
fn divergence(expected: &[f32], reply: &Reply) -> f64 {
    let terms =
        expected.iter().zip(logprobs(reply)).map(|(&own, other)| f64::from(own.exp() * (own - other)));
    terms.sum::<f64>() / reply.logprobs().len() as f64
}

fn from_transformers(name: &str, reply: &Reply) -> f64 {
    let bytes = fs::read(fixture(name).join("logprobs.f32")).unwrap();
    divergence(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)), reply)
}

#[track_caller]
fn assert_as_transformers(name: &str, reply: &Reply, case: &str) {
    let (expected, divergence) =
        (read_json(&fixture(name).join("expected.json")), from_transformers(name, reply));
    println!("{name}, {case}: KL {divergence:.1e}");
    assert_eq!(json!(reply.prompt_tokens()), expected["prompt"], "{name}, {case}");
    assert_eq!(json!(reply.tokens()), expected["reply"], "{name}, {case}");
    assert!(divergence < BOUND, "{name}, {case}: {divergence}");
}

#[test]
fn each_tower_gives_transformers_reply_from_safetensors_and_from_gguf() {
    for (device, name) in tiny::devices().iter().flat_map(|it| MODELS.map(|name| (it, name))) {
        for path in [fixture(name), fixture(name).join("gguf/model.gguf")] {
            let model = on(&path, device).load().unwrap();
            assert_eq!(model.warnings(), []);
            let case = format!("{} on {device}", path.file_name().unwrap().display());
            assert_as_transformers(name, &model.chat(&conversation(), &greedy()).unwrap(), &case);
        }
    }
}

#[test]
fn a_reply_is_outside_the_bound_without_any_one_of_a_towers_settings() {
    let (config, processor) = ("config.json", "processor_config.json");
    for (name, file, key, value) in [
        ("qwen3_5", config, "/text_config/rope_parameters/mrope_section", json!([8, 0, 0])),
        ("qwen3_5", config, "/text_config/rope_parameters/mrope_section", json!([6, 1, 1])),
        ("qwen3_5", config, "/vision_config/rope_parameters/rope_theta", json!(10.0)),
        ("qwen3_5", processor, "/image_processor/image_mean", json!([0.6, 0.5, 0.4])),
        ("gemma3", config, "/vision_config/hidden_act", json!("silu")),
        ("gemma3", processor, "/image_processor/image_std", json!([0.5, 0.5, 0.5])),
        ("gemma4", config, "/text_config/use_bidirectional_attention", json!(null)),
        ("gemma4", config, "/vision_config/rope_parameters/rope_theta", json!(1e4)),
        ("gemma4_small", config, "/text_config/use_bidirectional_attention", json!("vision")),
        ("gemma4_small", config, "/text_config/pad_token_id", json!(5)),
        ("smolvlm", processor, "/image_processor/resample", json!(2)),
    ] {
        let (folder, mut settings) = (copy(&fixture(name)), read_json(&fixture(name).join(file)));
        *settings.pointer_mut(key).expect(key) = value;
        fs::write(folder.path().join(file), settings.to_string()).unwrap();
        let reply = on(folder.path(), "cpu").load().unwrap().chat(&conversation(), &greedy()).unwrap();
        println!("{name} {key}: KL {:.1e}", from_transformers(name, &reply));
        assert!(from_transformers(name, &reply) > BOUND, "{name} does not need {key}");
    }
}

#[test]
fn images_beside_other_replies_with_penalties_and_across_a_split_give_the_same() {
    let _cards = ["near:0", "far:0"].map(card::register);
    let devices = [tiny::devices(), vec!["near:0+far:0".into()]].concat();
    for (device, name) in devices.iter().flat_map(|it| MODELS.map(|name| (it, name))) {
        let model = on(fixture(name), device).load().unwrap();
        let text = [Message::user("Say something long.")];
        let other = [Message::user("This?").with_image(dotted(40, 40, 0))];
        let replies = model.batch([&text[..], &conversation(), &other, &conversation()], &greedy());
        for reply in replies.iter().skip(1).step_by(2) {
            assert_as_transformers(name, reply.as_ref().unwrap(), &format!("in a batch on {device}"));
        }
        let penalized = greedy().repeat_penalty(1.5).max_tokens(40).ignore_eos(true);
        assert_eq!(model.chat(&conversation(), &penalized).unwrap().tokens().len(), 40);
    }
}

/// With a system message of this length. A recurrent model takes no checkpoint in a short prompt.
fn question(system: usize, dot: u8) -> Vec<Message> {
    vec![Message::system("s".repeat(system)), Message::user("What?").with_image(dotted(120, 100, dot))]
}

#[test]
fn the_next_turn_goes_on_from_within_an_image() {
    for (device, name) in tiny::devices().iter().flat_map(|it| MODELS.map(|name| (it, name))) {
        let model = on(fixture(name), device).load().unwrap();
        let asked = model.chat(&question(280, 0), &greedy().max_tokens(80).ignore_eos(true)).unwrap();
        let next = [question(280, 0), vec![Message::assistant("Sky."), Message::user("Sure?")]].concat();
        let options = [[0; 32], [1; 32]].map(|salt| greedy().max_tokens(1).cache_salt(salt));
        let [reused, alone] = options.map(|options| model.chat(&next, &options).unwrap());
        let last_page = (asked.prompt_tokens().len() - 8) / 64 * 64;
        assert!(reused.cached_tokens() >= last_page.max(320), "{name}: {}", reused.cached_tokens());
        assert_eq!(alone.cached_tokens(), 0);
        assert!(divergence(&logprobs(&alone), &reused) < BOUND, "{name} on {device}");
    }
}

#[test]
fn two_images_that_differ_in_one_pixel_share_nothing() {
    for name in MODELS {
        let model = on(fixture(name), "cpu").load().unwrap();
        let [first, other] = [0, 1].map(|dot| model.chat(&question(301, dot), &greedy()).unwrap());
        assert_eq!(other.prompt_tokens(), first.prompt_tokens());
        // The marks before the image's rows are the only tokens above the bytes, and a page ends soon after them.
        let marks = first.prompt_tokens().iter().position(|&token| token >= 260).unwrap();
        assert!(
            (316..320).contains(&marks) && other.cached_tokens() <= 256,
            "{name}: {}",
            other.cached_tokens()
        );
    }
}

#[test]
fn a_prefix_on_disk_is_found_again_unless_the_tower_has_changed() {
    let (folder, cache) = (copy(&fixture("smolvlm/gguf")), tempfile::tempdir().unwrap());
    let ask = || {
        let model = on(folder.path().join("model.gguf"), "cpu").prompt_cache(cache.path()).load().unwrap();
        let mut messages = conversation();
        messages.extend([Message::assistant("a".repeat(600)), Message::user("Go on.")]);
        model.chat(&messages, &greedy()).unwrap()
    };
    let (first, again) = (ask(), ask());
    assert_eq!((first.cached_tokens(), again.tokens()), (0, first.tokens()));
    assert!(again.cached_tokens() >= 768, "{}", again.cached_tokens());
    let path = folder.path().join("mmproj-F16.gguf");
    let mut bytes = fs::read(&path).unwrap();
    let middle = bytes.len() / 64 * 32;
    bytes[middle] ^= 1;
    fs::write(path, bytes).unwrap();
    assert_eq!(ask().cached_tokens(), 0);
}

#[test]
fn a_damaged_image_fails_its_own_request_alone() {
    let (model, bytes) =
        (on(fixture("gemma3"), "cpu").load().unwrap(), fs::read(fixture("wide.png")).unwrap());
    let cut =
        Message::user("This?").with_image(Image::from_bytes(bytes[..bytes.len() / 2].to_vec()).unwrap());
    assert_eq!(model.stream(&[cut], &greedy()).err().unwrap().kind(), ErrorKind::Input);
    assert_as_transformers(
        "gemma3",
        &model.chat(&conversation(), &greedy()).unwrap(),
        "after a damaged image",
    );
}

#[test]
fn a_tower_is_counted_but_not_read_for_text_and_is_left_out_where_it_does_not_fit() {
    let folder = copy(&fixture("smolvlm/gguf"));
    let _card = card::register("sighted:0");
    let builder = || on(folder.path().join("model.gguf"), "sighted:0");
    let [blind, seeing] = [builder().images(false), builder()].map(|it| it.load().unwrap());
    let [without, with] = [&blind, &seeing].map(|it| it.placement()[0].clone());
    assert!(with.holds.ends_with("the vision tower (up to 90 tokens an image)"), "{}", with.holds);
    assert!(
        with.weights > without.weights + 50_000
            && with.memory - without.memory > with.weights - without.weights
    );
    assert!(blind.chat(&conversation(), &greedy()).unwrap_err().to_string().contains("for text alone"));

    let tight = || builder().memory_limit("sighted:0", without.memory + 1000);
    assert_eq!(tight().images(true).load().unwrap_err().kind(), ErrorKind::OutOfMemory);
    let model = tight().load().unwrap();
    assert!(
        !model.sees_images()
            && model.warnings().iter().any(|it| it.what() == "the model will not see images")
    );
    assert!(
        model
            .chat(&conversation(), &greedy())
            .unwrap_err()
            .to_string()
            .contains("has no room for the vision tower")
    );

    fs::File::options().write(true).open(folder.path().join("mmproj-F16.gguf")).unwrap().set_len(0).unwrap();
    let text = [Message::user("Hello.")];
    assert_eq!(
        seeing.chat(&text, &greedy()).unwrap().tokens(),
        blind.chat(&text, &greedy()).unwrap().tokens()
    );
    assert!(seeing.chat(&conversation(), &greedy()).unwrap_err().to_string().contains("mmproj-F16.gguf"));
}

#[test]
fn an_mmproj_file_is_chosen_among_others_or_named() {
    let (folder, own) = (copy(&fixture("gemma3/gguf")), fixture("gemma3/gguf/mmproj-F16.gguf"));
    let (model, foreign) = (folder.path().join("model.gguf"), fixture("qwen3_5/gguf/mmproj-F16.gguf"));
    fs::copy(&foreign, folder.path().join("mmproj-model-F16.gguf")).unwrap();
    let ask = |builder: ModelBuilder| builder.load()?.chat(&conversation(), &greedy());
    assert_as_transformers("gemma3", &ask(on(&model, "cpu")).unwrap(), "beside another's tower");
    fs::remove_file(folder.path().join("mmproj-F16.gguf")).unwrap();
    assert!(ask(on(&model, "cpu")).unwrap_err().to_string().contains(".mmproj("));
    assert_as_transformers("gemma3", &ask(on(&model, "cpu").mmproj(own)).unwrap(), "named");
    for (file, words) in
        [(foreign, "its tower is \"qwen3vl_merger\""), (model.clone(), "it holds no vision tower")]
    {
        let refusal = on(&model, "cpu").mmproj(file).load().unwrap_err();
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
}

#[test]
fn an_image_gets_no_more_tokens_than_were_asked_for_or_than_half_of_the_context() {
    let tokens = |name: &str, builder: ModelBuilder, token: &str| {
        let model = builder.load().unwrap();
        let reply = model.chat(&[Message::user("?").with_image(dotted(200, 200, 0))], &greedy()).unwrap();
        let added =
            read_json(&fixture(name).join("tokenizer.json"))["added_tokens"].as_array().unwrap().clone();
        let id = &added.iter().find(|it| it["content"] == token).unwrap()["id"];
        reply.prompt_tokens().iter().filter(|&&token| id == token).count()
    };
    let at_most = |name, most| on(fixture(name), "cpu").image_tokens(most);
    assert_eq!(tokens("qwen3_5", on(fixture("qwen3_5"), "cpu"), "<|image_pad|>"), 625);
    assert_eq!(tokens("qwen3_5", on(fixture("qwen3_5"), "cpu").context(512), "<|image_pad|>"), 256);
    assert_eq!(tokens("qwen3_5", at_most("qwen3_5", 110), "<|image_pad|>"), 100);
    assert_eq!(tokens("gemma4", at_most("gemma4", 1120), "<|image|>"), 1089);
    assert_eq!(tokens("smolvlm", at_most("smolvlm", 89), "<image>"), 45);
    assert_eq!(tokens("smolvlm", at_most("smolvlm", 44), "<image>"), 9);
    assert!(at_most("gemma3", 35).load().unwrap_err().to_string().contains("from 36"));
}

/// The pointer of each number within `value`.
fn numbers(value: &Value, pointer: String) -> Vec<String> {
    match value {
        Value::Number(_) => vec![pointer],
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, it)| numbers(it, format!("{pointer}/{key}"))).collect()
        }
        Value::Array(items) => items.first().map_or(vec![], |it| numbers(it, format!("{pointer}/0"))),
        _ => vec![],
    }
}

#[test]
fn no_number_in_a_towers_settings_causes_a_panic_or_spoils_text() {
    let parts = [("config.json", "/vision_config"), ("processor_config.json", "/image_processor")];
    for (name, (file, part)) in
        ["smolvlm", "gemma3", "gemma4", "qwen3_5"].iter().flat_map(|it| parts.map(|part| (it, part)))
    {
        let (folder, settings) = (copy(&fixture(name)), read_json(&fixture(name).join(file)));
        let keys = numbers(settings.pointer(part).unwrap(), part.into());
        for (key, number) in keys.iter().flat_map(|key| [0, 1, u64::MAX].map(|number| (key, number))) {
            let mut changed = settings.clone();
            *changed.pointer_mut(key).unwrap() = number.into();
            fs::write(folder.path().join(file), changed.to_string()).unwrap();
            let (model, options) =
                (on(folder.path(), "cpu").load().expect(key), Options::new().max_tokens(1));
            let refusal = model.chat(&[Message::user("?").with_image(dotted(9, 7, 0))], &options).err();
            let is_clear =
                |kind| [ErrorKind::Input, ErrorKind::ContextLength, ErrorKind::NotFinite].contains(&kind);
            assert!(
                refusal.as_ref().is_none_or(|it| is_clear(it.kind())),
                "{name}, {key} {number}: {refusal:?}"
            );
            model.chat(&[Message::user("?")], &options).expect(key);
        }
    }
}

#[test]
fn a_reply_that_gives_up_its_pages_sees_its_image_again() {
    for name in ["smolvlm", "gemma3", "qwen3_5"] {
        // The three prompts fit in the cache together, and their replies do not.
        let model = on(fixture(name), "cpu").context(512).speculate("off").load().unwrap();
        let prompts = [0, 1, 2].map(|dot| [Message::user("?").with_image(dotted(70, 60, 100 * dot))]);
        let options = Options::new().temperature(0.0).max_tokens(250).ignore_eos(true);
        let together = model.batch(&prompts, &options);
        let activity = surefoot::serving::activity(&surefoot::AnyModel::Generator(model.clone()));
        assert!(activity.unwrap().evictions > 0, "{name}");
        for (prompt, reply) in prompts.iter().zip(together) {
            let alone = model.chat(prompt, &options.clone().cache_salt([1; 32])).unwrap();
            assert_eq!(reply.unwrap().tokens()[..200], alone.tokens()[..200], "{name}");
        }
    }
}
