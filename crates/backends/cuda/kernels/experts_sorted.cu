// Experts for many tokens: the kernels around matmul, which then reads each expert once for a run of its tokens.
//
// Each token has a *place* for each of its *members*: its chosen experts, and the shared expert if the products have
// its matrices. An expert's places are neighbours, and the shared expert's come first. The order within an expert is
// that of atomic additions, which changes no result, since a product treats each place alone.
//
// Experts with biases or another gating take their gates and their ups as two products, which the next kernel joins.

#include "routing.cuh"

// A run starts at a whole group of matmul's swizzled tokens.
constexpr u32 PLACE_GROUP = 8;

struct Sort {
    Experts experts;
    u32* counts;  // Places of each expert so far. Without them, `route` only writes the choices.
    u32* starts;  // Each expert's first place.
    u32* places;  // For each choice: its number within its expert, until `gather_tokens` makes that its place.
    ExpertRun* runs;
    u32 run_tokens, most_runs, members, padding;
    const float* ups;  // If they have not been joined to the gates.
};

// A warp for each token. Then the last block, with a thread for each expert, lays out the places and the runs.
template <bool WEIGHED> DEVICE void route_tokens(const Sort& p) {
    if (WEIGHED) p.experts.weighing.prefetch_tables(p.experts.routing.count);
    begin();
    const Routing& routing = p.experts.routing;
    u32 tokens = p.experts.product.tokens, token = blockIdx.x * (MOST_EXPERTS / 32) + warp_id(), rank = lane_id();
    if (token < tokens) {
        Chosen choice = routing.choose<WEIGHED>(token, routing.chosen, p.experts.weighing);
        routing.write(token, choice);
        if (rank < routing.chosen && p.counts) {
            p.places[token * routing.chosen + rank] = atomicAdd(p.counts + choice.expert, 1u);
        }
    }
    if (!p.counts || !arrives_last(p.experts.product.counters, gridDim.x)) return;

    u32 expert = threadIdx.x, count = __ldcg(p.counts + expert), shared = p.members > routing.chosen ? tokens : 0;
    // Runs are counted in the high word, and places in the low one.
    auto taken_by = [&](u32 count) {
        return u64(div_ceil(count, p.run_tokens)) << 32 | div_ceil(count, PLACE_GROUP) * PLACE_GROUP;
    };
    u64 total, before = sum_before<MOST_EXPERTS>(taken_by(count), total) + taken_by(shared);
    p.counts[expert] = 0, p.starts[expert] = u32(before);
    ExpertRun* run = p.runs + (before >> 32);
    for (u32 first = u32(before), end = first + count; first < end; first += p.run_tokens) {
        *run++ = {first, min(first + p.run_tokens, end), expert, false};
    }
    for (u32 index = threadIdx.x; index * p.run_tokens < shared; index += blockDim.x) {
        p.runs[index] = {index * p.run_tokens, min((index + 1) * p.run_tokens, shared), 0, true};
    }
    u32 used = (total + taken_by(shared)) >> 32;
    for (u32 index = used + threadIdx.x; index < p.most_runs; index += blockDim.x) p.runs[index] = {};
}

KERNEL __launch_bounds__(MOST_EXPERTS) route(PARAMETERS Sort p) { route_tokens<false>(p); }
KERNEL __launch_bounds__(MOST_EXPERTS) route_extended(PARAMETERS Sort p) { route_tokens<true>(p); }

// A block for each token, which it copies as F16 to each of its places. It admits the next kernel only when `route`
// has ended, so every later one may read the runs before it waits.
KERNEL __launch_bounds__(512) gather_tokens(PARAMETERS Sort p) {
    __shared__ u32 places[MOST_CHOSEN + 1];
    await_inputs();
    admit_next_kernel();
    const Product& product = p.experts.product;
    u32 token = blockIdx.x, rank = threadIdx.x, chosen = p.experts.routing.chosen;
    if (rank < chosen) {
        places[rank] = p.places[token * chosen + rank] += p.starts[p.experts.routing.read(token, rank).expert];
    }
    if (rank == chosen) places[rank] = token;
    float scale = prepare_token(product, product.source(token), [&](const Inputs& inputs, u32 step, Range range) {
        for (u32 member = 0; member < p.members; member++) inputs.store(product, places[member], step, range);
    });
    if (rank < p.members) product.token_scales[places[rank]] = scale;
}

