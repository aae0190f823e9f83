// Exact sampling over the whole vocabulary, by the rules in the core crate's `sampling` module.
//
// A block takes one slice of one row. `find_largest` comes first. Top-k and top-p each find their cut-off
// without sorting, in three stages of `narrow`, which sum counts or weights by the next 11 bits of the
// logits; weights are whole numbers, so the order of the additions does not matter. `draw` adds the noise.

#include "reduce.cuh"
#include "step.cuh"

constexpr u32 SAMPLE_THREADS = 512, PER_THREAD = 4, SLICE = SAMPLE_THREADS * PER_THREAD;
constexpr u32 BINS = 2048, ROUNDS = 3, STAGES = 2 * ROUNDS, NOT_FINITE = 0xffffffff;
// A weight of 1 counts as 2^36, and is summed in two halves that a slice cannot overflow.
constexpr u32 HALF_BITS = 18;

// The search so far: ranks under `floor` are cut off, and `missing` must still be found among those
// that start with `prefix`.
struct Cut {
    u64 missing;
    u32 prefix, floor;
};

// A row's progress. The first two are a rank above an inverted id, and are zero between steps.
struct Choice {
    u64 largest, drawn;
    Cut cuts[STAGES];
    u64 bins[STAGES][BINS];
};

struct Sampler {
    const Step* step;
    const float* logits;
    Choice* choices;
    u32 *sampled, *sampled_on_host;
    u32 rows, width, stage;
};

DEVICE void offer(u64* best, u64 own) {
    own = over_block<Most>(own);
    if (threadIdx.x == 0) atomicMax(best, own);
}

DEVICE bool uses(const Wanted& wanted, u32 stage) {
    return wanted.temperature > 0 && (stage < ROUNDS ? wanted.top_k > 0 : wanted.top_p < 1);
}

DEVICE u32 shift_of(u32 stage) { return stage % ROUNDS == 0 ? 21 : stage % ROUNDS == 1 ? 10 : 0; }

// A thread's logits after the penalties, with minus infinity for those that are masked or do not exist.
struct Logits {
    float values[PER_THREAD];
    bool finite = true;

    DEVICE static u32 id(int i) { return blockIdx.y * SLICE + i * SAMPLE_THREADS + threadIdx.x; }

    DEVICE Logits(const Sampler& p, const Wanted& wanted) {
        __shared__ float slice[SLICE];
        UNROLL for (int i = 0; i < PER_THREAD; i++) {
            values[i] = id(i) < p.width ? __ldcg(p.logits + u64(blockIdx.x) * p.width + id(i)) : 0;
            finite &= isfinite(values[i]);
        }
        if (wanted.penalty_count > 0) {
            UNROLL for (int i = 0; i < PER_THREAD; i++) slice[id(i) % SLICE] = values[i];
            __syncthreads();
            for (u32 i = threadIdx.x; i < wanted.penalty_count; i += SAMPLE_THREADS) {
                const u32* penalty = p.step->at(wanted.penalties + 2 * i);
                if (penalty[0] / SLICE != blockIdx.y) continue;
                float& logit = slice[penalty[0] % SLICE];
                float repeated = logit > 0 ? logit / wanted.repeat_penalty : __fmul_rn(logit, wanted.repeat_penalty);
                logit = repeated - __uint_as_float(penalty[1]);
            }
            __syncthreads();
            UNROLL for (int i = 0; i < PER_THREAD; i++) values[i] = slice[id(i) % SLICE];
        }
        UNROLL for (int i = 0; i < PER_THREAD; i++) {
            bool allowed = id(i) < p.width && (!wanted.mask || p.step->at(wanted.mask)[id(i) / 32] >> id(i) % 32 & 1);
            if (!allowed) values[i] = -infinity();
        }
    }
};

KERNEL __launch_bounds__(SAMPLE_THREADS) find_largest(PARAMETERS Sampler p) {
    Wanted wanted = p.step->wanted(blockIdx.x);
    // The kernels that follow start only once the logits are whole, and so can read them before they wait.
    await_inputs();
    admit_next_kernel();
    Choice& choice = p.choices[blockIdx.x];
    Logits logits(p, wanted);
    u64 best = logits.finite ? 0 : ~0ull;
    UNROLL for (int i = 0; i < PER_THREAD; i++)
        best = Most::of(best, u64(rank_of(logits.values[i])) << 32 | ~logits.id(i));
    offer(&choice.largest, best);
    for (u32 at = blockIdx.y * SAMPLE_THREADS + threadIdx.x; at < STAGES * BINS; at += gridDim.y * SAMPLE_THREADS) {
        if (uses(wanted, at / BINS)) choice.bins[at / BINS][at % BINS] = 0;
    }
}

