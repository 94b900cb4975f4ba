// Chooses where everything goes, and how large each pass may be, so that the job's worst case fits
// in memory that is allocated before it starts, and a step is as short as it can be. A pure
// function of its request.
#pragma once

#include "common/job/job.h"

// Evaluations get the room that they need, and any that is spare. Their speed decides nothing.
struct evaluation_demand {
    int32_t max_positions;
    int64_t scored_tokens; // the most rows that must go through one forward pass together
    int64_t sequences;
    int32_t group, prompt_tokens, new_tokens; // all 0 if they generate nothing
};

// The worst case of a step, for one rank.
struct demand {
    int32_t max_positions; // of any sequence
    bool passes;           // `traind` has work
    int64_t unit_tokens;   // the most rows that must go through one pass together
    int64_t update_tokens; // in one update: a larger micro-batch would go unused

    int64_t sequences;                 // generated at once
    int32_t group;                     // of them that share a prompt
    int32_t prompt_tokens, new_tokens; // in each
    bool conversations;                // a prompt may extend an earlier sample

    int32_t minibatches, updates; // in a step, which sets its time and its traffic
    int32_t staleness;            // a step finishes one in 1 + staleness of the `sequences`

    bool serves; // requests divide `max_positions` between prompt and reply as they like
    struct evaluation_demand evaluation;
};

// Those that one `gend` is given, or one group of them.
static inline int64_t demand_sequences(const struct demand *demand, const struct job *job) {
    return demand->sequences * job_tensor_parallel(job);
}

// What an evaluation generates, as if it were a step. It may have no sequences.
struct demand demand_of_evaluation(const struct demand *demand);

enum { PLAN_FREE = -1 }; // a choice that the user has left to the planner

struct plan_request {
    struct demand demand;
    int32_t stage, offload_optimizer, offload_parameters, recompute;
    int32_t tensor_parallel; // 0 stands for 1
    int64_t micro_batch_tokens;
    int64_t logit_rows;   // of a stored plan; 0 leaves them to the planner
    int64_t device_bytes; // for each rank; on the CPU the host is the device
    int64_t host_bytes;   // for each rank
    int64_t steps;        // of training, only to be shown; 0 for none
};

// Fills in job->plan and every store's placements. If nothing fits, the error says by how much, and
// what would.
bool plan_job(struct job *job, const struct plan_request *request, struct error *error);

// What each rank takes.
int64_t plan_device_bytes(const struct job *job);
int64_t plan_host_bytes(const struct job *job);
