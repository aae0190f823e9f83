// Experts for a few tokens, each of which reads its own experts as matvec does: two launches after the router's.
//
// Each block of `experts_up` finds its own expert among the scores, which is quicker than a launch that does it once.
// One more block writes the choices down, and `experts_down` cannot start before that block has ended. So it knows
// its experts before it waits, and has its first weights in shared memory when its input arrives. The shared expert
// is one launch ahead: its gate and up are beside the router, and its down is beside the others' gate and up.
//
// The kernels for the extended formats also take extended routing, gating and biases, whatever the format.

#include "matvec.cuh"
#include "routing.cuh"

// The grid is blocks × tokens. After the first block come the shared expert's, which can start early.
template <Formats SET> DEVICE void gates_and_ups(const Experts& p) {
    const Product& product = p.product;
    auto await_choice = [&](u32 ranks) {
        await_inputs();
        return p.routing.choose<SET != BASIC>(blockIdx.y, ranks, p.weighing);
    };
    if (blockIdx.x == 0) {
        if (SET != BASIC) p.weighing.prefetch_tables(p.routing.count);
        if (warp_id() == 0) p.routing.write(blockIdx.y, await_choice(p.routing.chosen));
        return __threadfence();
    }
    bool is_shared = blockIdx.x < product.parts[0].first_block;
    const Part& part = product.parts[2 * is_shared];
    u32 token = blockIdx.y, block = blockIdx.x - part.first_block, row = token, rank = 0;
    Source source = {p.shared_input + u64(token) * product.shared_cols, nullptr, product.shared_cols};
    if (!is_shared) {
        rank = block / product.run_blocks;
        block %= product.run_blocks, row = token * p.routing.chosen + rank, source = product.source(token);
    }
    admit_next_kernel();
    // Those of the thread's row, if the block has so many.
    float gate_bias = 0, up_bias = 0;
    auto choose = [&] {
        u32 expert = __shfl_sync(ALL_LANES, await_choice(rank + 1).expert, rank);
        if (SET != BASIC && p.gate_biases) {
            u32 own_row = min(block * product.block_tiles * TILE_ROWS + threadIdx.x, part.rows - 1);
            u64 at = p.bias_row(token, rank, expert) * part.rows + own_row;
            gate_bias = p.gate_biases[at], up_bias = p.up_biases[at];
        }
        return expert;
    };
    auto join = [&](float gate, float up) {
        return SET == BASIC ? activate(product.activation, gate) * up : p.gating(gate + gate_bias, up + up_bias);
    };
    Tiles tiles(product, part, block, product.block_tiles << is_shared);
    project<SET>(product, tiles, source, part.output + u64(row) * part.rows, !is_shared, choose, join);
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
    Tiles tiles(product, part, blockIdx.x, product.block_tiles);
    u32 first_row = tiles.first_row(), rows = tiles.rows();
    u8* free = dynamic_shared + rank * Token::bytes(slabs);
    Token token(free, slabs);
    Reader<SET> reader(part, tiles.lines(product.cols), team, product.depth, dynamic_shared + chosen * Token::bytes(slabs),
                       product.block_tiles);
    tiles.start(reader, choice.expert);

    Addend addend = {};
    if (part.row_scales && lane_id() < rows) prefetch(part.row_scales + tiles.expert_row + first_row + lane_id());
    const float* biases = nullptr;
    if (SET != BASIC && p.down_biases && team.warp == 0) {
        biases = p.down_biases + p.bias_row(index, rank, choice.expert) * part.rows + first_row;
        if (4 * lane_id() < rows) prefetch(biases + 4 * lane_id());
    }
    reader.run(token, [&](auto is) {
        await_inputs();
        if (threadIdx.x < rows) addend = p.addend(index, first_row + threadIdx.x);
        const float* input = product.input + u64(index * chosen + rank) * product.cols;
        token.stage<decltype(is)::FORMAT, 2>({input, nullptr, product.cols}, slabs, team);
        team.warps == 1 && !is_lattice(decltype(is)::FORMAT) ? __syncwarp() : __syncthreads();
    });
    __syncwarp();
    for (u32 row = lane_id(); row < rows; row += 32) {
        float& own = partial_sums(reader.partial, row / TILE_ROWS, warp)[row % TILE_ROWS];
        own *= choice.weight * Finish(part, tiles.expert_row, first_row + row).scale;
        if (biases) own += choice.weight * biases[row];
    }
    __syncthreads();
    if (threadIdx.x >= rows) return;
    float sum = line_sum(reader.partial, threadIdx.x / TILE_ROWS, threadIdx.x % TILE_ROWS);
    p.output[u64(index) * part.rows + first_row + threadIdx.x] = sum + addend.value();
}

#define EXPERTS(NAME, WORK) \
    KERNEL __launch_bounds__(MATVEC_THREADS, 1) NAME(PARAMETERS Experts p) { WORK(p); }

EXPERTS(experts_up, gates_and_ups<BASIC>)
EXPERTS(experts_up_extended, gates_and_ups<EVERY_FORMAT>)
EXPERTS(experts_down, downs<BASIC>)
EXPERTS(experts_down_extended, downs<EVERY_FORMAT>)
