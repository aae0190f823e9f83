//! The plain scalar back end, which defines each op. It accepts no fusion and is slow.

mod arrays;
mod attention;
mod experts;
mod host;
mod indexer;
mod math;
mod recurrent;
mod sample;
#[cfg(not(target_family = "wasm"))]
mod streaming;
#[cfg(not(target_family = "wasm"))]
mod swap;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::{
    Ability, Attention, Backend, Bindings, Buffer, CacheInfo, DeltaNet, DeviceInfo, DeviceKind, Error,
    Experts, Expression, Format, Graph, InFlight, Index, Linear, Node, Op, Output, Plan, Program, Result,
    SAMPLED, STEPS_IN_FLIGHT, Sinks, StateInfo, Step, Value, WeightId, WeightInfo,
};
#[cfg(not(target_family = "wasm"))]
use crate::{CachePart, SwapLayout};
use arrays::Stored;
use attention::{Cache, Extras};
use host::{filled, lock};
pub(crate) use math::activate;
use recurrent::{Operands, State};

/// The reference back end.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

struct Weight {
    info: WeightInfo,
    /// Overlaid weights share them.
    bytes: Arc<Mutex<Vec<u8>>>,
    /// What a window shows.
    #[cfg_attr(target_family = "wasm", expect(dead_code))]
    source: Option<Arc<dyn crate::panels::Panels>>,
}

impl Weight {
    fn row(&self, row: usize) -> Result<Vec<f32>> {
        let (size, mut values) = (self.info.row_bytes(), vec![0.0; self.info.cols]);
        self.info.format.decode(&lock(&self.bytes)[row * size..][..size], &mut values)?;
        Ok(values)
    }
}

fn fused(op: &Op) -> Error {
    Error::internal(format!("the reference back end cannot run this {} op", op.name()), "it is fused")
}

impl Backend for Reference {
    fn describe(&self) -> DeviceInfo {
        let (id, name) = ("reference".to_owned(), "the scalar reference".to_owned());
        DeviceInfo { id, name, kind: DeviceKind::Cpu, kernels: "scalar".to_owned() }
    }

    fn arrays(&self) -> Option<&dyn crate::array::Arrays> {
        Some(self)
    }

    #[cfg(not(target_family = "wasm"))]
    fn streaming(&self) -> Option<&dyn crate::streaming::Streaming> {
        Some(self)
    }

    /// All but the last, which is for back ends that compute nothing themselves.
    fn abilities(&self) -> &[Ability] {
        &Ability::ALL[..Ability::ALL.len() - 1]
    }

    fn formats(&self) -> &[Format] {
        &Format::ALL
    }

    fn check(&self, graph: &Graph) -> Result<()> {
        let is_fused = |op: &&Op| match op {
            Op::Gated { .. } | Op::Mixture(_) => true,
            Op::Linear(l) => l.norm.is_some() || l.residual.is_some() || l.projections.len() > 1,
            Op::Attention(a) => {
                [a.query_transform, a.key_transform] != [Default::default(); 2] || a.value_norm.is_some()
            }
            _ => false,
        };
        graph.nodes().iter().map(|node| &node.op).find(is_fused).map_or(Ok(()), |op| Err(fused(op)))
    }

    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
        let bytes = Arc::new(Mutex::new(filled(info.bytes(), 0)?));
        Ok(Buffer::new(Weight { info: info.clone(), bytes, source: None }))
    }

    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
        let weight = weight.get::<Weight>()?;
        weight.info.piece_rows(first_row, bytes)?;
        lock(&weight.bytes)[first_row * weight.info.row_bytes()..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer> {
        Ok(Buffer::new(Mutex::new(Cache::new(*info, pages)?)))
    }

    fn create_state(&self, info: &StateInfo, slots: usize) -> Result<Buffer> {
        Ok(Buffer::new(Mutex::new(State::new(*info, slots)?)))
    }

    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        self.check(plan.graph())?;
        Ok(Box::new(Interpreter {
            weights: bindings.weights.iter().map(Buffer::get).collect::<Result<_>>()?,
            caches: bindings.caches.iter().map(Buffer::get).collect::<Result<_>>()?,
            states: bindings.states.iter().map(Buffer::get).collect::<Result<_>>()?,
            slots: vec![vec![]; plan.slots().len()],
            sampled: vec![0; plan.limits().outputs],
            outputs: Default::default(),
            in_flight: InFlight::default(),
            paused: None,
            plan,
        }))
    }
}

struct Interpreter {
    plan: Plan,
    weights: Vec<Arc<Weight>>,
    caches: Vec<Arc<Mutex<Cache>>>,
    states: Vec<Arc<Mutex<State>>>,
    slots: Vec<Vec<f32>>,
    sampled: Vec<u32>,
    outputs: [Output; STEPS_IN_FLIGHT],
    in_flight: InFlight,
    /// The leg before which a step waits.
    paused: Option<usize>,
}

