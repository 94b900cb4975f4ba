// Figures about episodes, for a line of metrics or of an evaluation.
#pragma once

#include "coordinator/loop/episode.h"
#include "coordinator/loop/moments.h"
#include "coordinator/loop/run.h"

struct mean {
    double sum, count;
};

// Welford's running mean, and sum of squared distances from it.
struct extra {
    char *name;
    struct mean mean;
};

struct summary {
    const struct setup *setup;
    int64_t episodes, tokens, unrewarded;
    struct mean completion_tokens, truncated, repeated, flat;
    struct moments reward;
    struct moments *rewards; // for each reward
    struct mean *passes;     // for each of eval.pass_at
    ARRAY(struct extra) extras;
};

struct summary summary_new(const struct setup *setup);
void summary_add(struct summary *summary, const struct episodes *episodes);
void summary_report(const struct summary *summary, json_t *line);
void summary_report_passes(const struct summary *summary, json_t *line);
void summary_free(struct summary *summary);

// 0 when there is nothing to take the mean of.
static inline double mean_of(struct mean mean) {
    return mean.count ? mean.sum / mean.count : 0;
}
