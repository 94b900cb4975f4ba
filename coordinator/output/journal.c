// Writes the .jsonl files and the progress lines.
#include "coordinator/output/journal.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"

enum book { BOOK_METRICS, BOOK_EVAL, BOOK_SAMPLES, BOOK_EVENTS, BOOK_COUNT };

static const char *const file_names[BOOK_COUNT] = {"metrics.jsonl", "eval.jsonl", "samples.jsonl",
                                                   "events.jsonl"};

struct journal {
    const struct config *config;
    FILE *files[BOOK_COUNT];
    bool failed;
    struct error failure;
};

// Cuts the file after its last whole line of a step up to `last_step`.
static bool keep_steps(FILE *file, int64_t last_step) {
    char *line = NULL;
    size_t capacity = 0;
    off_t kept = 0;
    for (ssize_t bytes; (bytes = getline(&line, &capacity, file)) > 0; kept += bytes) {
        json_t *value = line[bytes - 1] == '\n' ? json_loads(line, JSON_ALLOW_NUL, NULL) : NULL;
        bool keep = value && json_integer_value(json_object_get(value, "step")) <= last_step;
        json_decref(value);
        if (!keep)
            break;
    }
    free(line);
    return ftruncate(fileno(file), kept) == 0 && fseeko(file, 0, SEEK_END) == 0;
}

struct journal *journal_open(const struct config *config, int64_t steps_done, struct error *error) {
    struct journal *journal = NEW(struct journal, 1);
    journal->config = config;
    bool ok = true;
    for (enum book book = 0; ok && book < BOOK_COUNT; book++) {
        char *path = path_join(config->output_dir, file_names[book]);
        int64_t last_step = book == BOOK_EVENTS ? INT64_MAX : steps_done ? steps_done : -1;
        journal->files[book] = fopen(path, "a+e");
        ok = (journal->files[book] && keep_steps(journal->files[book], last_step)) ||
             error_system(error, "cannot write %s", path);
        free(path);
    }
    if (ok)
        return journal;
    journal_close(journal);
    return NULL;
}

void journal_close(struct journal *journal) {
    for (enum book book = 0; journal && book < BOOK_COUNT; book++)
        if (journal->files[book])
            fclose(journal->files[book]);
    free(journal);
}

bool journal_flush(struct journal *journal, struct error *error) {
    if (journal->failed)
        *error = journal->failure;
    return !journal->failed;
}

static void write_line(struct journal *journal, enum book book, json_t *line) {
    // Nine digits give back every fp32 value exactly; a time of day needs more.
    char *text = json_dumps(line, JSON_REAL_PRECISION(book == BOOK_EVENTS ? 16 : 9));
    FILE *file = journal->files[book];
    if ((fprintf(file, "%s\n", text) < 0 || fflush(file) != 0) && !journal->failed) {
        journal->failed = true;
        error_system(&journal->failure, "cannot write %s/%s", journal->config->output_dir,
                     file_names[book]);
    }
    free(text);
    json_decref(line);
}

static void print_line(const char *title, const json_t *line) {
    static const char *const shown[] = {"loss", "perplexity", "accuracy", "reward", "kl"};
    fprintf(stderr, "%s %lld", title, json_integer_value(json_object_get(line, "step")));
    for (size_t i = 0; i < COUNT_OF(shown); i++)
        if (json_is_number(json_object_get(line, shown[i])))
            fprintf(stderr, "  %s %.4g", shown[i],
                    json_number_value(json_object_get(line, shown[i])));
    fputc('\n', stderr);
}

void journal_metrics(struct journal *journal, json_t *line) {
    print_line("step", line);
    write_line(journal, BOOK_METRICS, line);
}

void journal_eval(struct journal *journal, json_t *line) {
    print_line("evaluation at step", line);
    write_line(journal, BOOK_EVAL, line);
}

void journal_sample(struct journal *journal, json_t *line) {
    write_line(journal, BOOK_SAMPLES, line);
}

void journal_event(struct journal *journal, const char *event, json_t *details) {
    json_t *line = json_pack("{sf ss}", "time", clock_wall(), "event", event);
    json_object_update_new(line, details);
    write_line(journal, BOOK_EVENTS, line);
}

void journal_warning(struct journal *journal, const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "warning: %s\n", text);
    journal_event(journal, "warning", json_pack("{ss}", "message", text));
}

json_t *journal_number(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}
