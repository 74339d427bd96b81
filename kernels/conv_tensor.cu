// Convolution, and so its input gradient, as an implicit product on the tensor cores: from sm_80, and in fp16 sm_75.
// Operands are halves, with whole CHUNKs of channels in each group: see conv_operands.cu.
#include "epilogue.cuh"
#include "patches.cuh"

#if HAS_TENSOR_CORES
#include "tensor_product.cuh"

struct TensorConvolution {
    Output out;
    Values x, weights;  // the weights are from pack_weights
    Geometry g;
    Divisor by_channels, by_taps_x;
    int aligned;  // whether the output takes wide accesses
};

// y[pixel][filter] = patches @ weights. Blocks: (filter tile, share, group), so that those with the same patches run
// together. A block takes every gridDim.y-th tile of pixels, and fetches one while it writes the one before.
template <class P>
struct PatchesAndWeights {
    using TileA = typename P::TileA;
    using TileB = typename P::TileB;
    const TensorConvolution& a;
    const Geometry& g = a.g;
    const int depth = g.taps_y * g.taps_x * g.channels;
    const unsigned own_weights = ((blockIdx.z * gridDim.x + blockIdx.x) * depth + TileB::own_row(0)) * P::N + TileB::own_column();
    unsigned tile = blockIdx.y;
    int done = 0;                  // terms of it
    Pixel corners[TileA::COPIES];  // with the corner's offset in place of its image

    __device__ unsigned pixels() const { return g.images * g.out_height * g.out_width; }

    __device__ void find_corners() {
        UNROLLED for (int copy = 0; copy < TileA::COPIES; copy++) {
            const unsigned pixel = tile * P::M + TileA::own_row(copy);
            corners[copy] = corner_of(g, min(pixel, pixels() - 1));
            corners[copy].image = as_computed(offset_of(g, corners[copy]) + blockIdx.z * g.channels);
            if (pixel >= pixels()) corners[copy].row = -(1 << 30);  // its sums are zeros
        }
    }

    __device__ Source in_a(int copy) const {
        const int term = done + TileA::own_column(), tap = term / a.by_channels, tap_row = tap / a.by_taps_x;
        const int down = tap_row * g.step_y, across = (tap - tap_row * g.taps_x) * g.step_x;
        const int from_corner = as_computed((down * g.in_width + across) * g.in_pitch + term - tap * g.channels);
        const bool seen = inside(g, corners[copy].row + down, corners[copy].column + across);
        return {a.x.halves() + unsigned(corners[copy].image + from_corner), bool((term < depth) & seen)};
    }

    __device__ Source in_b(int copy) const {
        const unsigned short* first = a.weights.halves() + (own_weights + done * P::N);
        return {first + copy * TileB::ROW_STEP * P::N, copy * TileB::ROW_STEP < depth - done - TileB::own_row(0)};
    }

    __device__ void step() {
        if (__builtin_expect((done += P::TERMS) >= depth, 0)) done = 0, tile += gridDim.y, find_corners();
    }
};

// Batch norm's sums over the rows that a block writes, kept as [warp down][sum, sum of squares][filter of the tile].
template <class P>
struct Statistics {
    __device__ static float* of_warp(int which) { return P::spare_memory() + (2 * P::warp_down() + which) * P::N; }

    // A barrier must follow.
    __device__ static void clear() {
        for (int at = threadIdx.x; at < 2 * P::WARPS_DOWN * P::N; at += THREADS) P::spare_memory()[at] = 0.0f;
    }

    __device__ static void add_column(int filter, float sum, float squares) {
        float value = P::lane() < 16 ? sum : squares;
        value += __shfl_xor_sync(~0u, P::lane() < 16 ? squares : sum, 16);
        UNROLLED for (int apart = 4; apart < 16; apart *= 2) value += __shfl_xor_sync(~0u, value, apart);
        if (P::lane() % 16 < 4) of_warp(P::lane() / 16)[filter] += value;
    }

    // Eight lanes have the same columns. In each of three turns, a lane hands half of its values to another.
    __device__ static void add_band(int band, const Pack<CHUNK>& sums, const Pack<CHUNK>& squares) {
        Pack<2 * CHUNK> values;
        UNROLLED for (int i = 0; i < CHUNK; i++) values[i] = sums[i], values[CHUNK + i] = squares[i];
        UNROLLED for (int turn = 0; turn < 3; turn++)
            UNROLLED for (int i = 0, half = CHUNK >> turn; i < CHUNK; i++) {
                if (i >= half) continue;
                const bool upper = P::lane() & 2 * half;
                const float low = values[i], high = values[half + i];
                values[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, 2 * half);
            }
        float* own = of_warp(P::lane() / 16) + P::band_column(band) + P::lane() % 4 * CHUNK + P::lane() / 4 % 4 * 2;
        UNROLLED for (int i = 0; i < 2; i++) own[i] += values[i];
    }

    __device__ static void write(const Geometry& g, float* partials) {
        __syncthreads();
        for (int at = threadIdx.x; at < 2 * P::N; at += THREADS) {
            const int filter = blockIdx.x * P::N + at % P::N;
            float total = 0.0f;
            UNROLLED for (int warp = 0; warp < P::WARPS_DOWN; warp++) total += P::spare_memory()[2 * warp * P::N + at];
            if (filter < g.filters) partials[((2 * blockIdx.y + at / P::N) * g.groups + blockIdx.z) * g.filters + filter] = total;
        }
    }
};

// Writes one tile of y.
template <class P>
struct TileWriter {
    const TensorConvolution& a;
    P& product;
    const unsigned tile;
    const int first_filter = as_computed(blockIdx.x * P::N, tile);

