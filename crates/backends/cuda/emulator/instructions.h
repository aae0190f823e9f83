// What the functions of kernels/instructions.cuh and kernels/hopper.cuh do, by the PTX manual.
#pragma once

#include <immintrin.h>

inline void await_inputs() {}
inline void admit_next_kernel() {}
inline void prefetch(const void*) {}

inline void load_if(bool condition, const uint4* from, u32 (&words)[4]) {
    if (condition) words[0] = from->x, words[1] = from->y, words[2] = from->z, words[3] = from->w;
}

inline u32 opaque(u32 value) { return value; }

inline u32 largest_in_warp(u32 value) {
    const u32* all = from_all_lanes(value);
    for (int lane = 0; lane < 32; lane++) value = max(value, all[lane]);
    return value;
}

inline u32 pack(float low, float high) { return _cvtss_sh(low, 0) | u32(_cvtss_sh(high, 0)) << 16; }
inline float2 unpack(u32 pair) { return {_cvtsh_ss(pair), _cvtsh_ss(pair >> 16)}; }
inline u32 masked_or(u32 bits, u32 mask, u32 rest) { return (bits & mask) | rest; }
inline u32 blend(u32 a, u32 b, u32 mask) { return (a & mask) | (b & ~mask); }
inline u32 permute(u32 low, u32 high, u32 nibbles) { return nibbles & 0x8888 ? ~0u : __byte_perm(low, high, nibbles); }
inline u32 neighbours_signs(u32 bytes) { return (__byte_perm(bytes, 0, 0x2301) >> 7 & 0x01010101) * 255; }
inline float fast_exp2(float x) { return exp2f(x); }

inline u32 centre_and_scale(u32 pair, u32 centre, u32 factors) {
    float2 x = unpack(pair), c = unpack(centre), f = unpack(factors);
    return pack((x.x - c.x) * f.x + f.y, (x.y - c.y) * f.x + f.y);
}

inline u32 centre_and_multiply(u32 pair, u32 centre, u32 factors) {
    float2 x = unpack(pair), c = unpack(centre), f = unpack(factors);
    return pack((x.x - c.x) * f.x, (x.y - c.y) * f.y);
}

inline u32 raise_and_scale(u32 pair, float power, u32 factors) {
    float2 x = unpack(pack(unpack(pair).x * power, unpack(pair).y * power));
    return pack(x.x * unpack(factors).x, x.y * unpack(factors).x);
}

inline void finish_copy(const Copy& copy) { *(uint4*)copy.to = copy.from ? *(const uint4*)copy.from : uint4{}; }

inline void copy_16(void* to, const void* from, bool valid = true) {
    Copy copy = {to, valid ? from : nullptr, own_copies().groups};
    if (!HAS_ASYNC_COPY) return finish_copy(copy);
    memset(to, 0xff, 16);
    own_copies().unfinished.push_back(copy);
}

inline void stream_16(void* to, const void* from) { copy_16(to, from); }
inline void commit_copies() { own_copies().groups++; }

template <int PENDING> void await_copies() {
    std::erase_if(own_copies().unfinished, [](const Copy& copy) {
        bool due = own_copies().groups - copy.group > PENDING;
        if (due) finish_copy(copy);
        return due;
    });
}

// A lane's four inner indices of two rows of a left operand.
struct Left {
    __m128 rows[2];
};

inline __m128 four_halves(u32 low, u32 high) { return _mm_cvtph_ps(_mm_set_epi32(0, 0, high, low)); }
inline Left left_of(const u32 (&a)[4]) { return {four_halves(a[0], a[2]), four_halves(a[1], a[3])}; }

// Adds to a lane's four sums; `left(t)` and `right(e, t)` give what lane t of a row or column holds.
template <class L, class R> void add_products(float* c, L left, R right) {
    for (int i = 0; i < 4; i++) {
        __m128 sum = {};
        for (int t = 0; t < 4; t++) sum += left(t).rows[i / 2] * right(i % 2, t);
        c[i] += (sum[0] + sum[1]) + (sum[2] + sum[3]);
    }
}

inline void add_warp_products(float* c, Left a, __m128 b) {
    struct Both {
        Left a;
        __m128 b;
    };
    const Both* all = from_all_lanes(Both{a, b});
    u32 lane = lane_id();
    add_products(
        c, [&](int t) { return all[lane / 4 * 4 + t].a; },
        [&](int e, int t) { return all[lane % 4 * 8 + 4 * e + t].b; });
}

[[gnu::noinline]] inline void mma(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
    add_warp_products(c, left_of(a), four_halves(b0, b1));
}

[[gnu::noinline]] inline void mma_bytes(int* c, uint2 a, u32 b) {
    const uint4* all = from_all_lanes(uint4{a.x, a.y, b});
    for (int i = 0; i < 4; i++) {
        for (int k = 0; k < 16; k++) {
            uint4 left = all[lane_id() / 4 * 4 + k / 4], right = all[lane_id() % 4 * 8 + i % 2 * 4 + k / 4];
            c[i] += (signed char)((i < 2 ? left.x : left.y) >> k % 4 * 8) * (signed char)(right.z >> k % 4 * 8);
        }
    }
}

inline float widened(u32 bits) { return __uint_as_float(bits << 16); }

