use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use surefoot::{ErrorKind, FinishReason, Message, Model, Options, Reply};

use crate::tiny;

fn load(name: &str, device: &str) -> Model {
    Model::builder(tiny::model(name).path()).device(device).batch_size(4).load().unwrap()
}

/// Each token of the reply is the likeliest when its whole sequence is computed afresh and alone.
fn assert_greedy(model: &Model, reply: &Reply) {
    let logits = model.logits(&[reply.prompt_tokens(), reply.tokens()].concat()).unwrap();
    let rows = &logits[reply.prompt_tokens().len() - 1..];
    reply.tokens().iter().zip(rows).for_each(|(&token, row)| tiny::assert_greedy(token, row));
}

#[test]
fn a_batch_draws_the_tokens_that_transformers_would() {
    let (prompt, expected) = (tiny::prompt(), tiny::logits("gemma3"));
    for device in tiny::devices() {
        let prompts = (1..=prompt.len()).map(|len| &prompt[..len]);
        let replies = load("gemma3", &device).batch(prompts, &Options::new().max_tokens(1));
        assert_eq!(replies.len(), expected.len());
        replies
            .into_iter()
            .zip(&expected)
            .for_each(|(reply, row)| tiny::assert_greedy(reply.unwrap().tokens()[0], row));
    }
}

