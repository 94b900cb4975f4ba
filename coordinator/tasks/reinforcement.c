// An RL step, whose data flows one way: rows, requests, trajectories, rewards, advantages,
// micro-batches, metrics. `collect` and `step` are the outline.
#include "coordinator/tasks/reinforcement.h"

#include <math.h>

#include "common/base/number.h"
#include "coordinator/rl/advantages.h"
#include "coordinator/tasks/inference.h"
#include "coordinator/tasks/policy_update.h"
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
                   const struct policy_metrics *metrics, double kl, json_t *line) {
    summary_report(summary, line);
    set_number(line, "kl", kl);
    set_number(line, "kl_coef", run->at.kl_coef);
    set_number(line, "entropy", metrics->entropy.sum / metrics->entropy.count);
    set_number(line, "clip_fraction", mean_of(metrics->clipped));
    set_number(line, "value_loss", mean_of(metrics->value_loss));
    set_number(line, "logprob_gap", metrics->gap);
}

static bool take_prompts(struct run *run, struct trajectories *batch, int64_t prompts,
                         struct error *error) {
    for (int64_t i = 0; i < prompts; i++)
        if (!trajectories_add(batch, run_next_example(batch->dataset, &run->at.rows), error))
            return false;
    return true;
}

// Each round has random numbers of its own, so a row that comes twice in a step is sampled afresh.
static bool collect(struct run *run, struct trajectories *batch, int64_t prompts, int64_t round,
                    unsigned scores, struct summary *summary, struct error *error) {
    int64_t key = run->at.step + 1 + (round << 32);
    bool ok = take_prompts(run, batch, prompts, error) &&
              rollout_generate(run, batch, &run->config->generation, key, error) &&
              scoring_run(run, batch, scores, error) && rewarding_await(run, batch, error);
    if (ok)
        summary_add(summary, batch);
    return ok;
}

// Draws new prompts in place of those whose groups are flat, and the last round keeps what it gets.
// So a step takes no fixed number of rows, and an epoch's end does not cut it short.
static bool collect_varied(struct run *run, struct trajectories *kept, struct summary *summary,
                           struct error *error) {
    int64_t wanted = smaller(run->config->training.batch_size, dataset_counts(kept->dataset)->kept);
    bool ok = true;
    for (int round = 0; ok && kept->count < wanted * kept->group; round++) {
        struct trajectories fresh = {.group = kept->group, .dataset = kept->dataset};
        int64_t prompts = wanted - (int64_t)(kept->count / kept->group);
        ok = collect(run, &fresh, prompts, round, SCORE_REWARDS, summary, error);
        for (size_t first = 0; ok && first < fresh.count; first += fresh.group)
            if (round == MAX_ROUNDS - 1 || !advantages_group_is_flat(&fresh, first, run->config))
                trajectories_move_group(&fresh, first, kept);
        trajectories_free(&fresh);
    }
    return ok && scoring_run(run, kept, SCORE_BASELINES, error);
}

static bool step(struct run *run, struct step_totals *totals, json_t *line, struct error *error) {
    const struct config *config = run->config;
    struct trajectories batch = {.group = config->generation.samples_per_prompt,
                                 .dataset = run->setup->data.train};
    struct summary summary = summary_new(run->setup); // of all that is sampled, kept or not
    struct policy_metrics metrics = {0};

    bool ok = config->algorithm.drop_flat_groups
                  ? collect_varied(run, &batch, &summary, error)
                  : collect(run, &batch, run_batch_rows(run), 0, SCORE_REWARDS | SCORE_BASELINES,
                            &summary, error);
    if (ok) {
        run_enter(run, PHASE_TRAIN);
        advantages_compute(&batch, config, run->at.kl_coef);
        ok = policy_update_run(run, &batch, totals, &metrics, error);
    }
    if (ok) {
        double kl = measure_kl(&batch);
        totals->samples = summary.samples;
        totals->tokens = summary.tokens;
        report(run, &summary, &metrics, kl, line);
        adapt_kl_coef(run, kl, batch.count);
    }
    summary_free(&summary);
    trajectories_free(&batch);
    return ok;
}

const struct task_functions reinforcement_task = {step, inference_evaluate_policy};
