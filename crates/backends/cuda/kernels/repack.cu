// To the layout of formats.cuh, from rows as files hold them or from the host's panels (`panels` in the core crate).
//
// A warp makes one slab of one tile. A lane's four neighbouring columns are a word of either source, so it moves four
// levels at a time. Prefill repacks every weight that streams, so this must be far quicker than the bus.
#pragma once

#include "formats.cuh"
#include "reduce.cuh"

// Fields of `width` bits from byte `at` of a block, where each run of 2^`run_shift` bytes holds its lowest fields first.
// A width of 0 is no field.
struct Bits {
    u32 at, run_shift, width;

    DEVICE u32 bit(u32 i) const { return (i >> run_shift) * width; }
    DEVICE u32 byte(u32 i) const { return at + (bit(i) / 8 << run_shift) + (i & ((1 << run_shift) - 1)); }
};

// Where a block has its fields comes from the host, which has the one description of each format.
struct Repack {
    const u8* rows;
    u8* tiles;
    float* row_scales;  // For F32 and BF16.
    u8* remainders;     // For F32: tiles of 16-bit counts.
    Format format;
    u32 row_count, cols, row_bytes, tile_bytes, block_bytes, block_len, unit, offset_unit, group_cols;
    Bits low, high, scales_low, scales_high;
    // In panels: the bytes of a block, or of a row of floats, that are interleaved by twos, and where its words start.
    u32 in_panels, halves_start, halves_end, words_start;
};

// One row's block with some column, or a whole row of floats. It has no `start` past the matrix's edge.
struct Stored {
    const Repack& p;
    const u8* start = nullptr;
    u32 lane;

    DEVICE Stored(const Repack& p, u32 row, u32 col) : p(p), lane(p.in_panels ? row % TILE_ROWS : 0) {
        u32 before = p.block_len == 32 ? col / 32 * p.block_bytes : p.block_len ? col / 256 * p.block_bytes : 0;
        if (row >= p.row_count || col >= p.cols) return;
        start = p.rows + u64(row - lane) * p.row_bytes + (p.in_panels ? TILE_ROWS * before : before);
    }

    DEVICE const u8* place(u32 at) const {
        if (!p.in_panels) return start + at;
        bool is_half = at >= p.halves_start && at < p.halves_end;
        u32 within = is_half ? at % 2 : (at - p.words_start) % 4;
        return start + TILE_ROWS * (at - within) + lane * (is_half ? 2 : 4) + within;
    }

    DEVICE u32 byte(u32 at) const { return *place(at); }
    DEVICE u32 half(u32 at) const { return *(const u16*)place(at); }

    // A file's blocks are aligned only to two bytes.
    DEVICE u32 word(u32 at) const {
        if (p.in_panels) return *(const u32*)(start + TILE_ROWS * at + 4 * lane);
        return *(const u16*)(start + at) | u32(*(const u16*)(start + at + 2)) << 16;
    }

    DEVICE u32 field(Bits bits, u32 i) const {
        return bits.width ? byte(bits.byte(i)) >> bits.bit(i) % 8 & ((1 << bits.width) - 1) : 0;
    }

    // Four fields from a multiple of four, a byte each. Only a file's fifth bits come in runs of one byte.
    template <int WIDTH> DEVICE u32 four(Bits bits, u32 i) const {
        if (WIDTH == 1 && !bits.run_shift) return (byte(bits.byte(i)) >> i % 8 & 15) * 0x00204081 & 0x01010101;
        return word(bits.byte(i)) >> bits.bit(i) % 8 & ((1 << WIDTH) - 1) * 0x01010101u;
    }

    template <int LOW, int HIGH> DEVICE u32 four_levels(u32 i) const {
        // In panels, 32 levels of Q6_K are three runs of eight bytes, whose top bits make up the last eight.
        if (HIGH == 2 && p.in_panels) {
            u32 at = p.low.at + i / 32 * 24 + i % 8, levels = 0;
            if (i % 32 < 24) return word(at + i % 32 / 8 * 8) & 0x3f3f3f3f;
            UNROLL for (int run = 0; run < 3; run++) levels |= (word(at + 8 * run) >> 6 & 0x03030303) << 2 * run;
            return levels;
        }
        u32 levels = four<LOW>(p.low, i);
        if constexpr (HIGH > 0) levels |= four<HIGH>(p.high, i) << LOW;
        // Signed bytes are stored with a bias.
        return LOW == 8 ? levels ^ 0x80808080 : levels;
    }

    DEVICE float value(u32 col) const {
        if (p.format == F32) return *(const float*)place(4 * col);
        return p.format == BF16 ? __uint_as_float(half(2 * col) << 16) : unpack(half(2 * col)).x;
    }
};

