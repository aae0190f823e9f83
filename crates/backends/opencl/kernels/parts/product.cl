// What the matrix products share: which rows a group takes, and how results are written.
//
// A group takes two spans of rows, so that each input value that it loads is used twice: neighbouring spans
// of one matrix or, in a gated product, the same span of the gate and of the up matrix.
//
// `dense.cl` or `routed.cl` follows this, and defines the kernels' PRODUCT_ARGUMENTS and three macros that use
// them. WORK gives a group its Work, INPUT_OF finds a token's row, and FINISH writes a token's results.

// A matrix, or as much of one as fits in a buffer. Its rows are the output's columns from `column`.
typedef struct {
    global const uchar* weights;
    global const float* bias;
    global float* output;
    uint rows, column, width;
} Segment;

INLINE Segment segment_of(global const uchar* weights, global const float* bias, global float* output,
                          uint rows, uint column, uint width) {
    Segment segment = {weights, bias, output, rows, column, width};
    return segment;
}

typedef struct {
    Segment segment;
    uint first;
    // The second span.
    global const uchar* other_weights;
    global const float* other_bias;
    uint other_first;
} Spans;

// A group's rows, and its tokens, of which it takes as many as its kernel can.
//
// An `idle` group must write nothing, but its rows and tokens can be read. It does not return early, because PoCL
// miscompiles a barrier that may be skipped.
typedef struct {
    Spans spans;
    uint first_token, end_token, idle;
} Work;

INLINE Spans spans_of(uint group, uint span, bool gated, Segment a, Segment b, Segment c) {
    uint in_a = groups_of(a.rows, 2 * span), in_b = groups_of(b.rows, 2 * span);
    Spans spans = {a, group * span, b.weights, b.bias, group * span};
    if (gated) return spans;
    if (group >= in_a + in_b) {
        spans.segment = c;
        group -= in_a + in_b;
    } else if (group >= in_a) {
        spans.segment = b;
        group -= in_a;
    }
    spans.first = 2 * group * span;
    spans.other_weights = spans.segment.weights;
    spans.other_bias = spans.segment.bias;
    spans.other_first = spans.first + span;
    return spans;
}

// Row `r` of the first or the other span. Past the end of the matrix it is the last row again.
INLINE Row row_in(Spans spans, bool other, uint r, uint cols) {
    uint row = min((other ? spans.other_first : spans.first) + r, spans.segment.rows - 1);
    return row_of(other ? spans.other_weights : spans.segment.weights, row, cols);
}

// Eight values of a row. Only float formats have rows that are RAGGED: not whole units, so not aligned.
INLINE float8 eight_of(global const float* row, uint column, uint cols) {
#if RAGGED
    float values[8];
    for (uint i = 0; i < 8; i++) values[i] = column + i < cols ? row[column + i] : 0.0f;
    return vload8(0, values);
#else
    return *(global const float8*)(row + column);
#endif
}

INLINE float16 sixteen_of(global const float* row, uint column, uint cols) {
    return (float16)(eight_of(row, column, cols), eight_of(row, column + 8, cols));
}

// Writes what row `r` of each span gave for a token.
INLINE void finish(Spans spans, uint activation, global const float* residual, uint token, uint r, float2 sums) {
    Segment segment = spans.segment;
    uint row = spans.first + r, other = spans.other_first + r;
    uint at = token * segment.width + segment.column;
    if (row >= segment.rows) return;
    if (segment.bias) sums.x += segment.bias[segment.column + row];
    if (spans.other_bias && other < segment.rows) sums.y += spans.other_bias[segment.column + other];
    if (activation) {
        segment.output[at + row] = activate(activation, sums.x) * sums.y;
        return;
    }
    segment.output[at + row] = residual ? sums.x + residual[at + row] : sums.x;
    if (other < segment.rows) segment.output[at + other] = residual ? sums.y + residual[at + other] : sums.y;
}

INLINE float4 add_products(float4 sums, float16 a, float16 b) {
    sums += a.lo.lo * b.lo.lo;
    sums += a.lo.hi * b.lo.hi;
    sums += a.hi.lo * b.hi.lo;
    return sums + a.hi.hi * b.hi.hi;
}

INLINE float total(float4 sums) {
    return (sums.x + sums.y) + (sums.z + sums.w);
}
