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
            if (!isfinite(logit)) best = ENTRY(NOT_FINITE, 0);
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

INLINE uint4 in_slice(global const uint4* ranks, global const ulong* bests, uint slice, uint slices, uint least) {
    return slice < slices && RANK(bests[slice]) >= least ? ranks[slice * THREADS + get_local_id(0)] : (uint4)(0);
}

// This thread's ranks in the four slices from `slice`, which load together. Returns whether any is `least`
// or better; a slice with no such token is not read.
INLINE bool fetch(global const uint4* ranks, global const ulong* bests, uint slice, uint slices, uint least,
                  uint* into) {
#define IN_SLICE(i) in_slice(ranks, bests, slice + i, slices, least)
    uint16 found = (uint16)(IN_SLICE(0), IN_SLICE(1), IN_SLICE(2), IN_SLICE(3));
    vstore16(found, 0, into);
    return any(found >= least);
}

kernel GROUP(THREADS) void sample_draw(BATCH, global const uint4* restrict ranks, global const ulong* restrict bests,
                                       uint vocabulary, uint first_output, global uint* sampled) {
    local ulong shared[REDUCTION_SLOTS];
    local float2 shared_sums[REDUCTION_SLOTS];
    local uint counts[THREADS], found[2];
    uint t = get_local_id(0), row = get_group_id(0), slices = groups_of(vocabulary, 4 * THREADS);
    ranks += row * slices * THREADS;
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
    for (uint slice = 0; slice < (cuts ? slices : 0); slice++) as_good += RANK(bests[slice]) >= own;
    uint least = max((uint)group_best(shared, cuts && as_good >= top_k ? own : 0), 1u);
    uint kept = 0, place = top_k, mine[16];
    for (int shift = cuts ? 24 : -8; shift >= 0; shift -= 8) {
        counts[t] = 0;
        SYNC();
        uint from = max(least, kept);
        for (uint slice = 0; slice < slices; slice += 4) {
            if (!fetch(ranks, bests, slice, slices, from, mine)) continue;
            UNROLL for (uint i = 0; i < 16; i++) {
                if (mine[i] >= from && (mine[i] - kept) >> shift < 256) atomic_inc(&counts[mine[i] >> shift & 255]);
            }
        }
        SYNC();
        // There is a thread for each value of the byte.
        uint above = 0;
        for (uint byte = t + 1; byte < 256; byte++) above += counts[byte];
        if (above < place && (above + counts[t] >= place || t == 0)) {
            found[0] = t;
            found[1] = place - above;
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
    uint from = max(kept, min(rank_of(logit_of(top) + (reach - 1.0f) * temperature), top));
    while (!settled) {
        winner = 0;
        for (uint slice = 0; slice < slices; slice += 4) {
            if (!fetch(ranks, bests, slice, slices, from, mine)) continue;
            UNROLL for (uint i = 0; i < 16; i++) {
                if (mine[i] < from) continue;
                uint id = 4 * ((slice + i / 4) * THREADS + t) + i % 4;
                float exponent = behind(mine[i], top, temperature);
                if (exponent >= reach) winner = max(winner, ENTRY(rank_of(exponent + gumbel(key, id)), id));
            }
        }
        winner = group_best(shared, winner);
        uint drawn = ((global const uint*)ranks)[ID(winner)];
        settled = top_p >= 1.0f || drawn == top;
        // All that top-k kept, and what is above the winner.
        float2 weights = 0.0f;
        for (uint slice = 0; !settled && slice < slices; slice += 4) {
            if (!fetch(ranks, bests, slice, slices, kept, mine)) continue;
            UNROLL for (uint i = 0; i < 16; i++) {
                float weight = mine[i] >= kept ? exp(behind(mine[i], top, temperature)) : 0.0f;
                weights += (float2)(weight, mine[i] > drawn ? weight : 0.0f);
            }
        }
        weights = group_sum(shared_sums, weights);
        settled |= weights.y < top_p * weights.x;
        from = drawn + 1;
    }
    if (t == 0) sampled[first_output + row] = top == NOT_FINITE ? NOT_FINITE : ID(winner);
}
