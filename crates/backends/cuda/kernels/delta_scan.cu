// The part of the chunked delta rule that goes from chunk to chunk. delta_chunks.cuh has the formulas.
//
// Values do not mix, so a block takes half of a head's. One warpgroup keeps them as the rows of Sᵀ in its F32 sums,
// and works on the transposes throughout: each result is then the next product's left operand as it lies in the
// registers, and all right operands come ready from `delta_prepare`. The other warpgroup fetches those ahead.

#include "delta_chunks.cuh"

namespace delta {

constexpr u32 SCAN_THREADS = 2 * GROUP_THREADS, SCAN_VALUES = 64, STAGES = HOPPER ? 3 : 1;

// A chunk in shared memory. Rows past its end are zeros.
struct Stage {
    u8 keys[2 * PANEL_BYTES], queries[2 * PANEL_BYTES], inverse[PANEL_BYTES], scores[PANEL_BYTES], values[PANEL_BYTES];
    Factors tokens[CHUNK];

    DEVICE void fetch(const DeltaNet& p, u32 key_head, u32 head, u32 first_value, u32 row, u32 count) {
        auto whole = [&](u32 token, u32) { return token < count; };
        auto lower = [&](u32 token, u32 piece) { return token < count && piece / 2 <= token / 16; };
        fetch_panels<2, GROUP_THREADS>(keys, prepared(p, KEY, key_head, row), DIM, whole);
        fetch_panels<2, GROUP_THREADS>(queries, prepared(p, QUERY, key_head, row), DIM, whole);
        fetch_panels<1, GROUP_THREADS>(inverse, triangles(p, head, row), DIM, lower);
        fetch_panels<1, GROUP_THREADS>(scores, triangles(p, head, row) + CHUNK, DIM, lower);
        fetch_panels<1, GROUP_THREADS>(values, prepared(p, VALUE, head, row) + first_value, DIM, whole);
        u32 token = threadIdx.x % GROUP_THREADS;
        if (token < CHUNK) copy_16(tokens + token, factors(p, head, row + token), token < count);
    }

    // The token of a lane's sum number `i`.
    DEVICE static u32 token_of(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

    // Takes `matrix`, which is `scale` times Sᵀ, through `count` tokens, and gives `store` their outputs, so scaled.
    template <class Store> DEVICE void advance(float (&matrix)[DIM / 2], float scale, u32 count, Store store) const {
        u32 before[DIM / 16][4], left[CHUNK / 16][4], faded[CHUNK / 16][4];
        float recalled[CHUNK / 2] = {}, outputs[CHUNK / 2] = {}, news[CHUNK / 2] = {};
        pack_sums(before, matrix);
        pin_all(recalled), pin_all(outputs), pin_all(news);
        open_products();
        UNROLL for (u32 step = 0; step < DIM / 16; step++) multiply_by_rows(recalled, before[step], keys, step);
        commit_products();
        UNROLL for (u32 step = 0; step < DIM / 16; step++) multiply_by_rows(outputs, before[step], queries, step);
        commit_products();

        float errors[CHUNK / 2], weights[CHUNK / 2], fade = tokens[count - 1].since_start;
        UNROLL for (u32 step = 0; step < CHUNK / 16; step++) {
            uint4 four = load_square_transposed(values, step, warp_id());
            u32 pairs[4] = {four.x, four.z, four.y, four.w};
            UNROLL for (int i = 8 * step; i < 8 * step + 8; i++) {
                Factors token = tokens[token_of(i)];
                float2 pair = unpack(pairs[i / 2 % 4]);
                errors[i] = (i % 2 ? pair.y : pair.x) * (token.value_scale * scale * token.strength);
                weights[i] = token.strength * token.since_start;
            }
        }
        await_earlier_products();
        pin_all(recalled);
        UNROLL for (int i = 0; i < CHUNK / 2; i++) errors[i] -= weights[i] * recalled[i];
        pack_sums(left, errors);
        open_products();
        UNROLL for (u32 step = 0; step < CHUNK / 16; step++) multiply_by_rows(news, left[step], inverse, step);
        commit_products();
        UNROLL for (int i = 0; i < DIM / 2; i++) matrix[i] *= fade;
        pin_all(matrix);
        await_products();
        pin_all(outputs), pin_all(news);

        pack_sums(left, news);
        UNROLL for (int i = 0; i < CHUNK / 2; i++)
            outputs[i] *= tokens[token_of(i)].since_start, news[i] *= tokens[token_of(i)].until_end;
        pack_sums(faded, news);
        pin_all(outputs);
        open_products();
        UNROLL for (u32 step = 0; step < CHUNK / 16; step++) multiply_by_rows(outputs, left[step], scores, step);
        commit_products();
        UNROLL for (u32 step = 0; step < CHUNK / 16; step++) multiply_by_columns(matrix, faded[step], keys, step);
        commit_products();
        await_earlier_products();
        pin_all(outputs);
        store(outputs);
        await_products();
        pin_all(matrix);
    }
};

static_assert(sizeof(Stage) == 57 * 1024, "the host has this size too");

// The grid is runs × value heads × 2.
KERNEL __launch_bounds__(SCAN_THREADS, 1) delta_scan(PARAMETERS DeltaNet p) {
    admit_next_kernel();
    Stage* stages = (Stage*)dynamic_shared;
    Run run = p.step->run(p.singles + blockIdx.x);
    u32 head = blockIdx.y, key_head = p.key_head(head), chunks = div_ceil(run.count, CHUNK);
    u32 value = blockIdx.z * SCAN_VALUES + 16 * warp_id() + lane_id() / 4;
    bool fetches = warp_id() >= GROUP_THREADS / 32;
    auto own_pair = [&](u32 slot, int i) {
        return (float2*)(p.matrix(slot, head) + (value + i / 2 % 2 * 8) * DIM + Stage::token_of(i));
    };
    float matrix[DIM / 2] = {}, largest = 0;
    if (!fetches && run.read != NO_STATE) {
        UNROLL for (int i = 0; i < DIM / 2; i += 2) {
            float2 pair = *own_pair(run.read, i);
            matrix[i] = pair.x, matrix[i + 1] = pair.y;
            largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
        }
    }
    auto fetch = [&](u32 chunk) {
        if (chunk < chunks) {
            stages[chunk % STAGES].fetch(p, key_head, head, blockIdx.z * SCAN_VALUES, run.row + chunk * CHUNK,
                                         run.count - chunk * CHUNK);
        }
        commit_copies();
    };

    await_inputs();
    if (fetches) {
        ROLLED for (u32 chunk = 0; chunk + 1 < STAGES; chunk++) fetch(chunk);
    } else {
        constexpr u32 AT_ONCE = 16;
        for (u32 first = threadIdx.x; first < run.count; first += AT_ONCE * GROUP_THREADS) {
            UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
                u32 token = min(first + i * GROUP_THREADS, run.count - 1);
                largest = fmaxf(largest, 32768 * factors(p, head, run.row + token)->value_scale);
            }
        }
    }
    // A token adds at most its value's square to the squared length of a row of Sᵀ, which bounds all operands.
    Range range(2 * sqrtf(DIM + run.count) * over_block<Most>(largest));
    UNROLL for (int i = 0; i < DIM / 2; i++) matrix[i] *= range.to_half;
    float output_scale = range.from_half * rsqrtf(p.key_dim);
    u32 stride = p.value_heads * p.value_dim;

