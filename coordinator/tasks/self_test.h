// Checks, on the job's own model and device, that decoding and training give the same bits. That
// rests on undocumented behaviour of the hardware and its libraries, so a GPU job checks it first.
#pragma once

#include "coordinator/tasks/run.h"

// Samples a few tokens after a long prompt, has the trainer score them, and gives the largest
// difference between the two log-probs. It changes nothing that a step depends on.
bool self_test_measure_gap(struct run *run, double *gap, struct error *error);
