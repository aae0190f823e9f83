// The 8-bit cache: its layout, and how values become levels and levels F16.
//
// It is [page][kv head][keys, values][unit], with each unit a `Levels`. A piece of 16 bytes has 16 values of one
// position, the first eight in its even bytes and the others in its odd ones. So whether `load_matrices` transposes
// pieces or not, a word's even bytes and its odd bytes are each a pair that the tensor cores take as it stands.
#pragma once

#include "heads.cuh"

// A level is stored with LEVEL_ZERO added.
constexpr int TOP_LEVEL = 127, LEVEL_ZERO = 128;

// The values in a word's even bytes and in its odd ones. A byte under 0x64 is the F16 number 1024 + byte.
DEVICE uint2 widen_levels(u32 word, u32 scales) {
    constexpr u32 HIGH_BYTES = 0x64006400, CENTRE = HIGH_BYTES + 0x10001 * LEVEL_ZERO;
    return {centre_and_multiply(masked_or(word, 0x00ff00ff, HIGH_BYTES), CENTRE, scales),
            centre_and_multiply(__byte_perm(word, HIGH_BYTES, 0x5351), CENTRE, scales)};
}

// One head's keys or values at ROWS positions.
template <int D, u32 ROWS = UNIT> struct Levels {
    uint4 pieces[D / 16][ROWS];
    u16 scales[D / 32][ROWS];

    // By a warp, whose lanes have one value of each group.
    DEVICE void store(u32 row, const float (&values)[D / 32]) {
        u32 lane = lane_id();
        UNROLL for (int j = 0; j < D / 32; j++) {
            // As bits, NaN is the largest magnitude, so it is not lost.
            float largest = __uint_as_float(largest_in_warp(__float_as_uint(fabsf(values[j]))));
            u32 scale = pack(largest * (1.0f / TOP_LEVEL), 0);
            float level = fminf(fmaxf(__fdividef(values[j], unpack(scale).x), -TOP_LEVEL), TOP_LEVEL);
            ((u8*)&pieces[2 * j + lane / 16][row])[lane % 8 * 2 + lane / 8 % 2] = __float2int_rn(level) + LEVEL_ZERO;
            if (lane == 0) scales[j][row] = scale;
        }
    }

    // By a warp.
    DEVICE void put(u32 row, const Levels<D, 1>& one) {
        if (lane_id() < D / 16) pieces[lane_id()][row] = one.pieces[lane_id()][0];
        if (lane_id() < D / 32) scales[lane_id()][row] = one.scales[lane_id()][0];
    }
};

// The 16-bit words that a key takes in the cache.
template <int D, bool QUANTIZED> constexpr int KEY_WIDTH = QUANTIZED ? sizeof(Levels<D>) / (2 * UNIT) : D;

// Brings ROWS keys or values into shared memory as F16, where `place(row, n)` has a row's eight values number n.
// A warp copies levels into its own rows and widens them there, which takes no more room and no barrier. Its copies
// land in runs of 32 pieces that start GAP pieces apart, because copies that scatter are much slower.
template <int D, u32 ROWS, u32 THREADS, u32 GAP> struct Widening {
    static constexpr u32 WARP_ROWS = 32 * ROWS / THREADS;
    static constexpr u32 PIECES = ROWS * D / 16 / THREADS, PER_SCALE = PIECES % 2 ? 1 : 2;
    u32 scales[PIECES / PER_SCALE];

    DEVICE static u32 warp_row() { return threadIdx.x / 32 * WARP_ROWS; }
    DEVICE static u32 own_row() { return warp_row() + threadIdx.x % WARP_ROWS; }
    DEVICE static u32 own_piece(u32 i) { return lane_id() / WARP_ROWS * PIECES + i; }

    // Rows outside `lowest` to `end` may hold anything, so their scales are zero.
    template <class Place> DEVICE void fetch(const u16* first_row, u32 first, u32 lowest, u32 end, Place place) {
        const Levels<D>& unit = ((const Levels<D>*)first_row)[own_row() / UNIT];
        u32 row = own_row() % UNIT;
        bool seen = first + own_row() - lowest < end - lowest;
        UNROLL for (u32 i = 0; i < PIECES; i++) {
            copy_16(place(warp_row(), 0) + lane_id() + i * GAP, &unit.pieces[own_piece(i)][row]);
            if (i % PER_SCALE == 0) scales[i / PER_SCALE] = seen ? unit.scales[own_piece(i) / 2][row] : 0;
        }
    }

    // The thread must have waited for its copies.
    template <class Place> DEVICE void finish(Place place) const {
        uint4 held[PIECES];
        UNROLL for (u32 i = 0; i < PIECES; i++) held[i] = place(warp_row(), 0)[lane_id() + i * GAP];
        __syncwarp();
        UNROLL for (u32 i = 0; i < PIECES; i++) {
            uint4 *low = place(own_row(), 2 * own_piece(i)), *high = place(own_row(), 2 * own_piece(i) + 1);
            uint4 levels = held[i];
            u32 both = __byte_perm(scales[i / PER_SCALE], 0, 0x1010);
            uint2 x = widen_levels(levels.x, both), y = widen_levels(levels.y, both);
            uint2 z = widen_levels(levels.z, both), w = widen_levels(levels.w, both);
            *low = {x.x, y.x, z.x, w.x}, *high = {x.y, y.y, z.y, w.y};
        }
    }
};
