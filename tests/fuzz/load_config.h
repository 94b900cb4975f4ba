// What the fuzzers of run.json and run.yaml share.
#pragma once

#include "coordinator/config/config.h"
#include "tests/fuzz/fuzz.h"

// Loads the data as a file at `path`, and writes out each job that is accepted.
static inline void fuzz_load_config(const char *path, const uint8_t *data, size_t bytes) {
    fuzz_write(path, data, bytes);
    struct error error;
    struct config_jobs jobs;
    if (!config_load(path, NULL, 0, &jobs, &error))
        return;
    for (size_t i = 0; i < jobs.count; i++)
        if (config_set_ranks(&jobs.items[i], 2, &error))
            json_decref(config_to_json(&jobs.items[i]));
    config_jobs_free(&jobs);
}
