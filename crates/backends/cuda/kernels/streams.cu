// A few tokens' read of several residual streams in two launches, where its nodes would take five. `streams.rs` in the
// core crate has what they compute.
//
// The first product is cut along its columns, a stream to a block, so a block needs only its own stream's update and norm.
// In the second, a block has the gates of 16 columns in every stream, and so can mix them itself.

#include "matvec_reader.cuh"

namespace streams {

constexpr u32 THREADS = 256, WARPS = THREADS / 32;

struct Read {
    Part down, shares, up;                           // `shares` may have no rows.
    const float *x, *update, *update_shares, *gain;  // Without an update, `updated` is missing too.
    float *updated, *output;
    // What the first launch leaves for the second, for each token and stream: its values times their gains, its norm's
    // factor, and its part of the rows of `down` and then of `shares`, which are `narrow_stride` values with their
    // padding.
    float *gained, *factors, *narrow;
    u32 count, width, narrow_stride, depth;
    float epsilon, per_stream, per_column;
    u32 padding;
};

DEVICE float4 four_at(const float* values, u32 index) { return ((const float4*)values)[index]; }

template <class Function> DEVICE float4 each(float4 a, float4 b, Function function) {
    return {function(a.x, b.x), function(a.y, b.y), function(a.z, b.z), function(a.w, b.w)};
}

// The grid is tiles × streams × tokens. The tiles are those of `down`, and then of `shares`.
KERNEL __launch_bounds__(THREADS, 2) narrow_streams(PARAMETERS Read p) {
    constexpr u32 AT_ONCE = 3;
    admit_next_kernel();
    bool is_down = blockIdx.x < p.down.tile_count();
    const Part& part = is_down ? p.down : p.shares;
    u32 tile = is_down ? blockIdx.x : blockIdx.x - p.down.tile_count(), row = tile * TILE_ROWS + threadIdx.x;
    u32 stream = blockIdx.y, own = blockIdx.z * p.count + stream, fours = p.width / 4;
    u8* free = dynamic_shared;
    Token token(free, padded_slabs(p.width));
    Lines lines = {1, Lines::pieces_in(part, p.width)};
    Reader<EVERY_FORMAT> reader(part, lines, {warp_id(), WARPS}, p.depth, free, 1);
    reader.start(part.tiles + u64(tile) * part.tile_bytes + stream * lines.pieces * part.piece_bytes);
    ROLLED for (u32 col = 8 * threadIdx.x; col < p.width; col += 8 * THREADS) prefetch(p.gain + stream * p.width + col);
    Finish finish(part, 0, row);

    reader.run(token, [&](auto is) {
        await_inputs();
        float score = p.update ? p.update_shares[own] : 0, squares = 0;
        ROLLED for (u32 first = threadIdx.x; first < fours; first += AT_ONCE * THREADS) {
            float4 xs[AT_ONCE], updates[AT_ONCE], gains[AT_ONCE];
            UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
                u32 at = min(first + i * THREADS, fours - 1);
                xs[i] = four_at(p.x, own * fours + at), gains[i] = four_at(p.gain, stream * fours + at);
                updates[i] = p.update ? four_at(p.update, blockIdx.z * fours + at) : float4{};
            }
            float share = 2 * sigmoid(score * p.per_stream);
            // One copy of this code is fetched sooner than several.
            ROLLED for (u32 at = first; at < min(first + AT_ONCE * THREADS, fours); at += THREADS) {
                float4 x = each(xs[0], updates[0], [&](float x, float update) { return x + share * update; });
                float4 gained = each(x, gains[0], [](float x, float gain) { return x * gain; });
                squares += (x.x * x.x + x.y * x.y) + (x.z * x.z + x.w * x.w);
                token.store_four<decltype(is)::FORMAT>(at, gained);
                if (blockIdx.x == 0) ((float4*)p.gained)[own * fours + at] = gained;
                if (blockIdx.x == gridDim.x - 1 && p.updated) ((float4*)p.updated)[own * fours + at] = x;
                UNROLL for (u32 i = 1; i < AT_ONCE; i++)
                    xs[i - 1] = xs[i], updates[i - 1] = updates[i], gains[i - 1] = gains[i];
            }
        }
        squares = over_lanes<Sum>(squares);
        if (lane_id() == 0) token.squares[reader.warp] = squares;
        __syncthreads();
    });
    float factor = rsqrtf(over_lanes<Sum, 1, WARPS>(token.squares[lane_id() % WARPS]) * p.per_column + p.epsilon);
    __syncthreads();
    if (threadIdx.x >= TILE_ROWS || row >= part.rows) return;
    float sum = line_sum(reader.partial, 0, threadIdx.x);
    p.narrow[own * p.narrow_stride + (is_down ? row : p.down.rows + row)] = finish.of(sum, factor);
    if (threadIdx.x == 0 && blockIdx.x == 0) p.factors[own] = factor;
}

