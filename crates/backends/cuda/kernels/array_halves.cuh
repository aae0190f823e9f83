// Products of F16 or BF16 arrays on the tensor cores.
#pragma once

#include "halves.cuh"

template <bool BRAIN, bool RIGHT_ROWS> DEVICE void multiply_halves(const Work& p) {
    u32 across = div_ceil(p.cols, 256), down = div_ceil(p.count, 128), pair = blockIdx.x / across / down, at[3];
    u32 first_row = blockIdx.x / across % down * 128, first_col = blockIdx.x % across * 256;
    u32 lane = lane_id(), warp = warp_id();
    p.locate(pair, at);
    Halves operands = {(const u16*)p.inputs[0] + at[0], (const u16*)p.inputs[1] + at[1],
                       p.strides[0], p.strides[RIGHT_ROWS ? 2 : 3], p.count, p.inner, p.cols};
    float sums[128] = {};
    multiply_tile<BRAIN, RIGHT_ROWS>(operands, first_row, first_col, sums, [](u8*) {});

    // Each warp's rows pass through shared memory, so that it stores whole lines.
    constexpr u32 ROW_BYTES = 512 + 16;
    u8* strip = dynamic_shared + warp * 16 * ROW_BYTES;
    __syncthreads();
    UNROLL for (u32 i = 0; i < 64; i++) {
        *(u32*)(strip + (lane / 4 + i % 2 * 8) * ROW_BYTES + i / 2 * 16 + lane % 4 * 4) =
            BRAIN ? pack_bf16(sums[2 * i], sums[2 * i + 1]) : pack(sums[2 * i], sums[2 * i + 1]);
    }
    __syncwarp();
    UNROLL for (u32 i = 0; i < 16; i++) {
        u32 row = first_row + 16 * warp + i, col = first_col + 8 * lane;
        if (row < p.count && col < p.cols)
            *(uint4*)((u16*)p.output + (pair * p.count + row) * p.cols + col) = ((const uint4*)(strip + i * ROW_BYTES))[lane];
    }
}

#define HALF_PRODUCT(NAME, BRAIN, RIGHT_ROWS) \
    KERNEL __launch_bounds__(HALVES_THREADS, 1) NAME(PARAMETERS Work p) { multiply_halves<BRAIN, RIGHT_ROWS>(p); }

HALF_PRODUCT(array_f16_rows, false, true)
HALF_PRODUCT(array_f16_columns, false, false)
HALF_PRODUCT(array_bf16_rows, true, true)
HALF_PRODUCT(array_bf16_columns, true, false)
