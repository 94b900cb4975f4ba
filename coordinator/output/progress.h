// How far the work has got: a bar on a terminal, and plain lines anywhere else.
#pragma once

#include "coordinator/config/config.h"

// Of a download, or of going through data. It starts zeroed, and work that is over quickly shows
// nothing.
struct meter {
    char what[256];
    int64_t done, first_done; // the second as it stood at `started`
    double started, shown;    // the second is 0 until it has been
};

// `total` is 0 while it is unknown.
void meter_download(struct meter *meter, const char *file, int64_t done_bytes, int64_t total_bytes);
void meter_rows(struct meter *meter, const char *key, int64_t done, int64_t total);
void meter_samples(struct meter *meter, const char *key, int64_t done, int64_t total);

// Of a job's steps. It starts zeroed, but for `config`.
struct progress {
    const struct config *config;
    int64_t steps_seen;      // by this process
    double pace;             // seconds for each
    double last_seen, shown; // when the last of them ended; when the bar was last drawn
    struct buffer bar;
};

void progress_step(struct progress *progress, json_t *line);
void progress_evaluation(struct progress *progress, const json_t *line);
void progress_redraw(const struct progress *progress); // after other text has replaced the bar
void progress_end(struct progress *progress);          // leaves the bar as text, and frees it
