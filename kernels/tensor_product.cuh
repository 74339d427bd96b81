// A block's piece of a matrix product on the tensor cores: halves in, float sums out.
// Tiles stream through shared memory in a ring of stages, several of which are on their way while one is multiplied.
#pragma once

#include "common.cuh"

constexpr int TERMS = 32;         // in a stage
constexpr int CHUNK = 8;          // halves in one copy, and in one row of an 8x8 matrix
constexpr int WARP_COLUMNS = 32;  // of the product: four of the instruction's 16x8 pieces, side by side

// Where a chunk lies in its tensor. One that is not wanted is zeros, and may have any offset.
struct Source {
    unsigned offset;
    bool wanted;
};

// A matrix of halves in shared memory. Each row's chunks are shuffled so that eight rows use eight sets of banks.
template <int ROWS, int COLUMNS>
struct Tile {
    static constexpr int CHUNKS = COLUMNS / CHUNK;
    // A thread copies one chunk in each of up to COPIES rows.
    static constexpr int ROW_STEP = THREADS / CHUNKS, COPIES = (ROWS + ROW_STEP - 1) / ROW_STEP;
    uint4 chunks[ROWS * CHUNKS];

    __device__ static int own_column() { return threadIdx.x % CHUNKS * CHUNK; }
    __device__ static int own_row(int copy) { return threadIdx.x / CHUNKS + copy * ROW_STEP; }

    __device__ static unsigned place(unsigned row, unsigned column) {  // in bytes
        return 16 * (row * CHUNKS + (column / CHUNK ^ (CHUNKS == 4 ? row / 2 % 4 : row % 8)));
    }

    // `down` is a multiple of 8, and `across` has no bit in common with the column of `start`, which is a place.
    __device__ uint4* at(unsigned start, int down, int across = 0) {
        return reinterpret_cast<uint4*>(reinterpret_cast<char*>(chunks + down * CHUNKS) + (start ^ 2 * across));
    }
    __device__ uint4* own_chunk(int copy) { return at(place(own_row(0), own_column()), copy * ROW_STEP); }

    __device__ static bool has(int copy) { return ROWS % ROW_STEP == 0 || own_row(copy) < ROWS; }

#if HAS_ASYNC_COPIES
    struct Transit {};
    __device__ void fetch(Transit&, int copy, const unsigned short* tensor, Source source) {
        if (has(copy)) copy_async(own_chunk(copy), tensor + source.offset, source.wanted);
    }
    __device__ void land(const Transit&) {}
#else
    struct Transit {  // the chunks wait in registers while another stage is multiplied
        uint4 chunks[COPIES];
    };
    __device__ void fetch(Transit& transit, int copy, const unsigned short* tensor, Source source) {
        transit.chunks[copy] = has(copy) && source.wanted ? *reinterpret_cast<const uint4*>(tensor + source.offset) : uint4{};
    }
    __device__ void land(const Transit& transit) {
        UNROLLED for (int copy = 0; copy < COPIES; copy++)
            if (has(copy)) *own_chunk(copy) = transit.chunks[copy];
    }
#endif
};

// B: the rows from `first` to `end` of a plain matrix at matrix[start], with zeros after them and from column `columns` on.
struct Rows {
    const unsigned short* matrix;
    int start, pitch, first, end, columns;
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

    // next_in_a(copy, k) gives the Source of this thread's chunk of the terms from k. It is called for each in turn.
    template <class Next>
    __device__ void run(Stage (&stages)[STAGES], const unsigned short* a, Next next_in_a, const Rows& b) {
        typename TileA::Transit of_a;
        typename TileB::Transit of_b;
        const int b_end = TileB::own_column() < b.columns ? b.end - TileB::own_row(0) : 0;
        const unsigned b_start = b.start + TileB::own_row(0) * b.pitch + TileB::own_column();
        const auto fetch = [&](Stage& stage, int k) {
            UNROLLED for (int copy = 0; copy < TileA::COPIES; copy++) stage.a.fetch(of_a, copy, a, next_in_a(copy, k));
            UNROLLED for (int copy = 0; copy < TileB::COPIES; copy++) {
                const unsigned offset = unsigned(k + copy * TileB::ROW_STEP) * b.pitch + b_start;
                stage.b.fetch(of_b, copy, b.matrix, {offset, k + copy * TileB::ROW_STEP < b_end});
            }
            commit_copies();
        };
        const auto land = [&](Stage& stage) { stage.a.land(of_a), stage.b.land(of_b); };
        UNROLLED for (int ahead = 0; ahead < STAGES - 1; ahead++) fetch(stages[ahead], b.first + ahead * TERMS), land(stages[ahead]);
        // A whole turn of the ring is unrolled, so that a stage's place is a constant in each instruction.
        for (int k = b.first; k < b.end;)
            UNROLLED for (int current = 0; current < STAGES; current++, k += TERMS) {
                if (k >= b.end) break;
                Stage& spent = stages[(current + STAGES - 1) % STAGES];
                wait_for_copies<STAGES - 2>();
                __syncthreads();  // the current stage is whole, and nobody still reads the spent one
                fetch(spent, k + (STAGES - 1) * TERMS);
                UNROLLED for (int term = 0; term < TERMS; term += 16) add_sixteen(stages[current], term);
                land(spent);
            }
        wait_for_copies<0>();  // the last stages are zeros, which must not land on the space's next use
    }

    __device__ void add_sixteen(Stage& stage, int term) {
        unsigned a[4], b[2][4];
        const int down = lane() % 16, across = lane() / 16 * 8;  // the four matrices go down first, then across
        const unsigned in_b = TileB::place(down, warp_column() + across);
        const unsigned in_a = TRANSPOSED ? TileA::place(across + down % 8, warp_row() + down / 8 * 8)
                                         : TileA::place(warp_row() + down, across);
        UNROLLED for (int j = 0; j < 2; j++) load_matrices<true>(b[j], stage.b.at(in_b, term, 16 * j));
        UNROLLED for (int i = 0; i < PIECES_DOWN; i++) {
            load_matrices<TRANSPOSED>(a, TRANSPOSED ? stage.a.at(in_a, term, 16 * i) : stage.a.at(in_a, 16 * i, term));
            UNROLLED for (int j = 0; j < 4; j++) multiply_add(sums[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
        }
    }
};
