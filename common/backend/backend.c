// Finds the back end of a kind of device. CUDA's is a library that is loaded only when it is asked
// for, so that one build runs on hosts with and without a GPU.
#include "common/backend/backend.h"

#include <dlfcn.h>

#include "common/base/file.h"
#include "common/cpu/cpu.h"

#define CUDA_LIBRARY "libbaton-cuda.so"

static bool host_has_gpu(void) {
    return path_exists("/dev/nvidiactl");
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

bool backend_probe(enum device_kind kind, int chosen, struct device_info *info,
                   struct error *error) {
    *info = (struct device_info){0};
    if (kind == DEVICE_CUDA && !host_has_gpu())
        return true;
    const struct backend_provider *provider = find_provider(kind, error);
    return provider && provider->probe(chosen, info, error);
}

struct backend *backend_open(const struct backend_options *options, struct error *error) {
    const struct backend_provider *provider = find_provider(options->kind, error);
    return provider ? provider->open(options, error) : NULL;
}
