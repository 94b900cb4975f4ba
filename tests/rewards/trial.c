// Writes a test's run.json, and runs its rewards.
#include "tests/rewards/trial.h"

#include "common/base/file.h"

static struct config_jobs jobs;
static struct rewards *current;
static const char *current_setting;
static int (*current_stop_signal)(void);

void trial_set(const char *setting) {
    current_setting = setting;
}

void trial_watch(int (*stop_signal)(void)) {
    current_stop_signal = stop_signal;
}

const struct config *trial_config(void) {
    return jobs.items;
}

json_t *parsed(const char *json) {
    char *copy = (char *)formatted("%s", json);
    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    json_error_t fault;
    json_t *value = json_loads(copy, 0, &fault);
    cr_assert(value, "%s: %s", fault.text, copy);
    return value;
}

__attribute__((destructor)) void trial_close(void) {
    rewards_close(current);
    current = NULL;
    if (jobs.count)
        config_jobs_free(&jobs);
    jobs = (struct config_jobs){0};
}

struct rewards *trial_open(const char *list, struct error *error) {
    trial_close();
    json_t *config = parsed(formatted("{'task': 'grpo', 'output_dir': 'out', 'model': 'a/b',"
                                      " 'data': {'train': 'x'}, 'training': {'steps': 9},"
                                      " 'rewards': [%s]}",
                                      list));
    const char *path = scratch_path("run.json");
    cr_assert(file_write_json(path, config, error) &&
                  config_load(path, &current_setting, current_setting != NULL, &jobs, error),
              "%s", error->message);
    json_decref(config);
    return current = rewards_open(jobs.items, current_stop_signal, error);
}

const char *trial_totals(const char *list, const char *samples, int group_size,
                         struct error *error) {
    json_t *batch = parsed(formatted("[%s]", samples));
    struct rewards *rewards = trial_open(list, error);
    const char *totals = rewards && batch_run(rewards, batch, group_size, error) ? "" : NULL;
    for (size_t i = 0; totals && i < json_array_size(batch); i++)
        totals = formatted("%s%s%g", totals, i ? " " : "", rewards_total(rewards, (int64_t)i));
    json_decref(batch);
    return totals;
}

void assert_totals(const char *expected, const char *list, const char *samples) {
    struct error error;
    const char *actual;
    assert_ok(actual = trial_totals(list, samples, 1, &error));
    cr_assert_str_eq(actual, expected, "%.300s gave %s, not %s", samples, actual, expected);
}

void assert_fails(const char *text, const char *list, const char *samples) {
    struct error error;
    assert_refused(trial_totals(list, samples, 1, &error), text);
}
