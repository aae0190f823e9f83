//! The reader and the grammar together, in every style.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Map, Value, json};

use super::tests::{Marks, Rig};
use super::{Shape, ToolShape};
use crate::dialect::{
    Arguments, CallStyle, Channels, Frame, Framing, Place, Thinking, ThinkingMarks, Wrapper,
};
use crate::reading::tests::{parts, read};
use crate::reading::{Callable, Reader, Reading};

static RIG: LazyLock<Rig> = LazyLock::new(|| Rig::new(Marks::Spelt));

fn schema() -> Value {
    let edit = json!({
        "type": "object",
        "properties": { "line": { "type": "integer", "minimum": 1 }, "to": { "type": "string" } },
        "required": ["line"],
    });
    let properties = json!({
        "count": { "type": "integer" },
        "edits": { "type": "array", "items": { "$ref": "#/$defs/Edit" }, "maxItems": 2 },
        "mode": { "enum": ["fast", "it's", null] },
        "note": { "anyOf": [{ "type": "string" }, { "type": "null" }] },
        "text": { "type": "string" },
    });
    json!({ "type": "object", "properties": properties, "required": ["count"], "additionalProperties": false, "$defs": { "Edit": edit } })
}

fn fits_schema(arguments: &Value) -> bool {
    let is_edit =
        |edit: &Value| edit["line"].as_f64() >= Some(1.0) && edit.get("to").is_none_or(Value::is_string);
    let fits = |(key, value): (&String, &Value)| match key.as_str() {
        "count" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        "edits" => value.as_array().is_some_and(|edits| edits.len() <= 2 && edits.iter().all(is_edit)),
        "mode" => value == "fast" || value == "it's" || value.is_null(),
        "note" => value.is_string() || value.is_null(),
        "text" => value.is_string(),
        _ => false,
    };
    arguments.get("count").is_some() && arguments.as_object().unwrap().iter().all(fits)
}

/// A request to a model whose tools are `f`, with the schema, and `fg`, with none.
#[derive(Clone, Debug)]
struct Case {
    style: &'static CallStyle,
    framing: Framing,
    schema: Value,
    is_strict: bool,
    must_call: bool,
    may_call_many: bool,
    answer: Option<Value>,
}

impl Case {
    fn new(style: &'static CallStyle) -> Self {
        let is_own = |channels: &&Channels| match channels.end {
            "<|end|>" => style.head.contains("functions."),
            "<|eom|>" => style.head.contains("atem"),
            _ => true,
        };
        let channels = Channels::ALL.iter().find(is_own).filter(|_| style.place == Place::Message);
        let framing = channels.map_or(Framing::Plain, Framing::Channels);
        Self {
            style,
            framing,
            schema: schema(),
            is_strict: false,
            must_call: false,
            may_call_many: true,
            answer: None,
        }
    }

    /// Of the first style that has `mark`.
    fn with(mark: &str) -> Self {
        Self::new(CallStyle::ALL.iter().find(|style| format!("{style:?}").contains(mark)).unwrap())
    }

    fn thinking(&self) -> Option<Thinking> {
        let marks = self.framing.channels().map_or(ThinkingMarks::USUAL, Channels::thinking_marks);
        Some(Thinking { marks, has_begun: false, is_native: true })
    }

    fn callable(&self) -> Callable {
        Callable::new(self.style, &[("f", &self.schema), ("fg", &json!({}))])
    }

    fn reader(&self) -> Reader {
        self.readers()()
    }

    fn readers(&self) -> impl Fn() -> Reader {
        let callable = self.callable();
        move || {
            Reader::new(self.thinking(), self.framing, Some(callable.clone()), &[])
                .unwrap()
                .with_json(self.answer.is_some())
        }
    }

    fn shaped<T>(&self, then: impl FnOnce(&Shape) -> T) -> T {
        let (callable, arguments) =
            (&self.callable(), vec![self.is_strict.then_some((&self.schema, true)), None]);
        let tools = Some(ToolShape {
            callable,
            arguments,
            must_call: self.must_call,
            may_call_many: self.may_call_many,
        });
        then(&Shape { thinking: self.thinking(), framing: self.framing, schema: self.answer.as_ref(), tools })
    }

