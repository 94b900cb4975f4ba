// Memory: this process's own, copies, and regions that other processes can map.
#include <fcntl.h>

#include <future>

#include "cuda/table.cuh"

struct region {
    CUmemGenericAllocationHandle handle;
    int64_t bytes;
};

namespace {

// The driver takes this much ordinary host memory without waiting for the lane.
constexpr int64_t STAGED_BYTES = MIB;

bool is_ordinary(const void *memory) {
    cudaPointerAttributes attributes;
    return cudaPointerGetAttributes(&attributes, memory) == cudaSuccess &&
           attributes.type == cudaMemoryTypeUnregistered;
}

bool refuse(const cuda_context *context, const char *doing, int64_t bytes, const char *cause,
            error *error) {
    return error_set(error, "GPU %d: cannot %s %.1f MiB: %s", context->options.device, doing,
                     static_cast<double>(bytes) / MIB, cause);
}

bool succeeded(const cuda_context *context, CUresult status, const char *doing, int64_t bytes,
               error *error) {
    return status == CUDA_SUCCESS ||
           refuse(context, doing, bytes, cuda_driver_error(context, status), error);
}

const char *allocating(place where) {
    return where == PLACE_HOST ? "pin host memory of" : "allocate";
}

void hint_at_shortage(place where, error *error) {
    size_t free_bytes, total_bytes;
    if (where == PLACE_DEVICE && cudaMemGetInfo(&free_bytes, &total_bytes) == cudaSuccess)
        error_hint(error, "%zu of its %zu MiB are free; nvidia-smi shows what else is using it",
                   free_bytes >> 20, total_bytes >> 20);
}

CUmemLocation location_of(int device, place where) {
    int node = 0;
    if (where == PLACE_DEVICE)
        return {CU_MEM_LOCATION_TYPE_DEVICE, device};
    cudaDeviceGetAttribute(&node, cudaDevAttrHostNumaId, device); // -1 on a host with no nodes
    return {CU_MEM_LOCATION_TYPE_HOST_NUMA, node < 0 ? 0 : node};
}

CUdeviceptr device_address(void *address) {
    return reinterpret_cast<CUdeviceptr>(address);
}

// Pinning takes half a second a GiB, all of which the caller's thread must spend answering.
cudaError_t pin(const cuda_context *context, void **memory, size_t size) {
    auto pinning = std::async(std::launch::async, [=] {
        cudaError_t status = cudaSetDevice(context->options.device);
        return status == cudaSuccess ? cudaMallocHost(memory, size) : status;
    });
    for (poller wait(context);
         pinning.wait_for(std::chrono::seconds(0)) != std::future_status::ready;)
        wait.pause();
    return pinning.get();
}

} // namespace

void *cuda_allocate(backend *base, int64_t bytes, place where, error *error) {
    void *memory = nullptr;
    size_t size = larger(bytes, 1);
    cudaError_t status =
        where == PLACE_HOST ? pin(cuda_of(base), &memory, size) : cudaMalloc(&memory, size);
    if (status == cudaSuccess)
        return memory;
    refuse(cuda_of(base), allocating(where), bytes, cudaGetErrorString(status), error);
    hint_at_shortage(where, error);
    return nullptr;
}

// Freeing waits for the whole device, so it is skipped if a broken collective would hold it up.
void cuda_deallocate(backend *base, void *memory, place where) {
    cuda_context *context = cuda_of(base);
    cuda_wait(context, LANE_TRANSFER);
    if (cuda_group_check(context))
        where == PLACE_HOST ? cudaFreeHost(memory) : cudaFree(memory);
}

void cuda_copy(backend *base, lane which, void *to, const void *from, int64_t bytes) {
    cuda_context *context = cuda_of(base);
    if (bytes == 0 || to == from)
        return;
    // Where the driver would block, wait here instead, with an eye on the other ranks.
    bool blocks = is_ordinary(to) || (bytes > STAGED_BYTES && is_ordinary(from));
    if (!blocks || cuda_wait(context, which))
        cuda_check(context,
                   cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, context->streams[which]),
                   "copying memory");
}

void cuda_zero(backend *base, void *to, int64_t bytes) {
    cuda_context *context = cuda_of(base);
    if (bytes > 0)
        cuda_check(context, cudaMemsetAsync(to, 0, bytes, context->streams[LANE_COMPUTE]),
                   "zeroing memory");
}

