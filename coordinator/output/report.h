// report.html: the job's history, and report.js to draw it. The history has a fixed greatest size,
// so a refresh costs no more at the millionth step than at the thousandth.
#pragma once

#include "coordinator/config/config.h"

struct report;

struct report *report_new(const struct config *config);
void report_free(struct report *report); // takes NULL

// None of these takes over its JSON. Curves are named by line_visit, with `prefix`.
void report_synopsis(struct report *report, json_t *synopsis);
void report_figures(struct report *report, const char *prefix, json_t *line);
void report_sample(struct report *report, json_t *line);
void report_warning(struct report *report, json_t *warning);

// Writes the page of a running job, unless that would take over a hundredth of the job's time.
bool report_refresh(struct report *report, struct error *error);
// Writes it for the last time. `failure` is why the job stopped, or NULL if it finished.
bool report_finish(struct report *report, const char *failure, struct error *error);
