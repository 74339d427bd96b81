// A block's piece of a matrix product on the tensor cores: halves in, float sums out.
// Tiles stream through shared memory in a ring of stages, several of which are on their way while one is multiplied.
#pragma once

#include "common.cuh"

constexpr int TERMS = 32;         // in a stage
constexpr int CHUNK = 8;          // halves in one copy, and in one row of an 8x8 matrix
constexpr int WARP_COLUMNS = 32;  // of the product: four of the instruction's 16x8 pieces, side by side

// A matrix of halves in shared memory. Each row's chunks are shuffled so that eight rows use eight sets of banks.
template <int ROWS, int COLUMNS>
struct Tile {
    static constexpr int CHUNKS = COLUMNS / CHUNK;
    // A thread copies one chunk in each of up to COPIES rows.
    static constexpr int ROW_STEP = THREADS / CHUNKS, COPIES = (ROWS + ROW_STEP - 1) / ROW_STEP;
    uint4 chunks[ROWS * CHUNKS];

    __device__ static int own_column() { return threadIdx.x % CHUNKS * CHUNK; }
    __device__ static int own_row(int copy) { return threadIdx.x / CHUNKS + copy * ROW_STEP; }

    __device__ uint4* at(int row, int column) {
        return chunks + row * CHUNKS + (column / CHUNK ^ (CHUNKS == 4 ? row / 2 % 4 : row % 8));
    }

    // From source[offset], or zeros if that is negative.
    __device__ void fetch(int copy, const unsigned short* source, int offset) {
        if (ROWS % ROW_STEP == 0 || own_row(copy) < ROWS)
            copy_async(at(own_row(copy), own_column()), source + max(offset, 0), offset >= 0);
    }

    // The rows from `first` of a plain matrix, with zeros from row `end` and column `columns` on.
    __device__ void fetch_rows(const unsigned short* matrix, int pitch, int first, int end, int columns) {
        UNROLLED for (int copy = 0; copy < COPIES; copy++) {
            const int row = first + own_row(copy);
            fetch(copy, matrix, row < end && own_column() < columns ? row * pitch + own_column() : -1);
        }
    }
};

// sums[M][N] = A @ B. The tiles of B are [term][N]. Those of A are [M][term] or, if TRANSPOSED, [term][M].
template <int M, int N, bool TRANSPOSED>
struct Product {
    using TileA = Tile<TRANSPOSED ? TERMS : M, TRANSPOSED ? M : TERMS>;
    using TileB = Tile<TERMS, N>;
    struct Stage {
        TileA a;
        TileB b;
    };
    static constexpr int STAGES = 4 * sizeof(Stage) <= 48 << 10 ? 4 : 3;  // within what any block may have
    static constexpr int WARPS_ACROSS = N / WARP_COLUMNS, WARPS_DOWN = THREADS / 32 / WARPS_ACROSS;
    static constexpr int PIECES_DOWN = M / WARPS_DOWN / 16;

    // [piece down][piece across][2 * lower + right] is row(piece down, lower) and column(piece across) + right.
    float sums[PIECES_DOWN][4][4] = {};

    __device__ static int lane() { return threadIdx.x % 32; }
    __device__ static int warp_down() { return threadIdx.x / 32 / WARPS_ACROSS; }
    __device__ static int warp_row() { return warp_down() * PIECES_DOWN * 16; }
    __device__ static int warp_column() { return threadIdx.x / 32 % WARPS_ACROSS * WARP_COLUMNS; }
    __device__ static int row(int piece, int lower) { return warp_row() + 16 * piece + 8 * lower + lane() / 4; }
    __device__ static int column(int piece) { return warp_column() + 8 * piece + lane() % 4 * 2; }

    // fetch(stage, k) starts the copies of the terms from k. It is called for each k in turn.
    template <class Fetch>
    __device__ void run(Stage (&stages)[STAGES], int first, int end, Fetch fetch) {
        UNROLLED for (int ahead = 0; ahead < STAGES - 1; ahead++) {
            if (first + ahead * TERMS < end) fetch(stages[ahead], first + ahead * TERMS);
            commit_copies();  // even none, so that the groups keep count of the stages
        }
        int current = 0, spent = STAGES - 1;
        for (int k = first; k < end; k += TERMS) {
            wait_for_copies<STAGES - 2>();
            __syncthreads();  // the current stage is whole, and nobody still reads the spent one
            if (k + (STAGES - 1) * TERMS < end) fetch(stages[spent], k + (STAGES - 1) * TERMS);
            commit_copies();
            UNROLLED for (int term = 0; term < TERMS; term += 16) add_sixteen(stages[current], term);
            spent = current;
            current = current + 1 == STAGES ? 0 : current + 1;
        }
    }

    __device__ void add_sixteen(Stage& stage, int term) {
        unsigned a[4], b[2][4];
        const int down = lane() % 16, across = lane() / 16 * 8;  // the four matrices go down first, then across
        UNROLLED for (int j = 0; j < 2; j++)
            load_matrices<true>(b[j], stage.b.at(term + down, warp_column() + 16 * j + across));
        UNROLLED for (int i = 0; i < PIECES_DOWN; i++) {
            const int top = warp_row() + 16 * i;
            load_matrices<TRANSPOSED>(a, TRANSPOSED ? stage.a.at(term + across + down % 8, top + down / 8 * 8)
                                                    : stage.a.at(top + down, term + across));
            UNROLLED for (int j = 0; j < 4; j++) multiply_add(sums[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
        }
    }
};