    __device__ int offset(int row) const {  // in y, or -1 past its end
        const unsigned pixel = tile * P::M + P::row(row), pixels = a.g.images * a.g.out_height * a.g.out_width;
        return pixel < pixels ? output_offset(a.g, a.out, pixel) : -1;
    }

    __device__ int filter(int band, int column, bool aligned) const {
        return first_filter + P::band_column(band) + filter_in_band(P::column_in_band(column), aligned);
    }

    __device__ Pack<CHUNK> sums(int row, int band) const {
        Pack<CHUNK> pack;
        UNROLLED for (int j = 0; j < CHUNK; j++) pack[j] = product.sum(row, band, j);
        return pack;
    }

    // For write_plainly. As the sums' first values, all of the addend is on its way at once.
    __device__ void start_from_addend() const {
        UNROLLED for (int row = 0; row < P::ROWS; row++)
            UNROLLED for (int band = 0; band < P::BANDS; band++) {
                const int own = filter(band, 0, true), at = offset(row) + blockIdx.z * a.g.filters + own;
                const Pack<CHUNK> addend = Halves{a.out.addend.tagged}.load<CHUNK>(at, offset(row) >= 0 && own < a.g.filters);
                UNROLLED for (int j = 0; j < CHUNK; j++) product.sum(row, band, j) = addend[j];
            }
    }

    // As in training: aligned halves, with nothing to apply.
    __device__ void write_plainly() const {
        const Halves y = {a.out.y.tagged};
        int offsets[P::ROWS];
        UNROLLED for (int row = 0; row < P::ROWS; row++) offsets[row] = offset(row);
        UNROLLED for (int band = 0; band < P::BANDS; band++) {
            const int own = filter(band, 0, true);
            UNROLLED for (int row = 0; row < P::ROWS; row++)
                if (offsets[row] >= 0 && own < a.g.filters) y.store(offsets[row] + blockIdx.z * a.g.filters + own, sums(row, band));
            if (!a.out.partials) continue;
            Pack<CHUNK> total = {}, squares = {};
            UNROLLED for (int row = 0; row < P::ROWS; row++) {
                const Pack<CHUNK> stored = y.rounded(sums(row, band));
                total = affine(stored, filled<CHUNK>(1.0f), total), squares = affine(stored, stored, squares);
            }
            Statistics<P>::add_band(band, total, squares);
        }
    }

    // Its loops are not unrolled, since every activation is in their code.
    __device__ void write() const {
#pragma unroll 1
        for (int band = 0; band < P::BANDS; band++) {
            Pack<CHUNK> rows[P::ROWS];
            UNROLLED for (int row = 0; row < P::ROWS; row++) {
                Pack<CHUNK> bands[P::BANDS];
                UNROLLED for (int i = 0; i < P::BANDS; i++) bands[i] = sums(row, i);
                rows[row] = picked(bands, band);
            }
            if (a.aligned) write_band(band, rows);
            else write_odd_band(band, rows);
        }
    }

    // No statistics are wanted of these.
    __device__ void write_band(int band, const Pack<CHUNK> (&rows)[P::ROWS]) const {
        if (filter(band, 0, true) >= a.g.filters) return;
        Finisher<CHUNK> finisher(a.out, blockIdx.z * a.g.filters + filter(band, 0, true));
#pragma unroll 1
        for (int row = 0; row < P::ROWS; row++)
            if (offset(row) >= 0) finisher.write(offset(row), picked(rows, row));
    }

    __device__ void write_odd_band(int band, Pack<CHUNK> (&rows)[P::ROWS]) const {
#pragma unroll 1
        for (int column = 0; column < CHUNK; column++) {
            const int own = filter(band, column, false);
            if (own - P::lane() % 4 * 2 >= a.g.filters) return;  // for the whole warp
            Finisher<1> finisher(a.out, blockIdx.z * a.g.filters + min(own, a.g.filters - 1));
            UNROLLED for (int row = 0; row < P::ROWS; row++) {
                if (offset(row) >= 0 && own < a.g.filters) finisher.write(offset(row), filled<1>(rows[row][0]));
                rows[row] = rotated(rows[row], 0.0f);
            }
            if (a.out.partials) Statistics<P>::add_column(own - first_filter, finisher.sums[0], finisher.squares[0]);
        }
    }
};

template <class T>
__device__ __forceinline__ void convolve_tiles(const TensorConvolution& a) {
    using P = Product<T, false>;
    const Output& out = a.out;
    const bool halves = out.y.has_halves() && (!out.addend || out.addend.has_halves());
    const bool plain = a.aligned && halves && !out.scale && !out.shift && out.function == formula::LINEAR;
    PatchesAndWeights<P> operands = {a};
    operands.find_corners();
    P product;
    product.start(operands);
    if (out.partials) Statistics<P>::clear();
    for (unsigned tile = blockIdx.y; tile * P::M < operands.pixels(); tile += gridDim.y) {
        const TileWriter<P> writer = {a, product, tile};
        if (plain && out.addend) writer.start_from_addend();
        else product.clear();
        product.add(operands, ceil_div(operands.depth, P::TERMS));
        if (plain) writer.write_plainly();
        else writer.write(), operands.find_corners();  // again, which frees their registers meanwhile
    }
    product.finish();
    if (out.partials) Statistics<P>::write(a.g, out.partials.floats());
}

#define TILING(name, BLOCKS, ...) \
    KERNEL_WITH(BLOCKS) conv_##name(TensorConvolution a) { convolve_tiles<Tiling<__VA_ARGS__>>(a); }
#include "tilings.cuh"  // rendered from darknet_py/backends/cuda/tilings.py
#undef TILING
#endif
