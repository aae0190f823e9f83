// Matrices times one token: all of decode's bytes, so the aim is to keep the memory bus full.
//
// A block owns a few tiles. Its warps take their chunks in turn, and each streams them through its own ring
// in shared memory. The rings fill while the kernel before still runs. Levels go to the tensor cores as they
// are, after one mask; the eight columns of the right operand hold a chunk's eight groups of inputs, so
// that each lane ends with the sums of one slab and unpacks only that slab's scales.
#pragma once

#include "product.cuh"

constexpr u32 MATVEC_THREADS = 512, MOST_DEPTH = 4;

// The warps that share some lines, and this warp's place among them.
struct Team {
    u32 warp, warps;
};

DEVICE u32 padded_slabs(u32 cols) { return div_ceil(cols, CHUNK_SLABS * SLAB_COLS) * CHUNK_SLABS; }

// The token in shared memory, padded to whole chunks: F16 in the order of the right operand, the sum of
// each step, and a power of two for each slab.
struct Token {
    u8* halves;
    float *sums, *scales, *squares;

    DEVICE static u32 bytes(u32 slabs) { return (128 + 16 + 4) * slabs + MATVEC_THREADS / 8; }

    DEVICE Token(u8*& free, u32 slabs) {
        halves = free;
        sums = (float*)(halves + 128 * slabs);
        scales = sums + 4 * slabs;
        squares = scales + slabs;
        free += bytes(slabs);
    }

    DEVICE void store(u32 step, const Inputs& inputs, Range range) {
        float sum = 0;
        UNROLL for (int t = 0; t < 4; t++) {
            uint2 four = {inputs.pair(4 * t, range), inputs.pair(4 * t + 2, range)};
            *(uint2*)(halves + step / 2 * 64 + 16 * t + step % 2 * 8) = four;
            sum += (unpack(four.x).x + unpack(four.x).y) + (unpack(four.y).x + unpack(four.y).y);
        }
        sums[step] = sum;
        if (step % 4 == 0) scales[step / 4] = range.from_half;
    }

    // The whole team calls it. A thread loads AT_ONCE steps before it uses the first.
    template <int AT_ONCE> DEVICE void stage(const Source& source, u32 slabs, Team team) {
        float own_squares = 0;
        u32 stride = 32 * team.warps;
        for (u32 first = 32 * team.warp; first < 4 * slabs; first += AT_ONCE * stride) {
            float x[AT_ONCE][16];
            UNROLL for (int i = 0; i < AT_ONCE; i++) source.load(first + i * stride + lane_id(), x[i]);
            UNROLL for (int i = 0; i < AT_ONCE && first + i * stride < 4 * slabs; i++) {
                u32 step = first + i * stride + lane_id();
                Inputs inputs(source, step, x[i]);
                Range range(over_lanes<Most, 1, 4>(inputs.largest));
                own_squares += inputs.squares;
                if (step < 4 * slabs) store(step, inputs, range);
            }
        }
        if (source.gain) own_squares = over_lanes<Sum>(own_squares);
        if (lane_id() == 0) squares[team.warp] = own_squares;
    }
};

// What a warp takes at a time: a chunk, or one slab of F16.
template <Format F> struct Piece {
    static constexpr Layout L = layout_of(F);
    static constexpr int SLABS = F == HALF ? 1 : CHUNK_SLABS, BYTES = L.header_bytes + SLABS * L.slab_bytes();

    Scales<F> scales;
    Slab<F> slabs[SLABS];

    DEVICE Piece(const u8* bytes, Table table) : scales(bytes, lane_id()) {
        UNROLL for (int i = 0; i < SLABS; i++)
            slabs[i].load(bytes + L.header_bytes + i * L.slab_bytes(), lane_id(), table);
    }

    // Adds the piece's products to the sums of two rows, each of which is spread over four lanes.
    DEVICE void multiply(const Token& token, u32 index, float (&sums)[2]) const {
        u32 t = lane_id() % 4, own_slab = F == HALF ? index : index * SLABS + t;
        uint4 x = ((const uint4*)token.halves)[index * 8 * SLABS + lane_id() % (8 * SLABS)];
        constexpr int GROUPS = F == HALF ? 2 : L.groups, STEPS = 4 / GROUPS;
        float dots[2][GROUPS] = {};
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            float is_own = t == slab;
            UNROLL for (int group = 0; group < GROUPS; group++) {
                float c[4] = {};
                UNROLL for (int step = group * STEPS; step < (group + 1) * STEPS; step++) {
                    u32 a[4];
                    slabs[slab].template levels<false>(step, a);
                    mma(c, a, step % 2 ? x.z : x.x, step % 2 ? x.w : x.y);
                }
                UNROLL for (int row = 0; row < 2; row++) dots[row][group] += is_own * c[2 * row + group * STEPS / 2];
            }
        }
        float4 of_step = ((const float4*)token.sums)[own_slab];
        float x_sums[4] = {of_step.x, of_step.y, of_step.z, of_step.w};
        if (GROUPS == 2) x_sums[0] += x_sums[1], x_sums[1] = x_sums[2] + x_sums[3];
        UNROLL for (int row = 0; row < 2; row++) {
            float sum = 0;
            UNROLL for (int group = 0; group < GROUPS; group++) {
                float dot = dots[row][group] * Slab<F>::per_level(row);
                if constexpr (L.centre != 0) dot -= L.centre * x_sums[group];
                if constexpr (F == HALF) sum += dot;
                else sum += scales.scale[row][group] * dot;
                if constexpr (Scales<F>::HAS_OFFSET) sum -= scales.offset[row][group] * x_sums[group];
            }
            sums[row] += sum * token.scales[own_slab];
        }
    }
};

