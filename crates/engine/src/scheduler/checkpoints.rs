//! Where checkpoints are taken, and which of them are given up first.
//!
//! Recurrent state and the pages of a window are not kept for every position, so a later prompt can start only from
//! a checkpoint. One lies at a page boundary, shortly before a place where prompts are likely to part. The pages of a
//! window can be kept at any boundary for nothing. Recurrent state exists only where a step ended, so a prompt must
//! be cut there, and the extra step reads the weights once more.

use surefoot_core::PAGE_TOKENS;

/// No shorter prompt is cut for a checkpoint, and a cut that saves this many tokens is always made. On an H100 an
/// extra step of a mixture of experts takes as long as 120 tokens of a prompt.
const PAYING_TOKENS: usize = 256;

/// A cut is also made if it saves one in so many of the tokens before it.
const PAYING_SHARE: usize = 32;

/// A long prompt has up to so many sparse checkpoints.
const PARTS: usize = 16;

/// Sparse checkpoints are at least this far apart.
const SPARSE_TOKENS: usize = 1024;

/// A checkpoint lies at least this far before its place. Templates rewrite the end of a generation prompt, and the
/// last tokens of a text may merge with what follows.
const MARGIN_TOKENS: usize = 8;

/// After how many of a prompt's tokens later prompts are likely to part from it. Its end is always such a place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Partings {
    /// Another conversation: after the system message and the tools.
    pub conversation: Option<usize>,
    /// The user's next turn, for which a template may drop the thinking since the last one.
    pub turn: Option<usize>,
}

impl Partings {
    /// For a prompt whose messages are not known. If it has any, the first ends with one of the `end_tokens`.
    /// Otherwise it is often a long text with a short question.
    pub fn guess(tokens: &[u32], end_tokens: &[u32]) -> Self {
        let conversation = tokens.iter().position(|token| end_tokens.contains(token));
        Self { conversation, turn: Some(tokens.len() - tokens.len() / PARTS) }
    }
}

/// Why a prefix is kept. Of two reasons for one prefix, the later in this list counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// It lies somewhere in a long prompt, or its conversation has gone past it.
    Spare,
    /// A reply ends there.
    Reply,
    /// Its conversation is likely to go on from there.
    Turn,
    /// Several conversations start with it.
    Shared,
}

/// A place for a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// How many tokens lie before it.
    pub at: usize,
    pub reason: Reason,
}

impl Mark {
    /// What it is worth keeping, if `age` requests have started since it was of use. The root keeps a short system
    /// message from being pushed out by the leavings of one long conversation.
    pub fn worth(self, age: u64) -> f32 {
        let likelihood = match self.reason {
            Reason::Spare => 1.0,
            Reason::Reply => 6.0,
            Reason::Shared => 12.0,
            Reason::Turn => 16.0,
        };
        likelihood * (self.at as f32).sqrt() / (age + 1) as f32
    }
}

/// The last page boundary that is not after `position`.
pub fn page_start(position: usize) -> usize {
    position / PAGE_TOKENS * PAGE_TOKENS
}

/// A prompt that is about to be computed.
pub struct Outlook {
    pub partings: Partings,
    pub prompt_len: usize,
    /// The tokens that come from the cache.
    pub reused: usize,
    /// The tokens that it has in common with an earlier prompt.
    pub seen: usize,
    /// Whether a checkpoint needs a step to end at it.
    pub needs_cuts: bool,
    pub step_tokens: usize,
}

impl Outlook {
    /// The checkpoints that should lie on the prompt, in order. They include the `existing` ones, each with the reason
    /// that this prompt has for it. A place that is too near an earlier checkpoint to pay for a cut is left to that.
    pub fn marks(&self, existing: &[usize]) -> Vec<Mark> {
        let paying = |at: usize| (at / PAYING_SHARE).clamp(1, PAYING_TOKENS);
        let before = |at: usize, reason| Mark { at: page_start(at.saturating_sub(MARGIN_TOKENS)), reason };
        let end = before(self.prompt_len, Reason::Turn);
        let fork = Mark { at: page_start(self.seen), reason: Reason::Shared };
        let places = [
            self.partings.conversation.map(|at| before(at, Reason::Shared)),
            self.partings.turn.map(|at| before(at, Reason::Turn)),
            Some(fork).filter(|fork| fork.at >= self.reused + paying(fork.at)),
            Some(end),
        ];
        let mut places: Vec<_> =
            places.into_iter().flatten().filter(|it| it.at > 0 && it.at < self.prompt_len).collect();
        places.sort_by_key(|place| place.at);

        // Whole steps apart, so that they cost a lone prompt no cut.
        let step = page_start(self.step_tokens).max(PAGE_TOKENS);
        let spacing = (self.prompt_len / PARTS).max(SPARSE_TOKENS).next_multiple_of(step);
        let spare = |at| Mark { at, reason: Reason::Spare };
        let mut marks: Vec<_> = existing.iter().copied().map(spare).collect();
        marks.sort_by_key(|mark| mark.at);
        for place in places {
            let last = marks.last().map_or(0, |mark| mark.at).max(page_start(self.reused));
            marks.extend((last + spacing..=place.at).step_by(spacing).map(spare));
            let index = marks.partition_point(|mark| mark.at <= place.at);
            let least_gain = if self.needs_cuts { paying(place.at) } else { 1 };
            if let Some(near) = marks[..index].last_mut().filter(|near| place.at - near.at < least_gain) {
                near.reason = near.reason.max(place.reason);
            } else if !self.needs_cuts || place.at > self.reused && place.at >= PAYING_TOKENS {
                marks.insert(index, place);
            }
        }
        marks
    }
}
