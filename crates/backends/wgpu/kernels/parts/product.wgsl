// The end of a matrix product: biases, the gate, the residual and the store. `sums` has a product
// for each matrix of the segment.

#if GATED
#include activations
#end
#if RESIDUAL
#read residual: array<f32>
#end

#each s SEGMENTS
#write output$s: array<f32>
#each b BIASES
#read bias$s$b: array<f32>
#end

fn finish$s(token: u32, row: u32, sums: vec2<f32>) {
    if row >= $ROWS {
        return;
    }
    let col = $FIRST_ROW + row;
    var results = sums;
#each b BIASES
    results[$MATRIX] += bias$s$b[col];
#end
#if GATED
    results.x = activate(results.x) * results.y;
#end
#if RESIDUAL
    results.x += residual[token * $WIDTH + col];
#end
    output$s[token * $WIDTH + col] = results.x;
}
#end
