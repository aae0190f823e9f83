//! Perplexity by the method of llama.cpp's `llama-perplexity`, so that the figures compare.
//!
//! The text is cut into chunks as long as the context, and what is left over is dropped. Each chunk
//! starts from an empty cache, with BOS in place of its first token if the tokenizer adds one. Only
//! its second half is scored, so that every scored token has at least half a context before it.

use surefoot_core::{Error, ErrorKind, Result};

use crate::model::Model;

/// The shortest chunk that has a token to score.
const SHORTEST_CHUNK: usize = 3;

/// How well a model predicts a text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Perplexity {
    /// The exponential of the mean negative log-likelihood.
    pub value: f64,
    /// Its standard error, if more than one token was scored.
    pub standard_error: Option<f64>,
    /// Tokens that were scored.
    pub scored: usize,
    /// Tokens in the text.
    pub text_tokens: usize,
    /// Tokens in a chunk: the context, or the whole of a shorter text.
    pub chunk: usize,
    /// Chunks that were run.
    pub chunks: usize,
}

/// Scores at most `most_chunks` of `text`. `report` is told how many chunks are done, of how many.
pub fn perplexity(
    model: &Model,
    text: &str,
    most_chunks: usize,
    report: impl Fn(usize, usize),
) -> Result<Perplexity> {
    let tokenizer = &model.language(None)?.tokenizer;
    let tokens = tokenizer.encode(text, true)?;
    let bos = tokenizer.encode("", true)?.first().copied().filter(|first| tokens.first() == Some(first));
    let len = model.context().min(tokens.len());
    if len < SHORTEST_CHUNK {
        let why = format!("a chunk would have {len} tokens, and it takes {SHORTEST_CHUNK} to score one");
        let fix = "Give a longer text or context.";
        return Err(Error::new(ErrorKind::Input, "cannot measure perplexity", why, fix));
    }

    let chunks = most_chunks.min(tokens.len() / len);
    let (mut scored, mut sum, mut sum_of_squares) = (0, 0.0, 0.0);
    for (index, chunk) in tokens.chunks_exact(len).take(chunks).enumerate() {
        report(index, chunks);
        let mut fed = chunk[..len - 1].to_vec();
        fed[0] = bos.unwrap_or(fed[0]);
        let mut targets = chunk[len / 2 + 1..].iter();
        model.engine.score(&fed, len / 2, usize::MAX, |rows| {
            for (row, &target) in rows.chunks_exact(model.placement.width).zip(targets.by_ref()) {
                let logit = row.get(target as usize).ok_or_else(|| {
                    let why = format!("the tokenizer gives token {target}, for which the model has no logit");
                    let fix = "Use the model's own tokenizer.";
                    Error::new(ErrorKind::Model, "cannot score the text", why, fix)
                })?;
                let surprise = log_sum_exp(row) - f64::from(*logit);
                (scored, sum, sum_of_squares) =
                    (scored + 1, sum + surprise, sum_of_squares + surprise * surprise);
            }
            Ok(())
        })?;
    }
    let mean = sum / scored as f64;
    let variance = (sum_of_squares / scored as f64 - mean * mean).max(0.0);
    let standard_error = (scored > 1).then(|| mean.exp() * (variance / (scored - 1) as f64).sqrt());
    Ok(Perplexity {
        value: mean.exp(),
        standard_error,
        scored,
        text_tokens: tokens.len(),
        chunk: len,
        chunks,
    })
}

/// What must be taken from a logit to make it a log-probability.
pub(crate) fn log_sum_exp(logits: &[f32]) -> f64 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    f64::from(largest) + logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln()
}
