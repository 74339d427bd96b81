// The weight gradient on the tensor cores, with operands as in conv_tensor.cu.
#include "patches.cuh"

#if HAS_TENSOR_CORES
#include "tensor_product.cuh"

struct TensorGradient {
    Values x, dy;
    float* result;  // [share][tap][channel][group][filter]. With one share it is the gradient itself, and is added to
    Geometry g;     // of x and dy as they are, padded
    int channels, filters;  // of a group in the result
    int share_size;         // in pixels: a multiple of TERMS
};

// result[tap, channel][filter] = patches^T @ dy. Blocks: (row tile * filter tiles + filter tile, group, share).
template <class P>
struct PatchesAndDeltas {
    using TileA = typename P::TileA;
    using TileB = typename P::TileB;
    const Values x, dy;
    const Geometry& g;
    const int first_row, first_filter, first_pixel;
    int left;  // pixels
    const int own_term = first_row + TileA::own_column(), own_filter = first_filter + TileB::own_column();
    const Tap tap = tap_at(g, own_term, blockIdx.y);
    const int top = g.origin_y + tap.down, left_edge = g.origin_x + tap.across;
    const bool has_term = own_term < g.taps_y * g.taps_x * g.channels;
    int pixel = first_pixel + TileA::own_row(0);
    unsigned own_delta = unsigned(first_pixel + TileB::own_row(0)) * g.groups * g.filters + blockIdx.y * g.filters + own_filter;

    __device__ Source in_a(int copy) const {
        const Pixel output = output_pixel(g, pixel + copy * TileA::ROW_STEP);
        const Pixel seen = {output.image, output.row * g.stride_y + top, output.column * g.stride_x + left_edge};
        const bool exists = has_term & (copy * TileA::ROW_STEP < left - TileA::own_row(0));
        return {x.halves() + unsigned(offset_of(g, seen) + tap.channel), bool(exists & inside(g, seen.row, seen.column))};
    }

    __device__ Source in_b(int copy) const {
        const bool exists = (own_filter < g.filters) & (copy * TileB::ROW_STEP < left - TileB::own_row(0));
        return {dy.halves() + (own_delta + copy * TileB::ROW_STEP * g.groups * g.filters), exists};
    }

    __device__ void step() { left -= P::TERMS, pixel += P::TERMS, own_delta += P::TERMS * g.groups * g.filters; }
};

template <class T>
__device__ __forceinline__ void weight_gradient_tiles(const TensorGradient& a) {
    using P = Product<T, true>;
    const Geometry& g = a.g;
    const int taps = g.taps_y * g.taps_x, tiles_across = ceil_div(g.filters, P::N), first_pixel = blockIdx.z * a.share_size;
    const int first_row = blockIdx.x / tiles_across * P::M, first_filter = blockIdx.x % tiles_across * P::N;
    const int pixels = min(a.share_size, g.images * g.out_height * g.out_width - first_pixel);
    PatchesAndDeltas<P> operands = {a.x, a.dy, g, first_row, first_filter, first_pixel, pixels};
    P product;
    product.start(operands);

    // Visits this thread's pairs of neighbouring sums, with their place in the result and how many of the two exist.
    const auto each_pair = [&](auto visit) {
        UNROLLED for (int own = 0; own < P::ROWS; own++) {
            const int row = first_row + P::row(own), tap = row / g.channels, channel = row % g.channels;
            const int filters = tap < taps && channel < a.channels ? a.filters : 0;
            float* line = a.result + size_t(((blockIdx.z * taps + tap) * a.channels + channel) * g.groups + blockIdx.y) * a.filters;
            UNROLLED for (int j = 0; j < CHUNK * P::BANDS; j += 2) {
                const int filter = first_filter + P::band_column(j / CHUNK) + P::column_in_band(j % CHUNK);
                visit(product.sum(own, j / CHUNK, j % CHUNK), product.sum(own, j / CHUNK, j % CHUNK + 1), line + filter, filters - filter);
            }
        }
    };
    if (gridDim.z > 1) product.clear();
    else each_pair([](float& first, float& second, const float* at, int count) {
        first = count > 0 ? at[0] : 0.0f, second = count > 1 ? at[1] : 0.0f;
    });
    product.add(operands, ceil_div(pixels, P::TERMS));
    product.finish();
    if (a.filters % 2 == 0 && reinterpret_cast<size_t>(a.result) % 8 == 0)
        each_pair([](float first, float second, float* at, int count) {
            if (count > 0) *reinterpret_cast<float2*>(at) = {first, second};
        });
    else
        each_pair([](float first, float second, float* at, int count) {
            if (count > 0) at[0] = first;
            if (count > 1) at[1] = second;
        });
}

#define TILING(name, BLOCKS, ...) \
    KERNEL_WITH(BLOCKS) conv_backward_weights_##name(TensorGradient a) { weight_gradient_tiles<Tiling<__VA_ARGS__>>(a); }
#include "tilings.cuh"  // rendered from darknet_py/backends/cuda/tilings.py
#undef TILING
#endif
