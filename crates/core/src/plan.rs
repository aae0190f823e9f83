//! A graph made ready for one back end: fused, with its memory laid out and its steps bounded.

use std::ops::Range;

use crate::passes::{self, Slots};
use crate::{
    Error, ErrorKind, FileTable, Fusion, Graph, Limits, NO_PAGE, Op, PAGE_TOKENS, Result, Rows, SAMPLED,
    Sequence, Step, Value, Wanted,
};

/// Bytes of device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// Matrices and tables.
    pub weights: u64,
    /// Every page of every cache, and every slot of every recurrent state.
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

/// The nodes that a program runs without a pause. A graph with no [`Op::Exchange`] has one leg.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leg<'a> {
    /// What the exchange before it writes.
    pub received: &'a [Value],
    /// Its nodes in the plan's graph, without either exchange.
    pub nodes: Range<usize>,
    /// What the exchange after it reads; `None` for the last leg.
    pub sent: Option<&'a [Value]>,
}

/// What a back end compiles.
#[derive(Clone, Debug)]
pub struct Plan {
    graph: Graph,
    limits: Limits,
    slots: Slots,
    /// What fills each of the last tables of the graph, which rewriting added.
    pub(crate) constants: Vec<f32>,
    pub(crate) rewritten: Vec<String>,
    /// The tables whose rows its first exchange receives.
    pub(crate) tables: Vec<FileTable>,
    /// Whether its back end, if it was made for one, has [`Ability::RopeOffset`](crate::Ability).
    pub(crate) takes_rope_offsets: bool,
    profiled: bool,
    /// The nodes that are exchanges.
    exchanges: Vec<usize>,
    lasting_nodes: usize,
    staging: u64,
}

fn require(holds: bool, why: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::internal("cannot run a step", why)) }
}

impl Plan {
    /// The ops that were rewritten into simpler ones, in words.
    pub fn rewritten(&self) -> &[String] {
        &self.rewritten
    }

    /// Applies `fusions` and lays out the memory, with no rewriting.
    pub fn new(graph: &Graph, fusions: &[Fusion], limits: Limits) -> Result<Self> {
        let counts = [limits.tokens, limits.sequences, limits.outputs, limits.context];
        if counts.iter().chain(&limits.pages).any(|&count| count == 0 || count >= SAMPLED as usize)
            || limits.pages.len() != graph.windows().len()
            || !graph.states().is_empty() && !(1..SAMPLED as usize).contains(&limits.state_slots)
            || limits.context > graph.positions()
        {
            return Err(Error::internal("cannot plan a graph", format!("{limits:?} does not suit it")));
        }
        let graph = passes::fuse(graph, fusions);
        let slots = passes::assign_slots(&graph, &limits);
        let exchanges =
            (0..graph.nodes.len()).filter(|&at| matches!(graph.nodes[at].op, Op::Exchange(_))).collect();
        let (constants, rewritten, tables) = Default::default();
        Ok(Self {
            lasting_nodes: graph.lasting_nodes(),
            graph,
            limits,
            slots,
            constants,
            rewritten,
            tables,
            takes_rope_offsets: true,
            profiled: false,
            exchanges,
            staging: 0,
        })
    }

    /// Asks for each launch to be timed, which may slow the step down.
    pub fn with_profile(self, profiled: bool) -> Self {
        Self { profiled, ..self }
    }

    /// Whether [`Output::dispatches`](crate::Output::dispatches) must be filled.
    pub fn is_profiled(&self) -> bool {
        self.profiled
    }

    /// Gives [`Program::copy_rows`](crate::Program::copy_rows) so much of the device's memory for rows on their way.
    #[doc(hidden)]
    pub fn with_staging(self, staging: u64) -> Self {
        Self { staging, ..self }
    }

    /// See [`Plan::with_staging`]. It is 0 if no rows will be copied. A back end counts what it takes as scratch.
    #[doc(hidden)]
    pub fn staging(&self) -> u64 {
        self.staging
    }

    /// How many legs a step has.
    pub fn legs(&self) -> usize {
        self.exchanges.len() + 1
    }

