//! Lets values whose lives do not overlap share a buffer.

use crate::{Graph, Limits, Rows};

#[derive(Clone, Debug)]
pub(crate) struct Slots {
    /// In F32 values.
    pub lengths: Vec<usize>,
    pub of_value: Vec<usize>,
}

pub(crate) fn assign_slots(graph: &Graph, limits: &Limits) -> Slots {
    let mut last_use = vec![0; graph.shapes.len()];
    for (at, node) in graph.nodes().iter().enumerate() {
        for value in node.op.inputs().iter().chain(&node.outputs) {
            last_use[value.0] = at;
        }
    }
    graph.kept().for_each(|value| last_use[value.0] = usize::MAX);

    let mut slots = Slots { lengths: vec![], of_value: vec![0; graph.shapes.len()] };
    let mut busy_until: Vec<usize> = vec![];
    for (at, node) in graph.nodes().iter().enumerate() {
        for &value in &node.outputs {
            let shape = graph.shape(value);
            let length = shape.width.saturating_mul(match shape.rows {
                Rows::Tokens => limits.tokens,
                Rows::Outputs => limits.outputs,
            });
            // The smallest free slot that is large enough, or else the one that must grow least.
            let free = (0..busy_until.len()).filter(|&slot| busy_until[slot] < at);
            let best =
                free.min_by_key(|&slot| (slots.lengths[slot] < length, slots.lengths[slot].abs_diff(length)));
            let slot = best.unwrap_or_else(|| {
                slots.lengths.push(0);
                busy_until.push(0);
                busy_until.len() - 1
            });
            slots.lengths[slot] = slots.lengths[slot].max(length);
            slots.of_value[value.0] = slot;
            busy_until[slot] = last_use[value.0];
        }
    }
    slots
}
