// Takes turns among a block's threads. A thread runs until it must wait for others. x86-64 only.

#include "threads.h"

#include <tuple>

// Saves the registers that a call must keep, notes the stack in `from`, and goes on where `to` stopped.
extern "C" void switch_stacks(void** from, void* to);
asm(".text; switch_stacks: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

namespace {

constexpr unsigned MOST_THREADS = 1024, STACK_WORDS = 4096, SAVED_REGISTERS = 6;

struct Thread {
    alignas(16) void* stack[STACK_WORDS];
    void* stopped_at;
    bool alive;
    unsigned boards_used;
    Copies copies;
};

struct Barrier {
    unsigned members, arrived, round;
    bool any[2];

    void open_if_complete() {
        if (arrived < members) return;
        arrived = 0;
        any[++round % 2] = false;
    }

    bool pass(bool value, void (*yield)()) {
        unsigned own_round = round;
        any[own_round % 2] |= value, arrived++;
        open_if_complete();
        while (round == own_round) yield();
        return any[own_round % 2];
    }
};

struct Warp {
    Barrier barrier;
    unsigned turn;
    alignas(16) unsigned char boards[2][32 * 64];
};

Thread all_threads[MOST_THREADS], *threads = all_threads;
Warp all_warps[MOST_THREADS / 32], *warps = all_warps;
unsigned blocks_run;
Barrier block;
void* launcher;
const std::function<void()>* running;

void resume_in(unsigned warp) {
    unsigned from = threadIdx.x;
    do threadIdx.x = 32 * warp + ++warps[warp].turn % 32;
    while (!threads[threadIdx.x].alive);
    if (threadIdx.x != from) switch_stacks(&threads[from].stopped_at, threads[threadIdx.x].stopped_at);
}

void thread_main() {
    (*running)();
    threads[threadIdx.x].alive = false;
    for (Barrier* barrier : {&block, &warps[threadIdx.x / 32].barrier}) barrier->members--, barrier->open_if_complete();
    if (block.members > 0) yield_to_other_warps();
    switch_stacks(&threads[threadIdx.x].stopped_at, launcher);
}

}  // namespace

void yield_to_other_warps() {
    unsigned warp = threadIdx.x / 32;
    do warp = (warp + 1) % (blockDim.x / 32);
    while (warps[warp].barrier.members == 0);
    resume_in(warp);
}

void __syncwarp() {
    warps[threadIdx.x / 32].barrier.pass(false, [] { resume_in(threadIdx.x / 32); });
}

bool __syncthreads_or(bool value) { return block.pass(value, yield_to_other_warps); }

void* warp_board() { return warps[threadIdx.x / 32].boards[threads[threadIdx.x].boards_used++ % 2]; }

Copies& own_copies() { return threads[threadIdx.x].copies; }

unsigned run_block(const std::function<void()>& kernel) {
    running = &kernel, block = {blockDim.x}, blocks_run = 1;
    for (unsigned id = 0; id < blockDim.x; id++) {
        Thread& thread = threads[id];
        thread.stack[STACK_WORDS - 2] = (void*)thread_main;
        thread.stopped_at = thread.stack + STACK_WORDS - 2 - SAVED_REGISTERS;
        thread.alive = true, thread.boards_used = 0, thread.copies.unfinished.clear();
        warps[id / 32].barrier = {32}, warps[id / 32].turn = 0;
    }
    threadIdx.x = 0;
    switch_stacks(&launcher, threads[0].stopped_at);
    return blocks_run;
}

void run_next_block() {
    if (blockIdx.x + 1 == gridDim.x || threads + 2 * blockDim.x > all_threads + MOST_THREADS) __builtin_trap();
    auto own = std::tuple(threads, warps, block, launcher, blockIdx, threadIdx);
    threads += blockDim.x, warps += blockDim.x / 32, blockIdx.x++;
    blocks_run = 1 + run_block(*running);
    std::tie(threads, warps, block, launcher, blockIdx, threadIdx) = own;
}
