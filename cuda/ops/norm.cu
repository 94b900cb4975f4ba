// Layer norm and RMS norm. A block holds a row in registers, and its size depends on the width
// alone, so a row is summed alike in every batch.
#include "cuda/ops/block.cuh"
#include "cuda/ops/columns.cuh"
#include "cuda/table.cuh"

namespace {

constexpr int MAX_THREADS = 512, MAX_PACKS = 4; // a thread holds 1, 2 or 4 packs
constexpr int MAX_WIDTH = MAX_THREADS * MAX_PACKS * PACK;

DEVICE int column_of(int held) {
    return (held * blockDim.x + threadIdx.x) * PACK;
}

// This thread's part of a row, still packed. It is zero past the width, and for a NULL matrix.
template <typename T, int PACKS> struct held_row {
    uint4 bits[PACKS];

    DEVICE held_row(const void *matrix, int64_t row, int width) {
#pragma unroll
        for (int held = 0; held < PACKS; held++)
            bits[held] =
                matrix && column_of(held) < width
                    ? static_cast<const uint4 *>(matrix)[(row * width + column_of(held)) / PACK]
                    : uint4{};
    }

    DEVICE pack operator[](int held) const {
        return pack_widen<T>(bits[held]);
    }
};

// Adding -0 changes no number, not even a zero's sign.
DEVICE float weight_offset(bool zero_centered) {
    return zero_centered ? 1 : -0.0F;
}

// A prefetch is safe before `dependency_wait`: L2 is coherent.
DEVICE void prefetch(const void *vector, int width) {
    constexpr int LINE_BYTES = 128;
    int byte = threadIdx.x * LINE_BYTES;
    if (vector && byte < 2 * width)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char *>(vector) + byte));
}

template <typename T, int PACKS>
__global__ void __launch_bounds__(MAX_THREADS) norm_kernel(const struct norm op) {
    __shared__ float partials[2][WARP];
    int64_t row = blockIdx.x;
    dependency_trigger();
    if (row == 0) {
        prefetch(op.weight, op.width);
        prefetch(op.bias, op.width);
    }
    dependency_wait();
    held_row<T, PACKS> input(op.x, row, op.width), addend(op.addend, row, op.width);
    held_row<T, PACKS> weight(op.weight, 0, op.width), bias(op.bias, 0, op.width);

    pack x[PACKS];
    float total = 0;
#pragma unroll
    for (int held = 0; held < PACKS; held++) {
        x[held] = input[held];
        if (op.addend && column_of(held) < op.width) {
            for (int i = 0; i < PACK; i++)
                x[held][i] += addend[held][i];
            pack_store<T>(op.sum, row * op.width + column_of(held), x[held]);
            x[held] = pack_widen<T>(pack_round<T>(x[held]));
        }
        for (int i = 0; i < PACK; i++)
            total += x[held][i];
    }
    float mean = op.kind == NORM_LAYER ? block_sum(total, partials[0]) / op.width : 0;

    float squares = 0;
#pragma unroll
    for (int held = 0; held < PACKS; held++)
        for (int i = 0; i < PACK && column_of(held) < op.width; i++) {
            x[held][i] -= mean;
            squares = fmaf(x[held][i], x[held][i], squares);
        }
    float scale = rsqrtf(block_sum(squares, partials[1]) / op.width + op.epsilon);
    float offset = weight_offset(op.zero_centered);

#pragma unroll
    for (int held = 0; held < PACKS; held++) {
        for (int i = 0; i < PACK; i++)
            x[held][i] = fmaf(x[held][i] * scale, weight[held][i] + offset, bias[held][i]);
        if (column_of(held) < op.width)
            pack_store<T>(op.y, row * op.width + column_of(held), x[held]);
    }
    if (op.statistics && threadIdx.x == 0) {
        op.statistics[2 * row] = mean;
        op.statistics[2 * row + 1] = scale;
    }
}

