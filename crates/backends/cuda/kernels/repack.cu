// From rows as files hold them to the layout of formats.cuh. A warp makes one chunk of one tile.

#include "formats.cuh"
#include "reduce.cuh"

// Fields of `width` bits from byte `at` of a block, where each run of `run` bytes holds its lowest fields first.
// A width of 0 is no field.
struct Bits {
    u32 at, run, width;
};

// Where a block has its fields comes from the host, which has the one description of each format.
struct Repack {
    const u8* rows;
    u8* tiles;
    float* row_scales;  // For F32 and BF16.
    u8* remainders;     // For F32: tiles of 16-bit counts.
    Format format;
    u32 row_count, cols, row_bytes, tile_bytes, block_bytes, block_len, unit, offset_unit;
    Bits low, high, scales_low, scales_high;
};

DEVICE u32 field(const u8* block, Bits bits, u32 i) {
    if (!bits.width) return 0;
    u32 bit = i / bits.run * bits.width;
    return block[bits.at + bit / 8 * bits.run + (i & (bits.run - 1))] >> bit % 8 & ((1 << bits.width) - 1);
}

DEVICE u32 integer(const u8* block, Bits low, Bits high, u32 i) {
    return field(block, low, i) | field(block, high, i) << low.width;
}

DEVICE u32 half_at(const u8* block, u32 at) { return *(const u16*)(block + at); }

// The block with this weight, or nothing past the matrix's edge.
DEVICE const u8* block_of(const Repack& p, u32 row, u32 col) {
    if (row >= p.row_count || col >= p.cols) return nullptr;
    return p.rows + u64(row) * p.row_bytes + col / p.block_len * p.block_bytes;
}

DEVICE float float_at(const Repack& p, u32 row, u32 col) {
    const u8* values = p.rows + u64(row) * p.row_bytes;
    if (p.format == F32) return ((const float*)values)[col];
    u32 bits = ((const u16*)values)[col];
    return p.format == BF16 ? __uint_as_float(bits << 16) : unpack(bits).x;
}

// A float's F16 with its remainder above it, or a block's level.
DEVICE u32 level_at(const Repack& p, u32 row, u32 col) {
    if (row >= p.row_count || col >= p.cols) return 0;
    // Signed bytes are stored with a bias.
    if (p.block_len)
        return integer(block_of(p, row, col), p.low, p.high, col & (p.block_len - 1)) ^ (p.low.width == 8) << 7;
    float value = float_at(p, row, col) * (p.row_scales ? __frcp_rn(p.row_scales[row]) : 1);
    u32 half = pack(value, 0);
    float rest = isfinite(value) ? (value - unpack(half).x) / remainder_unit(half) : 0;
    return half | __float2int_rn(rest) << 16;
}

// Writes the lane's words of one plane: `bits` bits of each level, from bit `from`.
__device__ __noinline__ void write_plane(const Repack& p, u8* plane, int bits, int from, u32 row, u32 col) {
    u32 words[16] = {};
    for (int i = 0; i < 32; i++) {
        int duo = i / 4, odd = i / 2 % 2, second = i % 2;
        u32 level = level_at(p, row + odd, col + duo / 2 * 16 + duo % 2 * 2 + second);
        Place place = place_of(bits, duo);
        int bit = place.bit + odd * odd_row_shift(bits) + 16 * second;
        words[place.word + bit / 32] |= (level >> from & ((1 << bits) - 1)) << bit % 32;
    }
    for (int i = 0; i < bits; i++) *(u32*)(plane + word_offset(bits, lane_id(), i)) = words[i];
}

DEVICE void write_six_bit_numbers(u8* packed, uint2 numbers) {
    u32 nibbles = numbers.y & 0x0f0f0f0f;
    ((u32*)packed)[lane_id()] = numbers.x | (numbers.y & 0x30303030) << 2;
    ((u16*)(packed + 128))[lane_id()] = nibbles | nibbles >> 12;
}

