// The end of a matrix product: biases, the gate, the residual and the store. `sums` has a product
// for each matrix of the segment.

#if GATED
#include activations
#end
#if GATING
#include gating
#end
#if RESIDUAL
#read residual: array<f32>
#end

#each s SEGMENTS
#write output$s: array<f32>
#each b BIASES
#read bias$s$b: array<f32>
#end

fn finish$s(line: u32, row: u32, sums: vec2<f32>) {
#if GROUPED
    let token = pair_at(line);
    let col = $FIRST_ROW + row - expert_row;
    if row >= $ROWS || col >= $WIDTH {
        return;
    }
#else
    let token = line;
    let col = $FIRST_ROW + row;
    if row >= $ROWS {
        return;
    }
#end
    var results = sums;
#each b BIASES
    results[$MATRIX] += bias$s$b[col];
#end
#if GATING
    results.x = join(token, expert_row / $STRIDE, col, results);
#elif GATED
    results.x = activate(results.x) * results.y;
#end
#if RESIDUAL
    results.x += residual[token * $WIDTH + col];
#end
    output$s[token * $WIDTH + col] = results.x;
}
#end
