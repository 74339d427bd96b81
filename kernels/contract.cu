// y = addend + scale * sum(a * b) over strided views: copies, joins, permutations, products and averages.
// The loops come from darknet_py/plan/loops.py. Limited by memory bandwidth.
#include "common.cuh"

constexpr int KEPT_AXES = 6, SUMMED_AXES = 3;

struct Axis {
    int length, y, a, b;  // strides
};

// In the wide kernel a step of the last kept axis is WIDE values of y, and as many of a and b, or the same one.
struct Contraction {
    Values y, a, b, addend;  // all but y may be null; addend may be y
    Axis kept[KEPT_AXES], summed[SUMMED_AXES];
    int outputs, terms;
    float scale;
};

// The offsets in y, a and b of the index-th place of a loop nest.
template <int COUNT>
__device__ inline Axis offsets_at(const Axis (&axes)[COUNT], int index) {
    Axis at = {};
    UNROLLED for (int i = COUNT - 1; i >= 0; i--) {
        if (axes[i].length == 1) continue;
        const int position = index % axes[i].length;
        index /= axes[i].length;
        at.y += position * axes[i].y;
        at.a += position * axes[i].a;
        at.b += position * axes[i].b;
    }
    return at;
}

template <int V>
__device__ inline Pack<V> factor(Values values, int at, int stride) {
    return !values ? filled<V>(1.0f) : stride ? values.load<V>(at) : filled<V>(values[at]);
}

template <int V>
__device__ inline Pack<V> sum_terms(const Contraction& c, const Axis& start, int first, int step) {
    const Axis& last = c.kept[KEPT_AXES - 1];
    Pack<V> sums = {};
    for (int term = first; term < c.terms; term += step) {
        const Axis at = offsets_at(c.summed, term);
        const Pack<V> a = factor<V>(c.a, start.a + at.a, last.a), b = factor<V>(c.b, start.b + at.b, last.b);
        sums = affine(a, b, sums);
    }
    return sums;
}

template <int V>
__device__ inline void write_sums(const Contraction& c, int at, const Pack<V>& sums) {
    Pack<V> y = c.addend.load_or<V>(0.0f, at);
    UNROLLED for (int i = 0; i < V; i++) y[i] += c.scale * sums[i];
    c.y.store(at, y);
}

// One thread for each output.
template <int V>
__device__ inline void contract_each(const Contraction& c) {
    const int index = element<1>(c.outputs);
    if (index < 0) return;
    const Axis at = offsets_at(c.kept, index);
    write_sums(c, at.y, sum_terms<V>(c, at, 0, 1));
}
EACH_WIDTH(contract, Contraction, contract_each)

// One block for each output, for a few long sums.
template <int V>
__device__ inline void contract_together(const Contraction& c) {
    const Axis at = offsets_at(c.kept, blockIdx.x);
    const Pack<V> sums = column_sums(sum_terms<V>(c, at, threadIdx.x, THREADS), 1);
    if (threadIdx.x == 0) write_sums(c, at.y, sums);
}
EACH_WIDTH(contract_long, Contraction, contract_together)
