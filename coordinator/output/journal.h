// All that a job tells its user while it runs: the terminal, the trackers, and the .jsonl
// files, TensorBoard files and report of `output_dir`.
//
// Each call takes over the reference to its JSON. A write that fails is remembered, and
// journal_flush reports it.
#pragma once

#include <jansson.h>

#include "coordinator/config/config.h"

struct journal;

// Keeps the lines of the first `steps_done` steps of an earlier run, and drops any later ones.
struct journal *journal_open(const struct config *config, int64_t steps_done, struct error *error);
void journal_close(struct journal *journal); // takes NULL
bool journal_flush(struct journal *journal, struct error *error);

// These two enclose the job's work. `synopsis` is from synopsis_new; `failure` is NULL on success.
void journal_begin(struct journal *journal, json_t *synopsis);
void journal_end(struct journal *journal, const struct error *failure);

// Serves the trackers, and never waits. Call it often between those two.
void journal_poll(struct journal *journal);

// Shows the progress of a pass over the data set `key`, from its start until `samples` are done.
// Outside of one, journal_advance does nothing.
void journal_begin_pass(struct journal *journal, const char *key, int64_t samples);
void journal_advance(struct journal *journal, int64_t samples);

void journal_metrics(struct journal *journal, json_t *line);
void journal_eval(struct journal *journal, json_t *line);
void journal_sample(struct journal *journal, json_t *line);
void journal_eval_sample(struct journal *journal, json_t *line); // before its evaluation's line
void journal_event(struct journal *journal, const char *event, json_t *details);
void journal_warning(struct journal *journal, const char *format, ...) PRINTF_LIKE(2);
// One that follows from how the job is set up. A resumed job only returns it to the report.
void journal_start_warning(struct journal *journal, const char *kind, const struct error *warning);

// The lines of eval.jsonl, earlier starts' included. `set` is NULL where the sets have no names.
const json_t *journal_evaluations(const struct journal *journal);
bool journal_has_evaluation(const struct journal *journal, int64_t step, const char *set);

// Returns once all the lines so far are on the disk.
bool journal_sync(const struct journal *journal, struct error *error);

// A number for one of these lines: null unless it is finite.
json_t *journal_number(double value);
