// Runs a task's steps, and writes a line for each.
#include "coordinator/loop/steps.h"

#include <string.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/control/fault.h"
#include "coordinator/engine/signals.h"
#include "coordinator/loop/checkpoints.h"
#include "coordinator/loop/inference.h"
#include "coordinator/loop/reinforcement.h"
#include "coordinator/loop/results.h"
#include "coordinator/loop/supervised.h"

static const struct task_parts *parts_of(enum task task) {
    if (task_is_rl(task))
        return &reinforcement_task;
    return task_trains(task) ? &supervised_task : &inference_task;
}

int64_t steps_in_all(const struct config *config) {
    return task_trains(config->task) ? config->training.steps : config->task != TASK_EXPORT;
}

bool steps_end_in_a_model(const struct config *config) {
    return task_trains(config->task) || config->task == TASK_EXPORT;
}

static json_t *metrics_line(const struct run *run, const struct tally *tally,
                            double total_seconds) {
    bool trains = task_trains(run->config->task);
    double updates = tally->updates ? (double)tally->updates : 1;
    json_t *line = json_object(), *seconds = json_object();
    set_count(line, "step", run->at.step + 1);
    set_number(line, "loss", tally->loss / updates);
    set_number(line, "grad_norm", tally->grad_norm / updates);
    set_number(line, "learning_rate", trains ? run_learning_rate(run, run->models->primary) : 0);
    set_count(line, "samples", tally->samples);
    set_count(line, "tokens", tally->tokens);
    set_number(line, "samples_per_second", (double)tally->samples / total_seconds);
    for (enum phase phase = 0; phase < STEP_PHASES; phase++)
        set_number(seconds, phase_name(phase), run->seconds[phase]);
    set_number(seconds, "total", total_seconds);
    json_object_set_new(line, "seconds", seconds);
    if (trains)
        set_count(line, "skipped_updates", tally->skipped);
    if (trains && run->config->dtype == DTYPE_FP16)
        set_number(line, "loss_scale", run->at.loss_scale.value);
    return line;
}

static bool take_step(struct run *run, struct error *error) {
    struct tally tally = {0};
    json_t *own = json_object();
    run_enter(run, run->setup->job.generator == NONE ? PHASE_SCORE : PHASE_GATHER);
    memset(run->seconds, 0, sizeof run->seconds);
    double started = run->phase_started;
    fault_point(getpid(), "step-%lld.begin", (long long)run->at.step + 1);
    bool ok = parts_of(run->config->task)->step(run, &tally, own, error);
    if (ok) {
        run_enter(run, run->phase);
        json_t *line = metrics_line(run, &tally, run->phase_started - started);
        json_object_update(line, own);
        journal_metrics(run->journal, line);
        run->at.step++;
    }
    json_decref(own);
    if (!ok || !journal_flush(run->journal, error))
        return false;
    run->engine.uninterruptible = false;
    return checkpoints_after_step(run->checkpoints, error);
}

static bool evaluate_if_due(struct run *run, struct error *error) {
    const struct task_parts *parts = parts_of(run->config->task);
    int64_t step = run->at.step, every = run->config->eval.every;
    bool due = step == 0 || step == steps_in_all(run->config) || (every && step % every == 0);
    if (!due || !parts->evaluate || !run->setup->data.eval ||
        checkpoints_know_evaluation(run->checkpoints, step))
        return true;
    json_t *line = json_pack("{sI}", "step", (json_int_t)step);
    set_count(line, "rows", dataset_counts(run->setup->data.eval)->kept);
    if (!parts->evaluate(run, line, error)) {
        json_decref(line);
        return false;
    }
    journal_eval(run->journal, json_incref(line));
    bool ok = journal_flush(run->journal, error) &&
              checkpoints_after_evaluation(run->checkpoints, line, error);
    json_decref(line);
    return ok;
}

static bool run_to_end(struct run *run, struct error *error) {
    if (!evaluate_if_due(run, error))
        return false;
    while (run->at.step < steps_in_all(run->config))
        if (!take_step(run, error) || !evaluate_if_due(run, error))
            return false;
    if (!checkpoints_finish(run->checkpoints, error) ||
        (steps_end_in_a_model(run->config) && !results_write(run, error)))
        return false;
    run_enter(run, PHASE_FINISHED);
    return journal_flush(run->journal, error);
}

static bool reward_has_failed(const struct run *run) {
    struct rewards *rewards = run->setup->rewards;
    return run->phase == PHASE_REWARD && rewards &&
           rewards_poll(rewards, &(struct error){0}) == REWARDS_FAILED;
}

// Rewards are awaited before a step's first update. The reward's own error stays the job's.
static void save_before_failing(struct run *run) {
    struct error error;
    if (!checkpoints_finish(run->checkpoints, &error))
        journal_warning(run->journal, "no last checkpoint: %s", error.message);
    else if (checkpoints_newest(run->checkpoints))
        journal_warning(run->journal,
                        "a reward has failed; once it is mended, the same command resumes from the "
                        "checkpoint of step %lld",
                        (long long)checkpoints_newest(run->checkpoints));
}

bool steps_run(struct run *run, struct error *error) {
    struct engine *engine = &run->engine;
    if (run_to_end(run, error))
        return true;
    if (engine->broken)
        return false;
    // The stores are those of the last finished step, unless a later update has been applied.
    bool stopping = signals_stop() && !engine->uninterruptible;
    engine->uninterruptible = true;
    if (stopping)
        run->stopped = checkpoints_finish(run->checkpoints, error);
    else if (reward_has_failed(run))
        save_before_failing(run);
    else
        checkpoints_wait(run->checkpoints, &(struct error){0});
    return false;
}
