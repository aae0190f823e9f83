// What a team of LANES threads needs to multiply its rows, a chunk a thread, by the input of TOKENS tokens.
//
// A segment with DOT has the input staged as levels. An RMS norm costs no pass of its own: the gain goes in while staging,
// and the divisor comes out at the end. With PREPARED, `norm` has done all that for whole rows, and nothing is staged.

const LANES = $LANES;
const TOKENS = $TOKENS;

#if STAGES_LEVELS
#include levels
#if PREPARED
const LINE = $PREPARED;
#read staged_levels: array<vec4<u32>>
#read staged_factors: array<vec2<f32>>
#else
const LINE = LANES;
var<workgroup> staged_levels: array<vec4<u32>, TOKENS * 2u * LANES>;
#if REFINED
var<workgroup> staged_remainders: array<vec4<u32>, TOKENS * 2u * LANES>;
#end
var<workgroup> staged_factors: array<vec2<f32>, TOKENS * 2u * LANES>;
#end

fn dot_of_levels(w: vec4<u32>, x: vec4<u32>) -> i32 {
    return dot4I8Packed(w.x, x.x) + dot4I8Packed(w.y, x.y) + dot4I8Packed(w.z, x.z) + dot4I8Packed(w.w, x.w);
}
#end
#if STAGES_VALUES
// One more than a power of two keeps the stores of neighbouring threads in different banks.
const PITCH = LANES + 1u;
var<workgroup> staged: array<vec4<f32>, TOKENS * 8u * PITCH>;
#end

// A sum from each subgroup, or from each thread, for each token, matrix and row of a team.
const PARTS = THREADS / $NARROWEST + 1u;
var<workgroup> partial_sums: array<f32, TOKENS * $MATRICES * $TEAM_ROWS * PARTS>;

#if !PREPARED
var<private> squares: vec4<f32>;

fn input_quad(token: u32, row: u32, quad: u32) -> vec4<f32> {
    let x = quad_of_input(row, quad);
#if NORM
    squares += select(vec4(0.0), vec4(dot(x, x)), vec4(token) == vec4(0u, 1u, 2u, 3u));
    return x * quad_of_gain(0u, quad);
#else
    return x;
#end
}
#end

fn part_width() -> u32 {
#if SUBGROUPS
    return subgroup_width;
#else
    return 1u;
#end
}

fn hand_in(t: u32, slot: u32, value: f32) {
#if SUBGROUPS
    let part = subgroupAdd(value);
#else
    let part = value;
#end
    if t % part_width() == 0u {
        partial_sums[slot * PARTS + t / part_width()] = part;
    }
}

fn team_sum(team: u32, slot: u32) -> f32 {
    let parts = LANES / part_width();
    var sum = 0.0;
    for (var i = 0u; i < parts; i++) {
        sum += partial_sums[slot * PARTS + team * parts + i];
    }
    return sum;
}

#each s SEGMENTS
#if !PREPARED
fn stage$s(t: u32, token: u32, row: u32, first_chunk: u32) {
#if DOT
    for (var i = t; i < 2u * LANES; i += THREADS) {
#for q 4
        let x$q = input_quad(token, row, 8u * first_chunk + 4u * i + $q);
#end
        let rounded = to_levels(x0, x1, x2, x3);
        let at = (2u * token + i % 2u) * LANES + i / 2u;
        staged_levels[at] = rounded.levels;
#if REFINED
        staged_remainders[at] = rounded.remainders;
#end
        staged_factors[at] = rounded.factors;
    }
#else
    for (var i = t; i < 8u * LANES; i += THREADS) {
        staged[(8u * token + i % 8u) * PITCH + i / 8u] = input_quad(token, row, 8u * first_chunk + i);
    }
#end
}
#end

// One side of a chunk, times the staged input of one token.
fn product$s(raw: Raw, chunk: u32, side: u32, token: u32, lane: u32) -> f32 {
#if DOT
    let at = (2u * token + side) * LINE + lane;
    let w = levels$s(raw, side);
    var sum = dot_of_levels(w, staged_levels[at]);
#if REFINED
    sum = FINE_UNITS * sum + dot_of_levels(w, staged_remainders[at]);
#end
    let factors = factors$s(raw, chunk, side) * staged_factors[at];
    return factors.x * f32(sum) - factors.y;
#else
    let at = (8u * token + 4u * side) * PITCH + lane;
    let w = values$s(raw, chunk, side);
    let sums = w[0] * staged[at] + w[1] * staged[at + PITCH] + w[2] * staged[at + 2u * PITCH] + w[3] * staged[at + 3u * PITCH];
    return (sums.x + sums.y) + (sums.z + sums.w);
#end
}
#end
