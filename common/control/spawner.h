// Starts a worker as a child of this process, with which it will die.
#pragma once

#include <sys/types.h>

#include "common/control/rendezvous.h"

// With an empty `log_folder` the worker writes to this process's standard error. Returns 0 on
// failure.
pid_t spawn_worker(const struct rendezvous *rendezvous, struct process_id id,
                   const char *log_folder, struct error *error);

char *spawn_log_path(const char *log_folder, struct process_id id); // the caller frees it
