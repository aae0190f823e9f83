// What the two kinds of matrix product share.
#pragma once

#include "activations.cuh"
#include "lattices.cuh"
#include "minifloats.cuh"
#include "reduce.cuh"

constexpr u32 EXPERT_ROWS = 32, TOKEN_BYTES = 2 * SLAB_COLS;

struct Part {
    const u8 *tiles, *remainders;  // Only `matmul_exact` reads the remainders.
    const float *row_scales, *bias;
    float* output;
    Format format;
    u32 rows, tile_bytes, first_block;
    u32 piece_bytes, table_bytes;  // Only matvec reads these.

    DEVICE u32 tile_count() const { return div_ceil(rows, TILE_ROWS); }

    // Where an expert starts, if the matrix is a stack of experts that have `rows` each.
    DEVICE u32 expert_row(u32 expert) const { return expert * div_ceil(rows, EXPERT_ROWS) * EXPERT_ROWS; }
};

// A part's scale and bias for one row.
struct Finish {
    float scale, bias;

    DEVICE Finish(const Part& part, u32 expert_row, u32 row) {
        scale = part.row_scales && row < part.rows ? part.row_scales[expert_row + row] : 1;
        bias = part.bias && row < part.rows ? part.bias[row] : 0;
    }

    DEVICE float of(float sum, float token_scale) const { return sum * scale * token_scale + bias; }
};

DEVICE void load_16(const float* values, u32 first, u32 cols, float (&x)[16]) {
    if (cols % 16 == 0 && first < cols) {
        UNROLL for (int i = 0; i < 16; i += 4) {
            float4 four = *(const float4*)(values + first + i);
            x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
        }
    } else {
        UNROLL for (int i = 0; i < 16; i++) x[i] = first + i < cols ? values[first + i] : 0;
    }
}

// One token's row of a product's input.
struct Source {
    const float *values, *gain;
    u32 cols;

    DEVICE void load(u32 step, float (&x)[16]) const { load_16(values, 16 * step, cols, x); }
};

// Neighbouring tokens that one expert takes, or the shared one.
struct __align__(16) ExpertRun {
    u32 first, end, expert, is_shared;
};

// Up to four matrices times one input. With an activation, a gate is followed by its partner. For experts, the
// stack's matrices start at the first part, and the shared expert's at the third.
struct Product {
    Part parts[4];
    const float *input, *gain, *residual;  // With a gain, the input gets an RMS norm.
    u8* halves;                            // matmul: the input as `prepare_tokens` leaves it.
    u8* remainders;                        // If given, it gets what rounding left out of `halves`, and lies alike.
    float* token_scales;
    float* partial_sums;
    u32* counters;
    const ExpertRun* runs;  // matmul of experts: each has `run_blocks` blocks.
    u32 run_blocks, shared_cols;
    u32 cols, tokens, padded_tokens;
    Activation activation;
    float epsilon;
    u32 block_tiles, depth;  // matvec: tiles for each block, and chunks that each warp has under way.
    u32 split_slabs;         // matmul and a batch: slabs for each block.
    u32 ways, band_chunks;   // A batch: warps for each line, and a token's chunks that are staged at a time.
    u32 sums_at, gains_at, table_at;  // A batch: places in shared memory.
    u32 per_token;           // 2^16 / tokens, rounded up.

    DEVICE const Part& part_of(u32 block) const {
        auto reaches = [&](int part) { return block >= parts[part].first_block; };
        return parts[reaches(1) + reaches(2) + reaches(3)];
    }

    DEVICE Source source(u32 token) const { return {input + u64(token) * cols, gain, cols}; }

    DEVICE float norm_factor(float squares) const { return gain ? rsqrtf(squares / cols + epsilon) : 1; }
};

// The 16 inputs of one step, times the gain.
struct Inputs {
    float x[16], squares = 0, largest = 0;

    template <class S> DEVICE Inputs(const S& source, u32 step) { source.load(step, x), measure(source, step); }

