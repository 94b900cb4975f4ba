// The experts' operations that go row by row: the sum of their results, and two gradients.
#include "cuda/experts/experts.cuh"
#include "cuda/ops/activation.cuh"

namespace {

constexpr int THREADS = 128, WARPS = THREADS / WARP;

// A thread makes one pack of y.
template <typename T> __global__ void combine_kernel(const __grid_constant__ combine op) {
    constexpr int AT_ONCE = 8; // loads in flight
    int chosen = op.routing.chosen, column = (blockIdx.y * THREADS + threadIdx.x) * PACK;
    int64_t row = blockIdx.x, at = row * op.width + column;
    dependency_trigger();
    dependency_wait();
    if (column >= op.width)
        return;
    const int32_t *places = op.routing.places + row * chosen;
    pack sum = op.accumulate ? pack_load<T>(op.y, at) : pack{};
    for (int first = 0; first < chosen; first += AT_ONCE) {
        pack terms[AT_ONCE];
#pragma unroll
        for (int j = 0; j < AT_ONCE; j++) {
            int64_t place = places[min(first + j, chosen - 1)];
            terms[j] = pack_load<T>(op.x, place * op.width + column);
        }
#pragma unroll
        for (int j = 0; j < AT_ONCE; j++)
            for (int i = 0; i < PACK; i++)
                sum[i] += first + j < chosen ? terms[j][i] : 0;
    }
    if (op.shared) {
        float open = sigmoid(op.gates[row * op.gate_stride]);
        pack shared = pack_load<T>(op.shared, at);
        for (int i = 0; i < PACK; i++)
            sum[i] += open * shared[i];
    }
    pack_store<T>(op.y, at, sum);
}

// A warp takes a row.
template <typename T>
__global__ void combine_backward_kernel(const __grid_constant__ combine_backward op) {
    int lane = threadIdx.x % WARP;
    int64_t row = int64_t{blockIdx.x} * WARPS + threadIdx.x / WARP;
    if (row >= op.rows)
        return;
    float open = sigmoid(op.gates[row * op.gate_stride]), d_open = 0;
    for (int column = lane * PACK; column < op.width; column += WARP * PACK) {
        int64_t at = row * op.width + column;
        pack d = pack_load<T>(op.dy, at), shared = pack_load<T>(op.shared, at);
        for (int i = 0; i < PACK; i++) {
            d_open = fmaf(d[i], shared[i], d_open);
            d[i] *= open;
        }
        pack_store<T>(op.d_shared, at, d);
    }
    float d_gate = warp_sum(d_open) * open * (1 - open);
    if (lane == 0)
        static_cast<T *>(op.d_gates)[row * op.gate_stride] = static_cast<T>(d_gate);
}

// A warp takes a place.
template <typename T>
__global__ void activate_backward_kernel(const __grid_constant__ grouped_activate_backward op) {
    int lane = threadIdx.x % WARP;
    int64_t place = int64_t{blockIdx.x} * WARPS + threadIdx.x / WARP;
    if (place >= op.routing.rows * op.routing.chosen)
        return;
    int origin = op.routing.origins[place];
    float weight = op.routing.weights[origin], d_weight = 0;
    for (int column = lane * PACK; column < op.width; column += WARP * PACK) {
        int64_t at = place * 2 * op.width + column;
        pack gate = pack_load<T>(op.y, at), up = pack_load<T>(op.y, at + op.width);
        pack d = pack_load<T>(op.d_activated, place * op.width + column), d_up;
        for (int i = 0; i < PACK; i++) {
            d_weight = fmaf(d[i], swiglu(gate[i], up[i]), d_weight);
            d[i] *= weight;
        }
        pack_activate_backward(ACTIVATION_SWIGLU, gate, up, d, d_up);
        pack_store<T>(op.dy, at, d);
        pack_store<T>(op.dy, at + op.width, d_up);
    }
    d_weight = warp_sum(d_weight);
    if (lane == 0)
        op.d_weights[origin] = d_weight;
}

} // namespace

void cuda_combine(backend *base, const combine *op) {
    cuda_context *context = cuda_of(base);
    dim3 grid(op->routing.rows, blocks_for(op->width, THREADS * PACK));
    cuda_launch(context, FOR_DTYPE(context, combine_kernel), {grid, THREADS, 0, true}, *op);
}

void cuda_combine_backward(backend *base, const combine_backward *op) {
    cuda_context *context = cuda_of(base);
    cuda_launch(context, FOR_DTYPE(context, combine_backward_kernel),
                {blocks_for(op->rows, WARPS), THREADS}, *op);
}

void cuda_grouped_activate_backward(backend *base, const grouped_activate_backward *op) {
    cuda_context *context = cuda_of(base);
    cuda_launch(context, FOR_DTYPE(context, activate_backward_kernel),
                {blocks_for(op->routing.rows * op->routing.chosen, WARPS), THREADS}, *op);
}
