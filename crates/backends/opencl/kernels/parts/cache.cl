// Where keys and values lie, and which of them a query sees.
//
// Heads are padded with zeros to whole pieces of 8 halves, which is one 16-byte load. Keys are
// [page][head][piece][position], for threads that take a position each; values are
// [page][head][position][piece], for threads that take a piece each.
//
// Attention without a cache uses the same layout in scratch memory, with the step's rows as slots.

// `table` is NO_TABLE without a cache. `window` is larger than any position where there is none.
#define SHAPE_ARGUMENTS uint heads, uint kv_heads, uint head_dim, uint table, uint window

// The slot of `position` in the sequence that has `token` at `row`.
INLINE uint slot_of(BATCH, uint table, uint row, uint4 token, uint position) {
    if (table == NO_TABLE) return row - token.y + position;
    uint page = batch_word(batch, token.z + table * token.w + position / PAGE_TOKENS);
    return page * PAGE_TOKENS + position % PAGE_TOKENS;
}

INLINE size_t key_at(uint slot, uint kv_heads, uint head, uint pieces, uint piece) {
    return (((size_t)(slot / PAGE_TOKENS) * kv_heads + head) * pieces + piece) * PAGE_TOKENS + slot % PAGE_TOKENS;
}

INLINE size_t value_at(uint slot, uint kv_heads, uint head, uint pieces, uint piece) {
    return (((size_t)(slot / PAGE_TOKENS) * kv_heads + head) * PAGE_TOKENS + slot % PAGE_TOKENS) * pieces + piece;
}

INLINE uint first_visible(uint position, uint window) {
    return sub_sat(position + 1, window);
}
