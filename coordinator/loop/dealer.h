// Decides which worker completes which episode. It has no I/O and no clock.
//
// Work is pulled: a worker is dealt more as it finishes what it has. Once none is left, a worker
// with nothing to do races another for the episodes that are going slowly. Both draw the same
// tokens, so whichever gets ahead keeps the episode, and the race changes nothing but the time.
#pragma once

#include "common/base/memory.h"
#include "common/job/job.h"

// One worker's try at one episode. Its number is the sequence's id, so a late report is known as
// one.
struct claim {
    size_t episode;
    int32_t rank;
    bool live;
    double since;
    int32_t drawn; // tokens, whether or not another had drawn them first
};

struct holders {
    int64_t owner, rival; // claims, or NONE
    bool finished;
};

struct hand {
    size_t load;   // live claims
    double pace;   // seconds a token, of the last episode that it finished; 0 before
    double looked; // for a race
};

struct dealer {
    size_t episodes, group; // each prompt's episodes are adjacent
    int32_t ranks;
    struct holders *holders; // by episode
    struct hand *hands;      // by rank
    ARRAY(struct claim) claims;
    ARRAY(int64_t) cancelled; // claims whose workers have yet to be told; the caller empties it
    size_t next;              // no episode before it lacks an owner
};

void dealer_init(struct dealer *dealer, size_t episodes, size_t group, int32_t ranks);
void dealer_free(struct dealer *dealer);

// The most that a worker should have: an even share, but no more than keeps its batch full.
size_t dealer_quota(const struct dealer *dealer, int32_t rank, int32_t workers,
                    int32_t decode_rows);

// Appends the worker's new claims to `claims`.
void dealer_deal(struct dealer *dealer, int32_t rank, size_t quota, double now);

void dealer_cancel(struct dealer *dealer, int64_t claim); // which may be NONE
// Ends the claims of a worker that is gone.
void dealer_take_back(struct dealer *dealer, int32_t rank);

// Whether the worker was about as fast as the slowest of the first `ranks`.
bool dealer_kept_pace(const struct dealer *dealer, int32_t rank, int32_t ranks);

// The claim has drawn tokens that no other had.
void dealer_advance(struct dealer *dealer, int64_t claim, bool finished, double now);
