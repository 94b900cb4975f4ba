// Keeps thinned curves, a few samples and the warnings, and writes them into the page as JSON.
#include "coordinator/output/report.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/base/text.h"
#include "coordinator/output/curves.h"
#include "coordinator/output/line.h"
#include "coordinator/output/page.h"

enum { MAX_SAMPLES = 4, MAX_TEXT_BYTES = 4000, MAX_SPANS = 200, MAX_WARNINGS = 50 };
static const double REFRESH_SECONDS = 5, REFRESH_SHARE = 0.01;

static const char script[] = {
#include "report.inc"
    0};

struct report {
    const struct config *config;
    int64_t step;
    struct curves curves;
    json_t *synopsis, *warnings;
    json_t *early, *late; // samples of the first step that had any, and of the latest after it
    double next_refresh;
};

struct report *report_new(const struct config *config) {
    struct report *report = NEW(struct report, 1);
    *report = (struct report){
        .config = config, .warnings = json_array(), .early = json_array(), .late = json_array()};
    return report;
}

void report_free(struct report *report) {
    if (!report)
        return;
    curves_free(&report->curves);
    json_decref(report->synopsis);
    json_decref(report->warnings);
    json_decref(report->early);
    json_decref(report->late);
    free(report);
}

void report_synopsis(struct report *report, json_t *synopsis) {
    report->synopsis = json_incref(synopsis);
}

void report_figures(struct report *report, const char *prefix, json_t *line) {
    if (line_step(line) > report->step)
        report->step = line_step(line);
    curves_add(&report->curves, prefix, line);
}

// A long text keeps its two ends, cut between characters.
static json_t *shortened(json_t *value) {
    const char *text = json_string_value(value);
    size_t bytes = json_string_length(value);
    if (bytes <= MAX_TEXT_BYTES)
        return text ? json_incref(value) : json_string("");
    size_t head = MAX_TEXT_BYTES / 2, tail = bytes - MAX_TEXT_BYTES / 2;
    while (text_continues(text[head]))
        head--;
    while (text_continues(text[tail]))
        tail++;
    struct buffer ends = {0};
    buffer_append(&ends, text, head);
    buffer_printf(&ends, " […] ");
    buffer_append(&ends, text + tail, bytes - tail);
    json_t *result = json_stringn(ends.data, ends.bytes);
    buffer_free(&ends);
    return result;
}

// An episode's conversation, or NULL for a single turn. A long one keeps its two ends.
static json_t *shortened_spans(const json_t *spans) {
    json_t *kept = spans ? json_array() : NULL;
    for (size_t i = 0, count = json_array_size(spans); i < count; i++) {
        const json_t *span = json_array_get(spans, i);
        if (i < MAX_SPANS / 2 || count - i <= MAX_SPANS / 2)
            json_array_append_new(
                kept, json_pack("{sbso}", "trained", json_is_true(json_object_get(span, "trained")),
                                "text", shortened(json_object_get(span, "text"))));
        else if (i == MAX_SPANS / 2)
            json_array_append_new(kept, json_pack("{ss}", "text", " […] "));
    }
    return kept;
}

static bool is_of_another_step(const json_t *samples, const json_t *line) {
    return json_array_size(samples) && line_step(json_array_get(samples, 0)) != line_step(line);
}

void report_sample(struct report *report, json_t *line) {
    json_t *samples = is_of_another_step(report->early, line) ? report->late : report->early;
    if (is_of_another_step(samples, line))
        json_array_clear(samples);
    if (json_array_size(samples) < MAX_SAMPLES)
        json_array_append_new(
            samples,
            json_pack("{sI sO? sO? so so so* sO*}", "step", (json_int_t)line_step(line), "reward",
                      json_object_get(line, "reward"), "finish", json_object_get(line, "finish"),
                      "prompt", shortened(json_object_get(line, "prompt")), "completion",
                      shortened(json_object_get(line, "completion")), "spans",
                      shortened_spans(json_object_get(line, "spans")), "branch",
                      json_object_get(line, "branch")));
}

void report_warning(struct report *report, json_t *warning) {
    // Those with a kind come once each, so only restarts of a process can be too many.
    if (json_object_get(warning, "kind") || json_array_size(report->warnings) < MAX_WARNINGS)
        json_array_append(report->warnings, warning);
    report->next_refresh = 0;
}

static json_t *history_to_json(const struct report *report, const char *state,
                               const char *failure) {
    const struct config *config = report->config;
    json_int_t steps = task_trains(config->task) ? config->training.steps : report->step;
    return json_pack("{ss ss ss? sI sI sI sO? sO so sO sO}", "task", task_name(config->task),
                     "state", state, "failure", failure, "written", (json_int_t)clock_wall(),
                     "step", (json_int_t)report->step, "steps", steps, "synopsis", report->synopsis,
                     "warnings", report->warnings, "curves", curves_to_json(&report->curves),
                     "early", report->early, "late", report->late);
}

static bool write_page(const struct report *report, const char *state, const char *failure,
                       struct error *error) {
    json_t *history = history_to_json(report, state, failure);
    char *path = path_join(report->config->output_dir, "report.html");
    bool ok = page_write(path, script, history, error);
    free(path);
    json_decref(history);
    return ok;
}

bool report_refresh(struct report *report, struct error *error) {
    double started = clock_now();
    if (started < report->next_refresh)
        return true;
    bool ok = write_page(report, "running", NULL, error);
    report->next_refresh = started + fmax(REFRESH_SECONDS, (clock_now() - started) / REFRESH_SHARE);
    return ok;
}

bool report_finish(struct report *report, const char *failure, struct error *error) {
    return write_page(report, failure ? "stopped" : "finished", failure, error);
}
