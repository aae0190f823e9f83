// The positions that a query sees under an indexer's choice: those of its groups, in rising order, and then those that
// follow its last complete group.

#read groups: array<f32>

const GROUP = $GROUP;

#if KEYS
// A bit for each of KEYS positions, which is set unless the indexer has left it out.
var<private> kept: u32;
// The first of the query's groups that lies beyond those.
var<private> next_rank: u32;

// Moves on to the positions from `first`, which rises by KEYS from one call to the next, from 0.
fn keep_from(row: u32, position: u32, first: u32) {
    let complete = (position + 1u) / GROUP;
    let tail = max(complete * GROUP, first) - first;
    kept = select(0u, 0xffffffffu << (tail % 32u), tail < KEYS);
    let start = next_rank;
    for (var i = 0u; i < KEYS / GROUP; i++) {
        let place = u32(max(groups[row * $CHOSEN + min(start + i, $CHOSEN - 1u)], 0.0)) * GROUP - first;
        let is_here = start + i < min(complete, $CHOSEN) && place < KEYS;
        kept |= select(0u, ((1u << GROUP) - 1u) << (place % 32u), is_here);
        next_rank += u32(is_here);
    }
}
#else
fn seen_count(position: u32) -> u32 {
    return min((position + 1u) / GROUP, $CHOSEN) * GROUP + (position + 1u) % GROUP;
}

fn seen_at(row: u32, position: u32, index: u32) -> u32 {
    let complete = (position + 1u) / GROUP;
    let number = groups[row * $CHOSEN + min(index / GROUP, $CHOSEN - 1u)];
    return select(complete, u32(max(number, 0.0)), index / GROUP < min(complete, $CHOSEN)) * GROUP + index % GROUP;
}
#end
