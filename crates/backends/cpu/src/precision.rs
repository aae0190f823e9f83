//! Where a graph needs the inputs of its products held more finely than the fastest kernels hold them.

use std::collections::HashSet;

use surefoot_core::{Graph, Linear, Node, Op, Value};

/// Attention counts as sharp in BF16 also if its scale is more than this many times the usual one.
const SHARPNESS: f32 = 2.0;

/// With no more experts chosen than this, a flipped tie replaces about half of a layer's output.
const FEW_CHOSEN: usize = 2;

/// For each node, whether 8 bits are too coarse for the inputs of its products.
///
/// - The gate of Gated DeltaNet leaves a few large values among many small ones, and later layers amplify an error.
/// - Up to the first experts the stream is at its smallest, so an error is the largest share of it, and may flip a
///   near tie in every later router. Where [few](FEW_CHOSEN) are chosen, that holds up to the second.
/// - Attention that [is sharp](surefoot_core::Attention::is_sharp) amplifies an error in its queries and keys.
pub fn refined(graph: &Graph) -> Vec<bool> {
    // The router may be on another device. A choice is an expert and its weight.
    let is_few =
        |node: &Node| matches!(node.op, Op::Experts(op) if graph.shape(op.choices).width / 2 <= FEW_CHOSEN);
    let layers = if graph.nodes().iter().any(is_few) { 2 } else { 1 };
    let experts = graph.nodes().iter().enumerate().filter(|(_, node)| matches!(node.op, Op::Experts(_)));
    let early = experts.take(layers).last().map_or(0, |(index, _)| index + 1);
    let (mut recurrent, scored) = (HashSet::new(), sharply_scored(graph));
    let is_refined = |(index, Node { op, outputs }): (usize, &Node)| {
        if matches!(op, Op::DeltaNet(_)) || matches!(op, Op::Select(input) if recurrent.contains(input)) {
            recurrent.insert(outputs[0]);
        }
        let is_sensitive = |linear: &Linear| {
            recurrent.contains(&linear.input) || outputs.iter().any(|it| scored.contains(it))
        };
        index < early || matches!(op, Op::Linear(linear) if is_sensitive(linear))
    };
    graph.nodes().iter().enumerate().map(is_refined).collect()
}

/// The queries and keys of sharp attention, back as far as their projections.
fn sharply_scored(graph: &Graph) -> HashSet<Value> {
    let mut scored = HashSet::new();
    for Node { op, outputs } in graph.nodes().iter().rev() {
        match op {
            Op::Attention(op) if op.is_sharp => scored.extend([op.query, op.key]),
            Op::Norm { .. } | Op::Rope { .. } | Op::Rotate { .. } | Op::Add(..)
                if scored.contains(&outputs[0]) =>
            {
                scored.extend(op.inputs())
            }
            _ => (),
        }
    }
    scored
}

/// Whether BF16 is too coarse for the inputs of its BF16 matrices. Its 8 bits are no finer than those of a block format,
/// whose bound is wider, and both a router's near ties and sharp attention amplify the error.
pub fn needs_unrounded(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| match &node.op {
        Op::Experts(_) => true,
        Op::Attention(op) => {
            op.is_sharp || op.scale * ((graph.shape(op.query).width / op.heads) as f32).sqrt() > SHARPNESS
        }
        _ => false,
    })
}
