// How a warp chooses one token's experts, and what the kernels of experts share.
#pragma once

#include "product.cuh"

constexpr u32 MOST_EXPERTS = 512, MOST_CHOSEN = 16;

struct Chosen {
    u32 expert;
    float weight;
};

// What an extended routing adds. Either table may be missing.
struct Weighing {
    const float *bias, *factors;
    u32 is_sigmoid;
    float epsilon;

    // By a warp, before it waits.
    DEVICE void prefetch_tables(u32 count) const {
        if (32 * lane_id() >= count) return;
        if (bias) prefetch(bias + 32 * lane_id());
        if (factors) prefetch(factors + 32 * lane_id());
    }

    // Experts are ranked by this, so it is as exact as F32 allows.
    DEVICE static float share(float score) { return __frcp_rn(1 + expf(-score)); }
};

struct Routing {
    const float* scores;  // Without them, `choices` has been written already.
    float* choices;
    u32 count, chosen, normalized, padding;

    // Lane r gets the choice of rank r, for as many `ranks` as are asked for. The weights are right only with all.
    // Only a WEIGHED one looks at `weighing`.
    template <bool WEIGHED> DEVICE Chosen choose(u32 token, u32 ranks, const Weighing& weighing) const {
        if (!scores) return read(token, min(lane_id(), chosen - 1));
        Chosen choice = count <= MOST_EXPERTS / 2 ? rank<8, WEIGHED>(token, ranks, weighing)
                                                  : rank<16, WEIGHED>(token, ranks, weighing);
        if (WEIGHED && weighing.factors) choice.weight *= weighing.factors[choice.expert];
        return choice;
    }

    // It goes past the multiprocessor's cache, because a kernel may call it before it waits for its inputs.
    DEVICE Chosen read(u32 token, u32 rank) const {
        const float* own = choices + u64(token) * 2 * chosen + rank;
        return {u32(__ldcg(own)), __ldcg(own + chosen)};
    }

    // Each lane gives what `choose` gave it.
    DEVICE void write(u32 token, Chosen choice) const {
        float* own = choices + u64(token) * 2 * chosen + lane_id();
        if (scores && lane_id() < chosen) own[0] = choice.expert, own[chosen] = choice.weight;
    }

    // Each round finds the highest key, and then the first expert that has it. A key of 0 is out of the running.
    template <int EACH, bool WEIGHED> DEVICE Chosen rank(u32 token, u32 ranks, const Weighing& weighing) const {
        float own[EACH];
        u32 keys[EACH];
        UNROLL for (int i = 0; i < EACH; i++) {
            u32 expert = 32 * i + lane_id();
            own[i] = expert < count ? scores[u64(token) * count + expert] : -infinity();
        }
        if (WEIGHED && weighing.is_sigmoid) {
            float biases[EACH];
            UNROLL for (int i = 0; i < EACH; i++)
                biases[i] = weighing.bias && 32 * i + lane_id() < count ? weighing.bias[32 * i + lane_id()] : 0;
            UNROLL for (int i = 0; i < EACH && 32 * i < count; i++) own[i] = Weighing::share(own[i]) + biases[i];
        }
        UNROLL for (int i = 0; i < EACH; i++) keys[i] = 32 * i + lane_id() < count ? max(rank_of(own[i]), 1u) : 0;
        u32 expert = 0, key = 0;
        ROLLED for (u32 round = 0; round < ranks; round++) {
            u32 best = 0, first = 0;
            UNROLL for (int i = 0; i < EACH; i++) best = max(best, keys[i]);
            UNROLL for (int i = EACH - 1; i >= 0; i--) first = keys[i] == best ? 32 * i + lane_id() : first;
            u32 highest = largest_in_warp(best), winner = ~largest_in_warp(best == highest ? ~first : 0);
            UNROLL for (int i = 0; i < EACH; i++) keys[i] = winner == 32 * i + lane_id() ? 0 : keys[i];
            if (lane_id() == round) expert = winner, key = highest;
        }
        if (WEIGHED && weighing.is_sigmoid) {
            float share = lane_id() < ranks ? Weighing::share(scores[u64(token) * count + expert]) : 0;
            return {expert, normalized ? share / (over_lanes<Sum>(share) + weighing.epsilon) : share};
        }
        float score = value_of(key), largest = __shfl_sync(ALL_LANES, score, 0);
        float share = lane_id() < ranks ? __expf(score - largest) : 0, all = 0;
        UNROLL for (int i = 0; i < EACH; i++) all += __expf(own[i] - largest);
        all = over_lanes<Sum>(all);
        float of_chosen = over_lanes<Sum>(share);
        return {expert, share / (normalized && !isnan(all) ? of_chosen : all)};
    }
};

// What is added to the experts' sum for one value of the output. It is loaded well before it is used.
struct Addend {
    float residual, shared_result, shared_score;

    DEVICE float value() const { return residual + sigmoid(shared_score) * shared_result; }
};

enum GatingKind : u32 { ACTIVATED, CLAMPED, SOFT_CAPPED };

// How extended experts join a gate and an up. Zeros give zero, and NaN stays.
struct Gating {
    GatingKind kind;
    Activation activation;
    float first, second;  // The limit and alpha, or the caps of the gate and of the up.

    DEVICE float operator()(float gate, float up) const {
        if (kind == ACTIVATED) return activate(activation, gate) * up;
        if (kind == SOFT_CAPPED) {
            float capped = first * activate(TANH, __fdividef(gate, first));
            return capped * sigmoid(gate) * second * activate(TANH, __fdividef(up, second));
        }
        gate = gate > first ? first : gate, up = fabsf(up) > first ? copysignf(first, up) : up;
        return gate * sigmoid(second * gate) * (up + 1);
    }
};

// One of the two products of a layer's experts.
struct Experts {
    Product product;
    Routing routing;
    const float* shared_input;    // That of the shared expert's down.
    const float* shared_scores;   // One for each token.
    const float* shared_results;  // Only if an earlier launch has computed the shared expert.
    const float* residual;
    float* output;
    // Only the extended kernels read the rest.
    Weighing weighing;
    Gating gating;
    const float *gate_biases, *up_biases, *down_biases;  // All or none.
    const float* bias_choices;  // If the biases go by other choices than the matrices do.

    // The row of the biases for the choice of some rank, which is `expert`.
    DEVICE u64 bias_row(u32 token, u32 rank, u32 expert) const {
        return bias_choices ? u32(__ldcg(bias_choices + u64(token) * 2 * routing.chosen + rank)) : expert;
    }

    DEVICE Addend addend(u32 token, u32 col) const {
        u64 at = u64(token) * product.parts[0].rows + col;
        return {residual ? residual[at] : 0, shared_results ? shared_results[at] : 0,
                shared_results ? shared_scores[token] : 0};
    }
};
