//! Measures speed through the same calls that make any reply.

pub(crate) mod choices;
mod rounds;
pub(crate) mod traffic;

use std::collections::HashSet;
use std::sync::Arc;

use surefoot_core::{Backend, DeviceKind, Error, ErrorKind, Result};
use tracing::subscriber::{NoSubscriber, with_default};

use self::choices::{Recorder, Router};
use crate::clock::Stopwatch;
use crate::engine::Engine;
use crate::generation::{Options, Prompt, Reply, Stream};
use crate::model::Model;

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
    /// Times rounds of so many drafts too, on a model that speculates.
    pub drafts: Option<usize>,
}

/// What was measured. The rates are those of each timed run, in tokens a second.
#[derive(Clone, Debug, Default)]
pub struct Speeds {
    /// Of the prompt.
    pub prefill: Vec<f64>,
    /// Of all sequences together.
    pub decode: Vec<f64>,
    /// The weights, cache entries and recurrent state that decoding must move, for each token that it makes.
    pub bytes_per_token: f64,
    /// If the model has experts.
    pub experts: Option<ExpertsReached>,
    /// On the CPU, the whole process's resident memory where the system tells. Otherwise the device's buffers.
    pub peak_memory: Option<u64>,
    /// The share of the chosen experts that a card had in its cache, in the last run of the last kind.
    pub hit_rate: Option<f64>,
    /// The time of a round of drafts with its verification, in plain steps, by the tokens that it replays.
    pub rounds: Vec<f64>,
}

/// How many different experts the routers chose for the tokens of the last run. Each is a mean over the layers.
#[derive(Clone, Copy, Debug)]
pub struct ExpertsReached {
    /// The experts that a layer has.
    pub count: f64,
    /// For the prompt.
    pub prefill: Option<f64>,
    /// In all of the decoding.
    pub decode: Option<f64>,
    /// In one step of it.
    pub step: Option<f64>,
}

/// The tokens that each sequence of a run was fed.
type Fed = Vec<Vec<u32>>;

/// The middle one of some measurements, or the mean of the two in the middle.
pub fn median(values: &[f64]) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    Some(sorted.get(sorted.len() / 2)?.midpoint(sorted[(sorted.len() - 1) / 2]))
}

impl Bench {
    /// The most tokens that a sequence will hold.
    pub fn longest(&self) -> usize {
        self.depth.saturating_add(self.prefill.max(self.decode))
    }

    /// Runs it on a model that was loaded without a tokenizer, so that no token ends a reply.
    /// `report` is told how many runs are done, of how many.
    pub fn run(&self, model: &Arc<Model>, report: impl Fn(usize, usize)) -> Result<Speeds> {
        let (graph, mut speeds) = (&model.forward.graph, Speeds::default());
        let routers = Router::all(graph);
        // Greedy replies soon repeat themselves, and so keep to a few experts that stay in the device's caches.
        let settings = self.settings.clone().default_temperature(if routers.is_empty() { 0.0 } else { 1.0 });
        let (mut done, total) = (0, (self.runs + 1) * (self.prefill.min(1) + self.decode.min(1)));
        let (mut prompt, mut replies) = (vec![], vec![]);
        // Speeds are those of plain steps: what drafts gain depends on the text, and arbitrary tokens have none.
        model.engine.lock().work.force_drafts(Some(0));
        let kinds = [
            (&mut speeds.prefill, &mut prompt, [1, self.prefill, 1]),
            (&mut speeds.decode, &mut replies, [self.batch, 1, self.decode]),
        ];
        for (rates, last, sizes) in kinds.into_iter().filter(|(.., sizes)| !sizes.contains(&0)) {
            for run in 0..=self.runs {
                report(done, total);
                let seconds;
                let before = model.placement.expert_cache().unwrap_or_default();
                (seconds, *last) = self.time(model, &settings, sizes)?;
                speeds.hit_rate = model.placement.expert_cache().and_then(|now| now.since(before).hit_rate());
                rates.extend((run > 0).then_some(sizes.iter().product::<usize>() as f64 / seconds));
                done += 1;
            }
        }
        if let Some(drafts) = self.drafts {
            speeds.rounds = self.time_rounds(model, &settings, drafts, &speeds.decode)?;
        }
        speeds.peak_memory = peak_memory(model.forward.backend.as_ref());
        if !routers.is_empty() {
            // Counting is no part of what was timed, so it stays out of a profile's log.
            let count = || self.count_experts(model, &routers, &prompt, &replies);
            speeds.experts = Some(with_default(NoSubscriber::new(), count)?);
        }
        let experts = speeds.experts.and_then(|reached| reached.step).unwrap_or(0.0);
        let bytes = traffic::step_bytes(graph, self.batch, self.depth + self.decode / 2, experts);
        Ok(Speeds { bytes_per_token: bytes / self.batch as f64, ..speeds })
    }

