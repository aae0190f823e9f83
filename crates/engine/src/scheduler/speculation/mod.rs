//! Several tokens a step: drafts are fed after a sequence's last token, and kept as far as they are what is drawn.
//!
//! The draw at a position depends on its logits and the seed alone, so the reply is the one that single tokens give. Pages
//! are simply written again after a wrong draft. Recurrent state cannot be, so a step with drafts writes another slot.
//! If one is wrong the sequence goes back to the slot before, and its next step feeds the accepted tokens again.
//!
//! Nothing is queued behind a step with drafts, since where its sequences go on is not known.

mod choice;
mod costs;
mod following;
mod lookup;
mod odds;

use std::iter::repeat_n;
use std::mem;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use surefoot_core::{Output, PAGE_TOKENS, Result, Sampling};

use self::choice::{Choice, Chooser, Prospect, Source};
use self::costs::Costs;
use self::lookup::Lookup;
use self::odds::Odds;
use super::sequence::Sequence;
use super::{CacheSalt, End, RequestId, Scheduler, Task, is_image_key};
use crate::clock::Stopwatch;
use crate::driver::Errand;

/// The most rows in a step with drafts. Up to so many, a step reads the weights about as fast as a plain one.
pub const MOST_ROWS: usize = 16;

/// With more sequences nobody gets drafts.
const MOST_SEQUENCES: usize = MOST_ROWS / 2;

/// With more sequences no drafts come from a [`Drafter`].
pub const MOST_JOBS: usize = 4;

/// The chance that a drafter's token is right, before a reply has shown its own.
const GUESSED_CHANCE: f32 = 0.6;

/// A browser has no clock to measure the gain by.
pub const MAY_SPECULATE: bool = cfg!(not(target_family = "wasm"));

/// What speculation has done for one reply, in tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Drafts that were verified.
    pub drafted: usize,
    /// Those that were right.
    pub accepted: usize,
    /// Tokens that were fed again for their recurrent state.
    pub replayed: usize,
}

/// One sequence, as a [`Drafter`] sees it.
#[derive(Default)]
pub struct Job {
    /// All that it has.
    pub tokens: Vec<u32>,
    /// The hidden rows from which its last few tokens were drawn, since its last job.
    pub hidden: Vec<f32>,
    /// That of its request.
    pub salt: CacheSalt,
    /// With the same noise as the sequence, a drafter more often draws the same token.
    pub sampling: Option<Sampling>,
    /// How many drafts are wanted. It may get fewer.
    pub count: usize,
    /// What the drafter gives.
    pub drafts: Vec<u32>,
}

/// A model that guesses another's next tokens.
pub trait Drafter: Send {
    /// The values in a hidden row, if it needs those.
    fn hidden_width(&self) -> Option<usize>;

    /// The longest sequence that it can follow.
    fn context(&self) -> usize;

    /// Fills the drafts of up to [`MOST_JOBS`] sequences. An error puts the device out of use.
    fn draft(&mut self, jobs: &mut [(RequestId, Job)]) -> Result<()>;
}

/// A drafter with its jobs. It works between two steps, while the scheduler is not locked.
struct Desk {
    drafter: Box<dyn Drafter>,
    jobs: Vec<(RequestId, Job)>,
    took: Duration,
}

/// What a scheduler that speculates has.
pub struct Speculation {
    looks_up: bool,
    desk: Option<Arc<Mutex<Desk>>>,
    hidden_width: Option<usize>,
    drafters_context: usize,
    /// Whether the desk has jobs that have not been started, and whether it has any.
    is_due: bool,
    is_drafting: bool,
    pub(super) costs: Costs,
    /// A benchmark's number of drafts in each round.
    forced: Option<usize>,
}

impl Speculation {
    /// Until it has been timed, a further row is taken to cost `guessed_row` times a plain step.
    pub fn new(looks_up: bool, drafter: Option<Box<dyn Drafter>>, guessed_row: f32) -> Self {
        Self {
            looks_up,
            hidden_width: drafter.as_ref().and_then(|it| it.hidden_width()),
            drafters_context: drafter.as_ref().map_or(0, |it| it.context()),
            desk: drafter
                .map(|drafter| Arc::new(Mutex::new(Desk { drafter, jobs: vec![], took: Duration::ZERO }))),
            is_due: false,
            is_drafting: false,
            costs: Costs::new(guessed_row),
            forced: None,
        }
    }

    pub(super) fn take_errand(&mut self) -> Option<Errand> {
        let desk = Arc::clone(self.desk.as_ref().filter(|_| mem::take(&mut self.is_due))?);
        Some(Box::new(move |_| {
            let (Desk { drafter, jobs, took }, clock) = (&mut *lock(&desk), Stopwatch::start());
            drafter.draft(jobs).map(|()| *took = clock.elapsed())
        }))
    }
}

fn lock(desk: &Mutex<Desk>) -> std::sync::MutexGuard<'_, Desk> {
    desk.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One sequence's part in speculation.
