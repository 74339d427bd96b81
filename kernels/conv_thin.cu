// Direct kernels for convolutions with too few terms to fill a matrix product: depthwise layers, and those that read
// up to four channels, such as an image. Weights are [tap][channel][filter]. Blocks are Shares of the output.
// Limited by memory bandwidth.
#include "epilogue.cuh"
#include "patches.cuh"

// What V neighbouring filters see under one tap: each its own channel, or all the same one.
template <int V, bool DEPTHWISE>
__device__ inline Pack<V> seen_by(const Geometry& g, Values x, Pixel corner, Tap tap, int filter) {
    if constexpr (DEPTHWISE) return patch_values<V>(g, x, corner, {tap.down, tap.across, filter});
    else return filled<V>(patch_values<1>(g, x, corner, tap)[0]);
}

struct Thin {
    Output out;
    Values x;
    Floats weights;
    Geometry g;
};

template <int V, bool DEPTHWISE>
__device__ inline void convolve_thin(const Thin& a) {
    const Geometry& g = a.g;
    const int filters = g.groups * g.filters, channels = DEPTHWISE ? 1 : g.channels;
    const Share own = share_of<V>(g.images * g.out_height * g.out_width, filters);
    Finisher<V> finisher(a.out, own.channel);
    for (int index = own.first; index < own.end; index += own.lanes) {
        const Pixel pixel = pixel_at(index, g.out_height, g.out_width), corner = corner_of(g, pixel);
        Pack<V> sums = {};
        for (int down = 0; down < g.taps_y; down++)
            for (int channel = 0; channel < channels; channel++)
#pragma unroll 3
                for (int across = 0; across < g.taps_x; across++) {
                    const Tap tap = {down * g.step_y, across * g.step_x, channel};
                    const int term = (down * g.taps_x + across) * channels + channel;
                    const Pack<V> x = seen_by<V, DEPTHWISE>(g, a.x, corner, tap, own.channel);
                    sums = affine(x, a.weights.load<V>(term * filters + own.channel), sums);
                }
        finisher.write(output_offset(a.out, pixel), sums);
    }
    if (a.out.partials) write_partials(own, a.out.partials, filters, finisher.sums, finisher.squares);
}
EACH_WIDTH(conv_depthwise, Thin, convolve_thin<V, true>)
EACH_WIDTH(conv_image, Thin, convolve_thin<V, false>)

constexpr int THIN_TERMS = 9;  // of the weights' [tap][channel], whose gradients a thread sums at once

struct ThinGradient {
    Values x, dy;
    Floats partials;  // [share][tap][channel][filter]
    Geometry g;
};

// Block z has the z-th THIN_TERMS terms.
template <int V, bool DEPTHWISE>
__device__ inline void thin_weight_gradient(const ThinGradient& a) {
    const Geometry& g = a.g;
    const int filters = g.groups * g.filters, depth = g.taps_y * g.taps_x * g.channels, first = blockIdx.z * THIN_TERMS;
    const Share own = share_of<V>(g.images * g.out_height * g.out_width, filters);
    Tap taps[THIN_TERMS];
    UNROLLED for (int k = 0; k < THIN_TERMS; k++) taps[k] = tap_at(g, min(first + k, depth - 1), 0);
    Pack<V> sums[THIN_TERMS] = {};
    for (int index = own.first; index < own.end; index += own.lanes) {
        const Pixel corner = corner_of(g, index);
        const Pack<V> dy = a.dy.load<V>(index * filters + own.channel);
        UNROLLED for (int k = 0; k < THIN_TERMS; k++)
            sums[k] = affine(seen_by<V, DEPTHWISE>(g, a.x, corner, taps[k], own.channel), dy, sums[k]);
    }
    UNROLLED for (int k = 0; k < THIN_TERMS; k++) {
        if (first + k >= depth) break;
        const Pack<V> total = column_sums(sums[k], own.columns);
        if (own.leads) a.partials.store((blockIdx.x * depth + first + k) * filters + own.channel, total);
    }
}
EACH_WIDTH(conv_backward_weights_depthwise, ThinGradient, thin_weight_gradient<V, true>)
EACH_WIDTH(conv_backward_weights_image, ThinGradient, thin_weight_gradient<V, false>)
