// One buffer of the KV cache, which holds KV_HEADS heads from FIRST_KV_HEAD on, as quads of F16 or of 8 bits.
//
// For each page and head come the keys by quad and then by position, so that neighbouring threads
// score neighbouring positions, and then the values by position and then by quad.
//
// With FULL it is a workspace for attention without a cache, in which a row is its own position.

const PAGE = $PAGE_TOKENS;

#if FULL
fn cached_token(row: u32) -> Token {
    return Token(0u, row, 0u, 0u);
}

fn page_of(token: Token, position: u32) -> u32 {
    return position / PAGE;
}
#else
fn cached_token(row: u32) -> Token {
    return token_at(row);
}

fn page_of(token: Token, position: u32) -> u32 {
    return batch_word(token.pages + $TABLE + position / PAGE * $TABLES);
}
#end

fn first_visible(position: u32) -> u32 {
    return position + 1u - min(position + 1u, $WINDOW);
}

// The ends of what the query at `position` of a tile sees.
fn first_seen(rows: Rows, position: u32) -> u32 {
#if FULL
    return max(first_visible(position), rows.sequence_first);
#else
    return first_visible(position);
#end
}

fn last_seen(rows: Rows, position: u32) -> u32 {
#if AHEAD
    return position + min($AHEAD, cached_token(rows.sequence_end - 1u).position - position);
#else
    return position;
#end
}

// Where the page that holds `position` starts, for a head counted within this buffer.
fn page_start(token: Token, kv_head: u32, position: u32) -> u32 {
    return (page_of(token, position) * $KV_HEADS + kv_head) * POSITION_ITEMS * PAGE;
}

fn key_at(start: u32, position: u32, quad: u32) -> u32 {
    return start + quad * PAGE + position % PAGE;
}

fn value_at(start: u32, position: u32, quad: u32) -> u32 {
    return start + (PAGE + position % PAGE) * QUADS + quad;
}

#if SELECTS
#include selection
#end
#if REACH
#include bias
#elif DISTANCES
#include distance_bias
#end
#if Q8
#include cache_q8
#else
#if WRITES_CACHE
#write cache: array<vec2<u32>>
#else
#read cache: array<vec2<u32>>
#end

const POSITION_ITEMS = 2u * QUADS;

fn narrow(values: vec4<f32>) -> vec2<u32> {
    return vec2(pack2x16float(values.xy), pack2x16float(values.zw));
}

fn widen(halves: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(halves.x), unpack2x16float(halves.y));
}

fn key_quad(start: u32, position: u32, quad: u32) -> vec4<f32> {
    return widen(cache[key_at(start, position, quad)]);
}

fn value_quad(start: u32, position: u32, quad: u32) -> vec4<f32> {
    return widen(cache[value_at(start, position, quad)]);
}
#end
