// The unpackers of IQ1, IQ2 and IQ3, whose weights are points of a grid with signs. `lattice` in the core crate has
// what they mean. Here levels count in eighths, so a scale is the block's unit times an odd number.
//
// In IQ3 a point is the four columns that a lane holds of one row. A lane's three words have a byte of each of its eight
// indices, and their signs; its tail has the indices' ninth bits. An entry of the table is four magnitudes.
//
// In the others a point has eight columns, which two lanes share. So in each step a lane looks up one point, of row
// `lane % 2`, and trades half of it with its neighbour. Its words and its tail are one string of bits: four indices,
// and then the signs. An entry of the table is eight nibbles, each of which picks a level with `permute`.
//
// Either way a weight takes about two instructions, and each lookup reads one word of shared memory.
#pragma once

#include "formats.cuh"

struct Points {
    int len, index_bits;
    int sign_bits;  // That a lane has for each step.
    int scale_bits;
};

constexpr Points points_of(Format format) {
    switch (format) {
    case IQ3_S: return {4, 9, 8, 4};
    case IQ3_XXS: return {4, 8, 8, 4};
    case IQ2_S: return {8, 10, 8, 4};
    case IQ2_XS: return {8, 9, 7, 4};
    case IQ2_XXS: return {8, 8, 7, 4};
    case IQ1_S: return {8, 11, 0, 4};  // A group's one sign is the top bit of its scale.
    case IQ1_M: return {8, 11, 1, 3};
    default: return {};
    }
}

// Levels that `permute` picks are stored with this added.
constexpr int LEVEL_BIAS = 64;

DEVICE uint2 unbiased(uint2 levels) {
    auto four = [](u32 bytes) { return (bytes | 0x80808080) - LEVEL_BIAS * 0x01010101 ^ 0x80808080; };
    return {four(levels.x), four(levels.y)};
}

// Whether matvec gives the tensor cores its levels as bytes, which saves up to a quarter of its instructions. IQ3_XXS's
// magnitudes are too dear to negate.
constexpr bool takes_bytes(Format format) { return is_lattice(format) && format != IQ3_XXS; }

struct __align__(16) Grid {
    u32 entries[2048];
    uint2 levels;
};

// `store_grid` fills a format's before any matrix has that format.
__device__ Grid GRIDS[IQ1_M + 1 - IQ3_S];

// IQ3 looks up twice as many points as the others, and Hopper has the least shared memory bandwidth for its bus. So
// its matvec has copies of each entry side by side: one in each lane's own bank, or in IQ3_S one for two lanes.
constexpr u32 matvec_copies(Format format) {
    return HOPPER && points_of(format).len == 4 ? 8192 >> points_of(format).index_bits : 1;
}

constexpr u32 table_bytes(Format format) { return is_lattice(format) ? 4 << points_of(format).index_bits : 0; }

template <Format F> DEVICE Table global_table() {
    if constexpr (is_lattice(F)) return {(const u8*)GRIDS[F - IQ3_S].entries, 0, 4, GRIDS[F - IQ3_S].levels};
    else return {};
}

