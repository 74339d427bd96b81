// Twins of kernels/hardware.cuh, after the PTX manual's descriptions. They share no code with the kernels.
#pragma once

#include <deque>
#include <vector>

#include "threads.h"

#define HAS_TENSOR_CORES PRECISION
#define HAS_ASYNC_COPIES 1  // a test turns this off

struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

#if PRECISION == 2
static unsigned short narrow(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
static float widen(unsigned short half) {
    static const auto table = [] {
        std::vector<float> all;
        for (int bits = 0; bits < 1 << 16; bits++) all.push_back(__builtin_bit_cast(_Float16, (unsigned short)bits));
        return all;
    }();
    return table[half];
}
#else
static unsigned short narrow(float value) {
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to the nearest, ties to even
}
static float widen(unsigned short half) { return __builtin_bit_cast(float, unsigned(half) << 16); }
#endif
static unsigned pack_pair(float first, float second) { return narrow(first) | unsigned(narrow(second)) << 16; }

namespace emulator {

// A copy's target is NaN from when it starts until it is waited for, so reading it at any other time shows.
struct Copy {
    void* target;
    const void* source;  // null for zeros
};
static std::vector<Copy> open_copies[MOST_THREADS];
static std::deque<std::vector<Copy>> copy_groups[MOST_THREADS];

// Every lane leaves its operands, and waits. The scheduler then does the work of the whole warp.
template <class Operands, class Work>
void as_a_warp(Operands& own, Work work) {
    static Operands* lanes[32];
    static const Work kept = work;
    lanes[threadIdx.x % 32] = &own;
    pause_fiber([] { kept(lanes); });
}

}  // namespace emulator

static void copy_async(void* target, const void* source, bool wanted) {
    if ((size_t(target) | (wanted ? size_t(source) : 0)) % 16) emulator::fault = emulator::MISALIGNED;
    memset(target, 0xff, 16);
    emulator::open_copies[threadIdx.x].push_back({target, wanted ? source : nullptr});
}

static void commit_copies() {
    emulator::copy_groups[threadIdx.x].emplace_back().swap(emulator::open_copies[threadIdx.x]);
}

template <int PENDING>
void wait_for_copies() {
    for (auto& groups = emulator::copy_groups[threadIdx.x]; groups.size() > PENDING; groups.pop_front())
        for (const emulator::Copy& copy : groups.front())
            copy.source ? memcpy(copy.target, copy.source, 16) : memset(copy.target, 0, 16);
}

template <bool TRANSPOSED>
void load_matrices(unsigned (&pairs)[4], const void* row) {
    struct Lane {
        unsigned* pairs;
        const unsigned short* row;
    } own = {pairs, static_cast<const unsigned short*>(row)};
    emulator::as_a_warp(own, [](Lane** lanes) {
        for (int matrix = 0; matrix < 4; matrix++) {
            unsigned banks = 0;
            for (int i = 0; i < 8; i++) banks |= 1 << size_t(lanes[8 * matrix + i]->row) / 16 % 8;
            if (banks != 0xff) emulator::fault = emulator::BANK_CONFLICT;
            const auto item = [&](int i, int j) -> unsigned {
                return TRANSPOSED ? lanes[8 * matrix + j]->row[i] : lanes[8 * matrix + i]->row[j];
            };
            for (int lane = 0; lane < 32; lane++)
                lanes[lane]->pairs[matrix] = item(lane / 4, lane % 4 * 2) | item(lane / 4, lane % 4 * 2 + 1) << 16;
        }
    });
}

static void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b_upper, unsigned b_lower) {
    struct Lane {
        float* c;
        const unsigned* a;
        unsigned b[2];
    } own = {sums, a, {b_upper, b_lower}};
    emulator::as_a_warp(own, [](Lane** lanes) {
        float a[16][16], b[16][8], c[16][8] = {};
        const auto item = [](const unsigned* registers, int i) { return widen(registers[i / 2] >> 16 * (i & 1)); };
        for (int lane = 0; lane < 32; lane++) {
            const int group = lane >> 2, in_group = lane % 4;
            for (int i = 0; i < 8; i++)
                a[group + (i & 2 ? 8 : 0)][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = item(lanes[lane]->a, i);
            for (int i = 0; i < 4; i++) b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = item(lanes[lane]->b, i);
        }
        for (int i = 0; i < 16; i++)
            for (int k = 0; k < 16; k++)
                for (int j = 0; j < 8; j++) c[i][j] += a[i][k] * b[k][j];
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < 4; i++) lanes[lane]->c[i] += c[(lane >> 2) + (i >= 2 ? 8 : 0)][lane % 4 * 2 + (i & 1)];
    });
}

static float __shfl_xor_sync(unsigned, float value, int mask) {
    struct Lane {
        float given, taken;
        int mask;
    } own = {value, 0.0f, mask};
    emulator::as_a_warp(own, [](Lane** lanes) {
        for (int lane = 0; lane < 32; lane++) lanes[lane]->taken = lanes[lane ^ lanes[lane]->mask]->given;
    });
    return own.taken;
}
