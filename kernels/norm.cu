// Batch-norm statistics, and the coefficients that come from them. Limited by memory bandwidth.
#include "common.cuh"

// partials[sum, sum of squares][share][channel]. Blocks: (share, channel tile).
// Values are measured from the first pixel's, so that a large mean does not cancel the variance.
KERNEL norm_sums(const float* __restrict__ x, float* __restrict__ partials, int pixels, int channels) {
    const ChannelShare own = channel_share(pixels, channels);
    float sum = 0.0f, squares = 0.0f;
    for (int i = own.first; i < own.end; i += PIXEL_LANES) {
        const float value = x[i * channels + own.channel] - x[own.channel];
        sum += value;
        squares += value * value;
    }
    sum = block_sum(sum, CHANNEL_TILE);
    squares = block_sum(squares, CHANNEL_TILE);
    if (!own.writes) return;
    partials[blockIdx.x * channels + own.channel] = sum;
    partials[(gridDim.x + blockIdx.x) * channels + own.channel] = squares;
}

// y[scale, shift, mean, 1 / deviation][channel], from the batch or, if x is null, from the rolling statistics.
// One thread for each channel.
KERNEL norm_coefficients(const float* x, const float* partials, const float* gamma, const float* beta,
                         float* rolling_mean, float* rolling_variance, float* y, int pixels, int channels, int shares,
                         float keep) {
    const int c = element(channels);
    if (c < 0) return;
    float mean = rolling_mean[c], variance = rolling_variance[c];
    if (x) {
        double sum = 0.0, squares = 0.0;
        for (int share = 0; share < shares; share++) {
            sum += partials[share * channels + c];
            squares += partials[(shares + share) * channels + c];
        }
        const float spread = formula::relu(float(squares - sum * sum / pixels));
        const float batch_mean = float(x[c] + sum / pixels);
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
