// What the runtime, the driver and NVML say of a GPU.
#include <dlfcn.h>

#include <cstdio>

#include "cuda/probe.cuh"
#include "cuda/table.cuh"

namespace {

constexpr int OLDEST_MAJOR = 8; // compute capability

bool find_driver_call(const char *name, void *pointer) {
    cudaDriverEntryPointQueryResult found;
    auto call = static_cast<void **>(pointer);
#if CUDART_VERSION >= 13000 // whose newest versions of some calls take other arguments
    cudaError_t status =
        cudaGetDriverEntryPointByVersion(name, call, 12000, cudaEnableDefault, &found);
#else
    cudaError_t status = cudaGetDriverEntryPoint(name, call, cudaEnableDefault, &found);
#endif
    return status == cudaSuccess && found == cudaDriverEntryPointSuccess;
}

int attribute(cudaDeviceAttr which, int device) {
    int value = 0;
    cudaDeviceGetAttribute(&value, which, device);
    return value;
}

// CUDA tells this only to a process with a context, which itself takes memory. NVML comes with the
// driver, but its header does not come with every toolkit. A part of a GPU under MIG gives 0.
int64_t bytes_in_use(int device) {
    struct nvml_memory {
        unsigned version = sizeof(nvml_memory) | 2 << 24;
        unsigned long long total = 0, reserved = 0, free = 0, used = 0;
    } memory;
    char bus[32];
    void *handle = nullptr, *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NODELETE);
    if (!nvml)
        return 0;
    auto start = reinterpret_cast<int (*)()>(dlsym(nvml, "nvmlInit_v2"));
    auto stop = reinterpret_cast<int (*)()>(dlsym(nvml, "nvmlShutdown"));
    auto find = reinterpret_cast<int (*)(const char *, void **)>(
        dlsym(nvml, "nvmlDeviceGetHandleByPciBusId_v2"));
    auto measure =
        reinterpret_cast<int (*)(void *, nvml_memory *)>(dlsym(nvml, "nvmlDeviceGetMemoryInfo_v2"));
    auto mig_mode = reinterpret_cast<int (*)(void *, unsigned *, unsigned *)>(
        dlsym(nvml, "nvmlDeviceGetMigMode"));
    if (start && stop && find && measure && mig_mode && start() == 0) {
        unsigned divided = 0, pending = 0;
        if (cudaDeviceGetPCIBusId(bus, sizeof bus, device) == cudaSuccess &&
            find(bus, &handle) == 0 && (mig_mode(handle, &divided, &pending) != 0 || !divided))
            measure(handle, &memory);
        stop();
    }
    dlclose(nvml);
    return static_cast<int64_t>(memory.used);
}

// Found by trying, since it depends on the driver, the NUMA nodes and a container's rights.
bool shares_host_memory(const cuda_driver &driver, int device) {
    CUmemAllocationProp properties = cuda_region_properties(device, PLACE_HOST);
    CUmemGenericAllocationHandle handle;
    CUresult status = driver.cuMemCreate(&handle, REGION_ALIGNMENT, &properties, 0);
    if (status == CUDA_SUCCESS)
        driver.cuMemRelease(handle);
    return status == CUDA_SUCCESS || status == CUDA_ERROR_INVALID_CONTEXT; // which leaves it open
}

bool check_sharing(const cuda_driver &driver, int device, error *error) {
    int shares = 0;
    driver.cuDeviceGetAttribute(
        &shares, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device);
    if (!shares) {
        error_set(error, "the driver of GPU %d cannot share its memory between processes", device);
        return error_hint(error, "under WSL 2, update Windows' NVIDIA driver; or use Linux itself");
    }
    if (attribute(cudaDevAttrComputeMode, device) == cudaComputeModeDefault ||
        attribute(cudaDevAttrMpsEnabled, device))
        return true;
    error_set(error,
              "GPU %d is in an exclusive compute mode, and Baton's workers are several processes",
              device);
    return error_hint(error, "start MPS, with nvidia-cuda-mps-control -d; or have the mode set "
                             "back, with nvidia-smi -c DEFAULT");
}

} // namespace

const char *cuda_find_driver(cuda_driver *driver) {
#define DRIVER_FIND(name)                        \
    if (!find_driver_call(#name, &driver->name)) \
        return #name;
    DRIVER_CALLS(DRIVER_FIND)
    return nullptr;
}

bool cuda_read_properties(int device, cudaDeviceProp *properties, error *error) {
    cudaError_t status = cudaGetDeviceProperties(properties, device);
    if (status != cudaSuccess)
        return error_set(error, "GPU %d: %s", device, cudaGetErrorString(status));
    if (properties->major >= OLDEST_MAJOR)
        return true;
    error_set(error, "GPU %d, %s, has compute capability %d.%d, and %d.0 is needed", device,
              properties->name, properties->major, properties->minor, OLDEST_MAJOR);
    return error_hint(error, "use an A100 or a newer GPU, or hide this one with "
                             "CUDA_VISIBLE_DEVICES");
}

bool cuda_count_devices(int *count, error *error) {
    cudaError_t status = cudaGetDeviceCount(count);
    if (status == cudaErrorNoDevice)
        *count = 0;
    if (status == cudaSuccess || status == cudaErrorNoDevice)
        return true;
    error_set(error, "this host has an NVIDIA GPU that cannot be used: %s",
              cudaGetErrorString(status));
    return error_hint(error,
                      "nvidia-smi should work, and show CUDA version %d.%d or later; for an "
                      "older driver, build with its own toolkit, from 12.4 on",
                      CUDART_VERSION / 1000, CUDART_VERSION >= 13000 ? 0 : 4);
}

bool cuda_describe_device(int device, device_info *info, error *error) {
    cudaDeviceProp properties;
    cuda_driver driver;
    if (!cuda_read_properties(device, &properties, error))
        return false;
    if (const char *missing = cuda_find_driver(&driver))
        return error_set(error, "NVIDIA's driver lacks %s", missing);
    info->bytes = static_cast<int64_t>(properties.totalGlobalMem);
    info->used_bytes = bytes_in_use(device);
    info->lacks_host_regions = !shares_host_memory(driver, device);
    snprintf(info->name, sizeof info->name, "%.72s (CUDA %d.%d)", properties.name,
             CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    return check_sharing(driver, device, error);
}
