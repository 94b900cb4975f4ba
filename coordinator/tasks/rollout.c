// One request for each trajectory that is unfinished, unless the job has episodes.
#include "coordinator/tasks/rollout.h"

#include "common/base/number.h"
#include "common/base/random.h"
#include "coordinator/tasks/episode_rollout.h"
#include "coordinator/tasks/rewarding.h"

struct request_state {
    struct trajectory *trajectory;
    int32_t before; // its trained tokens when the cycle began
    int32_t drawn;  // since
    bool open;      // neither finished nor cancelled
};

struct rollout {
    struct run *run;
    const struct config_generation *settings;
    int64_t first_id, groups;
    ARRAY(struct request_state) requests; // by id: the batch's, and then the lookahead's
    size_t batch_requests;
    size_t unfinished; // of the batch's
    int32_t cut;       // the most tokens that one of those has needed
};

float rollout_inverse_temperature(const struct config_generation *settings) {
    return settings->temperature > 0 ? (float)(1 / settings->temperature) : 1;
}

uint64_t rollout_key(const struct run *run, const struct trajectory *trajectory) {
    uint64_t key = random_bits(run->setup->job.seed, RANDOM_SAMPLING);
    key = random_bits(random_bits(key, trajectory->sampling_key), trajectory->row);
    return random_bits(key, trajectory->number);
}

static struct sample_request request_for(const struct rollout *rollout,
                                         const struct trajectory *trajectory) {
    const struct config_generation *settings = rollout->settings;
    int32_t sampled = trajectory_trained_tokens(trajectory);
    return (struct sample_request){
        .tokens = trajectory->sample.tokens.items,
        .token_count = (int32_t)trajectory->sample.tokens.count,
        .sampled_tokens = sampled,
        .max_new_tokens = (int32_t)settings->max_new_tokens - sampled,
        .sampling = {.key = rollout_key(rollout->run, trajectory),
                     .inverse_temperature = rollout_inverse_temperature(settings),
                     .top_k = (int32_t)smaller(settings->top_k, INT32_MAX),
                     .top_p = (float)settings->top_p,
                     .min_p = (float)settings->min_p,
                     .greedy = settings->temperature == 0},
        .stop_tokens =
            settings->ignore_eos ? (struct end_tokens){0} : rollout->run->models->end_tokens,
        .stop_texts = settings->stop,
        .group = rollout->groups};
}

static void submit_unfinished(struct rollout *rollout, struct trajectories *trajectories) {
    for (size_t i = 0; i < trajectories->count; i++) {
        struct trajectory *trajectory = &trajectories->items[i];
        rollout->groups += trajectory->number == 0;
        if (trajectory->finish)
            continue;
        struct sample_request request = request_for(rollout, trajectory);
        int64_t id = sampler_submit(rollout->run->sampler, &request);
        rollout->first_id = id - (int64_t)rollout->requests.count;
        ARRAY_PUSH(&rollout->requests, (struct request_state){.trajectory = trajectory,
                                                              .before = request.sampled_tokens,
                                                              .open = true});
    }
}

static void take_events(struct rollout *rollout, const struct rewarding *rewarding) {
    for (struct sample_event event; sampler_next(rollout->run->sampler, &event);) {
        size_t index = event.id - rollout->first_id;
        struct request_state *request = &rollout->requests.items[index];
        trajectory_extend(request->trajectory, &event);
        request->drawn += event.draw_count;
        request->open = !event.finish;
        if (request->open || index >= rollout->batch_requests)
            continue;
        rollout->unfinished--;
        rollout->cut = (int32_t)larger(rollout->cut, request->drawn);
        journal_advance(rollout->run->journal, 1);
        rewarding_submit(rewarding, request->trajectory - rewarding->batch->items);
    }
}

// Cancels the requests that have at least that many new tokens. Returns whether none is left.
static bool cancel_from(struct rollout *rollout, int32_t tokens) {
    bool all = true;
    for (size_t i = 0; i < rollout->requests.count; i++) {
        struct request_state *request = &rollout->requests.items[i];
        if (request->open && request->drawn >= tokens) {
            sampler_cancel(rollout->run->sampler, rollout->first_id + (int64_t)i);
            request->open = false;
        }
        all &= !request->open;
    }
    return all;
}

static bool collect(struct rollout *rollout, const struct rewarding *rewarding,
                    struct error *error) {
    for (size_t i = 0; i < rewarding->batch->count; i++)
        if (rewarding->batch->items[i].finish)
            rewarding_submit(rewarding, i);
    while (rollout->unfinished || !cancel_from(rollout, rollout->cut)) {
        if (!event_loop_run_once(rollout->run->loop, error))
            return false;
        take_events(rollout, rewarding);
    }
    for (size_t i = rollout->batch_requests; i < rollout->requests.count; i++) {
        const struct request_state *request = &rollout->requests.items[i];
        if (request->drawn > rollout->cut)
            trajectory_truncate(request->trajectory, request->before + rollout->cut);
    }
    return true;
}

static bool complete_prompts(struct run *run, struct trajectories *batch,
                             struct trajectories *lookahead,
                             const struct config_generation *settings, struct error *error) {
    struct rollout rollout = {.run = run, .settings = settings};
    submit_unfinished(&rollout, batch);
    rollout.unfinished = rollout.batch_requests = rollout.requests.count;
    if (lookahead && rollout.unfinished)
        submit_unfinished(&rollout, lookahead);
    sampler_dispatch(run->sampler); // so that the devices are busy while the texts are read
    struct rewarding rewarding;
    bool ok =
        rewarding_begin(&rewarding, run, batch, error) && collect(&rollout, &rewarding, error);
    rewarding_free(&rewarding);
    cancel_from(&rollout, 0); // after a failure
    ARRAY_FREE(&rollout.requests);
    return ok;
}

bool rollout_generate(struct run *run, struct trajectories *batch, struct trajectories *lookahead,
                      const struct config_generation *settings, struct error *error) {
    run_enter(run, PHASE_GATHER);
    if (!engine_open(run->engine, PURPOSE_GENERATE, model_bit(run->models->primary), error))
        return false;

    run_enter(run, PHASE_GENERATE);
    bool ok = run->episodes ? episode_rollout_run(run, batch, settings, error)
                            : complete_prompts(run, batch, lookahead, settings, error);
    if (!ok)
        return false;

    run_enter(run, PHASE_RELEASE);
    return engine_close(run->engine, NULL, error);
}
