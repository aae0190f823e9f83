// Sampling over the whole vocabulary, exactly as core's `sampling` module defines it, with nothing sorted.
//
// `sample_rank` applies penalties and the mask, a group for each slice of 4 × THREADS logits, and notes
// each slice's best token. `sample_draw` has a group for each row, and skips every slice whose best token
// is out of the running: all of them when it is greedy, and most when the distribution is peaked.
//
// A rank is a logit as an integer that orders in the same way; 0 is a token outside the mask. An entry is
// a rank above the complement of an id, so that the greatest entry is the best token with the lowest id.

#pragma OPENCL FP_CONTRACT OFF

REDUCTION(group_best, ulong, max)
REDUCTION(group_sum, float2, PLUS)

INLINE uint rank_of(float logit) {
    uint bits = logit == 0.0f ? 0 : as_uint(logit);
    return bits ^ (bits >> 31 ? 0xffffffffu : 0x80000000u);
}

INLINE float logit_of(uint rank) {
    return as_float(rank ^ (rank >> 31 ? 0x80000000u : 0xffffffffu));
}

#define ENTRY(rank, id) upsample((uint)(rank), ~(uint)(id))
#define RANK(entry) ((uint)((entry) >> 32))
#define ID(entry) (~(uint)(entry))

kernel GROUP(THREADS) void sample_rank(BATCH, global uint* ranks, global ulong* bests, uint vocabulary,
                                       uint first_output, global const float* logits) {
    local ulong shared[REDUCTION_SLOTS];
    uint t = get_local_id(0), group = get_group_id(0), slices = groups_of(vocabulary, 4 * THREADS);
    uint row = first_output + group / slices, first = 4 * (group % slices * THREADS + t);
    global const uint4* wanted = batch_output(batch, row);
    float repeat = as_float(wanted[1].w);
    uint penalties = wanted[2].x, count = wanted[2].y, mask = wanted[2].z;

    // The first penalty that is not for an earlier thread's token.
    uint next = 0;
    for (uint end = count; next < end;) {
        uint middle = (next + end) / 2;
        if (batch_word(batch, penalties + 2 * middle) < first) next = middle + 1;
        else end = middle;
    }
    ulong best = 0;
    for (uint id = first; id < first + 4; id++) {
        uint rank = 0;
        if (id < vocabulary) {
            float logit = logits[row * vocabulary + id];
            if (!isfinite(logit)) best = ENTRY(NOT_FINITE, NOT_FINITE);
            if (next < count && batch_word(batch, penalties + 2 * next) == id) {
                logit = logit > 0.0f ? logit / repeat : logit * repeat;
                logit -= as_float(batch_word(batch, penalties + 2 * next++ + 1));
            }
            if (!mask || batch_word(batch, mask + id / 32) >> id % 32 & 1) rank = rank_of(logit);
        }
        ranks[4 * get_global_id(0) + id % 4] = rank;
        best = max(best, ENTRY(rank, id));
    }
    best = group_best(shared, best);
    if (t == 0) bests[group] = best;
}

INLINE uint mix_bits(uint z) {
    z = (z ^ z >> 16) * 0x85ebca6bu;
    z = (z ^ z >> 13) * 0xc2b2ae35u;
    return z ^ z >> 16;
}

INLINE float gumbel(uint2 key, uint id) {
    float chance = ((float)mix_bits(mix_bits(id ^ key.x) + key.y) + 0.5f) * 0x1p-32f;
    return -log(-log1p(-fmin(chance, 1.0f - FLT_EPSILON)));
}

// The logarithm of a token's weight.
INLINE float behind(uint rank, uint top, float temperature) {
    return rank == top ? 0.0f : (logit_of(rank) - logit_of(top)) / temperature;
}

