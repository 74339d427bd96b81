// What every kernel file shares. Tensors are float32 NHWC with fewer than 2^31 values, so indices are ints.
// Sums are taken in a fixed order, without atomics, so a run repeats bit for bit.
#pragma once

#include "formulas.cuh"  // rendered from darknet_py/formulas when the kernels are compiled

constexpr int THREADS = 256;  // in every block

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

// Tap (a, b) of output (i, j) reads input row i * stride_y + origin_y + a * step_y, and likewise for columns.
// The same fields as Geometry in darknet_py/plan/correlation.py.
struct Geometry {
    int images, in_height, in_width, out_height, out_width;
    int groups, channels, filters;  // channels and filters of one group
    int taps_y, taps_x, stride_y, stride_x, origin_y, origin_x, step_y, step_x;
    int in_pitch;  // floats from one input pixel to the next
};

struct Pixel {
    int image, row, column;
};

__device__ inline Pixel pixel_at(int index, int height, int width) {
    const int line = index / width;
    return {line / height, line % height, index % width};
}

__device__ inline bool inside(const Geometry& g, int row, int column) {
    return row >= 0 && row < g.in_height && column >= 0 && column < g.in_width;
}

__device__ inline int ceil_div(int count, int size) { return count / size + (count % size > 0); }

// For kernels with a thread for each element: this thread's element, or -1 past the end.
__device__ inline int element(int count) {
    const unsigned index = blockIdx.x * THREADS + threadIdx.x;
    return index < unsigned(count) ? int(index) : -1;
}

// Combines `value` over the threads whose indices are equal modulo `columns`, a power of two.
// Every thread of the block must call it, and each gets its column's result.
template <class Combine>
__device__ float reduce(float value, int columns, Combine combine) {
    __shared__ float values[THREADS];
    __syncthreads();  // an earlier call may still be reading
    values[threadIdx.x] = value;
    __syncthreads();
    for (int half = THREADS / 2; half >= columns; half /= 2) {
        if (int(threadIdx.x) < half) values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + half]);
        __syncthreads();
    }
    return values[threadIdx.x % columns];
}

__device__ inline float block_sum(float value, int columns = 1) {
    return reduce(value, columns, [](float a, float b) { return a + b; });
}

// For sums over pixels. Block (x, y) has share x of the pixels and CHANNEL_TILE channels; a warp reads neighbours.
constexpr int CHANNEL_TILE = 32, PIXEL_LANES = THREADS / CHANNEL_TILE;

struct ChannelShare {
    int channel, first, end;  // this thread takes every PIXEL_LANES-th pixel in [first, end)
    bool writes;              // the column's result
};

__device__ inline ChannelShare channel_share(int pixels, int channels) {
    const int channel = blockIdx.y * CHANNEL_TILE + threadIdx.x % CHANNEL_TILE, lane = threadIdx.x / CHANNEL_TILE;
    const int share = ceil_div(pixels, gridDim.x), start = blockIdx.x * share;
    return {channel, start + lane, channel < channels ? min(pixels, start + share) : 0, channel < channels && lane == 0};
}
