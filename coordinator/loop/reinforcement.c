// An RL step: generate, reward, score, advantages, train, update. `step`, at the end, is the
// outline.
#include "coordinator/loop/reinforcement.h"

#include <math.h>

#include "common/base/number.h"
#include "coordinator/loop/advantages.h"
#include "coordinator/loop/generation.h"
#include "coordinator/loop/inference.h"
#include "coordinator/loop/rollout.h"
#include "coordinator/loop/summary.h"
#include "coordinator/loop/supervised.h"

enum { MAX_ROUNDS = 10 }; // of replacing flat groups

// Each round has random numbers of its own, so a row that comes twice in a step is sampled afresh.
static bool sample_prompts(struct run *run, struct episodes *episodes, int64_t prompts,
                           int64_t round, unsigned scores, struct error *error) {
    int64_t key = run->at.step + 1 + ((round - 1) << 32);
    episodes->dataset = run->setup->data.train;
    for (int64_t i = 0; i < prompts; i++)
        if (!episodes_add(episodes, run_next_example(episodes->dataset, &run->at.rows), error))
            return false;
    return rollout_generate(run, episodes, &run->config->generation, key, error) &&
           rollout_score(run, episodes, scores, error);
}

// Draws new prompts in place of those whose groups are flat. The last round keeps what it gets.
static bool sample_varied_groups(struct run *run, struct episodes *kept, struct summary *summary,
                                 struct error *error) {
    size_t wanted = run_batch_rows(run) * kept->group;
    bool ok = true;
    for (int round = 1; ok && kept->count < wanted; round++) {
        struct episodes fresh = {.group = kept->group};
        ok = sample_prompts(run, &fresh, (int64_t)((wanted - kept->count) / kept->group), round,
                            SCORE_REWARDS, error);
        if (ok)
            summary_add(summary, &fresh);
        for (size_t first = 0; ok && first < fresh.count; first += fresh.group) {
            if (round < MAX_ROUNDS && advantages_group_is_flat(&fresh, first, run->config))
                continue;
            for (size_t i = first; i < first + fresh.group; i++) {
                ARRAY_PUSH(kept, fresh.items[i]);
                fresh.items[i] = (struct episode){0};
            }
        }
        episodes_free(&fresh);
    }
    return ok && rollout_score(run, kept, SCORE_BASELINES, error);
}

// The summary counts every episode that was sampled, kept or not.
static bool sample_batch(struct run *run, struct episodes *episodes, struct summary *summary,
                         struct error *error) {
    if (run->config->algorithm.drop_flat_groups)
        return sample_varied_groups(run, episodes, summary, error);
    if (!sample_prompts(run, episodes, run_batch_rows(run), 1, SCORE_REWARDS | SCORE_BASELINES,
                        error))
        return false;
    summary_add(summary, episodes);
    return true;
}

// The trained episodes of one update, with the terms of both its losses.
struct minibatch {
    ARRAY(const struct sample *) samples;
    ARRAY(struct term) policy_terms;
    ARRAY(struct term) value_terms;
};

static struct minibatch minibatch_of(const struct config *config, const struct episode *first,
                                     const struct episode *end) {
    struct minibatch batch = {0};
    int64_t tokens = 0;
    for (const struct episode *episode = first; episode < end; episode++) {
        if (episode->trained) {
            ARRAY_PUSH(&batch.samples, &episode->sample);
            tokens += episode_length(episode);
        }
    }
    for (const struct episode *episode = first; episode < end; episode++) {
        if (!episode->trained)
            continue;
        float weight =
            (float)advantages_token_weight(config, episode, tokens, (int64_t)batch.samples.count);
        for (int32_t t = 0; t < episode_length(episode); t++) {
            ARRAY_PUSH(&batch.policy_terms,
                       (struct term){weight, episode->logprobs.items[t],
                                     episode->reference ? episode->reference[t] : 0,
                                     episode->advantages[t]});
            if (episode->values)
                ARRAY_PUSH(&batch.value_terms,
                           (struct term){(float)(1 / (double)tokens), episode->values[t], 0,
                                         episode->returns[t]});
        }
    }
    return batch;
}

static struct loss policy_loss(const struct run *run) {
    const struct config_algorithm *algorithm = &run->config->algorithm;
    return (struct loss){.kind = LOSS_POLICY,
                         .inverse_temperature =
                             generation_inverse_temperature(&run->config->generation),
                         .sequence_ratio = algorithm->ratio == RATIO_SEQUENCE,
                         .clip_low = (float)algorithm->clip_low,
                         .clip_high = (float)algorithm->clip_high,
                         .dual_clip = (float)algorithm->dual_clip,
                         .kl_coef = algorithm->kl_in == KL_IN_LOSS ? (float)run->at.kl_coef : 0,
                         .entropy_coef = (float)algorithm->entropy_coef};
}

struct training {
    struct run *run;
    struct tally *tally;
    const struct episodes *unlogged; // NULL once they are in samples.jsonl
    int64_t sampled_version;
    struct mean entropy, clipped, value_loss;
    double gap;
};

static void log_samples(void *context) {
    struct training *training = context;
    struct run *run = training->run;
    if (training->unlogged)
        rollout_log(run, training->unlogged, run->at.step + 1, run->config->log.samples);
    training->unlogged = NULL;
}