    /// One of the [legs](Plan::legs).
    pub fn leg(&self, number: usize) -> Leg<'_> {
        let (nodes, before) = (self.graph.nodes(), number.checked_sub(1).map(|it| self.exchanges[it]));
        let end = self.exchanges.get(number).copied().unwrap_or(nodes.len());
        Leg {
            received: before.map_or(&[], |at| &nodes[at].outputs),
            nodes: before.map_or(0, |at| at + 1)..end,
            sent: nodes
                .get(end)
                .and_then(|node| if let Op::Exchange(sent) = &node.op { Some(&**sent) } else { None }),
        }
    }

    /// Those of a leg's nodes that matter in a step with so many `outputs`. A back end may skip the others.
    pub fn due_nodes(&self, leg: usize, outputs: usize) -> Range<usize> {
        let Range { start, end } = self.leg(leg).nodes;
        start..if outputs == 0 { end.min(self.lasting_nodes) } else { end }
    }

    /// Whether the sampling of its steps is a last node that could be [deferred](Step::defer).
    #[doc(hidden)]
    pub fn samples_apart(&self) -> bool {
        self.graph.samples() && self.legs() == 1 && !self.profiled && cfg!(not(target_family = "wasm"))
    }

    /// The value whose rows `step` gets in [`Output::values`](crate::Output::values).
    #[doc(hidden)]
    pub fn read_back(&self, step: &Step) -> Option<Value> {
        if step.reads_output() {
            Some(self.graph.output())
        } else {
            self.graph.hidden().filter(|_| step.reads_hidden())
        }
    }

    /// How many numbers `value` has in `step`.
    pub fn len(&self, value: Value, step: &Step) -> usize {
        self.rows(value, step) * self.graph.shape(value).width
    }

    /// What the exchange sends that comes before the leg at which a program is `paused`.
    pub fn sent_before(&self, paused: Option<usize>) -> Result<&[Value]> {
        let sent = paused.and_then(|number| self.leg(number - 1).sent);
        sent.ok_or_else(|| Error::internal("cannot read what a step sends", "none is paused"))
    }

    /// Takes the leg before which a program is `paused`, and refuses values that are not what that leg receives.
    pub fn check_resumed(
        &self,
        paused: &mut Option<usize>,
        step: &Step,
        received: &[&[f32]],
    ) -> Result<usize> {
        let number =
            paused.take().ok_or_else(|| Error::internal("cannot resume a step", "none is paused"))?;
        let lengths = self.leg(number).received.iter().map(|&value| self.len(value, step));
        require(lengths.eq(received.iter().map(|values| values.len())), "it receives the wrong values")?;
        Ok(number)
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
        let input = self.graph.nodes().first().filter(|node| node.op == Op::Input);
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
        let (caches, states) = (self.graph.caches().iter(), self.graph.states().iter());
        Footprint {
            weights: self.graph.weights().iter().map(|weight| weight.bytes()).fold(0, u64::saturating_add),
            cache: caches
                .map(|cache| cache.page_bytes().saturating_mul(self.limits.pages[cache.table] as u64))
                .chain(states.map(|state| state.slot_bytes().saturating_mul(self.limits.state_slots as u64)))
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
        require(!step.is_deferred() || self.samples_apart(), "its sampling cannot be deferred")?;
        let known = |&segment: &u32| (segment as usize) < self.graph.segments();
        require(step.segments().iter().all(known), "a token has a type that the graph does not have")?;
        let whole = step.sequences().iter().all(|sequence| sequence.start == 0);
        require(whole || !self.graph.looks_ahead(), "an encoder's sequence is not whole")?;
        step.tokens().iter().try_for_each(|&token| self.check_token(token))?;
        step.sequences().iter().try_for_each(|sequence| self.check_sequence(step, sequence))?;
        step.sequences().iter().try_for_each(|sequence| self.check_slots(step, sequence))?;
        step.wanted().iter().try_for_each(|wanted| self.check_wanted(step, wanted))
    }

    fn check_slots(&self, step: &Step, sequence: &Sequence) -> Result<()> {
        require(
            sequence.slots.is_none() == self.graph.states().is_empty(),
            "its slots do not suit the graph",
        )?;
        let Some(own) = sequence.slots else { return Ok(()) };
        require((own.read.max(own.write) as usize) < self.limits.state_slots, "a slot does not exist")?;
        let uses = |other: &&Sequence| {
            other.slots.is_some_and(|it| it.write == own.write || it.read == own.write && other.start > 0)
        };
        require(
            step.sequences().iter().filter(uses).count() == 1,
            "a sequence writes a slot that another uses",
        )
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
        require(sequence.rope_offset <= sequence.start, "a rope offset is past its sequence's start")?;
        require(sequence.rope_offset == 0 || self.takes_rope_offsets, "its back end takes no rope offset")?;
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
