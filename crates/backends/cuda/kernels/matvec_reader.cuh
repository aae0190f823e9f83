// How a warp reads its share of some tiles, and multiplies them by a token.
//
// A block owns a few tiles. Its warps take their chunks in turn, and each streams them through its own ring
// in shared memory. The rings fill while the kernel before still runs. Levels go to the tensor cores as they
// are, after one mask; the eight columns of the right operand hold a chunk's eight groups of inputs, so
// that each lane ends with the sums of one slab and unpacks only that slab's scales.
//
// Code that a multiprocessor has not run lately takes about five cycles an instruction, and a few hundred for a jump to
// it. In a small product that is much of the time. So a kernel jumps to its format's code before it waits, and goes
// straight on from there.
#pragma once

#include "matvec_token.cuh"

constexpr u32 MOST_DEPTH = 4;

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

    // Adds the piece's products to the sums of two rows, each of which is spread over four lanes. `x` has each slab's
    // right operand, and must start as zeros: those stay in all but the slab's own two columns.
    DEVICE void multiply(const Token& token, u32 index, u32 (&x)[SLABS][4], float (&sums)[2]) const {
        constexpr int GROUPS = F == HALF ? 2 : L.groups;
        u32 own_slab = F == HALF ? index : index * SLABS + lane_id() % 4;
        float dots[2][GROUPS];
        auto load = [&](int slab) {
            load_if(lane_id() / 8 == slab, (const uint4*)token.halves + index * 8 * SLABS + lane_id(), x[slab]);
        };
        if constexpr (takes_bytes(F)) {
            int c[GROUPS][4] = {};
            UNROLL for (int slab = 0; slab < SLABS; slab++) {
                load(slab);
                UNROLL for (int step = 0; step < 4; step++)
                    mma_bytes(c[step * GROUPS / 4], slabs[slab].bytes(step), x[slab][step]);
            }
            UNROLL for (int i = 0; i < 2 * GROUPS; i++)
                dots[i % 2][i / 2] = 256 * c[i / 2][i % 2 * 2] + c[i / 2][i % 2 * 2 + 1];
        } else {
            float c[GROUPS][4] = {};
            UNROLL for (int slab = 0; slab < SLABS; slab++) {
                load(slab);
                UNROLL for (int step = 0; step < 4; step++) {
                    u32 a[4];
                    slabs[slab].template levels<false>(step, a);
                    mma(c[step * GROUPS / 4], a, x[slab][step % 2 * 2], x[slab][step % 2 * 2 + 1]);
                }
            }
            UNROLL for (int i = 0; i < 2 * GROUPS; i++)
                dots[i % 2][i / 2] = c[i / 2][i % 2 * 2 + i / GROUPS] * Slab<F>::per_level(i % 2);
        }
        float4 of_step = ((const float4*)token.sums)[own_slab];
        float x_sums[4] = {of_step.x, of_step.y, of_step.z, of_step.w};
        if (GROUPS == 2) x_sums[0] += x_sums[1], x_sums[1] = x_sums[2] + x_sums[3];
        UNROLL for (int row = 0; row < 2; row++) {
            float sum = 0;
            UNROLL for (int group = 0; group < GROUPS; group++) {
                float dot = dots[row][group];
                if constexpr (L.centre != 0 && !takes_bytes(F)) dot -= L.centre * x_sums[group];
                if constexpr (F == HALF) sum += dot;
                else sum += scales.scale[row][group] * dot;
                if constexpr (Scales<F>::HAS_OFFSET) sum -= scales.offset[row][group] * x_sums[group];
            }
            sums[row] += sum * token.scales[own_slab];
        }
    }
};

// A team's work: lines of pieces, which lie `stride` bytes apart. If they are `paired`, every second is of another matrix.
struct Lines {
    u32 count, pieces, stride, paired;

    DEVICE static u32 pieces_in(const Part& part, u32 cols) {
        return part.format == HALF ? div_ceil(cols, SLAB_COLS) : div_ceil(cols, CHUNK_SLABS * SLAB_COLS);
    }
};

// A place in the lines. Warps take turns, so that the block reads one run of memory.
struct Cursor {
    u32 line, piece;

    DEVICE static Cursor at(u32 number, u32 pieces) { return {number / pieces, number % pieces}; }

