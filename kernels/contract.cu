// y = addend + scale * sum(a * b) over strided views: copies, joins, permutations, products and averages.
// The loops come from darknet_py/plan/loops.py. Limited by memory bandwidth.
#include "common.cuh"

constexpr int KEPT_AXES = 6, SUMMED_AXES = 3;

struct Axis {
    int length, y, a, b;  // strides
};

struct Contraction {
    float* y;
    const float *a, *b, *addend;  // each may be null; addend may be y
    Axis kept[KEPT_AXES], summed[SUMMED_AXES];
    int outputs, terms;
};

// The offsets in y, a and b of the index-th place of a loop nest.
template <int COUNT>
__device__ inline Axis offsets_at(const Axis (&axes)[COUNT], int index) {
    Axis at = {};
#pragma unroll
    for (int i = COUNT - 1; i >= 0; i--) {
        if (axes[i].length == 1) break;  // unused axes come first
        const int position = index % axes[i].length;
        index /= axes[i].length;
        at.y += position * axes[i].y;
        at.a += position * axes[i].a;
        at.b += position * axes[i].b;
    }
    return at;
}

__device__ inline float sum_terms(const Contraction& c, const Axis& start, int first, int step) {
    float sum = 0.0f;
    for (int term = first; term < c.terms; term += step) {
        const Axis at = offsets_at(c.summed, term);
        sum += (c.a ? c.a[start.a + at.a] : 1.0f) * (c.b ? c.b[start.b + at.b] : 1.0f);
    }
    return sum;
}

// One thread for each output value.
KERNEL contract(Contraction c, float scale) {
    const int index = element(c.outputs);
    if (index < 0) return;
    const Axis at = offsets_at(c.kept, index);
    c.y[at.y] = scale * sum_terms(c, at, 0, 1) + (c.addend ? c.addend[at.y] : 0.0f);
}

// One block for each output value, for a few long sums.
KERNEL contract_long(Contraction c, float scale) {
    const Axis at = offsets_at(c.kept, blockIdx.x);
    const float sum = block_sum(sum_terms(c, at, threadIdx.x, THREADS));
    if (threadIdx.x == 0) c.y[at.y] = scale * sum + (c.addend ? c.addend[at.y] : 0.0f);
}
