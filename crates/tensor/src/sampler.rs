//! Sampling as a function of logits.

use surefoot_core::{NOT_FINITE, Sampling};
use surefoot_engine::Feed;
use surefoot_engine::scheduler::check_sampling;

use crate::{Error, ErrorKind, Result, Tensor};

/// Stands for minus infinity: no token this unlikely is drawn, and differences stay finite.
const RULED_OUT: f64 = -1e30;

/// How [`sample`] chooses a token. The cut-offs apply in the order top-k, top-p, min-p.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Strategy(Sampling);

impl Strategy {
    /// The largest logit. The lowest id wins a tie.
    pub fn greedy() -> Self {
        Self(Sampling::GREEDY)
    }

    /// A draw from the softmax of the logits over `temperature`. Give each call its own seed.
    pub fn random(temperature: f32, seed: u64) -> Self {
        Self(Sampling { temperature, seed, ..Sampling::GREEDY })
    }

    /// Keeps the `k` likeliest tokens. 0 keeps all.
    pub fn top_k(self, k: u32) -> Self {
        Self(Sampling { top_k: k, ..self.0 })
    }

    /// Keeps the likeliest tokens that together have probability `p`. 1 keeps all.
    pub fn top_p(self, p: f32) -> Self {
        Self(Sampling { top_p: p, ..self.0 })
    }

    /// Keeps the tokens that are at least `p` times as likely as the likeliest. 0 keeps all.
    pub fn min_p(self, p: f32) -> Self {
        Self(Sampling { min_p: p, ..self.0 })
    }
}

/// A token for each row of `logits`, drawn on their device by the kernel that models use.
///
/// The last dimension is the vocabulary, and rows draw independently. Minus infinity rules a token out,
/// unless it rules out all. Plus infinity and NaN are errors.
pub fn sample(logits: &Tensor, strategy: &Strategy) -> Result<Vec<u32>> {
    check_sampling(&strategy.0)?;
    let (width, rows) = (logits.width("sample")?, logits.for_graph()?.maximum(RULED_OUT)?);
    if rows.is_empty() {
        return Ok(vec![]);
    }
    let feed = Feed::Rows(rows.array(), [1, rows.len() / width]);
    let tokens = logits.device().program((None, width))?.sample(feed, strategy.0)?;
    match tokens.iter().position(|&token| token == NOT_FINITE) {
        None => Ok(tokens),
        Some(row) => {
            let why = format!("row {row} has a logit that is infinite or not a number");
            Err(Error::new(ErrorKind::NotFinite, "cannot sample", why, "Check what computed the logits."))
        }
    }
}
