// Draws a token from each row of ranks, a workgroup a row, exactly as core's `sampling` defines it.
//
// Nothing is sorted. Top-k's threshold comes from a radix selection. Top-p needs none: draw among all
// tokens, and weigh those above the winner; if the winner is cut off, so is every token below it, and
// the draw is repeated among those above. That takes about 1 / p rounds.

#include base
#include step
#include reduce
#include ranks
#read ranks: array<vec4<u32>>
#read slices: array<vec2<u32>>
#write sampled: array<u32>

var<workgroup> counts: array<atomic<u32>, 256>;
var<workgroup> slice_ranks: array<u32, $SLICES>;
var<workgroup> agreed: vec2<u32>;

// The same value, in a form that WGSL lets decide about barriers.
fn agree(t: u32, value: vec2<u32>) -> vec2<u32> {
    if t == 0u {
        agreed = value;
    }
    return workgroupUniformLoad(&agreed);
}

fn scramble(seed: u32) -> u32 {
    var z = (seed ^ (seed >> 16u)) * 0x85ebca6bu;
    z = (z ^ (z >> 13u)) * 0xc2b2ae35u;
    return z ^ (z >> 16u);
}

fn noise(key: vec2<u32>, token: u32) -> f32 {
    let u = min((f32(scramble(scramble(token ^ key.x) + key.y)) + 0.5) / 4294967296.0, 0.99999988);
    // -ln(1 - u). The winners have tiny u, where only the series keeps its digits.
    let series = u * (1.0 + u * (1.0 / 2.0 + u * (1.0 / 3.0 + u * (1.0 / 4.0 + u * (1.0 / 5.0 + u / 6.0)))));
    return -log(select(-log(1.0 - u), series, u < 0.08));
}

// The rank of the k-th best token, or 1 if there are fewer.
fn kth_rank(t: u32, row: u32, k: u32) -> u32 {
    // It is no lower than that of the k-th best slice, which spares nearly all the counting.
    var bound = 1u;
    for (var i = t; i < $SLICES; i += THREADS) {
        var as_high = 0u;
        for (var j = 0u; j < $SLICES; j++) {
            as_high += u32(slice_ranks[j] >= slice_ranks[i]);
        }
        bound = max(bound, select(0u, slice_ranks[i], as_high >= k));
    }
    bound = highest(t, bound);

    // The digits found so far, and which of the tokens that start with them is sought.
    var state = vec2(0u, k);
    for (var digit = 0u; digit < 4u; digit++) {
        let shift = 24u - 8u * digit;
        for (var i = t; i < 256u; i += THREADS) {
            atomicStore(&counts[i], 0u);
        }
        workgroupBarrier();
        let least = max(bound, state.x);
        let most = state.x | (0xffffffffu >> (8u * digit));
        for (var quad = t; quad < QUADS; quad += 4u * THREADS) {
#for u 4
            let found$u = quad_of_ranks(row, quad + $u * THREADS);
#end
#for u 4
#for i 4
            if found$u[$i] >= least && found$u[$i] <= most {
                atomicAdd(&counts[(found$u[$i] >> shift) & 255u], 1u);
            }
#end
#end
        }
        workgroupBarrier();
        if t == 0u {
            var bin = 255u;
            for (; bin > 0u && atomicLoad(&counts[bin]) < state.y; bin--) {
                state.y -= atomicLoad(&counts[bin]);
            }
            state.x |= bin << shift;
        }
        state = agree(t, state);
    }
    return max(state.x, 1u);
}

fn quad_of_ranks(row: u32, quad: u32) -> vec4<u32> {
    return select(vec4(0u), ranks[row * QUADS + min(quad, QUADS - 1u)], quad < QUADS);
}

fn exponent(rank: u32, top: u32, temperature: f32) -> f32 {
    return select(max((logit_of(rank) - logit_of(top)) / temperature, -1e30), 0.0, rank == top);
}

fn run(t: u32, row: u32) {
    if row >= row_count() {
        return;
    }
    var best = vec2(0u);
    for (var i = t; i < $SLICES; i += THREADS) {
        let slice = slices[row * $SLICES + i];
        slice_ranks[i] = slice.x;
        if slice.x > best.x || (slice.x == best.x && slice.y < best.y) {
            best = slice;
        }
    }
    best = agree(t, best_of_all(t, best));
    let top = best.x;
    let output = output_at($FIRST_OUTPUT + row);
    let top_k = batch[output].y;
    let key = batch[output].zw;
    let settings = bitcast<vec4<f32>>(batch[output + 1u]);
    let temperature = settings.x;
    let top_p = settings.y;
    let min_p = settings.z;

    var token = select(best.y, NOT_FINITE, top == NOT_FINITE);
    if temperature > 0.0 && top != NOT_FINITE {
        var kept = 1u;
        if top_k != 0u && top_k < $COLS {
            kept = kth_rank(t, row, top_k);
        }
        // A token this far behind cannot win against the best, whose noise is above -3.
        var least_exponent = -3.0 - $LARGEST_NOISE;
        if min_p > 0.0 {
            least_exponent = max(least_exponent, min(log(min_p), 0.0));
        }
        var lowest = kept;
        loop {
            var winner = vec2(0u);
            for (var quad = t; quad < QUADS; quad += 4u * THREADS) {
#for u 4
                let found$u = quad_of_ranks(row, quad + $u * THREADS);
#end
                var found = array(found0, found1, found2, found3);
                for (var u = 0u; u < 4u; u++) {
                    for (var i = 0u; i < 4u; i++) {
                        let behind = exponent(found[u][i], top, temperature);
                        if found[u][i] >= lowest && behind >= least_exponent {
                            let id = 4u * (quad + u * THREADS) + i;
                            let score = rank_of(behind + noise(key, id));
                            winner = select(winner, vec2(score, id), score > winner.x);
                        }
                    }
                }
            }
            token = agree(t, best_of_all(t, winner)).y;
            let rank = ranks[row * QUADS + token / 4u][token % 4u];
            if top_p >= 1.0 || rank == top {
                break;
            }
            var total = 0.0;
            var above = 0.0;
            for (var quad = t; quad < QUADS; quad += 4u * THREADS) {
#for u 4
                let found$u = quad_of_ranks(row, quad + $u * THREADS);
#end
#for u 4
#for i 4
                let weight_$u_$i = exp(exponent(found$u[$i], top, temperature));
                total += select(0.0, weight_$u_$i, found$u[$i] >= kept);
                above += select(0.0, weight_$u_$i, found$u[$i] > rank);
#end
#end
            }
            total = sum_all(t, total);
            above = sum_all(t, above);
            if agree(t, vec2(u32(above < top_p * total))).x != 0u {
                break;
            }
            lowest = rank + 1u;
        }
    }
    if t == 0u {
        sampled[$FIRST_OUTPUT + row] = token;
    }
}
