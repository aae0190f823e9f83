// An expression for each column. A thread takes SHARE columns that lie a workgroup apart, so that its loads are in
// flight together, and neighbouring threads read neighbouring values whatever an operand's offset is.

#include base
#include step
#include expression

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    if row >= row_count() {
        return;
    }
    let first = group % $GROUPS * $SHARE * THREADS + t;
#for k SHARE
    let result$k = evaluate(row, min(first + $k * THREADS, $COLS - 1u));
#end
#for k SHARE
    if first + $k * THREADS < $COLS {
        output[row * $COLS + first + $k * THREADS] = result$k;
    }
#end
}
