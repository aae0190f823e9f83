// A product with a stack of experts. Its tokens are pairs, and a group takes a tile of one expert's pairs.
//
// `order` and `tiles` come from `expert_sort`. Where they are null, each pair is a tile of its own. The host does
// not know the choices, so it launches `turns` tiles, the most that there can be.
//
// A stack in several buffers takes a launch for each, which holds `rows` of the stack's rows from `first_row`.
// An expert may lie in more than one.

#if EXTENDED
// The tables of biases may be null, and `numbers` are the choices that give their rows. `gating` is 0 for a plain one
// and for the product that has none. Otherwise the caps are its two numbers.
#define EXTENDED_ARGUMENTS                                                                                  \
    global const float* restrict biases, global const float* restrict other_biases,                        \
        global const float* restrict numbers, uint gating, float cap, float other_cap,
#else
#define EXTENDED_ARGUMENTS
#endif

// `pairs_per_input` pairs share a row of the input. Without an `activation`, `other_stack` is not read.
#define PRODUCT_ARGUMENTS                                                                                  \
    global const float* restrict input, uint cols, uint pairs_per_input, uint activation,                  \
        global const uchar* restrict stack, global const uchar* restrict other_stack, uint first_row,      \
        uint rows, uint stride, global float* output, uint width, global const float* restrict choices,    \
        uint chosen, global const uint* restrict order, global const uint4* restrict tiles, EXTENDED_ARGUMENTS uint turns

// The expert, where its pairs start and end in `order`, and 1 for a turn that has no tile.
INLINE uint4 tile_of(global const float* choices, uint chosen, global const uint4* tiles, uint turn) {
    if (!tiles) return (uint4)(expert_of(choices, chosen, turn), turn, turn + 1, 0);
    return turn < tiles[0].x ? tiles[1 + turn] : (uint4)(0, 0, 1, 1);
}

// `held` describes the buffer: its `column` is its first row in the stack.
INLINE Work work_of(uint4 tile, uint group, uint span, bool gated, Segment held, global const uchar* other_stack,
                    uint stride, uint cols) {
    uint start = tile.x * stride, first = max(start, held.column);
    uint rows = sub_sat(min(start + held.width, held.column + held.rows), first);
    bool idle = tile.w || group * (gated ? span : 2 * span) >= rows;
    // Experts and buffers both start at whole tiles of rows. An idle group gets the buffer's first row.
    uint skipped = idle ? 0 : first - held.column;
    Segment a = {row_of(held.weights, skipped, cols).tile, 0, held.output, idle ? 1 : rows, first - start, held.width};
    Segment b = a;
    b.weights = row_of(other_stack, skipped, cols).tile;
    Work work = {spans_of(idle ? 0 : group, span, gated, a, b, b), tile.y, tile.z, idle};
    return work;
}

#define WORK(span, tile_tokens)                                                                                  \
    work_of(tile_of(choices, chosen, tiles, (uint)get_group_id(0) % turns), (uint)get_group_id(0) / turns, span, \
            activation, segment_of(stack, 0, output, rows, first_row, width), other_stack, stride, cols)
#define PAIR(token) (order ? order[token] : (token))
#define INPUT_OF(token) (input + PAIR(token) / pairs_per_input * cols)

#if EXTENDED
INLINE void finish_extended(Spans spans, uint activation, uint pair, uint r, float2 sums, EXTENDED_ARGUMENTS uint chosen) {
    Segment segment = spans.segment;
    if (spans.first + r >= segment.rows) return;
    if (biases) {
        uint start = expert_of(numbers, chosen, pair) * segment.width + segment.column;
        sums.x += biases[start + spans.first + r];
        sums.y += other_biases[start + min(spans.other_first + r, segment.rows - 1)];
    }
    if (!gating) {
        finish(spans, activation, 0, pair, r, sums);
        return;
    }
    float gate = sums.x, up = sums.y, joined;
    if (gating == CLAMPED) {
        gate = smaller(gate, cap);
        joined = gate * sigmoid(other_cap * gate) * (larger(smaller(up, cap), -cap) + 1.0f);
    } else {
        joined = cap * tanh(gate / cap) * sigmoid(gate) * other_cap * tanh(up / other_cap);
    }
    segment.output[pair * segment.width + segment.column + spans.first + r] = joined;
}

#define FINISH(spans, token, r, sums) \
    finish_extended(spans, activation, PAIR(token), r, sums, biases, other_biases, numbers, gating, cap, other_cap, chosen)
#else
#define FINISH(spans, token, r, sums) finish(spans, activation, 0, PAIR(token), r, sums)
#endif
