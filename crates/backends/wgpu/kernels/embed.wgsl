// A row of a matrix for each token, 16 values a thread. A matrix that is split over several buffers
// takes a launch for each, and each writes the rows that it holds.

#include base
#include step
#include formats
#read sampled: array<u32>
#write output: array<f32>

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    let first = 16u * (group % $GROUPS * THREADS + t);
    if row >= row_count() || first >= $COLS {
        return;
    }
#if BY_POSITION
    let index = token_at(row).position;
#elif BY_SEGMENT
    let index = batch_word(batch[1].y + row);
#else
    var index = token_at(row).id;
    if (index & $SAMPLED) != 0u {
        index = sampled[index & ~$SAMPLED];
        index = select(0u, index, index < $VOCABULARY);
    }
#end
#each s SEGMENTS
    if index - $FIRST_ROW >= $ROWS {
        return;
    }
    let chunk = first / 32u;
    let side = first / 16u % 2u;
    var values = values0(fetch00(index - $FIRST_ROW, chunk, side), chunk, side);
#end
    for (var i = 0u; i < 16u; i++) {
        if first + i < $COLS {
            output[row * $COLS + first + i] = values[i / 4u][i % 4u] * $SCALE;
        }
    }
}
