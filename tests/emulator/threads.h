// Runs unmodified CUDA kernels on one CPU thread: a fiber for each CUDA thread, one block at a time.
// Each warp runs until it ends or meets a barrier, so a missing barrier gives a wrong result.
// Compile with -U_FORTIFY_SOURCE, which would refuse jumps between stacks.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__ __attribute__((used))
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

using std::max;
using std::min;

struct Index {
    unsigned x, y, z;
};
static Index threadIdx, blockIdx, gridDim;

namespace emulator {

enum Status { OK, BAD_ARGUMENTS, BAD_GRID, DIVERGENT_BARRIER, DIVERGENT_WARP, MISALIGNED, BANK_CONFLICT,
              OPERANDS_CHANGED, SHARED_OVERRUN };
using WarpWork = void (*)();
constexpr unsigned MOST_THREADS = 256, STACK_BYTES = (32 << 10) + 64;

struct Fiber {
    jmp_buf place;
    bool finished;
    WarpWork work;  // that it waits for; null at a barrier
    alignas(64) char stack[STACK_BYTES];
};

static Fiber fibers[MOST_THREADS];
alignas(1024) static char block_memory[256 << 10];  // NaN when a block starts
static Status fault;
static jmp_buf scheduler;
static std::function<void()> body;

__attribute__((noinline)) static void pause_fiber(WarpWork work = nullptr) {
    fibers[threadIdx.x].work = work;
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void resume_fiber() {
    if (!_setjmp(scheduler)) _longjmp(fibers[threadIdx.x].place, 1);
}

static void serve() {
    for (;;) {
        pause_fiber();
        body();
        fibers[threadIdx.x].finished = true;
    }
}

// ucontext only starts the fibers: switching with it would cost a system call each time.
static bool start_fibers() {
    static ucontext_t context;
    for (threadIdx.x = 0; threadIdx.x < MOST_THREADS; threadIdx.x++) {
        getcontext(&context);
        context.uc_stack.ss_sp = fibers[threadIdx.x].stack;
        context.uc_stack.ss_size = STACK_BYTES;
        makecontext(&context, serve, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
    return true;
}
[[maybe_unused]] static const bool started = start_fibers();

static void run_warp(unsigned first, bool backwards) {
    for (;;) {
        for (unsigned lane = 0; lane < 32; lane++) {
            threadIdx.x = first + (backwards ? 31 - lane : lane);
            resume_fiber();
        }
        const WarpWork work = fibers[first].work;
        for (unsigned lane = 0; lane < 32; lane++)
            if (fibers[first + lane].work != work) return void(fault = DIVERGENT_WARP);
        if (!work) return;
        work();
    }
}

static Status run_block(unsigned threads) {
    static bool backwards;  // the order changes from block to block, to expose races in either direction
    backwards = !backwards;
    fault = OK;
    for (unsigned t = 0; t < threads; t++) fibers[t].finished = false;
    for (;;) {
        unsigned finished = 0;
        for (unsigned t = 0; t < threads; t += 32) run_warp(backwards ? threads - 32 - t : t, backwards);
        for (unsigned t = 0; t < threads; t++) finished += fibers[t].finished;
        if (fault == DIVERGENT_WARP) return fault;
        if (finished) return finished == threads ? fault : DIVERGENT_BARRIER;
    }
}

// The arguments come in one buffer, each at its natural alignment, as for cuLaunchKernel.
template <class... Arguments>
Status launch(void (*kernel)(Arguments...), Index grid, unsigned threads, unsigned shared, const char* buffer, size_t size) {
    std::tuple<Arguments...> arguments;
    size_t at = 0;
    const auto take = [&](auto& argument) {
        at = (at + alignof(decltype(argument)) - 1) / alignof(decltype(argument)) * alignof(decltype(argument));
        if (at + sizeof argument <= size) memcpy((void*)&argument, buffer + at, sizeof argument);
        at += sizeof argument;
    };
    std::apply([&](auto&... each) { (take(each), ...); }, arguments);
    if (at != size) return BAD_ARGUMENTS;
    if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || threads > MOST_THREADS) return BAD_GRID;
    gridDim = grid;
    body = [&] { std::apply(kernel, arguments); };
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
                memset(block_memory, 0xff, shared + 64);
                if (const Status status = run_block(threads)) return status;
                if (std::count(block_memory + shared, block_memory + shared + 64, char(0xff)) != 64) return SHARED_OVERRUN;
            }
    return OK;
}

}  // namespace emulator

static void __syncthreads() { emulator::pause_fiber(); }

#define EMULATE(kernel)                                                                                            \
    extern "C" __attribute__((visibility("default"))) int emulate_##kernel(                                        \
        unsigned x, unsigned y, unsigned z, unsigned threads, unsigned shared, const char* buffer, size_t size) {  \
        return emulator::launch(kernel, {x, y, z}, threads, shared, buffer, size);                                 \
    }
