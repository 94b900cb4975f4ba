// Named places at which a test can make a job fail.
//
// BATON_FAULTS names a folder. A point is armed by a file of its name there, which holds the number
// of a signal, or 0 for a full disk. The first process to reach the point takes the file away, so a
// fault happens once, however often the job restarts.
#pragma once

#include <sys/types.h>

#include "common/base/error.h"

// Sends the signal to `victim`. Returns false, with errno set, for a full disk.
bool fault_point(pid_t victim, const char *name_format, ...) PRINTF_LIKE(2);
