// F16 operands in shared memory, and products of a warpgroup with them on any card.
//
// A panel is 64 rows of 64 values, whose 16-byte pieces are swizzled by the row. Wider rows go on in the next panel.
#pragma once

#include "base.cuh"

constexpr u32 PANEL_ROWS = 64, PANEL_BYTES = 128 * PANEL_ROWS, GROUP_THREADS = 128;

DEVICE u32 panel_offset(u32 row, u32 piece) { return piece / 8 * PANEL_BYTES + 128 * row + 16 * (piece % 8 ^ row % 8); }

// Starts filling panels from rows that are `stride` values apart. A piece is zeros unless `exists(row, piece)`, and is
// left as it was if it lies past COLS.
template <u32 PANELS, u32 THREADS, u32 COLS = 64 * PANELS, class Exists>
DEVICE void fetch_panels(u8* panels, const u16* rows, u32 stride, Exists exists) {
    u32 own_row = threadIdx.x % THREADS / 8, own_piece = threadIdx.x % 8;
    panels += panel_offset(own_row, own_piece), rows += own_row * stride + 8 * own_piece;
    UNROLL for (u32 row = 0; row < PANEL_ROWS; row += THREADS / 8) {
        UNROLL for (u32 i = 0; i < PANELS; i++) {
            if (64 * (i + 1) > COLS && 64 * i + 8 * own_piece >= COLS) continue;
            copy_16(panels + i * PANEL_BYTES + 128 * row, rows + row * stride + 64 * i,
                    exists(own_row + row, own_piece + 8 * i));
        }
    }
}

// The 16 × 16 values at a place that counts in sixteens, as `mma` takes its left operand.
DEVICE uint4 load_square(const u8* panels, u32 row, u32 col) {
    return load_matrices(panels + panel_offset(16 * row + lane_id() % 16, 2 * col + lane_id() / 16));
}

// The same as two right operands, x and y and then z and w, whose inner index is the row.
DEVICE uint4 load_square_transposed(const u8* panels, u32 row, u32 col) {
    return load_matrices_transposed(panels + panel_offset(16 * row + lane_id() % 16, 2 * col + lane_id() / 16));
}

#if HOPPER
// Adds `a` times the transpose of the panels' columns from 16 × `step`.
DEVICE void multiply_by_rows(float (&c)[32], const u32 (&a)[4], const u8* panels, u32 step) {
    group_product(c, a, describe_rows(panels) + step / 4 * (PANEL_BYTES / 16) + step % 4 * 2);
}

// Adds `a` times the rows from 16 × `step` of up to two panels.
template <int SUMS> DEVICE void multiply_by_columns(float (&c)[SUMS], const u32 (&a)[4], const u8* panels, u32 step) {
    group_product_transposed(c, a, describe_panels(panels) + 128 * step);
}

template <class T, int COUNT> DEVICE void pin_all(T (&values)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; i++) pin(values[i]);
}
#else
DEVICE void multiply_by_rows(float (&c)[32], const u32 (&a)[4], const u8* panels, u32 step) {
    UNROLL for (u32 n = 0; n < 4; n++) {
        uint4 b = load_square(panels, n, step);
        mma(c + 8 * n, a, b.x, b.z), mma(c + 8 * n + 4, a, b.y, b.w);
    }
}

DEVICE void multiply_by_columns(float (&c)[64], const u32 (&a)[4], const u8* panels, u32 step) {
    UNROLL for (u32 n = 0; n < 8; n++) {
        uint4 b = load_square_transposed(panels, step, n);
        mma(c + 8 * n, a, b.x, b.y), mma(c + 8 * n + 4, a, b.z, b.w);
    }
}

template <class T> DEVICE void pin_all(T&) {}

#ifndef EMULATED
// These products are done when they return.
DEVICE void publish_copies() {}
DEVICE void open_products() {}
DEVICE void commit_products() {}
DEVICE void await_products() {}
DEVICE void await_earlier_products() {}
#endif
#endif

// Rounds a product's sums to be the left operands of the next.
template <int STEPS> DEVICE void pack_sums(u32 (&a)[STEPS][4], const float (&c)[8 * STEPS]) {
    UNROLL for (int step = 0; step < STEPS; step++) {
        UNROLL for (int i = 0; i < 4; i++) a[step][i] = pack(c[8 * step + 2 * i], c[8 * step + 2 * i + 1]);
        pin_all(a[step]);
    }
}
