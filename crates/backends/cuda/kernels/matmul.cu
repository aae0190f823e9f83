// Matrices times many tokens, on the tensor cores.
//
// Weights are the left operand: each of a block's eight warps streams its own TILES tiles and unpacks them
// in registers, once for TOKENS tokens. The tokens are the right operand, shared by the block. On Hopper the
// two warpgroups drift apart, so that one unpacks while the other multiplies. When there are too few blocks
// to fill the card, several share the columns and the last to finish adds their sums. For experts, a table says which
// matrix each run of tokens takes.

#pragma once

#include "product.cuh"

constexpr u32 MATMUL_THREADS = 256, MATMUL_WARPS = MATMUL_THREADS / 32;

// A block for each token.
KERNEL __launch_bounds__(512) prepare_tokens(PARAMETERS Product p) {
    begin();
    float scale = prepare_token(p, p.source(blockIdx.x), [&](const Inputs& inputs, u32 step, Range range) {
        inputs.store(p, blockIdx.x, step, range);
    });
    if (threadIdx.x == 0) p.token_scales[blockIdx.x] = scale;
}

// The right operands of two steps, for eight of a run's tokens.
DEVICE uint4 load_tokens(const u8* run, int eight, int half) {
    u32 lane = lane_id();
    return load_matrices(run + (8 * eight + lane % 8) * TOKEN_BYTES + 16 * ((4 * half + lane / 8) ^ lane % 8));
}

