//! A graph made ready for one back end: fused, with its memory laid out and its steps bounded.

use crate::passes::{self, Slots};
use crate::{
    Backend, Bindings, Error, ErrorKind, Fusion, Graph, NO_PAGE, PAGE_TOKENS, Program, Result, Rows, SAMPLED,
    Sequence, Step, Value, Wanted,
};

/// The largest step that a program must take.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in a step.
    pub tokens: usize,
    /// Sequences in a step.
    pub sequences: usize,
    /// Wanted rows in a step.
    pub outputs: usize,
    /// Positions in a sequence.
    pub context: usize,
    /// Pages in each cache, for each of [`Graph::windows`].
    pub pages: Vec<usize>,
}

/// Bytes of device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// Matrices and tables.
    pub weights: u64,
    /// Every page of every cache.
    pub cache: u64,
    /// Activations, and the kernels' workspace.
    pub scratch: u64,
}

impl Footprint {
    /// The three together.
    pub fn total(&self) -> u64 {
        self.weights.saturating_add(self.cache).saturating_add(self.scratch)
    }
}

/// What a back end compiles.
#[derive(Clone, Debug)]
pub struct Plan {
    graph: Graph,
    limits: Limits,
    slots: Slots,
    /// What fills each of the last tables of the graph, which rewriting added.
    constants: Vec<f32>,
    rewritten: Vec<String>,
    profiled: bool,
}

fn require(holds: bool, why: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::internal("cannot run a step", why)) }
}

impl Graph {
    /// Refuses it, by name, if `backend` cannot run it.
    pub fn check_on(&self, backend: &dyn Backend) -> Result<()> {
        backend.check(&passes::rewrite(self, backend).map_err(|lack| passes::refusal(backend, lack))?.graph)
    }
}

impl Plan {
    /// Rewrites or refuses what `backend` does not declare, applies its fusions, and lays out the memory.
    pub fn for_backend(graph: &Graph, backend: &dyn Backend, limits: Limits) -> Result<Self> {
        Self::rewriting(graph, backend, backend.fusions(), limits)
    }

    pub(crate) fn rewriting(
        graph: &Graph,
        backend: &dyn Backend,
        fusions: &[Fusion],
        limits: Limits,
    ) -> Result<Self> {
        let done = passes::rewrite(graph, backend).map_err(|lack| passes::refusal(backend, lack))?;
        Ok(Self {
            constants: done.constants,
            rewritten: done.replaced,
            ..Self::new(&done.graph, fusions, limits)?
        })
    }

    /// Compiles it on the back end that it was made for. `bindings` has the weights of the graph that it was
    /// made from; the tables that rewriting added are made here.
    pub fn compile(self, backend: &dyn Backend, mut bindings: Bindings) -> Result<Box<dyn Program>> {
        let (given, added) = self.graph.weights().split_at(self.graph.weights().len() - self.constants.len());
        if bindings.weights.len() != given.len() {
            return Err(Error::internal("cannot compile a plan", "its buffers do not match its graph"));
        }
        for (info, &constant) in added.iter().zip(&self.constants) {
            let table = backend.create_weight(info)?;
            backend.upload(&table, 0, bytemuck::cast_slice(&vec![constant; info.cols]))?;
            bindings.weights.push(table);
        }
        backend.compile(self, bindings)
    }

    /// The ops that were rewritten into simpler ones, in words.
    pub fn rewritten(&self) -> &[String] {
        &self.rewritten
    }

    /// Applies `fusions` and lays out the memory, with no rewriting.
    pub fn new(graph: &Graph, fusions: &[Fusion], limits: Limits) -> Result<Self> {
        let counts = [limits.tokens, limits.sequences, limits.outputs, limits.context];
        if counts.iter().chain(&limits.pages).any(|&count| count == 0 || count >= SAMPLED as usize)
            || limits.pages.len() != graph.windows().len()
            || limits.context > graph.positions()
        {
            return Err(Error::internal("cannot plan a graph", format!("{limits:?} does not suit it")));
        }
        let graph = passes::fuse(graph, fusions);
        let slots = passes::assign_slots(&graph, &limits);
        Ok(Self { graph, limits, slots, constants: vec![], rewritten: vec![], profiled: false })
    }

    /// Asks for each launch to be timed, which may slow the step down.
    pub fn with_profile(self, profiled: bool) -> Self {
        Self { profiled, ..self }
    }

    /// Whether [`Output::dispatches`](crate::Output::dispatches) must be filled.
    pub fn is_profiled(&self) -> bool {
        self.profiled
    }

    /// The fused graph.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The bounds of a step.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The length of each activation buffer, in F32 values.
    pub fn slots(&self) -> &[usize] {
        &self.slots.lengths
    }

    /// The buffer at whose start `value` lies, rows end to end. No output of a node shares one with
    /// another of its outputs or inputs, and the graph's output lasts to the end of the step.
    pub fn slot(&self, value: Value) -> usize {
        self.slots.of_value[value.0]
    }

