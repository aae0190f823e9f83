// Matrices times many rows of input, for prefill.
//
// A group computes two spans of 64 rows for 64 tokens. For each unit it unpacks the weights once into
// local memory, beside the input, both with the column outermost. A thread keeps 8 rows by 4 tokens in
// registers, and reads three vectors for every 32 products. The next unit is fetched meanwhile.

kernel GROUP(THREADS) void matmul(PRODUCT_ARGUMENTS) {
    local float4 weights[32][2 * MATMUL_SPAN / 4];
    local float4 inputs[32][MATMUL_TOKENS / 4];
    Work work = WORK(MATMUL_SPAN, MATMUL_TOKENS);
    uint t = get_local_id(0), units = work.idle ? 1 : groups_of(cols, 32);

    // This thread fetches one run of one row, and half a run of one token.
    uint r = t % (2 * MATMUL_SPAN), token = t % MATMUL_TOKENS;
    uint run = t / (2 * MATMUL_SPAN), within = t / MATMUL_TOKENS % 2 * 8;
    Row row = row_in(work.spans, r >= MATMUL_SPAN, r % MATMUL_SPAN, cols);
    global const float* x = INPUT_OF(min(work.first_token + token, work.end_token - 1));
    float next_weights[16], next_inputs[8];
    vstore16(run_of(row, 0, run), 0, next_weights);
    vstore8(eight_of(x, column_of(0, run) + within, cols), 0, next_inputs);

    uint row_quad = t % 16, token_quad = t / 16;
    float8 sum0 = 0.0f, sum1 = 0.0f, sum2 = 0.0f, sum3 = 0.0f;
    for (uint unit = 0; unit < units; unit++) {
        UNROLL for (uint i = 0; i < 16; i++) ((local float*)weights[16 * run + i])[r] = next_weights[i];
        UNROLL for (uint i = 0; i < 8; i++) ((local float*)inputs[16 * run + within + i])[token] = next_inputs[i];
        SYNC();
        uint next = min(unit + 1, units - 1);
        vstore16(run_of(row, next, run), 0, next_weights);
        vstore8(eight_of(x, column_of(next, run) + within, cols), 0, next_inputs);
        UNROLL for (uint k = 0; k < 32; k++) {
            float8 w = (float8)(weights[k][row_quad], weights[k][MATMUL_SPAN / 4 + row_quad]);
            float4 four = inputs[k][token_quad];
            sum0 += w * four.x;
            sum1 += w * four.y;
            sum2 += w * four.z;
            sum3 += w * four.w;
        }
        SYNC();
    }

    // The results leave through a short loop, which keeps the activation functions out of the code 15 times.
    float sums[4][8];
    vstore8(sum0, 0, sums[0]);
    vstore8(sum1, 0, sums[1]);
    vstore8(sum2, 0, sums[2]);
    vstore8(sum3, 0, sums[3]);
#pragma unroll 1
    for (uint i = 0; i < 16; i++) {
        uint done = work.first_token + 4 * token_quad + i / 4;
        float2 pair = (float2)(sums[i / 4][i % 4], sums[i / 4][4 + i % 4]);
        if (!work.idle && done < work.end_token) FINISH(work.spans, done, 4 * row_quad + i % 4, pair);
    }
}
