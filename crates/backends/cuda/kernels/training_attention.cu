// Causal flash attention over packed sequences, and its derivative.
//
// Each result is a weighted sum of the rows of another matrix, so one routine makes all four. A block owns 64 rows
// of one head, 16 for each warp, and streams past them the rows that they meet. Nothing is added across blocks,
// so every run gives the same bits. The weights go to F16 under a running power of two for each row.
// The way forward has one matrix on each side at a time, and uses the room of the second for remainders.

#include "training.cuh"

enum Outcome { OF_ATTENTION, OF_QUERY, OF_KEY, OF_VALUE };

struct Attend {
    Matrix query, key, value, attended, gradient, output;
    const uint2* sequences;  // For each row, where its sequence starts and ends.
    // For each head and row: the binary logarithm of its softmax's denominator, and `attended · gradient`.
    float *totals, *means;
    u32 head_dim, window;
    float scale;

    // The rows that a query sees, or that see a key. Neither end ever falls from one row to the next.
    DEVICE uint2 met_by(u32 row, bool is_key) const {
        uint2 sequence = sequences[row];
        if (is_key) return {row, row + min(window, sequence.y - row)};
        return {row + 1 - min(window, row + 1 - sequence.x), row + 1};
    }
};

// A thread for each head of each row.
KERNEL __launch_bounds__(256) train_means(PARAMETERS Attend p) {
    begin();
    u32 heads = p.query.cols / p.head_dim, at = blockIdx.x * 256 + threadIdx.x, row = at / heads, head = at % heads;
    if (row >= p.query.rows) return;
    float sum = 0;
    for (u32 col = head * p.head_dim; col < (head + 1) * p.head_dim; col += 8) {
        Eight a = p.attended.load(row, col), b = p.gradient.load(row, col);
        sum += Eight::each([&](int i) { return a[i] * b[i]; }).folded<Sum>();
    }
    p.means[head * p.query.rows + row] = sum;
}

constexpr u32 ATTEND_THREADS = 128;

// ROWS rows of a head in shared memory, padded to D values and swizzled in pieces of 16 bytes.
template <int D, int ROWS> struct HeadTile {
    uint4 pieces[ROWS * D / 8];

    DEVICE uint4* at(u32 row, u32 piece) { return pieces + row * (D / 8) + (piece ^ row % 8); }

    DEVICE void fetch(const Matrix& from, bool of_remainders, u32 first, u32 head, u32 head_dim) {
        const u16* plane = of_remainders ? from.remainders : (const u16*)from.values;
        UNROLL for (u32 i = 0; i < ROWS * D / 8; i += ATTEND_THREADS) {
            u32 row = (i + threadIdx.x) / (D / 8), piece = threadIdx.x % (D / 8);
            bool inside = first + row < from.rows && 8 * piece < head_dim;
            u32 place = inside ? (first + row) * from.cols + head * head_dim + 8 * piece : 0;
            copy_16(at(row, piece), plane + place, inside);
        }
    }

    // The dot products of the warp's rows of `own` with these.
    DEVICE void dots(HeadTile<D, 64>& own, float (&sums)[ROWS / 2]) {
        u32 lane = lane_id();
        UNROLL for (int k = 0; k < D / 8; k += 2) {
            uint4 four = load_matrices(own.at(threadIdx.x / 32 * 16 + lane % 16, k + lane / 16));
            u32 a[4] = {four.x, four.y, four.z, four.w};
            UNROLL for (int n = 0; n < ROWS / 8; n += 2) {
                uint4 b = load_matrices(at(8 * (n + lane / 16) + lane % 8, k + lane / 8 % 2));
                mma(sums + 4 * n, a, b.x, b.y);
                mma(sums + 4 * n + 4, a, b.z, b.w);
            }
        }
    }

    DEVICE void add_weighted(const u32 (&weights)[ROWS / 16][4], float (&sums)[D / 2]) {
        UNROLL for (int k = 0; k < ROWS / 16; k++) {
            UNROLL for (int n = 0; n < D / 8; n += 2) {
                uint4 b = load_matrices_transposed(at(16 * k + lane_id() % 16, n + lane_id() / 16));
                mma(sums + 4 * n, weights[k], b.x, b.y);
                mma(sums + 4 * n + 4, weights[k], b.z, b.w);
            }
        }
    }
};

