// The indexer: it caches a key for each group of positions, scores the groups for each token, and keeps the best.
//
// Its cache is F16 as [page][group][key], with zeros after each key up to a multiple of 32 values. Keys go straight from
// there to the tensor cores as the left operand, 16 bytes a lane, since any order of the inner index will do if the
// queries have it too. The heads of a few tokens are the right operand's columns. The choice is a radix selection.

#include "reduce.cuh"
#include "step.cuh"

namespace indexer {

constexpr u32 MOST_DIM = 256, TILE_KEYS = 16;
// The padding spreads the queries over the banks.
constexpr u32 QUERY_STRIDE = MOST_DIM + 32;

struct Indexer {
    const Step* step;
    const float *queries, *keys;
    float* output;
    u16* cache;
    float* scores;  // [span][row of the span][group], for the spans of one launch.
    u32 heads, head_dim, group_bits, chosen;
    u32 table, tables, key_stride;
    u32 first_span, span_rows, score_stride;
    u32 head_bits, block_tokens;  // A token has 2^head_bits columns.

    // The groups that are complete for the token at `position`.
    DEVICE u32 complete(u32 position) const { return (position + 1) >> group_bits; }

    DEVICE u16* key(const Row& row, u32 group) const {
        u32 position = group << group_bits, page = step->at(row.pages + table)[position / PAGE_TOKENS * tables];
        return cache + ((u64(page) * PAGE_TOKENS + position % PAGE_TOKENS) >> group_bits) * key_stride;
    }

    DEVICE float* scores_of(u32 span, u32 row) const { return scores + (u64(span) * span_rows + row) * score_stride; }
};

DEVICE uint2 pack_four(float4 four) { return {pack(four.x, four.y), pack(four.z, four.w)}; }

// A block for each row. It also gives the groups of a row that has no more than may be chosen.
KERNEL index_keys(PARAMETERS Indexer p) {
    admit_next_kernel();
    if (blockIdx.x >= p.step->tokens) return;
    Row row = p.step->row(blockIdx.x);
    u32 complete = p.complete(row.position), col = 4 * threadIdx.x;
    bool has_key = complete << p.group_bits == row.position + 1 && col < div_ceil(p.head_dim, 32) * 32;
    u16* key = has_key ? p.key(row, complete - 1) : nullptr;
    await_inputs();
    if (has_key) {
        const float* own = p.keys + u64(blockIdx.x) * p.head_dim + col;
        *(uint2*)(key + col) = pack_four(col < p.head_dim ? *(const float4*)own : float4{});
    }
    for (u32 rank = threadIdx.x; rank < p.chosen && complete <= p.chosen; rank += blockDim.x)
        p.output[u64(blockIdx.x) * p.chosen + rank] = rank < complete ? float(rank) : -1;
}

// The grid is blocks that share the keys × the pieces of a span × spans. A warp takes 16 keys at a time.
KERNEL __launch_bounds__(256, 2) score_groups(PARAMETERS Indexer p) {
    constexpr u32 FOURS = MOST_DIM / 4, AT_ONCE = 8;
    admit_next_kernel();
    u32 skipped = blockIdx.y * p.block_tokens, warps = blockDim.x / 32, g = lane_id() / 4, t = lane_id() % 4;
    // Even idle blocks wait, since the next kernel waits only for this one.
    if (p.first_span + blockIdx.z >= p.step->spans) return await_inputs();
    Span span = p.step->span(p.first_span + blockIdx.z);
    if (skipped >= span.count) return await_inputs();
    Row row = p.step->row(span.row + skipped);
    u32 tokens = min(p.block_tokens, span.count - skipped), end = p.complete(row.position + tokens - 1);
    if (end <= p.chosen || blockIdx.x * warps * TILE_KEYS >= end) return await_inputs();
    u32 first = (blockIdx.x * warps + warp_id()) * TILE_KEYS, columns = div_ceil(tokens << p.head_bits, 8) * 8;
    const u16* own_keys[2];
    auto find_keys = [&](u32 first) {
        UNROLL for (u32 h = 0; h < 2; h++) {
            own_keys[h] = p.key(row, min(first + g + 8 * h, end - 1));
            if (64 * t < p.head_dim) prefetch(own_keys[h] + 64 * t);
        }
    };
    find_keys(first);
    await_inputs();

    u16* queries = (u16*)dynamic_shared;
    for (u32 start = threadIdx.x; start < columns * FOURS; start += AT_ONCE * blockDim.x) {
        float4 fours[AT_ONCE];
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            u32 at = start + i * blockDim.x, token = at / FOURS >> p.head_bits, head = at / FOURS - (token << p.head_bits);
            const float* query = p.queries + (u64(span.row + skipped + token) * p.heads + head) * p.head_dim;
            bool exists = token < tokens && head < p.heads && at % FOURS * 4 < p.head_dim;
            fours[i] = exists ? ((const float4*)query)[at % FOURS] : float4{};
        }
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            u32 at = start + i * blockDim.x;
            if (at < columns * FOURS) ((uint2*)(queries + at / FOURS * QUERY_STRIDE))[at % FOURS] = pack_four(fours[i]);
        }
    }
    __syncthreads();

    u32 token_columns = 1 << p.head_bits;
    for (u32 next; first < end; first = next) {
        uint4 keys[MOST_DIM / 32][2];
        UNROLL for (u32 i = 0; i < MOST_DIM / 16; i++)
            keys[i / 2][i % 2] = i / 2 * 32 < p.head_dim ? __ldcg((const uint4*)own_keys[i % 2] + i / 2 * 4 + t) : uint4{};
        next = first + gridDim.x * warps * TILE_KEYS;
        if (next < end) find_keys(next);
        float sums[2] = {};
        ROLLED for (u32 column = 0; column < columns; column += 8) {
            float dots[4] = {}, more[4] = {};
            UNROLL for (u32 i = 0; i < MOST_DIM / 32; i++) {
                if (32 * i >= p.head_dim) break;
                uint4 b = ((const uint4*)(queries + (column + g) * QUERY_STRIDE))[4 * i + t];
                mma(dots, {keys[i][0].x, keys[i][1].x, keys[i][0].y, keys[i][1].y}, b.x, b.y);
                mma(more, {keys[i][0].z, keys[i][1].z, keys[i][0].w, keys[i][1].w}, b.z, b.w);
            }
            UNROLL for (u32 i = 0; i < 4; i++) sums[i / 2] += fmaxf(dots[i] + more[i], 0);
            if ((column + 8) & (token_columns - 1)) continue;
            u32 token = (column + 2 * t) >> p.head_bits;
            UNROLL for (u32 h = 0; h < 2; h++) {
                UNROLL for (u32 bit = 1; bit < 4; bit *= 2)
                    if (2 * bit < token_columns) sums[h] += __shfl_xor_sync(ALL_LANES, sums[h], bit);
                if (token < tokens && (2 * t & (token_columns - 1)) == 0)
                    p.scores_of(blockIdx.z, skipped + token)[first + g + 8 * h] = sums[h];
                sums[h] = 0;
            }
        }
    }
}

