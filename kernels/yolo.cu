// The loss of a [yolo] head, by the rules in darknet_py/heads/yolo_loss.py, and the choice of slots that are worth
// sending to the host. Limited by memory bandwidth.
#include "common.cuh"

// A thread has one slot, and meets its image's truths in order. Blocks: (share of the slots, image).
// The totals are [image][share][5].
KERNEL yolo_loss(formula::YoloPass a) {
    const int image = blockIdx.y, slots = a.rows_ * a.columns_ * a.slots_, entries = formula::entries_of(a.rules_);
    const int first = blockIdx.x * THREADS, own = first + threadIdx.x;
    float* deltas = a.delta_ + (image * slots + first) * entries;
    for (int at = threadIdx.x; at < min(THREADS, slots - first) * entries; at += THREADS) deltas[at] = 0.0f;
    __syncthreads();
    Pack<5> totals = {};
    if (own < slots) {
        const int cell = own / a.slots_;
        const formula::Slot slot = formula::slot_at(a, image, cell / a.columns_, cell % a.columns_, own % a.slots_);
        formula::push_down(a, image, slot);
        for (int truth = a.truth_starts_[image]; truth < a.truth_starts_[image + 1]; truth++) {
            if (formula::cell_of(a, truth) != cell) continue;
            const Pack<3> matched = formula::assign(a, slot, truth);
            UNROLLED for (int i = 0; i < 3; i++) totals[i] += matched[i];
        }
        const Pack<2> squares = formula::settle(a.rules_, slot.delta_);
        totals[3] = squares[0], totals[4] = squares[1];
    }
    totals = column_sums(totals, 1);
    if (threadIdx.x == 0) UNROLLED for (int i = 0; i < 5; i++) a.totals_[(image * gridDim.x + blockIdx.x) * 5 + i] = totals[i];
}

// Which rows Sift keeps: see darknet_py/plan/primitives.py. A thread has one row, of any image.
KERNEL mark_rows(const float* __restrict__ x, const float* limit, float* __restrict__ passes, int rows, int length, int column) {
    const int row = element<1>(rows);
    if (row < 0) return;
    float spoiled = 0.0f;
#pragma unroll 8
    for (int i = 0; i < length; i++) spoiled += formula::count_non_finite(x[row * length + i]);
    passes[row] = spoiled || x[row * length + column] > *limit;
}

// Gathers those, or only counts them if y is null. Blocks: one for each image.
KERNEL sift(const float* __restrict__ x, const float* __restrict__ passes, float* counts, float* y, int rows, int length) {
    __shared__ int kept[THREADS];
    const int share = ceil_div(rows, THREADS), first = threadIdx.x * share, end = min(rows, first + share);
    x += blockIdx.x * rows * length, passes += blockIdx.x * rows;
    int own = 0;
    for (int row = first; row < end; row++) own += int(passes[row]);
    kept[threadIdx.x] = own;
    __syncthreads();
    int before = 0;
    for (unsigned thread = 0; thread < threadIdx.x; thread++) before += kept[thread];
    if (!y) {
        if (threadIdx.x == THREADS - 1) counts[blockIdx.x] = before + own;
        return;
    }
    for (unsigned image = 0; image < blockIdx.x; image++) before += int(counts[image]);
    for (int row = first; own && row < end; row++) {
        if (!passes[row]) continue;
        float* target = y + before++ * (length + 1);
        target[0] = row;
#pragma unroll 8
        for (int i = 0; i < length; i++) target[1 + i] = x[row * length + i];
    }
}
