//! Thinking, tools, events and log probabilities.
//!
//! `fixtures/scripted` is a model that recites a known script. `write` in the server's `tests/clients/scripted.py`
//! made it, with that file's tagged template; `bare.jinja` is the other one.

use std::task::Poll;

use surefoot::{
    ErrorKind, Event, FinishReason, Message, Model, Options, Reply, Tool, ToolChoice, Value, json,
};

use crate::tiny;

pub const SCRIPTED: &str = "tests/library/fixtures/scripted";
const THOUGHT: &str = "Let me see.";
const SPEECH: &str = "I will look, señor.";
const OSLO: (&str, &str) = ("weather", r#"{"city": "Oslo"}"#);

fn scripted() -> Model {
    Model::builder(SCRIPTED).device("cpu").load().unwrap()
}

fn question() -> Vec<Message> {
    vec![Message::user("How is the weather?")]
}

fn tool(name: &str, properties: Value) -> Tool {
    let required: Vec<_> = properties.as_object().unwrap().keys().collect();
    let schema = json!({ "properties": properties, "required": required, "additionalProperties": false });
    Tool::new(name, "", schema).unwrap()
}

fn short() -> Options {
    Options::new().max_tokens(200)
}

fn with_tools() -> Options {
    short().tools([tool("weather", json!({ "city": { "type": "string" } })), tool("clock", json!({}))])
}

fn calls(reply: &Reply) -> Vec<(&str, &str)> {
    reply.tool_calls().iter().map(|call| (call.name.as_str(), call.arguments.as_str())).collect()
}

/// The reply, which its events must add up to.
fn ask(model: &Model, options: &Options) -> Reply {
    let mut stream = model.stream(&question(), options).unwrap();
    let (mut reasoning, mut answer, mut made, mut scored) = (String::new(), String::new(), vec![], vec![]);
    let mut events: Vec<_> = stream.events().map(Result::unwrap).collect();
    let reply = stream.finish().unwrap();
    assert_eq!(events.pop(), Some(Event::End(reply.finish_reason())));
    for event in events {
        match event {
            Event::Reasoning(text) => reasoning += &text,
            Event::Answer(text) => answer += &text,
            Event::ToolCall { index, id, name, .. } => made.insert(index, (id, name, String::new())),
            Event::ToolArguments { index, text, .. } => made[index].2 += &text,
            Event::Logprob(logprob) => scored.push(logprob),
            other => panic!("{other:?}"),
        }
    }
    let whole = reply.tool_calls().iter().cloned().map(|call| (call.id, call.name, call.arguments));
    assert_eq!(made, Vec::from_iter(whole));
    assert_eq!((&*reasoning, &*answer), (reply.reasoning().unwrap_or_default(), reply.answer()));
    assert_eq!(scored, reply.logprobs());
    reply
}

#[test]
fn thinking_comes_apart_and_can_be_turned_off() {
    let (model, options) = (scripted(), short().stop("\n<tool"));
    for on in [options.clone(), options.clone().template_argument("opens_thinking", true)] {
        let reply = ask(&model, &on);
        assert_eq!((reply.reasoning(), reply.answer()), (Some(THOUGHT), SPEECH));
    }
    let high = options.clone().reasoning_effort("high");
    for off in [options.clone().think(false), options.reasoning_effort("none"), high.think(false)] {
        let reply = ask(&model, &off);
        assert_eq!((reply.reasoning(), reply.answer().trim()), (None, SPEECH));
    }
}

#[test]
fn calls_are_read_and_their_results_are_answered() {
    let model = scripted();
    let reply = ask(&model, &with_tools());
    assert_eq!((reply.answer(), calls(&reply)), (SPEECH, vec![OSLO, ("clock", "{}")]));
    let [first, second] = reply.tool_calls() else { panic!() };
    assert!(first.is_whole && first.id != second.id);

    let messages = [question(), vec![Message::from(&reply), Message::tool(&first.id, "20 degrees")]].concat();
    let next = model.chat(&messages, &with_tools()).unwrap();
    assert_eq!(next.answer(), "It is warm.");
    let prompt = model.detokenize(next.prompt_tokens()).unwrap();
    assert!(prompt.contains(OSLO.1) && prompt.contains("tool 20 degrees"), "{prompt}");
    assert_eq!(model.tokenize_with(&messages, &with_tools()).unwrap(), next.prompt_tokens());

    let call = |call: &surefoot::ToolCall| json!({ "id": call.id, "function": { "name": call.name, "arguments": call.arguments } });
    let sent = json!({ "role": "assistant", "content": SPEECH, "reasoning_content": THOUGHT, "tool_calls": [call(first), call(second)] });
    assert_eq!(Message::from_json(sent).unwrap(), messages[1]);

    let bare = Model::builder(SCRIPTED).device("cpu").chat_template(format!("{SCRIPTED}/bare.jinja"));
    assert_eq!(calls(&ask(&bare.load().unwrap(), &with_tools())), [("weather", r#"{"city": "Lima"}"#)]);
}

#[test]
fn the_caller_can_overrule_the_models_choice_of_tools() {
    let model = scripted();
    assert_eq!(calls(&ask(&model, &with_tools().parallel_tool_calls(false))), [OSLO]);
    let only_clock = ask(&model, &with_tools().allowed_tools(["clock"]).tool_choice(ToolChoice::Required));
    assert!(only_clock.answer().is_empty() && calls(&only_clock)[0] == ("clock", "{}"));
    let dice = with_tools().tools([tool("dice", json!({ "sides": { "enum": [20] } }))]);
    let named = ask(&model, &dice.tool_choice(ToolChoice::Named("dice".into())));
    assert_eq!((named.reasoning(), calls(&named)), (Some(THOUGHT), vec![("dice", r#"{"sides": 20}"#)]));
    let none = ask(&model, &with_tools().tool_choice(ToolChoice::None));
    assert_eq!((calls(&none), none.prompt_tokens()), (vec![], &*model.tokenize(&question()).unwrap()));
}

#[test]
fn a_model_says_what_it_can_do_and_has_its_tools_described_if_it_must() {
    let plain =
        Model::builder(SCRIPTED).device("cpu").chat_template("tests/library/fixtures/forgetful.jinja");
    let (own, plain) = (scripted(), plain.load().unwrap());
    for (model, has_both) in [(own, true), (plain, false)] {
        let it = model.chat_abilities(&Options::new()).unwrap();
        assert_eq!([it.thinks, it.can_skip_thinking, it.has_tools], [true, has_both, has_both]);
        assert_eq!(
            model.chat(&question(), &short().max_tokens(1).reasoning_effort("none")).is_ok(),
            has_both
        );
        let reply = model.chat(&question(), &with_tools().max_tokens(1)).unwrap();
        assert_eq!(reply.has_described_tools(), !has_both);
        assert!(model.detokenize(reply.prompt_tokens()).unwrap().contains(r#""name": "clock""#));
    }
}

#[test]
fn a_continued_reply_is_what_follows_the_same_text() {
    let model = Model::builder(tiny::model("llama_3").path()).device("cpu").load().unwrap();
    let (options, begun) =
        (Options::new().max_tokens(8), |text| [Message::user("hi"), Message::assistant(text)]);
    let continued = |text| model.chat(&begun(text), &options.clone().continue_reply(true)).unwrap();
    let (reply, raw) = (continued("ab"), model.generate("<s>u:hi\n<s>a:ab", &options).unwrap());
    assert_eq!((reply.prompt_tokens(), reply.answer()), (raw.prompt_tokens(), raw.text()));
    assert_eq!(continued("").prompt_tokens(), model.tokenize(&begun("")[..1]).unwrap());
}

#[test]
fn a_schema_holds_the_answer_or_the_whole_reply() {
    let (model, schema) = (scripted(), json!({ "const": 7 }));
    let answer = ask(&model, &short().answer_schema(schema.clone()));
    assert_eq!((answer.reasoning(), answer.answer()), (Some(THOUGHT), "7"));
    assert_eq!(ask(&model, &short().json_schema(schema.to_string())).text(), "7");
}

#[test]
fn what_cannot_be_done_is_refused() {
    let (model, plain) =
        (scripted(), Model::builder(tiny::model("llama_3").path()).device("cpu").load().unwrap());
    let chat = |options: Options| model.chat(&question(), &options).map(drop);
    for (outcome, words) in [
        (chat(with_tools().tools([tool("clock", json!({}))])), "'clock' twice"),
        (chat(with_tools().tool_choice(ToolChoice::Named("dice".into()))), "'dice', which is not"),
        (chat(short().tool_choice(ToolChoice::Required)), "no tool to call"),
        (chat(short().reasoning_effort("great")), "one of none"),
        (chat(short().reasoning_effort("none").think(true)), "contradicts"),
        (chat(short().template_argument("messages", 1)), "cannot set 'messages'"),
        (chat(short().adapter(0)), "adapter"),
        (model.generate("a", &with_tools()).map(drop), "this prompt does not use it"),
        (plain.chat(&question(), &short().continue_reply(true)).map(drop), "needs a last message"),
        (chat(short().continue_reply(true).json_schema("{}")), "with a schema"),
        (Tool::new("two words", "", json!({})).map(drop), "tool.function.name"),
        (Message::from_json(json!({ "role": "user" })).map(drop), "message.content"),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::Usage && error.to_string().contains(words), "{error}");
    }
    assert!(chat(with_tools()).is_ok());
}

#[test]
fn log_probabilities_are_those_of_transformers() {
    let model = Model::builder(tiny::model("llama_3").path()).device("cpu").load().unwrap();
    let (prompt, logits) = (tiny::prompt(), tiny::logits("llama_3"));
    let assert_close = |found: &surefoot::Logprob, row: &[f32]| {
        let expected = row[found.token as usize] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        assert!((found.logprob - expected).abs() < 0.1, "{found:?}, not {expected}");
        assert_eq!(found.text(), tiny::spell(&[found.token]));
    };
    // A bias decides the draw, and leaves the probabilities the model's own.
    let options = Options::new().max_tokens(1).logprobs(3).logit_bias(5, 100.0);
    let reply = model.generate(&prompt, &options).unwrap();
    let ([drawn], last) = (reply.logprobs(), logits.last().unwrap()) else { panic!() };
    assert_eq!((drawn.token, drawn.top.len()), (5, 3));
    tiny::assert_greedy(drawn.top[0].token, last);
    drawn.top.iter().chain([drawn]).for_each(|found| assert_close(found, last));

    let scored = model.logprobs(&prompt, &options).unwrap();
    assert!(scored.len() == prompt.len() && scored[0].logprob.is_nan());
    scored[1..].iter().zip(&logits).for_each(|(found, row)| assert_close(found, row));

    let recited = ask(&scripted(), &with_tools().logprobs(0));
    let end = recited.logprobs().last().unwrap();
    assert!(end.is_special && end.text() == "<|end|>" && recited.logprobs().len() == recited.tokens().len());
}

#[test]
fn one_thread_polls_many_streams_whose_seeds_count_up() {
    let model = Model::builder(tiny::model("llama_3").path()).device("cpu").load().unwrap();
    let options = Options::new().max_tokens(20).seed(7);
    let mut streams = model.streams(["a", "b"], 2, &options).unwrap();
    assert!(streams.iter_mut().all(|stream| stream.poll_event().is_pending()));
    let (mut texts, mut steps) = (vec![String::new(); 4], 0);
    while streams.iter().any(|stream| stream.so_far().finish_reason() != FinishReason::Length) {
        model.advance();
        steps += 1;
        for (stream, text) in streams.iter_mut().zip(&mut texts) {
            while let Poll::Ready(Some(Ok(Event::Answer(more)))) = stream.poll_event() {
                *text += &more;
            }
        }
    }
    assert_eq!(steps, 20);
    for (text, (prompt, seed)) in texts.iter().zip([("a", 7), ("a", 8), ("b", 7), ("b", 8)]) {
        assert_eq!(text, model.generate(prompt, &options.clone().seed(seed)).unwrap().text());
    }
}

#[test]
fn only_replies_with_one_salt_share_the_cache() {
    let (model, prompt) = (scripted(), "a".repeat(100));
    let cached = |salt| {
        model.generate(&prompt, &Options::new().max_tokens(1).cache_salt([salt; 32])).unwrap().cached_tokens()
    };
    assert_eq!([1, 2, 1].map(|salt| cached(salt) > 0), [false, false, true]);
}
