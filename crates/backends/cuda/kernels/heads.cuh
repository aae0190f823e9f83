// What the attention kernels share: the cache's layout, and the norm and rope of a head.
//
// A cache is F16 as [page][kv head][keys, values][position][D], where D is the head's size padded with
// zeros to one that has kernels. attention_levels.cuh describes a cache in 8 bits.
#pragma once

#include "activations.cuh"
#include "reduce.cuh"
#include "step.cuh"

// The positions that a decoding warp takes at a time.
constexpr u32 UNIT = 16;

// A value of a head becomes own × itself + other × its partner.
struct Mix {
    float own, other;
    u32 partner;
};

struct Transform {
    const float *gain, *angles;  // Either may be missing.
    u32 rotary_dim, adjacent;
    float epsilon;

    DEVICE Mix mix(u32 position, u32 i) const {
        Mix mix = {1, 0, i};
        if (i < rotary_dim) {
            u32 pairs = rotary_dim / 2, second = adjacent ? i % 2 : i >= pairs;
            u32 pair = adjacent ? i / 2 : i - second * pairs;
            const float* row = angles + u64(position) * rotary_dim;
            mix = {row[pair], second ? row[pairs + pair] : -row[pairs + pair],
                   adjacent ? i ^ 1
                   : second ? pair
                            : i + pairs};
        }
        if (gain) mix.own *= gain[i], mix.other *= gain[mix.partner];
        return mix;
    }
};

enum Role : u32 { QUERY, KEY, VALUE };

constexpr float LOG2_E = 1.44269504089f;

// Below every score, yet finite, so that a row with nothing seen so far has weights of zero.
constexpr float NO_SCORE = -1e30f;

// A range of places in the cache.
struct Seen {
    u32 lowest, end;
};

// What a kernel does beyond plain attention. Each is compiled apart, so that none slows another down. All but PLAIN
// take sinks.
enum Variant : u32 { PLAIN, SINKS, BIASED, SELECTED };

struct Attention {
    const Step* step;
    const float *inputs[3], *gate;  // The gate may be missing.
    float* output;
    u16 *cache, *queries;
    float* partial_sums;
    u32* counters;
    Transform transforms[3];
    u32 heads, kv_heads, head_dim, window, table;
    u32 tables;  // With none, the cache is scratch, in which a row's place is its number.
    float scale;
    u32 mixed;  // Whether some sequence has several tokens.
    u32 most_splits, merges_later;  // Of one token's context, and whether `merge_splits` follows.
    const float *sinks, *bias_queries, *bias_table, *groups;  // Any may be missing.
    u64* masks;                                               // For each row and page, the positions that it sees.
    u32 sink_stride, bias_reach, bias_width;
    u32 chosen, group_bits, mask_stride;
    u32 is_stored;  // Whether `store_heads` has run.
    u32 ahead;      // The most later rows of its sequence that a query sees.

    // The row of the block's sequence, in a grid whose first side is the sequences with one token.
    DEVICE u32 single_row() const { return mixed ? step->span(blockIdx.x).row : blockIdx.x; }

    // Where a head starts in the output and in the gate.
    DEVICE u64 place(u32 row, u32 head) const { return (u64(row) * heads + head) * head_dim; }

    DEVICE u32 lowest_seen(u32 position) const { return position < window ? 0 : position + 1 - window; }

    // What the queries from `first` to `last` of a span see between them. `row` is the span's first.
    DEVICE Seen seen(const Row& row, const Span& span, u32 first, u32 last) const {
        u32 origin = tables ? 0 : span.sequence_row, later = min(ahead, span.sequence_end - 1 - span.row - last);
        return {origin + lowest_seen(row.position + first), origin + row.position + last + 1 + later};
    }

    // Its entries are `tables` words apart.
    DEVICE const u32* page_table(const Row& row) const { return step->at(row.pages + table); }

    DEVICE const float* head(Role role, u32 row, u32 head) const {
        return inputs[role] + (u64(row) * (role == QUERY ? heads : kv_heads) + head) * head_dim;
    }

    // The key at `place`. Its value lies PAGE_TOKENS × WIDTH further. In 8 bits, `place` must start a unit.
    template <int WIDTH> DEVICE u16* key_at(const u32* pages, u32 kv_head, u32 place) const {
        u32 page = tables ? pages[place / PAGE_TOKENS * tables] : place / PAGE_TOKENS;
        return cache + ((u64(page) * kv_heads + kv_head) * 2 * PAGE_TOKENS + place % PAGE_TOKENS) * WIDTH;
    }

    DEVICE float exp2_scale() const { return scale * LOG2_E; }

    // As an exponent of two, like the scaled scores.
    DEVICE float sink(u32 row, u32 head) const { return sinks ? sinks[row * sink_stride + head] * LOG2_E : NO_SCORE; }

    // Adds the relative bias to scaled scores. Number i has the query that `query(i)` numbers in the step.
    template <int COUNT, class Query, class Distance>
    DEVICE void add_bias(float (&scores)[COUNT], Query query, Distance distance) const {
        ROLLED for (u32 col = 0; col < bias_width; col++) {
            UNROLL for (int i = 0; i < COUNT; i++) {
                float entry = distance(i) < bias_reach ? bias_table[distance(i) * bias_width + col] : 0;
                scores[i] += LOG2_E * bias_queries[u64(query(i)) * bias_width + col] * entry;
            }
        }
    }

    // Without a cache, the bias is a row for each head, with a column for each distance of up to `bias_reach` either way.
    DEVICE float distance_bias(u32 head, int distance) const {
        int furthest = bias_reach;
        return LOG2_E * bias_table[head * bias_width + furthest + max(min(distance, furthest), -furthest)];
    }
};

// A warp's means to transform heads at one position. Making one reads nothing that a kernel writes.
template <int D> struct Turn {
    Mix mixes[D / 32];
    Role role;

    DEVICE Turn(const Attention& p, Role role, u32 position) : role(role) {
        UNROLL for (int j = 0; j < D / 32; j++) {
            u32 i = 32 * j + lane_id();
            mixes[j] = i < p.head_dim ? p.transforms[role].mix(position, i) : Mix{};
        }
    }

    // A lane gets one of every 32 values.
    DEVICE void apply(const Attention& p, const float* head, float (&values)[D / 32]) const {
        float squares = 0;
        UNROLL for (int j = 0; j < D / 32; j++) {
            bool inside = 32 * j + lane_id() < p.head_dim;
            float own = inside ? head[32 * j + lane_id()] : 0, other = inside ? head[mixes[j].partner] : 0;
            squares += own * own;
            values[j] = mixes[j].own * own + mixes[j].other * other;
        }
        const Transform& transform = p.transforms[role];
        float factor = transform.gain ? rsqrtf(over_lanes<Sum>(squares) / p.head_dim + transform.epsilon) : 1;
        UNROLL for (int j = 0; j < D / 32; j++) values[j] *= factor;
    }
};

template <int COUNT> DEVICE void store_halves(u16* halves, const float (&values)[COUNT]) {
    UNROLL for (int j = 0; j < COUNT; j++) halves[32 * j + lane_id()] = pack(values[j], 0);
}

// Heads of 512 have only the plain variant.
#define FOR_HEAD_SIZES(DEFINE) DEFINE(32) DEFINE(64) DEFINE(96) DEFINE(128) DEFINE(256)
