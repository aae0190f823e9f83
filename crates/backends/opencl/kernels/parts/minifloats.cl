// Unpacks MXFP4, NVFP4 and FP8, which `minifloat` in the core crate describes. Nothing here needs subnormal F32.

// Sixteen E2M1 numbers, doubled: their magnitudes count up by one to 4, and are then 6, 8 and 12.
INLINE float16 doubled_e2m1(uint4 nibbles) {
    uint4 sizes = nibbles & 0x07070707u, negative = field(nibbles, 3, 1);
    sizes += (sizes & field(nibbles, 2, 1) * 3u) + ((sizes + 0x01010101u) >> 2 & 0x02020202u);
    return widen(((sizes | 0x80808080u) ^ negative * 255u) + negative, 128);
}

// An E4M3 number that has no sign. Below 8 it is subnormal.
#define E4M3(bytes, SUFFIX) \
    select(as_float##SUFFIX(((bytes) << 20) + (120u << 23)), convert_float##SUFFIX(bytes) * 0x1p-9f, (bytes) < 8u)

INLINE float16 block_run(Row row, global const uchar* block, uint u, uint run) {
#if FORMAT == MXFP4
    float scale = as_float((max((uint)READ(uchar, 0), 1u) - 1) << 23);
    return scale * doubled_e2m1(field((uint4)(READ(uint2, 1), READ(uint2, 9)), 4 * run, 4));
#elif FORMAT == FP8
    uint16 bytes = convert_uint16(as_uchar16(READ(uint4, 4 + 32 * u + 16 * run)));
    return READ(float, 0) * as_float16(as_uint16(E4M3(bytes & 127u, 16)) | bytes >> 7 << 31);
#else
    uint4 both = READ(uint4, 4 + 16 * u);
    uint2 own = run ? both.zw : both.xy;
    uint byte = READ(uint, 0) >> 8 * (2 * u + run) & 255;
    float scale = byte == 127 ? 0.0f : 0.5f * E4M3(byte & 127u, );
#if FORMAT == NVFP4_SCALED
    scale *= READ(float, 36);
#endif
    return scale * doubled_e2m1((uint4)(own, own >> 4) & 0x0f0f0f0fu);
#endif
}
