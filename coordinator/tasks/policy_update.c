// The passes of each update, and their losses.
#include "coordinator/tasks/policy_update.h"

#include "common/base/number.h"
#include "coordinator/rl/minibatch.h"
#include "coordinator/tasks/rollout.h"
#include "coordinator/tasks/sample_log.h"
#include "coordinator/tasks/supervised.h"
#include "coordinator/tasks/update.h"

// The passes of one update: the policy's on its samples and on pretraining text, then the critic's.
struct update_passes {
    struct model_pass items[3];
    size_t count;
    const struct model_pass *policy, *critic; // either may be NULL
    struct supervised_batch pretraining;
};

static struct loss policy_loss(const struct run *run) {
    static const enum loss_kind kinds[] = {[CONFIG_LOSS_CLIP] = LOSS_POLICY,
                                           [CONFIG_LOSS_CISPO] = LOSS_CISPO,
                                           [CONFIG_LOSS_DPPO] = LOSS_DPPO};
    const struct config_algorithm *algorithm = &run->config->algorithm;
    return (struct loss){.kind = kinds[algorithm->loss],
                         .inverse_temperature =
                             rollout_inverse_temperature(&run->config->generation),
                         .sequence_ratio = algorithm->ratio == RATIO_SEQUENCE,
                         .clip_low = (float)algorithm->clip_low,
                         .clip_high = (float)algorithm->clip_high,
                         .dual_clip = (float)algorithm->dual_clip,
                         .kl_coef = algorithm->kl_in == KL_IN_LOSS ? (float)run->at.kl_coef : 0,
                         .entropy_coef = (float)algorithm->entropy_coef};
}

static const struct model_pass *add_pass(struct update_passes *passes, struct model_pass pass) {
    passes->items[passes->count] = pass;
    return &passes->items[passes->count++];
}

static bool prepare_passes(struct run *run, const struct minibatch *minibatch, int64_t prompts,
                           struct update_passes *passes, struct error *error) {
    const struct config *config = run->config;
    const struct models *models = run->models;
    struct workload workload = {minibatch->samples.items, (int64_t)minibatch->samples.count, 1,
                                OUTPUT_BEFORE_TRAINED};
    if (models->critic == NONE || run->at.step >= config->critic.warmup_steps)
        passes->policy =
            add_pass(passes, (struct model_pass){.model = models->primary,
                                                 .workload = workload,
                                                 .loss = policy_loss(run),
                                                 .terms = minibatch->policy_terms.items});
    if (passes->policy && run->setup->data.pretrain) {
        if (!supervised_batch_take(&passes->pretraining, run, LOSS_CROSS_ENTROPY,
                                   run->setup->data.pretrain, &run->at.pretrain_rows, prompts,
                                   config->algorithm.pretrain_coef, error))
            return false;
        add_pass(passes, passes->pretraining.pass);
    }
    if (models->critic != NONE) {
        struct loss loss = {.kind = LOSS_VALUE, .value_clip = (float)config->algorithm.value_clip};
        passes->critic =
            add_pass(passes, (struct model_pass){.model = models->critic,
                                                 .workload = workload,
                                                 .loss = loss,
                                                 .terms = minibatch->value_terms.items});
    }
    return true;
}

static void add_metrics(struct policy_metrics *metrics, const struct update_passes *passes,
                        double tokens) {
    if (passes->policy) {
        const struct loss_totals *totals = &passes->policy->result.totals;
        mean_add(&metrics->entropy, totals->entropy, tokens);
        mean_add(&metrics->clipped, totals->clipped, tokens);
        metrics->gap = larger_or_nan(metrics->gap, totals->gap);
    }
    if (passes->critic)
        mean_add(&metrics->value_loss, passes->critic->result.totals.loss, 1);
}

struct training {
    const struct trajectories *batch;

    bool logged;
    struct step_totals *totals;
    struct policy_metrics *metrics;
};

static void log_once(const struct run *run, struct training *training) {
    if (!training->logged)
        sample_log_write(run, training->batch, run->at.step + 1, run->config->log.samples);
    training->logged = true;
}

static bool update(struct run *run, struct training *training, const struct minibatch *minibatch,
                   int64_t prompts, struct error *error) {

    struct update_passes passes = {0};
    bool ok = prepare_passes(run, minibatch, prompts, &passes, error) &&
              update_start(run, passes.items, passes.count, error);
    if (ok)
        log_once(run, training);
    ok = ok && update_finish(run, passes.items, passes.count, training->totals, error);
    if (ok)
        add_metrics(training->metrics, &passes, (double)minibatch->policy_terms.count);
    supervised_batch_free(&passes.pretraining);
    return ok;
}

bool policy_update_run(struct run *run, const struct trajectories *batch,
                       struct step_totals *totals, struct policy_metrics *metrics,
                       struct error *error) {
    const struct config_training *settings = &run->config->training;
    const int64_t *version = &engine_versions(run->engine)[run->models->primary];
    struct training training = {.batch = batch, .totals = totals, .metrics = metrics};
    int64_t prompts = (int64_t)(batch->count / batch->group), parts = settings->minibatches;
    for (size_t i = 0; i < batch->count; i++)
        mean_add(&metrics->stale, trajectory_stale_tokens(&batch->items[i], *version),
                 trajectory_trained_tokens(&batch->items[i]));
    bool ok = true;
    for (int64_t i = 0; ok && i < settings->passes * parts; i++) {
        int64_t first = i % parts * prompts / parts, end = (i % parts + 1) * prompts / parts;
        struct minibatch minibatch =
            minibatch_make(batch->items + first * batch->group, (end - first) * batch->group,
                           run->config, *version);
        ok = !minibatch.samples.count || update(run, &training, &minibatch, end - first, error);
        minibatch_free(&minibatch);
    }
    if (ok)
        log_once(run, &training); // if there was no update
    return ok;
}
