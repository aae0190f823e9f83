use std::sync::LazyLock;

use crate::dialect::{CallStyle, ThinkingMarks};
use proptest::prelude::*;
use serde_json::Value::Null;

use super::*;

const fn thinking(has_begun: bool) -> Option<Thinking> {
    Some(Thinking { marks: ThinkingMarks::USUAL, has_begun, is_native: true })
}

const MAY_THINK: Option<Thinking> = thinking(false);
const THINKS: Option<Thinking> = thinking(true);
const TAGGED: Option<&CallStyle> = Some(CallStyle::USUAL);
const BARE: Option<&CallStyle> = Some(CallStyle::LLAMA);

#[derive(Clone, Copy, Debug)]
struct Case<'a>(Option<Thinking>, Option<&'static CallStyle>, &'a [&'a str]);

impl Case<'_> {
    fn reader(self) -> Reader {
        static CALLABLES: LazyLock<[Callable; 2]> = LazyLock::new(|| {
            [CallStyle::USUAL, CallStyle::LLAMA]
                .map(|style| Callable::new(style, &[("f", &Null), ("fg", &Null)]))
        });
        let callable =
            CALLABLES.iter().find(|it| Some(it.style.place) == self.1.map(|style| style.place)).cloned();
        let stops: Vec<_> = self.2.iter().map(|&stop| stop.to_owned()).collect();
        Reader::new(self.0, Framing::Plain, callable, &stops).unwrap()
    }

    fn read<'a>(self, pieces: impl IntoIterator<Item = &'a str>) -> (Reading, bool) {
        read(self.reader(), pieces)
    }

    fn parts(self, text: &str) -> String {
        let whole = self.read([text]);
        let cuts = Vec::from_iter(text.char_indices().map(|(at, _)| at));
        for (index, &first) in cuts.iter().enumerate() {
            for &second in &cuts[index..] {
                assert_eq!(self.read([&text[..first], &text[first..second], &text[second..]]), whole);
            }
        }
        parts(|| self.reader(), text)
    }
}

/// What is read of the pieces, and whether it stopped. A stream of its news must add up to it.
pub(crate) fn read<'a>(mut reader: Reader, pieces: impl IntoIterator<Item = &'a str>) -> (Reading, bool) {
    let (mut reading, mut streamed, mut bookmark) =
        (Reading::default(), Reading::default(), Bookmark::default());
    let mut has_stopped = false;
    for (piece, is_last) in pieces.into_iter().map(|piece| (piece, false)).chain([("", true)]) {
        has_stopped = reader.push(piece, is_last, &mut reading);
        let news = reading.since(&mut bookmark);
        streamed.text += &news.text;
        streamed.answer += &news.answer;
        news.reasoning.inspect(|more| *streamed.reasoning.get_or_insert_default() += more);
        for call in news.calls {
            match streamed.calls.last_mut().filter(|_| call.name.is_empty()) {
                Some(last) => {
                    (last.arguments, last.is_whole) =
                        (last.arguments.clone() + &call.arguments, call.is_whole)
                }
                None => streamed.calls.push(call),
            }
        }
    }
    assert_eq!(streamed, reading);
    (reading, has_stopped)
}

/// The parts of `text`, marked. They must be the same with any one cut, and with a cut everywhere.
pub(crate) fn parts(reader: impl Fn() -> Reader, text: &str) -> String {
    let whole = read(reader(), [text]);
    assert_eq!(read(reader(), text.split_inclusive(|_| true)), whole);
    for (at, _) in text.char_indices() {
        assert_eq!(read(reader(), [&text[..at], &text[at..]]), whole);
    }
    let (Reading { text: kept, reasoning, answer, calls }, has_stopped) = whole;
    assert!(if has_stopped { text.starts_with(&kept) } else { kept == text }, "{kept:?}");
    let call = |call: &ToolCall| {
        format!("«{}»{}{}", call.name, call.arguments, if call.is_whole { "" } else { "…" })
    };
    let thought = reasoning.map(|text| format!("«thought»{text}")).unwrap_or_default();
    format!(
        "{thought}«said»{answer}{}{}",
        calls.iter().map(call).collect::<String>(),
        if has_stopped { "«stop»" } else { "" }
    )
}

