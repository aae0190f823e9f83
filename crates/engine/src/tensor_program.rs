//! Runs a graph from tokens or an array to an array, with nothing passing through the host.

use std::sync::{Arc, Mutex, PoisonError};

use surefoot_core::array::{Array, DType, Elementwise, Function, Operand};
use surefoot_core::{
    Backend, Buffer, Error, ErrorKind, Graph, Limits, Output, PAGE_TOKENS, Plan, Program, Result, Sampling,
};

use crate::driver::{Driver, use_own_slot};
use crate::sizing::with_passing_slots;

/// The most bytes of one activation in a step, which every device can bind.
const STEP_BYTES: usize = 64 << 20;

/// What a [`TensorProgram`] is given.
#[derive(Clone, Copy)]
pub enum Feed<'a> {
    /// Sequences of token ids, none of them empty.
    Tokens(&'a [&'a [u32]]),
    /// A contiguous F32 array whose rows are so many sequences of so many positions.
    Rows(&'a Array, [usize; 2]),
}

impl Feed<'_> {
    fn lengths(self) -> Vec<usize> {
        match self {
            Self::Tokens(sequences) => sequences.iter().map(|tokens| tokens.len()).collect(),
            Self::Rows(_, [sequences, length]) => vec![length; sequences],
        }
    }
}

/// Consecutive positions of one sequence.
struct Piece {
    sequence: usize,
    start: usize,
    len: usize,
}

/// A graph whose weights are on a device. It is compiled when it is first run, and again for more work.
pub struct TensorProgram {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) graph: Graph,
    pub(crate) weights: Vec<Buffer>,
    compiled: Mutex<Option<(Limits, Driver)>>,
}

impl TensorProgram {
    /// There is a buffer for each of the graph's weights.
    pub fn new(backend: Arc<dyn Backend>, graph: Graph, weights: Vec<Buffer>) -> Self {
        Self { backend, graph, weights, compiled: Mutex::default() }
    }

    /// Powers of two, so that work of a similar size finds its program compiled.
    fn limits(&self, lengths: &[usize], old: Option<&Limits>) -> Limits {
        let values = self.graph.nodes().iter().flat_map(|node| &node.outputs);
        let widest = values.map(|&value| self.graph.shape(value).width).max().unwrap_or(1);
        let least = |new: usize, of: fn(&Limits) -> usize| new.next_power_of_two().max(old.map_or(1, of));
        let tokens = least(lengths.iter().sum(), |old| old.tokens)
            .min(self.backend.step_tokens())
            .min((STEP_BYTES / 4 / widest).max(1));
        let longest = lengths.iter().copied().max().unwrap_or(1);
        let context = least(longest, |old| old.context).min(self.graph.positions());
        let sequences = least(lengths.len(), |old| old.sequences).min(tokens);
        let pages = (context.div_ceil(PAGE_TOKENS)).max(tokens / PAGE_TOKENS + sequences);
        let limits = Limits::new(tokens, sequences, tokens, context, vec![pages; self.graph.windows().len()]);
        with_passing_slots(limits, &self.graph)
    }

    fn compile(&self, limits: &Limits) -> Result<Driver> {
        let backend = self.backend.as_ref();
        let plan = Plan::for_backend(&self.graph, backend, limits.clone())?;
        backend.check(plan.graph())?;
        Driver::compile(backend, plan, self.weights.clone())
    }

