// Takes a data set in portions that are large enough to keep every rank full.
#include "coordinator/tasks/inference.h"

#include <math.h>

#include "common/base/number.h"
#include "coordinator/tasks/rewarding.h"
#include "coordinator/tasks/rollout.h"
#include "coordinator/tasks/sample_log.h"
#include "coordinator/tasks/scoring.h"
#include "coordinator/tasks/summary.h"

struct inference {
    const struct dataset *dataset;
    const struct config_generation *settings; // NULL when the file has the completions
    int64_t step;                             // keys the samples
    const struct eval_set *set;               // NULL for the tasks' own pass
};

static bool run_portion(struct run *run, struct inference inference, struct trajectories *batch,
                        struct error *error) {
    if (inference.settings)
        return rollout_generate(run, batch, NULL, inference.settings, error) &&
               scoring_run(run, batch, SCORE_REWARDS | SCORE_EVALUATION, error) &&
               rewarding_await(run, batch, error);
    if (!rewarding_submit_all(run, batch, error) ||
        !scoring_run(run, batch, SCORE_REWARDS | SCORE_LOGPROBS, error) ||
        !rewarding_await(run, batch, error))
        return false;
    journal_advance(run->journal, (int64_t)batch->count);
    return true;
}

// Tokens drawn from NaN look like any others, and would pass for a result.
static bool check_logprobs(const struct trajectories *batch, struct error *error) {
    for (const struct trajectory *trajectory = batch->items;
         trajectory < batch->items + batch->count; trajectory++) {
        for (size_t t = 0; t < trajectory->logprobs.count; t++) {
            if (!isnan(trajectory->logprobs.items[t]))
                continue;
            error_set(error, "row %lld: the model's log-probs are NaN", (long long)trajectory->row);
            return error_hint(error,
                              "look for NaN in its weights, and prefer dtype \"bf16\" to \"fp16\"");
        }
    }
    return true;
}

static bool run_all(struct run *run, struct inference inference, struct summary *summary,
                    struct error *error) {
    // Generation shows progress as each sample ends, but scoring only after each portion.
    int64_t samples_for_each_rank = inference.settings ? 4096 : 256;
    int64_t rows = dataset_counts(inference.dataset)->kept;
    int64_t group = inference.settings ? inference.settings->samples_per_prompt : 1;
    int64_t portion = divide_up(samples_for_each_rank * run->setup->job.ranks, group);
    bool ok = true;
    journal_begin_pass(run->journal, inference.set ? inference.set->key : "data.train",
                       rows * group);
    for (int64_t first = 0; ok && first < rows; first += portion) {
        struct trajectories batch = {.group = group, .dataset = inference.dataset};
        for (int64_t index = first; ok && index < smaller(rows, first + portion); index++)
            ok = trajectories_add(&batch, index, inference.step, error);
        ok = ok && run_portion(run, inference, &batch, error) &&
             (inference.set || check_logprobs(&batch, error));
        if (ok) {
            summary_add(summary, &batch);
            summary_add_teacher(summary, &batch);
        }
        if (ok && inference.set)
            sample_log_write_evaluated(run, &batch, inference.set,
                                       run->config->log.eval_samples - first * group);
        // Samples are worth keeping even when their rewards have failed.
        if (!inference.set && (ok || run->reward_failed))
            sample_log_write(run, &batch, inference.step, CONFIG_ALL);
        trajectories_free(&batch);
    }
    return ok;
}

// Every evaluation draws the same random numbers, so what changes between two is the policy.
bool inference_evaluate_policy(struct run *run, const struct eval_set *set, json_t *line,
                               struct error *error) {
    struct summary summary = summary_new(run->setup);
    struct inference inference = {set->dataset, &run->config->eval.generation, 0, set};
    bool ok = run_all(run, inference, &summary, error);
    summary_report(&summary, line);
    summary_report_passes(&summary, line);
    summary_free(&summary);
    return ok;
}

static bool step(struct run *run, struct step_totals *totals, json_t *line, struct error *error) {
    const struct config *config = run->config;
    struct summary summary = summary_new(run->setup);
    struct inference inference = {run->setup->data.train,
                                  config->task == TASK_GENERATE ? &config->generation : NULL, 1,
                                  NULL};
    bool ok = run_all(run, inference, &summary, error);
    totals->samples = summary.samples;
    totals->tokens = summary.tokens;
    summary_report(&summary, line);
    if (ok && run->setup->rewards) {
        json_t *evaluation = json_pack("{si}", "step", 1);
        set_count(evaluation, "rows", dataset_counts(inference.dataset)->kept);
        summary_report(&summary, evaluation);
        summary_report_passes(&summary, evaluation);
        journal_eval(run->journal, evaluation);
    }
    summary_free(&summary);
    return ok;
}

const struct task_functions inference_task = {step, NULL};
