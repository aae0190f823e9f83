//! Embedding and reranking: one row for each text.
//!
//! Texts are tokenized ahead on other threads, in order, and packed into steps up to a token budget.
//! A lone caller's steps depend only on its input, so that the same call gives the same bits.

mod ahead;
mod batcher;
mod load;
mod pack;
mod prepare;
mod sizing;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use surefoot_core::{Error, ErrorKind, Footprint, Limits, Problem, Result, setting};
use surefoot_devices::Opened;
use surefoot_models::{Conventions, Pooling, Task};
use surefoot_text::Tokenizer;

use self::batcher::{Batcher, Status};
use self::prepare::Preparer;
pub use self::sizing::EncoderSizing;
use crate::driver::without_pauses;

/// Texts that one thread tokenizes at a time: about a millisecond of work.
const PIECE: usize = 16;

/// What is embedded.
#[derive(Clone, Copy, Debug)]
pub enum Input<'a> {
    /// A text, which gets the prompt and the special tokens.
    Text(&'a str),
    /// Ids, as they are. They are never truncated.
    Tokens(&'a [u32]),
}

/// What is put before each text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Prefix {
    /// The model's default prompt, if it has one.
    #[default]
    Default,
    /// One of the model's prompts.
    Named(String),
    /// This text.
    Text(String),
}

/// Is told how many texts are done, of how many.
pub type OnTexts = Arc<dyn Fn(usize, usize) + Send + Sync>;

/// How one call works.
#[derive(Clone, Default)]
pub struct EncoderOptions {
    /// What is put before each text, or before a query.
    pub prompt: Prefix,
    /// Cuts a text that is past the limit, which is otherwise an error.
    pub truncate: bool,
    /// Keeps only the first values of each vector.
    pub dimensions: Option<usize>,
    /// Scales each vector to length 1, after any values were dropped.
    pub normalize: bool,
    /// Stops the work when it is set.
    pub cancel: Option<Arc<AtomicBool>>,
    /// Called on the caller's thread after each step.
    pub progress: Option<OnTexts>,
}

/// The length of one input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    /// Tokens that the model read.
    pub tokens: usize,
    /// Tokens that were cut.
    pub dropped: usize,
    /// The text was too long to be read to its end, so `dropped` is worked out from the part that was.
    pub is_estimate: bool,
}

impl Count {
    /// How many tokens the whole text has, in words.
    pub fn whole(self) -> String {
        format!("{}{} tokens", if self.is_estimate { "about " } else { "" }, self.tokens + self.dropped)
    }
}

/// A vector for each input, in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vectors {
    /// The vectors, end to end. An input that has no tokens gets zeros.
    pub values: Vec<f32>,
    /// Values in a vector.
    pub width: usize,
    /// The length of each input.
    pub counts: Vec<Count>,
}

/// How well one text answers a query.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranked {
    /// Its place in the input.
    pub index: usize,
    /// The logit after the model's own last function, which is the logistic one or none.
    pub score: f32,
    /// What the model gave.
    pub logit: f32,
}

/// The result of [`Encoder::rerank`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ranking {
    /// Best first. Equal ones keep the input's order.
    pub results: Vec<Ranked>,
    /// The length of each pair, in the input's order.
    pub counts: Vec<Count>,
}

/// An embedding model or a cross-encoder on one device. Any number of threads may use it at once,
/// and their texts are then computed in the same steps.
pub struct Encoder {
    batcher: Batcher,
    tokenizer: Tokenizer,
    tokenizer_threads: usize,
    task: Task,
    pooling: Pooling,
    conventions: Conventions,
    limits: Limits,
    vocabulary: usize,
    segments: usize,
    footprint: Footprint,
    warnings: Vec<Problem>,
    opened: Opened,
}

impl Encoder {
    /// The device, and those that were passed over.
    pub fn device(&self) -> &Opened {
        &self.opened
    }

    /// All that loading warned of.
    pub fn warnings(&self) -> &[Problem] {
        &self.warnings
    }

    /// The memory that it takes on its device.
    pub fn footprint(&self) -> Footprint {
        self.footprint
    }

    /// The error that put the device out of use, if any did.
    pub fn failure(&self) -> Option<Error> {
        self.batcher.failure()
    }

    /// What it was loaded for.
    pub fn task(&self) -> Task {
        self.task
    }

    /// The most tokens of a text or a pair, the prompt and the special ones included.
    pub fn max_tokens(&self) -> usize {
        self.limits.context
    }

    /// Values in a vector.
    pub fn dimensions(&self) -> usize {
        self.conventions.dimensions.unwrap_or(usize::MAX).min(self.batcher.width())
    }

    /// What the model's author says of its input and its output.
    pub fn conventions(&self) -> &Conventions {
        &self.conventions
    }