// The search after the last stage before `next` that the row uses. Every block works it out for itself.
DEVICE Cut cut_before(u32 next, const Choice& choice, const Wanted& wanted, u32 width) {
    constexpr u32 OWN_BINS = BINS / SAMPLE_THREADS;
    __shared__ u64 of_warp[SAMPLE_THREADS / 32];
    __shared__ Cut found;
    while (next > 0 && !uses(wanted, next - 1)) next--;
    if (next == 0) return {};
    u32 stage = next - 1, top = BINS - 1 - OWN_BINS * threadIdx.x;
    Cut cut = choice.cuts[stage];

    u64 bins[OWN_BINS], own = 0;
    UNROLL for (int i = 0; i < OWN_BINS; i++) own += bins[i] = choice.bins[stage][top - i];
    u64 through = own, total = 0;
    UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
        u64 earlier = __shfl_up_sync(ALL_LANES, through, distance);
        if (lane_id() >= distance) through += earlier;
    }
    if (lane_id() == 31) of_warp[threadIdx.x / 32] = through;
    __syncthreads();
    u64 before = through - own;
    UNROLL for (u32 warp = 0; warp < SAMPLE_THREADS / 32; warp++) {
        total += of_warp[warp];
        if (warp < threadIdx.x / 32) before += of_warp[warp];
    }
    if (stage == 0) cut.missing = min(wanted.top_k, width);
    if (stage == ROUNDS) cut.missing = max(1ull, min(total, u64(ceil(double(wanted.top_p) * total))));
    if (threadIdx.x == 0 && total < cut.missing) found = cut;
    UNROLL for (int i = 0; i < OWN_BINS; i++) {
        if (before < cut.missing && cut.missing <= before + bins[i]) {
            u32 prefix = cut.prefix | (top - i) << shift_of(stage);
            found = shift_of(stage) ? Cut{cut.missing - before, prefix, cut.floor} : Cut{0, 0, prefix};
        }
        before += bins[i];
    }
    __syncthreads();
    return found;
}

KERNEL __launch_bounds__(SAMPLE_THREADS) narrow(PARAMETERS Sampler p) {
    __shared__ u32 low[BINS], high[BINS];
    admit_next_kernel();
    Wanted wanted = p.step->wanted(blockIdx.x);
    for (u32 bin = threadIdx.x; bin < BINS; bin += SAMPLE_THREADS) low[bin] = high[bin] = 0;
    __syncthreads();
    Logits logits(p, wanted);
    await_inputs();
    if (!uses(wanted, p.stage)) return;
    Choice& choice = p.choices[blockIdx.x];
    float largest = value_of(choice.largest >> 32);
    Cut cut = cut_before(p.stage, choice, wanted, p.width);
    if (blockIdx.y == 0 && threadIdx.x == 0) choice.cuts[p.stage] = cut;
    u32 known = p.stage % ROUNDS ? ~0u << shift_of(p.stage - 1) : 0;
    UNROLL for (int i = 0; i < PER_THREAD; i++) {
        u32 rank = rank_of(logits.values[i]), bin = (rank & ~known) >> shift_of(p.stage);
        if (rank < cut.floor || (rank & known) != cut.prefix) continue;
        float weight = p.stage < ROUNDS ? 0 : expf((logits.values[i] - largest) / wanted.temperature);
        u64 amount = p.stage < ROUNDS ? 1 : __float2ull_rn(__saturatef(weight) * float(1ull << 2 * HALF_BITS));
        if (amount % (1 << HALF_BITS)) atomicAdd(low + bin, amount % (1 << HALF_BITS));
        if (amount >> HALF_BITS) atomicAdd(high + bin, amount >> HALF_BITS);
    }
    __syncthreads();
    for (u32 bin = threadIdx.x; bin < BINS; bin += SAMPLE_THREADS) {
        if (u64 amount = (u64(high[bin]) << HALF_BITS) + low[bin]) atomicAdd(&choice.bins[p.stage][bin], amount);
    }
}

DEVICE float noise(const Wanted& wanted, u32 id) {
    auto mix = [](u32 z) {
        z = (z ^ z >> 16) * 0x85ebca6b;
        z = (z ^ z >> 13) * 0xc2b2ae35;
        return z ^ z >> 16;
    };
    float uniform =
        fminf((float(mix(mix(id ^ wanted.noise_key[0]) + wanted.noise_key[1])) + 0.5f) * 0x1p-32f, 1 - 0x1p-23f);
    return -logf(-log1pf(-uniform));
}

KERNEL __launch_bounds__(SAMPLE_THREADS) draw(PARAMETERS Sampler p) {
    admit_next_kernel();
    Wanted wanted = p.step->wanted(blockIdx.x);
    Logits logits(p, wanted);
    // The noise waits in shared memory, or the compiler would put off making it.
    __shared__ float noises[PER_THREAD][SAMPLE_THREADS];
    UNROLL for (int i = 0; i < PER_THREAD; i++) noises[i][threadIdx.x] = noise(wanted, logits.id(i));
    await_inputs();
    if (wanted.temperature == 0) return;
    Choice& choice = p.choices[blockIdx.x];
    float largest = value_of(choice.largest >> 32);
    u32 floor = cut_before(STAGES, choice, wanted, p.width).floor;
    u64 best = 0;
    UNROLL for (int i = 0; i < PER_THREAD; i++) {
        float exponent = (logits.values[i] - largest) / wanted.temperature;
        if (exponent > -infinity() && rank_of(logits.values[i]) >= floor && expf(exponent) >= wanted.min_p) {
            best = Most::of(best, u64(rank_of(exponent + noises[i][threadIdx.x])) << 32 | ~logits.id(i));
        }
    }
    offer(&choice.drawn, best);
}

// A thread for each row.
KERNEL deliver(PARAMETERS Sampler p) {
    u32 row = blockIdx.x * blockDim.x + threadIdx.x, outputs = p.step->outputs;
    await_inputs();
    if (row >= p.rows) return;
    Choice& choice = p.choices[row];
    u32 token = choice.largest == ~0ull ? NOT_FINITE : ~u32(choice.drawn ? choice.drawn : choice.largest);
    if (row < outputs) p.sampled[row] = p.sampled_on_host[row] = token;
    choice.largest = choice.drawn = 0;
}
