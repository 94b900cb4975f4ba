// Finds the back end of a kind of device. CUDA's is a library that is loaded only when it is asked
// for, so that one build runs on hosts with and without a GPU.
#include "common/backend/backend.h"

#include <dlfcn.h>
#include <string.h>
#include <sys/statvfs.h>

#include "common/base/file.h"
#include "common/cpu/cpu.h"

#define CUDA_LIBRARY "libbaton-cuda.so"

// WSL 2 has one device file for GPUs of every make, and lends Linux the driver's library.
static bool host_has_gpu(void) {
    return path_exists("/dev/nvidiactl") ||
           (path_exists("/dev/dxg") && path_exists("/usr/lib/wsl/lib/libcuda.so.1"));
}

static const struct backend_provider *find_provider(enum device_kind kind, struct error *error) {
    if (kind == DEVICE_CPU)
        return &baton_cpu;
    if (!host_has_gpu()) {
        error_set(error, "this host has no NVIDIA GPU");
        error_hint(error, "run on the CPU, or check the driver with nvidia-smi");
        return NULL;
    }
    // The program's run path leads to it. It stays loaded until the process ends.
    void *library = dlopen(CUDA_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    const struct backend_provider *provider = library ? dlsym(library, "baton_cuda") : NULL;
    if (!provider) {
        error_set(error, "this host has a GPU, but the CUDA back end cannot be loaded: %s",
                  dlerror());
        error_hint(error, "if " CUDA_LIBRARY " is missing, build with -Dcuda=enabled; if a library "
                          "that it needs is, add that one's folder to LD_LIBRARY_PATH");
    }
    return provider;
}

void device_info_add(struct device_info *all, const struct device_info *one) {
    if (!all->name[0])
        memcpy(all->name, one->name, sizeof all->name);
    else if (strcmp(all->name, one->name) != 0)
        memcpy(all->other_name, one->name, sizeof all->other_name);
    if (!all->bytes || one->bytes - one->used_bytes < all->bytes - all->used_bytes) {
        all->bytes = one->bytes;
        all->used_bytes = one->used_bytes;
    }
    all->lacks_host_regions |= one->lacks_host_regions;
}

static int64_t free_shm_bytes(void) {
    struct statvfs shm;
    return statvfs("/dev/shm", &shm) == 0 ? (int64_t)(shm.f_bavail * shm.f_frsize) : 0;
}

bool backend_probe(enum device_kind kind, struct device_range range, struct device_info *info,
                   struct error *error) {
    *info = (struct device_info){.shm_bytes = free_shm_bytes()};
    if (kind == DEVICE_CUDA && !host_has_gpu())
        return true;
    const struct backend_provider *provider = find_provider(kind, error);
    int count = 0;
    if (!provider || !provider->count_devices(&count, error))
        return false;
    for (int device = range.first; device < count && device - range.first < range.count; device++) {
        struct device_info one = {0};
        if (!provider->describe_device(device, &one, error))
            return false;
        device_info_add(info, &one);
    }
    info->count = count;
    return true;
}

struct backend *backend_open(const struct backend_options *options, struct error *error) {
    const struct backend_provider *provider = find_provider(options->kind, error);
    return provider ? provider->open(options, error) : NULL;
}