    /// A vector for each input.
    pub fn embed(&self, inputs: &[Input<'_>], settings: &EncoderOptions) -> Result<Vectors> {
        without_pauses(self.embed_with_pauses(inputs, settings, async || Ok(())))
    }

    /// The same, with a `pause` before each step. An error from that stops the work.
    pub async fn embed_with_pauses(
        &self,
        inputs: &[Input<'_>],
        settings: &EncoderOptions,
        pause: impl AsyncFn() -> Result<()>,
    ) -> Result<Vectors> {
        let (whole, width) = (self.batcher.width(), settings.dimensions.unwrap_or(self.dimensions()));
        if !(1..=whole).contains(&width) {
            let (what, why) = (format!("cannot give {width} dimensions"), format!("this model has {whole}"));
            return Err(Error::new(ErrorKind::Usage, what, why, format!("Ask for 1 to {whole}.")));
        }
        let (mut values, counts) = self.rows(None, inputs, settings, pause).await?;
        if width < whole {
            values = values.chunks(whole).flat_map(|row| &row[..width]).copied().collect();
        }
        if settings.normalize {
            values.chunks_mut(width).for_each(normalize);
        }
        Ok(Vectors { values, width, counts })
    }

    /// Scores each text as an answer to `query`.
    pub fn rerank(&self, query: &str, texts: &[&str], settings: &EncoderOptions) -> Result<Ranking> {
        if settings.normalize || settings.dimensions.is_some() {
            let why = "a score has no dimensions to cut or to normalize";
            return Err(Error::new(ErrorKind::Usage, "cannot rerank", why, "Leave those settings out."));
        }
        let inputs: Vec<_> = texts.iter().copied().map(Input::Text).collect();
        let (logits, counts) = without_pauses(self.rows(Some(query), &inputs, settings, async || Ok(())))?;
        let score = |logit: f32| if self.conventions.sigmoid { 1.0 / (1.0 + (-logit).exp()) } else { logit };
        let ranked = |(index, logit)| Ranked { index, score: score(logit), logit };
        let mut results: Vec<_> = logits.into_iter().enumerate().map(ranked).collect();
        results.sort_by(|a, b| b.logit.total_cmp(&a.logit));
        Ok(Ranking { results, counts })
    }

    async fn rows(
        &self,
        query: Option<&str>,
        inputs: &[Input<'_>],
        settings: &EncoderOptions,
        pause: impl AsyncFn() -> Result<()>,
    ) -> Result<(Vec<f32>, Vec<Count>)> {
        let asked = if query.is_some() { Task::Rerank } else { Task::Embed };
        if asked != self.task {
            let (what, why) =
                (format!("cannot {}", asked.name()), format!("this model is made to {}", self.task.name()));
            return Err(Error::new(ErrorKind::Usage, what, why, "Use a model of the other kind."));
        }
        let preparer = Preparer::new(self, query, settings)?;
        let prepare = |piece: usize| -> Result<(Vec<_>, Vec<_>)> {
            let indices = piece * PIECE..inputs.len().min((piece + 1) * PIECE);
            indices.map(|index| preparer.prepare(index, inputs[index])).collect()
        };
        let width = self.batcher.width();
        let (job, mut counts) =
            (self.batcher.job(zeros(inputs.len(), width)?), Vec::with_capacity(inputs.len()));
        let mut drive = async |pieces: &mut dyn Iterator<Item = Result<(Vec<_>, Vec<_>)>>| {
            let mut status = Status::default();
            while counts.len() < inputs.len() || status.pending > 0 {
                if settings.cancel.as_ref().is_some_and(|cancel| cancel.load(Relaxed)) {
                    let what = format!("cannot {}", asked.name());
                    return Err(Error::new(
                        ErrorKind::Cancelled,
                        what,
                        "the call was cancelled",
                        "Call again.",
                    ));
                }
                while status.queued_tokens < self.limits.tokens
                    && let Some((counted, texts)) = pieces.next().transpose()?
                {
                    counts.extend(counted);
                    status = job.submit(texts.into_iter().flatten());
                }
                pause().await?;
                status = job.advance()?;
                if let Some(progress) = &settings.progress {
                    progress(counts.len() - status.pending, inputs.len());
                }
            }
            Ok(())
        };
        let count = inputs.len().div_ceil(PIECE);
        if cfg!(target_family = "wasm") {
            drive(&mut (0..count).map(prepare)).await?;
        } else {
            thread::scope(|scope| {
                without_pauses(drive(&mut ahead::ahead(scope, self.tokenizer_threads, count, &prepare)))
            })?;
        }
        let values = job.finish();
        // Without an early exit the compiler checks many values at once.
        let is_finite = |row: &[f32]| row.iter().fold(true, |all, value| all & value.is_finite());
        match values.chunks(width).position(|row| !is_finite(row)) {
            None => Ok((values, counts)),
            Some(index) => Err(Error::new(
                ErrorKind::NotFinite,
                format!("cannot {} the text at index {index}", asked.name()),
                format!("{} gave a value that is not finite", self.opened.backend().describe().id),
                format!("Check the model's files, or compare with {}.", setting("device").to("cpu")),
            )),
        }
    }
}

fn zeros(rows: usize, width: usize) -> Result<Vec<f32>> {
    // The trial lets a refusal be an error. The zeros themselves then cost nothing until they are used.
    Vec::<f32>::new().try_reserve_exact(rows.saturating_mul(width)).map_err(|error| {
        let what = format!("cannot hold {rows} vectors");
        Error::new(ErrorKind::OutOfMemory, what, error.to_string(), "Give fewer texts at a time.")
    })?;
    Ok(vec![0.0; rows * width])
}

/// As in PyTorch, a vector of zeros stays as it is.
fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
}
