// Rotary positions on their own, after any norm of the heads, four values a thread.

#include base
#include step
#include heads

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    let i = group % $GROUPS * THREADS + t;
    if row < row_count() && i < $OUTPUT_HEADS * QUADS {
        let turned = quad_of_input(row, i / QUADS, i % QUADS, token_at(row).position);
        put_quad(row, i / QUADS, i % QUADS, turned * factor_of_input(row, i / QUADS));
    }
}
