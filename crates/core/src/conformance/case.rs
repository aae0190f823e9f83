//! A graph with its weights and steps: how one is drafted, run and judged.

use super::random::{Random, root_mean_square};
use crate::{
    Backend, Bindings, Buffer, Format, Fusion, Graph, GraphBuilder, Index, Limits, NO_PAGE, Norm, NormKind,
    Output, PAGE_TOKENS, PIECE_ROWS, Pairing, Plan, Program, Projection, Result, Rope, STEPS_IN_FLIGHT,
    Sampling, StateSlots, Step, Value, WeightId, passes,
};

/// For ops that only round in F32.
pub(super) const EXACT: f64 = 1e-5;

/// Rows in the embedding that feeds a case. It is prime, so no tile size divides it.
const INPUT_ROWS: usize = 61;

/// One value of a row may be off by this many times the tolerance of the row as a whole.
const OUTLIER: f64 = 6.0;

/// The error allowed in a product with a matrix, relative to the result's size. It leaves room for
/// activations in F16, in BF16 beside BF16 weights, and in 8 bits beside block formats.
pub(super) fn tolerance(format: Format) -> f64 {
    match format {
        Format::F32 | Format::F16 => 1.5e-3,
        Format::BF16 => 5e-3,
        _ => 1.5e-2,
    }
}

/// A sequence's turn in a step: which sequence, and how many more tokens.
pub(super) type Turn = (usize, usize);

/// A graph under construction, with random weights.
#[derive(Default)]
pub(super) struct Draft {
    pub graph: GraphBuilder,
    pub random: Random,
    /// Whether sequences get rope offsets, which differ among them and from step to step.
    pub has_rope_offsets: bool,
    weights: Vec<Vec<u8>>,
}

impl Draft {
    pub fn matrix_of(
        &mut self,
        format: Format,
        rows: usize,
        cols: usize,
        bytes: Vec<u8>,
    ) -> Result<WeightId> {
        self.weights.push(bytes);
        self.graph.matrix("matrix", format, rows, cols)
    }

    pub fn matrix(&mut self, format: Format, rows: usize, cols: usize) -> Result<WeightId> {
        let bytes = self.random.encoded(format, rows * cols, (cols as f32).sqrt().recip())?;
        self.matrix_of(format, rows, cols, bytes)
    }

    pub fn table(&mut self, cols: usize, values: &[f32]) -> Result<WeightId> {
        self.weights.push(bytemuck::pod_collect_to_vec(values));
        self.graph.table("table", values.len() / cols, cols)
    }

    pub fn vector(&mut self, len: usize, mean: f32) -> Result<WeightId> {
        let values = self.random.values(len, mean, 0.3);
        self.table(len, &values)
    }

    /// Feeds the graph these rows, one for each token id.
    pub fn input_of(&mut self, width: usize, values: &[f32]) -> Result<Value> {
        let weight =
            self.matrix_of(Format::F32, values.len() / width, width, bytemuck::pod_collect_to_vec(values))?;
        self.graph.embed(weight, Index::Token, 1.0)
    }

    /// Random rows for [`Draft::input_of`].
    pub fn input_rows(&mut self, width: usize, spread: f32) -> Vec<f32> {
        self.random.values(INPUT_ROWS * width, 0.2 * spread, spread)
    }

    pub fn input(&mut self, width: usize, spread: f32) -> Result<Value> {
        let values = self.input_rows(width, spread);
        self.input_of(width, &values)
    }

    pub fn norm(&mut self, input: Value, kind: NormKind, len: usize) -> Result<Value> {
        let gain = self.vector(len, 1.0)?;
        let bias = (kind == NormKind::Layer).then(|| self.vector(len, 0.0)).transpose()?;
        self.graph.norm(input, Norm { kind, gain, bias, epsilon: 1e-2 })
    }

