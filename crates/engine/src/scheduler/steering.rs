//! What moves or forbids single tokens of a reply: penalties, biases and a grammar.

use surefoot_core::{Error, ErrorKind, Penalty, Result, STEPS_IN_FLIGHT, Step};

use super::Scheduler;
use super::speculation::MAY_SPECULATE;

/// Decides which tokens may come next.
pub trait Guide: Send {
    /// A bit for each token, as [`Step::want`](surefoot_core::Step::want) takes them.
    fn mask(&self) -> &[u32];

    /// Moves past `token`, and returns whether nothing may follow it.
    fn accept(&mut self, token: u32) -> Result<bool>;

    /// Moves past a token that another will follow. The mask need not be right until that one has been accepted.
    fn pass(&mut self, token: u32) -> Result<()>;

    /// One that goes its own way from here.
    fn fork(&self) -> Box<dyn Guide>;
}

/// What acts on single tokens. The default does nothing.
#[derive(Default)]
pub struct Steering {
    /// Taken once from the logit of each token that the reply has.
    pub presence_penalty: f32,
    /// Taken from a token's logit for each time that the reply has it.
    pub frequency_penalty: f32,
    /// Added to these tokens' logits. The repeat penalty takes them as seen.
    pub bias: Vec<(u32, f32)>,
    /// Forbids tokens.
    pub guide: Option<Box<dyn Guide>>,
}

/// No penalty or bias is larger, so that their sums stay finite.
const LARGEST_SHIFT: f32 = 100.0;

impl Steering {
    /// Refuses a setting that is out of range, by name.
    pub fn check(&self, vocabulary: usize) -> Result<()> {
        let refuse = |why, fix| Err(Error::new(ErrorKind::Usage, "cannot sample", why, fix));
        let penalties =
            [("presence-penalty", self.presence_penalty), ("frequency-penalty", self.frequency_penalty)];
        let mut shifts = penalties.into_iter().chain(self.bias.iter().map(|&(_, bias)| ("logit-bias", bias)));
        if let Some((name, _)) = shifts.find(|(_, shift)| !(-LARGEST_SHIFT..=LARGEST_SHIFT).contains(shift)) {
            let fix = format!("Give a {name} that is from -{LARGEST_SHIFT} to {LARGEST_SHIFT}.");
            return refuse(format!("{name} is out of range"), fix);
        }
        if let Some((token, _)) = self.bias.iter().find(|(token, _)| *token as usize >= vocabulary) {
            let why = format!("token {token} has a bias, and this model's ids are below {vocabulary}");
            return refuse(why, "Use the ids of this model's own tokenizer.".into());
        }
        Ok(())
    }
}

/// The [`Penalty`] list of one sequence, kept up as it grows.
#[derive(Default)]
pub struct Penalties {
    list: Vec<Penalty>,
    /// For each of the list, whether the reply has it.
    drawn: Vec<bool>,
    presence: f32,
    frequency: f32,
    follows_draws: bool,
}

impl Penalties {
    pub fn new(prompt: &[u32], repeat_penalty: f32, steering: &Steering) -> Self {
        let Steering { presence_penalty: presence, frequency_penalty: frequency, .. } = *steering;
        let seen = if repeat_penalty == 1.0 { &[] } else { prompt };
        let shifts = seen
            .iter()
            .filter(|&&token| !super::is_image_key(token))
            .map(|&token| (token, 0.0))
            .chain(steering.bias.iter().copied());
        let mut list: Vec<_> = shifts.map(|(token, bias)| Penalty { token, subtract: -bias }).collect();
        list.sort_unstable_by_key(|penalty| penalty.token);
        list.dedup_by(|later, first| {
            let is_same = later.token == first.token;
            first.subtract += if is_same { later.subtract } else { 0.0 };
            is_same
        });
        let follows_draws = repeat_penalty != 1.0 || presence != 0.0 || frequency != 0.0;
        Self { drawn: vec![false; list.len()], list, presence, frequency, follows_draws }
    }

    pub fn list(&self) -> &[Penalty] {
        &self.list
    }

    /// Whether a draw changes the list.
    pub fn follows_draws(&self) -> bool {
        self.follows_draws
    }

    pub fn reserve(&mut self, draws: usize) {
        if self.follows_draws {
            self.list.reserve(draws);
            self.drawn.reserve(draws);
        }
    }

    /// Becomes what `other` is, in the memory that it has.
    fn copy(&mut self, other: &Self) {
        self.list.clone_from(&other.list);
        self.drawn.clone_from(&other.drawn);
        (self.presence, self.frequency, self.follows_draws) =
            (other.presence, other.frequency, other.follows_draws);
    }

    pub fn note(&mut self, token: u32) {
        if !self.follows_draws {
            return;
        }
        let index = self.list.binary_search_by_key(&token, |seen| seen.token).unwrap_or_else(|index| {
            self.list.insert(index, Penalty { token, subtract: 0.0 });
            self.drawn.insert(index, false);
            index
        });
        let is_first = !std::mem::replace(&mut self.drawn[index], true);
        self.list[index].subtract += self.frequency + if is_first { self.presence } else { 0.0 };
    }
}

impl Scheduler {
    /// Gives the outputs of the step that was planned last their penalties and masks. Every earlier draw that those follow
    /// is known. The row after a draft gets what it would have if that is right.
    pub(super) fn steer_outputs(&mut self, step: &mut Step) {
        let mut first = 0;
        for own in self.owners[(self.steps_planned - 1) % STEPS_IN_FLIGHT].chunk_by(|a, b| a == b) {
            let output = first;
            first += own.len();
            let Some(sequence) = self.sequences.get_mut(&own[0]).filter(|it| it.end.is_none()) else {
                continue;
            };
            step.steer(output, sequence.penalties.list(), sequence.guide().map_or(&[], Guide::mask));
            if !MAY_SPECULATE || !sequence.is_verifying {
                continue;
            }
            let (mut guide, penalties) = (sequence.guide().map(Guide::fork), &mut self.drafts_penalties);
            penalties.copy(&sequence.penalties);
            let usable = sequence.drafting.drafts.iter().zip(output + 1..).take_while(|&(&draft, output)| {
                // A draft that the grammar forbids, or that would end it, is not followed.
                let allows = |mask: &[u32]| {
                    mask.get(draft as usize / 32).is_some_and(|word| word >> (draft % 32) & 1 == 1)
                };
                let goes_on =
                    guide.as_mut().is_none_or(|it| allows(it.mask()) && it.accept(draft) == Ok(false));
                if goes_on {
                    penalties.note(draft);
                    step.steer(output, penalties.list(), guide.as_deref().map_or(&[], Guide::mask));
                }
                goes_on
            });
            let usable = usable.count();
            sequence.drafting.drafts.truncate(usable);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_repeat_penalty_counts_the_prompt() {
        let steering =
            Steering { presence_penalty: 1.0, frequency_penalty: 0.25, bias: vec![(7, 8.0)], guide: None };
        let after = |repeat_penalty| {
            let mut penalties = Penalties::new(&[9, 7, 2, 9], repeat_penalty, &steering);
            [9, 4, 9, 7].into_iter().for_each(|token| penalties.note(token));
            penalties.list().iter().map(|it| (it.token, it.subtract)).collect::<Vec<_>>()
        };
        assert_eq!(after(1.0), [(4, 1.25), (7, -6.75), (9, 1.5)]);
        assert_eq!(after(1.1), [(2, 0.0), (4, 1.25), (7, -6.75), (9, 1.5)]);
    }
}
