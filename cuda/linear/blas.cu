// Products by cuBLASLt. It promises no order of sums, so a forward algorithm is used only after it
// has given the portable kernel's bits on a trial.
#include <cublasLt.h>

#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "common/base/random.h"
#include "cuda/linear/adapters.cuh"
#include "cuda/table.cuh"

// rows (rounded up), inputs, outputs, epilogue, scaled, accumulating, wide
using shape_key = std::tuple<int64_t, int, int, int, bool, bool, bool>;

struct cuda_blas {
    cublasLtHandle_t handle;
    cudaStream_t side_stream; // for `linear_blas_beside`
    cudaEvent_t forked, joined;
    std::map<shape_key, std::optional<cublasLtMatmulAlgo_t>> choices;
};

namespace {

constexpr int CANDIDATES = 8;
constexpr int TRIAL_SIDE = 256; // rows and outputs of a trial, at most
// Too little for partial sums, which rules out algorithms that split the inputs.
constexpr int64_t FORWARD_WORKSPACE_BYTES = MIB;

__device__ float device_one = 1;

// A row-major matrix, which cuBLASLt sees as its column-major transpose.
struct matrix {
    const void *data;
    int64_t rows, columns, stride;
    bool transposed = false, wide = false;
};

// c = scale * a * b, plus the old c when accumulating, then the epilogue.
class product {
  public:
    product(cuda_context *context, matrix a, matrix b, matrix c, float scale, bool accumulate)
        : context(context), a(a.data), b(b.data), c(const_cast<void *>(c.data)), scale(scale),
          keep(accumulate ? 1 : 0) {
        cublasLtMatmulDescInit(&description, CUBLAS_COMPUTE_32F, CUDA_R_32F);
        set(CUBLASLT_MATMUL_DESC_TRANSA, b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
        set(CUBLASLT_MATMUL_DESC_TRANSB, a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
        describe(&a_layout, a);
        describe(&b_layout, b);
        describe(&c_layout, c);
    }

    template <typename Value> void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
        cublasLtMatmulDescSetAttribute(&description, attribute, &value, sizeof value);
    }

    // For a scale of 1, accumulating. Told as much, cuBLASLt rounds the product before it adds.
    void hide_factors() {
        set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
        cudaGetSymbolAddress(&hidden_one, device_one);
    }

    // Fills `found`, best first, and returns how many there are.
    int suggest(uint32_t reductions, size_t workspace_bytes, cublasLtMatmulHeuristicResult_t *found,
                int wanted) {
        cublasLtMatmulPreferenceOpaque_t preference;
        cublasLtMatmulPreferenceInit(&preference);
        auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
            cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value);
        };
        prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
        prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions);
        for (auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                             CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                             CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                             CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
            prefer(operand, uint32_t{16});
        int count = 0;
        cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
            context->blas->handle, &description, &b_layout, &a_layout, &c_layout, &c_layout,
            &preference, wanted, found, &count);
        return status == CUBLAS_STATUS_SUCCESS ? count : 0;
    }

    cublasStatus_t run(const cublasLtMatmulAlgo_t &algorithm, size_t workspace_bytes) {
        return cublasLtMatmul(context->blas->handle, &description, hidden_one ? hidden_one : &scale,
                              b, &b_layout, a, &a_layout, hidden_one ? hidden_one : &keep, c,
                              &c_layout, c, &c_layout, &algorithm, context->workspace,
                              workspace_bytes, context->streams[LANE_COMPUTE]);
    }

  private:
    void describe(cublasLtMatrixLayoutOpaque_t *layout, const matrix &m) const {
        cudaDataType narrow = context->dtype == DTYPE_BF16 ? CUDA_R_16BF : CUDA_R_16F;
        cublasLtMatrixLayoutInit(layout, m.wide ? CUDA_R_32F : narrow, m.columns, m.rows, m.stride);
    }

    cuda_context *context;
    const void *a, *b;
    void *c;
    float scale, keep;
    void *hidden_one = nullptr;
    cublasLtMatmulDescOpaque_t description;
    cublasLtMatrixLayoutOpaque_t a_layout, b_layout, c_layout;
};

