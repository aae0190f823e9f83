//! Walks a decoder's steps: forward to the loss, and back to the trained weights.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Instant;

use surefoot_core::array::Array;
use surefoot_core::training::{
    Attended, Gate, Matrix, Normalization, Precision, Prediction, Projection, Rules, SelfAttention,
};
use surefoot_core::{Attention, Buffer, Index, Norm, Rope, Value, WeightId};

use crate::batches::Pack;
use crate::composed::Composed;
use crate::frozen::Frozen;
use crate::rows::{self, matrix};
use crate::schedule::{Schedule, Sizes};
use crate::steps::{Step, Work};
use crate::{DType, Result, Tensor};

/// A frozen model with places for trained weights.
pub(crate) struct Network {
    pub schedule: Schedule,
    pub sizes: Sizes,
    pub frozen: Frozen,
}

impl Network {
    /// The mean loss over `packs`, and its gradient if that is wanted. `values` holds the trained matrices
    /// end to end, and so does the gradient. `go_on` is asked before each step, and may stop the work.
    pub fn evaluate(
        &self,
        values: &Tensor,
        packs: &[Pack],
        wants_gradient: bool,
        go_on: &dyn Fn() -> Result<()>,
    ) -> Result<(f64, Option<Tensor>)> {
        let (mut trained, mut first) = (vec![], 0);
        for info in self.schedule.trained() {
            trained.push(values.narrow(0, first, info.rows * info.cols)?.reshape(&[info.rows, info.cols])?);
            first += info.rows * info.cols;
        }
        let composed = Composed { device: values.device(), block_values: self.sizes.block_values };
        let rules = self.frozen.rules().unwrap_or(&composed);
        let count = packs.iter().map(|pack| pack.targets.len()).sum::<usize>() as f64;
        let (mut losses, mut sums) = (vec![], vec![None; trained.len()]);
        for pack in packs {
            let (values, notes, gradients, angles) = Default::default();
            let (sequences, trained, sums) = (rules.lay_out(&pack.sequences)?, &trained, &mut sums);
            let mut pass = Pass {
                network: self,
                rules,
                pack,
                sequences,
                trained,
                values,
                notes,
                gradients,
                angles,
                sums,
            };
            losses.push(pass.run(wants_gradient, go_on)?);
        }
        let flat = sums.iter().flatten().map(|sum| sum.reshape(&[sum.len()]));
        let gradient = wants_gradient.then(|| rows::stacked(&flat.collect::<Result<Vec<_>>>()?)?.div(count));
        // Reading waits for the device, so it comes last.
        let loss: f64 = rows::stacked(&losses)?.to_vec::<f64>()?.iter().sum();
        Ok((loss / count, gradient.transpose()?))
    }
}

struct Pass<'a> {
    network: &'a Network,
    rules: &'a dyn Rules,
    pack: &'a Pack,
    sequences: Buffer,
    trained: &'a [Tensor],
    /// One that is missing is computed when it is asked for.
    values: HashMap<Value, Matrix>,
    /// By a step's output, what else it made for its derivative.
    notes: HashMap<Value, Array>,
    gradients: HashMap<Value, Matrix>,
    /// Of each rotary table, the row for each token.
    angles: HashMap<WeightId, Array>,
    /// The gradient of each trained matrix so far.
    sums: &'a mut [Option<Tensor>],
}

