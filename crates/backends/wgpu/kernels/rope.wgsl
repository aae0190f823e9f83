// Rotary positions on their own, after any norm of the heads, four values a thread. With SETS, the angles have so
// many for each row, and do not go by position.

#include base
#include step
#include heads

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    let i = group % $GROUPS * THREADS + t;
    if row < row_count() && i < $OUTPUT_HEADS * QUADS {
#if SETS
        let angles = row * $SETS + i / QUADS % $SETS;
#else
        let angles = token_at(row).rope_position;
#end
        let turned = quad_of_input(row, i / QUADS, i % QUADS, angles);
        put_quad(row, i / QUADS, i % QUADS, turned * factor_of_input(row, i / QUADS));
    }
}