#[derive(Default)]
pub struct Drafting {
    /// Those of its next step, or of the one under way.
    pub drafts: Vec<u32>,
    pub tally: Tally,
    source: Source,
    lookup: Option<Lookup>,
    /// Those of the drafter.
    odds: Odds,
    /// Tokens since the drafter's last.
    idle: usize,
    job: Job,
}

impl Drafting {
    /// Takes in the last of `tokens`, which was drawn from the row `hidden`.
    fn note(&mut self, tokens: &[u32], hidden: Option<&[f32]>) {
        self.idle += 1;
        self.lookup.iter_mut().for_each(|lookup| lookup.note(tokens));
        let (kept, row) = (&mut self.job.hidden, hidden.unwrap_or_default());
        kept.drain(..kept.len().saturating_sub((MOST_ROWS - 1) * row.len()));
        kept.extend_from_slice(row);
    }
}

impl Scheduler {
    /// Speculates from now on.
    pub fn speculate(&mut self, speculation: Speculation) {
        self.speculation = Some(Box::new(speculation));
    }

    /// Gives each round so many drafts, whatever they gain, or with `None` as many as pay. A benchmark times rounds so.
    pub fn force_drafts(&mut self, count: Option<usize>) {
        self.speculation.iter_mut().for_each(|it| it.forced = count);
    }

    /// What speculation has done for a request.
    pub fn tally(&self, id: RequestId) -> Tally {
        self.sequences.get(&id).map(|sequence| sequence.drafting.tally).unwrap_or_default()
    }

    /// Prepares a sequence that starts to run.
    pub(super) fn start_drafting(&mut self, id: RequestId, to_come: usize) {
        let (Some(speculation), Some(sequence)) = (&self.speculation, self.sequences.get_mut(&id)) else {
            return;
        };
        let Task::Generate { sampling, salt, .. } = sequence.request.task else { return };
        let drafting = &mut sequence.drafting;
        drafting.lookup = speculation.looks_up.then(|| Lookup::new(&sequence.request.tokens, to_come));
        drafting.drafts.reserve(MOST_ROWS);
        (drafting.job.sampling, drafting.job.salt, drafting.odds) =
            (Some(sampling), salt, Odds::new(GUESSED_CHANCE));
    }

    /// Whether the step that is being planned should read its hidden rows.
    pub(super) fn wants_hidden(&self) -> bool {
        self.speculation.as_ref().is_some_and(|it| it.hidden_width.is_some())
            && self.running.len() <= MOST_JOBS
    }

    /// Gives the running sequences their drafts, if some are worth having. False if the next step must wait: for the
    /// drafter, or for a step under way, whose tokens the drafts will follow.
    pub(super) fn prepare_drafts(&mut self, is_idle: bool) -> bool {
        let Some(mut speculation) = self.speculation.take() else { return true };
        let is_ready = if mem::take(&mut speculation.is_drafting) {
            self.collect(&mut speculation);
            true
        } else {
            self.choose(&speculation).is_none_or(|choice| is_idle && self.order(&mut speculation, choice))
        };
        self.speculation = Some(speculation);
        is_ready
    }

    fn choose(&self, speculation: &Speculation) -> Option<Choice> {
        let count = self.running.len();
        let has_slots = !self.cache.is_recurrent() || 2 * count <= self.limits.state_slots;
        if count > MOST_SEQUENCES || !has_slots || !speculation.costs.knows(count) {
            return None;
        }
        let mut prospects = [Prospect::default(); MOST_SEQUENCES];
        for (prospect, id) in prospects.iter_mut().zip(&self.running) {
            *prospect = self.prospect(speculation, &self.sequences[id])?;
        }
        let chooser = Chooser {
            prospects: &prospects[..count],
            costs: &speculation.costs,
            most_rows: MOST_ROWS.min(self.limits.outputs).min(self.limits.tokens),
            replays: self.cache.is_recurrent(),
        };
        match speculation.forced {
            None => chooser.choose(),
            // As many are replayed as could be accepted, and then a plain step starts over.
            Some(length) if length > 0 && prospects.iter().all(|it| it.replayed <= length) => {
                chooser.forced(length)
            }
            Some(_) => None,
        }
    }

