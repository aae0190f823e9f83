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
