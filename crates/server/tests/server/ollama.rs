//! What Ollama's own client cannot bring about: a long wait and a failure within a stream.

use std::io::{BufRead, BufReader};
use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::{Running, rig};

#[test]
fn a_stream_has_only_lines_of_json_while_it_waits_and_when_it_fails() {
    let rig = rig::register("ollama:0");
    let server = Running::loading(|load| load.device("ollama:0"));
    let model = server.ask("GET /api/tags", &[]).json()["models"][0]["name"].clone();
    // Its prompt takes 20 seconds or more.
    let request = json!({ "model": model, "messages": [{ "role": "user", "content": "b".repeat(8000) }] });
    let stream = BufReader::new(server.send("POST /api/chat", &[], request.to_string().as_bytes()));
    let mut lines =
        stream.lines().filter_map(|line| serde_json::from_str(&line.unwrap()).ok().filter(Value::is_object));
    let first = lines.next().unwrap();
    assert_eq!(
        (&first["message"], &first["done"]),
        (&json!({ "role": "assistant", "content": "" }), &json!(false))
    );
    assert_eq!(server.metric("generated_tokens", ""), 0);
    rig.is_lost.store(true, SeqCst);
    assert!(lines.last().unwrap()["error"].as_str().unwrap().contains("the rig is lost"));
}
