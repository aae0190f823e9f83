// How matrices lie on the device, and one unpacker for each format.
//
// A matrix is cut into tiles of 16 rows, a tile into chunks of 256 columns, and a chunk into a header
// with its scales and four slabs of 64 columns (fewer in a tile's last chunk). Slabs are in the order of
// the tensor cores' left operand, so that a lane reads its share with 16-byte loads and never trades it:
// lane 4g + t holds rows 2g and 2g + 1, and columns 4t to 4t + 3 of each of a slab's four steps of 16.
//
// A weight is scale × (level - centre) - offset. Levels are stored in one or two planes of bits, placed
// so that a mask turns them into a pair of F16 values. Lane 4g + t of the header has the scales of slab t.
// All float formats are stored as F16, with a power of two for each row where the source has more range.
// lattices.cuh and minifloats.cuh have the unpackers of their formats, which keep to the same tiles.
#pragma once

#include "base.cuh"

enum Format : u32 {
    HALF, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, F32, BF16,
    Q2_0, MXFP4, NVFP4, FP8, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_S, IQ1_M
};

// The formats from Q2_0 on have kernels of their own, so that they cost the basic ones no registers.
enum Formats { BASIC = 1, EXTENDED = 2, EVERY_FORMAT = BASIC | EXTENDED };

constexpr bool is_minifloat(Format format) { return format >= MXFP4 && format <= FP8; }
constexpr bool is_lattice(Format format) { return format >= IQ3_S; }

constexpr u32 TILE_ROWS = 16, SLAB_COLS = 64, CHUNK_SLABS = 4;

struct Layout {
    int low_bits, high_bits;
    int header_bytes;
    int centre;
    int groups;         // Scales in a row of a slab.
    int tail_bits = 0;  // What a lane has of a slab beyond whole words.

    constexpr int slab_bytes() const { return 128 * (low_bits + high_bits) + 4 * tail_bits; }
    constexpr int chunk_bytes() const { return header_bytes + CHUNK_SLABS * slab_bytes(); }
};

constexpr Layout layout_of(Format format) {
    switch (format) {
    case Q8_0: return {8, 0, 256, 128, 2};
    case Q4_0: return {4, 0, 256, 8, 2};
    case Q4_1: return {4, 0, 512, 0, 2};
    case Q5_0: return {4, 1, 256, 16, 2};
    case Q5_1: return {4, 1, 512, 0, 2};
    case Q2_K: return {2, 0, 320, 0, 4};
    case Q3_K: return {2, 1, 224, 4, 4};
    case Q4_K: return {4, 0, 256, 0, 2};
    case Q5_K: return {4, 1, 256, 0, 2};
    case Q6_K: return {4, 2, 288, 32, 4};
    case IQ4_NL: return {4, 0, 256, 128, 2};
    case IQ4_XS: return {4, 0, 160, 128, 2};
    case Q2_0: return {2, 0, 128, 1, 2};
    case MXFP4: return {4, 0, 128, 0, 2};
    case NVFP4: return {4, 0, 256, 0, 4};
    case FP8: return {8, 0, 128, 0, 2};
    case IQ3_S: return {2, 1, 96, 0, 2, 8};
    case IQ3_XXS: return {2, 1, 96, 0, 2};
    case IQ2_S: return {2, 0, 160, 8, 4, 8};
    case IQ2_XS: return {2, 0, 160, 8, 4};
    case IQ2_XXS: return {1, 0, 96, 8, 2, 28};
    case IQ1_S: return {1, 0, 96, 8, 2, 12};
    case IQ1_M: return {1, 0, 128, 8, 4, 16};
    default: return {16, 0, 0, 0, 1};
    }
}

template <Format F> struct Is {
    static constexpr Format FORMAT = F;
};

template <Format... FORMATS, class Work> DEVICE bool for_one_of(Format format, Work work) {
    u32 bit = opaque(1u << format);
    return (((bit & 1u << FORMATS) && (work(Is<FORMATS>()), true)) || ...);
}

// Calls `work` with the format as a type. It tests bits, because of comparisons the compiler makes a table of jumps,
// which comes from memory while a short kernel waits. Each test that fails jumps to code that must be fetched, so
// common formats have few.
template <Formats SET, class Work> DEVICE void for_format(Format format, Work work) {
    auto is_from = [&](Format first) { return opaque(format) >= first; };
    if constexpr (SET != EXTENDED) {
        if (SET == BASIC || !is_from(Q2_0)) {
            for_one_of<Q4_K, Q6_K, HALF, Q8_0, Q5_K, Q4_0, IQ4_XS, Q3_K, Q5_0, Q2_K, IQ4_NL, Q4_1, Q5_1>(format, work);
            return;
        }
    }
    if constexpr (SET != BASIC) {
        if (!is_from(IQ3_S)) for_one_of<MXFP4, NVFP4, FP8, Q2_0>(format, work);
        else if (!is_from(IQ2_S)) for_one_of<IQ3_S, IQ3_XXS>(format, work);
        else if (!is_from(IQ1_S)) for_one_of<IQ2_S, IQ2_XS, IQ2_XXS>(format, work);
        else for_one_of<IQ1_M, IQ1_S>(format, work);
    }
}

