// Reads a JSON array of samples, as batch.h has them, and prints a line of a job's rewards for
// each.
#include <stdio.h>

#include "tests/rewards/batch.h"

int main(int count, char **arguments) {
    struct error error;
    struct config_jobs jobs = {0};
    json_t *samples = count == 2 ? json_loadf(stdin, 0, NULL) : NULL;
    if (!(samples ? config_load(arguments[1], NULL, 0, &jobs, &error)
                  : error_set(&error, "usage: rewards_run RUN_JSON < SAMPLES"))) {
        error_print(&error);
        return 2;
    }
    struct rewards *rewards = rewards_open(jobs.items, NULL, &error);
    int64_t slots = (int64_t)json_array_size(samples);
    bool ok = rewards && batch_run(rewards, samples, slots, &error);
    for (int64_t slot = 0; ok && slot < slots; slot++)
        for (int i = 0; i < rewards_count(rewards); i++)
            printf("%.17g%c", rewards_value(rewards, slot, i),
                   i + 1 < rewards_count(rewards) ? ' ' : '\n');
    if (!ok)
        error_print(&error);
    rewards_close(rewards);
    config_jobs_free(&jobs);
    json_decref(samples);
    return ok ? 0 : 1;
}