static void note_policy(struct training *training, const struct sweep *sweep, size_t tokens,
                        bool on_policy) {
    const struct loss_totals *totals = &sweep->result.totals;
    training->entropy.sum += totals->entropy;
    training->clipped.sum += totals->clipped;
    training->clipped.count = training->entropy.count += (double)tokens;
    if (on_policy)
        training->gap = fmax(training->gap, totals->gap);
}

static bool update(struct run *run, const struct minibatch *batch, int64_t prompts,
                   struct training *training, struct error *error) {
    const struct config *config = run->config;
    const struct models *models = run->models;
    bool with_policy = models->critic == NONE || run->at.step >= config->critic.warmup_steps;
    bool on_policy =
        run->engine.machine.cycle.versions[models->primary] == training->sampled_version;
    struct workload workload = {batch->samples.items, (int64_t)batch->samples.count, 1,
                                OUTPUT_BEFORE_TRAINED};
    struct lesson pretraining = {0};
    struct sweep sweeps[3];
    size_t count = 0;
    bool ok = true;

    if (with_policy)
        sweeps[count++] = (struct sweep){.model = models->primary,
                                         .workload = workload,
                                         .loss = policy_loss(run),
                                         .terms = batch->policy_terms.items};
    if (with_policy && run->setup->data.pretrain) {
        ok =
            lesson_prepare(&pretraining, run, LOSS_CROSS_ENTROPY, run->setup->data.pretrain,
                           &run->at.pretrain_rows, prompts, config->algorithm.pretrain_coef, error);
        sweeps[count++] = pretraining.sweep;
    }
    if (models->critic != NONE)
        sweeps[count++] = (struct sweep){
            .model = models->critic,
            .workload = workload,
            .loss = {.kind = LOSS_VALUE, .value_clip = (float)config->algorithm.value_clip},
            .terms = batch->value_terms.items};
    sweeps[0].meanwhile = log_samples;
    sweeps[0].context = training;
    ok = ok && run_update(run, sweeps, count, training->tally, error);
    lesson_free(&pretraining);

    if (ok && with_policy)
        note_policy(training, &sweeps[0], batch->policy_terms.count, on_policy);
    if (ok && models->critic != NONE) {
        training->value_loss.sum += sweeps[count - 1].result.totals.loss;
        training->value_loss.count++;
    }
    return ok;
}

static bool train(struct run *run, const struct episodes *episodes, struct training *training,
                  struct error *error) {
    const struct config_training *settings = &run->config->training;
    int64_t prompts = (int64_t)(episodes->count / episodes->group), parts = settings->minibatches;
    bool ok = true;
    for (int64_t i = 0; ok && i < settings->passes * parts; i++) {
        int64_t first = i % parts * prompts / parts, end = (i % parts + 1) * prompts / parts;
        struct minibatch batch =
            minibatch_of(run->config, episodes->items + first * episodes->group,
                         episodes->items + end * episodes->group);
        ok = !batch.samples.count || update(run, &batch, end - first, training, error);
        ARRAY_FREE(&batch.samples);
        ARRAY_FREE(&batch.policy_terms);
        ARRAY_FREE(&batch.value_terms);
    }
    return ok;
}

// The mean over the episodes of their summed log-prob differences from the reference.
static double measure_kl(const struct episodes *episodes) {
    double sum = 0;
    for (const struct episode *episode = episodes->items;
         episode < episodes->items + episodes->count; episode++)
        for (int32_t t = 0; episode->reference && t < episode_length(episode); t++)
            sum += (double)episode->logprobs.items[t] - episode->reference[t];
    return sum / (double)episodes->count;
}

static void adapt_kl_coef(struct run *run, double kl, size_t samples) {
    double target = run->config->algorithm.kl_target;
    if (target > 0)
        run->at.kl_coef *= 1 + fmin(fmax(kl / target - 1, -0.2), 0.2) * (double)samples / 10000;
}

static void report(const struct run *run, const struct summary *summary,
                   const struct training *training, double kl, json_t *line) {
    training->tally->samples = summary->episodes;
    training->tally->tokens = summary->tokens;
    summary_report(summary, line);
    set_number(line, "kl", kl);
    set_number(line, "kl_coef", run->at.kl_coef);
    set_number(line, "entropy", training->entropy.sum / training->entropy.count);
    set_number(line, "clip_fraction", mean_of(training->clipped));
    set_number(line, "value_loss", mean_of(training->value_loss));
    set_number(line, "logprob_gap", training->gap);
}

static bool step(struct run *run, struct tally *tally, json_t *line, struct error *error) {
    const struct config *config = run->config;
    struct episodes episodes = {.group = config->generation.samples_per_prompt};
    struct summary summary = summary_new(run->setup);
    struct training training = {run, tally, &episodes,
                                .sampled_version =
                                    run->engine.machine.cycle.versions[run->models->primary]};

    bool ok = sample_batch(run, &episodes, &summary, error);
    if (ok) {
        run_enter(run, PHASE_TRAIN);
        advantages_compute(&episodes, config, run->at.kl_coef);
        ok = train(run, &episodes, &training, error);
    }
    if (ok) {
        double kl = measure_kl(&episodes);
        report(run, &summary, &training, kl, line);
        log_samples(&training); // if there was no update
        adapt_kl_coef(run, kl, episodes.count);
    }
    summary_free(&summary);
    episodes_free(&episodes);
    return ok;
}

const struct task_parts reinforcement_task = {step, inference_evaluate_policy};
