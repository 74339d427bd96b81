// Maximum and median over windows of any shape. `chosen` holds the number of the tap that each output took.
// One thread for every V values written, so neighbouring threads read neighbouring channels.
#include "patches.cuh"

struct Pooling {
    Values x, y;    // going back, dx and dy
    Values chosen;  // may be null going forward
    Values addend;  // of dx: may be null, or dx
    Geometry g;
    Divisor by_channels, by_in_height, by_in_width, by_stride_y, by_stride_x;
};

// y = the first maximum among the taps inside the image.
template <int V>
__device__ inline void take_maximum(const Pooling& a) {
    const Geometry& g = a.g;
    const int at = element<V>(g.images * g.out_height * g.out_width * g.channels);
    if (at < 0) return;
    const int pixel = at / a.by_channels, channel = at - pixel * g.channels;
    const Pixel corner = corner_of(g, pixel);
    Pack<V> best = filled<V>(-3.4028234e38f), winner = filled<V>(-1.0f);
    for (int down = max(0, -corner.row); down < min(g.taps_y, g.in_height - corner.row); down++)
        for (int across = max(0, -corner.column); across < min(g.taps_x, g.in_width - corner.column); across++) {
            const Pack<V> x = patch_values<V>(g, a.x, corner, {down, across, channel});
            UNROLLED for (int i = 0; i < V; i++)
                if (x[i] > best[i]) best[i] = x[i], winner[i] = float(down * g.taps_x + across);
        }
    a.y.store(at, best);
    if (a.chosen) a.chosen.store(at, winner);
}
EACH_WIDTH(pool, Pooling, take_maximum)

// y = the median, which at the border is the centre tap.
KERNEL median(Pooling a) {
    const Geometry& g = a.g;
    const int at = element<1>(g.images * g.out_height * g.out_width * g.channels), taps = g.taps_y * g.taps_x;
    if (at < 0) return;
    const Pixel corner = corner_of(g, at / g.channels);
    const auto under = [&](int tap) {
        return patch_values<1>(g, a.x, corner, {tap / g.taps_x, tap % g.taps_x, at % g.channels})[0];
    };
    const bool whole = inside(g, corner.row, corner.column) && inside(g, corner.row + g.taps_y - 1, corner.column + g.taps_x - 1);
    int winner = taps / 2;
    for (int tap = 0; whole && tap < taps; tap++) {
        const float value = under(tap);
        int rank = 0;  // an equal value counts as below if it comes earlier
        for (int other = 0; other < taps; other++) rank += other < tap ? under(other) <= value : under(other) < value;
        if (rank == taps / 2) winner = tap;
    }
    a.y.store(at, under(winner));
    if (a.chosen) a.chosen.store(at, float(winner));
}

// dx = addend + the dy of every window that chose this pixel.
template <int V>
__device__ inline void hand_back(const Pooling& a) {
    const Geometry& g = a.g;
    const int at = element<V>(g.images * g.in_height * g.in_width * g.channels);
    if (at < 0) return;
    const int pixel = at / a.by_channels, line = pixel / a.by_in_width, image = line / a.by_in_height;
    const int row = line - image * g.in_height - g.origin_y;  // from the first window's start
    const int column = pixel - line * g.in_width - g.origin_x;
    Pack<V> total = a.addend.load_or<V>(0.0f, at);
    for (int i = max(0, row - g.taps_y + g.stride_y) / a.by_stride_y; i < min(g.out_height, row / a.by_stride_y + 1); i++)
        for (int j = max(0, column - g.taps_x + g.stride_x) / a.by_stride_x; j < min(g.out_width, column / a.by_stride_x + 1); j++) {
            const int output = ((image * g.out_height + i) * g.out_width + j - pixel) * g.channels + at;
            const float tap = float((row - i * g.stride_y) * g.taps_x + column - j * g.stride_x);
            const Pack<V> chosen = a.chosen.load<V>(output), dy = a.y.load<V>(output);
            UNROLLED for (int k = 0; k < V; k++) total[k] += chosen[k] == tap ? dy[k] : 0.0f;
        }
    a.x.store(at, total);
}
EACH_WIDTH(pool_backward, Pooling, hand_back)
