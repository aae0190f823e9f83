// Attention for one new token of each sequence, with its norm, rope and cache write, in one launch.
//
// Up to eight query heads that share a key head are the columns of the tensor cores' right operand, so the
// cache is read once for all of them. A warp takes 16 positions at a time straight into registers, the first
// while the projections still run. A long context is split over blocks, and the last to finish merges them.
// Blocks that a short context leaves idle share the query heads instead.

#include "heads.cuh"

constexpr u32 BLOCK_HEADS = 8, UNIT = 16;
// Past this many blocks for one head, merging takes longer than reading. Tuned on an H100.
constexpr u32 MOST_SPLITS = 32;
constexpr u32 decode_warps(int d) { return d > 128 ? 4 : 8; }

// The keys or the values of a unit. Lane 4g + t has positions g and g + 8, and values 8t to 8t + 7 of every 32.
template <int D> struct Unit {
    uint4 rows[2][D / 32];

    DEVICE void read(int h, const u16* row) {
        UNROLL for (int i = 0; i < D / 32; i++) rows[h][i] = ((const uint4*)row)[4 * i + lane_id() % 4];
    }

    // Entries outside `lowest` to `end` may hold anything, so they read as zeros.
    DEVICE void load(const u16* first_row, u32 first, u32 lowest, u32 end) {
        UNROLL for (int h = 0; h < 2; h++) {
            u32 own = lane_id() / 4 + 8 * h;
            UNROLL for (int i = 0; i < D / 32; i++) rows[h][i] = {};
            if (first + own - lowest < end - lowest) read(h, first_row + own * D);
        }
    }
};

// A softmax over some of the positions, for four values of one head.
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
                sums.x += weight * more.x, sums.y += weight * more.y, sums.z += weight * more.z, sums.w += weight * more.w;
            }
        }
        return {{largest, total}, sums};
    }
};

