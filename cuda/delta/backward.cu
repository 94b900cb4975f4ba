// DeltaNet's backward pass: the order of its steps, and the first and the last of them, which are
// the gated norm and the convolution.
#include "cuda/delta/layout.cuh"
#include "cuda/ops/columns.cuh"
#include "cuda/table.cuh"

namespace {

// Each leaves one row of partial sums of a weight's gradient.
constexpr int NORM_BLOCKS = 1024, CONVOLUTION_BANDS = 128;
constexpr int CONVOLUTION_THREADS = 128;

// Replaces O with its gradient divided by sqrt(key_size), and writes that of z. HEAD_PACKS threads
// take a value head of a row at a time.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 4)
    norm_backward_kernel(const __grid_constant__ delta_launch call, const void *dy,
                         void *d_projected, float *partials) {
    auto &sums = block_memory<float[SIDE][MAX_DELTA_SIZE]>();
    const delta_shape &shape = call.shape;
    bool inside = pack_column() < shape.value_size;
    pack weight =
        pack_widen<T>(bits_load(static_cast<const T *>(call.norm) + pack_column(), inside));
    pack d_weight = {};
    for (int64_t first = blockIdx.x * SIDE; first < call.rows * shape.value_heads;
         first += gridDim.x * SIDE) {
        int64_t item = first + pack_row(), row = item / shape.value_heads;
        int64_t at = item * shape.value_size + pack_column();
        int64_t z_at = at + row * (call.columns.width - call.value_width) + call.columns.z;
        bool valid = inside && row < call.rows;
        T *outputs = call.part<T>(call.parts.outputs) + at;
        pack o = pack_widen<T>(bits_load(outputs, valid));
        pack z = pack_widen<T>(bits_load(static_cast<const T *>(call.projected) + z_at, valid));
        pack d = pack_widen<T>(bits_load(static_cast<const T *>(dy) + at, valid));
        float scale = norm_scale(call, o);
        pack gate = pack_silu(z);
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            o[i] *= scale;
            d_weight[i] = fmaf(d[i] * gate[i], o[i], d_weight[i]);
            z[i] = d[i] * o[i] * weight[i] * silu_slope(z[i]);
            d[i] *= gate[i] * weight[i];
        }
        float along = head_dot(d, o) / shape.value_size;
#pragma unroll
        for (int i = 0; i < PACK; i++)
            d[i] = scale * output_scale(shape) * fmaf(-along, o[i], d[i]);
        if (valid) {
            bits_store(outputs, pack_round<T>(d));
            bits_store(static_cast<T *>(d_projected) + z_at, pack_round<T>(z));
        }
    }
    pack_store<float>(sums[pack_row()], pack_column(), d_weight);
    __syncthreads();
    int column = threadIdx.x;
    if (column >= shape.value_size)
        return;
    float sum = 0;
    for (const float *row : sums)
        sum += row[column];
    partials[blockIdx.x * shape.value_size + column] = sum;
}

// The gradients of the sums that follow a token, the nearest first.
struct later_sums {
    pack packs[DELTA_TAPS - 1] = {};

    template <typename T>
    DEVICE void add(const delta_launch &call, int64_t row, int count, int column) {
#pragma unroll
        for (int i = 0; i < DELTA_TAPS - 1; i++) {
            const T *from = call.part<T>(call.parts.d_mixed) + (row + i) * call.columns.z + column;
            pack d = pack_widen<T>(bits_load(from, i < count));
#pragma unroll
            for (int j = 0; j < PACK; j++)
                packs[i][j] += d[j];
        }
    }
};

// What follows a chunk: its segment's next rows, and the first rows of those that fork there.
template <typename T>
DEVICE later_sums sums_after(const delta_launch &call, const chunk_place &chunk, int column) {
    int done = chunk.offset + SIDE;
    later_sums later;
    later.add<T>(call, chunk.row + SIDE, chunk.segment.length - done, column);
    if (chunk.segment.past || done % PAGE_TOKENS)
        return later;
    for (int i = chunk.index + 1; i < call.segment_count && call.segments[i].past; i++)
        if (call.segments[i].past == done)
            later.add<T>(call, call.segments[i].start, call.segments[i].length, column);
    return later;
}

