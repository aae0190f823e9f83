// The unpackers of MXFP4, NVFP4 and FP8. `minifloat` in the core crate has what they mean.
//
// A small float is an F16 with fewer bits, and so needs no table: with its sign at the top and the rest across the
// border of exponent and mantissa, it stands for a fixed power of two less, subnormal numbers included. The bits of a
// word are placed so that shifts and one mask bring them there.
//
// MXFP4's and FP8's scales reach far past F16's range. So each row has a power of two, as in BF16, and its scales are
// stored divided by that. The unit of NVFP4_SCALED is its row's scale.
#pragma once

#include "formats.cuh"

template <Format F>
    requires(is_minifloat(F))
struct Slab<F> {
    Plane<layout_of(F).low_bits> low;

    DEVICE void load(const u8* slab, u32 lane, Table) { low.load(slab, lane); }

    static constexpr float per_level(int) { return F == FP8 ? 0x1p8f : 0x1p14f; }

    template <bool> DEVICE void levels(int step, u32 (&a)[4]) const {
        UNROLL for (int duo = 0; duo < 2; duo++) {
            if constexpr (F == FP8) {
                // The odd row has the bits that the even one leaves: 14, and 6 to 0.
                u32 word = low.words[2 * step + duo];
                a[2 * duo] = word & 0xbf80bf80;
                a[2 * duo + 1] = blend(word << 1, word << 7, 0x80008000) & 0xbf80bf80;
            } else {
                // The even row has the upper bytes. The first duo has bits 7 and 3 to 1, and the second 0 and 6 to 4.
                u32 word = low.words[step], bytes = duo ? blend(word << 7, word >> 3, 0x80808080) : word;
                a[2 * duo] = bytes & 0x8e008e00, a[2 * duo + 1] = bytes << 8 & 0x8e008e00;
            }
        }
    }

    DEVICE void weights(int step, u32 even_factors, u32 odd_factors, u32 (&a)[4]) const {
        levels<true>(step, a);
        UNROLL for (int i = 0; i < 4; i++) a[i] = raise_and_scale(a[i], per_level(0), i % 2 ? odd_factors : even_factors);
    }
};

// A lane has a byte for each group, which is the exponent of an F32 or an unsigned E4M3. In FP8 two lanes share two F32.
template <Format F>
    requires(is_minifloat(F))
struct Scales<F> {
    static constexpr int GROUPS = layout_of(F).groups;
    static constexpr bool HAS_OFFSET = false;

    float scale[2][GROUPS], offset[2][GROUPS] = {};

    DEVICE Scales(const u8* header, u32 lane) {
        UNROLL for (int j = 0; j < 2 * GROUPS; j++) scale[j / GROUPS][j % GROUPS] = read(header, lane, j / GROUPS, j % GROUPS);
    }

    DEVICE static float read(const u8* header, u32 lane, int row, int i) {
        if constexpr (F == MXFP4) {
            return __uint_as_float(u32(u8(((const u32*)header)[lane] >> 8 * (2 * row + i))) << 23);
        } else {
            uint2 both = ((const uint2*)header)[F == FP8 ? lane / 2 : lane];
            u32 own = row ? both.y : both.x;
            return F == FP8 ? __uint_as_float(own) : __uint_as_float(u32(u8(own >> 8 * i)) << 20) * 0x1p120f;
        }
    }
};