// The grid is sequences × groups of heads × the blocks that one group may use.
template <int D> DEVICE void attend_token(const Attention& p) {
    constexpr u32 WARPS = decode_warps(D), STRIDE = D + 4;
    // The queries, then the new key and value. Rows of heads that do not exist reach only their own columns.
    __shared__ __align__(16) u16 fresh[BLOCK_HEADS + 2][D + 32];
    // Each warp's sums for each head, then its largest score and total weight.
    __shared__ __align__(16) float shares[WARPS][BLOCK_HEADS][STRIDE], gates[BLOCK_HEADS][D];
    admit_next_kernel();
    u32 index = p.mixed ? p.step->span(blockIdx.x).row : blockIdx.x;
    Row row = p.step->row(index);
    if (blockIdx.x >= p.step->spans) return;
    const u32* pages = p.page_table(row);
    u32 group = p.heads / p.kv_heads, batches = div_ceil(group, BLOCK_HEADS);
    u32 kv_head = blockIdx.y / batches, skipped = blockIdx.y % batches * BLOCK_HEADS;
    u32 heads = min(BLOCK_HEADS, group - skipped);

    // Merging costs about as much as two more rounds, so short contexts stay whole.
    u32 lowest = p.lowest_seen(row.position), units = row.position / UNIT + 1 - lowest / UNIT;
    u32 per_split = units <= 2 * WARPS ? units : max(WARPS, div_ceil(units, min(gridDim.z, MOST_SPLITS)));
    u32 splits = div_ceil(units, per_split), split = blockIdx.z, part = 0;
    // At best a block has a warp for each of its queries, for the key and for the value.
    if (heads > WARPS - 2) {
        u32 per_part = div_ceil(heads, min(div_ceil(heads, WARPS - 2), gridDim.z / splits));
        part = blockIdx.z / splits, split = blockIdx.z % splits;
        if (part * per_part >= heads) return;
        skipped += part * per_part, heads = min(per_part, heads - part * per_part);
    }
    if (split >= splits) return;
    u32 first_head = kv_head * group + skipped, warp = warp_id(), lane = lane_id(), g = lane / 4, t = lane % 4;
    u32 start = (lowest / UNIT + split * per_split) * UNIT, end = min(start + per_split * UNIT, row.position + 1);
    bool has_newest = end > row.position;

    Unit<D> keys, values;
    u32 first = start + warp * UNIT;
    if (first < end) {
        const u16* key = p.key_at<D>(pages, kv_head, first);
        keys.load(key, first, lowest, row.position), values.load(key + PAGE_TOKENS * D, first, lowest, row.position);
    }
    auto warm = [&](u32 first) {
        if (first >= end) return;
        const u16* key = p.key_at<D>(pages, kv_head, first);
        UNROLL for (u32 at = 0; at < UNIT * D; at += 512)
            prefetch(key + at + 16 * lane), prefetch(key + PAGE_TOKENS * D + at + 16 * lane);
    };
    warm(first + WARPS * UNIT);
    u16* newest = p.key_at<D>(pages, kv_head, row.position);
    auto role_of = [&](u32 task) { return task < heads ? QUERY : task == heads ? KEY : VALUE; };
    Turn<D> turn(p, role_of(warp), row.position);

    await_inputs();
    for (u32 task = warp; task < heads + 2 * has_newest; task += WARPS) {
        if (role_of(task) != turn.role) turn = Turn<D>(p, role_of(task), row.position);
        bool is_gated = p.gate && task < heads;
        float gate[D / 32];
        UNROLL for (u32 j = 0; j < D / 32; j++) {
            u64 place = (u64(index) * p.heads + first_head + task) * p.head_dim;
            gate[j] = is_gated && 32 * j + lane < p.head_dim ? p.gate[place + 32 * j + lane] : 0;
        }
        turn.apply(p, p.head(turn.role, index, task < heads ? first_head + task : kv_head),
                   fresh[task < heads ? task : BLOCK_HEADS + task - heads]);
        UNROLL for (u32 j = 0; j < D / 32 && is_gated; j++) gates[task][32 * j + lane] = gate[j];
    }
    __syncthreads();
    if (has_newest && skipped == 0 && threadIdx.x < D / 4) {
        u32 which = threadIdx.x / (D / 8), at = threadIdx.x % (D / 8);
        ((uint4*)(newest + which * PAGE_TOKENS * D))[at] = ((const uint4*)fresh[BLOCK_HEADS + which])[at];
    }

    // A lane has heads 2t and 2t + 1.
    float sums[D / 16][4] = {}, largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
    while (first < end) {
        u32 next = first + WARPS * UNIT;
        const u16* next_key = next < end ? p.key_at<D>(pages, kv_head, next) : nullptr;
        warm(next + WARPS * UNIT);
        UNROLL for (int h = 0; h < 2; h++) {
            if (first + g + 8 * h == row.position) keys.read(h, fresh[BLOCK_HEADS]);
        }
        float scores[4] = {}, more[4] = {};
        UNROLL for (int i = 0; i < D / 32; i++) {
            uint4 q = ((const uint4*)fresh[g])[4 * i + t], upper = keys.rows[0][i], lower = keys.rows[1][i];
            mma(scores, {upper.x, lower.x, upper.y, lower.y}, q.x, q.y);
            mma(more, {upper.z, lower.z, upper.w, lower.w}, q.z, q.w);
        }
        if (next_key) keys.load(next_key, next, lowest, row.position);
        UNROLL for (int i = 0; i < 4; i++) {
            bool seen = first + g + i / 2 * 8 - lowest <= row.position - lowest;
            scores[i] = seen ? (scores[i] + more[i]) * p.exp2_scale() : -infinity();
        }
        UNROLL for (int e = 0; e < 2; e++) {
            float most = fmaxf(largest[e], over_lanes<Most, 4, 32>(fmaxf(scores[e], scores[2 + e])));
            float fade = fast_exp2(largest[e] - most);
            scores[e] = fast_exp2(scores[e] - most), scores[2 + e] = fast_exp2(scores[2 + e] - most);
            largest[e] = most, total[e] = total[e] * fade + scores[e] + scores[2 + e];
            UNROLL for (int n = 0; n < D / 16; n++) sums[n][e] *= fade, sums[n][2 + e] *= fade;
        }
        u32 b0 = transposed(pack(scores[0], scores[1])), b1 = transposed(pack(scores[2], scores[3]));
        UNROLL for (int h = 0; h < 2; h++) {
            if (first + g + 8 * h == row.position) values.read(h, fresh[BLOCK_HEADS + 1]);
        }
        UNROLL for (int i = 0; i < D / 32; i++) {
            uint4 upper = values.rows[0][i], lower = values.rows[1][i];
            mma(sums[2 * i], {transposed(upper.x), transposed(upper.y), transposed(lower.x), transposed(lower.y)}, b0,
                b1);
            mma(sums[2 * i + 1], {transposed(upper.z), transposed(upper.w), transposed(lower.z), transposed(lower.w)},
                b0, b1);
        }
        if (next_key) values.load(next_key + PAGE_TOKENS * D, next, lowest, row.position);
        first = next;
    }

    UNROLL for (int e = 0; e < 2; e++) {
        float* own = shares[warp][2 * t + e];
        UNROLL for (int n = 0; n < D / 8; n++)
            own[n / 4 * 32 + g / 2 * 8 + n % 4 * 2 + g % 2] = sums[n / 2][n % 2 * 2 + e];
        total[e] = over_lanes<Sum, 4, 32>(total[e]);
        if (g == 0) own[D] = largest[e], own[D + 1] = total[e];
    }
    __syncthreads();

    // The number in the grid of the first block that has these heads.
    u32 place = (blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z + part * splits;
    auto partial = [&](u32 split, u32 head) { return p.partial_sums + ((place + split) * BLOCK_HEADS + head) * STRIDE; };
    auto store = [&](u32 head, u32 col, Share share) {
        float* output = p.output + (u64(index) * p.heads + first_head + head) * p.head_dim;
        float sums[4] = {share.sums.x, share.sums.y, share.sums.z, share.sums.w};
        UNROLL for (u32 i = 0; i < 4; i++) {
            float value = __fdividef(sums[i], share.largest_and_total.y);
            if (p.gate) value *= sigmoid(gates[head][col + i]);
            if (col + i < p.head_dim) output[col + i] = value;
        }
    };
    for (u32 at = 4 * threadIdx.x; at < heads * D; at += 4 * 32 * WARPS) {
        u32 head = at / D, col = at % D;
        Share share = Share::merged<WARPS>(WARPS, [&](u32 w) {
            return Share{*(const float2*)(shares[w][head] + D), *(const float4*)(shares[w][head] + col)};
        });
        if (splits == 1) {
            store(head, col, share);
            continue;
        }
        float* own = partial(split, head);
        *(float4*)(own + col) = share.sums;
        if (col == 0) *(float2*)(own + D) = share.largest_and_total;
    }
    if (splits == 1 || !arrives_last(p.counters + place, splits)) return;
    for (u32 at = 4 * threadIdx.x; at < heads * D; at += 4 * 32 * WARPS) {
        store(at / D, at % D, Share::merged<(D > 128 ? 32 : 16)>(splits, [&](u32 split) {
                  const float* own = partial(split, at / D);
                  return Share{__ldcg((const float2*)(own + D)), __ldcg((const float4*)(own + at % D))};
              }));
    }
}

#define DECODE(D) \
    KERNEL __launch_bounds__(32 * decode_warps(D), 2) attend_token_##D(PARAMETERS Attention p) { attend_token<D>(p); }

FOR_HEAD_SIZES(DECODE)
