// Flash attention on the matrix units: a workgroup for one tile of tokens and GROUP_HEADS heads that
// share their keys. A line is one token and head, and each subgroup keeps the sums of SIDE lines. With
// JOINED, it takes so many neighbouring tiles of a sequence, and the workgroups of all but the first have nothing to do.
//
// Which thread holds which sum is the driver's secret, so rescaling the sums takes a trip through
// shared memory. That is kept rare: a line's weights are relative to a score that is raised only when
// another passes it by HEADROOM.
//
// A head whose sums are too many for one subgroup's registers is cut into SLICES of HEAD_FRAGMENTS. Each slice has
// its own subgroups and its own board. Their scores are added up, and the first slice's threads weigh them.

enable f16;
enable wgpu_cooperative_matrix;

#include base
#include step
#include heads
#include cache
#include tile

const LINES = $TILE_TOKENS * $GROUP_HEADS;
// The positions that are staged at a time.
const KEYS = $KEYS;
const SLICES = $SLICES;
const SLICE_THREADS = THREADS / SLICES;
const SLICE_DIM = $HEAD_FRAGMENTS * SIDE;
// A line's threads each weigh SHARE of the keys.
const SHARE = KEYS * LINES / SLICE_THREADS;
const OCTETS = SLICES * SLICE_DIM / 8u;
// In powers of two. It keeps weights far inside F16's range.
const HEADROOM = 10.0;

// The tile has the keys, the values and the weights. The queries pass through it first. The eight
// spare halves spread lines over the banks.
const PITCH = 8u * OCTETS + 8u;
const WEIGHTS_AT = 2u * KEYS * PITCH;
const WEIGHT_PITCH = KEYS + 8u;
const HALVES = max(WEIGHTS_AT + LINES * WEIGHT_PITCH, LINES * PITCH);

// Scores or sums: KEYS columns of every line, by columns or by lines.
const BY_COLUMN = LINES + 4u;
const BY_LINE = KEYS + 4u;
const BOARD = max(KEYS * BY_COLUMN, LINES * BY_LINE);
var<workgroup> board: array<f32, SLICES * BOARD>;
// The queries' factors at first, and the threads' totals at last. In between, its first entry says
// whether some line's sums must be rescaled.
var<workgroup> exchange: array<f32, THREADS>;

// Piece i of the keys or of the values. Positions past the end, which may hold NaN, read as the last.
fn fetch_keys(token: Token, kv_head: u32, i: u32, first: u32, end: u32) -> vec4<u32> {
    let position = min(first + i % KEYS, end - 1u);
    let start = page_start(token, kv_head, position);
    let quads = min(i / KEYS * 2u + vec2(0u, 1u), vec2(QUADS - 1u));
#if Q8
    let scale = cache[scales_at(start, position, quads.x / 8u)];
    return vec4(cache[key_at(start, position, quads.x)], cache[key_at(start, position, quads.y)], scale, 0u);
#else
    return vec4(cache[key_at(start, position, quads.x)], cache[key_at(start, position, quads.y)]);
#end
}

fn fetch_values(token: Token, kv_head: u32, i: u32, first: u32, end: u32) -> vec4<u32> {
    let position = min(first + i / OCTETS, end - 1u);
    let start = page_start(token, kv_head, position);
    let quads = min(i % OCTETS * 2u + vec2(0u, 1u), vec2(QUADS - 1u));
#if Q8
    let scale = cache[scales_at(start, position, quads.x / 8u)] >> 16u;
    return vec4(cache[value_at(start, position, quads.x)], cache[value_at(start, position, quads.y)], scale, 0u);
#else
    return vec4(cache[value_at(start, position, quads.x)], cache[value_at(start, position, quads.y)]);
#end
}

// A piece is unpacked only when it is staged, so that nothing waits for its load.
fn halves_of(piece: vec4<u32>) -> vec4<u32> {
#if Q8
    let scale = unpack2x16float(piece.z).x;
    return to_halves(scaled(piece.x, scale), scaled(piece.y, scale));
#else
    return piece;
#end
}

fn query_quad(row: u32, head: u32, quad: u32, position: u32) -> vec4<f32> {
    return select(vec4(0.0), quad_of_queries(row, head, quad, position), quad < QUADS);
}

