// Shows the job and its models' states on the status board, and each change in events.jsonl.
#pragma once

#include "common/control/board.h"
#include "coordinator/engine/machine.h"
#include "coordinator/output/journal.h"

void overview_show_job(struct board_overview *overview, const struct job *job, const char *task,
                       int64_t steps);
void overview_show_states(struct board_overview *overview, const struct machine *machine,
                          struct journal *journal);
