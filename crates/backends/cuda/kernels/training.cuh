// The matrices of fine-tuning: F32, or F16 with a power of two for each row, which gives gradients the range
// that they need. F16 may come with a second plane for what its rounding left out, which only products and
// attention read. Widths are multiples of 8, and a thread takes that many values at a time.
#pragma once

#include "reduce.cuh"

struct Eight {
    float at[8];

    DEVICE static Eight of(const float* from) {
        float4 a = ((const float4*)from)[0], b = ((const float4*)from)[1];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }

    DEVICE static Eight of(uint4 halves) {
        float2 a = unpack(halves.x), b = unpack(halves.y), c = unpack(halves.z), d = unpack(halves.w);
        return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
    }

    // `value(i)` for each place.
    template <class Value> DEVICE static Eight each(Value value) {
        Eight made;
        UNROLL for (int i = 0; i < 8; i++) made.at[i] = value(i);
        return made;
    }

    template <class Op> DEVICE float folded() const {
        float result = at[0];
        UNROLL for (int i = 1; i < 8; i++) result = Op::of(result, at[i]);
        return result;
    }

    DEVICE uint4 halves() const {
        return {pack(at[0], at[1]), pack(at[2], at[3]), pack(at[4], at[5]), pack(at[6], at[7])};
    }

    DEVICE float operator[](int i) const { return at[i]; }
};

// Calls `work` with the first of each eight columns that are this thread's.
template <class Work> DEVICE void for_columns(u32 width, Work work) {
    for (u32 col = 8 * threadIdx.x; col < width; col += 8 * blockDim.x) work(col);
}

struct Matrix {
    void* values;
    float* scales;  // None for F32.
    u16* remainders;
    u32 rows, cols;

    DEVICE float one(u32 row, u32 col) const {
        u32 at = row * cols + col;
        return scales ? unpack(((const u16*)values)[at]).x * scales[row] : ((const float*)values)[at];
    }

    DEVICE Eight load(u32 row, u32 col) const {
        if (!scales) return Eight::of((const float*)values + row * cols + col);
        Eight halves = Eight::of(*(const uint4*)((const u16*)values + row * cols + col));
        float scale = scales[row];
        return Eight::each([&](int i) { return halves[i] * scale; });
    }

    DEVICE void store_floats(u32 row, u32 col, const Eight& x) const {
        float4* to = (float4*)((float*)values + row * cols + col);
        to[0] = {x[0], x[1], x[2], x[3]}, to[1] = {x[4], x[5], x[6], x[7]};
    }

    // The whole block writes a row, which `make` gives by its columns. For F16 it is asked twice, but for each
    // thread's first eight.
    template <class Make> DEVICE void write(u32 row, Make make) const {
        Eight first = {};
        float largest = 0;
        for_columns(cols, [&](u32 col) {
            Eight x = make(col);
            if (!scales) store_floats(row, col, x);
            if (col == 8 * threadIdx.x) first = x;
            largest = fmaxf(largest, Eight::each([&](int i) { return fabsf(x[i]); }).template folded<Most>());
        });
        if (!scales) return;
        Range range(over_block<Most>(largest));
        if (threadIdx.x == 0) scales[row] = range.from_half;
        for_columns(cols, [&](u32 col) {
            Eight x = first;
            if (col != 8 * threadIdx.x) x = make(col);
            uint4 halves = Eight::each([&](int i) { return x[i] * range.to_half; }).halves();
            *(uint4*)((u16*)values + row * cols + col) = halves;
            auto rest = [&](int i) { return x[i] * range.to_half - Eight::of(halves)[i]; };
            if (remainders) *(uint4*)(remainders + row * cols + col) = Eight::each(rest).halves();
        });
    }
};
