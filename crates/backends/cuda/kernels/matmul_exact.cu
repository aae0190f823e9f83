// F32 matrices times tokens, with 22 bits of each operand where matmul has 11.
//
// An operand is its F16 plus its remainder, so the tensor cores add three products: all but that of the two
// remainders. Blocks, tiles and runs are matmul's. Nothing is pipelined, since only experts in F32 come here.

#include "matmul.cu"

constexpr int EXACT_TILES = 2, EXACT_TOKENS = 32;

// The remainders of two weights as F16, from their counts.
DEVICE u32 weight_remainders(u32 halves, u32 counts) {
    return pack(short(counts) * remainder_unit(halves), short(counts >> 16) * remainder_unit(halves >> 16));
}

// Adds a slab of one tile. Tensor cores round their sums towards zero, so each slab starts from nothing.
DEVICE void add_exactly(float (&sums)[EXACT_TOKENS / 2], const Slab<HALF>& halves, const Slab<HALF>& counts,
                        const u8* tokens, const u8* token_remainders) {
    float own[EXACT_TOKENS / 2] = {};
    UNROLL for (int step = 0; step < 4; step++) {
        u32 a[4], rest[4];
        halves.levels<false>(step, a), counts.levels<false>(step, rest);
        UNROLL for (int i = 0; i < 4; i++) rest[i] = weight_remainders(a[i], rest[i]);
        UNROLL for (int n = 0; n < EXACT_TOKENS / 8; n++) {
            auto add = [&](const u32 (&left)[4], uint4 b) {
                mma(own + 4 * n, left, step % 2 ? b.z : b.x, step % 2 ? b.w : b.y);
            };
            uint4 b = load_tokens(tokens, n, step / 2);
            add(rest, b), add(a, load_tokens(token_remainders, n, step / 2)), add(a, b);
        }
    }
    UNROLL for (int i = 0; i < EXACT_TOKENS / 2; i++) sums[i] += own[i];
}

KERNEL __launch_bounds__(MATMUL_THREADS, 2) matmul_exact(PARAMETERS Product p) {
    using Exact = Tiling<EXACT_TILES, EXACT_TOKENS>;
    static_assert(EXACT_TOKENS * TOKEN_BYTES == MATMUL_THREADS * sizeof(uint4));
    __shared__ uint4 tokens[2][MATMUL_THREADS];
    Exact::run(p, [&](const Exact& own, const Part& part, float (&sums)[EXACT_TILES][EXACT_TOKENS / 2]) {
        await_inputs();
        ROLLED for (u32 i = 0; i < own.slabs; i++) {
            Slab<HALF> halves[EXACT_TILES], counts[EXACT_TILES];
            UNROLL for (int m = 0; m < EXACT_TILES; m++) {
                // A gate's partner has its shape, so its remainders are as far from its tiles.
                const u8* slab = own.tiles[m] + slab_offset<HALF>(own.first_slab + i);
                halves[m].load(slab, lane_id()), counts[m].load(slab + (part.remainders - part.tiles), lane_id());
            }
            u64 at = own.tokens - p.halves + i * own.slab_stride + sizeof(uint4) * threadIdx.x;
            uint4 rounded = __ldcg((const uint4*)(p.halves + at)), rest = __ldcg((const uint4*)(p.remainders + at));
            __syncthreads();
            tokens[0][threadIdx.x] = rounded, tokens[1][threadIdx.x] = rest;
            __syncthreads();
            UNROLL for (int m = 0; m < EXACT_TILES; m++)
                add_exactly(sums[m], halves[m], counts[m], (const u8*)tokens[0], (const u8*)tokens[1]);
        }
    });
}
