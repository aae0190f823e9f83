//! `/v1/chat/completions`: the assistant's next turn, with its thinking and its tool calls.

use serde_json::{Map, Value, json};
use surefoot_engine::{Logprobs, Prompt, Reading, Reply, Shape, ToolCall};
use surefoot_models::chat::{ChatFormat, ChatPrompt, MOST_ITEMS, Message};
use surefoot_models::{ChatOptions, Tokenizer};

use super::new_id;
use super::output::{Choice, finish_reason, respond, spelling};
use super::parameters::{MOST_TOP_LOGPROBS, Parameters, agreed};
use super::tools::{Tools, answer_schema};
use crate::App;
use crate::error::{ApiError, Result};
use crate::fields::{Fields, check_count};
use crate::http::body::Response;
use crate::models::Task;

/// The server gives these to a template itself.
const OWN_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// A parameter, and the variable of the templates that have levels of thinking.
const EFFORT: &str = "reasoning_effort";
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

pub async fn chat(app: &App, mut fields: Fields) -> Result<Response> {
    let offer = app.models.requested(&mut fields, Task::Generate)?;
    let mut request = app.queue.prepare(move || Request::read(fields)).await?;
    request.parameters.settings.adapter = offer.adapter;
    let places = app.queue.enter(request.parameters.n)?;
    let lease = app.models.lease(offer).await?;
    let held = lease.clone();
    let start = move || {
        let model = &held.generator()?.model;
        let language = model.language(request.parameters.settings.adapter)?;
        let prompt = request.prepare(language.chat()?, model.context())?;
        let replies = request.parameters.start(model, [Prompt::Rendered(&prompt)])?;
        let tokenizer = request.parameters.settings.logprobs.map(|_| &language.tokenizer);
        let choices = replies.iter().map(|_| Turn { tokenizer: tokenizer.cloned(), calls: 0 }).collect();
        Ok((request.parameters, replies, choices))
    };
    let (parameters, replies, choices) = app.queue.prepare(start).await?;
    respond(lease, places, &parameters, replies, choices).await
}

struct Request {
    parameters: Parameters,
    messages: Vec<Message>,
    tools: Option<Tools>,
    schema: Option<Value>,
    variables: Map<String, Value>,
    effort: Option<String>,
}

fn messages(fields: &mut Fields) -> Result<Vec<Message>> {
    let messages = match fields.value("messages") {
        Some(Value::Array(messages)) if !messages.is_empty() => messages,
        _ => return Err(fields.invalid("messages", "must be a list of one message or more")),
    };
    check_count("messages", messages.len(), MOST_ITEMS)?;
    let read = |(index, message)| {
        Message::from_json(message).map_err(|fault| {
            let fault = fault.within(&format!("messages[{index}]"));
            let refuse = if fault.is_unsupported { ApiError::unsupported } else { ApiError::invalid };
            refuse(&fault.field, fault.why)
        })
    };
    messages.into_iter().enumerate().map(read).collect()
}

impl Request {
    fn read(mut fields: Fields) -> Result<Self> {
        let messages = messages(&mut fields)?;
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
        let efforts = format!("one of {}", EFFORTS.join(", "));
        let effort: Option<String> = fields.take(EFFORT, &efforts)?;
        if effort.as_deref().is_some_and(|effort| !EFFORTS.contains(&effort)) {
            return Err(fields.invalid(EFFORT, format!("must be {efforts}")));
        }
        let (tools, schema) = (Tools::read(&mut fields)?, answer_schema(&mut fields)?);
        fields.only("modalities", json!(["text"]))?;
        fields.only("verbosity", json!("medium"))?;
        fields.finish()?;
        Ok(Self { parameters, messages, tools, schema, variables, effort })
    }

