// A thread for each word of the result: one F32, or two halves. Rounding is done on bits, since drivers differ in it.

#include base
#include arrays
#include activations
#write output: array<u32>

const CHOOSE = 10u;

fn is_nan(bits: u32) -> bool {
    return (bits & 0x7fffffffu) > 0x7f800000u;
}

// Integers in the order of the floats that they stand for.
fn rank(bits: u32) -> u32 {
    return bits ^ select(0x80000000u, 0xffffffffu, bits >= 0x80000000u);
}

fn apply(operation: u32, first: u32, second: u32) -> u32 {
    let x = bitcast<f32>(first);
    let y = bitcast<f32>(second);
    switch operation {
        case 0u: { return first; }
        case 1u: { return bitcast<u32>(x + y); }
        case 2u: { return bitcast<u32>(x - y); }
        case 3u: { return bitcast<u32>(x * y); }
        case 4u: { return bitcast<u32>(x / y); }
        case 5u, 6u: {
            let wins = (rank(first) > rank(second)) == (operation == 5u);
            return select(second, first, is_nan(first) || (wins && !is_nan(second)));
        }
        case 7u: { return select(bitcast<u32>(exp(x)), 0u, first == 0xff800000u); }
        case 8u: { return bitcast<u32>(log(x)); }
        case 9u: { return bitcast<u32>(sqrt(x)); }
        default: { return bitcast<u32>(activate(x)); }
    }
}

fn value(index: u32) -> u32 {
    let at = locate(index);
    let operation = work[9].w;
    if operation == CHOOSE && at.z < 0x80000000u {
        return load(1u, at.y);
    }
    var result = load(0u, at.x);
    if operation != CHOOSE && work[SIZES].y == 0u {
        result = apply(operation, result, load(1u, at.y));
    }
    for (var i = 1u; i < work[SIZES].y; i++) {
        result = apply(operation, result, load(0u, at.x + i * work[STRIDES].x));
    }
    return result;
}

// To the nearest, and ties to even.
fn shortened(bits: u32, by: u32) -> u32 {
    return (bits + (1u << (by - 1u)) - 1u + ((bits >> by) & 1u)) >> by;
}

fn rounded(bits: u32) -> u32 {
    if is_nan(bits) {
        return 0x7fffu;
    }
    if work[9].z == 2u {
        return shortened(bits, 16u);
    }
    let size = bits & 0x7fffffffu;
    let small = shortened((size & 0x7fffffu) | 0x800000u, 126u - clamp(size >> 23u, 101u, 112u));
    let large = min(shortened(size - 0x38000000u, 13u), 0x7c00u);
    return ((bits >> 16u) & 0x8000u) | select(large, small, size < 0x38800000u);
}

fn run(t: u32, group: u32) {
    let word = (work[SIZES].w + group) * THREADS + t;
    let each = select(2u, 1u, work[9].z == 0u);
    var packed = 0u;
    for (var i = 0u; i < each && word * each + i < work[SIZES].x; i++) {
        let bits = value(word * each + i);
        packed |= select(rounded(bits) << (16u * i), bits, each == 1u);
        output[word] = packed;
    }
}
