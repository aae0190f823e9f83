//! Launches of `kernels/norms.cu`, each of which takes as many neighbouring nodes as it can.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use surefoot_core::{Columns, Expression, Node, Op, Operand, Value, WeightId};

use super::Lowering;
use crate::kernels::threads_for;
use crate::memory::Address;

const MOST_THREADS: usize = 896;
const THREAD_VALUES: usize = 8;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Norm {
    gain: Address,
    epsilon: f32,
    padding: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct NormChain {
    inputs: [Address; 2],
    residual: Address,
    factor: Address,
    output: Address,
    normed: Address,
    inner: [Norm; 2],
    outer: Norm,
    next: Norm,
    length: u32,
    padding: u32,
}

/// A node that is an RMS norm without a bias.
#[derive(Clone, Copy)]
struct NormNode {
    input: Value,
    output: Value,
    length: usize,
    norm: Norm,
}

/// The other term, if `node` adds one to `value`, and any table of one number by which it then multiplies.
fn addition(node: &Node, value: Value) -> Option<(Value, Option<WeightId>)> {
    let ([a, b], factor) = match &node.op {
        &Op::Add(a, b) => ([a, b], None),
        Op::Map(map) => {
            let &[Operand::Value(a), Operand::Value(b), Operand::Table(factor)] = &map.postfix().operands[..]
            else {
                return None;
            };
            let scaled = (Expression::from(a) + b) * Expression::Table(factor, Columns::tiled(0, 1));
            (*map == scaled).then_some(([a, b], Some(factor)))?
        }
        _ => return None,
    };
    ((a == value) != (b == value)).then_some((if a == value { b } else { a }, factor))
}

impl Lowering<'_> {
    fn norm_node(&self, node: &Node) -> Option<NormNode> {
        let Op::Norm { input, norm } = node.op else { return None };
        let own = Norm { gain: self.bound.table(norm.gain), epsilon: norm.epsilon, padding: 0 };
        let length = self.graph.weight(norm.gain).cols;
        let fits = norm.is_plain_rms() && length.is_multiple_of(4) && length <= MOST_THREADS * THREAD_VALUES;
        fits.then_some(NormNode { input, output: node.outputs[0], length, norm: own })
    }

    /// Runs the first of `nodes` in one launch, if they start with an RMS norm. Returns the node after them.
    pub(super) fn chain_norms(&mut self, nodes: Range<usize>) -> Option<usize> {
        let (bound, all) = (self.bound, &self.graph.nodes()[..nodes.end]);
        let first = self.norm_node(&all[nodes.start])?;
        let norm_at = |at: usize| self.norm_node(all.get(at)?).filter(|it| it.length == first.length);
        let is_only_for = |value, at: usize| bound.folding.is_only_for(value, at..at + 1);
        let addition_at = |at: usize, value| addition(all.get(at)?, value).filter(|_| is_only_for(value, at));
        let mut chain = NormChain { length: first.length as u32, ..NormChain::default() };
        (chain.inputs[0], chain.inner[0]) = (bound.value(first.input), first.norm);
        let (mut sum, mut at) = (first.output, nodes.start + 1);

        if let Some(second) = norm_at(at)
            && addition_at(at + 1, sum) == Some((second.output, None))
            && is_only_for(second.output, at + 1)
        {
            (chain.inputs[1], chain.inner[1]) = (bound.value(second.input), second.norm);
            (sum, at) = (all[at + 1].outputs[0], at + 2);
        }
        if let Some(outer) = norm_at(at).filter(|it| it.input == sum && is_only_for(sum, at)) {
            (chain.outer, sum, at) = (outer.norm, outer.output, at + 1);
        }
        if let Some((residual, factor)) = addition_at(at, sum) {
            (chain.residual, chain.factor) = (bound.value(residual), bound.table(factor));
            (sum, at) = (all[at].outputs[0], at + 1);
        }
        if let Some(next) = norm_at(at).filter(|it| it.input == sum) {
            (chain.next, chain.normed, at) = (next.norm, bound.value(next.output), at + 1);
        }
        chain.output = bound.value(sum);
        let (rows, width) = self.size(sum);
        let threads = threads_for(first.length.div_ceil(THREAD_VALUES));
        self.launch("chain_norms", [rows * width / first.length, 1, 1], threads, &chain);
        Some(at)
    }
}
