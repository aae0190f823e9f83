// Gives each workgroup of a tiled product GROUP_TOKENS lines of the input and GROUP_ROWS rows of a segment.
//
// A line is a token. With GROUPED it is a place in the list of `experts_sort`, the lines of a tile share an
// expert, and the rows are that expert's. Rows of another buffer wrap around past ROWS, and are left out.

#if GROUPED
#read sorted: array<u32>

// Where the tile's expert starts in its stack.
var<private> expert_row: u32;

fn pair_at(line: u32) -> u32 {
    return sorted[$PAIRS_AT + line];
}

fn input_row(line: u32) -> u32 {
    return pair_at(line) / $INPUT_PAIRS;
}

fn run(t: u32, group: u32) {
#each s SEGMENTS
    let tile = group / $END_GROUP;
    if tile >= sorted[0] {
        return;
    }
    let start = sorted[3u * tile + 1u] * $STRIDE;
    let first_row = start + group % $END_GROUP * GROUP_ROWS - $FIRST_ROW;
    if first_row + GROUP_ROWS - 1u < $ROWS + GROUP_ROWS - 1u {
        expert_row = start;
        segment$s(t, first_row, sorted[3u * tile + 2u], sorted[3u * tile + 3u]);
    }
#end
}
#else
fn input_row(line: u32) -> u32 {
    return line;
}

fn run(t: u32, group: u32) {
    let tokens = row_count();
    let blocks = (tokens + GROUP_TOKENS - 1u) / GROUP_TOKENS;
    let tile = group / blocks;
#each s SEGMENTS
    if tile < $END_GROUP {
        segment$s(t, (tile - $FIRST_GROUP) * GROUP_ROWS, group % blocks * GROUP_TOKENS, tokens);
        return;
    }
#end
}
#end
