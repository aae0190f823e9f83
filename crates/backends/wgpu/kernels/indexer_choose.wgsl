// Lists the CHOSEN groups with the highest scores in rising order, without a sort: a workgroup for each row.
//
// No score is negative, so their bits order as they do. Three histograms each fix some bits of the lowest score that
// is chosen, from the highest down. Then each thread lists those of its own stretch, after what the threads before it
// have. Whatever the bits are, exactly CHOSEN distinct groups come out, which attention indexes the cache by.

#include base
#include step
#include band
#read scores: array<vec4<u32>>
#write groups: array<f32>

const DIGIT_BITS = 11u;
const BINS = 1u << DIGIT_BITS;
const OWN_BINS = BINS / THREADS;

var<workgroup> bins: array<atomic<u32>, BINS>;
var<workgroup> running: array<u32, THREADS>;
// The digit that a histogram has fixed, and how many of the groups with that digit are wanted.
var<workgroup> found: vec2<u32>;

// The sum of the counts of the threads before this one. Every thread calls it.
fn sum_before(t: u32, count: u32) -> u32 {
    var sum = count;
    for (var reach = 1u; reach < THREADS; reach *= 2u) {
        running[t] = sum;
        workgroupBarrier();
        sum += select(0u, running[(t - reach) % THREADS], t >= reach);
        workgroupBarrier();
    }
    return sum - count;
}

// Without their sign bits, so that the two zeros are one.
fn bits_at(line: u32, quad: u32) -> vec4<u32> {
    return scores[line * ($PITCH / 4u) + quad] & vec4(0x7fffffffu);
}

fn count_of(holds: vec4<bool>) -> u32 {
    return dot(vec4<u32>(holds), vec4(1u));
}

fn run(t: u32, line: u32) {
    let row = band_start() + line;
    if row >= band_end() {
        return;
    }
    let complete = complete_groups(row);
    if complete <= $CHOSEN {
        return;
    }
    let quads = (complete + 3u) / 4u;
    var lowest = 0u;
    var wanted = $CHOSEN;
    for (var unknown = 31u; unknown > 0u; unknown -= min(unknown, DIGIT_BITS)) {
        let shift = unknown - min(unknown, DIGIT_BITS);
        for (var bin = t; bin < BINS; bin += THREADS) {
            atomicStore(&bins[bin], 0u);
        }
        workgroupBarrier();
        for (var quad = t; quad < quads; quad += THREADS) {
            let bits = bits_at(line, quad);
#for i 4
            if 4u * quad + $i < complete && (bits[$i] ^ lowest) >> unknown == 0u {
                atomicAdd(&bins[(bits[$i] ^ lowest) >> shift], 1u);
            }
#end
        }
        workgroupBarrier();
        // Thread 0 has the highest bins.
        let top = BINS - 1u - t * OWN_BINS;
        var own = 0u;
        for (var i = 0u; i < OWN_BINS; i++) {
            own += atomicLoad(&bins[top - i]);
        }
        var above = sum_before(t, own);
        for (var i = 0u; i < OWN_BINS; i++) {
            let count = atomicLoad(&bins[top - i]);
            if above < wanted && above + count >= wanted {
                found = vec2(top - i, wanted - above);
            }
            above += count;
        }
        workgroupBarrier();
        lowest |= found.x << shift;
        wanted = found.y;
    }

    // Of the scores that equal the lowest, the first `wanted` are chosen.
    let stretch = (quads + THREADS - 1u) / THREADS;
    let end = min((t + 1u) * stretch, quads);
    var higher = 0u;
    var equal = 0u;
    for (var quad = t * stretch; quad < end; quad++) {
        let bits = bits_at(line, quad);
        let inside = 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(complete);
        higher += count_of(inside & (bits > vec4(lowest)));
        equal += count_of(inside & (bits == vec4(lowest)));
    }
    equal = sum_before(t, equal);
    var rank = sum_before(t, higher) + min(equal, wanted);
    for (var quad = t * stretch; quad < end; quad++) {
        let bits = bits_at(line, quad);
#for i 4
        if 4u * quad + $i < complete && (bits[$i] > lowest || (bits[$i] == lowest && equal < wanted)) {
            groups[row * $CHOSEN + rank] = f32(4u * quad + $i);
            rank++;
        }
        equal += u32(bits[$i] == lowest);
#end
    }
}
