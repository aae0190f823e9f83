//! The shapes in which data sets are published, each read as a conversation or as plain text.

use serde_json::{Map, Value, json};
use surefoot_text::chat::Message;

use crate::{Error, ErrorKind, Result};

/// Keys that hold a whole conversation. `conversations` is ShareGPT's.
const CONVERSATIONS: [&str; 3] = ["messages", "conversations", "conversation"];
/// Keys for what is asked, what goes with that (as in Alpaca and Dolly), and what is answered.
const QUESTIONS: [&str; 5] = ["prompt", "instruction", "question", "query", "input"];
const ADDITIONS: [&str; 2] = ["input", "context"];
const ANSWERS: [&str; 4] = ["completion", "output", "response", "answer"];
/// As in LLaVA's sets, whose texts have `<image>` for each.
const IMAGES: [&str; 2] = ["image", "images"];
const SYSTEMS: [&str; 2] = ["system", "system_prompt"];

/// The names by which the header of a table is known.
pub(crate) fn columns() -> Vec<&'static str> {
    [&CONVERSATIONS[..], &QUESTIONS, &ANSWERS, &["text"]].concat()
}

pub(crate) const FORMS: &str = r#"Give rows with "messages", "conversations", "prompt" and "completion", "instruction" and "output", or "text"."#;

pub(crate) fn wrong<T>(why: impl Into<String>) -> Result<T> {
    Err(Error::new(ErrorKind::Input, "", why, FORMS))
}

/// What one row holds.
pub(crate) enum Sample {
    Chat {
        messages: Vec<Message>,
        tools: Option<Vec<Value>>,
        variables: Map<String, Value>,
    },
    /// The loss covers the second text.
    Plain(String, String),
}

/// A row's keys that have not been read yet. Their case does not matter, and a null counts as left out.
pub(crate) struct Record(pub Map<String, Value>);

/// An empty cell is how a table leaves a key out.
fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_str().is_some_and(|text| text.trim().is_empty())
}

