//! Routing, and the experts' products. The choices never leave the device.
//!
//! A *pair* is a row with one of its experts. The products give a row of results for each pair, and a last
//! launch adds up each row's.

use std::ops::RangeInclusive;

use surefoot_core::batch::Counts;
use surefoot_core::{Activation, ExpertStack, Experts, Gating, Result, Routing, Rows, Value, WeightId};
use surefoot_gpu::activation_code;

use super::linear::{MATMUL, Tile, matvec};
use super::{Argument, Grid, Launch, Lowering, Resource, arguments, height};
use crate::kernels::{CLAMPED, Matvec, SOFT_CAPPED, Source};
use crate::layout;

/// With more pairs than this for each expert, `matmul` takes over whatever the device's size, since the experts'
/// tiles are many enough to fill it.
const FEW_PAIRS: usize = 16;

/// A kernel, and the steps that it serves.
#[derive(Clone)]
struct Regime {
    tile: Tile,
    pairs: RangeInclusive<usize>,
    rows: Rows,
    chosen: usize,
    experts: usize,
}

impl Regime {
    /// A step's pairs, or 0 if another regime serves it.
    fn pairs(&self, counts: Counts) -> usize {
        let pairs = height(self.rows, counts) * self.chosen;
        if self.pairs.contains(&pairs) { pairs } else { 0 }
    }

    /// The most tiles that `pairs` can make: each expert's last one may be short.
    fn most_tiles(&self, pairs: usize) -> usize {
        pairs.min(pairs / self.tile.tokens + self.experts)
    }
}

/// The gate and up of a stack, or its down.
struct Product {
    input: Resource,
    pairs_per_input: usize,
    /// Without an activation, the same one twice.
    matrices: [WeightId; 2],
    activation: Option<Activation>,
    output: Resource,
    width: usize,
    /// The `EXTENDED_ARGUMENTS` of `routed.cl`, or none for plain experts.
    extended: Vec<Argument>,
}

