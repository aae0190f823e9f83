// How one token's context is split over blocks, and how their parts of its softmax are put together.
#pragma once

#include "attention_selection.cuh"

// As many as have room for their units in shared memory.
constexpr u32 decode_warps(int d) {
    if (d > 256) return HOPPER ? 4 : HAS_ASYNC_COPY ? 2 : 1;
    return (d > 128 ? 4 : 8) / (HAS_ASYNC_COPY || d < 128 ? 1 : 2);
}

// The number of the last position that a token sees.
template <Variant V> DEVICE u32 last_seen(const Attention& p, u32 position) {
    return V == SELECTED ? Selection(p, 0, position).last : position;
}

template <int D> struct Splitting {
    u32 lowest, units_each, splits;

    // Merging costs about as much as two more rounds, so short contexts stay whole.
    DEVICE Splitting(const Attention& p, u32 position) : lowest(p.lowest_seen(position)) {
        u32 units = position / UNIT + 1 - lowest / UNIT;
        units_each = units <= 2 * decode_warps(D) ? units : max(decode_warps(D), div_ceil(units, p.most_splits));
        splits = div_ceil(units, units_each);
    }
};

// A softmax over some of the positions, for four values of one head. In memory a head has its D sums, then its largest
// score and total weight, and then two values of padding.
struct Share {
    float2 largest_and_total;
    float4 sums;

    template <int AT_ONCE, class Read> DEVICE static Share merged(u32 count, Read read) {
        float largest = NO_SCORE, total = 0;
        float4 sums = {};
        for (u32 first = 0; first < count; first += AT_ONCE) {
            Share parts[AT_ONCE];
            float most = largest;
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                parts[i] = first + i < count ? read(first + i) : Share{{NO_SCORE, 0}};
                most = fmaxf(most, parts[i].largest_and_total.x);
            }
            float fade = fast_exp2(largest - most);
            largest = most, total *= fade, sums = {sums.x * fade, sums.y * fade, sums.z * fade, sums.w * fade};
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                float weight = fast_exp2(parts[i].largest_and_total.x - most);
                float4 more = parts[i].sums;
                total += weight * parts[i].largest_and_total.y;
                sums.x += weight * more.x, sums.y += weight * more.y;
                sums.z += weight * more.z, sums.w += weight * more.w;
            }
        }
        return {{largest, total}, sums};
    }

    DEVICE Share with_sink(float sink) const {
        return merged<2>(2, [&](u32 i) { return i == 0 ? *this : Share{{sink, 1}}; });
    }

    // Where the block's sequence keeps one split of one head.
    template <int D> DEVICE static float* of_split(const Attention& p, u32 head, u32 split) {
        return p.partial_sums + ((blockIdx.x * p.heads + head) * p.most_splits + split) * (D + 4);
    }

    template <int D> DEVICE static Share read_split(const Attention& p, u32 head, u32 split, u32 col) {
        const float* own = of_split<D>(p, head, split);
        return {__ldcg((const float2*)(own + D)), __ldcg((const float4*)(own + col))};
    }

    // Writes the result, once this is over all positions. `gates` are those of its four values, if there are any.
    DEVICE void store(const Attention& p, u32 row, u32 head, u32 col, const float* gates) const {
        float values[4] = {sums.x, sums.y, sums.z, sums.w};
        UNROLL for (u32 i = 0; i < 4; i++) {
            float value = __fdividef(values[i], largest_and_total.y);
            if (p.gate) value *= sigmoid(gates[i]);
            if (col + i < p.head_dim) p.output[p.place(row, head) + col + i] = value;
        }
    }
};

constexpr u32 MERGE_FOURS = 8, MERGE_WAYS = 8;
// Enough for one round of loads when two key heads share an H100.
constexpr int MERGED_AT_ONCE = 9;

// Merges a deep context's splits, which are too many for one block to read. The grid is sequences × heads × D / 32.
template <int D, Variant V> DEVICE void merge_splits(const Attention& p) {
    __shared__ Share shares[MERGE_WAYS][MERGE_FOURS];
    admit_next_kernel();
    u32 index = p.single_row(), head = blockIdx.y, four = threadIdx.x % MERGE_FOURS, way = threadIdx.x / MERGE_FOURS;
    u32 splits = Splitting<D>(p, last_seen<V>(p, p.step->row(index).position)).splits;
    u32 col = 4 * (blockIdx.z * MERGE_FOURS + four);
    bool is_idle = blockIdx.x >= p.step->tokens || splits == 1;
    // Even idle blocks wait, since the next kernel waits only for this one.
    await_inputs();
    if (is_idle) return;
    float gates[4];
    UNROLL for (u32 i = 0; i < 4; i++)
        gates[i] = p.gate && col + i < p.head_dim ? p.gate[p.place(index, head) + col + i] : 0;
    shares[way][four] = Share::merged<MERGED_AT_ONCE>(div_ceil(splits - min(way, splits), MERGE_WAYS), [&](u32 i) {
        return Share::read_split<D>(p, head, way + i * MERGE_WAYS, col);
    });
    __syncthreads();
    if (way == 0)
        Share::merged<MERGE_WAYS>(MERGE_WAYS, [&](u32 i) { return shares[i][four]; }).store(p, index, head, col, gates);
}
