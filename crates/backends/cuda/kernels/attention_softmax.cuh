// The running softmax of a warp's 16 queries, over scores as the tensor cores leave them.
#pragma once

#include "heads.cuh"

// A lane has two queries, eight apart.
template <Variant V> struct Softmax {
    // The places that each sees.
    u32 from[2], to[2];
    float largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
    // Only the variants use these: each query's row, its head, and the positions of a page that it has selected.
    u32 rows[2], head;
    u64 masks[2];

    // `row` is the first of the span.
    DEVICE Softmax(const Attention& p, const Row& row, const Span& span, u32 first_query, u32 head) : head(head) {
        // Shuffles keep the compiler from working the places out again for each page.
        u32 own = min(first_query + lane_id(), span.count - 1);
        Seen seen = p.seen(row, span, own, own);
        UNROLL for (int h = 0; h < 2; h++) {
            u32 query = lane_id() / 4 + 8 * h;
            from[h] = __shfl_sync(ALL_LANES, seen.lowest, query), to[h] = __shfl_sync(ALL_LANES, seen.end, query);
            rows[h] = span.row + min(first_query + query, span.count - 1);
        }
    }

    // Comes before the scores of the keys from `first` are computed, which hides its loads.
    DEVICE void load_masks(const Attention& p, u32 first) {
        UNROLL for (int h = 0; h < 2 && V == SELECTED; h++)
            masks[h] = p.masks[u64(rows[h]) * p.mask_stride + first / PAGE_TOKENS];
    }

    // Turns the scores of the keys from `first` into weights. The sums so far must be multiplied by `fades`.
    // BY_DISTANCE is for a kernel that may run with a bias and no cache.
    template <bool BY_DISTANCE = false, int COUNT>
    DEVICE void weigh(const Attention& p, float (&scores)[COUNT], u32 first, float (&fades)[2]) {
        UNROLL for (int i = 0; i < COUNT; i++) scores[i] *= p.exp2_scale();
        if (BY_DISTANCE && !p.tables) {
            // The second query is as far from a key as the first is from the key eight before it.
            int nearest = first + lane_id() % 4 * 2 - rows[0];
            UNROLL for (int i = -4; i < COUNT; i += i % 2 ? 3 : 1) {
                float bias = p.distance_bias(head, nearest + (i + 4) / 4 * 8 - 8 + (i & 1));
                if (i >= 0) scores[i] += bias;
                if (i + 6 < COUNT) scores[i + 6] += bias;
            }
        } else if (V == BIASED && p.bias_table && first + 2 * COUNT + p.bias_reach > to[0]) {
            p.add_bias(
                scores, [&](int i) { return rows[i / 2 % 2] * p.heads + head; },
                [&](int i) { return to[i / 2 % 2] - 1 - (first + i / 4 * 8 + lane_id() % 4 * 2 + i % 2); });
        }
        UNROLL for (int h = 0; h < 2 && V == SELECTED; h++) {
            u64 own = masks[h] >> (first % PAGE_TOKENS + lane_id() % 4 * 2);
            UNROLL for (int i = 0; i < COUNT / 2; i++) {
                if (!(own >> (i / 2 * 8 + i % 2) & 1)) scores[i / 2 * 4 + 2 * h + i % 2] = -infinity();
            }
        }
        if (first < from[1] || first + 2 * COUNT > to[0]) {
            UNROLL for (int i = 0; i < COUNT; i++) {
                u32 key = first + i / 4 * 8 + lane_id() % 4 * 2 + i % 2, h = i / 2 % 2;
                if (key - from[h] >= to[h] - from[h]) scores[i] = -infinity();
            }
        }
        UNROLL for (int h = 0; h < 2; h++) {
            float most = largest[h];
            UNROLL for (int i = 2 * h; i < COUNT; i += 4) most = fmaxf(most, fmaxf(scores[i], scores[i + 1]));
            most = over_lanes<Most, 1, 4>(most);
            fades[h] = fast_exp2(largest[h] - most);
            largest[h] = most, total[h] *= fades[h];
            UNROLL for (int i = 2 * h; i < COUNT; i += 4) {
                scores[i] = fast_exp2(scores[i] - most), scores[i + 1] = fast_exp2(scores[i + 1] - most);
                total[h] += scores[i] + scores[i + 1];
            }
        }
    }

    // Writes D of a head's PADDED values from `first_col` on, of which `sum(i)` is the lane's sum number i.
    template <int D, int PADDED = D, class At>
    DEVICE void store(const Attention& p, const Span& span, u32 first_query, u32 first_col, At sum) {
        UNROLL for (int h = 0; h < 2 && V != PLAIN; h++) {
            if (p.sinks && lane_id() % 4 == 0) total[h] += fast_exp2(p.sink(rows[h], head) - largest[h]);
        }
        float shares[2] = {1 / over_lanes<Sum, 1, 4>(total[0]), 1 / over_lanes<Sum, 1, 4>(total[1])};
        UNROLL for (int h = 0; h < 2; h++) {
            u32 query = first_query + lane_id() / 4 + 8 * h, own = first_col + lane_id() % 4 * 2;
            if (query >= span.count) continue;
            u64 place = p.place(span.row + query, head) + own;
            if (p.head_dim < PADDED) {
                UNROLL for (int i = 0; i < D / 4; i++) {
                    u32 col = i / 2 * 8 + i % 2;
                    if (own + col >= p.head_dim) continue;
                    float gate = p.gate ? sigmoid(p.gate[place + col]) : 1;
                    p.output[place + col] = sum(i / 2 * 4 + 2 * h + i % 2) * shares[h] * gate;
                }
                continue;
            }
            // No store stands between the gate's loads, so that they are under way together.
            if (p.gate) {
                UNROLL for (int n = 0; n < D / 8; n++) {
                    float2 gates = *(const float2*)(p.gate + place + 8 * n);
                    sum(4 * n + 2 * h) *= sigmoid(gates.x), sum(4 * n + 2 * h + 1) *= sigmoid(gates.y);
                }
            }
            UNROLL for (int n = 0; n < D / 8; n++) {
                float2 pair = {sum(4 * n + 2 * h) * shares[h], sum(4 * n + 2 * h + 1) * shares[h]};
                *(float2*)(p.output + place + 8 * n) = pair;
            }
        }
    }
};
