// The instructions that CUDA C has no words for, with what stands in for them on older cards.
#pragma once

extern __shared__ __align__(1024) u8 dynamic_shared[];

// From sm_90 a kernel starts while earlier ones still run. Until it has called `await_inputs` it may
// read only weights, the step and older cache entries, and may write nothing.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The same value, of which the compiler then knows nothing.
DEVICE u32 opaque(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}

DEVICE u32 largest_in_warp(u32 value) {
#if __CUDA_ARCH__ >= 800
    asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
#else
    UNROLL for (int bit = 1; bit < 32; bit *= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, bit));
#endif
    return value;
}

// Neighbours in the grid's first side run together on Hopper, and reach each other's shared memory.
#if HOPPER
#define IN_CLUSTERS(BLOCKS) __cluster_dims__(BLOCKS, 1, 1)
#else
#define IN_CLUSTERS(BLOCKS)
#endif

DEVICE u32 pack(float low, float high) {
    u32 pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
}

DEVICE float2 unpack(u32 pair) {
    float2 values;
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
}

// (pair - centre) * factors.low + factors.high
DEVICE u32 centre_and_scale(u32 pair, u32 centre, u32 factors) {
    u32 low = __byte_perm(factors, 0, 0x1010), high = __byte_perm(factors, 0, 0x3232);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(centre));
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(low), "r"(high));
    return pair;
}

// (pair - centre) * factors
DEVICE u32 centre_and_multiply(u32 pair, u32 centre, u32 factors) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(centre));
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
    return pair;
}

// (bits & mask) | rest, in one instruction even when two of them are constants.
DEVICE u32 masked_or(u32 bits, u32 mask, u32 rest) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(rest));
    return result;
}

// The bits of `a` where the mask is set and of `b` elsewhere, in one instruction.
DEVICE u32 blend(u32 a, u32 b, u32 mask) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(a), "r"(b), "r"(mask));
    return result;
}

// `__byte_perm` without the instruction that clears each nibble's top bit, which must be clear in the lowest four.
DEVICE u32 permute(u32 low, u32 high, u32 nibbles) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(nibbles));
    return result;
}

// Fills each byte with the top bit of the other byte in its half of the word.
DEVICE u32 neighbours_signs(u32 bytes) { return permute(bytes, 0, 0xab89); }

// (pair * power) * factors.low, for a constant power of two that F16 has.
DEVICE u32 raise_and_scale(u32 pair, float power, u32 factors) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(((__float_as_uint(power) >> 23) - 112 << 10) * 0x10001));
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(__byte_perm(factors, 0, 0x1010)));
    return pair;
}

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE void prefetch(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// Loads from shared memory, or leaves the words as they are.
DEVICE void load_if(bool condition, const uint4* from, u32 (&words)[4]) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %4, 0; @p ld.shared.v4.u32 {%0,%1,%2,%3}, [%5];}"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "r"(u32(condition)), "r"(shared_address(from)));
}

// Starts copying 16 bytes to shared memory, or zeroes them unless `valid`.
DEVICE void copy_16(void* to, const void* from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
#else
    *(uint4*)to = valid ? *(const uint4*)from : uint4{};
#endif
}

// Like `copy_16`, for bytes that are read once and should not push others out of the cache.
// ptxas 12.9 makes an illegal instruction of this when it splits `to` into a lane's part and a warp's, so
// it is used only on Hopper, whose image a test searches for that instruction. Keep `to` in one register.
DEVICE void stream_16(void* to, const void* from) {
#if HOPPER
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "l"(policy)
                 : "memory");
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

// The same for signed bytes, with inner indices 4t to 4t + 3.
DEVICE void mma_bytes(int* c, uint2 a, u32 b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a.x), "r"(a.y), "r"(b));
#else
    UNROLL for (int h = 0; h < 2; h++) {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+r"(c[2 * h]), "+r"(c[2 * h + 1])
            : "r"(h ? a.y : a.x), "r"(b));
    }
#endif
}

#if __CUDA_ARCH__ >= 800
DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

DEVICE void mma_bf16(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The nearest value with F32's range and F16's precision.
DEVICE u32 to_tf32(float value) {
    u32 bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
}

// c (16×8) += a (16×8) · b (8×8) of such values: as `mma`, with inner indices t (a[0], a[1], b0) and t + 4.
DEVICE void mma_tf32(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif

// Four 8×8 matrices from shared memory; lane 8m + r gives the address of row r of matrix m.
DEVICE uint4 load_matrices(const void* row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

DEVICE uint4 load_matrices_transposed(const void* row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

// Transposes an 8×8 matrix that the warp holds.
DEVICE u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}
