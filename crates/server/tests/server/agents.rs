//! What agents' routes share: the guards, the keep-alives, and bearing any JSON.

use std::io::{BufRead, BufReader};
use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::client::Answer;
use crate::{Running, config, rig};

/// Each route with a streamed request for a reply to `text`, and where its errors have their message.
fn requests(text: &str) -> [(&'static str, Value, &'static str); 4] {
    let messages = json!([{ "role": "user", "content": text }]);
    [
        ("/v1/chat/completions", json!({ "messages": messages, "stream": true }), "/error/message"),
        ("/v1/responses", json!({ "input": text, "stream": true }), "/error/message"),
        (
            "/v1/messages?beta=true",
            json!({ "messages": messages, "max_tokens": 8000, "stream": true }),
            "/error/message",
        ),
        ("/api/chat", json!({ "messages": messages }), "/error"),
    ]
}

fn post(server: &Running, route: &str, headers: &[&str], request: &Value) -> std::net::TcpStream {
    let mut request = request.clone();
    request["model"] = server.ask("GET /v1/models", &["x-api-key: secret"]).json()["data"][0]["id"].take();
    server.send(&format!("POST {route}"), headers, request.to_string().as_bytes())
}

#[test]
fn every_route_is_behind_the_key_and_the_check_of_origins() {
    let server = Running::tiny(|config| config.api_key = Some("secret".into()));
    let others = ["/v1/messages/count_tokens", "/v1/responses/input_tokens"]
        .map(|it| (it, json!({}), "/error/message"));
    for (route, request, message) in requests("a").into_iter().chain(others) {
        let foreign = ["x-api-key: secret", "Origin: http://elsewhere.example"];
        for (headers, status, words) in
            [(&["x-api-key: other"][..], 401, "API key"), (&foreign, 403, "elsewhere")]
        {
            let answer = Answer::read(post(&server, route, headers, &request));
            assert_eq!(answer.status, status, "{route}");
            assert!(answer.json().pointer(message).unwrap().as_str().unwrap().contains(words), "{answer:?}");
        }
    }
    for line in ["GET /v1/responses/resp_1", "DELETE /v1/responses/resp_1"] {
        assert_eq!(
            [&[][..], &["x-api-key: secret"]].map(|headers| server.ask(line, headers).status),
            [401, 404]
        );
    }
}

#[test]
fn a_stream_shows_life_through_a_long_prefill_and_ends_with_the_failure_of_its_device() {
    let rig = rig::register("keepalive:0");
    let server = Running::loading(|load| load.device("keepalive:0"));
    // The rig takes 18 seconds for one such prompt.
    let streams = requests(&"a".repeat(7200))
        .map(|(route, request, _)| BufReader::new(post(&server, route, &[], &request)));
    let signs =
        [(": keep-alive", 1), ("event: response.in_progress", 2), ("event: ping", 1), ("\"done\":false", 1)];
    let mut streams = streams.map(|stream| stream.lines().map(Result::unwrap));
    for (lines, (sign, count)) in streams.iter_mut().zip(signs) {
        assert_eq!(lines.next().unwrap(), "HTTP/1.1 200 OK", "{:?}", lines.last());
        assert!(lines.filter(|line| line.contains(sign)).nth(count - 1).is_some(), "no {sign}");
    }
    assert_eq!(server.metric("generated_tokens", ""), 0);

    rig.is_lost.store(true, SeqCst);
    let failures =
        [r#"data: {"error":{"#, r#""type":"response.failed""#, r#""type":"api_error""#, r#"{"error":""#];
    for (lines, failure) in streams.into_iter().zip(failures) {
        let last = lines.filter(|line| line.contains('{')).last().unwrap();
        assert!(last.contains(failure) && last.contains("the rig is lost"), "{last}");
    }
}

/// The path of every value within `value`.
fn pointers(value: &Value, path: &str) -> Vec<String> {
    let inner: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(name, value)| (name.clone(), value)).collect(),
        Value::Array(items) => {
            items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()
        }
        _ => vec![],
    };
    let each =
        |(name, value)| [vec![format!("{path}/{name}")], pointers(value, &format!("{path}/{name}"))].concat();
    inner.into_iter().flat_map(each).collect()
}

#[test]
fn any_value_in_any_field_is_answered_or_refused_by_a_name() {
    let server = Running::new(config("../surefoot/tests/library/fixtures/scripted".as_ref()));
    let (schema, text) = (json!({ "type": "object" }), json!({ "type": "text", "text": "a" }));
    let message = json!({
        "max_tokens": 1, "system": [text], "stop_sequences": ["b"], "stream": false, "top_k": 1,
        "thinking": { "type": "enabled", "budget_tokens": 1, "display": "omitted" },
        "output_config": { "effort": "low", "format": { "type": "json_schema", "schema": schema } },
        "tools": [{ "name": "f", "description": "a", "input_schema": schema, "strict": true, "defer_loading": false }],
        "tool_choice": { "type": "auto", "disable_parallel_tool_use": true },
        "messages": [
            { "role": "user", "content": [{ "type": "document", "title": "a", "source": { "type": "text", "data": "a" } }] },
            { "role": "assistant", "content": [
                { "type": "thinking", "thinking": "", "signature": "surefoot1:YQ==" },
                { "type": "tool_use", "id": "c", "name": "f", "input": {} },
            ] },
            { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "c", "content": [text] }] },
        ],
    });
    let function = json!({ "type": "function", "name": "f", "parameters": schema });
    let custom = json!({ "type": "custom", "name": "g", "format": { "type": "grammar", "syntax": "regex", "definition": "a" } });
    let response = json!({
        "max_output_tokens": 1, "instructions": "a", "store": true, "include": ["a"], "parallel_tool_calls": true,
        "reasoning": { "effort": "low", "summary": "auto" },
        "text": { "format": { "type": "json_schema", "schema": schema } },
        "tools": [{ "type": "namespace", "name": "n", "tools": [function] }, custom],
        "tool_choice": { "type": "allowed_tools", "mode": "auto", "tools": [{ "type": "custom", "name": "g" }] },
        "input": [
            { "role": "user", "content": [text] },
            { "type": "reasoning", "summary": [text], "encrypted_content": "a" },
            { "type": "function_call", "call_id": "c", "namespace": "n", "name": "f", "arguments": "{}" },
            { "type": "function_call_output", "call_id": "c", "output": "a" },
            { "type": "additional_tools", "tools": [function] },
        ],
    });
    for (route, request) in [("/v1/messages", message), ("/v1/responses", response)] {
        let answer = Answer::read(post(&server, route, &[], &request));
        assert_eq!(answer.status, 200, "{answer:?}");
        for pointer in pointers(&request, "") {
            for other in [json!(-1.5), json!("é\n"), json!([7]), json!({ "type": [] })] {
                let mut changed = request.clone();
                *changed.pointer_mut(&pointer).unwrap() = other;
                let answer = Answer::read(post(&server, route, &[], &changed));
                let error = &answer.json()["error"];
                let is_named = error["param"].is_string()
                    || error["message"].as_str().is_some_and(|it| it.starts_with('\''));
                assert!(answer.status == 200 || answer.status == 400 && is_named, "{pointer}: {answer:?}");
            }
        }
    }
}
