// Experts for a few tokens, each of which reads its own experts as matvec does: two launches after the router's.
//
// Each block of `experts_up` finds its own expert among the scores, which is quicker than a launch that does it once.
// One more block writes the choices down, and `experts_down` cannot start before that block has ended. So it knows
// its experts before it waits, and has its first weights in shared memory when its input arrives. The shared expert
// is one launch ahead: its gate and up are beside the router, and its down is beside the others' gate and up.

#include "matvec.cuh"
#include "routing.cuh"

// The grid is blocks × tokens. After the first block come the shared expert's, which can start early.
template <Formats SET> DEVICE void gates_and_ups(const Experts& p) {
    const Product& product = p.product;
    if (blockIdx.x == 0) {
        await_inputs();
        if (warp_id() == 0) p.routing.write(blockIdx.y, p.routing.choose(blockIdx.y, p.routing.chosen));
        return __threadfence();
    }
    bool is_shared = blockIdx.x < product.parts[0].first_block;
    const Part& part = product.parts[2 * is_shared];
    u32 token = blockIdx.y, block = blockIdx.x - part.first_block, row = token, expert = 0;
    Source source = {p.shared_input + u64(token) * product.shared_cols, nullptr, product.shared_cols};
    if (!is_shared) {
        u32 rank = block / product.run_blocks;
        block %= product.run_blocks, row = token * p.routing.chosen + rank, source = product.source(token);
        await_inputs();
        expert = __shfl_sync(ALL_LANES, p.routing.choose(token, rank + 1).expert, rank);
    }
    admit_next_kernel();
    Lines lines(product, part, expert, block, product.block_tiles << is_shared, source.cols);
    project<SET>(product, lines, source, part.output + u64(row) * part.rows);
}

// The grid is blocks × tokens. A block has a team of warps for each chosen expert, and adds up what they find.
template <Formats SET> DEVICE void downs(const Experts& p) {
    admit_next_kernel();
    const Product& product = p.product;
    const Part& part = product.parts[0];
    u32 index = blockIdx.y, chosen = p.routing.chosen, warp = warp_id(), warps = blockDim.x / 32;
    Team team = {warp % (warps / chosen), warps / chosen};
    u32 rank = warp / team.warps, slabs = padded_slabs(product.cols);
    Chosen choice = p.routing.read(index, rank);
    const Lines lines(product, part, choice.expert, blockIdx.x, product.block_tiles, product.cols);
    u32 first_row = lines.first_tile * TILE_ROWS, rows = lines.rows();
    u8* free = dynamic_shared + rank * Token::bytes(slabs);
    Token token(free, slabs);
    float* partial = (float*)(dynamic_shared + chosen * Token::bytes(slabs));
    u8* rings = (u8*)(partial + product.block_tiles * warps * TILE_ROWS);

    Addend addend = {};
    if (part.row_scales && lane_id() < rows) prefetch(part.row_scales + lines.expert_row + first_row + lane_id());
    for_format<SET>(part.format, [&](auto is) {
        stream<decltype(is)::FORMAT>(lines, team, token, partial, rings, product.depth, [&] {
            await_inputs();
            if (threadIdx.x < rows) addend = p.addend(index, first_row + threadIdx.x);
            const float* input = product.input + u64(index * chosen + rank) * product.cols;
            token.stage<2>({input, nullptr, product.cols}, slabs, team);
            team.warps == 1 ? __syncwarp() : __syncthreads();
        });
    });
    __syncwarp();
    for (u32 row = lane_id(); row < rows; row += 32) {
        partial_sums(partial, row / TILE_ROWS, warp)[row % TILE_ROWS] *=
            choice.weight * Finish(part, lines.expert_row, first_row + row).scale;
    }
    __syncthreads();
    if (threadIdx.x >= rows) return;
    float sum = line_sum(partial, threadIdx.x / TILE_ROWS, threadIdx.x % TILE_ROWS);
    p.output[u64(index) * part.rows + first_row + threadIdx.x] = sum + addend.value();
}

#define EXPERTS(NAME, WORK) \
    KERNEL __launch_bounds__(MATVEC_THREADS, 1) NAME(PARAMETERS Experts p) { WORK(p); }

EXPERTS(experts_up, gates_and_ups<BASIC>)
EXPERTS(experts_up_extended, gates_and_ups<EVERY_FORMAT>)
EXPERTS(experts_down, downs<BASIC>)
EXPERTS(experts_down_extended, downs<EXTENDED>)
