// One more score for each head, which has no value. A table of them has a SINK_PITCH of 0.

#read sinks: array<f32>

// What the sink adds to the total of weights that are relative to the score `largest`.
fn sink_weight(row: u32, head: u32, largest: f32) -> f32 {
    let excess = sinks[row * $SINK_PITCH + head] - largest;
    // Beside such a weight all others are as nothing. `min` would drop a NaN.
    return exp(select(excess, 60.0, excess > 60.0));
}