bool cuda_download(backend *base, void *to, const void *from, int64_t bytes, error *error) {
    const cuda_context *context = cuda_of(base);
    cudaError_t status = cudaSetDevice(context->options.device);
    if (status == cudaSuccess && bytes > 0)
        status = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, context->download_stream);
    if (status == cudaSuccess)
        status = cudaStreamSynchronize(context->download_stream);
    return status == cudaSuccess ||
           refuse(context, "download", bytes, cudaGetErrorString(status), error);
}

void *cuda_reserve(backend *base, int64_t bytes, error *error) {
    cuda_context *context = cuda_of(base);
    CUdeviceptr address = 0;
    CUresult status = context->driver.cuMemAddressReserve(&address, bytes, REGION_ALIGNMENT, 0, 0);
    if (!succeeded(context, status, "reserve addresses for", bytes, error))
        return nullptr;
    return reinterpret_cast<void *>(address);
}

void cuda_unreserve(backend *base, void *address, int64_t bytes) {
    if (address)
        cuda_of(base)->driver.cuMemAddressFree(device_address(address), bytes);
}

CUmemAllocationProp cuda_region_properties(int device, place where) {
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties.location = location_of(device, where);
    return properties;
}

region *cuda_region_create(backend *base, int64_t bytes, place where, int *descriptor,
                           error *error) {
    cuda_context *context = cuda_of(base);
    CUmemAllocationProp properties = cuda_region_properties(context->options.device, where);
    CUmemGenericAllocationHandle handle;
    CUresult status = context->driver.cuMemCreate(&handle, bytes, &properties, 0);
    if (!succeeded(context, status, allocating(where), bytes, error)) {
        hint_at_shortage(where, error);
        return nullptr;
    }
    status = context->driver.cuMemExportToShareableHandle(
        descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (!succeeded(context, status, "share a region of", bytes, error)) {
        context->driver.cuMemRelease(handle);
        return nullptr;
    }
    fcntl(*descriptor, F_SETFD, FD_CLOEXEC);
    return new region{handle, bytes};
}

region *cuda_region_import(backend *base, int64_t bytes, int descriptor, error *error) {
    cuda_context *context = cuda_of(base);
    CUmemGenericAllocationHandle handle;
    CUresult status = context->driver.cuMemImportFromShareableHandle(
        &handle, reinterpret_cast<void *>(intptr_t{descriptor}),
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (!succeeded(context, status, "import a region of", bytes, error))
        return nullptr;
    return new region{handle, bytes};
}

bool cuda_region_map(backend *base, region *mapped, void *address, enum access access,
                     error *error) {
    cuda_context *context = cuda_of(base);
    const cuda_driver &driver = context->driver;
    CUmemAllocationProp properties = {};
    CUresult status = driver.cuMemGetAllocationPropertiesFromHandle(&properties, mapped->handle);
    if (status == CUDA_SUCCESS)
        status = driver.cuMemMap(device_address(address), mapped->bytes, 0, mapped->handle, 0);
    if (!succeeded(context, status, "map a region of", mapped->bytes, error))
        return false;

    CUmemAccess_flags flags =
        access == ACCESS_WRITE ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;
    CUmemAccessDesc users[] = {{location_of(context->options.device, PLACE_DEVICE), flags},
                               {properties.location, flags}};
    bool on_host = properties.location.type != CU_MEM_LOCATION_TYPE_DEVICE;
    status = driver.cuMemSetAccess(device_address(address), mapped->bytes, users, on_host ? 2 : 1);
    if (status != CUDA_SUCCESS)
        driver.cuMemUnmap(device_address(address), mapped->bytes);
    return succeeded(context, status, "get access to a region of", mapped->bytes, error);
}

void cuda_region_unmap(backend *base, region *mapped, void *address) {
    cuda_context *context = cuda_of(base);
    cuda_check(context, context->driver.cuMemUnmap(device_address(address), mapped->bytes),
               "unmapping a region");
}

void cuda_region_close(backend *base, region *closed) {
    if (closed)
        cuda_of(base)->driver.cuMemRelease(closed->handle);
    delete closed;
}
