//! A decoder's graph as the steps that have derivatives: an update and a residual join their projection, and an
//! activation its product.

use std::collections::HashMap;

use surefoot_core::{Activation, Attention, Index, Node, Norm, Op, Projection, Rope, Value, WeightId};

use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    Embed {
        weight: WeightId,
        index: Index,
        scale: f32,
    },
    Norm {
        input: Value,
        norm: Norm,
    },
    /// `update` is the numbers of `A` and `B` among the trained matrices.
    Project {
        input: Value,
        frozen: Projection,
        update: Option<[usize; 2]>,
        addend: Option<Value>,
    },
    Rope {
        input: Value,
        rope: Rope,
    },
    Attend(Attention),
    Gate {
        activation: Activation,
        gate: Value,
        up: Option<Value>,
    },
    Add(Value, Value),
    Select(Value),
}

impl Work {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::Norm { .. } => "norm",
            Self::Project { .. } => "project",
            Self::Rope { .. } => "rope",
            Self::Attend(_) => "attend",
            Self::Gate { .. } => "gate",
            Self::Add(..) => "add",
            Self::Select(_) => "select",
        }
    }

    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed { .. } => vec![],
            Self::Norm { input, .. } | Self::Rope { input, .. } | Self::Select(input) => vec![input],
            Self::Project { input: first, addend: second, .. }
            | Self::Gate { gate: first, up: second, .. } => [first].into_iter().chain(second).collect(),
            Self::Attend(op) => vec![op.query, op.key, op.value],
            Self::Add(a, b) => vec![a, b],
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub work: Work,
    pub output: Value,
}

/// `nodes` are unfused, and the weights from `first_trained` on are those that `Graph::adapted` added.
pub(crate) fn steps(nodes: &[Node], first_trained: usize) -> Result<Vec<Step>> {
    let mut readers = HashMap::<Value, usize>::new();
    nodes.iter().flat_map(|node| node.op.inputs()).for_each(|input| *readers.entry(input).or_default() += 1);
    // For each result of a trained matrix, that matrix and its input.
    let (mut steps, mut trained) = (Vec::<Step>::new(), HashMap::new());
    for node in nodes {
        let no_rule =
            || Error::internal(format!("cannot train through {}", node.op.name()), "it has no derivative");
        // Takes back the step that made a value which nothing else reads.
        let mut absorb = |value: Value, suits: fn(&Work) -> bool| {
            let at = steps.iter().rposition(|step| step.output == value && suits(&step.work));
            at.filter(|_| readers[&value] == 1).map(|at| steps.remove(at).work)
        };
        let is_open = |work: &Work| matches!(work, Work::Project { addend: None, .. });
        let work = match node.op {
            Op::Embed { weight, index, scale } => Work::Embed { weight, index, scale },
            Op::Norm { input, norm } => Work::Norm { input, norm },
            Op::Linear(ref linear) => {
                let (input, frozen) = (linear.input, linear.projections[0]);
                if let Some(number) = frozen.weight.index().checked_sub(first_trained) {
                    trained.insert(node.outputs[0], (number, input));
                    continue;
                }
                Work::Project { input, frozen, update: None, addend: None }
            }
            Op::Add(base, update) if trained.contains_key(&update) => {
                let (b, narrow) = trained[&update];
                match (absorb(base, is_open), trained.get(&narrow)) {
                    (Some(Work::Project { input, frozen, update: None, addend }), Some(&(a, _))) => {
                        Work::Project { input, frozen, update: Some([a, b]), addend }
                    }
                    _ => return Err(no_rule()),
                }
            }
            Op::Add(a, b) => match absorb(b, is_open) {
                Some(Work::Project { input, frozen, update, .. }) => {
                    Work::Project { input, frozen, update, addend: Some(a) }
                }
                _ => Work::Add(a, b),
            },
            Op::Rope { input, rope } => Work::Rope { input, rope },
            Op::Attention(op) => Work::Attend(op),
            Op::Activation { input, activation } if activation != Activation::Tanh => {
                Work::Gate { activation, gate: input, up: None }
            }
            Op::Multiply(a, b) => match absorb(a, |work| matches!(work, Work::Gate { up: None, .. })) {
                Some(Work::Gate { activation, gate, .. }) => Work::Gate { activation, gate, up: Some(b) },
                _ => return Err(no_rule()),
            },
            Op::Select(input) => Work::Select(input),
            _ => return Err(no_rule()),
        };
        steps.push(Step { work, output: node.outputs[0] });
    }
    Ok(steps)
}
