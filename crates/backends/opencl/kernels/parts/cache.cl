// Where keys and values lie, and which of them a query sees.
//
// Heads are padded with zeros to whole pieces of 8 halves, which is one 16-byte load. Keys are
// [page][head][piece][position], for threads that take a position each; values are
// [page][head][position][piece], for threads that take a piece each.
//
// In a QUANTIZED cache a piece is 8 signed bytes, and each head of a page ends with its scales: halves that are
// [group][position], where a group is GROUP_PIECES pieces.
//
// Attention without a cache uses the layout of halves in scratch memory, with the step's rows as slots.

// `table` is NO_TABLE without a cache. `window` is larger than any position where there is none.
#define SHAPE_ARGUMENTS uint heads, uint kv_heads, uint head_dim, uint table, uint window

// The slot of `position` in the sequence that has `token` at `row`.
INLINE uint slot_of(BATCH, uint table, uint row, uint4 token, uint position) {
    if (table == NO_TABLE) return row - token.y + position;
    return batch_page(batch, token, table, position) * PAGE_TOKENS + position % PAGE_TOKENS;
}

// One head's keys or values at one slot.
typedef struct {
    // Which head of which page, counted through the whole buffer.
    size_t block;
    uint position;
    uint pieces;
    uint is_value;
} Entry;

INLINE Entry entry_of(uint slot, uint kv_heads, uint head, uint pieces, uint is_value) {
    Entry entry = {(size_t)(slot / PAGE_TOKENS) * kv_heads + head, slot % PAGE_TOKENS, pieces, is_value};
    return entry;
}

// Counted in pieces of the buffer.
INLINE size_t block_start(Entry entry) {
    uint scales = QUANTIZED ? groups_of(entry.pieces, GROUP_PIECES) * (PAGE_TOKENS / 4) : 0;
    return entry.block * (entry.pieces * PAGE_TOKENS + scales);
}

INLINE size_t piece_at(Entry entry, uint piece) {
    return block_start(entry) + (entry.is_value ? entry.position * entry.pieces + piece : piece * PAGE_TOKENS + entry.position);
}

// Counted in halves.
INLINE size_t scale_at(Entry entry, uint piece) {
    return 4 * (block_start(entry) + entry.pieces * PAGE_TOKENS) + piece / GROUP_PIECES * PAGE_TOKENS + entry.position;
}

INLINE float8 load_piece(global const half* restrict cache, Entry entry, uint piece) {
#if QUANTIZED
    return convert_float8(((global const char8*)cache)[piece_at(entry, piece)]) * vload_half(scale_at(entry, piece), cache);
#else
    return vloada_half8(piece_at(entry, piece), cache);
#endif
}

INLINE uint first_visible(uint position, uint window) {
    return sub_sat(position + 1, window);
}
