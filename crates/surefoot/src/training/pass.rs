//! Walks a decoder's graph on tensors: forward to the loss, and back to the trained weights.

use std::collections::HashMap;
use std::ops::Range;

use surefoot_core::{Index, Node, Op, Rope, Value, WeightId};

use super::attention::{Attention, Masks};
use super::batches::Pack;
use super::frozen::Frozen;
use super::loss::Head;
use super::rules;
use super::schedule::{Schedule, Sizes};
use crate::{Error, Result, Tensor};

pub(super) fn accumulate(sum: &mut Option<Tensor>, part: Tensor) -> Result<()> {
    *sum = Some(sum.take().map_or(Ok(part.clone()), |sum| sum.add(&part))?);
    Ok(())
}

/// A frozen model with places for trained weights.
pub(super) struct Network {
    pub schedule: Schedule,
    pub sizes: Sizes,
    pub frozen: Frozen,
}

impl Network {
    /// The mean loss over `packs`, and its gradient if that is wanted. `values` holds the trained matrices
    /// end to end, and so does the gradient. `go_on` is asked before each block, and may stop the work.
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
        let count = packs.iter().map(|pack| pack.targets.len()).sum::<usize>() as f64;
        let (mut loss, mut sums, mut masks) = (0.0, vec![None; trained.len()], Masks::new());
        for pack in packs {
            let (values, slopes) = Default::default();
            let mut pass = Pass {
                network: self,
                pack,
                trained: &trained,
                values,
                slopes,
                sums: &mut sums,
                masks: &mut masks,
            };
            loss += pass.run(wants_gradient, go_on)?;
        }
        let flat = sums.iter().flatten().map(|sum| sum.reshape(&[sum.len()]));
        let gradient = wants_gradient.then(|| rules::stacked(&flat.collect::<Result<Vec<_>>>()?)?.div(count));
        Ok((loss / count, gradient.transpose()?))
    }
}

struct Pass<'a> {
    network: &'a Network,
    pack: &'a Pack,
    trained: &'a [Tensor],
    values: HashMap<Value, Tensor>,
    slopes: HashMap<Value, Option<Tensor>>,
    /// The gradient of each trained matrix so far.
    sums: &'a mut [Option<Tensor>],
    masks: &'a mut Masks,
}

fn no_rule(node: &Node) -> Error {
    Error::internal(format!("cannot train through {}", node.op.name()), "it has no derivative")
}

