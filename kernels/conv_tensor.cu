// Convolution and its gradients as implicit products on the tensor cores, for sm_80 and later.
// Operands are halves, with whole CHUNKs of channels in each group: see conv_operands.cu. Limited by mma.sync.
#include "epilogue.cuh"
#include "patches.cuh"

#if HAS_TENSOR_CORES
#include "tensor_product.cuh"

struct TensorConvolution {
    Output out;
    Values x, weights;  // the weights are from pack_weights
    Geometry g;
    int aligned;  // whether the output takes wide accesses
};

// Follows a column of the matrix of patches from stage to stage, without dividing.
struct TapWalk {
    int a = 0, b = 0, channel = 0;

    __device__ void advance(const Geometry& g, int terms) {
        for (channel += terms; channel >= g.channels; channel -= g.channels)
            if (++b == g.taps_x) a++, b = 0;
    }
};

// Adds the threads' sums and squares over the block's rows. `space` is shared memory that the product is done with.
template <class P, int N>
__device__ inline void write_statistics(Finisher<CHUNK>& own, float* space, float* partials, int filters, int columns) {
    __syncthreads();
    UNROLLED for (int i = 0; i < 2 * CHUNK; i++) {
        float sum = i < CHUNK ? own.sums[i % CHUNK] : own.squares[i % CHUNK];
        UNROLLED for (int apart = 4; apart < 32; apart *= 2) sum += __shfl_xor_sync(~0u, sum, apart);
        if (P::lane() < 4) space[(2 * P::warp_down() + i / CHUNK) * N + P::warp_column() + P::lane() * CHUNK + i % CHUNK] = sum;
    }
    __syncthreads();
    const int which = threadIdx.x / N, column = threadIdx.x % N;
    if (which >= 2 || column >= columns) return;
    float total = 0.0f;
    UNROLLED for (int warp = 0; warp < P::WARPS_DOWN; warp++) total += space[(2 * warp + which) * N + column];
    partials[which * filters + column] = total;
}

// y[pixel][filter] = patches @ weights. Blocks: (pixel tile * filter tiles + filter tile, group), so that those which
// share their patches run together.
template <int M, int N>
__device__ inline void convolve_tiles(const TensorConvolution& a) {
    using P = Product<M, N, false>;
    __shared__ typename P::Stage stages[P::STAGES];
    const Geometry& g = a.g;
    const int pixels = g.images * g.out_height * g.out_width, depth = g.taps_y * g.taps_x * g.channels;
    const int tiles_across = ceil_div(g.filters, N), share = blockIdx.x / tiles_across, group = blockIdx.y;
    const int first_pixel = share * M, first_filter = blockIdx.x % tiles_across * N;
    const int pitch = ceil_div(g.filters, WARP_COLUMNS) * WARP_COLUMNS;
    const unsigned short* weights = a.weights.halves() + group * depth * pitch + first_filter;

    Pixel corners[P::TileA::COPIES];
    UNROLLED for (int copy = 0; copy < P::TileA::COPIES; copy++)
        corners[copy] = corner_of(g, min(first_pixel + P::TileA::own_row(copy), pixels - 1));
    TapWalk walk;
    walk.advance(g, P::TileA::own_column());
    P product;
    product.run(stages, 0, depth, [&](typename P::Stage& stage, int k) {
        const Tap tap = {walk.a * g.step_y, walk.b * g.step_x, group * g.channels + walk.channel};
        UNROLLED for (int copy = 0; copy < P::TileA::COPIES; copy++)
            stage.a.fetch(copy, a.x.halves(), walk.a < g.taps_y ? patch_offset(g, corners[copy], tap) : -1);
        stage.b.fetch_rows(weights, pitch, k, depth, pitch - first_filter);
        walk.advance(g, TERMS);
    });

    // The weights' columns are so ordered that a thread's eight are neighbouring filters.
    const int filter = first_filter + P::warp_column() + P::lane() % 4 * CHUNK, channel = group * g.filters + filter;
    const auto each_row = [&](auto write) {
        UNROLLED for (int i = 0; i < 2 * P::PIECES_DOWN; i++) {
            const int pixel = first_pixel + P::row(i / 2, i % 2);
            Pack<CHUNK> sums;
            UNROLLED for (int j = 0; j < CHUNK; j++) sums[j] = product.sums[i / 2][j / 2][i % 2 * 2 + j % 2];
            if (pixel < pixels && filter < g.filters) write(output_offset(g, a.out, pixel), sums);
        }
    };
    if (!a.aligned) {
        each_row([&](int offset, const Pack<CHUNK>& sums) {
            UNROLLED for (int j = 0; j < CHUNK; j++)
                if (filter + j < g.filters) Finisher<1>(a.out, channel + j).write(offset, filled<1>(sums[j]));
        });
        return;
    }
    Finisher<CHUNK> finisher(a.out, filter < g.filters ? channel : 0);
    each_row([&](int offset, const Pack<CHUNK>& sums) { finisher.write(offset, sums); });
    if (!a.out.partials) return;
    const int filters = g.groups * g.filters;
    float* partials = a.out.partials.floats() + 2 * share * filters + group * g.filters + first_filter;
    write_statistics<P, N>(finisher, reinterpret_cast<float*>(stages), partials, filters, g.filters - first_filter);
}

