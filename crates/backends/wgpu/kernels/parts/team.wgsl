// A workgroup's share of a matrix product for a few tokens, which it hands to `finish`.
//
// A team of LANES threads shares TEAM_ROWS rows, a chunk a thread, so that a team's loads are 16 bytes
// wide and contiguous. The loads start before the input is staged, which hides one wait behind the other.

#include staging

#each s SEGMENTS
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
#if PREPARED
        let place = chunk;
#for k TOKENS
        let token$k = min(first_token + $k, tokens - 1u);
#end
#else
        let place = t % LANES;
#for k TOKENS
        let token$k = u32($k);
#end
        if first_chunk != 0u {
            workgroupBarrier();
        }
#if DOT
        // A token's levels take two threads a chunk, so the others take further tokens meanwhile.
        let crew = min(2u * LANES, THREADS);
#else
        let crew = THREADS;
#end
        for (var token = t / crew; token < TOKENS; token += THREADS / crew) {
            stage$s(t % crew, token, min(first_token + token, tokens - 1u), first_chunk);
        }
        workgroupBarrier();
#end
#for m MATRICES
#for r TEAM_ROWS
#for k TOKENS
        sum_$k_$m_$r += product$s(raw_$m_$r_0, chunk, 0u, token$k, place) + product$s(raw_$m_$r_1, chunk, 1u, token$k, place);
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
    for (var i = t; i < TOKENS * $GROUP_ROWS; i += THREADS) {
        let token = i / $GROUP_ROWS;
        var sums = vec2(0.0);
#for m MATRICES
        sums[$m] = team_sum(i % $GROUP_ROWS / $TEAM_ROWS, (token * $TEAM_ROWS + i % $TEAM_ROWS) * $MATRICES + $m);
#end
        if first_token + token < tokens {
            finish$s(first_token + token, first_row + i % $GROUP_ROWS, sums * factors[token % TOKENS]);
        }
    }
}
#end
