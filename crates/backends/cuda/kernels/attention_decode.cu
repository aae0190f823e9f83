// Attention for one new token of each sequence, with its norm, rope, cache write and gate, in one launch.
//
// Up to eight query heads that share a key head are the columns of the tensor cores' right operand, so the
// cache is read once for all of them. A warp streams 16 positions at a time through its own shared memory, the first
// while the projections still run: keys arrive while it uses values, and values while it uses keys. A long context is
// split over blocks, and the last to finish merges them, or `merge_splits` if they are very many. Blocks that a short
// context leaves idle share the query heads. With a selection, nothing can be fetched before the indexer has ended.
//
// The rows of a causal step with few tokens are all taken in this way, once `store_heads` has put them in the cache.

#include "attention_merge.cuh"
#include "attention_units.cuh"

constexpr u32 BLOCK_HEADS = 8;

// The grid is sequences × groups of heads × the blocks that one group may use.
template <int D, bool QUANTIZED, Variant V, class Unit> DEVICE void attend_token(const Attention& p) {
    constexpr u32 WIDTH = KEY_WIDTH<D, QUANTIZED>;
    // At best a block has a warp for each of its queries, for the key and for the value.
    constexpr u32 WARPS = decode_warps(D), FEW_HEADS = WARPS > 4 ? WARPS - 2 : 2;
    // The queries, then the new key and value. Rows of heads that do not exist reach only their own columns.
    __shared__ __align__(16) u16 fresh[BLOCK_HEADS + 2][D + 8];
    __shared__ __align__(16) float gates[BLOCK_HEADS][D];
    __shared__ float sinks[BLOCK_HEADS];
    admit_next_kernel();
    u32 index = p.single_row();
    Row row = p.step->row_or_padding(index);
    if (blockIdx.x >= p.step->tokens) return;
    const u32* pages = p.page_table(row);
    u32 group = p.heads / p.kv_heads, batches = div_ceil(group, BLOCK_HEADS);
    u32 kv_head = blockIdx.y / batches, skipped = blockIdx.y % batches * BLOCK_HEADS;
    u32 heads = min(BLOCK_HEADS, group - skipped), split = blockIdx.z, part = 0;
    u32 last = last_seen<V>(p, row.position);
    Splitting<D> splitting(p, last);
    u32 lowest = splitting.lowest, splits = splitting.splits;
    if (heads > FEW_HEADS) {
        u32 per_part = div_ceil(heads, min(div_ceil(heads, FEW_HEADS), gridDim.z / splits));
        part = blockIdx.z / splits, split = blockIdx.z % splits;
        if (part * per_part >= heads) return;
        skipped += part * per_part, heads = min(per_part, heads - part * per_part);
    }
    if (split >= splits) return;
    u32 first_head = kv_head * group + skipped, warp = warp_id(), lane = lane_id(), g = lane / 4, t = lane % 4;
    u32 start = (lowest / UNIT + split * splitting.units_each) * UNIT, first = start + warp * UNIT;
    u32 end = min(start + splitting.units_each * UNIT, last + 1);
    bool has_newest = end > last;

    union Room {
        Unit units[2];
        float shares[BLOCK_HEADS][D + 4];
    };
    Room* rooms = (Room*)dynamic_shared;
    Unit &keys = rooms[warp].units[0], &values = rooms[warp].units[1];
    // Where a unit's keys lie, or with a selection the entry of the lane's row.
    auto key_at = [&](u32 first) {
        if constexpr (V == SELECTED) {
            return first < end ? Selection(p, index, row.position).entry(pages, first + lane % UNIT) : NO_ENTRY;
        } else {
            return first < end ? (const u16*)p.key_at<WIDTH>(pages, kv_head, first) : nullptr;
        }
    };
    auto fetch = [&](Role role, auto key, u32 first) {
        Unit& unit = role == KEY ? keys : values;
        if constexpr (V == SELECTED) {
            const u16* first_page = p.cache + (2 * kv_head + (role == VALUE)) * PAGE_TOKENS * WIDTH;
            if (first < end) unit.gather(first_page, p.kv_heads, key);
        } else if (key) {
            unit.fetch(key + (role == VALUE) * PAGE_TOKENS * WIDTH, first, lowest, row.position);
        }
        commit_copies();
    };
    decltype(key_at(0)) first_key, next_key;
    if (V != SELECTED) first_key = key_at(first), next_key = key_at(first + WARPS * UNIT);
    u16* newest = p.key_at<WIDTH>(pages, kv_head, QUANTIZED ? row.position / UNIT * UNIT : row.position);
    auto role_of = [&](u32 task) { return task < heads ? QUERY : task == heads ? KEY : VALUE; };
    Turn<D> turn(p, role_of(warp), row.rope_position);
    // The number of the token's own position. One that ends a group which was not chosen has none.
    u32 own_number = last;
    if constexpr (V == SELECTED) {
        await_inputs();
        first_key = key_at(first), next_key = key_at(first + WARPS * UNIT);
        if (Selection(p, index, row.position).position_of(last) != row.position) own_number = NO_ENTRY;
        fetch(KEY, first_key, first), fetch(VALUE, first_key, first);
    } else {
        // Earlier rows of the step may be among the entries. Only the last units can have them.
        if (p.is_stored && !p.mixed && first + UNIT + FEW_TOKENS > row.position) await_inputs();
        fetch(KEY, first_key, first), fetch(VALUE, first_key, first);
        UNROLL for (u32 at = 0; at + 512 <= UNIT * WIDTH && next_key; at += 512)
            prefetch(next_key + at + 16 * lane), prefetch(next_key + PAGE_TOKENS * WIDTH + at + 16 * lane);
        if (V == BIASED && p.sinks && p.sink_stride == 0) prefetch(p.sinks + first_head);
        await_inputs();
    }
    float sink = V != PLAIN && threadIdx.x < heads ? p.sink(index, first_head + threadIdx.x) : 0;
    for (u32 task = warp; task < heads + 2 * has_newest; task += WARPS) {
        if (role_of(task) != turn.role) turn = Turn<D>(p, role_of(task), row.rope_position);
        bool is_gated = p.gate && task < heads;
        float gate[D / 32], turned[D / 32];
        u64 place = p.place(index, first_head + task) + lane;
        UNROLL for (u32 j = 0; j < D / 32; j++)
            gate[j] = is_gated && 32 * j + lane < p.head_dim ? p.gate[place + 32 * j] : 0;
        turn.apply(p, p.head(turn.role, index, task < heads ? first_head + task : kv_head), turned);
        u16* own = fresh[task < heads ? task : BLOCK_HEADS + task - heads];
        if (QUANTIZED && task >= heads) ((Levels<D, 1>*)own)->store(0, turned);
        else store_halves(own, turned);
        UNROLL for (u32 j = 0; j < D / 32 && is_gated; j++) gates[task][32 * j + lane] = gate[j];
    }
    if (V != PLAIN && threadIdx.x < heads) sinks[threadIdx.x] = sink;
    __syncthreads();
    // Other rows of the step may be reading what `store_heads` has written.
    bool stores = has_newest && skipped == 0 && !p.is_stored;
    if constexpr (QUANTIZED) {
        UNROLL for (u32 i = 0; i < 2; i += WARPS) {
            if (!stores || i + warp >= 2) continue;
            auto unit = (Levels<D>*)(newest + (i + warp) * PAGE_TOKENS * WIDTH);
            unit->put(row.position % UNIT, *(const Levels<D, 1>*)fresh[BLOCK_HEADS + i + warp]);
        }
    } else {
        UNROLL for (u32 i = 0; i < D / 4; i += 32 * WARPS) {
            if (!stores || i + threadIdx.x >= D / 4) continue;
            u32 which = (i + threadIdx.x) / (D / 8), at = (i + threadIdx.x) % (D / 8);
            ((uint4*)(newest + which * PAGE_TOKENS * D))[at] = ((const uint4*)fresh[BLOCK_HEADS + which])[at];
        }
    }
    // The widest heads need the registers for their sums, and load the queries for each unit.
    auto load_queries = [&](int i) { return load_matrices(fresh[lane % 8] + 32 * i + lane / 8 * 8); };
    uint4 queries[D / 32];
    UNROLL for (int i = 0; i < D / 32 && D <= 256; i++) queries[i] = load_queries(i);

    // A lane has heads 2t and 2t + 1.
    float sums[D / 16][4] = {}, largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
    while (first < end) {
        u32 next = first + WARPS * UNIT;
        auto later_key = key_at(next + WARPS * UNIT);
        keys.complete(first, lowest, own_number, fresh[BLOCK_HEADS]);
        float scores[4] = {}, more[4] = {};
        UNROLL for (int i = 0; i < D / 32; i++) {
            if (D > 256) queries[i] = load_queries(i);
            auto [one, two] = keys.template squares<false>(i);
            mma(scores, {one.x, one.y, one.z, one.w}, queries[i].x, queries[i].y);
            mma(more, {two.x, two.y, two.z, two.w}, queries[i].z, queries[i].w);
        }
        __syncwarp();
        fetch(KEY, next_key, next);
        UNROLL for (int i = 0; i < 4; i++) {
            bool seen = first + g + i / 2 * 8 - lowest <= last - lowest;
            scores[i] = seen ? (scores[i] + more[i]) * p.exp2_scale() : -infinity();
        }
        if (V == BIASED && first + UNIT + p.bias_reach > last) {
            p.add_bias(
                scores, [&](int i) { return index * p.heads + first_head + min(2 * t + i % 2, heads - 1); },
                [&](int i) { return last - (first + g + i / 2 * 8); });
        }
        UNROLL for (int e = 0; e < 2; e++) {
            float most = fmaxf(largest[e], over_lanes<Most, 4, 32>(fmaxf(scores[e], scores[2 + e])));
            float fade = fast_exp2(largest[e] - most);
            scores[e] = fast_exp2(scores[e] - most), scores[2 + e] = fast_exp2(scores[2 + e] - most);
            largest[e] = most, total[e] = total[e] * fade + scores[e] + scores[2 + e];
            UNROLL for (int n = 0; n < D / 16; n++) sums[n][e] *= fade, sums[n][2 + e] *= fade;
        }
        u32 b0 = transposed(pack(scores[0], scores[1])), b1 = transposed(pack(scores[2], scores[3]));
        values.complete(first, lowest, own_number, fresh[BLOCK_HEADS + 1]);
        UNROLL for (int i = 0; i < D / 32; i++) {
            auto [one, two] = values.template squares<true>(i);
            mma(sums[2 * i], {one.x, one.z, one.y, one.w}, b0, b1);
            mma(sums[2 * i + 1], {two.x, two.z, two.y, two.w}, b0, b1);
        }
        __syncwarp();
        fetch(VALUE, next_key, next);
        first = next, next_key = later_key;
    }

    // Each warp's shares replace its units.
    auto share_of = [&](u32 warp, u32 head) { return rooms[warp].shares[head]; };
    UNROLL for (int e = 0; e < 2; e++) {
        float* own = share_of(warp, 2 * t + e);
        UNROLL for (int n = 0; n < D / 8; n++) own[8 * n + g] = sums[n / 2][n % 2 * 2 + e];
        total[e] = over_lanes<Sum, 4, 32>(total[e]);
        if (g == 0) own[D] = largest[e], own[D + 1] = total[e];
    }
    __syncthreads();
    for (u32 at = 4 * threadIdx.x; at < heads * D; at += 4 * 32 * WARPS) {
        u32 head = at / D, col = at % D;
        Share share = Share::merged<WARPS>(WARPS, [&](u32 warp) {
            return Share{*(const float2*)(share_of(warp, head) + D), *(const float4*)(share_of(warp, head) + col)};
        });
        if (V != PLAIN && p.sinks && split == 0) share = share.with_sink(sinks[head]);
        if (splits == 1) {
            share.store(p, index, first_head + head, col, gates[head] + col);
            continue;
        }
        float* own = Share::of_split<D>(p, first_head + head, split);
        *(float4*)(own + col) = share.sums;
        if (col == 0) *(float2*)(own + D) = share.largest_and_total;
    }
    if (splits == 1 || p.merges_later) return;
    if (!arrives_last(p.counters + (blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z + part, splits)) return;
    for (u32 at = 4 * threadIdx.x; at < heads * D; at += 4 * 32 * WARPS) {
        u32 head = at / D, col = at % D;
        Share::merged<(D > 128 ? 16 : 8)>(splits, [&](u32 split) {
            return Share::read_split<D>(p, first_head + head, split, col);
        }).store(p, index, first_head + head, col, gates[head] + col);
    }
}

#define ATTEND_TOKEN(NAME, D, V)                                                                  \
    KERNEL __launch_bounds__(32 * decode_warps(D), 2) NAME##_##D(PARAMETERS Attention p) {        \
        attend_token<D, false, V, HalfUnit<D>>(p);                                                \
    }                                                                                             \
    KERNEL __launch_bounds__(32 * decode_warps(D), 2) NAME##_q8_0_##D(PARAMETERS Attention p) {   \
        attend_token<D, true, V, LevelUnit<D>>(p);                                                \
    }
#define DECODE(D)                        \
    ATTEND_TOKEN(attend_token, D, PLAIN) \
    KERNEL merge_splits_##D(PARAMETERS Attention p) { merge_splits<D, PLAIN>(p); }
#define DECODE_VARIANTS(D)                           \
    ATTEND_TOKEN(attend_token_biased, D, BIASED)     \
    ATTEND_TOKEN(attend_token_selected, D, SELECTED) \
    KERNEL merge_splits_selected_##D(PARAMETERS Attention p) { merge_splits<D, SELECTED>(p); }

FOR_HEAD_SIZES(DECODE)
DECODE(512)
FOR_HEAD_SIZES(DECODE_VARIANTS)
