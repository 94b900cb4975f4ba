// The rules for a host's GPUs, as pure functions of what was found there.
#include "coordinator/plan/gpus.h"

#include "common/base/number.h"

static const double GPU_SHARE = 0.98;           // the driver keeps the rest
static const int64_t IDLE_BYTES = 64 * MIB;     // that a GPU with no process may show as used
static const int64_t NCCL_SHM_BYTES = 34 * MIB; // for a rank that reaches others by sockets

// Others' memory counts in whole GiB, so that a desktop's small changes leave the plan alone.
static int taken_gib(const struct device_info *gpus) {
    return gpus->used_bytes > IDLE_BYTES ? (int)divide_up(gpus->used_bytes, GIB) : 0;
}

int64_t gpus_budget_bytes(const struct device_info *gpus) {
    return larger((int64_t)(GPU_SHARE * (double)gpus->bytes) - taken_gib(gpus) * GIB, 0);
}

void gpus_warn_of_others(const struct device_info *gpus, json_t *warnings) {
    if (taken_gib(gpus))
        json_array_append_new(
            warnings,
            json_sprintf("other processes hold up to %d GiB of a GPU, so the plan is for the rest",
                         taken_gib(gpus)));
}

bool gpus_explain_shortage(const struct device_info *gpus, struct error *error) {
    return taken_gib(gpus) &&
           error_context(error, "other processes hold up to %d GiB of a GPU", taken_gib(gpus));
}

bool gpus_check_alike(const struct device_info *gpus, struct error *error) {
    if (!gpus->other_name[0])
        return true;
    error_set(error, "the GPUs of one host differ: %s, and %s", gpus->name, gpus->other_name);
    return error_hint(error, "their numbers could differ too; choose among them with "
                             "CUDA_VISIBLE_DEVICES, or accept that with cluster.allow_mixed");
}

static bool check_offload(const struct device_info *gpus, const struct job *job,
                          struct error *error) {
    if (!gpus->lacks_host_regions || !(job->plan.offload_optimizer || job->plan.offload_parameters))
        return true;
    error_set(error, "the plan offloads, and the driver cannot allocate shared host memory here");
    return error_hint(error,
                      "give a container --cap-add SYS_NICE; or set sharding.offload_optimizer "
                      "and sharding.offload_parameters to false");
}

static bool check_shm(const struct device_info *gpus, const struct job *job, struct error *error) {
    bool uses_sockets = job->ranks > job->node_ranks || job->node_ranks > job->devices;
    int64_t needed = uses_sockets ? NCCL_SHM_BYTES * job->node_ranks : 0;
    if (gpus->shm_bytes >= needed)
        return true;
    error_set(error, "NCCL needs %lld MiB of /dev/shm for %d ranks, and %lld are free",
              (long long)(needed / MIB), job->node_ranks, (long long)(gpus->shm_bytes / MIB));
    return error_hint(error, "give a container --shm-size 1g, or --ipc host");
}

bool gpus_check_plan(const struct device_info *gpus, const struct job *job, struct error *error) {
    return job->device != DEVICE_CUDA ||
           (check_offload(gpus, job, error) && check_shm(gpus, job, error));
}
