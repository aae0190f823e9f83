//! Models that write text.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use surefoot::{Error, ErrorKind, Event, Message, Options, Prompt, Result, Tool, ToolChoice, Value, given};

use crate::calls::{call, interruptible};
use crate::devices::{Device, Share, shares};
use crate::images::Image;
use crate::tensor::Tensor;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Keywords {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repeat_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    seed: Option<u64>,
    think: Option<bool>,
    continue_reply: Option<bool>,
    json_schema: Option<String>,
    stop: Vec<String>,
    logprobs: Option<usize>,
    logit_bias: BTreeMap<u32, f32>,
    ignore_eos: Option<bool>,
    adapter: Option<u32>,
    cache_salt: Option<[u8; 32]>,
    reasoning_effort: Option<String>,
    /// A mode, or else a tool's name.
    tool_choice: Option<(String, bool)>,
    allowed_tools: Option<Vec<String>>,
    parallel_tool_calls: Option<bool>,
    // These have JSON text.
    tools: Vec<String>,
    answer_schema: Option<String>,
    template_arguments: BTreeMap<String, String>,
}

fn parse(json: &str) -> Result<Value> {
    let fix = "Give finite numbers, and fewer than 128 levels.";
    json.parse::<Value>()
        .map_err(|error| Error::new(ErrorKind::Input, "cannot read JSON", error.to_string(), fix))
}

