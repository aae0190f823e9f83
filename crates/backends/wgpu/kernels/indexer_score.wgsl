// Scores the complete groups of a band's tokens: a workgroup for TOKENS rows and SHARE groups a thread.
//
// A thread keeps the products of its keys with HEAD_LINES heads of each token in registers, so a key is unpacked
// once for them all. Every thread reads the same queries, which the GPU's cache hands out as fast as workgroup
// memory would. Neighbouring workgroups read the same keys.

#include base
#include step
#include band
#include indexer
#read queries: array<vec4<f32>>
#write scores: array<f32>

// For `count` rows of one sequence. Spare tokens and threads repeat the last.
fn score(first_row: u32, count: u32, first_number: u32) {
    let token = token_at(first_row);
    let complete = complete_groups(first_row + count - 1u);
    if complete <= $CHOSEN || first_number >= complete {
        return;
    }
#for k SHARE
    let start$k = key_start(token, min(first_number + $k * THREADS, complete - 1u));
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
    if $r < count && first_number + $k * THREADS < complete {
        scores[(first_row + $r - band_start()) * $PITCH + first_number + $k * THREADS] = total_$r_$k;
    }
#end
#end
}

fn added(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return a.w * b.w + (a.z * b.z + (a.y * b.y + (a.x * b.x + sum)));
}

fn run(t: u32, group: u32) {
    let blocks = (band_end() - band_start() + $TOKENS - 1u) / $TOKENS;
    var row = band_start() + group % blocks * $TOKENS;
    let end = min(row + $TOKENS, band_end());
    while row < end {
        var count = 1u;
        while row + count < end && token_at(row + count).pages == token_at(row).pages {
            count++;
        }
        score(row, count, group / blocks * $SHARE * THREADS + t);
        row += count;
    }
}
