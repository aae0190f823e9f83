// Writes the step's keys, after their norm and rope, and its values to the cache, a quad a thread.

#include base
#include step
#include heads
#include cache

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    let i = group % $GROUPS * THREADS + t;
#if Q8
    // Each head is padded to whole groups.
    if row >= row_count() {
        return;
    }
    let token = cached_token(row);
    let kv_head = i / (8u * SCALES);
    let head = $FIRST_KV_HEAD + kv_head;
    let quad = i % (8u * SCALES);
    let has_quad = kv_head < $KV_HEADS && quad < QUADS;
    var key = vec4(0.0);
    var value = vec4(0.0);
    if has_quad {
        key = quad_of_keys(row, head, quad, token.rope_position) * factor_of_keys(row, head);
        value = quad_of_values(row, head, quad, 0u);
    }
    let quantized = quantize(t, key, value);
    if has_quad {
        put_quantized(page_start(token, kv_head, token.position), token.position, quad, quantized);
    }
#else
    if row >= row_count() || i >= $KV_HEADS * QUADS {
        return;
    }
    let token = cached_token(row);
    let head = $FIRST_KV_HEAD + i / QUADS;
    let quad = i % QUADS;
    let start = page_start(token, i / QUADS, token.position);
    let key = quad_of_keys(row, head, quad, token.rope_position) * factor_of_keys(row, head);
    cache[key_at(start, token.position, quad)] = narrow(key);
    cache[value_at(start, token.position, quad)] = narrow(quad_of_values(row, head, quad, 0u));
#end
}