impl Pass<'_> {
    /// The loss of each target.
    fn run(&mut self, wants_gradient: bool, go_on: &dyn Fn() -> Result<()>) -> Result<Tensor> {
        let Network { schedule, sizes, frozen } = self.network;
        let kept = schedule.kept(sizes.recomputes, frozen.mixed_precision().is_some());
        // The look-up waits for the device, which is still idle here.
        let wanted = frozen.rows(schedule.head.0, &self.pack.targets)?;
        for (at, step) in schedule.steps.iter().enumerate() {
            go_on()?;
            self.timed([step.work.name(), "forward"], step.output, |it| it.value(step.output))?;
            for input in step.work.inputs().into_iter().filter(|input| schedule.lives[input].1 == at) {
                match kept.get(&input).filter(|_| wants_gradient) {
                    None => drop(self.values.remove(&input)),
                    Some(Precision::Full) => {}
                    Some(&precision) => drop(self.operand(input, precision)?),
                }
            }
            if sizes.recomputes || !wants_gradient {
                self.notes.clear();
            }
        }
        let losses = self.timed(["loss", "of"], schedule.head.1, |it| it.predict(wanted, wants_gradient))?;
        for step in schedule.steps.iter().rev().filter(|_| wants_gradient) {
            go_on()?;
            if let Some(gradient) = self.gradients.remove(&step.output) {
                self.timed([step.work.name(), "back"], step.output, |it| it.back(step, gradient))?;
            }
            self.values.remove(&step.output);
            self.notes.remove(&step.output);
        }
        Ok(losses)
    }

    /// Under `PROFILE=1`, logs how long `work` took. That includes any tensor ops, which log themselves too.
    fn timed<T>(
        &mut self,
        [name, way]: [&str; 2],
        value: Value,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (schedule, device) = (&self.network.schedule, self.network.frozen.device());
        let start = device.is_profiled().then(Instant::now);
        let result = work(self)?;
        if let Some(start) = start {
            device.synchronize()?;
            let (width, micros) = (schedule.graph.shape(value).width, start.elapsed().as_secs_f64() * 1e6);
            tracing::info!(target: "surefoot::profile", "{name} {way} [{width}] on {}, {micros:.1} µs", device.id());
        }
        Ok(result)
    }

    fn predict(&mut self, wanted: Tensor, wants_gradient: bool) -> Result<Tensor> {
        let Network { schedule: Schedule { graph, head: (weight, hidden), .. }, sizes, frozen } =
            self.network;
        let (info, targets) = (graph.weight(*weight), &self.pack.targets);
        let rows = 1 << (sizes.slab_values / targets.len().max(info.cols)).max(16).ilog2();
        let slabs: Vec<_> =
            (0..info.rows).step_by(rows).map(|first| first..info.rows.min(first + rows)).collect();
        let (input, slab) = (self.operand(*hidden, Precision::Half)?, |rows| frozen.slab(*weight, rows));
        let prediction =
            Prediction { hidden: &input, targets, wanted: wanted.array(), slabs: &slabs, slab: &slab };
        let (losses, gradient) = self.rules.loss(&prediction, wants_gradient)?;
        self.gradients.extend(gradient.map(|gradient| (*hidden, gradient.into())));
        Ok(self.tensor(losses))
    }

    fn tensor(&self, array: Array) -> Tensor {
        Tensor::new(array, self.network.frozen.device())
    }

    /// In F32.
    fn widened(&self, Matrix { values, scales, .. }: Matrix) -> Result<Tensor> {
        let values = self.tensor(values).cast(DType::F32)?;
        scales.map_or(Ok(values.clone()), |scales| values.mul(&self.tensor(scales)))
    }

    fn value(&mut self, value: Value) -> Result<Matrix> {
        if !self.values.contains_key(&value) {
            let schedule = &self.network.schedule;
            let made = self.compute(&schedule.steps[schedule.lives[&value].0])?;
            self.values.insert(value, made);
        }
        Ok(self.values[&value].clone())
    }

    fn in_f32(&mut self, value: Value) -> Result<Tensor> {
        self.value(value).and_then(|value| self.widened(value))
    }

    /// Makes a value compact for good.
    fn operand(&mut self, value: Value, precision: Precision) -> Result<Matrix> {
        let compact = self.rules.compact(&self.value(value)?, precision)?;
        self.values.insert(value, compact.clone());
        Ok(compact)
    }

    fn normalization(&mut self, input: Value, norm: Norm) -> Result<Normalization> {
        let (input, Norm { kind, gain, bias, epsilon }) = (self.value(input)?, norm);
        let table = |id| self.network.frozen.table(id);
        Ok(Normalization { input, kind, gain: table(gain)?, bias: bias.map(table).transpose()?, epsilon })
    }

    fn rope(&mut self, x: &Matrix, rope: Rope, backward: bool) -> Result<Matrix> {
        let table = self.tensor(self.network.frozen.table(rope.table)?);
        let angles = match self.angles.entry(rope.table) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let positions = self.pack.sequences.iter().map(|sequence| 0..sequence.len());
                place.insert(rows::select(&table, positions)?.array().clone())
            }
        };
        self.rules.rope(x, rope, angles, backward)
    }

    fn attention<T>(
        &mut self,
        op: Attention,
        precision: Precision,
        work: impl FnOnce(&SelfAttention<'_>) -> Result<T>,
    ) -> Result<T> {
        let inputs = [
            self.operand(op.query, precision)?,
            self.operand(op.key, precision)?,
            self.operand(op.value, precision)?,
        ];
        let shape = *self.network.schedule.graph.cache(op.cache);
        work(&SelfAttention { shape, scale: op.scale, inputs: inputs.each_ref(), sequences: &self.sequences })
    }

    /// The input of the step that makes `output`, times its `A`.
    fn narrowed(&mut self, input: &Matrix, a: usize, output: Value) -> Result<Array> {
        if !self.notes.contains_key(&output) {
            self.notes.insert(output, self.rules.narrow(input, self.trained[a].transpose(0, 1)?.array())?);
        }
        Ok(self.notes[&output].clone())
    }

    fn compute(&mut self, &Step { work, output }: &Step) -> Result<Matrix> {
        let (Network { schedule, frozen: weights, .. }, rules, pack) = (self.network, self.rules, self.pack);
        let precision = |value| schedule.multiplied.get(&value).copied().unwrap_or(Precision::Full);
        match work {
            Work::Embed { weight, index, scale } => {
                let ids = if index == Index::Token { &pack.tokens } else { &pack.positions };
                weights.rows(weight, ids)?.mul(f64::from(scale)).map(matrix)
            }
            Work::Norm { input, norm } => rules.norm(&self.normalization(input, norm)?, precision(output)),
            Work::Project { input, frozen, update, addend } => {
                let (input, addend) =
                    (&self.operand(input, precision(input))?, addend.map(|it| self.in_f32(it)).transpose()?);
                let narrow = update.map(|[a, _]| self.narrowed(input, a, output)).transpose()?;
                let update = narrow.as_ref().zip(update).map(|(it, [_, b])| [it, self.trained[b].array()]);
                let weight = &weights.whole(frozen.weight)?;
                let bias = frozen.bias.map(|bias| weights.table(bias)).transpose()?;
                let (bias, addend) = (bias.as_ref(), addend.as_ref().map(Tensor::array));
                let projection = Projection { input, weight, backward: false, update, bias, addend };
                rules.project(&projection).map(Matrix::from)
            }
            Work::Rope { input, rope } => self.value(input).and_then(|x| self.rope(&x, rope, false)),
            Work::Attend(op) => {
                let attended = self.attention(op, Precision::Compensated, |op| rules.attend(op))?;
                self.notes.extend(attended.saved.map(|saved| (output, saved)));
                Ok(attended.output)
            }
            Work::Gate { activation, gate, up } => {
                let (gate, up) = (&self.value(gate)?, up.map(|up| self.value(up)).transpose()?);
                rules.gate(Gate { activation, gate, up: up.as_ref() }, precision(output))
            }
            Work::Add(a, b) => self.in_f32(a)?.add(&self.in_f32(b)?).map(matrix),
            Work::Select(input) => {
                rows::select(&self.in_f32(input)?, pack.wanted.iter().cloned()).map(matrix)
            }
        }
    }

    /// Has `total` make the gradient of `value` from what it is so far, unless nothing trained comes before it.
    fn extend(
        &mut self,
        value: Value,
        total: impl FnOnce(&mut Self, Option<&Array>) -> Result<Matrix>,
    ) -> Result<()> {
        if self.network.schedule.varying.contains(&value) {
            let known = self.gradients.remove(&value).map(|known| self.widened(known)).transpose()?;
            let total = total(self, known.as_ref().map(Tensor::array))?;
            self.gradients.insert(value, total);
        }
        Ok(())
    }

    fn pass_on(&mut self, value: Value, gradient: Matrix) -> Result<()> {
        self.extend(value, |it, known| match known {
            Some(known) => it.widened(gradient)?.add(&it.tensor(known.clone())).map(matrix),
            None => Ok(gradient),
        })
    }

    /// Gives each input of `work` its gradient.
    fn pass_on_each(&mut self, work: Work, gradients: impl IntoIterator<Item = Matrix>) -> Result<()> {
        work.inputs()
            .into_iter()
            .zip(gradients)
            .try_for_each(|(value, gradient)| self.pass_on(value, gradient))
    }

    /// Adds to the gradients of `A` and `B`, and gives that of the values between them.
    fn learn(&mut self, [a, b]: [usize; 2], input: Value, output: Value, gradient: &Matrix) -> Result<Array> {
        let (input, rules) = (self.operand(input, Precision::Half)?, self.rules);
        let (narrow, of_narrow) =
            (self.narrowed(&input, a, output)?, rules.narrow(gradient, self.trained[b].array())?);
        for (number, part) in
            [(b, rules.outer(gradient, &narrow, false)?), (a, rules.outer(&input, &of_narrow, true)?)]
        {
            let part = self.tensor(part);
            rows::accumulate(&mut self.sums[number], part)?;
        }
        Ok(of_narrow)
    }

    fn back(&mut self, &Step { work, output }: &Step, gradient: Matrix) -> Result<()> {
        let rules = self.rules;
        match work {
            Work::Embed { .. } => Ok(()),
            Work::Norm { input, norm } => self.extend(input, |it, known| {
                rules.norm_back(&it.normalization(input, norm)?, &gradient, known).map(Matrix::from)
            }),
            Work::Project { input, frozen, update, addend } => {
                addend.map_or(Ok(()), |addend| self.pass_on(addend, gradient.clone()))?;
                let gradient = &rules.compact(&gradient, Precision::Half)?;
                let of_narrow =
                    update.map(|update| self.learn(update, input, output, gradient)).transpose()?;
                let factor = update.map(|[a, _]| self.trained[a].transpose(0, 1)).transpose()?;
                let update = of_narrow.as_ref().zip(factor.as_ref().map(Tensor::array)).map(<[_; 2]>::from);
                self.extend(input, |it, addend| {
                    let weight = &it.network.frozen.whole(frozen.weight)?;
                    let projection =
                        Projection { input: gradient, weight, backward: true, update, bias: None, addend };
                    rules.project(&projection).map(Matrix::from)
                })
            }
            Work::Rope { input, rope } => {
                self.rope(&gradient, rope, true).and_then(|gradient| self.pass_on(input, gradient))
            }
            Work::Attend(op) => {
                let attended = &Attended { output: self.value(output)?, saved: self.notes.remove(&output) };
                let gradients =
                    self.attention(op, Precision::Half, |op| rules.attend_back(op, attended, &gradient))?;
                self.pass_on_each(work, gradients.map(Matrix::from))
            }
            Work::Gate { activation, gate, up } => {
                let (gate, up) = (&self.value(gate)?, up.map(|up| self.value(up)).transpose()?);
                let gradients = rules.gate_back(Gate { activation, gate, up: up.as_ref() }, &gradient)?;
                self.pass_on_each(work, gradients)
            }
            Work::Add(..) => self.pass_on_each(work, [gradient.clone(), gradient]),
            Work::Select(input) => {
                let spread =
                    rows::select_back(&self.widened(gradient)?, &self.pack.wanted, self.pack.tokens.len())?;
                self.pass_on(input, matrix(spread))
            }
        }
    }
}