// The reverse of `Scales::read`, for rows `row` and `row + 1` of the slab that starts at `col`.
DEVICE void write_header(const Repack& p, u8* header, u32 row, u32 col) {
    Format format = p.format;
    u32 lane = lane_id(), groups = layout_of(format).groups;
    u32 units[2] = {}, first[2] = {}, second[2] = {};
    for (u32 odd = 0; odd < 2; odd++) {
        for (u32 i = 0; i < groups; i++) {
            const u8* b = block_of(p, row + odd, col + i * SLAB_COLS / groups);
            if (!b) continue;
            u32 j = lane % 4 * groups + i;
            u32 unit = half_at(b, p.unit), offset_unit = p.offset_unit ? half_at(b, p.offset_unit) : 0;
            units[odd] = unit | offset_unit << 16;
            if (p.block_len == 32) {
                first[odd] |= unit << 16 * i;
                second[odd] |= offset_unit << 16 * i;
            } else if (format == Q4_K || format == Q5_K) {
                const u8* s = b + p.scales_low.at;
                first[0] |= (j < 4 ? s[j] & 63 : (s[j + 4] & 15) | s[j - 4] >> 6 << 4) << 8 * (2 * odd + i);
                first[1] |= (j < 4 ? s[j + 4] & 63 : s[j + 4] >> 4 | s[j] >> 6 << 4) << 8 * (2 * odd + i);
            } else {
                u32 byte = odd * groups + i;
                first[byte / 4] |= integer(b, p.scales_low, p.scales_high, j) << 8 * (byte % 4);
            }
        }
    }
    uint2 numbers = {first[0], first[1]};
    if (p.block_len == 32) {
        ((uint2*)header)[lane] = numbers;
        if (p.offset_unit) ((uint2*)header)[32 + lane] = {second[0], second[1]};
        return;
    }
    bool has_offsets = p.offset_unit;
    if (lane % 4 == 0 && has_offsets) ((uint2*)header)[lane / 4] = {units[0], units[1]};
    if (lane % 4 == 0 && !has_offsets) ((u32*)header)[lane / 4] = units[0] | units[1] << 16;
    header += has_offsets ? 64 : 32;
    if (format == IQ4_XS) ((u32*)header)[lane] = numbers.x;
    else if (format == Q2_K || format == Q6_K) ((uint2*)header)[lane] = numbers;
    else write_six_bit_numbers(header, numbers);
}

// A block for each row.
KERNEL measure_rows(PARAMETERS Repack p) {
    float largest = 0;
    for (u32 col = threadIdx.x; col < p.cols; col += blockDim.x) {
        float size = fabsf(float_at(p, blockIdx.x, col));
        if (isfinite(size)) largest = fmaxf(largest, size);
    }
    largest = over_block<Most>(largest);
    if (threadIdx.x == 0) p.row_scales[blockIdx.x] = Range(largest).from_half;
}

// A block for each chunk of each tile, and a warp for each slab.
KERNEL repack(PARAMETERS Repack p) {
    Layout l = layout_of(p.format);
    u32 chunks = div_ceil(p.cols, CHUNK_SLABS * SLAB_COLS), tile = blockIdx.x / chunks, chunk = blockIdx.x % chunks;
    u32 slab = threadIdx.x / 32, t = lane_id() % 4;
    u32 row = tile * TILE_ROWS + lane_id() / 4 * 2, col = (chunk * CHUNK_SLABS + slab) * SLAB_COLS;
    if (col >= p.cols) return;
    u64 at = u64(tile) * p.tile_bytes + chunk * l.chunk_bytes();
    if (slab == 0 && l.header_bytes) write_header(p, p.tiles + at, row, col + t * SLAB_COLS);
    at += l.header_bytes + slab * l.slab_bytes();
    write_plane(p, p.tiles + at, l.low_bits, 0, row, col + 4 * t);
    if (l.high_bits) write_plane(p, p.tiles + at + 128 * l.low_bits, l.high_bits, l.low_bits, row, col + 4 * t);
    if (p.remainders) write_plane(p, p.remainders + at, 16, 16, row, col + 4 * t);
}
