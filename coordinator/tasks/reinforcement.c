// An RL step, whose data flows one way: rows, requests, trajectories, rewards, advantages,
// micro-batches, metrics. `collect` and `step` are the outline.
#include "coordinator/tasks/reinforcement.h"

#include <math.h>

#include "coordinator/rl/advantages.h"
#include "coordinator/tasks/inference.h"
#include "coordinator/tasks/policy_update.h"
#include "coordinator/tasks/prompts.h"
#include "coordinator/tasks/rewarding.h"
#include "coordinator/tasks/rollout.h"
#include "coordinator/tasks/scoring.h"

enum { MAX_ROUNDS = 10 }; // of replacing flat groups

// The mean over the trajectories of their summed log-prob differences from the reference.
static double measure_kl(const struct trajectories *batch) {
    double sum = 0;
    for (size_t i = 0; i < batch->count; i++) {
        const struct trajectory *trajectory = &batch->items[i];
        for (size_t t = 0; trajectory->reference && t < trajectory->logprobs.count; t++)
            sum += (double)trajectory->logprobs.items[t] - trajectory->reference[t];
    }
    return sum / (double)batch->count;
}

static void adapt_kl_coef(struct run *run, double kl, size_t samples) {
    double target = run->config->algorithm.kl_target;
    if (target > 0)
        run->at.kl_coef *= 1 + fmin(fmax(kl / target - 1, -0.2), 0.2) * (double)samples / 10000;
}

static void report(const struct run *run, const struct summary *summary,
                   const struct policy_metrics *metrics, double kl, struct step_totals *totals,
                   json_t *line) {
    totals->samples = summary->samples;
    totals->tokens = summary->tokens;
    summary_report(summary, line);
    set_number(line, "kl", kl);
    set_number(line, "kl_coef", run->at.kl_coef);
    set_number(line, "entropy", metrics->entropy.sum / metrics->entropy.count);
    set_number(line, "clip_fraction", mean_of(metrics->clipped));
    set_number(line, "value_loss", mean_of(metrics->value_loss));
    set_number(line, "logprob_gap", metrics->gap);
    set_number(line, "stale_fraction", mean_of(metrics->stale));
}

// What a step samples. Until it has finished, it works on a copy of the job's lookahead.
struct samples {
    struct trajectories batch, lookahead;
    struct summary summary; // of all that it has finished, kept or not
};

static bool collect(struct run *run, struct samples *samples, struct trajectories *batch,
                    int64_t prompts, int round, unsigned scores, struct error *error) {
    bool ok = prompts_take(run, prompts, round, batch, &samples->lookahead, error) &&
              rollout_generate(run, batch, &samples->lookahead, &run->config->generation, error) &&
              scoring_run(run, batch, scores, error) && rewarding_await(run, batch, error);
    if (ok)
        summary_add(&samples->summary, batch);
    return ok;
}

// Draws new prompts in place of those whose groups are flat. The last round keeps what it gets.
static bool collect_varied(struct run *run, struct samples *samples, struct error *error) {
    struct trajectories *kept = &samples->batch;
    int64_t wanted = prompts_in_step(run);
    bool ok = true;
    for (int round = 0; ok && kept->count < wanted * kept->group; round++) {
        struct trajectories fresh = {.group = kept->group, .dataset = kept->dataset};
        int64_t prompts = wanted - (int64_t)(kept->count / kept->group);
        ok = collect(run, samples, &fresh, prompts, round, SCORE_REWARDS, error);
        for (size_t first = 0; ok && first < fresh.count; first += fresh.group)
            if (round == MAX_ROUNDS - 1 || !advantages_group_is_flat(&fresh, first, run->config))
                trajectories_move_group(&fresh, first, kept);
        trajectories_free(&fresh);
    }
    return ok && scoring_run(run, kept, SCORE_BASELINES, error);
}

static bool step(struct run *run, struct step_totals *totals, json_t *line, struct error *error) {
    const struct config *config = run->config;
    struct samples samples = {.batch = {.group = config->generation.samples_per_prompt,
                                        .dataset = run->setup->data.train},
                              .lookahead = trajectories_copy(&run->lookahead),
                              .summary = summary_new(run->setup)};
    struct trajectories *batch = &samples.batch;
    struct policy_metrics metrics = {0};

    bool ok = config->algorithm.drop_flat_groups
                  ? collect_varied(run, &samples, error)
                  : collect(run, &samples, batch, prompts_in_step(run), 0,
                            SCORE_REWARDS | SCORE_BASELINES, error);
    if (ok) {
        run_enter(run, PHASE_TRAIN);
        summary_add_teacher(&samples.summary, batch);
        advantages_compute(batch, config, run->at.kl_coef);
        ok = policy_update_run(run, batch, totals, &metrics, error);
    }
    if (ok) {
        double kl = measure_kl(batch);
        report(run, &samples.summary, &metrics, kl, totals, line);
        adapt_kl_coef(run, kl, batch->count);
        trajectories_free(&run->lookahead);
        run->lookahead = samples.lookahead;
        samples.lookahead = (struct trajectories){0};
    }
    summary_free(&samples.summary);
    trajectories_free(&samples.lookahead);
    trajectories_free(batch);
    return ok;
}

const struct task_functions reinforcement_task = {step, inference_evaluate_policy};