fn tool_choice((word, is_name): (String, bool)) -> Result<ToolChoice> {
    match word.as_str() {
        _ if is_name => Ok(ToolChoice::Named(word)),
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "required" => Ok(ToolChoice::Required),
        _ => {
            let (what, fix) = ("cannot use that tool_choice", r#"To name a tool, give {"name": NAME}."#);
            Err(Error::mismatch(ErrorKind::Usage, what, "auto, none or required", word, fix))
        }
    }
}

impl Keywords {
    fn options(self, cancel: &Arc<AtomicBool>) -> Result<Options> {
        let tools =
            self.tools.iter().map(|tool| Tool::from_json(parse(tool)?)).collect::<Result<Vec<_>>>()?;
        let mut options = Options::new().cancel_flag(Arc::clone(cancel)).tools(tools);
        options = self.stop.into_iter().fold(options, Options::stop);
        for (token, bias) in self.logit_bias {
            options = options.logit_bias(token, bias);
        }
        for (name, value) in self.template_arguments {
            options = options.template_argument(name, parse(&value)?);
        }
        Ok(given!(options, max_tokens: self.max_tokens, temperature: self.temperature, top_k: self.top_k,
            top_p: self.top_p, min_p: self.min_p, repeat_penalty: self.repeat_penalty, seed: self.seed,
            presence_penalty: self.presence_penalty, frequency_penalty: self.frequency_penalty,
            think: self.think, continue_reply: self.continue_reply,
            json_schema: self.json_schema, logprobs: self.logprobs,
            ignore_eos: self.ignore_eos, adapter: self.adapter, cache_salt: self.cache_salt,
            reasoning_effort: self.reasoning_effort, allowed_tools: self.allowed_tools,
            parallel_tool_calls: self.parallel_tool_calls,
            tool_choice: self.tool_choice.map(tool_choice).transpose()?,
            answer_schema: self.answer_schema.as_deref().map(parse).transpose()?))
    }
}

/// A message as JSON, and the images for which its parts of the type `image` stand.
type Turn = (String, Vec<Py<Image>>);

/// Text to continue, or else messages.
type Given = (Option<String>, Vec<Turn>);

/// One that has only a role and a content may have any role that the template knows.
fn message((json, images): &Turn) -> Result<Message> {
    let value = parse(json)?;
    match (value.as_object().map(|fields| fields.len()), value["role"].as_str(), value["content"].as_str()) {
        (Some(2), Some(role), Some(content)) => Ok(Message::new(role, content)),
        _ => Message::from_json_with(value, images.iter().map(|image| image.get().0.clone()).collect()),
    }
}

/// `error` with another kind, and other words for what failed.
fn retitled(error: &Error, kind: ErrorKind, what: String) -> Error {
    Error::new(kind, what, error.problem().why(), error.problem().fix())
}

fn messages((_, turns): &Given) -> Result<Vec<Message>> {
    let named = |index, error| retitled(&error, ErrorKind::Input, format!("cannot use message {index}"));
    turns.iter().enumerate().map(|(index, turn)| message(turn).map_err(|error| named(index, error))).collect()
}

fn prompt<'a>((text, _): &'a Given, messages: &'a [Message]) -> Prompt<'a> {
    text.as_ref().map_or_else(|| messages.into(), Prompt::from)
}

/// The token, its bytes, its log probability, and the likeliest in its place.
#[derive(IntoPyObject)]
struct Logprob(u32, Vec<u8>, f32, Vec<Logprob>);

impl From<surefoot::Logprob> for Logprob {
    fn from(it: surefoot::Logprob) -> Self {
        Self(it.token, it.bytes, it.logprob, it.top.into_iter().map(Self::from).collect())
    }
}

/// The fields of the package's `Event`.
#[derive(Default, IntoPyObject)]
struct EventFields {
    kind: &'static str,
    text: String,
    index: Option<usize>,
    id: Option<String>,
    name: Option<String>,
    logprob: Option<Logprob>,
    finish_reason: Option<&'static str>,
}

impl From<Event> for EventFields {
    fn from(event: Event) -> Self {
        let of = |kind| Self { kind, ..Self::default() };
        match event {
            Event::Reasoning(text) => Self { text, ..of("reasoning") },
            Event::Answer(text) => Self { text, ..of("answer") },
            Event::ToolCall { index, id, name, .. } => {
                Self { index: Some(index), id: Some(id), name: Some(name), ..of("tool_call") }
            }
            Event::ToolArguments { index, text, .. } => {
                Self { index: Some(index), text, ..of("tool_arguments") }
            }
            Event::Logprob(logprob) => Self { logprob: Some(logprob.into()), ..of("logprob") },
            Event::End(reason) => Self { finish_reason: Some(reason.name()), ..of("end") },
            other => Self { text: format!("{other:?}"), ..of("other") },
        }
    }
}

/// The fields of the package's `Reply`, but for its device.
#[derive(IntoPyObject)]
struct Reply {
    text: String,
    reasoning: Option<String>,
    answer: String,
    tokens: Vec<u32>,
    prompt_tokens: Vec<u32>,
    finish_reason: &'static str,
    stop_string: Option<String>,
    has_described_tools: bool,
    reasoning_tokens: usize,
    seed: u64,
    prefill_seconds: f64,
    decode_seconds: f64,
    cached_tokens: usize,
    drafted: usize,
    accepted: usize,
    /// Each one's id, name and arguments, and whether those are whole.
    tool_calls: Vec<(String, String, String, bool)>,
    logprobs: Vec<Logprob>,
}

impl From<surefoot::Reply> for Reply {
    fn from(reply: surefoot::Reply) -> Self {
        let calls = reply.tool_calls().iter().cloned();
        Self {
            text: reply.text().to_owned(),
            reasoning: reply.reasoning().map(str::to_owned),
            answer: reply.answer().to_owned(),
            tokens: reply.tokens().to_vec(),
            prompt_tokens: reply.prompt_tokens().to_vec(),
            finish_reason: reply.finish_reason().name(),
            stop_string: reply.stop_string().map(str::to_owned),
            has_described_tools: reply.has_described_tools(),
            reasoning_tokens: reply.reasoning_tokens(),
            seed: reply.seed(),
            prefill_seconds: reply.prefill_time().as_secs_f64(),
            decode_seconds: reply.decode_time().as_secs_f64(),
            cached_tokens: reply.cached_tokens(),
            drafted: reply.drafted(),
            accepted: reply.accepted(),
            tool_calls: calls.map(|it| (it.id, it.name, it.arguments, it.is_whole)).collect(),
            logprobs: reply.logprobs().iter().cloned().map(Logprob::from).collect(),
        }
    }
}

#[pyclass(frozen, module = "surefoot._native")]
pub struct Generator(pub surefoot::Model);

#[pymethods]
impl Generator {
    fn device(&self) -> Device {
        Device(self.0.device().clone())
    }

    fn placement(&self) -> Vec<Share<'_>> {
        shares(self.0.placement())
    }

    fn sees_images(&self) -> bool {
        self.0.sees_images()
    }

    /// The hits and the misses.
    fn expert_cache(&self) -> Option<(u64, u64)> {
        self.0.expert_cache().map(|counts| (counts.hits, counts.misses))
    }

    fn generate(&self, py: Python<'_>, prompts: Vec<Given>, keywords: Keywords) -> PyResult<Vec<Reply>> {
        let cancel = Arc::default();
        interruptible(py, &cancel, || {
            let options = keywords.options(&cancel)?;
            let chats = prompts.iter().map(messages).collect::<Result<Vec<_>>>()?;
            let replies =
                self.0.batch(prompts.iter().zip(&chats).map(|(it, chat)| prompt(it, chat)), &options);
            let named = |(index, reply): (usize, Result<surefoot::Reply>)| match reply {
                Err(error) if prompts.len() > 1 => {
                    Err(retitled(&error, error.kind(), format!("prompt {index}: {}", error.problem().what())))
                }
                reply => reply.map(Reply::from),
            };
            replies.into_iter().enumerate().map(named).collect()
        })
    }

    fn stream(&self, py: Python<'_>, given: Given, keywords: Keywords) -> PyResult<Stream> {
        let cancel = Arc::default();
        let stream =
            call(py, || self.0.stream(prompt(&given, &messages(&given)?), &keywords.options(&cancel)?))?;
        Ok(Stream { stream: Mutex::new(Some(stream)), cancel, has_begun: false.into() })
    }

    fn logprobs(
        &self,
        py: Python<'_>,
        tokens: Vec<u32>,
        top: usize,
        adapter: Option<u32>,
    ) -> PyResult<Vec<Logprob>> {
        let cancel = Arc::default();
        let options = given!(Options::new().logprobs(top).cancel_flag(Arc::clone(&cancel)), adapter: adapter);
        let scored = interruptible(py, &cancel, || self.0.logprobs(&tokens, &options))?;
        Ok(scored.into_iter().map(Logprob::from).collect())
    }

    /// Whether it thinks, can skip thinking and has tools.
    fn chat_abilities(&self, py: Python<'_>, adapter: Option<u32>) -> PyResult<(bool, bool, bool)> {
        let it = call(py, || self.0.chat_abilities(&given!(Options::new(), adapter: adapter)))?;
        Ok((it.thinks, it.can_skip_thinking, it.has_tools))
    }

    fn flush_prompt_cache(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || {
            self.0.flush_prompt_cache();
            Ok(())
        })
    }

    fn tokenize(&self, py: Python<'_>, text: &str) -> PyResult<Vec<u32>> {
        call(py, || self.0.tokenize(text))
    }

    fn detokenize(&self, py: Python<'_>, tokens: Vec<u32>) -> PyResult<String> {
        call(py, || self.0.detokenize(&tokens))
    }

    fn forward(&self, py: Python<'_>, sequences: Vec<Vec<u32>>) -> PyResult<Tensor> {
        call(py, || self.0.forward(&sequences).map(Tensor))
    }
}

