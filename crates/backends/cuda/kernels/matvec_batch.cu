// Up to four matrices times 2 to 16 tokens, in little more than the time of one. The width is a multiple of four.
//
// The tokens are the columns of the tensor cores' right operand, eight at a time. Levels go there as they are, as in
// matvec, and each group's sums are scaled afterwards. One more product takes off all of a chunk's offsets, from the sums
// of the tokens' steps. A warp keeps to one line, which a few warps share, so that its sums stay in registers. The block
// stages the tokens a band of columns at a time, while its rings go on filling.
//
// Where the tokens are larger than a block's weights, reading them would take most of the time. So blocks may take more
// lines and a part of the columns each, and the last to finish adds their sums.

#include "matvec.cuh"

constexpr u32 BATCH_THREADS = 768, CHUNK_COLS = CHUNK_SLABS * SLAB_COLS;

// A chunk's columns of one token, in the order of the right operand. Its size puts neighbours in different banks.
struct __align__(16) TokenChunk {
    u8 halves[CHUNK_SLABS * TOKEN_BYTES];
    u16 step_means[4 * CHUNK_SLABS];
    float scale, squares;
    u8 padding[24];
};

// Half a warp stages one. A lane has four columns of each slab.
struct Staging {
    float4 x[CHUNK_SLABS];

    DEVICE void load(const float* values, u32 chunk, u32 cols) {
        u32 first = chunk * CHUNK_COLS + threadIdx.x % 16 * 4;
        UNROLL for (int i = 0; i < CHUNK_SLABS; i++)
            x[i] = first + i * SLAB_COLS < cols ? *(const float4*)(values + first + i * SLAB_COLS) : float4{};
    }

    // The whole warp calls it. `gains` are the chunk's.
    DEVICE void store(const Product& p, const float* gains, TokenChunk& to) {
        u32 step = threadIdx.x % 16 / 4, t = threadIdx.x % 4;
        float squares = 0, largest = 0, sums[CHUNK_SLABS];
        if (p.gain) {
            UNROLL for (int i = 0; i < CHUNK_SLABS; i++) {
                float4 a = x[i], by = ((const float4*)(gains + i * SLAB_COLS))[threadIdx.x % 16];
                squares += a.x * a.x + a.y * a.y + a.z * a.z + a.w * a.w;
                x[i] = {a.x * by.x, a.y * by.y, a.z * by.z, a.w * by.w};
            }
        }
        UNROLL for (int i = 0; i < CHUNK_SLABS; i++) {
            float4 a = x[i];
            largest = fmaxf(largest, fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(a.z), fabsf(a.w))));
            sums[i] = (a.x + a.y) + (a.z + a.w);
        }
        Range range(over_lanes<Most, 1, 16>(largest));
        squares = over_lanes<Sum, 1, 16>(squares);
        // Lane t ends with its step's sum in slab t.
        auto trade = [&](u32 bit, float low, float high) {
            return (t & bit ? high : low) + __shfl_xor_sync(ALL_LANES, t & bit ? low : high, bit);
        };
        float sum = trade(2, trade(1, sums[0], sums[1]), trade(1, sums[2], sums[3])), by = range.to_half;
        UNROLL for (int i = 0; i < CHUNK_SLABS; i++) {
            *(uint2*)(to.halves + i * TOKEN_BYTES + step / 2 * 64 + 16 * t + step % 2 * 8) = {
                pack(x[i].x * by, x[i].y * by), pack(x[i].z * by, x[i].w * by)};
        }
        to.step_means[4 * t + step] = pack(sum * (by / 16), 0);
        if (threadIdx.x % 16 == 0) *(float2*)&to.scale = {range.from_half, squares};
    }

    // The whole block stages `count` chunks of each token from `first` on, as [chunk][token].
    template <int AT_ONCE> DEVICE static void band(const Product& p, u32 first, u32 count, const float* gains, TokenChunk* to) {
        u32 stride = blockDim.x / 16, end = count * p.tokens;
        ROLLED for (u32 warps_own = 2 * warp_id(); warps_own < end; warps_own += AT_ONCE * stride) {
            Staging loaded[AT_ONCE];
            // A warp's spare half repeats the other's work.
            auto own = [&](int i) { return min(warps_own + i * stride + lane_id() / 16, end - 1); };
            auto chunk = [&](int i) { return own(i) * p.per_token >> 16; };
            UNROLL for (int i = 0; i < AT_ONCE && warps_own + i * stride < end; i++)
                loaded[i].load(p.source(own(i) - chunk(i) * p.tokens).values, first + chunk(i), p.cols);
            UNROLL for (int i = 0; i < AT_ONCE && warps_own + i * stride < end; i++)
                loaded[i].store(p, gains + chunk(i) * CHUNK_COLS, to[own(i)]);
        }
    }
};

