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

// packed[group][tile][tap][padded channel][filter of the tile], from master weights with any strides.
struct Packing {
    const float* weights;
    Values packed;
    int blocks;  // [group][tap][square of 32 channels and 32 filters]
    int taps_x, taps, channels, padded, filters, tile_filters;
    int row_stride, column_stride, group_stride, channel_stride, filter_stride;
    int aligned;  // as in TensorConvolution
};

constexpr int PACKINGS = 16;  // in one launch
struct Packings {
    Packing each[PACKINGS];
};

// A square passes through shared memory, so that both its reads and its writes are of neighbours.
KERNEL pack_weights(Packings all) {
    __shared__ float square[BAND][BAND + 1];
    int which = 0, block = blockIdx.x;
    while (block >= all.each[which].blocks) block -= all.each[which++].blocks;
    const Packing a = all.each[which];
    const int tiles = ceil_div(a.filters, a.tile_filters), across = tiles * a.tile_filters / BAND, squares = ceil_div(a.padded, BAND) * across;
    const int matrix = block / squares, tap = matrix % a.taps;
    const int first_channel = block % squares / across * BAND, first_filter = block % across * BAND;
    const float* weights = a.weights + tap / a.taps_x * a.row_stride + tap % a.taps_x * a.column_stride + matrix / a.taps * a.group_stride;
    UNROLLED for (int turn = 0; turn < BAND * BAND / THREADS; turn++) {
        const int fast = threadIdx.x % BAND, slow = (turn * THREADS + threadIdx.x) / BAND;
        const int c = a.filter_stride == 1 ? slow : fast, f = a.filter_stride == 1 ? fast : slow;
        const int channel = first_channel + c, filter = first_filter + f;
        square[c][f] = channel < a.channels && filter < a.filters ? weights[channel * a.channel_stride + filter * a.filter_stride] : 0.0f;
    }
    __syncthreads();
    const int c = threadIdx.x / 8, first = threadIdx.x % 8 * 4;
    Pack<4> values;
    UNROLLED for (int i = 0; i < 4; i++) values[i] = square[c][filter_in_band(first + i, a.aligned)];
    const int row = ((matrix / a.taps * tiles + first_filter / a.tile_filters) * a.taps + tap) * a.padded + first_channel + c;
    if (first_channel + c < a.padded) Halves{a.packed.tagged}.store(row * a.tile_filters + first_filter % a.tile_filters + first, values);
}
#endif
