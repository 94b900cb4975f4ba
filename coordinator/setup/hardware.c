// Looks at the host's devices.
#include "coordinator/setup/hardware.h"

#include <string.h>

#include "common/base/number.h"
#include "coordinator/plan/gpus.h"

static const double HOST_SHARE = 0.9; // the host keeps the rest for everything else

bool hardware_is_described(const struct config *config) {
    return config->device != CONFIG_DEVICE_AUTO && config->ranks_per_node != CONFIG_AUTO &&
           config->memory_gb != CONFIG_AUTO;
}

struct device_range hardware_devices(const struct config *config) {
    if (config->ranks_per_node == CONFIG_AUTO)
        return EVERY_DEVICE;
    return (struct device_range){0, (int32_t)config->ranks_per_node};
}

static bool find_gpus(const struct config *config, bool hypothetical, struct device_info *gpus,
                      struct error *error) {
    *gpus = (struct device_info){0};
    if (config->device == CONFIG_DEVICE_CPU)
        return true;
    if (hypothetical) {
        *gpus = (struct device_info){(int32_t)config->ranks_per_node, .shm_bytes = INT64_MAX};
        return true;
    }
    if (!backend_probe(DEVICE_CUDA, hardware_devices(config), gpus, error) ||
        !(config->cluster.allow_mixed || gpus_check_alike(gpus, error)))
        return false;
    if (gpus->count || config->device == CONFIG_DEVICE_AUTO)
        return true;
    error_set(error, "device is \"cuda\", and this host has no GPU");
    return error_hint(error,
                      "set device to \"cpu\"; or, for --plan, set ranks_per_node and memory_gb");
}

bool hardware_choose(struct config *config, bool hypothetical, struct device_info *gpus,
                     struct job *job, struct plan_request *request, struct error *error) {
    struct device_info host;
    if (!find_gpus(config, hypothetical, gpus, error) ||
        !backend_probe(DEVICE_CPU, EVERY_DEVICE, &host, error))
        return false;
    config->device = gpus->count ? CONFIG_DEVICE_CUDA : CONFIG_DEVICE_CPU;
    if (config->ranks_per_node == CONFIG_AUTO)
        config->ranks_per_node = larger(gpus->count, 1);
    if (config->dtype == DTYPE_AUTO)
        config->dtype = gpus->count ? DTYPE_BF16 : DTYPE_FP32;
    if (gpus->count && config->dtype == DTYPE_FP32) {
        error_set(error, "dtype is \"fp32\", which only the CPU computes in");
        return error_hint(error, "use \"bf16\" or \"fp16\", or set device to \"cpu\"");
    }
    int most = gpus->count ? MAX_RANKS : MAX_CPU_RANKS;
    int64_t nodes = config->cluster.nodes == CONFIG_AUTO ? 1 : config->cluster.nodes;
    if (config->ranks_per_node * nodes > most) {
        error_set(error, "ranks_per_node%s can be %d at most on this device",
                  nodes > 1 ? " × cluster.nodes" : "", most);
        return error_hint(error, "one rank is enough to use all of a host's cores");
    }

    job->device = gpus->count ? DEVICE_CUDA : DEVICE_CPU;
    job->dtype = config->dtype;
    job->portable = config->portable_kernels;
    memcpy(job->device_name, gpus->count ? gpus->name : host.name, sizeof job->device_name);
    job->node_ranks = (int32_t)config->ranks_per_node;
    INVARIANT(job->node_ranks > 0);
    job->ranks = (int32_t)nodes * job->node_ranks;
    job->devices = (int32_t)larger(gpus->count, 1);

    request->host_bytes = (int64_t)(HOST_SHARE * (double)host.bytes) / job->node_ranks;
    int64_t there = request->host_bytes;
    if (gpus->count)
        there = gpus_budget_bytes(gpus) / divide_up(job->node_ranks, gpus->count);
    if (config->memory_gb == CONFIG_AUTO)
        config->memory_gb = (double)(there >> 20) / 1024;
    request->device_bytes = (int64_t)(config->memory_gb * (double)GIB);
    if (hypothetical)
        request->host_bytes = INT64_MAX; // the plan then says how much the host will need
    else
        request->device_bytes = smaller(request->device_bytes, there);
    return config_set_ranks(config, job->ranks, error);
}
