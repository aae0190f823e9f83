// Gated DeltaNet for one new token of each sequence: convolution, recurrence, norm and gate in one launch.
//
// A value head's matrix lies in registers, two values by 16 keys in each thread. Only earlier steps have written the
// slot, so it loads while the projections still run. One multiprocessor would take a microsecond to move a matrix, so
// on Hopper a cluster of small blocks shares the head's values. They exchange only the sums for the norm.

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

    DEVICE float convolve(const DeltaNet& p, const Run& run) {
        seen[0] = exists ? p.input_row(run, 0, 0)[index] : 0;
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

// The sum of one value from each warp of a head, which is added up in the same order everywhere.
struct HeadSum {
    __align__(16) float of_warp[HEAD_THREADS / 32];
    u64 barrier;

#if HOPPER
    DEVICE void open() { open_inbox(&barrier, sizeof of_warp); }

    DEVICE void give(u32 warp, float value) {
        if (lane_id() < HEAD_BLOCKS) send_to_block(lane_id(), of_warp + warp, value, &barrier);
    }

    DEVICE void await() { await_inbox(&barrier); }
#else
    DEVICE void open() {}

    DEVICE void give(u32 warp, float value) {
        if (lane_id() == 0) of_warp[warp] = value;
    }

    DEVICE void await() { __syncthreads(); }
#endif

    DEVICE float total() {
        await();
        float sum = 0;
        UNROLL for (u32 i = 0; i < HEAD_THREADS / 32; i += 4)
            sum += (of_warp[i] + of_warp[i + 1]) + (of_warp[i + 2] + of_warp[i + 3]);
        return sum;
    }
};

// The grid is (sequences × the blocks of a head) × value heads.
template <bool SIGMOID> DEVICE void advance_token(const DeltaNet& p) {
    __shared__ __align__(16) float query[DIM], key[DIM];
    __shared__ HeadSum squares;
    admit_next_kernel();
    u32 sequence = blockIdx.x / HEAD_BLOCKS, thread = blockIdx.x % HEAD_BLOCKS * TOKEN_THREADS + threadIdx.x;
    u32 position = p.step->row_or_padding(sequence).position;
    if (sequence >= p.step->spans) return;
    Run run = p.step->run(sequence);
    if (run.row != sequence) position = p.step->row(run.row).position;
    // Of the thread's two values, one is its own to convolve and to write.
    u32 head = blockIdx.y, key_head = p.key_head(head), first_value = thread / ROW_LANES * 2, odd = thread % 2;
    auto own_four = [&](u32 slot, u32 r, u32 j) {
        return (float4*)(p.matrix(slot, head) + (first_value + r) * DIM) + ROW_LANES * j + thread % ROW_LANES;
    };
    float4 matrix[2][OWN_FOURS] = {};
    if (run.read != NO_STATE) {
        UNROLL for (u32 i = 0; i < 2 * OWN_FOURS; i++) matrix[i % 2][i / 2] = __ldcg(own_four(run.read, i % 2, i / 2));
    }
    Channel q(p, run, position, QUERY, key_head, threadIdx.x), k(p, run, position, KEY, key_head, threadIdx.x);
    Channel v(p, run, position, VALUE, head, first_value + odd);
    Fading fading(p, head);
    float gain = v.exists ? p.gain[first_value + odd] : 0;
    u64 place = u64(run.row) * p.value_heads + head, own_place = place * p.value_dim + first_value + odd;
    squares.open();

    await_inputs();
    float gate = v.exists ? p.gate[own_place] : 0, fade = p.decay[place], strength = p.strength[place];
    float own_query = q.convolve(p, run), own_key = k.convolve(p, run), own_value = v.convolve(p, run);
    if (threadIdx.x < DIM) query[threadIdx.x] = own_query, key[threadIdx.x] = own_key;
    fade = fast_exp2(fading.exponent(fade)), strength = sigmoid(strength);
    __syncthreads();

    // The output is the old matrix times the query, plus the update's part, so all sums are made together.
    float4 keys[OWN_FOURS];
    float recalled[2] = {}, outputs[2] = {}, key_squares = 0, query_squares = 0, score = 0;
    UNROLL for (u32 j = 0; j < OWN_FOURS; j++) {
        float4 four = ((const float4*)query)[ROW_LANES * j + thread % ROW_LANES];
        keys[j] = ((const float4*)key)[ROW_LANES * j + thread % ROW_LANES];
        key_squares = dot(keys[j], keys[j], key_squares), query_squares = dot(four, four, query_squares);
        score = dot(four, keys[j], score);
        UNROLL for (int r = 0; r < 2; r++)
            recalled[r] = dot(matrix[r][j], keys[j], recalled[r]), outputs[r] = dot(matrix[r][j], four, outputs[r]);
    }
    auto of_row = [](float sum) { return over_lanes<Sum, 1, ROW_LANES>(sum); };
    auto of_own_row = [&](const float (&sums)[2]) {
        float other = __shfl_xor_sync(ALL_LANES, odd ? sums[0] : sums[1], 1);
        return over_lanes<Sum, 2, ROW_LANES>((odd ? sums[1] : sums[0]) + other);
    };
    float key_factor = rsqrtf(of_row(key_squares) + LENGTH_EPSILON);
    float query_factor = rsqrtf((of_row(query_squares) + LENGTH_EPSILON) * p.key_dim);
    float update = strength * key_factor * (own_value - fade * key_factor * of_own_row(recalled));
    float output = query_factor * (fade * of_own_row(outputs) + update * of_row(score));
    float pair_squares = output * output + __shfl_xor_sync(ALL_LANES, output * output, 1);
    squares.give(thread / 32, over_lanes<Sum, ROW_LANES>(pair_squares));

    UNROLL for (u32 r = 0; r < 2; r++) {
        float by = __shfl_sync(ALL_LANES, update, r, 2);
        UNROLL for (u32 j = 0; j < OWN_FOURS; j++) {
            float4 old = matrix[r][j];
            __stcg(own_four(run.write, r, j), float4{fade * old.x + by * keys[j].x, fade * old.y + by * keys[j].y,
                                                     fade * old.z + by * keys[j].z, fade * old.w + by * keys[j].w});
        }
    }
    bool writes = thread % ROW_LANES < 2;
    if (writes) v.keep(p, run, position);
    if (thread < DIM && head == p.value_head(key_head, 0)) q.keep(p, run, position), k.keep(p, run, position);
    output *= gain * opened<SIGMOID>(gate);
    output *= rsqrtf(__fdividef(squares.total(), p.value_dim) + p.epsilon);
    if (writes && v.exists) p.output[own_place] = output;
}

#define DELTA_TOKEN KERNEL IN_CLUSTERS(HEAD_BLOCKS) __launch_bounds__(TOKEN_THREADS, HOPPER ? 5 : 1)
DELTA_TOKEN delta_token(PARAMETERS DeltaNet p) { advance_token<false>(p); }
DELTA_TOKEN delta_token_sigmoid(PARAMETERS DeltaNet p) { advance_token<true>(p); }

}  // namespace delta
