//! Writes calls in a style, for a template that leaves them out.

use serde_json::{Map, Value};

use super::{Arguments, CallStyle, Frame, Syntax};

impl CallStyle {
    /// Calls as the model would have written them. Each is a tool's name and its arguments. All text that is the
    /// client's goes through `escape`.
    pub fn write(&self, calls: &[(&str, Map<String, Value>)], escape: &dyn Fn(&str) -> String) -> String {
        if calls.is_empty() {
            return String::new();
        }
        let [open, tail, close] = [self.open, self.tail, self.close].map(|it| Frame::new(it).written(""));
        let between =
            self.between.map_or_else(|| format!("{close}\n{open}"), |it| Frame::new(it).written(""));
        let call = |(name, given): &(&str, _)| {
            Frame::new(self.head).written(&escape(name)) + &self.write_arguments(given, escape) + &tail
        };
        open + &Vec::from_iter(calls.iter().map(call)).join(&between) + &close
    }

    fn write_arguments(&self, arguments: &Map<String, Value>, escape: &dyn Fn(&str) -> String) -> String {
        let named =
            |key| arguments.iter().map(move |(name, value)| (Frame::new(key).written(&escape(name)), value));
        match self.arguments {
            Arguments::Json => escape(&spaced(&arguments.clone().into(), false)),
            Arguments::Raw { key, padding, close } => String::from_iter(named(key).map(|(key, value)| {
                let text = value.as_str().map_or_else(|| spaced(value, false), String::from);
                let [before, after] =
                    if value.is_string() || padding[0] == "\n" { padding } else { ["", ""] };
                format!("\n{key}{before}{}{after}{close}", escape(&text))
            })),
            Arguments::Literals { key, .. } => {
                Vec::from_iter(named(key).map(|(key, value)| key + &escape(&spaced(value, true)))).join(", ")
            }
        }
    }
}

/// JSON as Python lays it out, with Python's own words if it `is_python`.
fn spaced(value: &Value, is_python: bool) -> String {
    let field = |(key, value): (&String, _)| format!("{}: {}", Value::from(&**key), spaced(value, is_python));
    match value {
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|it| spaced(it, is_python))).join(", "))
        }
        Value::Object(fields) => format!("{{{}}}", Vec::from_iter(fields.iter().map(field)).join(", ")),
        _ => {
            let json = value.to_string();
            let word = Syntax::WORDS.iter().rfind(|(_, meaning)| is_python && *meaning == json);
            word.map_or(json, |&(word, _)| word.into())
        }
    }
}