// The block copies the table to shared memory, and may use it after a barrier. Its last 128 threads do that, so that
// the first can go on.
template <Format F, u32 COPIES = 1> DEVICE Table shared_table(u8* to) {
    constexpr u32 THREADS = 128, POINTS = table_bytes(F) / 4;
    Table from = global_table<F>();
    u32 own = blockDim.x - 1 - threadIdx.x;
    if (COPIES == 1 && own < min(THREADS, POINTS / 4)) {
        uint4 fours[div_ceil(POINTS, 4 * THREADS)];
        UNROLL for (u32 i = 0; i < POINTS / 4; i += THREADS) fours[i / THREADS] = ((const uint4*)from.entries)[i + own];
        UNROLL for (u32 i = 0; i < POINTS / 4; i += THREADS) ((uint4*)to)[i + own] = fours[i / THREADS];
    }
    if constexpr (COPIES > 1) {
        u32 entries[POINTS / THREADS];
        UNROLL for (u32 i = 0; i < POINTS && own < THREADS; i += THREADS)
            entries[i / THREADS] = ((const u32*)from.entries)[i + own];
        UNROLL for (u32 i = 0; i < POINTS && own < THREADS; i += THREADS) {
            u32 entry = entries[i / THREADS];
            // Neighbouring threads start in different banks.
            UNROLL for (u32 j = 0; j < COPIES / 4; j++)
                ((uint4*)to)[(i + own) * COPIES / 4 + (j + own * COPIES / 32) % (COPIES / 4)] = {entry, entry, entry, entry};
        }
    }
    return {to, 4 * (lane_id() % COPIES), 4 * COPIES, from.levels};
}

// A lane's share of a plane that has BITS bits for each lane, end to end. The bits above those mean nothing.
template <int BITS> DEVICE u32 narrow_bits(const u8* plane, u32 lane) {
    const u32* words = (const u32*)plane;
    if constexpr (BITS == 0) return 0;
    else if constexpr (BITS == 8) return plane[lane];
    else if constexpr (BITS == 16) return ((const u16*)plane)[lane];
    else if constexpr (BITS == 32) return words[lane];
    else return __funnelshift_r(words[BITS * lane / 32], words[(BITS * lane + BITS - 1) / 32], BITS * lane);
}

template <Format F>
    requires(is_lattice(F))
struct Slab<F> {
    static constexpr Layout L = layout_of(F);
    static constexpr Points P = points_of(F);
    static constexpr int WORDS = L.low_bits + L.high_bits;

    u32 words[WORDS + 2] = {};
    Table table;

    DEVICE void load(const u8* slab, u32 lane, Table given) {
        Plane<L.low_bits> low;
        low.load(slab, lane);
        UNROLL for (int i = 0; i < L.low_bits; i++) words[i] = low.words[i];
        if (L.high_bits) words[L.low_bits] = ((const u32*)(slab + 128 * L.low_bits))[lane];
        words[WORDS] = narrow_bits<L.tail_bits>(slab + 128 * WORDS, lane);
        table = given;
    }

    // Eighths come as subnormal numbers. IQ3's scales make up for the 64 times that a factor in F16 cannot.
    static constexpr float per_level(int) { return P.len == 4 ? 0x1p15f : 0x1p21f; }

    // The lane's bits from `first` on.
    DEVICE u32 bits(int first) const {
        if (first < 0) return words[0] << -first;
        return __funnelshift_r(words[first / 32], words[first / 32 + 1], first % 32);
    }

    // A point of IQ3, as the magnitudes of columns 0, 2, 1 and 3. Each one's sign is the top bit of its neighbour's
    // byte in `signs`.
    DEVICE u32 signs(int point) const { return words[2] << point; }

    DEVICE u32 magnitudes(int point) const {
        int byte = 8 * (point % 4);
        u32 at = __dp4a(words[point / 4], table.stride << byte, table.own);
        if constexpr (P.index_bits == 9) {
            u32 ninths = (words[WORDS] >> point / 4 * 4 & 15) * 0x10204080 & 0x80808080;
            at = __dp4a(ninths, 2 * table.stride << byte, at);
        }
        return *(const u32*)(table.entries + at);
    }

    // The lane's point of a step, with each sign in the third bit of its nibble.
    DEVICE u32 selectors(int step) const {
        u32 entry = *(const u32*)(table.entries + (bits(step * P.index_bits - 2) & (4 << P.index_bits) - 4));
        u32 signs = bits(4 * P.index_bits);
        if constexpr (P.sign_bits == 0) return entry;
        if constexpr (P.sign_bits == 1) return entry + (signs >> step & 1) * 0x44444444;
        // Seven signs are stored as their running parities, whose differences give all eight.
        if constexpr (P.sign_bits == 7) signs = (signs & 0x0fffffff) ^ signs << 4;
        return masked_or(step == 3 ? signs >> 1 : signs << (2 - step), 0x44444444, entry);
    }

