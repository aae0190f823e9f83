//! The blocks of a reply as a response's output items, and the events by which those grow.

use serde_json::{Value, json};
use surefoot::devices::json::merged;

use super::free_text::FreeText;
use super::tools::{Original, Originals, Sort};
use crate::exchange::{Block, Kind, seal};

pub const RESPONSE_PREFIX: &str = "resp_";

/// How a request wants its items written.
pub struct Style {
    pub originals: Originals,
    /// Thinking is given as its own summary, which is what clients show, and not as content.
    pub is_summarized: bool,
    /// It is also given as `encrypted_content`.
    pub is_sealed: bool,
}

/// The id of the response that has the item `id`, and the item's place in it.
pub fn locate(id: &str) -> Option<(String, usize)> {
    let (response, index) = id.split_once('_')?.1.split_once('_')?;
    Some((format!("{RESPONSE_PREFIX}{response}"), index.parse().ok()?))
}

/// The names that the API has for one kind of item.
struct Words {
    item: &'static str,
    id_prefix: &'static str,
    /// The events of its text, without `.delta` or `.done`.
    stream: Option<&'static str>,
    /// The field that has the text, in the item or in its part.
    text: &'static str,
    part: Option<Part>,
}

/// The names of the one part in which an item has its text.
#[derive(Clone, Copy)]
struct Part {
    kind: &'static str,
    /// The item's list of parts.
    list: &'static str,
    /// The events of the part, without `.added` or `.done`.
    events: &'static str,
}

const fn in_part(item: &'static str, id_prefix: &'static str, stream: &'static str, part: Part) -> Words {
    Words { item, id_prefix, stream: Some(stream), text: "text", part: Some(part) }
}

const fn call(
    item: &'static str,
    id_prefix: &'static str,
    stream: Option<&'static str>,
    text: &'static str,
) -> Words {
    Words { item, id_prefix, stream, text, part: None }
}

const ANSWER: Part = Part { kind: "output_text", list: "content", events: "content_part" };
const SUMMARY: Part = Part { kind: "summary_text", list: "summary", events: "reasoning_summary_part" };

const MESSAGE: Words = in_part("message", "msg", "output_text", ANSWER);
const REASONING: Words =
    in_part("reasoning", "rs", "reasoning_text", Part { kind: "reasoning_text", ..ANSWER });
const SUMMARIZED: Words = in_part("reasoning", "rs", "reasoning_summary_text", SUMMARY);
const FUNCTION_CALL: Words = call("function_call", "fc", Some("function_call_arguments"), "arguments");
const CUSTOM_CALL: Words = call("custom_tool_call", "ctc", Some("custom_tool_call_input"), "input");
const SEARCH_CALL: Words = call("tool_search_call", "tsc", None, "arguments");

/// One block of a reply, as the item in a place of a response's output.
pub struct Item<'a> {
    block: &'a Block,
    style: &'a Style,
    original: Option<&'a Original>,
    words: Words,
    id: String,
    index: usize,
}

impl<'a> Item<'a> {
    pub fn new(response_id: &str, index: usize, block: &'a Block, style: &'a Style) -> Self {
        let original =
            if let Kind::Call { name, .. } = &block.kind { style.originals.get(name) } else { None };
        let words = match (&block.kind, original.map(|original| original.sort)) {
            (Kind::Text, _) => MESSAGE,
            (Kind::Thinking, _) if style.is_summarized => SUMMARIZED,
            (Kind::Thinking, _) => REASONING,
            (_, Some(Sort::Custom)) => CUSTOM_CALL,
            (_, Some(Sort::Search)) => SEARCH_CALL,
            _ => FUNCTION_CALL,
        };
        let id = format!("{}_{}_{index}", words.id_prefix, response_id.trim_start_matches(RESPONSE_PREFIX));
        Self { block, style, original, words, id, index }
    }

    fn is(&self, sort: Sort) -> bool {
        self.original.is_some_and(|original| original.sort == sort)
    }

    fn text(&self) -> String {
        if self.is(Sort::Custom) {
            FreeText::default().push(&self.block.text)
        } else {
            self.block.text.clone()
        }
    }

    fn part(&self, part: Part, text: &str) -> Value {
        let mut written = json!({ "type": part.kind, "text": text });
        if self.block.kind == Kind::Text {
            (written["annotations"], written["logprobs"]) = (json!([]), json!([]));
        }
        written
    }

    /// The item before it has any text.
    fn empty(&self) -> Value {
        let mut item = json!({ "id": self.id, "type": self.words.item, "status": "in_progress" });
        match (&self.block.kind, self.original) {
            (Kind::Text, _) => (item["role"], item["content"]) = (json!("assistant"), json!([])),
            (Kind::Thinking, _) => item["summary"] = json!([]),
            (Kind::Call { id, .. }, Some(Original { sort: Sort::Search, .. })) => {
                (item["call_id"], item["execution"], item["arguments"]) =
                    (json!(id), json!("client"), json!({}))
            }
            (Kind::Call { id, name }, original) => {
                (item["call_id"], item[self.words.text]) = (json!(id), json!(""));
                item["name"] = json!(original.map_or(name, |original| &original.name));
                original
                    .and_then(|it| it.namespace.as_ref())
                    .inspect(|namespace| item["namespace"] = json!(namespace));
            }
        }
        item
    }

    pub fn whole(&self) -> Value {
        let (mut item, text) = (self.empty(), self.text());
        item["status"] = json!(if self.block.is_whole { "completed" } else { "incomplete" });
        if self.block.kind == Kind::Thinking && self.style.is_sealed {
            item["encrypted_content"] = seal(&text).into();
        }
        match self.words.part {
            Some(part) => item[part.list] = json!([self.part(part, &text)]),
            None if self.is(Sort::Search) => {
                item["arguments"] = serde_json::from_str(&text).unwrap_or(json!({}))
            }
            None => item[self.words.text] = text.into(),
        }
        item
    }

    fn item_event(&self, stage: &str, item: Value) -> Value {
        json!({ "type": format!("response.output_item.{stage}"), "output_index": self.index, "item": item })
    }

    /// An event about what is within the item.
    fn event(&self, name: &str, stage: &str, (field, value): (&str, Value)) -> Value {
        let event = json!({ "type": format!("response.{name}.{stage}"), "item_id": self.id, "output_index": self.index });
        let place = self.words.part.map(|part| (format!("{}_index", part.list), json!(0)));
        let logprobs = (name == "output_text").then(|| ("logprobs".into(), json!([])));
        merged(event, place.into_iter().chain([(field.into(), value)]).chain(logprobs).collect())
    }

    pub fn opening(&self) -> Vec<Value> {
        let part =
            self.words.part.map(|part| self.event(part.events, "added", ("part", self.part(part, ""))));
        [self.item_event("added", self.empty())].into_iter().chain(part).collect()
    }

    /// The event for `more` of the block's text. `free_text` has read all before that.
    pub fn delta(&self, more: String, free_text: &mut FreeText) -> Option<Value> {
        let more = if self.is(Sort::Custom) { free_text.push(&more) } else { more };
        self.words
            .stream
            .filter(|_| !more.is_empty())
            .map(|name| self.event(name, "delta", ("delta", more.into())))
    }

    pub fn closing(&self) -> Vec<Value> {
        let text = self.text();
        let part =
            self.words.part.map(|part| self.event(part.events, "done", ("part", self.part(part, &text))));
        let text = self.words.stream.map(|name| self.event(name, "done", (self.words.text, text.into())));
        text.into_iter().chain(part).chain([self.item_event("done", self.whole())]).collect()
    }
}
