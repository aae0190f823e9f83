// What every program starts with. All grids have one dimension.

#define GROUP(threads) __attribute__((reqd_work_group_size(threads, 1, 1)))
#define INLINE static inline __attribute__((always_inline))
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)

#if UNROLLS
#define UNROLL _Pragma("unroll")
#else
#define UNROLL
#endif

INLINE uint groups_of(uint count, uint size) {
    return (count + size - 1) / size;
}

// The step, as the gpu crate's `step` module lays it out.
#define BATCH global const uint4* restrict batch

INLINE uint batch_word(BATCH, uint at) {
    return ((global const uint*)batch)[at];
}

// Id, position, the word where its page tables start, its row of the rope tables.
INLINE uint4 batch_token(BATCH, uint row) {
    return batch[2 + row];
}

// The page that holds `position` of the token's sequence.
INLINE uint batch_page(BATCH, uint4 token, uint table, uint position) {
    return batch_word(batch, token.z + table + position / PAGE_TOKENS * batch[1].z);
}

// The three entries of an output.
INLINE global const uint4* batch_output(BATCH, uint output) {
    return batch + batch[0].z + 3 * output;
}

// Its first row, its rows, and the rows at which its sequence starts and ends.
INLINE uint4 batch_tile(BATCH, uint tile) {
    return batch[batch[0].w + tile];
}

// Its first row, its rows, the slot that it reads or NO_STATE, and the slot that it writes.
INLINE uint4 batch_sequence(BATCH, uint sequence) {
    return batch[batch[1].w + 1 + sequence];
}

// Defines a function that gives all THREADS threads of a group the combination of their values.
// OpenCL 1.2 has no shuffles, so it takes two rounds through `shared`, which holds REDUCTION_SLOTS.
#define REDUCTION_SLOTS (THREADS + 16)
#define REDUCTION(name, type, combine)                                                         \
    INLINE type name(local type* shared, type value) {                                         \
        uint t = get_local_id(0);                                                              \
        shared[t] = value;                                                                     \
        SYNC();                                                                                \
        if (t < 16) {                                                                          \
            for (uint i = 1; i < THREADS / 16; i++) value = combine(value, shared[t + 16 * i]); \
            shared[THREADS + t] = value;                                                       \
        }                                                                                      \
        SYNC();                                                                                \
        value = shared[THREADS];                                                               \
        for (uint i = 1; i < 16; i++) value = combine(value, shared[THREADS + i]);             \
        return value;                                                                          \
    }
#define PLUS(a, b) ((a) + (b))

// Unlike `fmin` and `fmax` these keep a NaN, so a limit does not hide one.
INLINE float smaller(float a, float b) {
    return a < b || isnan(a) ? a : b;
}

INLINE float larger(float a, float b) {
    return a > b || isnan(a) ? a : b;
}

INLINE float sigmoid(float x) {
    return 1.0f / (1.0f + exp(-x));
}

INLINE float activate(uint activation, float x) {
    switch (activation) {
        case SILU: return x / (1.0f + exp(-x));
        // 0.5 + 0.5 tanh(y) is the logistic function of 2y.
        case GELU_TANH: return x / (1.0f + exp(-1.5957691216f * (x + 0.044715f * x * x * x)));
        case GELU_ERF: return x * (0.5f + 0.5f * erf(x * M_SQRT1_2_F));
        default: return tanh(x);
    }
}