    /// What the effort makes of the template's switch. A template that has levels is given it as it is.
    fn think(&mut self, format: &ChatFormat) -> Result<Option<bool>> {
        let Some(effort) = self.effort.take() else { return Ok(None) };
        let (thinks, has_switch) = (effort != "none", format.template().has_thinking_switch());
        let switch = self.variables.get("enable_thinking");
        if !thinks && switch.is_some_and(|switch| switch != false) {
            return Err(ApiError::invalid(EFFORT, "contradicts 'enable_thinking'"));
        }
        if !thinks && !has_switch && format.can_think() {
            return Err(ApiError::unsupported(
                EFFORT,
                "cannot be none: the chat template has no such switch",
            ));
        }
        // Clients send an effort by default, so a switch that was set on purpose goes before it.
        let think = (has_switch && switch.is_none()).then_some(thinks);
        self.variables.entry(EFFORT).or_insert(effort.into());
        Ok(think)
    }

    /// Renders the conversation, and settles how the reply is held and read.
    fn prepare(&mut self, format: &ChatFormat, context: usize) -> Result<ChatPrompt> {
        let has_calls =
            self.messages.iter().any(|message| message.role == "tool" || !message.calls.is_empty());
        if (self.tools.is_some() || has_calls) && format.call_style().is_none() {
            let why =
                "cannot be used: this model's chat template writes calls in neither Qwen's way nor Llama 3's";
            return Err(ApiError::unsupported("tools", why));
        }
        let options = ChatOptions {
            think: self.think(format)?,
            tools: self.tools.as_ref().map(Tools::definitions),
            variables: std::mem::take(&mut self.variables),
            ..ChatOptions::default()
        };
        let prompt = format.prompt(std::mem::take(&mut self.messages), &options, context)?;

        let settings = &mut self.parameters.settings;
        settings.callable =
            self.tools.as_ref().zip(format.call_style()).map(|(tools, style)| tools.callable(style));
        let tools = self.tools.as_ref().zip(settings.callable.as_ref()).map(|(tools, it)| tools.shape(it));
        let shape = Shape { thinking: prompt.thinking, schema: self.schema.as_ref(), tools };
        let param = if self.schema.is_some() { "response_format" } else { "tools" };
        settings.grammar = shape.grammar().map_err(|error| ApiError::from(error).about(param))?;
        Ok(prompt)
    }
}

/// One choice: a turn of the assistant's.
struct Turn {
    /// Only if log probabilities are wanted.
    tokenizer: Option<Tokenizer>,
    /// How many have been written.
    calls: usize,
}

impl Turn {
    /// The fields of a message that `news` adds to. A call has its `index` only in a stream.
    fn delta(&mut self, news: &Reading, streams: bool) -> Value {
        let mut calls = vec![];
        for ToolCall { name, arguments, .. } in &news.calls {
            let mut call = match name.as_str() {
                "" if arguments.is_empty() => continue,
                "" => json!({ "function": { "arguments": arguments } }),
                _ => {
                    self.calls += 1;
                    let function = json!({ "name": name, "arguments": arguments });
                    json!({ "id": new_id("call_"), "type": "function", "function": function })
                }
            };
            if streams {
                call["index"] = json!(self.calls - 1);
            }
            calls.push(call);
        }
        let texts =
            [("reasoning_content", news.reasoning.as_deref().unwrap_or_default()), ("content", &news.answer)];
        let texts =
            texts.into_iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| (name, json!(text)));
        texts.chain((!calls.is_empty()).then(|| ("tool_calls", calls.into()))).collect()
    }

    fn choice(&self, field: &str, content: Value, logprobs: &[Logprobs], end: Option<&Reply>) -> Value {
        let reason = end.map(|reply| match finish_reason(reply) {
            "stop" if reply.reading.calls.last().is_some_and(|call| call.is_whole) => "tool_calls",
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

    fn chunk(&mut self, news: &Reading, logprobs: &[Logprobs], end: Option<&Reply>) -> Option<Value> {
        let delta = self.delta(news, true);
        let has_news =
            end.is_some() || !logprobs.is_empty() || delta.as_object().is_some_and(|it| !it.is_empty());
        has_news.then(|| self.choice("delta", delta, logprobs, end))
    }

    fn whole(&mut self, reply: &Reply, logprobs: &[Logprobs]) -> Value {
        let mut message = self.delta(&reply.reading, false);
        message["role"] = json!("assistant");
        message["refusal"] = Value::Null;
        if message["content"].is_null() {
            message["content"] = json!((self.calls == 0).then_some(""));
        }
        self.choice("message", message, logprobs, Some(reply))
    }
}
