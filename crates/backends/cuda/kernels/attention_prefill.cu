// Flash attention for runs of tokens, causal or not.
//
// `store_heads` transforms the heads, and writes keys and values to the cache and queries to scratch. Then a
// block takes one head of one span, 16 queries a warp, and walks over the keys with a running softmax. Values
// load while scores are computed, and the next keys while the values are used.

#include "attention_levels.cuh"
#include "attention_softmax.cuh"

// A block for each row and role, and a warp for each head.
template <int D, bool QUANTIZED> DEVICE void store_heads(const Attention& p) {
    constexpr u32 WIDTH = KEY_WIDTH<D, QUANTIZED>;
    admit_next_kernel();
    Row row = p.step->row(blockIdx.x);
    Role role = Role(blockIdx.y);
    Turn<D> turn(p, role, row.position);
    u32 heads = role == QUERY ? p.heads : p.kv_heads;
    u32 place = p.causal ? row.position : blockIdx.x;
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

constexpr u32 SPAN_THREADS = 128;

// How many share a multiprocessor.
constexpr u32 span_blocks(int d) { return d <= 64 ? 4 : d <= 128 ? 3 : 2; }

template <int D, bool QUANTIZED> DEVICE void attend_spans(const Attention& p) {
    // The padding spreads the rows of a matrix over the banks.
    constexpr int KEYS = D > 128 ? 32 : 64, STRIDE = D + 8, WIDTH = KEY_WIDTH<D, QUANTIZED>;
    __shared__ __align__(128) u16 keys[KEYS * STRIDE], values[KEYS * STRIDE];
    admit_next_kernel();
    // The last queries see the most keys, so they start first.
    Span span = p.step->span(p.step->spans - 1 - blockIdx.x / p.heads);
    Row row = p.step->row(span.row);
    const u32* pages = p.page_table(row);
    u32 head = blockIdx.x % p.heads, kv_head = head / (p.heads / p.kv_heads);
    u32 lane = lane_id(), t = lane % 4, first_query = 16 * warp_id();
    u32 lowest = p.causal ? p.lowest_seen(row.position) : span.sequence_row;
    u32 end = p.causal ? row.position + span.count : span.sequence_end;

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

    u32 q[D / 16][4];
    UNROLL for (int h = 0; h < 2; h++) {
        u32 query = min(first_query + lane / 4 + 8 * h, span.count - 1);
        const u32* pairs = (const u32*)(p.queries + (u64(span.row + query) * p.heads + head) * D);
        UNROLL for (int s = 0; s < D / 16; s++) q[s][h] = pairs[8 * s + t], q[s][2 + h] = pairs[8 * s + 4 + t];
    }

    Softmax softmax(p, row, span, first_query);
    float sums[D / 8][4] = {};
    for (u32 first = lowest / KEYS * KEYS; first < end; first += KEYS) {
        await_load(keys);
        load(values, first, PAGE_TOKENS * WIDTH);
        bool busy = first_query < span.count;
        u32 weights[KEYS / 16][4];
        if (busy) {
            float scores[KEYS / 2] = {}, fades[2];
            UNROLL for (int s = 0; s < D / 16; s += 2) {
                UNROLL for (int n = 0; n < KEYS / 8; n++) {
                    uint4 b = load_matrices(keys + (8 * n + lane % 8) * STRIDE + 16 * s + lane / 8 * 8);
                    mma(scores + 4 * n, q[s], b.x, b.y);
                    mma(scores + 4 * n, q[s + 1], b.z, b.w);
                }
            }
            softmax.weigh(p, scores, first, fades);
            UNROLL for (int i = 0; i < D / 2; i++) sums[i / 4][i % 4] *= fades[i / 2 % 2];
            UNROLL for (int i = 0; i < KEYS / 4; i++) weights[i / 4][i % 4] = pack(scores[2 * i], scores[2 * i + 1]);
        }
        await_load(values);
        if (first + KEYS < end) load(keys, first + KEYS, 0);
        UNROLL for (int s = 0; s < KEYS / 16 && busy; s++) {
            UNROLL for (int n = 0; n < D / 8; n += 2) {
                uint4 b = load_matrices_transposed(values + (16 * s + lane % 16) * STRIDE + 8 * n + lane / 16 * 8);
                mma(sums[n], weights[s], b.x, b.y);
                mma(sums[n + 1], weights[s], b.z, b.w);
            }
        }
    }
    softmax.store<D>(p, span, first_query, head, [&](int i) -> float& { return sums[i / 4][i % 4]; });
}

#define PREFILL_AS(NAME, D, QUANTIZED)                                                                   \
    KERNEL store_heads_##NAME(PARAMETERS Attention p) { store_heads<D, QUANTIZED>(p); }                  \
    KERNEL __launch_bounds__(SPAN_THREADS, span_blocks(D)) attend_spans_##NAME(PARAMETERS Attention p) { \
        attend_spans<D, QUANTIZED>(p);                                                                   \
    }
#define PREFILL(D) PREFILL_AS(D, D, false) PREFILL_AS(q8_0_##D, D, true)

FOR_HEAD_SIZES(PREFILL)
