// Chooses each row's experts: a workgroup for each row. A thread ranks its expert by counting those that beat
// it, which takes no round for each choice. Scores are compared as integers, so the ranks are distinct whatever
// the scores are, and the kernels that index by the choices stay within their buffers.

#include base
#include step
#include reduce
#read scores: array<f32>
#write choices: array<f32>

const EXPERTS = $EXPERTS;
const CHOSEN = $CHOSEN;
const QUADS = (EXPERTS + 3u) / 4u;

var<workgroup> keys: array<vec4<u32>, QUADS>;
var<workgroup> shares: array<f32, CHOSEN>;

// In the order of the scores, with the two zeros equal and NaN above all.
fn key_of(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    let size = bits & 0x7fffffffu;
    return select(select(0x80000000u + size, 0x80000000u - size, bits != size), 0xffffffffu, size > 0x7f800000u);
}

fn run(t: u32, row: u32) {
    if row >= row_count() {
        return;
    }
    var largest = LOWEST;
    for (var quad = t; quad < QUADS; quad += THREADS) {
        var found: vec4<u32>;
#for i 4
        let score$i = scores[row * EXPERTS + min(4u * quad + $i, EXPERTS - 1u)];
        found[$i] = select(0u, key_of(score$i), 4u * quad + $i < EXPERTS);
        largest = max(largest, score$i);
#end
        keys[quad] = found;
    }
    largest = max_all(t, largest);

    var total = 0.0;
    for (var expert = t; expert < EXPERTS; expert += THREADS) {
        let score = scores[row * EXPERTS + expert];
        let own = key_of(score);
        var beaten = vec4(0u);
        for (var quad = 0u; quad < QUADS; quad++) {
            // An equal score wins if its number is lower.
            let bar = select(vec4(own), vec4(own - 1u), 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(expert));
            beaten += vec4<u32>(keys[quad] > bar);
        }
        let rank = beaten.x + beaten.y + beaten.z + beaten.w;
        let share = exp(score - largest);
        if rank < CHOSEN {
            choices[2u * row * CHOSEN + rank] = f32(expert);
            shares[rank] = share;
        }
#if NORMALIZED
        total += select(0.0, share, rank < CHOSEN);
#else
        total += share;
#end
    }
    total = sum_all(t, total);
    for (var rank = t; rank < CHOSEN; rank += THREADS) {
        choices[(2u * row + 1u) * CHOSEN + rank] = shares[rank] / total;
    }
}
