// Decides which gend works on which request. It has no I/O and no clock.
//
// Work is pulled: a worker is given more as it finishes what it has. Once none is left, an idle
// worker starts backup attempts at the requests that are going slowly. Both attempts draw the same
// tokens, so whichever gets ahead keeps the request, and a backup changes nothing but the time.
#pragma once

#include "common/base/memory.h"
#include "common/job/job.h"

// One worker's try at one request.
struct attempt {
    int32_t rank;        // NONE for no attempt
    int64_t sequence_id; // in its messages; no two attempts share one, so a late report is known
    double since;
    int32_t start; // the request's tokens when it was sent; the caller sets it
    int32_t drawn; // tokens since, whether or not another had drawn them first; likewise
};

// A request, as the balancer sees it. The caller owns the memory.
struct work {
    int64_t id;
    int64_t group; // adjacent requests of one group share a prompt, so they go to one worker
    int32_t preferred_rank; // which it goes to if that has room; or NONE
    struct attempt primary, backup;
    uint16_t attempts;
};

struct worker_load {
    size_t attempts;
    double pace;   // seconds a token, of the last request that it finished; 0 before
    double looked; // for slow requests
};

struct cancellation {
    int32_t rank;
    int64_t sequence_id;
};

struct balancer {
    int32_t ranks;
    struct worker_load *workers; // by rank
    ARRAY(struct work *) works;  // in the order of their ids
    int64_t first_unassigned;    // every request with a lower id has an attempt
    size_t peak;                 // the most requests at once, since the last reset
    size_t group_size, last_run; // the largest since then, and that of the newest group so far

    // What the workers have yet to be told. The caller empties them.
    ARRAY(int64_t) started; // sequence ids
    ARRAY(struct cancellation) cancelled;
};

void balancer_init(struct balancer *balancer, int32_t ranks);
void balancer_free(struct balancer *balancer);
// Forgets the workers' paces and the size of the load, for a new lease.
void balancer_reset(struct balancer *balancer);

// Its `id`, which is above every earlier one, its `group` and its `preferred_rank` must be set.
void balancer_add(struct balancer *balancer, struct work *work);
// Cancels its attempts too.
void balancer_remove(struct balancer *balancer, struct work *work);

// Each gives NULL for one that has ended.
struct work *balancer_find(const struct balancer *balancer, int64_t id);
struct attempt *balancer_find_attempt(const struct balancer *balancer, int64_t sequence_id,
                                      struct work **work);

// The most that a worker should have: an even share among `workers`, but no more than keeps its
// batch full.
size_t balancer_quota(const struct balancer *balancer, int32_t rank, int32_t workers,
                      int32_t decode_rows);
// Starts attempts in the order of the requests, up to each rank's quota. That is 0 for a rank that
// cannot work now.
void balancer_assign(struct balancer *balancer, const size_t *quotas, double now);
// Ends the attempts of a worker that has lost its lease.
void balancer_take_back(struct balancer *balancer, int32_t rank);

// These three may move the request's attempts.
void balancer_cancel(struct balancer *balancer, struct work *work, struct attempt *attempt);
// The attempt has drawn tokens that no other had.
void balancer_advance(struct balancer *balancer, struct work *work, const struct attempt *attempt);
// It has drawn the last of them. The request is removed, and its other attempt cancelled.
void balancer_finish(struct balancer *balancer, struct work *work, struct attempt *attempt,
                     double now);

// Whether the worker was about as fast as the slowest of the first `ranks`.
bool balancer_kept_pace(const struct balancer *balancer, int32_t rank, int32_t ranks);
