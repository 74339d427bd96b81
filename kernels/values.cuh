// Reading and writing tensors that are floats or halves, one value or up to 16 bytes at a time. Arithmetic is always float.
#pragma once

#include "hardware.cuh"

#define UNROLLED _Pragma("unroll")

constexpr int WIDE = PRECISION ? 8 : 4;  // values in a wide access, which must be aligned

// V values in registers.
template <int V>
struct Pack {
    float item[V];
    __device__ float& operator[](int i) { return item[i]; }
    __device__ float operator[](int i) const { return item[i]; }
};

template <int V>
__device__ inline Pack<V> filled(float value) {
    Pack<V> pack;
    UNROLLED for (int i = 0; i < V; i++) pack[i] = value;
    return pack;
}

template <int V>
__device__ inline Pack<V> affine(Pack<V> x, const Pack<V>& scale, const Pack<V>& shift) {
    UNROLLED for (int i = 0; i < V; i++) x[i] = x[i] * scale[i] + shift[i];
    return x;
}

// Without its first value, and with a new last one. A loop that is not unrolled cannot index registers.
template <int V>
__device__ inline Pack<V> rotated(Pack<V> pack, float last) {
    UNROLLED for (int i = 1; i < V; i++) pack[i - 1] = pack[i];
    pack[V - 1] = last;
    return pack;
}

// packs[index], chosen without indexing registers.
template <int V, int COUNT>
__device__ inline Pack<V> picked(const Pack<V> (&packs)[COUNT], int index) {
    Pack<V> pack = packs[0];
    UNROLLED for (int other = 1; other < COUNT; other++) {
        const Pack<V> values = packs[other];
        UNROLLED for (int i = 0; i < V; i++) pack[i] = other == index ? values[i] : pack[i];
    }
    return pack;
}

// Four halves as they were loaded. They take half the registers of the Pack that they become.
struct Narrow {
    uint2 pairs;
    __device__ operator Pack<4>() const { return {widen(pairs.x), widen(pairs.x >> 16), widen(pairs.y), widen(pairs.y >> 16)}; }
};

enum Holding { FLOATS, HALVES, EITHER };

// A tensor's address, plus 1 if it holds halves. It may be null. Code that knows which it holds is shorter.
template <Holding HOLDS>
struct Address {
    char* tagged;

    __device__ explicit operator bool() const { return tagged; }
    __device__ bool has_halves() const { return HOLDS == EITHER ? reinterpret_cast<size_t>(tagged) & 1 : HOLDS == HALVES; }
    __device__ float* floats() const { return reinterpret_cast<float*>(tagged); }
    __device__ unsigned short* halves() const { return reinterpret_cast<unsigned short*>(tagged - 1); }
    __device__ float operator[](int at) const { return load<1>(at)[0]; }

    // What a store and a load would make of them.
    template <int V>
    __device__ Pack<V> rounded(Pack<V> pack) const {
        UNROLLED for (int i = 0; i < V; i += 2) {
            const unsigned pair = pack_pair(pack[i], pack[(i + 1) % V]);
            if (has_halves()) pack[i] = widen(pair), pack[(i + 1) % V] = widen(pair >> 16);
        }
        return pack;
    }

    // Zeros unless `wanted`. It selects rather than branches, so that several loads can be on their way at once.
    template <int V>
    __device__ Pack<V> load(int at, bool wanted = true) const {
        Pack<V> pack;
        if constexpr (V == 1) {
            const unsigned short half = wanted && has_halves() ? halves()[at] : 0;
            const float whole = wanted && !has_halves() ? floats()[at] : 0.0f;
            pack[0] = has_halves() ? widen(half) : whole;
        } else if constexpr (V == 4 && HOLDS != FLOATS) {
            const uint2 half = wanted && has_halves() ? *reinterpret_cast<const uint2*>(halves() + at) : uint2{};
            pack = Address<FLOATS>{tagged}.load<V>(at, wanted && !has_halves());
            if (has_halves()) pack = Narrow{half};
        } else {
            const uint4* start = reinterpret_cast<const uint4*>(has_halves() ? tagged - 1 + 2ll * at : tagged + 4ll * at);
            const uint4 first = wanted ? start[0] : uint4{}, second = V > 4 && wanted && !has_halves() ? start[1] : uint4{};
            const unsigned words[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
            UNROLLED for (int i = 0; i < V; i++)
                pack[i] = has_halves() ? widen(words[i / 2] >> i % 2 * 16) : __uint_as_float(words[i]);
        }
        return pack;
    }

    // Like load, for values that wait a while to be used.
    template <int V>
    __device__ auto fetch(int at, bool wanted = true) const {
        if constexpr (V == 4 && HOLDS == HALVES) return Narrow{wanted ? *reinterpret_cast<const uint2*>(halves() + at) : uint2{}};
        else return load<V>(at, wanted);
    }

    template <int V>
    __device__ Pack<V> load_or(float missing, int at) const {
        return tagged ? load<V>(at) : filled<V>(missing);
    }

    __device__ void store(int at, float value) const {
        if (has_halves())
            halves()[at] = pack_pair(value, 0.0f);
        else
            floats()[at] = value;
    }

    template <int V>
    __device__ void store(int at, const Pack<V>& pack) const {
        if constexpr (V == 1) {
            store(at, pack[0]);
        } else if (has_halves()) {
            unsigned pairs[4] = {};
            UNROLLED for (int i = 0; i < V; i += 2) pairs[i / 2] = pack_pair(pack[i], pack[i + 1]);
            if constexpr (V == 4) *reinterpret_cast<uint2*>(halves() + at) = {pairs[0], pairs[1]};
            else *reinterpret_cast<uint4*>(halves() + at) = {pairs[0], pairs[1], pairs[2], pairs[3]};
        } else {
            UNROLLED for (int i = 0; i < V; i += 4)
                *reinterpret_cast<float4*>(floats() + at + i) = {pack[i], pack[i + 1], pack[i + 2], pack[i + 3]};
        }
    }
};

using Values = Address<PRECISION ? EITHER : FLOATS>;
using Floats = Address<FLOATS>;
using Halves = Address<HALVES>;
