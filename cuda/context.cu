// Launching kernels, and remembering the first failure of queued work.
#include "cuda/context.cuh"

#include <cstdarg>
#include <cstdio>

void cuda_fail(cuda_context *context, const char *format, ...) {
    if (context->failed)
        return;
    context->failed = true;
    char cause[sizeof context->failure.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set(&context->failure, "GPU %d: %s", context->options.device, cause);
}

bool cuda_check(cuda_context *context, cudaError_t status, const char *doing) {
    if (status != cudaSuccess)
        cuda_fail(context, "%s: %s", doing, cudaGetErrorString(status));
    return status == cudaSuccess;
}

const char *cuda_driver_error(const cuda_context *context, CUresult status) {
    const char *text;
    return context->driver.cuGetErrorString(status, &text) == CUDA_SUCCESS ? text : "unknown error";
}

bool cuda_check(cuda_context *context, CUresult status, const char *doing) {
    if (status != CUDA_SUCCESS)
        cuda_fail(context, "%s: %s", doing, cuda_driver_error(context, status));
    return status == CUDA_SUCCESS;
}

void cuda_launch_untyped(cuda_context *context, const void *kernel, const launch_shape &shape,
                         void **arguments) {
    if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0)
        return;
    if (shape.shared_bytes > 32 * KIB)
        cuda_check(context,
                   cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        static_cast<int>(shape.shared_bytes)),
                   "reserving shared memory");

    cudaLaunchAttribute attributes[3] = {};
    unsigned count = 0;
    bool dependent = shape.dependent && context->hopper;
    if (dependent && !context->wrote_weights) {
        attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    context->wrote_weights = false;
    if (dependent && shape.cluster > 1) {
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {1, shape.cluster, 1};
    }
    // Kernels overlap on a multiprocessor only if they divide its cache alike.
    auto carveout = dependent ? cudaSharedmemCarveoutMaxShared : cudaSharedmemCarveoutDefault;
#if CUDART_VERSION >= 12050
    if (dependent) {
        attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
        attributes[count++].val.sharedMemCarveout = carveout;
    }
#else
    cuda_check(
        context,
        cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, carveout),
        "dividing the cache");
#endif

    cudaLaunchConfig_t launch = {};
    launch.gridDim = shape.grid;
    launch.blockDim = shape.block;
    launch.dynamicSmemBytes = shape.shared_bytes;
    launch.stream = context->streams[LANE_COMPUTE];
    launch.attrs = attributes;
    launch.numAttrs = count;
    cuda_check(context, cudaLaunchKernelExC(&launch, kernel, arguments), "launching a kernel");
}
