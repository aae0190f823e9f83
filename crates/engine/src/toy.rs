//! A back end for tests whose "model" is a hash of all that a token can see through its page tables and its slot.
//!
//! Any page or slot that is wrong, stale or shared by mistake changes the tokens, and [`reply`] says what they
//! should be without a cache or a scheduler.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

use surefoot_core::{
    Backend, Bindings, Buffer, CacheInfo, CachePart, DeltaTables, DeviceInfo, DeviceKind, Error, ErrorKind,
    Format, Graph, GraphBuilder, HeadOrder, Index, Limits, NOT_FINITE, Norm, NormKind, Output, PAGE_TOKENS,
    Plan, Program, Projection, Result, SAMPLED, STEPS_IN_FLIGHT, StateInfo, Step, SwapLayout, Value,
    WeightInfo,
};

use crate::engine::Engine;

pub const VOCABULARY: usize = 50;

/// The token after this one is not finite. It is never drawn.
pub const SPOILS: u32 = 49;

/// The device fails at this token. It is never drawn.
pub const BREAKS: u32 = 48;

fn draw(seen: &[Vec<u32>], penalized: &[u32]) -> u32 {
    let mut hasher = DefaultHasher::new();
    (seen, penalized).hash(&mut hasher);
    (hasher.finish() % u64::from(BREAKS)) as u32
}

fn first_visible(window: Option<usize>, len: usize) -> usize {
    window.map_or(0, |window| len.saturating_sub(window))
}

/// Stands among the windows for a recurrent layer.
pub const RECURRENT: Option<usize> = Some(0);

/// The `len` tokens that must follow `prompt`.
pub fn reply(windows: &[Option<usize>], prompt: &[u32], len: usize, is_penalized: bool) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for _ in 0..len {
        let paged = windows.iter().filter(|&&window| window != RECURRENT);
        let mut seen: Vec<_> =
            paged.map(|&window| tokens[first_visible(window, tokens.len())..].to_vec()).collect();
        seen.extend(windows.contains(&RECURRENT).then(|| tokens.clone()));
        let mut penalized = if is_penalized { tokens.clone() } else { vec![] };
        penalized.sort_unstable();
        penalized.dedup();
        tokens.push(draw(&seen, &penalized));
    }
    tokens.split_off(prompt.len())
}

/// What the device was asked to do: each step, and how many were unfinished when it was started.
pub type Log = Arc<Mutex<Vec<(Step, usize)>>>;

/// An engine on the toy. If it `queues`, its steps are never ready until they are waited for.
pub fn engine(windows: &[Option<usize>], limits: Limits, queues: bool) -> (Engine, Log) {
    engine_on(Toy { queues, ..Toy::default() }, windows, limits)
}

pub fn engine_on(toy: Toy, windows: &[Option<usize>], limits: Limits) -> (Engine, Log) {
    let plan = plan(windows, limits);
    (Engine::compile(&toy, plan.clone(), weights(&plan)).unwrap(), toy.log)
}

pub fn weights(plan: &Plan) -> Vec<Buffer> {
    plan.graph().weights().iter().map(|_| Buffer::new(())).collect()
}

pub fn plan(windows: &[Option<usize>], limits: Limits) -> Plan {
    let mut builder = GraphBuilder::new();
    let embedding = builder.matrix("embedding", Format::F32, VOCABULARY, 1).unwrap();
    let mut value = builder.embed(embedding, Index::Token, 1.0).unwrap();
    for &window in windows {
        value = match window {
            RECURRENT => recurrent(&mut builder, value),
            _ => builder.attention([value; 3], 1, window, 1.0),
        }
        .unwrap();
    }
    let selected = builder.select(value).unwrap();
    let logits = builder.linear(selected, Projection { weight: embedding, bias: None }).unwrap();
    Plan::new(&builder.finish_sampling(logits).unwrap(), &[], limits).unwrap()
}

