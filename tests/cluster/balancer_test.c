// The balancer, with simulated workers and a simulated clock.
#include "coordinator/sampler/balancer.h"

#include "tests/core/dice.h"
#include "tests/support/support.h"

enum { WORKERS = 4, MOST_REQUESTS = 64, GROUP = 2 };

static const double TICK = 0.01;

// A worker draws a token for each of its attempts in every `ticks` ticks, from `arrives` on.
struct worker {
    int ticks, arrives, freezes, dies; // the last two are 0 for never
};

struct simulation {
    struct worker workers[WORKERS];
    int expected, decode_rows;
    size_t requests;
    int lengths[MOST_REQUESTS];
    // Results.
    int drawn[MOST_REQUESTS], finished_by[WORKERS], ticks;
    size_t attempts;
    bool second_kept_pace;
};

static void draw(struct simulation *run, struct balancer *balancer, struct work *work, int rank) {
    struct attempt *attempt = work->primary.rank == rank ? &work->primary : &work->backup;
    int *drawn = &run->drawn[work->id];
    if (attempt->rank != rank || attempt->start + ++attempt->drawn <= *drawn)
        return;
    cr_assert_lt(*drawn, run->lengths[work->id]);
    if (++*drawn < run->lengths[work->id]) {
        balancer_advance(balancer, work, attempt);
        return;
    }
    balancer_finish(balancer, work, attempt, (run->ticks + 0.5) * TICK);
    run->finished_by[rank]++;
}

static void assign(struct simulation *run, struct balancer *balancer, int rank) {
    size_t quotas[WORKERS] = {0};
    quotas[rank] = balancer_quota(balancer, rank, run->expected, run->decode_rows);
    balancer_assign(balancer, quotas, run->ticks * TICK);
    cr_assert_leq(balancer->workers[rank].attempts, quotas[rank]);
    for (size_t i = 0; i < balancer->started.count; i++) {
        struct work *work;
        struct attempt *attempt =
            balancer_find_attempt(balancer, balancer->started.items[i], &work);
        attempt->start = run->drawn[work->id];
    }
    run->attempts += balancer->started.count;
    balancer->started.count = 0;
}

static void simulate(struct simulation *run) {
    struct balancer balancer;
    struct work works[MOST_REQUESTS];
    balancer_init(&balancer, WORKERS);
    for (int64_t id = 0; id < (int64_t)run->requests; id++) {
        works[id] = (struct work){.id = id, .group = id / GROUP, .preferred_rank = NONE};
        balancer_add(&balancer, &works[id]);
    }
    while (balancer.works.count) {
        cr_assert_lt(++run->ticks, 100000, "the run does not end");
        for (int rank = 0; rank < WORKERS; rank++) {
            struct worker worker = run->workers[rank];
            if (worker.dies == run->ticks)
                balancer_take_back(&balancer, rank);
            if (worker.ticks && run->ticks >= worker.arrives &&
                !(worker.dies && run->ticks >= worker.dies))
                assign(run, &balancer, rank);
        }
        for (int rank = 0; rank < WORKERS; rank++) {
            struct worker worker = run->workers[rank];
            bool draws = worker.ticks && run->ticks % worker.ticks == 0 &&
                         !(worker.freezes && run->ticks >= worker.freezes);
            for (size_t id = 0; draws && id < run->requests; id++)
                draw(run, &balancer, &works[id], rank);
        }
    }
    for (int rank = 0; rank < WORKERS; rank++)
        cr_assert_eq(balancer.workers[rank].attempts, 0);
    run->second_kept_pace = balancer_kept_pace(&balancer, 1, 1);
    balancer_free(&balancer);
}

static struct simulation two_workers(struct worker first, struct worker second, int decode_rows) {
    struct simulation run = {.workers = {first, second},
                             .expected = second.arrives ? 1 : 2,
                             .decode_rows = decode_rows,
                             .requests = MOST_REQUESTS};
    for (size_t i = 0; i < run.requests; i++)
        run.lengths[i] = 100;
    return run;
}

Test(balancer, equals_share_evenly_and_do_not_back_up_a_long_sample) {
    struct simulation run =
        two_workers((struct worker){.ticks = 1}, (struct worker){.ticks = 1}, 64);
    run.lengths[0] = 1000;
    simulate(&run);
    cr_assert(run.finished_by[0] == 32 && run.finished_by[1] == 32);
    cr_assert_eq(run.attempts, run.requests);
    cr_assert(run.second_kept_pace);
}

