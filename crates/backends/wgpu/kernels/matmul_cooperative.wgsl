// Matrix products for many tokens on the matrix units: F16 operands, F32 sums.
//
// `norm` has written the input as scaled F16, in strips of STRIP_COLS columns: whole rows for experts, which gather
// theirs, and otherwise DEPTH. A workgroup stages DEPTH columns of its tokens and of its rows, unpacking the weights on
// the way, while the loads of the next columns are in flight. Its subgroups form a grid, and each keeps TOKEN_FRAGMENTS
// by ROW_FRAGMENTS sums for each matrix.

enable f16;
enable wgpu_cooperative_matrix;

#include base
#include step
#include formats
#include product
#include tiling
#include tile
#read input: array<vec4<u32>>
#read factors: array<f32>

const DEPTH = $DEPTH;
const TEAMS = $TOKEN_TEAMS * $ROW_TEAMS;
const GROUP_TOKENS = $TOKEN_TEAMS * $TOKEN_FRAGMENTS * SIDE;
const GROUP_ROWS = $ROW_TEAMS * $ROW_FRAGMENTS * SIDE;

// The tokens' lines come first, then each matrix's. The eight spare halves spread lines over the banks.
const PITCH = DEPTH + 8u;
const HALVES = (GROUP_TOKENS + $MATRICES * GROUP_ROWS) * PITCH;
var<workgroup> board: array<f32, TEAMS * $MATRICES * SIDE * SIDE>;

fn put(line: u32, octet: u32, halves: vec4<u32>) {
    put_octet(line * (PITCH / 8u) + octet, halves);
}

// Piece i of the input tile is eight values of one token.
fn input_start(i: u32, first_token: u32, tokens: u32) -> u32 {
    let token = min(first_token + i / (DEPTH / 8u), tokens - 1u);
    return input_row(token) * ($STRIP_COLS / 8u) + i % (DEPTH / 8u);
}

// Piece i of a matrix's tile is one side of one chunk.
const SIDES = DEPTH / 16u;

// In a dense product, a thread that has two takes both sides of a chunk, which share their loads and their scale.
fn piece(t: u32, load: u32) -> u32 {
#if GROUPED
    return t + load * THREADS;
#else
    return select(t + load * THREADS, 2u * (t + load / 2u * THREADS) + load % 2u, $WEIGHT_LOADS % 2u == 0u);
#end
}

#each s SEGMENTS
fn put_weights$s(matrix: u32, i: u32, raw: Raw, col: u32) {
    if $WEIGHT_LOADS * THREADS > GROUP_ROWS * SIDES && i >= GROUP_ROWS * SIDES {
        return;
    }
    let line = GROUP_TOKENS + matrix * GROUP_ROWS + i / SIDES;
#if F16
    put(line, 2u * (i % SIDES), raw.a);
    put(line, 2u * (i % SIDES) + 1u, raw.b);
#else
    let values = values$s(raw, col / 32u + i % SIDES / 2u, i % 2u);
    put(line, 2u * (i % SIDES), to_halves(values[0], values[1]));
    put(line, 2u * (i % SIDES) + 1u, to_halves(values[2], values[3]));
#end
}

fn segment$s(t: u32, first_row: u32, first_token: u32, tokens: u32) {
    // Where the driver picks narrower subgroups than it might, the spare ones repeat the others' work.
    let team = t / subgroup_width % TEAMS;
#if GROUPED
    let lines = 1u;
#else
    let lines = row_count();
#end
    let team_token = team / $ROW_TEAMS * $TOKEN_FRAGMENTS * SIDE;
    let team_row = team % $ROW_TEAMS * $ROW_FRAGMENTS * SIDE;
#for m MATRICES
#for i TOKEN_FRAGMENTS
#for j ROW_FRAGMENTS
    var sums_$m_$i_$j: Sums;
#end
#end
#for l WEIGHT_LOADS
    var raw_$m_$l = fetch$s$m(first_row + piece(t, $l) / SIDES, piece(t, $l) % SIDES / 2u, piece(t, $l) % 2u);
#end
#end
#for l INPUT_LOADS
    let start$l = input_start(t + $l * THREADS, first_token, tokens);
    var x$l = input[start$l];
#end

    for (var col = 0u; col < $PADDED_COLS; col += DEPTH) {
        let next = min(col + DEPTH, $PADDED_COLS - DEPTH);
#for l INPUT_LOADS
        if ($l + 1u) * THREADS <= GROUP_TOKENS * (DEPTH / 8u) || t + $l * THREADS < GROUP_TOKENS * (DEPTH / 8u) {
            put((t + $l * THREADS) / (DEPTH / 8u), t % (DEPTH / 8u), x$l);
        }
#end
#for m MATRICES
#for l WEIGHT_LOADS
        put_weights$s($m, piece(t, $l), raw_$m_$l, col);
#end
#end
        workgroupBarrier();
#for l INPUT_LOADS
        x$l = input[start$l + next / 8u * lines];
#end
#for m MATRICES
#for l WEIGHT_LOADS
        raw_$m_$l = fetch$s$m(first_row + piece(t, $l) / SIDES, next / 32u + piece(t, $l) % SIDES / 2u, piece(t, $l) % 2u);
#end
#end
        for (var done = 0u; done < DEPTH; done += $UNROLLED * SIDE) {
#for k UNROLLED
#for i TOKEN_FRAGMENTS
            let a_$k_$i = left_by_rows((team_token + $i * SIDE) * (PITCH / UNIT) + (done + $k * SIDE) / UNIT, PITCH / UNIT);
#end
#for m MATRICES
#for j ROW_FRAGMENTS
            let b_$k_$m_$j = right_by_columns((GROUP_TOKENS + $m * GROUP_ROWS + team_row + $j * SIDE) * (PITCH / UNIT) + (done + $k * SIDE) / UNIT, PITCH / UNIT);
#for i TOKEN_FRAGMENTS
            sums_$m_$i_$j = multiply_add(a_$k_$i, b_$k_$m_$j, sums_$m_$i_$j);
#end
#end
#end
#end
        }
        workgroupBarrier();
    }

    // Which thread holds which sum is the driver's secret, so the sums leave through shared memory.
#for i TOKEN_FRAGMENTS
#for j ROW_FRAGMENTS
#for m MATRICES
    put_by_rows(sums_$m_$i_$j, ($m * TEAMS + team) * SIDE * SIDE, SIDE);
#end
    drain$s(t, first_row + $j * SIDE, first_token + $i * SIDE, tokens);
#end
#end
}

// Finishes one fragment of every team.
fn drain$s(t: u32, first_row: u32, first_token: u32, tokens: u32) {
    workgroupBarrier();
    for (var i = t; i < TEAMS * SIDE * SIDE; i += THREADS) {
        let team = i / (SIDE * SIDE);
        let token = first_token + team / $ROW_TEAMS * $TOKEN_FRAGMENTS * SIDE + i / SIDE % SIDE;
        if token < tokens {
            let sums = vec2(board[i], board[($MATRICES - 1u) * TEAMS * SIDE * SIDE + i]);
            finish$s(token, first_row + team % $ROW_TEAMS * $ROW_FRAGMENTS * SIDE + i % SIDE, sums * factors[input_row(token)]);
        }
    }
    workgroupBarrier();
}
#end
