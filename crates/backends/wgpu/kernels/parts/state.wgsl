// One buffer of DeltaNet's state, which holds HEADS value heads from FIRST_HEAD on, for every slot.
//
// A head has its matrix, by quad of the key and then by column. Then comes a vector for each of its CHANNELS
// (its query, its key and its value, each padded to quads) with the last inputs, the newest first. Heads that
// share a key thus each keep its history, and no two workgroups write what the other reads.

#include sequences
#if WRITES_STATE
#write state: array<vec4<f32>>
#else
#read state: array<vec4<f32>>
#end

const KEY_DIM = $KEY_DIM;
const VALUE_DIM = $VALUE_DIM;
const KEY_QUADS = (KEY_DIM + 3u) / 4u;
const CHANNELS = 8u * KEY_QUADS + (VALUE_DIM + 3u) / 4u * 4u;
const HISTORY_AT = KEY_QUADS * VALUE_DIM;

// `head` counts within this buffer, here and below.
fn state_index(slot: u32, head: u32, at: u32) -> u32 {
    return (slot * $HEADS + head) * (HISTORY_AT + CHANNELS) + at;
}

// A vector of the state that the sequence starts from.
fn old_state(sequence: Sequence, head: u32, at: u32) -> vec4<f32> {
    let is_new = sequence.read_slot == $NO_STATE;
    let slot = select(sequence.read_slot, sequence.write_slot, is_new);
    return select(state[state_index(slot, head, at)], vec4(0.0), is_new);
}

#if TAPS
#read input: array<f32>

const KEY_COLS = $KEY_HEADS * KEY_DIM;
const INPUT_COLS = 2u * KEY_COLS + $VALUE_HEADS * VALUE_DIM;

// The input's column for a head's channel, or one past the last for padding.
fn column_of(head: u32, channel: u32) -> u32 {
#if TILED
    let key_head = ($FIRST_HEAD + head) % $KEY_HEADS;
#else
    let key_head = ($FIRST_HEAD + head) / ($VALUE_HEADS / $KEY_HEADS);
#end
    let i = channel % (4u * KEY_QUADS);
    let j = channel - 8u * KEY_QUADS;
    let of_key = select(INPUT_COLS, channel / (4u * KEY_QUADS) * KEY_COLS + key_head * KEY_DIM + i, i < KEY_DIM);
    let of_value = select(INPUT_COLS, 2u * KEY_COLS + ($FIRST_HEAD + head) * VALUE_DIM + j, j < VALUE_DIM);
    return select(of_value, of_key, channel < 8u * KEY_QUADS);
}

// A channel's input at `row`, and at the three positions before it.
fn recent_inputs(sequence: Sequence, row: u32, head: u32, channel: u32) -> vec4<f32> {
    let col = min(column_of(head, channel), INPUT_COLS - 1u);
    var recent = vec4(0.0);
    if row - sequence.first < 3u {
        recent = old_state(sequence, head, HISTORY_AT + channel);
    }
#for k 4
    if row + $k >= sequence.first + 3u {
        recent = vec4(input[(row + $k - 3u) * INPUT_COLS + col], recent.xyz);
    }
#end
    return recent;
}

#if CONVOLVES
#include activations
#read convolution: array<f32>

fn convolve(head: u32, channel: u32, recent: vec4<f32>) -> f32 {
    let col = column_of(head, channel);
    var sum = 0.0;
#for k TAPS
    sum += recent[$k] * convolution[($TAPS - 1u - $k) * INPUT_COLS + min(col, INPUT_COLS - 1u)];
#end
    return select(0.0, activate(sum), col < INPUT_COLS);
}
#end
#end

#if FINISHES
#include reduce
#read gain: array<f32>
#read gate: array<f32>

// What a column's output is multiplied by, but for the norm's divisor.
fn gated_gain(at: u32, column: u32) -> f32 {
#if SIGMOID
    return gain[column] * sigmoid(gate[at]);
#else
    return gain[column] * gate[at] * sigmoid(gate[at]);
#end
}

// Every thread calls it, and one for each column gives that column's output.
fn norm_factor(t: u32, result: f32, is_own: bool) -> f32 {
    return inverseSqrt(sum_all(t, select(0.0, result * result, is_own)) / f32(VALUE_DIM) + $EPSILON);
}
#end