// The scales of a row in its side's two matrices, and a query's total and mean.
struct __align__(16) RowNotes {
    float scales[2], total, mean;
};

template <int D, Outcome OUTCOME> DEVICE void attend(const Attend& p) {
    constexpr bool OWNS_KEYS = OUTCOME == OF_KEY || OUTCOME == OF_VALUE;
    constexpr bool OF_SCORES = OUTCOME == OF_QUERY || OUTCOME == OF_KEY;
    constexpr bool FORWARD = OUTCOME == OF_ATTENTION;
    constexpr int ROWS = 4096 / D, SUMMED = OF_SCORES ? 0 : 1;
    struct Shared {
        HeadTile<D, ROWS> met[2][2];
        RowNotes notes[2][64];
        HeadTile<D, 64> own[2];
    };
    Shared& shared = *(Shared*)dynamic_shared;
    begin();

    // Queries go with the gradient, and keys with the values.
    auto matrix = [&](bool of_keys, int which) -> const Matrix& {
        return of_keys ? (which ? p.value : p.key) : (which ? p.gradient : p.query);
    };
    u32 count = p.query.rows, group = p.query.cols / p.key.cols, heads = p.output.cols / p.head_dim;
    auto notes_of = [&](bool of_keys, u32 head, u32 row) {
        RowNotes notes = {{matrix(of_keys, 0).scales[row], 0}, 0, 0};
        if (of_keys || !FORWARD) notes.scales[1] = matrix(of_keys, 1).scales[row];
        if (!of_keys && !FORWARD) notes.total = p.totals[head * count + row], notes.mean = p.means[head * count + row];
        return notes;
    };
    // The rows that meet the most others start first.
    u32 head = blockIdx.x % heads, number = OWNS_KEYS ? blockIdx.x / heads : (gridDim.x - 1 - blockIdx.x) / heads;
    u32 first_own = 64 * number, lowest = p.met_by(first_own, OWNS_KEYS).x;
    u32 tiles = div_ceil(p.met_by(min(first_own + 63, count - 1), OWNS_KEYS).y - lowest, ROWS);
    u32 steps = OWNS_KEYS ? tiles * group : tiles, t = lane_id() % 4;
    // The way forward has keys in stage 0 and values in stage 1. On the way back the stages take turns.
    auto fetch = [&](u32 step, u32 stage) {
        u32 first = lowest + step % tiles * ROWS, other = OWNS_KEYS ? head * group + step / tiles : head / group;
        UNROLL for (int i = 0; i < 2; i++)
            shared.met[stage][i].fetch(matrix(!OWNS_KEYS, FORWARD ? stage : i), FORWARD && i, first, other, p.head_dim);
        commit_copies();
        return notes_of(!OWNS_KEYS, other, min(first + threadIdx.x % ROWS, count - 1));
    };
    UNROLL for (int i = 0; i < (OUTCOME == OF_VALUE ? 1 : 2); i++)
        shared.own[i].fetch(matrix(OWNS_KEYS, !FORWARD && i), FORWARD && i, first_own, head, p.head_dim);
    RowNotes next = fetch(0, 0), own[2];
    uint2 met[2];
    UNROLL for (int h = 0; h < 2; h++) {
        u32 row = min(first_own + threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * h, count - 1);
        own[h] = notes_of(OWNS_KEYS, head, row), met[h] = p.met_by(row, OWNS_KEYS);
        own[h].scales[0] *= 1.44269504089f * p.scale;
    }

    float sums[D / 2] = {}, highest[2] = {-1e30f, -1e30f}, totals[2] = {}, largest[2] = {};
    ROLLED for (u32 step = 0; step < steps; step++) {
        if (threadIdx.x < ROWS) shared.notes[step % 2][threadIdx.x] = next;
        await_copies<0>();
        __syncthreads();
        if (FORWARD) fetch(step, 1);
        else if (step + 1 < steps) next = fetch(step + 1, (step + 1) % 2);
        auto& tile = shared.met[FORWARD ? 0 : step % 2];
        u32 first = lowest + step % tiles * ROWS;
        const RowNotes* others = shared.notes[step % 2] + 2 * t;
        float weights[ROWS / 2] = {}, gradients[ROWS / 2] = {}, fades[2] = {1, 1}, most[2] = {};
        if (FORWARD) tile[0].dots(shared.own[1], weights), tile[1].dots(shared.own[0], weights);
        tile[0].dots(shared.own[0], weights);
        if (OF_SCORES) tile[1].dots(shared.own[1], gradients);
        UNROLL for (int i = 0; i < ROWS / 2; i++)
            weights[i] *= own[i / 2 % 2].scales[0] * others[i / 4 * 8 + i % 2].scales[0];
        if (first < met[1].x || first + ROWS > met[0].y) {
            UNROLL for (int i = 0; i < ROWS / 2; i++) {
                uint2 range = met[i / 2 % 2];
                if (first + i / 4 * 8 + 2 * t + i % 2 - range.x >= range.y - range.x) weights[i] = -infinity();
            }
        }
        UNROLL for (int h = 0; h < 2 && FORWARD; h++) {
            float raised = highest[h];
            UNROLL for (int i = 0; i < ROWS / 4; i++) raised = fmaxf(raised, weights[i / 2 * 4 + 2 * h + i % 2]);
            raised = over_lanes<Most, 1, 4>(raised);
            fades[h] = fast_exp2(highest[h] - raised);
            own[h].total = highest[h] = raised, totals[h] *= fades[h];
        }
        UNROLL for (int i = 0; i < ROWS / 2; i++) {
            int h = i / 2 % 2;
            const RowNotes &other = others[i / 4 * 8 + i % 2], &query = OWNS_KEYS ? other : own[h];
            float weight = fast_exp2(weights[i] - query.total);
            totals[h] += weight;
            if (OF_SCORES) weight *= gradients[i] * own[h].scales[1] * other.scales[1] - query.mean;
            weights[i] = weight * other.scales[SUMMED];
            most[h] = fmaxf(most[h], fabsf(weights[i]));
        }
        u32 halves[ROWS / 16][4];
        UNROLL for (int h = 0; h < 2; h++) {
            Range before(largest[h]), now(largest[h] = fmaxf(largest[h] * fades[h], over_lanes<Most, 1, 4>(most[h])));
            float factor = fades[h] * before.from_half * now.to_half;
            UNROLL for (int i = 0; i < D / 4; i++) sums[i / 2 * 4 + 2 * h + i % 2] *= factor;
            UNROLL for (int n = 0; n < ROWS / 8; n++) {
                const float* pair = weights + 4 * n + 2 * h;
                halves[n / 2][n % 2 * 2 + h] = pack(pair[0] * now.to_half, pair[1] * now.to_half);
            }
        }
        if (FORWARD) {
            await_copies<0>();
            __syncthreads();
            if (step + 1 < steps) next = fetch(step + 1, 0);
            UNROLL for (int i = 0; i < 2; i++) shared.met[1][i].add_weighted(halves, sums);
        } else {
            tile[SUMMED].add_weighted(halves, sums);
        }
    }

    UNROLL for (int h = 0; h < 2; h++) {
        u32 row = first_own + threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * h;
        float factor = Range(largest[h]).from_half * (OF_SCORES ? p.scale : 1);
        if (FORWARD) {
            float total = over_lanes<Sum, 1, 4>(totals[h]);
            if (row < count && t == 0) p.totals[head * count + row] = highest[h] + log2f(total);
            factor /= total;
        }
        float* output = (float*)p.output.values + row * p.output.cols + head * p.head_dim + 2 * t;
        UNROLL for (int n = 0; n < D / 8; n++) {
            if (row < count && 8 * n < p.head_dim)
                *(float2*)(output + 8 * n) = {sums[4 * n + 2 * h] * factor, sums[4 * n + 2 * h + 1] * factor};
        }
    }
}

#define ATTEND(NAME, D, OUTCOME) \
    KERNEL __launch_bounds__(ATTEND_THREADS, D == 64 ? 3 : 2) NAME##_##D(PARAMETERS Attend p) { attend<D, OUTCOME>(p); }
#define ATTEND_AND_BACK(D)                \
    ATTEND(train_attend, D, OF_ATTENTION) \
    ATTEND(train_query_back, D, OF_QUERY) \
    ATTEND(train_key_back, D, OF_KEY)     \
    ATTEND(train_value_back, D, OF_VALUE)

ATTEND_AND_BACK(64)
ATTEND_AND_BACK(128)
ATTEND_AND_BACK(256)
