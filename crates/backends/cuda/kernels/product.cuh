// What the two kinds of matrix product share.
#pragma once

#include "activations.cuh"
#include "formats.cuh"
#include "reduce.cuh"

struct Part {
    const u8* tiles;
    const float *row_scales, *bias;
    float* output;
    Format format;
    u32 rows, tile_bytes, first_block;

    DEVICE u32 tile_count() const { return div_ceil(rows, TILE_ROWS); }
};

// A part's scale and bias for one row.
struct Finish {
    float scale, bias;

    DEVICE Finish(const Part& part, u32 row) {
        scale = part.row_scales && row < part.rows ? part.row_scales[row] : 1;
        bias = part.bias && row < part.rows ? part.bias[row] : 0;
    }

    DEVICE float of(float sum, float token_scale) const { return sum * scale * token_scale + bias; }
};

// Up to three matrices times one input. With an activation, the first two are a gate and its partner.
struct Product {
    Part parts[3];
    const float *input, *gain, *residual;  // With a gain, the input gets an RMS norm.
    u8* halves;                            // matmul: the input as `prepare_tokens` leaves it.
    float* token_scales;
    float* partial_sums;
    u32* counters;
    u32 cols, tokens, padded_tokens;
    Activation activation;
    float epsilon;
    u32 block_tiles, depth;  // matvec: tiles for each block, and chunks that each warp has under way.
    u32 split_slabs;         // matmul: slabs for each block.

    DEVICE const Part& part_of(u32 block) const {
        return parts[(block >= parts[1].first_block) + (block >= parts[2].first_block)];
    }

    DEVICE float norm_factor(float squares) const { return gain ? rsqrtf(squares / cols + epsilon) : 1; }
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

// The 16 inputs of one step, times the gain.
struct Inputs {
    float x[16], squares = 0, largest = 0;

    DEVICE Inputs(const Product& p, u32 token, u32 step) {
        load_16(p.input + u64(token) * p.cols, 16 * step, p.cols, x);
        if (p.gain) {
            float gain[16];
            load_16(p.gain, 16 * step, p.cols, gain);
            UNROLL for (int i = 0; i < 16; i++) squares += x[i] * x[i], x[i] *= gain[i];
        }
        UNROLL for (int i = 0; i < 16; i++) largest = fmaxf(largest, fabsf(x[i]));
    }

    DEVICE u32 pair(int first, Range range) const {
        return pack(x[first] * range.to_half, x[first + 1] * range.to_half);
    }
};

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
