// Attempts at requests.
#include "coordinator/sampler/balancer.h"

#include <string.h>

#include "common/base/number.h"

static const double SLOW_FACTOR = 1.5, EVEN_FACTOR = 1.15, LOOK_SECONDS = 0.02;

enum { ATTEMPT_BITS = 16 }; // a sequence id is its request's id, followed by the attempt's number

void balancer_init(struct balancer *balancer, int32_t ranks) {
    *balancer = (struct balancer){
        .ranks = ranks, .workers = NEW(struct worker_load, ranks), .group_size = 1};
}

void balancer_free(struct balancer *balancer) {
    free(balancer->workers);
    ARRAY_FREE(&balancer->works);
    ARRAY_FREE(&balancer->started);
    ARRAY_FREE(&balancer->cancelled);
}

void balancer_reset(struct balancer *balancer) {
    for (int32_t rank = 0; rank < balancer->ranks; rank++)
        balancer->workers[rank].pace = 0;
    balancer->peak = balancer->works.count;
    if (!balancer->works.count)
        balancer->group_size = 1;
}

void balancer_add(struct balancer *balancer, struct work *work) {
    size_t count = balancer->works.count;
    bool same_group = count && balancer->works.items[count - 1]->group == work->group;
    work->primary.rank = work->backup.rank = NONE;
    ARRAY_PUSH(&balancer->works, work);
    balancer->last_run = same_group ? balancer->last_run + 1 : 1;
    balancer->group_size = larger((int64_t)balancer->group_size, (int64_t)balancer->last_run);
    balancer->peak = larger((int64_t)balancer->peak, (int64_t)count + 1);
}

