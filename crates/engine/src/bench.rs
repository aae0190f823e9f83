//! Measures speed through the same calls that make any reply.

use std::sync::Arc;

use surefoot_core::{CacheInfo, Error, ErrorKind, Graph, PAGE_TOKENS, Result};

use crate::clock::Stopwatch;
use crate::generation::{Options, Prompt};
use crate::model::Model;
use crate::sizing::multiplied;

/// What to measure.
#[derive(Clone, Debug)]
pub struct Bench {
    /// Tokens in the one prompt that is timed; 0 leaves that out.
    pub prefill: usize,
    /// Tokens that each sequence decodes; 0 leaves that out.
    pub decode: usize,
    /// Tokens that are in each sequence's cache before the clock starts.
    pub depth: usize,
    /// Sequences that decode together.
    pub batch: usize,
    /// Timed runs, after one that is not.
    pub runs: usize,
    /// How tokens are drawn. Unless it gives a temperature, that is 0, and 1 for a model with experts.
    pub settings: Options,
}

/// The rate of each timed run, in tokens a second.
#[derive(Clone, Debug, Default)]
pub struct Speeds {
    /// Of the prompt.
    pub prefill: Vec<f64>,
    /// Of all sequences together.
    pub decode: Vec<f64>,
    /// The weights and cache entries that decoding must read, for each token that it makes.
    pub bytes_per_token: f64,
}

impl Bench {
    /// The most tokens that a sequence will hold.
    pub fn longest(&self) -> usize {
        self.depth.saturating_add(self.prefill.max(self.decode))
    }

    /// Runs it on a model that was loaded without a tokenizer, so that no token ends a reply.
    /// `report` is told how many runs are done, of how many.
    pub fn run(&self, model: &Arc<Model>, report: impl Fn(usize, usize)) -> Result<Speeds> {
        let bytes = step_bytes(&model.forward.graph, self.batch, self.depth + self.decode / 2);
        // Greedy replies soon repeat themselves, and so keep to a few experts that stay in the device's caches.
        let has_experts = model.forward.graph.nodes().iter().any(|node| node.op.stack().is_some());
        let settings = self.settings.clone().default_temperature(if has_experts { 1.0 } else { 0.0 });
        let mut speeds = Speeds { bytes_per_token: bytes as f64 / self.batch as f64, ..Speeds::default() };
        let (mut done, total) = (0, (self.runs + 1) * (self.prefill.min(1) + self.decode.min(1)));
        let kinds =
            [(&mut speeds.prefill, 1, self.prefill, 1), (&mut speeds.decode, self.batch, 1, self.decode)];
        for (rates, sequences, fed, drawn) in kinds.into_iter().filter(|kind| kind.2 > 0 && kind.3 > 0) {
            for run in 0..=self.runs {
                report(done, total);
                let seconds = self.time(model, &settings, sequences, fed, drawn)?;
                rates.extend((run > 0).then_some((sequences * fed * drawn) as f64 / seconds));
                done += 1;
            }
        }
        Ok(speeds)
    }

    /// Seconds for `sequences` to be `fed` tokens beyond the depth and to draw `drawn` each.
    fn time(&self, model: &Arc<Model>, settings: &Options, sequences: usize, fed: usize, drawn: usize) -> Result<f64> {
        let prompts: Vec<_> = (0..sequences)
            .map(|index| arbitrary_tokens(index, self.depth + fed, model.placement.vocabulary))
            .collect();
        let reply_to = |len: usize, max_tokens| {
            let settings = settings.clone().max_tokens(max_tokens);
            let replies = model.batch(prompts.iter().map(|tokens| Prompt::Tokens(&tokens[..len])), &settings);
            replies.into_iter().collect::<Result<Vec<_>>>()
        };
        model.engine.forget_prefixes();
        if self.depth > 0 {
            reply_to(self.depth, 1)?;
        }
        let clock = Stopwatch::start();
        let replies = reply_to(self.depth + fed, drawn)?;
        let seconds = clock.elapsed().as_secs_f64();
        if replies.iter().any(|reply| reply.cached_tokens() != self.depth || reply.tokens().len() != drawn) {
            let why = "the cache did not keep every sequence at its depth";
            return Err(Error::new(ErrorKind::Usage, "cannot time this batch", why, "Use a smaller batch."));
        }
        Ok(seconds)
    }
}

/// What a step must read from memory if it has a token at `position` for each of `sequences`.
fn step_bytes(graph: &Graph, sequences: usize, position: usize) -> u64 {
    let seen = |cache: &CacheInfo| {
        (position + 1 - cache.first_visible(position)) as u64 * (cache.page_bytes() / PAGE_TOKENS as u64)
    };
    let matrices: u64 = multiplied(graph).map(|matrix| matrix.bytes()).sum();
    matrices + sequences as u64 * graph.caches().iter().map(seen).sum::<u64>()
}

/// Ids that are spread over the vocabulary. Those of different `seed`s differ from the first on.
pub(crate) fn arbitrary_tokens(seed: usize, len: usize, vocabulary: usize) -> Vec<u32> {
    let scatter = |at: u64| (at * (2 * seed as u64 + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    (0..len as u64).map(|at| ((seed as u64 + scatter(at)) % vocabulary as u64) as u32).collect()
}
