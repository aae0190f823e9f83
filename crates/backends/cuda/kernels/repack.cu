// From rows as files hold them to the layout of formats.cuh. A warp makes one chunk of one tile.

#include "formats.cuh"
#include "reduce.cuh"

struct Repack {
    const u8* rows;
    u8* tiles;
    float* row_scales;  // For F32 and BF16.
    u8* remainders;     // For F32: tiles of 16-bit counts.
    Format format;
    u32 row_count, cols, row_bytes, tile_bytes, block_bytes;
};

// Field `i` of `bits` bits, where each run of `run` bytes holds its lowest fields first.
DEVICE u32 field(const u8* bytes, u32 run, u32 bits, u32 i) {
    u32 per_byte = 8 / bits;
    return bytes[i / (run * per_byte) * run + i % run] >> (i / run % per_byte * bits) & ((1 << bits) - 1);
}

DEVICE u32 half_at(const u8* block, u32 at) { return *(const u16*)(block + at); }

DEVICE u32 block_length(Format format) { return format >= Q2_K && format != IQ4_NL ? 256 : 32; }

// The block with this weight, or nothing past the matrix's edge.
DEVICE const u8* block_of(const Repack& p, u32 row, u32 col) {
    if (row >= p.row_count || col >= p.cols) return nullptr;
    return p.rows + u64(row) * p.row_bytes + col / block_length(p.format) * p.block_bytes;
}

DEVICE u32 stored_level(Format format, const u8* b, u32 i) {
    switch (format) {
    case Q8_0: return b[2 + i] ^ 128;
    case Q4_1: return field(b + 4, 16, 4, i);
    case Q5_0: return field(b + 6, 16, 4, i) | field(b + 2, 1, 1, i) << 4;
    case Q5_1: return field(b + 8, 16, 4, i) | field(b + 4, 1, 1, i) << 4;
    case Q2_K: return field(b + 16, 32, 2, i);
    case Q3_K: return field(b + 32, 32, 2, i) | field(b, 32, 1, i) << 2;
    case Q4_K: return field(b + 16, 32, 4, i);
    case Q5_K: return field(b + 48, 32, 4, i) | field(b + 16, 32, 1, i) << 4;
    case Q6_K: return field(b, 64, 4, i) | field(b + 128, 32, 2, i) << 4;
    case IQ4_XS: return field(b + 8, 16, 4, i);
    default: return field(b + 2, 16, 4, i);
    }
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
    if (layout_of(p.format).low_bits < 16)
        return stored_level(p.format, block_of(p, row, col), col % block_length(p.format));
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
            if (format == Q4_K || format == Q5_K) {
                const u8* s = b + 4;
                units[odd] = half_at(b, 0) | half_at(b, 2) << 16;
                first[0] |= (j < 4 ? s[j] & 63 : (s[j + 4] & 15) | s[j - 4] >> 6 << 4) << 8 * (2 * odd + i);
                first[1] |= (j < 4 ? s[j + 4] & 63 : s[j + 4] >> 4 | s[j] >> 6 << 4) << 8 * (2 * odd + i);
            } else if (format == Q2_K) {
                units[odd] = half_at(b, 80) | half_at(b, 82) << 16;
                first[odd] |= b[j] << 8 * i;
            } else if (format == Q3_K) {
                units[odd] = half_at(b, 108);
                first[odd] |= (field(b + 96, 8, 4, j) | field(b + 104, 4, 2, j) << 4) << 8 * i;
            } else if (format == Q6_K) {
                units[odd] = half_at(b, 208);
                first[odd] |= b[192 + j] << 8 * i;
            } else if (format == IQ4_XS) {
                units[odd] = half_at(b, 0);
                first[0] |= (field(b + 4, 1, 4, j) | field(b + 2, 1, 2, j) << 4) << 8 * (2 * odd + i);
            } else {
                first[odd] |= half_at(b, 0) << 16 * i;
                second[odd] |= half_at(b, 2) << 16 * i;
            }
        }
    }
    uint2 numbers = {first[0], first[1]};
    if (block_length(format) == 32) {
        ((uint2*)header)[lane] = numbers;
        if (format == Q4_1 || format == Q5_1) ((uint2*)header)[32 + lane] = {second[0], second[1]};
        return;
    }
    bool has_offsets = format == Q2_K || format == Q4_K || format == Q5_K;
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
