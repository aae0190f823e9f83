// What the kernels on plain arrays share. They take their sizes at run time, so each is compiled once.

// Core's `Description`: eight axes, the offsets and the axis count, the types and the function, then these.
#read work: array<vec4<u32>>
#read a: array<u32>
#read b: array<u32>

// The count, the inner side, the columns and the first workgroup; the strides.
const SIZES = 10u;
const STRIDES = 11u;

// Where a, b and the test are for a value of the result, or for a matrix of the batch.
fn locate(index: u32) -> vec3<u32> {
    var at = work[8].xyz;
    var rest = index;
    for (var axis = 0u; axis < work[8].w; axis++) {
        at += rest % work[axis].x * work[axis].yzw;
        rest /= work[axis].x;
    }
    return at;
}

// The bits of an F32, so that an infinity or a NaN survives a compiler that assumes there are none.
fn load(which: u32, at: u32) -> u32 {
    let kind = work[9][which];
    if kind == 3u {
        return at;
    }
    let index = select(at / 2u, at, kind == 0u);
    var word: u32;
    if which == 0u {
        word = a[index];
    } else {
        word = b[index];
    }
    if kind == 0u {
        return word;
    }
    let bits = (word >> (at % 2u * 16u)) & 0xffffu;
    if kind == 2u {
        return bits << 16u;
    }
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    return ((bits & 0x8000u) << 16u) | select(normal, bitcast<u32>(f32(size) / 16777216.0), size < 0x400u);
}
