// Chooses each row's experts: a workgroup for each row, and no round for each choice.
//
// The experts are dealt into CHOSEN hands, and none that is below the best of the worst hand can be chosen. The
// few that remain each count those that beat them. Scores are compared as integers, so the ranks are distinct
// whatever the scores are, and the kernels that index by the choices stay within their buffers.

#include base
#include step
#include reduce
#read scores: array<f32>
#write choices: array<f32>
#if FACTORS
#read factors: array<f32>
var<workgroup> chosen_factors: array<f32, CHOSEN>;
#end
#if SIGMOID
#include sigmoid_route
#else

// What experts are ranked by.
fn merit_of(row: u32, expert: u32) -> f32 {
    return scores[row * EXPERTS + expert];
}
#end

const EXPERTS = $EXPERTS;
const CHOSEN = $CHOSEN;
const SIGN = 0x80000000u;

var<workgroup> hands: array<atomic<u32>, CHOSEN>;
// The key and the number of each expert that remains, in any order.
var<workgroup> candidates: array<vec2<u32>, EXPERTS>;
var<workgroup> candidate_count: atomic<u32>;
var<workgroup> shares: array<f32, CHOSEN>;

// In the order of the scores, with the two zeros equal and NaN above all.
fn key_of(score: f32) -> u32 {
    let size = bitcast<u32>(score) & ~SIGN;
    return select(SIGN + size, SIGN - size, bitcast<u32>(score) != size && size <= 0x7f800000u);
}

fn score_of(key: u32) -> f32 {
    return bitcast<f32>(select(key - SIGN, (SIGN - key) | SIGN, key < SIGN));
}

fn run(t: u32, row: u32) {
    if row >= row_count() {
        return;
    }
    for (var hand = t; hand < CHOSEN; hand += THREADS) {
        atomicStore(&hands[hand], 0u);
    }
    atomicStore(&candidate_count, 0u);
    workgroupBarrier();
    for (var expert = t; expert < EXPERTS; expert += THREADS) {
        atomicMax(&hands[expert % CHOSEN], key_of(merit_of(row, expert)));
    }
    workgroupBarrier();
    var bar = 0xffffffffu;
    var highest = 0u;
    for (var hand = 0u; hand < CHOSEN; hand++) {
        let best = atomicLoad(&hands[hand]);
        bar = min(bar, best);
        highest = max(highest, best);
    }
    var total = 0.0;
    for (var expert = t; expert < EXPERTS; expert += THREADS) {
        let score = merit_of(row, expert);
        if key_of(score) >= bar {
            candidates[atomicAdd(&candidate_count, 1u)] = vec2(key_of(score), expert);
        }
#if OVER_ALL
        total += exp(score - score_of(highest));
#end
    }
    workgroupBarrier();

    let count = atomicLoad(&candidate_count);
    for (var i = t; i < count; i += THREADS) {
        let own = candidates[i];
        var rank = 0u;
        for (var j = 0u; j < count; j++) {
            let other = candidates[j];
            // Of equal scores the lower number wins.
            rank += u32(other.x > own.x - u32(other.y < own.y));
        }
        if rank < CHOSEN {
            choices[2u * row * CHOSEN + rank] = f32(own.y);
#if SIGMOID
            shares[rank] = sigmoid(scores[row * EXPERTS + own.y]);
#else
            shares[rank] = exp(score_of(own.x) - score_of(highest));
#end
#if FACTORS
            chosen_factors[rank] = factors[own.y];
#end
        }
    }
#if OVER_ALL
    total = sum_all(t, total);
#else
    workgroupBarrier();
#if NORMALIZED
    for (var rank = 0u; rank < CHOSEN; rank++) {
        total += shares[rank];
    }
#end
#end
#if SIGMOID
    total += $ADDED;
#end
    for (var rank = t; rank < CHOSEN; rank += THREADS) {
        var weight = shares[rank] / total;
#if FACTORS
        weight *= chosen_factors[rank];
#end
        choices[(2u * row + 1u) * CHOSEN + rank] = weight;
    }
}
