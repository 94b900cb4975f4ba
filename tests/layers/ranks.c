// Starts and ends the ranks' threads.
#include "tests/layers/ranks.h"

#include <pthread.h>

#include "shardd/load.h"
#include "tests/support/support.h"

struct thread {
    pthread_t id;
    struct rank rank;
    struct board_slot slot;
    const struct group_id *group;
    rank_function *function;
    void *context;
};

// A rank that fails ends the test at once, since the others would wait for it.
static void *run_rank(void *argument) {
    struct thread *thread = argument;
    struct rank *rank = &thread->rank;
    struct worker *worker = &rank->worker;
    struct backend *backend = worker->backend;
    const struct job *job = &worker->job;
    struct error error;
    rank->model = job_model(job, 0);
    bool ok = (job->ranks == 1 ||
               backend->group_join(backend, thread->group, worker->id.rank, job->ranks, &error)) &&
              regions_create(&worker->regions, backend, &job->plan, &error) &&
              holdings_open(&rank->holdings, worker, &error) &&
              load_stores(&rank->holdings, &error) &&
              model_attach(&rank->model, backend, job->plan.max_positions, &error) &&
              thread->function(rank, thread->context, &error);
    if (!ok) {
        cr_log_error("rank %d: %s", worker->id.rank, error.message);
        abort();
    }
    return NULL;
}

static void close_rank(struct rank *rank) {
    model_detach(&rank->model);
    holdings_close(&rank->holdings);
    regions_close(&rank->worker.regions);
    rank->worker.backend->close(rank->worker.backend);
}

void on_each_rank(const struct job *job, rank_function *function, void *context) {
    struct error error;
    struct group_id group;
    struct thread *threads = NEW(struct thread, job->ranks);
    for (int32_t number = 0; number < job->ranks; number++) {
        struct thread *thread = &threads[number];
        struct backend_options options = {.kind = DEVICE_CPU, .dtype = job->dtype, .threads = 1};
        struct backend *backend = backend_open(&options, &error);
        assert_ok(backend);
        if (number == 0 && job->ranks > 1)
            assert_ok(backend->group_make_id(backend, &group, &error));
        thread->rank.worker = (struct worker){
            .id.rank = number, .slot = &thread->slot, .job = *job, .backend = backend};
        thread->group = &group;
        thread->function = function;
        thread->context = context;
        cr_assert_eq(pthread_create(&thread->id, NULL, run_rank, thread), 0);
    }
    for (int32_t number = 0; number < job->ranks; number++)
        pthread_join(threads[number].id, NULL);
    for (int32_t number = 0; number < job->ranks; number++)
        close_rank(&threads[number].rank);
    free(threads);
}