fn sees(first: u32, key: u32, lowest: u32, highest: u32) -> bool {
#if SELECTS
    return first + key <= highest && ((kept >> key) & 1u) != 0u;
#else
    return first + key - lowest <= highest - lowest;
#end
}

fn run(t: u32, group: u32) {
    if group / $GROUPS < tile_count() {
#if JOINED
        var rows = tile_at(group / $GROUPS);
        rows.count = min($TILE_TOKENS, rows.sequence_end - rows.first);
        if (rows.first - rows.sequence_first) % $TILE_TOKENS == 0u {
            attend(t, group, rows);
        }
#else
        attend(t, group, tile_at(group / $GROUPS));
#end
    }
}

fn attend(t: u32, group: u32, rows: Rows) {
    let local_head = group % $GROUPS * $GROUP_HEADS;
    let kv_head = local_head / $SHARING;
    let head = $FIRST_KV_HEAD * $SHARING + local_head;
    let token = cached_token(rows.first);
    let begin = first_seen(rows, token.position);
    let end = last_seen(rows, token.position + rows.count - 1u) + 1u;
#for l LOADS
    var keys$l = fetch_keys(token, kv_head, t + $l * THREADS, begin, end);
    var values$l = fetch_values(token, kv_head, t + $l * THREADS, begin, end);
#end

    // Spare lines repeat the last token.
    let line = t % LINES;
    let own = min(line % $TILE_TOKENS, rows.count - 1u);
    let lowest = first_seen(rows, token.position + own);
    let highest = last_seen(rows, token.position + own);
    exchange[t] = factor_of_queries(rows.first + own, head + line / $TILE_TOKENS);
    workgroupBarrier();
    for (var i = t; i < LINES * OCTETS; i += THREADS) {
        let place = min(i / OCTETS % $TILE_TOKENS, rows.count - 1u);
#for h 2
        let quad$h = exchange[i / OCTETS] * query_quad(rows.first + place, head + i / OCTETS / $TILE_TOKENS, i % OCTETS * 2u + $h, token.rope_position + place);
#end
        put_octet(i / OCTETS * (PITCH / 8u) + i % OCTETS, to_halves(quad0, quad1));
    }
    workgroupBarrier();
    // Where the driver picks narrower subgroups than it might, the spare ones repeat the others' work.
    let team_line = t / subgroup_width * SIDE % LINES;
    let slice = t / SLICE_THREADS % SLICES;
    let own_board = slice * BOARD;
    let first_key = (t - slice * SLICE_THREADS) / LINES * SHARE;
    // The `u` matches INDEX below, since a definition's number ends in one.
#for d HEAD_FRAGMENTS
    let queries$d = left_by_rows((team_line * PITCH + slice * SLICE_DIM + $d * SIDE) / UNIT, PITCH / UNIT);
    var sums_$du: Sums;
#end
    var nothing: Sums;
    var reference = LOWEST;
    var total = 0.0;

    for (var first = begin; first < end; first += KEYS) {
        workgroupBarrier();
        if t == 0u {
            exchange[0] = 0.0;
        }
#for l LOADS
        let i$l = t + $l * THREADS;
        if i$l < KEYS * OCTETS {
            put_octet(i$l % KEYS * (PITCH / 8u) + i$l / KEYS, halves_of(keys$l));
            put_octet((KEYS + i$l / OCTETS) * (PITCH / 8u) + i$l % OCTETS, halves_of(values$l));
        }
        keys$l = fetch_keys(token, kv_head, i$l, first + KEYS, end);
        values$l = fetch_values(token, kv_head, i$l, first + KEYS, end);
#end
        workgroupBarrier();
#for k KEY_FRAGMENTS
        var scores$k = nothing;
#for d HEAD_FRAGMENTS
        scores$k = multiply_add(queries$d, right_by_columns(($k * SIDE * PITCH + slice * SLICE_DIM + $d * SIDE) / UNIT, PITCH / UNIT), scores$k);
#end
        put_by_columns(scores$k, own_board + $k * SIDE * BY_COLUMN + team_line, BY_COLUMN);
#end
        workgroupBarrier();
#if SLICED
        for (var i = t; i < KEYS * LINES; i += THREADS) {
            let at = i / LINES * BY_COLUMN + i % LINES;
            var score = 0.0;
#for s SLICES
            score += board[$s * BOARD + at];
#end
            board[at] = score;
        }
        workgroupBarrier();
#end
#if REACH
        add_bias(t, rows.first + own, head + line / $TILE_TOKENS, token.position, first);
#elif DISTANCES
        for (var key = t / LINES; key < KEYS; key += THREADS / LINES) {
            board[key * BY_COLUMN + line] += distance_bias(head + line / $TILE_TOKENS, token.position + own, first + key) / $SCALE;
        }
        workgroupBarrier();
#elif SELECTS
        keep_from(rows.first + own, highest, first);
#end

        var largest = LOWEST;
#for k KEYS
        largest = max(largest, select(LOWEST, board[$k * BY_COLUMN + line] * $BINARY_SCALE, sees(first, $ku, lowest, highest)));
#end
        var fade = 1.0;
        if largest > reference + HEADROOM {
            fade = exp2(max(reference - largest, -126.0));
            reference = largest;
            total *= fade;
            exchange[0] = f32(first != begin);
        }
        for (var done = 0u; done < SHARE && slice == 0u; done += 8u) {
            let key = first_key + done;
#for h 2
            let weights$h = vec4(
#for k 4
                select(0.0, exp2(board[(key + 4u * $h + $k) * BY_COLUMN + line] * $BINARY_SCALE - reference), sees(first, key + 4u * $h + $k, lowest, highest)),
#end
            );
#end
            total += dot(weights0 + weights1, vec4(1.0));
            put_octet((WEIGHTS_AT + line * WEIGHT_PITCH + key) / 8u, to_halves(weights0, weights1));
        }
        if workgroupUniformLoad(&exchange[0]) != 0.0 {
#each p PASSES
#each f FRAGMENTS
            put_by_columns(sums_$INDEX, own_board + $f * SIDE * BY_COLUMN + team_line, BY_COLUMN);
#end
            workgroupBarrier();
            for (var i = 0u; i < SHARE; i++) {
                board[own_board + (first_key + i) * BY_COLUMN + line] *= fade;
            }
            workgroupBarrier();
#each f FRAGMENTS
            sums_$INDEX = sums_by_columns(own_board + $f * SIDE * BY_COLUMN + team_line, BY_COLUMN);
#end
            workgroupBarrier();
#end
        }

#for k KEY_FRAGMENTS
        let weights$k = left_by_rows((WEIGHTS_AT + team_line * WEIGHT_PITCH + $k * SIDE) / UNIT, WEIGHT_PITCH / UNIT);
#for d HEAD_FRAGMENTS
        sums_$du = multiply_add(weights$k, right_by_rows(((KEYS + $k * SIDE) * PITCH + slice * SLICE_DIM + $d * SIDE) / UNIT, PITCH / UNIT), sums_$du);
#end
#end
    }

#if SINKS
    total += select(0.0, sink_weight(rows.first + own, head + line / $TILE_TOKENS, reference * log(2.0)), t < LINES);
#end
    exchange[t] = total;
#each p PASSES
#each f FRAGMENTS
    put_by_rows(sums_$INDEX, own_board + team_line * BY_LINE + $f * SIDE, BY_LINE);
#end
    drain(t, rows, head, $p * KEYS / 4u);
#end
}

// Divides the boards' sums by their lines' totals, and writes them from `first_quad` of each slice of each head.
fn drain(t: u32, rows: Rows, head: u32, first_quad: u32) {
    workgroupBarrier();
    for (var i = t; i < LINES * KEYS / 4u; i += THREADS) {
        let line = i / (KEYS / 4u);
        var total = 0.0;
        for (var part = 0u; part < THREADS; part += LINES) {
            total += exchange[part + line];
        }
        if line % $TILE_TOKENS < rows.count {
#for s SLICES
            let at$s = $s * BOARD + line * BY_LINE + i % (KEYS / 4u) * 4u;
            let sums$s = vec4(board[at$s], board[at$s + 1u], board[at$s + 2u], board[at$s + 3u]);
            put_quad(rows.first + line % $TILE_TOKENS, head + line / $TILE_TOKENS, $s * SLICE_DIM / 4u + first_quad + i % (KEYS / 4u), sums$s / total);
#end
        }
    }
    workgroupBarrier();
}
