// Any convolution on any GPU, as an implicit product: the matrix of patches is only read, tile by tile, never stored.
// Weights are [tap][channel][group][filter]. The input gradient is conv_direct on rearranged weights, once for
// each phase of the stride (darknet_py/plan/correlation.py). Limited by float32 multiply-adds.
#include "epilogue.cuh"
#include "patches.cuh"

// A block makes a TILE_M x TILE_N piece of the product, TILE_K terms at a time. A thread makes OWN_M x OWN_N.
constexpr int TILE_M = 128, TILE_N = 64, TILE_K = 16, OWN_M = 8, OWN_N = 4;
constexpr int LOADS_A = TILE_M * TILE_K / THREADS, LOADS_B = TILE_N * TILE_K / THREADS;

struct alignas(16) Tiles {
    float a[TILE_K][TILE_M + 4];  // the 4 spread a column over the banks, and keep rows aligned
    float b[TILE_K][TILE_N];
};

__device__ inline int own_row(int i) { return threadIdx.x / (TILE_N / OWN_N) * OWN_M + i; }
__device__ inline int own_column(int j) { return threadIdx.x % (TILE_N / OWN_N) * OWN_N + j; }

// sums = A @ B over the terms [first, end).
// fetch_a(k, values) reads this thread's share of the tile of A that starts at term k, and place_a(tiles, values)
// stores it. B is `columns` columns of b from `b_start`. The next tiles are fetched while these are multiplied.
template <class Fetch, class Place, class Matrix>
__device__ inline void multiply(int first, int end, Fetch fetch_a, Place place_a, Matrix b, int b_start,
                                int b_pitch, int columns, float (&sums)[OWN_M][OWN_N]) {
    __shared__ Tiles tiles;
    const int b_column = threadIdx.x % TILE_N, b_row = threadIdx.x / TILE_N * LOADS_B;
    float next_a[LOADS_A], next_b[LOADS_B];
    const auto fetch = [&](int k) {
        fetch_a(k, next_a);
        UNROLLED for (int i = 0; i < LOADS_B; i++)
            next_b[i] = k + b_row + i < end && b_column < columns ? b[b_start + (k + b_row + i) * b_pitch + b_column] : 0.0f;
    };
    if (first < end) fetch(first);
    for (int k = first; k < end; k += TILE_K) {
        place_a(tiles, next_a);
        UNROLLED for (int i = 0; i < LOADS_B; i++) tiles.b[b_row + i][b_column] = next_b[i];
        __syncthreads();
        if (k + TILE_K < end) fetch(k + TILE_K);
        UNROLLED for (int term = 0; term < TILE_K; term++)
            UNROLLED for (int i = 0; i < OWN_M; i++)
                UNROLLED for (int j = 0; j < OWN_N; j++) sums[i][j] += tiles.a[term][own_row(i)] * tiles.b[term][own_column(j)];
        __syncthreads();
    }
}

// y[pixel][filter] = patches[pixel][tap, channel] @ weights. Blocks: (pixel tile, filter tile, group).
KERNEL conv_direct(Output out, Values x, Floats weights, Geometry g) {
    const int pixels = g.images * g.out_height * g.out_width, depth = g.taps_y * g.taps_x * g.channels;
    const int first_pixel = blockIdx.x * TILE_M, first_filter = blockIdx.y * TILE_N, group = blockIdx.z;
    // Neighbouring threads read neighbouring channels, each for LOADS_A pixels.
    const int a_term = threadIdx.x % TILE_K, a_row = threadIdx.x / TILE_K;
    Pixel corners[LOADS_A];
    UNROLLED for (int i = 0; i < LOADS_A; i++)
        corners[i] = corner_of(g, min(first_pixel + a_row + i * (THREADS / TILE_K), pixels - 1));

    const auto fetch = [&](int k, float (&values)[LOADS_A]) {
        const Tap tap = tap_at(g, k + a_term, group);
        UNROLLED for (int i = 0; i < LOADS_A; i++) values[i] = k + a_term < depth ? patch_values<1>(g, x, corners[i], tap)[0] : 0.0f;
    };
    const auto place = [&](Tiles& tiles, const float (&values)[LOADS_A]) {
        UNROLLED for (int i = 0; i < LOADS_A; i++) tiles.a[a_term][a_row + i * (THREADS / TILE_K)] = values[i];
    };
    float sums[OWN_M][OWN_N] = {};
    const int first_channel = group * g.filters + first_filter, columns = g.filters - first_filter;
    multiply(0, depth, fetch, place, weights, first_channel, g.groups * g.filters, columns, sums);

    UNROLLED for (int i = 0; i < OWN_M; i++) {
        if (first_pixel + own_row(i) >= pixels) continue;
        const int offset = output_offset(g, out, first_pixel + own_row(i));
        UNROLLED for (int j = 0; j < OWN_N; j++)
            if (own_column(j) < columns)
                Finisher<1>(out, first_channel + own_column(j)).write(offset, filled<1>(sums[i][j]));
    }
}

// partials[share][tap, channel][group][filter] = patches^T @ dy, over `share_size` pixels.
// Blocks: (tile of taps and channels, filter tile, share * groups + group).
KERNEL conv_backward_weights_direct(Values x, Values dy,
                                    float* __restrict__ partials, Geometry g, int share_size) {
    const int depth = g.taps_y * g.taps_x * g.channels, all_filters = g.groups * g.filters;
    const int first_row = blockIdx.x * TILE_M, first_filter = blockIdx.y * TILE_N;
    const int share = blockIdx.z / g.groups, group = blockIdx.z % g.groups;
    const int first = share * share_size, end = min(first + share_size, g.images * g.out_height * g.out_width);
    // A thread keeps one tap and channel, and reads it for LOADS_A pixels.
    const int a_row = threadIdx.x % TILE_M, a_term = threadIdx.x / TILE_M * LOADS_A;
    const Tap tap = tap_at(g, min(first_row + a_row, depth - 1), group);

    const auto fetch = [&](int k, float (&values)[LOADS_A]) {
        UNROLLED for (int i = 0; i < LOADS_A; i++)
            values[i] = k + a_term + i < end ? patch_values<1>(g, x, corner_of(g, k + a_term + i), tap)[0] : 0.0f;
    };
    const auto place = [&](Tiles& tiles, const float (&values)[LOADS_A]) {
        UNROLLED for (int i = 0; i < LOADS_A; i++) tiles.a[a_term + i][a_row] = values[i];
    };
    float sums[OWN_M][OWN_N] = {};
    const int first_channel = group * g.filters + first_filter, columns = g.filters - first_filter;
    multiply(first, end, fetch, place, dy, first_channel, all_filters, columns, sums);

    UNROLLED for (int i = 0; i < OWN_M; i++)
        UNROLLED for (int j = 0; j < OWN_N; j++)
            if (first_row + own_row(i) < depth && own_column(j) < columns)
                partials[(share * depth + first_row + own_row(i)) * all_filters + first_channel + own_column(j)] = sums[i][j];
}
