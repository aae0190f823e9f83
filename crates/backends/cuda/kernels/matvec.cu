// Up to four matrices times one token, or times each of a few.

#include "matvec.cuh"

// The grid is blocks × tokens.
template <Formats SET> DEVICE void multiply_tokens(const Product& p) {
    admit_next_kernel();
    const Part& part = p.part_of(blockIdx.x);
    Lines lines(p, part, 0, blockIdx.x - part.first_block, p.block_tiles, p.cols);
    project<SET>(p, lines, p.source(blockIdx.y), part.output + u64(blockIdx.y) * part.rows);
}

KERNEL __launch_bounds__(MATVEC_THREADS, 1) matvec(PARAMETERS Product p) { multiply_tokens<BASIC>(p); }
KERNEL __launch_bounds__(MATVEC_THREADS, 1) matvec_extended(PARAMETERS Product p) { multiply_tokens<EVERY_FORMAT>(p); }
