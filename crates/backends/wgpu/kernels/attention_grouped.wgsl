// `attention_decode` for a split of a long cache and four query heads that share it, one in each component of a vector.
//
// Unpacking 8-bit levels costs more than multiplying them, so here each is unpacked once for four heads.
// The step's keys and values are in the cache already, and heads have whole groups of eight quads.
//
// Without SPLIT it finishes its heads. That is the prefill over an indexer's choice, where no two tokens read the
// same positions, and only heads can share them.

#include base
#include step
#include reduce
#include heads
#include cache
#if SPLIT
#write partials: array<vec4<f32>>
#end

const SLICE_LANES = $SLICE_LANES;
const SLICES = THREADS / SLICE_LANES;
// Workgroups for each split of a key head. Spare components repeat the last head.
const TEAMS = ($SHARING + 3u) / 4u;

var<workgroup> staged: array<vec4<f32>, HEAD_DIM>;
// Each position's weights. At the end the slices' sums pass through it, a head at a time.
var<workgroup> weights: array<vec4<f32>, THREADS>;
// Each position's page start, which is a multiple of PAGE, plus its place in that page.
var<workgroup> places: array<u32, THREADS>;

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    if row >= row_count() {
        return;
    }
    let kv_head = group / TEAMS % $KV_HEADS;
    let split = group % $GROUPS / (TEAMS * $KV_HEADS);
    let skipped = group % TEAMS * 4u;
    let heads = ($FIRST_KV_HEAD + kv_head) * $SHARING + min(skipped + vec4(0u, 1u, 2u, 3u), vec4($SHARING - 1u));
    let token = token_at(row);
    let quad = min(t % SLICE_LANES, QUADS - 1u);
#for h 4
    let factor$h = factor_of_queries(t, row, heads[$h]) * $SCALE;
    var sums$h = vec4(0.0);
#end
    if t < QUADS {
        let by_value = transpose(mat4x4(
#for h 4
            quad_of_queries(row, heads[$h], t, token.rope_position) * factor$h,
#end
        ));
#for d 4
        staged[4u * t + $d] = by_value[$d];
#end
    }
    workgroupBarrier();

    // A softmax that is rescaled as it goes. `total` and the sums are this thread's shares.
    var largest = vec4(LOWEST);
    var total = vec4(0.0);
    let visible = first_visible(token.position);
#if SELECTS
    let cached = seen_count(token.position);
#else
    let cached = token.position + 1u;
#end
    let span = (cached - visible + $SPLITS - 1u) / $SPLITS;
    let end = min(visible + (split + 1u) * span, cached);
    for (var first = visible + split * span; first < end; first += THREADS) {
        // Threads past the end read the last position, which is known to be valid, and weigh nothing.
#if SELECTS
        let position = seen_at(row, token.position, min(first + t, end - 1u));
#else
        let position = min(first + t, end - 1u);
#end
        let start = page_start(token, kv_head, position);
        var scores = vec4(0.0);
        for (var i = 0u; i < QUADS / $KEY_LOADS; i++) {
#for l KEY_LOADS
            let key$l = key_quad(start, position, i * $KEY_LOADS + $l);
#end
#for l KEY_LOADS
#for d 4
            scores += staged[4u * (i * $KEY_LOADS + $l) + $d] * key$l[$d];
#end
#end
        }
#if REACH
        if token.position < first + THREADS + $REACH {
#for h 4
            scores[$h] += bias_at(bias_query(row, heads[$h]), token.position - position);
#end
        }
#end
        let raised = max(largest, max_each(t, scores));
        let weight = select(vec4(0.0), exp(scores - raised), first + t < end);
        let fade = exp(max(largest - raised, vec4(-100.0)));
        largest = raised;
        total = total * fade + weight;
#for h 4
        sums$h *= fade[$h];
#end
        weights[t] = weight;
        places[t] = start + position % PAGE;
        workgroupBarrier();
        for (var i = 0u; i < min(end - first, THREADS); i += $LOADS * SLICES) {
            let from_thread = i + t / SLICE_LANES;
#for l LOADS
            let place$l = places[from_thread + $l * SLICES];
            let value$l = value_quad(place$l / PAGE * PAGE, place$l, quad);
#end
#for l LOADS
            let weight$l = weights[from_thread + $l * SLICES];
#for h 4
            sums$h += weight$l[$h] * value$l;
#end
#end
        }
    }

    total = sum_each(t, total);
#for h 4
    weights[t] = sums$h;
    workgroupBarrier();
    if t < QUADS && skipped + $h < $SHARING {
        for (var slice = 1u; slice < SLICES; slice++) {
            sums$h += weights[slice * SLICE_LANES + t];
        }
#if SPLIT
        let at = ((row * $ALL_HEADS + heads[$h]) * $SPLITS + split) * (QUADS + 1u);
        partials[at + t] = sums$h;
        if t == 0u {
            partials[at + QUADS] = vec4(largest[$h], total[$h], 0.0, 0.0);
        }
#else
#if SINKS
        total[$h] += sink_weight(row, heads[$h], largest[$h]);
#end
        put_quad(row, heads[$h], t, sums$h / total[$h]);
#end
    }
    workgroupBarrier();
#end
}
