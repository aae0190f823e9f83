//! Loads a model as whatever its files say that it is.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use surefoot::{EncoderBuilder, Error, ErrorKind, Model, Result};
use surefoot_engine::LoadOptions;
use surefoot_models::{Need, Task};

use crate::calls::interruptible;
use crate::encoders::{Embedder, Reranker};
use crate::generation::Generator;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
    task: Option<String>,
    device: Option<String>,
    threads: Option<usize>,
    quant: Option<String>,
    context: Option<usize>,
    batch: Option<usize>,
    chat_template: Option<PathBuf>,
    lora: Option<PathBuf>,
    max_length: Option<usize>,
    batch_tokens: Option<usize>,
}

/// Calls the builder's method for each setting that was given.
macro_rules! given {
    ($builder:expr, $($method:ident: $value:expr),* $(,)?) => {{
        let mut builder = $builder;
        $(if let Some(value) = $value {
            builder = builder.$method(value);
        })*
        builder
    }};
}
pub(crate) use given;

enum Loaded {
    Generator(Model),
    Embedder(surefoot::Embedder),
    Reranker(surefoot::Reranker),
}

impl Settings {
    fn task(&self, name: &str, options: &LoadOptions) -> Result<Task> {
        let Some(named) = &self.task else { return Task::of(&options.locate(name, Need::Everything)?) };
        [Task::Generate, Task::Embed, Task::Rerank].into_iter().find(|task| task.name() == named).ok_or_else(
            || {
                let fix = "Leave it out to take the model's own.";
                Error::mismatch(
                    ErrorKind::Usage,
                    "cannot use that task",
                    "generate, embed or rerank",
                    named,
                    fix,
                )
            },
        )
    }

    fn refuse_unused(&self, task: Task) -> Result<()> {
        let of_generators = [
            ("context", self.context.is_some()),
            ("batch", self.batch.is_some()),
            ("chat_template", self.chat_template.is_some()),
            ("lora", self.lora.is_some()),
        ];
        let of_encoders =
            [("max_length", self.max_length.is_some()), ("batch_tokens", self.batch_tokens.is_some())];
        let foreign = if task == Task::Generate { &of_encoders[..] } else { &of_generators };
        foreign.iter().find(|it| it.1).map_or(Ok(()), |(name, _)| {
            let why = format!("it has no effect on a model that is made to {}", task.name());
            Err(Error::new(ErrorKind::Usage, format!("cannot use {name}"), why, "Leave it out."))
        })
    }

    fn encoder<M>(self, builder: EncoderBuilder<M>, options: LoadOptions) -> EncoderBuilder<M> {
        given!(builder, device: self.device, threads: self.threads, quant: self.quant, cancel_flag: options.cancel,
            max_tokens: self.max_length, batch_tokens: self.batch_tokens)
    }

    fn load(self, name: &str, options: LoadOptions) -> Result<Loaded> {
        // A device that is missing is an error before any download.
        let _open = options.open_device()?;
        let task = self.task(name, &options)?;
        self.refuse_unused(task)?;
        match task {
            Task::Embed => self.encoder(surefoot::Embedder::builder(name), options).load().map(Loaded::Embedder),
            Task::Rerank => self.encoder(surefoot::Reranker::builder(name), options).load().map(Loaded::Reranker),
            Task::Generate => given!(Model::builder(name), device: self.device, threads: self.threads, quant: self.quant,
                cancel_flag: options.cancel, context: self.context, batch_size: self.batch, chat_template: self.chat_template,
                lora: self.lora)
                .load()
                .map(Loaded::Generator),
        }
    }
}

#[pyfunction]
pub fn load(py: Python<'_>, name: &str, settings: Settings) -> PyResult<Py<PyAny>> {
    let (cancel, device, threads) = (Arc::default(), settings.device.clone(), settings.threads);
    let options =
        LoadOptions { device, threads, cancel: Some(Arc::clone(&cancel)), ..LoadOptions::default() };
    match interruptible(py, &cancel, || settings.load(name, options))? {
        Loaded::Generator(model) => Generator(model).into_py_any(py),
        Loaded::Embedder(model) => Embedder(model).into_py_any(py),
        Loaded::Reranker(model) => Reranker(model).into_py_any(py),
    }
}
