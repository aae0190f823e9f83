// What comes before and after the experts' products: choosing experts, sorting the pairs by expert, and adding
// up each row's results.

// A group takes a row. A thread ranks an expert by counting those that beat it, so nothing is sorted. `ranked` gets
// the scores or, `by_sigmoid`, their sigmoids. `bias` and `factors` may be null.
INLINE void route_row(local float* merits, local float* ranked, local float* ranked_factors, global const float* input,
                      global float* choices, uint experts, uint chosen, uint normalized, uint by_sigmoid,
                      global const float* bias, float epsilon, global const float* factors) {
    uint t = get_local_id(0), row = get_group_id(0);
    for (uint expert = t; expert < experts; expert += THREADS) {
        float merit = input[row * experts + expert];
        if (by_sigmoid) merit = sigmoid(merit) + (bias ? bias[expert] : 0.0f);
        // NaN has no rank. Infinity has one, and makes the weights NaN all the same.
        merits[expert] = isnan(merit) ? INFINITY : merit;
    }
    SYNC();
    for (uint expert = t; expert < experts; expert += THREADS) {
        float own = merits[expert];
        uint rank = 0;
        for (uint other = 0; other < experts; other++) {
            rank += other < expert ? merits[other] >= own : merits[other] > own;
        }
        ranked[rank] = by_sigmoid ? sigmoid(input[row * experts + expert]) : own;
        if (rank < chosen) choices[2 * row * chosen + rank] = expert;
        if (factors) ranked_factors[rank] = factors[expert];
    }
    SYNC();
    for (uint rank = t; rank < chosen; rank += THREADS) {
        float total = 0.0f, weight;
        if (by_sigmoid) {
            for (uint i = chosen; i > 0; i--) total += ranked[i - 1];
            weight = normalized ? ranked[rank] / (total + epsilon) : ranked[rank];
        } else {
            for (uint i = normalized ? chosen : experts; i > 0; i--) total += exp(ranked[i - 1] - ranked[0]);
            weight = exp(ranked[rank] - ranked[0]) / total;
        }
        choices[(2 * row + 1) * chosen + rank] = factors ? weight * ranked_factors[rank] : weight;
    }
}

kernel GROUP(THREADS) void route(global const float* restrict input, global float* restrict choices, uint experts,
                                 uint chosen, uint normalized) {
    local float merits[MOST_EXPERTS], ranked[MOST_EXPERTS];
    route_row(merits, ranked, 0, input, choices, experts, chosen, normalized, 0, 0, 0.0f, 0);
}

kernel GROUP(THREADS) void route_extended(global const float* restrict input, global float* restrict choices,
                                          uint experts, uint chosen, uint normalized, uint by_sigmoid,
                                          global const float* bias, float epsilon, global const float* factors) {
    local float merits[MOST_EXPERTS], ranked[MOST_EXPERTS], ranked_factors[MOST_EXPERTS];
    route_row(merits, ranked, ranked_factors, input, choices, experts, chosen, normalized, by_sigmoid, bias, epsilon,
              factors);
}

// One group lists the pairs in `order`, expert by expert, and cuts each expert's into tiles of `tile_pairs`.
// `tiles` gets their number, and then for each its expert, its first place and the end of that expert's places.
// The order among an expert's pairs is left to chance, since no result depends on a pair's place.
kernel GROUP(THREADS) void expert_sort(global const float* restrict choices, uint chosen,
                                       global uint* restrict order, global uint4* restrict tiles, uint experts,
                                       uint tile_pairs, uint pairs) {
    local uint counts[MOST_EXPERTS], places[MOST_EXPERTS];
    uint t = get_local_id(0);
    for (uint expert = t; expert < experts; expert += THREADS) counts[expert] = 0;
    SYNC();
    for (uint pair = t; pair < pairs; pair += THREADS) atomic_inc(counts + expert_of(choices, chosen, pair));
    SYNC();
    for (uint expert = t; expert < experts; expert += THREADS) {
        uint first = 0, tile = 0;
        for (uint earlier = 0; earlier < expert; earlier++) {
            first += counts[earlier];
            tile += groups_of(counts[earlier], tile_pairs);
        }
        places[expert] = first;
        uint end = first + counts[expert];
        for (; first < end; first += tile_pairs) tiles[++tile] = (uint4)(expert, first, end, 0);
        if (expert == experts - 1) tiles[0] = (uint4)(tile);
    }
    SYNC();
    for (uint pair = t; pair < pairs; pair += THREADS) {
        order[atomic_inc(places + expert_of(choices, chosen, pair))] = pair;
    }
}

// `results` has a row for each pair. A thread adds up one column of a row's, in the order of their ranks.
// `shared_result` and `shared_score` may be null.
kernel GROUP(THREADS) void expert_sum(global const float* results, global const float* choices, uint chosen,
                                      global const float* shared_result, global const float* shared_score,
                                      global float* output, uint width, uint count) {
    uint at = get_global_id(0), row = at / width, column = at % width;
    if (at >= count) return;
    float sum = 0.0f;
    for (uint rank = 0; rank < chosen; rank++) {
        sum += choices[(2 * row + 1) * chosen + rank] * results[(row * chosen + rank) * width + column];
    }
    output[at] = shared_result ? sum + sigmoid(shared_score[row]) * shared_result[at] : sum;
}
