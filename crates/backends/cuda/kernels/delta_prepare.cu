// The part of the chunked delta rule that needs no state. delta_chunks.cuh has the formulas.
//
// A block convolves two heads of one chunk, 16 rows in each warp with all their loads under way at once. The block
// with a key and its query goes on to T and P for each value head that reads them. T is inverted on the tensor
// cores, from the diagonal outwards. No entry of it or of any step towards it is above 1, so F16 holds them all.

#include "delta_chunks.cuh"

namespace delta {

constexpr u32 PREPARE_THREADS = 2 * GROUP_THREADS, WARP_ROWS = 16, SQUARES = CHUNK / 16;

// Shared memory has the keys and the queries as F16, and then what that rounding left out of each.
constexpr u32 HEAD_BYTES = 2 * PANEL_BYTES, REMAINDERS = 2 * HEAD_BYTES;

// A token that leaves less than 2 to this power leaves nothing. The bound keeps sums of exponents precise.
constexpr float LOWEST_EXPONENT = -64;

// The strengths and decays of one value head over a chunk. Lane l has tokens 2l and 2l + 1.
struct Gates {
    Fading fading;
    float strengths[2], exponents[2];

    DEVICE Gates(const DeltaNet& p, const Span& span, u32 head) : fading(p, head) {
        UNROLL for (u32 i = 0; i < 2; i++) {
            u64 place = u64(span.row + min(2 * lane_id() + i, span.count - 1)) * p.value_heads + head;
            strengths[i] = p.strength[place], exponents[i] = p.decay[place];
        }
    }

    // Turns what was loaded into strengths, and exponents that are summed from the chunk's start.
    DEVICE void evaluate(const Span& span) {
        UNROLL for (u32 i = 0; i < 2; i++) {
            strengths[i] = sigmoid(strengths[i]);
            exponents[i] = 2 * lane_id() + i < span.count ? fmaxf(fading.exponent(exponents[i]), LOWEST_EXPONENT) : 0;
        }
        float sum = exponents[0] + exponents[1];
        UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
            float before = __shfl_up_sync(ALL_LANES, sum, distance);
            if (lane_id() >= distance) sum += before;
        }
        exponents[0] = sum - exponents[1], exponents[1] = sum;
    }

    DEVICE static float of_token(const float (&values)[2], u32 token) {
        float even = __shfl_sync(ALL_LANES, values[0], token / 2), odd = __shfl_sync(ALL_LANES, values[1], token / 2);
        return token % 2 ? odd : even;
    }
};

// 16 × 16 sums as two `mma` leave them.
struct Square {
    float at[8];

