// To NF4 and back.
#include "cuda/ops/nf4.cuh"
#include "cuda/table.cuh"

namespace {

constexpr int THREADS = 256, THREAD_PACKS = 4;

// A thread for each block of values. It runs once, as a model loads.
__global__ void __launch_bounds__(THREADS) quantize_kernel(const quantize op) {
    int64_t block = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    if (block * NF4_BLOCK >= op.count)
        return;
    alignas(16) float values[NF4_BLOCK];
    alignas(16) uint8_t codes[NF4_BLOCK / 2];
    for (int i = 0; i < NF4_BLOCK; i += PACK)
        pack_store<float>(values, i, pack_load<float>(op.from, block * NF4_BLOCK + i));
    op.to.scales[block] = nf4_quantize_block(values, codes);
    for (int i = 0; i < 2; i++)
        reinterpret_cast<uint4 *>(op.to.codes)[2 * block + i] = reinterpret_cast<uint4 *>(codes)[i];
}

template <typename T>
__global__ void __launch_bounds__(THREADS) dequantize_kernel(const dequantize op) {
    nf4_levels levels;
    int64_t first = int64_t{blockIdx.x} * THREAD_PACKS * THREADS + threadIdx.x;
    int64_t packs = op.count / PACK;
    uint32_t codes[THREAD_PACKS];
    float scales[THREAD_PACKS];
#pragma unroll
    for (int i = 0; i < THREAD_PACKS; i++) {
        int64_t pack = smaller(first + i * THREADS, packs - 1);
        codes[i] = __ldcs(reinterpret_cast<const uint32_t *>(op.from.codes) + pack);
        scales[i] = __ldg(op.from.scales + pack / (NF4_BLOCK / PACK));
    }
#pragma unroll
    for (int i = 0; i < THREAD_PACKS; i++) {
        auto pair = [&](int byte) { return levels.pair<T>(codes[i] >> 8 * byte, scales[i]); };
        uint4 values = {pair(0), pair(1), pair(2), pair(3)};
        if (first + i * THREADS < packs)
            static_cast<uint4 *>(op.to)[first + i * THREADS] = values;
    }
}

} // namespace

void cuda_quantize(backend *base, const quantize *op) {
    cuda_launch(cuda_of(base), quantize_kernel,
                {blocks_for(op->count, THREADS * NF4_BLOCK), THREADS}, *op);
}

void cuda_dequantize(backend *base, const dequantize *op) {
    cuda_launch(cuda_of(base), FOR_DTYPE(base, dequantize_kernel),
                {blocks_for(op->count, THREADS * THREAD_PACKS * PACK), THREADS}, *op);
    cuda_of(base)->wrote_weights = true;
}
