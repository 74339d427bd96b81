// Direct kernels for convolutions with too few terms to fill a matrix product: depthwise layers, and those that read
// up to four channels, such as an image. Weights are [tap][channel][filter]. Blocks are Shares of the output.
// Limited by the instructions that load and widen each tap.
#include "epilogue.cuh"
#include "patches.cuh"

// What V neighbouring filters see under one tap: each its own channel, or all the same one.
template <int V, class Map, bool DEPTHWISE>
struct Window {
    const Geometry& g;
    const Map x;
    const Pixel corner;
    const int start;  // the corner's offset

    __device__ Window(const Geometry& g, Values x, Pixel output, int filter)
        : g(g), x{x.tagged}, corner(corner_of(g, output)), start(offset_of(g, corner) + (DEPTHWISE ? filter : 0)) {}

    __device__ auto under(Tap tap) const {
        const int at = start + (tap.down * g.in_width + tap.across) * g.in_pitch + tap.channel;
        const bool wanted = inside(g, corner.row + tap.down, corner.column + tap.across);
        if constexpr (DEPTHWISE) return x.template fetch<V>(at, wanted);
        else return filled<V>(x.template load<1>(at, wanted)[0]);
    }
};

struct Thin {
    Output out;
    Values x;
    Floats weights;
    Geometry g;
};

// With DOWN x ACROSS taps, whose weights stay in registers. 0 is any number.
template <int V, class Map, bool DEPTHWISE, int DOWN, int ACROSS>
__device__ __forceinline__ void convolve_share(const Thin& a, const Share& own, Finisher<V, Map>& finisher) {
    const Geometry& g = a.g;
    constexpr int TAPS = DOWN * ACROSS;
    const int filters = g.groups * g.filters, channels = DEPTHWISE ? 1 : g.channels;
    Pack<V> weights[TAPS + !TAPS];
    UNROLLED for (int tap = 0; tap < TAPS; tap++) weights[tap] = a.weights.load<V>(tap * filters + own.channel);
    for (int index = own.first; index < own.end; index += own.lanes) {
        const Pixel pixel = output_pixel(g, index);
        const Window<V, Map, DEPTHWISE> window(g, a.x, pixel, own.channel);
        Pack<V> sums = {};
        if constexpr (TAPS > 0) {
            decltype(window.under({})) x[TAPS];
            UNROLLED for (int tap = 0; tap < TAPS; tap++) x[tap] = window.under({tap / ACROSS * g.step_y, tap % ACROSS * g.step_x, 0});
            UNROLLED for (int tap = 0; tap < TAPS; tap++) sums = affine<V>(x[tap], weights[tap], sums);
        } else {
            for (int down = 0; down < g.taps_y; down++)
                for (int channel = 0; channel < channels; channel++)
#pragma unroll 5
                    for (int across = 0; across < g.taps_x; across++) {
                        const int term = (down * g.taps_x + across) * channels + channel;
                        const Pack<V> x = window.under({down * g.step_y, across * g.step_x, channel});
                        sums = affine(x, a.weights.load<V>(term * filters + own.channel), sums);
                    }
        }
        finisher.write(output_offset(a.out, pixel), sums);
    }
}

template <int V, class Map, bool DEPTHWISE>
__device__ __forceinline__ void convolve_thin(const Thin& a) {
    const Geometry& g = a.g;
    const Share own = share_of<V>(g.images * g.out_height * g.out_width, g.groups * g.filters);
    Finisher<V, Map> finisher(a.out, own.channel);
    if (DEPTHWISE && g.taps_y == 3 && g.taps_x == 3) convolve_share<V, Map, DEPTHWISE, 3, 3>(a, own, finisher);
    else convolve_share<V, Map, DEPTHWISE, 0, 0>(a, own, finisher);
    if (a.out.partials) write_partials(own, a.out.partials, g.groups * g.filters, finisher.sums, finisher.squares);
}
EACH_KIND(2, conv_depthwise, Thin, convolve_thin, true)
ON_ANY_MAPS(2, conv_image, Thin, convolve_thin, false)

constexpr int THIN_TERMS = 9;  // of the weights' [tap][channel], whose gradients a thread sums at once

struct ThinGradient {
    Values x, dy;
    Floats partials;  // [share][tap][channel][filter]
    Geometry g;
};

// Block z has the z-th THIN_TERMS terms.
template <int V, class Map, bool DEPTHWISE>
__device__ __forceinline__ void thin_weight_gradient(const ThinGradient& a) {
    const Geometry& g = a.g;
    const int filters = g.groups * g.filters, depth = g.taps_y * g.taps_x * g.channels, first = blockIdx.z * THIN_TERMS;
    const Share own = share_of<V>(g.images * g.out_height * g.out_width, filters);
    Tap taps[THIN_TERMS];
    UNROLLED for (int k = 0; k < THIN_TERMS; k++) taps[k] = tap_at(g, min(first + k, depth - 1), 0);
    Pack<V> sums[THIN_TERMS] = {};
    for (int index = own.first; index < own.end; index += own.lanes) {
        const Window<V, Map, DEPTHWISE> window(g, a.x, output_pixel(g, index), own.channel);
        const Pack<V> dy = Map{a.dy.tagged}.template load<V>(index * filters + own.channel);
        UNROLLED for (int k = 0; k < THIN_TERMS; k++) sums[k] = affine<V>(window.under(taps[k]), dy, sums[k]);
    }
    UNROLLED for (int k = 0; k < THIN_TERMS; k++) {
        if (first + k >= depth) break;
        const Pack<V> total = column_sums(sums[k], own.columns);
        if (own.leads) a.partials.store((blockIdx.x * depth + first + k) * filters + own.channel, total);
    }
}
EACH_KIND(2, conv_backward_weights_depthwise, ThinGradient, thin_weight_gradient, true)
ON_ANY_MAPS(2, conv_backward_weights_image, ThinGradient, thin_weight_gradient, false)
