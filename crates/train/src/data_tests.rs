use serde_json::{Value, json};
use surefoot_engine::{Language, LoadOptions};
use surefoot_files::Location;

use crate::Result;
use crate::data::{Data, Example, Reader};

const PLAIN: &str = "{{ m.content }}";
const CALLING: &str = "{{ m.content }}{% for call in m.tool_calls %}!{{ call.function.name }}\
    {{ call.function.arguments.values() | join }}{% endfor %}{{ tools[0].function.name if tools and loop.first }}";

/// For a template that writes each message as `turn`, and a tokenizer that has a token for each character.
fn reader(turn: &str) -> Reader {
    let folder = tempfile::tempdir().unwrap();
    let tokenizer = "../surefoot/tests/library/fixtures/tokenizer.json";
    std::fs::copy(tokenizer, folder.path().join("tokenizer.json")).unwrap();
    let source = format!(
        "{{% for m in messages %}}{{{{ m.role[0] }}}}:{turn}</s>x{{% endfor %}}{{{{ 'a:' if add_generation_prompt }}}}"
    );
    let config = json!({ "chat_template": source, "eos_token": "</s>" });
    std::fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    let language = Language::of(&Location::Folder(folder.path().into()), &LoadOptions::default()).unwrap();
    Reader { language, now: 0, context: 4096, vocabulary: 67 }
}

fn read(reader: &Reader, text: &str) -> Result<Data> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    reader.read(file.path(), &|| Ok(()))
}

/// The examples of the first row, with what is learnt in capitals.
fn learnt(turn: &str, text: impl ToString) -> Vec<String> {
    let reader = reader(turn);
    let spell = |Example { tokens, spans }: &Example| {
        let mark = |(at, &token): (usize, &u32)| match reader.language.tokenizer.name(token).unwrap() {
            name if spans.iter().any(|span| span.contains(&at)) => name.to_uppercase(),
            name => name,
        };
        tokens.iter().enumerate().map(mark).collect::<String>()
    };
    read(&reader, &text.to_string()).unwrap().rows[0].iter().map(spell).collect()
}

fn chat(turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(role, content)| json!({ "role": role, "content": content })).collect()
}

