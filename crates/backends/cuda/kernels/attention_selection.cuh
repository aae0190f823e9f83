// The positions that an indexer has chosen for a token.
//
// One token counts them from 0, as if they were its whole context, and gathers each unit from wherever its rows lie.
// Spans go over every key as usual, under a mask.
#pragma once

#include "heads.cuh"

// An entry is a position's page × PAGE_TOKENS, plus its place in that page.
constexpr u32 NO_ENTRY = ~0u;

struct Selection {
    const Attention& p;
    const float* groups;
    // The positions of the first `listed` numbers are in chosen groups, and those up to `last` follow the complete ones.
    u32 position, listed, last;

    DEVICE Selection(const Attention& p, u32 row, u32 position)
        : p(p),
          groups(p.groups + u64(row) * p.chosen),
          position(position),
          listed(min((position + 1) >> p.group_bits, p.chosen) << p.group_bits),
          last(listed + within_group(position + 1) - 1) {}

    DEVICE u32 within_group(u32 number) const { return number & ((1 << p.group_bits) - 1); }

    DEVICE u32 position_of(u32 number) const {
        if (number >= listed) return position - (last - number);
        return (u32(groups[number >> p.group_bits]) << p.group_bits) + within_group(number);
    }

    // The token's own has none, since the cache may not have it yet.
    DEVICE u32 entry(const u32* pages, u32 number) const {
        u32 seen = number <= last ? position_of(number) : position;
        return seen == position ? NO_ENTRY : pages[seen / PAGE_TOKENS * p.tables] * PAGE_TOKENS + seen % PAGE_TOKENS;
    }
};

// Where an entry's key lies, in a cache of which `first_page` is one head's first page.
template <int WIDTH> DEVICE const u16* entry_at(const u16* first_page, u32 kv_heads, u32 entry) {
    return first_page + (u64(entry / PAGE_TOKENS) * kv_heads * 2 * PAGE_TOKENS + entry % PAGE_TOKENS) * WIDTH;
}

// A block for each row. A row past the masks' end is one that attends alone.
KERNEL mask_groups(PARAMETERS Attention p) {
    admit_next_kernel();
    Selection selection(p, blockIdx.x, p.step->row(blockIdx.x).position);
    u64* masks = p.masks + u64(blockIdx.x) * p.mask_stride;
    await_inputs();
    if (selection.position / PAGE_TOKENS >= p.mask_stride) return;
    for (u32 page = threadIdx.x; page < p.mask_stride; page += blockDim.x) masks[page] = 0;
    __syncthreads();
    u64 group = ~0ull >> (64 - (1 << p.group_bits));
    for (u32 number = threadIdx.x << p.group_bits; number <= selection.last; number += blockDim.x << p.group_bits) {
        u32 first = selection.position_of(number);
        atomicOr(masks + first / PAGE_TOKENS, group << first % PAGE_TOKENS);
    }
}
