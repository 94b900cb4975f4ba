// A supervised step is the RL step without its first parts: take rows, score them if need be,
// update.
#include "coordinator/tasks/supervised.h"

#include <math.h>

#include "common/base/number.h"
#include "coordinator/tasks/update.h"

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
    batch->pass =
        (struct model_pass){.model = run->models->primary,
                            .workload = workload,
                            .loss = {.kind = kind,
                                     .inverse_temperature = 1,
                                     .beta = (float)algorithm->beta,
                                     .label_smoothing = (float)algorithm->label_smoothing},
                            .terms = batch->terms};
    return kind != LOSS_DPO_PAIR || score_reference(batch, run, outputs, error);
}

void supervised_batch_free(struct supervised_batch *batch) {
    for (size_t i = 0; i < batch->examples.count; i++)
        example_free(&batch->examples.items[i]);
    ARRAY_FREE(&batch->examples);
    ARRAY_FREE(&batch->samples);
    free(batch->terms);
}

static enum loss_kind loss_of(const struct run *run) {
    static const enum loss_kind losses[TASK_COUNT] = {[TASK_SFT] = LOSS_CROSS_ENTROPY,
                                                      [TASK_REWARD] = LOSS_REWARD_PAIR,
                                                      [TASK_DPO] = LOSS_DPO_PAIR};
    return losses[run->config->task];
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
    if (loss_is_pairwise(loss_of(run)))
        set_number(line, "accuracy", batch.pass.result.totals.correct / (double)batch.count);
    supervised_batch_free(&batch);
    return ok;
}

static bool evaluate(struct run *run, json_t *line, struct error *error) {
    enum { ROWS_AT_ONCE = 1024 };
    const struct dataset *dataset = run->setup->data.eval;
    double loss = 0, correct = 0, count = 0;
    bool ok = true;
    run_enter(run, PHASE_SCORE);
    journal_begin_pass(run->journal, "data.eval", dataset_counts(dataset)->kept);
    for (struct cursor cursor = {0}; ok && cursor.epoch == 0;) {
        struct supervised_batch batch;
        int64_t rows = smaller(ROWS_AT_ONCE, dataset_counts(dataset)->kept - cursor.position);
        ok = supervised_batch_take(&batch, run, loss_of(run), dataset, &cursor, rows, 1, error) &&
             trainer_score(run->trainer, &batch.pass, 1, error);
        loss += batch.pass.result.totals.loss * (double)batch.count;
        correct += batch.pass.result.totals.correct;
        count += (double)batch.count;
        if (ok)
            journal_advance(run->journal, rows);
        supervised_batch_free(&batch);
    }
    set_number(line, "loss", loss / count);
    if (!loss_is_pairwise(loss_of(run)))
        set_number(line, "perplexity", exp(loss / count));
    else
        set_number(line, "accuracy", correct / count);
    return ok;
}

const struct task_functions supervised_task = {step, evaluate};
