// Gated DeltaNet for a step of few tokens, some of which follow each other. The matrix is read and written once.
//
// A sequence's last inputs replace rows of the ring that other heads' blocks still need. So where it writes the slot that
// it reads, they are left to a launch of their own.

#include "delta_head.cuh"

namespace delta {

// The grid is (sequences × the blocks of a head) × value heads.
template <bool SIGMOID> DEVICE void advance_rows(const DeltaNet& p) {
    constexpr u32 AT_ONCE = 4, VALUES = DIM / HEAD_BLOCKS;
    __shared__ __align__(16) float queries[FEW_TOKENS][DIM], keys[FEW_TOKENS][DIM];
    __shared__ float values[FEW_TOKENS][VALUES], gates[FEW_TOKENS][VALUES], fades[FEW_TOKENS], strengths[FEW_TOKENS];
    __shared__ HeadSums<FEW_TOKENS> squares;
    admit_next_kernel();
    Run run = p.step->run(blockIdx.x / HEAD_BLOCKS);
    Matrix matrix(p, run.read);
    u32 head = blockIdx.y, key_head = p.key_head(head), position = p.step->row(run.row).position;
    u32 value = matrix.first_value + matrix.odd, own = value % VALUES, pair = matrix.thread % ROW_LANES / 2;
    Channel q(p, run, position, QUERY, key_head, threadIdx.x), k(p, run, position, KEY, key_head, threadIdx.x);
    Channel v(p, run, position, VALUE, head, value);
    Fading fading(p, head);
    float gain = v.exists ? p.gain[value] : 0;
    auto place = [&](u32 row) { return u64(run.row + min(row, run.count - 1)) * p.value_heads + head; };
    squares.open(run.count);

    await_inputs();
    float fade = p.decay[place(threadIdx.x)], strength = p.strength[place(threadIdx.x)];
    // The four threads that have one value take turns with its rows.
    static_assert(AT_ONCE == ROW_LANES / 2 && FEW_TOKENS % AT_ONCE == 0);
    ROLLED for (u32 first = 0; first < run.count; first += AT_ONCE) {
        float inputs[AT_ONCE][3], gate = v.exists ? p.gate[place(first + pair) * p.value_dim + value] : 0;
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            u32 row = run.row + min(first + i, run.count - 1);
            inputs[i][0] = q.load(p, row), inputs[i][1] = k.load(p, row), inputs[i][2] = v.load(p, row);
        }
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            float query = q.convolve(inputs[i][0]), key = k.convolve(inputs[i][1]), own_value = v.convolve(inputs[i][2]);
            if (threadIdx.x < DIM) queries[first + i][threadIdx.x] = query, keys[first + i][threadIdx.x] = key;
            if (pair == i) values[first + i][own] = own_value;
            q.move_on(), k.move_on(), v.move_on();
        }
        gates[first + pair][own] = gain * opened<SIGMOID>(gate);
    }
    if (threadIdx.x < FEW_TOKENS) fades[threadIdx.x] = fast_exp2(fading.exponent(fade)), strengths[threadIdx.x] = sigmoid(strength);
    __syncthreads();

    float outputs[FEW_TOKENS / AT_ONCE] = {};
    ROLLED for (u32 row = 0; row < run.count; row++) {
        float output = matrix.read(p, queries[row], keys[row], values[row][own], fades[row], strengths[row]);
        squares.give(row, matrix.thread / 32, warps_squares(output));
        matrix.write(fades[row]);
        output *= gates[row][own];
        UNROLL for (u32 i = 0; i < FEW_TOKENS / AT_ONCE; i++) outputs[i] = row == AT_ONCE * i + pair ? output : outputs[i];
    }
    matrix.store(p, run.write);
    if (run.read != run.write)
        keep_inputs(p, run, head * HEAD_THREADS + matrix.thread, p.value_heads * HEAD_THREADS);
    squares.await();
    UNROLL for (u32 i = 0; i < FEW_TOKENS / AT_ONCE; i++) {
        u32 row = AT_ONCE * i + pair;
        if (row < run.count && v.exists) p.output[place(row) * p.value_dim + value] = outputs[i] * squares.norm_factor(p, row);
    }
}

HEAD_KERNEL delta_rows(PARAMETERS DeltaNet p) { advance_rows<false>(p); }
HEAD_KERNEL delta_rows_sigmoid(PARAMETERS DeltaNet p) { advance_rows<true>(p); }

// The grid is sequences × channels.
KERNEL delta_keep(PARAMETERS DeltaNet p) {
    begin();
    Run run = p.step->run(blockIdx.x);
    if (run.read == run.write) keep_inputs(p, run, blockIdx.y * blockDim.x + threadIdx.x, gridDim.y * blockDim.x);
}

}  // namespace delta
