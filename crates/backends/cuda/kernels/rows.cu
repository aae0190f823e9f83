// The ops that work row by row, on row-major F32 values.

#include "activations.cuh"
#include "heads.cuh"
#include "lattices.cuh"
#include "minifloats.cuh"
#include "reduce.cuh"
#include "step.cuh"

enum Index : u32 { BY_TOKEN, BY_POSITION, BY_SEGMENT };

struct Embed {
    const Step* step;
    const u32* sampled;
    const u8* tiles;
    const float* row_scales;
    const u8* remainders;
    float* output;
    Format format;
    u32 tile_bytes, cols, vocabulary;
    Index index;
    float scale;
};

// A thread unpacks what one lane of a product would: 16 values of one slab.
template <Format F> DEVICE void embed_row(const Embed& p, u32 row, float* output) {
    constexpr Layout L = layout_of(F);
    u64 tile = u64(row / TILE_ROWS) * p.tile_bytes;
    u32 pair = row % TILE_ROWS / 2, odd = row % 2, t = threadIdx.x % 4;
    float row_scale = p.row_scales ? p.row_scales[row] : 1;
    // A lattice needs whole warps, so lanes past the last slab repeat it.
    for (u32 first = threadIdx.x / 32 * 8; first * SLAB_COLS < p.cols; first += blockDim.x / 4) {
        u32 index = min(first + lane_id() / 4, (p.cols - 1) / SLAB_COLS);
        Slab<F> slab;
        Slab<HALF> rest = {};
        slab.load(p.tiles + tile + slab_offset<F>(index), 4 * pair + t, global_table<F>());
        if (F == HALF && p.remainders) rest.load(p.remainders + tile + slab_offset<F>(index), 4 * pair + t);
        Scales<F> scales(p.tiles + tile + index / CHUNK_SLABS * L.chunk_bytes(), 4 * pair + index % CHUNK_SLABS);
        UNROLL for (int step = 0; step < 4; step++) {
            u32 levels[4], counts[4];
            slab.template levels<false>(step, levels);
            rest.template levels<false>(step, counts);
            int group = step * L.groups / 4;
            float scale = odd ? scales.scale[1][group] : scales.scale[0][group];
            float offset = odd ? scales.offset[1][group] : scales.offset[0][group];
            UNROLL for (int i = 0; i < 4; i++) {
                u16 level = (odd ? levels[i | 1] : levels[i & 2]) >> i % 2 * 16;
                short count = (odd ? counts[i | 1] : counts[i & 2]) >> i % 2 * 16;
                float value = unpack(level).x * slab.per_level(odd);
                value = F == HALF ? (value + count * remainder_unit(level)) * row_scale
                                  : (scale * (value - L.centre) - offset) * (is_minifloat(F) ? row_scale : 1);
                u32 col = index * SLAB_COLS + 16 * step + 4 * t + i;
                if (col < p.cols) output[col] = value * p.scale;
            }
        }
    }
}

KERNEL embed(PARAMETERS Embed p) {
    Row row = p.step->row(blockIdx.x);
    begin();
    u32 token = row.token & SAMPLED ? p.sampled[row.token & ~SAMPLED] : row.token;
    u32 index = p.index == BY_POSITION  ? row.position
                : p.index == BY_SEGMENT ? p.step->segment(blockIdx.x)
                : token < p.vocabulary  ? token
                                        : 0;
    for_format<EVERY_FORMAT>(
        p.format, [&](auto is) { embed_row<decltype(is)::FORMAT>(p, index, p.output + u64(blockIdx.x) * p.cols); });
}

struct Normalize {
    const float *input, *gain, *bias;
    float* output;
    u32 length, centred;
    float epsilon;
};

