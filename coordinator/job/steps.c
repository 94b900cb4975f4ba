// Runs a task's steps, and writes a line for each.
#include "coordinator/job/steps.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/control/fault.h"
#include "coordinator/events/signals.h"

#include "coordinator/job/lookahead_file.h"
#include "coordinator/job/results.h"
#include "coordinator/tasks/inference.h"
#include "coordinator/tasks/reinforcement.h"
#include "coordinator/tasks/self_test.h"
#include "coordinator/tasks/supervised.h"

static const struct task_functions *functions_of(enum task task) {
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

static json_t *metrics_line(const struct run *run, const struct step_totals *totals,
                            double total_seconds) {
    bool trains = task_trains(run->config->task);
    double updates = totals->updates ? (double)totals->updates : 1;
    json_t *line = json_object(), *seconds = json_object();
    set_count(line, "step", run->at.step + 1);
    set_number(line, "loss", totals->loss / updates);
    set_number(line, "grad_norm", totals->grad_norm / updates);
    set_number(line, "learning_rate", trains ? run_learning_rate(run, run->models->primary) : 0);
    set_count(line, "samples", totals->samples);
    set_count(line, "tokens", totals->tokens);
    set_number(line, "samples_per_second", (double)totals->samples / total_seconds);
    for (enum phase phase = 0; phase < STEP_PHASES; phase++)
        set_number(seconds, phase_name(phase), run->seconds[phase]);
    set_number(seconds, "total", total_seconds);
    json_object_set_new(line, "seconds", seconds);
    if (trains)
        set_count(line, "skipped_updates", totals->skipped);
    if (trains && run->config->dtype == DTYPE_FP16)
        set_number(line, "loss_scale", run->at.loss_scale.value);
    return line;
}

// For reward functions, which read it in TRL's `trainer_state`.
static void show_epoch(const struct run *run) {
    if (!run->setup->rewards)
        return;
    double rows = (double)dataset_counts(run->setup->data.train)->kept;
    rewards_set_epoch(run->setup->rewards,
                      (double)run->at.rows.epoch + (double)run->at.rows.position / rows);
}

static bool take_step(struct run *run, struct checkpoints *checkpoints, struct error *error) {
    struct step_totals totals = {0};
    json_t *own = json_object();
    run_enter(run, run->setup->job.generator == NONE ? PHASE_SCORE : PHASE_GATHER);
    memset(run->seconds, 0, sizeof run->seconds);
    double started = run->phase_started;
    fault_point(getpid(), "step-%lld.begin", (long long)run->at.step + 1);
    bool ok = functions_of(run->config->task)->step(run, &totals, own, error);
    if (ok) {
        run_enter(run, run->phase);
        json_t *line = metrics_line(run, &totals, run->phase_started - started);
        json_object_update(line, own);
        journal_metrics(run->journal, line);
        run->at.step++;
        show_epoch(run);
    }
    json_decref(own);
    if (!ok || !journal_flush(run->journal, error))
        return false;
    run_set_mid_update(run, false);
    return checkpoints_after_step(checkpoints, error);
}

static bool evaluate_set(struct run *run, const struct eval_set *set, struct error *error) {
    json_t *line = json_pack("{sI ss*}", "step", (json_int_t)run->at.step, "set", set->name);
    set_count(line, "rows", dataset_counts(set->dataset)->kept);
    if (!functions_of(run->config->task)->evaluate(run, set, line, error)) {
        json_decref(line);
        return false;
    }
    journal_eval(run->journal, line);
    return journal_flush(run->journal, error);
}

bool steps_evaluate(struct run *run, struct error *error) {
    const struct datasets *data = &run->setup->data;
    show_epoch(run);
    for (size_t i = 0; i < data->evals.count; i++)
        if (!journal_has_evaluation(run->journal, run->at.step, data->evals.items[i].name) &&
            !evaluate_set(run, &data->evals.items[i], error))
            return false;
    return true;
}

static bool evaluate_if_due(struct run *run, struct checkpoints *checkpoints, bool is_first,
                            struct error *error) {
    int64_t step = run->at.step, every = run->config->eval.every;
    bool due = (is_first && run->is_new) || step == steps_in_all(run->config) ||
               (every && step % every == 0);
    if (due && !steps_evaluate(run, error))
        return false;
    return !(due || is_first) || checkpoints_after_evaluation(checkpoints, error);
}

static bool check_exactness(struct run *run, struct error *error) {
    if (!task_is_rl(run->config->task) || run->setup->job.device == DEVICE_CPU)
        return true;
    double gap;
    if (!self_test_measure_gap(run, &gap, error))
        return false;
    if (gap != 0)
        journal_warning(
            run->journal,
            "decoding and training give log-probs that differ by %g on this GPU, so "
            "training is not exactly on-policy: %s",
            gap, isnan(gap) ? "look for NaN in the model's weights" : "try portable_kernels");
    return true;
}

static bool restore_lookahead(struct run *run, struct error *error) {
    const char *checkpoint = engine_job(run->engine)->checkpoint;
    run->lookahead = (struct trajectories){.group = run->config->generation.samples_per_prompt,
                                           .dataset = run->setup->data.train};
    return !checkpoint[0] || run->drops_lookahead ||
           lookahead_file_read(checkpoint, &run->lookahead, error);
}

static bool run_to_end(struct run *run, struct checkpoints *checkpoints, struct error *error) {
    show_epoch(run);
    if (!restore_lookahead(run, error) || !check_exactness(run, error) ||
        !evaluate_if_due(run, checkpoints, true, error))
        return false;
    while (run->at.step < steps_in_all(run->config))
        if (!take_step(run, checkpoints, error) || !evaluate_if_due(run, checkpoints, false, error))
            return false;
    if (!checkpoints_finish(checkpoints, error) ||
        (steps_end_in_a_model(run->config) && !results_write(run, error)))
        return false;
    run_enter(run, PHASE_FINISHED);
    return journal_flush(run->journal, error);
}

// Rewards are awaited before a step's first update. The reward's own error stays the job's.
static void save_before_failing(struct run *run, struct checkpoints *checkpoints) {
    struct error error;
    if (!checkpoints_finish(checkpoints, &error))
        journal_warning(run->journal, "no last checkpoint: %s", error.message);
    else if (checkpoints_newest(checkpoints))
        journal_warning(run->journal,
                        "a reward has failed; once it is mended, the same command resumes from the "
                        "checkpoint of step %lld",
                        (long long)checkpoints_newest(checkpoints));
}

static enum run_outcome end_early(struct run *run, struct checkpoints *checkpoints,
                                  struct error *error) {
    if (engine_health(run->engine) != ENGINE_SOUND)
        return RUN_FAILED;
    event_loop_defer_stop(run->loop, true);
    if (signals_stop() && !run->mid_update)
        return checkpoints_finish(checkpoints, error) ? RUN_STOPPED : RUN_FAILED;
    if (run->reward_failed)
        save_before_failing(run, checkpoints);
    else
        checkpoints_wait(checkpoints, &(struct error){0});
    return RUN_FAILED;
}

enum run_outcome steps_run(struct run *run, struct checkpoints *checkpoints, struct error *error) {
    enum run_outcome outcome =
        run_to_end(run, checkpoints, error) ? RUN_FINISHED : end_early(run, checkpoints, error);
    trajectories_free(&run->lookahead);
    return outcome;
}
