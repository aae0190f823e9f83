// Matrix products for a few tokens, where reading the weights is the whole cost. `team.wgsl` has the layout.

#include base
#if !ONE_TOKEN
#include step
#end
#include reduce
#if !PREPARED
#include input
#end
#include formats
#include product
#include team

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
        segment$s(t, (tile - $FIRST_GROUP) * $GROUP_ROWS, group % blocks * TOKENS, tokens);
        return;
    }
#end
}
