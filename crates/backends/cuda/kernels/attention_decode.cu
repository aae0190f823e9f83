// Attention for one new token of each sequence, with its norm, rope and cache write, in one launch.
//
// Up to eight query heads that share a key head are the columns of the tensor cores' right operand, so the
// cache is read once for all of them. A warp takes 16 positions at a time straight into registers, the first
// while the projections still run. A long context is split over blocks, and the last to finish merges them.

#include "heads.cuh"

constexpr u32 BLOCK_HEADS = 8, UNIT = 16;
constexpr u32 decode_warps(int d) { return d > 128 ? 4 : 8; }

// Lane 4g + t has positions g and g + 8, and values 8t to 8t + 7 of every 32.
template <int D> struct Unit {
    uint4 keys[2][D / 32], values[2][D / 32];

    DEVICE void read(int h, const u16* key, const u16* value) {
        UNROLL for (int i = 0; i < D / 32; i++) {
            keys[h][i] = ((const uint4*)key)[4 * i + lane_id() % 4];
            values[h][i] = ((const uint4*)value)[4 * i + lane_id() % 4];
        }
    }

    // Entries outside `lowest` to `end` may hold anything, so they read as zeros.
    DEVICE void load(const u16* first_key, u32 first, u32 lowest, u32 end) {
        UNROLL for (int h = 0; h < 2; h++) {
            u32 own = lane_id() / 4 + 8 * h;
            UNROLL for (int i = 0; i < D / 32; i++) keys[h][i] = values[h][i] = {};
            if (first + own - lowest < end - lowest) read(h, first_key + own * D, first_key + (PAGE_TOKENS + own) * D);
        }
    }
};

// A softmax over some of the positions, for one value of one head.
struct Share {
    float largest, total, sum;

    template <int AT_ONCE, class Read> DEVICE static Share merged(u32 count, Read read) {
        Share all = {NO_SCORE, 0, 0};
        for (u32 first = 0; first < count; first += AT_ONCE) {
            Share parts[AT_ONCE];
            float most = all.largest;
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                parts[i] = first + i < count ? read(first + i) : Share{NO_SCORE, 0, 0};
                most = fmaxf(most, parts[i].largest);
            }
            float fade = fast_exp2(all.largest - most);
            all = {most, all.total * fade, all.sum * fade};
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                float weight = fast_exp2(parts[i].largest - most);
                all.total += weight * parts[i].total, all.sum += weight * parts[i].sum;
            }
        }
        return all;
    }
};

