// An expression, or with SUMS its sums. `lower/map.rs` writes EXPRESSION, which uses `row` and `column`, and the
// OPERANDS that it takes. Terms stay in registers, and neighbouring threads take neighbouring columns.

INLINE float reciprocal(float x) {
    return 1.0f / x;
}

INLINE float signed_root(float x) {
    return copysign(sqrt(fabs(x)), x);
}

#if SUMS
// A `team` of threads, which divides THREADS, adds up one run.
kernel GROUP(THREADS) void sum(BATCH, OPERANDS, global float* restrict output, uint width, uint run, uint team,
                               uint count) {
    local float shares[THREADS];
    uint t = get_local_id(0), at = get_group_id(0) * (THREADS / team) + t / team;
    uint row = at / width, first = at % width * run, end = at < count ? first + run : first;
    float share = 0.0f;
    for (uint column = first + t % team; column < end; column += team) share += EXPRESSION;
    shares[t] = share;
    SYNC();
    if (at < count && t % team == 0) {
        for (uint i = 1; i < team; i++) share += shares[t + i];
        output[at] = share;
    }
}
#else
kernel GROUP(THREADS) void map(BATCH, OPERANDS, global float* restrict output, uint width, uint count) {
    uint at = get_global_id(0), row = at / width, column = at % width;
    if (at < count) output[at] = EXPRESSION;
}
#endif
