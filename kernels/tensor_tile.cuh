// A matrix of halves in shared memory, as the tensor cores read it, and how a block's threads fill it.
#pragma once

#include "common.cuh"

constexpr int CHUNK = 8;  // halves in one copy, and in one row of an 8x8 matrix

// Where a chunk lies. One that is not wanted is zeros, and may have any address.
struct Source {
    const unsigned short* chunk;
    bool wanted;
};

// It lies in strips of up to 64 columns. Each row's chunks are shuffled so that eight rows use eight sets of banks.
// Those are the PTX manual's swizzles of 64 and 128 bytes.
template <int ROWS, int COLUMNS>
struct Tile {
    static constexpr int STRIP = COLUMNS < 64 ? COLUMNS : 64, ROW_BYTES = 2 * STRIP, CHUNKS = COLUMNS / CHUNK;
    // A thread copies one chunk in each of up to COPIES rows.
    static constexpr int ROW_STEP = THREADS / CHUNKS, COPIES = (ROWS + ROW_STEP - 1) / ROW_STEP;
    uint4 chunks[ROWS * CHUNKS];

    __device__ static int own_column() { return threadIdx.x % CHUNKS * CHUNK; }
    __device__ static int own_row(int copy) { return threadIdx.x / CHUNKS + copy * ROW_STEP; }

    __device__ static unsigned place(unsigned row, unsigned column) {  // in bytes
        const unsigned chunk = column % STRIP / CHUNK ^ (STRIP == 32 ? row / 2 % 4 : row % 8);
        return (column / STRIP * ROWS + row) * ROW_BYTES + 16 * chunk;
    }

    // `down` is a multiple of 8. `across` stays in the strip, and has no bit in common with the column of `start`.
    __device__ uint4* at(unsigned start, int down, int across = 0) {
        return reinterpret_cast<uint4*>(reinterpret_cast<char*>(chunks) + down * ROW_BYTES + (start ^ 2 * across));
    }
    __device__ uint4* own_chunk(int copy) { return at(place(own_row(0), own_column()), copy * ROW_STEP); }

    // For start_product, from a row that is a multiple of 8: the address, and the bytes to the next strip and to the
    // next eight rows, all in sixteens; and the swizzle.
    __device__ unsigned long long descriptor(int row, int column) const {
        constexpr unsigned long long LAYOUT =
            ROWS * ROW_BYTES / 16ull << 16 | 8 * ROW_BYTES / 16ull << 32 | (STRIP == 32 ? 2ull : 1ull) << 62;
        const unsigned start = shared_address(chunks) % (1 << 18) / 16 + place(row, column) / 16;
        return LAYOUT >> 32 << 32 | (unsigned(LAYOUT) + start);
    }

    __device__ static bool has(int copy) { return ROWS % ROW_STEP == 0 || own_row(copy) < ROWS; }

#if HAS_ASYNC_COPIES
    struct Transit {};
    template <bool CACHED>
    __device__ void fetch(Transit&, int copy, Source source) {
        if (has(copy)) copy_async<CACHED>(own_chunk(copy), source.chunk, source.wanted);
    }
    __device__ void land(const Transit&) {}
#else
    struct Transit {  // the chunks wait in registers while another stage is multiplied
        uint4 chunks[COPIES];
    };
    template <bool>
    __device__ void fetch(Transit& transit, int copy, Source source) {
        transit.chunks[copy] = has(copy) && source.wanted ? *reinterpret_cast<const uint4*>(source.chunk) : uint4{};
    }
    __device__ void land(const Transit& transit) {
        UNROLLED for (int copy = 0; copy < COPIES; copy++)
            if (has(copy)) *own_chunk(copy) = transit.chunks[copy];
    }
#endif
};
