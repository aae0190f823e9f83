// A block of CUDA threads as coroutines on one processor, and the part of CUDA C that the kernels use.
#pragma once

#include <math.h>
#include <string.h>

#include <functional>
#include <type_traits>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct dim3 {
    unsigned x, y, z;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;
inline unsigned char* dynamic_shared;

// Runs `kernel` in every thread of the block that `blockIdx` names. Returns how many blocks have run.
unsigned run_block(const std::function<void()>& kernel);
// Runs the next block in the grid's first side, while this one stands still.
void run_next_block();
// Lets another warp run.
void yield_to_other_warps();
void __syncwarp();
bool __syncthreads_or(bool value);
inline void __syncthreads() { __syncthreads_or(false); }

// Room for all lanes to show each other values. It stays as it is until the next call but one.
void* warp_board();

template <class T> const T* from_all_lanes(const T& own) {
    T* all = (T*)warp_board();
    all[threadIdx.x % 32] = own;
    __syncwarp();
    return all;
}

// A copy happens only when it is waited for, so that a missing wait shows.
struct Copy {
    void* to;
    const void* from;
    unsigned group;
};
struct Copies {
    std::vector<Copy> unfinished;
    unsigned groups;
};
Copies& own_copies();

template <class T> T __shfl_sync(unsigned, T value, unsigned lane, unsigned width = 32) {
    return from_all_lanes(value)[threadIdx.x % 32 / width * width + lane % width];
}
template <class T> T __shfl_xor_sync(unsigned, T value, unsigned bits) {
    return from_all_lanes(value)[threadIdx.x % 32 ^ bits];
}
template <class T> T __shfl_up_sync(unsigned, T value, unsigned distance) {
    unsigned lane = threadIdx.x % 32;
    return from_all_lanes(value)[lane < distance ? lane : lane - distance];
}

template <class A, class B> std::common_type_t<A, B> min(A a, B b) { return a < b ? a : b; }
template <class A, class B> std::common_type_t<A, B> max(A a, B b) { return a > b ? a : b; }

template <class T, class U> T atomicAdd(T* at, U value) {
    T old = *at;
    *at += value;
    return old;
}
template <class T> void atomicMax(T* at, T value) { *at = max(*at, value); }
template <class T> void atomicOr(T* at, T value) { *at |= value; }
inline unsigned atomicInc(unsigned* at, unsigned last) {
    unsigned old = *at;
    *at = old >= last ? 0 : old + 1;
    return old;
}
inline void __threadfence() {}
template <class T> T __ldcg(const T* at) { return *at; }
template <class T> T __ldcv(const T* at) { return *at; }
template <class T> void __stcg(T* at, T value) { *at = value; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline int __float2int_rn(float x) { return lrintf(x); }
inline unsigned long long __float2ull_rn(float x) { return llrintf(x); }
#define __expf expf

inline unsigned __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long long)high << 32 | low) >> shift % 32;
}

inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
    return sum;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}