// A block for each run of `length` values.
KERNEL normalize(PARAMETERS Normalize p) {
    begin();
    const float* run = p.input + u64(blockIdx.x) * p.length;
    float mean = 0, squares = 0;
    if (p.centred) {
        for (u32 i = threadIdx.x; i < p.length; i += blockDim.x) mean += run[i];
        mean = over_block<Sum>(mean) / p.length;
    }
    for (u32 i = threadIdx.x; i < p.length; i += blockDim.x) squares += (run[i] - mean) * (run[i] - mean);
    float factor = rsqrtf(over_block<Sum>(squares) / p.length + p.epsilon);
    for (u32 i = threadIdx.x; i < p.length; i += blockDim.x) {
        p.output[u64(blockIdx.x) * p.length + i] = (run[i] - mean) * factor * p.gain[i] + (p.bias ? p.bias[i] : 0);
    }
}

struct Rotate {
    const Step* step;
    const float* input;
    float* output;
    Transform transform;
    u32 width, head_dim;
    u32 sets, padding;  // With sets, the angles have so many for each row, and do not go by position.
};

KERNEL rotate(PARAMETERS Rotate p) {
    begin();
    u32 position = p.step->row(blockIdx.x).rope_position;
    for (u32 col = threadIdx.x; col < p.width; col += blockDim.x) {
        u64 head = u64(blockIdx.x) * p.width + col - col % p.head_dim;
        Mix mix = p.transform.mix(p.sets ? blockIdx.x * p.sets + col / p.head_dim % p.sets : position, col % p.head_dim);
        p.output[head + col % p.head_dim] =
            mix.own * p.input[head + col % p.head_dim] + mix.other * p.input[head + mix.partner];
    }
}

struct Map {
    const float *first, *second;
    float* output;
    u64 count;
    Activation activation;  // Of `first`, when there is no `second`.
    u32 multiplies;
};

// Buffers are padded, so each thread takes four whole values.
KERNEL map(PARAMETERS Map p) {
    begin();
    u64 at = 4 * (u64(blockIdx.x) * blockDim.x + threadIdx.x);
    if (at >= p.count) return;
    float4 a = *(const float4*)(p.first + at), b = p.second ? *(const float4*)(p.second + at) : a;
    auto one = [&](float a, float b) { return !p.second ? activate(p.activation, a) : p.multiplies ? a * b : a + b; };
    *(float4*)(p.output + at) = {one(a.x, b.x), one(a.y, b.y), one(a.z, b.z), one(a.w, b.w)};
}

enum Pooling : u32 { ONE_ROW, MEAN, MAX };

struct Pool {
    const Step* step;
    const float* input;
    float* output;
    u32 width;
    Pooling pooling;
    u32 ways, padding;  // The threads that share a column's rows.
};

constexpr u32 MOST_POOL_THREADS = 1024;

KERNEL __launch_bounds__(MOST_POOL_THREADS) pool(PARAMETERS Pool p) {
    __shared__ float parts[MOST_POOL_THREADS];
    Wanted wanted = p.step->wanted(blockIdx.x);
    begin();
    u32 end = p.pooling == ONE_ROW ? wanted.row + 1 : wanted.sequence_end;
    u32 cols = blockDim.x / p.ways, way = threadIdx.x / cols, col = blockIdx.y * cols + threadIdx.x % cols;
    auto join = [&](float result, float value) {
        return p.pooling == MEAN ? result + value : value > result || isnan(value) ? value : result;
    };
    float result = p.pooling == MEAN ? 0 : -infinity();
#pragma unroll 16
    for (u32 row = wanted.row + way; row < end; row += p.ways)
        result = join(result, p.input[u64(row) * p.width + min(col, p.width - 1)]);
    parts[threadIdx.x] = result;
    __syncthreads();
    if (way > 0 || col >= p.width) return;
    for (u32 other = 1; other < p.ways; other++) result = join(result, parts[other * cols + threadIdx.x]);
    p.output[u64(blockIdx.x) * p.width + col] = p.pooling == MEAN ? result / (end - wanted.row) : result;
}
