// Threads that share out a loop. Which thread runs a task is left to chance, so a task's result
// must depend on its range alone.
#pragma once

#include "common/backend/backend.h"

enum { TASK_SCRATCH_BYTES = 1 << 20 };

struct task {
    const void *arguments;
    int64_t first, end;
    enum dtype dtype; // the back end's
    void *scratch;    // TASK_SCRATCH_BYTES of the thread's own, aligned to a cache line
};

typedef void task_function(const struct task *);

// Starts `options->threads` - 1 threads: the caller is the last.
struct pool *pool_create(const struct backend_options *options, struct error *error);
void pool_free(struct pool *pool);

// Cuts [0, count) into tasks at the multiples of `grain`, and returns when all have been run.
// Between tasks the caller's thread calls `on_wait`, as it would while a GPU did the work.
void pool_run(struct pool *pool, task_function *function, const void *arguments, int64_t count,
              int64_t grain);