impl Lowering<'_> {
    pub(super) fn route(&mut self, scores: Value, routing: Routing, output: Value) {
        let (shape, Routing { chosen, normalized, .. }) = (self.graph.shape(scores), routing);
        let mut arguments = arguments![self.slot(scores), self.slot(output), shape.width, chosen, normalized];
        let kernel = if routing.is_plain() { "route" } else { "route_extended" };
        if !routing.is_plain() {
            let (bias, epsilon) = routing.sigmoid.map_or((None, 0.0), |it| (it.bias, it.epsilon));
            arguments.extend(arguments![routing.sigmoid.is_some(), bias, epsilon, routing.factors]);
        }
        self.launch(Source::Routing, kernel, arguments, move |counts| {
            Grid::groups(height(shape.rows, counts))
        });
    }

    /// [`Product::extended`] for the gate and up, and for down.
    fn extensions(&self, op: &Experts) -> [Vec<Argument>; 2] {
        let gating = match op.stack.gating {
            Gating::Plain if op.biases.is_none() => return Default::default(),
            Gating::Plain => vec![Argument::Word(0); 3],
            Gating::Clamped { limit, alpha } => arguments![CLAMPED, limit, alpha],
            Gating::SoftCapped { gate, up } => arguments![SOFT_CAPPED, gate, up],
        };
        let [gate, up, down] = op.biases.map_or([None; 3], |it| [it.gate, it.up, it.down].map(Some));
        let numbers = self.slot(op.biases.map_or(op.choices, |it| it.choices));
        [[arguments![gate, up, numbers], gating].concat(), arguments![down, down, numbers, 0u32, 0u32, 0u32]]
    }

    pub(super) fn experts(&mut self, op: &Experts, output: Value) -> Result<()> {
        let ExpertStack { count: experts, gate, up, down, activation, .. } = op.stack;
        let (shape, chosen) = (self.graph.shape(op.input), self.graph.shape(op.choices).width / 2);
        let (inner, most) = (self.graph.weight(down).cols, self.most_rows(op.input).saturating_mul(chosen));
        let between = self.reserve(Resource::Workspace(0), [most, inner]);
        let results = self.reserve(Resource::Workspace(1), [most, shape.width]);
        let [raising, lowering] = self.extensions(op);
        let products = [
            Product {
                input: self.slot(op.input),
                pairs_per_input: chosen,
                matrices: [gate, up],
                activation: Some(activation),
                output: between,
                width: inner,
                extended: raising,
            },
            Product {
                input: between,
                pairs_per_input: 1,
                matrices: [down; 2],
                activation: None,
                output: results,
                width: shape.width,
                extended: lowering,
            },
        ];
        let [single, batched] = Matvec::routed(self.target).map(matvec);
        let few = experts * self.target.few_tokens.min(FEW_PAIRS);
        let regimes = [(single, 1..=experts), (batched, experts + 1..=few), (MATMUL, few + 1..=most)];
        for (tile, pairs) in regimes.into_iter().filter(|(_, pairs)| *pairs.start() <= most) {
            let regime = Regime { tile, pairs, rows: shape.rows, chosen, experts };
            let choices = self.sort(&regime, op.choices, most);
            products.iter().try_for_each(|product| self.routed_product(&regime, product, &choices))?;
        }
        let shared = op.shared.map_or([Argument::Null; 2], |values| values.map(|it| self.slot(it).into()));
        let mut arguments = arguments![results, self.slot(op.choices), chosen];
        arguments.extend(arguments![shared[0], shared[1], self.slot(output), shape.width]);
        self.for_each_value(Source::Routing, "expert_sum", arguments, output);
        Ok(())
    }

    /// Sorts up to `most` pairs into tiles, if a tile has room for several. Gives the arguments that find them.
    fn sort(&mut self, regime: &Regime, choices: Value, most: usize) -> Vec<Argument> {
        let (choices, regime) = (self.slot(choices), regime.clone());
        if regime.tile.tokens == 1 {
            return arguments![choices, regime.chosen, Argument::Null, Argument::Null];
        }
        let order = self.reserve(Resource::Workspace(2), [most]);
        let tiles = self.reserve(Resource::Workspace(3), [1 + regime.most_tiles(most), 4]);
        let sorted = arguments![choices, regime.chosen, order, tiles];
        let arguments = [sorted.clone(), arguments![regime.experts, regime.tile.tokens]].concat();
        self.launch(Source::Routing, "expert_sort", arguments, move |counts| match regime.pairs(counts) {
            0 => Grid::SKIPPED,
            pairs => Grid::groups(1).with_count(pairs),
        });
        sorted
    }

    /// A launch for each buffer of the stack.
    fn routed_product(&mut self, regime: &Regime, product: &Product, choices: &[Argument]) -> Result<()> {
        let &Product { input, pairs_per_input, matrices, activation, output, width, ref extended } = product;
        let (info, Tile { kernel, threads, span, .. }) = (self.graph.weight(matrices[0]), regime.tile);
        let groups = width.div_ceil(if activation.is_some() { span } else { 2 * span });
        for (part, rows) in layout::weight_parts(info, self.target.buffer_bytes)?.iter().enumerate() {
            let mut arguments = arguments![input, info.cols, pairs_per_input, activation_code(activation)];
            arguments.extend(matrices.map(|matrix| Argument::Weight(matrix, part)));
            arguments.extend(arguments![rows.start, rows.len(), ExpertStack::stride(width), output, width]);
            arguments.extend(choices.iter().chain(extended));
            let (source, regime) = (Source::of_stack(info, !extended.is_empty()), regime.clone());
            let grid = Box::new(move |counts| {
                let tiles = regime.most_tiles(regime.pairs(counts));
                Grid::groups(groups * tiles).with_count(tiles)
            });
            self.schedule.launches.push(Launch { node: self.node, source, kernel, threads, arguments, grid });
        }
        Ok(())
    }
}
