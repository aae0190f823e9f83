//! What further rows and drafting cost on this device, as measured. The unit is a plain step of the same sequences.

use std::time::Duration;

use super::{MOST_ROWS, MOST_SEQUENCES};

/// A measurement is forgotten after so many steps without another, so that one from a bad moment does not last.
const KEPT_STEPS: u64 = 2048;

/// After so many steps with further rows, plain ones are timed again, since the context has grown.
const LONGEST_STREAK: usize = 128;

/// What a drafter is taken to need for each token, until it has been timed.
const GUESSED_PASS: f32 = 0.1;

/// The last three times that something took.
#[derive(Clone, Copy, Default)]
struct Recent {
    times: [f32; 3],
    count: usize,
    /// The step of the latest.
    step: u64,
}

impl Recent {
    fn note(&mut self, time: f32, step: u64) {
        self.count = if step - self.step > KEPT_STEPS { 0 } else { self.count };
        self.times[self.count % 3] = time;
        (self.count, self.step) = (self.count + 1, step);
    }

    /// The times in order, once there are three. The first two may have recorded a graph or compiled a kernel.
    fn sorted(mut self, step: u64) -> Option<[f32; 3]> {
        self.times.sort_by(f32::total_cmp);
        Some(self.times).filter(|_| self.count >= 3 && step - self.step <= KEPT_STEPS)
    }
}

pub struct Costs {
    /// What a further row is taken to cost, until some have been timed.
    guessed_row: f32,
    step: u64,
    /// The seconds of a plain step of so many `sequences`.
    plain: Recent,
    sequences: usize,
    streak: usize,
    /// By sequences and by rows.
    rounds: [[Recent; MOST_ROWS + 1]; MOST_SEQUENCES + 1],
    pass: Recent,
}

impl Costs {
    pub fn new(guessed_row: f32) -> Self {
        let (step, plain, sequences, streak, rounds, pass) = Default::default();
        Self { guessed_row, step, plain, sequences, streak, rounds, pass }
    }

    /// Takes in the time of a step that had so many sequences and rows, or `None` if it had a part of a prompt.
    pub fn note_step(&mut self, size: Option<[usize; 2]>, time: Duration) {
        let [sequences, rows] =
            size.filter(|size| size[0] <= MOST_SEQUENCES && size[1] <= MOST_ROWS).unwrap_or_default();
        self.step += 1;
        if sequences != self.sequences {
            (self.sequences, self.plain) = (sequences, Recent::default());
        }
        if rows == sequences {
            self.plain.note(time.as_secs_f32(), self.step);
            self.streak = 0;
        } else if let Some(cost) = self.in_steps(time) {
            self.rounds[sequences][rows].note(cost, self.step);
            self.streak += 1;
            if self.streak >= LONGEST_STREAK {
                self.plain.count = 0;
            }
        }
    }

    /// Takes in the time that a drafter took for so many tokens of each sequence.
    pub fn note_drafting(&mut self, tokens: usize, time: Duration) {
        if let Some(cost) = self.in_steps(time) {
            self.pass.note(cost / tokens as f32, self.step);
        }
    }

    fn in_steps(&self, time: Duration) -> Option<f32> {
        self.plain
            .sorted(self.step)
            .map(|[_, usual, _]| time.as_secs_f32() / usual)
            .filter(|cost| cost.is_finite())
    }

    /// Whether plain steps of so many sequences have just been timed.
    pub fn knows(&self, sequences: usize) -> bool {
        self.sequences == sequences && self.plain.sorted(self.step).is_some()
    }

    /// A step in which those sequences have so many rows. One that has not been timed follows from the nearest that has.
    pub fn of_step(&self, rows: usize) -> f32 {
        let further = |rows: usize| rows.saturating_sub(self.sequences) as f32;
        let timed = self.rounds[self.sequences].iter().enumerate();
        let timed = timed.filter_map(|(own, recent)| Some((own, recent.sorted(self.step)?[0])));
        let nearest = timed.min_by_key(|&(own, _)| own.abs_diff(rows));
        1.0 + further(rows)
            * nearest.map_or(self.guessed_row, |(own, cost)| (cost - 1.0).max(0.0) / further(own))
    }

    /// One token of each sequence from the drafter.
    pub fn of_pass(&self) -> f32 {
        self.pass.sorted(self.step).map_or(GUESSED_PASS, |[least, ..]| least)
    }
}
