//! The bytes that a step must move through the device's memory.

use surefoot_core::{CacheId, Convolution, DeltaNet, Graph, Node, Op, PAGE_TOKENS};

/// The matrices that `node` multiplies with, counting only so many of its `experts`, and the recurrent state that it
/// reads and writes for `sequences`.
pub fn node_bytes(graph: &Graph, node: &Node, experts: f64, sequences: usize) -> f64 {
    let stack = node.op.stack();
    let share = |id| match stack {
        Some(stack) if [stack.gate, stack.up, stack.down].contains(&id) => experts / stack.count as f64,
        _ => 1.0,
    };
    match node.op {
        Op::Embed { .. } => 0.0,
        Op::DeltaNet(DeltaNet { state, .. }) | Op::Convolution(Convolution { state, .. }) => {
            2.0 * sequences as f64 * graph.state(state).slot_bytes() as f64
        }
        _ => node.op.matrices().into_iter().map(|id| share(id) * graph.weight(id).bytes() as f64).sum(),
    }
}

/// For a step that has a token at `position` for each of `sequences`, and reaches so many `experts` in a layer.
pub fn step_bytes(graph: &Graph, sequences: usize, position: usize, experts: f64) -> f64 {
    let seen = |cache: CacheId, most: usize| {
        let cache = graph.cache(cache);
        (position + 1 - cache.first_visible(position)).min(most) as u64
            * (cache.page_bytes() / PAGE_TOKENS as u64)
    };
    let cached = |node: &Node| match node.op {
        Op::Attention(op) => {
            seen(op.cache, op.selection.map_or(usize::MAX, |it| graph.shape(it.groups).width * it.group))
        }
        Op::Indexer(op) => seen(op.cache, usize::MAX),
        _ => 0,
    };
    let nodes: f64 = graph.nodes().iter().map(|node| node_bytes(graph, node, experts, sequences)).sum();
    nodes + sequences as f64 * graph.nodes().iter().map(cached).sum::<u64>() as f64
}