impl Interpreter {
    fn values(&self, value: Value) -> &[f32] {
        &self.slots[self.plan.slot(value)]
    }

    fn rows(&self, value: Value) -> impl Iterator<Item = &[f32]> {
        self.values(value).chunks(self.plan.graph().shape(value).width)
    }

    fn row(&self, weight: WeightId, row: usize) -> Result<Vec<f32>> {
        self.weights[weight.index()].row(row)
    }

    fn token(&self, token: u32) -> usize {
        let id =
            if token & SAMPLED == 0 { token } else { self.sampled[(token & !SAMPLED) as usize] } as usize;
        if id < self.plan.graph().vocabulary() { id } else { 0 }
    }

    fn linear(&self, linear: &Linear) -> Result<Vec<f32>> {
        let projection = linear.projections[0];
        let width = self.plan.graph().weight(projection.weight).rows;
        let bias = projection.bias.map_or_else(|| Ok(vec![0.0; width]), |bias| self.row(bias, 0))?;
        let mut output = vec![0.0; self.rows(linear.input).count() * width];
        if output.is_empty() {
            return Ok(output);
        }
        for column in 0..width {
            let weights = self.row(projection.weight, column)?;
            for (row, input) in self.rows(linear.input).enumerate() {
                output[row * width + column] = math::dot(input, &weights) + bias[column];
            }
        }
        Ok(output)
    }

    fn experts(&self, op: &Experts) -> Result<Vec<f32>> {
        let widths = [op.stack.gate, op.stack.down].map(|matrix| self.plan.graph().weight(matrix).cols);
        let numbers = op.biases.map_or(op.choices, |it| it.choices);
        let rows: Vec<_> = self
            .rows(op.input)
            .zip(self.rows(op.choices))
            .zip(self.rows(numbers))
            .map(|((x, choices), numbers)| [x, choices, numbers])
            .collect();
        let mut sums = experts::mix(op, widths, &rows, |matrix, row| self.row(matrix, row))?;
        if let Some([results, scores]) = op.shared {
            experts::add_shared(&mut sums, self.values(results), self.values(scores));
        }
        Ok(sums)
    }

    fn delta_net(&self, op: &DeltaNet, step: &Step) -> Result<Vec<f32>> {
        let tables = op.tables;
        let operands = Operands {
            input: self.values(op.input),
            gate: self.values(op.gate),
            decay: self.values(op.decay),
            strength: self.values(op.strength),
            convolution: self.table(tables.convolution)?,
            decay_bias: self.row(tables.decay_bias, 0)?,
            decay_scale: self.row(tables.decay_scale, 0)?,
            gain: self.row(tables.norm.gain, 0)?,
        };
        Ok(lock(&self.states[op.state.index()]).run(step, op, &operands))
    }

    fn evaluate(&self, expression: &Expression, step: &Step, at @ [row, column]: [usize; 2]) -> f32 {
        let of = |operand| self.evaluate(operand, step, at);
        let read = |value, column| self.values(value)[row * self.plan.graph().shape(value).width + column];
        match expression {
            &Expression::Value(value) => read(value, column),
            &Expression::Columns(value, columns) => read(value, columns.source(column)),
            Expression::Table(table, columns) => {
                let bytes = lock(&self.weights[table.index()].bytes);
                f32::from_le_bytes(bytes.as_chunks().0[columns.source(column)])
            }
            Expression::Position => step.positions()[row] as f32,
            Expression::Constant(constant) => *constant,
            Expression::Add(operands) => of(&operands[0]) + of(&operands[1]),
            Expression::Multiply(operands) => of(&operands[0]) * of(&operands[1]),
            Expression::Min(operands) => of(&operands[0]).min(of(&operands[1])),
            Expression::Max(operands) => of(&operands[0]).max(of(&operands[1])),
            Expression::Activation(activation, operand) => activate(*activation, of(operand).into()) as f32,
            Expression::Function(function, operand) => math::apply(*function, of(operand).into()) as f32,
        }
    }

    /// The sums of each `run` of columns of `terms`, which give `output`.
    fn sum(&self, terms: &Expression, run: usize, output: Value, step: &Step) -> Vec<f32> {
        let width = self.plan.graph().shape(output).width;
        let sum = |at: usize| {
            let term =
                |within| f64::from(self.evaluate(terms, step, [at / width, at % width * run + within]));
            (0..run).map(term).sum::<f64>() as f32
        };
        (0..self.plan.len(output, step)).map(sum).collect()
    }

