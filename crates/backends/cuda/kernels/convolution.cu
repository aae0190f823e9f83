// The short convolution of each channel with its own earlier rows.
//
// A slot is a ring of the last `reach` rows of the input, in which position p has row p % reach. A thread takes one
// channel of a few rows. Only the thread with a run's first rows reads the ring, and it alone writes it afterwards.

#include "step.cuh"

namespace convolution {

// No fewer rows than the longest reach, and the taps whose loads are under way together.
constexpr u32 PIECE_ROWS = 16, TAPS_AT_ONCE = 4;

struct Convolution {
    const Step* step;
    const float *input, *weights, *dynamic;  // The dynamic weights may be missing.
    float *output, *state;
    u32 channels, taps, dilation, reach;
    u32 run_channels, singles;  // Neighbouring channels that share their dynamic weights.
};

// One channel of one run.
struct Channel {
    const Convolution& p;
    Run run;
    u32 start, index, start_row = start % p.reach;

    DEVICE float* kept(u32 slot, u32 row) const { return p.state + (u64(slot) * p.reach + row) * p.channels + index; }

    // The input at `offset` from the run's first row.
    DEVICE float input(int offset) const {
        if (offset >= 0) return p.input[u64(run.row + offset) * p.channels + index];
        u32 back = -offset;
        return start < back ? 0 : *kept(run.read, start_row - back + (start_row < back ? p.reach : 0));
    }

    DEVICE float added_weight(u32 offset, u32 tap) const {
        return p.dynamic[(u64(run.row + offset) * (p.channels / p.run_channels) + index / p.run_channels) * p.taps + tap];
    }

    DEVICE void keep() const {
        int oldest = int(run.count) - int(min(p.reach, start + run.count));
        ROLLED for (int offset = run.read == run.write ? max(oldest, 0) : oldest; offset < int(run.count); offset++)
            *kept(run.write, (start + offset) % p.reach) = input(offset);
    }
};

// The grid is sequences of one token × channels. All but the token's own input loads before the kernel waits.
KERNEL convolve_token(PARAMETERS Convolution p) {
    admit_next_kernel();
    u32 index = blockIdx.y * blockDim.x + threadIdx.x;
    if (blockIdx.x >= p.step->spans || index >= p.channels) return;
    Run run = p.step->run(blockIdx.x);
    Channel channel = {p, run, p.step->row(run.row).position, index};
    float sum = 0, own_weight = p.weights[index];
    ROLLED for (u32 first = 1; first < p.taps; first += TAPS_AT_ONCE) {
        float weights[TAPS_AT_ONCE] = {}, seen[TAPS_AT_ONCE] = {};
        UNROLL for (u32 i = 0; i < TAPS_AT_ONCE; i++) {
            u32 tap = first + i;
            if (tap < p.taps) weights[i] = p.weights[tap * p.channels + index], seen[i] = channel.input(-int(tap * p.dilation));
        }
        UNROLL for (u32 i = 0; i < TAPS_AT_ONCE; i++) sum += weights[i] * seen[i];
    }
    await_inputs();
    float own = channel.input(0);
    ROLLED for (u32 tap = 0; tap < p.taps && p.dynamic; tap++)
        sum += channel.added_weight(0, tap) * channel.input(-int(tap * p.dilation));
    p.output[u64(run.row) * p.channels + index] = sum + own_weight * own;
    if (run.read == run.write) *channel.kept(run.write, channel.start_row) = own;
    else channel.keep();
}

// The grid is the other spans × channels × the pieces of a span.
KERNEL __launch_bounds__(256, 3) convolve_spans(PARAMETERS Convolution p) {
    admit_next_kernel();
    Span span = p.step->span(p.singles + blockIdx.x);
    u32 index = blockIdx.y * blockDim.x + threadIdx.x, skipped = blockIdx.z * PIECE_ROWS;
    if (skipped >= span.count || index >= p.channels) return;
    Run run = p.step->run_at(span.sequence_row, p.singles);
    Channel channel = {p, run, p.step->row(run.row).position, index};
    u32 first = span.row + skipped - run.row, count = min(PIECE_ROWS, span.count - skipped);
    await_inputs();
    float sums[PIECE_ROWS] = {};
    ROLLED for (u32 tap = 0; tap < p.taps; tap++) {
        float weight = p.weights[tap * p.channels + index], seen[PIECE_ROWS];
        UNROLL for (u32 i = 0; i < PIECE_ROWS; i++) seen[i] = channel.input(first + min(i, count - 1) - tap * p.dilation);
        UNROLL for (u32 i = 0; i < PIECE_ROWS; i++) sums[i] += weight * seen[i];
        UNROLL for (u32 i = 0; i < PIECE_ROWS && p.dynamic; i++)
            sums[i] += channel.added_weight(first + min(i, count - 1), tap) * seen[i];
    }
    UNROLL for (u32 i = 0; i < PIECE_ROWS; i++) {
        if (i < count) p.output[u64(run.row + first + i) * p.channels + index] = sums[i];
    }
    if (first == 0) channel.keep();
}

}  // namespace convolution
