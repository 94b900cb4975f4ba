// Prints a line of JSON for each training example of a job: its row, token ids and trained spans.
#include <stdio.h>

#include "tests/data/job.h"

static json_t *sample_to_json(const struct sample *sample) {
    json_t *ids = json_array(), *trained = json_array();
    for (size_t i = 0; i < sample->tokens.count; i++)
        json_array_append_new(ids, json_integer(sample->tokens.items[i]));
    for (size_t i = 0; i < sample->spans.count; i++) {
        struct span span = sample->spans.items[i];
        if (span.trained)
            json_array_append_new(trained, json_pack("[ii]", span.start, span.end));
    }
    return json_pack("{soso}", "ids", ids, "trained", trained);
}

static bool print_example(const struct dataset *dataset, int64_t index, struct error *error) {
    struct example example;
    if (!dataset_example(dataset, index, &example, error))
        return false;
    json_t *samples = json_array();
    for (int i = 0; i < example.sample_count; i++)
        json_array_append_new(samples, sample_to_json(&example.samples[i]));
    json_t *line = json_pack("{sIso}", "row", (json_int_t)example.row, "samples", samples);
    json_dumpf(line, stdout, JSON_COMPACT);
    putchar('\n');
    json_decref(line);
    example_free(&example);
    return true;
}

int main(int count, char **arguments) {
    struct error error;
    struct job job = {0};
    bool ok = count == 2 ? job_open(arguments[1], &job, &error)
                         : error_set(&error, "usage: data_show RUN_JSON");
    for (int64_t i = 0; ok && i < dataset_counts(job.data.train)->kept; i++)
        ok = print_example(job.data.train, i, &error);
    if (!ok)
        error_print(&error);
    job_close(&job);
    return ok ? 0 : 2;
}
