// What the kernels share. This folder is compiled once for each instruction set, which LEVEL names.
#pragma once

#include "common/base/number.h"
#include "common/cpu/kernels/simd.h"
#include "common/cpu/state.h"

// Gives each level its own copy of an external name.
#define AT_LEVEL(name) JOIN_EXPANDED(name, LEVEL)
#define JOIN_EXPANDED(name, level) JOIN(name, level)
#define JOIN(name, level) name##_##level

void AT_LEVEL(install_add)(struct backend *backend);
void AT_LEVEL(install_rows)(struct backend *backend);
void AT_LEVEL(install_norm)(struct backend *backend);
void AT_LEVEL(install_activation)(struct backend *backend);
void AT_LEVEL(install_linear)(struct backend *backend);
void AT_LEVEL(install_nf4)(struct backend *backend);
void AT_LEVEL(install_attention)(struct backend *backend);
void AT_LEVEL(install_routing)(struct backend *backend);
void AT_LEVEL(install_grouped)(struct backend *backend);
void AT_LEVEL(install_delta)(struct backend *backend);
void AT_LEVEL(install_delta_backward)(struct backend *backend);
void AT_LEVEL(install_tokens)(struct backend *backend);
void AT_LEVEL(install_flat)(struct backend *backend);

enum {
    TASK_ELEMENTS = 1 << 14, // of light work, which make a task worth handing to a thread
    TASK_COLUMNS = 128       // of a sum down the rows
};

// Runs `function` on ranges of the rows.
static inline void for_rows(struct backend *backend, task_function *function, const void *arguments,
                            int64_t rows, int64_t width) {
    pool_run(cpu_of(backend)->pool, function, arguments, rows,
             divide_up(TASK_ELEMENTS, larger(width, 1)));
}
