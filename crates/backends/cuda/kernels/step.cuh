// A step as the gpu crate's `step` module lays it out, with its length in the header.
//
// A replayed graph may launch more blocks than the step has rows. Those repeat the last row, or do nothing.
// Among the spans, and among the runs, those of sequences with one token come first, unless the step has few tokens.
#pragma once

#include "base.cuh"

constexpr u32 FEW_TOKENS = 16, PAGE_TOKENS = 64, SAMPLED = 1u << 31, NO_STATE = ~0u;

struct __align__(16) Row {
    u32 token, position;
    u32 pages;  // Where its sequence's page tables start. They are interleaved.
    u32 rope_position;
};

// Up to 64 rows of one sequence, and the rows of that whole sequence.
struct __align__(16) Span {
    u32 row, count, sequence_row, sequence_end;
};

// All rows of a sequence that has recurrent state, and its slots.
struct __align__(16) Run {
    u32 row, count, read, write;
};

struct __align__(16) Wanted {
    u32 row, top_k, noise_key[2];
    float temperature, top_p, min_p, repeat_penalty;
    u32 penalties, penalty_count, mask, sequence_end;  // A mask at 0 allows every token.
};

struct __align__(16) Step {
    u32 tokens, outputs, wanted_entry, span_entry;
    u32 spans, segments_at, words, run_entry;

    DEVICE const u32* at(u32 word) const { return &tokens + word; }
    DEVICE Row row(u32 index) const { return row_or_padding(min(index, tokens - 1)); }
    // This need not wait for the header, but means nothing past the last row.
    DEVICE Row row_or_padding(u32 index) const { return ((const Row*)(this + 1))[index]; }
    DEVICE u32 segment(u32 index) const { return at(segments_at)[min(index, tokens - 1)]; }
    DEVICE Span span(u32 index) const { return ((const Span*)at(4 * span_entry))[index]; }
    DEVICE Wanted wanted(u32 index) const { return ((const Wanted*)at(4 * wanted_entry))[min(index, outputs - 1)]; }
    DEVICE Run run(u32 index) const { return ((const Run*)at(4 * run_entry))[1 + index]; }

    // The run of several tokens that starts at `row`, in a step with so many `singles`.
    DEVICE Run run_at(u32 row, u32 singles) const {
        u32 low = singles, high = *at(4 * run_entry);
        while (high - low > 1) {
            u32 middle = (low + high) / 2;
            if (run(middle).row <= row) low = middle;
            else high = middle;
        }
        return run(low);
    }
};

struct Fetch {
    const uint4* from;
    uint4* to;
};

// Copies the step from the host's memory, which in a graph is quicker than the copy engine. The first 16 bytes of each
// thread are asked for together with the length. Reads of one address there take turns, a microsecond each.
KERNEL fetch_step(PARAMETERS Fetch p) {
    __shared__ u32 words;
    u32 at = blockIdx.x * blockDim.x + threadIdx.x;
    uint4 first = blockIdx.x == 0 ? __ldcv(p.from + at) : uint4{};
    if (threadIdx.x == 1) words = blockIdx.x == 0 ? first.z : __ldcv(&((const Step*)p.from)->words);
    __syncthreads();
    for (; at < div_ceil(words, 4); at += gridDim.x * blockDim.x) p.to[at] = at < blockDim.x ? first : __ldcv(p.from + at);
}
