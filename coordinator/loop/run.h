// A job under way: what its steps share, and the parts that every task is made of.
#pragma once

#include "coordinator/loop/optimizer.h"
#include "coordinator/loop/passes.h"
#include "coordinator/setup/setup.h"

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

// With the stores and their versions, this is the whole state of a job between two steps.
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
    struct journal *journal;
    struct engine engine;
    struct position at;
    struct checkpoints *checkpoints;
    bool stopped; // by a signal, with nothing lost that a checkpoint could keep

    enum phase phase;
    double phase_started, seconds[PHASE_COUNT];
};

// What a step did, summed over its updates, whatever the task.
struct tally {
    int64_t samples, tokens;
    int64_t updates, skipped; // of the primary; the second are those of the first that overflowed
    double loss, grad_norm;
};

// A task is a step, which may add its own metrics to the line, and an evaluation.
struct task_parts {
    bool (*step)(struct run *, struct tally *, json_t *line, struct error *);
    bool (*evaluate)(struct run *, json_t *line, struct error *);
};

// Charges the time since the last call to the phase that was current, and shows the new one.
void run_enter(struct run *run, enum phase phase);
const char *phase_name(enum phase phase);

// The number of examples that the next step takes: a batch, or the rest of the epoch.
int64_t run_batch_rows(const struct run *run);
int64_t run_next_example(const struct dataset *dataset, struct cursor *cursor);

double run_learning_rate(const struct run *run, int32_t model);

// One update: runs the sweeps backward, and applies the gradients of all their models or of none.
bool run_update(struct run *run, struct sweep *sweeps, size_t count, struct tally *tally,
                struct error *error);

static inline void set_number(json_t *line, const char *key, double value) {
    json_object_set_new(line, key, journal_number(value));
}

static inline void set_count(json_t *line, const char *key, int64_t value) {
    json_object_set_new(line, key, json_integer(value));
}