fn recurrent(builder: &mut GraphBuilder, value: Value) -> Result<Value> {
    let weight = builder.matrix("widening", Format::F32, 3, 1)?;
    let input = builder.linear(value, Projection { weight, bias: None })?;
    let (convolution, one) = (builder.table("convolution", 1, 3)?, builder.table("one", 1, 1)?);
    let tables = DeltaTables::new(
        convolution,
        one,
        one,
        Norm { kind: NormKind::Rms, gain: one, bias: None, epsilon: 1e-6 },
    );
    builder.delta_net(
        [input, value, value, value],
        StateInfo::new([1, 1], [1, 1], 1),
        tables,
        HeadOrder::Grouped,
    )
}

#[derive(Default)]
pub struct Toy {
    pub queues: bool,
    pub defers: bool,
    pub log: Log,
}

impl Backend for Toy {
    fn describe(&self) -> DeviceInfo {
        DeviceInfo {
            id: "toy".into(),
            name: "toy".into(),
            kind: DeviceKind::Software,
            kernels: "hash".into(),
        }
    }

    fn check(&self, _: &Graph) -> Result<()> {
        Ok(())
    }

    fn create_weight(&self, _: &WeightInfo) -> Result<Buffer> {
        Ok(Buffer::new(()))
    }

    fn upload(&self, _: &Buffer, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn create_cache(&self, _: &CacheInfo, _: usize) -> Result<Buffer> {
        Ok(Buffer::new(()))
    }

    fn create_state(&self, _: &StateInfo, _: usize) -> Result<Buffer> {
        Ok(Buffer::new(()))
    }

    fn compile(&self, plan: Plan, _: Bindings) -> Result<Box<dyn Program>> {
        let pools = plan.limits().pages.iter().map(|pages| vec![u32::MAX; pages * PAGE_TOKENS]).collect();
        let (queues, log) = (self.queues, Arc::clone(&self.log));
        let slots = vec![vec![u32::MAX]; plan.limits().state_slots];
        Ok(Box::new(ToyProgram {
            plan,
            pools,
            slots,
            sampled: vec![],
            outputs: VecDeque::new(),
            unsampled: None,
            queues,
            defers: self.defers,
            log,
        }))
    }
}

struct ToyProgram {
    plan: Plan,
    pools: Vec<Vec<u32>>,
    /// The state of each is every token that has gone into it.
    slots: Vec<Vec<u32>>,
    sampled: Vec<u32>,
    outputs: VecDeque<Output>,
    /// What each wanted row of a step has seen, unless its token spoils it.
    unsampled: Option<Vec<Option<Vec<Vec<u32>>>>>,
    queues: bool,
    defers: bool,
    log: Log,
}

impl Program for ToyProgram {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.plan.check(step)?;
        assert!(self.outputs.len() < STEPS_IN_FLIGHT && self.unsampled.is_none());
        self.log.lock().unwrap().push((step.clone(), self.outputs.len()));
        if step.tokens().contains(&BREAKS) {
            return Err(Error::new(ErrorKind::Device, "the toy failed", "it was told to", "Start again."));
        }
        let resolve = |&token: &u32| {
            if token & SAMPLED == 0 { token } else { self.sampled[(token & !SAMPLED) as usize] }
        };
        let tokens: Vec<u32> = step.tokens().iter().map(resolve).collect();
        let mut rows = vec![];
        // Last sequence first: none may rely on a page that another writes in the same step.
        for sequence in step.sequences().iter().rev() {
            let cell = |table: usize, position: usize| {
                step.page_table(sequence, table)[position / PAGE_TOKENS] as usize * PAGE_TOKENS
                    + position % PAGE_TOKENS
            };
            for (table, pool) in self.pools.iter_mut().enumerate() {
                sequence
                    .rows
                    .clone()
                    .for_each(|row| pool[cell(table, step.positions()[row] as usize)] = tokens[row]);
            }
            if let Some(slots) = sequence.slots {
                let before = if sequence.start == 0 { &[][..] } else { &self.slots[slots.read as usize] };
                assert_eq!(before.len(), sequence.start, "the slot has the state of another position");
                self.slots[slots.write as usize] = [before, &tokens[sequence.rows.clone()]].concat();
            }
            for wanted in step.wanted().iter().rev().filter(|wanted| sequence.rows.contains(&wanted.row)) {
                let len = step.positions()[wanted.row] as usize + 1;
                let seen = self.plan.graph().windows().iter().enumerate().map(|(table, &window)| {
                    (first_visible(window, len)..len)
                        .map(|position| self.pools[table][cell(table, position)])
                        .collect()
                });
                let state = sequence.slots.map(|slots| self.slots[slots.write as usize][..len].to_vec());
                rows.insert(0, Some(seen.chain(state).collect()).filter(|_| tokens[wanted.row] != SPOILS));
            }
        }
        self.unsampled = Some(rows);
        if step.is_deferred() { Ok(()) } else { self.sample(step) }
    }

