// Convolution and its gradients as implicit products on the tensor cores, for sm_80 and later, and in fp16 sm_75.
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

// Moves a pixel on by `step`, which pixel_at made of a count, without dividing.
__device__ inline void advance(Pixel& p, Pixel step, int height, int width) {
    p = {p.image + step.image, p.row + step.row, p.column + step.column};
    if (p.column >= width) p.column -= width, p.row++;
    if (p.row >= height) p.row -= height, p.image++;
}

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
    const Rows weights = {a.weights.halves(), group * depth * pitch + first_filter, pitch, 0, depth, pitch - first_filter};

    Pixel corners[P::TileA::COPIES];  // with the corner's offset in place of its image
    UNROLLED for (int copy = 0; copy < P::TileA::COPIES; copy++) {
        corners[copy] = corner_of(g, min(first_pixel + P::TileA::own_row(copy), pixels - 1));
        corners[copy].image = offset_of(g, corners[copy]) + group * g.channels;
    }
    // A term counts as a pixel does, with the tap's row, the tap's column and the channel for digits.
    const int rows_of_taps = depth ? g.taps_y : 0;  // a phase of a stride may meet no tap
    const Pixel step = pixel_at(TERMS, max(g.taps_x, 1), g.channels);
    Pixel term = pixel_at(P::TileA::own_column(), max(g.taps_x, 1), g.channels);
    const auto next_in_x = [&](int copy, int) -> Source {
        const int down = term.image * g.step_y, across = term.row * g.step_x;
        const unsigned offset = corners[copy].image + (down * g.in_width + across) * g.in_pitch + term.column;
        const bool wanted = (term.image < rows_of_taps) & inside(g, corners[copy].row + down, corners[copy].column + across);
        if (copy == P::TileA::COPIES - 1) advance(term, step, g.taps_x, g.channels);
        return {offset, wanted};
    };
    P product;
    product.run(stages, a.x.halves(), next_in_x, weights);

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
        each_row([&](int offset, Pack<CHUNK> sums) {
#pragma unroll 1
            for (int j = 0; j < min(CHUNK, g.filters - filter); j++, sums = rotated(sums, 0.0f))
                Finisher<1>(a.out, channel + j).write(offset, filled<1>(sums[0]));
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

// result[tap, channel][filter] = patches^T @ dy. Blocks: (row tile * filter tiles + filter tile, group, share).
template <int M, int N>
__device__ inline void weight_gradient_tiles(const TensorGradient& a) {
    using P = Product<M, N, true>;
    __shared__ typename P::Stage stages[P::STAGES];
    const Geometry& g = a.g;
    const int taps = g.taps_y * g.taps_x, depth = taps * g.channels, tiles_across = ceil_div(g.filters, N), group = blockIdx.y;
    const int first_row = blockIdx.x / tiles_across * M, first_filter = blockIdx.x % tiles_across * N;
    const int first = blockIdx.z * a.share_size, end = min(first + a.share_size, g.images * g.out_height * g.out_width);
    const Rows dy = {a.dy.halves(), group * g.filters + first_filter, g.groups * g.filters, first, end, g.filters - first_filter};

    const int own_term = first_row + P::TileA::own_column();
    const Tap tap = tap_at(g, own_term, group);
    const Pixel step = pixel_at(P::TileA::ROW_STEP, g.out_height, g.out_width);
    Pixel pixel = pixel_at(first + P::TileA::own_row(0), g.out_height, g.out_width);
    const int own_end = own_term < depth ? end - P::TileA::own_row(0) : 0;
    const int top = g.origin_y + tap.down, left = g.origin_x + tap.across;
    const auto next_in_x = [&](int copy, int k) -> Source {
        const Pixel seen = {pixel.image, pixel.row * g.stride_y + top, pixel.column * g.stride_x + left};
        advance(pixel, step, g.out_height, g.out_width);
        const bool wanted = (k + copy * P::TileA::ROW_STEP < own_end) & inside(g, seen.row, seen.column);
        return {unsigned(offset_of(g, seen) + tap.channel), wanted};
    };
    P product;
    product.run(stages, a.x.halves(), next_in_x, dy);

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

// From sm_80, two blocks share a multiprocessor, so that one multiplies while the other starts or ends.
#define TENSOR_KERNEL KERNEL_WITH(HAS_ASYNC_COPIES ? 2 : 1)
#define TILE_SHAPE(M, N)                                                                  \
    TENSOR_KERNEL conv_tensor_##M##x##N(TensorConvolution a) { convolve_tiles<M, N>(a); } \
    TENSOR_KERNEL conv_backward_weights_tensor_##M##x##N(TensorGradient a) { weight_gradient_tiles<M, N>(a); }
TILE_SHAPE(128, 128)
TILE_SHAPE(128, 64)
TILE_SHAPE(128, 32)
TILE_SHAPE(64, 64)
#endif
