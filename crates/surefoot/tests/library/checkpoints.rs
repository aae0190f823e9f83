//! Models that do not keep every position: recurrent state in company, and the reuse of prompts from checkpoints.

use surefoot::{EmbedOptions, Embedder, Message, Model, Options, Prompt, Reply, json};

use crate::tiny::{self, letters};

/// A hybrid, a hybrid with experts, a model with windows in most layers, and one with windows in all. Then those that
/// keep more: n-grams and an indexer's keys, shared caches, convolutions, and a cache for each pass.
const MODELS: [&str; 8] =
    ["qwen3_5", "qwen3_5_moe", "gemma3", "mistral", "qwen4_moe", "gemma4", "lfm2", "inkling2_loop"];

/// For a reply of letters, which a next turn repeats token for token.
pub fn in_letters(len: usize) -> Options {
    let options = Options::new().max_tokens(len).temperature(1.0).seed(1).logprobs(0);
    (0..3).chain(55..67).fold(options, |options, token| options.logit_bias(token, -100.0))
}

/// Holds if the reply's log probabilities are those of its tokens computed afresh and alone.
#[track_caller]
pub fn assert_as_alone(model: &Model, reply: &Reply) {
    let afresh = model.logprobs(&[reply.prompt_tokens(), reply.tokens()].concat(), &Options::new()).unwrap();
    let pairs = reply.logprobs().iter().zip(&afresh[reply.prompt_tokens().len()..]);
    let error = pairs.map(|(a, b)| (a.logprob - b.logprob).abs()).sum::<f32>() / reply.tokens().len() as f32;
    assert!(error < 0.02, "log probabilities are off by {error} on average");
}

/// Holds if the reply reused over 90% of its prompt, and is none the worse for it.
#[track_caller]
fn assert_reused(model: &Model, what: &str, reply: &Reply) {
    let (cached, whole) = (reply.cached_tokens(), reply.prompt_tokens().len());
    println!("{what}: {cached} of {whole} tokens were reused");
    assert!(10 * cached > 9 * whole);
    assert_as_alone(model, reply);
}

#[test]
fn later_turns_and_other_conversations_reuse_a_long_prompt() {
    for (device, name) in tiny::devices().iter().flat_map(|it| MODELS.map(|name| (it, name))) {
        println!("{name} on {device}");
        let folder = tiny::forgetful(name);
        let [model, judge] =
            [(); 2].map(|()| Model::builder(folder.path()).device(device).batch_size(1).load().unwrap());
        let ask = |messages: &[Message], len| model.chat(messages, &in_letters(len)).unwrap();
        let mut messages = vec![Message::system(letters(0, 1400)), Message::user(letters(1, 300))];
        let first = ask(&messages, 250);
        assert_eq!(first.cached_tokens(), 0);

        messages.extend([Message::from(&first), Message::user(letters(2, 30))]);
        let mut reply = ask(&messages, 250);
        assert_reused(&judge, "the next turn", &reply);

        for call in 3..5 {
            let turn = json!({ "role": "assistant", "reasoning_content": reply.text(), "content": "Go" });
            messages
                .extend([Message::from_json(turn).unwrap(), Message::new("observation", letters(call, 20))]);
            reply = ask(&messages, 250);
            assert_reused(&judge, "an agent's next step", &reply);
        }
        messages.extend([Message::assistant("Done"), Message::user(letters(5, 30))]);
        let dropped = ask(&messages, 20);
        assert!(dropped.prompt_tokens().len() + 400 < reply.prompt_tokens().len());
        assert_reused(&judge, "a turn without the earlier thinking", &dropped);

        let other = ask(&[messages[0].clone(), Message::user(letters(6, 30))], 20);
        assert_reused(&judge, "another conversation", &other);
    }
}

#[test]
fn a_second_question_about_a_raw_text_reuses_it() {
    for name in ["qwen3_5", "gemma3"] {
        let model = Model::builder(tiny::forgetful(name).path()).device("cpu").load().unwrap();
        let ask = |seed| model.generate(&(letters(0, 1900) + &letters(seed, 100)), &in_letters(20)).unwrap();
        assert_eq!(ask(1).cached_tokens(), 0);
        assert_reused(&model, name, &ask(2));
    }
}

#[test]
fn each_of_many_replies_of_a_hybrid_is_as_it_is_alone() {
    for (device, name) in
        tiny::devices().iter().flat_map(|it| ["qwen3_5", "qwen4_moe", "gemma4"].map(|name| (it, name)))
    {
        // The replies outgrow the cache, so some are computed again.
        let folder = tiny::forgetful(name);
        let model = Model::builder(folder.path()).device(device).context(768).batch_size(5).load().unwrap();
        let prompts = [(1, 3), (2, 70), (3, 330)].map(|(seed, len)| letters(seed, len));
        let mut streams = model.streams(prompts.iter().map(Prompt::from), 3, &in_letters(200)).unwrap();
        let mut abandoned = streams.remove(1);
        abandoned.next().unwrap().unwrap();
        drop(abandoned);
        let replies: Vec<_> = streams.into_iter().map(|stream| stream.finish().unwrap()).collect();
        replies.iter().for_each(|reply| assert_as_alone(&model, reply));
    }
}

#[test]
fn a_hybrid_gives_the_logits_of_transformers_for_each_sequence_of_a_batch() {
    let names = ["qwen3_5", "qwen4_moe", "gemma4", "lfm2", "inkling2_loop"];
    for (device, name) in tiny::devices().iter().flat_map(|it| names.map(|name| (it, name))) {
        let (prompt, expected) = (tiny::prompt(), tiny::logits(name));
        let model = Model::builder(tiny::fixture(name)).without_tokenizer().device(device).load().unwrap();
        tiny::assert_close(&model.logits(&prompt).unwrap(), &expected);
        let lengths = [prompt.len(), 3, 65].repeat(3);
        let logits = model.forward(&Vec::from_iter(lengths.iter().map(|&len| &prompt[..len]))).unwrap();
        let rows = Vec::from_iter(logits.to_vec().unwrap().chunks(tiny::VOCABULARY).map(<[f32]>::to_vec));
        for (found, &len) in rows.chunks(prompt.len()).zip(&lengths) {
            tiny::assert_close(&found[..len], &expected[..len]);
        }
    }
}

#[test]
fn a_hybrid_embeds_a_text_alike_whole_and_in_parts_among_others() {
    let (folder, texts) = (tiny::model("qwen3_5"), [150, 5, 20, 70, 9].map(|len| letters(len, len)));
    let load = |tokens| Embedder::builder(folder.path()).device("cpu").batch_tokens(tokens).load().unwrap();
    let (whole, together) = (load(256), load(64).embed(&texts, &EmbedOptions::new()).unwrap());
    for (text, found) in texts.iter().zip(together.iter()) {
        let alone = whole.embed(&[text], &EmbedOptions::new()).unwrap();
        assert!(alone.as_flat().iter().zip(found).all(|(a, b)| (a - b).abs() < 1e-3));
    }
}