// The grid is the tiles of one stream × tokens. A thread ends with one column of one stream.
KERNEL __launch_bounds__(THREADS, 2) mix_streams(PARAMETERS Read p) {
    constexpr u32 AT_ONCE = 4;
    admit_next_kernel();
    // Neighbouring lanes have one column, of each stream and then of none up to a power of two.
    u32 lanes = 1;
    while (lanes < p.count) lanes *= 2;
    u32 stream = threadIdx.x % lanes, row = threadIdx.x / lanes;
    bool exists = stream < p.count && row < TILE_ROWS;
    u32 first = blockIdx.y * p.count, rank = p.down.rows, col = blockIdx.x * TILE_ROWS + row;
    u8* free = dynamic_shared;
    Token token(free, padded_slabs(rank));
    Lines lines = {p.count, Lines::pieces_in(p.up, rank), p.width / TILE_ROWS * p.up.tile_bytes};
    Reader<EVERY_FORMAT> reader(p.up, lines, {warp_id(), WARPS}, p.depth, free, p.count);
    reader.start(p.up.tiles + u64(blockIdx.x) * p.up.tile_bytes);
    Finish finish(p.up, 0, stream * p.width + col);

    float gained = 0, factor = 0;
    reader.run(token, [&](auto is) {
        await_inputs();
        if (exists) gained = p.gained[(first + stream) * p.width + col], factor = p.factors[first + stream];
        ROLLED for (u32 at = threadIdx.x; at < padded_slabs(rank) * SLAB_COLS / 4; at += THREADS) {
            float4 sum = {};
            ROLLED for (u32 from = 0; from < p.count; from += AT_ONCE) {
                float4 parts[AT_ONCE];
                UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
                    bool has_part = from + i < p.count && 4 * at < rank;
                    parts[i] = has_part ? four_at(p.narrow + (first + from + i) * p.narrow_stride, at) : float4{};
                }
                UNROLL for (float4 part : parts) sum = each(sum, part, Sum::of);
            }
            auto activated = [&](float x, float) { return activate(SILU, x * p.per_stream); };
            token.store_four<decltype(is)::FORMAT>(at, each(sum, sum, activated));
        }
        // The last threads have the least to do.
        ROLLED for (u32 at = THREADS - 1 - threadIdx.x; blockIdx.x == 0 && at < p.shares.rows; at += THREADS) {
            float sum = 0;
            _Pragma("unroll 4") for (u32 i = 0; i < p.count; i++) sum += p.narrow[(first + i) * p.narrow_stride + rank + at];
            p.shares.output[blockIdx.y * p.shares.rows + at] = sum;
        }
        __syncthreads();
    });
    __syncthreads();
    float gate = finish.of(line_sum(reader.partial, exists ? stream : 0, row % TILE_ROWS), 1);
    float sum = exists ? gained * factor * sigmoid(gate) : 0;
    ROLLED for (u32 bit = 1; bit < lanes; bit *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, bit);
    if (exists && stream == 0) p.output[blockIdx.y * p.width + col] = sum * p.per_stream;
}

}  // namespace streams
