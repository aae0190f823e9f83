// Sixteen values of an input as 8-bit levels, for packed dot products. If they are REFINED, a second byte holds what each
// leaves over, and a second dot product takes the input to 16 bits.

// What is left over lies within half a level either way, so this many of its units make a level.
const FINE_UNITS = 254;

struct Rounded {
    levels: vec4<u32>,
    remainders: vec4<u32>,
    // The scale of the levels, and the sum of the values that they stand for.
    factors: vec2<f32>,
}

fn to_levels(x0: vec4<f32>, x1: vec4<f32>, x2: vec4<f32>, x3: vec4<f32>) -> Rounded {
    let sizes = max(max(abs(x0), abs(x1)), max(abs(x2), abs(x3)));
    let largest = max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), 1e-30);
    let inverse = 1.0 / largest;
    var levels: vec4<u32>;
    var remainders: vec4<u32>;
    var sum = 0;
#for q 4
    levels[$q] = pack4x8snorm(x$q * inverse);
    sum += dot4I8Packed(levels[$q], 0x01010101u);
#end
    var unit = largest / 127.0;
#if REFINED
    sum *= FINE_UNITS;
#for q 4
    remainders[$q] = pack4x8snorm((x$q * inverse - unpack4x8snorm(levels[$q])) * f32(FINE_UNITS));
    sum += dot4I8Packed(remainders[$q], 0x01010101u);
#end
    unit /= f32(FINE_UNITS);
#end
    // Levels cannot hold a NaN, so it travels in the scale.
    let probe = dot(x0 + x1 + x2 + x3, vec4(1.0));
    let scale = select(unit, probe, (bitcast<u32>(probe) & 0x7fffffffu) > 0x7f800000u);
    return Rounded(levels, remainders, vec2(scale, scale * f32(sum)));
}
