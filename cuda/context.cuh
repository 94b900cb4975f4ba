// The state of one CUDA back end, and the way that its operations launch kernels.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

// C headers that the back end shares with the host code.
extern "C" {
#include "common/backend/backend.h"
#include "common/base/number.h"
}

#include "cuda/device.cuh"

// The driver calls that the runtime lacks. They are looked up, so the library loads with no driver.
#define DRIVER_CALLS(CALL)                       \
    CALL(cuGetErrorString)                       \
    CALL(cuDeviceGetAttribute)                   \
    CALL(cuMemAddressReserve)                    \
    CALL(cuMemAddressFree)                       \
    CALL(cuMemCreate)                            \
    CALL(cuMemRelease)                           \
    CALL(cuMemExportToShareableHandle)           \
    CALL(cuMemImportFromShareableHandle)         \
    CALL(cuMemGetAllocationPropertiesFromHandle) \
    CALL(cuMemMap)                               \
    CALL(cuMemUnmap)                             \
    CALL(cuMemSetAccess)                         \
    CALL(cuTensorMapEncodeTiled)

struct cuda_driver {
#define DRIVER_FIELD(name) decltype(&::name) name;
    DRIVER_CALLS(DRIVER_FIELD)
#undef DRIVER_FIELD
};

constexpr int64_t WORKSPACE_BYTES = 64 * MIB;
constexpr int COUNTER_COUNT = 1 << 16;

struct cuda_context : backend {
    backend_options options;
    int processors;         // streaming multiprocessors
    int shared_limit_bytes; // of one block
    bool hopper;            // sm_90a code runs here, and options.portable is not set
    cuda_driver driver;

    cudaStream_t streams[LANE_COUNT], download_stream;
    cudaEvent_t events[BACKEND_EVENTS];

    // For the operation that is running on the compute lane, so a dependent launch touches them
    // only after `dependency_wait`. The workspace holds garbage. The counters are all zero between
    // operations: a kernel that counts its finished blocks in one sets it back.
    void *workspace;    // WORKSPACE_BYTES
    unsigned *counters; // COUNTER_COUNT

    // A dependent launch reads weights without waiting, so none follows a kernel that wrote some.
    bool wrote_weights;

    struct cuda_blas *blas;
    struct cuda_group *group; // NULL until one is joined

    bool failed;
    error failure; // the first, which `finish` reports
};

inline cuda_context *cuda_of(backend *base) {
    return static_cast<cuda_context *>(base);
}

// These remember the first failure of queued work. The checks return whether `status` is success.
void cuda_fail(cuda_context *context, const char *format, ...) PRINTF_LIKE(2);
bool cuda_check(cuda_context *context, cudaError_t status, const char *doing);
bool cuda_check(cuda_context *context, CUresult status, const char *doing);

const char *cuda_driver_error(const cuda_context *context, CUresult status);

struct launch_shape {
    dim3 grid, block;
    size_t shared_bytes = 0; // dynamic
    // On Hopper, the kernel may start once every block of the one before has ended or called
    // `dependency_trigger`. Each of its blocks must then call `dependency_wait` before it reads
    // what earlier operations wrote, before it writes anything, and before it ends.
    bool dependent = false;
    unsigned cluster =
        1; // blocks that run together, along y; only for a dependent launch on Hopper
};

void cuda_launch_untyped(cuda_context *context, const void *kernel, const launch_shape &shape,
                         void **arguments);

template <typename T> struct exactly { using type = T; };

// Queues a kernel on the compute lane. An empty grid launches nothing.
template <typename... Parameters>
void cuda_launch(cuda_context *context, void (*kernel)(Parameters...), const launch_shape &shape,
                 const typename exactly<Parameters>::type &...arguments) {
    void *pointers[] = {const_cast<void *>(static_cast<const void *>(&arguments))...};
    cuda_launch_untyped(context, reinterpret_cast<const void *>(kernel), shape, pointers);
}

// The instance of a kernel template for the back end's dtype, which is its first argument:
// FOR_DTYPE(context, kernel, 4) is kernel<bf16, 4> or kernel<fp16, 4>.
#define FOR_DTYPE(context, name, ...) \
    ((context)->dtype == DTYPE_BF16 ? name<bf16, ##__VA_ARGS__> : name<fp16, ##__VA_ARGS__>)

inline unsigned blocks_for(int64_t items, int64_t items_per_block) {
    return static_cast<unsigned>(divide_up(items, items_per_block));
}
