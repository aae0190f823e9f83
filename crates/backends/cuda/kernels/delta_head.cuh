// A value head of Gated DeltaNet, taken through single tokens.
//
// Its matrix lies in registers, two values by 16 keys in each thread. Only earlier steps have written the
// slot, so it loads while the projections still run. One multiprocessor would take a microsecond to move a matrix, so
// on Hopper a cluster of small blocks shares the head's values. They exchange only the sums for the norm.
#pragma once

#include "delta.cuh"

namespace delta {

constexpr u32 ROW_LANES = 8, OWN_FOURS = DIM / 4 / ROW_LANES;
constexpr u32 HEAD_THREADS = DIM / 2 * ROW_LANES, HEAD_BLOCKS = HOPPER ? 4 : 1;
constexpr u32 TOKEN_THREADS = HEAD_THREADS / HEAD_BLOCKS;

// One channel of the convolution. Making it reads nothing that a kernel of this step writes.
struct Channel {
    u32 index;
    bool exists;
    float seen[TAPS], taps[TAPS];

    DEVICE Channel(const DeltaNet& p, const Run& run, u32 position, Role role, u32 head, u32 i)
        : index(p.first_channel(role, head) + i), exists(i < p.width(role)) {
        UNROLL for (int back = 0; back < TAPS; back++) {
            taps[back] = exists && back < p.taps ? p.tap(back)[index] : 0;
            if (back > 0) seen[back] = exists && back <= position ? p.ring_row(run.read, position - back)[index] : 0;
        }
    }

    DEVICE float load(const DeltaNet& p, u32 row) const { return exists ? p.input[u64(row) * p.channels + index] : 0; }

    DEVICE void move_on() {
        UNROLL for (int back = TAPS - 1; back > 0; back--) seen[back] = seen[back - 1];
    }

    DEVICE float convolve(float input) {
        seen[0] = input;
        float sum = 0;
        UNROLL for (int back = TAPS - 1; back >= 0; back--) sum += taps[back] * seen[back];
        return activate(SILU, sum);
    }

    DEVICE void keep(const DeltaNet& p, const Run& run, u32 position) const {
        UNROLL for (int back = 0; back < TAPS - 1; back++) {
            if (exists && (back == 0 || run.write != run.read))
                p.ring_row(run.write, position - back)[index] = seen[back];
        }
    }
};

DEVICE float dot(float4 a, float4 b, float sum) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// For each of some rows, the sum of one value from each warp of a head, which is added up in the same order everywhere.
template <u32 ROWS> struct HeadSums {
    __align__(16) float of_warp[ROWS][HEAD_THREADS / 32];
    u64 barrier;

#if HOPPER
    DEVICE void open(u32 rows) { open_inbox(&barrier, rows * sizeof of_warp[0]); }

    DEVICE void give(u32 row, u32 warp, float value) {
        if (lane_id() < HEAD_BLOCKS) send_to_block(lane_id(), of_warp[row] + warp, value, &barrier);
    }

    DEVICE void await() { await_inbox(&barrier); }
#else
    DEVICE void open(u32) {}

    DEVICE void give(u32 row, u32 warp, float value) {
        if (lane_id() == 0) of_warp[row][warp] = value;
    }

    DEVICE void await() { __syncthreads(); }
#endif

    // The norm's factor, if these are the squares of a row's outputs.
    DEVICE float norm_factor(const DeltaNet& p, u32 row) const {
        const float* own = of_warp[row];
        float sum = 0;
        UNROLL for (u32 i = 0; i < HEAD_THREADS / 32; i += 4) sum += (own[i] + own[i + 1]) + (own[i + 2] + own[i + 3]);
        return rsqrtf(__fdividef(sum, p.value_dim) + p.epsilon);
    }
};

// A thread's part of the matrix of head `blockIdx.y`. Of its two values, one is its own to convolve and to write.
struct Matrix {
    u32 thread = blockIdx.x % HEAD_BLOCKS * TOKEN_THREADS + threadIdx.x;
    u32 first_value = thread / ROW_LANES * 2, odd = thread % 2;
    float4 entries[2][OWN_FOURS] = {}, keys[OWN_FOURS];
    float update;

    DEVICE float4* place(const DeltaNet& p, u32 slot, u32 i) const {
        return (float4*)(p.matrix(slot, blockIdx.y) + (first_value + i % 2) * DIM) + i / 2 * ROW_LANES + thread % ROW_LANES;
    }

    DEVICE Matrix(const DeltaNet& p, u32 slot) {
        if (slot == NO_STATE) return;
        UNROLL for (u32 i = 0; i < 2 * OWN_FOURS; i++) entries[i % 2][i / 2] = __ldcg(place(p, slot, i));
    }

    DEVICE void store(const DeltaNet& p, u32 slot) const {
        UNROLL for (u32 i = 0; i < 2 * OWN_FOURS; i++) __stcg(place(p, slot, i), entries[i % 2][i / 2]);
    }

    // A token's output is the old matrix times the query, plus the update's part, so all sums are made together.
    DEVICE float read(const DeltaNet& p, const float* query, const float* key, float value, float fade, float strength) {
        float recalled[2] = {}, outputs[2] = {}, key_squares = 0, query_squares = 0, score = 0;
        UNROLL for (u32 j = 0; j < OWN_FOURS; j++) {
            float4 four = ((const float4*)query)[ROW_LANES * j + thread % ROW_LANES];
            keys[j] = ((const float4*)key)[ROW_LANES * j + thread % ROW_LANES];
            key_squares = dot(keys[j], keys[j], key_squares), query_squares = dot(four, four, query_squares);
            score = dot(four, keys[j], score);
            UNROLL for (int r = 0; r < 2; r++)
                recalled[r] = dot(entries[r][j], keys[j], recalled[r]), outputs[r] = dot(entries[r][j], four, outputs[r]);
        }
        auto of_row = [](float sum) { return over_lanes<Sum, 1, ROW_LANES>(sum); };
        auto of_own_row = [&](const float (&sums)[2]) {
            float other = __shfl_xor_sync(ALL_LANES, odd ? sums[0] : sums[1], 1);
            return over_lanes<Sum, 2, ROW_LANES>((odd ? sums[1] : sums[0]) + other);
        };
        float key_factor = rsqrtf(of_row(key_squares) + LENGTH_EPSILON);
        float query_factor = rsqrtf((of_row(query_squares) + LENGTH_EPSILON) * p.key_dim);
        update = strength * key_factor * (value - fade * key_factor * of_own_row(recalled));
        return query_factor * (fade * of_own_row(outputs) + update * of_row(score));
    }

    // Adds the token that was last read.
    DEVICE void write(float fade) {
        UNROLL for (u32 r = 0; r < 2; r++) {
            float by = __shfl_sync(ALL_LANES, update, r, 2);
            UNROLL for (u32 j = 0; j < OWN_FOURS; j++) {
                float4 old = entries[r][j];
                entries[r][j] = {fade * old.x + by * keys[j].x, fade * old.y + by * keys[j].y,
                                 fade * old.z + by * keys[j].z, fade * old.w + by * keys[j].w};
            }
        }
    }
};

// The sum of the squares of a warp's outputs.
DEVICE float warps_squares(float output) {
    return over_lanes<Sum, ROW_LANES>(output * output + __shfl_xor_sync(ALL_LANES, output * output, 1));
}

#define HEAD_KERNEL KERNEL IN_CLUSTERS(HEAD_BLOCKS) __launch_bounds__(TOKEN_THREADS, HOPPER ? 5 : 1)

}  // namespace delta
