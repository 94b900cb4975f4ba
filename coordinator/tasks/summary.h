// Figures about batch, for a line of metrics or of an evaluation.
#pragma once

#include "coordinator/rl/moments.h"
#include "coordinator/rl/trajectory.h"
#include "coordinator/tasks/run.h"

struct mean {
    double sum, count;
};

// A number that a reward gives beside its value.
struct extra {
    char *name;
    struct mean mean;
};

struct summary {
    const struct setup *setup;
    int64_t samples, tokens, unrewarded;
    struct mean completion_tokens, truncated, repeated, flat;
    int64_t failed_episodes; // which no other figure counts, but for those of groups
    struct mean turns, tool_calls, tool_errors, branches;
    struct mean teacher_kl; // over tokens
    struct moments reward;
    struct moments *rewards; // for each reward
    struct mean *passes;     // for each of eval.pass_at
    ARRAY(struct extra) extras;
};

struct summary summary_new(const struct setup *setup);
void summary_add(struct summary *summary, const struct trajectories *batch);
// Apart from the rest, since the teacher never sees the groups that a step drops.
void summary_add_teacher(struct summary *summary, const struct trajectories *batch);
void summary_report(const struct summary *summary, json_t *line);
void summary_report_passes(const struct summary *summary, json_t *line);
void summary_free(struct summary *summary);

static inline void mean_add(struct mean *mean, double sum, double count) {
    mean->sum += sum;
    mean->count += count;
}

// 0 when there is nothing to take the mean of.
static inline double mean_of(struct mean mean) {
    return mean.count ? mean.sum / mean.count : 0;
}
