// A band of up to BAND_TOKENS of the step's rows, whose scores fit the workspace. Its first row is no definition, so
// that all bands share their shaders.

#read constants: array<u32>

fn band_start() -> u32 {
    return constants[0];
}

fn band_end() -> u32 {
    return min(band_start() + $BAND_TOKENS, row_count());
}

fn complete_groups(row: u32) -> u32 {
    return (token_at(row).position + 1u) / $GROUP;
}

#if TOKENS
// Gives a workgroup TOKENS rows and SPAN groups, which it scores for the rows of one sequence at a time.
// Neighbouring workgroups read the same keys.
fn run(t: u32, group: u32) {
    let blocks = (band_end() - band_start() + $TOKENS - 1u) / $TOKENS;
    let begin = group / blocks * $SPAN;
    var row = band_start() + group % blocks * $TOKENS;
    let end = min(row + $TOKENS, band_end());
    while row < end {
        var count = 1u;
        while row + count < end && token_at(row + count).pages == token_at(row).pages {
            count++;
        }
        let complete = complete_groups(row + count - 1u);
        if complete > $CHOSEN && begin < complete {
            score(t, row, count, begin, min(begin + $SPAN, complete));
        }
        row += count;
    }
}
#end
