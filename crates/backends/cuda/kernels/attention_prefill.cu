// Flash attention for runs of tokens, causal or not.
//
// `store_heads` transforms the heads, and writes keys and values to the cache and queries to scratch. Then a
// block takes one head of one span, 16 queries a warp, and walks over the keys with a running softmax. Values
// load while scores are computed, and the next keys while the values are used.

#include "heads.cuh"

// A block for each row and role, and a warp for each head.
template <int D> DEVICE void store_heads(const Attention& p) {
    admit_next_kernel();
    Row row = p.step->row(blockIdx.x);
    Role role = Role(blockIdx.y);
    Turn<D> turn(p, role, row.position);
    u32 heads = role == QUERY ? p.heads : p.kv_heads;
    u16* first = role == QUERY ? p.queries + u64(blockIdx.x) * heads * D
                               : p.key_at<D>(p.page_table(row), 0, p.causal ? row.position : blockIdx.x);
    if (role == VALUE) first += PAGE_TOKENS * D;
    await_inputs();
    for (u32 head = warp_id(); head < heads; head += blockDim.x / 32) {
        turn.apply(p, p.head(role, blockIdx.x, head), first + u64(head) * (role == QUERY ? D : 2 * PAGE_TOKENS * D));
    }
}

constexpr u32 SPAN_THREADS = 128;

template <int D> DEVICE void attend_spans(const Attention& p) {
    // The padding spreads the rows of a matrix over the banks.
    constexpr int KEYS = D > 128 ? 32 : 64, STRIDE = D + 8;
    __shared__ __align__(16) u16 keys[KEYS * STRIDE], values[KEYS * STRIDE];
    admit_next_kernel();
    // The last queries see the most keys, so they start first.
    Span span = p.step->span(p.step->spans - 1 - blockIdx.x / p.heads);
    if (p.causal && span.is_one_token()) return;
    Row row = p.step->row(span.row);
    const u32* pages = p.page_table(row);
    u32 head = blockIdx.x % p.heads, kv_head = head / (p.heads / p.kv_heads);
    u32 lane = lane_id(), t = lane % 4, first_query = 16 * warp_id();
    u32 lowest = p.causal ? p.lowest_seen(row.position) : span.sequence_row;
    u32 end = p.causal ? row.position + span.count : span.sequence_end;

    // Entries that the span does not see may hold anything, so they load as zeros.
    auto load = [&](u16* to, u32 first, u32 offset) {
        const u16* from = p.key_at<D>(pages, kv_head, first) + offset;
        UNROLL for (int i = 0; i < KEYS * D / 8; i += SPAN_THREADS) {
            u32 key = (i + threadIdx.x) / (D / 8), col = (i + threadIdx.x) % (D / 8) * 8;
            copy_16(to + key * STRIDE + col, from + key * D + col, first + key - lowest < end - lowest);
        }
        commit_copies();
    };
    await_inputs();
    load(keys, lowest / KEYS * KEYS, 0);

    u32 q[D / 16][4], from[2], to[2];
    UNROLL for (int h = 0; h < 2; h++) {
        u32 query = min(first_query + lane / 4 + 8 * h, span.count - 1);
        from[h] = p.causal ? p.lowest_seen(row.position + query) : lowest;
        to[h] = p.causal ? row.position + query + 1 : end;
        const u32* pairs = (const u32*)(p.queries + (u64(span.row + query) * p.heads + head) * D);
        UNROLL for (int s = 0; s < D / 16; s++) q[s][h] = pairs[8 * s + t], q[s][2 + h] = pairs[8 * s + 4 + t];
    }

    float sums[D / 8][4] = {}, largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
    for (u32 first = lowest / KEYS * KEYS; first < end; first += KEYS) {
        await_copies<0>();
        __syncthreads();
        load(values, first, PAGE_TOKENS * D);
        bool busy = first_query < span.count;
        u32 weights[KEYS / 16][4];
        if (busy) {
            float scores[KEYS / 8][4] = {};
            UNROLL for (int s = 0; s < D / 16; s += 2) {
                UNROLL for (int n = 0; n < KEYS / 8; n++) {
                    uint4 b = load_matrices(keys + (8 * n + lane % 8) * STRIDE + 16 * s + lane / 8 * 8);
                    mma(scores[n], q[s], b.x, b.y);
                    mma(scores[n], q[s + 1], b.z, b.w);
                }
            }
            UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i / 4][i % 4] *= p.exp2_scale();
            if (first < from[1] || first + KEYS > to[0]) {
                UNROLL for (int i = 0; i < KEYS / 2; i++) {
                    u32 key = first + i / 4 * 8 + 2 * t + i % 2, h = i / 2 % 2;
                    if (key - from[h] >= to[h] - from[h]) scores[i / 4][i % 4] = -infinity();
                }
            }
            UNROLL for (int h = 0; h < 2; h++) {
                float most = largest[h];
                UNROLL for (int n = 0; n < KEYS / 8; n++)
                    most = fmaxf(most, fmaxf(scores[n][2 * h], scores[n][2 * h + 1]));
                most = over_lanes<Most, 1, 4>(most);
                float fade = fast_exp2(largest[h] - most);
                largest[h] = most, total[h] *= fade;
                UNROLL for (int n = 0; n < D / 8; n++) sums[n][2 * h] *= fade, sums[n][2 * h + 1] *= fade;
                UNROLL for (int n = 0; n < KEYS / 8; n++) {
                    float one = fast_exp2(scores[n][2 * h] - most), two = fast_exp2(scores[n][2 * h + 1] - most);
                    total[h] += one + two;
                    weights[n / 2][n % 2 * 2 + h] = pack(one, two);
                }
            }
        }
        await_copies<0>();
        __syncthreads();
        if (first + KEYS < end) load(keys, first + KEYS, 0);
        UNROLL for (int s = 0; s < KEYS / 16 && busy; s++) {
            UNROLL for (int n = 0; n < D / 8; n += 2) {
                uint4 b = load_matrices_transposed(values + (16 * s + lane % 16) * STRIDE + 8 * n + lane / 16 * 8);
                mma(sums[n], weights[s], b.x, b.y);
                mma(sums[n + 1], weights[s], b.z, b.w);
            }
        }
    }

    UNROLL for (int h = 0; h < 2; h++) {
        u32 query = first_query + lane / 4 + 8 * h;
        float share = 1 / over_lanes<Sum, 1, 4>(total[h]);
        float* output = p.output + (u64(span.row + query) * p.heads + head) * p.head_dim;
        UNROLL for (int n = 0; n < D / 8 && query < span.count; n++) {
            u32 col = 8 * n + 2 * t;
            float2 pair = {sums[n][2 * h] * share, sums[n][2 * h + 1] * share};
            if (p.head_dim == D) *(float2*)(output + col) = pair;
            if (p.head_dim < D && col < p.head_dim) output[col] = pair.x;
            if (p.head_dim < D && col + 1 < p.head_dim) output[col + 1] = pair.y;
        }
    }
}

#define PREFILL(D)                                                                                                    \
    KERNEL store_heads_##D(PARAMETERS Attention p) { store_heads<D>(p); }                                             \
    KERNEL __launch_bounds__(SPAN_THREADS, D <= 64 ? 4 : D <= 128 ? 3 : 2) attend_spans_##D(PARAMETERS Attention p) { \
        attend_spans<D>(p);                                                                                           \
    }

FOR_HEAD_SIZES(PREFILL)
