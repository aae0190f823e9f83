// Causal attention for steps of few tokens: a group takes one head of one token.
//
// It goes through the cache THREADS positions at a time with a running softmax. For the scores a thread
// takes a position; for the weighted sum it takes a piece of the head at some of the positions. A long
// cache is cut into `splits` shares, a group each, whose results `attention_merge` joins.
//
// With a SELECTION it takes steps of any size, and counts only the positions that a token attends to.

REDUCTION(group_max, float, fmax)

kernel GROUP(THREADS) void attention_decode(BATCH, global const float8* restrict queries,
                                            global const half* restrict keys, global const half* restrict values,
                                            SHAPE_ARGUMENTS, global float* output,
                                            global float* shares EXTRA_ARGUMENTS, uint splits) {
    local float shared[REDUCTION_SLOTS], weights[THREADS], totals[THREADS];
    local uint slots[THREADS];
    local float8 sums[THREADS];
    uint t = get_local_id(0), group = get_group_id(0), query = group / splits;
    uint row = query / heads, kv_head = query % heads / (heads / kv_heads);
    uint pieces = groups_of(head_dim, 8), teams = THREADS / pieces, team = t / pieces;
    uint4 token = batch_token(batch, row);
#if SELECTION
    uint complete = (token.y + 1) / span, kept = min(complete, chosen), left_out = (complete - kept) * span;
    token.y -= left_out;
#endif
    uint first = first_visible(token.y, window), share = groups_of(token.y + 1 - first, splits);
    uint begin = first + group % splits * share, end = min(begin + share, token.y + 1);

    float highest = -FLT_MAX, total = 0.0f;
    float8 sum = 0.0f;
#if SINKS
    if (group % splits == 0) {
        highest = SINK(row, query % heads);
        total = team == 0;
    }
#endif
    // An empty share takes a turn too: PoCL 5 miscompiles this loop if it may be skipped.
    uint base = begin;
    do {
        // Threads past the end repeat the last position, so nothing unwritten is ever read.
        uint position = min(base + t, end - 1);
#if SELECTION
        uint rank = position / span;
        position += rank < kept ? ((uint)choices[row * chosen + rank] - rank) * span : left_out;
#endif
        uint slot = slot_of(batch, table, row, token, position);
        float8 products = 0.0f;
#pragma unroll 4
        for (uint piece = 0; piece < pieces; piece++) {
            products += queries[query * pieces + piece] * load_piece(keys, entry_of(slot, kv_heads, kv_head, pieces, 0), piece);
        }
        float score = dot(products.lo + products.hi, (float4)(1.0f));
#if BIAS
        uint distance = token.y - position;
        for (uint i = 0; distance < reach && i < bias_width; i++) {
            score += bias_queries[query * bias_width + i] * bias_table[distance * bias_width + i];
        }
#endif
        float raised = fmax(highest, group_max(shared, score)), fade = exp(highest - raised);
        highest = raised;
        weights[t] = exp(score - highest);
        slots[t] = slot;
        SYNC();
        sum *= fade;
        total *= fade;
        uint count = team < teams ? min(sub_sat(end, base), (uint)THREADS) : 0;
#pragma unroll 4
        for (uint i = team; i < count; i += teams) {
            sum += weights[i] * load_piece(values, entry_of(slots[i], kv_heads, kv_head, pieces, 1), t % pieces);
            total += weights[i];
        }
    } while ((base += THREADS) < end);
    sums[t] = sum;
    totals[t] = total;
    SYNC();

    for (uint i = t; i < head_dim; i += THREADS) {
        float value = 0.0f, weight = 0.0f;
        for (uint from = 0; from < teams * pieces; from += pieces) {
            value += ((local float*)sums)[8 * from + i];
            weight += totals[from];
        }
        if (splits == 1) {
            output[query * head_dim + i] = value / weight;
        } else {
            global float* to = shares + group * (head_dim + 2);
            to[i] = value;
            if (i == 0) vstore2((float2)(highest, weight), 0, to + head_dim);
        }
    }
}

// A share is a head's weighted sum, its highest score and its total weight.
kernel GROUP(THREADS) void attention_merge(BATCH, global const float* shares, global float* output, uint heads,
                                           uint head_dim, uint splits) {
    uint at = get_global_id(0), len = head_dim + 2;
    if (at >= batch[0].x * heads * head_dim) return;
    shares += at / head_dim * splits * len;
    float highest = -FLT_MAX, value = 0.0f, weight = 0.0f;
    for (uint i = 0; i < splits; i++) highest = fmax(highest, shares[i * len + head_dim]);
    for (uint i = 0; i < splits; i++) {
        float fade = exp(shares[i * len + head_dim] - highest);
        value += fade * shares[i * len + at % head_dim];
        weight += fade * shares[i * len + head_dim + 1];
    }
    output[at] = value / weight;
}
