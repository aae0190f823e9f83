//! Against the text of transformers, which make_templates.py has recorded.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::json;
use surefoot_files::Location;
use tempfile::TempDir;

use super::*;
use crate::template_source::SIZE_LIMIT;
use crate::tokenizer::names;

#[derive(Deserialize)]
struct Row {
    file: Option<String>,
    source: Option<String>,
    messages: Vec<Json>,
    tools: Option<Vec<Json>>,
    generation_prompt: Option<bool>,
    #[serde(default)]
    variables: Map<String, Json>,
    text: Option<String>,
    raised: Option<String>,
}

fn testdata(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata").join(path)
}

/// Its BOS is `<s>` and its EOS `</s>`.
fn gguf() -> Location {
    Location::Gguf(testdata("tokenizers/llama/vocabulary.gguf"))
}

fn hello() -> [Json; 1] {
    [json!({"role": "user", "content": "Hello"})]
}

fn render(source: &str, options: &ChatOptions) -> Result<String> {
    ChatTemplate::from_bytes(source.as_bytes())?.render(&hello(), options)
}

#[test]
fn the_text_is_that_of_transformers_byte_for_byte() {
    let mut faults = Vec::new();
    for line in fs::read_to_string(testdata("templates/expected.jsonl")).unwrap().lines() {
        let Row { file, source, messages, tools, generation_prompt, variables, text, raised } =
            serde_json::from_str(line).unwrap();
        let template = match &file {
            Some(file) => ChatTemplate::from_file(&testdata("templates").join(file), &gguf()),
            None => ChatTemplate::new(
                "the chat template".into(),
                source.as_ref().unwrap(),
                None,
                super::load::tokens(&gguf()).unwrap(),
            ),
        };
        let generation_prompt = generation_prompt.unwrap_or(true);
        let options = ChatOptions { tools, variables, generation_prompt, ..ChatOptions::default() };
        match (template.and_then(|template| template.render(&messages, &options)), text) {
            (Ok(ours), Some(theirs)) if ours == theirs => {}
            (Err(error), None)
                if error.kind() == ErrorKind::Input && raised.as_deref() == Some(error.problem().why()) => {}
            (ours, theirs) => {
                faults.push(format!("{:?}\n{ours:?}\n{:?}", file.or(source), theirs.or(raised)))
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}

#[test]
fn the_template_is_found_where_transformers_finds_it() {
    let model = TempDir::new().unwrap();
    let location = Location::Folder(model.path().to_owned());
    let save = |name, text: &str| fs::write(model.path().join(name), format!("\u{feff}{text}")).unwrap();
    let text = |tools| {
        let options = ChatOptions { tools, ..ChatOptions::default() };
        ChatTemplate::load(&location).unwrap().map(|template| template.render(&hello(), &options).unwrap())
    };
    assert_eq!(text(None), None);
    assert!(ChatTemplate::load(&gguf()).unwrap().is_none());
    assert!(ChatTemplate::missing(&gguf()).to_string().contains(".chat_template("));

    save("chat_template.json", r#"{"chat_template": "{{ messages and 'processor' }}"}"#);
    assert_eq!(text(None).unwrap(), "processor");
    save(
        names::CONFIG,
        r#"{"chat_template": "{{ messages and bos_token }}string", "bos_token": {"content": "<b>"}}"#,
    );
    assert_eq!(text(None).unwrap(), "<b>string");
    let list = json!([{"name": "tool_use", "template": "{{ messages and 'tools' }}"}, {"name": "default", "template": "{{ messages and 'list' }}"}]);
    save(names::CONFIG, &json!({"chat_template": list}).to_string());
    assert_eq!([text(None).unwrap(), text(Some(vec![json!({})])).unwrap()], ["list", "tools"]);
    save("chat_template.jinja", "{% if messages %}\r\nfile\r\n{% endif %}\r\n");
    assert_eq!(text(None).unwrap(), "file\n");
    save("chat_template.jinja", "<!DOCTYPE html>");
    assert!(ChatTemplate::load(&location).unwrap_err().to_string().contains("HTML"));
}

#[test]
fn a_template_file_may_be_a_config_and_must_use_the_messages() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let from_file = |text: &str| {
        fs::write(&file, text).unwrap();
        ChatTemplate::from_file(file.path(), &gguf())?.render(&hello(), &ChatOptions::default())
    };
    assert_eq!(
        from_file(r#"{"chat_template": "{{ bos_token + messages[0].content }}"}"#).unwrap(),
        "<s>Hello"
    );
    for (text, word) in [("{}", "no chat_template"), ("User: {prompt}", "messages"), ("", "messages")] {
        assert!(from_file(text).unwrap_err().to_string().contains(word));
    }
}

#[test]
fn the_date_is_the_callers_or_the_clocks() {
    let source = "{{ strftime_now('%d %b %Y') }}";
    let given = ChatOptions { now: Some(1_000_000_000), ..ChatOptions::default() };
    assert_eq!(render(source, &given).unwrap(), "09 Sep 2001");
    assert!(render(source, &ChatOptions::default()).unwrap()[7..].parse::<u32>().unwrap() > 2024);
}

#[test]
fn a_template_past_a_limit_is_refused() {
    let repeat = |start: &str, step: &str| {
        format!(
            "{{% set n = namespace(x={start}) %}}{{% for i in range(99) %}}{{% set n.x = {step} %}}{{% endfor %}}{{{{ n.x }}}}"
        )
    };
    for source in [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}".to_owned(),
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".to_owned(),
        "{{ 'ab' * 4000000000 }}".to_owned(),
        "{{ [0] * 4000000000 }}".to_owned(),
        "{{ 'a\nb' | indent(4000000000) }}".to_owned(),
        "{{ [[1]] | tojson(indent=4000000000) }}".to_owned(),
        "{{ '%4000000000s' | format('a') }}".to_owned(),
        "{{ [1] | batch(4000000000, 0) | list }}".to_owned(),
        repeat("'ab'", "n.x + n.x"),
        repeat("'ab'", "n.x ~ n.x"),
        repeat("'aa'", "n.x.replace('a', n.x)"),
        repeat("'aa'", "n.x.join(n.x)"),
        repeat("[1]", "n.x + n.x"),
        repeat("[1]", "[n.x, n.x]"),
        repeat("[1]", "[n.x]"),
        format!("{{{{ {}1{} }}}}", "(".repeat(9999), ")".repeat(9999)),
        format!("{{{{ 1{} }}}}", "+1".repeat(9999)),
        format!("{}{}", "{% if 1 %}".repeat(9999), "{% endif %}".repeat(9999)),
        "x".repeat(SIZE_LIMIT as usize + 1),
    ] {
        let error = render(&source, &ChatOptions::default()).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Model && error.to_string().contains("limit"),
            "{source:.80}: {error}"
        );
    }
    let error = render("{% include 'tokenizer.json' %}", &ChatOptions::default()).unwrap_err();
    assert!(error.to_string().contains("other files"));
    assert!(render("\n{% if %}", &ChatOptions::default()).unwrap_err().to_string().contains("line 2"));
}

#[test]
fn the_limits_grow_with_the_conversation() {
    let turn =
        |index: usize| json!({"role": (["user", "assistant"][index % 2]), "content": "word ".repeat(400)});
    let messages: Vec<_> = (0..2001).map(turn).collect();
    for file in ["templates/thinking.jinja", "templates/strict.jinja"] {
        let template = ChatTemplate::from_file(&testdata(file), &gguf()).unwrap();
        assert!(template.render(&messages, &ChatOptions::default()).unwrap().len() > 4_000_000);
    }
}

/// Each looks through the other messages for each message, as the templates of Gemma 4 and of gpt-oss do.
const SCANS: [&str; 3] = [
    "{% set ns = namespace(found=false) %}{% for at in range(loop.index, loop_messages | length) %}\
     {% if not ns.found %}{% set ns.found = true %}{{ loop_messages[at].role[0] }}{% endif %}{% endfor %}",
    "{% set ns = namespace(stopped=false) %}{% for at in range(loop.index, loop_messages | length) %}\
     {% if ns.stopped %}{% elif loop_messages[at].role == 'user' %}{% set ns.stopped = true %}\
     {% else %}{{ at % 10 }}{% endif %}{% endfor %}",
    "{% set future_final_message = namespace(found=false) %}\n\
     {%- for future_message in loop_messages[loop.index:] %}\n\
       {%- if future_message.role == \"assistant\" and 'tool_calls' not in future_message %}\n\
         {%- set future_final_message.found = true %}\n{%- endif %}\n{%- endfor %}{{ future_final_message.found }}",
];

fn scanning(scan: &str, messages: usize) -> Result<String> {
    let turn = |at: usize| match at % 4 {
        0 => json!({"role": "user"}),
        2 => json!({"role": "tool"}),
        _ if at == messages / 2 + 1 => json!({"role": "assistant"}),
        _ => json!({"role": "assistant", "tool_calls": []}),
    };
    let source = format!(
        "{{% set loop_messages = messages[1:] %}}{{% for it in loop_messages %}}{scan},{{% endfor %}}"
    );
    let messages = Vec::from_iter((0..messages).map(turn));
    ChatTemplate::from_bytes(source.as_bytes())?.render(&messages, &ChatOptions::default())
}

#[test]
fn a_scan_for_each_message_writes_the_same_and_stays_within_the_limits() {
    // As Python's Jinja writes them.
    let expected = ["t,a,u,a,t,a,,", "12,2,,456,56,6,,", "True,True,True,True,False,False,False,"];
    for (scan, expected) in SCANS.into_iter().zip(expected) {
        assert_eq!(scanning(scan, 8).unwrap(), expected);
        // The steps and bytes that a template may spend grow only linearly.
        assert_eq!(scanning(scan, 20_000).unwrap().matches(',').count(), 19_999);
    }
}

#[test]
fn a_loop_that_may_write_more_does_not_end_early() {
    for (body, expected) in [
        ("{% if it.a %}{{ it.a }}{% endif %}", "2"),
        ("{% if loop.last %}z{% endif %}", "z"),
        ("{% if ns.a %}a{% endif %}b", "bb"),
        ("{% if ns.a %}a{% else %}b{% endif %}", "bb"),
        ("{% if ns.a %}a{% endif %}{% else %}empty", ""),
    ] {
        let source = format!(
            "{{% set ns = namespace(a=0) %}}{{% for it in [{{'a': 0}}, {{'a': 2}}] %}}{body}{{% endfor %}}"
        );
        assert_eq!(render(&source, &ChatOptions::default()).unwrap(), expected, "{body}");
    }
}
