use serde_json::json;

use crate::client::Answer;
use crate::{Running, tiny};

#[test]
fn each_request_gets_the_adapter_that_it_names() {
    for device in tiny::devices() {
        let [all, head] =
            ["llama_3", "llama_3_head"].map(|name| tiny::adapter(name).to_str().unwrap().to_owned());
        let server = Running::tiny(|config| {
            (config.adapters, config.load) =
                (vec![all, format!("head={head}")], config.load.clone().device(device));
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
