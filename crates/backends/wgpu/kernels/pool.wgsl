// The mean or the largest of each column, from each wanted row to the end of its sequence.

#include base
#include step
#read input: array<f32>
#write output: array<f32>

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    let col = group % $GROUPS * THREADS + t;
    if row >= row_count() || col >= $COLS {
        return;
    }
    let record = output_at($FIRST_OUTPUT + row);
    let first = batch[record].x;
    let end = batch[record + 2u].w;
    var result = input[first * $COLS + col];
    for (var i = first + 1u; i < end; i++) {
        let x = input[i * $COLS + col];
#if MEAN
        result += x;
#else
        // Unlike `max`, this keeps a NaN.
        result = select(result, x, x > result || (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u);
#end
    }
#if MEAN
    result /= f32(end - first);
#end
    output[row * $COLS + col] = result;
}
