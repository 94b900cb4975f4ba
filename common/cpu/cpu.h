// The CPU back end. Its operations run to their end before they return, so it has nothing to queue.
#pragma once

#include "common/backend/backend.h"

extern const struct backend_provider baton_cpu;

// The kernels are compiled once for each of these instruction sets.
enum cpu_level { CPU_BASELINE, CPU_AVX2, CPU_AVX512, CPU_LEVELS };

enum cpu_level cpu_best_level(void); // this host runs it, and all below it

// As `baton_cpu.open`, which picks the best level, or the baseline when `options->portable` is set.
struct backend *cpu_open_level(const struct backend_options *options, enum cpu_level level,
                               struct error *error);
