// What every convolution does with its sums on the way out: y = function(sum * scale + shift) + addend.
#pragma once

#include "common.cuh"

struct Output {
    float* y;
    const float *addend, *scale, *shift;  // each may be null; addend may be y
    int function;
    int image, row, pixel;  // strides of y
};

__device__ inline int output_offset(const Geometry& g, const Output& out, int index) {
    const Pixel p = pixel_at(index, g.out_height, g.out_width);
    return p.image * out.image + p.row * out.row + p.column * out.pixel;
}

__device__ inline void finish(const Output& out, int offset, int channel, float sum) {
    if (out.scale) sum *= out.scale[channel];
    if (out.shift) sum += out.shift[channel];
    sum = function_value(out.function, sum);
    out.y[offset + channel] = out.addend ? sum + out.addend[offset + channel] : sum;
}
