//! Loads a model as whatever its files say that it is.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use surefoot::{AnyModel, Error, ErrorKind, Result, Task, given};

use crate::calls::{exception, interruptible};
use crate::encoders::{Embedder, Reranker};
use crate::generation::Generator;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Keywords {
    task: Option<String>,
    device: Option<String>,
    threads: Option<usize>,
    quant: Option<String>,
    context: Option<usize>,
    batch: Option<usize>,
    chat_template: Option<PathBuf>,
    lora: Option<PathBuf>,
    adapters: Option<Vec<PathBuf>>,
    cache: Option<usize>,
    kv_cache: Option<String>,
    host_cache: Option<u64>,
    prompt_cache: Option<PathBuf>,
    prompt_cache_size: Option<u64>,
    max_length: Option<usize>,
    batch_tokens: Option<usize>,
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
        given!(AnyModel::builder(name).cancel_flag(Arc::clone(&cancel)), task: task, device: it.device,
            threads: it.threads, quant: it.quant, context: it.context, batch_size: it.batch, cache_tokens: it.cache,
            chat_template: it.chat_template, lora: it.lora, adapters: it.adapters, max_tokens: it.max_length,
            batch_tokens: it.batch_tokens, host_cache: it.host_cache, prompt_cache: it.prompt_cache,
            prompt_cache_size: it.prompt_cache_size, kv_cache: it.kv_cache)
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
