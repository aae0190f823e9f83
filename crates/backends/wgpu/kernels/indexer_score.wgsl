// Scores the complete groups of a band's tokens: a workgroup for TOKENS rows and SHARE groups a thread.
//
// A thread keeps the products of its keys with HEAD_LINES heads of each token in registers, so a key is unpacked
// once for them all. Every thread reads the same queries, which the GPU's cache hands out as fast as workgroup
// memory would.

#include base
#include step
#include band
#include indexer
#read queries: array<vec4<f32>>
#write scores: array<f32>

// Spare tokens and threads repeat the last.
fn score(t: u32, first_row: u32, count: u32, begin: u32, end: u32) {
    let first_number = begin + t;
    let token = token_at(first_row);
#for k SHARE
    let start$k = key_start(token, min(first_number + $k * THREADS, end - 1u));
#for r TOKENS
    var total_$r_$k = 0.0;
#end
#end
    for (var head = 0u; head < $HEADS; head += $HEAD_LINES) {
#for r TOKENS
        let query_start$r = ((first_row + min(u32($r), count - 1u)) * $HEADS + head) * QUADS;
#for h HEAD_LINES
#for k SHARE
        var sum_$r_$h_$k = 0.0;
#end
#end
#end
        for (var quad = 0u; quad < QUADS; quad += $LOADS) {
#for l LOADS
#for k SHARE
            let halves_$l_$k = cache[start$k + (quad + $l) * PAGE_GROUPS];
#end
#end
#for l LOADS
#for k SHARE
            let key_$l_$k = vec4(unpack2x16float(halves_$l_$k.x), unpack2x16float(halves_$l_$k.y));
#end
#for r TOKENS
#for h HEAD_LINES
            let query_$l_$r_$h = queries[query_start$r + $h * QUADS + quad + $l];
#for k SHARE
            sum_$r_$h_$k = added(sum_$r_$h_$k, query_$l_$r_$h, key_$l_$k);
#end
#end
#end
#end
        }
#for r TOKENS
#for h HEAD_LINES
#for k SHARE
        total_$r_$k += max(sum_$r_$h_$k, 0.0);
#end
#end
#end
    }
#for r TOKENS
#for k SHARE
    if $r < count && first_number + $k * THREADS < end {
        scores[(first_row + $r - band_start()) * $PITCH + first_number + $k * THREADS] = total_$r_$k;
    }
#end
#end
}

fn added(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return a.w * b.w + (a.z * b.z + (a.y * b.y + (a.x * b.x + sum)));
}
