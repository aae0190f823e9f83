// Gated DeltaNet for one new token of each sequence: convolution, recurrence, norm and gate in one launch.

#include "delta_head.cuh"

namespace delta {

// The grid is (sequences × the blocks of a head) × value heads.
template <bool SIGMOID> DEVICE void advance_token(const DeltaNet& p) {
    __shared__ __align__(16) float query[DIM], key[DIM];
    __shared__ HeadSums<1> squares;
    admit_next_kernel();
    u32 sequence = blockIdx.x / HEAD_BLOCKS, position = p.step->row_or_padding(sequence).position;
    if (sequence >= p.step->spans) return;
    Run run = p.step->run(sequence);
    if (run.row != sequence) position = p.step->row(run.row).position;
    Matrix matrix(p, run.read);
    u32 head = blockIdx.y, key_head = p.key_head(head), thread = matrix.thread, value = matrix.first_value + matrix.odd;
    Channel q(p, run, position, QUERY, key_head, threadIdx.x), k(p, run, position, KEY, key_head, threadIdx.x);
    Channel v(p, run, position, VALUE, head, value);
    Fading fading(p, head);
    float gain = v.exists ? p.gain[value] : 0;
    u64 place = u64(run.row) * p.value_heads + head, own_place = place * p.value_dim + value;
    squares.open(1);

    await_inputs();
    float gate = v.exists ? p.gate[own_place] : 0, fade = p.decay[place], strength = p.strength[place];
    float own_query = q.convolve(q.load(p, run.row)), own_key = k.convolve(k.load(p, run.row));
    float own_value = v.convolve(v.load(p, run.row));
    if (threadIdx.x < DIM) query[threadIdx.x] = own_query, key[threadIdx.x] = own_key;
    fade = fast_exp2(fading.exponent(fade)), strength = sigmoid(strength);
    __syncthreads();

    float output = matrix.read(p, query, key, own_value, fade, strength);
    squares.give(0, thread / 32, warps_squares(output));
    matrix.write(fade);
    matrix.store(p, run.write);
    bool writes = thread % ROW_LANES < 2;
    if (writes) v.keep(p, run, position);
    if (thread < DIM && head == p.value_head(key_head, 0)) q.keep(p, run, position), k.keep(p, run, position);
    output *= gain * opened<SIGMOID>(gate);
    squares.await();
    if (writes && v.exists) p.output[own_place] = output * squares.norm_factor(p, 0);
}

HEAD_KERNEL delta_token(PARAMETERS DeltaNet p) { advance_token<false>(p); }
HEAD_KERNEL delta_token_sigmoid(PARAMETERS DeltaNet p) { advance_token<true>(p); }

}  // namespace delta
