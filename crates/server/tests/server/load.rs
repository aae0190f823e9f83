use std::io::Read;
use std::net::TcpStream;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde_json::{Value, json};

use crate::client::Answer;
use crate::{Running, config, eventually, rig, tiny};

/// On a rigged device this takes over a minute.
fn endless(streams: bool) -> Value {
    json!({ "prompt": "a", "max_tokens": 8000, "stream": streams })
}

fn rigged(id: &str, sequences: usize) -> Running {
    Running::loading(|load| load.device(id).batch_size(sequences))
}

#[test]
fn a_client_that_hangs_up_stops_its_work_wherever_that_is() {
    let (rig, server) = (rig::register("hangups:0"), rigged("hangups:0", 1));
    let sequences = || ["running", "waiting"].map(|state| server.metric("sequences", state));
    for streams in [true, false] {
        let drawn = server.metric("generated_tokens", "");
        let prefilling = server.start(json!({ "prompt": "b".repeat(8000), "stream": streams }));
        eventually(|| sequences() == [1, 0] && server.metric("cache_pages", "in_use") > 0);
        let queued = server.start(endless(streams));
        eventually(|| sequences() == [1, 1]);
        drop(queued);
        eventually(|| sequences() == [1, 0]);
        drop(prefilling);
        eventually(|| sequences() == [0, 0]);
        assert_eq!(server.metric("generated_tokens", ""), drawn);

        let decoding = server.start(endless(streams));
        eventually(|| server.metric("generated_tokens", "") > drawn + 2);
        drop(decoding);
        eventually(|| sequences() == [0, 0] && server.metric("queue_places", "") == 0);
        assert_eq!(server.metric("cache_pages", "in_use"), 0);
    }
    let steps = rig.steps.load(SeqCst);
    assert_eq!((server.metric("abandoned_replies", ""), rig.steps.load(SeqCst)), (6, steps));
    assert!(steps < 2000, "the work went on for {steps} steps");
}

#[test]
fn a_bad_schema_is_refused_before_the_prompt_is_scored() {
    let (rig, server) = (rig::register("schema:0"), rigged("schema:0", 1));
    let steps = rig.steps.load(SeqCst);
    let format = json!({ "type": "json_schema", "json_schema": { "schema": { "type": "colour" } } });
    let request = json!({ "prompt": "abc", "echo": true, "logprobs": 1, "response_format": format });
    server.complete(request).is_refusal(400, "colour");
    assert_eq!(rig.steps.load(SeqCst), steps);
}

#[test]
fn a_full_queue_refuses_at_once_and_recovers() {
    rig::register("queue:0");
    let server = Running::tiny(|config| {
        (config.preset.load, config.queue) = (config.preset.load.clone().device("queue:0"), 3)
    });
    let first = server.start(json!({ "prompt": ["a", "b"], "max_tokens": 8000 }));
    eventually(|| server.metric("queue_places", "") == 2);
    let short = |n: usize| server.complete(json!({ "prompt": "a", "max_tokens": 1, "n": n }));
    let refusal = short(2);
    refusal.is_refusal(429, "queue of 3");
    assert!(refusal.head.contains("retry-after: 1") && short(1).status == 200);
    drop(first);
    eventually(|| short(5).status == 200);
}

#[test]
fn a_lost_device_fails_health_and_every_request() {
    let (rig, server) = (rig::register("lost:0"), rigged("lost:0", 2));
    let requests = [true, false, false].map(|streams| server.start(endless(streams)));
    eventually(|| server.metric("sequences", "") == 3);
    assert_eq!(server.ask("GET /health", &[]).status, 200);
    rig.is_lost.store(true, SeqCst);
    let [streamed, running, waiting] = requests.map(Answer::read);
    assert_eq!(serde_json::from_str::<Value>(streamed.last_event()).unwrap(), running.json());
    for answer in [running, waiting, server.complete(endless(true)), server.ask("GET /health", &[])] {
        answer.is_refusal(503, "the rig is lost");
    }
}

#[test]
fn stalled_clients_hold_up_nobody_and_are_dropped() {
    let server = Running::tiny(|config| (config.client_timeout, config.queue) = (Duration::from_secs(2), 8));
    let mut half_a_head = server.connect(b"POST /v1/comp");
    let half_a_body = server.send("POST /v1/completions", &["Content-Length: 9"], b"{");
    // Some 20 MB, which is more than a socket holds.
    let message = json!({ "role": "user", "content": "a" });
    let flood = json!({ "messages": [message], "n": 8, "max_tokens": 2000, "stream": true, "logprobs": true, "top_logprobs": 20 });
    let mut deaf = server.send("POST /v1/chat/completions", &[], flood.to_string().as_bytes());
    eventually(|| server.metric("generated_tokens", "") > 0 && server.metric("queue_places", "") == 0);
    assert_eq!(server.complete(json!({ "prompt": "a", "stream": true })).last_event(), "[DONE]");

    Answer::read(half_a_body).is_refusal(408, "too long");
    assert_eq!(half_a_head.read(&mut [0]).unwrap(), 0);
    (server.stop)();
    eventually(|| server.thread.is_finished());
    let mut heard = vec![];
    let _ = deaf.read_to_end(&mut heard);
    assert!(!heard.is_empty() && !String::from_utf8_lossy(&heard).contains("[DONE]"));
}