#[pyclass(frozen, module = "surefoot._native")]
pub struct Stream {
    /// `None` once it is finished or closed.
    stream: Mutex<Option<surefoot::Stream>>,
    cancel: Arc<AtomicBool>,
    has_begun: AtomicBool,
}

impl Stream {
    fn take(&self) -> Option<surefoot::Stream> {
        self.stream.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    fn read<T: Send>(
        &self,
        py: Python<'_>,
        read: fn(&mut surefoot::Stream) -> Option<Result<T>>,
    ) -> PyResult<Option<T>> {
        let next =
            || self.stream.lock().unwrap_or_else(PoisonError::into_inner).as_mut().and_then(read).transpose();
        // Only the first piece waits for a prompt. The others come too soon to be worth a thread each.
        if self.has_begun.swap(true, Relaxed) {
            call(py, next)
        } else {
            interruptible(py, &self.cancel, next)
        }
    }
}

#[pymethods]
impl Stream {
    fn next(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.read(py, Iterator::next)
    }

    fn next_event(&self, py: Python<'_>) -> PyResult<Option<EventFields>> {
        Ok(self.read(py, surefoot::Stream::next_event)?.map(EventFields::from))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<Reply> {
        let closed =
            || Error::new(ErrorKind::Usage, "cannot finish a stream", "it was closed", "Start another.");
        interruptible(py, &self.cancel, || self.take().ok_or_else(closed)?.finish().map(Reply::from))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.take()));
    }
}