impl Record {
    /// The keys that hold something and were not read.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(_, value)| !is_empty(value)).map(|(key, _)| key.as_str())
    }

    /// The first of `names` that holds something, or else the first that is an empty text.
    fn find(&self, names: &[&str]) -> Option<String> {
        let named = |name| self.0.iter().filter(move |(key, _)| key.eq_ignore_ascii_case(name));
        let mut given = names.iter().copied().flat_map(named).filter(|(_, value)| !value.is_null());
        given.clone().find(|(_, value)| !is_empty(value)).or(given.next()).map(|(key, _)| key.clone())
    }

    fn take(&mut self, names: &[&str]) -> Option<(String, Value)> {
        self.0.shift_remove_entry(&self.find(names)?)
    }

    fn take_filled(&mut self, names: &[&str]) -> Option<(String, Value)> {
        self.take(names).filter(|(_, value)| !is_empty(value))
    }

    /// `has_template` says whether a prompt and its completion are turns, as `run` would make them.
    pub fn sample(&mut self, has_template: bool) -> Result<Sample> {
        // Without the mark, such a column may be no part of the example, and is only warned of.
        let has_mark = || self.0.values().any(|value| value.to_string().contains("<image>"));
        if let Some(key) = self.find(&IMAGES).filter(|key| !is_empty(&self.0[key]) && has_mark()) {
            return wrong(format!("it has {key:?}, and only text can be trained on"));
        }
        let is_filled = |names| self.find(names).is_some_and(|key| !is_empty(&self.0[&key]));
        let has_pair = self.find(&QUESTIONS).is_some() && self.find(&ANSWERS).is_some();
        let is_pair = has_pair && (is_filled(&ANSWERS) || !is_filled(&["text"]));
        let (mut messages, mut is_share_gpt) = (vec![], false);
        if let Some((key, turns)) = self.take_filled(&CONVERSATIONS) {
            is_share_gpt = !key.eq_ignore_ascii_case("messages");
            messages = read_turns(&key, turns)?;
        } else if is_pair {
            messages = self.pair()?;
            if !has_template && messages.iter().map(|it| &it.role).eq(["user", "assistant"]) {
                let system = self.system()?.map(|system| system + "\n\n").unwrap_or_default();
                return Ok(Sample::Plain(system + &messages[0].content, messages.remove(1).content));
            }
        } else if let Some((key, value)) = self.take(&["text"]) {
            return Ok(Sample::Plain(String::new(), text(&key, value)?));
        }
        if messages.is_empty() {
            let keys: Vec<_> = self.0.keys().map(|key| format!("{key:?}")).collect();
            return wrong(match self.find(&QUESTIONS) {
                Some(key) => {
                    format!(r#"it has {key:?} and no "completion": its keys are {}"#, keys.join(", "))
                }
                None => format!("it has none of the keys that hold examples, only [{}]", keys.join(", ")),
            });
        }
        let system = self.system()?.map(|system| Message::new("system", system));
        messages.splice(..0, system.filter(|system| *system != messages[0]));
        let tools = self.take_filled(&["tools"]).map(|(key, tools)| list(&key, tools)).transpose()?;
        // ShareGPT's are bare, and a client sends them wrapped.
        let wrap = |tool: Value| match is_share_gpt && tool.get("function").is_none() {
            true => json!({ "type": "function", "function": tool }),
            false => tool,
        };
        let tools =
            tools.filter(|tools| !tools.is_empty()).map(|tools| tools.into_iter().map(wrap).collect());
        let variables = match self.take_filled(&["chat_template_kwargs"]).map(|(_, value)| parsed(value)) {
            Some(Value::Object(variables)) => variables,
            None => Map::new(),
            Some(_) => return wrong(r#"its "chat_template_kwargs" must be an object"#),
        };
        Ok(Sample::Chat { messages, tools, variables })
    }

    fn system(&mut self) -> Result<Option<String>> {
        self.take_filled(&SYSTEMS).map(|(key, value)| text(&key, value)).transpose()
    }

    /// Each side is a text or a list of messages. Only the answer is learnt, and Alpaca's `history`.
    fn pair(&mut self) -> Result<Vec<Message>> {
        let mut messages = vec![];
        for exchange in self.take_filled(&["history"]).map_or(Ok(vec![]), |(key, value)| list(&key, value))? {
            let Ok([asked, answered]) = serde_json::from_value::<[String; 2]>(exchange) else {
                return wrong(r#"its "history" must be a list of pairs of texts"#);
            };
            messages.extend([Message::new("user", asked), Message::new("assistant", answered)]);
        }
        match self.take(&QUESTIONS).unwrap_or_default() {
            (key, turns @ Value::Array(_)) => {
                messages.extend(read_turns(&key, turns)?.into_iter().map(Message::context_only));
            }
            (key, value) => {
                let mut question = text(&key, value)?;
                // A prompt is whole as it is.
                let additions = if key.eq_ignore_ascii_case("prompt") { &[] } else { &ADDITIONS[..] };
                while let Some((key, value)) = self.take_filled(additions) {
                    question.extend(["\n\n", &text(&key, value)?]);
                }
                messages.push(Message::new("user", question));
            }
        }
        match self.take(&ANSWERS).unwrap_or_default() {
            (key, turns @ Value::Array(_)) => messages.extend(read_turns(&key, turns)?),
            // Parquet and JSON keep an answer such as 42 as a number.
            (_, value @ (Value::Number(_) | Value::Bool(_))) => {
                messages.push(Message::new("assistant", value.to_string()));
            }
            (key, value) => messages.push(Message::new("assistant", text(&key, value)?)),
        }
        Ok(messages)
    }
}

fn text(key: &str, value: Value) -> Result<String> {
    if let Value::String(text) = value { Ok(text) } else { wrong(format!("its {key:?} must be a string")) }
}

/// A table's cell holds a list or an object as JSON text, and so do many data sets in other formats.
fn parsed(value: Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(value)
}

fn list(key: &str, value: Value) -> Result<Vec<Value>> {
    if let Value::Array(items) = parsed(value) {
        Ok(items)
    } else {
        wrong(format!("its {key:?} must be a JSON list"))
    }
}

fn read_turns(key: &str, turns: Value) -> Result<Vec<Message>> {
    let read = |(number, turn)| {
        let mut message = match Message::from_json(in_openais_form(turn)) {
            Ok(message) => message,
            Err(fault) if fault.field.is_empty() => return wrong(format!("message {number} {}", fault.why)),
            Err(fault) => return wrong(format!("the {} of message {number} {}", fault.field, fault.why)),
        };
        if message.calls.iter().any(|call| call.arguments().is_none()) {
            return wrong(format!("message {number} has a tool call whose arguments are no JSON object"));
        }
        // OpenAI's key, and Axolotl's.
        for key in ["weight", "train"] {
            let value = message.other.shift_remove(key);
            match value.map(|value| value.as_bool().map(f64::from).or(value.as_f64())) {
                None | Some(Some(1.0)) => {}
                Some(Some(0.0)) => message = message.context_only(),
                Some(_) => return wrong(format!("the {key} of message {number} must be 0 or 1")),
            }
        }
        Ok(message)
    };
    (1..).zip(list(key, turns)?).map(read).collect()
}

/// ShareGPT has `from` and `value`, and its own names for the roles.
fn in_openais_form(turn: Value) -> Value {
    let Value::Object(mut turn) = turn else { return turn };
    for (theirs, ours) in [("from", "role"), ("value", "content")] {
        if turn.get(ours).is_none_or(Value::is_null) {
            turn.shift_remove(theirs).map(|value| turn.insert(ours.into(), value));
        }
    }
    let given = turn.get("role").and_then(Value::as_str).unwrap_or_default().to_lowercase();
    let role = match given.as_str() {
        "human" => "user",
        "gpt" | "chatgpt" | "bot" | "model" => "assistant",
        "observation" | "function" | "function_response" | "ipython" => "tool",
        "function_call" => {
            let calls = parsed(turn.shift_remove("content").unwrap_or_default());
            turn.insert("tool_calls".into(), if calls.is_array() { calls } else { json!([calls]) });
            "assistant"
        }
        other => other,
    };
    turn.insert("role".into(), role.into());
    turn.into()
}