// A thread for each pack of channels. A band of them takes every gridDim.y-th chunk, last row
// first.
template <typename T>
__global__ void __launch_bounds__(CONVOLUTION_THREADS)
    convolution_backward_kernel(const __grid_constant__ delta_launch call, int numbers,
                                void *d_projected, float *partials) {
    constexpr int ROWS_AT_ONCE = 4;
    int column = (blockIdx.x * CONVOLUTION_THREADS + threadIdx.x) * PACK;
    if (column >= call.columns.z)
        return;
    pack_taps taps = taps_load<T>(call.taps, column);
    pack d_taps[DELTA_TAPS] = {}; // in the order of `taps`
    for (int number = blockIdx.y; number < numbers; number += gridDim.y) {
        chunk_place chunk = chunk_find(call, number);
        if (chunk.count <= 0)
            continue;
        later_sums later = sums_after<T>(call, chunk, column);
        for (int end = SIDE; end > 0; end -= ROWS_AT_ONCE) {
            uint4 inputs[ROWS_AT_ONCE], d_sums[ROWS_AT_ONCE];
#pragma unroll
            for (int back = 0; back < ROWS_AT_ONCE; back++) {
                int token = end - 1 - back;
                int64_t row = chunk.row + token;
                inputs[back] = bits_load(call.projected_row<T>(row) + column, token < chunk.count);
                d_sums[back] =
                    bits_load(call.part<T>(call.parts.d_mixed) + row * call.columns.z + column,
                              token < chunk.count);
            }
#pragma unroll
            for (int back = 0; back < ROWS_AT_ONCE; back++) {
                pack input = pack_widen<T>(inputs[back]), d_input = {};
                const pack window[DELTA_TAPS] = {later.packs[2], later.packs[1], later.packs[0],
                                                 pack_widen<T>(d_sums[back])};
#pragma unroll
                for (int k = 0; k < PACK * DELTA_TAPS; k++) {
                    int i = k / DELTA_TAPS, tap = k % DELTA_TAPS;
                    d_input[i] = fmaf(tap_at<T>(taps, i, tap), window[tap][i], d_input[i]);
                    d_taps[k / PACK][k % PACK] =
                        fmaf(input[i], window[tap][i], d_taps[k / PACK][k % PACK]);
                }
                later = {{window[3], window[2], window[1]}};
                int token = end - 1 - back;
                if (token < chunk.count)
                    pack_store<T>(d_projected, (chunk.row + token) * call.columns.width + column,
                                  d_input);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < DELTA_TAPS; i++)
        pack_store<float>(partials,
                          (int64_t{blockIdx.y} * call.columns.z + column) * DELTA_TAPS + i * PACK,
                          d_taps[i]);
}

void gated_norm_backward(cuda_context *context, const delta_launch &call,
                         const delta_backward &gradients) {
    auto *partials = static_cast<float *>(context->workspace);
    unsigned blocks = smaller(blocks_for(call.rows * call.shape.value_heads, SIDE), NORM_BLOCKS);
    cuda_launch(context, FOR_DTYPE(context, norm_backward_kernel),
                {blocks, TILE_THREADS, sizeof(float[SIDE][MAX_DELTA_SIZE])}, call, gradients.dy,
                gradients.d_projected, partials);
    if (gradients.d_norm)
        columns_add_partials(context, gradients.d_norm, partials, blocks, call.shape.value_size);
}

void convolution_backward(cuda_context *context, const delta_launch &call,
                          const delta_backward &gradients) {
    auto *partials = static_cast<float *>(context->workspace);
    int width = call.columns.z * DELTA_TAPS, numbers = call.chunk_numbers();
    int64_t room = WORKSPACE_BYTES / sizeof(float) / width;
    unsigned bands = smaller(numbers, smaller(CONVOLUTION_BANDS, room));
    cuda_launch(
        context, FOR_DTYPE(context, convolution_backward_kernel),
        {dim3(blocks_for(call.columns.z, CONVOLUTION_THREADS * PACK), bands), CONVOLUTION_THREADS},
        call, numbers, gradients.d_projected, partials);
    if (gradients.d_taps)
        columns_add_partials(context, gradients.d_taps, partials, bands, width);
}

} // namespace

void cuda_delta_backward(backend *base, const delta_backward *gradients) {
    cuda_context *context = cuda_of(base);
    delta_launch call(gradients->forward);
    if (call.rows == 0)
        return;
    delta_scan(context, call, call.part<void>(call.parts.outputs), true);
    gated_norm_backward(context, call, *gradients);
    delta_scan_back(context, call);
    delta_chunk_gradients(context, call, *gradients);
    convolution_backward(context, call, *gradients);
}
