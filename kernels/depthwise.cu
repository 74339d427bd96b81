// Convolutions with one channel to a group. Weights are [tap][channel]. Limited by memory bandwidth.
#include "epilogue.cuh"

__device__ inline float under_tap(const Geometry& g, const float* __restrict__ x, Pixel p, int a, int b, int channel) {
    const int row = p.row * g.stride_y + g.origin_y + a * g.step_y;
    const int column = p.column * g.stride_x + g.origin_x + b * g.step_x;
    return inside(g, row, column) ? x[((p.image * g.in_height + row) * g.in_width + column) * g.in_pitch + channel] : 0.0f;
}

// One thread for each output value.
KERNEL conv_depthwise(Output out, const float* __restrict__ x, const float* __restrict__ weights, Geometry g) {
    const int index = element(g.images * g.out_height * g.out_width * g.groups);
    if (index < 0) return;
    const int channel = index % g.groups;
    const Pixel p = pixel_at(index / g.groups, g.out_height, g.out_width);
    float sum = 0.0f;
    for (int a = 0; a < g.taps_y; a++)
        for (int b = 0; b < g.taps_x; b++)
            sum += under_tap(g, x, p, a, b, channel) * weights[(a * g.taps_x + b) * g.groups + channel];
    finish(out, output_offset(g, out, index / g.groups), channel, sum);
}

// partials[share][tap][channel]. Blocks: (share, channel tile, tap).
KERNEL conv_backward_weights_depthwise(const float* __restrict__ x, const float* __restrict__ dy,
                                       float* __restrict__ partials, Geometry g) {
    const ChannelShare own = channel_share(g.images * g.out_height * g.out_width, g.groups);
    const int a = blockIdx.z / g.taps_x, b = blockIdx.z % g.taps_x;
    float sum = 0.0f;
    for (int i = own.first; i < own.end; i += PIXEL_LANES)
        sum += under_tap(g, x, pixel_at(i, g.out_height, g.out_width), a, b, own.channel) * dy[i * g.groups + own.channel];
    sum = block_sum(sum, CHANNEL_TILE);
    if (own.writes) partials[(blockIdx.x * gridDim.z + blockIdx.z) * g.groups + own.channel] = sum;
}