    fn allows(&self, text: &str) -> bool {
        self.shaped(|shape| RIG.allows(shape, text))
    }

    /// The parts of a text that the grammar allows.
    #[track_caller]
    fn parts(&self, text: &str) -> String {
        assert!(self.allows(text), "{text:?}");
        parts(self.readers(), text)
    }

    fn call(&self, name: &str, arguments: &Value) -> String {
        self.style.write(&[(name, arguments.as_object().unwrap().clone())], &str::to_owned)
    }

    /// One call with a remark or thinking before it.
    fn after(&self, is_thought: bool, call: &str) -> String {
        match (self.framing.channels(), is_thought) {
            (Some(it), true) => format!("{}Hm.{}{}{call}", it.thinking_marks().open, it.end, it.start),
            (Some(it), false) => format!("{}So.{}{}{call}", it.answer_header(), it.end, it.start),
            (None, true) => format!("<think>Hm.</think>\n\n{call}"),
            (None, false) => format!("So.\n{call}"),
        }
    }
}

fn cases() -> impl Iterator<Item = Case> {
    CallStyle::ALL.iter().copied().map(Case::new)
}

fn arguments(reading: &Reading) -> Vec<Value> {
    let parse = |text: &str| Value::from(serde_json::from_str::<Map<_, _>>(text).expect(text));
    reading
        .calls
        .iter()
        .inspect(|call| assert!(call.is_whole, "{reading:?}"))
        .map(|it| parse(&it.arguments))
        .collect()
}

#[test]
fn every_style_gives_back_what_was_written_and_a_start_of_it_when_cut_short() {
    let given = json!({
        "count": -12,
        "edits": [{ "line": 1, "to": "a\"]}, '\\" }, { "line": 20 }],
        "mode": "it's",
        "note": null,
        "text": "\n  123 <b>é😀\t\"x\", 'y')\\n</parameter> </arg_value>\n\n",
    });
    for case in cases() {
        let text = case.after(true, &case.call("f", &given));
        for (is_strict, must_call) in [(false, false), (true, false), (true, true)] {
            assert!(
                Case { is_strict, must_call, ..case.clone() }.allows(&text),
                "{is_strict} {must_call} {text}"
            );
        }
        let reader = case.readers();
        parts(&reader, &text);
        let (whole, _) = read(case.reader(), [text.as_str()]);
        assert_eq!(
            (arguments(&whole), whole.reasoning.as_deref(), &*whole.answer),
            (vec![given.clone()], Some("Hm."), "")
        );
        for (at, _) in text.char_indices() {
            for call in read(reader(), [&text[..at]]).0.calls {
                assert!(whole.calls[0].arguments.starts_with(&call.arguments), "{call:?}");
                assert_eq!(call.is_whole, call.arguments == whole.calls[0].arguments);
            }
        }
    }
}

