// Rotary positions on their own, four values a thread.

#include base
#include step
#include heads

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    let i = group % $GROUPS * THREADS + t;
    if row < row_count() && i < $OUTPUT_HEADS * QUADS {
        put_quad(row, i / QUADS, i % QUADS, quad_of_input(row, i / QUADS, i % QUADS, token_at(row).position));
    }
}
