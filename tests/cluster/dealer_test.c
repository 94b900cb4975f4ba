// The dealer, with simulated workers and a simulated clock.
#include "coordinator/loop/dealer.h"

#include "tests/core/dice.h"
#include "tests/support/support.h"

enum { WORKERS = 4, MOST_EPISODES = 64, GROUP = 2 };

static const double TICK = 0.01;

// A worker draws a token for each of its claims in every `ticks` ticks, from `arrives` on.
struct worker {
    int ticks, arrives, freezes, dies; // the last two are 0 for never
};

struct turn {
    struct worker workers[WORKERS];
    int expected, decode_rows;
    size_t episodes;
    int lengths[MOST_EPISODES];
    // Results.
    int drawn[MOST_EPISODES], finished_by[WORKERS], ticks;
    size_t claims;
    bool second_kept_pace;
};

static size_t draw(struct turn *turn, struct dealer *dealer, const int *starts, int rank) {
    size_t finished = 0;
    for (size_t i = 0; i < dealer->claims.count; i++) {
        struct claim *claim = &dealer->claims.items[i];
        int *drawn = &turn->drawn[claim->episode];
        if (!claim->live || claim->rank != rank || starts[i] + ++claim->drawn <= *drawn)
            continue;
        cr_assert_lt(*drawn, turn->lengths[claim->episode]);
        bool last = ++*drawn == turn->lengths[claim->episode];
        dealer_advance(dealer, (int64_t)i, last, (turn->ticks + 0.5) * TICK);
        turn->finished_by[rank] += last;
        finished += last;
    }
    return finished;
}

static void play(struct turn *turn) {
    struct dealer dealer;
    ARRAY(int) starts = {0};
    dealer_init(&dealer, turn->episodes, GROUP, WORKERS);
    for (size_t finished = 0; finished < turn->episodes;) {
        cr_assert_lt(++turn->ticks, 100000, "the turn does not end");
        for (int rank = 0; rank < WORKERS; rank++) {
            struct worker worker = turn->workers[rank];
            if (worker.dies == turn->ticks)
                dealer_take_back(&dealer, rank);
            if (!worker.ticks || turn->ticks < worker.arrives ||
                (worker.dies && turn->ticks >= worker.dies))
                continue;
            size_t quota = dealer_quota(&dealer, rank, turn->expected, turn->decode_rows);
            dealer_deal(&dealer, rank, quota, turn->ticks * TICK);
            cr_assert_leq(dealer.hands[rank].load, quota);
            while (starts.count < dealer.claims.count)
                ARRAY_PUSH(&starts, turn->drawn[dealer.claims.items[starts.count].episode]);
        }
        for (int rank = 0; rank < WORKERS; rank++) {
            struct worker worker = turn->workers[rank];
            if (worker.ticks && turn->ticks % worker.ticks == 0 &&
                !(worker.freezes && turn->ticks >= worker.freezes))
                finished += draw(turn, &dealer, starts.items, rank);
        }
    }
    for (int rank = 0; rank < WORKERS; rank++)
        cr_assert_eq(dealer.hands[rank].load, 0);
    turn->claims = dealer.claims.count;
    turn->second_kept_pace = dealer_kept_pace(&dealer, 1, 1);
    ARRAY_FREE(&starts);
    dealer_free(&dealer);
}

static struct turn two_workers(struct worker first, struct worker second, int decode_rows) {
    struct turn turn = {.workers = {first, second},
                        .expected = second.arrives ? 1 : 2,
                        .decode_rows = decode_rows,
                        .episodes = MOST_EPISODES};
    for (size_t i = 0; i < turn.episodes; i++)
        turn.lengths[i] = 100;
    return turn;
}

Test(dealer, equals_share_evenly_and_do_not_race_for_a_long_sample) {
    struct turn turn = two_workers((struct worker){.ticks = 1}, (struct worker){.ticks = 1}, 64);
    turn.lengths[0] = 1000;
    play(&turn);
    cr_assert(turn.finished_by[0] == 32 && turn.finished_by[1] == 32);
    cr_assert_eq(turn.claims, turn.episodes);
    cr_assert(turn.second_kept_pace);
}

Test(dealer, one_too_slow_for_an_even_share_is_known_even_if_it_is_not_raced) {
    struct turn turn = two_workers((struct worker){.ticks = 3}, (struct worker){.ticks = 4}, 64);
    play(&turn);
    cr_assert(turn.finished_by[1] == 32 && !turn.second_kept_pace);
}

Test(dealer, what_does_not_fit_in_a_batch_is_left_for_a_latecomer) {
    struct turn turn =
        two_workers((struct worker){.ticks = 1}, (struct worker){.ticks = 1, .arrives = 10}, 32);
    play(&turn);
    cr_assert(turn.finished_by[1] == 32 && turn.ticks < 110 && turn.claims == turn.episodes);
}

Test(dealer, a_faster_worker_takes_more) {
    struct turn turn = two_workers((struct worker){.ticks = 3}, (struct worker){.ticks = 1}, 2);
    play(&turn);
    cr_assert_geq(turn.finished_by[1], 3 * turn.finished_by[0]);
}

Test(dealer, the_tail_of_a_slow_or_frozen_worker_is_redone) {
    const struct worker laggards[] = {{.ticks = 10}, {.ticks = 1, .freezes = 90}};
    for (size_t i = 0; i < COUNT_OF(laggards); i++) {
        struct turn turn = two_workers((struct worker){.ticks = 1}, laggards[i], 64);
        play(&turn);
        cr_assert_eq(turn.finished_by[0], 64);
        cr_assert_leq(turn.ticks, 200);
    }
}

Test(dealer, a_newcomer_keeps_half_if_it_is_faster_and_costs_nothing_if_it_is_slower) {
    struct turn turn =
        two_workers((struct worker){.ticks = 2}, (struct worker){.ticks = 1, .arrives = 20}, 64);
    play(&turn);
    cr_assert_geq(turn.finished_by[1], 32);
    turn = two_workers((struct worker){.ticks = 1}, (struct worker){.ticks = 5, .arrives = 20}, 64);
    play(&turn);
    cr_assert(turn.finished_by[0] == 64 && turn.ticks == 100);
}

Test(dealer, every_episode_is_finished_once_whatever_the_workers_do) {
    for (struct dice dice = {0}; dice.seed < 300; dice.seed++) {
        struct turn turn = {.workers = {{.ticks = roll(&dice, 1, 5)}},
                            .expected = roll(&dice, 1, WORKERS),
                            .decode_rows = roll(&dice, 1, 32),
                            .episodes = (size_t)GROUP * roll(&dice, 1, MOST_EPISODES / GROUP)};
        for (int rank = 1; rank < WORKERS; rank++) {
            struct worker *worker = &turn.workers[rank];
            *worker = (struct worker){roll(&dice, 0, 5), roll(&dice, 0, 50), 0, 0};
            worker->freezes = roll(&dice, 0, 1) * roll(&dice, 1, 80);
            worker->dies = roll(&dice, 0, 1) * roll(&dice, 1, 80);
        }
        for (size_t i = 0; i < turn.episodes; i++)
            turn.lengths[i] = roll(&dice, 1, 40);
        play(&turn);
        cr_assert_arr_eq(turn.drawn, turn.lengths, sizeof turn.drawn);
    }
}
