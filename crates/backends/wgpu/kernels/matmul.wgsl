// Matrix products for many tokens in plain F32, within WebGPU's default limits.
//
// A workgroup of 128 threads takes 64 tokens by 64 rows (32 of each matrix, if gated), one chunk at a
// time. Each weight is unpacked once for 64 tokens, and each thread keeps 8 by 4 sums in registers.

#include base
#include step
#include input
#include formats
#include product
#include tiling

const TILE = 64u;
const GROUP_TOKENS = TILE;
const GROUP_ROWS = TILE / $MATRICES;

// Quad q of the chunk, for token or row i, is at q * TILE + i.
var<workgroup> inputs: array<vec4<f32>, 8u * TILE>;
var<workgroup> weights: array<vec4<f32>, 8u * TILE>;

#each s SEGMENTS
fn segment$s(t: u32, first_row: u32, first_token: u32, tokens: u32) {
    let line = t % TILE;
    let side = t / TILE;
    let source = input_row(min(first_token + line, tokens - 1u));
#for i 8
    var sums$i = vec4(0.0);
#end
    for (var chunk = 0u; chunk < $CHUNKS; chunk++) {
        var raw: Raw;
#for m MATRICES
        if line / GROUP_ROWS == $m {
            raw = fetch$s$m(first_row + line % GROUP_ROWS, chunk, side);
        }
#end
#for q 4
        let x$q = quad_of_input(source, 8u * chunk + 4u * side + $q);
#end
        let values = values$s(raw, chunk, side);
        workgroupBarrier();
#for q 4
        inputs[(4u * side + $q) * TILE + line] = x$q;
        weights[(4u * side + $q) * TILE + line] = values[$q];
#end
        workgroupBarrier();
        for (var quad = 0u; quad < 8u; quad++) {
            let at = quad * TILE + t % 16u;
            let w = transpose(mat4x4(weights[at], weights[at + 16u], weights[at + 32u], weights[at + 48u]));
#for i 8
            let y$i = inputs[quad * TILE + t / 16u + 8u * $i];
            sums$i = w[3] * y$i.w + (w[2] * y$i.z + (w[1] * y$i.y + (w[0] * y$i.x + sums$i)));
#end
        }
    }
    var sums = array(sums0, sums1, sums2, sums3, sums4, sums5, sums6, sums7);
    for (var i = 0u; i < 8u; i++) {
        let token = first_token + t / 16u + 8u * i;
        if token < tokens {
#if GATED
            finish$s(token, first_row + t % 16u, sums[i].xz);
            finish$s(token, first_row + t % 16u + 16u, sums[i].yw);
#else
#for j 4
            finish$s(token, first_row + t % 16u + 16u * $j, vec2(sums[i][$j]));
#end
#end
        }
    }
}
#end