constexpr u32 CHOOSE_THREADS = 512, OWN_SCORES = 16, DIGIT_BITS = 11;

// The grid is the rows of a span × spans. Scores are never negative or NaN, so their bits are in their order. Three
// rounds of counting find the lowest score that is chosen, a digit at a time, and a fourth lists the groups.
KERNEL __launch_bounds__(CHOOSE_THREADS, 2) choose_groups(PARAMETERS Indexer p) {
    constexpr u32 BINS = 1 << DIGIT_BITS;
    static_assert(BINS == 4 * CHOOSE_THREADS);
    // The highest digit has the first bin.
    __shared__ __align__(16) u32 bins[BINS];
    __shared__ u32 lowest, wanted;
    admit_next_kernel();
    if (p.first_span + blockIdx.y >= p.step->spans) return await_inputs();
    Span span = p.step->span(p.first_span + blockIdx.y);
    u32 count = blockIdx.x < span.count ? p.complete(p.step->row(span.row).position + blockIdx.x) : 0;
    if (count <= p.chosen) return await_inputs();
    uint4& own_bins = ((uint4*)bins)[threadIdx.x];
    own_bins = {};
    if (threadIdx.x == 0) lowest = 0, wanted = p.chosen;
    __syncthreads();
    await_inputs();

    // Gives `visit` the thread's neighbouring scores, batch by batch. A lone batch stays in registers.
    u32 scores[OWN_SCORES], loaded = ~0u;
    auto each_batch = [&](auto visit) {
        for (u32 start = 0; start < count; start += OWN_SCORES * CHOOSE_THREADS) {
            u32 first = start + OWN_SCORES * threadIdx.x;
            UNROLL for (u32 i = 0; i < OWN_SCORES && loaded != start; i += 4) {
                uint4 four = first < count ? __ldcg((const uint4*)(p.scores_of(blockIdx.y, blockIdx.x) + first + i)) : uint4{};
                scores[i] = four.x, scores[i + 1] = four.y, scores[i + 2] = four.z, scores[i + 3] = four.w;
            }
            loaded = start;
            visit(first, count - min(first, count));
        }
    };
    ROLLED for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        u32 known = lowest, left = wanted;
        each_batch([&](u32, u32 own) {
            UNROLL for (u32 i = 0; i < OWN_SCORES; i++) {
                u32 digit = (scores[i] ^ known) >> shift;
                if (i < own && digit < BINS) atomicAdd(bins + (BINS - 1 - digit), 1u);
            }
        });
        __syncthreads();
        u32 counts[4] = {own_bins.x, own_bins.y, own_bins.z, own_bins.w}, total;
        own_bins = {};
        u32 higher = sum_before<CHOOSE_THREADS>(counts[0] + counts[1] + counts[2] + counts[3], total);
        UNROLL for (u32 i = 0; i < 4; higher += counts[i++]) {
            if (higher < left && left <= higher + counts[i])
                lowest = known | (BINS - 1 - 4 * threadIdx.x - i) << shift, wanted = left - higher;
        }
        __syncthreads();
    }

    // Higher scores are counted in the high word, and equal ones, of which the first `ties` are chosen, in the low one.
    u32 bar = lowest, ties = wanted;
    float* output = p.output + u64(span.row + blockIdx.x) * p.chosen;
    u64 earlier = 0;
    each_batch([&](u32 first, u32 own) {
        u32 higher = 0, equal = 0;
        UNROLL for (u32 i = 0; i < OWN_SCORES; i++) higher += i < own && scores[i] > bar, equal += i < own && scores[i] == bar;
        u64 total, before = earlier + sum_before<CHOOSE_THREADS>(u64(higher) << 32 | equal, total);
        u32 tied = u32(before), rank = u32(before >> 32) + min(tied, ties);
        UNROLL for (u32 i = 0; i < OWN_SCORES; i++) {
            if (i < own && (scores[i] > bar || scores[i] == bar && tied++ < ties)) output[rank++] = first + i;
        }
        earlier += total;
        __syncthreads();
    });
}

}  // namespace indexer