    DEVICE static u32 row(int i) { return lane_id() / 4 + i / 2 % 2 * 8; }
    DEVICE static u32 col(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

    DEVICE uint4 left() const {
        return {pack(at[0], at[1]), pack(at[2], at[3]), pack(at[4], at[5]), pack(at[6], at[7])};
    }

    DEVICE uint4 right() const {
        uint4 a = left();
        return {transposed(a.x), transposed(a.y), transposed(a.z), transposed(a.w)};
    }

    DEVICE void add_product(uint4 a, uint4 b) {
        mma(at, {a.x, a.y, a.z, a.w}, b.x, b.y), mma(at + 4, {a.x, a.y, a.z, a.w}, b.z, b.w);
    }

    // (I - this)⁻¹, where this is zero from the diagonal up. Each round doubles the blocks that are done.
    DEVICE Square inverse() const {
        Square done;
        UNROLL for (int i = 0; i < 8; i++) done.at[i] = row(i) == col(i) ? 1 : (row(i) ^ col(i)) == 1 ? at[i] : 0;
        UNROLL for (u32 size = 2; size < 16; size *= 2) {
            Square between, half = {};
            UNROLL for (int i = 0; i < 8; i++) between.at[i] = (row(i) ^ col(i)) / size == 1 ? at[i] : 0;
            half.add_product(done.left(), between.right());
            done.add_product(half.left(), done.right());
        }
        return done;
    }

    // Calls `store(row, col, pair)` for each of the lane's pairs in a left operand.
    template <class Store> DEVICE static void spread(uint4 a, Store store) {
        store(row(0), col(0), a.x), store(row(2), col(2), a.y), store(row(4), col(4), a.z), store(row(6), col(6), a.w);
    }
};

// Writes T from the first four warps and P from the others, without the squares above the diagonal. `gates` are those
// of the first value head.
DEVICE void make_triangles(const DeltaNet& p, const Span& span, u32 key_head, Gates gates) {
    u8* panels = dynamic_shared;
    u32 band = warp_id() % SQUARES, is_query = warp_id() / SQUARES;
    Square dots[SQUARES] = {};
    UNROLL for (u32 step = 0; step < DIM / 16; step++) {
        uint4 a = load_square(panels + is_query * HEAD_BYTES, band, step);
        UNROLL for (u32 j = 0; j < SQUARES; j++) {
            if (j > band) continue;
            uint4 b = load_square(panels, j, step);
            dots[j].add_product(a, {b.x, b.z, b.y, b.w});
            // A head that forgets fast gives little but its latest scores, and the norm then magnifies their errors.
            if (!is_query || j < band) continue;
            dots[j].add_product(load_square(panels + REMAINDERS + HEAD_BYTES, band, step), {b.x, b.z, b.y, b.w});
            b = load_square(panels + REMAINDERS, j, step);
            dots[j].add_product(a, {b.x, b.z, b.y, b.w});
        }
    }
    for (u32 member = 0; member < p.group(); member++) {
        Gates own = gates;
        if (member + 1 < p.group()) gates = Gates(p, span, p.value_head(key_head, member + 1));
        own.evaluate(span);
        float exponents[2], weights[2];
        UNROLL for (int h = 0; h < 2; h++) {
            u32 token = 16 * band + Square::row(2 * h);
            exponents[h] = Gates::of_token(own.exponents, token);
            weights[h] = is_query ? 1 : -Gates::of_token(own.strengths, token);
        }
        // The first panel now gets I - T⁻¹, but with T's own squares on the diagonal.
        __syncthreads();
        uint4 results[SQUARES] = {};
        UNROLL for (u32 j = 0; j < SQUARES; j++) {
            if (j > band) continue;
            Square square;
            UNROLL for (int i = 0; i < 8; i++) {
                float earlier = __shfl_sync(ALL_LANES, own.exponents[i % 2], 8 * j + Square::col(i) / 2);
                float value = dots[j].at[i] * weights[i / 2 % 2] * fast_exp2(exponents[i / 2 % 2] - earlier);
                square.at[i] = j < band || Square::col(i) < Square::row(i) + is_query ? value : 0;
            }
            if (!is_query && j == band) square = square.inverse();
            results[j] = square.left();
            if (is_query) continue;
            Square::spread(results[j], [&](u32 row, u32 col, u32 pair) {
                *(u32*)(panels + panel_offset(16 * band + row, 2 * j + col / 8) + col % 8 * 2) = pair;
            });
        }
        __syncthreads();
        u16* rows = triangles(p, p.value_head(key_head, member), span.row + 16 * band) + is_query * CHUNK;
        UNROLL for (int j = SQUARES - 1; j >= 0; j--) {
            if (j > band) continue;
            if (!is_query && j < band) {
                Square sum = {}, square = {};
                UNROLL for (int k = j + 1; k < SQUARES; k++) {
                    if (k <= band) sum.add_product(results[k], load_square_transposed(panels, k, j));
                }
                square.add_product(sum.left(), load_square_transposed(panels, j, j));
                results[j] = square.left();
            }
            Square::spread(results[j], [&](u32 row, u32 col, u32 pair) {
                if (16 * band + row < span.count) *(u32*)(rows + row * DIM + 16 * j + col) = pair;
            });
        }
    }
}

// The grid is chunks × (key heads and then pairs of value heads).
KERNEL __launch_bounds__(PREPARE_THREADS, 2) delta_prepare(PARAMETERS DeltaNet p) {
    admit_next_kernel();
    Span span = p.step->span(p.singles + blockIdx.x);
    u32 second = warp_id() / SQUARES, first = warp_id() % SQUARES * WARP_ROWS, lane = lane_id();
    Role role = blockIdx.y >= p.key_heads ? VALUE : second ? QUERY : KEY;
    u32 head = role == VALUE ? 2 * (blockIdx.y - p.key_heads) + second : blockIdx.y;
    if (role == VALUE && (head >= p.value_heads || first >= span.count)) return;
    u32 channel = p.first_channel(role, head), skipped = span.row - span.sequence_row;
    // Only a run's first rows read its slot.
    Run run = skipped + first == 0 ? p.step->run_at(span.sequence_row, p.singles) : Run{span.sequence_row};
    u32 start = p.step->row(span.sequence_row).position;
    float taps[TAPS][4], x[TAPS - 1 + WARP_ROWS][4];
    load_rows(taps, p, p.width(role), [&](int back) { return p.tap(back) ? p.tap(back) + channel : nullptr; });

    await_inputs();
    load_rows(x, p, p.width(role), [&](int r) -> const float* {
        int token = first + r - (TAPS - 1);
        if (r >= TAPS - 1) return p.input + u64(span.row + min(token, int(span.count) - 1)) * p.channels + channel;
        const float* row = p.input_row(run, start, int(skipped) + min(token, int(span.count) - 1));
        return row ? row + channel : nullptr;
    });
    Gates gates(p, span, role == VALUE ? head : p.value_head(head, 0));
    UNROLL for (int r = 0; r < WARP_ROWS; r++) {
        UNROLL for (int i = 0; i < 4; i++) {
            float sum = 0;
            UNROLL for (int back = 0; back < TAPS; back++) sum += taps[back][i] * x[r + TAPS - 1 - back][i];
            x[r][i] = activate(SILU, sum);
        }
    }
    uint2* rows = (uint2*)prepared(p, role, head, span.row + first) + lane;
    auto store = [&](int r, float factor) {
        UNROLL for (int i = 0; i < 4; i++) x[r][i] *= factor;
        uint2 four = {pack(x[r][0], x[r][1]), pack(x[r][2], x[r][3])};
        if (first + r < span.count) rows[r * DIM / 4] = four;
        return four;
    };
    float sizes[WARP_ROWS];
    if (role != VALUE) {
        UNROLL for (int r = 0; r < WARP_ROWS; r++) sizes[r] = over_lanes<Sum>(sum_of_squares(x[r]));
        UNROLL for (int r = 0; r < WARP_ROWS; r++) {
            uint2 four = store(r, rsqrtf(sizes[r] + LENGTH_EPSILON));
            float2 low = unpack(four.x), high = unpack(four.y);
            u8* own = dynamic_shared + second * HEAD_BYTES + panel_offset(first + r, lane / 2) + lane % 2 * 8;
            *(uint2*)own = four;
            *(uint2*)(own + REMAINDERS) = {pack(x[r][0] - low.x, x[r][1] - low.y),
                                           pack(x[r][2] - high.x, x[r][3] - high.y)};
        }
        __syncthreads();
        return make_triangles(p, span, head, gates);
    }
    UNROLL for (int r = 0; r < WARP_ROWS; r++) {
        float largest = fmaxf(fmaxf(fabsf(x[r][0]), fabsf(x[r][1])), fmaxf(fabsf(x[r][2]), fabsf(x[r][3])));
        sizes[r] = over_lanes<Most>(largest);
    }
    float own_sizes[2] = {};
    UNROLL for (int r = 0; r < WARP_ROWS; r++) {
        store(r, Range(sizes[r]).to_half);
        if (lane == (first + r) / 2) own_sizes[r % 2] = sizes[r];
    }
    gates.evaluate(span);
    float whole = __shfl_sync(ALL_LANES, gates.exponents[1], 31);
    UNROLL for (u32 i = 0; i < 2; i++) {
        u32 token = 2 * lane + i;
        if (token - first >= WARP_ROWS || token >= span.count) continue;
        *factors(p, head, span.row + token) = {gates.strengths[i], fast_exp2(gates.exponents[i]),
                                               fast_exp2(whole - gates.exponents[i]), Range(own_sizes[i]).from_half};
    }
}

}  // namespace delta
