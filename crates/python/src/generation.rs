//! Models that write text.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use surefoot::{Error, ErrorKind, Message, Options, Prompt};

use crate::calls::{call, interruptible};
use crate::devices::Device;
use crate::loading::given;
use crate::tensor::Tensor;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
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
    json_schema: Option<String>,
    stop: Vec<String>,
}

impl Settings {
    fn options(self) -> (Options, Arc<AtomicBool>) {
        let cancel = Arc::default();
        let options =
            self.stop.into_iter().fold(Options::new().cancel_flag(Arc::clone(&cancel)), Options::stop);
        let options = given!(options, max_tokens: self.max_tokens, temperature: self.temperature, top_k: self.top_k,
            top_p: self.top_p, min_p: self.min_p, repeat_penalty: self.repeat_penalty, seed: self.seed,
            presence_penalty: self.presence_penalty, frequency_penalty: self.frequency_penalty,
            think: self.think, json_schema: self.json_schema);
        (options, cancel)
    }
}

/// Text to continue, or else roles and contents.
type Given = (Option<String>, Vec<(String, String)>);

fn messages((_, turns): &Given) -> Vec<Message> {
    turns.iter().map(|(role, content)| Message::new(role, content)).collect()
}

fn prompt<'a>((text, _): &'a Given, messages: &'a [Message]) -> Prompt<'a> {
    text.as_ref().map_or_else(|| messages.into(), Prompt::from)
}

#[pyclass(frozen, get_all, module = "surefoot._native")]
pub struct Reply {
    text: String,
    reasoning: Option<String>,
    answer: String,
    tokens: Vec<u32>,
    prompt_tokens: Vec<u32>,
    finish_reason: &'static str,
    seed: u64,
    prefill_seconds: f64,
    decode_seconds: f64,
}

impl From<surefoot::Reply> for Reply {
    fn from(reply: surefoot::Reply) -> Self {
        Self {
            text: reply.text().to_owned(),
            reasoning: reply.reasoning().map(str::to_owned),
            answer: reply.answer().to_owned(),
            tokens: reply.tokens().to_vec(),
            prompt_tokens: reply.prompt_tokens().to_vec(),
            finish_reason: reply.finish_reason().name(),
            seed: reply.seed(),
            prefill_seconds: reply.prefill_time().as_secs_f64(),
            decode_seconds: reply.decode_time().as_secs_f64(),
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

    fn generate(&self, py: Python<'_>, prompts: Vec<Given>, settings: Settings) -> PyResult<Vec<Reply>> {
        let ((options, cancel), chats) = (settings.options(), Vec::from_iter(prompts.iter().map(messages)));
        interruptible(py, &cancel, || {
            let replies =
                self.0.batch(prompts.iter().zip(&chats).map(|(it, chat)| prompt(it, chat)), &options);
            let named = |index, error: Error| {
                let (problem, place) =
                    (error.problem(), format!("prompt {index}: {}", error.problem().what()));
                if prompts.len() > 1 {
                    Error::new(error.kind(), place, problem.why(), problem.fix())
                } else {
                    error
                }
            };
            (0..)
                .zip(replies)
                .map(|(index, it): (usize, _)| it.map(Reply::from).map_err(|it| named(index, it)))
                .collect()
        })
    }

    fn stream(&self, py: Python<'_>, given: Given, settings: Settings) -> PyResult<Stream> {
        let (options, cancel) = settings.options();
        let stream = call(py, || self.0.stream(prompt(&given, &messages(&given)), &options))?;
        Ok(Stream { stream: Mutex::new(Some(stream)), cancel, has_begun: false.into() })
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
}

#[pymethods]
impl Stream {
    fn next(&self, py: Python<'_>) -> PyResult<Option<String>> {
        let next = || {
            self.stream
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .as_mut()
                .and_then(Iterator::next)
                .transpose()
        };
        // Only the first piece waits for a prompt. The others come too soon to be worth a thread each.
        if self.has_begun.swap(true, Relaxed) {
            call(py, next)
        } else {
            interruptible(py, &self.cancel, next)
        }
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
