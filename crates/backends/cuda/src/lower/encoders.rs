//! Launches of `kernels/encoders.cu`, and the neighbouring nodes that they take together.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use surefoot_core::{Norm, NormKind, Op, Result};
use surefoot_gpu::{Angles, AttentionOp, LinearOp, RopeOp, activation_code};

use super::Lowering;
use super::attention::Attention;
use super::linear::Product;
use super::shape::FEW_TOKENS;
use crate::kernels::threads_for;
use crate::layout::{SLAB_COLS, padded_head};
use crate::memory::Address;

/// The columns that a thread of `prepare_after` holds, and its most threads.
const STEP_COLS: usize = 16;
const MOST_THREADS: usize = 512;

/// What a product's input goes through first.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Prelude {
    gain: Address,
    bias: Address,
    normed: Address,
    activation: u32,
    epsilon: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct After(Product, Prelude);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Rows {
    attention: Attention,
    padded_head: u32,
    is_given: u32,
}

impl Lowering<'_> {
    /// Whether `linear` has the sizes for a prelude.
    fn takes_prelude(&self, linear: &LinearOp) -> bool {
        let (tokens, cols) = self.size(linear.input);
        tokens > FEW_TOKENS && cols.is_multiple_of(4) && cols <= STEP_COLS * MOST_THREADS
    }

    /// That of a layer norm of the whole input of `linear`.
    pub(super) fn norm_prelude(&self, linear: &LinearOp, norm: &Norm) -> Option<Prelude> {
        let is_whole = self.graph.weight(norm.gain).cols == self.size(linear.input).1;
        (norm.kind == NormKind::Layer && is_whole && self.takes_prelude(linear)).then(|| Prelude {
            gain: self.bound.table(norm.gain),
            bias: self.bound.table(norm.bias),
            epsilon: norm.epsilon,
            ..Prelude::default()
        })
    }

    pub(super) fn prepare_after(&mut self, product: Product, prelude: Prelude) {
        let threads = threads_for((product.cols as usize).next_multiple_of(SLAB_COLS) / STEP_COLS);
        self.launch("prepare_after", [product.tokens as usize, 1, 1], threads, &After(product, prelude));
    }

    /// Runs the first two of `nodes`, if they are an activation or a layer norm and then its product. Returns the node after them.
    pub(super) fn product_after(&mut self, nodes: Range<usize>) -> Result<Option<usize>> {
        let [first, second, ..] = &self.graph.nodes()[nodes.clone()] else { return Ok(None) };
        let linear = LinearOp::of(second).filter(|it| first.outputs == [it.input] && it.norm.is_none());
        let Some(linear) = linear.filter(|it| self.takes_prelude(it)) else { return Ok(None) };
        let is_passing = self.bound.folding.is_only_for(linear.input, nodes.start + 1..nodes.start + 2)
            && linear.residual != Some(linear.input);
        let (input, prelude) = match first.op {
            Op::Activation { input, activation } if is_passing => {
                (input, Some(Prelude { activation: activation_code(Some(activation)), ..Prelude::default() }))
            }
            Op::Norm { input, ref norm } => {
                let normed = self.bound.value(linear.input);
                (input, self.norm_prelude(&linear, norm).map(|it| Prelude { normed, ..it }))
            }
            _ => return Ok(None),
        };
        if prelude.is_some() {
            self.node += 1;
            self.linear(&LinearOp { input, ..linear }, prelude)?;
        }
        Ok(prelude.and(Some(nodes.start + 2)))
    }

    /// The same for three that turn queries and keys alike, and then attend without a cache.
    pub(super) fn turned_attention(&mut self, nodes: Range<usize>) -> Option<usize> {
        let [queries, keys, last, ..] = &self.graph.nodes()[nodes.clone()] else { return None };
        let mut op = AttentionOp::of(self.graph, last).filter(stores_rows)?;
        let ropes = [RopeOp::of(self.graph, queries)?, RopeOp::of(self.graph, keys)?];
        let is_alike = RopeOp { input: ropes[0].input, ..ropes[1] } == ropes[0];
        let RopeOp { angles, head_dim, rotary_dim, is_adjacent, .. } = ropes[0];
        let has_sets = matches!(angles, Angles::Given(_, 2..));
        (is_alike && head_dim == op.head_dim && rotary_dim.is_multiple_of(8) && !is_adjacent && !has_sets)
            .then_some(())?;
        let (end, values) = (nodes.start + 3, op.inputs[2].0);
        for ((input, _), (node, rope)) in op.inputs.iter_mut().zip([queries, keys].into_iter().zip(ropes)) {
            let is_passing = self.bound.folding.is_only_for(*input, end - 1..end) && *input != values;
            (node.outputs == [*input] && is_passing).then(|| *input = rope.input)?;
        }
        self.node += 2;
        self.attention(&op, last, Some(&ropes[0]));
        Some(end)
    }

    pub(super) fn store_rows(&mut self, mut attention: Attention, op: &AttentionOp, rope: Option<&RopeOp>) {
        attention.transforms[0] = rope.map(|rope| self.turn(rope)).unwrap_or_default();
        let is_given = rope.is_some_and(|rope| matches!(rope.angles, Angles::Given(..)));
        let rows =
            Rows { attention, padded_head: padded_head(op.head_dim) as u32, is_given: is_given.into() };
        self.launch("store_rows", [self.shape.tokens, 1, 1], 192, &rows);
    }
}

/// Whether `store_rows` takes its heads.
pub fn stores_rows(op: &AttentionOp) -> bool {
    op.cache.is_none() && op.head_dim.is_multiple_of(4)
}