Test(balancer, one_too_slow_for_an_even_share_is_known_even_if_it_is_not_backed_up) {
    struct simulation run =
        two_workers((struct worker){.ticks = 3}, (struct worker){.ticks = 4}, 64);
    simulate(&run);
    cr_assert(run.finished_by[1] == 32 && !run.second_kept_pace);
}

Test(balancer, what_does_not_fit_in_a_batch_is_left_for_a_latecomer) {
    struct simulation run =
        two_workers((struct worker){.ticks = 1}, (struct worker){.ticks = 1, .arrives = 10}, 32);
    simulate(&run);
    cr_assert(run.finished_by[1] == 32 && run.ticks < 110 && run.attempts == run.requests);
}

Test(balancer, a_faster_worker_takes_more) {
    struct simulation run =
        two_workers((struct worker){.ticks = 3}, (struct worker){.ticks = 1}, 2);
    simulate(&run);
    cr_assert_geq(run.finished_by[1], 3 * run.finished_by[0]);
}

Test(balancer, the_tail_of_a_slow_or_frozen_worker_is_redone) {
    const struct worker laggards[] = {{.ticks = 10}, {.ticks = 1, .freezes = 90}};
    for (size_t i = 0; i < COUNT_OF(laggards); i++) {
        struct simulation run = two_workers((struct worker){.ticks = 1}, laggards[i], 64);
        simulate(&run);
        cr_assert_eq(run.finished_by[0], 64);
        cr_assert_leq(run.ticks, 200);
    }
}

Test(balancer, a_newcomer_keeps_half_if_it_is_faster_and_costs_nothing_if_it_is_slower) {
    struct simulation run =
        two_workers((struct worker){.ticks = 2}, (struct worker){.ticks = 1, .arrives = 20}, 64);
    simulate(&run);
    cr_assert_geq(run.finished_by[1], 32);
    run = two_workers((struct worker){.ticks = 1}, (struct worker){.ticks = 5, .arrives = 20}, 64);
    simulate(&run);
    cr_assert(run.finished_by[0] == 64 && run.ticks == 100);
}

Test(balancer, every_request_is_finished_once_whatever_the_workers_do) {
    for (struct dice dice = {0}; dice.seed < 300; dice.seed++) {
        struct simulation run = {.workers = {{.ticks = roll(&dice, 1, 5)}},
                                 .expected = roll(&dice, 1, WORKERS),
                                 .decode_rows = roll(&dice, 1, 32),
                                 .requests = (size_t)GROUP * roll(&dice, 1, MOST_REQUESTS / GROUP)};
        for (int rank = 1; rank < WORKERS; rank++) {
            struct worker *worker = &run.workers[rank];
            *worker = (struct worker){roll(&dice, 0, 5), roll(&dice, 0, 50), 0, 0};
            worker->freezes = roll(&dice, 0, 1) * roll(&dice, 1, 80);
            worker->dies = roll(&dice, 0, 1) * roll(&dice, 1, 80);
        }
        for (size_t i = 0; i < run.requests; i++)
            run.lengths[i] = roll(&dice, 1, 40);
        simulate(&run);
        cr_assert_arr_eq(run.drawn, run.lengths, sizeof run.drawn);
    }
}

Test(balancer, a_lone_request_does_not_wait_for_the_room_of_a_whole_group) {
    enum { LARGE = 8 };
    struct balancer balancer;
    struct work works[LARGE + 1];
    balancer_init(&balancer, 1);
    for (int64_t id = 0; id <= LARGE; id++) {
        works[id] = (struct work){.id = id, .group = id / LARGE, .preferred_rank = NONE};
        balancer_add(&balancer, &works[id]);
    }
    balancer_assign(&balancer, (size_t[]){LARGE + 1}, 0);
    cr_assert_eq(works[LARGE].primary.rank, 0);
    balancer_free(&balancer);
}

Test(balancer, a_request_goes_to_its_preferred_rank_while_that_has_room) {
    static const int32_t preferred[] = {2, NONE, 2, 2, 1, 3}, expected[] = {2, 0, 2, 0, 1, 1};
    struct work works[COUNT_OF(preferred)];
    struct balancer balancer;
    balancer_init(&balancer, WORKERS);
    for (int64_t id = 0; id < (int64_t)COUNT_OF(works); id++) {
        works[id] = (struct work){.id = id, .group = id, .preferred_rank = preferred[id]};
        balancer_add(&balancer, &works[id]);
    }
    balancer_assign(&balancer, (size_t[WORKERS]){2, 2, 2, 0}, 0);
    for (size_t id = 0; id < COUNT_OF(works); id++)
        cr_assert_eq(works[id].primary.rank, expected[id]);
    balancer_free(&balancer);
}
