//! Adds low-rank updates to a graph's projections, out of ops that every back end has.

use std::collections::HashMap;

use super::{Graph, Index, Linear, Node, Op, Projection, Role, Rows, Shape, Value, WeightId, WeightInfo};
use crate::Format;

/// Turns `x · Wᵀ` into `x · Wᵀ + x · Aᵀ · Bᵀ` for each target `W`. They share `A`, and have a `B` each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LowRank {
    /// The rows of `A`.
    pub rank: usize,
    /// One or more matrices that project the same input.
    pub targets: Vec<WeightId>,
}

impl Graph {
    /// This unfused graph with `updates`. Their F32 matrices follow its weights: for each, `A` and then its `B`s.
    ///
    /// With `choices` above 0 each sequence names one of so many adapters, or none. The updates then have one
    /// rank, and hold those adapters side by side. One more matrix comes before theirs, whose row `n + 1`
    /// has 1 at the ranks of adapter `n` and 0 elsewhere, and whose row 0 is for sequences that name none.
    #[doc(hidden)]
    pub fn adapted(&self, updates: &[LowRank], choices: usize) -> Self {
        let mut graph = Self { nodes: vec![], adapters: choices, ..self.clone() };
        let mut masks = updates.first().filter(|_| choices > 0).map(|&LowRank { rank, .. }| {
            let weight = graph.declare("adapters".into(), choices + 1, rank);
            let embed = Op::Embed { weight, index: Index::Segment, scale: 1.0 };
            graph.segments = choices + 1;
            (graph.push(embed, Shape { rows: Rows::Tokens, width: rank }), None)
        });
        let mut factors = HashMap::new();
        for LowRank { rank, targets } in updates {
            let first = self.weight(targets[0]);
            let a = graph.declare(format!("{}.lora_a", first.name), *rank, first.cols);
            for &target in targets {
                let WeightInfo { name, rows, .. } = self.weight(target);
                factors.insert(target, (a, graph.declare(format!("{name}.lora_b"), *rows, *rank)));
            }
        }
        let mut narrowed = HashMap::new();
        for node in &self.nodes {
            let target = if let Op::Linear(linear) = &node.op { Some(linear) } else { None };
            let Some((input, &(a, b))) =
                target.and_then(|linear| Some((linear.input, factors.get(&linear.projections[0].weight)?)))
            else {
                graph.nodes.push(node.clone());
                continue;
            };
            let base = graph.push(node.op.clone(), self.shape(node.outputs[0]));
            let narrow = *narrowed.entry((a, input)).or_insert_with(|| {
                let narrow = graph.project(input, a);
                let shape = graph.shape(narrow);
                let mask = match &mut masks {
                    None => return narrow,
                    Some((mask, _)) if shape.rows == Rows::Tokens => *mask,
                    Some((mask, selected)) => {
                        *selected.get_or_insert_with(|| graph.push(Op::Select(*mask), shape))
                    }
                };
                graph.push(Op::Multiply(narrow, mask), shape)
            });
            let update = graph.project(narrow, b);
            graph.nodes.push(Node { op: Op::Add(base, update), outputs: node.outputs.clone() });
        }
        graph
    }

    pub(super) fn declare(&mut self, name: String, rows: usize, cols: usize) -> WeightId {
        self.weights.push(WeightInfo { name, role: Role::Matrix, format: Format::F32, rows, cols });
        WeightId(self.weights.len() - 1)
    }

    pub(crate) fn push(&mut self, op: Op, shape: Shape) -> Value {
        let output = Value(self.shapes.len());
        self.shapes.push(shape);
        self.nodes.push(Node { op, outputs: vec![output] });
        output
    }

    pub(super) fn project(&mut self, input: Value, weight: WeightId) -> Value {
        let projections = vec![Projection { weight, bias: None }];
        let shape = Shape { width: self.weight(weight).rows, ..self.shape(input) };
        self.push(Op::Linear(Linear { input, norm: None, projections, residual: None }), shape)
    }
}