    pub fn linear(&mut self, input: Value, format: Format, rows: usize, biased: bool) -> Result<Value> {
        let weight = self.matrix(format, rows, self.graph.shape(input).width)?;
        let bias = biased.then(|| self.vector(rows, 0.0)).transpose()?;
        self.graph.linear(input, Projection { weight, bias })
    }

    /// Rope with unrelated angles at every position, so that a position off by one shows.
    pub fn rope(
        &mut self,
        positions: usize,
        [head_dim, rotary_dim]: [usize; 2],
        pairing: Pairing,
    ) -> Result<Rope> {
        let mut values = vec![];
        for _ in 0..positions {
            let angles = self.random.values(rotary_dim / 2, 0.0, 2.0);
            values
                .extend(angles.iter().map(|angle| angle.cos()).chain(angles.iter().map(|angle| angle.sin())));
        }
        Ok(Rope { table: self.table(rotary_dim, &values)?, head_dim, pairing })
    }

    /// Ends the graph at `output`, with a step of one new sequence for each of `counts`.
    pub fn with_counts(self, output: Value, tolerance: f64, counts: &[usize]) -> Result<Case> {
        let turns: Vec<[Turn; 1]> = counts.iter().copied().enumerate().map(|turn| [turn]).collect();
        self.with_turns(output, tolerance, &turns)
    }

    /// Ends the graph at `output`, with a step for each list of turns, wanting every row.
    pub fn with_turns<T: AsRef<[Turn]>>(
        mut self,
        output: Value,
        tolerance: f64,
        turns: &[T],
    ) -> Result<Case> {
        let output = self.graph.select(output)?;
        self.with_wanted(output, tolerance, turns, |_| true)
    }

    /// Ends the graph at the selected rows `output`. Token 0 is never used. Pages are handed out
    /// from the last to the first, so that sequences interleave, and are freed behind the window. Each sequence has two
    /// slots, and moves from one to the other in every third step.
    pub fn with_wanted<T: AsRef<[Turn]>>(
        mut self,
        output: Value,
        tolerance: f64,
        turns: &[T],
        wants: fn(usize) -> bool,
    ) -> Result<Case> {
        let graph = self.graph.finish(output)?;
        let all = || turns.iter().flat_map(|turns| turns.as_ref());
        let sequences = all().map(|&(sequence, _)| sequence + 1).max().unwrap_or(0);
        let mut free = all().map(|&(_, count)| count).sum::<usize>() / PAGE_TOKENS + sequences;
        let mut states = vec![(0, vec![]); sequences];
        let (mut steps, mut slots) = (vec![], (0..sequences as u32).map(|it| 2 * it).collect::<Vec<_>>());
        for turns in turns {
            let mut step = Step::default();
            for &(sequence, count) in turns.as_ref() {
                let (length, pages): &mut (usize, Vec<u32>) = &mut states[sequence];
                pages.resize_with((*length + count).div_ceil(PAGE_TOKENS), || {
                    free -= 1;
                    free as u32
                });
                let table = |window: &Option<usize>| {
                    let mut table = pages.clone();
                    table[..window.map_or(0, |window| (*length + 1).saturating_sub(window) / PAGE_TOKENS)]
                        .fill(NO_PAGE);
                    table
                };
                let tables: Vec<_> = graph.windows().iter().map(table).collect();
                let tokens: Vec<_> =
                    (0..count).map(|_| 1 + self.random.below(graph.vocabulary() - 1) as u32).collect();
                let rows = step.push_sequence(&tokens, *length, &tables, None);
                if !graph.states().is_empty() {
                    let read = slots[sequence];
                    slots[sequence] ^= u32::from((steps.len() + sequence) % 3 == 1);
                    step.set_slots(StateSlots { read, write: slots[sequence] });
                }
                if self.has_rope_offsets {
                    step.set_rope_offset(
                        [*length / 2, *length, *length / 7, 0][(steps.len() + sequence) % 4],
                    );
                }
                let segments: Vec<_> = tokens.iter().map(|token| token % graph.segments() as u32).collect();
                step.set_segments(rows.start, &segments);
                for row in rows.filter(|&row| wants(row)) {
                    step.want(row, Sampling::GREEDY, &[], &[]);
                }
                *length += count;
            }
            step.read_output();
            steps.push(step);
        }
        Ok(Case { graph, weights: self.weights, steps, tolerance, frequencies: None, manner: Manner::Plain })
    }

