// The instructions that CUDA C has no words for, with what stands in for them on older cards.
// No toolkit header is used: two F16 values travel as one u32.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define UNROLL _Pragma("unroll")
#define PARAMETERS const __grid_constant__

constexpr u32 ALL_LANES = 0xffffffff;
constexpr bool HAS_ASYNC_COPY = __CUDA_ARCH__ >= 800;

extern __shared__ __align__(1024) u8 dynamic_shared[];

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE u32 lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the whole warp agrees.
DEVICE u32 warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }
constexpr u32 div_ceil(u32 a, u32 b) { return (a + b - 1) / b; }

#ifdef TRACE // TUNE
__device__ u64 trace_times[1024]; __device__ u32 trace_count; __device__ u32 trace_steps; // TUNE
#endif // TUNE
// From sm_90 a kernel starts while earlier ones still run. Until it has called `await_inputs` it may
// read only weights, the step and older cache entries, and may write nothing.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
#ifdef TRACE // TUNE
    if (threadIdx.x + blockIdx.x + blockIdx.y + blockIdx.z == 0) { u64 t; asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t)); trace_times[atomicAdd(&trace_count, 1) % 1024] = t; } // TUNE
#endif // TUNE
}

DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// For kernels with nothing to do early.
DEVICE void begin() {
    admit_next_kernel();
    await_inputs();
}

DEVICE u32 pack(float low, float high) {
    u32 pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair) : "f"(low), "f"(high));
#endif
    return pair;
}

DEVICE float2 unpack(u32 pair) {
    float2 values;
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(values.x), "=f"(values.y) : "r"(pair));
    return values;
}

// (pair - centre) * factors.low + factors.high
DEVICE u32 centre_and_scale(u32 pair, u32 centre, u32 factors) {
    asm("{.reg .f16 l, h; .reg .b32 ll, hh; mov.b32 {l, h}, %2; mov.b32 ll, {l, l}; mov.b32 hh, {h, h};"
        "sub.f16x2 %0, %0, %1; fma.rn.f16x2 %0, %0, ll, hh;}" : "+&r"(pair) : "r"(centre), "r"(factors));
    return pair;
}

// (bits & mask) | rest, in one instruction even when two of them are constants.
DEVICE u32 masked_or(u32 bits, u32 mask, u32 rest) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(rest));
    return result;
}

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE void prefetch(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// Starts copying 16 bytes to shared memory, or zeroes them unless `valid`.
DEVICE void copy_16(void* to, const void* from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
#else
    *(uint4*)to = valid ? *(const uint4*)from : uint4{};
#endif
}

// Like `copy_16`, for bytes that are read once and should not push others out of the cache.
DEVICE void stream_16(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800 && !defined(NO_EVICT)
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
                 ::"r"(shared_address(to)), "l"(from), "l"(policy) : "memory");
#else
    copy_16(to, from);
#endif
}

DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most the last PENDING groups of this thread's copies are unfinished.
template <int PENDING> DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// c (16×8) += a (16×16) · b (16×8). Lane 4g + t holds rows g and g + 8 of a and c, column g of b,
// columns 2t and 2t + 1 of c, and inner indices 2t, 2t + 1 (a[0], a[1], b0) and those plus 8.
DEVICE void mma(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLL for (int h = 0; h < 2; h++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * h]), "r"(a[2 * h + 1]), "r"(h ? b1 : b0));
    }
#endif
}

// Four 8×8 matrices from shared memory; lane 8m + r gives the address of row r of matrix m.
DEVICE uint4 load_matrices(const void* row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(row)) : "memory");
    return m;
}

DEVICE uint4 load_matrices_transposed(const void* row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(row)) : "memory");
    return m;
}

// Transposes an 8×8 matrix that the warp holds.
DEVICE u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}
