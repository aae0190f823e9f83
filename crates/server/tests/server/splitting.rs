use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::{Running, card, config, tiny};

fn ids(placement: &Value) -> Vec<&str> {
    placement.as_array().unwrap().iter().map(|share| share["id"].as_str().unwrap()).collect()
}

#[test]
fn every_route_tells_of_a_split_until_a_device_of_it_fails() {
    let (is_lost, folder) = (card::register("split:0"), tiny::model("qwen3_moe"));
    let mut config = config(folder.path());
    let limit = card::limit_for_a_cache(folder.path(), "split:0");
    config.preset.load =
        config.preset.load.context(256).batch_size(2).device("split:0+cpu").memory_limit("split:0", limit);
    let server = Running::new(config);

    let reply = server.complete(json!({ "prompt": "a", "max_tokens": 40, "seed": 1 })).json();
    let placement = &server.ask("GET /v1/models", &[]).json()["data"][0]["placement"];
    assert_eq!((ids(placement), &reply["placement"]), (vec!["split:0", "cpu"], placement));
    let [card, host] = [0, 1].map(|at| placement[at]["memory"].as_u64().unwrap() as usize);
    let listed = &server.ask("GET /api/ps", &[]).json()["models"][0];
    assert_eq!((&listed["size"], &listed["size_vram"]), (&json!(card + host), &json!(card)));
    assert_eq!(["\"split:0\"", "\"cpu\""].map(|id| server.metric("model_memory_bytes", id)), [card, host]);
    assert!(server.metric("expert_cache_hits", "") > 0 && server.metric("expert_cache_misses", "") > 0);

    is_lost.store(true, SeqCst);
    server.complete(json!({ "prompt": "b" })).is_refusal(503, "split:0");
    server.ask("GET /health", &[]).is_refusal(503, "split:0");
}

#[test]
fn a_folders_models_take_turns_in_a_split() {
    let (_, folder) = (card::register("turns:0"), tempfile::tempdir().unwrap());
    let names = ["one", "two"];
    names.iter().for_each(|name| tiny::install("llama_3", &folder.path().join(name)));
    let mut config = config(folder.path());
    config.preset.load = config.preset.load.device("turns:0+cpu");
    let server = Running::new(config);
    for name in names {
        let reply = server.complete(json!({ "prompt": "a", "model": name, "max_tokens": 1 })).json();
        assert_eq!(ids(&reply["placement"]), ["turns:0", "cpu"]);
        assert_eq!((server.metric("model_loaded", ""), server.metric("model_loaded", name)), (1, 1));
    }
}
