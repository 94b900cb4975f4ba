// Phases and batches.
#include "coordinator/tasks/run.h"

#include "common/base/clock.h"
#include "common/base/number.h"
#include "common/control/status.h"

const char *phase_name(enum phase phase) {
    static const char *const names[PHASE_COUNT] = {
        "gather", "generate", "release", "reward", "score", "train", "start", "export", "finished"};
    return names[phase];
}

bool run_check_folder(const struct run *run, struct error *error) {
    return status_check_lock(run->lock, run->config->output_dir, error);
}

void run_enter(struct run *run, enum phase phase) {

    double now = clock_now();
    run->seconds[run->phase] += now - run->phase_started;
    run->phase = phase;
    run->phase_started = now;
    engine_show_phase(run->engine, run->at.step, phase_name(phase));
}

void run_set_mid_update(struct run *run, bool mid_update) {
    run->mid_update = mid_update;
    event_loop_defer_stop(run->loop, mid_update);
}

int64_t run_batch_rows(const struct run *run, struct cursor cursor) {
    int64_t rest = dataset_counts(run->setup->data.train)->kept - cursor.position;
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
