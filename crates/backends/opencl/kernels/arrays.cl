// Plain strided arrays. Operands are halves or floats, by their type.

// Core's `Description`, which says what each field means.
typedef struct {
    uint axes[8][4], offsets[3], axis_count, types[3], function, count, inner, cols, first_group, strides[4];
} Work;

#define CHOOSE 10

// Where a, b and the test are for a value of the result, or for a matrix of the batch.
INLINE uint3 locate(const Work* p, uint index) {
    uint3 at = vload3(0, p->offsets);
    for (uint axis = 0; axis < p->axis_count; axis++) {
        at += index % p->axes[axis][0] * vload3(0, p->axes[axis] + 1);
        index /= p->axes[axis][0];
    }
    return at;
}

INLINE float load(global const float* array, uint type, uint at) {
    if (type == 0) return array[at];
    if (type == 1) return vload_half(at, (global const half*)array);
    return as_float(type == 2 ? (uint)((global const ushort*)array)[at] << 16 : at);
}

INLINE float apply(uint function, float a, float b) {
    switch (function) {
        case 0: return a;
        case 1: return a + b;
        case 2: return a - b;
        case 3: return a * b;
        case 4: return a / b;
        case 5: return a > b || isnan(a) ? a : b;
        case 6: return a < b || isnan(a) ? a : b;
        case 7: return exp(a);
        case 8: return log(a);
        case 9: return sqrt(a);
        default: return activate(function - CHOOSE, a);
    }
}

// A thread for each value.
kernel GROUP(THREADS) void array_elementwise(global const float* a, global const float* b, global float* output, Work p) {
    uint index = get_global_id(0);
    if (index >= p.count) return;
    uint3 at = locate(&p, index);
    float value = p.function == CHOOSE && as_int(at.z) >= 0 ? load(b, p.types[1], at.y) : load(a, p.types[0], at.x);
    for (uint i = 1; i < p.inner; i++) value = apply(p.function, value, load(a, p.types[0], at.x + i * p.strides[0]));
    if (p.inner == 0 && p.function != CHOOSE) value = apply(p.function, value, load(b, p.types[1], at.y));
    uint bits = isnan(value) ? 0x7fc00000 : as_uint(value);
    if (p.types[2] == 0) output[index] = value;
    else if (p.types[2] == 1) vstore_half_rte(value, index, (global half*)output);
    else ((global ushort*)output)[index] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A group for each 64 × 64 of a result, and 4 × 4 for each thread. Neighbouring threads load along whichever
// side of an operand lies together in memory, so a transposed one costs nothing.
kernel GROUP(THREADS) void array_product(global const float* a, global const float* b, global float* output, Work p) {
    local float tiles[2][16][68];
    uint t = get_local_id(0), tile = get_group_id(0), across = groups_of(p.cols, 64), down = groups_of(p.count, 64);
    uint pair = tile / across / down;
    uint2 first = 64 * (uint2)(tile / across % down, tile % across);
    uint3 at = locate(&p, pair);
    float4 sums[4] = {0};
    for (uint start = 0; start < p.inner; start += 16) {
        for (uint n = t; n < 1024; n += THREADS) {
            uint2 along = (uint2)(n / 16, n % 16), athwart = (uint2)(n % 64, n / 64);
            uint2 i = p.strides[1] == 1 ? along : athwart, j = p.strides[2] == 1 ? along : athwart;
            uint row = first.x + i.x, col = first.y + j.x;
            tiles[0][i.y][i.x] = row < p.count && start + i.y < p.inner
                ? load(a, p.types[0], at.x + row * p.strides[0] + (start + i.y) * p.strides[1]) : 0;
            tiles[1][j.y][j.x] = col < p.cols && start + j.y < p.inner
                ? load(b, p.types[1], at.y + col * p.strides[3] + (start + j.y) * p.strides[2]) : 0;
        }
        SYNC();
        UNROLL for (uint k = 0; k < 16; k++) {
            float4 columns = vload4(t % 16, tiles[1][k]);
            UNROLL for (uint r = 0; r < 4; r++) sums[r] += tiles[0][k][t / 16 * 4 + r] * columns;
        }
        SYNC();
    }
    UNROLL for (uint r = 0; r < 4; r++) {
        uint row = first.x + t / 16 * 4 + r, col = first.y + t % 16 * 4;
        float four[4] = {sums[r].x, sums[r].y, sums[r].z, sums[r].w};
        for (uint i = 0; i < 4 && row < p.count && col + i < p.cols; i++)
            output[(pair * p.count + row) * p.cols + col + i] = four[i];
    }
}

// `range` is the first value of each buffer, and the count.
kernel GROUP(THREADS) void array_copy(global const uint* from, global uint* to, uint4 range) {
    uint index = get_global_id(0);
    if (index < range.z) to[range.y + index] = from[range.x + index];
}