// Runs the statement after it for each `id` and `rank` of this thread, in the slices whose `best` passes.
#define FOR_TOKENS(passes)                                                                  \
    for (uint slice = 0, best; slice < slices; slice++)                                     \
        if (best = RANK(bests[slice]), passes)                                              \
            for (uint i = 0, id, rank; i < 4 && (id = (4 * slice + i) * THREADS + t, rank = ranks[id], true); i++)

kernel GROUP(THREADS) void sample_draw(BATCH, global const uint* restrict ranks, global const ulong* restrict bests,
                                       uint vocabulary, uint first_output, global uint* sampled) {
    local ulong shared[REDUCTION_SLOTS];
    local float2 shared_sums[REDUCTION_SLOTS];
    local uint counts[THREADS], found[2];
    uint t = get_local_id(0), row = get_group_id(0), slices = groups_of(vocabulary, 4 * THREADS);
    ranks += row * slices * 4 * THREADS;
    bests += row * slices;
    global const uint4* wanted = batch_output(batch, first_output + row);
    uint top_k = wanted[0].y;
    uint2 key = wanted[0].zw;
    float temperature = as_float(wanted[1].x), top_p = as_float(wanted[1].y), min_p = as_float(wanted[1].z);

    ulong winner = 0;
    for (uint slice = t; slice < slices; slice += THREADS) winner = max(winner, bests[slice]);
    winner = group_best(shared, winner);
    uint top = RANK(winner);
    bool settled = temperature == 0.0f || top == NOT_FINITE;
    bool cuts = !settled && top_k > 0 && top_k < vocabulary;

    // Top-k keeps the ranks from the k-th best, found a byte at a time. If k slices have a token of some
    // rank or better, nothing below that rank needs counting.
    uint as_good = 0, own = t < slices ? RANK(bests[t]) : 0;
    for (uint slice = 0; cuts && slice < slices; slice++) as_good += RANK(bests[slice]) >= own;
    uint least = max((uint)group_best(shared, cuts && as_good >= top_k ? own : 0), 1u);
    uint kept = 0, place = top_k;
    for (int shift = cuts ? 24 : -8; shift >= 0; shift -= 8) {
        counts[t] = 0;
        SYNC();
        uint from = max(least, kept);
        FOR_TOKENS(best >= from) {
            if (rank >= from && (rank - kept) >> shift < 256) atomic_inc(&counts[rank >> shift & 255]);
        }
        SYNC();
        if (t == 0) {
            uint digit = 255, left = place;
            for (; digit > 0 && counts[digit] < left; digit--) left -= counts[digit];
            found[0] = digit;
            found[1] = left;
        }
        SYNC();
        kept |= found[0] << shift;
        place = found[1];
    }
    kept = max(kept, 1u);

    // Top-p needs no threshold. Draw, and weigh the tokens above the winner: if they put it past the
    // cut-off, all below it are too, and the draw is repeated among those above.
    // The best token's noise is above -3, so one that is further behind than `reach` cannot win.
    float reach = fmax(-3.0f - LARGEST_NOISE, fmin(log(min_p), 0.0f));
    uint from = kept;
    while (!settled) {
        winner = 0;
        FOR_TOKENS(best >= from && behind(best, top, temperature) >= reach) {
            float exponent = behind(rank, top, temperature);
            if (rank >= from && exponent >= reach) winner = max(winner, ENTRY(rank_of(exponent + gumbel(key, id)), id));
        }
        winner = group_best(shared, winner);
        uint drawn = ranks[ID(winner)];
        settled = top_p >= 1.0f || drawn == top;
        // All that top-k kept, and what is above the winner.
        float2 weights = 0.0f;
        FOR_TOKENS(!settled && best >= kept) {
            float weight = rank >= kept ? exp(behind(rank, top, temperature)) : 0.0f;
            weights += (float2)(weight, rank > drawn ? weight : 0.0f);
        }
        weights = group_sum(shared_sums, weights);
        settled |= weights.y < top_p * weights.x;
        from = drawn + 1;
    }
    if (t == 0) sampled[first_output + row] = ID(winner);
}
