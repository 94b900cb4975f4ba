// Compares a remote's build and devices with the job's.
#include "coordinator/engine/admission.h"

#include <string.h>

#include "common/base/number.h"
#include "common/control/build.h"
#include "coordinator/plan/gpus.h"

static const double USABLE_SHARE = 0.9; // of an attachment's memory

static bool check_numbers(const struct job *job, enum device_kind kind,
                          const struct remote_info *remote, struct error *error) {
    const char *device = remote->devices[kind].name;
    bool any_processor = kind == DEVICE_CPU && job->device == DEVICE_CPU && job->portable;
    if (strcmp(remote->build, baton_build) != 0)
        error_set(error, "its build of Baton is %s, and the job's is %s", remote->build,
                  baton_build);
    else if (strcmp(device, job->device_name) != 0 && !any_processor)
        error_set(error, "it would compute on %s, and the job on %s", device, job->device_name);
    else
        return true;
    return error_hint(error, "its numbers could differ from the job's; to accept that, start the "
                             "job with cluster.allow_mixed");
}

static bool check_count(const struct remote_info *remote, enum device_kind kind, int32_t needed,
                        struct error *error) {
    int count = remote->devices[kind].count;
    if (count >= needed)
        return true;
    if (kind == DEVICE_CPU) {
        error_set(error, "it would compute on the CPU, and there is no --device %d", needed - 1);
        return error_hint(error, "leave --device out");
    }
    if (remote->gpu_trouble.message[0])
        error_set(error, "%s", remote->gpu_trouble.message);
    else
        error_set(error, "it has %d GPU%s, and needs %d", count, count == 1 ? "" : "s", needed);
    return error_hint(error, "check nvidia-smi and CUDA_VISIBLE_DEVICES there");
}

bool admit_node(const struct job *job, bool mixed, const struct remote_info *node,
                struct error *error) {
    int32_t nodes = job->ranks / job->node_ranks;
    if (node->nodes != nodes || node->node < 1 || node->node >= nodes) {
        error_set(error, "it was started as node %d of %d, and the job has %d", node->node,
                  node->nodes, nodes);
        return error_hint(error, "run the same command on every node");
    }
    if (job->device == DEVICE_CPU && strcmp(node->host, host_name().text) != 0) {
        error_set(error, "ranks on the CPU share memory, so they must all be on one host");
        return error_hint(error, "use GPUs; or run one node, and gend --attach on the other hosts");
    }
    const struct device_info *devices = &node->devices[job->device];
    return check_count(node, job->device, (int32_t)smaller(job->devices, job->node_ranks), error) &&
           (mixed ||
            (check_numbers(job, job->device, node, error) && gpus_check_alike(devices, error))) &&
           gpus_check_plan(devices, job, error);
}

static int32_t copy_store(const struct job *job, int32_t index, struct job *replica) {
    if (index == NONE)
        return NONE;
    const struct store *store = &job->stores[index];
    replica->stores[replica->store_count] =
        (struct store){.shape = store->shape, .lora = store->lora, .quantized = store->quantized};
    return replica->store_count++;
}

bool admit_attachment(const struct job *job, const struct plan_request *request, bool mixed,
                      const struct remote_info *attachment, struct job *replica,
                      struct error *error) {
    if (job->generator == NONE) {
        error_set(error, "the job generates nothing");
        return error_hint(error, "attach to a job of reinforcement learning, or of task generate");
    }
    if (!job_holds_whole_generator(job)) {
        error_set(error,
                  "no rank has the whole policy to send, since generation.tensor_parallel is "
                  "%d and the weights are sharded or offloaded",
                  job_tensor_parallel(job));
        return error_hint(error, "start the job with generation.tensor_parallel 1, or with "
                                 "sharding.stage 2 and no offload_parameters");
    }
    bool lacks_gpu = !attachment->devices[DEVICE_CUDA].count && !attachment->gpu_trouble.message[0];
    enum device_kind kind = lacks_gpu ? DEVICE_CPU : job->device;
    if (!check_count(attachment, kind, attachment->device + 1, error) ||
        !(mixed || check_numbers(job, kind, attachment, error)))
        return false;

    const struct job_model *generator = &job->models[job->generator];
    *replica = (struct job){.device = kind,
                            .dtype = job->dtype,
                            .ranks = 1,
                            .node_ranks = 1,
                            .devices = 1,
                            .replica = true,
                            .portable = job->portable,
                            .model_count = 1,
                            .models = {*generator}};
    replica->models[0].base = copy_store(job, generator->base, replica);
    replica->models[0].adapters = copy_store(job, generator->adapters, replica);
    const struct device_info *device = &attachment->devices[kind];
    int64_t bytes = (int64_t)(USABLE_SHARE * (double)(device->bytes - device->used_bytes));
    struct plan_request own = {.demand = request->demand,
                               .micro_batch_tokens = PLAN_FREE,
                               .device_bytes = smaller(bytes, request->device_bytes)};
    own.demand.passes = false;
    return plan_job(replica, &own, error) ||
           error_hint(error, "attach a device that can hold the whole policy");
}