#[test]
fn every_style_is_held_to_its_tools_and_to_what_the_caller_demands() {
    for case in cases() {
        let (good, empty) = (case.call("f", &json!({ "count": 1 })), case.call("fg", &json!({})));
        let strict = Case { is_strict: true, ..case.clone() };
        for wrong in [
            json!({}),
            json!({ "count": "many" }),
            json!({ "count": 1, "mode": "slow" }),
            json!({ "count": 1, "other": 1 }),
            json!({ "count": 1, "edits": [{ "line": 0 }] }),
        ] {
            let call = case.call("f", &wrong);
            assert!(case.allows(&call) && !strict.allows(&call), "{call}");
        }
        let answer =
            |text: &str| case.framing.channels().map(Channels::answer_header).unwrap_or_default() + text;
        let required = Case { must_call: true, ..case.clone() };
        assert!(required.allows(&empty) && !required.allows(&answer("No.")), "{empty}");
        assert!(
            !required.allows(&case.after(false, &good)) && !required.allows(&case.call("h", &json!({}))),
            "{good}"
        );
        let shaped = Case { answer: Some(json!({ "type": "object" })), ..case.clone() };
        assert_eq!(shaped.parts(&case.after(true, &answer(r#"{"a": 1}"#))), r#"«thought»Hm.«said»{"a": 1}"#);
        let quoting = json!({ "a": case.after(false, &empty) }).to_string();
        assert_eq!(shaped.parts(&answer(&quoting)), format!("«said»{quoting}"));
        assert!(shaped.allows(&good) && !shaped.allows(&answer("No.")), "{good}");
        if case.style.place == Place::Alone {
            continue;
        }
        let both = match case.framing.channels() {
            Some(channels) => [&empty, channels.end, channels.start, &empty].concat(),
            None => case.style.write(&[("fg", Map::new()), ("fg", Map::new())], &str::to_owned),
        };
        assert_eq!(case.parts(&case.after(false, &both)), "«said»So.«fg»{}«fg»{}");
        assert!(required.allows(&both) && !case.allows(&case.call("h", &json!({}))), "{both}");
        assert!(!Case { may_call_many: false, ..case.clone() }.allows(&both), "{both}");
    }
}

#[test]
fn raw_text_takes_its_type_from_the_schema() {
    let nullable = json!({ "type": ["string", "null"] });
    for (schema, text, json) in [
        (json!({ "type": "string" }), "123", r#""123""#),
        (json!({ "$ref": "#/$defs/Name" }), "true", r#""true""#),
        (json!({ "enum": ["1", "2"] }), "1", r#""1""#),
        (json!({ "type": "string" }), "", r#""""#),
        (json!({ "type": "string" }), "\n{}\n", r#""\n{}\n""#),
        (nullable.clone(), "None", "null"),
        (nullable.clone(), "None of them", r#""None of them""#),
        (nullable, "5", r#""5""#),
        (json!({ "type": "string", "nullable": true }), "null", "null"),
        (json!({ "anyOf": [{ "type": "integer" }, { "type": "string" }] }), "1.5", r#""1.5""#),
        (json!({ "allOf": [{ "type": "number" }] }), " 1e-07\n", "1e-07"),
        (json!({ "type": "boolean" }), "False", "false"),
        (json!({ "type": "integer" }), "many", r#""many""#),
        (
            json!({ "type": "object" }),
            r"{'a': [None, 'it\'s\x41\ud83d\ude00\d']}",
            r#"{"a": [null, "it'sA😀\\d"]}"#,
        ),
        (json!({}), "[1,2]", "[1, 2]"),
        (json!({}), "[1] and [2]", r#""[1] and [2]""#),
        (json!({}), "007", r#""007""#),
        (json!({ "$ref": "#/properties/a" }), "7", "7"),
    ] {
        let schema = json!({ "properties": { "a": schema }, "$defs": { "Name": { "type": "string" } } });
        let call = format!("<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>");
        assert_eq!(
            Case { schema, ..Case::with("<parameter=") }.parts(&call),
            format!("«said»«f»{{\"a\": {json}}}")
        );
    }
}

#[test]
fn literals_are_read_as_their_models_write_them() {
    let (gemma, python) = (Case::with("call:$name"), Case::with("tool_call_start"));
    let call = r#"<|tool_call>call:f{count:<|"|>3<|"|>,"o":{a b:[None,<|"|>\n"<|"|>]},text:12}<tool_call|>"#;
    let read = r#"«f»{"count": 3, "o": {"a b": [null, "\\n\""]}, "text": "12"}"#;
    assert_eq!(gemma.parts(&format!("<think>So{call}")), format!("«thought»So«said»{read}"));
    let call = "<|tool_call_start|>[f(text='it's\n\\'a\\',\\n', note=\"\", o={\"a\": True}), fg()]<|tool_call_end|>Wait.";
    assert_eq!(
        python.parts(call),
        r#"«said»Wait.«f»{"text": "it's\n'a',\n", "note": "", "o": {"a": true}}«fg»{}"#
    );
}

#[test]
fn harmony_has_remarks_and_both_orders_of_recipient_and_channel() {
    let case = Case::with("to=functions");
    let start = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So.<|end|><|start|>assistant";
    for header in [
        " to=functions.fg<|channel|>commentary json",
        "<|channel|>commentary to=functions.fg <|constrain|>json",
        "<|channel|>analysis to=functions.fg",
    ] {
        assert_eq!(case.parts(&format!("{start}{header}<|message|>{{}}")), "«thought»Hm.«said»So.«fg»{}");
    }
    assert_eq!(
        case.parts(&format!("{start}<|channel|>final<|message|>Yes.")),
        "«thought»Hm.«said»So.\n\nYes."
    );
    assert!(!case.allows("<|channel|>analysis<|message|>Hm.<|end|>"));
    assert!(!case.allows(" to=browser.open<|channel|>analysis<|message|>{}"));
    let continued = || Reader::new(None, case.framing, None, &[]).unwrap();
    assert_eq!(parts(continued, " on.<|end|>"), "«said» on.");
}

#[test]
fn an_answers_marks_are_no_part_of_it() {
    let [granite, command] =
        [0, 1].map(|at| Case { framing: Framing::Wrapped(&Wrapper::ALL[at]), ..Case::new(CallStyle::USUAL) });
    assert_eq!(granite.parts("<think>Hm.</think><response>Yes.</response>"), "«thought»Hm.«said»Yes.");
    assert_eq!(granite.parts("<response>Yes.</response>"), "«said»<response>Yes.</response>");
    assert_eq!(command.parts("<|START_RESPONSE|>Yes.<|END_RESPONSE|>"), "«said»Yes.");
    let shaped = Case { answer: Some(json!({ "type": "object" })), ..granite };
    assert_eq!(shaped.parts("<think></think><response>{}</response>"), "«thought»«said»{}");
}

#[test]
fn strict_strings_keep_their_constraints_and_the_rest_is_refused_by_name() {
    let either =
        json!({ "anyOf": [{ "type": "string" }, { "type": "array", "items": { "type": "integer" } }] });
    for case in ["<parameter=", "<arg_key>", "CDATA", "call:$name", "tool_call_start"].map(Case::with) {
        let of = |schema: &Value| Case {
            schema: json!({ "properties": { "a": schema } }),
            is_strict: true,
            ..case.clone()
        };
        for (schema, good, bad) in [
            (json!({ "type": "string", "pattern": "^a/\\d+$|z" }), json!("a/12"), json!("a/12b")),
            (json!({ "type": "string", "minLength": 2, "maxLength": 5000 }), json!("é\n"), json!("é")),
            (json!({ "type": "string", "format": "date" }), json!("2024-02-29"), json!("2024-02-30")),
            (json!({ "type": "number", "maximum": 2 }), json!(1.5), json!(2.5)),
            (json!({ "const": { "k": [1, true] } }), json!({ "k": [1, true] }), json!({ "k": [1] })),
            (
                json!({ "type": "object", "additionalProperties": { "type": "null" } }),
                json!({ "k": null }),
                json!({ "k": 1 }),
            ),
            (either.clone(), json!([1]), json!([true])),
            (either.clone(), json!("1"), json!([[]])),
        ] {
            let [good, bad] = [good, bad].map(|value| case.call("f", &json!({ "a": value })));
            assert!(of(&schema).allows(&good) && !of(&schema).allows(&bad), "{good} {bad}");
        }
        let refusal = of(&json!({ "uniqueItems": true })).shaped(|shape| shape.rules()).unwrap_err();
        assert!(refusal.to_string().contains("uniqueItems of the tool 'f'"), "{refusal}");
    }
}

#[test]
fn a_long_string_is_not_held_back() {
    let text = "fn main() { \"é\" }\n".repeat(2_000);
    for case in cases() {
        for given in [json!({ "text": text }), json!({ "note": text }), json!({ "edits": [{ "to": text }] })]
        {
            let (call, mut reader, mut reading) = (case.call("f", &given), case.reader(), Reading::default());
            let (start, _) = call.split_at(call.floor_char_boundary(call.len() / 2));
            start.split_inclusive(' ').for_each(|piece| assert!(!reader.push(piece, false, &mut reading)));
            assert!(reading.calls[0].arguments.len() + 200 > start.len(), "{:?}", case.style);
        }
    }
}

/// Pieces of text that lead through a style's frames, or astray.
fn fragments(case: &Case) -> Vec<String> {
    let style = case.style;
    let mut frames = vec![style.open, style.head, style.tail, style.between.unwrap_or(","), style.close];
    match style.arguments {
        Arguments::Json => frames.push(r#""$key": "#),
        Arguments::Raw { key, padding, close } => frames.extend([key, padding[0], padding[1], close]),
        Arguments::Literals { key, syntax } => frames.extend([key, syntax.quotes[0].mark]),
    }
    frames.extend(case.framing.channels().iter().flat_map(|it| [it.start, it.thinking, it.answer, it.end]));
    let words = ["f", "fg", "count", "edits", "mode", "note", "text"];
    let mut all = Vec::from_iter(frames.iter().flat_map(|it| words.map(|word| Frame::new(it).written(word))));
    let signs = r#"<think> </think> { } } } [ ] ] , , : " " ' \ \u00e9 \ud83d ) < </ 1 1 0 - .5 e null True None fast é "line": line: "to":"#;
    all.extend(signs.split(' ').chain([" ", "\n"]).map(String::from));
    all.push(case.call("f", &json!({ "count": 2, "edits": [{ "line": 3 }] })));
    all
}

#[test]
fn whatever_the_grammar_allows_is_read_as_whole_calls() {
    const WALKS: usize = 12;
    const STEPS: usize = 60;
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[1; 32]);
    for case in cases() {
        let (fragments, reader, mut calls) = (fragments(&case), case.readers(), 0);
        let tokens = Vec::from_iter(fragments.iter().map(|text| RIG.tokenizer.encode(text, false).unwrap()));
        for mode in 0..4 {
            let case = Case { is_strict: mode & 1 == 1, must_call: mode & 2 == 2, ..case.clone() };
            let grammar =
                RIG.vocabulary.compile(&case.shaped(|shape| shape.rules()).unwrap().unwrap()).unwrap();
            for _ in 0..WALKS {
                let (mut matcher, mut text) = (grammar.matcher.clone(), String::new());
                for _ in 0..STEPS {
                    let mut picks =
                        (0..fragments.len()).map(|_| random.next_u32() as usize % fragments.len());
                    let fits =
                        |&at: &usize| matcher.validate_tokens(&tokens[at]).ok() == Some(tokens[at].len());
                    let Some(at) = picks.find(fits) else { break };
                    matcher.consume_tokens(&tokens[at]).unwrap();
                    text += &fragments[at];
                    if matcher.is_accepting().unwrap() {
                        let (reading, _) = read(reader(), [text.as_str()]);
                        for (call, arguments) in reading.calls.iter().zip(arguments(&reading)) {
                            assert!(!case.is_strict || call.name != "f" || fits_schema(&arguments), "{text}");
                            calls += 1;
                        }
                        assert!(
                            !case.must_call || !reading.calls.is_empty() && reading.answer.is_empty(),
                            "{text}"
                        );
                    }
                }
            }
        }
        assert!(calls > 0, "{:?}", case.style);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1500,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_of_any_style_reads_the_same_wherever_it_is_cut(
        style in prop::sample::select(CallStyle::ALL),
        start in any::<prop::sample::Index>(),
        picks in prop::collection::vec(any::<prop::sample::Index>(), 0..12),
    ) {
        let case = Case::new(style);
        let (fragments, call) = (fragments(&case), case.call("f", &json!({ "edits": [{ "a": "b" }], "note": "c", "x": [1] })));
        let mut text = call[..call.floor_char_boundary(start.index(call.len()))].to_owned();
        text.extend(picks.iter().map(|pick| pick.get(&fragments).as_str()));
        prop_assert_eq!(read(case.reader(), text.split_inclusive(|_| true)), read(case.reader(), [text.as_str()]));
    }
}
