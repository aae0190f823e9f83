// The sum of each RUN columns of an expression, whose terms are never stored. A team of LANES threads shares a run,
// and each evaluates SHARE columns at a time. A long run has the whole workgroup.

#include base
#include step
#include expression
#if REDUCTIONS
#include reduce
#else
var<workgroup> parts: array<f32, THREADS>;
#end

const LANES = $LANES;

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    if row >= row_count() {
        return;
    }
    let col = (group % $GROUPS * THREADS + t) / LANES;
    // Spare teams repeat the last run, and store nothing.
    let start = min(col, $COLS - 1u) * $RUN;
    var sum = 0.0;
    for (var i = t % LANES; i < $RUN; i += $SHARE * LANES) {
#for k SHARE
        sum += select(0.0, evaluate(row, start + min(i + $k * LANES, $RUN - 1u)), i + $k * LANES < $RUN);
#end
    }
#if REDUCTIONS
    sum = sum_all(t, sum);
#else
    parts[t] = sum;
    workgroupBarrier();
    for (var lane = 1u; lane < LANES; lane++) {
        sum += parts[t / LANES * LANES + lane];
    }
#end
    if t % LANES == 0u && col < $COLS {
        output[row * $COLS + col] = sum;
    }
}