// A lane has `bits` words of a plane, and reads up to four at once.
constexpr int word_offset(int bits, int lane, int word) {
    int run = bits < 4 ? bits : 4;
    return 4 * ((word / run * 32 + lane) * run + word % run);
}

// Where, in a lane's words, the first of two neighbouring columns of its even row lies. `duo` counts such
// pairs through the slab. The second column is 16 bits higher, and the odd row `odd_row_shift` bits.
struct Place {
    int word, bit;
};

constexpr Place place_of(int bits, int duo) {
    if (bits >= 8) return {duo * bits / 8, 0};
    int in_word = duo % (8 / bits), in_nibble = 4 / bits;
    return {duo / (8 / bits), in_word % in_nibble * bits + in_word / in_nibble * 8};
}

constexpr int odd_row_shift(int bits) { return bits < 8 ? 4 : bits == 8 ? 8 : 32; }

template <int BITS> struct Plane {
    u32 words[BITS ? BITS : 1];

    DEVICE void load(const u8* plane, u32 lane) {
        if constexpr (BITS == 1) words[0] = *(const u32*)(plane + word_offset(1, lane, 0));
        if constexpr (BITS == 2) {
            uint2 two = *(const uint2*)(plane + word_offset(2, lane, 0));
            words[0] = two.x, words[1] = two.y;
        }
        UNROLL for (int i = 0; i + 4 <= BITS; i += 4) {
            uint4 four = *(const uint4*)(plane + word_offset(BITS, lane, i));
            words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
        }
    }

    // Adds a duo's bits to `rest`: from bit `to` for the even row, and four higher for the odd one.
    DEVICE u32 add_to(u32 rest, int duo, int row, int to) const {
        Place place = place_of(BITS, duo);
        u32 moved = place.bit >= to ? words[place.word] >> (place.bit - to) : words[place.word] << (to - place.bit);
        return masked_or(moved, ((1 << BITS) - 1) * 0x10001 << (to + 4 * row), rest);
    }
};

// Four IQ4 indices to their levels plus 128, a byte each.
DEVICE u32 iq4_levels(u32 indices) {
    u32 lower = __byte_perm(0x3f2d1801, 0x766a5d4f, indices & 0x7777);
    u32 upper = __byte_perm(0xa6998d81, 0xf1d9c5b5, indices & 0x7777);
    return __byte_perm(lower, upper, 0x3210 | (indices & 0x8888) >> 1);
}

// Where a lattice's points are looked up. A lane's entry for a point is `own + stride × index` bytes into the entries.
struct Table {
    const u8* entries;
    u32 own, stride;
    uint2 levels;
};

// A lane's share of a slab.
template <Format F> struct Slab {
    static_assert(F <= Q2_0, "this format's header is not included");
    static constexpr Layout L = layout_of(F);
    static constexpr bool LOOKED_UP = F == IQ4_NL || F == IQ4_XS, BYTES = LOOKED_UP || F == Q8_0;

    Plane<L.low_bits> low;
    Plane<L.high_bits> high;

    DEVICE void load(const u8* slab, u32 lane, Table = {}) {
        low.load(slab, lane);
        high.load(slab + 128 * L.low_bits, lane);
    }

    // Levels come as subnormal numbers; this many of them make one.
    static constexpr float per_level(int row) { return F == HALF ? 1 : row && !BYTES ? 0x1p20f : 0x1p24f; }

    // The F16 exponent under which a level's last bit is worth one: that of 1024, or of 64.
    static constexpr u32 exponent(int row) { return row && !BYTES ? 0x54005400 : 0x64006400; }

    // One step's levels as a left operand: subnormal, or with `exponent` added.
    template <bool WITH_EXPONENT> DEVICE void levels(int step, u32 (&a)[4]) const {
        UNROLL for (int i = 0; i < 4; i++) {
            int duo = 2 * step + i / 2, row = i % 2;
            u32 base = WITH_EXPONENT ? exponent(row) : 0;
            if constexpr (F == HALF) {
                a[i] = low.words[4 * step + i];
            } else if constexpr (LOOKED_UP) {
                u32 first = iq4_levels(low.words[step]), second = iq4_levels(low.words[step] >> 16);
                a[i] = masked_or(__byte_perm(first, second, 0x4400 + 0x1111 * i), 0x00ff00ff, base);
            } else if constexpr (BYTES) {
                a[i] = __byte_perm(low.words[duo], base, row ? 0x5351 : 0x5250);
            } else {
                a[i] = low.add_to(base, duo, row, 0);
                if constexpr (L.high_bits > 0) a[i] = high.add_to(a[i], duo, row, L.low_bits);
            }
        }
    }

    // One step's weights, given each row's scale and negated offset as a pair of F16.
    DEVICE void weights(int step, u32 even_factors, u32 odd_factors, u32 (&a)[4]) const {
        levels<true>(step, a);
        UNROLL for (int i = 0; i < 4 && F != HALF; i++) {
            u32 centre = exponent(i % 2) + L.centre * (i % 2 && !BYTES ? 0x100010 : 0x10001);
            a[i] = centre_and_scale(a[i], centre, i % 2 ? odd_factors : even_factors);
        }
    }
};

