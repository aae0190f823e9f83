//! JSON Lines of conversations or texts, as tokens with those marked that the loss covers.

use std::ops::Range;
use std::path::Path;

use serde_json::{Map, Value, json};
use surefoot_models::{ChatOptions, ChatTemplate, Tokenizer, text_file};

use crate::{Error, ErrorKind, Problem, Result};

const MOST_BYTES: u64 = 1 << 30;

const FORMS: &str = r#"Give one object a line, with "messages", or "prompt" and "completion", or "text"."#;

/// One sequence.
#[derive(Clone, Debug, Default)]
pub(super) struct Example {
    pub tokens: Vec<u32>,
    /// The tokens that are to be predicted, in rising order. The first never is, and the last always.
    pub spans: Vec<Range<usize>>,
}

impl Example {
    pub fn targets(&self) -> usize {
        self.spans.iter().map(Range::len).sum()
    }
}

/// A line of the file. It is several examples where a template rewrites earlier turns.
pub(super) type Row = Vec<Example>;

pub(super) struct Data {
    pub rows: Vec<Row>,
    /// How many were too long, and a warning of them.
    pub skipped: usize,
    pub warning: Option<Problem>,
}

pub(super) struct Reader {
    pub tokenizer: Tokenizer,
    /// Or why there is none.
    pub template: Result<ChatTemplate>,
    /// The first is put after a text.
    pub end_tokens: Vec<u32>,
    /// For templates that state the date.
    pub now: i64,
    pub context: usize,
    pub vocabulary: usize,
}

fn wrong<T>(why: impl Into<String>) -> Result<T> {
    Err(Error::new(ErrorKind::Input, "", why, FORMS))
}

fn string<'a>(row: &'a Map<String, Value>, key: &str) -> Result<&'a str> {
    row.get(key).and_then(Value::as_str).map_or_else(|| wrong(format!("its {key:?} must be a string")), Ok)
}

/// The loss covers `whole` from where it parts from `prompt`.
fn continuation(prompt: &[u32], whole: &[u32]) -> Range<usize> {
    prompt.iter().zip(whole).take_while(|(a, b)| a == b).count().max(1)..whole.len()
}

