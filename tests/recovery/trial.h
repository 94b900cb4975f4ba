// The job that these tests disturb, and the means of disturbing it.
#pragma once

#include <signal.h>

#include "common/base/file.h"
#include "tests/jobs/oracle.h"

enum { FULL_DISK = 0 }; // in place of a signal

// PPO on two ranks at stage 3, with every kind of state: a critic, an average, a warm-up, an
// adaptive KL weight, shuffled rows and pretraining text. Each step makes two updates.
struct job *trial_job(const char *name, int steps);
// A supervised job on one rank, where any quick one will do.
struct job *quick_job(const char *name, int steps);

// `gend --attach`, to be started and awaited as a job is. `key_file` may be NULL.
struct job *attachment_new(const char *name, const char *place, const char *key_file);

// Asserts that two trial jobs have the same models, samples and metrics, bit for bit.
void assert_same_result(const struct job *expected, const struct job *actual);

// See common/control/fault.h.
void arm(const char *point, int signal_number);
bool is_armed(const char *point);
void await_sigstop(const struct job *job); // of its coordinator

// The names in `output_dir`/checkpoints but `best`, in order and between spaces.
const char *checkpoint_names(const struct job *job);
void assert_checkpoints(const struct job *job, const char *names);
void assert_said(const struct job *job, const char *text); // on standard error
size_t count_events(const struct job *job, const char *event);

// Runs the job, which must exit with 2 and `text`, and leave its folder as it was.
void assert_refused_unharmed(struct job *job, const char *text);