// The second product's `prepare_tokens`. The grid is tokens × members.
KERNEL __launch_bounds__(512) prepare_places(PARAMETERS Sort p) {
    begin();
    const Product& product = p.experts.product;
    u32 token = blockIdx.x, chosen = p.experts.routing.chosen;
    bool is_shared = blockIdx.y == chosen;
    u32 place = is_shared ? token : p.places[token * chosen + blockIdx.y];
    Source source = product.source(place);
    if (is_shared) source = {p.experts.shared_input + u64(token) * product.shared_cols, nullptr, product.shared_cols};
    float scale = prepare_token(product, source, [&](const Inputs& inputs, u32 step, Range range) {
        inputs.store(product, place, step, range);
    });
    if (threadIdx.x == 0) product.token_scales[place] = scale;
}

// One place's gates, which become the second product's input as they load.
struct Unjoined : Source {
    const float *ups, *gate_biases, *up_biases;
    Gating gating;

    DEVICE void load(u32 step, float (&x)[16]) const {
        float up[16], gate_bias[16] = {}, up_bias[16] = {};
        load_16(values, 16 * step, cols, x), load_16(ups, 16 * step, cols, up);
        if (gate_biases) load_16(gate_biases, 16 * step, cols, gate_bias), load_16(up_biases, 16 * step, cols, up_bias);
        UNROLL for (int i = 0; i < 16; i++) x[i] = gating(x[i] + gate_bias[i], up[i] + up_bias[i]);
    }
};

// As `prepare_places`, for such gates. There is no shared expert among the members.
KERNEL __launch_bounds__(512) join_places(PARAMETERS Sort p) {
    begin();
    const Experts& experts = p.experts;
    const Product& product = experts.product;
    u32 token = blockIdx.x, rank = blockIdx.y, place = p.places[token * experts.routing.chosen + rank];
    Unjoined source = {{product.source(place).values, nullptr, product.cols}, p.ups + u64(place) * product.cols};
    source.gating = experts.gating;
    if (experts.gate_biases) {
        u64 at = experts.bias_row(token, rank, experts.routing.read(token, rank).expert) * product.cols;
        source.gate_biases = experts.gate_biases + at, source.up_biases = experts.up_biases + at;
    }
    float scale = prepare_token(product, source, [&](const Inputs& inputs, u32 step, Range range) {
        inputs.store(product, place, step, range);
    });
    if (threadIdx.x == 0) product.token_scales[place] = scale;
}

// Adds each token's places by their weights. The grid is tokens × columns. With biases there is no shared member.
template <bool BIASED> DEVICE void add_places(const Sort& p) {
    __shared__ const float *results[MOST_CHOSEN + 1], *biases[MOST_CHOSEN + 1];
    __shared__ float weights[MOST_CHOSEN + 1];
    begin();
    const Experts& experts = p.experts;
    const Part& part = experts.product.parts[0];
    u32 token = blockIdx.x, rank = threadIdx.x, chosen = experts.routing.chosen;
    if (rank < p.members) {
        bool is_shared = rank == chosen;
        results[rank] = part.output + u64(is_shared ? token : p.places[token * chosen + rank]) * part.rows;
        weights[rank] = is_shared ? sigmoid(experts.shared_scores[token]) : experts.routing.read(token, rank).weight;
        if (BIASED) {
            u64 row = experts.bias_row(token, rank, experts.routing.read(token, rank).expert);
            biases[rank] = experts.down_biases + row * part.rows;
        }
    }
    __syncthreads();
    for (u32 col = blockIdx.y * blockDim.x + threadIdx.x; col < part.rows; col += gridDim.y * blockDim.x) {
        float values[MOST_CHOSEN + 1], sum = 0;
        Addend addend = experts.addend(token, col);
        UNROLL for (u32 i = 0; i <= MOST_CHOSEN; i++) values[i] = i < p.members ? __ldcg(results[i] + col) : 0;
        UNROLL for (u32 i = 0; i < MOST_CHOSEN && BIASED; i++) values[i] += i < p.members ? biases[i][col] : 0;
        UNROLL for (u32 i = 0; i <= MOST_CHOSEN; i++) sum += i < p.members ? weights[i] * values[i] : 0;
        experts.output[u64(token) * part.rows + col] = sum + addend.value();
    }
}

KERNEL sum_places(PARAMETERS Sort p) { add_places<false>(p); }
KERNEL sum_biased_places(PARAMETERS Sort p) { add_places<true>(p); }
