// Time, in seconds.
#pragma once

#include <time.h>

static inline double clock_read(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

// For durations and deadlines.
static inline double clock_now(void) {
    return clock_read(CLOCK_MONOTONIC);
}

// Since 1970, for people.
static inline double clock_wall(void) {
    return clock_read(CLOCK_REALTIME);
}
