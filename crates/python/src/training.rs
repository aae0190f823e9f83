//! Fine-tuning.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use surefoot::{Finetune, given};

use crate::calls::{exception, interruptible};
use crate::devices::Device;
use crate::loading::{Size, limited};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Keywords {
    device: Option<String>,
    memory_limit: Vec<(String, Size)>,
    threads: Option<usize>,
    quant: Option<String>,
    context: Option<usize>,
    chat_template: Option<PathBuf>,
    lora: Option<PathBuf>,
    validation: Option<PathBuf>,
    rank: Option<usize>,
    alpha: Option<f64>,
    learning_rate: Option<f64>,
    weight_decay: Option<f64>,
    clip: Option<f64>,
    warmup: Option<usize>,
    steps: Option<usize>,
    epochs: Option<usize>,
    batch: Option<usize>,
    seed: Option<u64>,
    resume: Option<bool>,
    overwrite: Option<bool>,
    on_step: Option<Py<PyAny>>,
}

/// The losses, the validation losses, the rows that were used and skipped, the speed and the device.
type Outcome = (Vec<f32>, Vec<(usize, f32)>, usize, usize, Option<f64>, Device);

#[pyfunction]
pub fn finetune(
    py: Python<'_>,
    model: PathBuf,
    data: PathBuf,
    output: PathBuf,
    it: Keywords,
) -> PyResult<Outcome> {
    let (cancel, raised) =
        (Arc::<std::sync::atomic::AtomicBool>::default(), Arc::new(std::sync::OnceLock::new()));
    let (stop, failure) = (Arc::clone(&cancel), Arc::clone(&raised));
    let on_step = it.on_step.map(|report| {
        move |step: surefoot::TrainingStep| {
            let arguments = (step.done, step.total, step.loss, step.tokens_per_second);
            if let Some(Err(error)) = Python::try_attach(|py| report.call1(py, arguments).map(drop)) {
                failure.get_or_init(|| error);
                stop.store(true, std::sync::atomic::Ordering::Relaxed);
            }
        }
    });
    let job = limited(Finetune::new(model, data, output), &it.memory_limit, Finetune::memory_limit);
    let job = job.map_err(|error| exception(py, &error))?;
    let job = given!(job.cancel_flag(Arc::clone(&cancel)), device: it.device,
        threads: it.threads, quant: it.quant, context: it.context, chat_template: it.chat_template, lora: it.lora,
        validation: it.validation, rank: it.rank, alpha: it.alpha, learning_rate: it.learning_rate,
        weight_decay: it.weight_decay, clip: it.clip, warmup: it.warmup, steps: it.steps, epochs: it.epochs,
        batch_size: it.batch, seed: it.seed, resume: it.resume, overwrite: it.overwrite, on_step: on_step);
    let outcome = interruptible(py, &cancel, || Ok(job.run()))?;
    if let Some(error) = raised.get() {
        return Err(PyErr::clone_ref(error, py));
    }
    let done = outcome.map_err(|error| exception(py, &error))?;
    let (losses, validation) = (done.losses().to_vec(), done.validation_losses().to_vec());
    let device = Device(done.device().clone());
    Ok((losses, validation, done.rows(), done.skipped_rows(), done.tokens_per_second(), device))
}
