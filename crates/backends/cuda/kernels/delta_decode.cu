// Gated DeltaNet for one new token of each sequence: convolution, recurrence, norm and gate in one launch.
//
// A block takes one value head and holds its matrix in registers, two values by 16 keys in each thread. Only earlier
// steps have written the slot, so it loads while the projections still run. The block takes half a multiprocessor's
// registers and almost no shared memory, which leaves room for a matvec beside it.

#include "delta.cuh"

namespace delta {

constexpr u32 TOKEN_THREADS = 4 * DIM, ROW_LANES = 8, OWN_FOURS = DIM / 4 / ROW_LANES;

DEVICE float dot(float4 a, float4 b, float sum) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Multiplies the thread's two rows of the matrix by a query or a key. Returns what scales that to length 1.
DEVICE float project(const float4 (&matrix)[2][OWN_FOURS], const float* vector, float (&sums)[2]) {
    float squares = sums[0] = sums[1] = 0;
    UNROLL for (u32 j = 0; j < OWN_FOURS; j++) {
        float4 x = ((const float4*)vector)[ROW_LANES * j + threadIdx.x % ROW_LANES];
        squares = dot(x, x, squares);
        UNROLL for (int r = 0; r < 2; r++) sums[r] = dot(matrix[r][j], x, sums[r]);
    }
    UNROLL for (int r = 0; r < 2; r++) sums[r] = over_lanes<Sum, 1, ROW_LANES>(sums[r]);
    return rsqrtf(over_lanes<Sum, 1, ROW_LANES>(squares) + LENGTH_EPSILON);
}

// The grid is sequences × value heads.
KERNEL __launch_bounds__(TOKEN_THREADS, 2) delta_token(PARAMETERS DeltaNet p) {
    __shared__ __align__(16) float mixed[3][DIM], outputs[DIM], gates[DIM];
    __shared__ float decay, strength;
    admit_next_kernel();
    if (blockIdx.x >= p.step->spans) return;
    Run run = p.step->run(blockIdx.x);
    u32 position = p.step->row(run.row).position, head = blockIdx.y, first_value = threadIdx.x / ROW_LANES * 2;
    auto own_four = [&](u32 slot, u32 r, u32 j) {
        return (float4*)(p.matrix(slot, head) + (first_value + r) * DIM) + ROW_LANES * j + threadIdx.x % ROW_LANES;
    };
    float4 matrix[2][OWN_FOURS] = {};
    if (run.read != NO_STATE) {
        UNROLL for (u32 i = 0; i < 2 * OWN_FOURS; i++) matrix[i % 2][i / 2] = __ldcg(own_four(run.read, i % 2, i / 2));
    }

    // A quarter of the block for the query, the key and the value, and the last for the gates.
    u32 quarter = warp_id() / 4, i = threadIdx.x % DIM;
    u64 place = u64(run.row) * p.value_heads + head;
    if (quarter <= VALUE) {
        Role role = Role(quarter);
        u32 key_head = p.key_head(head), channel = p.first_channel(role, role == VALUE ? head : key_head) + i;
        bool inside = i < p.width(role), keeps = inside && (role == VALUE || head == p.value_head(key_head, 0));
        float seen[TAPS], taps[TAPS], sum = 0;
        UNROLL for (int back = 0; back < TAPS; back++) {
            taps[back] = inside && p.tap(back) ? p.tap(back)[channel] : 0;
            if (back > 0) seen[back] = inside && back <= position ? p.ring_row(run.read, position - back)[channel] : 0;
        }
        await_inputs();
        seen[0] = inside ? p.input_row(run, position, 0)[channel] : 0;
        UNROLL for (int back = TAPS - 1; back >= 0; back--) sum += taps[back] * seen[back];
        mixed[role][i] = activate(SILU, sum);
        UNROLL for (int back = 0; back < TAPS - 1; back++) {
            if (keeps && (back == 0 || run.write != run.read))
                p.ring_row(run.write, position - back)[channel] = seen[back];
        }
    } else {
        Fading fading(p, head);
        float gain = i < p.value_dim ? p.gain[i] : 0;
        await_inputs();
        float gate = i < p.value_dim ? p.gate[place * p.value_dim + i] : 0;
        float own_decay = p.decay[place], own_strength = p.strength[place];
        gates[i] = gain * activate(SILU, gate);
        if (i == 0) decay = fast_exp2(fading.exponent(own_decay));
        if (i == 32) strength = sigmoid(own_strength);
    }
    __syncthreads();

    float sums[2], fade = decay, factor = project(matrix, mixed[KEY], sums);
    UNROLL for (int r = 0; r < 2; r++)
        sums[r] = strength * factor * (mixed[VALUE][first_value + r] - fade * factor * sums[r]);
    UNROLL for (u32 j = 0; j < OWN_FOURS; j++) {
        float4 key = ((const float4*)mixed[KEY])[ROW_LANES * j + threadIdx.x % ROW_LANES];
        UNROLL for (int r = 0; r < 2; r++) {
            float4& four = matrix[r][j];
            four = {fade * four.x + sums[r] * key.x, fade * four.y + sums[r] * key.y, fade * four.z + sums[r] * key.z,
                    fade * four.w + sums[r] * key.w};
            __stcg(own_four(run.write, r, j), four);
        }
    }
    factor = project(matrix, mixed[QUERY], sums) * rsqrtf(p.key_dim);
    if (threadIdx.x % ROW_LANES == 0) *(float2*)(outputs + first_value) = {sums[0] * factor, sums[1] * factor};
    __syncthreads();

    if (quarter > 0) return;
    float4 four = ((const float4*)outputs)[lane_id()];
    factor = rsqrtf(__fdividef(over_lanes<Sum>(dot(four, four, 0)), p.value_dim) + p.epsilon);
    if (i < p.value_dim) p.output[place * p.value_dim + i] = outputs[i] * factor * gates[i];
}

}  // namespace delta
