// Claims on episodes.
#include "coordinator/loop/dealer.h"

#include "common/base/number.h"

static const double SLOW_FACTOR = 1.5, EVEN_FACTOR = 1.15, LOOK_SECONDS = 0.02;

void dealer_init(struct dealer *dealer, size_t episodes, size_t group, int32_t ranks) {
    *dealer = (struct dealer){.episodes = episodes,
                              .group = group,
                              .ranks = ranks,
                              .holders = NEW(struct holders, episodes),
                              .hands = NEW(struct hand, ranks)};
    for (size_t i = 0; i < episodes; i++)
        dealer->holders[i] = (struct holders){NONE, NONE, false};
}

void dealer_free(struct dealer *dealer) {
    free(dealer->holders);
    free(dealer->hands);
    ARRAY_FREE(&dealer->claims);
    ARRAY_FREE(&dealer->cancelled);
}

// Spares take the places of episodes as they end. Before any has, they are better left for a worker
// that may yet come.
size_t dealer_quota(const struct dealer *dealer, int32_t rank, int32_t workers,
                    int32_t decode_rows) {
    int64_t group = (int64_t)dealer->group;
    int64_t share = divide_up((int64_t)dealer->episodes / group, workers) * group;
    int64_t spares = dealer->hands[rank].pace > 0 ? decode_rows / 4 + group : 0;
    return smaller(share, round_up(decode_rows + spares, group));
}

static int64_t stake(struct dealer *dealer, size_t episode, int32_t rank, double now) {
    ARRAY_PUSH(&dealer->claims, (struct claim){episode, rank, true, now, 0});
    dealer->hands[rank].load++;
    return (int64_t)dealer->claims.count - 1;
}

static void end_claim(struct dealer *dealer, int64_t claim) {
    struct claim *ended = &dealer->claims.items[claim];
    struct holders *holders = &dealer->holders[ended->episode];
    ended->live = false;
    dealer->hands[ended->rank].load--;
    if (holders->owner == claim)
        holders->owner = holders->rival;
    holders->rival = NONE;
    if (holders->owner == NONE && !holders->finished)
        dealer->next = 0;
}

void dealer_cancel(struct dealer *dealer, int64_t claim) {
    if (claim == NONE)
        return;
    end_claim(dealer, claim);
    ARRAY_PUSH(&dealer->cancelled, claim);
}

static double pace_of(const struct claim *claim, double now) {
    return (now - claim->since) / (claim->drawn + 1);
}

static bool is_slower(const struct dealer *dealer, int64_t claim, double pace, double now) {
    return pace_of(&dealer->claims.items[claim], now) >= SLOW_FACTOR * pace;
}

// The owner's claim, if a worker of this pace should race it, in place of any other that does.
static const struct claim *slow_claim(const struct dealer *dealer, size_t episode, double pace,
                                      double now) {
    struct holders holders = dealer->holders[episode];
    bool open = holders.rival == NONE || (pace > 0 && is_slower(dealer, holders.rival, pace, now));
    return open && holders.owner != NONE && is_slower(dealer, holders.owner, pace, now)
               ? &dealer->claims.items[holders.owner]
               : NULL;
}

// Takes on the worker that has the most slow episodes, for the last of them, which it may not have
// begun. A newcomer's pace is unknown, so all seem slow to it, and it takes only half.
static void race(struct dealer *dealer, int32_t rank, size_t quota, double now) {
    double pace = dealer->hands[rank].pace;
    size_t *slow = NEW(size_t, dealer->ranks);
    int32_t victim = rank;
    for (size_t episode = 0; episode < dealer->episodes; episode++) {
        const struct claim *claim = slow_claim(dealer, episode, pace, now);
        if (claim && ++slow[claim->rank] > slow[victim])
            victim = claim->rank;
    }
    size_t half = slow[victim] / 2 / dealer->group * dealer->group;
    int64_t wanted = smaller((int64_t)quota, (int64_t)(pace > 0 ? slow[victim] : half));
    int64_t left = (int64_t)slow[victim];
    free(slow);
    for (size_t episode = 0; wanted > 0 && left > 0; episode++) {
        const struct claim *claim = slow_claim(dealer, episode, pace, now);
        if (!claim || claim->rank != victim || left-- > wanted)
            continue;
        dealer_cancel(dealer, dealer->holders[episode].rival);
        dealer->holders[episode].rival = stake(dealer, episode, rank, now);
    }
}

// Whole groups go together, because they share their prompt's pages.
void dealer_deal(struct dealer *dealer, int32_t rank, size_t quota, double now) {
    struct hand *hand = &dealer->hands[rank];
    while (dealer->next < dealer->episodes && hand->load + dealer->group <= quota) {
        for (size_t end = dealer->next + dealer->group; dealer->next < end; dealer->next++) {
            struct holders *holders = &dealer->holders[dealer->next];
            if (holders->owner == NONE && !holders->finished)
                holders->owner = stake(dealer, dealer->next, rank, now);
        }
    }
    if (hand->load == 0 && now - hand->looked >= LOOK_SECONDS) {
        hand->looked = now;
        race(dealer, rank, quota, now);
    }
}

void dealer_take_back(struct dealer *dealer, int32_t rank) {
    for (size_t i = 0; dealer->hands[rank].load && i < dealer->claims.count; i++)
        if (dealer->claims.items[i].live && dealer->claims.items[i].rank == rank)
            end_claim(dealer, (int64_t)i);
}

bool dealer_kept_pace(const struct dealer *dealer, int32_t rank, int32_t ranks) {
    double pace = dealer->hands[rank].pace;
    for (int32_t other = 0; pace > 0 && other < ranks; other++)
        if (pace <= EVEN_FACTOR * dealer->hands[other].pace)
            return true;
    return false;
}

void dealer_advance(struct dealer *dealer, int64_t claim, bool finished, double now) {
    const struct claim *ahead = &dealer->claims.items[claim];
    struct holders *holders = &dealer->holders[ahead->episode];
    holders->finished = finished;
    if (claim == holders->rival)
        dealer_cancel(dealer, holders->owner);
    if (!finished)
        return;
    dealer->hands[ahead->rank].pace = pace_of(ahead, now);
    dealer_cancel(dealer, holders->rival);
    end_claim(dealer, claim);
}
