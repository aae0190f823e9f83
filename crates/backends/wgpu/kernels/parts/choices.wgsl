// What `route` chose for each token, and what is added to the sum of those experts.

#read choices: array<f32>

fn expert_of(token: u32, rank: u32) -> u32 {
    return u32(choices[2u * token * $CHOSEN + rank]);
}

fn weight_of(token: u32, rank: u32) -> f32 {
    return choices[(2u * token + 1u) * $CHOSEN + rank];
}

#if WIDTH
#if RESIDUAL
#read residual: array<f32>
#end
#if SHARED_RESULT
#read shared_result: array<f32>
#read shared_score: array<f32>
#end
#if DOWN_BIAS
#include down_bias
#end
#write output: array<f32>

fn put_sum(token: u32, col: u32, sum: f32) {
    let at = token * $WIDTH + col;
    var total = sum;
#if DOWN_BIAS
    total += weighed_biases(token, col);
#end
#if SHARED_RESULT
    total += sigmoid(shared_score[token]) * shared_result[at];
#end
#if RESIDUAL
    total += residual[at];
#elif CONTINUES
    total += output[at];
#end
    output[at] = total;
}
#end