    /// `None` unless it is decoding.
    fn prospect(&self, speculation: &Speculation, sequence: &Sequence) -> Option<Prospect> {
        let Drafting { lookup, odds, idle, job, .. } = &sequence.drafting;
        let known = sequence.request.tokens.len() + sequence.pending;
        let mut most = self.hold.unwrap_or(usize::MAX).min(sequence.final_len - 1).checked_sub(known)?;
        if self.cache.is_recurrent() && sequence.marks.is_some() {
            // A step must end at each page's boundary, for the checkpoint there.
            most = most.min((sequence.planned + 1).next_multiple_of(PAGE_TOKENS).saturating_sub(known));
        }
        let replayed = known.checked_sub(sequence.planned + 1).filter(|_| sequence.is_decoding())?;
        let mut prospect = Prospect { replayed, idle: *idle, ..Prospect::default() };
        if let Some(lookup) = lookup {
            // The match must also hold for a token that is still under way.
            let mut chances = lookup.chances();
            let first: f32 = chances.by_ref().take(sequence.pending + 1).product();
            prospect.offer(Source::Lookup, lookup.chances().take(1).map(|_| first).chain(chances).take(most));
        }
        let has_rows = speculation.hidden_width.is_none() || !job.hidden.is_empty();
        if has_rows && self.running.len() <= MOST_JOBS && known + MOST_ROWS <= speculation.drafters_context {
            prospect.offer(Source::Drafter, repeat_n(odds.chance().max(f32::EPSILON.sqrt()), most));
        }
        Some(prospect)
    }

    /// Carries out a choice. False if some drafts are still to come from the drafter.
    fn order(&mut self, speculation: &mut Speculation, choice: Choice) -> bool {
        for (&id, (source, count)) in self.running.iter().zip(choice) {
            let Some(Sequence { drafting, request, .. }) = self.sequences.get_mut(&id) else { continue };
            drafting.source = source;
            match (source, &drafting.lookup, &speculation.desk) {
                (Source::Lookup, Some(lookup), _) => drafting
                    .drafts
                    .extend(lookup.drafts(&request.tokens).take(count).take_while(|&it| !is_image_key(it))),
                (Source::Drafter, _, Some(desk)) => {
                    let mut job = Job { count, ..mem::take(&mut drafting.job) };
                    // A drafter sees no image.
                    let new = request.tokens[job.tokens.len()..].iter();
                    job.tokens.extend(new.map(|&token| if is_image_key(token) { 0 } else { token }));
                    lock(desk).jobs.push((id, job));
                    (speculation.is_due, speculation.is_drafting) = (true, true);
                }
                _ => (),
            }
        }
        !speculation.is_drafting
    }

    /// Takes the drafter's jobs back.
    fn collect(&mut self, speculation: &mut Speculation) {
        let Some(mut desk) = speculation.desk.as_deref().map(lock) else { return };
        speculation.costs.note_drafting(desk.jobs.iter().map(|it| it.1.count).fold(1, usize::max), desk.took);
        for (id, mut job) in desk.jobs.drain(..) {
            let Some(sequence) = self.sequences.get_mut(&id).filter(|it| it.end.is_none()) else { continue };
            let drafting = &mut sequence.drafting;
            drafting.drafts.extend(
                job.drafts.drain(..).take(job.count).take_while(|&it| (it as usize) < self.vocabulary),
            );
            if drafting.drafts.is_empty() {
                drafting.odds.note(false);
            }
            job.hidden.clear();
            (drafting.job, drafting.idle) = (job, 0);
        }
    }

    /// Gives a sequence those of its `outputs` that stand. Returns how it ends, if they end it.
    pub(super) fn take_outputs(
        &mut self,
        id: RequestId,
        outputs: std::ops::Range<usize>,
        output: &Output,
    ) -> Option<Result<End>> {
        let (width, vocabulary) = (self.width, self.vocabulary);
        let reads = self.readings[(self.steps_complete - 1) % self.readings.len()];
        let hidden_width = self.speculation.as_ref().and_then(|it| it.hidden_width).filter(|_| !reads);
        // A step that was queued ahead may hold a sequence that has ended since.
        let sequence = self.sequences.get_mut(&id).filter(|it| it.end.is_none())?;
        let (mut standing, mut right) = (outputs.len(), 0);
        if mem::take(&mut sequence.is_verifying) {
            let Drafting { drafts, tally, source, odds, .. } = &mut sequence.drafting;
            let drawn = output.tokens.get(outputs.clone()).unwrap_or_default();
            right = drafts.drain(..).zip(drawn).take_while(|(draft, drawn)| draft == *drawn).count();
            tally.drafted += outputs.len() - 1;
            if *source == Source::Drafter {
                (0..(right + 1).min(outputs.len() - 1)).for_each(|at| odds.note(at < right));
            }
            (standing, sequence.pending) = (right + 1, right + 1);
            sequence.take_back(sequence.request.tokens.len() + right, &mut self.cache);
        }
        outputs.take(standing).enumerate().find_map(|(at, index)| {
            let row = |width: usize| output.values.get(index * width..(index + 1) * width);
            let logits = row(width).filter(|_| reads);
            let end = sequence.accept(output.tokens.get(index).copied(), logits, vocabulary, at < right);
            sequence.drafting.tally.accepted += usize::from(at < right);
            if MAY_SPECULATE && end.is_none() && sequence.is_decoding() {
                sequence.drafting.note(&sequence.request.tokens, hidden_width.and_then(row));
            }
            end
        })
    }
}
