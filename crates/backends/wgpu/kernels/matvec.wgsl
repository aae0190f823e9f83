// Matrix products for a few tokens, where reading the weights is the whole cost.
//
// A team of LANES threads shares TEAM_ROWS rows, a chunk a thread, so that a team's loads are 16 bytes
// wide and contiguous. The loads start before the input is staged, which hides one wait behind the
// other. With DOT the input is staged as 8-bit levels, 16 to a scale, for packed dot products. An RMS
// norm costs no pass of its own: the gain goes in while staging, and the divisor comes out at the end.

#include base
#if !ONE_TOKEN
#include step
#end
#include reduce
#include input
#include formats
#include product

const LANES = $LANES;
const TOKENS = $TOKENS;
const GROUP_ROWS = THREADS / LANES * $TEAM_ROWS;

#if DOT
var<workgroup> staged_levels: array<vec4<u32>, TOKENS * 2u * LANES>;
// The scale of the levels, and the sum of the values that they stand for.
var<workgroup> staged_factors: array<vec2<f32>, TOKENS * 2u * LANES>;
#else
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

fn stage(t: u32, token: u32, row: u32, first_chunk: u32) {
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
        // Levels cannot hold a NaN, so it travels in the scale.
        let probe = dot(x0 + x1 + x2 + x3, vec4(1.0));
        let scale = select(largest / 127.0, probe, (bitcast<u32>(probe) & 0x7fffffffu) > 0x7f800000u);
        let at = (2u * token + i % 2u) * LANES + i / 2u;
        staged_levels[at] = levels;
        staged_factors[at] = vec2(scale, scale * f32(sum));
    }
#else
    for (var i = t; i < 8u * LANES; i += THREADS) {
        staged[(8u * token + i % 8u) * PITCH + i / 8u] = input_quad(token, row, 8u * first_chunk + i);
    }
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
// One side of a chunk, times the staged input of one token.
fn product$s(raw: Raw, chunk: u32, side: u32, token: u32) -> f32 {
#if DOT
    let at = (2u * token + side) * LANES + chunk % LANES;
    let x = staged_levels[at];
    let w = levels$s(raw, side);
    let sum = dot4I8Packed(w.x, x.x) + dot4I8Packed(w.y, x.y) + dot4I8Packed(w.z, x.z) + dot4I8Packed(w.w, x.w);
    let factors = factors$s(raw, chunk, side) * staged_factors[at];
    return factors.x * f32(sum) - factors.y;
#else
    let at = (8u * token + 4u * side) * PITCH + chunk % LANES;
    let w = values$s(raw, chunk, side);
    let sums = w[0] * staged[at] + w[1] * staged[at + PITCH] + w[2] * staged[at + 2u * PITCH] + w[3] * staged[at + 3u * PITCH];
    return (sums.x + sums.y) + (sums.z + sums.w);
#end
}

fn segment$s(t: u32, first_row: u32, first_token: u32, tokens: u32) {
    let row = first_row + t / LANES * $TEAM_ROWS;
#for k TOKENS
#for m MATRICES
#for r TEAM_ROWS
    var sum_$k_$m_$r = 0.0;
#end
#end
#end
    for (var first_chunk = 0u; first_chunk < $CHUNKS; first_chunk += LANES) {
        let chunk = first_chunk + t % LANES;
#for m MATRICES
#for r TEAM_ROWS
#for h 2
        let raw_$m_$r_$h = fetch$s$m(row + $r, chunk, $h);
#end
#end
#end
        if first_chunk != 0u {
            workgroupBarrier();
        }
        for (var token = 0u; token < TOKENS; token++) {
            stage(t, token, min(first_token + token, tokens - 1u), first_chunk);
        }
        workgroupBarrier();
#for m MATRICES
#for r TEAM_ROWS
#for k TOKENS
        sum_$k_$m_$r += product$s(raw_$m_$r_0, chunk, 0u, $k) + product$s(raw_$m_$r_1, chunk, 1u, $k);
#end
#end
#end
    }
#for k TOKENS
#for m MATRICES
#for r TEAM_ROWS
    hand_in(t, ($k * $TEAM_ROWS + $r) * $MATRICES + $m, sum_$k_$m_$r);
#end
#end
#end
    var factors = vec4(1.0);
#if NORM
#for k TOKENS
    factors[$k] = inverseSqrt(sum_all(t, squares[$k]) / f32($COLS) + $EPSILON);
#end
#else
    workgroupBarrier();
#end
    for (var i = t; i < TOKENS * GROUP_ROWS; i += THREADS) {
        let token = i / GROUP_ROWS;
        var sums = vec2(0.0);
#for m MATRICES
        sums[$m] = team_sum(i % GROUP_ROWS / $TEAM_ROWS, (token * $TEAM_ROWS + i % $TEAM_ROWS) * $MATRICES + $m);
#end
        if first_token + token < tokens {
            finish$s(first_token + token, first_row + i % GROUP_ROWS, sums * factors[token % TOKENS]);
        }
    }
}
#end

fn run(t: u32, group: u32) {
#if ONE_TOKEN
    let tokens = 1u;
#else
    let tokens = row_count();
#end
    let blocks = (tokens + TOKENS - 1u) / TOKENS;
    let tile = group / blocks;
#each s SEGMENTS
    if tile < $END_GROUP {
        segment$s(t, (tile - $FIRST_GROUP) * GROUP_ROWS, group % blocks * TOKENS, tokens);
        return;
    }
#end
}
