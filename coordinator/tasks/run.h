// A job under way: what the steps of every task share.
#pragma once

#include "coordinator/rl/trajectory.h"
#include "coordinator/setup/setup.h"
#include "coordinator/trainer/optimizer.h"
#include "coordinator/trainer/trainer.h"

enum phase {
    PHASE_GATHER,
    PHASE_GENERATE,
    PHASE_RELEASE,
    PHASE_REWARD,
    PHASE_SCORE,
    PHASE_TRAIN,
    STEP_PHASES, // those above divide a step's time between them
    PHASE_START = STEP_PHASES,
    PHASE_EXPORT,
    PHASE_FINISHED,
    PHASE_COUNT
};

// A place in a data set's endless, shuffled order.
struct cursor {
    int64_t epoch, position;
};

// With the stores, their versions and the lookahead, this is the whole state of a job between two
// steps.
struct position {
    int64_t step; // those done
    struct cursor rows, pretrain_rows;
    struct loss_scale loss_scale;
    double kl_coef;
};

struct run {
    const struct setup *setup;
    const struct config *config;
    const struct models *models;
    int lock; // of `output_dir`; see run_check_folder
    struct journal *journal;
    struct event_loop *loop;
    struct engine *engine;
    struct sampler *sampler;
    struct trainer *trainer;
    struct episode_service *episodes; // NULL unless the job has episodes

    bool is_new;          // it began with none of its own steps done: at step 0, or as a fork
    bool drops_lookahead; // of the checkpoint that it began from

    struct position at;
    struct trajectories lookahead; // as the last finished step left it; see prompts.h
    bool mid_update;    // the stores are past the last finished step; see run_set_mid_update
    bool reward_failed; // which is always before a step's first update

    enum phase phase;
    double phase_started, seconds[PHASE_COUNT];
};

// What a step did, summed over its updates, whatever the task.
struct step_totals {
    int64_t samples, tokens;
    int64_t updates, skipped; // of the primary model; the second are those that overflowed
    double loss, grad_norm;
};

// A task is a step, which may add its own metrics to the line, and an evaluation.
struct task_functions {
    bool (*step)(struct run *, struct step_totals *, json_t *line, struct error *);
    bool (*evaluate)(struct run *, const struct eval_set *, json_t *line, struct error *);
};

// Fails if `output_dir` is no longer this job's. Call it before writing or removing by a path.
bool run_check_folder(const struct run *run, struct error *error);

// Charges the time since the last call to the phase that was current, and shows the new one.
void run_enter(struct run *run, enum phase phase);
const char *phase_name(enum phase phase);

// From a step's first update to its end no checkpoint can be taken, so a stop is deferred.
void run_set_mid_update(struct run *run, bool mid_update);

// The number of examples that a step takes from there: a batch, or the rest of the epoch.
int64_t run_batch_rows(const struct run *run, struct cursor cursor);
int64_t run_next_example(const struct dataset *dataset, struct cursor *cursor);

double run_learning_rate(const struct run *run, int32_t model);

static inline void set_number(json_t *line, const char *key, double value) {
    json_object_set_new(line, key, journal_number(value));
}

static inline void set_count(json_t *line, const char *key, int64_t value) {
    json_object_set_new(line, key, json_integer(value));
}
