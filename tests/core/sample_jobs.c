// Jobs and requests for the tests of the planner and of shardd.
#include "tests/core/sample_jobs.h"

#include "common/base/memory.h"
#include "common/weights/architecture.h"
#include "tests/support/support.h"

struct model_shape shape_of(const char *folder) {
    struct error error;
    struct model_shape shape;
    assert_ok(shape_read(folder, HEAD_LOGITS, &shape, &error));
    return shape;
}

struct job *job_of(struct model_shape shape, int32_t lora_rank) {
    struct error error;
    struct job *job = NEW(struct job, 1);
    job->ranks = job->node_ranks = job->devices = job->model_count = 1;
    job->device = DEVICE_CPU;
    job->generator = NONE;
    job->models[0] = (struct job_model){"policy", 0, lora_rank ? 1 : NONE};
    job->stores[job->store_count++] =
        (struct store){.shape = shape, .random = true, .trainable = !lora_rank};
    if (lora_rank) {
        struct store *adapters = &job->stores[job->store_count++];
        *adapters = (struct store){.shape = shape, .trainable = true};
        assert_ok(lora_resolve(&shape, lora_rank, 1, NULL, 0, &adapters->lora, &error));
    }
    return job;
}

void job_add_reference(struct job *job) {
    int32_t base = job->stores[0].trainable ? job->store_count++ : 0;
    job->stores[base] = (struct store){.shape = job->stores[0].shape, .random = true};
    job->models[job->model_count++] = (struct job_model){"reference", base, NONE};
}

struct plan_request free_request(struct demand demand, int64_t device_bytes, int64_t host_bytes) {
    return (struct plan_request){.demand = demand,
                                 .stage = PLAN_FREE,
                                 .offload_optimizer = PLAN_FREE,
                                 .offload_parameters = PLAN_FREE,
                                 .recompute = PLAN_FREE,
                                 .micro_batch_tokens = PLAN_FREE,
                                 .tensor_parallel = 1,
                                 .device_bytes = device_bytes,
                                 .host_bytes = host_bytes};
}
