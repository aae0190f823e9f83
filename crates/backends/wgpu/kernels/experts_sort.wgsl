// Sorts the step's pairs by expert for the grouped products, in one workgroup. Pair `token * CHOSEN + rank` is
// a token with one of its experts.
//
// `sorted` gets the number of tiles; then each tile's expert, first line and end; and from PAIRS_AT the pair of
// each line. The order of an expert's pairs may vary from run to run, and no result depends on it.

#include base
#include step
#include choices
#write sorted: array<u32>

const EXPERTS = $EXPERTS;
const TILE = $TILE_LINES;

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
var<workgroup> next_lines: array<atomic<u32>, EXPERTS>;

fn run(t: u32, group: u32) {
    let pairs = row_count() * $CHOSEN;
    for (var expert = t; expert < EXPERTS; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    workgroupBarrier();
    for (var pair = t; pair < pairs; pair += THREADS) {
        atomicAdd(&counts[expert_of(pair / $CHOSEN, pair % $CHOSEN)], 1u);
    }
    workgroupBarrier();
    for (var expert = t; expert < EXPERTS; expert += THREADS) {
        var line = 0u;
        var tile = 0u;
        for (var earlier = 0u; earlier < expert; earlier++) {
            let count = atomicLoad(&counts[earlier]);
            line += count;
            tile += (count + TILE - 1u) / TILE;
        }
        atomicStore(&next_lines[expert], line);
        let end = line + atomicLoad(&counts[expert]);
        for (; line < end; line += TILE) {
            sorted[3u * tile + 1u] = expert;
            sorted[3u * tile + 2u] = line;
            sorted[3u * tile + 3u] = min(line + TILE, end);
            tile++;
        }
        if expert == EXPERTS - 1u {
            sorted[0] = tile;
        }
    }
    workgroupBarrier();
    for (var pair = t; pair < pairs; pair += THREADS) {
        let line = atomicAdd(&next_lines[expert_of(pair / $CHOSEN, pair % $CHOSEN)], 1u);
        sorted[$PAIRS_AT + line] = pair;
    }
}
