// The step, as the gpu crate's `step` writes it.

#read batch: array<vec4<u32>>

// The rows of this launch: the step's tokens, or its outputs within one band.
fn row_count() -> u32 {
#if BAND_ROWS
    return min(batch[0].y - $FIRST_OUTPUT, $BAND_ROWS);
#else
    return batch[0].x;
#end
}

fn batch_word(at: u32) -> u32 {
    return batch[at / 4u][at % 4u];
}

struct Token {
    id: u32,
    position: u32,
    // Where its sequence's page tables start, in words. They are interleaved.
    pages: u32,
    rope_position: u32,
}

fn token_at(row: u32) -> Token {
    let record = batch[2u + row];
    return Token(record.x, record.y, record.z, record.w);
}

// The first of the three entries that describe an output.
fn output_at(index: u32) -> u32 {
    return batch[0].z + 3u * index;
}

// A tile's neighbouring rows, and those of its whole sequence.
struct Rows {
    first: u32,
    count: u32,
    sequence_first: u32,
    sequence_end: u32,
}

fn tile_count() -> u32 {
    return batch[1].x;
}

// Later tokens see more, so their tiles come first.
fn tile_at(index: u32) -> Rows {
    let record = batch[batch[0].w + tile_count() - 1u - index];
    return Rows(record.x, record.y, record.z, record.w);
}
