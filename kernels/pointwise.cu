// Dropout, and turning bytes into floats. One thread for each value.
#include "common.cuh"

// The mask is a function of the seed and the index, so the backward pass needs no stored copy.
KERNEL dropout(const float* __restrict__ x, float* __restrict__ y, const int* seed, int size, float probability) {
    const int i = element(size);
    if (i < 0) return;
    const bool dropped = formula::uniform(formula::scramble(*seed), i) < probability;
    y[i] = x[i] * (dropped ? 0.0f : 1.0f / (1.0f - probability));
}

KERNEL bytes_to_floats(const unsigned char* __restrict__ x, float* __restrict__ y, int size) {
    const int i = element(size);
    if (i >= 0) y[i] = x[i] / 255.0f;
}
