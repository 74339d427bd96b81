// Normalisation, activation and 2x2 pooling in one pass. Going back they are recomputed rather than stored.
// Below, g is the delta before the function. Limited by memory bandwidth.
#include "common.cuh"

struct Activation {
    Values x, y;                // y is dy, going back
    Floats scale, shift, mean;  // may be null
    Floats partials;            // [share][g, g * (x - mean)][channel]
    Floats corrections;         // null, or [p, q][channel]: dx = scale * g + p * (x - mean) + q
    Values dx;                  // may be x. Going forward it is null, or takes the x that won each pool
    int function;
    int pixels, channels;  // of y
    int y_pitch;           // from one of its pixels to the next
    int width;             // of y, if it is pooled
    Divisor by_width;
};

enum Direction { FORWARD, SUMS, BACKWARD };

// A thread's V channels. An output pixel has 1 or 4 TAPS.
template <int V, class Map, int TAPS, Direction DIRECTION>
struct Activator {
    using Fetched = decltype(Map{}.template fetch<V>(0));

    const Activation& a;
    const int c;  // its first channel
    const Map x = {a.x.tagged}, y = {a.y.tagged}, dx = {a.dx.tagged};
    const Pack<V> scale = a.scale.load_or<V>(1.0f, c), shift = a.shift.load_or<V>(0.0f, c), mean = a.mean.load_or<V>(0.0f, c);
    const Pack<V> slopes = correction(0), offsets = correction(1);  // which a pool has no registers to keep
    Pack<V> plain = {}, weighted = {};

    __device__ Pack<V> correction(int which) const { return a.corrections.load_or<V>(0.0f, which * a.channels + c); }

    __device__ int in_x(int pixel, int tap) const {
        const int corner = TAPS == 1 ? pixel : 2 * (pixel + pixel / a.by_width * a.width);
        return (corner + tap / 2 * 2 * a.width + tap % 2) * a.channels + c;
    }

    __device__ Fetched fetch_x(int pixel, int tap) const { return x.template fetch<V>(in_x(pixel, tap)); }
    __device__ Fetched fetch_dy(int pixel) const { return y.template fetch<V>(pixel * a.y_pitch + c, DIRECTION != FORWARD); }

    // x_at(tap) gives the inputs of the pixel.
    template <bool FETCHED, class Taps>
    __device__ __forceinline__ void use(int function, int pixel, Taps x_at, Fetched dy) {
        Pack<V> chosen = x_at(0), value = function_value(function, affine(chosen, scale, shift));
        unsigned winners = 0;  // the tap of the first largest output, in two bits for each channel
#pragma unroll(FETCHED ? TAPS : 1)
        for (int tap = 1; tap < TAPS; tap++) {
            const Pack<V> input = x_at(tap), output = function_value(function, affine(input, scale, shift));
            UNROLLED for (int i = 0; i < V; i++)
                if (output[i] > value[i]) value[i] = output[i], chosen[i] = input[i], winners = (winners & ~(3u << 2 * i)) | tap << 2 * i;
        }
        if constexpr (DIRECTION == FORWARD) {
            y.store(pixel * a.y_pitch + c, value);
            if (TAPS > 1 && dx) dx.store(pixel * a.channels + c, chosen);
            return;
        }
        Pack<V> g = dy;
        const Pack<V> slope = function_slope(function, affine(chosen, scale, shift));
        UNROLLED for (int i = 0; i < V; i++) {
            g[i] *= slope[i];
            plain[i] += g[i];
            weighted[i] += g[i] * (chosen[i] - mean[i]);
        }
        if constexpr (DIRECTION != BACKWARD) return;
        const Pack<V> p = TAPS == 1 ? slopes : correction(0), q = TAPS == 1 ? offsets : correction(1);
#pragma unroll(FETCHED ? TAPS : 1)
        for (int tap = 0; tap < TAPS; tap++) {
            Pack<V> delta = TAPS == 1 ? chosen : Pack<V>(x_at(tap));
            UNROLLED for (int i = 0; i < V; i++) {
                const float corrected = a.corrections ? p[i] * (delta[i] - mean[i]) + q[i] : 0.0f;
                delta[i] = ((winners >> 2 * i & 3) == unsigned(tap) ? scale[i] * g[i] : 0.0f) + corrected;
            }
            dx.store(in_x(pixel, tap), delta);
        }
    }

    // The blocks sweep the pixels together. Each sweep starts where the kernel before it ended, since that part is
    // still in L2. A thread has AT_ONCE pixels on their way or, for the fewest registers, none: it loads as it goes.
    template <int AT_ONCE>
    __device__ __forceinline__ void sweep(int function, const Share& own) {
        const auto pixel = [&](unsigned turn) -> int { return DIRECTION == BACKWARD ? turn : a.pixels - 1 - turn; };
        const unsigned end = own.end ? a.pixels : 0, step = gridDim.x * own.lanes;
        unsigned turn = blockIdx.x * own.lanes + own.lane;
        if constexpr (AT_ONCE > 0) {
#pragma unroll 1
            for (; turn + (AT_ONCE - 1) * step < end; turn += AT_ONCE * step) {
                Fetched xs[AT_ONCE][TAPS], dys[AT_ONCE];
                UNROLLED for (int i = 0; i < AT_ONCE; i++) {
                    UNROLLED for (int tap = 0; tap < TAPS; tap++) xs[i][tap] = fetch_x(pixel(turn + i * step), tap);
                    dys[i] = fetch_dy(pixel(turn + i * step));
                }
                UNROLLED for (int i = 0; i < AT_ONCE; i++)
                    use<true>(function, pixel(turn + i * step), [&](int tap) { return xs[i][tap]; }, dys[i]);
            }
        }
#pragma unroll 1
        for (; AT_ONCE != 1 && turn < end; turn += step)
            use<false>(function, pixel(turn), [&](int tap) { return fetch_x(pixel(turn), tap); }, fetch_dy(pixel(turn)));
    }
};

// Blocks are Shares of y's channels. The commonest functions have loops of their own, which have no branches.
template <int V, class Map, int TAPS, Direction DIRECTION>
__device__ __forceinline__ void walk(const Activation& a) {
    const Share own = share_of<V>(a.pixels, a.channels);
    constexpr bool NARROW = sizeof(Map{}.template fetch<V>(0)) <= 8;
    constexpr int MANY = TAPS > 1 ? NARROW : NARROW ? 4 : 2, FEW = TAPS == 1 && NARROW && DIRECTION != BACKWARD ? 2 : 0;
    Activator<V, Map, TAPS, DIRECTION> activator = {a, own.channel};
    if (a.function == formula::LEAKY) activator.template sweep<MANY>(formula::LEAKY, own);
    else if (TAPS == 1 && a.function == formula::LINEAR) activator.template sweep<MANY>(formula::LINEAR, own);
    else activator.template sweep<FEW>(a.function, own);
    if constexpr (DIRECTION == SUMS) write_partials(own, a.partials, a.channels, activator.plain, activator.weighted);
}
// Within 64 registers, four blocks hide each other's waits.
EACH_KIND(4, activate, Activation, walk, 1, FORWARD)
EACH_KIND(4, activate_sums, Activation, walk, 1, SUMS)
EACH_KIND(4, activate_backward, Activation, walk, 1, BACKWARD)
EACH_KIND(4, activate_pooled, Activation, walk, 4, FORWARD)
EACH_KIND(4, activate_pooled_backward, Activation, walk, 4, BACKWARD)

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
