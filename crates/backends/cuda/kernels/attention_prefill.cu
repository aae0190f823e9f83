// Flash attention for runs of tokens, causal or not.
//
// `store_heads` transforms the heads, and writes keys and values to the cache and queries to scratch. Then a
// block takes one head of one span, 16 queries a warp, and walks over the keys with a running softmax. Values
// load while scores are computed, and the next keys while the values are used. A head of 512 is too wide for a
// warp's registers, so two warps take half of its columns each, and add up their parts of the scores.

#include "attention_levels.cuh"
#include "attention_softmax.cuh"

// A block for each row and role, and a warp for each head.
template <int D, bool QUANTIZED> DEVICE void store_heads(const Attention& p) {
    constexpr u32 WIDTH = KEY_WIDTH<D, QUANTIZED>;
    admit_next_kernel();
    Row row = p.step->row(blockIdx.x);
    Role role = Role(blockIdx.y);
    Turn<D> turn(p, role, row.rope_position);
    u32 heads = role == QUERY ? p.heads : p.kv_heads;
    u32 place = p.tables ? row.position : blockIdx.x;
    u16* first = role == QUERY ? p.queries + u64(blockIdx.x) * heads * D
                               : p.key_at<WIDTH>(p.page_table(row), 0, QUANTIZED ? place / UNIT * UNIT : place);
    if (role == VALUE) first += PAGE_TOKENS * WIDTH;
    await_inputs();
    for (u32 head = warp_id(); head < heads; head += blockDim.x / 32) {
        float values[D / 32];
        turn.apply(p, p.head(role, blockIdx.x, head), values);
        u16* own = first + u64(head) * (role == QUERY ? D : 2 * PAGE_TOKENS * WIDTH);
        if (QUANTIZED && role != QUERY) ((Levels<D>*)own)->store(place % UNIT, values);
        else store_halves(own, values);
    }
}

constexpr u32 span_threads(int d) { return d > 256 ? 256 : 128; }

// How many share a multiprocessor.
constexpr u32 span_blocks(int d) { return d <= 64 ? 4 : d <= 128 ? 3 : d <= 256 ? 2 : 1; }

// Adds the scores of the warp that has the other half of the columns. A barrier must come between two calls.
template <int COUNT> DEVICE void add_other_half(float (&scores)[COUNT], float4* room) {
    UNROLL for (int i = 0; i < COUNT; i += 4)
        room[i / 4 * 256 + threadIdx.x] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
    __syncthreads();
    UNROLL for (int i = 0; i < COUNT; i += 4) {
        float4 other = room[i / 4 * 256 + (threadIdx.x ^ 128)];
        scores[i] += other.x, scores[i + 1] += other.y, scores[i + 2] += other.z, scores[i + 3] += other.w;
    }
}

