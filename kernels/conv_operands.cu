// Puts operands into the form that conv_tensor.cu reads. Limited by memory bandwidth.
#include "common.cuh"

#if HAS_TENSOR_CORES
#include "tensor_product.cuh"

// y[pixel][group][padded] as halves, from an x that is floats, unaligned or of odd channels. A thread makes a CHUNK.
KERNEL pad_channels(Values x, Values y, int pixels, int pitch, int groups, int channels, int padded) {
    const int at = element<CHUNK>(pixels * groups * padded);
    if (at < 0) return;
    const int channel = at % padded, start = at / padded / groups * pitch + at / padded % groups * channels + channel;
    Pack<CHUNK> values;
    UNROLLED for (int i = 0; i < CHUNK; i++) values[i] = channel + i < channels ? x[start + i] : 0.0f;
    y.store(at, values);
}

// packed[group][tap][padded channel][filter, padded to WARP_COLUMNS], from master weights with any strides.
// A thread of the product has columns 8 j + 2 t and the next, for j < 4. Those get filters 8 t + 2 j and the next.
// Blocks: (square of 32 channels and 32 filters, tap, group). A square passes through shared memory, so that both
// its reads and its writes are of neighbours.
KERNEL pack_weights(const float* __restrict__ weights, Values packed, int taps_x, int channels, int padded, int filters,
                    int row_stride, int column_stride, int group_stride, int channel_stride, int filter_stride) {
    constexpr int SIDE = WARP_COLUMNS;
    __shared__ float square[SIDE][SIDE + 1];
    const int across = ceil_div(filters, SIDE), tap = blockIdx.y, group = blockIdx.z, fast = threadIdx.x % SIDE;
    const int first_channel = blockIdx.x / across * SIDE, first_filter = blockIdx.x % across * SIDE;
    weights += tap / taps_x * row_stride + tap % taps_x * column_stride + group * group_stride;
    for (int slow = threadIdx.x / SIDE; slow < SIDE; slow += THREADS / SIDE) {
        const int c = filter_stride == 1 ? slow : fast, f = filter_stride == 1 ? fast : slow;
        const int channel = first_channel + c, filter = first_filter + f;
        square[c][f] = channel < channels && filter < filters ? weights[channel * channel_stride + filter * filter_stride] : 0.0f;
    }
    __syncthreads();
    const int source = fast % 8 / 2 * 8 + fast / 8 * 2 + fast % 2;
    for (int c = threadIdx.x / SIDE; c < min(SIDE, padded - first_channel); c += THREADS / SIDE) {
        const int row = (group * gridDim.y + tap) * padded + first_channel + c;
        packed.store(row * across * SIDE + first_filter + fast, square[c][source]);
    }
}
#endif
