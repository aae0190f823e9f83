// The ops that need one thread for each value: activation, add, multiply and select.

#include base
#include step
#read input: array<f32>
#if OPERATOR
#read other: array<f32>
#elif !SELECT
#include activations
#end
#write output: array<f32>

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    let col = group % $GROUPS * THREADS + t;
    if row >= row_count() || col >= $COLS {
        return;
    }
    let at = row * $COLS + col;
#if OPERATOR
    output[at] = input[at] $OPERATOR other[at];
#elif SELECT
    output[at] = input[batch[output_at($FIRST_OUTPUT + row)].x * $COLS + col];
#else
    output[at] = activate(input[at]);
#end
}
