// A product whose tokens all go through the same matrices: up to three of one format.

#define SEGMENT_ARGUMENTS(n)                                                                            \
    global const uchar* restrict weights##n, global const float* restrict bias##n, global float* output##n, \
        uint rows##n, uint column##n, uint width##n
#define SEGMENT(n) segment_of(weights##n, bias##n, output##n, rows##n, column##n, width##n)

// `activation` is 0 unless the product is gated. `gain` and `residual` may be null.
#define PRODUCT_ARGUMENTS                                                                          \
    global const float* restrict input, uint cols, global const float* restrict gain, float epsilon, \
        uint activation, global const float* restrict residual, SEGMENT_ARGUMENTS(0),              \
        SEGMENT_ARGUMENTS(1), SEGMENT_ARGUMENTS(2), uint tokens

INLINE Work work_of(uint span, uint tile_tokens, uint tokens, bool gated, Segment a, Segment b, Segment c) {
    uint turns = tile_tokens == 1 ? 1 : groups_of(tokens, tile_tokens), group = get_group_id(0);
    Work work = {spans_of(group / turns, span, gated, a, b, c), group % turns * tile_tokens, tokens, 0};
    return work;
}

#define WORK(span, tile_tokens) work_of(span, tile_tokens, tokens, activation, SEGMENT(0), SEGMENT(1), SEGMENT(2))
#define INPUT_OF(token) (input + (token) * cols)
#define FINISH(spans, token, r, sums) finish(spans, activation, residual, token, r, sums)
