// Normalisation, activation and 2x2 pooling in one pass. Going back they are recomputed rather than stored.
// Below, g is the delta before the function. Limited by memory bandwidth.
#include "common.cuh"

struct Activation {
    const float *x, *scale, *shift, *mean;  // all but x may be null
    int function;
    int pixels, channels;  // of y
    int pooled_width;      // of y; 0 without pooling
};

// The inputs behind one output: one pixel, or four.
struct Block {
    int at[4], taps;
    int winner;          // of `at`, the one with the largest output
    float input, value;  // there: before and after the function
};

__device__ inline Block find_winner(const Activation& a, int pixel, int c) {
    const int width = a.pooled_width, down = 2 * width * a.channels;
    const int at = (width ? 2 * (pixel / width * down + pixel % width * a.channels) : pixel * a.channels) + c;
    const float scale = a.scale ? a.scale[c] : 1.0f, shift = a.shift ? a.shift[c] : 0.0f;
    Block block = {{at, at + a.channels, at + down, at + down + a.channels}, width ? 4 : 1, at, 0.0f, 0.0f};
#pragma unroll
    for (int tap = 0; tap < 4; tap++) {
        if (tap >= block.taps) break;
        const float input = a.x[block.at[tap]] * scale + shift, value = function_value(a.function, input);
        if (tap == 0 || value > block.value) {
            block.winner = block.at[tap];
            block.input = input;
            block.value = value;
        }
    }
    return block;
}

// One thread for each output value.
KERNEL activate(Activation a, float* y) {
    const int index = element(a.pixels * a.channels);
    if (index >= 0) y[index] = find_winner(a, index / a.channels, index % a.channels).value;
}

// partials[g, g * (x - mean)][share][channel]. Blocks: (share, channel tile).
KERNEL activate_backward_sums(Activation a, const float* __restrict__ dy, float* __restrict__ partials) {
    const ChannelShare own = channel_share(a.pixels, a.channels);
    float plain = 0.0f, weighted = 0.0f;
    for (int i = own.first; i < own.end; i += PIXEL_LANES) {
        const Block block = find_winner(a, i, own.channel);
        const float g = dy[i * a.channels + own.channel] * function_slope(a.function, block.input);
        plain += g;
        if (a.mean) weighted += g * (a.x[block.winner] - a.mean[own.channel]);
    }
    plain = block_sum(plain, CHANNEL_TILE);
    weighted = block_sum(weighted, CHANNEL_TILE);
    if (!own.writes) return;
    partials[blockIdx.x * a.channels + own.channel] = plain;
    partials[(gridDim.x + blockIdx.x) * a.channels + own.channel] = weighted;
}

// Adds to dgamma and dshift, and gives corrections[p, q][channel] for the next kernel. Any of those may be null.
// `coefficients` are from norm_coefficients. One thread for each channel.
KERNEL activate_backward_totals(const float* partials, const float* coefficients, float* corrections, float* dgamma,
                                float* dshift, int pixels, int channels, int shares) {
    const int c = element(channels);
    if (c < 0) return;
    float plain = 0.0f, weighted = 0.0f;
    for (int share = 0; share < shares; share++) {
        plain += partials[share * channels + c];
        weighted += partials[(shares + share) * channels + c];
    }
    if (dshift) dshift[c] += plain;
    if (!coefficients) return;
    const float scale = coefficients[c], inverse = coefficients[3 * channels + c];
    if (dgamma) dgamma[c] += weighted * inverse;
    if (corrections) {
        corrections[c] = -scale * inverse * inverse * weighted / pixels;
        corrections[channels + c] = -scale * plain / pixels;
    }
}

// dx = scale * g + p * (x - mean) + q. dx may be x. One thread for each value of dy.
KERNEL activate_backward(Activation a, const float* dy, const float* corrections, float* dx) {
    const int index = element(a.pixels * a.channels);
    if (index < 0) return;
    const int c = index % a.channels;
    const Block block = find_winner(a, index / a.channels, c);
    const float scaled = dy[index] * function_slope(a.function, block.input) * (a.scale ? a.scale[c] : 1.0f);
#pragma unroll
    for (int tap = 0; tap < 4; tap++) {
        if (tap >= block.taps) break;
        const int at = block.at[tap];
        const float correction = corrections ? corrections[c] * (a.x[at] - a.mean[c]) + corrections[a.channels + c] : 0.0f;
        dx[at] = (at == block.winner ? scaled : 0.0f) + correction;
    }
}
