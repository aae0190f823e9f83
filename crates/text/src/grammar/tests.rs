use crate::dialect::{CallStyle, Thinking, ThinkingMarks};
use serde_json::{Map, Value, json};

use super::*;
use crate::reading::Callable;

const MARKS: [&str; 5] = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"];

/// How a model has its marks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Marks {
    Special,
    Ordinary,
    Spelt,
}

pub(super) struct Rig {
    pub tokenizer: Tokenizer,
    pub vocabulary: Vocabulary,
    pub end: u32,
}

impl Rig {
    pub fn new(marks: Marks) -> Self {
        let file = std::fs::read("testdata/tokenizers/gpt-2/tokenizer.json").unwrap();
        let first = Tokenizer::from_json_bytes(&file, None).unwrap().vocabulary_size();
        let names =
            MARKS.into_iter().filter(|_| marks != Marks::Spelt).map(|name| (name, marks == Marks::Special));
        let added = (first..).zip([("<end>", true), (">\n\n{", false)].into_iter().chain(names));
        let added = added
            .map(|(id, (name, special))| (id.to_string(), json!({ "content": name, "special": special })));
        let config = json!({ "added_tokens_decoder": added.collect::<Value>() }).to_string();
        let tokenizer = Tokenizer::from_json_bytes(&file, Some(config.as_bytes())).unwrap();
        let shown: Vec<_> = MARKS.into_iter().filter_map(|name| tokenizer.id(name)).collect();
        let vocabulary =
            Vocabulary::new(&tokenizer, tokenizer.vocabulary_size(), &[first as u32], &shown).unwrap();
        Self { tokenizer, vocabulary, end: first as u32 }
    }

    pub fn allows(&self, shape: &Shape, text: &str) -> bool {
        let mut guide =
            self.vocabulary.compile(&shape.rules().unwrap().unwrap()).unwrap().guide(&[self.end]).unwrap();
        let is_allowed =
            |guide: &Matching, token: u32| guide.mask()[token as usize / 32] >> (token % 32) & 1 == 1;
        let tokens = self.tokenizer.encode(text, false).unwrap();
        tokens.into_iter().all(|token| is_allowed(&guide, token) && guide.accept(token).is_ok())
            && is_allowed(&guide, self.end)
    }

    fn compile(&self, schema: &Value) -> Result<()> {
        self.vocabulary.compile(&json_alone(&schema.to_string())?)?.guide(&[self.end]).map(drop)
    }
}

#[track_caller]
fn check(shape: &Shape, allowed: &[&str], forbidden: &[&str]) {
    for marks in [Marks::Special, Marks::Ordinary, Marks::Spelt] {
        let rig = Rig::new(marks);
        allowed.iter().for_each(|text| assert!(rig.allows(shape, text), "{marks:?} {text:?}"));
        forbidden.iter().for_each(|text| assert!(!rig.allows(shape, text), "{marks:?} {text:?}"));
    }
}

fn thinking(has_begun: bool) -> Option<Thinking> {
    Some(Thinking { marks: ThinkingMarks::USUAL, has_begun, is_native: true })
}

fn tools(callable: &Callable, must_call: bool) -> Option<ToolShape<'_>> {
    Some(ToolShape { callable, arguments: vec![None; callable.names.len()], must_call, may_call_many: true })
}

