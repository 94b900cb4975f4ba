// A supervised step is the RL step without its first parts: take rows, score them if need be,
// update.
#include "coordinator/loop/supervised.h"

#include <math.h>

#include "common/base/number.h"

static bool score_reference(struct lesson *lesson, struct run *run, int64_t outputs,
                            struct error *error) {
    struct sweep sweep = {.model = run->models->reference,
                          .workload = lesson->sweep.workload,
                          .loss = {.kind = LOSS_NONE, .inverse_temperature = 1},
                          .outputs = NEW(float, outputs)};
    run_enter(run, PHASE_SCORE);
    bool ok = passes_score(&run->engine, &sweep, 1, error);
    for (int64_t i = 0; i < outputs; i++)
        lesson->terms[i].reference = sweep.outputs[i];
    free(sweep.outputs);
    run_enter(run, PHASE_TRAIN);
    return ok;
}

bool lesson_prepare(struct lesson *lesson, struct run *run, enum loss_kind kind,
                    const struct dataset *dataset, struct cursor *cursor, int64_t rows,
                    double weight, struct error *error) {
    *lesson = (struct lesson){0};
    ARRAY_RESERVE(&lesson->examples, rows); // so that the samples do not move
    for (int64_t row = 0; row < rows; row++) {
        struct example *example = &lesson->examples.items[row];
        if (!dataset_example(dataset, run_next_example(dataset, cursor), example, error))
            return false;
        lesson->examples.count++;
        for (int i = 0; i < example->sample_count; i++) {
            ARRAY_PUSH(&lesson->samples, &example->samples[i]);
            lesson->tokens += (int64_t)example->samples[i].tokens.count;
        }
    }
    bool pairs = kind != LOSS_CROSS_ENTROPY;
    struct workload workload = {lesson->samples.items, (int64_t)lesson->samples.count,
                                pairs ? 2 : 1,
                                kind == LOSS_REWARD_PAIR ? OUTPUT_LAST : OUTPUT_BEFORE_TRAINED};
    int64_t outputs = workload_outputs(&workload);
    lesson->count = pairs ? rows : outputs;
    lesson->terms = NEW(struct term, outputs);
    for (int64_t i = 0; i < outputs; i++)
        lesson->terms[i].weight = (float)(weight / (double)lesson->count);
    const struct config_algorithm *algorithm = &run->config->algorithm;
    lesson->sweep = (struct sweep){.model = run->models->primary,
                                   .workload = workload,
                                   .loss = {.kind = kind,
                                            .inverse_temperature = 1,
                                            .beta = (float)algorithm->beta,
                                            .label_smoothing = (float)algorithm->label_smoothing},
                                   .terms = lesson->terms};
    return kind != LOSS_DPO_PAIR || score_reference(lesson, run, outputs, error);
}

void lesson_free(struct lesson *lesson) {
    for (size_t i = 0; i < lesson->examples.count; i++)
        example_free(&lesson->examples.items[i]);
    ARRAY_FREE(&lesson->examples);
    ARRAY_FREE(&lesson->samples);
    free(lesson->terms);
}

static enum loss_kind loss_of(const struct run *run) {
    static const enum loss_kind losses[TASK_COUNT] = {[TASK_SFT] = LOSS_CROSS_ENTROPY,
                                                      [TASK_REWARD] = LOSS_REWARD_PAIR,
                                                      [TASK_DPO] = LOSS_DPO_PAIR};
    return losses[run->config->task];
}

static bool step(struct run *run, struct tally *tally, json_t *line, struct error *error) {
    struct lesson lesson;
    run_enter(run, PHASE_TRAIN);
    tally->samples = run_batch_rows(run);
    bool ok = lesson_prepare(&lesson, run, loss_of(run), run->setup->data.train, &run->at.rows,
                             tally->samples, 1, error) &&
              run_update(run, &lesson.sweep, 1, tally, error);
    tally->tokens = lesson.tokens;
    if (loss_of(run) != LOSS_CROSS_ENTROPY)
        set_number(line, "accuracy", lesson.sweep.result.totals.correct / (double)lesson.count);
    lesson_free(&lesson);
    return ok;
}

static bool evaluate(struct run *run, json_t *line, struct error *error) {
    enum { ROWS_IN_A_CYCLE = 1024 };
    const struct dataset *dataset = run->setup->data.eval;
    double loss = 0, correct = 0, count = 0;
    bool ok = true;
    run_enter(run, PHASE_SCORE);
    journal_survey(run->journal, "data.eval", dataset_counts(dataset)->kept);
    for (struct cursor cursor = {0}; ok && cursor.epoch == 0;) {
        struct lesson lesson;
        int64_t rows = smaller(ROWS_IN_A_CYCLE, dataset_counts(dataset)->kept - cursor.position);
        ok = lesson_prepare(&lesson, run, loss_of(run), dataset, &cursor, rows, 1, error) &&
             passes_score(&run->engine, &lesson.sweep, 1, error);
        loss += lesson.sweep.result.totals.loss * (double)lesson.count;
        correct += lesson.sweep.result.totals.correct;
        count += (double)lesson.count;
        if (ok)
            journal_advance(run->journal, rows);
        lesson_free(&lesson);
    }
    set_number(line, "loss", loss / count);
    if (loss_of(run) == LOSS_CROSS_ENTROPY)
        set_number(line, "perplexity", exp(loss / count));
    else
        set_number(line, "accuracy", correct / count);
    return ok;
}

const struct task_parts supervised_task = {step, evaluate};
