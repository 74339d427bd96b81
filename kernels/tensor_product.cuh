// A block's pieces of a matrix product on the tensor cores: halves in, float sums out.
// Tiles stream through shared memory in a ring of stages, several of which are on their way while one is multiplied.
#pragma once

#include "tensor_tile.cuh"

constexpr int BAND = 32;  // columns of the product: four of the instructions' 16x8 pieces, side by side

// A thread has eight columns of a band: 8 j + 2 t and the next, for j < 4. Where the output takes wide accesses, the
// weights are so ordered that those are neighbouring filters.
__device__ inline int filter_in_band(int column, bool aligned) {
    return aligned ? column % 8 / 2 * 8 + column / 8 * 2 + column % 2 : column;
}

// The fields of Tiling in darknet_py/backends/cuda/tilings.py, which lists those in use.
template <bool WARPGROUPS_, int M_, int N_, int TERMS_, int STAGES_, int LAG_, bool CACHED_>
struct Tiling {
    static constexpr bool WARPGROUPS = WARPGROUPS_, CACHED = CACHED_;
    static constexpr int M = M_, N = N_, TERMS = TERMS_, STAGES = STAGES_, LAG = LAG_;
};

// sums[M][N] += A @ B. The tiles of B are [term][N]. Those of A are [M][term] or, if TRANSPOSED, [term][M].
// Operands say where this thread's chunks of a stage are, with in_a(copy) and in_b(copy), which are called
// for each copy in turn. Their step() then moves on to the next stage, which may belong to the next product.
template <class T, bool TRANSPOSED>
struct Product {
    static constexpr int M = T::M, N = T::N, TERMS = T::TERMS, STAGES = T::STAGES;
    using TileA = Tile<TRANSPOSED ? TERMS : M, TRANSPOSED ? M : TERMS>;
    using TileB = Tile<TERMS, N>;
    struct Stage {
        TileA a;
        TileB b;
    };
    static constexpr int AHEAD = STAGES - 1 - T::LAG;  // stages on their way
    static constexpr int BANDS = T::WARPGROUPS ? N / BAND : 1;  // that a warp has
    static constexpr int WARPS_ACROSS = N / BAND / BANDS, WARPS_DOWN = THREADS / 32 / WARPS_ACROSS;
    static constexpr int PIECES_DOWN = M / WARPS_DOWN / 16, ROWS = 2 * PIECES_DOWN;  // that a thread has

    float sums[PIECES_DOWN][4 * BANDS][4];
    int current = 0;  // stage
    const unsigned warpgroup = T::WARPGROUPS ? same_in_warp(threadIdx.x / 128) : 0;

    // Of this thread's ROWS rows, and its eight columns in each band.
    __device__ float& sum(int row, int band, int column) { return sums[row / 2][4 * band + column / 2][row % 2 * 2 + column % 2]; }
    __device__ static int row(int own) { return piece_row(own / 2) + own % 2 * 8 + lane() / 4; }
    __device__ static int band_column(int band) { return (threadIdx.x / 32 % WARPS_ACROSS + band) * BAND; }
    __device__ static int column_in_band(int own) { return own / 2 * 8 + lane() % 4 * 2 + own % 2; }

    __device__ static int lane() { return threadIdx.x % 32; }
    __device__ static int warp_down() { return threadIdx.x / 32 / WARPS_ACROSS; }
    __device__ static int piece_row(int piece) {
        return 16 * (T::WARPGROUPS ? piece * WARPS_DOWN + warp_down() : warp_down() * PIECES_DOWN + piece);
    }

    __device__ static Stage& stage(int index) { return reinterpret_cast<Stage*>(block_memory())[index]; }
    __device__ static float* spare_memory() { return reinterpret_cast<float*>(&stage(STAGES)); }

    template <class Visit>
    __device__ void each_sum(Visit visit) {
        UNROLLED for (int i = 0; i < PIECES_DOWN; i++)
            UNROLLED for (int j = 0; j < 16 * BANDS; j++) visit(sums[i][j / 4][j % 4]);
    }
    __device__ void clear() { each_sum([](float& sum) { sum = 0.0f; }); }

