// A job that goes only as far as its test allows, so that things can be done to it between steps.
#pragma once

#include "tests/recovery/trial.h"

enum { PACED_STEPS = 4, PACED_SAMPLES = 8 }; // in a step

// GRPO, whose reward holds back each step that has not been allowed.
struct job *paced_job(const char *name, const char *settings);
// Starts it, and returns once it has generated its first step.
struct job *paced_start(struct job *job);
void paced_allow(int steps);
// Returns once the job has generated the step, and waits for its rewards.
void paced_await(struct job *job, int step);

// Has the job go from the step before until it has generated this one, while its own gends are
// stopped. So the attachments draw every token.
void paced_step_on_attachments(struct job *job, int step);

// Lets it end, and asserts that it has the result of the same job left alone.
void paced_finish(struct job *job, const char *settings);

// How many events of that kind name the process.
size_t count_events_of(const struct job *job, const char *event, const char *process);
// Waits for the process to have joined that many times.
void await_joins(struct job *job, const char *process, size_t count);
// Asserts that the step's samples all came from the worker.
void assert_drawn_by(const struct job *job, int step, const char *worker);
