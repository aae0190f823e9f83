//! What a round of speculation costs, whatever it gains.

use std::sync::Arc;

use surefoot_core::{Error, ErrorKind, Result};

use super::{Bench, arbitrary_tokens, median};
use crate::clock::Stopwatch;
use crate::generation::{Options, Prompt};
use crate::model::Model;
use crate::scheduler::Tally;

impl Bench {
    /// The median time from the end of one round to that of the next, for each number of tokens that it replays. The unit
    /// is a step at the median of the `plain` rates.
    pub(super) fn time_rounds(
        &self,
        model: &Arc<Model>,
        settings: &Options,
        drafts: usize,
        plain: &[f64],
    ) -> Result<Vec<f64>> {
        let (engine, mut times) = (&model.engine, vec![vec![]; drafts + 1]);
        let prompt = arbitrary_tokens(0, self.depth + 1, model.placement.vocabulary);
        engine.lock().work.force_drafts(Some(drafts));
        for run in 0..=self.runs {
            let mut streams =
                model.streams([Prompt::Tokens(&prompt)], 1, &settings.clone().max_tokens(self.decode))?;
            let (stream, mut before, mut clock) = (&mut streams[0], Tally::default(), Stopwatch::start());
            while !stream.catch_up() {
                let (now, drawn) = (stream.so_far().tally, stream.so_far().tokens().len());
                let time = std::mem::replace(&mut clock, Stopwatch::start()).elapsed();
                if let Some(own) = times.get_mut(now.replayed - before.replayed).filter(|_| run > 0) {
                    own.extend((now.drafted - before.drafted == drafts).then_some(time.as_secs_f64()));
                }
                before = now;
                while !stream.catch_up() && stream.so_far().tokens().len() == drawn {
                    engine.advance(&[stream.id()]);
                }
            }
            streams.remove(0).finish()?;
        }
        let rate = median(plain).unwrap_or(0.0);
        let rounds = Vec::from_iter(times.iter().map_while(|own| median(own)).map(|seconds| seconds * rate));
        if rounds.is_empty() {
            let (why, fix) = (
                "no step had so many drafts",
                "Decode more tokens, with fewer drafts or a model that drafts.",
            );
            return Err(Error::new(ErrorKind::Usage, "cannot time a round", why, fix));
        }
        Ok(rounds)
    }
}
