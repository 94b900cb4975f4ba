// Starts a worker as a child of this process, with which it will die.
#pragma once

#include <sys/types.h>

#include "common/control/rendezvous.h"

// With an empty `log_folder` the worker writes to this process's standard error. Returns 0 on
// failure.
pid_t spawn_worker(const struct rendezvous *rendezvous, struct process_id id,
                   const char *log_folder, struct error *error);

char *spawn_log_path(const char *log_folder, struct process_id id); // the caller frees it

// Reaps a child if it ends before the deadline, which is by clock_now. Returns whether it has.
bool spawn_await(pid_t pid, double deadline);

// Enough for a killed worker to give back a large model's memory.
enum { KILL_SECONDS = 60 };

// The same for a worker that has been killed. One that is stuck in the kernel is named, and left.
void spawn_reap_killed(pid_t pid, struct process_id id, double deadline);
