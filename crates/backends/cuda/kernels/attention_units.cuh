// The keys or the values of a unit, on their way from the cache through a warp's shared memory to the tensor cores.
//
// There is a type for each format of the cache. A warp has a unit of keys and one of values, which it fetches and
// completes in turn. `newest` is the step's own key or value, which the cache does not have yet.
#pragma once

#include "attention_levels.cuh"
#include "attention_selection.cuh"

// 32 values of each position, as `load_matrices` gives two squares of 16 × 16.
struct Squares {
    uint4 one, two;
};

template <bool TRANSPOSED> DEVICE uint4 load_matrices_as(const void* row) {
    return TRANSPOSED ? load_matrices_transposed(row) : load_matrices(row);
}

template <int D> struct HalfUnit {
    // The padding spreads the rows of a matrix over the banks.
    u16 rows[UNIT][D + 8];

    // Entries outside `lowest` to `end` may hold anything, so they load as zeros.
    DEVICE void fetch(const u16* first_row, u32 first, u32 lowest, u32 end) {
        constexpr u32 LANES = D % 64 == 0 ? 8 : 4;
        UNROLL for (u32 i = 0; i < UNIT; i += 32 / LANES) {
            u32 row = i + lane_id() / LANES, own = lane_id() % LANES * 8;
            UNROLL for (u32 col = 0; col < D; col += 8 * LANES)
                copy_16(rows[row] + own + col, first_row + row * D + own + col, first + row - lowest < end - lowest);
        }
    }

    // As `fetch`, where lane r has the entry of row r % UNIT.
    DEVICE void gather(const u16* first_page, u32 kv_heads, u32 own_entry) {
        constexpr u32 LANES = D % 64 == 0 ? 8 : 4;
        UNROLL for (u32 i = 0; i < UNIT; i += 32 / LANES) {
            u32 row = i + lane_id() / LANES, own = lane_id() % LANES * 8, entry = __shfl_sync(ALL_LANES, own_entry, row);
            const u16* from = entry_at<D>(first_page, kv_heads, entry == NO_ENTRY ? 0 : entry);
            UNROLL for (u32 col = 0; col < D; col += 8 * LANES)
                copy_16(rows[row] + own + col, from + own + col, entry != NO_ENTRY);
        }
    }

    // Waits for the older of the warp's two fetches, and puts the new token in its row, if the unit has that.
    DEVICE void complete(u32 first, u32 lowest, u32 position, const u16* newest) {
        await_copies<1>();
        __syncwarp();
        u32 row = position - first;
        if (row >= UNIT) return;
        if (lane_id() < D / 8) ((uint4*)rows[row])[lane_id()] = ((const uint4*)newest)[lane_id()];
        if (D > 256) ((uint4*)rows[row])[32 + lane_id()] = ((const uint4*)newest)[32 + lane_id()];
        __syncwarp();
    }

    template <bool TRANSPOSED> DEVICE Squares squares(u32 group) const {
        const u16* own = rows[lane_id() % 16] + 32 * group + lane_id() / 16 * 8;
        return {load_matrices_as<TRANSPOSED>(own), load_matrices_as<TRANSPOSED>(own + 16)};
    }
};

// Levels stay bytes until they are in registers.
template <int D> struct LevelUnit : Levels<D> {
    DEVICE void fetch(const u16* first_row, u32, u32, u32) {
        constexpr u32 PIECES = sizeof(Levels<D>) / 16;
        uint4* to = (uint4*)this + lane_id();
        const uint4* from = (const uint4*)first_row + lane_id();
        UNROLL for (u32 i = 0; i < PIECES; i += 32)
            if (i + lane_id() < PIECES) copy_16(to + i, from + i);
    }

    DEVICE void gather(const u16* first_page, u32 kv_heads, u32 entry) {
        u32 row = lane_id() % UNIT, half = lane_id() / UNIT, from = entry % UNIT;
        bool exists = entry != NO_ENTRY;
        auto unit = (const Levels<D>*)entry_at<KEY_WIDTH<D, true>>(first_page, kv_heads, exists ? entry - from : 0);
        UNROLL for (u32 j = 0; j < D / 32; j++)
            copy_16(&this->pieces[2 * j + half][row], &unit->pieces[2 * j + half][from], exists);
        u16 scales[D / 32];
        UNROLL for (u32 j = 0; j < D / 32; j++) scales[j] = exists ? __ldcg(&unit->scales[j][from]) : 0;
        UNROLL for (u32 j = 0; j < D / 32 && half == 0; j++) this->scales[j][row] = scales[j];
    }

    // Entries that the token does not see may hold anything, so their scales become zero.
    DEVICE void complete(u32 first, u32 lowest, u32 position, const u16* newest) {
        await_copies<1>();
        __syncwarp();
        if (first >= lowest && position - first >= UNIT) return;
        if (lane_id() < UNIT && first + lane_id() - lowest > position - lowest) {
            UNROLL for (u32 j = 0; j < D / 32; j++) this->scales[j][lane_id()] = 0;
        }
        if (position - first < UNIT) this->put(position - first, *(const Levels<D, 1>*)newest);
        __syncwarp();
    }

    // A matrix whose rows are all the same eight scales, read the other way round, gives each level its own.
    template <bool TRANSPOSED> DEVICE Squares squares(u32 group) const {
        uint4 levels = load_matrices_as<TRANSPOSED>((const uint4*)this->pieces + 32 * group + lane_id());
        uint4 scales = load_matrices_as<!TRANSPOSED>(this->scales[group] + lane_id() / 8 % 2 * 8);
        uint2 x = widen_levels(levels.x, scales.x), y = widen_levels(levels.y, scales.y);
        uint2 z = widen_levels(levels.z, scales.x), w = widen_levels(levels.w, scales.y);
        return {{x.x, y.x, x.y, y.y}, {z.x, w.x, z.y, w.y}};
    }
};