    DEVICE void advance(Cursor by, u32 pieces) {
        piece += by.piece, line += by.line;
        if (piece >= pieces) piece -= pieces, line++;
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
    if (depth == 2) await_copies<1>();
    else if (depth == 4) await_copies<3>();
    else if (depth == 1) await_copies<0>();
    else await_copies<2>();
    __syncwarp();
}

// A warp's way through its pieces, with the copies `depth` pieces ahead of the arithmetic.
template <Formats SET> struct Reader {
    const Part& part;
    Lines lines;
    const u8* own_lines = nullptr;
    u64 to_partner = 0;
    Cursor first, ahead, turn;
    u32 count, depth, warp = warp_id();
    float* partial;
    u8 *table, *ring;

    // Takes shared memory for the partial sums of so many lines, then for any lattice's table, and then for the rings.
    DEVICE Reader(const Part& part, Lines lines, Team team, u32 depth, u8* free, u32 most_lines)
        : part(part), lines(lines), depth(depth) {
        first = ahead = Cursor::at(team.warp, lines.pieces), turn = Cursor::at(team.warps, lines.pieces);
        count = (lines.count * lines.pieces + team.warps - 1 - team.warp) / team.warps;
        partial = (float*)free, table = (u8*)partial_sums(partial, most_lines, 0);
        ring = table + (SET == BASIC ? 0 : part.table_bytes) + warp * depth * part.piece_bytes;
    }

    DEVICE const u8* address(Cursor at, u32 bytes) const {
        const u8* matrix = own_lines + (at.line & lines.paired) * to_partner;
        return matrix + ((at.line >> lines.paired) * lines.stride + at.piece * bytes);
    }

    // Starts the first copies, from the lines that start at these addresses.
    DEVICE void start(const u8* own, const u8* partner = nullptr) {
        own_lines = own, to_partner = u64(partner) - u64(own);
        ROLLED for (u32 slot = 0; slot < depth; slot++) {
            u32 bytes = part.piece_bytes;
            if (slot < count) fetch_weights(ring + slot * bytes, address(ahead, bytes), bytes);
            commit_copies();
            ahead.advance(turn, lines.pieces);
        }
    }

    template <Format F> DEVICE void multiply(const Token& token, Table own_table) const {
        constexpr int BYTES = Piece<F>::BYTES;
        Cursor at = first, next = ahead;
        u32 x[Piece<F>::SLABS][4] = {};
        float sums[2] = {}, *own_partial = partial_sums(partial, 0, warp) + lane_id() / 2;
        // `stream_16` says why a lane has its place apart from the slot.
        u32 slot = 0;
        u8 *first_place = ring + 16 * lane_id(), *place = first_place;
        ROLLED for (u32 left = count; left > 0; left--) {
            await_oldest(depth);
            Piece<F> own(HAS_ASYNC_COPY ? ring + slot : address(at, BYTES), own_table);
            __syncwarp();
            if (left > depth) fetch_weights<BYTES, true>(place, address(next, BYTES));
            commit_copies();
            next.advance(turn, lines.pieces);
            slot = slot + BYTES == depth * BYTES ? 0 : slot + BYTES;
            place = slot ? place + BYTES : first_place;
            own.multiply(token, at.piece, x, sums);
            u32 line = at.line;
            at.advance(turn, lines.pieces);
            if (left > 1 && at.line == line) continue;
            float2 both = {over_lanes<Sum, 1, 4>(sums[0]), over_lanes<Sum, 1, 4>(sums[1])};
            if (lane_id() % 4 == 0) *(float2*)partial_sums(own_partial, line, 0) = both;
            sums[0] = sums[1] = 0;
        }
    }

    // `await_token(is)` does all that depends on the kernel before, for that format. With a lattice it must end in a
    // barrier.
    template <class Await> DEVICE void run(const Token& token, Await await_token) const {
        ROLLED for (u32 line = lane_id() / TILE_ROWS; line < lines.count; line += 2)
            partial_sums(partial, line, warp)[lane_id() % TILE_ROWS] = 0;
        for_format<SET>(part.format, [&](auto is) {
            constexpr Format F = decltype(is)::FORMAT;
            Table own_table = {};
            if constexpr (is_lattice(F)) own_table = shared_table<F, matvec_copies(F)>(table);
            await_token(is);
            if (takes_bytes(F)) own_table.levels = unbiased(own_table.levels);
            multiply<F>(token, own_table);
        });
    }
};