    ROLLED for (u32 chunk = 0; chunk < chunks; chunk++) {
        if (STAGES == 1) __syncthreads();
        if (STAGES == 1 && fetches) fetch(chunk);
        if (fetches) await_copies<STAGES == 1 ? 0 : STAGES - 2>(), publish_copies();
        __syncthreads();
        if (fetches) {
            if (STAGES > 1) fetch(chunk + STAGES - 1);
            continue;
        }
        u32 count = min(CHUNK, run.count - chunk * CHUNK);
        float* rows = p.output + u64(run.row + chunk * CHUNK) * stride + head * p.value_dim + value;
        stages[chunk % STAGES].advance(matrix, range.to_half, count, [&](const float (&outputs)[CHUNK / 2]) {
            UNROLL for (int i = 0; i < CHUNK / 2; i++) {
                u32 token = Stage::token_of(i), further = i / 2 % 2 * 8;
                if (token < count && value + further < p.value_dim)
                    (rows + token * stride)[further] = outputs[i] * output_scale;
            }
        });
    }
    if (fetches) {
        u32 block = blockIdx.y * gridDim.z + blockIdx.z, blocks = gridDim.y * gridDim.z;
        return keep_inputs(p, run, block * GROUP_THREADS + threadIdx.x % GROUP_THREADS, blocks * GROUP_THREADS);
    }
    UNROLL for (int i = 0; i < DIM / 2; i += 2)
        *own_pair(run.write, i) = {matrix[i] * range.from_half, matrix[i + 1] * range.from_half};
}

constexpr u32 FINISH_THREADS = 256, FINISH_ROWS = CHUNK / (FINISH_THREADS / 32);

// The norm and the gate, in place. The grid is chunks × value heads.
template <bool SIGMOID> DEVICE void finish(const DeltaNet& p) {
    admit_next_kernel();
    Span span = p.step->span(p.singles + blockIdx.x);
    u32 first = warp_id() * FINISH_ROWS;
    if (first >= span.count) return;
    auto place = [&](u32 r) {
        return (u64(span.row + min(first + r, span.count - 1)) * p.value_heads + blockIdx.y) * p.value_dim;
    };
    float gain[1][4], x[FINISH_ROWS][4], gates[FINISH_ROWS][4];
    load_rows(gain, p, p.value_dim, [&](int) { return p.gain; });
    await_inputs();
    load_rows(x, p, p.value_dim, [&](int r) { return p.output + place(r); });
    load_rows(gates, p, p.value_dim, [&](int r) { return p.gate + place(r); });
    UNROLL for (u32 r = 0; r < FINISH_ROWS; r++) {
        float factor = rsqrtf(__fdividef(over_lanes<Sum>(sum_of_squares(x[r])), p.value_dim) + p.epsilon);
        UNROLL for (u32 i = 0; i < 4; i++) x[r][i] *= factor * gain[0][i] * opened<SIGMOID>(gates[r][i]);
    }
    UNROLL for (u32 r = 0; r < FINISH_ROWS && first + r < span.count; r++) {
        float* own = p.output + place(r) + 4 * lane_id();
        if (p.value_dim == DIM) *(float4*)own = {x[r][0], x[r][1], x[r][2], x[r][3]};
        UNROLL for (u32 i = 0; i < 4 && p.value_dim < DIM; i++) {
            if (4 * lane_id() + i < p.value_dim) own[i] = x[r][i];
        }
    }
}

KERNEL __launch_bounds__(FINISH_THREADS, 2) delta_finish(PARAMETERS DeltaNet p) { finish<false>(p); }
KERNEL __launch_bounds__(FINISH_THREADS, 2) delta_finish_sigmoid(PARAMETERS DeltaNet p) { finish<true>(p); }

}  // namespace delta