struct TensorGradient {
    Values x, dy;
    float* result;  // [share][tap][channel][group][filter]. With one share it is the gradient itself, and is added to
    Geometry g;     // of x and dy as they are, padded
    int channels, filters;  // of a group in the result
    int share_size;         // in pixels: a multiple of TERMS
};

// Moves a pixel on by `step`, which pixel_at made of a count.
__device__ inline void advance(Pixel& p, Pixel step, int height, int width) {
    p = {p.image + step.image, p.row + step.row, p.column + step.column};
    if (p.column >= width) p.column -= width, p.row++;
    if (p.row >= height) p.row -= height, p.image++;
}

// result[tap, channel][filter] = patches^T @ dy. Blocks: (row tile * filter tiles + filter tile, group, share).
template <int M, int N>
__device__ inline void weight_gradient_tiles(const TensorGradient& a) {
    using P = Product<M, N, true>;
    __shared__ typename P::Stage stages[P::STAGES];
    const Geometry& g = a.g;
    const int taps = g.taps_y * g.taps_x, depth = taps * g.channels, tiles_across = ceil_div(g.filters, N), group = blockIdx.y;
    const int first_row = blockIdx.x / tiles_across * M, first_filter = blockIdx.x % tiles_across * N;
    const int first = blockIdx.z * a.share_size, end = min(first + a.share_size, g.images * g.out_height * g.out_width);
    const unsigned short* dy = a.dy.halves() + group * g.filters + first_filter;

    const int own_term = first_row + P::TileA::own_column();
    const Tap tap = tap_at(g, own_term, group);
    const Pixel step = pixel_at(P::TileA::ROW_STEP, g.out_height, g.out_width);
    Pixel pixel = pixel_at(first + P::TileA::own_row(0), g.out_height, g.out_width);
    P product;
    product.run(stages, first, end, [&](typename P::Stage& stage, int k) {
        UNROLLED for (int copy = 0; copy < P::TileA::COPIES; copy++) {
            const bool wanted = own_term < depth && k + P::TileA::own_row(copy) < end;
            stage.a.fetch(copy, a.x.halves(), wanted ? patch_offset(g, corner_of(g, pixel), tap) : -1);
            advance(pixel, step, g.out_height, g.out_width);
        }
        stage.b.fetch_rows(dy, g.groups * g.filters, k, end, g.filters - first_filter);
    });

    UNROLLED for (int i = 0; i < 2 * P::PIECES_DOWN; i++) {
        const int row = first_row + P::row(i / 2, i % 2), channel = row % g.channels;
        if (row >= depth || channel >= a.channels) continue;
        float* result = a.result + (((blockIdx.z * taps + row / g.channels) * a.channels + channel) * g.groups + group) * a.filters;
        UNROLLED for (int j = 0; j < 8; j++) {
            const int filter = first_filter + P::column(j / 2) + j % 2;
            if (filter < a.filters)
                result[filter] = product.sums[i / 2][j / 2][i % 2 * 2 + j % 2] + (gridDim.z == 1 ? result[filter] : 0.0f);
        }
    }
}

// Two blocks share a multiprocessor, so that one multiplies while the other starts or ends.
#define TILE_SHAPE(M, N)                                                                                                \
    extern "C" __global__ void __launch_bounds__(THREADS, 2) conv_tensor_##M##x##N(TensorConvolution a) {               \
        convolve_tiles<M, N>(a);                                                                                        \
    }                                                                                                                   \
    extern "C" __global__ void __launch_bounds__(THREADS, 2) conv_backward_weights_tensor_##M##x##N(TensorGradient a) { \
        weight_gradient_tiles<M, N>(a);                                                                                 \
    }
TILE_SHAPE(128, 128)
TILE_SHAPE(128, 64)
TILE_SHAPE(128, 32)
TILE_SHAPE(64, 64)
#endif
