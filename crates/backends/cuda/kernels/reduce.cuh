// Sums and maxima over lanes, blocks and grids. Each gives the same result on every run.
#pragma once

#include "base.cuh"

struct Sum {
    DEVICE static float of(float a, float b) { return a + b; }
};

struct Most {
    DEVICE static float of(float a, float b) { return fmaxf(a, b); }
    DEVICE static u64 of(u64 a, u64 b) { return a > b ? a : b; }
};

// Over the lanes whose ids differ only in the bits from FIRST up to, but without, END.
template <class Op, int FIRST = 1, int END = 32, class T> DEVICE T over_lanes(T value) {
    UNROLL for (int bit = FIRST; bit < END; bit *= 2) value = Op::of(value, __shfl_xor_sync(ALL_LANES, value, bit));
    return value;
}

// `neutral` must change no result.
template <class Op, class T> DEVICE T over_block(T value, T neutral = 0) {
    __shared__ T of_warp[32];
    value = over_lanes<Op>(value);
    __syncthreads();
    if (lane_id() == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return over_lanes<Op>(lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : neutral);
}

// The sum of `value` over the threads before this one. A barrier must come between two calls.
template <u32 THREADS, class T> DEVICE T sum_before(T value, T& total) {
    __shared__ T of_warp[THREADS / 32];
    T within = value;
    UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
        T earlier = __shfl_up_sync(ALL_LANES, within, distance);
        if (lane_id() >= distance) within += earlier;
    }
    if (lane_id() == 31) of_warp[threadIdx.x / 32] = within;
    __syncthreads();
    total = 0;
    UNROLL for (u32 warp = 0; warp < THREADS / 32; warp++) {
        if (warp < threadIdx.x / 32) within += of_warp[warp];
        total += of_warp[warp];
    }
    return within - value;
}

// Whether this block is the last of `blocks` to arrive, and so can read what all have written.
// Leaves the counter at zero.
DEVICE bool arrives_last(u32* counter, u32 blocks) {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(counter, blocks - 1) == blocks - 1;
        __threadfence();
    }
    return __syncthreads_or(last);
}

// Floats as whole numbers in the same order, with the two zeros as one.
DEVICE u32 rank_of(float value) {
    u32 bits = __float_as_uint(__fadd_rn(value, 0));
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float value_of(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

// The power of two that brings `largest` just under 2^15, where F16 has the most room, and its inverse.
struct Range {
    float to_half, from_half;

    DEVICE Range(float largest) {
        u32 exponent = min(max(__float_as_uint(largest) >> 23 & 255, 40u), 254u);
        to_half = __uint_as_float((268 - exponent) << 23);
        from_half = __uint_as_float((exponent - 14) << 23);
    }
};
