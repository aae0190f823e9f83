//! The shape of a step, which decides its launches, and the step as words for the kernels.

use surefoot_core::batch::{self, Counts};
use surefoot_core::{Op, Plan, Rows, Sequence, Step};
use surefoot_gpu::encode_step;

/// Queries that one block of `attend_spans` takes, and tokens in a chunk of the delta rule.
pub const SPAN_ROWS: usize = 64;

/// From this position on, a launch of its own merges the splits of attention sooner. Tuned on an H200.
pub const DEEP_FROM: usize = 1024;

/// A step of so few tokens has kernels of its own, whatever its sequences are, and is replayed.
pub const FEW_TOKENS: usize = 16;

/// A block of `fetch_step` takes about so many words. Each more block delays them all by a microsecond.
const FETCHED_WORDS: usize = 1024;
const MOST_FETCHERS: usize = 32;

/// The header's word that `fetch_step` reads the length from.
const LENGTH_AT: usize = 6;

/// The header's words that have the entries of the spans and of the slots.
const SPANS_AT: usize = 3;
const SLOTS_AT: usize = 7;

/// Which of a step's nodes are launched. One that is deferred takes two turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    Whole,
    Logits,
    Sampling,
}

/// All that the launches of a step depend on. Counts include padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StepShape {
    pub phase: Phase,
    /// The blocks that fetch it.
    pub fetchers: usize,
    pub tokens: usize,
    pub outputs: usize,
    /// Pieces of sequences, of up to `SPAN_ROWS` rows.
    pub spans: usize,
    /// Sequences that have one token, and those that have more. In a [short](Self::is_short) step all are runs.
    pub singles: usize,
    pub runs: usize,
    /// Whether a sequence with one token, or any of a short step, is past `DEEP_FROM`.
    pub is_deep: bool,
    /// Whether a sequence of a short step writes the slot that it reads.
    pub overwrites: bool,
    /// The [`depth_of`] the longest sequence with one token, and of the longest with more. Each is 0 while it leaves no
    /// indexer a choice.
    pub single_depth: usize,
    pub run_depth: usize,
    /// Whether some output has a temperature, and with it each cut-off.
    pub draws: bool,
    pub top_k: bool,
    pub top_p: bool,
}

impl StepShape {
    pub fn of(plan: &Plan, step: &Step) -> Self {
        let counts = Counts::of(step, SPAN_ROWS);
        let draws =
            step.wanted().iter().map(|wanted| wanted.sampling).filter(|sampling| sampling.temperature > 0.0);
        let (sequences, is_short) = (step.sequences().iter(), is_short(step));
        let is_single = |sequence: &Sequence| sequence.rows.len() == 1 && !is_short;
        let singles = sequences.clone().filter(|it| is_single(it)).count();
        let budgets = plan.graph().nodes().iter().filter_map(|node| match node.op {
            Op::Indexer(op) => Some(op.chosen.saturating_mul(op.group)),
            // The indexer may be on another device.
            Op::Attention(op) => {
                op.selection.map(|it| plan.graph().shape(it.groups).width.saturating_mul(it.group))
            }
            _ => None,
        });
        let budget = budgets.min().unwrap_or(usize::MAX);
        let [single_depth, run_depth] = [true, false].map(|wants_single| {
            let own = sequences.clone().filter(|it| is_single(it) == wants_single);
            own.map(|sequence| sequence.end()).max().filter(|&end| end > budget).map_or(0, depth_of)
        });
        let words = 5 * counts.tokens + step.pages().len() + 2 * step.penalties().len() + step.masks().len();
        let shape = Self {
            phase: if step.is_deferred() { Phase::Logits } else { Phase::Whole },
            fetchers: (words / FETCHED_WORDS).next_power_of_two().min(MOST_FETCHERS),
            tokens: counts.tokens,
            outputs: counts.outputs,
            spans: counts.tiles,
            singles,
            runs: counts.sequences - singles,
            is_deep: sequences.clone().any(|it| (is_short || is_single(it)) && it.start >= DEEP_FROM),
            overwrites: is_short && sequences.clone().filter_map(|it| it.slots).any(|it| it.read == it.write),
            single_depth,
            run_depth,
            draws: draws.clone().next().is_some(),
            top_k: draws.clone().any(|sampling| sampling.top_k > 0),
            top_p: draws.clone().any(|sampling| sampling.top_p < 1.0),
        };
        if !shape.is_decode() || shape.tokens <= FEW_TOKENS || plan.graph().looks_ahead() {
            return shape;
        }
        // Large batches of many sizes share a graph.
        let bucket = shape.tokens.next_multiple_of(FEW_TOKENS);
        let limits = plan.limits();
        let padded = bucket.min(limits.tokens).min(limits.sequences).min(limits.outputs);
        Self { tokens: padded, outputs: padded, spans: padded, singles: padded, ..shape }
    }

    /// Whether each sequence adds one token and wants its output.
    fn is_decode(&self) -> bool {
        self.runs == 0 && self.outputs == self.tokens
    }

    /// Whether it has few tokens and some are of one sequence, as when drafts are verified.
    pub fn is_short(&self) -> bool {
        self.runs > 0 && self.tokens <= FEW_TOKENS
    }

    /// Whether such steps come again and again, and so are replayed.
    pub fn recurs(&self) -> bool {
        self.is_decode() || self.is_short()
    }

    pub fn rows(&self, rows: Rows) -> usize {
        if rows == Rows::Tokens { self.tokens } else { self.outputs }
    }
}

fn is_short(step: &Step) -> bool {
    (step.sequences().len() + 1..=FEW_TOKENS).contains(&step.tokens().len())
}

/// The positions that launches are sized for, so that a reply records a new graph only each time that its length doubles.
pub fn depth_of(positions: usize) -> usize {
    positions.next_power_of_two()
}

/// The most bytes that a step of this plan takes: each sequence, or each of a few rows, may have a mask and a penalty
/// for each token.
pub fn most_bytes(plan: &Plan) -> usize {
    let (graph, limits) = (plan.graph(), plan.limits());
    let width = if graph.samples() { graph.shape(graph.output()).width } else { 0 };
    let steered = limits.sequences.max(limits.outputs.min(FEW_TOKENS));
    batch::usual_bytes(limits).saturating_add(steered.saturating_mul(8 * width + 4 * width.div_ceil(32)))
}

/// Replaces `words` with the step. Single tokens have kernels of their own, so their spans and slots come first.
pub fn encode(plan: &Plan, step: &Step, words: &mut Vec<u32>) {
    fn entries(words: &mut [u32], first: usize, count: usize) -> &mut [[u32; 4]] {
        bytemuck::cast_slice_mut(&mut words[4 * first..][..4 * count])
    }
    let counts = Counts::of(step, SPAN_ROWS);
    encode_step(step, counts, plan.graph().windows().len(), words);
    words[LENGTH_AT] = words.len() as u32;
    if is_short(step) {
        return;
    }
    let [spans, slots] = [SPANS_AT, SLOTS_AT].map(|at| words[at] as usize);
    entries(words, spans, counts.tiles).sort_by_key(|&[.., first, end]| end - first > 1);
    if slots > 0 {
        entries(words, slots + 1, counts.sequences).sort_by_key(|&[_, rows, ..]| rows > 1);
    }
}