    fn table(&self, table: WeightId) -> Result<Vec<Vec<f32>>> {
        (0..self.plan.graph().weight(table).rows).map(|row| self.row(table, row)).collect()
    }

    fn attention(&self, op: &Attention, step: &Step) -> Result<Vec<f32>> {
        let extras = Extras {
            sinks: match op.sinks {
                Some(Sinks::Fixed(table)) => self.row(table, 0)?,
                Some(Sinks::Given(value)) => self.values(value).to_vec(),
                None => vec![],
            },
            bias: op
                .bias
                .map(|it| self.table(it.table).map(|table| (self.values(it.query), table)))
                .transpose()?,
            groups: op.selection.map_or(vec![], |it| self.rows(it.groups).collect()),
        };
        let mut cache = lock(&self.caches[op.cache.index()]);
        cache.write(step, self.values(op.key), self.values(op.value));
        let mut output = cache.attend(step, self.values(op.query), op, &extras);
        let gates = op.gate.map_or(&[][..], |gate| self.values(gate));
        output.iter_mut().zip(gates).for_each(|(x, &gate)| *x *= math::sigmoid(gate.into()) as f32);
        Ok(output)
    }

    fn compute(&self, op: &Op, written: Value, step: &Step) -> Result<Vec<f32>> {
        let pairwise = |a, b, f: fn(f32, f32) -> f32| {
            self.values(a).iter().zip(self.values(b)).map(|(&a, &b)| f(a, b)).collect::<Vec<_>>()
        };
        let mut output = vec![];
        match *op {
            Op::Embed { weight, index, scale } => {
                for (at, &token) in step.tokens().iter().enumerate() {
                    let row = match index {
                        Index::Token => self.token(token),
                        Index::Position => step.positions()[at] as usize,
                        Index::Segment => step.segments()[at] as usize,
                    };
                    output.extend(self.row(weight, row)?.iter().map(|value| value * scale));
                }
            }
            Op::Norm { input, norm } => {
                let gain = self.row(norm.gain, 0)?;
                let bias = norm.bias.map_or_else(|| Ok(vec![0.0; gain.len()]), |bias| self.row(bias, 0))?;
                output = self.values(input).to_vec();
                output.chunks_mut(gain.len()).for_each(|run| math::norm(run, &norm, &gain, &bias));
            }
            Op::Linear(ref linear) => output = self.linear(linear)?,
            Op::Rope { input, rope } => {
                output = self.values(input).to_vec();
                let width = self.plan.graph().shape(input).width;
                for (at, row) in output.chunks_mut(width).enumerate() {
                    let angles = self.row(rope.table, step.rope_position(at))?;
                    row.chunks_mut(rope.head_dim).for_each(|head| math::rope(head, &angles, rope.pairing));
                }
            }
            Op::Rotate { input, angles, head_dim, rotary_dim, pairing } => {
                output = self.values(input).to_vec();
                for (row, angles) in
                    output.chunks_mut(self.plan.graph().shape(input).width).zip(self.rows(angles))
                {
                    for (head, set) in row.chunks_mut(head_dim).zip(angles.chunks(rotary_dim).cycle()) {
                        math::rope(head, set, pairing);
                    }
                }
            }
            Op::Attention(ref op) => output = self.attention(op, step)?,
            Op::Indexer(ref op) => {
                let cache = &mut lock(&self.caches[op.cache.index()]);
                output = indexer::choose(cache, step, op, [op.query, op.key].map(|it| self.values(it)));
            }
            Op::Convolution(ref op) => {
                let dynamic = op.dynamic.map_or(vec![], |it| self.rows(it).collect());
                let (input, weights) = (self.values(op.input), self.table(op.weights)?);
                output = lock(&self.states[op.state.index()]).convolve(step, op, input, &weights, &dynamic);
            }
            Op::FullAttention(ref op) => {
                let bias = op.bias.map_or(Ok(vec![]), |table| self.table(table))?;
                output = attention::attend_fully(
                    step,
                    [op.query, op.key, op.value].map(|x| self.values(x)),
                    op,
                    &bias,
                );
            }
            Op::Activation { input, activation } => {
                output.extend(self.values(input).iter().map(|&x| activate(activation, x.into()) as f32));
            }
            Op::Add(a, b) => output = pairwise(a, b, |a, b| a + b),
            Op::Multiply(a, b) => output = pairwise(a, b, |a, b| a * b),
            Op::Map(ref expression) => output = self.sum(expression, 1, written, step),
            Op::Sum { ref terms, run } => output = self.sum(terms, run, written, step),
            Op::Select(input) => {
                let rows: Vec<_> = self.rows(input).collect();
                output.extend(step.wanted().iter().flat_map(|wanted| rows[wanted.row]));
            }
            Op::Pool { input, pooling } => {
                let rows: Vec<_> = self.rows(input).collect();
                for pooled in step.wanted().iter().map(|wanted| &rows[step.pooled_rows(wanted)]) {
                    let column = |at: usize| math::pool(pooling, pooled.iter().map(|row| row[at]));
                    output.extend((0..self.plan.graph().shape(input).width).map(column));
                }
            }
            Op::Route { scores, routing } => {
                let row = |table: Option<WeightId>| table.map_or(Ok(vec![]), |table| self.row(table, 0));
                let (bias, factors) = (row(routing.sigmoid.and_then(|it| it.bias))?, row(routing.factors)?);
                output
                    .extend(self.rows(scores).flat_map(|it| experts::route(it, routing, [&bias, &factors])));
            }
            Op::Experts(ref op) => output = self.experts(op)?,
            Op::DeltaNet(ref op) => output = self.delta_net(op, step)?,
            Op::Input
            | Op::Gated { .. }
            | Op::Mixture(_)
            | Op::Sample(_)
            | Op::Exchange(_)
            | Op::Lookup(_) => {
                return Err(fused(op));
            }
        }
        Ok(output)
    }

