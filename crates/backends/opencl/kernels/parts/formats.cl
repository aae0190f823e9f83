// Unpacks the matrix format that FORMAT names.
//
// A tile is TILE_ROWS rows. Its blocks lie one after another, each cut into the pieces that
// `layout.rs` gives, and each piece of all its rows side by side. So neighbouring threads, a row each,
// read neighbouring aligned vectors, and the offsets below are those of a block in a GGUF file.
//
// A row is read in units of 32 values, which share their loads. A unit is two runs of 16 neighbouring
// columns; in the K formats those two are not next to each other.

#define UNITS_IN_BLOCK (BLOCK_LEN / 32)

// One row of a matrix.
typedef struct {
    global const uchar* tile;
    uint lane;
} Row;

INLINE Row row_of(global const uchar* weights, uint row, uint cols) {
    size_t tile_bytes = (size_t)groups_of(cols, BLOCK_LEN) * (TILE_ROWS * BLOCK_BYTES);
    Row found = {weights + row / TILE_ROWS * tile_bytes, row % TILE_ROWS};
    return found;
}

INLINE uint column_of(uint unit, uint run) {
#if FORMAT == Q4_K || FORMAT == Q5_K
    return 64 * (unit / 2) + 16 * (unit % 2) + 32 * run;
#elif FORMAT == Q2_K || FORMAT == Q3_K || FORMAT == Q6_K
    return 128 * (unit / 4) + 16 * (unit % 4) + 64 * run;
#else
    return 32 * unit + 16 * run;
#endif
}

// Each of 16 bytes, less `zero`.
INLINE float16 widen(uint4 bytes, float zero) {
#if CONVERT_BY_BITS
    // Some GPUs convert integers slowly. A byte in the mantissa of 2^23 needs only a subtraction.
    uint16 words = bytes.xxxxyyyyzzzzwwww;
    uint16 shifts = (uint16)(0, 8, 16, 24, 0, 8, 16, 24, 0, 8, 16, 24, 0, 8, 16, 24);
    return as_float16((words >> shifts & 0xffu) | 0x4b000000u) - (8388608.0f + zero);
#else
    return convert_float16(as_uchar16(bytes)) - zero;
#endif
}

// The field of `width` bits at `shift` in each byte.
INLINE uint4 field(uint4 bytes, uint shift, uint width) {
    return bytes >> shift & 0x01010101u * ((1u << width) - 1);
}

// The lowest 16 bits, as the lowest bit of a byte each.
INLINE uint4 spread(uint bits) {
    return ((uint4)(bits) >> (uint4)(0, 4, 8, 12) & 15u) * 0x00204081u & 0x01010101u;
}

// IQ4_LEVELS holds the levels plus 128, a byte each. A table in memory would be read one thread at a time.
INLINE float16 levels(uint4 nibbles) {
    uint16 index = convert_uint16(as_uchar16(nibbles));
    uint4 table = (uint4)(IQ4_LEVELS);
    int16 odd = (index & 4u) != 0u;
    uint16 low = select((uint16)(table.x), (uint16)(table.y), odd);
    uint16 high = select((uint16)(table.z), (uint16)(table.w), odd);
    return convert_float16(select(low, high, index >= 8u) >> 8u * (index & 3u) & 0xffu) - 128.0f;
}

#define PIECE(offset, len) (block + TILE_ROWS * (offset) + row.lane * (len))
#define READ(type, offset) (*(global const type*)PIECE(offset, sizeof(type)))
#define HALF(offset, len, index) vload_half(index, (global const half*)PIECE(offset, len))

// The weights at the 16 columns from `column_of(unit, run)`.
#define run_of(row, unit, run) \
    block_run(row, (row).tile + (unit) / UNITS_IN_BLOCK * (TILE_ROWS * BLOCK_BYTES), (unit) % UNITS_IN_BLOCK, run)

