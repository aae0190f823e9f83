//! One call to embed or to rank: feeds its texts to the batcher, and collects their rows.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use surefoot_core::{Error, ErrorKind, Result, setting};
use surefoot_models::Task;

use super::batcher::Status;
use super::prepare::Preparer;
use super::{EmbedOptions, Embeddings, Encoder, Ranked, TokenCount, ahead};
use crate::driver::{cancelled, without_pauses};
use crate::generation::Prompt;

/// The texts that one thread tokenizes at a time end with this many, or this many bytes: about a millisecond of work.
const PIECE_TEXTS: usize = 16;
const PIECE_BYTES: usize = 4096;

impl Encoder {
    /// A vector for each input.
    pub fn embed(&self, inputs: &[Prompt<'_>], settings: &EmbedOptions) -> Result<Embeddings> {
        without_pauses(self.embed_with_pauses(inputs, settings, async || Ok(())))
    }

    /// The same, with a `pause` before each step. An error from that stops the work.
    pub async fn embed_with_pauses(
        &self,
        inputs: &[Prompt<'_>],
        settings: &EmbedOptions,
        pause: impl AsyncFn() -> Result<()>,
    ) -> Result<Embeddings> {
        if settings.max_tokens_per_doc.is_some() {
            let why = format!("{} is only for ranking", setting("max_tokens_per_doc"));
            return Err(Error::new(ErrorKind::Usage, "cannot embed", why, "Leave it out."));
        }
        let (whole, width) = (self.placement.width, settings.dimensions.unwrap_or(self.dimensions()));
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
        Ok(Embeddings { values, width, counts })
    }

    /// Scores each text as an answer to `query`. The best come first, and equal ones keep their order.
    pub fn rerank(
        &self,
        query: &str,
        texts: &[impl AsRef<str>],
        settings: &EmbedOptions,
    ) -> Result<Vec<Ranked>> {
        if settings.normalize || settings.dimensions.is_some() {
            let why = "a score has no dimensions to cut or to normalize";
            return Err(Error::new(ErrorKind::Usage, "cannot rerank", why, "Leave those settings out."));
        }
        if settings.input_type.is_some() {
            let why = format!(
                "it reads a query and a text together, so it has no use for {}",
                setting("input_type")
            );
            return Err(Error::new(ErrorKind::Usage, "cannot rerank", why, "Leave it out."));
        }
        let inputs: Vec<_> = texts.iter().map(|text| Prompt::Text(text.as_ref())).collect();
        let (logits, counts) = without_pauses(self.rows(Some(query), &inputs, settings, async || Ok(())))?;
        let score = |logit: f32| if self.conventions.sigmoid { 1.0 / (1.0 + (-logit).exp()) } else { logit };
        let ranked =
            |(index, logit)| Ranked { index, score: score(logit), logit, token_count: counts[index] };
        let mut results: Vec<_> = logits.into_iter().enumerate().map(ranked).collect();
        results.sort_by(|a, b| b.logit.total_cmp(&a.logit));
        Ok(results)
    }

    async fn rows(
        &self,
        query: Option<&str>,
        inputs: &[Prompt<'_>],
        settings: &EmbedOptions,
        pause: impl AsyncFn() -> Result<()>,
    ) -> Result<(Vec<f32>, Vec<TokenCount>)> {
        let asked = if query.is_some() { Task::Rerank } else { Task::Embed };
        if asked != self.task {
            let (what, why) =
                (format!("cannot {}", asked.name()), format!("this model is made to {}", self.task.name()));
            return Err(Error::new(ErrorKind::Usage, what, why, "Use a model of the other kind."));
        }
        let preparer = Preparer::new(self, query, settings)?;
        let bounds = piece_bounds(inputs);
        let prepare = |piece: usize| -> Result<(Vec<_>, Vec<_>)> {
            (bounds[piece]..bounds[piece + 1]).map(|index| preparer.prepare(index, inputs[index])).collect()
        };
        let width = self.placement.width;
        let (job, mut counts) =
            (self.batcher.job(zeros(inputs.len(), width)?), Vec::with_capacity(inputs.len()));
        let mut drive = async |pieces: &mut dyn Iterator<Item = Result<(Vec<_>, Vec<_>)>>| {
            let mut status = Status::default();
            while counts.len() < inputs.len() || status.pending > 0 {
                if settings.cancel.as_ref().is_some_and(|cancel| cancel.load(Relaxed)) {
                    return Err(cancelled(format!("cannot {}", asked.name())));
                }
                while status.queued_tokens < self.placement.limits.tokens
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
        let count = bounds.len() - 1;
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
                format!("{} gave a value that is not finite", self.placement.opened.backend().describe().id),
                format!("Check the model's files, or compare with {}.", setting("device").to("cpu")),
            )),
        }
    }
}

/// Where each piece starts, and where the last one ends.
fn piece_bounds(inputs: &[Prompt<'_>]) -> Vec<usize> {
    let (mut bounds, mut start, mut bytes) = (vec![0], 0, 0);
    for (end, input) in (1..).zip(inputs) {
        bytes += if let Prompt::Text(text) = input { text.len() } else { 0 };
        if end - start == PIECE_TEXTS || bytes >= PIECE_BYTES || end == inputs.len() {
            bounds.push(end);
            (start, bytes) = (end, 0);
        }
    }
    bounds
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
