// One request for each trajectory.
#include "coordinator/tasks/rollout.h"

#include "common/base/number.h"
#include "common/base/random.h"
#include "coordinator/tasks/rewarding.h"

float rollout_inverse_temperature(const struct config_generation *settings) {
    return settings->temperature > 0 ? (float)(1 / settings->temperature) : 1;
}

// Returns the first one's id.
static int64_t submit_requests(struct run *run, const struct trajectories *batch,
                               const struct config_generation *settings, int64_t step) {
    uint64_t step_key = random_bits(random_bits(run->setup->job.seed, RANDOM_SAMPLING), step);
    struct sample_request request = {
        .max_new_tokens = (int32_t)settings->max_new_tokens,
        .sampling = {.inverse_temperature = rollout_inverse_temperature(settings),
                     .top_k = (int32_t)smaller(settings->top_k, INT32_MAX),
                     .top_p = (float)settings->top_p,
                     .greedy = settings->temperature == 0},
        .stop_tokens = settings->ignore_eos ? (struct end_tokens){0} : run->models->end_tokens,
        .stop_texts = settings->stop};
    int64_t first_id = 0;
    for (size_t i = 0; i < batch->count; i++) {
        const struct trajectory *trajectory = &batch->items[i];
        request.tokens = trajectory->sample.tokens.items;
        request.token_count = (int32_t)trajectory->sample.tokens.count;
        request.sampling.key =
            random_bits(random_bits(step_key, trajectory->row), trajectory->number);
        request.group = (int64_t)(i / batch->group);
        int64_t id = sampler_submit(run->sampler, &request);
        if (i == 0)
            first_id = id;
    }
    return first_id;
}

static bool collect(struct run *run, struct trajectories *batch, int64_t first_id,
                    const struct rewarding *rewarding, struct error *error) {
    for (size_t unfinished = batch->count; unfinished;) {
        if (!event_loop_run_once(run->loop, error))
            return false;
        for (struct sample_event event; sampler_next(run->sampler, &event);) {
            size_t index = event.id - first_id;
            trajectory_extend(&batch->items[index], &event);
            if (!event.finish)
                continue;
            unfinished--;
            journal_advance(run->journal, 1);
            rewarding_submit(rewarding, index);
        }
    }
    return true;
}

bool rollout_generate(struct run *run, struct trajectories *batch,
                      const struct config_generation *settings, int64_t step, struct error *error) {
    run_enter(run, PHASE_GATHER);
    if (!engine_open(run->engine, PURPOSE_GENERATE, model_bit(run->models->primary), error))
        return false;

    run_enter(run, PHASE_GENERATE);
    int64_t first_id = submit_requests(run, batch, settings, step);
    sampler_dispatch(run->sampler); // so that the devices are busy while the texts are read
    struct rewarding rewarding;
    bool ok = rewarding_begin(&rewarding, run, batch, error) &&
              collect(run, batch, first_id, &rewarding, error);
    rewarding_free(&rewarding);
    if (!ok) {
        for (size_t i = 0; i < batch->count; i++)
            sampler_cancel(run->sampler, first_id + (int64_t)i);
        return false;
    }

    run_enter(run, PHASE_RELEASE);
    return engine_close(run->engine, NULL, error);
}
