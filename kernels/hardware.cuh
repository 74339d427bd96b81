// All that is not plain C++: 16-bit formats, and the PTX of the tensor cores. tests/emulator has a twin of each.
// PRECISION is 0 for float32 alone, 1 for bfloat16 and 2 for float16. A "half" is a value in that 16-bit format.
#pragma once

#ifdef __CUDACC__

#define HAS_TENSOR_CORES (PRECISION && __CUDA_ARCH__ >= (PRECISION == 2 ? 750 : 800))
#define HAS_ASYNC_COPIES (__CUDA_ARCH__ >= 800)

#if PRECISION == 2
#include <cuda_fp16.h>
#define HALF_TYPE "f16"

// Two halves to a word, the first in the low bits. Rounding is to the nearest.
__device__ inline unsigned pack_pair(float first, float second) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    return pair.x | unsigned(pair.y) << 16;
}

__device__ inline float widen(unsigned short half) { return __half2float(__ushort_as_half(half)); }
#else
#include <cuda_bf16.h>
#define HALF_TYPE "bf16"

__device__ inline unsigned pack_pair(float first, float second) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    return pair.x | unsigned(pair.y) << 16;
}

__device__ inline float widen(unsigned short half) { return __uint_as_float(unsigned(half) << 16); }
#endif

#if HAS_TENSOR_CORES
__device__ inline unsigned shared_address(const void* place) { return unsigned(__cvta_generic_to_shared(place)); }

#if HAS_ASYNC_COPIES
// Starts to copy 16 bytes to shared memory. Unless `wanted`, it reads nothing and writes zeros.
__device__ inline void copy_async(void* target, const void* source, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(target)), "l"(__cvta_generic_to_global(source)), "r"(wanted ? 16 : 0)
                 : "memory");
}

// Makes a group of this thread's copies since the last call.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the PENDING latest.
template <int PENDING>
__device__ inline void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}
#else
__device__ inline void commit_copies() {}
template <int PENDING>
__device__ inline void wait_for_copies() {}
#endif

// A warp loads four 8x8 matrices of halves. Lane l names row l % 8 of matrix l / 8.
// From each matrix, lane l gets items 2 (l % 4) and the next of row l / 4 or, if TRANSPOSED, of that column.
template <bool TRANSPOSED>
__device__ inline void load_matrices(unsigned (&pairs)[4], const void* row) {
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(shared_address(row))
                     : "memory");
}

// A warp adds a[16][16] @ b[16][8] to float sums[16][8]. With g = lane / 4 and t = 2 (lane % 4), a lane has the pairs
// that start at a[g][t], a[g + 8][t], a[g][t + 8] and a[g + 8][t + 8]; at b[t][g] and b[t + 8][g], going down;
// and at sums[g][t] and sums[g + 8][t].
__device__ inline void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b_upper, unsigned b_lower) {
#if __CUDA_ARCH__ < 800  // which takes eight terms at a time
    for (int half = 0; half < 2; half++)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                     : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b_lower : b_upper));
#else
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF_TYPE "." HALF_TYPE
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_upper), "r"(b_lower));
#endif
}
#endif

#endif
