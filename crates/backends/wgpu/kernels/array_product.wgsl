// A workgroup of 16 × 16 for each tile of a result, and QUADS × QUADS squares of 4 × 4 for each thread.
// Neighbouring threads load along whichever side of an operand lies together in memory, so a transposed one costs
// nothing, and the next 16 of the inner side load while these are multiplied.
//
// The inner side may be cut into parts, each with a result of its own. In place of a function and the test's offset,
// the description has a part's length and the number of pairs.

#include base
#include arrays
#write output: array<f32>

const ACROSS = 16u * $QUADS;
// By operand and inner index. A line's vectors are swizzled, to spread those of a column over the banks.
var<workgroup> tiles: array<vec4<f32>, 2u * 16u * ACROSS>;

fn slot(which: u32, k: u32, quad: u32) -> u32 {
    return (16u * which + k) * ACROSS + (quad ^ (k % 8u));
}

fn number(which: u32, at: u32) -> f32 {
#if HALVES
    return bitcast<f32>(load(which, at));
#else
    if which == 0u {
        return bitcast<f32>(a[at]);
    }
    return bitcast<f32>(b[at]);
#end
}

// The inner index and the quad that a thread loads.
fn share(t: u32, inner_stride: u32) -> vec2<u32> {
    return select(vec2(t / 16u, t % 16u), vec2(t % 16u, t / 16u), inner_stride == 1u);
}

// Four rows or columns at one inner index. One that is past the last repeats it, and is never stored.
fn fetch(which: u32, starts: vec4<u32>, stride: u32, k: u32, end: u32) -> vec4<f32> {
    if k >= end {
        return vec4(0.0);
    }
    let at = starts + k * stride;
    return vec4(number(which, at.x), number(which, at.y), number(which, at.z), number(which, at.w));
}

fn store(result: u32, place: vec2<u32>, sides: vec2<u32>, sums: vec4<f32>) {
    let at = (result * sides.x + place.x) * sides.y + place.y;
#for i 4
    if place.x < sides.x && place.y + $i < sides.y {
        output[at + $i] = sums[$i];
    }
#end
}

fn run(t: u32, group: u32) {
    let sides = work[SIZES].xz;
    let counts = (sides + 4u * ACROSS - 1u) / (4u * ACROSS);
    let tile = work[SIZES].w + group;
    let result = tile / counts.y / counts.x;
    let firsts = 4u * ACROSS * vec2(tile / counts.y % counts.x, tile % counts.y);
    let at = locate(result % work[8].z);
    let begin = result / work[8].z * work[9].w;
    let end = min(begin + work[9].w, work[SIZES].y);
    let strides = work[STRIDES];
#for w 2
    let stride$w = strides[1 + $w];
    let own$w = share(t, stride$w);
#for q QUADS
    let outer$w$q = firsts[$w] + 4u * (own$w.y + 16u * $q) + vec4(0u, 1u, 2u, 3u);
    let starts$w$q = at[$w] + min(outer$w$q, vec4(sides[$w] - 1u)) * strides[3 * $w];
    var next$w$q = fetch($w, starts$w$q, stride$w, begin + own$w.x, end);
#end
#end
#for p QUADS
#for q QUADS
#for r 4
    var sums$p$q$r = vec4(0.0);
#end
#end
#end
    for (var start = begin; start < end; start += 16u) {
#for w 2
#for q QUADS
        tiles[slot($w, own$w.x, own$w.y + 16u * $q)] = next$w$q;
        next$w$q = fetch($w, starts$w$q, stride$w, start + 16u + own$w.x, end);
#end
#end
        workgroupBarrier();
        for (var k = 0u; k < 16u; k++) {
#for q QUADS
            let rows$q = tiles[slot(0u, k, t / 16u + 16u * $q)];
            let columns$q = tiles[slot(1u, k, t % 16u + 16u * $q)];
#end
#for p QUADS
#for q QUADS
#for r 4
            sums$p$q$r += rows$p[$r] * columns$q;
#end
#end
#end
        }
        workgroupBarrier();
    }
#for p QUADS
#for q QUADS
#for r 4
    store(result, firsts + vec2(t / 16u * 4u + 64u * $p + $r, t % 16u * 4u + 64u * $q), sides, sums$p$q$r);
#end
#end
#end
}
