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
