// The products of fine-tuning. Frozen matrices are F16. An adapter's stay F32, and are multiplied as TF32.

#include "halves.cuh"
#include "lattices.cuh"
#include "minifloats.cuh"
#include "training.cuh"

// One of an adapter's matrices or its gradient, whichever way it lies.
struct Factor {
    float* values;
    u32 col_stride, rank_stride;

    DEVICE float& at(u32 col, u32 rank) const { return values[col * col_stride + rank * rank_stride]; }
};

struct Unpack {
    const u8* tiles;
    const float* row_scales;
    u16* output;  // Zeros fill its rows up to a multiple of 8.
    float* scale;
    Format format;
    u32 tile_bytes, rows, cols;
};

template <Format F> DEVICE void unpack_tile(const Unpack& p, float factor) {
    constexpr Layout L = layout_of(F);
    const u8* tile = p.tiles + u64(blockIdx.x) * p.tile_bytes;
    u32 lane = lane_id(), first_row = blockIdx.x * TILE_ROWS + lane / 4 * 2;
    bool is_inside = first_row < div_ceil(p.rows, 8) * 8;
    for (u32 index = threadIdx.x / 32; index * SLAB_COLS < p.cols; index += blockDim.x / 32) {
        Slab<F> slab;
        slab.load(tile + slab_offset<F>(index), lane, global_table<F>());
        Scales<F> scales(tile + index / CHUNK_SLABS * L.chunk_bytes(), lane / 4 * 4 + index % CHUNK_SLABS);
        UNROLL for (int i = 0; i < 8; i++) {
            int step = i / 2, odd = i % 2, group = step * L.groups / 4;
            u32 levels[4], row = first_row + odd, col = index * SLAB_COLS + 16 * step + lane % 4 * 4;
            slab.template levels<false>(step, levels);
            float scale = scales.scale[odd][group] * (p.row_scales && row < p.rows ? p.row_scales[row] * factor : 1);
            float offset = scales.offset[odd][group];
            auto value = [&](float level) { return scale * (level * slab.per_level(odd) - L.centre) - offset; };
            auto pair = [&](u32 two) { return row < p.rows ? pack(value(unpack(two).x), value(unpack(two).y)) : 0; };
            if (is_inside && col < p.cols)
                *(uint2*)(p.output + row * p.cols + col) = {pair(levels[odd]), pair(levels[2 + odd])};
        }
    }
}

// A block for each tile. The derivative sums across rows, so they get one scale: the largest of their own.
KERNEL __launch_bounds__(256) train_unpack(PARAMETERS Unpack p) {
    begin();
    float scale = p.row_scales ? 0x1p-60f : 1;
    for (u32 row = threadIdx.x; p.row_scales && row < p.rows; row += blockDim.x)
        scale = fmaxf(scale, fabsf(p.row_scales[row]));
    scale = over_block<Most>(scale);
    if (blockIdx.x == 0 && threadIdx.x == 0) *p.scale = scale;
    for_format<EVERY_FORMAT>(p.format, [&](auto is) { unpack_tile<decltype(is)::FORMAT>(p, 1 / scale); });
}

// input · weight + narrow · factor + bias + fades × addend, where all but the first may be missing.
struct Project {
    Matrix input, narrow, output;
    Factor factor;
    const u16* weight;
    const float *weight_scale, *bias, *addend, *fades;
};

