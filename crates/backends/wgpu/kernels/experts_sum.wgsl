// Adds up each token's results of the grouped products, in the order of its choices, a value a thread.

#include base
#include step
#include choices
#read results: array<f32>

fn run(t: u32, group: u32) {
    let token = group / $GROUPS;
    let col = group % $GROUPS * THREADS + t;
    if token >= row_count() || col >= $WIDTH {
        return;
    }
    var sum = 0.0;
    for (var rank = 0u; rank < $CHOSEN; rank++) {
        sum += weight_of(token, rank) * results[(token * $CHOSEN + rank) * $WIDTH + col];
    }
    put_sum(token, col, sum);
}