// Eight six-bit numbers as two words of bytes. The first four have a byte each, whose top bits complete
// the nibbles of the others.
DEVICE uint2 six_bit_numbers(const u8* packed, u32 lane) {
    u32 bytes = ((const u32*)packed)[lane], nibbles = ((const u16*)(packed + 128))[lane];
    return {bytes & 0x3f3f3f3f, (bytes >> 2 & 0x30303030) | ((nibbles | nibbles << 12) & 0x0f0f0f0f)};
}

DEVICE float byte_of(u32 word, int index) { return u8(word >> 8 * index); }

// The scales and offsets of two rows of one slab.
template <Format F> struct Scales {
    static constexpr int GROUPS = layout_of(F).groups;
    static constexpr bool HAS_OFFSET = F == Q4_1 || F == Q5_1 || F == Q2_K || F == Q4_K || F == Q5_K;

    float scale[2][GROUPS], offset[2][GROUPS];

    DEVICE Scales(const u8* header, u32 lane) {
        UNROLL for (int row = 0; row < 2; row++) {
            UNROLL for (int i = 0; i < GROUPS; i++) {
                float2 both = read(header, lane, row, i);
                scale[row][i] = both.x, offset[row][i] = both.y;
            }
        }
    }

    DEVICE static float2 read(const u8* header, u32 lane, int row, int i) {
        auto half_of = [](u32 pair, int index) { return index ? unpack(pair).y : unpack(pair).x; };
        auto of_row = [row](uint2 words) { return row ? words.y : words.x; };
        if constexpr (F == HALF) {
            return {1, 0};
        } else if constexpr (F == Q4_K || F == Q5_K) {
            float2 units = unpack(of_row(((const uint2*)header)[lane / 4]));
            uint2 numbers = six_bit_numbers(header + 64, lane);
            return {units.x * byte_of(numbers.x, 2 * row + i), units.y * byte_of(numbers.y, 2 * row + i)};
        } else if constexpr (F == Q2_0) {
            return {half_of(((const u32*)header)[lane], row), 0};
        } else if constexpr (F == Q2_K) {
            float2 units = unpack(of_row(((const uint2*)header)[lane / 4]));
            u32 bytes = of_row(((const uint2*)(header + 64))[lane]);
            return {units.x * byte_of(bytes & 0x0f0f0f0f, i), units.y * byte_of(bytes >> 4 & 0x0f0f0f0f, i)};
        } else if constexpr (F == Q3_K || F == Q6_K || F == IQ4_XS) {
            float unit = half_of(((const u32*)header)[lane / 4], row);
            if (F == Q3_K) return {unit * (byte_of(of_row(six_bit_numbers(header + 32, lane)), i) - 32), 0};
            if (F == Q6_K) return {unit * (signed char)(of_row(((const uint2*)(header + 32))[lane]) >> 8 * i), 0};
            return {unit * (byte_of(((const u32*)(header + 32))[lane], 2 * row + i) - 32), 0};
        } else {
            const uint2* halves = (const uint2*)header;
            return {half_of(of_row(halves[lane]), i), HAS_OFFSET ? -half_of(of_row(halves[32 + lane]), i) : 0};
        }
    }
};

template <Format F> DEVICE u32 slab_offset(u32 slab) {
    constexpr Layout L = layout_of(F);
    return (slab / CHUNK_SLABS + 1) * L.header_bytes + slab * L.slab_bytes();
}

// An F32 weight keeps what its F16 leaves out as a count of these, for exact embeddings and products.
DEVICE float remainder_unit(u16 half) { return __uint_as_float((max(half >> 10 & 31, 1) + 88) << 23); }
