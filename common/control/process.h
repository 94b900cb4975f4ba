// The processes of a job, and how they are named.
#pragma once

#include <stdint.h>

enum role { ROLE_COORDINATOR, ROLE_SHARDD, ROLE_GEND, ROLE_TRAIND, ROLE_COUNT };
enum { WORKER_ROLES = ROLE_COUNT - 1 };

struct process_id {
    int32_t role, rank;
    int32_t incarnation; // how many processes have had this role and rank before
};

struct process_name {
    char text[32]; // "gend.0"
};

const char *role_name(enum role role);
struct process_name process_name(enum role role, int32_t rank);

// Numbers the workers of a job from 0, rank by rank.
static inline int32_t worker_number(enum role role, int32_t rank) {
    return rank * WORKER_ROLES + (int32_t)role - ROLE_SHARDD;
}

static inline struct process_id worker_numbered(int32_t number) {
    return (struct process_id){ROLE_SHARDD + number % WORKER_ROLES, number / WORKER_ROLES, 0};
}
