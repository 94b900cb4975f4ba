// Writes the .jsonl files, and passes each line on to the terminal, the warnings, TensorBoard, the
// trackers and the report.
#include "coordinator/output/journal.h"

#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/terminal/terminal.h"
#include "coordinator/output/line.h"
#include "coordinator/output/progress.h"
#include "coordinator/output/report.h"
#include "coordinator/output/synopsis.h"
#include "coordinator/output/tensorboard.h"
#include "coordinator/output/trackers.h"
#include "coordinator/output/warnings.h"

enum log_file { LOG_METRICS, LOG_EVAL, LOG_SAMPLES, LOG_EVAL_SAMPLES, LOG_EVENTS, LOG_COUNT };

static const char *const file_names[LOG_COUNT] = {"metrics.jsonl", "eval.jsonl", "samples.jsonl",
                                                  "eval-samples.jsonl", "events.jsonl"};
static const char *const prefixes[] = {[LOG_METRICS] = "", [LOG_EVAL] = "eval/"};

struct journal {
    const struct config *config;
    int64_t first_step, step; // those done when it was opened, and by now
    double opened;
    FILE *files[LOG_COUNT];
    json_t *evaluations;
    bool failed;
    struct error failure;

    struct progress progress;
    struct data_pass {
        const char *key;
        int64_t done, total;
        struct meter meter;
    } pass;
    struct watch watch;
    FILE *tensorboard;     // NULL when it is off
    struct report *report; // likewise
    struct trackers *trackers;
};

static void write_line(struct journal *journal, enum log_file log, const json_t *line) {
    // Nine digits give back every fp32 value exactly; a time of day needs more.
    char *text = json_dumps(line, JSON_REAL_PRECISION(log == LOG_EVENTS ? 16 : 9));
    FILE *file = journal->files[log];
    if ((fprintf(file, "%s\n", text) < 0 || fflush(file) != 0) && !journal->failed) {
        journal->failed = true;
        error_system(&journal->failure, "cannot write %s/%s", journal->config->output_dir,
                     file_names[log]);
    }
    free(text);
}

// Takes the array. Warnings that an earlier start has said only return to the report.
static void give_warnings(struct journal *journal, json_t *warnings, bool said) {
    for (size_t i = 0; i < json_array_size(warnings); i++) {
        json_t *warning = json_array_get(warnings, i);
        const char *hint = json_string_value(json_object_get(warning, "hint"));
        if (journal->report)
            report_warning(journal->report, warning);
        if (said)
            continue;
        terminal_line("warning: %s", json_string_value(json_object_get(warning, "message")));
        if (hint)
            terminal_line("hint: %s", hint);
        progress_redraw(&journal->progress);
        journal_event(journal, "warning", json_incref(warning));
    }
    json_decref(warnings);
}

// A warning with a kind follows from the metrics, so it is worked out again instead of being read.
static bool is_incident(const json_t *event) {
    const char *name = json_string_value(json_object_get(event, "event"));
    return name && strcmp(name, "warning") == 0 && !json_object_get(event, "kind");
}

// What is remembered of a line, be it new or from an earlier start.
static void digest(struct journal *journal, enum log_file log, json_t *line, bool old) {
    struct report *report = journal->report;
    if (report && (log == LOG_METRICS || log == LOG_EVAL))
        report_figures(report, prefixes[log], line);
    if (log == LOG_METRICS || log == LOG_EVAL)
        trackers_write(journal->trackers, prefixes[log], line);
    if (report && log == LOG_SAMPLES)
        report_sample(report, line);
    if (report && log == LOG_EVENTS && journal->first_step && is_incident(line))
        report_warning(report, line);
    if (log == LOG_METRICS)
        give_warnings(journal, warnings_after_step(&journal->watch, line), old);
    if (log == LOG_EVAL) {
        json_array_append(journal->evaluations, line);
        give_warnings(journal, warnings_after_evaluation(journal->config, line), old);
    }
}

const json_t *journal_evaluations(const struct journal *journal) {
    return journal->evaluations;
}

