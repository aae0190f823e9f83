// Gate and up of all the experts that a few tokens chose, and of the shared expert, with the teams of `matvec`.
//
// A token's results lie side by side in one row, each already times its expert's weight, so that `experts_down`
// has one long product to do. A segment is one buffer of a stack; the shared expert is a stack of one. Rows of
// another buffer wrap around past ROWS, and are left out.

#include base
#include step
#include reduce
#include input
#include formats
#include activations
#include choices
#include team
#if GATING
#include gating
#end
#write output: array<f32>
#if SCORED
#read shared_score: array<f32>
#end

// Of this workgroup's expert: where it starts in its stack, where its results go, and its weight.
var<private> expert_row: u32;
var<private> destination: u32;
var<private> expert_weight: f32;

#each s SEGMENTS
fn finish$s(token: u32, row: u32, sums: vec2<f32>) {
    let col = $FIRST_ROW + row - expert_row;
    if row < $ROWS && col < $STRIDE {
#if GATING
        output[destination + col] = expert_weight * join(destination / $STRIDE, expert_row / $STRIDE, col, sums);
#else
        output[destination + col] = expert_weight * activate(sums.x) * sums.y;
#end
    }
}
#end

fn run(t: u32, group: u32) {
    let token = group / $GROUPS;
    if token >= row_count() {
        return;
    }
#each s SEGMENTS
    if group % $GROUPS < $END_GROUP {
        const BLOCKS = ($END_GROUP - $FIRST_GROUP) / $RANKS;
        let own = group % $GROUPS - $FIRST_GROUP;
#if SHARED
        let start = 0u;
        expert_weight = sigmoid(shared_score[token]);
#else
        let start = expert_of(token, own / BLOCKS) * $STRIDE;
        expert_weight = weight_of(token, own / BLOCKS);
#end
        expert_row = start;
        destination = token * $OUTPUT_COLS + $FIRST_COL + own / BLOCKS * $STRIDE;
        let first_row = start + own % BLOCKS * $GROUP_ROWS - $FIRST_ROW;
        if first_row + $GROUP_ROWS - 1u < $ROWS + $GROUP_ROWS - 1u {
            segment$s(t, first_row, token, token + 1u);
        }
        return;
    }
#end
}
