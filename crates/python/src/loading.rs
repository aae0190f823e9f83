//! Loads a model as whatever its files say that it is.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use surefoot::{AnyModel, Error, ErrorKind, ModelBuilder, Result, Task, given, tools};

use crate::calls::{exception, interruptible};
use crate::encoders::{Embedder, Reranker};
use crate::generation::Generator;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Keywords {
    task: Option<String>,
    device: Option<String>,
    memory_limit: Vec<(String, Size)>,
    threads: Option<usize>,
    quant: Option<String>,
    context: Option<usize>,
    batch: Option<usize>,
    chat_template: Option<PathBuf>,
    lora: Option<PathBuf>,
    adapters: Option<Vec<PathBuf>>,
    cache: Option<usize>,
    kv_cache: Option<String>,
    speculate: Option<String>,
    draft: Option<PathBuf>,
    images: Option<bool>,
    mmproj: Option<PathBuf>,
    image_tokens: Option<usize>,
    host_cache: Option<u64>,
    prompt_cache: Option<PathBuf>,
    prompt_cache_size: Option<u64>,
    max_length: Option<usize>,
    batch_tokens: Option<usize>,
}

#[derive(FromPyObject)]
pub enum Size {
    Bytes(u64),
    Text(String),
}

/// Gives each of `limits` to `builder`.
pub fn limited<B>(builder: B, limits: &[(String, Size)], limit: fn(B, String, u64) -> B) -> Result<B> {
    limits.iter().try_fold(builder, |builder, (id, size)| {
        let bytes = match size {
            Size::Bytes(bytes) => *bytes,
            Size::Text(text) => tools::size(text.trim()).map_err(|_| {
                let (what, why) =
                    (format!("cannot use memory_limit for {id:?}"), format!("{text:?} is not a size"));
                Error::new(ErrorKind::Usage, what, why, r#"Give bytes, or text with a unit, such as "12GB"."#)
            })?,
        };
        Ok(limit(builder, id.clone(), bytes))
    })
}

fn task(name: &str) -> Result<Task> {
    [Task::Generate, Task::Embed, Task::Rerank].into_iter().find(|task| task.name() == name).ok_or_else(
        || {
            let (what, fix) = ("cannot use that task", "Leave it out to take the model's own.");
            Error::mismatch(ErrorKind::Usage, what, "generate, embed or rerank", name, fix)
        },
    )
}

#[pyfunction]
pub fn load(py: Python<'_>, name: &str, it: Keywords) -> PyResult<Py<PyAny>> {
    let cancel = Arc::default();
    let load = || {
        let task = it.task.as_deref().map(task).transpose()?;
        let builder = limited(AnyModel::builder(name), &it.memory_limit, ModelBuilder::memory_limit)?;
        given!(builder.cancel_flag(Arc::clone(&cancel)), task: task, device: it.device,
            threads: it.threads, quant: it.quant, context: it.context, batch_size: it.batch, cache_tokens: it.cache,
            chat_template: it.chat_template, lora: it.lora, adapters: it.adapters, max_tokens: it.max_length,
            batch_tokens: it.batch_tokens, host_cache: it.host_cache, prompt_cache: it.prompt_cache,
            prompt_cache_size: it.prompt_cache_size, kv_cache: it.kv_cache, speculate: it.speculate, draft: it.draft,
            images: it.images, mmproj: it.mmproj, image_tokens: it.image_tokens)
        .load()
    };
    match interruptible(py, &cancel, load)? {
        AnyModel::Generator(model) => Generator(model).into_py_any(py),
        AnyModel::Embedder(model) => Embedder(model).into_py_any(py),
        AnyModel::Reranker(model) => Reranker(model).into_py_any(py),
        other => {
            let why = format!("it is made to {}, which this package cannot", other.task().name());
            Err(exception(py, &Error::new(ErrorKind::Model, "cannot use this model", why, "Use another.")))
        }
    }
}