    /// Gives `each` the pieces of every step, when that step has run.
    fn steps(
        &self,
        feed: Feed<'_>,
        sampling: Sampling,
        mut each: impl FnMut(&mut dyn Program, &[Piece], &Output) -> Result<()>,
    ) -> Result<()> {
        let lengths = feed.lengths();
        let mut place = self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        let limits = self.limits(&lengths, place.as_ref().map(|(limits, _)| limits));
        // It is put back only if all goes well, since a failed step may still be in flight.
        let known = place.take().filter(|(known, _)| *known == limits);
        let mut driver = known.map_or_else(|| self.compile(&limits), |(_, driver)| Ok(driver))?;
        let blank = vec![0; limits.tokens];
        for pieces in pack(&lengths, &limits) {
            let step = &mut driver.step;
            step.clear();
            let mut first_page = 0;
            for &Piece { sequence, start, len } in &pieces {
                let pages = first_page..first_page + (start + len).div_ceil(PAGE_TOKENS) as u32;
                first_page = pages.end;
                let tokens =
                    if let Feed::Tokens(all) = feed { &all[sequence][start..][..len] } else { &blank[..len] };
                for row in
                    step.push_sequence(tokens, start, &vec![Vec::from_iter(pages); limits.pages.len()], None)
                {
                    step.want(row, sampling, &[], &[]);
                }
                use_own_slot(step, &limits);
            }
            if let Feed::Rows(array, [_, length]) = feed {
                let width = array.len() / length / lengths.len();
                let first = array.offset() + (pieces[0].sequence * length + pieces[0].start) * width;
                driver.program.set_input(array.buffer(), first..first + step.tokens().len() * width)?;
            }
            driver.start()?;
            driver.wait()?;
            each(driver.program.as_mut(), &pieces, &driver.output)?;
        }
        *place = Some((limits, driver));
        Ok(())
    }

    /// The graph's output as `[sequences, longest, width]`, with zeros after the end of a sequence.
    pub fn run(&self, feed: Feed<'_>) -> Result<Array> {
        let (lengths, shape) = (feed.lengths(), self.graph.shape(self.graph.output()));
        let (longest, width) = (lengths.iter().copied().max().unwrap_or(0), shape.width);
        if longest > self.graph.positions() {
            let (expected, fix) = (format!("at most {}", self.graph.positions()), "Give a shorter sequence.");
            let what = "cannot run so many tokens";
            return Err(Error::mismatch(ErrorKind::ContextLength, what, expected, longest, fix));
        }
        let vocabulary = self.graph.vocabulary();
        if let Feed::Tokens(all) = feed
            && let Some(token) = all.iter().copied().flatten().find(|&&token| token as usize >= vocabulary)
        {
            let (expected, fix) =
                (format!("ids below {vocabulary}"), "Use the ids of this model's own tokenizer.");
            return Err(Error::mismatch(ErrorKind::Input, "cannot run a sequence", expected, token, fix));
        }
        let sides = [lengths.len(), longest, width];
        let arrays = self.backend.arrays().ok_or_else(|| {
            let what = format!("{} cannot give a tensor", self.backend.describe().id);
            Error::new(ErrorKind::Device, what, "its back end has no arrays", "Use another device.")
        })?;
        let zeros = Elementwise::new(
            Function::Copy,
            DType::F32,
            &[Array::count(&sides)?],
            [0.0; 2].map(Operand::Constant),
        );
        let result = arrays.elementwise(&zeros)?;
        self.steps(feed, Sampling::GREEDY, |program, pieces, _| {
            let mut row = 0;
            // Sequences that have the full length follow each other in the result too.
            for run in pieces.chunk_by(|piece, _| piece.start + piece.len == longest) {
                let rows = row..row + run.iter().map(|piece| piece.len).sum::<usize>();
                let first = run[0].sequence * longest + run[0].start;
                program.copy_output(rows.start * width..rows.end * width, &result, first * width)?;
                row = rows.end;
            }
            Ok(())
        })?;
        Array::new(result, DType::F32, &sides)
    }

    /// The token that the graph samples for each row.
    pub fn sample(&self, feed: Feed<'_>, sampling: Sampling) -> Result<Vec<u32>> {
        let mut tokens = vec![];
        self.steps(feed, sampling, |_, _, output| {
            tokens.extend(&output.tokens);
            Ok(())
        })?;
        Ok(tokens)
    }
}

/// Whole sequences share a step as far as they fit. A longer one has steps of its own.
fn pack(lengths: &[usize], limits: &Limits) -> Vec<Vec<Piece>> {
    let (mut steps, mut room): (Vec<Vec<Piece>>, usize) = (vec![], 0);
    for (sequence, &length) in lengths.iter().enumerate() {
        if let Some(step) = steps.last_mut().filter(|step| length <= room && step.len() < limits.sequences) {
            step.push(Piece { sequence, start: 0, len: length });
            room -= length;
        } else {
            let piece = |start| vec![Piece { sequence, start, len: limits.tokens.min(length - start) }];
            steps.extend((0..length).step_by(limits.tokens).map(piece));
            room = limits.tokens.saturating_sub(length);
        }
    }
    steps
}