    /// The value that [`Op::Input`](crate::Op::Input) writes.
    pub fn input(&self) -> Result<Value> {
        let input = self.graph.nodes().first().filter(|node| node.op == crate::Op::Input);
        input
            .map(|node| node.outputs[0])
            .ok_or_else(|| Error::internal("cannot set an input", "there is none"))
    }

    /// The height of `value` in `step`. A node whose values have no rows is skipped.
    pub fn rows(&self, value: Value, step: &Step) -> usize {
        match self.graph.shape(value).rows {
            Rows::Tokens => step.tokens().len(),
            Rows::Outputs => step.wanted().len(),
        }
    }

    /// The memory that it takes with no padding and no workspace.
    pub fn footprint(&self) -> Footprint {
        let caches = self.graph.caches().iter();
        Footprint {
            weights: self.graph.weights().iter().map(|weight| weight.bytes()).fold(0, u64::saturating_add),
            cache: caches
                .map(|cache| cache.page_bytes().saturating_mul(self.limits.pages[cache.table] as u64))
                .fold(0, u64::saturating_add),
            scratch: self.slots().iter().map(|&length| 4 * length as u64).sum(),
        }
    }

    /// Refuses a step that is past the limits or points outside a buffer. Kernels rely on this.
    pub fn check(&self, step: &Step) -> Result<()> {
        let Limits { tokens, sequences, outputs, .. } = self.limits;
        require((1..=tokens).contains(&step.tokens().len()), "it has no tokens, or too many")?;
        require(step.sequences().len() <= sequences, "it has too many sequences")?;
        require(step.wanted().len() <= outputs, "it wants too many rows")?;
        require(step.wanted().is_sorted_by(|a, b| a.row < b.row), "its wanted rows are out of order")?;
        let known = |&segment: &u32| (segment as usize) < self.graph.segments();
        require(step.segments().iter().all(known), "a token has a type that the graph does not have")?;
        let whole = step.sequences().iter().all(|sequence| sequence.start == 0);
        require(whole || !self.graph.looks_ahead(), "an encoder's sequence is not whole")?;
        step.tokens().iter().try_for_each(|&token| self.check_token(token))?;
        step.sequences().iter().try_for_each(|sequence| self.check_sequence(step, sequence))?;
        step.wanted().iter().try_for_each(|wanted| self.check_wanted(step, wanted))
    }

    fn check_token(&self, token: u32) -> Result<()> {
        let vocabulary = self.graph.vocabulary();
        if token & SAMPLED != 0 {
            let known = self.graph.samples() && ((token & !SAMPLED) as usize) < self.limits.outputs;
            return require(known, "it refers to a token that was not sampled");
        }
        if (token as usize) < vocabulary {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Input,
            format!("cannot embed token {token}"),
            format!("this model's ids are below {vocabulary}"),
            "Use the ids of this model's own tokenizer.",
        ))
    }

    fn check_sequence(&self, step: &Step, sequence: &Sequence) -> Result<()> {
        require(!sequence.rows.is_empty(), "a sequence has no tokens")?;
        require(sequence.end() <= self.limits.context, "a sequence runs past the context")?;
        let is_known = sequence.adapter.is_none_or(|adapter| (adapter as usize) < self.graph.adapters());
        require(is_known, "a sequence names an adapter that the graph does not have")?;
        require(sequence.has_tables(self.limits.pages.len()), "a page table is missing or too short")?;
        for (table, (window, &pages)) in self.graph.windows().iter().zip(&self.limits.pages).enumerate() {
            let first_seen = window.map_or(0, |window| (sequence.start + 1).saturating_sub(window));
            let (behind, seen) = step.page_table(sequence, table).split_at(first_seen / PAGE_TOKENS);
            let exists = |&page: &u32| (page as usize) < pages;
            let valid = seen.iter().all(exists) && behind.iter().all(|page| *page == NO_PAGE || exists(page));
            require(valid, "a page table names a page that does not exist")?;
        }
        Ok(())
    }

    fn check_wanted(&self, step: &Step, wanted: &Wanted) -> Result<()> {
        let width = self.graph.shape(self.graph.output()).width;
        let (penalties, mask) =
            (&step.penalties()[wanted.penalties.clone()], &step.masks()[wanted.mask.clone()]);
        require(wanted.row < step.tokens().len(), "it wants a row that it does not have")?;
        require(wanted.sampling.out_of_range().is_none(), "a sampling setting is out of range")?;
        require(
            penalties.is_sorted_by(|a, b| a.token < b.token)
                && penalties
                    .iter()
                    .all(|penalty| (penalty.token as usize) < width && penalty.subtract.is_finite()),
            "its penalties are out of order or out of range",
        )?;
        let allows_one = || (0..width).any(|id| mask[id / 32] >> (id % 32) & 1 == 1);
        require(
            mask.is_empty() || mask.len() == width.div_ceil(32) && allows_one(),
            "a mask is empty or misfits",
        )
    }
}
