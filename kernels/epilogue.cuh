// What every convolution does with its sums on the way out: y = function(sum * scale + shift) + addend.
#pragma once

#include "common.cuh"

struct Output {
    Values y, addend;     // addend may be null, or y
    Floats scale, shift;  // may be null
    Floats partials;      // null, or for batch norm: [share][sum, sum of squares][channel] of y
    int function;
    int image, row, pixel;  // strides of y
};

__device__ inline int output_offset(const Output& out, Pixel p) {
    return p.image * out.image + p.row * out.row + p.column * out.pixel;
}

__device__ inline int output_offset(const Geometry& g, const Output& out, int index) {
    return output_offset(out, output_pixel(g, index));
}

// Writes V neighbouring channels of any number of pixels, and adds up what it wrote.
template <int V, class Map = Values>
struct Finisher {
    const Output& out;
    const int channel;
    const Pack<V> scale, shift;
    Pack<V> sums = {}, squares = {};

    __device__ Finisher(const Output& out, int channel)
        : out(out), channel(channel), scale(out.scale.load_or<V>(1.0f, channel)), shift(out.shift.load_or<V>(0.0f, channel)) {}

    __device__ void write(int offset, const Pack<V>& values) {
        const Map target = {out.y.tagged}, addend = {out.addend.tagged};
        Pack<V> y = function_value(out.function, affine(values, scale, shift));
        if (addend) y = affine(y, filled<V>(1.0f), addend.template load<V>(offset + channel));
        target.store(offset + channel, y);
        if (!out.partials) return;
        y = target.rounded(y);
        sums = affine(y, filled<V>(1.0f), sums), squares = affine(y, y, squares);
    }
};