    // The levels of the lane's four columns in each row: IQ3_S's in the order of its magnitudes, and the others' as the
    // table has them. The whole warp calls it.
    DEVICE uint2 bytes(int step) const {
        if constexpr (P.len == 4) {
            // Eight times an odd number is negated by flipping its upper four bits.
            auto point = [&](int at) { return magnitudes(at) ^ (neighbours_signs(signs(at)) & 0xf0f0f0f0); };
            return {point(2 * step), point(2 * step + 1)};
        } else {
            u32 own = selectors(step), other = __shfl_xor_sync(ALL_LANES, own, 1);
            auto pick = [&](u32 half) { return permute(table.levels.x, table.levels.y, permute(own, other, half)); };
            return {pick(threadIdx.x % 2 ? 0x76 : 0x10), pick(threadIdx.x % 2 ? 0x32 : 0x54)};
        }
    }

    // The whole warp calls it. With the exponent, which is that of 128, a level's last bit is an eighth.
    template <bool WITH_EXPONENT> DEVICE void levels(int step, u32 (&a)[4]) const {
        if constexpr (P.len == 4) {
            UNROLL for (int row = 0; row < 2; row++) {
                u32 bytes = masked_or(signs(2 * step + row), 0x80808080, magnitudes(2 * step + row));
                a[row] = bytes & 0x807f807f, a[2 + row] = __byte_perm(bytes, 0, 0x2301) & 0x807f807f;
            }
        } else {
            u32 base = WITH_EXPONENT ? 0x58 : 0;
            auto [even, odd] = bytes(step);
            a[0] = __byte_perm(even, base, 0x4140), a[2] = __byte_perm(even, base, 0x4342);
            a[1] = __byte_perm(odd, base, 0x4140), a[3] = __byte_perm(odd, base, 0x4342);
        }
    }

    DEVICE void weights(int step, u32 even_factors, u32 odd_factors, u32 (&a)[4]) const {
        levels<true>(step, a);
        UNROLL for (int i = 0; i < 4; i++) {
            u32 factors = i % 2 ? odd_factors : even_factors;
            a[i] = P.len == 4 ? raise_and_scale(a[i], per_level(0), factors)
                              : centre_and_scale(a[i], (0x5800 + LEVEL_BIAS) * 0x10001, factors);
        }
    }
};

// A header has the units of each two rows, and then each lane's scales.
template <Format F>
    requires(is_lattice(F))
struct Scales<F> {
    static constexpr int GROUPS = layout_of(F).groups, BITS = points_of(F).scale_bits;
    static constexpr bool HAS_OFFSET = F == IQ1_S;

    float scale[2][GROUPS], offset[2][GROUPS];

    DEVICE Scales(const u8* header, u32 lane) {
        float2 units = unpack(((const u32*)header)[lane / 4]);
        u32 numbers = narrow_bits<2 * GROUPS * BITS>(header + 32, lane);
        UNROLL for (int j = 0; j < 2 * GROUPS; j++) {
            int row = j / GROUPS, i = j % GROUPS, shift = 19 - j * BITS;
            float unit = (row ? units.y : units.x) * (points_of(F).len == 4 ? 64 : 1);
            // A number goes into the mantissa of 33, where it counts twice, since converting integers is slow.
            u32 moved = shift >= 0 ? numbers << shift : numbers >> -shift, mask = (1 << (BITS - HAS_OFFSET)) - 1;
            scale[row][i] = __uint_as_float(masked_or(moved, mask << 19, 0x42040000)) * unit - 32 * unit;
            offset[row][i] = HAS_OFFSET && numbers >> j * BITS & 8 ? scale[row][i] / 4 : 0;
        }
    }
};
