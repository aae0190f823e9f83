// Hopper's bulk copies and warpgroup products.
#pragma once

DEVICE void create_barrier(u64* barrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Starts a copy to shared memory, whose end completes the barrier's current phase.
DEVICE void bulk_copy(void* to, const void* from, u32 bytes, u64* barrier) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(barrier))
        : "memory");
}

DEVICE void await_phase(u64* barrier, u32 parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
            shared_address(barrier)),
        "r"(parity)
        : "memory");
}

// Makes a barrier whose first phase ends when `bytes` have been sent to this block. All threads of the cluster call it,
// and it returns when all blocks can receive.
DEVICE void open_inbox(u64* barrier, u32 bytes) {
    if (threadIdx.x == 0) {
        asm volatile(
            "mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
            "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(barrier)),
            "r"(bytes)
            : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Writes to the shared memory of the cluster's block number `rank`, where this block has `to` and `barrier`.
DEVICE void send_to_block(u32 rank, float* to, float value, u64* barrier) {
    asm volatile(
        "{.reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 barrier, %2, %3;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %1, [barrier];}"
        :
        : "r"(shared_address(to)), "r"(__float_as_uint(value)), "r"(shared_address(barrier)), "r"(rank)
        : "memory");
}

DEVICE void await_inbox(u64* barrier) { await_phase(barrier, 0); }

// Describes rows of 128 bytes whose 16-byte pieces are swizzled in groups of eight rows.
DEVICE u64 describe_rows(const void* rows) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, GROUP_STRIDE = u64(1024 / 16) << 32, UNUSED_STRIDE = 1 << 16;
    return SWIZZLE_128 | GROUP_STRIDE | UNUSED_STRIDE | (shared_address(rows) & 0x3ffff) / 16;
}

// Describes a transposed operand: panels of 64 such rows, each row with 64 of its columns.
DEVICE u64 describe_panels(const void* panels) {
    constexpr u64 PANEL_STRIDE = u64(8192 / 16) << 16;
    return (describe_rows(panels) & ~(u64(1) << 16)) | PANEL_STRIDE;
}

// Lets products see what this thread has copied.
DEVICE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }
DEVICE void await_earlier_products() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }

// Keeps the compiler from moving work on a register across the asynchronous products that use it.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

#define SUMS_8(i)                                                                                               \
    "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), \
        "+f"(c[i + 7])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_40 NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_48 NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_64 NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define GROUP_PRODUCT(N, NAMES, OPERANDS, ...)                                                                       \
    DEVICE void group_product(float (&c)[N / 2], const u32(&a)[4], u64 b) {                                          \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" NAMES "}, " OPERANDS ", 1, 1, 1, 0;" \
                     : __VA_ARGS__                                                                                   \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                                          \
    }

// `mma` for four warps at once and N columns, with b in shared memory.
GROUP_PRODUCT(16, NAMES_8, "{%8,%9,%10,%11}, %12", SUMS_8(0))
GROUP_PRODUCT(32, NAMES_16, "{%16,%17,%18,%19}, %20", SUMS_16(0))
GROUP_PRODUCT(64, NAMES_32, "{%32,%33,%34,%35}, %36", SUMS_32(0))
GROUP_PRODUCT(128, NAMES_64, "{%64,%65,%66,%67}, %68", SUMS_32(0), SUMS_32(32))

#define TRANSPOSED_PRODUCT(N, NAMES, OPERANDS, ...)                                                                  \
    DEVICE void group_product_transposed(float (&c)[N / 2], const u32(&a)[4], u64 b) {                               \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" NAMES "}, " OPERANDS ", 1, 1, 1, 1;" \
                     : __VA_ARGS__                                                                                   \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                                          \
    }

// The same with a transposed b.
TRANSPOSED_PRODUCT(64, NAMES_32, "{%32,%33,%34,%35}, %36", SUMS_32(0))
TRANSPOSED_PRODUCT(80, NAMES_40, "{%40,%41,%42,%43}, %44", SUMS_32(0), SUMS_8(32))
TRANSPOSED_PRODUCT(96, NAMES_48, "{%48,%49,%50,%51}, %52", SUMS_32(0), SUMS_16(32))
TRANSPOSED_PRODUCT(128, NAMES_64, "{%64,%65,%66,%67}, %68", SUMS_32(0), SUMS_32(32))

// For 64 columns, with both operands in shared memory.
DEVICE void shared_product_64(float (&c)[32], u64 a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" NAMES_32 "}, %32, %33, 1, 1, 1, 0, 0;"
                 : SUMS_32(0)
                 : "l"(a), "l"(b));
}

#define SHARED_PRODUCT(TYPE)                                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." TYPE "." TYPE " {" NAMES_64              \
                 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"                      \
                 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"                      \
                 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"          \
                 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"      \
                 "}, %128, %129, 1, 1, 1, 0, %130;"                                                      \
                 : SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96)                                     \
                 : "l"(a), "l"(b), "n"(int(TRANSPOSED)))

// The same for 256 columns of F16 or BF16, with both operands in shared memory.
template <bool BRAIN, bool TRANSPOSED> DEVICE void shared_product(float (&c)[128], u64 a, u64 b) {
    if constexpr (BRAIN) SHARED_PRODUCT("bf16");
    else SHARED_PRODUCT("f16");
}