#[test]
fn stopping_finishes_what_has_begun_and_takes_no_more() {
    rig::register("drain:0");
    let server = rigged("drain:0", 1);
    let _idle = server.connect(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n");
    let requests = [(); 2].map(|()| server.start(json!({ "prompt": "a", "max_tokens": 100 })));
    eventually(|| server.metric("sequences", "") == 2);
    (server.stop)();
    eventually(|| TcpStream::connect(server.address).is_err());
    assert_eq!(
        requests.map(|request| Answer::read(request).json()["usage"]["completion_tokens"].clone()),
        [100; 2]
    );
    eventually(|| server.thread.is_finished());
}

#[test]
fn replies_that_evict_each_other_are_those_of_each_alone() {
    let server = Running::loading(|load| load.context(512));
    let prompts: Vec<_> = (0..6).map(|index| tiny::prompt()[index..40 + index].to_vec()).collect();
    let texts = |prompts: &[Vec<u32>]| {
        let reply = server.complete(json!({ "prompt": prompts, "max_tokens": 400, "seed": 1 })).json();
        Vec::from_iter(reply["choices"].as_array().unwrap().iter().map(|choice| choice["text"].clone()))
    };
    assert_eq!(prompts.chunks(1).flat_map(texts).collect::<Vec<_>>(), texts(&prompts));
    assert!(server.metric("evictions", "") > 0 && server.metric("cache_pages", "in_use") == 0);
}

/// A folder with the models `one` and `more/two`, and a damaged one.
fn folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in ["one", "more/two", "damaged"] {
        tiny::install("llama_3", &folder.path().join(name));
        tiny::configure(&folder.path().join(name), "max_position_embeddings", 8192.into());
    }
    std::fs::write(folder.path().join("damaged/model.safetensors"), "<html>").unwrap();
    folder
}

fn loaded(server: &Running) -> Value {
    let list = server.ask("GET /v1/models", &[]).json();
    let entry = |model: &Value| (model["id"].as_str().unwrap().to_owned(), model["loaded"].clone());
    list["data"].as_array().unwrap().iter().map(entry).collect()
}

#[test]
fn a_folders_models_load_on_demand_and_unload_when_idle() {
    let (rig, folder) = (rig::register("idle:0"), folder());
    let mut config = config(folder.path());
    (config.preset.load, config.idle) = (config.preset.load.device("idle:0"), Duration::ZERO);
    let server = Running::new(config);
    tiny::install("llama_3", &folder.path().join("late"));
    assert_eq!(loaded(&server), json!({ "more/two": false, "one": false }));
    server.complete(json!({ "prompt": "a" })).is_refusal(400, "'model' is missing");
    server.complete(json!({ "prompt": "a", "model": "late" })).is_refusal(404, "offers 'more/two', 'one'");

    // This outlasts several looks for idle models.
    let request = server.start(json!({ "prompt": "a", "model": "one", "max_tokens": 60 }));
    eventually(|| loaded(&server) == json!({ "more/two": false, "one": true }));
    assert_eq!(Answer::read(request).json()["device"]["id"], "idle:0");
    eventually(|| loaded(&server)["one"] == false && rig.programs.load(SeqCst) == 0);
    std::fs::remove_dir_all(folder.path().join("one")).unwrap();
    server.complete(json!({ "prompt": "a", "model": "one" })).is_refusal(500, "one");
    assert_eq!(server.complete(json!({ "prompt": "a", "model": "more/two" })).status, 200);
}

#[test]
fn an_idle_model_makes_room_and_a_busy_one_sends_nobody_to_a_lesser_device() {
    let (_, folder) = (rig::register("room:0"), folder());
    let mut config = config(folder.path());
    config.preset.load = config.preset.load.device("room:0,cpu");
    let server = Running::new(config);
    let two = || server.complete(json!({ "prompt": "a", "model": "more/two", "max_tokens": 1 }));
    let busy = server.start(json!({ "prompt": "a", "model": "one", "max_tokens": 8000 }));
    eventually(|| server.metric("generated_tokens", "") > 0);
    two().is_refusal(503, "in use");
    drop(busy);
    eventually(|| server.metric("queue_places", "") == 0);
    assert_eq!(two().json()["device"]["id"], "room:0");
    assert_eq!(loaded(&server), json!({ "more/two": true, "one": false }));
}