    /// Ends the graph by sampling from `logits`.
    pub fn with_sampling(mut self, logits: Value, steps: Vec<Step>) -> Result<Case> {
        let logits = self.graph.select(logits)?;
        let graph = self.graph.finish_sampling(logits)?;
        Ok(Case {
            graph,
            weights: self.weights,
            steps,
            tolerance: EXACT,
            frequencies: None,
            manner: Manner::Plain,
        })
    }
}

pub(super) struct Case {
    pub graph: Graph,
    pub weights: Vec<Vec<u8>>,
    pub steps: Vec<Step>,
    tolerance: f64,
    /// How often each token should be drawn. Judges the tokens in place of the reference's.
    pub frequencies: Option<Vec<f64>>,
    pub manner: Manner,
}

/// How a back end is to run a case, which must not change what it gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    Plain,
    /// Its sequences move to another program halfway.
    Swapped,
    /// The matrices of each leg but the first are copied in just before it.
    Streamed,
}

impl Case {
    pub fn is_changed_by(&self, fusions: &[Fusion]) -> bool {
        passes::fuse(&self.graph, fusions) != self.graph
    }

    pub fn has_rope_offsets(&self) -> bool {
        self.steps.iter().flat_map(Step::sequences).any(|sequence| sequence.rope_offset > 0)
    }

    /// The tightest limits that the steps fit in.
    pub fn limits(&self) -> Limits {
        let most =
            |count: &dyn Fn(&Step) -> Option<usize>| self.steps.iter().filter_map(count).fold(1, usize::max);
        let pages = most(&|step| {
            step.pages().iter().filter(|&&page| page != NO_PAGE).map(|&page| page as usize + 1).max()
        });
        Limits {
            tokens: most(&|step| Some(step.tokens().len())),
            sequences: most(&|step| Some(step.sequences().len())),
            outputs: most(&|step| Some(step.wanted().len())),
            context: most(&|step| step.sequences().iter().map(|sequence| sequence.end()).max()),
            pages: vec![pages; self.graph.windows().len()],
            state_slots: most(&|step| {
                step.sequences()
                    .iter()
                    .filter_map(|it| it.slots)
                    .map(|it| it.read.max(it.write) as usize + 1)
                    .max()
            }),
        }
    }

    pub fn run(&self, backend: &dyn Backend, fusions: &[Fusion]) -> Result<Vec<Output>> {
        let program = &mut *self.compile(backend, fusions, self.limits())?;
        #[cfg(not(target_family = "wasm"))]
        if self.graph.nodes().iter().any(|node| matches!(node.op, crate::Op::Exchange(_))) {
            return super::exchanges::run_legs(self, program, |_, _| Ok(()));
        }
        run_steps(program, &self.steps)
    }

    pub fn compile(
        &self,
        backend: &dyn Backend,
        fusions: &[Fusion],
        limits: Limits,
    ) -> Result<Box<dyn Program>> {
        let plan = Plan::rewriting(&self.graph, backend, fusions, limits)?;
        backend.check(plan.graph())?;
        let bindings = Bindings::for_plan(self.upload(backend)?, &plan, backend)?;
        plan.compile(backend, bindings)
    }

