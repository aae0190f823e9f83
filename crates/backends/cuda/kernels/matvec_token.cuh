// The one token that matvec multiplies by.
#pragma once

#include "product.cuh"

constexpr u32 MATVEC_THREADS = 512;

// The warps that share some lines, and this warp's place among them.
struct Team {
    u32 warp, warps;
};

DEVICE u32 padded_slabs(u32 cols) { return div_ceil(cols, CHUNK_SLABS * SLAB_COLS) * CHUNK_SLABS; }

// The token in shared memory, padded to whole chunks: its values in the order of the right operand, the sum of each
// step, and a power of two for each slab. The values are F16. For a format that `takes_bytes` they are whole numbers of
// 15 bits, whose upper and lower bytes are two columns of that operand.
struct Token {
    u8* halves;
    float *sums, *scales, *squares;

    DEVICE static u32 bytes(u32 slabs) { return (128 + 16 + 4) * slabs + MATVEC_THREADS / 8; }

    DEVICE Token(u8*& free, u32 slabs) {
        halves = free;
        sums = (float*)(halves + 128 * slabs);
        scales = sums + 4 * slabs;
        squares = scales + slabs;
        free += bytes(slabs);
    }

    // Scales and stores a step's columns from 4t on, and returns their sum.
    template <Format F> DEVICE float put(u32 step, u32 t, float4 x, Range range) {
        x = {x.x * range.to_half, x.y * range.to_half, x.z * range.to_half, x.w * range.to_half};
        if constexpr (takes_bytes(F)) {
            // The low bits of the mantissa then hold half of the value, rounded, and the 128 makes the lower byte a
            // signed one.
            auto whole = [](float value) { return __float_as_uint(0.5f * value + (0x1.8p23f + 128)); };
            u32 first = __byte_perm(whole(x.x), whole(F == IQ3_S ? x.z : x.y), 0x5140);
            u32 second = __byte_perm(whole(F == IQ3_S ? x.y : x.z), whole(x.w), 0x5140);
            u32* own = (u32*)(halves + step / 4 * 128 + 16 * t) + step % 4;
            own[0] = __byte_perm(first, second, 0x7632), own[16] = __byte_perm(first, second, 0x5410) ^ 0x80808080;
            return 4 * ((x.x + x.y) + (x.z + x.w));
        } else {
            uint2 four = {pack(x.x, x.y), pack(x.z, x.w)};
            *(uint2*)(halves + step / 2 * 64 + 16 * t + step % 2 * 8) = four;
            return (unpack(four.x).x + unpack(four.x).y) + (unpack(four.y).x + unpack(four.y).y);
        }
    }

    // Whole numbers count in twos, and their formats' levels in eighths. They have no NaN, so the scale shows one that
    // is in the slab's `sum`.
    template <Format F> DEVICE static float scale(Range range, float sum) {
        return takes_bytes(F) ? range.from_half * (Slab<F>::per_level(0) * 0x1p-23f) + 0 * sum : range.from_half;
    }

    // The whole warp calls it, though steps from `end` on are not stored.
    template <Format F> DEVICE void store(u32 step, u32 end, const float (&x)[16], Range range) {
        float sum = 0;
        if (step < end) {
            UNROLL for (int t = 0; t < 4; t++)
                sum += put<F>(step, t, {x[4 * t], x[4 * t + 1], x[4 * t + 2], x[4 * t + 3]}, range);
            sums[step] = sum;
        }
        if (takes_bytes(F)) sum = over_lanes<Sum, 1, 4>(sum);
        if (step < end && step % 4 == 0) scales[step / 4] = scale<F>(range, sum);
    }

    // The whole team calls it. A thread loads AT_ONCE steps before it uses the first.
    template <Format F, int AT_ONCE> DEVICE void stage(const Source& source, u32 slabs, Team team) {
        float own_squares = 0;
        u32 stride = 32 * team.warps;
        for (u32 first = 32 * team.warp; first < 4 * slabs; first += AT_ONCE * stride) {
            float x[AT_ONCE][16];
            UNROLL for (int i = 0; i < AT_ONCE; i++) source.load(first + i * stride + lane_id(), x[i]);
            UNROLL for (int i = 0; i < AT_ONCE && first + i * stride < 4 * slabs; i++) {
                u32 step = first + i * stride + lane_id();
                Inputs inputs(source, step, x[i]);
                Range range(over_lanes<Most, 1, 4>(inputs.largest));
                own_squares += inputs.squares;
                store<F>(step, 4 * slabs, inputs.x, range);
            }
        }
        if (source.gain) own_squares = over_lanes<Sum>(own_squares);
        if (lane_id() == 0) squares[team.warp] = own_squares;
    }

    // Stages the columns from 4 × `index` on. A whole warp calls it, with neighbouring columns. So short a way ends sooner
    // than `stage`, if there are threads enough.
    template <Format F> DEVICE void store_four(u32 index, float4 x) {
        Range range(over_lanes<Most, 1, 16>(fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w)))));
        u32 step = index / 4;
        float sum = over_lanes<Sum, 1, 4>(put<F>(step, index % 4, x, range));
        if (index % 4 == 0) sums[step] = sum;
        if (takes_bytes(F)) sum = over_lanes<Sum, 4, 16>(sum);
        if (index % 16 == 0) scales[step / 4] = scale<F>(range, sum);
    }
};
