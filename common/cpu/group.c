// Collectives between the processes of one host.
//
// They go in rounds: each rank fills its slot of shared memory, all meet at a barrier, and each
// reads the others' slots. Rounds take two sets of slots in turn, so that one barrier is enough: no
// rank can return to a set before all have come to the barrier after the one that they read it at.
#include <fcntl.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/base/number.h"
#include "common/cpu/host.h"
#include "common/cpu/state.h"

enum { SLOT_BYTES = 1 << 20, ON_WAIT_NANOSECONDS = 100000000 };

// The memory has no name that a kill could leave behind: it is opened as the maker's descriptor.
struct address {
    pid_t process;
    int descriptor;
    ino_t inode; // tells it from whatever has those two numbers once the maker is gone
};

struct meeting {
    _Atomic uint64_t arrivals;                // at all barriers so far
    sem_t released[MAX_CPU_RANKS];            // posted by the last to arrive
    _Alignas(64) char slots[][2][SLOT_BYTES]; // [rank][round % 2], written by that rank
};

struct group {
    int made; // the descriptor behind the id that this process made, or -1
    struct meeting *meeting;
    int rank, ranks;
    uint64_t round;
};

static int64_t meeting_bytes(int ranks) {
    return (int64_t)sizeof(struct meeting) + (int64_t)ranks * 2 * SLOT_BYTES;
}

static struct meeting *map_meeting(int descriptor, int ranks, struct error *error) {
    void *meeting =
        mmap(NULL, meeting_bytes(ranks), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (meeting != MAP_FAILED)
        return meeting;
    error_system(error, "cannot map the memory that the ranks share");
    return NULL;
}

static struct group *group_of(struct backend *backend) {
    struct cpu *cpu = cpu_of(backend);
    if (!cpu->group)
        cpu->group = memory_copy(&(struct group){.made = -1, .ranks = 1}, sizeof(struct group));
    return cpu->group;
}

void cpu_group_free(struct group *group) {
    if (group && group->made >= 0)
        close(group->made);
    if (group && group->meeting)
        munmap(group->meeting, meeting_bytes(group->ranks));
    free(group);
}

// Waits for ever: a rank that has died is for its supervisor to notice.
static void barrier(struct backend *backend) {
    const struct backend_options *options = &cpu_of(backend)->options;
    struct group *group = group_of(backend);
    if (++group->meeting->arrivals % group->ranks == 0)
        for (int rank = 0; rank < group->ranks; rank++)
            sem_post(&group->meeting->released[rank]);
    for (;;) {
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_nsec += ON_WAIT_NANOSECONDS;
        until.tv_sec += until.tv_nsec / 1000000000;
        until.tv_nsec %= 1000000000;
        if (sem_clockwait(&group->meeting->released[group->rank], CLOCK_MONOTONIC, &until) == 0)
            return;
        if (options->on_wait)
            options->on_wait(options->context);
    }
}

static bool group_make_id(struct backend *backend, struct group_id *id, struct error *error) {
    struct group *group = group_of(backend);
    if (group->made >= 0)
        close(group->made);
    group->made = host_shared_create(meeting_bytes(0), error);
    struct meeting *meeting = group->made < 0 ? NULL : map_meeting(group->made, 0, error);
    if (!meeting)
        return false;
    for (int rank = 0; rank < MAX_CPU_RANKS; rank++)
        sem_init(&meeting->released[rank], true, 0);
    munmap(meeting, meeting_bytes(0));

    struct stat status;
    INVARIANT(fstat(group->made, &status) == 0);
    struct address address = {getpid(), group->made, status.st_ino};
    *id = (struct group_id){0};
    memcpy(id->bytes, &address, sizeof address);
    return true;
}

static int open_meeting(const struct group_id *id, struct error *error) {
    struct address address;
    memcpy(&address, id->bytes, sizeof address);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)address.process, address.descriptor);
    struct stat status;
    bool found = stat(path, &status) == 0 && status.st_ino == address.inode;
    int descriptor = found ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (descriptor < 0) {
        error_set(error, "cannot join the other ranks: their group's first process, %d, is gone",
                  (int)address.process);
        error_hint(error, "CPU ranks must run on one host, as one user, with /proc mounted");
    }
    return descriptor;
}

static bool group_join(struct backend *backend, const struct group_id *id, int rank, int ranks,
                       struct error *error) {
    struct group *group = group_of(backend);
    INVARIANT(!group->meeting && rank >= 0 && rank < ranks);
    if (ranks > MAX_CPU_RANKS)
        return error_set(error, "a job on the CPU has at most %d ranks, not %d", MAX_CPU_RANKS,
                         ranks);
    if (ranks == 1)
        return true;
    int descriptor = open_meeting(id, error);
    if (descriptor < 0)
        return false;
    if (host_shared_extend(descriptor, meeting_bytes(rank), 2 * SLOT_BYTES, error))
        group->meeting = map_meeting(descriptor, ranks, error);
    close(descriptor);
    if (!group->meeting)
        return false;
    group->rank = rank;
    group->ranks = ranks;
    barrier(backend);
    return true;
}

static void *slot(const struct group *group, int rank) {
    return group->meeting->slots[rank][group->round % 2];
}

static void all_gather(struct backend *backend, enum lane lane, void *whole, const void *share,
                       int64_t share_bytes) {
    (void)lane;
    struct group *group = group_of(backend);
    char *own = (char *)whole + group->rank * share_bytes;
    if (own != share)
        memcpy(own, share, share_bytes);
    if (group->ranks == 1)
        return;
    for (int64_t done = 0; done < share_bytes; done += SLOT_BYTES, group->round++) {
        int64_t bytes = smaller(SLOT_BYTES, share_bytes - done);
        memcpy(slot(group, group->rank), own + done, bytes);
        barrier(backend);
        for (int rank = 0; rank < group->ranks; rank++)
            if (rank != group->rank)
                memcpy((char *)whole + rank * share_bytes + done, slot(group, rank), bytes);
    }
}

// In a round, a rank's slot holds one piece of every share.
static void reduce_scatter(struct backend *backend, float *whole, int64_t share_count) {
    struct group *group = group_of(backend);
    if (group->ranks == 1)
        return;
    int64_t piece = SLOT_BYTES / (int64_t)sizeof(float) / group->ranks;
    for (int64_t done = 0; done < share_count; done += piece, group->round++) {
        int64_t count = smaller(piece, share_count - done);
        for (int rank = 0; rank < group->ranks; rank++)
            memcpy((float *)slot(group, group->rank) + rank * piece,
                   whole + rank * share_count + done, count * sizeof(float));
        barrier(backend);
        float *sum = whole + group->rank * share_count + done;
        for (int rank = 0; rank < group->ranks; rank++) {
            const float *term = (float *)slot(group, rank) + group->rank * piece;
            for (int64_t i = 0; i < count; i++)
                sum[i] = rank == 0 ? term[i] : sum[i] + term[i];
        }
    }
}

void cpu_install_group(struct backend *backend) {
    backend->group_make_id = group_make_id;
    backend->group_join = group_join;
    backend->all_gather = all_gather;
    backend->reduce_scatter = reduce_scatter;
}
