// Plain strided arrays: elementwise ops, and products that sum in F32 on the ordinary cores.

#include "activations.cuh"

enum Type : u32 { TYPE_F32, TYPE_F16, TYPE_BF16, CONSTANT };
enum Function : u32 { COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, EXP, LOG, SQRT, CHOOSE };

constexpr u32 ARRAY_THREADS = 256;

// After the three addresses it is core's `Description`, which says what each field means.
struct Work {
    const void* inputs[2];
    void* output;
    u32 axes[8][4], offsets[3], axis_count;
    Type types[3];
    Function function;
    u32 count, inner, cols, first_group, strides[4];

    // Where a, b and the test are for a value of the result, or for a matrix of the batch.
    DEVICE void locate(u32 index, u32 (&at)[3]) const {
        UNROLL for (int i = 0; i < 3; i++) at[i] = offsets[i];
        for (u32 axis = 0; axis < axis_count; axis++) {
            u32 rest = axis + 1 < axis_count ? index / axes[axis][0] : 0, along = index - rest * axes[axis][0];
            UNROLL for (int i = 0; i < 3; i++) at[i] += along * axes[axis][1 + i];
            index = rest;
        }
    }

    DEVICE float load(int which, u32 at) const {
        if (types[which] == CONSTANT) return __uint_as_float(at);
        if (types[which] == TYPE_F32) return ((const float*)inputs[which])[at];
        u32 bits = ((const u16*)inputs[which])[at];
        return types[which] == TYPE_F16 ? unpack(bits).x : __uint_as_float(bits << 16);
    }
};

DEVICE u32 rounded_to_bf16(float value) {
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE float apply(Function function, float a, float b) {
    switch (function) {
    case COPY: return a;
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    case MAXIMUM: return a > b || a != a ? a : b;
    case MINIMUM: return a < b || a != a ? a : b;
    case EXP: return expf(a);
    case LOG: return logf(a);
    case SQRT: return sqrtf(a);
    default: return activate(Activation(function - CHOOSE), a);
    }
}

// A thread for each value.
KERNEL __launch_bounds__(ARRAY_THREADS) array_elementwise(PARAMETERS Work p) {
    u32 index = blockIdx.x * ARRAY_THREADS + threadIdx.x, at[3];
    if (index >= p.count) return;
    p.locate(index, at);
    float value = p.function == CHOOSE && int(at[2]) >= 0 ? p.load(1, at[1]) : p.load(0, at[0]);
    for (u32 i = 1; i < p.inner; i++) value = apply(p.function, value, p.load(0, at[0] + i * p.strides[0]));
    if (p.inner == 0 && p.function != CHOOSE) value = apply(p.function, value, p.load(1, at[1]));
    if (p.types[2] == TYPE_F32) ((float*)p.output)[index] = value;
    else ((u16*)p.output)[index] = p.types[2] == TYPE_F16 ? pack(value, 0) : rounded_to_bf16(value);
}

// A block for each 64 × 64 of a result, and 4 × 4 for each thread. Neighbouring threads load along whichever
// side of an operand lies together in memory, so a transposed one costs nothing.
KERNEL __launch_bounds__(ARRAY_THREADS) array_product(PARAMETERS Work p) {
    __shared__ __align__(16) float tiles[2][16][68];
    u32 across = div_ceil(p.cols, 64), down = div_ceil(p.count, 64), pair = blockIdx.x / across / down, at[3];
    u32 firsts[2] = {blockIdx.x / across % down * 64, blockIdx.x % across * 64}, t = threadIdx.x;
    p.locate(pair, at);
    float sums[4][4] = {};
    for (u32 start = 0; start < p.inner; start += 16) {
        UNROLL for (int i = 0; i < 8; i++) {
            int which = i / 4;
            u32 outer_stride = p.strides[3 * which], inner_stride = p.strides[1 + which], n = t + i % 4 * 256;
            u32 outer = inner_stride == 1 ? n / 16 : n % 64, k = inner_stride == 1 ? n % 16 : n / 64;
            bool inside = firsts[which] + outer < (which ? p.cols : p.count) && start + k < p.inner;
            u32 place = at[which] + (firsts[which] + outer) * outer_stride + (start + k) * inner_stride;
            tiles[which][k][outer] = inside ? p.load(which, place) : 0;
        }
        __syncthreads();
        UNROLL for (int k = 0; k < 16; k++) {
            float4 a = ((const float4*)tiles[0][k])[t / 16], b = ((const float4*)tiles[1][k])[t % 16];
            float rows[4] = {a.x, a.y, a.z, a.w}, cols[4] = {b.x, b.y, b.z, b.w};
            UNROLL for (int i = 0; i < 16; i++) sums[i / 4][i % 4] += rows[i / 4] * cols[i % 4];
        }
        __syncthreads();
    }
    UNROLL for (int i = 0; i < 16; i++) {
        u32 row = firsts[0] + t / 16 * 4 + i / 4, col = firsts[1] + t % 16 * 4 + i % 4;
        if (row < p.count && col < p.cols) ((float*)p.output)[(pair * p.count + row) * p.cols + col] = sums[i / 4][i % 4];
    }
}

#if __CUDA_ARCH__ >= 800
#include "array_halves.cuh"
#endif
