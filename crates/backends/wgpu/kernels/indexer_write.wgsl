// Caches the key of each group that a token completes, a quad a thread. A token that has no more than CHOSEN complete
// groups takes them all, so for a short context this launch is the whole op.

#include base
#include step
#include indexer
#read keys: array<vec4<f32>>
#write groups: array<f32>

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    if row >= row_count() {
        return;
    }
    let i = group % $GROUPS * THREADS + t;
    let token = token_at(row);
    let complete = (token.position + 1u) / $GROUP;
    if (token.position + 1u) % $GROUP == 0u && i < QUADS {
        let key = keys[row * QUADS + i];
        cache[key_start(token, complete - 1u) + i * PAGE_GROUPS] = vec2(pack2x16float(key.xy), pack2x16float(key.zw));
    }
    if complete <= $CHOSEN && i < $CHOSEN {
        groups[row * $CHOSEN + i] = select(-1.0, f32(i), i < complete);
    }
}