// A team's work: lines of pieces. A line is a tile. With an activation the first part is a gate, whose tiles
// alternate with those of the second.
struct Lines {
    const Part& part;
    u32 gated, expert_row, first_tile, count, pieces;

    // Those of block number `block` of the part, or of one expert in it.
    DEVICE Lines(const Product& p, const Part& part, u32 expert, u32 block, u32 block_tiles, u32 cols)
        : part(part),
          gated(p.activation != NO_ACTIVATION && &part == p.parts),
          expert_row(part.expert_row(expert)),
          first_tile(block * block_tiles),
          count(min(block_tiles, part.tile_count() - first_tile) << gated),
          pieces(div_ceil(cols, part.format == HALF ? SLAB_COLS : CHUNK_SLABS * SLAB_COLS)) {}

    DEVICE u32 rows() const { return min(part.rows - first_tile * TILE_ROWS, (count >> gated) * TILE_ROWS); }

    DEVICE const u8* start(u32 line) const {
        u64 tile = expert_row / TILE_ROWS + first_tile + (line >> gated);
        return (line & gated ? (&part)[1].tiles : part.tiles) + tile * part.tile_bytes;
    }
};

// A place in the lines. Warps take turns, so that the block reads one run of memory.
struct Cursor {
    u32 line, piece;

    DEVICE void advance(const Lines& lines, u32 by) {
        ROLLED for (piece += by; piece >= lines.pieces; piece -= lines.pieces) line++;
    }
};

// Each warp's part of each line's sums.
DEVICE float* partial_sums(float* partial, u32 line, u32 warp) {
    return partial + (line * (blockDim.x / 32) + warp) * TILE_ROWS;
}

DEVICE float line_sum(float* partial, u32 line, u32 row) {
    float sum = 0;
    UNROLL for (u32 warp = 0; warp < MATVEC_THREADS / 32; warp++)
        sum += warp < blockDim.x / 32 ? partial_sums(partial, line, warp)[row] : 0;
    return sum;
}

DEVICE void await_oldest(u32 depth) {
    static_assert(MOST_DEPTH == 4);
    if (depth == 1) await_copies<0>();
    else if (depth == 2) await_copies<1>();
    else if (depth == 3) await_copies<2>();
    else await_copies<3>();
    __syncwarp();
}

