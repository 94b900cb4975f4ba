// The bodies of the messages between the coordinator and its workers.
#pragma once

#include "common/base/number.h"
#include "common/job/job.h"
#include "common/model/end_tokens.h"

// Padding would carry whatever its memory last held into a message, so none of these has any.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

// Where on its host a worker computes.
struct device_binding {
    int32_t device;
    bool32 shared_device, networked; // see backend_options
};

// A cycle is one lending of a rank's memory, to its `gend` or to its `traind`.
enum purpose { PURPOSE_GENERATE, PURPOSE_TRAIN };

typedef uint32_t model_set; // bit m stands for the job's model m

static inline model_set model_bit(int32_t model) {
    return model == NONE ? 0 : (model_set)1 << model;
}

struct cycle {
    enum purpose purpose;
    model_set models;
    int64_t versions[MAX_MODELS];
};

// The fields of `struct adamw` that the coordinator decides.
struct update {
    float gradient_scale, learning_rate, beta1, beta2, epsilon, weight_decay;
    float correction1, correction2;
    float average_decay;
};

// How a cycle ends: the models in `commit` take their updates, and go up a version.
struct close_request {
    model_set commit;
    struct update updates[MAX_MODELS];
};

enum export_form {
    EXPORT_MODEL,   // with any adapters merged
    EXPORT_AVERAGE, // the same, from the EMA
    EXPORT_ADAPTERS
};

struct export_request {
    int32_t model;
    enum export_form form;
    char folder[PATH_MAX];
    char base_model[PATH_MAX]; // as the user named it
};

struct save_request {
    int64_t step;
    char folder[PATH_MAX];
    uint64_t manifest_digest;
};

// See common/job/pieces.h.
struct piece_label {
    int64_t version, number;
    uint64_t digest;
    int64_t slot; // in a ring of pieces, if there is one
};

// Generation: continue these tokens, whether they are a prompt or a sample that was begun
// elsewhere.
struct sequence_request {
    int64_t id;
    struct sampling sampling;
    struct end_tokens stop_tokens;
    int32_t token_count;
    int32_t limit; // on the tokens in all; more than token_count
    int32_t zero;
};

// What a sequence has gained since it was last reported.
struct sequence_progress {
    int64_t id;
    int32_t position; // of the first new token
    int32_t draw_count;
    int32_t cached_tokens; // that were in the cache when the sequence last started to run
    bool32 finished;
};

// Passes. Each output is one number that the model gives at one row: the log-prob of a target
// token, or the scalar head's value.
enum loss_kind {
    LOSS_NONE, // the outputs themselves are wanted
    LOSS_CROSS_ENTROPY,
    LOSS_REWARD_PAIR, // sequences come in pairs, chosen then rejected
    LOSS_DPO_PAIR,
    LOSS_IPO_PAIR,
    LOSS_APO_ZERO_PAIR,
    LOSS_POLICY, // PPO's clipped surrogate
    LOSS_CISPO,
    LOSS_DPPO,
    LOSS_VALUE,
    LOSS_KINDS
};

static inline bool loss_is_pairwise(enum loss_kind kind) {
    return kind >= LOSS_REWARD_PAIR && kind <= LOSS_APO_ZERO_PAIR;
}

static inline bool loss_is_policy(enum loss_kind kind) {
    return kind >= LOSS_POLICY && kind <= LOSS_DPPO;
}

struct loss {
    enum loss_kind kind;
    float inverse_temperature;
    float scale; // of the gradient alone: fp16's loss scale
    float beta, label_smoothing;
    float sft_weight; // of each chosen token's cross-entropy, in the loss of the whole update
    bool32 sequence_ratio;
    float clip_low, clip_high, dual_clip, kl_coef, entropy_coef;
    float value_clip;
};

// What the loss knows of an output, apart from the output itself.
struct term {
    float weight;      // in the loss of the whole update; a pair's is that of its first term
    float old;         // the sampler's log-prob, or the critic's value before training
    float reference;   // the reference model's log-prob
    float target;      // the advantage, or the return
    bool32 off_policy; // an earlier version sampled it
};

struct pass_request {
    int32_t model;
    struct loss loss;
    bool32 backward;
    bool32 first, last; // of the backward passes that add up to the model's gradient
};

// Sums over a pass's outputs or pairs. Only `loss` is weighted.
struct loss_totals {
    double loss;
    double entropy, clipped;
    double correct, margin, chosen, rejected; // of pairs; the last two are the sides' outputs
    double
        gap; // not a sum: the largest |log-prob - old| of the on-policy outputs, or NaN if any is
};

static inline void loss_totals_add(struct loss_totals *sum, const struct loss_totals *part) {
    sum->loss += part->loss;
    sum->entropy += part->entropy;
    sum->clipped += part->clipped;
    sum->correct += part->correct;
    sum->margin += part->margin;
    sum->chosen += part->chosen;
    sum->rejected += part->rejected;
    sum->gap = larger_or_nan(sum->gap, part->gap);
}

struct pass_result {
    struct loss_totals totals;
    double sum_of_squares; // after the last pass: of this rank's share of the summed gradient
};

#pragma GCC diagnostic pop
