// Normalisation, activation and 2x2 pooling in one pass. Going back they are recomputed rather than stored.
// Below, g is the delta before the function. Blocks are Shares of y. Limited by memory bandwidth.
#include "common.cuh"

struct Activation {
    Values x, y;                // y is dy, going back
    Floats scale, shift, mean;  // may be null
    Floats partials;            // [share][g, g * (x - mean)][channel]
    Floats corrections;         // null, or [p, q][channel]: dx = scale * g + p * (x - mean) + q
    Values dx;                  // may be x
    int function;
    int pixels, channels;  // of y
    int pooled_width;      // of y
    int y_pitch;           // from one of its pixels to the next
};

// The inputs behind V channels of one output pixel, which has 1 or 4 TAPS.
template <int V, int TAPS>
struct Block {
    const Activation& a;
    int corner;
    Pack<V> value = {}, chosen = {};  // the largest output, and its x
    unsigned winners = 0;             // its tap, in two bits for each channel

    __device__ int at(int tap) const { return corner + (tap / 2 * 2 * a.pooled_width + tap % 2) * a.channels; }
    __device__ bool wins(int tap, int i) const { return TAPS == 1 || (winners >> 2 * i & 3) == unsigned(tap); }

    __device__ Block(const Activation& a, int pixel, int channel, const Pack<V>& scale, const Pack<V>& shift) : a(a) {
        const int width = a.pooled_width;
        corner = (TAPS == 1 ? pixel : pixel / width * 4 * width + pixel % width * 2) * a.channels + channel;
#pragma unroll 1
        for (int first = 0; first < TAPS; first += 2) {  // a row at a time, to save registers
            const Pack<V> x[2] = {a.x.load<V>(at(first)), a.x.load<V>(at(first + 1), TAPS > 1)};
            UNROLLED for (int right = 0; right < (TAPS > 1 ? 2 : 1); right++) {
                const Pack<V> output = function_value(a.function, affine(x[right], scale, shift));
                UNROLLED for (int i = 0; i < V; i++) {
                    if (first + right && !(output[i] > value[i])) continue;
                    value[i] = output[i], chosen[i] = x[right][i];
                    winners = (winners & ~(3u << 2 * i)) | (first + right) << 2 * i;
                }
            }
        }
    }
};

enum Direction { FORWARD, SUMS, BACKWARD };

template <int V, int TAPS, Direction DIRECTION>
__device__ inline void walk(const Activation& a) {
    const Share own = share_of<V>(a.pixels, a.channels);
    const int c = own.channel;
    const Pack<V> scale = a.scale.load_or<V>(1.0f, c), shift = a.shift.load_or<V>(0.0f, c), mean = a.mean.load_or<V>(0.0f, c);
    Pack<V> plain = {}, weighted = {};
#pragma unroll 1
    for (int pixel = own.first; pixel < own.end; pixel += own.lanes) {
        Pack<V> g = a.y.load<V>(pixel * a.y_pitch + c, DIRECTION != FORWARD && TAPS == 1);  // on its way beside x
        const Block<V, TAPS> block(a, pixel, c, scale, shift);
        if (DIRECTION != FORWARD && TAPS > 1) g = a.y.load<V>(pixel * a.y_pitch + c);
        if constexpr (DIRECTION == FORWARD) {
            a.y.store(pixel * a.y_pitch + c, block.value);
        } else {
            const Pack<V> slope = function_slope(a.function, affine(block.chosen, scale, shift));
            UNROLLED for (int i = 0; i < V; i++) {
                g[i] *= slope[i];
                plain[i] += g[i];
                weighted[i] += g[i] * (block.chosen[i] - mean[i]);
            }
        }
        if constexpr (DIRECTION == BACKWARD) {
            const Pack<V> p = a.corrections.load_or<V>(0.0f, c), q = a.corrections.load_or<V>(0.0f, a.channels + c);
            UNROLLED for (int tap = 0; tap < TAPS; tap++) {
                Pack<V> dx, x = TAPS == 1 ? block.chosen : a.x.load<V>(block.at(tap));  // again, from the cache
                UNROLLED for (int i = 0; i < V; i++) {
                    const float correction = a.corrections ? p[i] * (x[i] - mean[i]) + q[i] : 0.0f;
                    dx[i] = (block.wins(tap, i) ? scale[i] * g[i] : 0.0f) + correction;
                }
                a.dx.store(block.at(tap), dx);
            }
        }
    }
    if constexpr (DIRECTION == SUMS) write_partials(own, a.partials, a.channels, plain, weighted);
}
EACH_WIDTH(activate, Activation, walk<V, 1, FORWARD>)
// These hold more for each channel. With four channels they fit 64 registers, so that four blocks hide each other's waits.
#define LEAN(name, ...) TWO_WIDTHS(4, 4, name, Activation, __VA_ARGS__)
LEAN(activate_sums, walk<V, 1, SUMS>)
LEAN(activate_backward, walk<V, 1, BACKWARD>)
LEAN(activate_pooled, walk<V, 4, FORWARD>)
LEAN(activate_pooled_sums, walk<V, 4, SUMS>)
LEAN(activate_pooled_backward, walk<V, 4, BACKWARD>)

// Adds to dgamma and dshift, and gives the corrections. Any of those may be null, like `coefficients`, which are from
// norm_coefficients. Blocks: (1, share of the channels).
KERNEL activate_totals(const float* partials, const float* coefficients, float* corrections, float* dgamma, float* dshift,
                       int pixels, int channels, int shares) {
    const Share own = share_of<1>(shares, channels);
    const Pack<2> totals = add_partials(own, partials, channels);
    if (!own.leads) return;
    const int c = own.channel;
    const float plain = totals[0], weighted = totals[1];
    if (dshift) dshift[c] += plain;
    if (!coefficients) return;
    const float scale = coefficients[c], inverse = coefficients[3 * channels + c];
    if (dgamma) dgamma[c] += weighted * inverse;
    if (corrections) {
        corrections[c] = -scale * inverse * inverse * weighted / pixels;
        corrections[channels + c] = -scale * plain / pixels;
    }
}