impl Pass<'_> {
    fn run(&mut self, wants_gradient: bool, go_on: &dyn Fn() -> Result<()>) -> Result<f64> {
        let Network { schedule, sizes, frozen } = self.network;
        for block in &schedule.blocks {
            go_on()?;
            self.forward(block, wants_gradient && !sizes.recomputes)?;
            if !wants_gradient {
                self.values.retain(|value, _| schedule.lives[value].1 >= block.end);
            }
        }
        let ((weight, hidden), graph) = (schedule.head, &schedule.graph);
        let head =
            Head { frozen, weight, vocabulary: graph.weight(weight).rows, slab_values: sizes.slab_values };
        let (loss, slope) = head.loss(&self.values[&hidden], &self.pack.targets, wants_gradient)?;
        self.slopes.insert(hidden, slope);
        for block in schedule.blocks.iter().rev().filter(|_| wants_gradient) {
            go_on()?;
            if sizes.recomputes {
                self.forward(block, true)?;
            }
            for node in graph.nodes()[block.clone()].iter().rev() {
                if let Some(slope) = self.slopes.remove(&node.outputs[0]).flatten() {
                    self.back(node, slope)?;
                }
                self.values.remove(&node.outputs[0]);
            }
        }
        Ok(loss)
    }

    /// Leaves the block's inputs and results, and if it `keeps` them, the values that derivatives read.
    fn forward(&mut self, block: &Range<usize>, keeps: bool) -> Result<()> {
        let Schedule { graph, lives, kept, .. } = &self.network.schedule;
        for (at, node) in block.clone().zip(&graph.nodes()[block.clone()]) {
            let output = self.compute(node)?;
            self.values.insert(node.outputs[0], output);
            for input in node.op.inputs() {
                let (written, last_read) = lives[&input];
                if last_read == at && written >= block.start && !(keeps && kept.contains(&input)) {
                    self.values.remove(&input);
                }
            }
        }
        Ok(())
    }

    fn weight(&self, id: WeightId) -> Result<Tensor> {
        match id.index().checked_sub(self.network.schedule.first_trained) {
            Some(index) => Ok(self.trained[index].clone()),
            None => self.network.frozen.whole(id),
        }
    }

    fn biased(&self, x: Tensor, bias: Option<WeightId>) -> Result<Tensor> {
        bias.map_or(Ok(x.clone()), |bias| x.add(&self.weight(bias)?))
    }

    fn rope(&self, x: &Tensor, rope: Rope, is_back: bool) -> Result<Tensor> {
        let positions = self.pack.sequences.iter().map(|sequence| 0..sequence.len());
        rules::rope(x, rope, &rules::select(&self.weight(rope.table)?, positions)?, is_back)
    }

    fn attention<T>(
        &mut self,
        op: &surefoot_core::Attention,
        work: impl FnOnce(Attention<'_>, &mut Masks) -> Result<T>,
    ) -> Result<T> {
        let attention = Attention {
            shape: *self.network.schedule.graph.cache(op.cache),
            scale: op.scale,
            inputs: [op.query, op.key, op.value].map(|value| &self.values[&value]),
            sequences: &self.pack.sequences,
            block_values: self.network.sizes.block_values,
        };
        work(attention, self.masks)
    }

    fn compute(&mut self, node: &Node) -> Result<Tensor> {
        let values = &self.values;
        match &node.op {
            &Op::Embed { weight, index, scale } => {
                let ids = if index == Index::Token { &self.pack.tokens } else { &self.pack.positions };
                self.network.frozen.rows(weight, ids)?.mul(f64::from(scale))
            }
            Op::Norm { input, norm } => {
                let normed = rules::norm(&values[input], *norm, &self.weight(norm.gain)?)?;
                self.biased(normed, norm.bias)?.reshape(values[input].shape())
            }
            Op::Linear(linear) => {
                let weight = self.weight(linear.projections[0].weight)?;
                self.biased(
                    values[&linear.input].matmul(&weight.transpose(0, 1)?)?,
                    linear.projections[0].bias,
                )
            }
            Op::Rope { input, rope } => self.rope(&values[input], *rope, false),
            Op::Attention(op) => self.attention(op, |attention, masks| attention.forward(masks)),
            Op::Activation { input, activation } => rules::activate(&values[input], *activation),
            Op::Add(a, b) => values[a].add(&values[b]),
            Op::Multiply(a, b) => values[a].mul(&values[b]),
            Op::Select(input) => rules::select(&values[input], self.pack.wanted.iter().cloned()),
            _ => Err(no_rule(node)),
        }
    }

    /// Adds to the gradient of `value`, unless nothing that is trained comes before it.
    fn pass_on(&mut self, value: Value, slope: impl FnOnce(&Self) -> Result<Tensor>) -> Result<()> {
        if !self.network.schedule.varying.contains(&value) {
            return Ok(());
        }
        let slope = slope(self)?;
        accumulate(self.slopes.entry(value).or_default(), slope)
    }

    fn back(&mut self, node: &Node, slope: Tensor) -> Result<()> {
        match node.op {
            Op::Norm { input, norm } => self.pass_on(input, |it| {
                rules::norm_back(&it.values[&input], norm, &it.weight(norm.gain)?, &slope)
            }),
            Op::Linear(ref linear) => {
                let weight = linear.projections[0].weight;
                if let Some(index) = weight.index().checked_sub(self.network.schedule.first_trained) {
                    let input = &self.values[&linear.input];
                    // The narrower operand is the one that is read across its rows.
                    let part = match slope.len() < input.len() {
                        true => slope.transpose(0, 1)?.matmul(input)?,
                        false => input.transpose(0, 1)?.matmul(&slope)?.transpose(0, 1)?,
                    };
                    accumulate(&mut self.sums[index], part)?;
                }
                self.pass_on(linear.input, |it| slope.matmul(&it.weight(weight)?))
            }
            Op::Rope { input, rope } => self.pass_on(input, |it| it.rope(&slope, rope, true)),
            Op::Attention(op) => {
                let output = self.values[&node.outputs[0]].clone();
                let slopes =
                    self.attention(&op, |attention, masks| attention.back(&output, &slope, masks))?;
                let mut pairs = [op.query, op.key, op.value].into_iter().zip(slopes);
                pairs.try_for_each(|(value, slope)| self.pass_on(value, |_| Ok(slope)))
            }
            Op::Activation { input, activation } => {
                self.pass_on(input, |it| rules::activate_back(&it.values[&input], activation, &slope))
            }
            Op::Add(a, b) => {
                [a, b].into_iter().try_for_each(|value| self.pass_on(value, |_| Ok(slope.clone())))
            }
            Op::Multiply(a, b) => [(a, b), (b, a)]
                .into_iter()
                .try_for_each(|(value, other)| self.pass_on(value, |it| slope.mul(&it.values[&other]))),
            Op::Select(input) => {
                self.pass_on(input, |it| rules::select_back(&slope, &it.pack.wanted, it.pack.tokens.len()))
            }
            _ => Err(no_rule(node)),
        }
    }
}
