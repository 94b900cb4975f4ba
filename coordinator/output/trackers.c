// Feeds one tracker_client.py for each tracker. That file describes the messages.
#include "coordinator/output/trackers.h"

#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/terminal/terminal.h"
#include "coordinator/events/signals.h"
#include "coordinator/output/line.h"
#include "coordinator/rewards/interpreter.h"
#include "coordinator/rewards/reply.h"

// A job that has not succeeded waits no longer than this, since resuming it delivers the rest.
#define EARLY_END_SECONDS 10.0
enum { TICK_MILLISECONDS = 5 };

static const char client_source[] = {
#include "tracker_client.inc"
    0};

struct trackers {
    const struct config *config;
    void (*warn)(void *context, const char *text);
    void *context;
    struct child_process processes[TRACKER_COUNT]; // as tracker_names
    struct error start_failures[TRACKER_COUNT];    // kept until the job can be warned
};

static void warn_of(const struct trackers *trackers, int tracker, const struct error *error) {
    char *text = text_format("%s: %s%s%s", tracker_names[tracker], error->message,
                             error->hint[0] ? "; " : "", error->hint);
    trackers->warn(trackers->context, text);
    free(text);
}

static void give_up(struct trackers *trackers, int tracker, struct error *error) {
    error_context(error, "going on without it");
    warn_of(trackers, tracker, error);
    process_kill(&trackers->processes[tracker]);
}

static bool is_wanted(const struct config *config, int tracker) {
    for (size_t i = 0; i < config->log.trackers.count; i++)
        if (strcmp(config->log.trackers.items[i], tracker_names[tracker]) == 0)
            return true;
    return false;
}

static void start(struct trackers *trackers, int tracker, const char *id_file) {
    static const struct python_module modules[] = {{"tracker_client", client_source}, {0}};
    const struct config *config = trackers->config;
    struct python_program program = {config->log.interpreter, ".", tracker_names[tracker], modules};
    json_t *setup =
        json_pack("{ss ss sb so}", "tracker", tracker_names[tracker], "id_file", id_file,
                  "in_pipeline", config->name != NULL, "job", config_to_json(config));
    struct error *error = &trackers->start_failures[tracker];
    if (!interpreter_start(&trackers->processes[tracker], &program, setup, -1, error))
        error_hint(error, "set log.interpreter to a Python that has its client");
}

struct trackers *trackers_open(const struct config *config, int64_t steps_done,
                               void (*warn)(void *context, const char *text), void *context) {
    struct trackers *trackers = NEW(struct trackers, 1);
    *trackers = (struct trackers){.config = config, .warn = warn, .context = context};
    for (int tracker = 0; tracker < TRACKER_COUNT; tracker++) {
        char *id_file = text_format("%s/%s.run-id", config->output_dir, tracker_names[tracker]);
        if (steps_done == 0) // the folder may have held another experiment
            unlink(id_file);
        if (is_wanted(config, tracker))
            start(trackers, tracker, id_file);
        free(id_file);
    }
    return trackers;
}

void trackers_close(struct trackers *trackers) {
    for (int tracker = 0; trackers && tracker < TRACKER_COUNT; tracker++)
        process_kill(&trackers->processes[tracker]);
    free(trackers);
}

static bool any_is_running(const struct trackers *trackers) {
    for (int tracker = 0; tracker < TRACKER_COUNT; tracker++)
        if (trackers->processes[tracker].pid)
            return true;
    return false;
}

// Takes the message.
static void send_to_all(struct trackers *trackers, json_t *message) {
    for (int tracker = 0; tracker < TRACKER_COUNT; tracker++)
        if (trackers->processes[tracker].pid)
            process_send(&trackers->processes[tracker], message);
    json_decref(message);
}

static void add_figure(void *figures, const char *name, double value) {
    json_object_set_new(figures, name, json_real(value));
}

void trackers_write(struct trackers *trackers, const char *prefix, json_t *line) {
    if (!any_is_running(trackers))
        return;
    json_t *figures = json_object();
    line_visit_tags(line, prefix, add_figure, figures);
    send_to_all(trackers,
                json_pack("{sI so}", "step", (json_int_t)line_step(line), "figures", figures));
}

void trackers_begin(struct trackers *trackers) {
    for (int tracker = 0; tracker < TRACKER_COUNT; tracker++)
        if (trackers->start_failures[tracker].message[0])
            give_up(trackers, tracker, &trackers->start_failures[tracker]);
    send_to_all(trackers, json_pack("{sb}", "begin", true));
}

static void take_reply(struct trackers *trackers, int tracker) {
    struct child_process *process = &trackers->processes[tracker];
    json_t *reply = reply_parse(&process->line);
    const char *text;
    struct error error;
    if (!interpreter_check_reply(process, reply, &error)) {
        give_up(trackers, tracker, &error);
    } else if (json_unpack(reply, "{ss}", "warning", &text) == 0) {
        error_set(&error, "%s", text);
        warn_of(trackers, tracker, &error);
    } else if (json_unpack(reply, "{ss}", "place", &text) == 0) {
        terminal_line("%-10s %s", tracker_names[tracker], text);
    }
    json_decref(reply);
}

void trackers_poll(struct trackers *trackers) {
    for (int tracker = 0; tracker < TRACKER_COUNT; tracker++) {
        struct child_process *process = &trackers->processes[tracker];
        struct error error;
        while (process->pid) {
            enum process_event event = process_wait(process, -1, 0, &error);
            if (event == PROCESS_LATE)
                break;
            if (event == PROCESS_ANSWERED)
                take_reply(trackers, tracker);
            else if (process->has_succeeded && process->is_input_complete)
                process_kill(process);
            else
                give_up(trackers, tracker, &error);
        }
    }
}

void trackers_finish(struct trackers *trackers, bool has_succeeded) {
    if (!any_is_running(trackers))
        return;
    int stop = signals_stop();
    const char *outcome = has_succeeded ? "finished" : stop ? "stopped" : "failed";
    send_to_all(trackers, json_pack("{ss}", "end", outcome));
    for (int tracker = 0; tracker < TRACKER_COUNT; tracker++)
        process_end_input(&trackers->processes[tracker]);

    double seconds = trackers->config->log.flush_seconds;
    if (!has_succeeded || stop)
        seconds = fmin(seconds, EARLY_END_SECONDS);
    terminal_line("waiting up to %s for the trackers", phrase_duration(seconds).text);
    for (double deadline = clock_now() + seconds;
         any_is_running(trackers) && clock_now() < deadline && signals_stop() == stop;) {
        poll(NULL, 0, TICK_MILLISECONDS);
        trackers_poll(trackers);
    }
    for (int tracker = 0; tracker < TRACKER_COUNT; tracker++) {
        if (!trackers->processes[tracker].pid)
            continue;
        struct error error;
        error_set(&error, "it has not finished, and may lack steps");
        error_hint(&error, has_succeeded ? "log.flush_seconds limits the wait"
                                         : "resuming the job delivers them");
        warn_of(trackers, tracker, &error);
        process_kill(&trackers->processes[tracker]);
    }
}
