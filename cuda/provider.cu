// What the library exports, and the opening of a back end on a GPU.
#include "cuda/attention/attention.cuh"
#include "cuda/experts/experts.cuh"
#include "cuda/linear/linear.cuh"
#include "cuda/probe.cuh"
#include "cuda/table.cuh"

namespace {

void close_backend(backend *base) {
    cuda_context *context = cuda_of(base);
    cuda_group_close(context);
    blas_close(context->blas);
    cudaFree(context->workspace);
    cudaFree(context->counters);
    for (cudaEvent_t event : context->events)
        if (event)
            cudaEventDestroy(event);
    for (cudaStream_t stream : {context->streams[LANE_COMPUTE], context->streams[LANE_TRANSFER],
                                context->download_stream})
        if (stream)
            cudaStreamDestroy(stream);
    delete context;
}

const backend TABLE = {
    .kind = DEVICE_CUDA,
    .close = close_backend,
    .finish = cuda_finish,
    .record = cuda_record,
    .await = cuda_await,
    .allocate = cuda_allocate,
    .deallocate = cuda_deallocate,
    .copy = cuda_copy,
    .zero = cuda_zero,
    .download = cuda_download,
    .reserve = cuda_reserve,
    .unreserve = cuda_unreserve,
    .region_create = cuda_region_create,
    .region_import = cuda_region_import,
    .region_map = cuda_region_map,
    .region_unmap = cuda_region_unmap,
    .region_close = cuda_region_close,
    .group_make_id = cuda_group_make_id,
    .group_join = cuda_group_join,
    .all_gather = cuda_all_gather,
    .reduce_scatter = cuda_reduce_scatter,
    .graph_begin = cuda_graph_begin,
    .graph_end = cuda_graph_end,
    .graph_replay = cuda_graph_replay,
    .graph_free = cuda_graph_free,
    .add_scaled = cuda_add_scaled,
    .gather_rows = cuda_gather_rows,
    .scatter_rows = cuda_scatter_rows,
    .copy_strided = cuda_copy_strided,
    .norm = cuda_norm,
    .norm_backward = cuda_norm_backward,
    .activate = cuda_activate,
    .activate_backward = cuda_activate_backward,
    .linear = cuda_linear,
    .linear_backward = cuda_linear_backward,
    .quantize = cuda_quantize,
    .dequantize = cuda_dequantize,
    .attention = cuda_attention,
    .attention_decode = cuda_attention_decode,
    .attention_backward = cuda_attention_backward,
    .delta = cuda_delta,
    .delta_decode = cuda_delta_decode,
    .delta_backward = cuda_delta_backward,
    .score_tokens = cuda_score_tokens,
    .score_tokens_backward = cuda_score_tokens_backward,
    .sample_tokens = cuda_sample_tokens,
    .adamw = cuda_adamw,
    .fill_random = cuda_fill_random,
    .convert = cuda_convert,
    .blend = cuda_blend,
    .sum_squares = cuda_sum_squares,
};

// Failures are left in the context.
void start(cuda_context *context) {
    auto check = [&](cudaError_t status) { return cuda_check(context, status, "starting"); };
    if (!check(cudaSetDevice(context->options.device)))
        return;
    if (const char *missing = cuda_find_driver(&context->driver))
        return cuda_fail(context, "the driver lacks %s", missing);

    // A collective needs few multiprocessors, but needs them now: its peers are waiting.
    int lowest = 0, highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    check(cudaStreamCreateWithPriority(&context->streams[LANE_TRANSFER], cudaStreamNonBlocking,
                                       highest));
    check(cudaStreamCreateWithFlags(&context->streams[LANE_COMPUTE], cudaStreamNonBlocking));
    check(cudaStreamCreateWithFlags(&context->download_stream, cudaStreamNonBlocking));
    for (cudaEvent_t &event : context->events)
        check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));

    check(cudaMalloc(&context->workspace, WORKSPACE_BYTES));
    if (check(cudaMalloc(&context->counters, COUNTER_COUNT * sizeof(unsigned))))
        cuda_zero(context, context->counters, COUNTER_COUNT * sizeof(unsigned));
}

backend *open_backend(const backend_options *options, error *error) {
    if (options->dtype == DTYPE_FP32) {
        error_set(error, "a GPU computes in bf16 or fp16, not in fp32");
        error_hint(error, "choose one of those dtypes, or run on the CPU");
        return nullptr;
    }
    cudaDeviceProp properties;
    if (!cuda_read_properties(options->device, &properties, error))
        return nullptr;

    auto *context = new cuda_context{TABLE, *options};
    cuda_install_experts(context);
    context->dtype = options->dtype;
    context->processors = properties.multiProcessorCount;
    context->shared_limit_bytes = static_cast<int>(properties.sharedMemPerBlockOptin);
    context->hopper = properties.major == 9 && properties.minor == 0 && !options->portable;
    start(context);
    if (!context->failed)
        return context;
    *error = context->failure;
    close_backend(context);
    return nullptr;
}

} // namespace

extern "C" __attribute__((visibility("default")))
const backend_provider baton_cuda = {cuda_count_devices, cuda_describe_device, open_backend};