    fn run_leg(&mut self, step: &Step, number: usize) -> Result<()> {
        let (place, leg) = (self.in_flight.vacant()?, self.plan.leg(number));
        let mut output = Output::default();
        for Node { op, outputs } in &self.plan.graph().nodes()[leg.nodes] {
            if let Op::Sample(logits) = *op {
                let rows = self.rows(logits).zip(step.wanted());
                output.tokens = rows.map(|(logits, wanted)| sample::sample(logits, wanted, step)).collect();
                self.sampled[..output.tokens.len()].copy_from_slice(&output.tokens);
            } else if *op != Op::Input {
                self.slots[self.plan.slot(outputs[0])] = self.compute(op, outputs[0], step)?;
            }
        }
        if leg.sent.is_some() {
            self.paused = Some(number + 1);
            return Ok(());
        }
        if let Some(value) = self.plan.read_back(step) {
            output.values = self.values(value).to_vec();
        }
        self.outputs[place] = output;
        self.in_flight.start();
        Ok(())
    }
}

impl Program for Interpreter {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.plan.check(step)?;
        self.run_leg(step, 0)
    }

    #[cfg(not(target_family = "wasm"))]
    fn sent(&mut self, _: &Step, values: &mut [Vec<f32>]) -> Result<()> {
        for (list, &value) in values.iter_mut().zip(self.plan.sent_before(self.paused)?) {
            *list = self.values(value).to_vec();
        }
        Ok(())
    }

    #[cfg(not(target_family = "wasm"))]
    fn resume(&mut self, step: &Step, received: &[&[f32]]) -> Result<()> {
        let number = self.plan.check_resumed(&mut self.paused, step, received)?;
        for (&value, numbers) in self.plan.leg(number).received.iter().zip(received) {
            self.slots[self.plan.slot(value)] = numbers.to_vec();
        }
        self.run_leg(step, number)
    }

    #[cfg(not(target_family = "wasm"))]
    fn copy_rows(&mut self, copies: &[crate::streaming::RowCopy<'_>]) -> Result<()> {
        streaming::copy(copies)
    }

    fn is_ready(&mut self) -> Result<bool> {
        self.in_flight.oldest().map(|_| true)
    }

    fn wait(&mut self, output: &mut Output) -> Result<()> {
        *output = std::mem::take(&mut self.outputs[self.in_flight.finish()?]);
        Ok(())
    }

    #[cfg(not(target_family = "wasm"))]
    fn swap_layout(&self) -> Option<SwapLayout> {
        Some(self.layout())
    }

    #[cfg(not(target_family = "wasm"))]
    fn save(&mut self, parts: &mut [(CachePart, &mut [u8])]) -> Result<()> {
        self.exchange(crate::swap::targets(parts))
    }

    #[cfg(not(target_family = "wasm"))]
    fn restore(&mut self, parts: &[(CachePart, &[u8])]) -> Result<()> {
        self.exchange(parts.to_vec())
    }

    fn set_input(&mut self, array: &Buffer, values: Range<usize>) -> Result<()> {
        let values =
            bytemuck::pod_collect_to_vec(&lock(&array.get::<Stored>()?.0)[4 * values.start..4 * values.end]);
        self.slots[self.plan.slot(self.plan.input()?)] = values;
        Ok(())
    }

    fn copy_output(&mut self, values: Range<usize>, array: &Buffer, first: usize) -> Result<()> {
        let bytes = bytemuck::cast_slice(&self.values(self.plan.graph().output())[values]);
        lock(&array.get::<Stored>()?.0)[4 * first..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}
