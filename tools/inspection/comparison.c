// Reads each run's keys and figures into a column of the comparison.
#include "tools/inspection/comparison.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "common/base/file.h"
#include "common/base/number.h"
#include "common/terminal/terminal.h"
#include "coordinator/output/curves.h"
#include "coordinator/output/line.h"
#include "tools/inspection/table.h"

enum { MAX_KEYS_BYTES = 64 * MIB };

// One run's place in "keys" or "results".
struct column {
    json_t *rows;
    size_t index;
};

static void pad(json_t *row, size_t count) {
    while (json_array_size(row) < count)
        json_array_append_new(row, json_null());
}

static void set_cell(struct column column, const char *name, json_t *value) {
    if (!json_object_get(column.rows, name))
        json_object_set_new(column.rows, name, json_array());
    json_t *row = json_object_get(column.rows, name);
    pad(row, column.index + 1);
    json_array_set_new(row, column.index, value);
}

// baton.train keeps rows and functions in the run's own folder, which is no difference of runs.
static void shorten_paths(json_t *value, const char *own_folder) {
    const char *text = json_string_value(value), *name;
    size_t bytes = strlen(own_folder), index;
    if (text && strncmp(text, own_folder, bytes) == 0 && text[bytes] == '/')
        json_string_set(value, text + bytes + 1);
    json_t *member;
    json_object_foreach(value, name, member) {
        shorten_paths(member, own_folder);
    }
    json_array_foreach(value, index, member) {
        shorten_paths(member, own_folder);
    }
}

// Names each value as --set does. A list of anything but objects is one value.
static void add_keys(struct column column, const char *key, json_t *value) {
    bool has_items = json_is_object(json_array_get(value, 0));
    if (!has_items && !json_is_object(value)) {
        set_cell(column, key, json_incref(value));
        return;
    }
    const char *name;
    size_t index;
    json_t *member;
    json_object_foreach(value, name, member) {
        char *inner = text_format("%s%s%s", key, key[0] ? "." : "", name);
        add_keys(column, inner, member);
        free(inner);
    }
    json_array_foreach(value, index, member) {
        char *inner = text_format("%s.%zu", key, index);
        add_keys(column, inner, member);
        free(inner);
    }
}

// resume.json always has the resolved keys, where run.json may be the user's own file.
static bool read_keys(struct column column, const char *folder, struct error *error) {
    char *path = path_join(folder, "resume.json");
    json_t *keys = file_read_json(path, MAX_KEYS_BYTES, 0, error);
    free(path);
    if (!keys)
        return false;
    json_object_del(keys, "resume");
    json_t *output_dir = json_incref(json_object_get(keys, "output_dir"));
    json_object_del(keys, "output_dir");
    if (json_is_string(output_dir))
        shorten_paths(keys, json_string_value(output_dir));
    json_decref(output_dir);
    add_keys(column, "", keys);
    json_decref(keys);
    return true;
}

// What is kept of metrics.jsonl or eval.jsonl, beside its curves.
struct history {
    json_t *recent; // the last lines: RECENT_STEPS of them, or more if one step has more
    int64_t step;
    double seconds, tokens;
};

static void add_line(struct history *history, json_t *line) {
    history->step = line_step(line);
    history->seconds +=
        json_number_value(json_object_get(json_object_get(line, "seconds"), "total"));
    history->tokens += json_number_value(json_object_get(line, "tokens"));
    json_array_append(history->recent, line);
    while (json_array_size(history->recent) > RECENT_STEPS &&
           line_step(json_array_get(history->recent, 0)) < history->step)
        json_array_remove(history->recent, 0);
}

// A last line with no end is still being written.
static bool read_history(const char *folder, const char *name, const char *prefix,
                         struct history *history, struct curves *curves, struct error *error) {
    char *path = path_join(folder, name), *text = NULL;
    FILE *file = fopen(path, "re");
    bool ok = file || error_system(error, "cannot read %s", path);
    size_t capacity = 0;
    ssize_t bytes;
    for (long long number = 1;
         ok && (bytes = getline(&text, &capacity, file)) > 0 && text[bytes - 1] == '\n'; number++) {
        json_t *line = json_loadb(text, bytes, 0, NULL);
        ok = json_is_integer(json_object_get(line, "step"));
        if (ok) {
            add_line(history, line);
            curves_add(curves, prefix, line);
        } else {
            error_set(error, "%s, line %lld: this is not a line that a job wrote", path, number);
            error_hint(error, "remove the line, or copy the file again");
        }
        json_decref(line);
    }
    if (file)
        fclose(file);
    free(text);
    free(path);
    return ok;
}