// A warp's way through its pieces, with the copies `depth` pieces ahead of the arithmetic. The copies
// start first; `await_token` then does all that depends on the kernel before. A lattice's table precedes the rings.
template <Format F, class Await>
DEVICE void stream(const Lines& lines, Team team, const Token& token, float* partial, u8* rings, u32 depth,
                   Await await_token) {
    constexpr int BYTES = Piece<F>::BYTES;
    u32 warp = warp_id(), warps = team.warps, count = (lines.count * lines.pieces + warps - 1 - team.warp) / warps;
    u8* ring = rings + table_bytes(F, matvec_copies(F)) + warp * depth * BYTES;
    Cursor at = {team.warp / lines.pieces, team.warp % lines.pieces}, ahead = at;
    u8 *first_place = ring + 16 * lane_id(), *place = first_place;
    auto fetch = [&](bool exists) {
        if (exists) fetch_weights<BYTES, true>(place, lines.start(ahead.line) + ahead.piece * BYTES);
        place = place + BYTES < ring + depth * BYTES ? place + BYTES : first_place;
        commit_copies();
        ahead.advance(lines, warps);
    };
    ROLLED for (u32 slot = 0; slot < depth; slot++) fetch(slot < count);
    ROLLED for (u32 line = lane_id() / TILE_ROWS; line < lines.count; line += 2)
        partial_sums(partial, line, warp)[lane_id() % TILE_ROWS] = 0;
    Table table = {};
    if constexpr (is_lattice(F)) table = shared_table<F, matvec_copies(F)>(rings), __syncthreads();
    await_token();

    float sums[2] = {};
    for (u32 slot = 0; count > 0; slot = slot + 1 == depth ? 0 : slot + 1) {
        await_oldest(depth);
        Piece<F> own(HAS_ASYNC_COPY ? ring + slot * BYTES : lines.start(at.line) + at.piece * BYTES, table);
        __syncwarp();
        fetch(depth < count);
        own.multiply(token, at.piece, sums);
        u32 line = at.line;
        at.advance(lines, warps);
        if (--count > 0 && at.line == line) continue;
        float2 both = {over_lanes<Sum, 1, 4>(sums[0]), over_lanes<Sum, 1, 4>(sums[1])};
        if (lane_id() % 4 == 0) ((float2*)partial_sums(partial, line, warp))[lane_id() / 4] = both;
        sums[0] = sums[1] = 0;
    }
}

// What a row needs besides its sums. The block's first rows have theirs in shared memory before the sums
// are done, so that no trip to memory follows the last product.
struct Extras {
    Finish own, partner;
    float residual;

    DEVICE Extras(const Product& p, const Lines& lines, u32 row)
        : own(lines.part, lines.expert_row, row),
          partner((&lines.part)[lines.gated], lines.expert_row, row),
          residual(p.residual && row < lines.part.rows ? p.residual[row] : 0) {}
};

constexpr u32 EARLY_ROWS = 128;

// A block's whole work: its `lines` times `source`, into the row `output`. Any `join` makes one value of a gate's and its
// partner's, in place of the activation.
template <Formats SET, class... Join>
DEVICE void project(const Product& p, const Lines& lines, const Source& source, float* output, Join... join) {
    const Part& part = lines.part;
    Team team = {warp_id(), blockDim.x / 32};
    u32 slabs = padded_slabs(source.cols), first_row = lines.first_tile * TILE_ROWS, rows = lines.rows();
    Extras* early = (Extras*)dynamic_shared;
    u8* free = (u8*)(early + EARLY_ROWS);
    Token token(free, slabs);
    float* partial = (float*)free;
    free += lines.count * team.warps * TILE_ROWS * sizeof(float);

    // The last threads have the least of the token to stage.
    u32 from_end = blockDim.x - 1 - threadIdx.x;
    for (u32 col = 8 * threadIdx.x; source.gain && col < source.cols; col += 8 * blockDim.x) {
        prefetch(source.gain + col);
    }
    for (u32 i = 0; from_end < rows && i <= lines.gated; i++) {
        if ((&part)[i].row_scales) prefetch((&part)[i].row_scales + lines.expert_row + first_row + from_end);
        if ((&part)[i].bias) prefetch((&part)[i].bias + first_row + from_end);
    }
    for_format<SET>(part.format, [&](auto is) {
        stream<decltype(is)::FORMAT>(lines, team, token, partial, free, p.depth, [&] {
            await_inputs();
            if (from_end < min(rows, EARLY_ROWS)) early[from_end] = Extras(p, lines, first_row + from_end);
            token.stage<1>(source, slabs, team);
            __syncthreads();
        });
    });

    float factor = 1;
    if (source.gain) factor = p.norm_factor(over_lanes<Sum>(lane_id() < team.warps ? token.squares[lane_id()] : 0));
    __syncthreads();
    for (u32 row = threadIdx.x; row < rows; row += blockDim.x) {
        Extras extras = row < min(blockDim.x, EARLY_ROWS) ? early[row] : Extras(p, lines, first_row + row);
        u32 line = row / TILE_ROWS << lines.gated;
        float value = extras.own.of(line_sum(partial, line, row % TILE_ROWS), factor);
        auto partner = [&] { return extras.partner.of(line_sum(partial, line + 1, row % TILE_ROWS), factor); };
        if (lines.gated) {
            if constexpr (sizeof...(join) > 0) value = (join(value, partner()), ...);
            else value = activate(p.activation, value) * partner();
        }
        output[first_row + row] = value + extras.residual;
    }
}
