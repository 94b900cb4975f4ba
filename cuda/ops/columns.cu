// Column sums in a fixed order: bands of rows first, then the bands.
#include "cuda/ops/columns.cuh"

namespace {

constexpr int BLOCK_PACKS = 8, BLOCK_ROWS = 32; // a block's threads, across and down
constexpr int BLOCK_COLUMNS = BLOCK_PACKS * PACK;
constexpr int BAND_ROWS = 512, MAX_BANDS = 64;

// Band b of the gridDim.y is summed into row b of `to`.
template <typename T>
__global__ void __launch_bounds__(BLOCK_PACKS *BLOCK_ROWS)
    columns_kernel(float *to, bool accumulate, const void *matrix, int64_t rows, int width,
                   int64_t stride) {
    __shared__ __align__(16) float partials[BLOCK_ROWS][BLOCK_COLUMNS];
    int first = blockIdx.x * BLOCK_COLUMNS, column = first + threadIdx.x * PACK;
    pack sums = {};
    if (column < width) {
#pragma unroll 4
        for (int64_t row = blockIdx.y * BLOCK_ROWS + threadIdx.y; row < rows;
             row += gridDim.y * BLOCK_ROWS) {
            pack values = pack_load<T>(matrix, row * stride + column);
            for (int i = 0; i < PACK; i++)
                sums[i] += values[i];
        }
    }
    pack_store<float>(partials[threadIdx.y], threadIdx.x * PACK, sums);
    __syncthreads();

    int mine = threadIdx.y * BLOCK_PACKS + threadIdx.x;
    if (mine >= BLOCK_COLUMNS || first + mine >= width)
        return;
    float sum = 0;
    for (const float *partial : partials)
        sum += partial[mine];
    float *result = to + static_cast<int64_t>(blockIdx.y) * width + first + mine;
    *result = accumulate ? *result + sum : sum;
}

launch_shape shape_for(int width, unsigned bands) {
    return {dim3(blocks_for(width, BLOCK_COLUMNS), bands), dim3(BLOCK_PACKS, BLOCK_ROWS)};
}

} // namespace

void columns_add(cuda_context *context, float *to, const void *matrix, int64_t rows, int width,
                 int64_t stride) {
    if (rows == 0 || width == 0)
        return;
    int64_t room = WORKSPACE_BYTES / sizeof(float) / width;
    int bands = static_cast<int>(smaller(divide_up(rows, BAND_ROWS), smaller(MAX_BANDS, room)));
    auto kernel = FOR_DTYPE(context, columns_kernel);
    if (bands <= 1) {
        cuda_launch(context, kernel, shape_for(width, 1), to, true, matrix, rows, width, stride);
        return;
    }
    float *partials = static_cast<float *>(context->workspace);
    cuda_launch(context, kernel, shape_for(width, bands), partials, false, matrix, rows, width,
                stride);
    columns_add_partials(context, to, partials, bands, width);
}

void columns_add_partials(cuda_context *context, float *to, const float *partials, int rows,
                          int width) {
    cuda_launch(context, columns_kernel<float>, shape_for(width, 1), to, true, partials, rows,
                width, width);
}