// With n the normed x and g = dy * weight: dx = scale * (g - mean(g) - n * mean(g * n)), where RMS
// norm lacks the mean of g. A block takes every gridDim.x-th row, and leaves its share of the
// weights' gradients in its row of the two partial matrices.
template <typename T, int PACKS>
__global__ void __launch_bounds__(MAX_THREADS)
    norm_backward_kernel(const norm_backward op, float *weight_partials, float *bias_partials) {
    __shared__ float partials[2][2][WARP];
    held_row<T, PACKS> weight(op.weight, 0, op.width);
    float offset = weight_offset(op.zero_centered);
    pack d_weight[PACKS] = {}, d_bias[PACKS] = {};

    int turn = 0;
    for (int64_t row = blockIdx.x; row < op.rows; row += gridDim.x, turn ^= 1) {
        held_row<T, PACKS> x(op.x, row, op.width), dy(op.dy, row, op.width);
        held_row<T, PACKS> bypass(op.bypass, row, op.width);
        float mean = op.statistics[2 * row], scale = op.statistics[2 * row + 1];

        float shift = 0, tilt = 0;
#pragma unroll
        for (int held = 0; held < PACKS; held++)
            for (int i = 0; i < PACK; i++) {
                float normed = (x[held][i] - mean) * scale;
                float g = dy[held][i] * (weight[held][i] + offset);
                shift += g;
                tilt = fmaf(g, normed, tilt);
                d_weight[held][i] = fmaf(dy[held][i], normed, d_weight[held][i]);
                d_bias[held][i] += dy[held][i];
            }
        shift = op.kind == NORM_LAYER ? block_sum(shift, partials[turn][0]) / op.width : 0;
        tilt = block_sum(tilt, partials[turn][1]) / op.width;

#pragma unroll
        for (int held = 0; held < PACKS; held++) {
            pack dx;
            for (int i = 0; i < PACK; i++) {
                float normed = (x[held][i] - mean) * scale;
                float g = dy[held][i] * (weight[held][i] + offset);
                dx[i] = fmaf(scale, fmaf(-normed, tilt, g - shift), bypass[held][i]);
            }
            if (column_of(held) < op.width)
                pack_store<T>(op.dx, row * op.width + column_of(held), dx);
        }
    }

#pragma unroll
    for (int held = 0; held < PACKS; held++) {
        int64_t at = static_cast<int64_t>(blockIdx.x) * op.width + column_of(held);
        if (op.d_weight && column_of(held) < op.width)
            pack_store<float>(weight_partials, at, d_weight[held]);
        if (op.d_bias && column_of(held) < op.width)
            pack_store<float>(bias_partials, at, d_bias[held]);
    }
}

#define FOR_PACKS(context, name, packs)           \
    ((packs) == 1   ? FOR_DTYPE(context, name, 1) \
     : (packs) == 2 ? FOR_DTYPE(context, name, 2) \
                    : FOR_DTYPE(context, name, 4))

struct row_layout {
    int packs;
    unsigned threads;
};

row_layout layout_for(int width, int packs) {
    while (width > MAX_THREADS * packs * PACK)
        packs *= 2;
    return {packs, blocks_for(width, packs * PACK * WARP) * WARP};
}

bool has_work(cuda_context *context, int64_t rows, int width) {
    if (width > MAX_WIDTH)
        cuda_fail(context, "the model is %d wide, and norms take at most %d", width, MAX_WIDTH);
    return rows > 0 && width > 0 && width <= MAX_WIDTH;
}

} // namespace

void cuda_norm(backend *base, const struct norm *op) {
    cuda_context *context = cuda_of(base);
    if (!has_work(context, op->rows, op->width))
        return;
    row_layout layout = layout_for(op->width, 2);
    auto kernel =
        layout.packs == 2 ? FOR_DTYPE(context, norm_kernel, 2) : FOR_DTYPE(context, norm_kernel, 4);
    cuda_launch(context, kernel, {unsigned(op->rows), layout.threads, 0, true}, *op);
}

void cuda_norm_backward(backend *base, const norm_backward *op) {
    cuda_context *context = cuda_of(base);
    if (!has_work(context, op->rows, op->width))
        return;
    row_layout layout = layout_for(op->width, 1);
    int64_t resident = context->processors * divide_up(1024 / layout.packs, layout.threads);
    int64_t room = WORKSPACE_BYTES / (2 * sizeof(float) * op->width);
    int blocks = static_cast<int>(smaller(op->rows, smaller(resident, room)));

    float *weight_partials = static_cast<float *>(context->workspace);
    float *bias_partials = weight_partials + static_cast<int64_t>(blocks) * op->width;
    cuda_launch(context, FOR_PACKS(context, norm_backward_kernel, layout.packs),
                {unsigned(blocks), layout.threads}, *op, weight_partials, bias_partials);
    if (op->d_weight)
        columns_add_partials(context, op->d_weight, weight_partials, blocks, op->width);
    if (op->d_bias)
        columns_add_partials(context, op->d_bias, bias_partials, blocks, op->width);
}
