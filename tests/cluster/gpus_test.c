// Hosts whose GPUs are busy, unlike, or in a container.
#include "coordinator/plan/gpus.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/number.h"
#include "tests/support/support.h"

Test(gpus, the_budget_is_what_the_fullest_one_has_free) {
    struct error error = {.message = "no room"};
    struct device_info all = {0};
    json_t *warnings = json_array();
    device_info_add(&all, &(struct device_info){.bytes = 50 * GIB, .used_bytes = MIB, .name = "A"});
    cr_assert_eq(gpus_budget_bytes(&all), 49 * GIB);
    gpus_warn_of_others(&all, warnings);
    cr_assert_eq(json_array_size(warnings), 0);

    for (int64_t used = 19 * GIB + 1; used <= 20 * GIB; used += GIB - 1) {
        device_info_add(&all, &(struct device_info){.bytes = 50 * GIB, used, "A"});
        cr_assert_eq(gpus_budget_bytes(&all), 29 * GIB);
    }
    assert_ok(gpus_check_alike(&all, &error));
    assert_refused(gpus_explain_shortage(&all, &error), "up to 20 GiB of a GPU: no room");
    gpus_warn_of_others(&all, warnings);
    cr_assert_eq(json_array_size(warnings), 1);

    device_info_add(&all, &(struct device_info){.bytes = 100 * GIB, .name = "B"});
    cr_assert_eq(gpus_budget_bytes(&all), 29 * GIB);
    assert_refused(gpus_check_alike(&all, &error), "differ: A, and B");
    json_decref(warnings);
}

Test(gpus, a_container_is_refused_only_for_what_the_job_needs) {
    struct error error;
    struct device_info gpus = {8, .lacks_host_regions = true, .shm_bytes = 64 * MIB};
    struct job *job = NEW(struct job, 1);
    *job = (struct job){DEVICE_CUDA, .ranks = 8, .node_ranks = 8, .devices = 8};
    assert_ok(gpus_check_plan(&gpus, job, &error));
    job->plan.offload_optimizer = true;
    assert_refused(gpus_check_plan(&gpus, job, &error), "shared host memory");
    cr_assert(strstr(error.hint, "SYS_NICE"));
    gpus.lacks_host_regions = false;
    job->ranks = 16;
    assert_refused(gpus_check_plan(&gpus, job, &error), "272 MiB of /dev/shm");
    cr_assert(strstr(error.hint, "--shm-size"));
    free(job);
}