impl Reader {
    /// Checks every row. `go_on` may stop the work.
    pub fn read(&self, path: &Path, go_on: &dyn Fn() -> Result<()>) -> Result<Data> {
        let text = text_file::read(path, MOST_BYTES, ErrorKind::Input)?;
        let (mut rows, mut long) = (vec![], vec![]);
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
            go_on()?;
            let row = self.row(line).map_err(|error| {
                let what = format!("cannot train on line {number} of {}", path.display());
                Error::new(ErrorKind::Input, what, error.problem().why(), error.problem().fix())
            })?;
            if self.fits(&row) { rows.push(row) } else { long.push(number) }
        }
        let (shown, context) = (path.display(), self.context);
        let fix = "Shorten them, or raise --context if the model allows.";
        let why = long
            .first()
            .map(|first| format!("they have more than {context} tokens, the first at line {first}"));
        if rows.is_empty() {
            let (why, fix) = why.map_or(("it has none".into(), FORMS), |why| (why, fix));
            return Err(Error::new(ErrorKind::Input, format!("cannot use the rows of {shown}"), why, fix));
        }
        let what = format!("{} of the {} rows of {shown} are left out", long.len(), long.len() + rows.len());
        Ok(Data { rows, skipped: long.len(), warning: why.map(|why| Problem::new(what, why, fix)) })
    }

    fn fits(&self, row: &Row) -> bool {
        row.iter().all(|example| example.tokens.len() <= self.context)
    }

    fn row(&self, line: &str) -> Result<Row> {
        let row = match serde_json::from_str(line) {
            Ok(Value::Object(row)) => row,
            Ok(_) => return wrong("it is not a JSON object"),
            Err(error) => return wrong(format!("it is not valid JSON, at column {}", error.column())),
        };
        let has = |key: &str| row.get(key).is_some_and(|value| !value.is_null());
        let examples = match (has("messages"), has("prompt") || has("completion"), has("text")) {
            (true, false, false) => match &row["messages"] {
                Value::Array(messages) => self.conversation(messages, row.get("tools"))?,
                _ => return wrong(r#"its "messages" must be a list"#),
            },
            (false, true, false) => match (row.get("prompt"), row.get("completion")) {
                (Some(Value::Array(prompt)), Some(Value::Array(completion))) => {
                    self.turns(&[&prompt[..], completion].concat(), prompt.len(), row.get("tools"))?
                }
                _ => self.pair(string(&row, "prompt")?, string(&row, "completion")?)?,
            },
            (false, false, true) => self.plain("", string(&row, "text")?)?,
            (false, false, false) => return wrong("it has none of the keys that hold examples"),
            _ => return wrong("it has the keys of more than one form"),
        };
        if let Some(token) =
            examples.iter().flat_map(|it| &it.tokens).find(|&&it| it as usize >= self.vocabulary)
        {
            return wrong(format!(
                "it has token {token}, and this model's ids are below {}",
                self.vocabulary
            ));
        }
        if examples.iter().all(|example| example.targets() == 0) {
            return wrong("it has nothing to learn: no turn by the assistant, or no text");
        }
        Ok(examples)
    }

    /// As `run` would put the prompt: through the template, if there is one.
    fn pair(&self, prompt: &str, completion: &str) -> Result<Row> {
        let turns = [("user", prompt), ("assistant", completion)]
            .map(|(role, it)| json!({ "role": role, "content": it }));
        if self.template.is_ok() { self.conversation(&turns, None) } else { self.plain(prompt, completion) }
    }

    fn plain(&self, prompt: &str, completion: &str) -> Result<Row> {
        let mut tokens = self.tokenizer.encode(&format!("{prompt}{completion}"), true)?;
        if tokens.last().is_some_and(|last| !self.end_tokens.contains(last)) && !completion.is_empty() {
            tokens.extend(self.end_tokens.first());
        }
        let spans = vec![continuation(&self.tokenizer.encode(prompt, true)?, &tokens)];
        Ok(vec![Example { tokens, spans }])
    }

    fn conversation(&self, messages: &[Value], tools: Option<&Value>) -> Result<Row> {
        self.turns(messages, 0, tools)
    }

    /// Each turn of the assistant from message `first` on follows the very tokens that a chat would give it.
    fn turns(&self, messages: &[Value], first: usize, tools: Option<&Value>) -> Result<Row> {
        let is_turn = |it: &Value| {
            let roles = ["system", "developer", "user", "assistant", "tool"];
            roles.iter().any(|role| it["role"] == *role)
                && (it["content"].is_string() || it["tool_calls"].is_array())
        };
        if let Some(at) = messages.iter().position(|message| !is_turn(message)) {
            let number = at + 1;
            return wrong(format!(
                "message {number} needs a role (system, user, assistant or tool) and a text as its content"
            ));
        }
        let tools = match tools {
            None | Some(Value::Null) => None,
            Some(Value::Array(tools)) => Some(tools),
            _ => return wrong(r#"its "tools" must be a list"#),
        };
        let template = self.template.as_ref().map_err(Clone::clone)?;
        let encode = |count: usize, generation_prompt: bool| {
            let options = ChatOptions {
                generation_prompt,
                tools: tools.cloned(),
                now: Some(self.now),
                ..ChatOptions::default()
            };
            self.tokenizer.encode(&template.render(&messages[..count], &options)?, false)
        };
        let mut row = Row::new();
        for at in (first..messages.len()).filter(|&at| messages[at]["role"] == "assistant") {
            // With nothing before it, a turn is a greeting and not a reply.
            if at == 0 {
                continue;
            }
            let mut tokens = encode(at + 1, false)?;
            let mut span = continuation(&encode(at, true)?, &tokens);
            // What a template writes after the end token is never generated.
            if let Some(end) = span.clone().rfind(|&at| self.end_tokens.contains(&tokens[at])) {
                span.end = end + 1;
            }
            tokens.truncate(span.end);
            match row.last_mut() {
                _ if span.is_empty() => {}
                Some(last) if tokens[..span.start].starts_with(&last.tokens) => {
                    last.tokens = tokens;
                    last.spans.push(span);
                }
                _ => row.push(Example { tokens, spans: vec![span] }),
            }
            if !self.fits(&row) {
                break;
            }
        }
        Ok(row)
    }
}
