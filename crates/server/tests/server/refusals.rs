use serde_json::{Value, json};

use crate::Running;
use crate::client::Answer;

fn with(mut request: Value, more: &Value) -> Vec<u8> {
    more.as_object().unwrap().iter().for_each(|(name, value)| request[name] = value.clone());
    request.to_string().into_bytes()
}

#[test]
fn a_parameter_is_honoured_or_refused_by_name() {
    let server = Running::tiny(|_| ());
    let tool = |function: Value| json!({ "tools": [{ "type": "function", "function": function }] });
    let said = |message: Value| json!({ "messages": [message] });
    let shared = [
        (json!({ "mirostat": 2 }), "mirostat"),
        (json!({ "temperature": "hot" }), "temperature"),
        (json!({ "temperature": 2.5 }), "temperature"),
        (json!({ "top_p": 1e99 }), "top_p"),
        (json!({ "n": 0 }), "n"),
        (json!({ "n": 129 }), "n"),
        (json!({ "max_tokens": -1 }), "max_tokens"),
        (json!({ "max_tokens": 1.5 }), "max_tokens"),
        (json!({ "stop": [""] }), "stop"),
        (json!({ "stop": vec!["a"; 33] }), "stop"),
        (json!({ "logit_bias": { "a": 1 } }), "logit_bias"),
        (json!({ "logit_bias": { "1": 101 } }), "logit_bias"),
        (json!({ "repeat_penalty": 1.1, "repetition_penalty": 1.2 }), "repetition_penalty"),
        (
            json!({ "stream_options": { "continuous_usage_stats": true } }),
            "stream_options.continuous_usage_stats",
        ),
        (json!({ "response_format": { "type": "xml" } }), "response_format.type"),
        (json!({ "response_format": { "type": "json_schema" } }), "response_format.json_schema"),
    ];
    let chat = [
        (json!({ "messages": [] }), "messages"),
        (said(json!("Hello")), "messages[0]"),
        (said(json!({ "role": "robot", "content": "a" })), "messages[0].role"),
        (said(json!({ "role": "user" })), "messages[0].content"),
        (
            said(json!({ "role": "user", "content": [{ "type": "image_url" }] })),
            "messages[0].content[0].image_url",
        ),
        (said(json!({ "role": "user", "content": [{ "type": "file" }] })), "messages[0].content[0].type"),
        (
            said(
                json!({ "role": "assistant", "tool_calls": [{ "function": { "name": "f", "arguments": 1 } }] }),
            ),
            "messages[0].tool_calls[0].function.arguments",
        ),
        (json!({ "max_completion_tokens": 2 }), "max_completion_tokens"),
        (json!({ "top_logprobs": 2 }), "top_logprobs"),
        (json!({ "modalities": ["audio"] }), "modalities"),
        (json!({ "reasoning_effort": "ludicrous" }), "reasoning_effort"),
        (json!({ "functions": [] }), "functions"),
        (json!({ "chat_template_kwargs": { "messages": [] } }), "chat_template_kwargs"),
        (json!({ "tool_choice": "required" }), "tool_choice"),
        (json!({ "tools": [{ "type": "custom" }] }), "tools[0].type"),
        (tool(json!({ "name": "a\"b" })), "tools[0].function.name"),
        (tool(json!({ "name": "f", "parameters": { "type": "array" } })), "tools[0].function.parameters"),
    ];
    let completions = [
        (json!({ "prompt": [] }), "prompt"),
        (json!({ "prompt": [1, "a"] }), "prompt"),
        (json!({ "prompt": vec!["a"; 129] }), "prompt"),
        (json!({ "prompt": ["a", "b"], "n": 65 }), "n"),
        (json!({ "suffix": "b" }), "suffix"),
        (json!({ "best_of": 3 }), "best_of"),
    ];
    for (line, mut usual, own) in [
        ("POST /v1/chat/completions", said(json!({ "role": "user", "content": "a" })), &chat[..]),
        ("POST /v1/completions/", json!({ "prompt": "a" }), &completions),
    ] {
        usual["max_tokens"] = json!(1.0);
        let answer = |more| Answer::read(server.send(line, &[], &with(usual.clone(), more)));
        for (more, param) in shared.iter().chain(own) {
            let answer = answer(more);
            answer.is_refusal(400, param);
            assert_eq!(answer.json()["error"]["param"], *param);
        }
        let (neutral, unknown) =
            (json!({ "audio": null, "top_k": -1, "store": true }), json!({ "logit_bias": { "67": 1 } }));
        assert_eq!(answer(&neutral).status, 200);
        answer(&unknown).is_refusal(400, "below 67");
    }
    server.complete(json!({ "prompt": [1, 67] })).is_refusal(400, "token 67");
    server.complete(json!({ "prompt": ["a", ""] })).is_refusal(400, "no tokens");
    assert_eq!([server.metric("queue_places", ""), server.metric("sequences", "")], [0, 0]);
}

