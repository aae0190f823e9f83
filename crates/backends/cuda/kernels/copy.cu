// Copies a few runs of bytes in one launch: values to and from the host's memory, which in a graph is quicker than the
// copy engine, and experts from the card's cache.

#include "base.cuh"

constexpr u32 MOST_COPIES = 20;

struct CopiedRun {
    const uint4* from;
    uint4* to;
    u64 count;
};

struct CopiedRuns {
    CopiedRun runs[MOST_COPIES];
};

// The grid is blocks × runs. It admits no kernel early, so what follows may read its work at once.
KERNEL copy_runs(PARAMETERS CopiedRuns p) {
    const CopiedRun& run = p.runs[blockIdx.y];
    for (u64 at = blockIdx.x * blockDim.x + threadIdx.x; at < run.count; at += gridDim.x * blockDim.x) {
        run.to[at] = __ldcv(run.from + at);
    }
}
