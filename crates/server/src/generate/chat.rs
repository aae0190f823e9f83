//! `/v1/chat/completions`: the assistant's next turn, with its thinking and its tool calls.

use serde_json::{Map, Value, json};
use surefoot_engine::{Logprobs, Prompt, Reply};
use surefoot_models::{ChatOptions, ChatTemplate, Tokenizer};

use super::output::{Choice, finish_reason, respond, spelling};
use super::parameters::{MOST_TOP_LOGPROBS, Parameters, agreed};
use super::parts::{Part, Splitter};
use super::tools::{Format, Tools};
use super::{messages, new_id};
use crate::App;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::http::body::Response;
use crate::models::Task;

/// The server gives these to a template itself.
const OWN_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

pub async fn chat(app: &App, mut fields: Fields) -> Result<Response> {
    let offer = app.models.requested(&mut fields, Task::Generate)?;
    let mut request = Request::read(fields)?;
    request.parameters.settings.adapter = offer.adapter;
    let places = app.queue.enter(request.parameters.n)?;
    let lease = app.models.lease(offer).await?;
    let held = lease.clone();
    let start = move || {
        let super::Generator { model, dialect, .. } = held.generator()?;
        let (template, tokenizer) = (model.template()?, model.tokenizer()?);
        let uses_tools = request.tools.is_some() || messages::have_calls(&request.messages);
        let style = uses_tools.then(|| dialect.call_style()).transpose()?;
        let prompt = request.render(template)?;

        let thinking = dialect.thinking_after(&prompt);
        let tools = request.tools.as_ref().zip(style);
        request.parameters.settings.grammar = match tools {
            Some((tools, style)) => Some(tools.grammar(style, &request.format, thinking)?),
            None => request.format.grammar(thinking),
        };
        let tokens = tokenizer.encode(&prompt, false)?;
        let replies = request.parameters.start(model, [Prompt::Rendered(&tokens)])?;
        let choices = replies.iter().map(|_| Turn {
            splitter: Splitter::new(thinking, tools.map(|(tools, style)| (tools.names(), style))),
            tokenizer: request.parameters.settings.logprobs.map(|_| tokenizer.clone()),
            calls: 0,
        });
        let choices = choices.collect();
        Ok((request.parameters, replies, choices))
    };
    let (parameters, replies, choices) = app.queue.prepare(start).await?;
    respond(lease, places, &parameters, replies, choices).await
}

struct Request {
    parameters: Parameters,
    messages: Vec<Value>,
    tools: Option<Tools>,
    format: Format,
    variables: Map<String, Value>,
    forbids_thinking: bool,
}

impl Request {
    fn read(mut fields: Fields) -> Result<Self> {
        let messages = messages::read(&mut fields)?;
        let mut parameters = Parameters::read(&mut fields)?;
        let settings = &mut parameters.settings;
        let most = fields.count("max_completion_tokens", 0, usize::MAX)?;
        settings.max_tokens = agreed(("max_completion_tokens", most), ("max_tokens", settings.max_tokens))?;
        settings.logprobs =
            match (fields.flag("logprobs")?, fields.count("top_logprobs", 0, MOST_TOP_LOGPROBS)?) {
                (Some(true), top) => Some(top.unwrap_or(0)),
                (_, Some(1..)) => return Err(fields.invalid("top_logprobs", "needs 'logprobs' to be true")),
                _ => None,
            };
        let variables: Map<_, _> = fields.take("chat_template_kwargs", "an object")?.unwrap_or_default();
        if let Some(name) = OWN_VARIABLES.iter().find(|name| variables.contains_key(**name)) {
            return Err(fields.invalid("chat_template_kwargs", format!("cannot set '{name}'")));
        }
        let effort = fields.value("reasoning_effort");
        if effort.as_ref().is_some_and(|effort| effort != "none") {
            let why = "is supported only as \"none\". A model that can think does so by default";
            return Err(ApiError::unsupported("reasoning_effort", why));
        }
        let (tools, format) = (Tools::read(&mut fields)?, Format::read(&mut fields)?);
        fields.only("store", json!(false))?;
        fields.only("modalities", json!(["text"]))?;
        fields.only("verbosity", json!("medium"))?;
        fields.finish()?;
        Ok(Self { parameters, messages, tools, format, variables, forbids_thinking: effort.is_some() })
    }