// The grid is spans × groups of heads × splits.
template <int D> DEVICE void attend_token(const Attention& p) {
    constexpr u32 WARPS = decode_warps(D), STRIDE = D + 4;
    // The queries, then the new key and value. Rows of heads that do not exist reach only their own columns.
    __shared__ __align__(16) u16 fresh[BLOCK_HEADS + 2][D + 32];
    // Each warp's sums for each head, then its largest score and total weight.
    __shared__ float shares[WARPS][BLOCK_HEADS][STRIDE];
    admit_next_kernel();
    if (blockIdx.x >= p.step->spans || !p.step->span(blockIdx.x).is_one_token()) return;
    u32 index = p.step->span(blockIdx.x).row;
    Row row = p.step->row(index);
    const u32* pages = p.page_table(row);
    u32 group = p.heads / p.kv_heads, batches = div_ceil(group, BLOCK_HEADS);
    u32 kv_head = blockIdx.y / batches, skipped = blockIdx.y % batches * BLOCK_HEADS;
    u32 first_head = kv_head * group + skipped, heads = min(BLOCK_HEADS, group - skipped);

    // Merging costs about as much as two more rounds, so short contexts stay whole.
    u32 lowest = p.lowest_seen(row.position), units = row.position / UNIT + 1 - lowest / UNIT;
    u32 per_split = units <= 2 * WARPS ? units : max(WARPS, div_ceil(units, gridDim.z));
    u32 splits = div_ceil(units, per_split);
    if (blockIdx.z >= splits) return;
    u32 warp = warp_id(), lane = lane_id(), g = lane / 4, t = lane % 4;
    u32 start = (lowest / UNIT + blockIdx.z * per_split) * UNIT, end = min(start + per_split * UNIT, row.position + 1);
    bool has_newest = end > row.position;

    Unit<D> unit;
    u32 first = start + warp * UNIT;
    if (first < end) unit.load(p.key_at<D>(pages, kv_head, first), first, lowest, row.position);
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
        turn.apply(p, p.head(turn.role, index, task < heads ? first_head + task : kv_head),
                   fresh[task < heads ? task : BLOCK_HEADS + task - heads]);
    }
    __syncthreads();
    if (has_newest && skipped == 0 && threadIdx.x < D / 4) {
        u32 which = threadIdx.x / (D / 8), at = threadIdx.x % (D / 8);
        ((uint4*)(newest + which * PAGE_TOKENS * D))[at] = ((const uint4*)fresh[BLOCK_HEADS + which])[at];
    }

    // A lane has heads 2t and 2t + 1.
    float sums[D / 16][4] = {}, largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
    while (first < end) {
        warm(first + 2 * WARPS * UNIT);
        UNROLL for (int h = 0; h < 2; h++) {
            if (first + g + 8 * h == row.position) unit.read(h, fresh[BLOCK_HEADS], fresh[BLOCK_HEADS + 1]);
        }
        float scores[4] = {}, more[4] = {};
        UNROLL for (int i = 0; i < D / 32; i++) {
            uint4 q = ((const uint4*)fresh[g])[4 * i + t], upper = unit.keys[0][i], lower = unit.keys[1][i];
            mma(scores, {upper.x, lower.x, upper.y, lower.y}, q.x, q.y);
            mma(more, {upper.z, lower.z, upper.w, lower.w}, q.z, q.w);
        }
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
        UNROLL for (int i = 0; i < D / 32; i++) {
            uint4 upper = unit.values[0][i], lower = unit.values[1][i];
            mma(sums[2 * i], {transposed(upper.x), transposed(upper.y), transposed(lower.x), transposed(lower.y)}, b0,
                b1);
            mma(sums[2 * i + 1], {transposed(upper.z), transposed(upper.w), transposed(lower.z), transposed(lower.w)},
                b0, b1);
        }
        first += WARPS * UNIT;
        if (first < end) unit.load(p.key_at<D>(pages, kv_head, first), first, lowest, row.position);
    }

    UNROLL for (int e = 0; e < 2; e++) {
        float* own = shares[warp][2 * t + e];
        UNROLL for (int n = 0; n < D / 8; n++)
            own[n / 4 * 32 + g / 2 * 8 + n % 4 * 2 + g % 2] = sums[n / 2][n % 2 * 2 + e];
        total[e] = over_lanes<Sum, 4, 32>(total[e]);
        if (g == 0) own[D] = largest[e], own[D + 1] = total[e];
    }
    __syncthreads();

    u32 place = blockIdx.x * gridDim.y + blockIdx.y;
    auto partial = [&](u32 split, u32 head) {
        return p.partial_sums + ((place * gridDim.z + split) * BLOCK_HEADS + head) * STRIDE;
    };
    auto store = [&](u32 head, u32 col, Share share) {
        if (col < p.head_dim)
            p.output[(u64(index) * p.heads + first_head + head) * p.head_dim + col] =
                __fdividef(share.sum, share.total);
    };
    for (u32 at = threadIdx.x; at < heads * D; at += 32 * WARPS) {
        u32 head = at / D, col = at % D;
        Share share = Share::merged<WARPS>(
            WARPS, [&](u32 w) { return Share{shares[w][head][D], shares[w][head][D + 1], shares[w][head][col]}; });
        if (splits == 1) {
            store(head, col, share);
            continue;
        }
        float* own = partial(blockIdx.z, head);
        own[col] = share.sum;
        if (col == 0) own[D] = share.largest, own[D + 1] = share.total;
    }
    if (splits == 1 || !arrives_last(p.counters + place, splits)) return;
    for (u32 at = threadIdx.x; at < heads * D; at += 32 * WARPS) {
        store(at / D, at % D, Share::merged<16>(splits, [&](u32 split) {
                  const float* own = partial(split, at / D);
                  float2 both = __ldcg((const float2*)(own + D));
                  return Share{both.x, both.y, __ldcg(own + at % D)};
              }));
    }
}

#define DECODE(D) \
    KERNEL __launch_bounds__(32 * decode_warps(D), 2) attend_token_##D(PARAMETERS Attention p) { attend_token<D>(p); }

FOR_HEAD_SIZES(DECODE)
