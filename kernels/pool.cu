// Maximum and median over windows of any shape. `chosen` holds the number of the tap that each output took.
// One thread for each value written, so neighbouring threads read neighbouring channels.
#include "common.cuh"

// y = the first maximum among the taps inside the image; or the median, which at the border is the centre tap.
KERNEL pool(const float* __restrict__ x, float* __restrict__ y, float* __restrict__ chosen, Geometry g, int median) {
    const int index = element(g.images * g.out_height * g.out_width * g.channels);
    if (index < 0) return;
    const Pixel p = pixel_at(index / g.channels, g.out_height, g.out_width);
    const int top = p.row * g.stride_y + g.origin_y, left = p.column * g.stride_x + g.origin_x, taps = g.taps_y * g.taps_x;
    const auto at = [&](int a, int b) {
        return x[((p.image * g.in_height + top + a) * g.in_width + left + b) * g.channels + index % g.channels];
    };
    float best = -3.4028234e38f;
    int winner = -1;
    if (median) {
        winner = taps / 2;
        const bool whole = inside(g, top, left) && inside(g, top + g.taps_y - 1, left + g.taps_x - 1);
        for (int tap = 0; whole && tap < taps; tap++) {
            const float value = at(tap / g.taps_x, tap % g.taps_x);
            int rank = 0;  // an equal value counts as below if it comes earlier
            for (int a = 0; a < g.taps_y; a++)
                for (int b = 0; b < g.taps_x; b++) rank += a * g.taps_x + b < tap ? at(a, b) <= value : at(a, b) < value;
            if (rank == taps / 2) winner = tap;
        }
        best = at(winner / g.taps_x, winner % g.taps_x);
    } else {
        for (int a = max(0, -top); a < min(g.taps_y, g.in_height - top); a++)
            for (int b = max(0, -left); b < min(g.taps_x, g.in_width - left); b++)
                if (at(a, b) > best) {
                    best = at(a, b);
                    winner = a * g.taps_x + b;
                }
    }
    y[index] = best;
    if (chosen) chosen[index] = float(winner);
}

// dx = addend + the dy of every window that chose this pixel. addend may be null, or dx.
KERNEL pool_backward(const float* __restrict__ dy, const float* __restrict__ chosen, const float* addend, float* dx,
                     Geometry g) {
    const int index = element(g.images * g.in_height * g.in_width * g.channels);
    if (index < 0) return;
    const Pixel p = pixel_at(index / g.channels, g.in_height, g.in_width);
    const int row = p.row - g.origin_y, column = p.column - g.origin_x;  // from the first window's start
    float total = addend ? addend[index] : 0.0f;
    for (int i = max(0, row - g.taps_y + g.stride_y) / g.stride_y; i < min(g.out_height, row / g.stride_y + 1); i++)
        for (int j = max(0, column - g.taps_x + g.stride_x) / g.stride_x; j < min(g.out_width, column / g.stride_x + 1); j++) {
            const int output = ((p.image * g.out_height + i) * g.out_width + j) * g.channels + index % g.channels;
            if (chosen[output] == float((row - i * g.stride_y) * g.taps_x + column - j * g.stride_x)) total += dy[output];
        }
    dx[index] = total;
}