#[test]
fn a_body_past_a_limit_is_refused_without_being_read_or_parsed() {
    let server = Running::tiny(|_| ());
    let post =
        |headers: &[&str], body: &[u8]| Answer::read(server.send("POST /v1/completions", headers, body));
    post(&["Content-Length: 8000001"], b"").is_refusal(413, "8000000 bytes");
    let head =
        "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\nConnection: close";
    let chunks = format!("{head}\r\n\r\n{}", format!("f4240\r\n{}\r\n", " ".repeat(1_000_000)).repeat(9));
    Answer::read(server.connect(chunks.as_bytes())).is_refusal(413, "8000000 bytes");
    post(&[], "[".repeat(65).as_bytes()).is_refusal(400, "limit of 64");
    post(&[], "[],".repeat(500_001).as_bytes()).is_refusal(400, "1000000 values");
    post(&[], b"{'prompt': 'a'}").is_refusal(400, "line 1 column 2");
    post(&[], b"[]").is_refusal(400, "JSON object");
    post(&[], b"{\"prompt\": \"\xe9\"}").is_refusal(400, "not text");
    let quoted = json!({ "prompt": "[\"".repeat(100), "max_tokens": 1 });
    assert_eq!(post(&[], format!("\u{feff}{quoted}").as_bytes()).status, 200);
    server.ask("GET /v1/completions", &[]).is_refusal(405, "takes POST");
    server.ask("POST /chat/completions", &[]).is_refusal(404, "start with /v1");
}

#[test]
fn work_that_is_far_too_large_is_refused_and_the_server_lives() {
    let (server, word) = (Running::tiny(|_| ()), "a".repeat(7_800_000));
    let chat = |more: Value| {
        let request =
            with(json!({ "messages": [{ "role": "user", "content": "a" }], "max_tokens": 1 }), &more);
        Answer::read(server.send("POST /v1/chat/completions", &[], &request))
    };
    server.complete(json!({ "prompt": word })).is_refusal(400, "8 MB of text");
    server.complete(json!({ "prompt": word[..200_000] })).is_refusal(400, "about 200000 tokens");
    chat(json!({ "messages": [{ "role": "user", "content": word }] })).is_refusal(400, "8 MB of text");
    let properties: Value = (0..10_000).map(|at| (format!("p{at}"), json!({}))).collect();
    let format = json!({ "type": "json_schema", "json_schema": { "schema": { "properties": properties } } });
    chat(json!({ "response_format": format })).is_refusal(400, "10000 properties");
    let echoes = json!({ "prompt": word[..8000], "n": 128, "echo": true, "logprobs": 20 });
    server.complete(echoes).is_refusal(400, "log probabilities");
    chat(json!({ "messages": "Hello" })).is_refusal(400, "a list of one message or more");
    chat(json!({ "reasoning_effort": 3 })).is_refusal(400, "must be one of");
    assert_eq!(chat(json!({ "reasoning_effort": "high" })).status, 200);
}

#[test]
fn requests_of_different_owners_share_no_prefix() {
    let server = Running::tiny(|_| ());
    let cached = |owner: &Value| {
        let request = with(json!({ "prompt": "a".repeat(70), "max_tokens": 1 }), owner);
        let reply = Answer::read(server.send("POST /v1/completions", &[], &request)).json();
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    let named = ["cache_salt", "user", "safety_identifier"].map(|name| json!({ name: "a" }));
    for owner in
        named.iter().chain(&[json!({}), json!({ "user": "b" }), json!({ "user": "a", "cache_salt": "a" })])
    {
        assert_eq!([cached(owner), cached(owner)], [0, 69], "{owner}");
    }
}

#[test]
fn a_prompt_is_never_cut_and_a_reply_ends_with_the_context() {
    let server = Running::loading(|load| load.context(32));
    let refusal = server.complete(json!({ "prompt": "a".repeat(33), "stream": true }));
    refusal.is_refusal(400, "33 tokens, and the context holds 32");
    assert_eq!(refusal.json()["error"]["code"], "context_length_exceeded");
    let reply = server.complete(json!({ "prompt": "a".repeat(30), "max_tokens": 1u64 << 60 })).json();
    assert_eq!(
        json!([reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]]),
        json!([3, "length"])
    );
}
