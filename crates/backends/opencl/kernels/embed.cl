// Looks up a row of a matrix for each token; a thread unpacks one run.
//
// A matrix in several buffers takes a launch for each, which serves the ids from `first` that it holds.

kernel GROUP(THREADS) void embed(BATCH, global const uint* sampled, global const uchar* weights,
                                 global float* output, uint index, uint vocabulary, uint first, uint rows,
                                 uint cols, float scale, uint tokens) {
    uint runs = 2 * groups_of(cols, 32), at = get_global_id(0);
    uint row = at / runs, unit = at % runs / 2, run = at % 2;
    if (row >= tokens) return;
    uint4 token = batch_token(batch, row);
    uint id = token.x & SAMPLED ? sampled[token.x & ~SAMPLED] : token.x;
    if (id >= vocabulary) id = 0;
    if (index == BY_POSITION) id = token.y;
    if (index == BY_SEGMENT) id = batch_word(batch, batch[1].y + row);
    if (id < first || id - first >= rows) return;

    float values[16];
    vstore16(scale * run_of(row_of(weights, id - first, cols), unit, run), 0, values);
    uint column = column_of(unit, run);
    UNROLL for (uint i = 0; i < 16; i++) {
        if (column + i < cols) output[row * cols + column + i] = values[i];
    }
}
