// The bias of attention without a cache: a row for each head, with a column for each of DISTANCES around the query.

#read bias_table: array<f32>

fn distance_bias(head: u32, query: u32, key: u32) -> f32 {
    const FURTHEST = $DISTANCES / 2u;
    return bias_table[head * $DISTANCES + min(max(key + FURTHEST, query) - query, 2u * FURTHEST)];
}
