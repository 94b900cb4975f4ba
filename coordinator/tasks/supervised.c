// A supervised step is the RL step without its first parts: take rows, score them if need be,
// update.
#include "coordinator/tasks/supervised.h"

#include <math.h>

#include "common/base/number.h"
#include "coordinator/tasks/update.h"

static bool compares_logprobs(enum loss_kind kind) {
    return loss_is_pairwise(kind) && kind != LOSS_REWARD_PAIR;
}

static bool score_reference(struct supervised_batch *batch, struct run *run, int64_t outputs,
                            struct error *error) {
    struct model_pass pass = {.model = run->models->reference,
                              .workload = batch->pass.workload,
                              .loss = {.kind = LOSS_NONE, .inverse_temperature = 1},
                              .outputs = NEW(float, outputs)};
    run_enter(run, PHASE_SCORE);
    bool ok = trainer_score(run->trainer, &pass, 1, error);
    for (int64_t i = 0; i < outputs; i++)
        batch->terms[i].reference = pass.outputs[i];
    free(pass.outputs);
    run_enter(run, PHASE_TRAIN);
    return ok;
}

bool supervised_batch_take(struct supervised_batch *batch, struct run *run, enum loss_kind kind,
                           const struct dataset *dataset, struct cursor *cursor, int64_t rows,
                           double weight, struct error *error) {
    *batch = (struct supervised_batch){0};
    ARRAY_RESERVE(&batch->examples, rows); // so that the samples do not move
    for (int64_t row = 0; row < rows; row++) {
        struct example *example = &batch->examples.items[row];
        if (!dataset_example(dataset, run_next_example(dataset, cursor), example, error))
            return false;
        batch->examples.count++;
        for (int i = 0; i < example->sample_count; i++) {
            ARRAY_PUSH(&batch->samples, &example->samples[i]);
            batch->tokens += (int64_t)example->samples[i].tokens.count;
        }
        if (compares_logprobs(kind))
            batch->chosen_tokens += sample_trained_tokens(&example->samples[0]);
    }
    bool pairs = loss_is_pairwise(kind);
    struct workload workload = {batch->samples.items, (int64_t)batch->samples.count, pairs ? 2 : 1,
                                kind == LOSS_REWARD_PAIR ? OUTPUT_LAST : OUTPUT_BEFORE_TRAINED};
    int64_t outputs = workload_outputs(&workload);
    batch->count = pairs ? rows : outputs;
    batch->terms = NEW(struct term, outputs);
    for (int64_t i = 0; i < outputs; i++)
        batch->terms[i].weight = (float)(weight / (double)batch->count);
    const struct config_algorithm *algorithm = &run->config->algorithm;
    double sft_weight = algorithm->sft_coef / (double)larger(batch->chosen_tokens, 1);
    batch->pass = (struct model_pass){.model = run->models->primary,
                                      .workload = workload,
                                      .loss = {.kind = kind,
                                               .inverse_temperature = 1,
                                               .beta = (float)algorithm->beta,
                                               .label_smoothing = (float)algorithm->label_smoothing,
                                               .sft_weight = (float)sft_weight},
                                      .terms = batch->terms};
    return !compares_logprobs(kind) || score_reference(batch, run, outputs, error);
}

void supervised_batch_free(struct supervised_batch *batch) {
    for (size_t i = 0; i < batch->examples.count; i++)
        example_free(&batch->examples.items[i]);
    ARRAY_FREE(&batch->examples);
    ARRAY_FREE(&batch->samples);
    free(batch->terms);
}

static enum loss_kind loss_of(const struct run *run) {
    static const enum loss_kind of_dpo[] = {[CONFIG_LOSS_SIGMOID] = LOSS_DPO_PAIR,
                                            [CONFIG_LOSS_IPO] = LOSS_IPO_PAIR,
                                            [CONFIG_LOSS_APO_ZERO] = LOSS_APO_ZERO_PAIR};
    if (run->config->task == TASK_DPO)
        return of_dpo[run->config->algorithm.loss];
    return run->config->task == TASK_REWARD ? LOSS_REWARD_PAIR : LOSS_CROSS_ENTROPY;
}

static void report_pairs(enum loss_kind kind, const struct loss_totals *totals, double pairs,
                         json_t *line) {
    if (loss_is_pairwise(kind))
        set_number(line, "accuracy", totals->correct / pairs);
    if (compares_logprobs(kind)) {
        set_number(line, "margin", totals->margin / pairs);
        set_number(line, "chosen_logprob", totals->chosen / pairs);
        set_number(line, "rejected_logprob", totals->rejected / pairs);
    }
}

static bool step(struct run *run, struct step_totals *totals, json_t *line, struct error *error) {
    struct supervised_batch batch;
    run_enter(run, PHASE_TRAIN);
    totals->samples = run_batch_rows(run, run->at.rows);
    bool ok = supervised_batch_take(&batch, run, loss_of(run), run->setup->data.train,
                                    &run->at.rows, totals->samples, 1, error) &&
              update_start(run, &batch.pass, 1, error) &&
              update_finish(run, &batch.pass, 1, totals, error);
    totals->tokens = batch.tokens;
    report_pairs(loss_of(run), &batch.pass.result.totals, (double)batch.count, line);
    supervised_batch_free(&batch);
    return ok;
}

// Sums over the portions of a held-out set.
struct held_out {
    struct loss_totals totals; // the loss is summed too, and lacks the term of sft_coef
    int64_t count, chosen_tokens;
};

static bool score_portion(struct run *run, const struct dataset *dataset, struct cursor *cursor,
                          int64_t rows, struct held_out *sums, struct error *error) {
    struct supervised_batch batch;
    bool ok = supervised_batch_take(&batch, run, loss_of(run), dataset, cursor, rows, 1, error);
    batch.pass.loss.sft_weight = 0; // its mean is over the tokens of the whole set
    ok = ok && trainer_score(run->trainer, &batch.pass, 1, error);
    struct loss_totals part = batch.pass.result.totals;
    part.loss *= (double)batch.count;
    loss_totals_add(&sums->totals, &part);
    sums->count += batch.count;
    sums->chosen_tokens += batch.chosen_tokens;
    supervised_batch_free(&batch);
    return ok;
}

static bool evaluate(struct run *run, const struct eval_set *set, json_t *line,
                     struct error *error) {
    enum { ROWS_AT_ONCE = 1024 };
    const struct dataset *dataset = set->dataset;
    struct held_out sums = {0};
    run_enter(run, PHASE_SCORE);
    journal_begin_pass(run->journal, set->key, dataset_counts(dataset)->kept);
    for (struct cursor cursor = {0}; cursor.epoch == 0;) {
        int64_t rows = smaller(ROWS_AT_ONCE, dataset_counts(dataset)->kept - cursor.position);
        if (!score_portion(run, dataset, &cursor, rows, &sums, error))
            return false;
        journal_advance(run->journal, rows);
    }
    double loss = sums.totals.loss / (double)sums.count;
    if (sums.chosen_tokens)
        loss -= run->config->algorithm.sft_coef * sums.totals.chosen / (double)sums.chosen_tokens;
    set_number(line, "loss", loss);
    if (!loss_is_pairwise(loss_of(run)))
        set_number(line, "perplexity", exp(loss));
    report_pairs(loss_of(run), &sums.totals, (double)sums.count, line);
    return true;
}

const struct task_functions supervised_task = {step, evaluate};
