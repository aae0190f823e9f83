//! `surefoot finetune`.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use serde_json::json;
use surefoot::tools::Recipe;
use surefoot::{Error, ErrorKind, Finetuned, Result, TrainingStep, given};

use crate::args::{JsonArg, ModelArgs};
use crate::progress::{self, Bar};
use crate::{console, interrupt, json};

/// Away from a terminal, so many lines tell of the progress.
const LOGGED_STEPS: usize = 20;

/// Teach a model from a JSON, CSV or Parquet file, and write a LoRA adapter that PEFT opens too
#[derive(clap::Args)]
#[command(allow_negative_numbers = true, mut_arg("lora", |it| it.help("Start from the adapter in this folder")))]
#[command(mut_arg("kv_cache", |it| it.hide(true)))]
pub struct Finetune {
    #[command(flatten)]
    model: ModelArgs,

    /// Rows with "messages", "prompt" and "completion", or "text"; also ShareGPT's and Alpaca's
    #[arg(long, value_name = "FILE")]
    data: PathBuf,

    /// The folder for the adapter, its checkpoint and its loss curve
    #[arg(long, value_name = "DIR")]
    output: PathBuf,

    /// Rows to measure the loss on, five times along the way
    #[arg(long, value_name = "FILE")]
    validation: Option<PathBuf>,

    /// The adapter's rank [default: 16]
    #[arg(long, value_name = "N")]
    rank: Option<usize>,

    /// Updates are multiplied by alpha / rank [default: twice the rank]
    #[arg(long, value_name = "X")]
    alpha: Option<f64>,

    /// The rate after the warm-up, from which it falls to 0 [default: 2e-4]
    #[arg(long, value_name = "X")]
    learning_rate: Option<f64>,

    /// Steps to take, in place of --epochs
    #[arg(long, value_name = "N")]
    steps: Option<usize>,

    /// Passes through the data [default: 3]
    #[arg(long, value_name = "N")]
    epochs: Option<usize>,

    /// Rows in a step; any number fits, since gradients accumulate [default: 4]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,

    /// Steps over which the rate rises [default: a twentieth of them]
    #[arg(long, value_name = "N")]
    warmup: Option<usize>,

    /// AdamW's decay of the adapter's values
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    weight_decay: f64,

    /// Shorten a longer gradient to this [default: 1]
    #[arg(long, value_name = "X")]
    clip: Option<f64>,

    /// Leave out rows of more tokens, with a warning [default: 2048, or the model's limit]
    #[arg(long, value_name = "N")]
    context: Option<usize>,

    /// A Jinja template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,

    /// Decides the adapter's start and the order of the rows
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// Continue from the checkpoint in the output folder, with the same settings
    #[arg(long)]
    resume: bool,

    /// Replace an adapter or a checkpoint in the output folder
    #[arg(long)]
    overwrite: bool,

    #[command(flatten)]
    json: JsonArg,
}

fn show(bar: &Bar, TrainingStep { done, total, loss, tokens_per_second, .. }: TrainingStep) {
    let state = format!("loss {loss:.4}, {tokens_per_second:.0} tokens/s");
    if console::Stream::Err.is_terminal() {
        bar.set("training", done as u64, total as u64);
        bar.describe(state);
    } else if done.is_multiple_of(total.div_ceil(LOGGED_STEPS)) {
        console::note(format!("step {done} of {total}: {state}"));
    }
}

impl Finetune {
    fn job(&self) -> surefoot::Finetune {
        let ModelArgs { model, quant, lora, device, memory } = &self.model;
        let job = surefoot::Finetune::new(model, &self.data, &self.output).on_progress(progress::loading());
        let job = given!(job, device: &device.device, threads: device.threads.map(usize::from), lora: lora,
            quant: quant.map(Recipe::name), context: self.context, chat_template: &self.chat_template,
            validation: &self.validation, rank: self.rank, alpha: self.alpha, learning_rate: self.learning_rate,
            steps: self.steps, epochs: self.epochs, batch_size: self.batch, warmup: self.warmup, clip: self.clip);
        let job = memory.memory_limit.iter().fold(job, |job, (id, bytes)| job.memory_limit(id, *bytes));
        job.weight_decay(self.weight_decay).seed(self.seed).resume(self.resume).overwrite(self.overwrite)
    }

    pub fn run(mut self) -> Result<()> {
        self.model.settle(|_, _, _| {})?;
        if self.model.memory.kv_cache.is_some() {
            let why = "fine-tuning keeps no cache of keys and values";
            return Err(Error::new(ErrorKind::Usage, "cannot use --kv-cache", why, "Leave it out."));
        }
        // Until training starts there is nothing to save, and Ctrl-C ends the command at once.
        let (catch, bar) = (Arc::new(OnceLock::new()), Bar::described());
        let from_start = Arc::clone(&catch);
        let job = self.job().on_start(move |device, work| {
            from_start.get_or_init(interrupt::catch);
            console::announce(device, &format!(", {work}"));
        });
        let outcome = job.on_step(move |step| show(&bar, step)).cancel_flag(interrupt::flag()).run();
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled) {
            console::note("The checkpoint is saved. To go on, give the same command with --resume.");
        }
        let done = outcome?;
        if self.json.json {
            json::print_from(done.device(), done.placement(), self.document(&done))
        } else {
            self.summary(&done)
        }
    }

    fn document(&self, done: &Finetuned) -> serde_json::Value {
        let validation =
            done.validation_losses().iter().map(|(step, loss)| json!({ "step": step, "loss": loss }));
        json!({
            "output": self.output.to_string_lossy(),
            "losses": done.losses(),
            "validation_losses": validation.collect::<Vec<_>>(),
            "rows": done.rows(),
            "skipped_rows": done.skipped_rows(),
            "tokens_per_second": done.tokens_per_second(),
            "peak_memory": done.device().peak_bytes(),
        })
    }

    fn summary(&self, done: &Finetuned) -> Result<()> {
        let (output, losses) = (self.output.to_string_lossy(), done.losses());
        let ends =
            losses.first().zip(losses.last()).map(|(first, last)| format!(", loss {first:.4} to {last:.4}"));
        let validation = done.validation_losses().last().map(|(_, loss)| format!(", validation {loss:.4}"));
        let figures: String = ends.into_iter().chain(validation).collect();
        console::println(format!("{}: {} steps{figures}", console::inert(&output), losses.len()))
    }
}