    /// Seconds for `sequences` to be `fed` tokens beyond the depth and to draw `drawn` each.
    fn time(
        &self,
        model: &Arc<Model>,
        settings: &Options,
        [sequences, fed, drawn]: [usize; 3],
    ) -> Result<(f64, Fed)> {
        let prompts: Vec<_> = (0..sequences)
            .map(|index| arbitrary_tokens(index, self.depth + fed, model.placement.vocabulary))
            .collect();
        let (engine, settings) = (&model.engine, settings.clone().max_tokens(drawn));
        engine.forget_prefixes();
        let evictions = engine.activity().evictions;
        let streams = model.streams(prompts.iter().map(|tokens| Prompt::Tokens(tokens)), 1, &settings)?;
        let all_run = self.depth == 0 || fill_cache(engine, self.depth);
        let clock = Stopwatch::start();
        let replies = streams.into_iter().map(Stream::finish).collect::<Result<Vec<_>>>()?;
        let seconds = clock.elapsed().as_secs_f64();
        let is_whole = replies.iter().all(|reply| reply.tokens().len() == drawn);
        if !all_run || !is_whole || engine.activity().evictions > evictions {
            let why = "the cache did not keep every sequence at its depth";
            return Err(Error::new(ErrorKind::Usage, "cannot time this batch", why, "Use a smaller batch."));
        }
        let fed = |(prompt, reply): (&Vec<u32>, &Reply)| [prompt, &reply.tokens()[..drawn - 1]].concat();
        Ok((seconds, prompts.iter().zip(&replies).map(fed).collect()))
    }

    /// Runs the same tokens once more, and reads the routers' choices for those beyond the depth.
    fn count_experts(
        &self,
        model: &Model,
        routers: &[Router],
        prompt: &Fed,
        replies: &Fed,
    ) -> Result<ExpertsReached> {
        let backend = model.forward.backend.as_ref();
        let recorder = Recorder::new(backend, &model.forward.graph, &model.forward.weights, self.longest())?;
        let record = |fed: &Fed| fed.iter().map(|tokens| recorder.choices(tokens, self.depth)).collect();
        let [prompt, replies]: [Result<Vec<_>>; 2] = [prompt, replies].map(record);
        let (prompt, replies) = (prompt?, replies?);
        let step = |step: usize| reached(routers, replies.iter().filter_map(|rows| rows.get(step)));
        Ok(ExpertsReached {
            count: mean(routers.iter().map(|router| router.experts as f64)),
            prefill: (self.prefill > 0).then(|| reached(routers, prompt.iter().flatten())),
            decode: (self.decode > 0).then(|| reached(routers, replies.iter().flatten())),
            step: (self.decode > 0).then(|| mean((0..self.decode).map(step))),
        })
    }
}

/// Computes every queued prompt as far as `depth`, and no further. False if some sequence found no room.
fn fill_cache(engine: &Engine, depth: usize) -> bool {
    engine.lock().work.hold_at(Some(depth));
    let mut running = None;
    let waiting = loop {
        engine.advance(&[]);
        let is_held = engine.lock().work.is_held();
        let now = engine.activity();
        // A turn after which no more are running has admitted all that it can.
        if now.failure.is_some() || is_held && running.replace(now.running) >= Some(now.running) {
            break now.waiting;
        }
    };
    engine.lock().work.hold_at(None);
    waiting == 0
}

/// The different experts that a router chose in these rows, as a mean over the routers.
fn reached<'a>(routers: &[Router], rows: impl Iterator<Item = &'a Vec<f32>> + Clone) -> f64 {
    mean(routers.iter().map(|router| {
        let experts = rows.clone().flat_map(|row| router.chosen(row)).map(|(expert, _)| expert);
        experts.collect::<HashSet<_>>().len() as f64
    }))
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len();
    values.sum::<f64>() / count as f64
}

fn peak_memory(backend: &dyn Backend) -> Option<u64> {
    let resident = || {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
        Some(1024 * kibibytes.trim().parse::<u64>().ok()?)
    };
    (backend.describe().kind == DeviceKind::Cpu).then(resident).flatten().or_else(|| backend.peak_bytes())
}

/// Ids that are spread over the vocabulary. Those of different `seed`s differ from the first on.
pub(crate) fn arbitrary_tokens(seed: usize, len: usize, vocabulary: usize) -> Vec<u32> {
    let scatter = |at: u64| (at * (2 * seed as u64 + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    (0..len as u64).map(|at| ((seed as u64 + scatter(at)) % vocabulary as u64) as u32).collect()
}