// What a warp has found for one token.
struct WarpSums {
    float2 rows[TILE_ROWS / 2];
    float squares, padding;
};

// A lane has two rows of two tokens in every eight, in the order of `mma`, and those tokens' squares.
template <int EIGHTS> struct BatchSums {
    float values[EIGHTS][4] = {}, squares[EIGHTS][2] = {};

    // Adds the products of piece number `index`, whose chunk of the tokens is `staged`.
    template <Format F> DEVICE void add(const u8* piece, Table table, u32 index, const TokenChunk* staged, u32 tokens) {
        constexpr Layout L = layout_of(F);
        u32 lane = lane_id(), t = lane % 4;
        auto token = [&](int eight, u32 within) -> const TokenChunk& { return staged[min(8 * eight + within, tokens - 1)]; };
        Scales<F> scales(piece, lane);
        float dots[EIGHTS][4] = {}, offsets[EIGHTS][4] = {};
        UNROLL for (int i = 0; i < Piece<F>::SLABS; i++) {
            Slab<F> slab;
            slab.load(piece + L.header_bytes + i * L.slab_bytes(), lane, table);
            u32 at = (F == HALF ? index % CHUNK_SLABS : i) * TOKEN_BYTES + 16 * t;
            uint4 x[EIGHTS];
            float c[EIGHTS][4];
            UNROLL for (int step = 0; step < 4; step++) {
                constexpr int GROUP_STEPS = 4 / L.groups;
                u32 a[4];
                slab.template levels<false>(step, a);
                UNROLL for (int n = 0; n < EIGHTS; n++) {
                    if (step % 2 == 0) x[n] = *(const uint4*)(token(n, lane / 4).halves + at + 32 * step);
                    if (step % GROUP_STEPS == 0) c[n][0] = c[n][1] = c[n][2] = c[n][3] = 0;
                    mma(c[n], a, step % 2 ? x[n].z : x[n].x, step % 2 ? x[n].w : x[n].y);
                }
                UNROLL for (int row = 0; row < 2 && (step + 1) % GROUP_STEPS == 0; row++) {
                    float scale = F == HALF ? 1 : __shfl_sync(ALL_LANES, scales.scale[row][step / GROUP_STEPS], i, 4);
                    UNROLL for (int j = 0; j < 2 * EIGHTS; j++)
                        dots[j / 2][2 * row + j % 2] += scale * c[j / 2][2 * row + j % 2];
                }
            }
        }
        constexpr bool IS_SHIFTED = Scales<F>::HAS_OFFSET || L.centre != 0;
        if constexpr (IS_SHIFTED) {
            auto offset = [&](int row, int step) {
                int group = step * L.groups / 4;
                float own = Scales<F>::HAS_OFFSET ? scales.offset[row][group] : -0.0f;
                return L.centre ? L.centre * scales.scale[row][group] + own : own;
            };
            u32 a[4];
            UNROLL for (int i = 0; i < 4; i++) a[i] = pack(offset(i % 2, i / 2 * 2), offset(i % 2, i / 2 * 2 + 1));
            UNROLL for (int n = 0; n < EIGHTS; n++) {
                uint2 means = *(const uint2*)(token(n, lane / 4).step_means + 4 * t);
                mma(offsets[n], a, means.x, means.y);
            }
        }
        UNROLL for (int j = 0; j < 2 * EIGHTS; j++) {
            float2 own = *(const float2*)&token(j / 2, 2 * t + j % 2).scale;
            if (F != HALF || index % CHUNK_SLABS == 0) squares[j / 2][j % 2] += own.y;
            UNROLL for (int row = 0; row < 2; row++) {
                float sum = dots[j / 2][2 * row + j % 2] * Slab<F>::per_level(row);
                if (IS_SHIFTED) sum -= 16 * offsets[j / 2][2 * row + j % 2];
                values[j / 2][2 * row + j % 2] += sum * own.x;
            }
        }
    }

    DEVICE void store(WarpSums* of_tokens, u32 tokens) const {
        UNROLL for (int j = 0; j < 2 * EIGHTS; j++) {
            u32 token = j / 2 * 8 + lane_id() % 4 * 2 + j % 2;
            if (token < tokens) of_tokens[token].rows[lane_id() / 4] = {values[j / 2][j % 2], values[j / 2][2 + j % 2]};
            if (token < tokens && lane_id() < 4) of_tokens[token].squares = squares[j / 2][j % 2];
        }
    }
};

