// Matrices times TOKENS rows of input, for decode. Compiled once for each NAME.
//
// A group takes two tiles. A thread follows one row of each through every SLICES-th unit, so the eight
// threads of a slice read 128 neighbouring bytes of weights and the same input. The slices meet once, in
// local memory. With NORMED the input's RMS norm is folded in: the gain on the way, the divisor at the end.

kernel GROUP(TILE_ROWS * SLICES) void NAME(PRODUCT_ARGUMENTS) {
    // The two products and the sum of squares.
    local float4 partial[TOKENS][SLICES][TILE_ROWS];
    uint t = get_local_id(0), lane = t % TILE_ROWS, slice = t / TILE_ROWS;
    Work work = WORK(TILE_ROWS, TOKENS);
    uint units = work.idle ? 0 : groups_of(cols, 32);
    Row row = row_in(work.spans, false, lane, cols), other = row_in(work.spans, true, lane, cols);

    global const float* inputs[TOKENS];
    UNROLL for (uint i = 0; i < TOKENS; i++) inputs[i] = INPUT_OF(min(work.first_token + i, work.end_token - 1));
    float4 sums[TOKENS], other_sums[TOKENS], squares[TOKENS];
    UNROLL for (uint i = 0; i < TOKENS; i++) sums[i] = other_sums[i] = squares[i] = 0.0f;
#pragma unroll 1
    for (uint unit = slice; unit < units; unit += SLICES) {
        UNROLL for (uint run = 0; run < 2; run++) {
            uint column = column_of(unit, run);
            float16 w = run_of(row, unit, run), v = run_of(other, unit, run);
            UNROLL for (uint i = 0; i < TOKENS; i++) {
                float16 x = sixteen_of(inputs[i], column, cols);
#if NORMED
                squares[i] = add_products(squares[i], x, x);
                x *= sixteen_of(gain, column, cols);
#endif
                sums[i] = add_products(sums[i], w, x);
                other_sums[i] = add_products(other_sums[i], v, x);
            }
        }
    }
    UNROLL for (uint i = 0; i < TOKENS; i++) {
        partial[i][slice][lane] = (float4)(total(sums[i]), total(other_sums[i]), total(squares[i]), 0.0f);
    }
    SYNC();

    if (!work.idle && slice < TOKENS && work.first_token + slice < work.end_token) {
        float4 sum = 0.0f;
        for (uint i = 0; i < SLICES; i++) sum += partial[slice][i][lane];
#if NORMED
        sum *= rsqrt(sum.z / cols + epsilon);
#endif
        FINISH(work.spans, work.first_token + slice, lane, sum.xy);
    }
}
