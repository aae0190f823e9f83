// Unpacks IQ1, IQ2 and IQ3, which `lattice` in the core crate describes. A block is its unit, except in IQ1_M, and then
// words. POINTS has the levels of each point of the grid plus 128, a byte each.

#define LEAD (BLOCK_BYTES % 4)
#define WORD_AT(bit) READ(uint, LEAD + (bit) / 32 * 4)

// The fields of one kind that the 16 values from `first` have, which lie in one word; and one of those.
#define BIT_OF(KIND, i) (KIND##_AT + (i) % 4 * KIND##_STEP + (i) / 4 * KIND##_STRIDE)
#define FIELDS(KIND) (WORD_AT(BIT_OF(KIND, first / KIND##_SPAN)) >> BIT_OF(KIND, first / KIND##_SPAN) % 32)
#define FIELD(KIND, fields, i) ((fields) >> (i) * KIND##_STEP & ((1u << KIND##_WIDTH) - 1))

INLINE float16 block_run(Row row, global const uchar* block, uint u, uint run) {
    uint first = 32 * u + 16 * run, low = FIELDS(LOW), signs = FIELDS(SIGNS);
#ifdef HIGH_AT
    uint high = FIELDS(HIGH);
#define POINT(i) POINTS[FIELD(LOW, low, i) | FIELD(HIGH, high, i) << LOW_WIDTH]
#else
#define POINT(i) POINTS[FIELD(LOW, low, i)]
#endif
#if LOW_SPAN == 4
    uint4 bytes = (uint4)(POINT(0).x, POINT(1).x, POINT(2).x, POINT(3).x);
#else
    uint4 bytes = (uint4)(POINT(0), POINT(1));
#endif
    uint2 eights = (uint2)(FIELD(SIGNS, signs, 0), FIELD(SIGNS, signs, 1));
#if SIGNS_WIDTH == 1
    bytes -= eights.xxyy * 0x02020202u;
#else
#if SIGNS_WIDTH == 7
    eights |= (popcount(eights) & 1u) << 7;
#endif
    uint4 negative = spread(eights.x | eights.y << 8);
    bytes = (bytes ^ negative * 255u) + negative;
#endif
#if LEAD
    float unit = HALF(0, 2, 0);
#else
    ushort bits = 0;
    for (uint i = 0; i < 4; i++) bits |= (WORD_AT(BIT_OF(UNIT, i)) >> BIT_OF(UNIT, i) % 32 & 15) << 4 * i;
    float unit = vload_half(0, (const half*)&bits);
#endif
    return unit * FACTOR * (float)(2 * FIELD(SCALES, FIELDS(SCALES), 0) + 1) * widen(bytes, 128);
}
