// A rank is a logit's bits, rearranged so that ranks order as logits do. Rank 0 is a dropped token.

const NOT_FINITE = 0xffffffffu;
const QUADS = ($COLS + 3u) / 4u;

fn rank_of(logit: f32) -> u32 {
    let bits = bitcast<u32>(logit);
    // The two zeros are one.
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

fn logit_of(rank: u32) -> f32 {
    return bitcast<f32>(select(~rank, rank & 0x7fffffffu, rank >= 0x80000000u));
}

// The highest rank in the workgroup, and the lowest token that has it.
fn best_of_all(t: u32, best: vec2<u32>) -> vec2<u32> {
    let rank = highest(t, best.x);
    return vec2(rank, ~highest(t, select(0u, ~best.y, best.x == rank)));
}
