// The biases of a token's experts' results, each times its expert's weight.

#read down_bias: array<f32>
#if NUMBERS
#read numbers: array<f32>
#end

fn weighed_biases(token: u32, col: u32) -> f32 {
    var sum = 0.0;
    for (var rank = 0u; rank < $CHOSEN; rank++) {
#if NUMBERS
        let number = u32(numbers[2u * token * $CHOSEN + rank]);
#else
        let number = expert_of(token, rank);
#end
        sum += weight_of(token, rank) * down_bias[number * $WIDTH + col];
    }
    return sum;
}
