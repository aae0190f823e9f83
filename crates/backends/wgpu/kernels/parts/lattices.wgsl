// Reads IQ1, IQ2 and IQ3 for `formats.wgsl`, in the planes of `planes.rs`. Core's `lattice` describes them.
//
// The fields of one kind that a side has lie in one word, so `Raw.a` has a word of each kind. `Raw.b` has the unit's
// words, and the chunk. `lattices` has the levels of each point plus 128, a byte each.

#each f FIELDS
// The lowest bit of a side's first field.
fn bit_of_$NAME$s(chunk: u32, side: u32) -> u32 {
    let i = (chunk % 8u * 32u + 16u * side) / $SPAN;
    return $AT + i % 4u * $STEP + i / 4u * $STRIDE;
}

fn field_of_$NAME$s(raw: Raw, side: u32, i: u32) -> u32 {
    return (raw.a[$f] >> (bit_of_$NAME$s(raw.b.z, side) % 32u + i * $STEP)) & ((1u << $WIDTH) - 1u);
}
#end

#for m MATRICES
fn fetch$s$m(row: u32, any_chunk: u32, side: u32) -> Raw {
    let start = min(row, $ROWS - 1u) * $ROW_VECTORS;
    let chunk = min(any_chunk, $CHUNKS - 1u);
    let body = chunk / 8u * $BODY_WORDS;
    var raw: Raw;
#each f FIELDS
    raw.a[$f] = word$s$m(start, body + bit_of_$NAME$s(chunk, side) / 32u);
#end
#if REST_BYTES
    raw.b.x = word$s$m(start, $RESTS_AT + chunk / 16u);
#else
#for i 2
    raw.b[$i] = word$s$m(start, body + $UNIT_AT / 32u + $i);
#end
#end
    raw.b.z = chunk;
    return raw;
}
#end

fn point$s(raw: Raw, side: u32, i: u32) -> vec2<u32> {
    var index = field_of_LOW$s(raw, side, i);
#if HIGH_FROM
    index |= field_of_HIGH$s(raw, side, i) << $HIGH_FROM;
#end
    return lattices[$FIRST_POINT + index];
}

fn levels$s(raw: Raw, side: u32) -> vec4<u32> {
#if SHORT_POINTS
    let bytes = vec4(point$s(raw, side, 0u).x, point$s(raw, side, 1u).x, point$s(raw, side, 2u).x, point$s(raw, side, 3u).x);
#else
    let bytes = vec4(point$s(raw, side, 0u), point$s(raw, side, 1u));
#end
    var signs = vec2(field_of_SIGNS$s(raw, side, 0u), field_of_SIGNS$s(raw, side, 1u));
#if SIGN_MOVES
    return (bytes - signs.xxyy * 0x02020202u) ^ vec4(0x80808080u);
#else
#if SEVEN_SIGNS
    signs |= (countOneBits(signs) & vec2(1u)) << vec2(7u);
#end
    // Multiplying spreads a nibble's four bits over four bytes.
    let negative = (((signs.xxyy >> vec4(0u, 4u, 0u, 4u)) & vec4(15u)) * 0x00204081u) & vec4(0x01010101u);
    return ((bytes ^ (negative * 255u)) + negative) ^ vec4(0x80808080u);
#end
}

fn factors$s(raw: Raw, chunk: u32, side: u32) -> vec2<f32> {
#if REST_BYTES
    let unit = half_of(raw.b.x, raw.b.z / 8u % 2u);
#else
    var bits = 0u;
#for i 4
    const BIT_$i = $UNIT_AT % 32u + $i * $UNIT_STEP;
    bits |= ((raw.b[BIT_$i / 32u] >> (BIT_$i % 32u)) & 15u) << (4u * $i);
#end
    let unit = half_of(bits, 0u);
#end
    return vec2(unit * $FACTOR * f32(2u * field_of_SCALES$s(raw, side, 0u) + 1u), 0.0);
}
