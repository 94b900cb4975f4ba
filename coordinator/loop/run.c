// Phases, batches and updates.
#include "coordinator/loop/run.h"

#include <stdio.h>

#include "common/base/clock.h"
#include "common/base/number.h"

const char *phase_name(enum phase phase) {
    static const char *const names[PHASE_COUNT] = {
        "gather", "generate", "release", "reward", "score", "train", "start", "export", "finished"};
    return names[phase];
}

void run_enter(struct run *run, enum phase phase) {
    struct board_overview *overview = &run->engine.board->overview;
    double now = clock_now();
    run->seconds[run->phase] += now - run->phase_started;
    run->phase = phase;
    run->phase_started = now;
    overview->step = run->at.step;
    snprintf(overview->phase, sizeof overview->phase, "%s", phase_name(phase));
}

int64_t run_batch_rows(const struct run *run) {
    int64_t rest = dataset_counts(run->setup->data.train)->kept - run->at.rows.position;
    return smaller(run->config->training.batch_size, rest);
}

int64_t run_next_example(const struct dataset *dataset, struct cursor *cursor) {
    int64_t index = dataset_order(dataset, cursor->epoch, cursor->position);
    if (++cursor->position == dataset_counts(dataset)->kept)
        *cursor = (struct cursor){.epoch = cursor->epoch + 1};
    return index;
}

double run_learning_rate(const struct run *run, int32_t model) {
    const struct config *config = run->config;
    double peak = model == run->models->critic ? config->critic.learning_rate
                                               : config->training.learning_rate;
    return peak * config_rate_factor(&config->training, run->at.step);
}

bool run_update(struct run *run, struct sweep *sweeps, size_t count, struct tally *tally,
                struct error *error) {
    for (size_t i = 0; i < count; i++) {
        sweeps[i].backward = true;
        sweeps[i].loss.scale = (float)run->at.loss_scale.value;
    }
    if (!passes_run(&run->engine, sweeps, count, error))
        return false;

    struct gradient gradients[MAX_MODELS];
    size_t models = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t model = sweeps[i].model;
        if (i + 1 == count || sweeps[i + 1].model != model)
            gradients[models++] =
                (struct gradient){.model = model,
                                  .sum_of_squares = sweeps[i].result.sum_of_squares,
                                  .learning_rate = run_learning_rate(run, model)};
        if (model == run->models->primary)
            tally->loss += sweeps[i].result.totals.loss;
    }
    struct close_request closing;
    if (!optimizer_decide(run->config, run->engine.machine.cycle.versions, gradients, models,
                          &run->at.loss_scale, &closing, error))
        return false;
    tally->skipped += !closing.commit;
    if (models && gradients[0].model == run->models->primary) {
        tally->updates++;
        tally->grad_norm += gradients[0].norm;
    }
    return engine_close(&run->engine, &closing, error);
}