// The handle takes time and memory, so a process that multiplies nothing never makes one.
bool blas_open(cuda_context *context) {
    if (context->blas)
        return true;
    cublasLtHandle_t handle;
    cublasStatus_t status = cublasLtCreate(&handle);
    if (status != CUBLAS_STATUS_SUCCESS) {
        cuda_fail(context, "starting cuBLASLt: %s", cublasLtGetStatusString(status));
        return false;
    }
    cuda_blas *blas = context->blas = new cuda_blas{handle};
    cuda_check(context, cudaStreamCreateWithFlags(&blas->side_stream, cudaStreamNonBlocking),
               "creating a stream");
    for (cudaEvent_t *event : {&blas->forked, &blas->joined})
        cuda_check(context, cudaEventCreateWithFlags(event, cudaEventDisableTiming),
                   "creating an event");
    return true;
}

// In this file, an `op` with an activation is a ReLU that is stored in y alone.
cublasLtEpilogue_t epilogue_of(const linear &op) {
    if (op.activation == ACTIVATION_RELU)
        return op.bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    return op.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

product forward_product(cuda_context *context, const linear &op) {
    product forward(context, {op.x, op.rows, op.inputs, op.inputs},
                    {op.weight, op.outputs, op.inputs, op.inputs, true},
                    {op.y, op.rows, op.outputs, op.y_stride, false, op.wide}, op.scale,
                    op.accumulate);
    if (op.accumulate)
        forward.hide_factors();
    forward.set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(op));
    if (op.bias)
        forward.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias);
    return forward;
}

// Row counts share a choice, four to each doubling.
int64_t row_bucket(int64_t rows) {
    int64_t step = 8;
    while (rows > 8 * step)
        step *= 2;
    return round_up(rows, step);
}

// Noise in rows of `width`. The second half of a row repeats the first, times `odd_sign` in odd
// rows. Products with negated rows cancel, and leave only rounding, which shows any other order.
template <typename T>
__global__ void trial_fill_kernel(void *to, int width, uint64_t key, float odd_sign) {
    int64_t start = static_cast<int64_t>(blockIdx.x) * width;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        float sign = i >= width / 2 && blockIdx.x % 2 ? odd_sign : 1;
        uint64_t counter = start + i % (width / 2);
        // The spread of magnitudes makes even short sums round.
        float size = exp2f(-8 * random_uniform(key + 1, counter));
        static_cast<T *>(to)[start + i] = sign * size * random_bell(key, counter);
    }
}

__global__ void trial_compare_kernel(const uint32_t *a, const uint32_t *b, int64_t count,
                                     int *differ) {
    int64_t i = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < count && a[i] != b[i])
        *differ = 1;
}

// Runs the algorithm and the portable kernel on a corner of the product, with all of its inputs.
bool passes_trial(cuda_context *context, const linear &op, const cublasLtMatmulAlgo_t &algorithm) {
    int64_t side = smaller(TRIAL_SIDE, WORKSPACE_BYTES / 8 / op.inputs / PACK * PACK);
    if (side == 0)
        return false;
    char *spare = static_cast<char *>(context->workspace) + FORWARD_WORKSPACE_BYTES;
    auto noise = [&](int64_t rows, int width, uint64_t key, float odd_sign) {
        void *start = spare;
        spare += round_up(rows * width * 2, 256);
        cuda_launch(context, FOR_DTYPE(context, trial_fill_kernel), {unsigned(rows), 256}, start,
                    width, key, odd_sign);
        return start;
    };

    linear trial = op;
    trial.rows = smaller(row_bucket(op.rows), side);
    trial.y_stride = trial.outputs = static_cast<int>(smaller(op.outputs, side));
    trial.x = noise(trial.rows, op.inputs, 10, 1);
    trial.weight = noise(trial.outputs, op.inputs, 20, -1);
    trial.bias = op.bias ? noise(1, trial.outputs, 30, 1) : nullptr;
    int y_width = trial.outputs * (op.wide ? 2 : 1);
    void *expected = noise(trial.rows, y_width, 40, 1), *actual = noise(trial.rows, y_width, 40, 1);
    // Odd outputs are those that cancel. Anything added to them would round their remainder away.
    auto clear_odd = [&](const void *array, int64_t count) {
        cuda_check(context,
                   cudaMemset2DAsync(skip_columns(array, 1), 4, 0, 2, count / 2,
                                     context->streams[LANE_COMPUTE]),
                   "preparing a trial");
    };
    if (trial.bias)
        clear_odd(trial.bias, trial.outputs);
    if (!op.wide)
        for (void *y : {expected, actual})
            clear_odd(y, trial.rows * trial.outputs);

    trial.y = trial.activated = expected;
    linear_portable(context, trial);
    trial.y = actual;
    if (forward_product(context, trial).run(algorithm, FORWARD_WORKSPACE_BYTES))
        return false;

    int differ = 1;
    int64_t words = trial.rows * y_width / 2;
    cuda_zero(context, spare, sizeof differ);
    cuda_launch(context, trial_compare_kernel, {blocks_for(words, 256), 256},
                static_cast<uint32_t *>(expected), static_cast<uint32_t *>(actual), words,
                reinterpret_cast<int *>(spare));
    cuda_copy(context, LANE_COMPUTE, &differ, spare, sizeof differ);
    return cuda_wait(context, LANE_COMPUTE) && !differ;
}

