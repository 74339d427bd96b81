// The matrix of patches that convolutions multiply: a row for each output pixel, a column for each tap and channel.
#pragma once

#include "common.cuh"

// One column: how far its tap is from a patch's corner, and its channel.
struct Tap {
    int down, across, channel;
};

__device__ inline Tap tap_at(const Geometry& g, int index, int group) {
    const int tap = index / g.channels;
    return {tap / g.taps_x * g.step_y, tap % g.taps_x * g.step_x, group * g.channels + index % g.channels};
}

// One row: the input pixel under the first tap of an output pixel.
__device__ inline Pixel corner_of(const Geometry& g, Pixel output) {
    return {output.image, output.row * g.stride_y + g.origin_y, output.column * g.stride_x + g.origin_x};
}

__device__ inline Pixel corner_of(const Geometry& g, int index) {
    return corner_of(g, output_pixel(g, index));
}

__device__ inline int offset_of(const Geometry& g, Pixel input) {
    return ((input.image * g.in_height + input.row) * g.in_width + input.column) * g.in_pitch;
}

// Where an entry lies in x, or -1 in the padding.
__device__ inline int patch_offset(const Geometry& g, Pixel corner, Tap tap) {
    const int row = corner.row + tap.down, column = corner.column + tap.across;
    return inside(g, row, column) ? offset_of(g, {corner.image, row, column}) + tap.channel : -1;
}

template <int V>
__device__ inline Pack<V> patch_values(const Geometry& g, Values x, Pixel corner, Tap tap) {
    const int at = patch_offset(g, corner, tap);
    return x.load<V>(at, at >= 0);
}