struct mean {
    const char *name;
    double sum, count;
};

static void add_to_mean(void *context, const char *name, double value) {
    struct mean *mean = context;
    if (strcmp(name, mean->name) == 0) {
        mean->sum += value;
        mean->count++;
    }
}

static json_t *recent_mean(const struct history *history, const char *name) {
    struct mean mean = {.name = name};
    for (size_t i = 0; i < json_array_size(history->recent); i++)
        line_visit(json_array_get(history->recent, i), "", add_to_mean, &mean);
    return mean.count ? json_real(mean.sum / mean.count) : json_null();
}

static const char *state_of(const json_t *status) {
    if (strcmp(text_of(status, "phase"), "finished") == 0)
        return "finished";
    return json_is_true(json_object_get(status, "running")) ? "running" : "stopped";
}

static void add_training_figures(struct column column, const struct history *metrics,
                                 json_t *curves) {
    static const char shown[] = "@(loss|accuracy|reward|rewards/*|kl|teacher_kl|entropy|"
                                "completion_tokens|truncated_fraction|grad_norm)";
    bool trains = json_object_get(curves, "skipped_updates");
    const char *name;
    json_t *curve;
    json_object_foreach(curves, name, curve) {
        if (fnmatch(shown, name, FNM_EXTMATCH) == 0 &&
            (trains || fnmatch("@(loss|grad_norm)", name, FNM_EXTMATCH) != 0))
            set_cell(column, name, recent_mean(metrics, name));
    }
}

static void add_evaluation_figure(void *column, const char *name, double value) {
    if (fnmatch("eval/?(*/)@(reward_std*|unrewarded)", name, FNM_EXTMATCH) != 0)
        set_cell(*(struct column *)column, name, json_real(value));
}

static void add_results(struct column column, const json_t *status, const struct history *metrics,
                        const struct history *evaluations, json_t *curves) {
    set_cell(column, "state", json_string(state_of(status)));
    set_cell(column, "step", json_integer(metrics->step));
    set_cell(column, "tokens", json_integer((json_int_t)metrics->tokens));
    set_cell(column, "seconds", json_real(metrics->seconds));
    add_training_figures(column, metrics, curves);
    if (json_array_size(evaluations->recent))
        set_cell(column, "eval/step", json_integer(evaluations->step));
    size_t index;
    json_t *line;
    json_array_foreach(evaluations->recent, index, line) {
        if (line_step(line) == evaluations->step)
            line_visit(line, "eval/", add_evaluation_figure, &column);
    }
}

json_t *comparison_new(void) {
    return json_pack("{s[] s{} s{} s[]}", "runs", "keys", "results", "curves");
}

bool comparison_add(json_t *comparison, const char *folder, const json_t *status,
                    struct error *error) {
    json_t *runs = json_object_get(comparison, "runs");
    struct column keys = {json_object_get(comparison, "keys"), json_array_size(runs)};
    struct column results = {json_object_get(comparison, "results"), keys.index};
    struct history metrics = {.recent = json_array()}, evaluations = {.recent = json_array()};
    struct curves curves = {0};
    struct buffer name = {0}; // a folder's name need not be UTF-8, and JSON must be
    bool ok = read_keys(keys, folder, error) &&
              read_history(folder, "metrics.jsonl", "", &metrics, &curves, error) &&
              read_history(folder, "eval.jsonl", "eval/", &evaluations, &curves, error);
    if (ok) {
        json_t *drawn = curves_to_json(&curves);
        add_results(results, status, &metrics, &evaluations, drawn);
        json_array_append_new(json_object_get(comparison, "curves"), drawn);
        terminal_escape(&name, folder, true);
        json_array_append_new(runs, json_string(name.data));
    }
    buffer_free(&name);
    curves_free(&curves);
    json_decref(metrics.recent);
    json_decref(evaluations.recent);
    return ok;
}

static bool is_uniform(const json_t *row) {
    for (size_t i = 1; i < json_array_size(row); i++)
        if (!json_equal(json_array_get(row, i), json_array_get(row, 0)))
            return false;
    return true;
}

void comparison_finish(json_t *comparison) {
    size_t count = json_array_size(json_object_get(comparison, "runs"));
    json_t *keys = json_object_get(comparison, "keys"), *row;
    const char *name;
    void *next;
    json_object_foreach(json_object_get(comparison, "results"), name, row) pad(row, count);
    json_object_foreach_safe(keys, next, name, row) {
        pad(row, count);
        if (is_uniform(row))
            json_object_del(keys, name);
    }
}
