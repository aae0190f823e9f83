// Ranks experts by the sigmoid of their score, plus a bias that does not reach their weights.

#if BIASED
#read bias: array<f32>
#end

fn merit_of(row: u32, expert: u32) -> f32 {
    var merit = sigmoid(scores[row * EXPERTS + expert]);
#if BIASED
    merit += bias[expert];
#end
    return merit;
}
