// Attention for many tokens, causal or not, which never stores a whole matrix of scores.
//
// A group takes one head of a tile of 64 queries, and up to 128 of its output columns. It goes through the
// keys 64 at a time with a running softmax. Both products run out of local memory, and in both a thread
// has four queries as the lanes of its vectors: against four keys, then against eight columns.
//
// A query sees up to `ahead` later rows of its sequence.
// It reads no SELECTION, and runs only where that leaves nothing out.

// Stores eight values of one row into a tile that has the column outermost.
INLINE void store_across(local float4* tile, uint column, uint row, float8 values) {
    float each[8];
    vstore8(values, 0, each);
    UNROLL for (uint i = 0; i < 8; i++) ((local float*)tile)[(column + i) * 64 + row] = each[i];
}

INLINE float16 outer(float4 queries, float4 others) {
    return queries.xyzwxyzwxyzwxyzw * others.xxxxyyyyzzzzwwww;
}

kernel GROUP(THREADS) void attention_prefill(BATCH, global const float8* restrict queries,
                                             global const half* restrict keys, global const half* restrict values,
                                             SHAPE_ARGUMENTS, uint ahead, global float* output EXTRA_ARGUMENTS) {
    // 32 columns of the queries and of the keys, and later the softmax weights.
    local float4 large[64 * 16];
    // The highest scores, and later 16 positions of the values.
    local float4 small[16 * 32];
    uint t = get_local_id(0), quad = t % 16, part = t / 16;
    uint pieces = groups_of(head_dim, 8), bands = groups_of(pieces, 16), group = get_group_id(0);
    uint band = group % bands, head = group / bands % heads, kv_head = head / (heads / kv_heads);
    // The last tiles see the most keys, so they start first.
    uint4 tile = batch_tile(batch, batch[1].x - 1 - group / bands / heads);
    uint4 token = batch_token(batch, tile.x);
    bool wide = pieces - 16 * band > 8;
    uint end = min(add_sat(token.y + tile.y, ahead), token.y + tile.w - tile.x);

    // Rows past the tile's end repeat its last row, and positions past `end` the last position.
    uint4 positions = token.y + min(4 * quad + (uint4)(0, 1, 2, 3), tile.y - 1);
    uint16 firsts = sub_sat(positions + 1, (uint4)(window)).xyzwxyzwxyzwxyzw;
    uint16 lasts = min(add_sat(positions, (uint4)(ahead)), end - 1).xyzwxyzwxyzwxyzw;
    global const float8* query = queries + ((tile.x + min(t % 64, tile.y - 1)) * heads + head) * pieces;

    float4 highest = -FLT_MAX, total = 0.0f;
    float16 low = 0.0f, high = 0.0f;
#if SINKS
    uint4 rows = tile.x + positions - token.y;
    highest = (float4)(SINK(rows.x, head), SINK(rows.y, head), SINK(rows.z, head), SINK(rows.w, head));
    total = 1.0f;
#endif
    for (uint base = first_visible(token.y, window); base < end; base += 64) {
        uint slot = slot_of(batch, table, tile.x, token, min(base + t % 64, end - 1));
        float16 scores = 0.0f;
        for (uint first_piece = 0; first_piece < pieces; first_piece += 4) {
            uint piece = first_piece + t / 64;
            float8 q = 0.0f, k = 0.0f;
            if (piece < pieces) {
                q = query[piece];
                k = load_piece(keys, entry_of(slot, kv_heads, kv_head, pieces, 0), piece);
            }
            store_across(large, t / 64 * 8, t % 64, q);
            store_across(large, 32 + t / 64 * 8, t % 64, k);
            SYNC();
            UNROLL for (uint i = 0; i < 32; i++) scores += outer(large[16 * i + quad], large[16 * (32 + i) + part]);
            SYNC();
        }

#if BIAS
        // A third product, 16 columns at a time: the queries', and those of the table for the 128 distances from
        // `token.y - base - 64`. A thread's 16 scores are at seven neighbouring ones.
        uint first_column = 0;
        do {
            uint column = first_column + part;
            for (uint i = quad; i < 64; i += 16) {
                uint at = ((tile.x + min(i, tile.y - 1)) * heads + head) * bias_width + column;
                ((local float*)large)[64 * part + i] = column < bias_width ? bias_queries[at] : 0.0f;
            }
            for (uint i = quad; i < 128; i += 16) {
                // One below 0 wraps around, and is out of reach.
                uint distance = token.y - base - 64 + i;
                bool is_read = column < bias_width && distance < reach;
                ((local float*)large)[64 * 16 + 128 * part + i] = is_read ? bias_table[distance * bias_width + column] : 0.0f;
            }
            SYNC();
            UNROLL for (uint i = 0; i < 16; i++) {
                local const float4* pair = large + 16 * 16 + 32 * i + 15 + quad - part;
                scores += large[16 * i + quad].xyzwxyzwxyzwxyzw * (float8)(pair[0], pair[1]).s4567345623451234;
            }
            SYNC();
        } while ((first_column += 16) < bias_width);
#endif
        uint16 seen = (base + 4 * part + (uint4)(0, 1, 2, 3)).xxxxyyyyzzzzwwww;
#if DISTANCE_BIAS
        int columns[16];
        float biases[16];
        vstore16(clamp(as_int16(seen - positions.xyzwxyzwxyzwxyzw), -furthest, furthest) + furthest, 0, columns);
        UNROLL for (uint i = 0; i < 16; i++) biases[i] = bias_table[head * (2 * furthest + 1) + columns[i]];
        scores += vload16(0, biases);
#endif
        scores = select((float16)(-INFINITY), scores, seen >= firsts && seen <= lasts);
        small[t] = fmax(fmax(scores.lo.lo, scores.lo.hi), fmax(scores.hi.lo, scores.hi.hi));
        SYNC();
        float4 raised = highest;
        for (uint i = 0; i < 16; i++) raised = fmax(raised, small[16 * i + quad]);
        float4 fade = exp(highest - raised);
        highest = raised;
        total *= fade;
        low *= fade.xyzwxyzwxyzwxyzw;
        high *= fade.xyzwxyzwxyzwxyzw;
        large[64 * part + quad] = exp(scores.lo.lo - highest);
        large[64 * part + 16 + quad] = exp(scores.lo.hi - highest);
        large[64 * part + 32 + quad] = exp(scores.hi.lo - highest);
        large[64 * part + 48 + quad] = exp(scores.hi.hi - highest);
        SYNC();

        for (uint first_key = 0; first_key < 64; first_key += 16) {
            uint piece = 16 * band + quad;
            float8 v = 0.0f;
            if (piece < pieces) {
                uint from = slot_of(batch, table, tile.x, token, min(base + first_key + part, end - 1));
                v = load_piece(values, entry_of(from, kv_heads, kv_head, pieces, 1), piece);
            }
            small[2 * t] = v.lo;
            small[2 * t + 1] = v.hi;
            SYNC();
            UNROLL for (uint i = 0; i < 16; i++) {
                float4 weights = large[16 * (first_key + i) + quad];
                total += weights;
                low += outer(weights, small[32 * i + part]);
                if (wide) high += outer(weights, small[32 * i + 16 + part]);
            }
            SYNC();
        }
    }

    float results[32];
    vstore16(low / total.xyzwxyzwxyzwxyzw, 0, results);
    vstore16(high / total.xyzwxyzwxyzwxyzw, 1, results);
    UNROLL for (uint i = 0; i < 32; i++) {
        uint row = 4 * quad + i % 4, column = 128 * band + i / 16 * 64 + 4 * part + i / 4 % 4;
        if (row < tile.y && column < head_dim) output[((tile.x + row) * heads + head) * head_dim + column] = results[i];
    }
}
