// Attention for sequences of one new token: a workgroup for each token, head and split of the cache.
//
// A thread scores one position; then the threads regroup into slices of positions to weigh the values.
// With WRITES_CACHE the launch also does the work of `cache_write`, and so takes the new key and value
// from its inputs instead of the cache. With SPLIT it leaves partial results for `attention_merge`.
// Waiting for memory is the whole cost, so each thread starts LOADS loads before it uses one.

#include base
#include step
#include reduce
#include heads
#include cache
#if SPLIT
#write partials: array<vec4<f32>>
#end

const SPLITS = $SPLITS;
const SLICE_LANES = $SLICE_LANES;
const SLICES = THREADS / SLICE_LANES;

// The query, then the new key and the new value as the cache will hold them.
var<workgroup> fresh: array<vec4<f32>, 3u * QUADS>;
#if !Q8
var<workgroup> weights: array<f32, THREADS>;
var<workgroup> value_starts: array<u32, THREADS>;
var<workgroup> slice_sums: array<vec4<f32>, THREADS>;
#end

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    if row >= row_count() {
        return;
    }
    let local_head = group % ($KV_HEADS * $SHARING);
    let split = group % $GROUPS / ($KV_HEADS * $SHARING);
    let kv_head = local_head / $SHARING;
    let head = $FIRST_KV_HEAD * $SHARING + local_head;
    let token = token_at(row);
    let quad = min(t % SLICE_LANES, QUADS - 1u);

    let query_factor = factor_of_queries(t, row, head) * $SCALE;
#if WRITES_CACHE
    let source = $FIRST_KV_HEAD + kv_head;
    let key_factor = factor_of_keys(t, row, source);
#end
    if t < QUADS {
        fresh[t] = quad_of_queries(row, head, t, token.rope_position) * query_factor;
    }
#if WRITES_CACHE
#if Q8
    if split == 0u {
        take_fresh(t, row, local_head, key_factor);
    }
#else
    // The last threads, so that on most GPUs this runs beside the query's work.
    if t >= THREADS - SLICE_LANES && t % SLICE_LANES < QUADS && split == 0u {
        let key = narrow(quad_of_keys(row, source, quad, token.rope_position) * key_factor);
        let value = narrow(quad_of_values(row, source, quad, 0u));
        fresh[QUADS + quad] = widen(key);
        fresh[2u * QUADS + quad] = widen(value);
        if local_head % $SHARING == 0u {
            let start = page_start(token, kv_head, token.position);
            cache[key_at(start, token.position, quad)] = key;
            cache[value_at(start, token.position, quad)] = value;
        }
    }
#end
    let cached = token.position;
#elif SELECTS
    let cached = seen_count(token.position);
#else
    let cached = token.position + 1u;
#end
    workgroupBarrier();

    // A softmax that is rescaled as it goes. `total` and `sums` are this thread's shares.
    var largest = LOWEST;
    var total = 0.0;
    var sums = vec4(0.0);
#if WRITES_CACHE
    if split == 0u {
#if LONG_HEADS
        largest = sum_all(t, select(0.0, dot(fresh[quad], fresh[QUADS + quad]), t < QUADS));
#else
        largest = 0.0;
        for (var i = 0u; i < QUADS; i++) {
            largest += dot(fresh[i], fresh[QUADS + i]);
        }
#end
#if REACH
        largest += bias_at(bias_query(row, head), 0u);
#end
        // Not simply 1, so that a score that is not finite shows in the result.
        total = select(0.0, exp(largest - max(largest, LOWEST)), t == 0u);
        sums = select(vec4(0.0), fresh[2u * QUADS + quad], t < SLICE_LANES);
    }
#end
    let visible = first_visible(token.position);
    let span = (cached - visible + SPLITS - 1u) / SPLITS;
    let end = min(visible + (split + 1u) * span, cached);
    for (var first = visible + split * span; first < end; first += THREADS) {
        // Threads past the end read the last position, which is known to be valid, and weigh nothing.
#if SELECTS
        let position = seen_at(row, token.position, min(first + t, end - 1u));
#else
        let position = min(first + t, end - 1u);
#end
        let start = page_start(token, kv_head, position);
#if Q8
        var score = score_at(start, position);
#else
        var products = vec4(0.0);
        for (var i = 0u; i < QUADS; i += $LOADS) {
#for l LOADS
            let key$l = cache[key_at(start, position, min(i + $l, QUADS - 1u))];
#end
#for l LOADS
            products += select(vec4(0.0), fresh[min(i + $l, QUADS - 1u)], i + $l < QUADS) * widen(key$l);
#end
        }
        var score = (products.x + products.y) + (products.z + products.w);
#end
#if REACH
        score += bias_at(bias_query(row, head), token.position - position);
#end
        let raised = max(largest, max_all(t, score));
        let weight = select(0.0, exp(score - raised), first + t < end);
        let fade = exp(max(largest - raised, -100.0));
        largest = raised;
        total = total * fade + weight;
        sums *= fade;
#if Q8
        share_weight(t, start, position, weight);
#else
        weights[t] = weight;
        value_starts[t] = value_at(start, position, 0u);
#end
        workgroupBarrier();
        for (var i = 0u; i < min(end - first, THREADS); i += $LOADS * SLICES) {
            let from_thread = i + t / SLICE_LANES;
#if Q8
            sums += weighed(from_thread, quad);
#else
#for l LOADS
            let value$l = cache[value_starts[from_thread + $l * SLICES] + quad];
#end
#for l LOADS
            sums += weights[from_thread + $l * SLICES] * widen(value$l);
#end
#end
        }
    }

#if Q8
    workgroupBarrier();
#end
    slice_sums[t] = sums;
    total = sum_all(t, total);
    if t < QUADS {
        for (var slice = 1u; slice < SLICES; slice++) {
            sums += slice_sums[slice * SLICE_LANES + t];
        }
#if SPLIT
        let at = ((row * $ALL_HEADS + head) * SPLITS + split) * (QUADS + 1u);
        partials[at + t] = sums;
        if t == 0u {
            partials[at + QUADS] = vec4(largest, total, 0.0, 0.0);
        }
#else
#if SINKS
        total += sink_weight(row, head, largest);
#end
        put_quad(row, head, t, sums / total);
#end
    }
}
