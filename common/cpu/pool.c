// The thread pool. A loop waits for its tasks and never for a thread, so a thread that another
// process has pushed off its core delays nothing that it has not begun.
#include "common/cpu/pool.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/number.h"
#include "common/base/thread.h"

// Long enough to bridge two operations of a model, and short enough to give way to another process.
#define SPIN_SECONDS 50e-6
#define ON_WAIT_SECONDS 0.1

struct worker {
    struct pool *pool;
    pthread_t thread;
    void *scratch;
};

struct pool {
    struct backend_options options;
    struct worker *workers; // the first is the caller
    int worker_count;
    double last_on_wait;

    // The loop in hand. Written while no task is unfinished, and read only by the holder of one.
    task_function *function;
    const void *arguments;
    int64_t count, grain, tasks;

    _Atomic int64_t unclaimed; // negative once the pool is closing
    _Atomic int64_t unfinished;
    pthread_mutex_t mutex; // for sleeping on these two:
    pthread_cond_t started, finished;
};

static bool has_started(struct pool *pool) {
    return pool->unclaimed != 0;
}

static bool has_finished(struct pool *pool) {
    return pool->unfinished == 0;
}

static void wait_until(struct pool *pool, bool (*holds)(struct pool *), pthread_cond_t *condition) {
    for (double end = clock_now() + SPIN_SECONDS; clock_now() < end;)
        if (holds(pool))
            return;
    pthread_mutex_lock(&pool->mutex);
    while (!holds(pool))
        pthread_cond_wait(condition, &pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
}

static void wake(struct pool *pool, pthread_cond_t *condition) {
    // Once the mutex has been free, whoever saw the old state is asleep.
    pthread_mutex_lock(&pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(condition);
}

static bool run_one_task(struct worker *worker) {
    struct pool *pool = worker->pool;
    int64_t left = pool->unclaimed;
    do {
        if (left <= 0)
            return false;
    } while (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1));

    int64_t first = (pool->tasks - left) * pool->grain;
    pool->function(&(struct task){.arguments = pool->arguments,
                                  .first = first,
                                  .end = smaller(first + pool->grain, pool->count),
                                  .dtype = pool->options.dtype,
                                  .scratch = worker->scratch});
    if (--pool->unfinished == 0)
        wake(pool, &pool->finished);
    return true;
}

static void *work(void *argument) {
    struct worker *worker = argument;
    while (worker->pool->unclaimed >= 0)
        if (!run_one_task(worker))
            wait_until(worker->pool, has_started, &worker->pool->started);
    return NULL;
}

void pool_run(struct pool *pool, task_function *function, const void *arguments, int64_t count,
              int64_t grain) {
    pool->function = function;
    pool->arguments = arguments;
    pool->count = count;
    pool->grain = grain;
    pool->tasks = divide_up(count, grain);
    pool->unfinished = pool->tasks;
    pool->unclaimed = pool->tasks;
    if (pool->tasks > 1)
        wake(pool, &pool->started);
    while (run_one_task(&pool->workers[0])) {
        if (pool->options.on_wait && clock_now() > pool->last_on_wait + ON_WAIT_SECONDS) {
            pool->options.on_wait(pool->options.context);
            pool->last_on_wait = clock_now();
        }
    }
    wait_until(pool, has_finished, &pool->finished);
}

// Signals are for the caller's thread, so a new one starts with all of them blocked.
struct pool *pool_create(const struct backend_options *options, struct error *error) {
    int threads = (int)larger(options->threads, 1);
    struct pool *pool = NEW(struct pool, 1);
    *pool = (struct pool){.options = *options,
                          .workers = NEW(struct worker, threads),
                          .last_on_wait = clock_now(),
                          .mutex = PTHREAD_MUTEX_INITIALIZER,
                          .started = PTHREAD_COND_INITIALIZER,
                          .finished = PTHREAD_COND_INITIALIZER};
    for (int i = 0; i < threads; i++) {
        struct worker *worker = &pool->workers[i];
        worker->pool = pool;
        int status = posix_memalign(&worker->scratch, 64, TASK_SCRATCH_BYTES);
        if (status == 0 && i > 0)
            status = thread_start(&worker->thread, work, worker);
        if (status != 0) {
            free(worker->scratch);
            pool_free(pool);
            errno = status;
            error_system(error, "cannot start thread %d of %d", i + 1, threads);
            error_hint(error, "use fewer threads, or raise the limit that `ulimit -u` shows");
            return NULL;
        }
        pool->worker_count++;
    }
    return pool;
}

void pool_free(struct pool *pool) {
    pool->unclaimed = -1;
    wake(pool, &pool->started);
    for (int i = 0; i < pool->worker_count; i++) {
        if (i > 0)
            pthread_join(pool->workers[i].thread, NULL);
        free(pool->workers[i].scratch);
    }
    free(pool->workers);
    free(pool);
}