#[test]
fn the_loss_covers_the_assistants_tokens_alone() {
    let turns = [("user", "b"), ("assistant", "cd"), ("user", "e"), ("assistant", "f"), ("user", "g")];
    let row = json!({ "messages": chat(&turns) });
    assert_eq!(learnt(PLAIN, &row), ["u:b</s>xa:CD</S>xu:e</s>xa:F</S>"]);
    assert_eq!(
        learnt("{{ 't' if loop.last and m.role == 'assistant' }}{{ m.content }}", &row),
        ["u:b</s>xa:TCD</S>", "u:b</s>xa:cd</s>xu:e</s>xa:TF</S>"]
    );
    assert_eq!(learnt(PLAIN, r#"{"text": "bcd"}"#), ["bCD</S>"]);
}

#[test]
fn a_long_conversation_is_read_as_a_short_one_is() {
    let mut messages =
        chat(&[[("system", "s")].to_vec(), [("user", "b"), ("assistant", "c")].repeat(9)].concat());
    (messages[2]["weight"], messages[8]["weight"]) = (json!(0), json!(0));
    let (row, [kept, taught]) = (json!({ "messages": messages }), ["xu:b</s>xa:c</s>", "xu:b</s>xa:C</S>"]);
    assert_eq!(learnt(PLAIN, &row), [format!("s:s</s>{kept}{}{kept}{}", taught.repeat(2), taught.repeat(5))]);
    // What these add depends on more than the turn before, or they rewrite it.
    let numbered = learnt("{{ 'n' if loop.index == 13 }}{{ m.content }}", &row);
    assert!(numbered.len() == 1 && numbered[0].contains("xu:b</s>xa:NC</S>"), "{numbered:?}");
    assert_eq!(learnt("{{ 't' if loop.last and m.role == 'assistant' }}{{ m.content }}", &row).len(), 7);
}

#[test]
fn published_shapes_teach_what_messages_do() {
    let turns = chat(&[("system", "s"), ("user", "b\n\nc"), ("assistant", "d")]);
    let [system, user, assistant] = [0, 1, 2].map(|at| &turns[at]);
    let parts = json!({ "role": "user", "content": [{ "type": "text", "text": "b\n\nc" }], "name": null });
    let share_gpt = [("system", "s"), ("human", "b\n\nc"), ("gpt", "d")];
    for text in [
        json!({ "messages": turns, "system": "s" }).to_string(),
        json!({ "messages": [{ "role": "developer", "content": "s" }, parts, assistant], "prompt": "z" })
            .to_string(),
        json!({ "conversations": share_gpt.map(|(from, value)| json!({ "from": from, "value": value })) })
            .to_string(),
        json!({ "prompt": [system, user], "completion": "d" }).to_string(),
        json!({ "system_prompt": "s", "question": "b\n\nc", "response": "d" }).to_string(),
        format!(
            "{:#}",
            json!([{ "system": "s", "instruction": "b", "input": "c", "output": "d", "text": "z" }])
        ),
        "System;Instruction;Context;Response\r\ns;b;c;d\r\n".into(),
        format!("id,messages\n1,\"{}\"\n", turns.to_string().replace('"', "\"\"")),
    ] {
        assert_eq!(learnt(PLAIN, &text), ["s:s</s>xu:b\n\nc</s>xa:D</S>"], "{text}");
    }
    let row = json!({ "history": [["b", "c"]], "instruction": "d", "input": "", "output": "e" });
    assert_eq!(learnt(PLAIN, row), ["u:b</s>xa:C</S>xu:d</s>xa:E</S>"]);
}

#[test]
fn calls_teach_the_same_in_every_form() {
    let tool = json!({ "name": "k" });
    let with = |call: Value| {
        let messages =
            json!([{ "role": "user", "content": "b" }, { "role": "assistant", "tool_calls": [call] }]);
        json!({ "messages": messages, "tools": [{ "type": "function", "function": tool }] })
    };
    let call = json!({ "name": "f", "arguments": { "a": "g" } });
    let share_gpt =
        json!([{ "from": "human", "value": "b" }, { "from": "function_call", "value": call.to_string() }]);
    for row in [
        with(json!({ "function": call })),
        with(json!({ "type": "function", "function": { "name": "f", "arguments": r#"{"a": "g"}"# } })),
        with(call.clone()),
        json!({ "conversations": share_gpt, "tools": json!([tool]).to_string() }),
    ] {
        assert_eq!(learnt(CALLING, &row), ["u:bk</s>xa:!FG</S>"], "{row}");
    }
}

#[test]
fn a_template_without_tools_teaches_calls_as_a_chat_describes_them() {
    let call = json!({ "role": "assistant", "tool_calls": [{ "name": "f", "arguments": {} }] });
    let row = json!({ "messages": [{ "role": "user", "content": "b" }, call], "tools": [{ "name": "xyz" }] });
    let letters = |text: &str| {
        text.replace("<unk>", "").replace("<UNK>", "").replace(|it: char| !it.is_alphabetic(), "")
    };
    let [example] = &learnt(PLAIN, row)[..] else { panic!() };
    let (system, turns) = example.rsplit_once("u:b").unwrap();
    assert!(system.starts_with("s:") && system.contains("xyz"), "{example}");
    assert_eq!(letters(turns), "sxaTOOLCALLNAMEFARGUMENTSTOOLCALLS");
}

#[test]
fn what_cannot_be_learnt_as_it_is_given_is_refused() {
    let reply = |more: Value| {
        let mut messages = chat(&[("user", "b"), ("assistant", "c")]);
        more.as_object().unwrap().iter().for_each(|(key, value)| messages[1][key] = value.clone());
        json!({ "messages": messages })
    };
    let call = |arguments: &str| json!({ "tool_calls": [{ "name": "f", "arguments": arguments }] });
    for (turn, row, words) in [
        ("{{ m.content if loop.first }}", reply(json!({})), "leave out the text of message 2"),
        (CALLING, reply(call("{")), "no JSON object"),
        (PLAIN, reply(json!({ "weight": 0.5 })), "must be 0 or 1"),
        (PLAIN, reply(json!({ "weight": 0 })), "nothing to learn"),
        (PLAIN, json!({ "prompt": "b", "chosen": "c", "rejected": "d" }), "\"chosen\""),
        ("{{ 'last' if loop.last }}{{ m.content }}", reply(json!({})), "more than the reply"),
    ] {
        let refusal = read(&reader(turn), &row.to_string()).err().unwrap().to_string();
        assert!(refusal.contains(words) && refusal.contains("line 1"), "{refusal}");
    }
}

#[test]
fn every_key_that_goes_unused_is_named() {
    let mut messages = chat(&[("user", "b"), ("assistant", "c")]);
    (messages[0]["name"], messages[1]["loss_mask"]) = (json!("n"), json!(0));
    let row = json!({ "messages": messages, "id": 7, "prompt": "b", "note": null }).to_string();
    let warnings = read(&reader("{{ m.name }}{{ m.content }}"), &row).unwrap().warnings;
    let whys: Vec<_> = warnings.iter().map(|warning| warning.why()).collect();
    assert_eq!(whys, [r#"nothing reads "id", "prompt", a message's "loss_mask""#]);
    assert!(read(&reader(PLAIN), r#"{"text": "b"}"#).unwrap().warnings.is_empty());
}
