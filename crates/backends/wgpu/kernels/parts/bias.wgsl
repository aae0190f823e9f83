// The relative bias: the product of a head's own query with the table's row for a key's distance.

#include input

alias BiasQuery = array<vec4<f32>, $BIAS_QUADS>;

fn bias_query(row: u32, head: u32) -> BiasQuery {
    return BiasQuery(
#for q BIAS_QUADS
        quad_of_bias_queries(row * $BIAS_HEADS + head, u32($q)),
#end
    );
}

// A key that lies ahead has a distance that wraps around, and so gets nothing.
fn bias_at(query: BiasQuery, distance: u32) -> f32 {
    var products = vec4(0.0);
#for q BIAS_QUADS
    products += query[$q] * quad_of_bias_table(min(distance, $REACH - 1u), u32($q));
#end
    return select(0.0, dot(products, vec4(1.0)), distance < $REACH);
}

#if KEYS
// Adds it to the unscaled scores on `attention_cooperative`'s board, whose first key is at `first` and whose first
// token is at `position`. Every thread calls it. They go along diagonals, so that neighbours read one row of the table.
fn add_bias(t: u32, row: u32, head: u32, position: u32, first: u32) {
    if position < first + KEYS + $REACH {
        let query = bias_query(row, head);
        for (var diagonal = t / LINES; diagonal < $TILE_TOKENS + KEYS - 1u; diagonal += THREADS / LINES) {
            let key = t % $TILE_TOKENS + diagonal - ($TILE_TOKENS - 1u);
            let bias = bias_at(query, position - first + ($TILE_TOKENS - 1u) - diagonal);
            if key < KEYS {
                board[key * BY_COLUMN + t % LINES] += bias / $SCALE;
            }
        }
    }
    workgroupBarrier();
}
#elif LANE_QUADS
// For the four queries of a thread of `attention_prefill`, and the key at `seen`.
fn biases_of(queries: array<BiasQuery, 4>, positions: vec4<u32>, seen: u32) -> vec4<f32> {
    return vec4(
#for i 4
        bias_at(queries[$i], positions[$i] - seen),
#end
    );
}
#end