// The place of the first request whose id is at least this one.
static size_t lower_bound(const struct balancer *balancer, int64_t id) {
    size_t low = 0, high = balancer->works.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (balancer->works.items[middle]->id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct work *balancer_find(const struct balancer *balancer, int64_t id) {
    size_t index = lower_bound(balancer, id);
    struct work *work = index < balancer->works.count ? balancer->works.items[index] : NULL;
    return work && work->id == id ? work : NULL;
}

static bool exists(const struct attempt *attempt) {
    return attempt->rank != NONE;
}

struct attempt *balancer_find_attempt(const struct balancer *balancer, int64_t sequence_id,
                                      struct work **work) {
    *work = balancer_find(balancer, sequence_id >> ATTEMPT_BITS);
    if (!*work)
        return NULL;
    struct attempt *attempt =
        (*work)->primary.sequence_id == sequence_id ? &(*work)->primary : &(*work)->backup;
    return exists(attempt) && attempt->sequence_id == sequence_id ? attempt : NULL;
}

static void start_attempt(struct balancer *balancer, struct work *work, int32_t rank, double now) {
    struct attempt *attempt = exists(&work->primary) ? &work->backup : &work->primary;
    *attempt = (struct attempt){
        .rank = rank, .sequence_id = work->id << ATTEMPT_BITS | work->attempts++, .since = now};
    balancer->workers[rank].attempts++;
    ARRAY_PUSH(&balancer->started, attempt->sequence_id);
}

// A backup takes the place of its primary.
static void end_attempt(struct balancer *balancer, struct work *work, struct attempt *attempt) {
    balancer->workers[attempt->rank].attempts--;
    if (attempt == &work->primary)
        work->primary = work->backup;
    work->backup.rank = NONE;
}

void balancer_cancel(struct balancer *balancer, struct work *work, struct attempt *attempt) {
    if (!exists(attempt))
        return;
    ARRAY_PUSH(&balancer->cancelled, (struct cancellation){attempt->rank, attempt->sequence_id});
    end_attempt(balancer, work, attempt);
    if (!exists(&work->primary))
        balancer->first_unassigned = smaller(balancer->first_unassigned, work->id);
}

void balancer_take_back(struct balancer *balancer, int32_t rank) {
    for (size_t i = 0; balancer->workers[rank].attempts && i < balancer->works.count; i++) {
        struct work *work = balancer->works.items[i];
        if (work->backup.rank == rank)
            end_attempt(balancer, work, &work->backup);
        if (work->primary.rank == rank)
            end_attempt(balancer, work, &work->primary);
        balancer->first_unassigned = 0;
    }
}

void balancer_remove(struct balancer *balancer, struct work *work) {
    balancer_cancel(balancer, work, &work->backup);
    balancer_cancel(balancer, work, &work->primary);
    size_t index = lower_bound(balancer, work->id);
    struct work **works = balancer->works.items;
    memmove(works + index, works + index + 1,
            (--balancer->works.count - index) * sizeof(struct work *));
}

static double pace_of(const struct attempt *attempt, double now) {
    return (now - attempt->since) / (attempt->drawn + 1);
}

void balancer_advance(struct balancer *balancer, struct work *work, const struct attempt *attempt) {
    if (attempt == &work->backup)
        balancer_cancel(balancer, work, &work->primary);
}

void balancer_finish(struct balancer *balancer, struct work *work, struct attempt *attempt,
                     double now) {
    balancer->workers[attempt->rank].pace = pace_of(attempt, now);
    end_attempt(balancer, work, attempt);
    balancer_remove(balancer, work);
}

// Spares take the places of requests as they end. Before any has, they are better left for a worker
// that may yet come.
size_t balancer_quota(const struct balancer *balancer, int32_t rank, int32_t workers,
                      int32_t decode_rows) {
    int64_t group = (int64_t)balancer->group_size;
    int64_t share = round_up(divide_up((int64_t)balancer->peak, workers), group);
    int64_t spares = balancer->workers[rank].pace > 0 ? decode_rows / 4 + group : 0;
    return smaller(share, round_up(decode_rows + spares, group));
}

// Whether a worker of this pace should back the request up, in place of any other that does.
static bool is_slow(const struct work *work, double pace, double now) {
    double slow = SLOW_FACTOR * pace;
    bool open = !exists(&work->backup) || (pace > 0 && pace_of(&work->backup, now) >= slow);
    return open && exists(&work->primary) && pace_of(&work->primary, now) >= slow;
}

// Backs up the worker that has the most slow requests, from the last of them, which it may not have
// begun. A newcomer's pace is unknown, so all seem slow to it, and it takes only half.
static void start_backups(struct balancer *balancer, int32_t rank, size_t quota, double now) {
    double pace = balancer->workers[rank].pace;
    size_t *slow = NEW(size_t, balancer->ranks);
    int32_t straggler = rank;
    for (size_t i = 0; i < balancer->works.count; i++) {
        const struct work *work = balancer->works.items[i];
        if (is_slow(work, pace, now) && ++slow[work->primary.rank] > slow[straggler])
            straggler = work->primary.rank;
    }
    size_t count = slow[straggler], half = count / 2 / balancer->group_size * balancer->group_size;
    size_t wanted = smaller((int64_t)quota, (int64_t)(pace > 0 ? count : half));
    free(slow);

    for (size_t i = 0, seen = 0; wanted && seen < count; i++) {
        struct work *work = balancer->works.items[i];
        if (work->primary.rank != straggler || !is_slow(work, pace, now))
            continue;
        if (++seen + wanted <= count)
            continue;
        balancer_cancel(balancer, work, &work->backup);
        start_attempt(balancer, work, rank, now);
    }
}

// The end of the group that starts at `first`.
static size_t group_end(const struct balancer *balancer, size_t first) {
    size_t end = first + 1;
    while (end < balancer->works.count && end < first + balancer->group_size &&
           balancer->works.items[end]->group == balancer->works.items[first]->group)
        end++;
    return end;
}

static bool has_room(const struct balancer *balancer, const size_t *quotas, int32_t rank,
                     size_t requests) {
    return balancer->workers[rank].attempts + requests <= quotas[rank];
}

// For a group that starts with `work`. It is NONE if no rank has room.
static int32_t choose_rank(const struct balancer *balancer, const size_t *quotas,
                           const struct work *work, size_t requests) {
    if (work->preferred_rank != NONE && has_room(balancer, quotas, work->preferred_rank, requests))
        return work->preferred_rank;
    for (int32_t rank = 0; rank < balancer->ranks; rank++)
        if (has_room(balancer, quotas, rank, requests))
            return rank;
    return NONE;
}

void balancer_assign(struct balancer *balancer, const size_t *quotas, double now) {
    struct work **works = balancer->works.items;
    for (size_t next = lower_bound(balancer, balancer->first_unassigned);
         next < balancer->works.count;) {
        size_t end = group_end(balancer, next);
        int32_t rank = choose_rank(balancer, quotas, works[next], end - next);
        if (rank == NONE)
            break;
        for (; next < end; next++)
            if (!exists(&works[next]->primary))
                start_attempt(balancer, works[next], rank, now);
        balancer->first_unassigned = works[end - 1]->id + 1;
    }
    for (int32_t rank = 0; rank < balancer->ranks; rank++) {
        struct worker_load *worker = &balancer->workers[rank];
        if (quotas[rank] && !worker->attempts && now - worker->looked >= LOOK_SECONDS) {
            worker->looked = now;
            start_backups(balancer, rank, quotas[rank], now);
        }
    }
}

bool balancer_kept_pace(const struct balancer *balancer, int32_t rank, int32_t ranks) {
    double pace = balancer->workers[rank].pace;
    for (int32_t other = 0; pace > 0 && other < ranks; other++)
        if (pace <= EVEN_FACTOR * balancer->workers[other].pace)
            return true;
    return false;
}