template <int TILES, int TOKENS> struct Tiling {
    // Two of the smaller blocks share a multiprocessor on Hopper.
    static constexpr bool ALONE = TILES == 2 && TOKENS >= 64;
    static constexpr int SHARED_BYTES = 1024 * (HOPPER ? (ALONE ? 227 : 112) : HAS_ASYNC_COPY ? 99 : 32);
    static constexpr int MOST_STAGES = 8, BARRIER_BYTES = HOPPER ? MOST_STAGES * 12 : 0;

    // The warp's tiles, and the block's tokens and slabs.
    const u8* tiles[TILES];
    const u8* tokens;
    u64 slab_stride;
    u32 first_slab, slabs;

    template <Format F> DEVICE void accumulate(float (&sums)[TILES][TOKENS / 2]) const {
        constexpr Layout L = layout_of(F);
        constexpr int SLOT = HAS_ASYNC_COPY ? L.header_bytes + L.slab_bytes() : 0, RUN = TOKENS * TOKEN_BYTES;
        // Turing has no room for a lattice's table, and reads it where it lies.
        constexpr int ROOM = SHARED_BYTES - BARRIER_BYTES - (HAS_ASYNC_COPY ? table_bytes(F) : 0);
        constexpr int FITTING = ROOM / (RUN + MATMUL_WARPS * TILES * SLOT);
        constexpr int STAGES = !HAS_ASYNC_COPY ? 2 : FITTING < MOST_STAGES ? FITTING : MOST_STAGES;
        static_assert(STAGES >= 2 && FITTING >= STAGES);
        u32 lane = lane_id();
        u8* ring = dynamic_shared + STAGES * (RUN + warp_id() * TILES * SLOT);

        auto fetch_tiles = [&](u32 i, u32 stage) {
            UNROLL for (int m = 0; m < TILES && i < slabs; m++) {
                const u8* from = tiles[m] + slab_offset<F>(first_slab + i);
                u8* to = ring + (stage * TILES + m) * SLOT + 16 * lane;
                if (i % CHUNK_SLABS == 0) fetch_weights<L.header_bytes, false>(to, from - L.header_bytes);
                fetch_weights<L.slab_bytes(), false>(to + L.header_bytes, from);
            }
        };
#if HOPPER
        u64* filled = (u64*)(dynamic_shared + SHARED_BYTES - BARRIER_BYTES);
        u32* readers_done = (u32*)(filled + MOST_STAGES);
        auto fetch_tokens = [&](u32 i, u32 stage) {
            if (i < slabs) bulk_copy(dynamic_shared + stage * RUN, tokens + i * slab_stride, RUN, filled + stage);
        };
        if (threadIdx.x < STAGES) create_barrier(filled + threadIdx.x), readers_done[threadIdx.x] = 0;
#else
        auto fetch_tokens = [&](u32 i, u32 stage) {
            UNROLL for (u32 first = 0; first < RUN && i < slabs; first += 16 * MATMUL_THREADS) {
                u32 at = first + 16 * threadIdx.x;
                if (at < RUN) copy_16(dynamic_shared + stage * RUN + at, tokens + i * slab_stride + at);
            }
        };
#endif
        ROLLED for (u32 i = 0; i < STAGES - 1; i++) fetch_tiles(i, i), commit_copies();
        Table table = global_table<F>();
        if constexpr (is_lattice(F) && HAS_ASYNC_COPY) table = shared_table<F>(dynamic_shared + ROOM);
        __syncthreads();
        await_inputs();
        if (HOPPER && threadIdx.x < STAGES) fetch_tokens(threadIdx.x, threadIdx.x);
        if (!HOPPER) {
            ROLLED for (u32 i = 0; i < STAGES - 1; i++) fetch_tokens(i, i);
            commit_copies();
            await_copies<0>();
        }

        u32 factors[TILES][2][L.groups];
        ROLLED for (u32 i = 0, stage = 0, before = STAGES - 1, parity = 0; i < slabs; i++) {
            await_copies<STAGES - 2>();
            if (HOPPER) {
                __syncwarp();
            } else {
                __syncthreads();
                fetch_tiles(i + STAGES - 1, before);
                fetch_tokens(i + STAGES - 1, before);
                commit_copies();
            }

            u32 a[TILES][4][4];
            UNROLL for (int m = 0; m < TILES; m++) {
                const u8* bytes = HAS_ASYNC_COPY ? ring + (stage * TILES + m) * SLOT + L.header_bytes
                                                 : tiles[m] + slab_offset<F>(first_slab + i);
                Slab<F> slab;
                slab.load(bytes, lane, table);
                if (F != HALF && i % CHUNK_SLABS == 0) {
                    Scales<F> scales(bytes - L.header_bytes, lane);
                    UNROLL for (int j = 0; j < 2 * L.groups; j++) {
                        factors[m][j % 2][j / 2] = pack(scales.scale[j % 2][j / 2], -scales.offset[j % 2][j / 2]);
                    }
                }
                u32 own[2] = {};
                UNROLL for (int step = 0; step < 4; step++) {
                    UNROLL for (int row = 0; row < 2 && F != HALF && step * L.groups % 4 == 0; row++) {
                        own[row] = __shfl_sync(ALL_LANES, factors[m][row][step * L.groups / 4], i % CHUNK_SLABS, 4);
                    }
                    slab.weights(step, own[0], own[1], a[m][step]);
                }
            }

            const u8* run = dynamic_shared + stage * RUN;
#if HOPPER
            await_phase(filled + stage, parity);
            UNROLL for (int j = 0; j < TILES * 16; j++) pin(a[j / 16][j / 4 % 4][j % 4]);
            open_products();
            UNROLL for (int step = 0; step < 4; step++) {
                UNROLL for (int m = 0; m < TILES; m++)
                    group_product(sums[m], a[m][step], describe_rows(run) + 2 * step);
            }
            commit_products();
            // While they run, the stage before is filled again: its tokens by the last warp to have left it.
            if (i > 0 && lane == 0 && atomicInc(readers_done + before, MATMUL_WARPS - 1) == MATMUL_WARPS - 1) {
                fetch_tokens(i + STAGES - 1, before);
            }
            __syncwarp();
            fetch_tiles(i + STAGES - 1, before);
            commit_copies();
            await_products();
            UNROLL for (int j = 0; j < TILES * TOKENS / 2; j++) pin(sums[j / (TOKENS / 2)][j % (TOKENS / 2)]);
#else
            UNROLL for (int half = 0; half < 2; half++) {
                UNROLL for (int n = 0; n < TOKENS / 8; n++) {
                    uint4 b = load_tokens(run, n, half);
                    UNROLL for (int m = 0; m < TILES; m++) mma(sums[m] + 4 * n, a[m][2 * half], b.x, b.y);
                    UNROLL for (int m = 0; m < TILES; m++) mma(sums[m] + 4 * n, a[m][2 * half + 1], b.z, b.w);
                }
            }
#endif
            before = stage;
            if (++stage == STAGES) stage = 0, parity ^= 1;
        }
    }

    // Whether this block now holds the sums of all that shared its columns.
    DEVICE static bool gather(const Product& p, float (&sums)[TILES][TOKENS / 2]) {
        constexpr int FOURS = TILES * TOKENS / 8;
        auto place = [&](u32 split, int i) {
            return (float4*)p.partial_sums + ((blockIdx.x * gridDim.y + split) * FOURS + i) * MATMUL_THREADS +
                   threadIdx.x;
        };
        auto four = [&](int i) { return sums[i / (TOKENS / 8)] + i % (TOKENS / 8) * 4; };
        UNROLL for (int i = 0; i < FOURS; i++) {
            float* c = four(i);
            __stcg(place(blockIdx.y, i), float4{c[0], c[1], c[2], c[3]});
            c[0] = c[1] = c[2] = c[3] = 0;
        }
        if (!arrives_last(p.counters + blockIdx.x, gridDim.y)) return false;
        constexpr int AT_ONCE = FOURS >= 16 ? 1 : 16 / FOURS;
        ROLLED for (u32 first = 0; first < gridDim.y; first += AT_ONCE) {
            UNROLL for (int j = 0; j < AT_ONCE * FOURS; j++) {
                u32 split = first + j / FOURS;
                float4 part = split < gridDim.y ? __ldcg(place(split, j % FOURS)) : float4{};
                float* c = four(j % FOURS);
                c[0] += part.x, c[1] += part.y, c[2] += part.z, c[3] += part.w;
            }
        }
        return true;
    }

    // Turns a tile's sums into values. A lane has rows `row` and `row + 1` of two tokens in every eight.
    DEVICE static void finish(const Product& p, const Part& part, u32 expert_row, u32 row, u32 token,
                              float (&sums)[TOKENS / 2]) {
        Finish even(part, expert_row, row), odd(part, expert_row, row + 1);
        UNROLL for (int n = 0; n < TOKENS / 8; n++) {
            float2 scales = *(const float2*)(p.token_scales + token + 8 * n);
            float* c = sums + 4 * n;
            c[0] = even.of(c[0], scales.x), c[1] = even.of(c[1], scales.y);
            c[2] = odd.of(c[2], scales.x), c[3] = odd.of(c[3], scales.y);
        }
    }

    DEVICE static void store(const Product& p, const Part& part, u32 row, u32 first_token, u32 end,
                             float (&sums)[TOKENS / 2]) {
        if (row >= part.rows) return;
        u32 width = part.rows;
        int tokens_left = end - first_token;
        auto each = [&](auto* matrix, auto visit) {
            matrix += u64(first_token) * width + row;
            UNROLL for (int i = 0; i < TOKENS / 4; i++) {
                if (i / 2 * 8 + i % 2 < tokens_left)
                    visit(matrix, sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]);
                matrix += i % 2 ? 7 * width : width;
            }
        };
        // All loads come before the first store, which for all the compiler knows could change them.
        if (width % 2 == 0) {
            if (p.residual)
                each(p.residual, [](const float* at, float& even, float& odd) {
                    float2 residual = *(const float2*)at;
                    even += residual.x, odd += residual.y;
                });
            each(part.output, [](float* at, float even, float odd) { *(float2*)at = {even, odd}; });
        } else {
            // The last row has no neighbour, and stands in for it.
            bool next = row + 1 < width;
            if (p.residual)
                each(p.residual, [=](const float* at, float& even, float& odd) { even += at[0], odd += at[next]; });
            each(part.output, [=](float* at, float even, float odd) { at[0] = even, at[next] = next ? odd : even; });
        }
    }

    // Blocks that follow each other take the same rows, so that weights come from memory once. With `run_blocks` they take
    // the same tokens. `multiply` adds the products of a warp's tiles of a part to its sums.
    template <class Multiply> DEVICE static void run(const Product& p, Multiply multiply) {
        admit_next_kernel();
        u32 period = p.run_blocks ? p.run_blocks : p.padded_tokens / TOKENS;
        u32 slow = blockIdx.x / period, fast = blockIdx.x % period, block = p.run_blocks ? fast : slow;
        ExpertRun run = {(p.run_blocks ? slow : fast) * TOKENS, p.tokens, 0, false};
        if (p.runs) {
            // See `gather_tokens` for why the table can be read this early.
            uint4 words = __ldcg((const uint4*)p.runs + slow);
            run = {words.x, words.y, words.z, words.w};
        }
        const Part& part = p.runs ? p.parts[2 * run.is_shared] : p.part_of(block);
        bool gated = TILES == 2 && p.activation != NO_ACTIVATION;
        auto tile = [&](int m) {
            return ((block - part.first_block) * (gated ? 1 : TILES) + (gated ? 0 : m)) * MATMUL_WARPS + warp_id();
        };
        if (run.first == run.end || tile(0) - warp_id() >= part.tile_count()) return;

        Tiling own;
        u32 expert_row = part.expert_row(run.expert);
        UNROLL for (int m = 0; m < TILES; m++) {
            u64 own_tile = expert_row / TILE_ROWS + min(tile(m), part.tile_count() - 1);
            own.tiles[m] = (&part)[gated * m].tiles + own_tile * part.tile_bytes;
        }
        own.first_slab = blockIdx.y * p.split_slabs;
        own.slabs = min(p.split_slabs, div_ceil(run.is_shared ? p.shared_cols : p.cols, SLAB_COLS) - own.first_slab);
        own.slab_stride = u64(p.padded_tokens) * TOKEN_BYTES;
        own.tokens = p.halves + own.first_slab * own.slab_stride + run.first * TOKEN_BYTES;
        float sums[TILES][TOKENS / 2] = {};
        multiply(own, part, sums);
        if (gridDim.y > 1 && !gather(p, sums)) return;

        u32 token = run.first + lane_id() % 4 * 2, rows[TILES];
        UNROLL for (int m = 0; m < TILES; m++) {
            rows[m] = tile(m) * TILE_ROWS + lane_id() / 4 * 2;
            finish(p, (&part)[gated * m], expert_row, rows[m], token, sums[m]);
        }
        auto apply_gate = [&](Activation activation) {
            UNROLL for (int i = 0; i < TOKENS / 2; i++)
                sums[0][i] = activate(activation, sums[0][i]) * sums[TILES - 1][i];
        };
        if (gated) p.activation == SILU ? apply_gate(SILU) : apply_gate(p.activation);
        UNROLL for (int m = 0; m < TILES; m++) {
            if (m == 0 || !gated) store(p, part, rows[m], token, run.end, sums[m]);
        }
    }

    template <Formats SET> DEVICE static void run(const Product& p) {
        run(p, [](const Tiling& own, const Part& part, float (&sums)[TILES][TOKENS / 2]) {
            for_format<SET>(part.format, [&](auto is) { own.template accumulate<decltype(is)::FORMAT>(sums); });
        });
    }
};

#define MATMUL(NAME, SET, TILES, TOKENS)                                             \
    KERNEL __launch_bounds__(MATMUL_THREADS, (Tiling<TILES, TOKENS>::ALONE ? 1 : 2)) \
        NAME##_##TILES##x##TOKENS(PARAMETERS Product p) {                            \
        Tiling<TILES, TOKENS>::run<SET>(p);                                          \
    }

MATMUL(matmul, BASIC, 1, 32)
MATMUL(matmul, BASIC, 1, 64)
MATMUL(matmul, BASIC, 1, 128)
MATMUL(matmul, BASIC, 2, 16)
MATMUL(matmul, BASIC, 2, 32)
MATMUL(matmul, BASIC, 2, 64)
MATMUL(matmul, BASIC, 2, 128)

// The extended formats have only the sizes that experts and gates need, which halves their code.
MATMUL(matmul_extended, EXTENDED, 2, 16)
MATMUL(matmul_extended, EXTENDED, 2, 32)
MATMUL(matmul_extended, EXTENDED, 2, 64)
MATMUL(matmul_extended, EXTENDED, 2, 128)
