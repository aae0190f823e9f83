// Writes the step's keys, after their norm and rope, and its values to the cache, a quad a thread.

#include base
#include step
#include heads
#include cache

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    let i = group % $GROUPS * THREADS + t;
    if row >= row_count() || i >= $KV_HEADS * QUADS {
        return;
    }
    let token = cached_token(row);
    let head = $FIRST_KV_HEAD + i / QUADS;
    let quad = i % QUADS;
    let start = page_start(token, i / QUADS, token.position);
    let key = quad_of_keys(row, head, quad, token.position) * factor_of_keys(row, head);
    cache[key_at(start, token.position, quad)] = narrow(key);
    cache[value_at(start, token.position, quad)] = narrow(quad_of_values(row, head, quad, 0u));
}
