// Passes a job's figures to Weights & Biases and MLflow, each through the user's own client in a
// child process.
//
// Only trackers_finish ever waits for one. What a tracker has not yet taken stays queued here, and
// one that fails becomes a warning.
#pragma once

#include "coordinator/config/config.h"

struct trackers;

// Starts those of log.trackers, if any. A job with no steps done is a new run to each.
struct trackers *trackers_open(const struct config *config, int64_t steps_done,
                               void (*warn)(void *context, const char *text), void *context);
void trackers_close(struct trackers *trackers); // kills any that are left

// Queues each number of the line, under the name that line_visit_tags gives it. The lines of
// earlier starts come first, in any order, and then trackers_begin.
void trackers_write(struct trackers *trackers, const char *prefix, json_t *line);
void trackers_begin(struct trackers *trackers);

// Writes what the trackers can take at once, and reads what they have said.
void trackers_poll(struct trackers *trackers);

// Ends their runs, and waits until they have delivered all: for log.flush_seconds at most, and no
// longer once a signal has come.
void trackers_finish(struct trackers *trackers, bool has_succeeded);
