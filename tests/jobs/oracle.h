// The jobs whose results tests/oracle/jobs.py has stored, and comparisons between runs.
#pragma once

#include "tests/jobs/tensors.h"

// The job of tests/fixtures/jobs/cases/`stored`.json, ready for more settings.
struct job *oracle_job(const char *stored, const char *name);
// Asserts that an ended job has the oracle's samples, metrics and changes of weights.
void assert_matches_oracle(const struct job *job, const char *stored);
// Asserts that two runs of that job moved every model that it trains alike.
void assert_same_training(const struct job *expected, const struct job *actual, const char *stored);

// Asserts that two lines of samples.jsonl, or all of two jobs', have the same tokens, log-probs
// and reward, bit for bit.
void assert_same_sample(const json_t *expected, const json_t *actual);
void assert_same_samples(const struct job *expected, const struct job *actual);

// Asserts that an RL job made `steps` finite steps, in which sampler and trainer agreed exactly.
void assert_on_policy(const struct job *job, size_t steps);