// Waits for the sums of all `ways`, and writes the results. A thread takes two rows of some tokens.
DEVICE void finish_batch(const Product& p, const Tiles& tiles, const WarpSums* all, u32 ways) {
    const Part& part = tiles.part;
    u32 pairs = tiles.count * TILE_ROWS / 2, pair = threadIdx.x % pairs, row = tiles.first_row() + 2 * pair;
    u32 token = threadIdx.x / pairs, token_stride = blockDim.x / pairs;
    bool is_idle = token >= token_stride || row >= part.rows, has_odd = row + 1 < part.rows;
    auto load_residual = [&] {
        const float* own = p.residual + u64(token) * part.rows + row;
        return p.residual && !is_idle && token < p.tokens ? float2{own[0], own[has_odd]} : float2{};
    };
    float2 residual = load_residual();
    Finish own[] = {{part, 0, row}, {part, 0, row + 1}};
    Finish partners[] = {{(&part)[tiles.gated], 0, row}, {(&part)[tiles.gated], 0, row + 1}};
    if (gridDim.y == 1) __syncthreads();
    else if (!arrives_last(p.counters + blockIdx.x, gridDim.y)) return;
    all += (2 * pair / TILE_ROWS << tiles.gated) * ways * p.tokens;
    while (!is_idle && token < p.tokens) {
        float2 sum = {}, partners_sum = {};
        float squares = 0;
        constexpr u32 AT_ONCE = 8;
        ROLLED for (u32 first = 0; first < ways; first += AT_ONCE) {
            float2 of_way[AT_ONCE] = {}, of_partner[AT_ONCE] = {};
            float its_squares[AT_ONCE] = {};
            UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
                const WarpSums* one = all + (first + i) * p.tokens + token;
                if (first + i < ways) of_way[i] = one->rows[pair % 8], its_squares[i] = one->squares;
                if (first + i < ways && tiles.gated) of_partner[i] = one[ways * p.tokens].rows[pair % 8];
            }
            UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
                sum.x += of_way[i].x, sum.y += of_way[i].y, squares += its_squares[i];
                partners_sum.x += of_partner[i].x, partners_sum.y += of_partner[i].y;
            }
        }
        float factor = p.norm_factor(squares), even = own[0].of(sum.x, factor), odd = own[1].of(sum.y, factor);
        if (tiles.gated) {
            even = activate(p.activation, even) * partners[0].of(partners_sum.x, factor);
            odd = activate(p.activation, odd) * partners[1].of(partners_sum.y, factor);
        }
        float* output = part.output + u64(token) * part.rows + row;
        output[0] = even + residual.x;
        if (has_odd) output[1] = odd + residual.y;
        token += token_stride, residual = load_residual();
    }
}