    fn render(&mut self, template: &ChatTemplate) -> Result<String> {
        if self.forbids_thinking && self.variables.get("enable_thinking").is_some_and(|think| think != false)
        {
            return Err(ApiError::invalid("reasoning_effort", "contradicts 'enable_thinking'"));
        }
        if self.forbids_thinking && !template.has_thinking_switch() {
            return Err(ApiError::unsupported(
                "reasoning_effort",
                "cannot be set: the chat template has no such switch",
            ));
        }
        let options = ChatOptions {
            think: self.forbids_thinking.then_some(false),
            tools: self.tools.as_ref().map(Tools::definitions),
            variables: std::mem::take(&mut self.variables),
            ..ChatOptions::default()
        };
        Ok(template.render(&self.messages, &options)?)
    }
}

/// One choice: a turn of the assistant's.
struct Turn {
    splitter: Splitter,
    /// Only if log probabilities are wanted.
    tokenizer: Option<Tokenizer>,
    calls: usize,
}

fn append(field: &mut Value, more: &str) {
    match field {
        Value::String(text) => *text += more,
        _ => *field = more.into(),
    }
}

impl Turn {
    /// The fields of a message that `text` adds to. A call has its `index` only in a stream.
    fn delta(&mut self, text: &str, is_last: bool, streams: bool) -> Value {
        let (mut delta, mut calls) = (json!({}), Vec::<Value>::new());
        self.splitter.push(text, is_last, &mut |part| match part {
            Part::Reasoning(text) => append(&mut delta["reasoning_content"], text),
            Part::Content(text) => append(&mut delta["content"], text),
            Part::Call(name) => {
                let function = json!({ "name": name, "arguments": "" });
                let mut call = json!({ "id": new_id("call_"), "type": "function", "function": function });
                if streams {
                    call["index"] = json!(self.calls);
                }
                calls.push(call);
                self.calls += 1;
            }
            Part::Arguments(text) => match calls.last_mut() {
                Some(call) => append(&mut call["function"]["arguments"], text),
                None => calls.push(json!({ "index": self.calls - 1, "function": { "arguments": text } })),
            },
        });
        if !calls.is_empty() {
            delta["tool_calls"] = calls.into();
        }
        delta
    }

    fn choice(&self, field: &str, content: Value, logprobs: &[Logprobs], end: Option<&Reply>) -> Value {
        let reason = end.map(|reply| match finish_reason(reply) {
            "stop" if self.calls > 0 && !self.splitter.is_within_call() => "tool_calls",
            reason => reason,
        });
        let logprobs = self.tokenizer.as_ref().map(|tokenizer| {
            let entry = |&(token, logprob): &(u32, f32)| {
                let bytes = spelling(tokenizer, token);
                json!({ "token": String::from_utf8_lossy(&bytes), "logprob": logprob, "bytes": bytes })
            };
            let content = logprobs.iter().map(|scored| {
                let mut drawn = entry(&(scored.token, scored.logprob));
                drawn["top_logprobs"] = scored.top.iter().map(entry).collect();
                drawn
            });
            json!({ "content": content.collect::<Value>(), "refusal": null })
        });
        let fields = [(field, content), ("logprobs", logprobs.into()), ("finish_reason", reason.into())];
        Value::from_iter(fields)
    }
}

impl Choice for Turn {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn opening(&mut self) -> Option<Value> {
        Some(
            json!({ "delta": { "role": "assistant", "content": "" }, "logprobs": null, "finish_reason": null }),
        )
    }

    fn chunk(&mut self, text: &str, logprobs: &[Logprobs], end: Option<&Reply>) -> Option<Value> {
        let delta = self.delta(text, end.is_some(), true);
        let has_news =
            end.is_some() || !logprobs.is_empty() || delta.as_object().is_some_and(|it| !it.is_empty());
        has_news.then(|| self.choice("delta", delta, logprobs, end))
    }

    fn whole(&mut self, reply: &Reply, logprobs: &[Logprobs]) -> Value {
        let mut message = self.delta(&reply.text, true, false);
        message["role"] = json!("assistant");
        message["refusal"] = Value::Null;
        if message["content"].is_null() {
            message["content"] = json!((self.calls == 0).then_some(""));
        }
        self.choice("message", message, logprobs, Some(reply))
    }
}