bool journal_has_evaluation(const struct journal *journal, int64_t step, const char *set) {
    for (size_t i = json_array_size(journal->evaluations); i > 0; i--) {
        const json_t *line = json_array_get(journal->evaluations, i - 1);
        if (line_step(line) == step && line_is_of_set(line, set))
            return true;
    }
    return false;
}

// An evaluation that was cut short is run again, so its samples go. Events all stay.
static bool outlives_start(const struct journal *journal, enum log_file log, const json_t *line) {
    if (log == LOG_EVAL_SAMPLES)
        return journal_has_evaluation(journal, line_step(line), line_set(line));
    return log == LOG_EVENTS || (journal->first_step && line_step(line) <= journal->first_step);
}

// Reads the whole lines of the steps that are done, and cuts the file after them.
static bool reread(struct journal *journal, enum log_file log) {
    FILE *file = journal->files[log];
    char *text = NULL;
    size_t capacity = 0;
    off_t kept = 0;
    for (ssize_t bytes; (bytes = getline(&text, &capacity, file)) > 0; kept += bytes) {
        json_t *line = text[bytes - 1] == '\n' ? json_loads(text, JSON_ALLOW_NUL, NULL) : NULL;
        bool keep = line && outlives_start(journal, log, line);
        if (keep)
            digest(journal, log, line, true);
        json_decref(line);
        if (!keep)
            break;
    }
    free(text);
    return ftruncate(fileno(file), kept) == 0 && fseeko(file, 0, SEEK_END) == 0;
}

static void warn_of_tracker(void *journal, const char *text) {
    journal_warning(journal, "%s", text);
}

struct journal *journal_open(const struct config *config, int64_t steps_done, struct error *error) {
    struct journal *journal = NEW(struct journal, 1);
    *journal = (struct journal){.config = config,
                                .first_step = steps_done,
                                .step = steps_done,
                                .opened = clock_now(),
                                .evaluations = json_array(),
                                .progress = {config},
                                .watch = {config},
                                .report = config->log.report ? report_new(config) : NULL};
    journal->trackers = trackers_open(config, steps_done, warn_of_tracker, journal);
    bool ok = true;
    for (enum log_file log = 0; ok && log < LOG_COUNT; log++) {
        char *path = path_join(config->output_dir, file_names[log]);
        journal->files[log] = fopen(path, "a+e");
        ok = (journal->files[log] && reread(journal, log)) ||
             error_system(error, "cannot write %s", path);
        free(path);
    }
    if (ok && config->log.tensorboard) {
        journal->tensorboard =
            tensorboard_open(config->output_dir, steps_done ? steps_done + 1 : 0, error);
        ok = journal->tensorboard != NULL;
    }
    if (ok)
        return journal;
    journal_close(journal);
    return NULL;
}

void journal_close(struct journal *journal) {
    if (!journal)
        return;
    for (enum log_file log = 0; log < LOG_COUNT; log++)
        if (journal->files[log])
            fclose(journal->files[log]);
    if (journal->tensorboard)
        fclose(journal->tensorboard);
    trackers_close(journal->trackers);
    report_free(journal->report);
    json_decref(journal->evaluations);
    watch_free(&journal->watch);
    progress_end(&journal->progress);
    free(journal);
}

bool journal_flush(struct journal *journal, struct error *error) {
    if (journal->failed)
        *error = journal->failure;
    return !journal->failed;
}

bool journal_sync(const struct journal *journal, struct error *error) {
    for (enum log_file log = 0; log < LOG_EVENTS; log++)
        if (fsync(fileno(journal->files[log])) != 0)
            return error_system(error, "cannot write %s/%s", journal->config->output_dir,
                                file_names[log]);
    return true;
}

// The report and TensorBoard only show what the .jsonl files hold, so neither may end a job.
static void lose_report(struct journal *journal, const struct error *error) {
    report_free(journal->report);
    journal->report = NULL;
    journal_warning(journal, "%s; going on without the report", error->message);
}

static void lose_tensorboard(struct journal *journal) {
    struct error error;
    error_system(&error, "cannot write in %s/tensorboard", journal->config->output_dir);
    fclose(journal->tensorboard);
    journal->tensorboard = NULL;
    journal_warning(journal, "%s; going on without TensorBoard", error.message);
}

