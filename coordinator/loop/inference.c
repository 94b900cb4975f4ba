// Takes a data set in portions that are large enough to keep every rank full.
#include "coordinator/loop/inference.h"

#include <math.h>

#include "common/base/number.h"
#include "coordinator/loop/rollout.h"
#include "coordinator/loop/summary.h"

struct survey {
    const struct dataset *dataset;
    const struct config_generation *settings; // NULL when the file has the completions
    int64_t step;                             // keys the samples
    bool logged;
};

static bool survey_portion(struct run *run, struct survey survey, struct episodes *episodes,
                           struct error *error) {
    if (survey.settings)
        return rollout_generate(run, episodes, survey.settings, survey.step, error) &&
               rollout_score(run, episodes, SCORE_REWARDS, error);
    if (!rollout_adopt(run, episodes, error) ||
        !rollout_score(run, episodes, SCORE_REWARDS | SCORE_LOGPROBS, error))
        return false;
    journal_advance(run->journal, (int64_t)episodes->count);
    return true;
}

// Tokens drawn from NaN look like any others, and would pass for a result.
static bool check_logprobs(const struct episodes *episodes, struct error *error) {
    for (const struct episode *episode = episodes->items;
         episode < episodes->items + episodes->count; episode++) {
        for (size_t t = 0; t < episode->logprobs.count; t++) {
            if (!isnan(episode->logprobs.items[t]))
                continue;
            error_set(error, "row %lld: the model's log-probs are NaN", (long long)episode->row);
            return error_hint(error,
                              "look for NaN in its weights, and prefer dtype \"bf16\" to \"fp16\"");
        }
    }
    return true;
}

static bool survey_all(struct run *run, struct survey survey, struct summary *summary,
                       struct error *error) {
    // Generation shows progress as each sample ends, but scoring only after each portion.
    int64_t episodes_for_each_rank = survey.settings ? 4096 : 256;
    int64_t rows = dataset_counts(survey.dataset)->kept;
    int64_t group = survey.settings ? survey.settings->samples_per_prompt : 1;
    int64_t portion = divide_up(episodes_for_each_rank * run->setup->job.ranks, group);
    bool ok = true, held_out = survey.dataset == run->setup->data.eval;
    journal_survey(run->journal, held_out ? "data.eval" : "data.train", rows * group);
    for (int64_t first = 0; ok && first < rows; first += portion) {
        struct episodes episodes = {.group = group, .dataset = survey.dataset};
        for (int64_t index = first; ok && index < smaller(rows, first + portion); index++)
            ok = episodes_add(&episodes, index, error);
        ok = ok && survey_portion(run, survey, &episodes, error) &&
             (!survey.logged || check_logprobs(&episodes, error));
        if (ok) {
            summary_add(summary, &episodes);
            rollout_log(run, &episodes, survey.step, survey.logged ? CONFIG_ALL : 0);
        }
        episodes_free(&episodes);
    }
    return ok;
}

// Every evaluation draws the same random numbers, so what changes between two is the policy.
bool inference_evaluate_policy(struct run *run, json_t *line, struct error *error) {
    struct summary summary = summary_new(run->setup);
    struct survey survey = {run->setup->data.eval, &run->config->eval.generation, 0, false};
    bool ok = survey_all(run, survey, &summary, error);
    summary_report(&summary, line);
    summary_report_passes(&summary, line);
    summary_free(&summary);
    return ok;
}

static bool step(struct run *run, struct tally *tally, json_t *line, struct error *error) {
    const struct config *config = run->config;
    struct summary summary = summary_new(run->setup);
    struct survey survey = {run->setup->data.train,
                            config->task == TASK_GENERATE ? &config->generation : NULL, 1, true};
    bool ok = survey_all(run, survey, &summary, error);
    tally->samples = summary.episodes;
    tally->tokens = summary.tokens;
    summary_report(&summary, line);
    if (ok && run->setup->rewards) {
        json_t *evaluation = json_pack("{si}", "step", 1);
        set_count(evaluation, "rows", dataset_counts(survey.dataset)->kept);
        summary_report(&summary, evaluation);
        summary_report_passes(&summary, evaluation);
        journal_eval(run->journal, evaluation);
    }
    summary_free(&summary);
    return ok;
}

const struct task_parts inference_task = {step, NULL};
