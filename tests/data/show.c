// Prints a line of JSON for each training example of a job: its row, token ids and trained spans.
// With --columns the line has the row's columns too.
//
// With --each, every line of standard input in turn becomes the job's only row, in its data.train.
// Each gets a line in reply: its "samples" and "warnings", or an "error".
#include <stdio.h>
#include <string.h>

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

static json_t *example_to_json(const struct dataset *dataset, int64_t index, struct error *error) {
    struct example example;
    if (!dataset_example(dataset, index, &example, error))
        return NULL;
    json_t *samples = json_array();
    for (int i = 0; i < example.sample_count; i++)
        json_array_append_new(samples, sample_to_json(&example.samples[i]));
    json_t *line = json_pack("{sIso}", "row", (json_int_t)example.row, "samples", samples);
    example_free(&example);
    return line;
}

static json_t *with_columns(json_t *line, const struct dataset *dataset, int64_t index,
                            struct error *error) {
    struct example_text text;
    if (!line || !dataset_text(dataset, index, &text, error)) {
        json_decref(line);
        return NULL;
    }
    json_object_set(line, "columns", text.columns);
    example_text_free(&text);
    return line;
}

static bool print_line(json_t *line) {
    if (!line)
        return false;
    json_dumpf(line, stdout, JSON_COMPACT);
    putchar('\n');
    json_decref(line);
    return true;
}

static bool print_all(const struct job *job, bool columns, struct error *error) {
    for (size_t i = 0; i < json_array_size(job->data.warnings); i++)
        fprintf(stderr, "warning: %s\n", json_string_value(json_array_get(job->data.warnings, i)));
    for (int64_t i = 0; i < dataset_counts(job->data.train)->kept; i++) {
        json_t *line = example_to_json(job->data.train, i, error);
        if (!print_line(columns ? with_columns(line, job->data.train, i, error) : line))
            return false;
    }
    return true;
}

static void print_each(struct job *job) {
    char *row = NULL;
    for (size_t capacity = 0; getline(&row, &capacity, stdin) > 0;) {
        FILE *file = fopen(job->jobs.items->data.train.items[0], "w");
        INVARIANT(file && fputs(row, file) >= 0 && fclose(file) == 0);
        struct error error;
        json_t *line =
            job_open_data(job, &error) ? example_to_json(job->data.train, 0, &error) : NULL;
        json_object_set(line, "warnings", job->data.warnings);
        print_line(line ? line : json_pack("{ss}", "error", error.message));
    }
    free(row);
}

int main(int count, char **arguments) {
    struct error error;
    struct job job = {0};
    bool each = count == 3 && strcmp(arguments[2], "--each") == 0, ok;
    bool columns = count == 3 && strcmp(arguments[2], "--columns") == 0;
    if (count != 2 && !each && !columns)
        ok = error_set(&error, "usage: data_show RUN_JSON [--each | --columns]");
    else if (each)
        ok = job_open(arguments[1], &job, &error) || job.tokenizer; // it has no rows yet
    else
        ok = job_open(arguments[1], &job, &error) && print_all(&job, columns, &error);
    if (ok && each)
        print_each(&job);
    if (!ok)
        error_print(&error);
    job_close(&job);
    return ok ? 0 : 2;
}