// Unlike the logs, the report is written by its path, and that may have become another job's.
static bool may_write_report(const struct journal *journal) {
    return journal->report &&
           !file_is_displaced(fileno(journal->files[LOG_EVENTS]), journal->config->output_dir,
                              file_names[LOG_EVENTS]);
}

static void refresh_report(struct journal *journal) {
    struct error error;
    if (may_write_report(journal) && !report_refresh(journal->report, &error))
        lose_report(journal, &error);
}

void journal_begin(struct journal *journal, json_t *synopsis) {
    synopsis_print(synopsis);
    if (journal->report)
        report_synopsis(journal->report, synopsis);
    json_decref(synopsis);
    give_warnings(journal, warnings_at_start(journal->config), journal->first_step > 0);
    trackers_begin(journal->trackers);
    terminal_status("starting...");
    refresh_report(journal);
}

void journal_poll(struct journal *journal) {
    trackers_poll(journal->trackers);
}

void journal_end(struct journal *journal, const struct error *failure) {
    struct buffer cause = {0};
    struct error error;
    progress_end(&journal->progress);
    trackers_finish(journal->trackers, !failure);
    if (failure)
        terminal_escape(&cause, failure->message, false);
    if (may_write_report(journal) && !report_finish(journal->report, cause.data, &error))
        lose_report(journal, &error);
    if (!failure)
        synopsis_print_results(journal->config, clock_now() - journal->opened);
    buffer_free(&cause);
}

static void record_figures(struct journal *journal, enum log_file log, json_t *line) {
    write_line(journal, log, line);
    if (journal->tensorboard && !tensorboard_write(journal->tensorboard, prefixes[log], line))
        lose_tensorboard(journal);
    digest(journal, log, line, false);
    refresh_report(journal);
    json_decref(line);
}

void journal_begin_pass(struct journal *journal, const char *key, int64_t samples) {
    journal->pass = (struct data_pass){.key = key, .total = samples};
    journal_advance(journal, 0);
}

void journal_advance(struct journal *journal, int64_t samples) {
    struct data_pass *pass = &journal->pass;
    if (pass->done >= pass->total)
        return;
    pass->done += samples;
    meter_samples(&pass->meter, pass->key, pass->done, pass->total);
}

void journal_metrics(struct journal *journal, json_t *line) {
    journal->step = line_step(line);
    progress_step(&journal->progress, line);
    record_figures(journal, LOG_METRICS, line);
}

void journal_eval(struct journal *journal, json_t *line) {
    progress_evaluation(&journal->progress, line);
    record_figures(journal, LOG_EVAL, line);
}

void journal_sample(struct journal *journal, json_t *line) {
    write_line(journal, LOG_SAMPLES, line);
    digest(journal, LOG_SAMPLES, line, false);
    json_decref(line);
}

void journal_eval_sample(struct journal *journal, json_t *line) {
    write_line(journal, LOG_EVAL_SAMPLES, line);
    json_decref(line);
}

void journal_event(struct journal *journal, const char *event, json_t *details) {
    json_t *line = json_pack("{sf ss}", "time", clock_wall(), "event", event);
    json_object_update_new(line, details);
    write_line(journal, LOG_EVENTS, line);
    json_decref(line);
}

void journal_start_warning(struct journal *journal, const char *kind, const struct error *warning) {
    json_t *warnings = json_pack("[{ss si ss ss}]", "kind", kind, "step", 0, "message",
                                 warning->message, "hint", warning->hint);
    give_warnings(journal, warnings, journal->first_step > 0);
}

void journal_warning(struct journal *journal, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = text_format_list(format, arguments);
    va_end(arguments);
    struct buffer safe = {0};
    terminal_escape(&safe, text, true);
    give_warnings(journal,
                  json_pack("[{sI ss}]", "step", (json_int_t)journal->step, "message", safe.data),
                  false);
    buffer_free(&safe);
    free(text);
}

json_t *journal_number(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}
