// RMS norms together with the sums around them, as at the end of a block whose result is normed before it joins the
// stream.
//
// A block takes one run of values and keeps it in registers. Gains are loaded before it waits, and then all inputs at
// once, so that one token costs a single trip to memory. A thread reads its own columns before it writes them, so an
// output may lie where an input did.

#include "reduce.cuh"

namespace norms {

constexpr u32 MOST_THREADS = 896, FOURS = 2;

// Without a gain, it changes nothing.
struct Norm {
    const float* gain;
    float epsilon;
    u32 padding;
};

// output = (outer(inner[0](inputs[0]) + inner[1](inputs[1])) + residual) × factor, and normed = next(output).
// Only the first input and the output must be given.
struct NormChain {
    const float *inputs[2], *residual, *factor;
    float *output, *normed;
    Norm inner[2], outer, next;
    u32 length, padding;
};

// A thread's values of a run.
struct Share {
    float x[4 * FOURS];

    DEVICE static u32 column(int four) { return 4 * (threadIdx.x + four * blockDim.x); }

    // Zeros stand for all that is missing.
    DEVICE Share(const float* values, u64 start, u32 length) {
        UNROLL for (int i = 0; i < FOURS; i++) {
            float4 four = values && column(i) < length ? *(const float4*)(values + start + column(i)) : float4{};
            x[4 * i] = four.x, x[4 * i + 1] = four.y, x[4 * i + 2] = four.z, x[4 * i + 3] = four.w;
        }
    }

    DEVICE void store(float* values, u32 length) const {
        UNROLL for (int i = 0; i < FOURS; i++) {
            if (column(i) < length) *(float4*)(values + column(i)) = {x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
        }
    }

    // Each call has a `room` of its own, which saves a barrier.
    DEVICE void normalize(const Norm& norm, const Share& gain, u32 length, float (&room)[32]) {
        if (!norm.gain) return;
        float squares = 0;
        UNROLL for (float value : x) squares += value * value;
        squares = over_lanes<Sum>(squares);
        if (lane_id() == 0) room[threadIdx.x / 32] = squares;
        __syncthreads();
        squares = over_lanes<Sum>(lane_id() < blockDim.x / 32 ? room[lane_id()] : 0);
        float factor = rsqrtf(squares / length + norm.epsilon);
        UNROLL for (int i = 0; i < 4 * FOURS; i++) x[i] = x[i] * factor * gain.x[i];
    }

    DEVICE void add(const Share& other, float factor = 1) {
        UNROLL for (int i = 0; i < 4 * FOURS; i++) x[i] = (x[i] + other.x[i]) * factor;
    }
};

KERNEL __launch_bounds__(MOST_THREADS, 1) chain_norms(PARAMETERS NormChain p) {
    __shared__ float rooms[4][32];
    admit_next_kernel();
    u64 start = u64(blockIdx.x) * p.length;
    Share first_gain(p.inner[0].gain, 0, p.length), second_gain(p.inner[1].gain, 0, p.length);
    Share outer_gain(p.outer.gain, 0, p.length), next_gain(p.next.gain, 0, p.length);
    float factor = p.factor ? *p.factor : 1;
    await_inputs();
    Share sum(p.inputs[0], start, p.length), second(p.inputs[1], start, p.length), residual(p.residual, start, p.length);
    sum.normalize(p.inner[0], first_gain, p.length, rooms[0]);
    second.normalize(p.inner[1], second_gain, p.length, rooms[1]);
    sum.add(second);
    sum.normalize(p.outer, outer_gain, p.length, rooms[2]);
    sum.add(residual, factor);
    sum.store(p.output + start, p.length);
    sum.normalize(p.next, next_gain, p.length, rooms[3]);
    if (p.normed) sum.store(p.normed + start, p.length);
}

}  // namespace norms
