// All that is not plain C++: 16-bit formats, and the PTX of the tensor cores. tests/emulator has a twin of each.
// PRECISION is 0 for float32 alone, 1 for bfloat16 and 2 for float16. A "half" is a value in that 16-bit format.
#pragma once

#ifdef __CUDACC__

#define HAS_TENSOR_CORES (PRECISION && __CUDA_ARCH__ >= (PRECISION == 2 ? 750 : 800))
#define HAS_ASYNC_COPIES (__CUDA_ARCH__ >= 800)
#ifdef __CUDA_ARCH_FEAT_SM90_ALL  // sm_90a
#define HAS_WARPGROUPS PRECISION
#else
#define HAS_WARPGROUPS 0
#endif

// In 16 bits, to about one part in 100,000.
__device__ inline float quick_exp(float x) { return PRECISION ? __expf(x) : expf(x); }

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

// Tells the compiler that all lanes have this value.
__device__ inline unsigned same_in_warp(unsigned value) { return __shfl_sync(~0u, value, 0); }

// Keeps the compiler from folding its arithmetic into each use, and from holding what follows from it in registers
// from one `anew_for` to the next.
__device__ inline int as_computed(int value, int anew_for = 0) {
    asm("" : "+r"(value) : "r"(anew_for));
    return value;
}

// The shared memory that the launch asked for.
__device__ inline char* block_memory() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

#if HAS_ASYNC_COPIES
// Starts to copy 16 bytes to shared memory, through L1 if CACHED. Unless `wanted`, it reads nothing and writes zeros.
template <bool CACHED>
__device__ inline void copy_async(void* target, const void* source, bool wanted) {
#define COPY(LEVEL)                                                                                 \
    asm volatile("cp.async." LEVEL ".shared.global [%0], [%1], 16, %2;"                             \
                 :                                                                                  \
                 : "r"(shared_address(target)), "l"(__cvta_generic_to_global(source)), "r"(wanted ? 16 : 0) \
                 : "memory")
    if constexpr (CACHED) COPY("ca");
    else COPY("cg");
#undef COPY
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

#if HAS_WARPGROUPS
// A warpgroup is four warps. It starts products that read shared memory themselves, and goes on while they run.

// Lets those products see what this thread has copied to shared memory.
__device__ inline void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The products between these two calls are one group.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of the warp's groups but the PENDING latest.
template <int PENDING>
__device__ inline void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of this sum across the call.
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum) : : "memory"); }

#define NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128 NAMES_64 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_256 NAMES_128 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 1), SUMS_8(i + 2), SUMS_8(i + 3)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 4)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 8)
#define SUMS_256(i) SUMS_128(i), SUMS_128(i + 16)

// Starts to add a[64][16] @ b[16][N] to the sums. Each warp has 16 rows, in pieces of 8 columns as multiply_add has
// them. a and b are descriptors, of matrices that lie as [term][N] and as [64][term] or, if TRANSPOSED, [term][64].
#define START_PRODUCT(N, A_AND_B, ORDER)                                                                       \
    template <bool TRANSPOSED>                                                                                 \
    __device__ inline void start_product(float (&sums)[N / 8][4], unsigned long long a, unsigned long long b) { \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." HALF_TYPE "." HALF_TYPE                 \
                     " {" NAMES_##N "}, " A_AND_B ", 1, 1, 1, " ORDER ", 1;"                                   \
                     : SUMS_##N(0)                                                                             \
                     : "l"(a), "l"(b), "n"(int(TRANSPOSED)));                                                  \
    }
START_PRODUCT(32, "%16, %17", "%18")
START_PRODUCT(64, "%32, %33", "%34")
START_PRODUCT(128, "%64, %65", "%66")
START_PRODUCT(256, "%128, %129", "%130")
#endif

#endif
