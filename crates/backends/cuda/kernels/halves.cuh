// A tile of a product of F16 or BF16 matrices on the tensor cores, read where they lie.
//
// A block makes 128 × 256 of a result, 16 rows for each warp. Both operands go to shared memory as rows of 128
// bytes, swizzled in pieces of 16: 64 inner values of a left row or a right column if those lie together, or else
// 64 columns of a right row. All sides and strides that cross such a piece are multiples of 8.
#pragma once

#include "base.cuh"

constexpr u32 HALVES_THREADS = 256;

struct Halves {
    const u16 *left, *right;
    u32 left_stride, right_stride, rows, inner, cols;
    const u16* remainders;  // If given, it lies like `left` and is added to it.
};

// Adds to `sums`, four for each 8 columns as `mma` has them. `start` runs while the first operands are on their
// way, and may use the 48 KiB of shared memory that it is given.
template <bool BRAIN, bool RIGHT_ROWS, class Start>
DEVICE void multiply_tile(const Halves& p, u32 first_row, u32 first_col, float (&sums)[128], Start start) {
    constexpr u32 STAGES = HOPPER ? 4 : 2, AHEAD = STAGES / 2, LEFT_BYTES = 128 * 128, STAGE_BYTES = 3 * LEFT_BYTES;
    u32 along = div_ceil(p.inner, 64), steps = p.remainders ? 2 * along : along, warp = warp_id();

    // A thread copies the same piece of every 32nd row.
    u32 line = threadIdx.x / 8, piece = 8 * (threadIdx.x % 8);
    u8* own = dynamic_shared + line * 128 + 16 * (threadIdx.x % 8 ^ line % 8);
    auto fetch = [&](u32 step) {
        u8* to = own + step % STAGES * STAGE_BYTES;
        u32 k = 64 * (step < along || !p.remainders ? step : step - along);
        const u16* left = step < along || !p.remainders ? p.left : p.remainders;
        UNROLL for (u32 i = 0; i < 4; i++) {
            u32 row = first_row + line + 32 * i;
            bool inside = row < p.rows && k + piece < p.inner;
            copy_16(to + 4096 * i, left + (inside ? row * p.left_stride + k + piece : 0), inside);
        }
        UNROLL for (u32 i = 0; i < 8; i++) {
            u32 col = first_col + (RIGHT_ROWS ? i / 2 * 64 + piece : line + 32 * i);
            u32 inner = k + (RIGHT_ROWS ? line + i % 2 * 32 : piece);
            u32 place = RIGHT_ROWS ? inner * p.right_stride + col : col * p.right_stride + inner;
            bool inside = col < p.cols && inner < p.inner;
            copy_16(to + LEFT_BYTES + 4096 * i, p.right + (inside ? place : 0), inside);
        }
    };
    ROLLED for (u32 step = 0; step < AHEAD; step++) fetch(step), commit_copies();
    start(dynamic_shared + (STAGES - 1) * STAGE_BYTES);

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
        u32 lane = lane_id();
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
}
