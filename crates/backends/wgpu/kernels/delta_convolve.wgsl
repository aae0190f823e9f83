// DeltaNet's convolution for many tokens, a channel a thread. Each value head gets its query, key and value
// side by side, as `delta_net` stages them.

#include base
#include step
#include state
#write mixed: array<f32>

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    let i = group % $GROUPS * THREADS + t;
    if row >= row_count() || i >= $HEADS * CHANNELS {
        return;
    }
    let recent = recent_inputs(sequence_of(row), row, i / CHANNELS, i % CHANNELS);
    mixed[row * $HEADS * CHANNELS + i] = convolve(i / CHANNELS, i % CHANNELS, recent);
}
