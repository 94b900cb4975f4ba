// The gate on attention's output. deltas.cu has its backward pass.
#include "cuda/attention/prepare.cuh"
#include "cuda/ops/activation.cuh"

namespace {

constexpr int THREADS = 256;

// A block for each row.
template <typename T>
__global__ __launch_bounds__(THREADS) void gate_kernel(const __grid_constant__ attention op) {
    int row = blockIdx.x, packs = op.head_size / PACK;
    dependency_trigger();
    dependency_wait();
    if (op.positions[row] < 0)
        return;
    for (int number = threadIdx.x; number < op.heads * packs; number += THREADS) {
        int head = number / packs, column = number % packs * PACK;
        T *output = head_at<T>(op, op.y, op.heads, row, head);
        pack y = pack_load<T>(output, column);
        pack gates = pack_load<T>(qkv_at<T>(op, op.qkv, row, head), op.head_size + column);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            y[i] *= sigmoid(gates[i]);
        pack_store<T>(output, column, y);
    }
}

} // namespace

void attention_gate(cuda_context *context, const attention &op) {
    cuda_launch(context, FOR_DTYPE(context, gate_kernel),
                {blocks_for(op.rows, 1), THREADS, 0, true}, op);
}
