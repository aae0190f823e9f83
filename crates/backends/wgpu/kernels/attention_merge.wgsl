// Joins the splits of `attention_decode`, four values a thread. Each split has its weighted values,
// then its largest score and its total weight.

#include base
#include step
#include heads
#read partials: array<vec4<f32>>

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    let i = group % $GROUPS * THREADS + t;
    if row >= row_count() || i >= $OUTPUT_HEADS * QUADS {
        return;
    }
    let start = (row * $OUTPUT_HEADS + i / QUADS) * $SPLITS * (QUADS + 1u);
    var largest = LOWEST;
    for (var split = 0u; split < $SPLITS; split++) {
        largest = max(largest, partials[start + split * (QUADS + 1u) + QUADS].x);
    }
    var total = 0.0;
    var sums = vec4(0.0);
    for (var split = 0u; split < $SPLITS; split++) {
        let at = start + split * (QUADS + 1u);
        let fade = exp(max(partials[at + QUADS].x - largest, -100.0));
        total += fade * partials[at + QUADS].y;
        sums += fade * partials[at + i % QUADS];
    }
#if SINKS
    total += sink_weight(row, i / QUADS, largest);
#end
    put_quad(row, i / QUADS, i % QUADS, sums / total);
}
