// Admission to jobs on hardware that the tests do not have.
#include "coordinator/engine/admission.h"

#include <stdio.h>

#include "common/base/memory.h"
#include "common/base/number.h"
#include "common/control/build.h"
#include "tests/core/sample_jobs.h"
#include "tests/support/support.h"

Test(admission, a_job_on_gpus_wants_the_same_model_and_room_for_the_policy) {
    struct error error;
    struct job *job = job_of(shape_of(source_path("tests/fixtures/models/llama")), 0);
    struct job *replica = NEW(struct job, 1);
    job->device = DEVICE_CUDA;
    job->dtype = DTYPE_BF16;
    job->generator = 0;
    strcpy(job->device_name, "H100");
    struct plan_request request = free_request(
        (struct demand){8, true, 8, 8, 1, 1, 4, 4, .minibatches = 1, .updates = 1}, 80 * GIB, GIB);
    struct remote_info attachment = {.devices[DEVICE_CPU] = {1, .bytes = 80 * GIB, .name = "CPU"}};
    snprintf(attachment.build, sizeof attachment.build, "%s", baton_build);
    assert_refused(admit_attachment(job, &request, false, &attachment, replica, &error),
                   "compute on CPU");
    assert_ok(admit_attachment(job, &request, true, &attachment, replica, &error));
    cr_assert_eq(replica->device, DEVICE_CPU);

    attachment.devices[DEVICE_CUDA] = (struct device_info){1, .bytes = 80 * GIB, .name = "A100"};
    assert_refused(admit_attachment(job, &request, false, &attachment, replica, &error),
                   "on A100, and the job on H100");
    attachment.devices[DEVICE_CUDA] = (struct device_info){1, .bytes = GIB, .name = "H100"};
    assert_refused(admit_attachment(job, &request, false, &attachment, replica, &error),
                   "does not fit");
    attachment.devices[DEVICE_CUDA].bytes = 80 * GIB;
    assert_ok(admit_attachment(job, &request, false, &attachment, replica, &error));
    cr_assert_eq(replica->plan.region_bytes[REGION_OPTIMIZER], 0);
    job->generator = NONE;
    assert_refused(admit_attachment(job, &request, false, &attachment, replica, &error),
                   "generates nothing");
    free(job);
    free(replica);
}

Test(admission, a_node_needs_the_leaders_gpus_or_else_its_host) {
    struct error error;
    struct job *job = NEW(struct job, 1);
    *job = (struct job){DEVICE_CUDA, "H100", .ranks = 16, .node_ranks = 8, .devices = 8};
    struct remote_info node = {.host = "elsewhere", .node = 1, .nodes = 2};
    snprintf(node.build, sizeof node.build, "%s", baton_build);
    node.devices[DEVICE_CUDA] =
        (struct device_info){8, .bytes = 80 * GIB, .name = "H100", .shm_bytes = GIB};
    assert_ok(admit_node(job, false, &node, &error));
    strcpy(node.devices[DEVICE_CUDA].other_name, "A100");
    assert_refused(admit_node(job, false, &node, &error), "differ: H100, and A100");
    assert_ok(admit_node(job, true, &node, &error));
    node.devices[DEVICE_CUDA].shm_bytes = 64 * MIB;
    assert_refused(admit_node(job, true, &node, &error), "272 MiB of /dev/shm for 8 ranks");
    node.devices[DEVICE_CUDA].count = 7;
    assert_refused(admit_node(job, true, &node, &error), "it has 7 GPUs, and needs 8");
    job->device = DEVICE_CPU;
    assert_refused(admit_node(job, true, &node, &error), "must all be on one host");
    free(job);
}
