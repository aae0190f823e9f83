// Up to four matrices times one token, or times each of a few.

#include "matvec.cuh"

// The grid is blocks × tokens.
template <Formats SET> DEVICE void multiply_tokens(const Product& p) {
    admit_next_kernel();
    const Part& part = p.part_of(blockIdx.x);
    project<SET>(
        p, Tiles(p, part, blockIdx.x - part.first_block, p.block_tiles), p.source(blockIdx.y),
        part.output + u64(blockIdx.y) * part.rows, false, [] { return 0; },
        [&](float gate, float up) { return activate(p.activation, gate) * up; });
}

KERNEL __launch_bounds__(MATVEC_THREADS, 1) matvec(PARAMETERS Product p) { multiply_tokens<BASIC>(p); }
KERNEL __launch_bounds__(MATVEC_THREADS, 1) matvec_extended(PARAMETERS Product p) { multiply_tokens<EVERY_FORMAT>(p); }
