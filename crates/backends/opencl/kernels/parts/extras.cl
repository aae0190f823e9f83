// What attention has only in a program with SINKS, BIAS, DISTANCE_BIAS or SELECTION. Each adds to EXTRA_ARGUMENTS.

#if SINKS
// `sink_stride` is 0 if all tokens have the same sinks. A sink starts the running softmax, with a weight of 1.
#define SINK_ARGUMENTS , global const float* restrict sinks, uint sink_stride
#define SINK(row, head) fmax(sinks[(row) * sink_stride + (head)], -FLT_MAX)
#else
#define SINK_ARGUMENTS
#endif

#if BIAS
// The table has `reach` rows of `bias_width` values.
#define BIAS_ARGUMENTS \
    , global const float* restrict bias_queries, global const float* restrict bias_table, uint reach, uint bias_width
#elif DISTANCE_BIAS
// The table has a row for each head, with a column for each distance of up to `furthest` either way.
#define BIAS_ARGUMENTS , global const float* restrict bias_table, int furthest
#else
#define BIAS_ARGUMENTS
#endif

#if SELECTION
// A row of `choices` has the numbers of `chosen` groups of `span` positions.
#define SELECTION_ARGUMENTS , global const float* restrict choices, uint chosen, uint span
#else
#define SELECTION_ARGUMENTS
#endif

#define EXTRA_ARGUMENTS SINK_ARGUMENTS BIAS_ARGUMENTS SELECTION_ARGUMENTS
