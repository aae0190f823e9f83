// Convolves each channel with its own earlier rows, a row and a channel a thread.
//
// Only a sequence's first REACH rows need its state. The thread of its first row takes them all and then writes the
// new state, so one launch is the whole op, though a slot may be both read and written.
//
// This buffer of the state has CHANNELS channels from FIRST_CHANNEL on, in runs of RUN. A slot has each run's REACH
// last inputs side by side, the newest first.

#include base
#include step
#include sequences
#read input: array<f32>
#read weights: array<f32>
#if DYNAMIC_COLS
#read added: array<f32>
#end
#write state: array<f32>
#write output: array<f32>

const REACH = $REACH;
const RUNS = ($CHANNELS + $RUN - 1u) / $RUN;

fn state_index(slot: u32, channel: u32, age: u32) -> u32 {
    return ((slot * RUNS + channel / $RUN) * REACH + age) * $RUN + channel % $RUN;
}

// The input `back` positions before `row`, which may be the row after the sequence's last.
fn earlier(sequence: Sequence, row: u32, channel: u32, back: u32) -> f32 {
    if row >= sequence.first + back {
        return input[(row - back) * $COLS + $FIRST_CHANNEL + channel];
    }
    if sequence.read_slot == $NO_STATE {
        return 0.0;
    }
    return state[state_index(sequence.read_slot, channel, sequence.first + back - row - 1u)];
}

fn convolve(sequence: Sequence, row: u32, channel: u32) {
    let col = $FIRST_CHANNEL + channel;
#for k TAPS
    let x$k = earlier(sequence, row, channel, $k * $DILATION);
#end
    var sum = 0.0;
#for k TAPS
#if DYNAMIC_COLS
    sum += x$k * (weights[$k * $COLS + col] + added[row * $DYNAMIC_COLS + col / ($COLS / ($DYNAMIC_COLS / $TAPS)) * $TAPS + $k]);
#else
    sum += x$k * weights[$k * $COLS + col];
#end
#end
    output[row * $COLS + col] = sum;
}

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    let channel = group % $GROUPS * THREADS + t;
    if row >= row_count() || channel >= $CHANNELS {
        return;
    }
    let sequence = sequence_of(row);
    if row >= sequence.first + REACH {
        convolve(sequence, row, channel);
    } else if row == sequence.first {
#for a REACH
        let kept$a = earlier(sequence, row + sequence.count, channel, $a + 1u);
#end
        for (var i = 0u; i < min(sequence.count, REACH); i++) {
            convolve(sequence, row + i, channel);
        }
#for a REACH
        state[state_index(sequence.write_slot, channel, $a)] = kept$a;
#end
    }
}