// Starts the sums from the adapter's update, in the units of the frozen product.
DEVICE void start_with_update(const Project& p, u32 first_col, const u32 (&rows)[2], const float (&scales)[2],
                              float (&sums)[128], u32* staged) {
    // The padding spreads the columns over the banks.
    constexpr u32 STRIDE = 20;
    u32 g = lane_id() / 4, t = lane_id() % 4, ranks = p.narrow.cols;
    ROLLED for (u32 first = 0; first < ranks; first += 16) {
        u32 a[2][4];
        UNROLL for (int i = 0; i < 8; i++) {
            u32 rank = first + i / 2 * 4 + t, row = rows[i % 2];
            float value = rank < ranks && row < p.input.rows ? ((const float*)p.narrow.values)[row * ranks + rank] : 0;
            a[i / 4][i % 4] = to_tf32(value * __frcp_rn(scales[i % 2]));
        }
        if (first) __syncthreads();
        UNROLL for (u32 i = 0; i < 16; i++) {
            bool ranks_together = p.factor.rank_stride == 1;
            u32 col = ranks_together ? 16 * i + threadIdx.x / 16 : threadIdx.x;
            u32 rank = ranks_together ? threadIdx.x % 16 : i;
            bool inside = first_col + col < p.output.cols && first + rank < ranks;
            staged[col * STRIDE + rank] = to_tf32(inside ? p.factor.at(first_col + col, first + rank) : 0);
        }
        __syncthreads();
        UNROLL for (int i = 0; i < 64; i++) {
            const u32* b = staged + (i % 32 * 8 + g) * STRIDE + i / 32 * 8 + t;
            mma_tf32(sums + i % 32 * 4, a[i / 32], b[0], b[4]);
        }
    }
}

// Blocks go down first, so that those which run together share their weights.
template <bool BACK> DEVICE void project(const Project& p) {
    begin();
    u32 count = p.input.rows, inner = p.input.cols, cols = p.output.cols, down = div_ceil(count, 128);
    u32 first_row = blockIdx.x % down * 128, first_col = blockIdx.x / down * 256, rows[2];
    float sums[128] = {}, scales[2];
    UNROLL for (int h = 0; h < 2; h++) {
        rows[h] = first_row + threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * h;
        scales[h] = fmaxf(p.input.scales[min(rows[h], count - 1)] * *p.weight_scale, 0x1p-126f);
    }
    Halves operands = {(const u16*)p.input.values, p.weight, inner, BACK ? cols : inner, count, inner, cols,
                       p.input.remainders};
    multiply_tile<false, BACK>(operands, first_row, first_col, sums,
                               [&](u8* room) { start_with_update(p, first_col, rows, scales, sums, (u32*)room); });

    // All loads come before any store, so that they are under way together.
    auto for_pairs = [&](auto work) {
        UNROLL for (int i = 0; i < 64; i++) {
            u32 h = i % 2, col = first_col + i / 2 * 8 + lane_id() % 4 * 2;
            if (rows[h] < count && col < cols) work(sums + 2 * i, h, col);
        }
    };
    auto add = [](float* pair, const float* from, float factor) {
        float2 two = *(const float2*)from;
        pair[0] += factor * two.x, pair[1] += factor * two.y;
    };
    UNROLL for (int i = 0; i < 128; i++) sums[i] *= scales[i / 2 % 2];
    if (p.bias) for_pairs([&](float* pair, u32, u32 col) { add(pair, p.bias + col, 1); });
    if (p.addend) {
        UNROLL for (int h = 0; h < 2; h++) scales[h] = p.fades ? p.fades[min(rows[h], count - 1)] : 1;
        for_pairs([&](float* pair, u32 h, u32 col) { add(pair, p.addend + rows[h] * cols + col, scales[h]); });
    }
    for_pairs([&](float* pair, u32 h, u32 col) {
        *(float2*)((float*)p.output.values + rows[h] * cols + col) = {pair[0], pair[1]};
    });
}

KERNEL __launch_bounds__(HALVES_THREADS, 1) train_project(PARAMETERS Project p) { project<false>(p); }
KERNEL __launch_bounds__(HALVES_THREADS, 1) train_project_back(PARAMETERS Project p) { project<true>(p); }

// Of the three, `narrow` is `wide · factor`, or `factor` is `wideᵀ · narrow`. Both wait on memory alone, so a
// block's warps share the inner side, and add their sums in a fixed order.
struct Thin {
    Matrix wide, narrow;
    Factor factor;
};

constexpr u32 THIN_WARPS = 16;

// Thread `32 i + lane` gets the total of that lane's sum number i.
template <int SUMS> DEVICE float over_warps(const float (&sums)[SUMS]) {
    __shared__ float parts[THIN_WARPS][32 * SUMS];
    UNROLL for (int i = 0; i < SUMS; i++) parts[threadIdx.x / 32][32 * i + lane_id()] = sums[i];
    __syncthreads();
    float total = 0;
    UNROLL for (int warp = 0; warp < THIN_WARPS; warp++) total += parts[warp][threadIdx.x % (32 * SUMS)];
    return total;
}

