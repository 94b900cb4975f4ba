// Words and paces the progress lines.
#include "coordinator/output/progress.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/terminal/terminal.h"
#include "coordinator/output/line.h"

static const double REDRAW_SECONDS = 0.1, QUIET_SECONDS = 0.5, PLAIN_METER_SECONDS = 10;

struct activity {
    const char *doing, *finished, *unit;
    struct phrase (*amount)(int64_t);
    bool always_told; // even when it was over quickly
};

static void meter_show(struct meter *meter, struct activity activity, const char *what,
                       int64_t done, int64_t total) {
    double now = clock_now();
    if (strncmp(meter->what, what, sizeof meter->what - 1) != 0 || done < meter->done) {
        *meter = (struct meter){.first_done = done, .started = now};
        snprintf(meter->what, sizeof meter->what, "%s", what);
    } else if (total && meter->done == total) {
        return;
    }
    meter->done = done;
    double seconds = now - meter->started;
    if (total && done == total) {
        if (meter->shown || activity.always_told)
            terminal_line("%s %s: %s%s", activity.finished, what, activity.amount(total).text,
                          activity.unit);
        return;
    }
    bool live = terminal_is_live(stderr);
    if (seconds < QUIET_SECONDS ||
        (meter->shown && now - meter->shown < (live ? REDRAW_SECONDS : PLAIN_METER_SECONDS)))
        return;
    meter->shown = now;

    struct buffer text = {0};
    if (live && total)
        buffer_printf(&text, "%s ", phrase_bar((double)done / (double)total).text);
    buffer_printf(&text, "%s ", activity.doing);
    terminal_escape(&text, what, true);
    buffer_printf(&text, ": %s", activity.amount(done).text);
    if (total)
        buffer_printf(&text, " of %s", activity.amount(total).text);
    buffer_printf(&text, "%s", activity.unit);
    if (total && done > meter->first_done) {
        double left = seconds * (double)(total - done) / (double)(done - meter->first_done);
        buffer_printf(&text, ", %s left", phrase_duration(left).text);
    }
    if (live)
        terminal_status(text.data);
    else
        terminal_line("%s", text.data);
    buffer_free(&text);
}

void meter_download(struct meter *meter, const char *file, int64_t done_bytes,
                    int64_t total_bytes) {
    meter_show(meter, (struct activity){"downloading", "downloaded", "", phrase_bytes, true}, file,
               done_bytes, total_bytes);
}

void meter_rows(struct meter *meter, const char *key, int64_t done, int64_t total) {
    const char *doing = total ? "tokenizing" : "reading";
    meter_show(meter, (struct activity){doing, "tokenized", " rows", phrase_count, false}, key,
               done, total);
}

void meter_samples(struct meter *meter, const char *key, int64_t done, int64_t total) {
    meter_show(meter, (struct activity){"working on", "finished", " samples", phrase_count, false},
               key, done, total);
}

static void append_figure(struct buffer *text, const json_t *line, const char *key) {
    const json_t *value = json_object_get(line, key);
    if (json_is_number(value))
        buffer_printf(text, "  %s %.4g", key, json_number_value(value));
    else if (value)
        buffer_printf(text, "  %s -", key);
}

// In RL the loss says nothing of how the job is going, and its reward everything.
static void append_figures(struct buffer *text, const struct config *config, const json_t *line) {
    static const char *const keys[] = {"perplexity", "accuracy", "reward", "teacher_kl"};
    if (task_trains(config->task) && !task_is_rl(config->task))
        append_figure(text, line, "loss");
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        append_figure(text, line, keys[i]);
    if (line_number(line, "kl_coef") != 0) // a job with no reference writes 0 for both
        append_figure(text, line, "kl");
}

// "2.3 s: generate 61%, train 39%"
static void append_split(struct buffer *text, json_t *seconds) {
    double total = line_number(seconds, "total");
    const char *phase, *separator = ":";
    json_t *spent;
    buffer_printf(text, "%s", phrase_duration(total).text);
    json_object_foreach(seconds, phase, spent) {
        double percent = 100 * json_number_value(spent) / total;
        if (strcmp(phase, "total") != 0 && percent >= 1) {
            buffer_printf(text, "%s %s %.0f%%", separator, phase, percent);
            separator = ",";
        }
    }
}

// The first step warms up, so it sets the pace only while it is alone. After that the pace is the
// mean of the last hundred steps or so, by the clock, which counts evaluations and checkpoints too.
static void keep_pace(struct progress *progress, const json_t *line, double now) {
    if (progress->steps_seen == 0)
        progress->pace = line_number(json_object_get(line, "seconds"), "total");
    else
        progress->pace +=
            (now - progress->last_seen - progress->pace) / fmin((double)progress->steps_seen, 100);
    progress->steps_seen++;
    progress->last_seen = now;
}

void progress_step(struct progress *progress, json_t *line) {
    const struct config *config = progress->config;
    int64_t step = line_step(line), steps = task_trains(config->task) ? config->training.steps : 1;
    bool live = terminal_is_live(stderr);
    double now = clock_now();
    keep_pace(progress, line, now);
    bool due = live ? now - progress->shown >= REDRAW_SECONDS : step % config->log.every == 0;
    if (!due && step < steps)
        return;
    progress->shown = now;

    struct buffer *text = &progress->bar;
    text->bytes = 0;
    if (live)
        buffer_printf(text, "%s ", phrase_bar((double)step / (double)steps).text);
    buffer_printf(text, "step %lld/%lld", (long long)step, (long long)steps);
    append_figures(text, config, line);
    double left = progress->pace * (double)(steps - step);
    if (step < steps)
        buffer_printf(text, "  %s left", phrase_duration(left).text);
    if (config->log.timing) {
        buffer_printf(text, live ? "\n  the step took " : "  | ");
        append_split(text, json_object_get(line, "seconds"));
    }
    if (live)
        terminal_status(text->data);
    else
        terminal_line("%s", text->data);
}

void progress_evaluation(struct progress *progress, const json_t *line) {
    struct buffer text = {0};
    buffer_printf(&text, "evaluation");
    if (line_set(line))
        buffer_printf(&text, " of %s", line_set(line));
    buffer_printf(&text, " at step %lld", (long long)line_step(line));
    append_figures(&text, progress->config, line);
    const char *k;
    json_t *chance;
    json_object_foreach(json_object_get(line, "pass_at"), k, chance) {
        if (json_is_number(chance))
            buffer_printf(&text, "  pass@%s %.4g", k, json_number_value(chance));
    }
    terminal_line("%s", text.data);
    buffer_free(&text);
    progress_redraw(progress);
}

void progress_redraw(const struct progress *progress) {
    if (progress->bar.bytes)
        terminal_status(progress->bar.data);
}

void progress_end(struct progress *progress) {
    if (progress->bar.bytes && terminal_is_live(stderr)) {
        buffer_printf(&progress->bar, "\n");
        terminal_text(progress->bar.data);
    }
    buffer_free(&progress->bar);
}
