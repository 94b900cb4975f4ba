// What the parts of the CPU back end share.
#pragma once

#include "common/backend/backend.h"
#include "common/base/memory.h"
#include "common/cpu/pool.h"

struct cpu {
    struct backend backend; // first, so that a pointer to it points to the whole
    struct backend_options options;
    struct pool *pool;
    struct group *group; // NULL until an id is made or joined
};

static inline struct cpu *cpu_of(struct backend *backend) {
    return (struct cpu *)backend;
}

// Each of these fills in its own entries of the table.
void cpu_install_regions(struct backend *backend);
void cpu_install_group(struct backend *backend);
void cpu_install_baseline(struct backend *backend);
void cpu_install_avx2(struct backend *backend);
void cpu_install_avx512(struct backend *backend);

void cpu_group_free(struct group *group);
