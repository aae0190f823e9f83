// What the kernels of Gated DeltaNet share: their parameters, and the layout of a slot.
//
// A slot is F32. It has a matrix for each value head as [value][key], padded with zeros to 128 × 128, and then a ring
// of the last rows of the input. Position p lies in row p % 4 of the ring, so a new token never replaces a row that
// the block of another head still has to read.
#pragma once

#include "heads.cuh"

namespace delta {

constexpr u32 DIM = 128, TAPS = 4;
constexpr float LENGTH_EPSILON = 1e-6f;

struct DeltaNet {
    const Step* step;
    const float *input, *gate, *decay, *strength;
    const float *convolution, *decay_bias, *decay_scale, *gain;
    float *output, *state;
    u16* halves;  // These two are the scratch of delta_chunks.cuh.
    float4* factors;
    u32 key_heads, key_dim, value_heads, value_dim, taps, channels, tiled;
    u32 tokens, singles;
    float epsilon;

    DEVICE u32 group() const { return value_heads / key_heads; }
    DEVICE u32 key_head(u32 head) const { return tiled ? head % key_heads : head / group(); }
    DEVICE u32 value_head(u32 key_head, u32 member) const {
        return tiled ? member * key_heads + key_head : key_head * group() + member;
    }

    DEVICE u32 width(Role role) const { return role == VALUE ? value_dim : key_dim; }
    DEVICE u32 first_channel(Role role, u32 head) const { return role * key_heads * key_dim + head * width(role); }

    DEVICE float* matrix(u32 slot, u32 head) const {
        return state + slot * (u64(value_heads) * DIM * DIM + TAPS * channels) + u64(head) * DIM * DIM;
    }

    DEVICE float* ring_row(u32 slot, u32 position) const {
        return matrix(slot, value_heads) + position % TAPS * channels;
    }

    // The input at `offset` from the first row of a run, which is at position `start`. There is none before 0.
    DEVICE const float* input_row(const Run& run, u32 start, int offset) const {
        if (offset >= 0) return input + u64(run.row + offset) * channels;
        return start < u32(-offset) ? nullptr : ring_row(run.read, start + offset);
    }

    // The weights of the input that lies `back` rows back, if the convolution sees that far.
    DEVICE const float* tap(u32 back) const {
        return back < taps ? convolution + (taps - 1 - back) * channels : nullptr;
    }
};

// Leaves the run's last rows of input in its slot. The caller is one of so many `threads` that share the channels.
DEVICE void keep_inputs(const DeltaNet& p, const Run& run, u32 thread, u32 threads) {
    u32 start = p.step->row(run.row).position;
    for (u32 channel = thread; channel < p.channels; channel += threads) {
        float last[TAPS - 1];
        UNROLL for (int back = 0; back < TAPS - 1; back++) {
            const float* row = p.input_row(run, start, int(run.count) - 1 - back);
            last[back] = row ? row[channel] : 0;
        }
        UNROLL for (int back = 0; back < TAPS - 1; back++)
            p.ring_row(run.write, start + run.count - 1 - back)[channel] = last[back];
    }
}

template <bool SIGMOID> DEVICE float opened(float gate) { return SIGMOID ? sigmoid(gate) : activate(SILU, gate); }

// The tables of one value head.
struct Fading {
    float bias, scale;

    DEVICE Fading(const DeltaNet& p, u32 head) : bias(p.decay_bias[head]), scale(p.decay_scale[head]) {}

    // The logarithm to base 2 of what a token multiplies the matrix by.
    DEVICE float exponent(float decay) const {
        float time = decay + bias;
        return scale * LOG2_E * (fmaxf(time, 0) + log1pf(__expf(-fabsf(time))));
    }
};

}  // namespace delta