    pub fn upload(&self, backend: &dyn Backend) -> Result<Vec<Buffer>> {
        let mut weights = vec![];
        for (info, bytes) in self.graph.weights().iter().zip(&self.weights) {
            let weight = backend.create_weight(info)?;
            let rows = info.rows.div_ceil(3).next_multiple_of(PIECE_ROWS);
            for (piece, bytes) in bytes.chunks(rows * info.row_bytes()).enumerate().rev() {
                // A leading byte puts the piece at an odd address.
                backend.upload(&weight, piece * rows, &[&[0], bytes].concat()[1..])?;
            }
            weights.push(weight);
        }
        Ok(weights)
    }

    pub fn judge(&self, outputs: &[Output], expected: &[Output]) -> Result<(), String> {
        if let Some(frequencies) = &self.frequencies {
            return judge_frequencies(outputs, frequencies);
        }
        let width = self.graph.shape(self.graph.output()).width;
        for (at, (output, expected)) in outputs.iter().zip(expected).enumerate() {
            let step = format!("step {at} of {} tokens", self.steps[at].tokens().len());
            if output.values.len() != expected.values.len() {
                return Err(format!(
                    "{step} gave {} values, not {}",
                    output.values.len(),
                    expected.values.len()
                ));
            }
            for (row, (got, wanted)) in
                output.values.chunks(width).zip(expected.values.chunks(width)).enumerate()
            {
                self.judge_row(got, wanted).map_err(|failure| format!("{step}, row {row}: {failure}"))?;
            }
            if output.tokens != expected.tokens {
                return Err(format!("{step} sampled {:?}, not {:?}", output.tokens, expected.tokens));
            }
        }
        Ok(())
    }

    fn judge_row(&self, got: &[f32], wanted: &[f32]) -> Result<(), String> {
        let errors: Vec<f32> = got.iter().zip(wanted).map(|(got, wanted)| (got - wanted).abs()).collect();
        let (size, error) = (root_mean_square(wanted), root_mean_square(&errors));
        let worst = (0..errors.len()).max_by(|&a, &b| errors[a].total_cmp(&errors[b])).unwrap_or(0);
        let allowed_there = OUTLIER * self.tolerance * size.max(wanted[worst].abs().into());
        if error <= self.tolerance * size && f64::from(errors[worst]) <= allowed_there {
            return Ok(());
        }
        Err(format!(
            "relative error {:.1e} where {:.1e} is allowed; column {worst} is {}, not {}",
            error / size,
            self.tolerance,
            got[worst],
            wanted[worst]
        ))
    }
}

/// Runs `steps`, with as many in flight as there may be.
pub(super) fn run_steps(program: &mut dyn Program, steps: &[Step]) -> Result<Vec<Output>> {
    let mut outputs = vec![Output::default(); steps.len()];
    for at in 0..steps.len() + STEPS_IN_FLIGHT {
        if let Some(oldest) = at.checked_sub(STEPS_IN_FLIGHT) {
            program.wait(&mut outputs[oldest])?;
        }
        if let Some(step) = steps.get(at) {
            program.run(step)?;
        }
    }
    Ok(outputs)
}

/// Pearson's test, failing at five standard deviations.
fn judge_frequencies(outputs: &[Output], frequencies: &[f64]) -> Result<(), String> {
    let mut counts = vec![0.0; frequencies.len()];
    for &token in outputs.iter().flat_map(|output| &output.tokens) {
        if frequencies.get(token as usize).is_none_or(|&frequency| frequency == 0.0) {
            return Err(format!("token {token} was drawn, though it is cut off"));
        }
        counts[token as usize] += 1.0;
    }
    let draws: f64 = counts.iter().sum();
    let terms = counts.iter().zip(frequencies).filter(|&(_, &frequency)| frequency > 0.0);
    let freedom = terms.clone().count() as f64 - 1.0;
    let chi_square: f64 =
        terms.map(|(count, frequency)| (count - draws * frequency).powi(2) / (draws * frequency)).sum();
    if (chi_square - freedom).abs() < 5.0 * (2.0 * freedom).sqrt() {
        return Ok(());
    }
    Err(format!("chi-square is {chi_square:.0} with {freedom} degrees of freedom"))
}
