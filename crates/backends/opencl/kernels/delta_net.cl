// Gated DeltaNet's convolution and its recurrence. `norm` and `gate` follow them.
//
// Both kernels go through a sequence's rows in turn, with the state in registers. Each value of a state belongs
// to one thread, which reads it at the start and writes it at the end. So the two slots may be the same.

// A thread takes one channel of one sequence. `history` is [slot][row][channel], with the newest row first.
kernel GROUP(THREADS) void delta_convolve(BATCH, global const float* restrict input,
                                          global const float* restrict table, global float* history,
                                          global float* restrict mixed, uint channels, uint taps, uint sequences) {
    uint at = get_global_id(0), channel = at % channels;
    if (at / channels >= sequences) return;
    uint4 sequence = batch_sequence(batch, at / channels);
    size_t slot_len = (size_t)(taps - 1) * channels;
    // Both are indexed by how many rows back they look.
    float weights[MOST_TAPS], seen[MOST_TAPS];
    UNROLL for (uint i = 0; i < MOST_TAPS; i++) {
        weights[i] = i < taps ? table[(taps - 1 - i) * channels + channel] : 0.0f;
        bool is_kept = i + 1 < taps && sequence.z != NO_STATE;
        seen[i] = is_kept ? history[sequence.z * slot_len + i * channels + channel] : 0.0f;
    }
#pragma unroll 4
    for (uint row = sequence.x; row < sequence.x + sequence.y; row++) {
        UNROLL for (uint i = MOST_TAPS - 1; i > 0; i--) seen[i] = i < taps ? seen[i - 1] : 0.0f;
        seen[0] = input[row * channels + channel];
        float sum = 0.0f;
        UNROLL for (uint i = 0; i < MOST_TAPS; i++) sum += weights[i] * seen[i];
        mixed[row * channels + channel] = activate(SILU, sum);
    }
    UNROLL for (uint i = 0; i < MOST_TAPS; i++) {
        if (i + 1 < taps) history[sequence.w * slot_len + i * channels + channel] = seen[i];
    }
}

// The 16 values of a head from `first`, with zeros past its end.
INLINE float16 slice_of(global const float* head, uint first, uint len) {
    if (first + 16 <= len) return vload16(0, head + first);
    float values[16];
    UNROLL for (uint i = 0; i < 16; i++) values[i] = first + i < len ? head[first + i] : 0.0f;
    return vload16(0, values);
}

// A slice's share of `matrix · x` and of `x · x`.
INLINE float2 products_of(float16 matrix, float16 x) {
    float8 a = matrix.lo * x.lo + matrix.hi * x.hi, b = x.lo * x.lo + x.hi * x.hi;
    return (float2)(dot(a.lo + a.hi, (float4)(1.0f)), dot(b.lo + b.hi, (float4)(1.0f)));
}

INLINE float2 column_sum(local const float2* shares, uint lane) {
    float2 sum = 0.0f;
    UNROLL for (uint i = 0; i < THREADS; i += DELTA_COLUMNS) sum += shares[i + lane];
    return sum;
}

// A group takes DELTA_COLUMNS columns of one value head of one sequence, and a thread 16 keys of one column.
// The threads of a column meet twice for each row: for what the key recalls, and for the answer to the query.
// The lengths of both are summed on the way.
//
// `matrices` is [slot][head][key][column], and holds `heads` value heads from `first_head`. A state in several
// buffers takes a launch for each. Value head `h` has the key head `h / neighbours % key_heads`.
kernel GROUP(THREADS) void delta_rule(BATCH, global const float* restrict mixed, global const float* restrict decays,
                                      global const float* restrict strengths, global const float* restrict decay_bias,
                                      global const float* restrict decay_scale, global float* restrict output,
                                      uint key_heads, uint key_dim, uint value_heads, uint value_dim,
                                      uint neighbours, global float* matrices, uint first_head, uint heads) {
    local float2 recalls[THREADS], answers[THREADS];
    uint t = get_local_id(0), lane = t % DELTA_COLUMNS, first_key = t / DELTA_COLUMNS * 16;
    uint group = get_group_id(0), bands = groups_of(value_dim, DELTA_COLUMNS);
    uint held = group / bands % heads, head = first_head + held, key_head = head / neighbours % key_heads;
    uint4 sequence = batch_sequence(batch, group / bands / heads);
    // Threads past the last column keep zeros, and write nothing.
    uint column = group % bands * DELTA_COLUMNS + lane, keys = column < value_dim ? key_dim : 0;
    uint key_width = key_heads * key_dim, channels = 2 * key_width + value_heads * value_dim;
    size_t slot_len = (size_t)heads * key_dim * value_dim;
    size_t own = ((size_t)held * key_dim + first_key) * value_dim + column;

    float entries[16];
    UNROLL for (uint i = 0; i < 16; i++) {
        bool is_kept = first_key + i < keys && sequence.z != NO_STATE;
        entries[i] = is_kept ? matrices[sequence.z * slot_len + own + i * value_dim] : 0.0f;
    }
    float16 matrix = vload16(0, entries);
    // A sequence has a row. PoCL 5 miscompiles a loop with barriers if it may be skipped.
    uint row = sequence.x;
    do {
        global const float* x = mixed + row * channels;
        float16 query = slice_of(x + key_head * key_dim, first_key, key_dim);
        float16 key = slice_of(x + key_width + key_head * key_dim, first_key, key_dim);
        float value = column < value_dim ? x[2 * key_width + head * value_dim + column] : 0.0f;
        uint at = row * value_heads + head;
        float time = decays[at] + decay_bias[head], strength = sigmoid(strengths[at]);
        matrix *= exp(decay_scale[head] * (fmax(time, 0.0f) + log1p(exp(-fabs(time)))));
        recalls[t] = products_of(matrix, key);
        SYNC();
        float2 recall = column_sum(recalls, lane);
        float factor = rsqrt(recall.y + LENGTH_EPSILON);
        matrix += key * (factor * strength * (value - factor * recall.x));
        answers[t] = products_of(matrix, query);
        SYNC();
        if (t < DELTA_COLUMNS && column < value_dim) {
            float2 answer = column_sum(answers, lane);
            output[at * value_dim + column] = answer.x * rsqrt((answer.y + LENGTH_EPSILON) * key_dim);
        }
    } while (++row < sequence.x + sequence.y);
    vstore16(matrix, 0, entries);
    UNROLL for (uint i = 0; i < 16; i++) {
        if (first_key + i < keys) matrices[sequence.w * slot_len + own + i * value_dim] = entries[i];
    }
}
