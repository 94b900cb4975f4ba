// One request, and one pass over its result.
#include "coordinator/tasks/self_test.h"

#include <math.h>

#include "common/base/number.h"
#include "common/base/random.h"
#include "coordinator/rl/trajectory.h"

// Rows enough for the kernels that training uses, with the new tokens across the edge of a page.
enum { TOTAL_TOKENS = 16 * PAGE_TOKENS + 4, NEW_TOKENS = 8 };

static void append_prompt(struct sample *sample, int32_t count, int32_t vocabulary) {
    int32_t *tokens = NEW(int32_t, count);
    for (int32_t i = 0; i < count; i++)
        tokens[i] = (int32_t)(random_bits(0, i) % vocabulary);
    sample_append(sample, tokens, count, false, VERSION_NONE);
    free(tokens);
}

static bool generate(struct run *run, struct trajectory *trajectory, int32_t new_tokens,
                     struct error *error) {
    if (!engine_open(run->engine, PURPOSE_GENERATE, model_bit(run->models->primary), error))
        return false;
    int64_t id = sampler_submit(
        run->sampler,
        &(struct sample_request){.tokens = trajectory->sample.tokens.items,
                                 .token_count = (int32_t)trajectory->sample.tokens.count,
                                 .max_new_tokens = new_tokens,
                                 .sampling = {.inverse_temperature = 1, .top_p = 1}});
    bool ok = true;
    while (ok && !trajectory->finish) {
        ok = event_loop_run_once(run->loop, error);
        for (struct sample_event event; sampler_next(run->sampler, &event);)
            trajectory_extend(trajectory, &event);
    }
    sampler_cancel(run->sampler, id);
    return ok && engine_close(run->engine, NULL, error);
}

bool self_test_measure_gap(struct run *run, double *gap, struct error *error) {
    const struct job *job = &run->setup->job;
    int32_t policy = run->models->primary;
    const struct model_shape *shape = &job->stores[job->models[policy].base].shape;
    int64_t total =
        smaller(TOTAL_TOKENS, smaller(job->plan.max_positions, job->plan.micro_batch_tokens));
    if (shape->max_positions)
        total = smaller(total, shape->max_positions);
    int32_t new_tokens = (int32_t)smaller(NEW_TOKENS, total - 1);

    struct trajectory trajectory = {0};
    append_prompt(&trajectory.sample, (int32_t)total - new_tokens, shape->vocabulary);
    const struct sample *sample = &trajectory.sample;
    float logprobs[NEW_TOKENS];
    struct model_pass pass = {.model = policy,
                              .workload = {&sample, 1, 1, OUTPUT_BEFORE_TRAINED},
                              .loss = {.kind = LOSS_NONE, .inverse_temperature = 1},
                              .outputs = logprobs};
    engine_set_fault_points(run->engine, false); // so that they are the same on every device
    bool ok = generate(run, &trajectory, new_tokens, error) &&
              trainer_score(run->trainer, &pass, 1, error);
    engine_set_fault_points(run->engine, true);
    *gap = 0;
    for (int32_t t = 0; ok && t < new_tokens; t++)
        *gap = larger_or_nan(*gap, fabs((double)logprobs[t] - trajectory.logprobs.items[t]));
    trajectory_free(&trajectory);
    return ok;
}
