// The indexer: its cache of keys, their scores and the choice of the best. A *span* here is one of its groups of
// positions, since a group is one of threads.
//
// A key is cut into quads of values. The first two of each lie in the buffer `fronts` and the other two in `backs`,
// both as [page][quad][span], for threads that take a span each. `page_pairs` is the size of a page in either.

#define CACHE_ARGUMENTS uint table, uint page_pairs, uint quads, uint span

// Where the first quad of the key with this `number` is, in the sequence of `token`.
INLINE size_t key_at(BATCH, uint4 token, uint number, CACHE_ARGUMENTS) {
    uint page = batch_page(batch, token, table, number * span);
    return (size_t)page * page_pairs + number % (PAGE_TOKENS / span);
}

// How many spans a token must score: its complete ones, if they are more than are chosen.
INLINE uint scored_by(uint4 token, uint span, uint chosen) {
    return (token.y + 1) / span > chosen ? (token.y + 1) / span : 0;
}

// A thread takes one quad of one token.
kernel GROUP(THREADS) void index_write(BATCH, global half* fronts, global half* backs, CACHE_ARGUMENTS,
                                       global const float4* restrict keys, uint count) {
    uint at = get_global_id(0);
    if (at >= count) return;
    uint4 token = batch_token(batch, at / quads);
    if ((token.y + 1) % span) return;
    size_t place = key_at(batch, token, token.y / span, table, page_pairs, quads, span);
    place += at % quads * (PAGE_TOKENS / span);
    vstorea_half2_rte(keys[at].lo, place, fronts);
    vstorea_half2_rte(keys[at].hi, place, backs);
}

// A thread scores one key for one token, four heads at a time. All threads of a group read the same queries.
// `scores` has `stride` places for each row from `first_row`, and `turns` groups take a row.
kernel GROUP(THREADS) void index_score(BATCH, global const half* restrict fronts, global const half* restrict backs,
                                       CACHE_ARGUMENTS, global const float4* restrict queries, uint heads,
                                       uint chosen, global float* restrict scores, uint stride, uint first_row,
                                       uint turns) {
    uint own_row = get_group_id(0) / turns, number = get_group_id(0) % turns * THREADS + get_local_id(0);
    uint4 token = batch_token(batch, first_row + own_row);
    if (number >= scored_by(token, span, chosen)) return;
    size_t key = key_at(batch, token, number, table, page_pairs, quads, span);
    queries += (first_row + own_row) * heads * quads;
    float score = 0.0f;
    for (uint head = 0; head < heads; head += 4) {
        // A head past the last repeats it, and is not counted.
        uint4 numbers = head + (uint4)(0, 1, 2, 3), starts = min(numbers, heads - 1) * quads;
        float4 sums = 0.0f;
#pragma unroll 4
        for (uint quad = 0; quad < quads; quad++) {
            size_t place = key + quad * (PAGE_TOKENS / span);
            float4 k = (float4)(vloada_half2(place, fronts), vloada_half2(place, backs));
            sums += (float4)(dot(queries[starts.x + quad], k), dot(queries[starts.y + quad], k),
                             dot(queries[starts.z + quad], k), dot(queries[starts.w + quad], k));
        }
        sums = select((float4)(0.0f), sums, numbers < heads && sums > 0.0f);
        score += (sums.x + sums.y) + (sums.z + sums.w);
    }
    scores[own_row * stride + number] = score;
}

// A group takes a row. No score is negative or NaN, so their bits are in their order. It finds the lowest score that
// is chosen byte by byte, with a thread for each value of a byte, and nothing is sorted. Each thread then lists the
// winners in its own stretch of the row, after those of the threads before it.
kernel GROUP(THREADS) void index_choose(BATCH, global const uint* restrict scores, uint stride, uint first_row,
                                        uint span, uint chosen, global float* restrict output) {
    local uint counts[THREADS], equals[THREADS];
    // The bytes of that score so far, and how many of the scores that start with them are chosen.
    local uint2 found;
    uint t = get_local_id(0), row = first_row + get_group_id(0);
    uint4 token = batch_token(batch, row);
    uint scored = scored_by(token, span, chosen), least = 0, ties = chosen;
    scores += get_group_id(0) * stride;
    output += row * chosen;

    if (t == 0) found = (uint2)(least, ties);
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[t] = 0;
        SYNC();
        for (uint i = t; i < scored; i += THREADS) {
            uint digit = (scores[i] ^ least) >> shift;
            if (digit < 256) atomic_inc(counts + digit);
        }
        SYNC();
        uint above = 0;
        for (uint digit = t + 1; counts[t] && digit < 256; digit++) above += counts[digit];
        if (above < ties && ties <= above + counts[t]) found = (uint2)(least | t << shift, ties - above);
        SYNC();
        least = found.x;
        ties = found.y;
    }

    uint stretch = groups_of(scored, THREADS), begin = min(t * stretch, scored), end = min(begin + stretch, scored);
    uint higher = 0, equal = 0;
    for (uint i = begin; i < end; i++) {
        higher += scores[i] > least;
        equal += scores[i] == least;
    }
    counts[t] = higher;
    equals[t] = equal;
    SYNC();
    higher = equal = 0;
    for (uint earlier = 0; begin < end && earlier < t; earlier++) {
        higher += counts[earlier];
        equal += equals[earlier];
    }
    for (uint i = begin; i < end; i++) {
        uint score = scores[i];
        if (score > least || (score == least && equal < ties)) output[higher + min(equal, ties)] = i;
        higher += score > least;
        equal += score == least;
    }
    for (uint i = t; !scored && i < chosen; i += THREADS) output[i] = i < (token.y + 1) / span ? (float)i : -1.0f;
}
