// Twins of kernels/hardware.cuh, after the PTX manual's descriptions. They share no code with the kernels.
#pragma once

#include <deque>
#include <vector>

#include "threads.h"

#define HAS_TENSOR_CORES PRECISION
#define HAS_WARPGROUPS PRECISION
#define HAS_ASYNC_COPIES 1  // a test turns this off

struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

static char* block_memory() { return emulator::block_memory; }
static unsigned shared_address(const void* place) { return static_cast<const char*>(place) - emulator::block_memory; }
static unsigned same_in_warp(unsigned value) { return value; }
static int as_computed(int value, int = 0) { return value; }
static float quick_exp(float x) { return expf(x); }
static unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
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

template <bool CACHED>
void copy_async(void* target, const void* source, bool wanted) {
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

namespace emulator {

// A wgmma reads its operands both when it starts and when it is waited for, and they must not have changed between.
struct Product {
    float* sums;
    int columns;
    bool transposed;
    unsigned long long a, b;
    std::vector<unsigned short> operands;  // with a warp's first lane: its 16 rows of a, then b
};
static std::vector<Product> open_products[MOST_THREADS];
static std::deque<std::vector<Product>> product_groups[MOST_THREADS];

// The manual's canonical layouts with a swizzle. `outer` is a row of a, or a column of b.
static unsigned short described(unsigned long long descriptor, bool terms_adjacent, int outer, int term) {
    const auto field = [&](int bit) { return unsigned(descriptor >> bit & 0x3fff) << 4; };
    const unsigned leading = field(16), stride = field(32), bytes = 256 >> (descriptor >> 62);
    const unsigned at = field(0) + (terms_adjacent ? outer / 8 * stride + outer % 8 * bytes + 2 * term
                                                   : 2 * outer / bytes * leading + 2 * outer % bytes + term / 8 * stride + term % 8 * bytes);
    return *reinterpret_cast<unsigned short*>(block_memory + (at ^ (at >> 7) % (bytes / 16) << 4));
}

static std::vector<unsigned short> operands_of(const Product& product, int warp) {
    std::vector<unsigned short> all;
    for (int row = 0; row < 16; row++)
        for (int term = 0; term < 16; term++) all.push_back(described(product.a, !product.transposed, 16 * warp + row, term));
    for (int column = 0; column < product.columns; column++)
        for (int term = 0; term < 16; term++) all.push_back(described(product.b, false, column, term));
    return all;
}

static void finish(const Product& product, const std::vector<unsigned short>& operands, int lane) {
    for (int i = 0; i < product.columns / 2; i++) {
        const unsigned short* row = &operands[16 * (lane / 4 + (i & 2 ? 8 : 0))];
        const unsigned short* column = &operands[16 * (16 + i / 4 * 8 + lane % 4 * 2 + i % 2)];
        float sum = 0.0f;
        for (int term = 0; term < 16; term++) sum += widen(row[term]) * widen(column[term]);
        product.sums[i] += sum;
    }
}

}  // namespace emulator

static void publish_copies() {}
static void begin_products() {}
static void pin(float&) {}

template <bool TRANSPOSED, int PIECES>
void start_product(float (&sums)[PIECES][4], unsigned long long a, unsigned long long b) {
    auto& product = emulator::open_products[threadIdx.x].emplace_back(emulator::Product{sums[0], 8 * PIECES, TRANSPOSED, a, b});
    if (threadIdx.x % 32 == 0) product.operands = emulator::operands_of(product, threadIdx.x / 32 % 4);
}

static void commit_products() {
    emulator::product_groups[threadIdx.x].emplace_back().swap(emulator::open_products[threadIdx.x]);
}

template <int PENDING>
void wait_for_products() {
    unsigned thread = threadIdx.x;
    emulator::as_a_warp(thread, [](unsigned** lanes) {
        auto* groups = emulator::product_groups + *lanes[0];
        while (groups[0].size() > PENDING) {
            for (const emulator::Product& product : groups[0].front())
                if (product.operands != emulator::operands_of(product, *lanes[0] / 32 % 4)) emulator::fault = emulator::OPERANDS_CHANGED;
            for (int lane = 31; lane >= 0; groups[lane--].pop_front())
                for (size_t i = 0; i < groups[0].front().size(); i++)
                    emulator::finish(groups[lane].front()[i], groups[0].front()[i].operands, lane);
        }
    });
}
