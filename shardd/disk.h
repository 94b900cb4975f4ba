// Slow writing, done by a thread of its own so that the process goes on beating.
#pragma once

#include <pthread.h>

#include "common/control/worker.h"

struct disk_task {
    pthread_t thread;
    _Atomic int64_t blocks; // that the thread has written; each counts as progress
    _Atomic bool done;
    bool ok; // this and `error` are the thread's until it is done
    struct error error;
};

// Returns what the thread has left in `ok`, once it has ended.
bool disk_task_join(struct disk_task *task, struct worker *worker, struct error *error);
