// DeltaNet's norm and gate for many tokens, in place: a workgroup for each token and head, and a thread for
// each column. A sequence's last token also leaves the convolution's history, which nothing reads any more.

#include base
#include step
#include state
#write output: array<f32>

fn run(t: u32, group: u32) {
    let row = group / $HEADS;
    if row >= row_count() {
        return;
    }
    let head = group % $HEADS;
    let column = min(t, VALUE_DIM - 1u);
    let at = (row * $VALUE_HEADS + $FIRST_HEAD + head) * VALUE_DIM + column;
    var result = 0.0;
    if t < VALUE_DIM {
        result = output[at];
    }
    result *= gated_gain(at, column) * norm_factor(t, result, t < VALUE_DIM);
    if t < VALUE_DIM {
        output[at] = result;
    }
    let sequence = sequence_of(row);
    if row + 1u == sequence.first + sequence.count {
        for (var channel = t; channel < CHANNELS; channel += THREADS) {
            state[state_index(sequence.write_slot, head, HISTORY_AT + channel)] = recent_inputs(sequence, row, head, channel);
        }
    }
}
