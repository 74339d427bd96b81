// Softmax and losses. One block for each row of `length` values.
#include "common.cuh"

KERNEL softmax(const float* __restrict__ x, float* __restrict__ y, int length, float temperature) {
    x += blockIdx.x * length;
    y += blockIdx.x * length;
    float largest = x[0], total = 0.0f;
    for (int i = threadIdx.x; i < length; i += THREADS) largest = fmaxf(largest, x[i]);
    largest = reduce(filled<1>(largest), 1, [](float a, float b) { return fmaxf(a, b); })[0];
    for (int i = threadIdx.x; i < length; i += THREADS) {
        y[i] = formula::exp((x[i] - largest) / temperature);
        total += y[i];
    }
    total = block_sum(total);
    for (int i = threadIdx.x; i < length; i += THREADS) y[i] /= total;
}

// delta = scale * the rule's delta; costs[row] = the sum of its costs.
KERNEL loss(const float* __restrict__ output, const float* __restrict__ target, float* __restrict__ delta,
            float* __restrict__ costs, int length, int rule, float scale) {
    float cost = 0.0f;
    for (int i = threadIdx.x; i < length; i += THREADS) {
        const int at = blockIdx.x * length + i;
        const Pack<1> found = {output[at]}, wanted = {target[at]};
        delta[at] = scale * loss_delta(rule, found, wanted)[0];
        cost += loss_cost(rule, found, wanted)[0];
    }
    cost = block_sum(cost);
    if (threadIdx.x == 0) costs[blockIdx.x] = cost;
}
