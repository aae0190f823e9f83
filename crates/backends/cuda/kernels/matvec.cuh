// Matrices times one token: all of decode's bytes, so the aim is to keep the memory bus full.
#pragma once

#include "matvec_reader.cuh"

// A block's tiles of a part, or of one expert in it. With an activation the first part is a gate, whose tiles alternate
// with those of the second.
struct Tiles {
    const Part& part;
    u32 gated, first, count, expert_row = 0;

    DEVICE Tiles(const Product& p, const Part& part, u32 block, u32 block_tiles)
        : part(part),
          gated(p.activation != NO_ACTIVATION && &part == p.parts),
          first(block * block_tiles),
          count(min(block_tiles, part.tile_count() - first)) {}

    DEVICE u32 first_row() const { return first * TILE_ROWS; }
    DEVICE u32 rows() const { return min(part.rows - first_row(), count * TILE_ROWS); }
    DEVICE Lines lines(u32 cols) const { return {count << gated, Lines::pieces_in(part, cols), part.tile_bytes, gated}; }

    template <Formats SET> DEVICE void start(Reader<SET>& reader, u32 expert) {
        expert_row = part.expert_row(expert);
        u64 skipped = u64(expert_row / TILE_ROWS + first) * part.tile_bytes;
        reader.start(part.tiles + skipped, (&part)[gated].tiles + skipped);
    }
};

// What a row needs besides its sums. The block's first rows have theirs in shared memory before the sums
// are done, so that no trip to memory follows the last product.
struct Extras {
    Finish own, partner;
    float residual;

    DEVICE Extras(const Product& p, const Tiles& tiles, u32 row)
        : own(tiles.part, tiles.expert_row, row),
          partner((&tiles.part)[tiles.gated], tiles.expert_row, row),
          residual(p.residual && row < tiles.part.rows ? p.residual[row] : 0) {}
};

constexpr u32 EARLY_ROWS = 128;

// A block's whole work: its `tiles` times `source`, into the row `output`. If they are an expert's, `choose` waits for the
// inputs and says whose. `join` makes one value of a gate's and its partner's.
template <Formats SET, class Choose, class Join>
DEVICE void project(const Product& p, Tiles tiles, const Source& source, float* output, bool is_expert, Choose choose,
                    Join join) {
    const Part& part = tiles.part;
    Team team = {warp_id(), blockDim.x / 32};
    u32 slabs = padded_slabs(source.cols), first_row = tiles.first_row(), rows = tiles.rows();
    Extras* early = (Extras*)dynamic_shared;
    u8* free = (u8*)(early + EARLY_ROWS);
    Token token(free, slabs);
    Lines lines = tiles.lines(source.cols);
    Reader<SET> reader(part, lines, team, p.depth, free, lines.count);
    if (!is_expert) tiles.start(reader, 0);

    // The last threads have the least of the token to stage.
    u32 from_end = blockDim.x - 1 - threadIdx.x;
    ROLLED for (u32 col = 8 * threadIdx.x; source.gain && col < source.cols; col += 8 * blockDim.x)
        prefetch(source.gain + col);
    ROLLED for (u32 i = 0; !is_expert && from_end < rows && i <= tiles.gated; i++) {
        if ((&part)[i].row_scales) prefetch((&part)[i].row_scales + first_row + from_end);
        if ((&part)[i].bias) prefetch((&part)[i].bias + first_row + from_end);
    }
    reader.run(token, [&](auto is) {
        if (is_expert) tiles.start(reader, choose());
        else await_inputs();
        if (from_end < min(rows, EARLY_ROWS)) early[from_end] = Extras(p, tiles, first_row + from_end);
        token.stage<decltype(is)::FORMAT, 1>(source, slabs, team);
        __syncthreads();
    });

    float factor = 1;
    if (source.gain) factor = p.norm_factor(over_lanes<Sum>(lane_id() < team.warps ? token.squares[lane_id()] : 0));
    __syncthreads();
    for (u32 row = threadIdx.x; row < rows; row += blockDim.x) {
        Extras extras = row < min(blockDim.x, EARLY_ROWS) ? early[row] : Extras(p, tiles, first_row + row);
        u32 line = row / TILE_ROWS << tiles.gated;
        auto sum = [&](u32 line) { return line_sum(reader.partial, line, row % TILE_ROWS); };
        float value = extras.own.of(sum(line), factor);
        if (tiles.gated) value = join(value, extras.partner.of(sum(line + 1), factor));
        output[first_row + row] = value + extras.residual;
    }
}