    template <class Operands>
    __device__ void start(Operands& operands) {
#pragma unroll 1
        for (int ahead = 0; ahead < AHEAD; ahead++) fill(stage(ahead), operands, [] {});
    }

    // Adds the next `count` stages to the sums, and at least one.
    template <class Operands>
    __device__ void add(Operands& operands, int count) {
        pin_sums();
#pragma unroll 1
        do {
            Stage &whole = stage(current), &spent = stage(current + AHEAD - (current + AHEAD >= STAGES ? STAGES : 0));
            current = current + 1 == STAGES ? 0 : current + 1;
            wait_for_copies<AHEAD - 1>();
            multiply(whole, spent, operands);
        } while (--count > 0);
#if HAS_WARPGROUPS
        if constexpr (T::WARPGROUPS) wait_for_products<0>();
#endif
        pin_sums();
    }

    __device__ void finish() { wait_for_copies<0>(); }  // the last stages are zeros, which must land before the block ends

private:
    template <class Operands, class Work>
    __device__ void fill(Stage& stage, Operands& operands, Work meanwhile) {
        typename TileA::Transit of_a;
        typename TileB::Transit of_b;
        UNROLLED for (int i = 0; i < TileA::COPIES; i++) stage.a.template fetch<T::CACHED>(of_a, i, operands.in_a(i));
        UNROLLED for (int i = 0; i < TileB::COPIES; i++) stage.b.template fetch<T::CACHED>(of_b, i, operands.in_b(i));
        commit_copies();
        meanwhile();
        stage.a.land(of_a), stage.b.land(of_b);
        operands.step();
    }

    // After the barrier, one stage is whole and nobody still reads the spent one.
    template <class Operands>
    __device__ void multiply(Stage& whole, Stage& spent, Operands& operands) {
        if constexpr (!T::WARPGROUPS) {
            __syncthreads();
            fill(spent, operands, [&] { UNROLLED for (int term = 0; term < TERMS; term += 16) add_sixteen(whole, term); });
        } else {
#if HAS_WARPGROUPS
            publish_copies();
            __syncthreads();
            begin_products();
            UNROLLED for (int term = 0; term < TERMS; term += 16)
                UNROLLED for (int i = 0; i < PIECES_DOWN; i++) {
                    const int first = 128 * i + 64 * warpgroup;
                    const auto a = TRANSPOSED ? whole.a.descriptor(term, first) : whole.a.descriptor(first, term);
                    start_product<TRANSPOSED>(sums[i], a, whole.b.descriptor(term, 0));
                }
            commit_products();
            fill(spent, operands, [] {});
            wait_for_products<T::LAG>();
#endif
        }
    }

    __device__ void pin_sums() {
#if HAS_WARPGROUPS
        if constexpr (T::WARPGROUPS) each_sum([](float& sum) { pin(sum); });
#endif
    }

    __device__ void add_sixteen(Stage& stage, int term) {
        unsigned a[4], b[2][4];
        const int down = lane() % 16, across = lane() / 16 * 8;  // the four matrices go down first, then across
        const unsigned in_b = TileB::place(down, band_column(0) + across);
        const unsigned in_a = TRANSPOSED ? TileA::place(across + down % 8, piece_row(0) + down / 8 * 8)
                                         : TileA::place(piece_row(0) + down, across);
        UNROLLED for (int j = 0; j < 2; j++) load_matrices<true>(b[j], stage.b.at(in_b, term, 16 * j));
        UNROLLED for (int i = 0; i < PIECES_DOWN; i++) {
            load_matrices<TRANSPOSED>(a, TRANSPOSED ? stage.a.at(in_a, term, 16 * i) : stage.a.at(in_a, 16 * i, term));
            UNROLLED for (int j = 0; j < 4; j++) multiply_add(sums[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
        }
    }
};