inline u32 pack_bf16(float low, float high) {
    auto round = [](u32 bits) { return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
    return round(__float_as_uint(low)) | round(__float_as_uint(high)) << 16;
}

[[gnu::noinline]] inline void mma_bf16(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
    auto four = [](u32 x, u32 y) { return __m128{widened(x), widened(x >> 16), widened(y), widened(y >> 16)}; };
    add_warp_products(c, {{four(a[0], a[2]), four(a[1], a[3])}}, four(b0, b1));
}

inline u32 to_tf32(float value) { return isnan(value) ? 0x7fffe000 : (__float_as_uint(value) + 0x1000) & ~0x1fff; }

[[gnu::noinline]] inline void mma_tf32(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
    auto two = [](u32 x, u32 y) { return __m128{__uint_as_float(x & ~0x1fff), __uint_as_float(y & ~0x1fff)}; };
    add_warp_products(c, {{two(a[0], a[2]), two(a[1], a[3])}}, two(b0, b1));
}

[[gnu::noinline]] inline uint4 load_matrices(const void* row) {
    const uint4* rows = from_all_lanes(*(const uint4*)row);
    auto of = [&](int m) { return ((const u32*)(rows + 8 * m))[lane_id()]; };
    return {of(0), of(1), of(2), of(3)};
}

inline u32 transposed_pair(const void* matrix) {
    const u16* column = (const u16*)matrix + lane_id() % 4 * 16 + lane_id() / 4;
    return column[0] | u32(column[8]) << 16;
}

[[gnu::noinline]] inline uint4 load_matrices_transposed(const void* row) {
    const uint4* rows = from_all_lanes(*(const uint4*)row);
    return {transposed_pair(rows), transposed_pair(rows + 8), transposed_pair(rows + 16), transposed_pair(rows + 24)};
}

inline u32 transposed(u32 pair) { return transposed_pair(from_all_lanes(pair)); }

// A barrier counts its completed phases.
inline void create_barrier(u64* barrier) { *barrier = 0; }
inline void bulk_copy(void* to, const void* from, u32 bytes, u64* barrier) { memcpy(to, from, bytes), ++*barrier; }

inline void await_phase(u64* barrier, u32 parity) {
    while (*barrier % 2 == parity) yield_to_other_warps();
}

// A cluster's blocks take turns with the same static shared memory: each runs the next while it waits for its inbox,
// and may use nothing else of that memory afterwards. The barrier counts the bytes that are still to come.
#define IN_CLUSTERS(BLOCKS)

inline void open_inbox(u64* barrier, u32 bytes) {
    if (*barrier == 0) *barrier = bytes;
    __syncthreads();
}

inline void send_to_block(u32 rank, float* to, float value, u64* barrier) {
    if (rank == 0) *to = value, *barrier -= sizeof value;
}

inline void await_inbox(u64* barrier) {
    __syncthreads();
    if (threadIdx.x == 0 && *barrier > 0) run_next_block();
    __syncthreads();
}

inline u64 describe_rows(const void* rows) { return ((const u8*)rows - dynamic_shared) / 16; }
inline u64 describe_panels(const void* panels) { return describe_rows(panels); }
inline void publish_copies() {}
inline void await_earlier_products() {}
inline void open_products() {}
inline void commit_products() {}
inline void await_products() { __syncwarp(); }
template <class T> void pin(T&) {}

template <int SUMS> [[gnu::noinline]] void group_product(float (&c)[SUMS], const u32 (&a)[4], u64 b) {
    const Left* all = from_all_lanes(left_of(a));
    u32 lane = lane_id();
    for (int n = 0; n < SUMS / 4; n++) {
        add_products(
            c + 4 * n, [&](int t) { return all[lane / 4 * 4 + t]; },
            [&](int e, int t) {
                auto pair = [&](u64 piece) { return ((const u32*)dynamic_shared)[4 * (piece ^ piece / 8 % 8) + t]; };
                u64 first = b + 8 * (8 * n + lane % 4 * 2 + e);
                return four_halves(pair(first), pair(first + 1));
            });
    }
}

// The 16-byte piece number `piece` of swizzled rows.
inline const u16* swizzled_piece(u64 piece) { return (const u16*)dynamic_shared + 8 * (piece ^ piece / 8 % 8); }

template <int SUMS> [[gnu::noinline]] void group_product_transposed(float (&c)[SUMS], const u32 (&a)[4], u64 b) {
    const Left* all = from_all_lanes(left_of(a));
    u32 lane = lane_id();
    for (int n = 0; n < SUMS / 4; n++) {
        add_products(
            c + 4 * n, [&](int t) { return all[lane / 4 * 4 + t]; },
            [&](int e, int t) {
                auto at = [&](u32 k) -> u32 {
                    return swizzled_piece(b + 8 * (n / 8 * 64 + k) + n % 8)[lane % 4 * 2 + e];
                };
                return four_halves(at(2 * t) | at(2 * t + 1) << 16, at(2 * t + 8) | at(2 * t + 9) << 16);
            });
    }
}

inline void shared_product_64(float (&c)[32], u64 a, u64 b) {
    u32 left[4], row = threadIdx.x / 32 % 4 * 16 + lane_id() / 4;
    for (u32 i = 0; i < 4; i++)
        left[i] = ((const u32*)swizzled_piece(a + 8 * (row + i % 2 * 8) + i / 2))[lane_id() % 4];
    group_product(c, left, b);
}

template <bool BRAIN, bool TRANSPOSED> [[gnu::noinline]] void shared_product(float (&c)[128], u64 a, u64 b) {
    auto value = [](u64 start, u32 row, u32 col) {
        u64 piece = start + 8 * row + col / 8;
        u32 bits = ((const u16*)dynamic_shared)[8 * (piece ^ piece / 8 % 8) + col % 8];
        return BRAIN ? widened(bits) : unpack(bits).x;
    };
    for (u32 i = 0; i < 128; i++) {
        u32 row = threadIdx.x / 32 % 4 * 16 + lane_id() / 4 + i / 2 % 2 * 8, col = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
        for (u32 k = 0; k < 16; k++)
            c[i] += value(a, row, k) * (TRANSPOSED ? value(b, col / 64 * 64 + k, col % 64) : value(b, col, k));
    }
}
