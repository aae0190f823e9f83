//! Lets each sequence have its adapter's own copies of some weights, out of ops that every back end has.
//!
//! An op that reads such a weight is computed once for each copy. Each result is multiplied by 1 in the rows
//! that it is meant for and by 0 in the others, and they are added.

use std::collections::{BTreeMap, HashMap};

use super::{Graph, Index, Op, Rows, Shape, Value, WeightId, WeightInfo};
use crate::Format;

/// Added to the logit of a token that a sequence's own model does not have. It is finite in F16.
const ABSENT_LOGIT: f32 = -32_768.0;

/// A weight that takes the place of another, of the same shape, for the sequences of one adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replacement {
    /// The adapter's index.
    pub adapter: usize,
    /// The weight that the others use.
    pub target: WeightId,
    /// Whether it stands in where rows of `target` are looked up, rather than everywhere else.
    pub is_embedding: bool,
    /// How it is stored.
    pub format: Format,
}

impl Graph {
    /// This [adapted](Graph::adapted) graph with `replacements`, whose weights follow its own. After them come
    /// F32 matrices of one column, whose values are returned.
    ///
    /// `vocabularies` says how many of the logits count: with no adapter, and then with each.
    #[doc(hidden)]
    pub fn with_replacements(
        &self,
        replacements: &[Replacement],
        vocabularies: &[usize],
    ) -> (Self, Vec<Vec<f32>>) {
        let graph = Self { nodes: vec![], ..self.clone() };
        let mut masks = Masks { graph, columns: vec![], made: HashMap::new() };
        let mut copies = HashMap::new();
        for &Replacement { adapter, target, is_embedding, format } in replacements {
            let info = self.weight(target);
            copies.insert((adapter, target, is_embedding), WeightId(masks.graph.weights.len()));
            masks.graph.weights.push(WeightInfo {
                name: format!("{}.{adapter}", info.name),
                format,
                ..info.clone()
            });
        }
        let mut narrower = BTreeMap::<_, Vec<_>>::new();
        for (segment, &tokens) in vocabularies.iter().enumerate().filter(|(_, it)| **it < self.vocabulary) {
            narrower.entry(tokens).or_default().push(segment);
        }
        for node in &self.nodes {
            let mut versions = vec![(node.op.clone(), vec![0])];
            for adapter in 0..self.adapters {
                let copy = |id, is_embedding| copies.get(&(adapter, id, is_embedding)).copied().unwrap_or(id);
                match with_weights(&node.op, copy) {
                    op if op == node.op => versions[0].1.push(adapter + 1),
                    op => versions.push((op, vec![adapter + 1])),
                }
            }
            let is_narrowed = node.outputs == [self.output] && !narrower.is_empty();
            if versions.len() == 1 && !is_narrowed {
                masks.graph.nodes.push(node.clone());
                continue;
            }
            let shape = self.shape(node.outputs[0]);
            let mut sum = masks.select(versions, shape);
            for (&tokens, segments) in narrower.iter().filter(|_| is_narrowed) {
                let row = (0..shape.width).map(|token| if token < tokens { 0.0 } else { ABSENT_LOGIT });
                let absent = masks.rows_of(segments, shape.rows, row.collect());
                sum = masks.graph.push(Op::Add(sum, absent), shape);
            }
            // The last op writes the value that the rest of the graph reads.
            masks.graph.shapes.pop();
            masks.graph.nodes.last_mut().into_iter().for_each(|last| last.outputs.clone_from(&node.outputs));
        }
        (masks.graph, masks.columns)
    }
}

/// An unfused op with other weights. `copy` is also told whether the weight's rows are looked up.
fn with_weights(op: &Op, copy: impl Fn(WeightId, bool) -> WeightId) -> Op {
    let mut op = op.clone();
    let (weight, bias) = match &mut op {
        Op::Embed { weight, .. } => {
            *weight = copy(*weight, true);
            return op;
        }
        Op::Linear(linear) => {
            let projection = &mut linear.projections[0];
            (&mut projection.weight, &mut projection.bias)
        }
        Op::Norm { norm, .. } => (&mut norm.gain, &mut norm.bias),
        Op::Map(expression) | Op::Sum { terms: expression, .. } => {
            expression.tables_mut().into_iter().for_each(|table| *table = copy(*table, false));
            return op;
        }
        _ => return op,
    };
    (*weight, *bias) = (copy(*weight, false), bias.map(|bias| copy(bias, false)));
    op
}

/// A graph under construction. A row's segment is one more than its adapter, or 0.
struct Masks {
    graph: Graph,
    columns: Vec<Vec<f32>>,
    made: HashMap<(Vec<usize>, Rows, usize), Value>,
}

impl Masks {
    fn column(&mut self, values: Vec<f32>) -> WeightId {
        let id = self.graph.declare("adapters.mask".into(), values.len(), 1);
        self.columns.push(values);
        id
    }

    /// A value that has `row` in the rows of these segments, and zeros in the others.
    fn rows_of(&mut self, segments: &[usize], rows: Rows, row: Vec<f32>) -> Value {
        self.graph.segments = self.graph.adapters + 1;
        let flags = (0..self.graph.segments).map(|segment| f32::from(u8::from(segments.contains(&segment))));
        let embed = Op::Embed { weight: self.column(flags.collect()), index: Index::Segment, scale: 1.0 };
        let mut flag = self.graph.push(embed, Shape { rows: Rows::Tokens, width: 1 });
        if rows == Rows::Outputs {
            flag = self.graph.push(Op::Select(flag), Shape { rows, width: 1 });
        }
        let row = self.column(row);
        self.graph.project(flag, row)
    }

    /// A value whose rows each come from the op that lists their segment. It is the graph's last.
    fn select(&mut self, versions: Vec<(Op, Vec<usize>)>, shape: Shape) -> Value {
        if let [(only, _)] = &versions[..] {
            return self.graph.push(only.clone(), shape);
        }
        let mut sum = None;
        for (op, segments) in versions {
            let key = (segments, shape.rows, shape.width);
            let made = self.made.get(&key).copied();
            let mask = made.unwrap_or_else(|| self.rows_of(&key.0, shape.rows, vec![1.0; shape.width]));
            self.made.insert(key, mask);
            let whole = self.graph.push(op, shape);
            let share = self.graph.push(Op::Multiply(whole, mask), shape);
            sum = Some(sum.map_or(share, |sum| self.graph.push(Op::Add(sum, share), shape)));
        }
        Value(self.graph.shapes.len() - 1)
    }
}
