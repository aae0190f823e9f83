//! Where a graph needs the inputs of its products held more finely than the fastest kernels hold them.

use std::collections::HashSet;

use surefoot_core::{Graph, Node, Op};

/// Attention is sharp if its scale is more than this many times the usual one.
const SHARPNESS: f32 = 2.0;

/// With no more experts chosen than this, a flipped tie replaces about half of a layer's output.
const FEW_CHOSEN: usize = 2;

/// For each node, whether 8 bits are too coarse for the inputs of its products.
///
/// - The gate of Gated DeltaNet leaves a few large values among many small ones, and later layers amplify an error.
/// - Up to the first experts the stream is at its smallest, so an error is the largest share of it, and may flip a
///   near tie in every later router. Where [few](FEW_CHOSEN) are chosen, that holds up to the second.
pub fn refined(graph: &Graph) -> Vec<bool> {
    // The router may be on another device. A choice is an expert and its weight.
    let is_few =
        |node: &Node| matches!(node.op, Op::Experts(op) if graph.shape(op.choices).width / 2 <= FEW_CHOSEN);
    let layers = if graph.nodes().iter().any(is_few) { 2 } else { 1 };
    let experts = graph.nodes().iter().enumerate().filter(|(_, node)| matches!(node.op, Op::Experts(_)));
    let early = experts.take(layers).last().map_or(0, |(index, _)| index + 1);
    let mut recurrent = HashSet::new();
    let is_refined = |(index, Node { op, outputs }): (usize, &Node)| {
        if matches!(op, Op::DeltaNet(_)) || matches!(op, Op::Select(input) if recurrent.contains(input)) {
            recurrent.insert(outputs[0]);
        }
        index < early || matches!(op, Op::Linear(linear) if recurrent.contains(&linear.input))
    };
    graph.nodes().iter().enumerate().map(is_refined).collect()
}

/// Whether BF16 is too coarse for the inputs of its BF16 matrices. Its 8 bits are no finer than those of a block format,
/// whose bound is wider, and both a router's near ties and sharp attention amplify the error.
pub fn needs_unrounded(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| match &node.op {
        Op::Experts(_) => true,
        Op::Attention(op) => op.scale * ((graph.shape(op.query).width / op.heads) as f32).sqrt() > SHARPNESS,
        _ => false,
    })
}