    fn can_defer(&self) -> bool {
        self.defers
    }

    /// A token that the mask forbids gives way to the next that it allows.
    fn sample(&mut self, step: &Step) -> Result<()> {
        self.plan.check(step)?;
        let mut output = Output::default();
        for (seen, wanted) in self.unsampled.take().unwrap().into_iter().zip(step.wanted()) {
            let penalized =
                Vec::from_iter(step.penalties()[wanted.penalties.clone()].iter().map(|it| it.token));
            let mask = &step.masks()[wanted.mask.clone()];
            let allows = |token: &u32| mask.is_empty() || mask[*token as usize / 32] >> (token % 32) & 1 == 1;
            let token = seen.and_then(|seen| (draw(&seen, &penalized)..).map(|it| it % BREAKS).find(allows));
            output.tokens.push(token.unwrap_or(NOT_FINITE));
        }
        if step.reads_output() {
            output.values = output.tokens.iter().flat_map(|&token| [token as f32; VOCABULARY]).collect();
        }
        self.sampled.clone_from(&output.tokens);
        self.outputs.push_back(output);
        Ok(())
    }

    fn swap_layout(&self) -> Option<SwapLayout> {
        // A slot is its length, its tokens, and zeros.
        let slot = if self.slots.is_empty() { 0 } else { 4 * (1 + self.plan.limits().context) };
        Some(SwapLayout::new("toy", vec![4 * PAGE_TOKENS; self.pools.len()], slot))
    }

    fn save(&mut self, parts: &mut [(CachePart, &mut [u8])]) -> Result<()> {
        for (part, bytes) in parts {
            let values = match *part {
                CachePart::Page { table, page } => {
                    self.pools[table][page as usize * PAGE_TOKENS..][..PAGE_TOKENS].to_vec()
                }
                CachePart::Slot(slot) => {
                    [&[self.slots[slot as usize].len() as u32][..], &self.slots[slot as usize]].concat()
                }
            };
            bytes.fill(0);
            bytes.as_chunks_mut().0.iter_mut().zip(values).for_each(|(to, it)| *to = it.to_le_bytes());
        }
        Ok(())
    }

    fn restore(&mut self, parts: &[(CachePart, &[u8])]) -> Result<()> {
        for &(part, bytes) in parts {
            let values = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes));
            match part {
                CachePart::Page { table, page } => {
                    self.pools[table][page as usize * PAGE_TOKENS..][..PAGE_TOKENS].copy_from_slice(&values);
                }
                CachePart::Slot(slot) => {
                    self.slots[slot as usize] = values[1..][..values[0] as usize].to_vec()
                }
            }
        }
        Ok(())
    }

    fn is_ready(&mut self) -> Result<bool> {
        Ok(!self.queues)
    }

    fn wait(&mut self, output: &mut Output) -> Result<()> {
        *output = self.outputs.pop_front().unwrap();
        Ok(())
    }
}
