// Fuzzes the loader of run.yaml, and writes out each job that it accepts.
#include "coordinator/config/config.h"

#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    fuzz_write(FUZZ_FOLDER "/run.yaml", data, bytes);
    struct error error;
    struct config_jobs jobs;
    if (!config_load(FUZZ_FOLDER "/run.yaml", NULL, 0, &jobs, &error))
        return 0;
    for (size_t i = 0; i < jobs.count; i++)
        if (config_set_ranks(&jobs.items[i], 2, &error))
            json_decref(config_to_json(&jobs.items[i]));
    config_jobs_free(&jobs);
    return 0;
}