bool splits_inputs(const cublasLtMatmulAlgo_t &algorithm) {
    int32_t splits = 0;
    cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                         sizeof splits, nullptr);
    return splits != 0 && splits != 1;
}

// In milliseconds, after one run that may load code.
template <typename Run> float time_of(cuda_context *context, Run run) {
    constexpr int RUNS = 4;
    cudaEvent_t marks[2] = {};
    for (cudaEvent_t &mark : marks)
        cuda_check(context, cudaEventCreate(&mark), "timing a product");
    run();
    cudaEventRecord(marks[0], context->streams[LANE_COMPUTE]);
    for (int i = 0; i < RUNS; i++)
        run();
    cudaEventRecord(marks[1], context->streams[LANE_COMPUTE]);
    float elapsed = 0;
    if (cuda_wait(context, LANE_COMPUTE))
        cudaEventElapsedTime(&elapsed, marks[0], marks[1]);
    for (cudaEvent_t mark : marks)
        cudaEventDestroy(mark);
    return elapsed / RUNS;
}

// Takes the first suggestion that has the right bits and is not slow. Where the output is too small
// to fill the device cuBLASLt would rather split the inputs, and what it offers instead can be ten
// times slower than our own kernel. The clock decides only which of equal results is computed.
std::optional<cublasLtMatmulAlgo_t> choose(cuda_context *context, const linear &op) {
    constexpr int64_t TILE_OUTPUTS = 128 * 256;
    constexpr float SLOW = 1.3F;
    linear typical = op;
    typical.rows = row_bucket(op.rows);
    cublasLtMatmulHeuristicResult_t found[CANDIDATES];
    int count =
        forward_product(context, typical)
            .suggest(CUBLASLT_REDUCTION_SCHEME_NONE, FORWARD_WORKSPACE_BYTES, found, CANDIDATES);

    bool timed = !op.accumulate && op.rows * op.outputs < context->processors * TILE_OUTPUTS;
    float limit = timed ? SLOW * time_of(context, [&] { linear_own(context, op); }) : 0;
    product actual = forward_product(context, op);
    for (int i = 0; i < count; i++) {
        const cublasLtMatmulAlgo_t &algorithm = found[i].algo;
        auto run = [&] { actual.run(algorithm, FORWARD_WORKSPACE_BYTES); };
        if (!splits_inputs(algorithm) && (!timed || time_of(context, run) < limit) &&
            passes_trial(context, op, algorithm))
            return algorithm;
    }
    return std::nullopt;
}

bool forward(cuda_context *context, const linear &op) {
    shape_key key = {row_bucket(op.rows), op.inputs,     op.outputs, epilogue_of(op),
                     op.scale != 1,       op.accumulate, op.wide};
    auto [entry, is_new] = context->blas->choices.try_emplace(key);
    if (is_new)
        entry->second = choose(context, op);
    return entry->second &&
           forward_product(context, op).run(*entry->second, FORWARD_WORKSPACE_BYTES) ==
               CUBLAS_STATUS_SUCCESS;
}

// Partial sums may be kept in fp32 and added up afterwards, which has a fixed order too.
void backward(cuda_context *context, product gradient) {
    cublasLtMatmulHeuristicResult_t best;
    cublasStatus_t status = CUBLAS_STATUS_NOT_SUPPORTED;
    if (gradient.suggest(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, WORKSPACE_BYTES, &best, 1))
        status = gradient.run(best.algo, WORKSPACE_BYTES);
    if (status != CUBLAS_STATUS_SUCCESS)
        cuda_fail(context, "multiplying gradients: %s", cublasLtGetStatusString(status));
}

// The gradients of y = scale * x * weight^T. Either of dx and d_weight may be NULL.
struct gradients {
    matrix x, dy, dx;
    const void *weight;
    float scale;
    bool accumulate;
    float *d_weight;
};