#[test]
fn json_has_only_ordinary_layout() {
    let schema = json!({ "type": "object" });
    check(
        &Shape { schema: Some(&schema), ..Shape::default() },
        &[r#"{"sky": "blue", "a": [1, 2]}"#, r#" {"sky":"a  b"}"#],
        &[
            "{\t\"sky\": 1}",
            "{\"sky\"\n: 1}",
            r#"{"sky":  1}"#,
            r#"{"sky": 1 }"#,
            "\n\n{}",
            "<think></think>{}",
        ],
    );
}

#[test]
fn thinking_is_free_and_the_answer_is_held() {
    let schema = json!({ "type": "object" });
    let shape = |thinking| Shape { thinking, schema: Some(&schema), ..Shape::default() };
    let (may, begun) = (shape(thinking(false)), shape(thinking(true)));
    check(&may, &["{}", "\n<think>a <tool_call> {</think>\n\n{}"], &["<think>a", "<think></think>a", "a"]);
    check(&begun, &["a</think>\n\n{}", "</think>{}"], &["{}", "a</think>a</think>{}"]);
    let imitating = thinking(false).map(|it| Thinking { is_native: false, ..it });
    check(&shape(imitating), &["{}"], &["<think></think>{}"]);
}

#[test]
fn a_tagged_call_names_a_tool_unless_it_is_only_thought_of() {
    let callable = Callable::new(CallStyle::USUAL, &[("f", &json!({}))]);
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>";
    let (many, after) =
        (format!("So.\n{call}\n{call} Done."), format!("\n<think><tool_call>?</think>\n\n{call}"));
    let shape = |must_call| Shape {
        thinking: thinking(false),
        tools: tools(&callable, must_call),
        ..Shape::default()
    };
    let wrong = [&call.replace("\"f\"", "\"g\""), "<tool_call>?", "<think></think><tool_call>?", "<think>a"];
    check(&shape(false), &["", " a <think>", "<thin", "<think></think>", call, &many, &after], &wrong);
    check(&shape(true), &[call, &after, &format!("{call}\n{call}")], &["", "a", &many]);
}

#[test]
fn json_that_is_no_bare_call_is_an_answer() {
    let callable = Callable::new(CallStyle::LLAMA, &[("f", &json!({}))]);
    let call = r#"{"name": "f", "parameters": {"a": 1}}"#;
    let (marked, schema) = (format!("<|python_tag|>{call}"), json!({ "type": "object" }));
    let answers =
        [r#"{"capital": "Lima"}"#, r#"{"name": "Lima"}"#, r#"{"name": "f", "age": 3}"#, call, &marked];
    let shape = |schema, must_call| Shape {
        thinking: thinking(false),
        schema,
        tools: tools(&callable, must_call),
        ..Shape::default()
    };
    let other =
        ["", "{", "a", "\n{\n\"name\":\"f\",\"arguments\":{}\n}", &format!("<think></think>\n{call}")];
    let wrong = [r#"{"name": "f", "parameters": 3}"#, &format!("{call} a"), "<|python_tag|>print()"];
    check(&shape(None, false), &[&answers[..], &other].concat(), &wrong);
    check(&shape(Some(&schema), false), &answers, &["a"]);
    check(&shape(None, true), &answers[3..], &answers[..3]);
}

fn chain(links: usize, wrap: impl Fn(Value) -> Value) -> Value {
    let link = |at: usize| (format!("d{at}"), wrap(json!({ "$ref": format!("#/$defs/d{}", at + 1) })));
    let last = (format!("d{links}"), json!({ "type": "integer" }));
    json!({ "$ref": "#/$defs/d0", "$defs": (0..links).map(link).chain([last]).collect::<Map<_, _>>() })
}

#[test]
fn a_schema_past_a_limit_is_refused_before_it_is_compiled() {
    let named = |count| (0..count).map(|at| (format!("p{at}"), json!({}))).collect::<Value>();
    let (large, choice) = (json!({ "const": "x".repeat(300_000) }), json!({ "anyOf": vec![json!({}); 200] }));
    let within = |schema| json!({ "properties": { "a": schema } });
    for (schema, words) in [
        (json!({ "properties": named(10_000) }), "10000 properties, and the limit is 2000"),
        (json!({ "properties": named(491) }), "491 optional properties"),
        (json!({ "allOf": [{ "properties": named(51) }, { "minProperties": 1 }] }), "beside minProperties"),
        (json!({ "patternProperties": named(33) }), "33 patternProperties"),
        (json!({ "pattern": "a?".repeat(20_000) }), "bytes of patterns"),
        (json!({ "allOf": vec![json!({ "type": "string" }); 200] }), "combine"),
        (json!({ "allOf": [large, choice] }), "multiplied out"),
        (json!({ "allOf": [within(&large), within(&choice)] }), "multiplied out"),
        (
            json!({ "a": large, "prefixItems": vec![json!({ "type": "string", "$ref": "#/a" }); 99] }),
            "multiplied out",
        ),
        (json!({ "required": Value::from_iter((0..2001).map(|at| at.to_string())) }), "2001 properties"),
        (chain(2000, |next| next), "2001 different references"),
        (json!({ "const": vec![0; 20_000] }), "JSON values"),
        ((0..65).fold(json!({}), |inner, _| json!({ "items": inner })), "levels of nesting"),
    ] {
        let refusal = json_alone(&schema.to_string()).unwrap_err();
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
}

#[test]
fn large_schemas_of_the_usual_kinds_are_within_the_limits() {
    let child = json!({ "anyOf": [{ "$ref": "#/$defs/Node" }, { "type": "null" }], "default": null });
    let node = json!({ "type": "object", "properties": { "left": child, "right": child } });
    let optional: Value = (0..490).map(|at| (format!("p{at}"), json!({ "type": "integer" }))).collect();
    let rig = Rig::new(Marks::Spelt);
    for schema in [
        json!({ "type": "object", "$ref": "#/$defs/Node", "$defs": { "Node": node } }),
        json!({ "type": "string", "enum": Value::from_iter((0..10_000).map(|at| format!("v{at}"))) }),
        chain(100, |next| json!({ "anyOf": [next, next] })),
    ] {
        rig.compile(&schema).unwrap();
    }
    let schema = json!({ "type": "object", "properties": optional });
    assert!(rig.allows(&Shape { schema: Some(&schema), ..Shape::default() }, r#"{"p0": 1, "p489": 2}"#));
}

#[test]
fn the_deepest_schemas_within_the_limits_need_no_stack_of_the_caller() {
    let nested =
        |depth| move |next| (0..depth).fold(next, |inner, _| json!({ "type": "array", "items": inner }));
    let rig = Rig::new(Marks::Spelt);
    for schema in [chain(999, nested(1)), chain(999, nested(8)), chain(150, nested(60))] {
        rig.compile(&schema).unwrap();
    }
}
