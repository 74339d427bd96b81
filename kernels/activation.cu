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
    int at[TAPS];
    Pack<V> x[TAPS];
    Pack<V> value, chosen;  // the largest output, and its x
    int winner[V];          // its tap

    __device__ Block(const Activation& a, int pixel, int channel, const Pack<V>& scale, const Pack<V>& shift) {
        const int width = a.pooled_width;
        const int corner = TAPS == 1 ? pixel : pixel / width * 4 * width + pixel % width * 2;
        UNROLLED for (int tap = 0; tap < TAPS; tap++) {
            at[tap] = (corner + tap / 2 * 2 * width + tap % 2) * a.channels + channel;
            x[tap] = a.x.load<V>(at[tap]);
        }
        UNROLLED for (int tap = 0; tap < TAPS; tap++) {
            const Pack<V> output = function_value(a.function, affine(x[tap], scale, shift));
            UNROLLED for (int i = 0; i < V; i++)
                if (tap == 0 || output[i] > value[i]) value[i] = output[i], chosen[i] = x[tap][i], winner[i] = tap;
        }
    }
};

enum Direction { FORWARD, SUMS, BACKWARD };

template <int V, int TAPS, Direction DIRECTION>
__device__ inline void walk(const Activation& a) {
    const Share own = share_of<V>(a.pixels, a.channels);
    const int c = own.channel;
    const Pack<V> scale = a.scale.load_or<V>(1.0f, c), shift = a.shift.load_or<V>(0.0f, c), mean = a.mean.load_or<V>(0.0f, c);
    const Pack<V> p = a.corrections.load_or<V>(0.0f, c), q = a.corrections.load_or<V>(0.0f, a.channels + c);
    Pack<V> plain = {}, weighted = {};
    for (int pixel = own.first; pixel < own.end; pixel += own.lanes) {
        Pack<V> g = DIRECTION == FORWARD ? Pack<V>{} : a.y.load<V>(pixel * a.y_pitch + c);
        const Block<V, TAPS> block(a, pixel, c, scale, shift);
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
            UNROLLED for (int tap = 0; tap < TAPS; tap++) {
                Pack<V> dx;
                UNROLLED for (int i = 0; i < V; i++) {
                    const float correction = a.corrections ? p[i] * (block.x[tap][i] - mean[i]) + q[i] : 0.0f;
                    dx[i] = (block.winner[i] == tap ? scale[i] * g[i] : 0.0f) + correction;
                }
                a.dx.store(block.at[tap], dx);
            }
        }
    }
    if constexpr (DIRECTION == SUMS) write_partials(own, a.partials, a.channels, plain, weighted);
}
EACH_WIDTH(activate, Activation, walk<V, 1, FORWARD>)
EACH_WIDTH(activate_sums, Activation, walk<V, 1, SUMS>)
EACH_WIDTH(activate_backward, Activation, walk<V, 1, BACKWARD>)
EACH_WIDTH(activate_pooled, Activation, walk<V, 4, FORWARD>)
EACH_WIDTH(activate_pooled_sums, Activation, walk<V, 4, SUMS>)
EACH_WIDTH(activate_pooled_backward, Activation, walk<V, 4, BACKWARD>)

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
