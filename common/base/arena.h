// Carves buffers out of one range of memory. An arena that starts at address 0 only measures, so
// the planner sizes a workspace with the very code that later lays it out.
#pragma once

#include "common/base/number.h"

enum { ARENA_ALIGNMENT = 256 };

struct arena {
    uintptr_t start;
    int64_t used_bytes; // may be set back, to lay buffers over ones that are never live with them
    int64_t peak_bytes;
};

static inline void *arena_take(struct arena *arena, int64_t bytes) {
    uintptr_t address = arena->start + arena->used_bytes;
    arena->used_bytes += round_up(bytes, ARENA_ALIGNMENT);
    arena->peak_bytes = larger(arena->peak_bytes, arena->used_bytes);
    return (void *)address; // NOLINT(performance-no-int-to-ptr)
}

#define ARENA_TAKE(arena, type, count) \
    ((type *)arena_take((arena), (int64_t)sizeof(type) * (count)))
