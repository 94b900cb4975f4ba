// The operations on flat arrays: the optimizer's step, and what surrounds it.
#include "common/base/random.h"
#include "cuda/ops/block.cuh"
#include "cuda/table.cuh"

namespace {

constexpr int THREADS = 256;
// A thread takes four elements, so that a warp's fp32 accesses are whole lines. Host memory is
// read at the speed of the bus only so.
constexpr int QUAD = 4;
constexpr int SQUARE_BLOCKS = 1024;

struct alignas(16) quad {
    float values[QUAD];
};

DEVICE int64_t quad_index() {
    return static_cast<int64_t>(blockIdx.x) * THREADS + threadIdx.x;
}

launch_shape quad_shape(int64_t count) {
    return {blocks_for(count, THREADS * QUAD), THREADS};
}

DEVICE quad quad_load(const void *array, int64_t index, dtype type = DTYPE_FP32) {
    if (type == DTYPE_FP32)
        return static_cast<const quad *>(array)[index];
    uint2 bits = static_cast<const uint2 *>(array)[index];
    float2 low = type == DTYPE_BF16 ? pair_widen<bf16>(bits.x) : pair_widen<fp16>(bits.x);
    float2 high = type == DTYPE_BF16 ? pair_widen<bf16>(bits.y) : pair_widen<fp16>(bits.y);
    return {{low.x, low.y, high.x, high.y}};
}

DEVICE void quad_store(void *array, int64_t index, const quad &from, dtype type = DTYPE_FP32) {
    auto [a, b, c, d] = from.values;
    if (type == DTYPE_FP32)
        static_cast<float4 *>(array)[index] = {a, b, c, d};
    else if (type == DTYPE_BF16)
        static_cast<uint2 *>(array)[index] = {pair_round<bf16>(a, b), pair_round<bf16>(c, d)};
    else
        static_cast<uint2 *>(array)[index] = {pair_round<fp16>(a, b), pair_round<fp16>(c, d)};
}

__global__ void adamw_kernel(const adamw op, dtype type) {
    int64_t index = quad_index();
    if (index >= op.count / QUAD)
        return;
    quad gradients = quad_load(op.gradient, index), masters = quad_load(op.master, index);
    quad firsts = quad_load(op.first, index), seconds = quad_load(op.second, index);
    for (int i = 0; i < QUAD; i++) {
        float g = op.gradient_scale * gradients.values[i];
        float &first = firsts.values[i], &second = seconds.values[i], &master = masters.values[i];
        first = op.beta1 * first + (1 - op.beta1) * g;
        second = op.beta2 * second + (1 - op.beta2) * g * g;
        master = master * (1 - op.learning_rate * op.weight_decay) -
                 op.learning_rate * (first / op.correction1) /
                     (sqrtf(second / op.correction2) + op.epsilon);
    }
    quad_store(op.first, index, firsts);
    quad_store(op.second, index, seconds);
    quad_store(op.master, index, masters);
    quad_store(op.weights, index, masters, type);
}

__global__ void fill_random_kernel(const fill_random op) {
    int64_t index = quad_index();
    if (index >= op.count / QUAD)
        return;
    quad noise;
    for (int i = 0; i < QUAD; i++) {
        uint64_t counter = op.first + index * QUAD + i;
        noise.values[i] = op.scale * (op.uniform ? 2 * random_uniform(op.key, counter) - 1
                                                 : random_bell(op.key, counter));
    }
    quad_store(op.to, index, noise, op.dtype);
}

__global__ void convert_kernel(void *to, dtype to_type, const void *from, dtype from_type,
                               int64_t count) {
    int64_t index = quad_index();
    if (index < count / QUAD)
        quad_store(to, index, quad_load(from, index, from_type), to_type);
}

__global__ void blend_kernel(float *to, float keep, const float *from, float take, int64_t count) {
    int64_t index = quad_index();
    if (index >= count / QUAD)
        return;
    quad result = quad_load(to, index), taken = quad_load(from, index);
    for (int i = 0; i < QUAD; i++)
        result.values[i] = keep * result.values[i] + take * taken.values[i];
    quad_store(to, index, result);
}

// In fp64, where no square of a finite float overflows.
__global__ void squares_kernel(double *sums, const float *values, int64_t count) {
    __shared__ double partials[WARP];
    double sum = 0;
#pragma unroll 4
    for (int64_t index = quad_index(); index < count / QUAD; index += SQUARE_BLOCKS * THREADS) {
        quad loaded = quad_load(values, index);
        for (double value : loaded.values)
            sum = fma(value, value, sum);
    }
    sum = block_sum(sum, partials);
    if (threadIdx.x == 0)
        sums[blockIdx.x] = sum;
}

__global__ void total_kernel(double *total, const double *sums) {
    __shared__ double partials[WARP];
    double sum = block_sum(sums[threadIdx.x], partials);
    if (threadIdx.x == 0)
        *total += sum;
}

} // namespace

void cuda_adamw(backend *base, const adamw *op) {
    cuda_launch(cuda_of(base), adamw_kernel, quad_shape(op->count), *op, base->dtype);
}

void cuda_fill_random(backend *base, const fill_random *op) {
    cuda_launch(cuda_of(base), fill_random_kernel, quad_shape(op->count), *op);
}

void cuda_convert(backend *base, void *to, dtype to_dtype, const void *from, dtype from_dtype,
                  int64_t count) {
    cuda_launch(cuda_of(base), convert_kernel, quad_shape(count), to, to_dtype, from, from_dtype,
                count);
}

void cuda_blend(backend *base, float *to, float keep, const float *from, float take,
                int64_t count) {
    cuda_launch(cuda_of(base), blend_kernel, quad_shape(count), to, keep, from, take, count);
}

void cuda_sum_squares(backend *base, double *total, const float *values, int64_t count) {
    cuda_context *context = cuda_of(base);
    double *sums = static_cast<double *>(context->workspace);
    cuda_launch(context, squares_kernel, {SQUARE_BLOCKS, THREADS}, sums, values, count);
    cuda_launch(context, total_kernel, {1, SQUARE_BLOCKS}, total, sums);
}