// A lane's words of one plane, as they are gathered.
template <int BITS> struct PlaneWords {
    u32 words[BITS ? BITS : 1] = {};

    // `two` has the levels of a duo in its halves.
    DEVICE void add(int duo, int odd, u32 two) {
        if constexpr (BITS > 0) {
            Place place = place_of(BITS, duo);
            int bit = place.bit + odd * odd_row_shift(BITS);
            words[place.word + bit / 32] |= (two & ((1u << BITS) - 1) * 0x10001) << bit % 32;
        }
    }

    DEVICE void write(u8* plane) const {
        if constexpr (BITS == 1) *(u32*)(plane + word_offset(1, lane_id(), 0)) = words[0];
        if constexpr (BITS == 2) *(uint2*)(plane + word_offset(2, lane_id(), 0)) = {words[0], words[1]};
        UNROLL for (int i = 0; i + 4 <= BITS; i += 4) {
            *(uint4*)(plane + word_offset(BITS, lane_id(), i)) = {words[i], words[i + 1], words[i + 2], words[i + 3]};
        }
    }
};

template <int LOW, int HIGH> DEVICE void write_levels(const Repack& p, u8* slab, u32 row, u32 col) {
    PlaneWords<LOW> low;
    PlaneWords<HIGH> high;
    UNROLL for (int i = 0; i < 8; i++) {
        int step = i / 2, odd = i % 2;
        Stored block(p, row + odd, col + 16 * step);
        u32 four = block.start ? block.four_levels<LOW, HIGH>((col + 16 * step) & (p.block_len - 1)) : 0;
        UNROLL for (int duo = 0; duo < 2; duo++) {
            u32 two = __byte_perm(four, 0, duo ? 0x4342 : 0x4140);
            low.add(2 * step + duo, odd, two), high.add(2 * step + duo, odd, two >> LOW);
        }
    }
    low.write(slab), high.write(slab + 128 * LOW);
}

// Floats become F16, and F32's remainders lie alike from `remainders`.
DEVICE void write_floats(const Repack& p, u8* slab, u8* remainders, u32 row, u32 first_col) {
    ROLLED for (int step = 0; step < 4; step++) {
        u32 halves[4] = {}, rests[4] = {};
        UNROLL for (int i = 0; i < 8; i++) {
            u32 odd = i / 2 % 2, col = first_col + 16 * step + i / 4 * 2 + i % 2;
            Stored values(p, row + odd, col);
            if (!values.start) continue;
            float value = values.value(col) * (p.row_scales ? __frcp_rn(p.row_scales[row + odd]) : 1);
            u32 half = pack(value, 0);
            float rest = isfinite(value) ? (value - unpack(half).x) / remainder_unit(half) : 0;
            halves[i / 2] |= half << i % 2 * 16, rests[i / 2] |= u32(u16(__float2int_rn(rest))) << i % 2 * 16;
        }
        u32 at = word_offset(16, lane_id(), 4 * step);
        *(uint4*)(slab + at) = {halves[0], halves[1], halves[2], halves[3]};
        if (remainders) *(uint4*)(remainders + at) = {rests[0], rests[1], rests[2], rests[3]};
    }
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
    UNROLL for (u32 odd = 0; odd < 2; odd++) {
        UNROLL for (u32 i = 0; i < 4 && i < groups; i++) {
            Stored b(p, row + odd, col + i * p.group_cols);
            if (!b.start) continue;
            u32 j = lane % 4 * groups + i;
            u32 unit = b.half(p.unit), offset_unit = p.offset_unit ? b.half(p.offset_unit) : 0;
            units[odd] = unit | offset_unit << 16;
            if (p.block_len == 32) {
                first[odd] |= unit << 16 * i;
                second[odd] |= offset_unit << 16 * i;
            } else if (format == Q4_K || format == Q5_K) {
                u32 at = p.scales_low.at + j % 4, scale = b.byte(at), depth = b.byte(at + 4), rest = b.byte(at + 8);
                first[0] |= (j < 4 ? scale & 63 : (rest & 15) | scale >> 6 << 4) << 8 * (2 * odd + i);
                first[1] |= (j < 4 ? depth & 63 : rest >> 4 | depth >> 6 << 4) << 8 * (2 * odd + i);
            } else {
                u32 byte = odd * groups + i;
                u32 scale = b.field(p.scales_low, j) | b.field(p.scales_high, j) << p.scales_low.width;
                (byte < 4 ? first[0] : first[1]) |= scale << 8 * (byte % 4);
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
        float size = fabsf(Stored(p, blockIdx.x, col).value(col));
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
    u8* to = p.tiles + at;
    col += 4 * t;
    if (!p.block_len) write_floats(p, to, p.remainders ? p.remainders + at : nullptr, row, col);
    else if (l.low_bits == 8) write_levels<8, 0>(p, to, row, col);
    else if (l.low_bits == 2) l.high_bits ? write_levels<2, 1>(p, to, row, col) : write_levels<2, 0>(p, to, row, col);
    else if (l.high_bits == 2) write_levels<4, 2>(p, to, row, col);
    else l.high_bits ? write_levels<4, 1>(p, to, row, col) : write_levels<4, 0>(p, to, row, col);
}