// For lattices and minifloats, a file of their own follows and defines `block_run`.
#if !APART
INLINE float16 block_run(Row row, global const uchar* block, uint u, uint run) {
#if FORMAT == F32
    uint at = 64 * run;
    return (float16)(READ(float4, at), READ(float4, at + 16), READ(float4, at + 32), READ(float4, at + 48));
#elif FORMAT == F16
    return (float16)(vloada_half8(0, (global const half*)PIECE(32 * run, 16)),
                     vloada_half8(0, (global const half*)PIECE(32 * run + 16, 16)));
#elif FORMAT == BF16
    uint8 pairs = (uint8)(READ(uint4, 32 * run), READ(uint4, 32 * run + 16));
    return as_float16((uint16)(pairs << 16, pairs & 0xffff0000u)).s08192a3b4c5d6e7f;
#elif FORMAT == Q8_0
    return HALF(0, 2, 0) * widen(READ(uint4, 2 + 16 * run) ^ 0x80808080u, 128);
#elif FORMAT == Q4_0
    return HALF(0, 2, 0) * widen(field(READ(uint4, 2), 4 * run, 4), 8);
#elif FORMAT == Q4_1
    return HALF(0, 4, 0) * widen(field(READ(uint4, 4), 4 * run, 4), 0) + HALF(0, 4, 1);
#elif FORMAT == Q5_0
    uint4 fifth = spread(READ(uint, 2) >> 16 * run);
    return HALF(0, 2, 0) * widen(field(READ(uint4, 6), 4 * run, 4) | fifth << 4, 16);
#elif FORMAT == Q5_1
    uint4 fifth = spread(READ(uint2, 0).y >> 16 * run);
    return HALF(0, 8, 0) * widen(field(READ(uint4, 8), 4 * run, 4) | fifth << 4, 0) + HALF(0, 8, 1);
#elif FORMAT == Q2_0
    uint4 fours = (uint4)(((global const uint*)PIECE(2, 16))[2 * u + run]) >> (uint4)(0, 8, 16, 24) & 255u;
    return HALF(0, 2, 0) * widen((fours | fours << 6 | fours << 12 | fours << 18) & 0x03030303u, 1);
#elif FORMAT == IQ4_NL
    return HALF(0, 2, 0) * levels(field(READ(uint4, 2), 4 * run, 4));
#elif FORMAT == IQ4_XS
    uint2 head = READ(uint2, 0);
    float scale = (float)((head.y >> 4 * u & 15) | (head.x >> (16 + 2 * u) & 3) << 4) - 32.0f;
    return HALF(0, 8, 0) * scale * levels(field(READ(uint4, 8 + 16 * u), 4 * run, 4));
#elif FORMAT == Q4_K || FORMAT == Q5_K
    uint4 head = READ(uint4, 0);
    uint group = u / 2 * 2 + run;
    // Four scales and four offsets, a byte each.
    uint2 four = u < 4 ? head.yz & 0x3f3f3f3fu
                       : ((uint2)(head.w, head.w >> 4) & 0x0f0f0f0fu) | (head.yz >> 2 & 0x30303030u);
    float2 scale = vloada_half2(0, (global const half*)PIECE(0, 16)) * convert_float2(four >> 8 * (group % 4) & 63u);
#if FORMAT == Q4_K
    uint4 level = field(READ(uint4, 16 + 16 * u), 4 * run, 4);
#else
    uint4 fifth = field(READ(uint4, 16 + 16 * (u % 2)), group, 1);
    uint4 level = field(READ(uint4, 48 + 16 * u), 4 * run, 4) | fifth << 4;
#endif
    return scale.x * widen(level, 0) - scale.y;
#else
    // Which 16 of the block's values these are, and where their two-bit fields lie.
    uint group = column_of(u, run) / 16;
    uint pairs_at = 32 * (u / 4) + 16 * (u % 2), shift = u % 4 / 2 * 2 + 4 * run;
#if FORMAT == Q2_K
    uint scales = PIECE(0, 16)[group];
    float16 level = widen(field(READ(uint4, 16 + pairs_at), shift, 2), 0);
    return HALF(80, 4, 0) * (float)(scales & 15) * level - HALF(80, 4, 1) * (float)(scales >> 4);
#elif FORMAT == Q3_K
    uint low = PIECE(96, 8)[group % 8] >> 4 * (group / 8) & 15;
    uint high = PIECE(104, 4)[group % 4] >> 2 * (group / 4) & 3;
    uint4 third = field(READ(uint4, 16 * (u % 2)), group / 2, 1);
    float16 level = widen(field(READ(uint4, 32 + pairs_at), shift, 2) | third << 2, 4);
    return HALF(108, 2, 0) * ((float)(low | high << 4) - 32.0f) * level;
#elif FORMAT == Q6_K
    uint4 upper = field(READ(uint4, 128 + pairs_at), shift, 2);
    float16 level = widen(field(READ(uint4, 16 * u), 4 * run, 4) | upper << 4, 32);
    return HALF(208, 2, 0) * (float)as_char(PIECE(192, 16)[group]) * level;
#endif
#endif
}
#endif
