// Down and the sum over a few tokens' experts, as one product with the row that `experts_up` left for each.
//
// A team takes the same TEAM_ROWS rows of every chosen expert, a chunk a thread, so the sum over the experts is
// the team's own and has one order. Where a launch cannot bind every segment, the next one CONTINUES its sums.

#include base
#include step
#include input
#include formats
#include choices
#include staging

fn run(t: u32, group: u32) {
    let token = group / $GROUPS;
    if token >= row_count() {
        return;
    }
    let first_row = group % $GROUPS * $GROUP_ROWS;
    let lane = t % LANES;
#for r TEAM_ROWS
    var sum$r = 0.0;
#end
#each s SEGMENTS
    for (var first = 0u; first < $RANKS * $CHUNKS; first += LANES) {
        let rank = (first + lane) / $CHUNKS;
        let chunk = (first + lane) % $CHUNKS;
        var row = first_row + t / LANES * $TEAM_ROWS - $FIRST_ROW;
#if !SHARED
        row += expert_of(token, min(rank, $RANKS - 1u)) * $STRIDE;
#end
#for r TEAM_ROWS
#for h 2
        let raw_$r_$h = fetch$s0(row + $r, chunk, $h);
#end
#end
        workgroupBarrier();
        stage$s(t, 0u, token, $FIRST_COL / 32u + first);
        workgroupBarrier();
#for r TEAM_ROWS
        let part$r = product$s(raw_$r_0, chunk, 0u, 0u, lane) + product$s(raw_$r_1, chunk, 1u, 0u, lane);
        sum$r += select(0.0, part$r, rank < $RANKS && row + $r < $ROWS);
#end
    }
#end
#for r TEAM_ROWS
    hand_in(t, $r, sum$r);
#end
    workgroupBarrier();
    for (var i = t; i < $GROUP_ROWS && first_row + i < $WIDTH; i += THREADS) {
        put_sum(token, first_row + i, team_sum(i / $TEAM_ROWS, i % $TEAM_ROWS));
    }
}
