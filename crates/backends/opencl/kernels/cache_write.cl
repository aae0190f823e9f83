// Readies a step for attention: norms and turns its queries and keys, scales the queries into scratch
// memory, and stores the keys and values in the cache's format. A thread makes one piece of one head.

#define TRANSFORM_ARGUMENTS(x) \
    global const float* x##_gain, float x##_epsilon, global const float* x##_table, uint x##_rotary, uint x##_adjacent

kernel GROUP(THREADS) void cache_write(BATCH, global float8* queries, global half* keys, global half* values,
                                       SHAPE_ARGUMENTS, global const float* query, global const float* key,
                                       global const float* value, float scale, TRANSFORM_ARGUMENTS(query),
                                       TRANSFORM_ARGUMENTS(key), uint tokens) {
    uint pieces = groups_of(head_dim, 8), all_heads = heads + 2 * kv_heads, at = get_global_id(0);
    uint piece = at % pieces, head = at / pieces % all_heads, row = at / pieces / all_heads;
    if (row >= tokens) return;
    uint4 token = batch_token(batch, row);
    bool is_query = head < heads, is_value = head >= heads + kv_heads;
    if (!is_query) head = (head - heads) % kv_heads;
    global const float* source = is_query ? query : is_value ? value : key;
    source += (row * (is_query ? heads : kv_heads) + head) * head_dim;

    Transform transform = {0, 0, 0, 0, 1.0f};
    if (!is_value) {
        transform.gain = is_query ? query_gain : key_gain;
        transform.rotary = is_query ? query_rotary : key_rotary;
        transform.adjacent = is_query ? query_adjacent : key_adjacent;
        transform.angles = (is_query ? query_table : key_table) + token.w * transform.rotary;
    }
    if (transform.gain) {
        float squares = 0.0f;
        for (uint i = 0; i < head_dim; i++) squares += source[i] * source[i];
        transform.factor = rsqrt(squares / head_dim + (is_query ? query_epsilon : key_epsilon));
    }
    float made[8];
    UNROLL for (uint i = 0; i < 8; i++) {
        made[i] = 8 * piece + i < head_dim ? transformed(source, transform, 8 * piece + i) : 0.0f;
    }

    if (is_query) {
        queries[(row * heads + head) * pieces + piece] = scale * vload8(0, made);
        return;
    }
    Entry entry = entry_of(slot_of(batch, table, row, token, token.y), kv_heads, head, pieces, is_value);
    global half* cache = is_value ? values : keys;
#if QUANTIZED
    // Each thread of a group finds its scale, which saves a barrier. NaN has the largest bits, so it reaches the scale.
    uint first = piece / GROUP_PIECES * GROUP_PIECES, largest = 0;
    for (uint i = 8 * first; i < min(8 * (first + GROUP_PIECES), head_dim); i++) {
        largest = max(largest, as_uint(transformed(source, transform, i)) & 0x7fffffffu);
    }
    ushort rounded;
    vstore_half_rte(as_float(largest) / 127.0f, 0, (half*)&rounded);
    float unit = vload_half(0, (half*)&rounded);
    if (piece == first) vstore_half_rte(unit, scale_at(entry, piece), cache);
    ((global char8*)cache)[piece_at(entry, piece)] = max(convert_char8_sat_rte(vload8(0, made) / unit), (char8)(-127));
#else
    vstorea_half8_rte(vload8(0, made), piece_at(entry, piece), cache);
#endif
}
