// `indexer_score` on the matrix units: a workgroup for TOKENS rows and SPAN groups.
//
// A line is one token and head. Each subgroup keeps the queries of SIDE lines in registers, while the keys pass through
// workgroup memory KEYS at a time. The next keys are loaded while these are multiplied.

enable f16;
enable wgpu_cooperative_matrix;

#include base
#include step
#include band
#include indexer
#include tile
#read queries: array<vec4<f32>>
#write scores: array<f32>

const LINES = $LINES;
const KEYS = $KEYS;
const OCTETS = QUADS / 2u;

// The tile has the keys, and the queries before them. The eight spare halves spread lines over the banks.
const TILE_PITCH = 8u * OCTETS + 8u;
const HALVES = max(KEYS, LINES) * TILE_PITCH;

// The products of each line with the keys.
const BY_LINE = KEYS + 4u;
var<workgroup> board: array<f32, LINES * BY_LINE>;

// Piece i of the keys from `first` on. Groups past the end read as the last.
fn fetch(token: Token, i: u32, first: u32, end: u32) -> vec4<u32> {
    let at = key_start(token, min(first + i % KEYS, end - 1u)) + min(i / KEYS, OCTETS - 1u) * 2u * PAGE_GROUPS;
    return vec4(cache[at], cache[at + PAGE_GROUPS]);
}

// Spare lines repeat the last.
fn score(t: u32, first_row: u32, count: u32, begin: u32, end: u32) {
    let token = token_at(first_row);
#for l LOADS
    var keys$l = fetch(token, t + $l * THREADS, begin, end);
#end
    for (var i = t; i < LINES * OCTETS; i += THREADS) {
        let at = (first_row * $HEADS + min(i / OCTETS, count * $HEADS - 1u)) * QUADS + i % OCTETS * 2u;
        put_octet(i / OCTETS * (TILE_PITCH / 8u) + i % OCTETS, to_halves(queries[at], queries[at + 1u]));
    }
    workgroupBarrier();
    // Where the driver picks narrower subgroups than it might, the spare ones repeat the others' work.
    let team_line = t / subgroup_width * SIDE % LINES;
#for d HEAD_FRAGMENTS
    let queries$d = left_by_rows((team_line * TILE_PITCH + $d * SIDE) / UNIT, TILE_PITCH / UNIT);
#end
    var nothing: Sums;
    workgroupBarrier();

    for (var first = begin; first < end; first += KEYS) {
#for l LOADS
        let i$l = t + $l * THREADS;
        if i$l < KEYS * OCTETS {
            put_octet(i$l % KEYS * (TILE_PITCH / 8u) + i$l / KEYS, keys$l);
        }
        keys$l = fetch(token, i$l, first + KEYS, end);
#end
        workgroupBarrier();
#for k KEY_FRAGMENTS
        var products$k = nothing;
#for d HEAD_FRAGMENTS
        products$k = multiply_add(queries$d, right_by_columns(($k * SIDE * TILE_PITCH + $d * SIDE) / UNIT, TILE_PITCH / UNIT), products$k);
#end
        put_by_rows(products$k, team_line * BY_LINE + $k * SIDE, BY_LINE);
#end
        workgroupBarrier();
        for (var i = t; i < count * KEYS; i += THREADS) {
            var total = 0.0;
            for (var head = 0u; head < $HEADS; head++) {
                total += max(board[(i / KEYS * $HEADS + head) * BY_LINE + i % KEYS], 0.0);
            }
            if first + i % KEYS < end {
                scores[(first_row + i / KEYS - band_start()) * $PITCH + first + i % KEYS] = total;
            }
        }
    }
}
