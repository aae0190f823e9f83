// The ops that work value by value or row by row. They only move memory, with neighbouring threads on
// neighbouring values. `count` is the number of values written.

REDUCTION(group_sum, float, PLUS)

// A group normalizes one run of `len` values. `bias` may be null.
kernel GROUP(THREADS) void norm(global const float* restrict input, global float* restrict output,
                                global const float* gain, global const float* bias, uint len, uint centred,
                                float epsilon) {
    local float shared[REDUCTION_SLOTS];
    uint t = get_local_id(0), start = get_group_id(0) * len;
    float sum = 0.0f, squares = 0.0f;
    for (uint i = t; centred && i < len; i += THREADS) sum += input[start + i];
    float mean = group_sum(shared, sum) / len;
    for (uint i = t; i < len; i += THREADS) squares += (input[start + i] - mean) * (input[start + i] - mean);
    float factor = rsqrt(group_sum(shared, squares) / len + epsilon);
    for (uint i = t; i < len; i += THREADS) {
        output[start + i] = (input[start + i] - mean) * factor * gain[i] + (bias ? bias[i] : 0.0f);
    }
}

kernel GROUP(THREADS) void activation(global const float* input, global float* output, uint function, uint count) {
    uint at = get_global_id(0);
    if (at < count) output[at] = activate(function, input[at]);
}

kernel GROUP(THREADS) void pairwise(global const float* a, global const float* b, global float* output,
                                    uint multiplies, uint count) {
    uint at = get_global_id(0);
    if (at < count) output[at] = multiplies ? a[at] * b[at] : a[at] + b[at];
}

// Multiplies `values`, in place, by the SiLU or else the sigmoid of `gates`.
kernel GROUP(THREADS) void gate(global float* values, global const float* gates, uint by_silu, uint count) {
    uint at = get_global_id(0);
    if (at < count) values[at] *= by_silu ? activate(SILU, gates[at]) : sigmoid(gates[at]);
}

// With `sets`, the angles have so many for each row, and do not go by position.
kernel GROUP(THREADS) void rope(BATCH, global const float* input, global float* output, uint width, uint head_dim,
                                global const float* angles, uint sets, uint rotary, uint adjacent, uint count) {
    uint at = get_global_id(0), i = at % head_dim;
    if (at >= count) return;
    uint row = at / width, set = sets ? row * sets + at % width / head_dim % sets : batch_token(batch, row).w;
    Transform transform = {0, angles + set * rotary, rotary, adjacent, 1.0f};
    output[at] = transformed(input + (at - i), transform, i);
}

// Makes a row for each output: the wanted row itself, or the mean or maximum of the rows from there.
kernel GROUP(THREADS) void pool(BATCH, global const float* input, global float* output, uint width, uint pooling,
                                uint count) {
    uint at = get_global_id(0), column = at % width;
    if (at >= count) return;
    global const uint4* wanted = batch_output(batch, at / width);
    uint first = wanted[0].x, end = pooling == POOL_FIRST ? first + 1 : wanted[2].w;
    float result = input[first * width + column];
    for (uint row = first + 1; row < end; row++) {
        float value = input[row * width + column];
        result = pooling == POOL_MAX ? fmax(result, value) : result + value;
    }
    output[at] = pooling == POOL_MEAN ? result / (end - first) : result;
}
