// What every kernel file shares. Tensors are NHWC with fewer than 2^31 values, so indices are ints.
// Sums are taken in a fixed order, without atomics, so a run repeats bit for bit.
#pragma once

#include "formulas.cuh"  // rendered from darknet_py/formulas when the kernels are compiled
#include "values.cuh"

constexpr int THREADS = 256;  // in every block

// The number is of blocks that must fit a multiprocessor. Without one, the compiler would spill registers to fit more.
#define KERNEL_WITH(BLOCKS) extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
#define KERNEL KERNEL_WITH(1)

// Makes two kernels of a function template of V, the values that a thread takes at a time: name, and name_wide.
#define EACH_WIDTH(name, Arguments, function)      \
    KERNEL name(Arguments a) { function<1>(a); } \
    KERNEL name##_wide(Arguments a) { function<WIDE>(a); }

// The same for the busiest kernels, whose templates also take the type of their maps. Wide is four channels here,
// which leaves registers for more pixels.
#define ON_ANY_MAPS(BLOCKS, name, Arguments, function, ...)                        \
    KERNEL_WITH(BLOCKS) name(Arguments a) { function<1, Values, __VA_ARGS__>(a); } \
    KERNEL_WITH(BLOCKS) name##_wide(Arguments a) { function<4, Values, __VA_ARGS__>(a); }
#if PRECISION  // and a third, name_halves, for maps that are all halves
#define EACH_KIND(BLOCKS, name, Arguments, function, ...)       \
    ON_ANY_MAPS(BLOCKS, name, Arguments, function, __VA_ARGS__) \
    KERNEL_WITH(BLOCKS) name##_halves(Arguments a) { function<4, Halves, __VA_ARGS__>(a); }
#else
#define EACH_KIND ON_ANY_MAPS
#endif

// Divides a number that is not negative with one multiplication. See `divisor` in darknet_py/backends/cuda/calls.py.
struct Divisor {
    unsigned multiplier, shift;
};

__device__ inline int operator/(int number, Divisor by) { return __umulhi(2u * number, by.multiplier) >> by.shift; }

// Tap (a, b) of output (i, j) reads input row i * stride_y + origin_y + a * step_y, and likewise for columns.
// The fields of Geometry in darknet_py/plan/correlation.py, and two more.
struct Geometry {
    int images, in_height, in_width, out_height, out_width;
    int groups, channels, filters;  // channels and filters of one group
    int taps_y, taps_x, stride_y, stride_x, origin_y, origin_x, step_y, step_x;
    int in_pitch;  // values from one input pixel to the next
    Divisor by_out_height, by_out_width;
};

struct Pixel {
    int image, row, column;
};

__device__ inline Pixel pixel_at(int index, int height, int width) {
    const int line = index / width;
    return {line / height, line % height, index % width};
}

__device__ inline Pixel output_pixel(const Geometry& g, int index) {
    const int line = index / g.by_out_width, image = line / g.by_out_height;
    return {image, line - image * g.out_height, index - line * g.out_width};
}

__device__ inline bool inside(const Geometry& g, int row, int column) {
    return (unsigned(row) < unsigned(g.in_height)) & (unsigned(column) < unsigned(g.in_width));
}

__device__ inline int ceil_div(int count, int size) { return count / size + (count % size > 0); }

// For kernels with a thread for every V elements: this thread's first, or -1 past the end.
template <int V>
__device__ inline int element(int count) {
    const unsigned index = (blockIdx.x * THREADS + threadIdx.x) * V;
    return index < unsigned(count) ? int(index) : -1;
}

// For work on [pixel][channel]. Block (x, y) has share x of the pixels and share y of the channels. Its threads stand
// in `lanes` rows of `columns`. A thread has V channels, and every lanes-th pixel in [first, end).
struct Share {
    int channel, first, end;
    int lane, lanes, columns;
    bool leads;  // its column, and has channels
};

template <int V>
__device__ inline Share share_of(int pixels, int channels) {
    const int columns = ceil_div(channels / V, gridDim.y), lanes = THREADS / columns, lane = threadIdx.x / columns;
    const int channel = (blockIdx.y * columns + threadIdx.x % columns) * V;
    const int size = ceil_div(pixels, gridDim.x), start = blockIdx.x * size;
    const bool works = lane < lanes && channel < channels;
    return {works ? channel : 0, start + lane, works ? min(pixels, start + size) : 0, lane, lanes, columns, works && !lane};
}

// Combines `own` down each column. Every thread of the block must call it, and gets its column's result.
template <int V, class Combine>
__device__ Pack<V> reduce(const Pack<V>& own, int columns, Combine combine) {
    __shared__ float values[V][THREADS];
    const int thread = threadIdx.x, lanes = THREADS / columns, lane = thread / columns;
    __syncthreads();  // an earlier call may still be reading
    UNROLLED for (int i = 0; i < V; i++) values[i][thread] = own[i];
    __syncthreads();
    for (int left = lanes; left > 1; left = (left + 1) / 2) {
        const int other = thread + (left + 1) / 2 * columns;
        if (lane < left / 2)
            UNROLLED for (int i = 0; i < V; i++) values[i][thread] = combine(values[i][thread], values[i][other]);
        __syncthreads();
    }
    Pack<V> result;
    UNROLLED for (int i = 0; i < V; i++) result[i] = values[i][thread % columns];
    return result;
}

template <int V>
__device__ inline Pack<V> column_sums(const Pack<V>& own, int columns) {
    return reduce(own, columns, [](float a, float b) { return a + b; });
}

__device__ inline float block_sum(float own) { return column_sums(filled<1>(own), 1)[0]; }

// Two sums for each channel are gathered as partials[share][2][channel]. This writes the block's share of them.
template <int V>
__device__ inline void write_partials(const Share& own, Floats partials, int channels, Pack<V> first, Pack<V> second) {
    first = column_sums(first, own.columns);
    second = column_sums(second, own.columns);
    if (!own.leads) return;
    partials.store(2 * blockIdx.x * channels + own.channel, first);
    partials.store((2 * blockIdx.x + 1) * channels + own.channel, second);
}

// And this adds up the block's share of the partials' shares, for one channel to a thread.
__device__ inline Pack<2> add_partials(const Share& own, const float* __restrict__ partials, int channels) {
    Pack<2> sums = {};
#pragma unroll 8
    for (int share = own.first; share < own.end; share += own.lanes)
        UNROLLED for (int i = 0; i < 2; i++) sums[i] += partials[(2 * share + i) * channels + own.channel];
    return column_sums(sums, own.columns);
}