    DEVICE Inputs(const Source& source, u32 step, const float (&loaded)[16]) {
        UNROLL for (int i = 0; i < 16; i++) x[i] = loaded[i];
        measure(source, step);
    }

    DEVICE void measure(const Source& source, u32 step) {
        if (source.gain) {
            float gain[16];
            load_16(source.gain, 16 * step, source.cols, gain);
            UNROLL for (int i = 0; i < 16; i++) squares += x[i] * x[i], x[i] *= gain[i];
        }
        UNROLL for (int i = 0; i < 16; i++) largest = fmaxf(largest, fabsf(x[i]));
    }

    DEVICE u32 pair(int first, Range range) const {
        return pack(x[first] * range.to_half, x[first + 1] * range.to_half);
    }

    DEVICE u32 remainder_pair(int first, Range range) const {
        float2 rounded = unpack(pair(first, range));
        return pack(x[first] * range.to_half - rounded.x, x[first + 1] * range.to_half - rounded.y);
    }

    // Writes them for matmul, which reads F16 as [slab][token][64]. The columns of a step are in the left operand's
    // order, and 16-byte pieces are swizzled by the token, so that a run of tokens is copied to shared memory as it is.
    DEVICE void store(const Product& p, u32 token, u32 step, Range range) const {
        auto write = [&](u8* plane, auto two) {
            uint4* row = (uint4*)(plane + (u64(step / 4) * p.padded_tokens + token) * TOKEN_BYTES);
            UNROLL for (int h = 0; h < 2; h++)
                row[(step % 4 * 2 + h) ^ token % 8] = {two(2 * h), two(4 + 2 * h), two(8 + 2 * h), two(12 + 2 * h)};
        };
        write(p.halves, [&](int first) { return pair(first, range); });
        if (p.remainders) write(p.remainders, [&](int first) { return remainder_pair(first, range); });
    }
};

// A block scales one token, and gives each step to `store`. Returns what its products must be multiplied by.
template <class S, class Store> DEVICE float prepare_token(const Product& p, const S& source, Store store) {
    u32 steps = 4 * div_ceil(source.cols, SLAB_COLS);
    Inputs inputs(source, threadIdx.x);
    float squares = inputs.squares, largest = inputs.largest;
    for (u32 step = threadIdx.x + blockDim.x; step < steps; step += blockDim.x) {
        Inputs more(source, step);
        squares += more.squares, largest = fmaxf(largest, more.largest);
    }
    Range range(over_block<Most>(largest));
    for (u32 step = threadIdx.x; step < steps; step += blockDim.x) {
        if (step != threadIdx.x) inputs = Inputs(source, step);
        store(inputs, step, range);
    }
    if (p.gain) squares = over_block<Sum>(squares);
    return range.from_half * p.norm_factor(squares);
}

// Starts moving BYTES of a tile to a place in shared memory that only this warp uses; `own_place` is this
// lane's first 16 bytes there. Cards without asynchronous copies read weights where they lie, so for them
// it only warms the cache.
template <int BYTES, bool READ_ONCE> DEVICE void fetch_weights(u8* own_place, const u8* from) {
    constexpr int EACH = HAS_ASYNC_COPY ? 16 : 32;
    from += lane_id() * EACH;
    UNROLL for (int at = 0; at < BYTES; at += 32 * EACH) {
        if (at + 32 * EACH > BYTES && at + int(lane_id()) * EACH >= BYTES) continue;
        if (!HAS_ASYNC_COPY) prefetch(from + at);
        else if (READ_ONCE) stream_16(own_place + at, from + at);
        else copy_16(own_place + at, from + at);
    }
}

// The same for any number of bytes that are read once, to the warp's `place`.
DEVICE void fetch_weights(u8* place, const u8* from, u32 bytes) {
    constexpr u32 EACH = HAS_ASYNC_COPY ? 16 : 32;
    ROLLED for (u32 at = EACH * lane_id(); at < bytes; at += 32 * EACH) {
        if (HAS_ASYNC_COPY) stream_16(place + at, from + at);
        else prefetch(from + at);
    }
}
