// Batch-norm statistics, and the coefficients that come from them. Limited by memory bandwidth.
// Where x is halves, the convolution that wrote it has usually gathered the sums already.
#include "common.cuh"

struct NormSums {
    Values x;
    Floats partials;  // [share][sum, sum of squares][channel]
    int pixels, channels;
};

// Values are measured from the first pixel's, so that a large mean does not cancel the variance.
template <int V>
__device__ inline void gather_sums(const NormSums& a) {
    const Share own = share_of<V>(a.pixels, a.channels);
    const Pack<V> pivot = a.x.load<V>(own.channel);
    Pack<V> sums = {}, squares = {};
    for (int pixel = own.first; pixel < own.end; pixel += own.lanes) {
        const Pack<V> x = a.x.load<V>(pixel * a.channels + own.channel);
        UNROLLED for (int i = 0; i < V; i++) {
            sums[i] += x[i] - pivot[i];
            squares[i] += (x[i] - pivot[i]) * (x[i] - pivot[i]);
        }
    }
    write_partials(own, a.partials, a.channels, sums, squares);
}
EACH_WIDTH(norm_sums, NormSums, gather_sums)

// y[scale, shift, mean, 1 / deviation][channel], from the partials or, with no shares, from the rolling statistics.
// The sums are measured from `pivots`, or from 0 if that is null. Blocks: (1, share of the channels).
KERNEL norm_coefficients(Values pivots, const float* partials, const float* gamma, const float* beta, float* rolling_mean,
                         float* rolling_variance, float* y, int pixels, int channels, int shares, float keep) {
    const Share own = share_of<1>(shares, channels);
    const Pack<2> totals = add_partials(own, partials, channels);
    if (!own.leads) return;
    const int c = own.channel;
    float mean = rolling_mean[c], variance = rolling_variance[c];
    if (shares) {
        const double sum = totals[0], squares = totals[1];
        const float spread = formula::relu(float(squares - sum * sum / pixels));
        const float batch_mean = float((pivots ? pivots[c] : 0.0f) + sum / pixels);
        rolling_mean[c] = formula::rolled(mean, batch_mean, keep);
        rolling_variance[c] = formula::rolled(variance, spread / max(pixels - 1, 1), keep);
        mean = batch_mean;
        variance = spread / pixels;
    }
    const float inverse = formula::inverse_deviation(variance), scale = gamma[c] * inverse;
    y[c] = scale;
    y[channels + c] = beta[c] - scale * mean;
    y[2 * channels + c] = mean;
    y[3 * channels + c] = inverse;
}
