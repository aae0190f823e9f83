//! How a step is shared between a long prompt and the sequences beside it.
//!
//! A reply gains one token in a step, however long that takes. So a long prompt is *paced*, fed in chunks that take
//! little time, while a sequence runs that had far less to compute.
//!
//! Small steps are less efficient, which is why prompts of about one length neither pace nor overtake each other: they
//! get full steps, in the order in which they came.

use std::time::Duration;

use surefoot_core::PAGE_TOKENS;

use super::Scheduler;
use super::sequence::Sequence;

/// A prompt is far shorter than one that has so many times its tokens to compute.
pub const FAR_SHORTER: usize = 4;

/// Only a prompt that fills more than so many steps is paced.
const LONG_STEPS: usize = 2;

/// A paced step should take no longer than this.
const PACED_TIME: Duration = Duration::from_millis(100);

/// However slow the device is, a paced step has one in so many of a full one's tokens, or a page if that is more.
const LEAST_SHARE: usize = 8;

/// How many tokens a paced step has, which follows the times that the scheduler is told.
pub struct Pace {
    pub time: Duration,
    tokens: usize,
    least: usize,
}

impl Pace {
    pub fn new(step_tokens: usize) -> Self {
        let least = (step_tokens / LEAST_SHARE).max(PAGE_TOKENS);
        Self { time: PACED_TIME, tokens: least, least }
    }

    /// Takes in that a step of so many `tokens` took this `time`. A small one says little about a token's.
    pub fn learn(&mut self, tokens: usize, time: Duration) {
        if tokens >= self.least && !time.is_zero() {
            let fitting = tokens as f32 * self.time.as_secs_f32() / time.as_secs_f32();
            // Kernels work on tiles, so a multiple of the least wastes none.
            self.tokens = (fitting as usize / self.least).max(1) * self.least;
        }
    }
}

impl Scheduler {
    /// How many more tokens a running sequence can be fed now. It is 1 while it decodes.
    pub(super) fn rest(&self, sequence: &Sequence) -> usize {
        sequence.feedable().min(self.hold.map_or(usize::MAX, |hold| hold.saturating_sub(sequence.planned)))
    }

    /// The most tokens that the running sequence `index` gets, of the `room` that a step has left.
    ///
    /// Each later sequence is left a token. A prompt that would fill the step leaves up to half of it to the prompts
    /// that have overtaken it, and is never fed less than they are.
    pub(super) fn allowance(&self, index: usize, room: usize) -> usize {
        let (sequence, later) = (&self.sequences[&self.running[index]], &self.running[index + 1..]);
        let (rest, room) = (self.rest(sequence), room.saturating_sub(later.len()));
        if rest <= 1 {
            return rest.min(room);
        }
        let chunk = self.pace.tokens.saturating_sub(self.running.len() - 1).max(PAGE_TOKENS);
        let wanted = later.iter().map(|id| &self.sequences[id]).map(|other| match self.rest(other) {
            0 | 1 => 0,
            rest if self.is_paced(other) => rest.min(chunk),
            rest => rest,
        });
        let yielded = if rest > self.limits.tokens { wanted.sum::<usize>().min(room / 2) } else { 0 };
        rest.min(room - yielded).min(if self.is_paced(sequence) { chunk.max(yielded) } else { rest })
    }

    fn is_paced(&self, sequence: &Sequence) -> bool {
        let need = |sequence: &Sequence| sequence.need.unwrap_or(0);
        let is_far_shorter = |it: &Sequence| self.rest(it) > 0 && need(it) * FAR_SHORTER <= need(sequence);
        // Nobody overtakes its last step's worth, so that is not drawn out while others wait.
        need(sequence) > LONG_STEPS * self.limits.tokens
            && (self.rest(sequence) > self.limits.tokens || self.waiting.is_empty())
            && self.running.iter().any(|id| is_far_shorter(&self.sequences[id]))
    }
}
