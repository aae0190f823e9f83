// How an expert joins its gate and its second projection, with their biases. With caps, `activate` is tanh.

#if BIASED
#read gate_bias: array<f32>
#read up_bias: array<f32>
#if NUMBERS
#read numbers: array<f32>
#end
#end

// `pair` is a token with one of its experts, and `expert` that one's place in the stack.
fn join(pair: u32, expert: u32, col: u32, products: vec2<f32>) -> f32 {
    var sums = products;
#if BIASED
#if NUMBERS
    let number = u32(numbers[pair / $CHOSEN * 2u * $CHOSEN + pair % $CHOSEN]);
#else
    let number = expert;
#end
    // The rows that pad an expert stay zero.
    let at = number * $INNER + min(col, $INNER - 1u);
    sums += select(vec2(0.0), vec2(gate_bias[at], up_bias[at]), col < $INNER);
#end
#if CLAMPED
    // `min` and `clamp` would drop a NaN.
    let lowered = select(sums, vec2($LIMIT), sums > vec2($LIMIT));
    return lowered.x * sigmoid($ALPHA * lowered.x) * (select(lowered.y, -$LIMIT, lowered.y < -$LIMIT) + 1.0);
#elif CAPPED
    return $GATE_CAP * activate(sums.x / $GATE_CAP) * sigmoid(sums.x) * $UP_CAP * activate(sums.y / $UP_CAP);
#else
    return activate(sums.x) * sums.y;
#end
}