fn tagged(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

#[test]
fn thinking_is_set_apart_only_at_the_start() {
    for (thinking, text, parts) in [
        (MAY_THINK, "<think>\nné <b\n\n c\n</think>\n\nOui. \n", "«thought»né <b\n\n c«said»Oui. \n"),
        (THINKS, "\nHm.</think>a</think>", "«thought»Hm.«said»a</think>"),
        (MAY_THINK, "\n<think>\n\n</think>\n\nNo.", "«thought»«said»No."),
        (MAY_THINK, "<think>Cut sho</thi", "«thought»Cut sho</thi«said»"),
        (MAY_THINK, " <thin", "«said» <thin"),
        (MAY_THINK, "\n <b>a <think>b</think>", "«said»\n <b>a <think>b</think>"),
        (None, "<think>a</think> ", "«said»<think>a</think> "),
    ] {
        assert_eq!(Case(thinking, None, &[]).parts(text), parts);
    }
    let mistral = MAY_THINK.map(|it| Thinking { marks: ThinkingMarks::ALL[1], ..it });
    assert_eq!(Case(mistral, None, &[]).parts("[THINK]a[/THINK][1]"), "«thought»a«said»[1]");
}

#[test]
fn tagged_calls_come_among_text_and_may_quote_their_own_marks() {
    let awkward = r#"{"a": ["}\"\\", {"é": "</tool_call>"}]}"#;
    let text = format!("<think>Both.</think>\n1 < 2.\n{}\n{}\n", tagged("fg", awkward), tagged("f", "{}"));
    let parts = |text: &str| Case(MAY_THINK, TAGGED, &[]).parts(text);
    assert_eq!(parts(&text), format!("«thought»Both.«said»1 < 2.«fg»{awkward}«f»{{}}"));
    assert_eq!(parts(&tagged("h", "{}")), format!("«said»{}", tagged("h", "{}")));
    assert_eq!(
        parts(&format!("<think>{}</think>", tagged("f", "{}"))),
        format!("«thought»{}«said»", tagged("f", "{}"))
    );
    assert_eq!(parts("a <tool_call>\n{\"name\": \"f"), "«said»a");
    assert_eq!(parts("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a"), "«said»«f»{\"a…");
}

#[test]
fn a_bare_call_is_the_whole_reply_in_any_layout() {
    let (parts, call) =
        (|text: &str| Case(MAY_THINK, BARE, &[]).parts(text), r#"{"name": "f", "parameters": {"a": {}}}"#);
    for text in [
        format!("\n{call}"),
        format!("<|python_tag|>{call}"),
        "{\n  \"name\":\"f\",\n  \"arguments\":{\"a\": {}}\n}".into(),
        r#"{"type": "function", "name": "f", "parameters": {"a": {}}}"#.into(),
    ] {
        assert_eq!(parts(&text), r#"«said»«f»{"a": {}}"#);
    }
    for text in [&format!("Write {call}."), r#"{"name": "fox"}"#, r#" {"name": "f", "age": 3}"#, r#"{"na"#] {
        assert_eq!(parts(text), format!("«said»{text}"));
    }
}

#[test]
fn stop_strings_apply_to_the_answer_and_to_marks() {
    let text = format!("<think>\nOne.\n\nTwo.\n</think>\n\nYes. No{}Three.", tagged("f", r#"{"a": "b"}"#));
    let (thought, call) = ("«thought»One.\n\nTwo.", r#"«f»{"a": "b"}"#);
    for (stops, parts) in [
        (&["Two", "\n\n", "\"b", "No<", "NoThree"][..], format!("{thought}«said»Yes. NoThree.{call}")),
        (&["One", " No"], format!("{thought}«said»Yes.«stop»")),
        (&["ee"], format!("{thought}«said»Yes. NoThr{call}«stop»")),
        (&["</think>"], format!("{thought}«said»«stop»")),
        (&["<think>"], "«said»«stop»".into()),
        (&["<tool_call>", "No!"], format!("{thought}«said»Yes. No«stop»")),
        (&["</tool_call>\n"], format!("{thought}«said»Yes. No{call}«stop»")),
    ] {
        assert_eq!(Case(MAY_THINK, TAGGED, stops).parts(&text), parts, "{stops:?}");
    }
}

#[test]
fn only_a_few_blanks_are_ever_held_back() {
    let mut reading = Reading::default();
    let mut reader = Reader::new(THINKS, Framing::Plain, None, &[]).unwrap();
    reader.push(&format!("a{}", " ".repeat(1000)), false, &mut reading);
    assert_eq!(reading.text.len(), 1001 - MOST_BLANKS);
}

const FRAGMENTS: [&str; 20] = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "\n{\"name\": \"f\", \"arguments\": ",
    "{\"name\":\"fg\",\"parameters\":",
    "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n",
    "{",
    "}",
    "\"",
    "\\",
    "<",
    "</t",
    " ",
    "\n",
    "                    ",
    "ab",
    "b",
    "é",
];

fn case() -> impl Strategy<Value = Case<'static>> {
    let stops: [&[&str]; 7] =
        [&[], &[], &["abb", "b"], &["\n"], &["</think>", " <"], &["<tool_call>"], &["</tool_call>", "é "]];
    let pick =
        (prop::sample::select(vec![None, MAY_THINK, THINKS]), prop::sample::select(vec![None, TAGGED, BARE]));
    (pick, prop::sample::select(stops.to_vec()))
        .prop_map(|((thinking, style), stops)| Case(thinking, style, stops))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 600,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_reads_the_same_wherever_it_is_cut(
        case in case(),
        fragments in prop::collection::vec(prop::sample::select(&FRAGMENTS[..]), 0..9),
        cuts in prop::collection::vec(any::<bool>(), 1..40),
    ) {
        let (text, mut cuts) = (fragments.concat(), cuts.into_iter().cycle());
        case.parts(&text);
        prop_assert_eq!(case.read(text.split_inclusive(|_| cuts.next() == Some(true))), case.read([text.as_str()]));
    }

    /// A short text has few enough ways to be cut to try them all.
    #[test]
    fn a_short_text_reads_the_same_in_every_way_to_cut_it(
        case in case(),
        fragments in prop::collection::vec(prop::sample::select(&FRAGMENTS[..]), 1..5),
    ) {
        let text: String = fragments.concat().chars().take(11).collect();
        let whole = case.read([text.as_str()]);
        for cuts in 0..1_u32 << text.chars().count().saturating_sub(1) {
            let mut bits = (0..).map(|bit| cuts >> bit & 1 == 1);
            prop_assert_eq!(&case.read(text.split_inclusive(|_| bits.next() == Some(true))), &whole);
        }
    }
}
