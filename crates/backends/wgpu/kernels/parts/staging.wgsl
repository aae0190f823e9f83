// What a team of LANES threads needs to multiply its rows, a chunk a thread, by the input of TOKENS tokens.
//
// A segment with DOT has the input staged as 8-bit levels, 16 to a scale, for packed dot products. If they are
// REFINED, a second byte holds what each leaves over, and a second dot product takes the input to 16 bits. An RMS
// norm costs no pass of its own: the gain goes in while staging, and the divisor comes out at the end.

const LANES = $LANES;
const TOKENS = $TOKENS;

#if STAGES_LEVELS
var<workgroup> staged_levels: array<vec4<u32>, TOKENS * 2u * LANES>;
#if REFINED
// What is left over lies within half a level either way, so this many of its units make a level.
const FINE_UNITS = 254;
var<workgroup> staged_remainders: array<vec4<u32>, TOKENS * 2u * LANES>;
#end
// The scale of the levels, and the sum of the values that they stand for.
var<workgroup> staged_factors: array<vec2<f32>, TOKENS * 2u * LANES>;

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
fn stage$s(t: u32, token: u32, row: u32, first_chunk: u32) {
#if DOT
    for (var i = t; i < 2u * LANES; i += THREADS) {
#for q 4
        let x$q = input_quad(token, row, 8u * first_chunk + 4u * i + $q);
#end
        let sizes = max(max(abs(x0), abs(x1)), max(abs(x2), abs(x3)));
        let largest = max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), 1e-30);
        let inverse = 1.0 / largest;
        var levels: vec4<u32>;
        var sum = 0;
#for q 4
        levels[$q] = pack4x8snorm(x$q * inverse);
        sum += dot4I8Packed(levels[$q], 0x01010101u);
#end
        let at = (2u * token + i % 2u) * LANES + i / 2u;
        var unit = largest / 127.0;
#if REFINED
        var remainders: vec4<u32>;
        sum *= FINE_UNITS;
#for q 4
        remainders[$q] = pack4x8snorm((x$q * inverse - unpack4x8snorm(levels[$q])) * f32(FINE_UNITS));
        sum += dot4I8Packed(remainders[$q], 0x01010101u);
#end
        staged_remainders[at] = remainders;
        unit /= f32(FINE_UNITS);
#end
        // Levels cannot hold a NaN, so it travels in the scale.
        let probe = dot(x0 + x1 + x2 + x3, vec4(1.0));
        let scale = select(unit, probe, (bitcast<u32>(probe) & 0x7fffffffu) > 0x7f800000u);
        staged_levels[at] = levels;
        staged_factors[at] = vec2(scale, scale * f32(sum));
    }
#else
    for (var i = t; i < 8u * LANES; i += THREADS) {
        staged[(8u * token + i % 8u) * PITCH + i / 8u] = input_quad(token, row, 8u * first_chunk + i);
    }
#end
}

// One side of a chunk, times the staged input of one token.
fn product$s(raw: Raw, chunk: u32, side: u32, token: u32, lane: u32) -> f32 {
#if DOT
    let at = (2u * token + side) * LANES + lane;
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