// The grid is blocks of lines × parts of the columns. Shared memory has a band of the tokens, the warps' sums, any
// lattice's table and the rings.
template <int EIGHTS> DEVICE void multiply_batch(const Product& p) {
    admit_next_kernel();
    const Part& part = p.part_of(blockIdx.x);
    Tiles tiles(p, part, blockIdx.x - part.first_block, p.block_tiles);
    u32 first_chunk = blockIdx.y * p.split_slabs / CHUNK_SLABS, end_col = min(p.cols, (blockIdx.y + 1) * p.split_slabs * SLAB_COLS);
    u32 warp = warp_id(), line = warp / p.ways, way = warp % p.ways, first_row = tiles.first_row(), rows = tiles.rows();
    u32 piece = first_chunk * (part.format == HALF ? CHUNK_SLABS : 1) + way;
    u32 pieces = line < tiles.count << tiles.gated ? Lines::pieces_in(part, end_col) : 0;
    u8 *table = dynamic_shared + p.table_at, *ring = table + part.table_bytes + warp * p.depth * part.piece_bytes;
    const u8* own_line = (&part)[line & tiles.gated].tiles + u64(tiles.first + (line >> tiles.gated)) * part.tile_bytes;
    // Read from memory for each token, the gains would double what staging takes.
    u32 chunks = div_ceil(end_col, CHUNK_COLS);
    float* gains = (float*)(dynamic_shared + p.gains_at);
    ROLLED for (u32 at = 4 * threadIdx.x; p.gain && at < (chunks - first_chunk) * CHUNK_COLS; at += 4 * blockDim.x) {
        u32 col = first_chunk * CHUNK_COLS + at;
        copy_16(gains + at, p.gain + min(col, p.cols - 4), col < p.cols);
    }
    commit_copies();
    ROLLED for (u32 slot = 0; slot < p.depth; slot++) {
        u32 bytes = part.piece_bytes, own = piece + slot * p.ways;
        if (own < pieces) fetch_weights(ring + slot * bytes, own_line + own * bytes, bytes);
        commit_copies();
    }
    Table own_table = {};
    if (part.table_bytes) {
        for_one_of<IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_S, IQ1_M>(part.format, [&](auto is) {
            own_table = shared_table<decltype(is)::FORMAT, matvec_copies(decltype(is)::FORMAT)>(table);
        });
    }
    ROLLED for (u32 i = 0; threadIdx.x < rows && i <= tiles.gated; i++) {
        if ((&part)[i].row_scales) prefetch((&part)[i].row_scales + first_row + threadIdx.x);
        if ((&part)[i].bias) prefetch((&part)[i].bias + first_row + threadIdx.x);
    }
    if (p.gain) await_oldest(p.depth + 1), __syncthreads();
    await_inputs();

    BatchSums<EIGHTS> sums;
    TokenChunk* staged = (TokenChunk*)dynamic_shared;
    // `stream_16` says why a lane has its place apart from the slot.
    u32 slot = 0;
    u8 *first_place = ring + 16 * lane_id(), *own_place = first_place;
    ROLLED for (u32 first = first_chunk; first < chunks; first += p.band_chunks) {
        if (first > first_chunk) __syncthreads();
        Staging::band<2 / EIGHTS>(p, first, min(p.band_chunks, chunks - first), gains + (first - first_chunk) * CHUNK_COLS,
                                  staged);
        __syncthreads();
        for_format<EVERY_FORMAT>(part.format, [&](auto is) {
            constexpr Format F = decltype(is)::FORMAT;
            constexpr u32 BYTES = Piece<F>::BYTES, IN_CHUNK = CHUNK_SLABS / Piece<F>::SLABS;
            ROLLED for (u32 end = min(pieces, (first + p.band_chunks) * IN_CHUNK); piece < end; piece += p.ways) {
                await_oldest(p.depth);
                sums.template add<F>(HAS_ASYNC_COPY ? ring + slot : own_line + piece * BYTES, own_table, piece,
                                     staged + (piece / IN_CHUNK - first) * p.tokens, p.tokens);
                __syncwarp();
                u32 next = piece + p.depth * p.ways;
                if (next < pieces) fetch_weights<BYTES, true>(own_place, own_line + next * BYTES);
                commit_copies();
                slot = slot + BYTES == p.depth * BYTES ? 0 : slot + BYTES;
                own_place = slot ? own_place + BYTES : first_place;
            }
        });
    }

    // Sums lie as [line][way][token], where the ways are those of all blocks that share the line.
    u32 ways = gridDim.y * p.ways, warps = blockDim.x / 32;
    WarpSums* all = gridDim.y > 1 ? (WarpSums*)p.partial_sums + blockIdx.x * warps * gridDim.y * p.tokens
                                  : (WarpSums*)(dynamic_shared + p.sums_at);
    if (line < tiles.count << tiles.gated) sums.store(all + (line * ways + blockIdx.y * p.ways + way) * p.tokens, p.tokens);
    finish_batch(p, tiles, all, ways);
}

KERNEL __launch_bounds__(BATCH_THREADS, 1) matvec_8(PARAMETERS Product p) { multiply_batch<1>(p); }
KERNEL __launch_bounds__(BATCH_THREADS, 1) matvec_16(PARAMETERS Product p) { multiply_batch<2>(p); }
