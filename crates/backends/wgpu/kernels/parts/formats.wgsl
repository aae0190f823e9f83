// Reads the matrices of each segment, in the planes of `layout.rs`.
//
// A row is chunks of 32 values, and a chunk is two sides of 16. `fetch` only loads, so that a kernel
// can start its loads long before it needs them. In a block format, value = scale * level - offset.

// The words of one side. In a block format: low bits, high bits, scales.
struct Raw {
    a: vec4<u32>,
    b: vec4<u32>,
    c: vec4<u32>,
    d: vec4<u32>,
}

fn signed_byte(word: u32, byte: u32) -> f32 {
    return f32(bitcast<i32>(word << (24u - 8u * byte)) >> 24u);
}

fn half_of(word: u32, which: u32) -> f32 {
    return unpack2x16float(word >> (16u * which)).x;
}

fn from_f16(low: u32, high: u32) -> vec4<f32> {
    return vec4(unpack2x16float(low), unpack2x16float(high));
}

fn from_bf16(low: u32, high: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(vec4(low << 16u, low & 0xffff0000u, high << 16u, high & 0xffff0000u));
}

#if LATTICES
#read lattices: array<vec2<u32>>
#end

#each s SEGMENTS
#for m MATRICES
#read weight$s$m: array<vec4<u32>>

fn word$s$m(start: u32, at: u32) -> u32 {
    return weight$s$m[start + at / 4u][at % 4u];
}

// A row or a chunk past the end reads as the last one. Lattices and minifloats have parts of their own.
#if !BODY_WORDS
fn fetch$s$m(row: u32, any_chunk: u32, side: u32) -> Raw {
    let start = min(row, $ROWS - 1u) * $ROW_VECTORS;
    let chunk = min(any_chunk, $CHUNKS - 1u);
    var raw: Raw;
#if F32
    let at = start + 4u * side * $CHUNKS + chunk;
    raw = Raw(weight$s$m[at], weight$s$m[at + $CHUNKS], weight$s$m[at + 2u * $CHUNKS], weight$s$m[at + 3u * $CHUNKS]);
#elif FLOAT
    raw.a = weight$s$m[start + 2u * side * $CHUNKS + chunk];
    raw.b = weight$s$m[start + (2u * side + 1u) * $CHUNKS + chunk];
#elif LOW_8
    raw.a = weight$s$m[start + side * $CHUNKS + chunk];
#elif LOW_4
    raw.a = weight$s$m[start + chunk];
#else
    raw.a.x = word$s$m(start, 2u * chunk + side);
#end
#if HIGH_1
    raw.b.x = word$s$m(start, $HIGH_AT + chunk);
#elif HIGH_2
    raw.b.x = word$s$m(start, $HIGH_AT + 2u * chunk + side);
#end
#if SIX_BIT_SCALES
    raw.c = weight$s$m[start + $SCALES_AT / 4u + chunk / 8u];
#elif !FLOAT
    raw.c.x = word$s$m(start, $SCALES_AT + chunk * $SCALE_BYTES / 4u);
#end
#if UNIT_BYTES
    raw.c.y = word$s$m(start, $UNITS_AT + chunk / 8u * $UNIT_BYTES / 4u);
#end
    return raw;
}
#end
#end

#if FLOAT
fn values$s(raw: Raw, chunk: u32, side: u32) -> mat4x4<f32> {
#if F32
    return mat4x4(bitcast<vec4<f32>>(raw.a), bitcast<vec4<f32>>(raw.b), bitcast<vec4<f32>>(raw.c), bitcast<vec4<f32>>(raw.d));
#else
    return mat4x4($WIDEN(raw.a.x, raw.a.y), $WIDEN(raw.a.z, raw.a.w), $WIDEN(raw.b.x, raw.b.y), $WIDEN(raw.b.z, raw.b.w));
#end
}
#elif LATTICE
#include lattices
#elif MINIFLOATS
#include minifloats
#else
// Sixteen levels, as signed bytes.
fn levels$s(raw: Raw, side: u32) -> vec4<u32> {
#if LOW_8
    var levels = raw.a;
#elif LOW_4
    var levels = (raw.a >> vec4(4u * side)) & vec4(0x0f0f0f0fu);
#else
    var levels = (vec4(raw.a.x) >> vec4(0u, 2u, 4u, 6u)) & vec4(0x03030303u);
#end
#if HIGH_1
    levels |= ((vec4(raw.b.x >> (4u * side)) >> vec4(0u, 1u, 2u, 3u)) & vec4(0x01010101u)) << vec4($LOW_BITS);
#elif HIGH_2
    levels |= vec4(raw.b.x << 4u, raw.b.x << 2u, raw.b.x, raw.b.x >> 2u) & vec4(0x30303030u);
#end
#if LOOK_UP
    var found = vec4(0u);
    for (var shift = 0u; shift < 32u; shift += 8u) {
        let index = levels >> vec4(shift);
        let odd = (index & vec4(4u)) != vec4(0u);
        let below = select(vec4($TABLE_0), vec4($TABLE_1), odd);
        let above = select(vec4($TABLE_2), vec4($TABLE_3), odd);
        let word = select(below, above, (index & vec4(8u)) != vec4(0u));
        found |= ((word >> (8u * (index & vec4(3u)))) & vec4(255u)) << vec4(shift);
    }
    levels = found;
#end
    return levels;
}

// The scale and the offset.
fn factors$s(raw: Raw, any_chunk: u32, side: u32) -> vec2<f32> {
    let chunk = min(any_chunk, $CHUNKS - 1u);
#if HALF_AND_OFFSET
    return unpack2x16float(raw.c.x) * vec2(1.0, -1.0);
#elif SIX_BIT_SCALES
    let low = select(raw.c.y, raw.c.z, (chunk & 4u) != 0u) >> (8u * (chunk % 4u));
    let high = raw.c.w >> (4u * (chunk % 8u));
    return unpack2x16float(raw.c.x) * vec2(f32(low & 63u), f32(((low >> 2u) & 48u) | (high & 15u)));
#elif NIBBLE_SCALES
    let byte = raw.c.x >> (16u * (chunk % 2u) + 8u * side);
    return unpack2x16float(raw.c.y) * vec2(f32(byte & 15u), f32((byte >> 4u) & 15u));
#else
#if BYTE_A_SIDE
    let scale = half_of(raw.c.y, chunk / 8u % 2u) * signed_byte(raw.c.x, 2u * (chunk % 2u) + side);
#elif HALF_A_PAIR
    let scale = half_of(raw.c.x, chunk / 2u % 2u);
#elif BYTE_A_CHUNK
    let scale = half_of(raw.c.y, chunk / 8u % 2u) * signed_byte(raw.c.x, chunk % 4u);
#else
    let scale = half_of(raw.c.x, chunk % 2u);
#end
    return vec2(scale, scale * f32($ZERO_LEVEL));
#end
}
#end

#if LEVELS
fn values$s(raw: Raw, chunk: u32, side: u32) -> mat4x4<f32> {
    let factors = factors$s(raw, chunk, side);
#if SIGNED
    let levels = levels$s(raw, side) ^ vec4(0x80808080u);
    let zero = 384.0;
#else
    let levels = levels$s(raw, side);
    let zero = 256.0;
#end
    return mat4x4(
#for q 4
#if SIDE
        // This loses eight of F32's bits, which F16 has no room for anyway.
        bytes_plus_256(levels[$q]) * factors.x - (zero * factors.x + factors.y),
#else
        (bytes_plus_256(levels[$q]) - zero) * factors.x - factors.y,
#end
#end
    );
}
#end
#end