template <int D, bool QUANTIZED, Variant V> DEVICE void attend_spans(const Attention& p) {
    constexpr bool HALVED = D > 256;
    constexpr u32 SPAN_THREADS = span_threads(D);
    constexpr int KEYS = HALVED && !HAS_ASYNC_COPY ? 16 : D > 128 ? 32 : 64, COLS = HALVED ? D / 2 : D;
    // The padding spreads the rows of a matrix over the banks.
    constexpr int STRIDE = D + 8, WIDTH = KEY_WIDTH<D, QUANTIZED>;
    u16 *keys = (u16*)dynamic_shared, *values = keys + KEYS * STRIDE;
    if constexpr (!HALVED) {
        __shared__ __align__(128) u16 own_keys[KEYS * STRIDE], own_values[KEYS * STRIDE];
        keys = own_keys, values = own_values;
    }
    admit_next_kernel();
    // The last queries see the most keys, so they start first.
    Span span = p.step->span(p.step->spans - 1 - blockIdx.x / p.heads);
    Row row = p.step->row(span.row);
    const u32* pages = p.page_table(row);
    u32 head = blockIdx.x % p.heads, kv_head = head / (p.heads / p.kv_heads);
    u32 lane = lane_id(), t = lane % 4, first_query = 16 * warp_id(), first_col = 0;
    if (HALVED) first_col = first_query / 64 * COLS, first_query %= 64;
    Seen seen = p.seen(row, span, 0, span.count - 1);
    u32 lowest = seen.lowest, end = seen.end;

    Widening<D, KEYS, SPAN_THREADS, 32> widening;
    auto places_in = [](u16* rows) { return [=](u32 key, u32 n) { return (uint4*)(rows + key * STRIDE) + n; }; };
    // Entries that the span does not see may hold anything, so they load as zeros.
    auto load = [&](u16* to, u32 first, u32 offset) {
        const u16* from = p.key_at<WIDTH>(pages, kv_head, first) + offset;
        if constexpr (QUANTIZED) {
            widening.fetch(from, first, lowest, end, places_in(to));
        } else {
            UNROLL for (int i = 0; i < KEYS * D / 8; i += SPAN_THREADS) {
                u32 key = (i + threadIdx.x) / (D / 8), col = (i + threadIdx.x) % (D / 8) * 8;
                copy_16(to + key * STRIDE + col, from + key * D + col, first + key - lowest < end - lowest);
            }
        }
        commit_copies();
    };
    auto await_load = [&](u16* rows) {
        await_copies<0>();
        if constexpr (QUANTIZED) widening.finish(places_in(rows));
        __syncthreads();
    };
    await_inputs();
    load(keys, lowest / KEYS * KEYS, 0);

    u32 q[COLS / 16][4];
    UNROLL for (int h = 0; h < 2; h++) {
        u32 query = min(first_query + lane / 4 + 8 * h, span.count - 1);
        const u32* pairs = (const u32*)(p.queries + (u64(span.row + query) * p.heads + head) * D + first_col);
        UNROLL for (int s = 0; s < COLS / 16; s++) q[s][h] = pairs[8 * s + t], q[s][2 + h] = pairs[8 * s + 4 + t];
    }

    Softmax<V> softmax(p, row, span, first_query, head);
    float sums[COLS / 8][4] = {};
    for (u32 first = lowest / KEYS * KEYS; first < end; first += KEYS) {
        await_load(keys);
        load(values, first, PAGE_TOKENS * WIDTH);
        // Halves meet at a barrier, so none of their warps may rest.
        bool busy = HALVED || first_query < span.count;
        u32 weights[KEYS / 16][4];
        if (busy) {
            float scores[KEYS / 2] = {}, fades[2];
            softmax.load_masks(p, first);
            UNROLL for (int s = 0; s < COLS / 16; s += 2) {
                UNROLL for (int n = 0; n < KEYS / 8; n++) {
                    uint4 b = load_matrices(keys + first_col + (8 * n + lane % 8) * STRIDE + 16 * s + lane / 8 * 8);
                    mma(scores + 4 * n, q[s], b.x, b.y);
                    mma(scores + 4 * n, q[s + 1], b.z, b.w);
                }
            }
            if constexpr (HALVED) add_other_half(scores, (float4*)(values + KEYS * STRIDE));
            softmax.template weigh<V == BIASED && !QUANTIZED>(p, scores, first, fades);
            UNROLL for (int i = 0; i < COLS / 2; i++) sums[i / 4][i % 4] *= fades[i / 2 % 2];
            UNROLL for (int i = 0; i < KEYS / 4; i++) weights[i / 4][i % 4] = pack(scores[2 * i], scores[2 * i + 1]);
        }
        await_load(values);
        if (first + KEYS < end) load(keys, first + KEYS, 0);
        UNROLL for (int s = 0; s < KEYS / 16 && busy; s++) {
            UNROLL for (int n = 0; n < COLS / 8; n += 2) {
                uint4 b =
                    load_matrices_transposed(values + first_col + (16 * s + lane % 16) * STRIDE + 8 * n + lane / 16 * 8);
                mma(sums[n], weights[s], b.x, b.y);
                mma(sums[n + 1], weights[s], b.z, b.w);
            }
        }
    }
    softmax.template store<COLS, D>(p, span, first_query, first_col, [&](int i) -> float& { return sums[i / 4][i % 4]; });
}

#define ATTEND_SPANS(NAME, D, V)                                                                        \
    KERNEL __launch_bounds__(span_threads(D), span_blocks(D)) NAME##_##D(PARAMETERS Attention p) {      \
        attend_spans<D, false, V>(p);                                                                   \
    }                                                                                                   \
    KERNEL __launch_bounds__(span_threads(D), span_blocks(D)) NAME##_q8_0_##D(PARAMETERS Attention p) { \
        attend_spans<D, true, V>(p);                                                                    \
    }
#define PREFILL(D)                                                                   \
    KERNEL store_heads_##D(PARAMETERS Attention p) { store_heads<D, false>(p); }     \
    KERNEL store_heads_q8_0_##D(PARAMETERS Attention p) { store_heads<D, true>(p); } \
    ATTEND_SPANS(attend_spans, D, PLAIN)
#define PREFILL_VARIANTS(D) ATTEND_SPANS(attend_spans_biased, D, BIASED) ATTEND_SPANS(attend_spans_selected, D, SELECTED)

FOR_HEAD_SIZES(PREFILL)
PREFILL(512)
FOR_HEAD_SIZES(PREFILL_VARIANTS)
// The bias makes a warp spill registers, which the one published size with sinks alone is spared.
ATTEND_SPANS(attend_spans_sinks, 64, SINKS)
