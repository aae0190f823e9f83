// What every kernel uses. No toolkit header is used: two F16 values travel as one u32.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define PARAMETERS const __grid_constant__

constexpr u32 ALL_LANES = 0xffffffff;
#define HOPPER (__CUDA_ARCH__ == 900)
constexpr bool HAS_ASYNC_COPY = __CUDA_ARCH__ >= 800;

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE u32 lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the whole warp agrees.
DEVICE u32 warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }
constexpr u32 div_ceil(u32 a, u32 b) { return (a + b - 1) / b; }

#ifdef EMULATED
#include "../emulator/instructions.h"
#else
#include "instructions.cuh"
#if HOPPER
#include "hopper.cuh"
#endif
#endif

// For kernels with nothing to do early.
DEVICE void begin() {
    admit_next_kernel();
    await_inputs();
}