void multiply_gradients(cuda_context *context, gradients op) {
    if (!blas_open(context))
        return;
    int64_t inputs = op.x.columns, outputs = op.dy.columns;
    if (op.dx.data)
        backward(context, {context, op.dy, matrix{op.weight, outputs, inputs, inputs}, op.dx,
                           op.scale, op.accumulate});
    op.dy.transposed = true;
    if (op.d_weight)
        backward(context,
                 {context, op.dy, op.x, matrix{op.d_weight, outputs, inputs, inputs, false, true},
                  op.scale, true});
}

matrix input_matrix(const linear_backward &op, const void *data) {
    return {data, op.rows, op.inputs, op.inputs};
}

// An adapter's columns of `low_rank` or `d_low_rank`.
matrix low_rank_part(const linear_backward &op, const void *array, int index) {
    int rank = op.adapters->rank;
    return {skip_columns(array, index * rank), op.rows, rank, stacked_rank(*op.adapters)};
}

} // namespace

bool linear_blas(cuda_context *context, const linear &op) {
    if (!blas_open(context))
        return false;
    linear plain = op;
    if (op.activation == ACTIVATION_RELU && !op.accumulate &&
        (op.y_is_scratch || op.y == op.activated)) {
        plain.y = op.activated;
        if (forward(context, plain))
            return true;
    }

    plain.y = op.y;
    plain.activation = ACTIVATION_NONE;
    if (!forward(context, plain))
        return false;
    if (op.activation != ACTIVATION_NONE) {
        activate after = {op.activation, op.rows, op.outputs / linear_parts(op), op.y,
                          op.activated};
        cuda_activate(context, &after);
    }
    return true;
}

// The larger product is queued first, so that it has its choice of multiprocessors.
bool linear_blas_beside(cuda_context *context, const linear &op, const linear &beside) {
    if (!blas_open(context))
        return false;
    auto check = [&](cudaError_t status) { cuda_check(context, status, "forking a product"); };
    cuda_blas *blas = context->blas;
    cudaStream_t &compute = context->streams[LANE_COMPUTE];
    check(cudaEventRecord(blas->forked, compute));
    if (!linear_blas(context, op))
        return false;

    check(cudaStreamWaitEvent(blas->side_stream, blas->forked));
    std::swap(compute, blas->side_stream);
    linear_hopper(context, beside);
    std::swap(compute, blas->side_stream);
    check(cudaEventRecord(blas->joined, blas->side_stream));
    check(cudaStreamWaitEvent(compute, blas->joined));
    return true;
}

void linear_blas_backward(cuda_context *context, const linear_backward &op) {
    multiply_gradients(context, {.x = input_matrix(op, op.x),
                                 .dy = {op.dy, op.rows, op.outputs, op.dy_stride},
                                 .dx = input_matrix(op, op.dx),
                                 .weight = op.weight,
                                 .scale = op.scale,
                                 .accumulate = op.accumulate,
                                 .d_weight = op.d_weight});
}

void output_gradients_blas(cuda_context *context, const linear_backward &op) {
    for (int i = 0; i < op.adapters->count; i++) {
        const linear_adapter &adapter = op.adapters->items[i];
        matrix dy = {skip_columns(op.dy, adapter.first), op.rows, adapter.outputs, op.dy_stride};
        multiply_gradients(context, {.x = low_rank_part(op, op.adapters->low_rank, i),
                                     .dy = dy,
                                     .dx = low_rank_part(op, op.adapters->d_low_rank, i),
                                     .weight = adapter.b,
                                     .scale = 1,
                                     .d_weight = adapter.d_b});
    }
}

void input_gradients_blas(cuda_context *context, const linear_backward &op) {
    for (int i = 0; i < op.adapters->count; i++)
        multiply_gradients(context, {.x = input_matrix(op, op.x),
                                     .dy = low_rank_part(op, op.adapters->d_low_rank, i),
                                     .dx = input_matrix(op, op.dx),
                                     .weight = op.adapters->items[i].a,
                                     .scale = op.adapters->scale,
                                     .accumulate = true,
                                     .d_weight = op.adapters->items[i].d_a});
}

void blas_close(cuda_blas *blas) {
    if (!blas)
        return;
    cublasLtDestroy(blas->handle);
    if (blas->side_stream)
        cudaStreamDestroy(blas->side_stream);
    for (cudaEvent_t event : {blas->forked, blas->joined})
        if (event)
            cudaEventDestroy(event);
    delete blas;
}
