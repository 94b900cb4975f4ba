// The processes of a job, and how they are named.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum role { ROLE_COORDINATOR, ROLE_SHARDD, ROLE_GEND, ROLE_TRAIND, ROLE_COUNT };
enum { WORKER_ROLES = ROLE_COUNT - 1, ROLE_REMOTE = ROLE_COUNT };

struct process_id {
    int32_t role, rank;
    int32_t incarnation; // how many processes have had this role and rank before
};

struct process_name {
    char text[32]; // "gend.0"
};

enum { HOST_BYTES = 72 };

struct host_name {
    char text[HOST_BYTES];
};

struct host_name host_name(void); // of this one

const char *role_name(enum role role);
struct process_name process_name(enum role role, int32_t rank);

// Whether it can be a worker of one of the first `ranks`.
static inline bool worker_is_among(struct process_id id, int32_t ranks) {
    return id.role >= ROLE_SHARDD && id.role < ROLE_COUNT && id.rank >= 0 && id.rank < ranks;
}

// Numbers the workers from 0, rank by rank. Replicas count as ranks after the job's own.
static inline int32_t worker_number(enum role role, int32_t rank) {
    return rank * WORKER_ROLES + (int32_t)role - ROLE_SHARDD;
}

static inline struct process_id worker_numbered(int32_t number) {
    return (struct process_id){ROLE_SHARDD + number % WORKER_ROLES, number / WORKER_ROLES, 0};
}
