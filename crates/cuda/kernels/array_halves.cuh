// Products of F16 or BF16 arrays on the tensor cores, read where they lie.
//
// A block makes 128 × 256 of a result, 16 rows for each warp. Both operands go to shared memory as rows of 128
// bytes, swizzled in pieces of 16: 64 inner values of a left row or a right column if those lie together, or else
// 64 columns of a right row. All sides and strides that cross such a piece are multiples of 8.
#pragma once

template <bool BRAIN, bool RIGHT_ROWS> DEVICE void multiply_halves(const Work& p) {
    constexpr u32 STAGES = HOPPER ? 4 : 2, AHEAD = STAGES / 2, LEFT_BYTES = 128 * 128, STAGE_BYTES = 3 * LEFT_BYTES;
    u32 across = div_ceil(p.cols, 256), down = div_ceil(p.count, 128), pair = blockIdx.x / across / down, at[3];
    u32 first_row = blockIdx.x / across % down * 128, first_col = blockIdx.x % across * 256;
    u32 steps = div_ceil(p.inner, 64), lane = lane_id(), warp = warp_id();
    p.locate(pair, at);

    // A thread copies the same piece of every 32nd row.
    u32 line = threadIdx.x / 8, piece = 8 * (threadIdx.x % 8);
    u8* own = dynamic_shared + line * 128 + 16 * (threadIdx.x % 8 ^ line % 8);
    const u16 *left = (const u16*)p.inputs[0], *right = (const u16*)p.inputs[1];
    auto fetch = [&](u32 step) {
        u8* to = own + step % STAGES * STAGE_BYTES;
        u32 k = 64 * step;
        UNROLL for (u32 i = 0; i < 4; i++) {
            u32 row = first_row + line + 32 * i;
            bool inside = row < p.count && k + piece < p.inner;
            copy_16(to + 4096 * i, left + (inside ? at[0] + row * p.strides[0] + k + piece : 0), inside);
        }
        UNROLL for (u32 i = 0; i < 8; i++) {
            u32 col = first_col + (RIGHT_ROWS ? i / 2 * 64 + piece : line + 32 * i);
            u32 inner = k + (RIGHT_ROWS ? line + i % 2 * 32 : piece);
            u32 place = RIGHT_ROWS ? inner * p.strides[2] + col : col * p.strides[3] + inner;
            bool inside = col < p.cols && inner < p.inner;
            copy_16(to + LEFT_BYTES + 4096 * i, right + (inside ? at[1] + place : 0), inside);
        }
    };
    ROLLED for (u32 step = 0; step < AHEAD; step++) fetch(step), commit_copies();

    float sums[128] = {};
    ROLLED for (u32 step = 0; step < steps; step++) {
        const u8 *rows = dynamic_shared + step % STAGES * STAGE_BYTES, *columns = rows + LEFT_BYTES;
        await_copies<AHEAD - 1>();
#if HOPPER
        publish_copies();
        __syncthreads();
        open_products();
        UNROLL for (int k = 0; k < 4; k++) {
            shared_product<BRAIN, RIGHT_ROWS>(sums, describe_rows(rows + warp / 4 * 8192) + 2 * k,
                                              RIGHT_ROWS ? describe_panels(columns) + 128 * k
                                                         : describe_rows(columns) + 2 * k);
        }
        commit_products();
        // Both warpgroups finished with that stage before the barrier.
        if (step + AHEAD < steps) fetch(step + AHEAD);
        commit_copies();
        await_earlier_products();
#else
        __syncthreads();
        if (step + AHEAD < steps) fetch(step + AHEAD);
        commit_copies();
        auto swizzled = [&](const u8* tile, u32 row, u32 piece) { return tile + 128 * row + 16 * (piece ^ lane % 8); };
        UNROLL for (u32 k = 0; k < 4; k++) {
            uint4 four = load_matrices(swizzled(rows, 16 * warp + lane % 16, 2 * k + lane / 16));
            u32 a[4] = {four.x, four.y, four.z, four.w};
            UNROLL for (u32 n = 0; n < 32; n += 2) {
                uint4 b = RIGHT_ROWS
                    ? load_matrices_transposed(swizzled(columns, n / 8 * 64 + 16 * k + lane % 16, n % 8 + lane / 16))
                    : load_matrices(swizzled(columns, 8 * (n + lane / 16) + lane % 8, 2 * k + lane / 8 % 2));
                BRAIN ? mma_bf16(sums + 4 * n, a, b.x, b.y) : mma(sums + 4 * n, a, b.x, b.y);
                BRAIN ? mma_bf16(sums + 4 * n + 4, a, b.z, b.w) : mma(sums + 4 * n + 4, a, b.z, b.w);
            }
        }
#endif
    }
#if HOPPER
    await_products();
    UNROLL for (int i = 0; i < 128; i++) pin(sums[i]);
#endif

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
    KERNEL __launch_bounds__(ARRAY_THREADS, 1) NAME(PARAMETERS Work p) { multiply_halves<BRAIN, RIGHT_ROWS>(p); }

HALF_PRODUCT(array_f16_rows, false, true)
HALF_PRODUCT(array_f16_columns, false, false)
HALF_PRODUCT(array_bf16_rows, true, true)
HALF_PRODUCT(array_bf16_columns, true, false)
