// Dropout, and turning bytes into floats. One thread for every V values.
#include "common.cuh"

struct Dropping {
    Values x, y;
    const int* seed;
    int size;
    float probability;
};

// The mask is a function of the seed and the index, so the backward pass needs no stored copy.
template <int V>
__device__ inline void drop(const Dropping& a) {
    const int at = element<V>(a.size);
    if (at < 0) return;
    const unsigned seed = formula::scramble(*a.seed);
    Pack<V> values = a.x.load<V>(at);
    UNROLLED for (int i = 0; i < V; i++)
        values[i] *= formula::uniform(seed, at + i) < a.probability ? 0.0f : 1.0f / (1.0f - a.probability);
    a.y.store(at, values);
}
EACH_WIDTH(dropout, Dropping, drop)

struct Conversion {
    const unsigned char* x;
    Values y;
    int size;
};

template <int V>
__device__ inline void convert(const Conversion& a) {
    const int at = element<V>(a.size);
    if (at < 0) return;
    Pack<V> values;
    UNROLLED for (int i = 0; i < V; i++) values[i] = a.x[at + i] * (1.0f / 255.0f);
    a.y.store(at, values);
}
EACH_WIDTH(bytes_to_floats, Conversion, convert)
