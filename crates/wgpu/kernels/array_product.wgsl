// A workgroup of 128 for each 64 × 64 of a result, and 8 × 4 for each thread. Neighbouring threads load along
// whichever side of an operand lies together in memory, so a transposed one costs nothing.

#include entry
#include arrays
#write output: array<f32>

const PITCH = 65u;
var<workgroup> tiles: array<f32, 2u * 16u * PITCH>;

fn four(at: u32) -> vec4<f32> {
    return vec4(tiles[at], tiles[at + 1u], tiles[at + 2u], tiles[at + 3u]);
}

fn run(t: u32, group: u32) {
    let sides = work[SIZES].xz;
    let inner = work[SIZES].y;
    let counts = (sides + 63u) / 64u;
    let tile = work[SIZES].w + group;
    let pair = tile / counts.y / counts.x;
    let firsts = 64u * vec2(tile / counts.y % counts.x, tile % counts.y);
    let at = locate(pair);
#for r 8
    var sums$r = vec4(0.0);
#end
    for (var start = 0u; start < inner; start += 16u) {
        for (var i = t; i < 2048u; i += THREADS) {
            let which = i / 1024u;
            let strides = vec2(work[STRIDES][3u * which], work[STRIDES][1u + which]);
            let place = select(vec2(i % 64u, i / 64u % 16u), vec2(i / 16u % 64u, i % 16u), strides.y == 1u);
            let index = vec2(firsts[which], start) + place;
            var bits = 0u;
            if index.x < sides[which] && index.y < inner {
                bits = load(which, at[which] + dot(index, strides));
            }
            tiles[(16u * which + place.y) * PITCH + place.x] = bitcast<f32>(bits);
        }
        workgroupBarrier();
        for (var k = 0u; k < 16u; k++) {
            let columns = four((16u + k) * PITCH + t % 16u * 4u);
#for r 8
            sums$r += tiles[k * PITCH + t / 16u * 8u + $r] * columns;
#end
        }
        workgroupBarrier();
    }
    let first = firsts + vec2(t / 16u * 8u, t % 16u * 4u);
    for (var i = 0u; i < 4u && first.y + i < sides.y; i++) {
#for r 8
        if first.x + $r < sides.x {
            output[(pair * sides.x + first.x + $r) * sides.y + first.y + i] = sums$r[i];
        }
#end
    }
}
