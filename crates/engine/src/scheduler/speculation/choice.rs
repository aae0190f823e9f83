//! How many drafts each sequence gets, and from where: what gives the most tokens for the time, and slows nobody down.

use super::costs::Costs;
use super::{MOST_ROWS, MOST_SEQUENCES};

/// The lengths that are tried. They are few, since a device prepares each size of step when it first meets it.
const LENGTHS: [usize; 7] = [1, 2, 3, 5, 7, 11, 15];

/// A round must promise so many times the speed of plain steps in sum, and to each sequence the second number.
const LEAST_GAIN: f32 = 1.05;
const LEAST_SHARE: f32 = 0.98;

/// A draft that is less likely than this to be accepted gets no row.
const LEAST_CHANCE: f32 = 0.05;

/// The share of its time that a reply spends on finding out whether a drafter has become worth having.
const PROBING_SHARE: f32 = 0.01;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    #[default]
    Lookup,
    Drafter,
}

/// What drafts one sequence could get.
#[derive(Clone, Copy, Default)]
pub struct Prospect {
    /// Tokens that it has accepted and must feed again.
    pub replayed: usize,
    /// For each [`Source`] and draft, the chance that it is accepted. It is 0 past the most that it may have.
    pub chances: [[f32; MOST_ROWS]; 2],
    /// Tokens since the drafter's last.
    pub idle: usize,
}

impl Prospect {
    /// `chances` are those of each draft if the ones before it are right.
    pub fn offer(&mut self, source: Source, chances: impl Iterator<Item = f32>) {
        let mut all = 1.0;
        for (own, chance) in self.chances[source as usize].iter_mut().zip(chances) {
            all *= chance;
            *own = all;
        }
    }

    fn likely(&self, source: Source, length: usize) -> &[f32] {
        let chances = &self.chances[source as usize][..length];
        &chances[..chances.partition_point(|&chance| chance >= LEAST_CHANCE)]
    }
}

/// For each sequence, where its drafts come from and how many they are.
pub type Choice = [(Source, usize); MOST_SEQUENCES];

pub struct Chooser<'a> {
    pub prospects: &'a [Prospect],
    pub costs: &'a Costs,
    pub most_rows: usize,
    /// Whether a sequence with a wrong draft feeds its accepted tokens again.
    pub replays: bool,
}

impl Chooser<'_> {
    /// `None` if a plain step is best.
    pub fn choose(&self) -> Option<Choice> {
        let mut best = (LEAST_GAIN, None);
        for (length, has_drafter) in LENGTHS.into_iter().flat_map(|length| [(length, false), (length, true)])
        {
            let choice = self.each(|prospect| {
                let expected = |source| prospect.likely(source, length).iter().sum::<f32>();
                let is_better = has_drafter && expected(Source::Drafter) > expected(Source::Lookup);
                let source = if is_better { Source::Drafter } else { Source::Lookup };
                (source, prospect.likely(source, length).len())
            });
            if let Some(gain) = self.gain(&choice).filter(|&gain| gain > best.0) {
                best = (gain, Some(choice));
            }
        }
        best.1.or_else(|| {
            let probe = self.forced(1)?;
            let idle = self.prospects.iter().map(|prospect| prospect.idle).min()? as f32;
            Some(probe).filter(|probe| {
                probe[0].0 == Source::Drafter && self.time(probe) - 1.0 <= PROBING_SHARE * idle
            })
        })
    }

    /// So many drafts for each, whatever they gain: from the drafter if there is one.
    pub fn forced(&self, length: usize) -> Option<Choice> {
        let has = |source, prospect: &Prospect| {
            prospect.chances[source as usize].get(length - 1).is_some_and(|&it| it > 0.0)
        };
        let source = [Source::Drafter, Source::Lookup]
            .into_iter()
            .find(|&it| self.prospects.iter().all(|own| has(it, own)))?;
        Some(self.each(|_| (source, length))).filter(|choice| self.rows(choice) <= self.most_rows)
    }

    fn each(&self, choose: impl Fn(&Prospect) -> (Source, usize)) -> Choice {
        std::array::from_fn(|at| self.prospects.get(at).map(&choose).unwrap_or_default())
    }

    fn rows(&self, choice: &Choice) -> usize {
        self.prospects.iter().zip(choice).map(|(prospect, (_, count))| prospect.replayed + 1 + count).sum()
    }

    /// What a round takes, without the rows that a plain step would replay too, and with those that it leaves to the next.
    fn time(&self, choice: &Choice) -> f32 {
        let (rows, without) = (self.rows(choice), self.rows(&Choice::default()));
        let passes = choice.iter().filter(|it| it.0 == Source::Drafter).map(|it| it.1).max().unwrap_or(0);
        let left =
            self.prospects.iter().zip(choice).filter(|_| self.replays).map(|(prospect, &(source, count))| {
                let chances = &prospect.chances[source as usize][..count];
                let whole = chances.last().copied().unwrap_or(1.0);
                (1.0 - whole) * (prospect.replayed + 1) as f32
                    + chances.iter().map(|chance| chance - whole).sum::<f32>()
            });
        let further = (self.costs.of_step(rows) - self.costs.of_step(without)).max(0.0);
        1.0 + further * (1.0 + left.sum::<f32>() / (rows - without) as f32)
            + passes as f32 * self.costs.of_pass()
    }

    /// The speed of a round, times that of plain steps. `None` if it cannot be, or would slow a sequence down.
    fn gain(&self, choice: &Choice) -> Option<f32> {
        if !(self.rows(&Choice::default()) + 1..=self.most_rows).contains(&self.rows(choice)) {
            return None;
        }
        let time = self.time(choice);
        let speeds = self.prospects.iter().zip(choice).map(|(prospect, &(source, count))| {
            Some((1.0 + prospect.chances[source as usize][..count].iter().sum::<f32>()) / time)
                .filter(|&it| it >= LEAST_SHARE)
        });
        Some(speeds.sum::<Option<f32>>()? / self.prospects.len() as f32)
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;
    use std::time::Duration;

    use super::*;

    /// The drafts of sequences with these chances, where each further row has been seen to take so many hundredths of a step.
    fn lengths(chances: &[f32], row_cost: u64) -> Vec<usize> {
        let (mut costs, count) = (Costs::new(0.0), chances.len());
        for rows in [0, 0, 0, 4, 4, 4] {
            costs.note_step(Some([count, count + rows]), Duration::from_millis(100 + row_cost * rows as u64));
        }
        let mut prospects = vec![Prospect::default(); count];
        prospects
            .iter_mut()
            .zip(chances)
            .for_each(|(it, &chance)| it.offer(Source::Lookup, repeat_n(chance, 15)));
        let choice =
            Chooser { prospects: &prospects, costs: &costs, most_rows: MOST_ROWS, replays: false }.choose();
        choice.unwrap_or_default()[..count].iter().map(|it| it.1).collect()
    }

    #[test]
    fn drafts_are_as_long_as_pays() {
        assert_eq!(lengths(&[0.98], 5), [15]);
        assert_eq!(lengths(&[0.6], 10), [3]);
        assert_eq!(lengths(&[0.6], 30), [1]);
        assert_eq!(lengths(&[0.3], 30), [0]);
    }

    #[test]
    fn no_sequence_pays_for_anothers_drafts() {
        assert_eq!(lengths(&[0.98, 0.0], 5), [0, 0]);
        assert_eq!(lengths(&[0.98, 0.0], 1), [2, 0]);
        assert_eq!(lengths(&[0.98, 0.9], 5), [7, 7]);
    }
}