#[test]
fn replies_are_the_same_alone_in_a_batch_and_on_threads() {
    let prompt = tiny::prompt();
    let prompts: Vec<_> = (0..9).map(|index| &prompt[index % 3..20 + 13 * index]).collect();
    let options = Options::new().max_tokens(90);
    for (device, name) in tiny::devices().iter().flat_map(|device| [(device, "llama_3"), (device, "gemma3")])
    {
        let model = load(name, device);
        let batched = model.batch(prompts.iter().copied(), &options);
        let threaded: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> =
                prompts.iter().map(|&prompt| scope.spawn(|| model.generate(&*prompt, &options))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        for ((&prompt, batched), threaded) in prompts.iter().zip(batched).zip(threaded) {
            let replies = [model.generate(prompt, &options), batched, threaded].map(Result::unwrap);
            for reply in &replies {
                assert_eq!((reply.prompt_tokens(), reply.tokens().len()), (prompt, 90));
                assert_greedy(&model, reply);
                // A GPU rounds differently for another batch size, which can break a tie.
                assert!(device != "cpu" || reply.tokens() == replies[0].tokens());
            }
        }
    }
}

#[test]
fn one_bad_prompt_does_not_spoil_a_batch() {
    let replies =
        load("llama_3", "cpu").batch(["a", &"b".repeat(257), "", "c"], &Options::new().max_tokens(2));
    let kinds: Vec<_> = replies.iter().map(|reply| reply.as_ref().err().map(|error| error.kind())).collect();
    assert_eq!(kinds, [None, Some(ErrorKind::ContextLength), Some(ErrorKind::Input), None]);
}

#[test]
fn a_chat_takes_earlier_turns_from_the_cache() {
    for device in tiny::devices() {
        let (model, options) = (load("gemma3", &device), Options::new().max_tokens(8));
        let mut messages = vec![Message::system("Be brief."), Message::user("Why is the sky blue?")];
        let first = model.chat(&messages, &options).unwrap();
        assert_eq!(tiny::spell(first.prompt_tokens()), "<s>s:Be brief.\n<s>u:Why is the sky blue?\n<s>a:");
        messages.extend([Message::assistant(tiny::spell(first.tokens())), Message::user("And the sea?")]);
        let second = model.chat(&messages, &options).unwrap();
        assert_eq!((first.cached_tokens(), second.cached_tokens()), (0, first.prompt_tokens().len() + 7));
        assert_greedy(&model, &second);
    }
}

#[test]
fn a_reply_that_a_stop_string_ended_is_found_in_the_cache_too() {
    let options = Options::new().max_tokens(30).seed(1).temperature(5.0);
    let whole = load("llama_3", "cpu").generate("Once", &options).unwrap();
    let (model, stop) = (load("llama_3", "cpu"), whole.text().chars().skip(20).take(4).collect::<String>());
    let first = model.generate("Once", &options.clone().stop(stop)).unwrap();
    let said = (0..).find(|&len| model.detokenize(&first.tokens()[..len]).unwrap() == first.text()).unwrap();
    let next = [first.prompt_tokens(), &first.tokens()[..said], &[1, 1]].concat();
    assert_eq!(model.generate(&next, &options).unwrap().cached_tokens(), next.len() - 2);
}

#[test]
fn a_stream_adds_up_to_the_reply_and_holds_back_a_stop_string() {
    let (model, options) = (load("llama_3", "cpu"), Options::new().max_tokens(60).seed(1).temperature(5.0));
    let whole = model.generate("Once", &options).unwrap();
    let pieces =
        |options: &Options| model.stream("Once", options).unwrap().map(Result::unwrap).collect::<Vec<_>>();
    assert!(pieces(&options).len() > 40);
    assert_eq!(pieces(&options).concat(), whole.text());

    let stop: String = whole.text().chars().skip(20).take(4).collect();
    let (before, _) = whole.text().split_once(&stop).unwrap();
    let options = options.stop(stop);
    assert_eq!(pieces(&options).concat(), before);
    assert_eq!(model.generate("Once", &options).unwrap().finish_reason(), FinishReason::Stop);
}

#[test]
fn cancelling_keeps_the_text_so_far() {
    let flag = Arc::new(AtomicBool::new(false));
    let mut stream =
        load("llama_3", "cpu").stream("Once", &Options::new().cancel_flag(Arc::clone(&flag))).unwrap();
    let text: String = stream.by_ref().take(5).map(Result::unwrap).collect();
    flag.store(true, SeqCst);
    let reply = stream.finish().unwrap();
    assert_eq!((reply.text(), reply.finish_reason()), (text.as_str(), FinishReason::Cancelled));
}

#[test]
fn streams_that_are_dropped_give_their_pages_back() {
    // The cache has four pages, which a reply that fills the context needs all of.
    let model = load("llama_3", "cpu");
    for len in 1..40 {
        assert!(model.stream(&tiny::prompt()[len..len + 90], &Options::new()).unwrap().next().is_some());
    }
    let reply = model.generate("a", &Options::new()).unwrap();
    assert_eq!((reply.tokens().len(), reply.finish_reason()), (256, FinishReason::Context));
}

#[test]
fn a_seed_draws_a_reply_again() {
    let (model, options) = (load("llama_3", "cpu"), Options::new().max_tokens(40).temperature(5.0));
    let [first, second] = [(); 2].map(|()| model.generate("a", &options).unwrap());
    assert_ne!(first.tokens(), second.tokens());
    assert_eq!(model.generate("a", &options.seed(first.seed())).unwrap().tokens(), first.tokens());
}

#[test]
fn the_repeat_penalty_covers_the_prompt_and_the_reply() {
    for device in tiny::devices() {
        let model = load("llama_3", &device);
        let reply = model.generate("abcdef", &Options::new().max_tokens(20).repeat_penalty(3.0)).unwrap();
        let all = [reply.prompt_tokens(), reply.tokens()].concat();
        for (position, mut row) in model.logits(&all[..25]).unwrap().into_iter().enumerate().skip(5) {
            for (_, logit) in (0..).zip(&mut row).filter(|(token, _)| all[..=position].contains(token)) {
                *logit = if *logit > 0.0 { *logit / 3.0 } else { *logit * 3.0 };
            }
            tiny::assert_greedy(all[position + 1], &row);
        }
    }
}

#[test]
fn presence_and_frequency_penalties_cover_only_the_reply() {
    for device in tiny::devices() {
        let model = load("llama_3", &device);
        let options = Options::new().max_tokens(60).presence_penalty(1.5).frequency_penalty(-0.75);
        let reply = model.generate("abcdef", &options).unwrap();
        let logits = model.logits(&[reply.prompt_tokens(), reply.tokens()].concat()).unwrap();
        for (at, (&token, mut row)) in reply.tokens().iter().zip(logits.into_iter().skip(5)).enumerate() {
            for (id, logit) in (0..).zip(&mut row) {
                let count = reply.tokens()[..at].iter().filter(|&&drawn| drawn == id).count() as f32;
                *logit -= 1.5 * count.min(1.0) - 0.75 * count;
            }
            tiny::assert_greedy(token, &row);
        }
    }
}

#[test]
fn a_schema_holds_each_reply_of_a_batch_and_ends_it() {
    // The tiny vocabulary has no digits, brackets or quotes.
    let schema = r#"{"anyOf": [{"type": "null"}, {"type": "boolean"}]}"#;
    for device in tiny::devices() {
        let (model, options) =
            (load("llama_3", &device), Options::new().temperature(20.0).json_schema(schema));
        let mut values = std::collections::BTreeSet::new();
        for reply in model.batch(["a"; 60], &options).into_iter().map(Result::unwrap) {
            let value: serde_json::Value = serde_json::from_str(reply.text()).unwrap();
            assert_eq!(reply.finish_reason(), FinishReason::Stop);
            values.insert(value.to_string());
        }
        assert_eq!(Vec::from_iter(values), ["false", "null", "true"]);
    }
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_by_name() {
    let model = load("llama_3", "cpu");
    for (schema, words) in [
        ("{type: object}", "not JSON"),
        ("[]", "not a JSON object"),
        (r#"{"type": "array", "uniqueItems": true}"#, "uniqueItems"),
        (r#"{"type": "string", "pattern": "(?=a)b"}"#, "look-around"),
        (r#"{"type": "integer"}"#, "no token"),
        (r#"{"$ref": "other.json"}"#, "other.json"),
        (r#"{"type": "integer", "minimum": 2, "maximum": 1}"#, "minimum"),
    ] {
        let error = model.generate("a", &Options::new().json_schema(schema)).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(words), "{error}");
    }
}
