// One buffer of the KV cache, which holds KV_HEADS heads from FIRST_KV_HEAD on, as quads of F16.
//
// For each page and head come the keys by quad and then by position, so that neighbouring threads
// score neighbouring positions, and then the values by position and then by quad.

#if WRITES_CACHE
#write cache: array<vec2<u32>>
#else
#read cache: array<vec2<u32>>
#end

const PAGE = $PAGE_TOKENS;

// Where the page that holds `position` starts, for a head counted within this buffer.
fn page_start(token: Token, kv_head: u32, position: u32) -> u32 {
    let page = batch_word(token.pages + $TABLE * token.page_count + position / PAGE);
    return (page * $KV_HEADS + kv_head) * 2u * QUADS * PAGE;
}

fn key_at(start: u32, position: u32, quad: u32) -> u32 {
    return start + quad * PAGE + position % PAGE;
}

fn value_at(start: u32, position: u32, quad: u32) -> u32 {
    return start + (PAGE + position % PAGE) * QUADS + quad;
}

fn first_visible(position: u32) -> u32 {
    return position + 1u - min(position + 1u, $WINDOW);
}

fn narrow(values: vec4<f32>) -> vec2<u32> {
    return vec2(pack2x16float(values.xy), pack2x16float(values.zw));
}

fn widen(halves: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(halves.x), unpack2x16float(halves.y));
}