// A block for each 16 rows and 16 ranks. The inner index may be in any order, so a lane takes 8 neighbours.
KERNEL __launch_bounds__(32 * THIN_WARPS) train_narrow(PARAMETERS Thin p) {
    begin();
    u32 g = lane_id() / 4, t = lane_id() % 4, cols = p.wide.cols, ranks = p.narrow.cols;
    float sums[8] = {};
    _Pragma("unroll 2") for (u32 first = threadIdx.x / 32 * 32; first < cols; first += 32 * THIN_WARPS) {
        u32 col = min(first + 8 * t, cols - 8);
        Eight x[2], factors[2];
        UNROLL for (int h = 0; h < 2; h++) {
            u32 row = min(16 * blockIdx.x + g + 8 * h, p.wide.rows - 1);
            u32 rank = min(16 * blockIdx.y + g + 8 * h, ranks - 1);
            uint4 halves = *(const uint4*)((const u16*)p.wide.values + row * cols + col);
            x[h] = Eight::of(first + 8 * t < cols ? halves : uint4{});
            factors[h] = p.factor.col_stride == 1 ? Eight::of(&p.factor.at(col, rank))
                                                  : Eight::each([&](int i) { return p.factor.at(col + i, rank); });
        }
        UNROLL for (int i = 0; i < 8; i++) {
            int k = i / 2 * 2, h = i % 2;
            u32 a[4] = {__float_as_uint(x[0][k]), __float_as_uint(x[1][k]), __float_as_uint(x[0][k + 1]),
                        __float_as_uint(x[1][k + 1])};
            mma_tf32(sums + 4 * h, a, to_tf32(factors[h][k]), to_tf32(factors[h][k + 1]));
        }
    }
    float total = over_warps(sums);
    u32 i = threadIdx.x / 32, row = 16 * blockIdx.x + g + i / 2 % 2 * 8;
    u32 rank = 16 * blockIdx.y + i / 4 * 8 + 2 * t + i % 2;
    if (i < 8 && row < p.wide.rows && rank < ranks)
        ((float*)p.narrow.values)[row * ranks + rank] = total * p.wide.scales[row];
}

// A block for each 32 columns and 16 ranks. A lane reads 4 neighbouring columns, one for each of four products.
KERNEL __launch_bounds__(32 * THIN_WARPS) train_outer(PARAMETERS Thin p) {
    begin();
    u32 g = lane_id() / 4, t = lane_id() % 4, rows = p.wide.rows, cols = p.wide.cols, ranks = p.narrow.cols;
    float sums[16] = {};
    _Pragma("unroll 4") for (u32 first = threadIdx.x / 32 * 8; first < rows; first += 8 * THIN_WARPS) {
        u32 a[4];
        Eight x[2];
        UNROLL for (int h = 0; h < 2; h++) {
            u32 row = min(first + t + 4 * h, rows - 1), col = min(32 * blockIdx.x + 4 * g, cols - 4);
            uint2 halves = *(const uint2*)((const u16*)p.wide.values + row * cols + col);
            x[h] = Eight::of(uint4{halves.x, halves.y, 0, 0});
            float scale = p.wide.scales[row] * (first + t + 4 * h < rows);
            UNROLL for (int i = 0; i < 2; i++) {
                u32 rank = min(16 * blockIdx.y + g + 8 * i, ranks - 1);
                a[2 * h + i] = to_tf32(((const float*)p.narrow.values)[row * ranks + rank] * scale);
            }
        }
        UNROLL for (int i = 0; i < 4; i++)
            mma_tf32(sums + 4 * i, a, __float_as_uint(x[0][i]), __float_as_uint(x[1][i]));
    }
    float total = over_warps(sums);
    u32 i = threadIdx.x / 32, col = 32 * blockIdx.x + 4 * (2 * t + i % 2) + i / 4;
    u32 rank = 16 * blockIdx.y + g + i / 2 % 2 * 8;
    if (col < cols && rank < ranks) p.factor.at(col, rank) = total;
}
