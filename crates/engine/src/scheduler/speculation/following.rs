//! The other side of speculation: a small model's sequence that follows a large one's, and runs ahead of it.

use super::super::{RequestId, Scheduler};

impl Scheduler {
    /// Makes `tokens` those of a request in place of what it has drawn, and lets it draw `count` more and wait. They start
    /// with those that it was last given, and no step is under way. False if it cannot go back so far, or has ended.
    pub(crate) fn redraw(&mut self, id: RequestId, tokens: &[u32], count: usize) -> bool {
        let Some(sequence) = self.sequences.get_mut(&id).filter(|it| it.end.is_none()) else { return false };
        let sure = sequence.sure.min(sequence.request.tokens.len());
        let same =
            sequence.request.tokens[sure..].iter().zip(&tokens[sure..]).take_while(|(a, b)| a == b).count();
        // The last token is fed again if need be, since its output is wanted.
        if !sequence.take_back((sure + same).min(tokens.len() - 1), &mut self.cache) {
            return false;
        }
        sequence.request.tokens.truncate(sure);
        sequence.request.tokens.extend_from_slice(&tokens[sure..]);
        (sequence.sure, sequence.delivered, sequence.hold) =
            (tokens.len(), tokens.len(), tokens.len() + count - 1);
        true
    }

    /// How many steps have been completed.
    pub(crate) fn steps(&self) -> usize {
        self.steps_complete
    }
}
