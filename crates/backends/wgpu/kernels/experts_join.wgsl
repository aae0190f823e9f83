// Joins the gate and up of each pair in place, a value a thread, where their product cannot bind the biases too.

#include base
#include step
#include activations
#include choices
#include gating
#read gates: array<f32>
#write output: array<f32>

fn run(t: u32, group: u32) {
    let token = group / $GROUPS;
    let i = group % $GROUPS * THREADS + t;
    if token >= row_count() || i >= $CHOSEN * $INNER {
        return;
    }
    let at = token * $CHOSEN * $INNER + i;
    output[at] = join(at / $INNER, expert_of(token, i / $INNER), i % $INNER, vec2(gates[at], output[at]));
}
