// Reads MXFP4, NVFP4 and FP8 for `formats.wgsl`, in the planes of `planes.rs`. Core's `minifloat` describes them.
//
// `Raw.a` has the elements, and `Raw.c` the word with the scale, the unit and the chunk. An E4M3 is read as the F16
// with the same bits, which is 256 times less, since a driver may flush subnormal F32.

#for m MATRICES
fn fetch$s$m(row: u32, any_chunk: u32, side: u32) -> Raw {
    let start = min(row, $ROWS - 1u) * $ROW_VECTORS;
    let chunk = min(any_chunk, $CHUNKS - 1u);
    let rest = $RESTS_AT + chunk / $BLOCK_CHUNKS * $REST_BYTES / 4u;
    var raw: Raw;
#if FP8
    raw.a = weight$s$m[start + 2u * chunk + side];
#else
    raw.a = weight$s$m[start + chunk];
    raw.c.x = word$s$m(start, rest);
#end
#if HAS_UNIT
    raw.c.y = word$s$m(start, rest + $REST_BYTES / 4u - 1u);
#end
    raw.c.z = chunk;
    return raw;
}
#end

#if FP8
fn values$s(raw: Raw, chunk: u32, side: u32) -> mat4x4<f32> {
    let even = ((raw.a & vec4(0x00800080u)) << vec4(8u)) | ((raw.a & vec4(0x007f007fu)) << vec4(7u));
    let odd = (raw.a & vec4(0x80008000u)) | ((raw.a & vec4(0x7f007f00u)) >> vec4(1u));
    let unit = 256.0 * bitcast<f32>(raw.c.y);
    return mat4x4(
#for q 4
        from_f16(even[$q], odd[$q]).xzyw * unit,
#end
    );
}
#else
// E2M1 numbers, doubled: their magnitudes count up by one to 4, and are then 6, 8 and 12.
fn levels$s(raw: Raw, side: u32) -> vec4<u32> {
#if E8M0
    let nibbles = raw.a >> vec4(4u * side);
#else
    let nibbles = select(raw.a.xy, raw.a.zw, side == 1u).xyxy >> vec4(0u, 0u, 4u, 4u);
#end
    const ONES = vec4(0x01010101u);
    let codes = nibbles & (7u * ONES);
    let negative = (nibbles >> vec4(3u)) & ONES;
    let sizes = codes + (codes & (((codes >> vec4(2u)) & ONES) * 3u)) + (((codes + ONES) >> vec4(2u)) & (2u * ONES));
    return (((sizes | (128u * ONES)) ^ (negative * 255u)) + negative) ^ (128u * ONES);
}

fn factors$s(raw: Raw, chunk: u32, side: u32) -> vec2<f32> {
#if E8M0
    var scale = bitcast<f32>((max((raw.c.x >> (raw.c.z % 4u * 8u)) & 255u, 1u) - 1u) << 23u);
#else
    let byte = (raw.c.x >> (raw.c.z % 2u * 16u + 8u * side)) & 255u;
    var scale = select(128.0 * half_of((byte & 127u) << 7u, 0u), 0.0, byte == 127u);
#end
#if HAS_UNIT
    scale *= bitcast<f32>(raw.c.y);
#end
    return vec2(scale, 0.0);
}
#end
