use serde_json::{Value, json};

use crate::client::Answer;
use crate::tiny::{self, letters};
use crate::{Running, config};

#[test]
fn hybrid_and_windowed_models_report_what_they_reuse() {
    for name in ["qwen3_5", "gemma3"] {
        let model = tiny::forgetful(name);
        let server = Running::new(config(model.path()));
        let share = |messages: &[Value]| {
            let request = json!({ "messages": messages, "max_tokens": 3, "n": 2 }).to_string();
            let answer = Answer::read(server.send("POST /v1/chat/completions", &[], request.as_bytes()));
            assert_eq!(answer.status, 200, "{answer:?}");
            let usage = &answer.json()["usage"];
            usage["prompt_tokens_details"]["cached_tokens"].as_f64().unwrap()
                / usage["prompt_tokens"].as_f64().unwrap()
        };
        let turn = |role, seed, len| json!({ "role": role, "content": letters(seed, len) });
        let thought = json!({ "role": "assistant", "reasoning_content": letters(2, 400), "content": "Go" });
        // The server first meets this agent in the middle of its work.
        let mut messages =
            vec![turn("system", 0, 1500), turn("user", 1, 400), thought, turn("assistant", 3, 20)];
        assert_eq!(share(&messages), 0.0);
        messages.extend([turn("assistant", 4, 20), turn("assistant", 5, 20)]);
        let next = share(&messages);
        messages.extend([turn("assistant", 6, 10), turn("user", 7, 20)]);
        let shares = [next, share(&messages), share(&[turn("system", 0, 1500), turn("user", 8, 30)])];
        println!("{name}: {shares:.3?}");
        assert!(shares.iter().all(|&share| share > 0.9));
        assert_eq!(server.metric("state_slots", "in_use"), 0);
        assert_eq!(server.metric("state_slots", "cached") > 0, name == "qwen3_5");
    }
}

#[test]
fn a_checkpoint_serves_only_the_adapter_that_made_it() {
    let model = tiny::forgetful("qwen3_5");
    let start = || {
        let mut config = config(model.path());
        config.adapters = vec![format!("tuned={}", tiny::fixture("../adapter_fixtures/qwen3_5").display())];
        Running::new(config)
    };
    // Gives the tokens that were reused, and the log probability of the likeliest next one.
    let ask = |server: &Running, name: &Value, ending| {
        let prompt = letters(0, 1000) + &letters(ending, 10);
        let request =
            json!({ "model": name, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 1 });
        let answer = Answer::read(server.start(request)).json();
        let cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
        (cached, answer["choices"][0]["logprobs"]["token_logprobs"][0].as_f64().unwrap())
    };
    let server = start();
    let names = [0, 1].map(|at| server.ask("GET /v1/models", &[]).json()["data"][at]["id"].clone());
    assert_eq!(names.each_ref().map(|name| ask(&server, name, 1).0), [0, 0]);
    let [base, tuned] = names.each_ref().map(|name| {
        let ((cached, warm), (_, cold)) = (ask(&server, name, 2), ask(&start(), name, 2));
        assert!(cached > 900 && (warm - cold).abs() < 1e-4, "{name}: {cached} reused, {warm} for {cold}");
        warm
    });
    assert!((base - tuned).abs() > 0.01, "the adapter changes too little");
}
