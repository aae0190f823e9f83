use std::fs;

use serde_json::{Value, json};
use surefoot_server::{Config, Server};

use crate::client::Answer;
use crate::{Running, config, tiny};

#[test]
fn each_request_gets_the_adapter_that_it_names() {
    for device in tiny::devices() {
        let [all, head] =
            ["llama_3", "llama_3_head"].map(|name| tiny::adapter(name).to_str().unwrap().to_owned());
        let server = Running::tiny(|config| {
            (config.adapters, config.preset.load) =
                (vec![all, format!("head={head}")], config.preset.load.clone().device(device));
        });
        let listed = server.ask("GET /v1/models", &[]).json();
        let names = [0, 1, 2].map(|at| listed["data"][at]["id"].clone());
        assert_eq!(names[1..], ["llama_3", "head"]);
        let expected =
            [tiny::logits("llama_3"), tiny::adapted_logits("llama_3"), tiny::adapted_logits("llama_3_head")];
        let ask = |name, prompt: &[u32], tokens| {
            server.start(json!({ "model": name, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": 1 }))
        };
        // The second round finds the first in the cache, where each adapter's keys are its own.
        for length in [39, 40] {
            let asked = names.each_ref().map(|name| ask(name, &tiny::prompt()[..length], 1));
            for (answer, logits) in asked.map(Answer::read).iter().zip(&expected) {
                let logits = &logits[length - 1];
                let best = logits.iter().copied().fold(f32::MIN, f32::max)
                    - logits.iter().map(|it| it.exp()).sum::<f32>().ln();
                let found = answer.json()["choices"][0]["logprobs"]["token_logprobs"][0].as_f64().unwrap();
                assert!((found - f64::from(best)).abs() < 0.03, "{found} is not {best}");
            }
        }
    }
}

#[test]
fn an_adapter_goes_to_the_one_model_that_it_can_be_meant_for() {
    let top = tempfile::tempdir().unwrap();
    let path = |name: &str| top.path().join(name).to_str().unwrap().to_owned();
    // The two have the same shape, so the wrong one would take the adapter. Their contexts tell them apart.
    for (name, context) in [("first", 100), ("folder/second", 200)] {
        tiny::install("llama_3", path(name).as_ref());
        tiny::configure(path(name).as_ref(), "max_position_embeddings", context.into());
    }
    for (name, base) in
        [("tuned", path("folder/second")), ("tuned@second", path("first")), ("stray", "a/b".into())]
    {
        let (from, to) = (tiny::adapter("llama_3"), top.path().join(name));
        let mut settings: Value =
            serde_json::from_slice(&fs::read(from.join("adapter_config.json")).unwrap()).unwrap();
        settings["base_model_name_or_path"] = base.into();
        fs::create_dir(&to).unwrap();
        fs::write(to.join("adapter_config.json"), settings.to_string()).unwrap();
        fs::copy(from.join("adapter_model.safetensors"), to.join("adapter_model.safetensors")).unwrap();
    }
    let embedder = tiny::adapter("../embedding/bert_mean").to_str().unwrap().to_owned();
    let serving = |models: &[&String], adapter: &str| Config {
        models: models.iter().map(|&model| model.clone()).collect(),
        adapters: vec![format!("mine={}", path(adapter))],
        ..config(top.path())
    };
    let (first, folder) = (path("first"), path("folder"));
    for (models, adapter, context) in [
        ([&embedder, &first], "stray", 100),
        ([&first, &folder], "tuned", 200),
        ([&first, &folder], "stray@second", 200),
        ([&first, &folder], &format!("tuned@{first}"), 100),
        ([&first, &folder], "tuned@second", 100),
    ] {
        let server = Running::new(serving(&models, adapter));
        assert_eq!(server.ask("GET /v1/models/mine", &[]).json()["context"], context, "{adapter}");
        assert_eq!(server.complete(json!({ "model": "mine", "prompt": "a", "max_tokens": 1 })).status, 200);
    }
    let error = Server::open(serving(&[&first, &folder], "stray")).err().unwrap().to_string();
    assert!(error.contains("could belong to any") && error.contains(&format!("stray@{first}")), "{error}");
}
