// Weighs each token as algorithm.average says.
#include "coordinator/rl/minibatch.h"

// What each token of a trajectory of this length weighs in an update of these tokens and samples.
static double token_weight(const struct config *config, int64_t length, int64_t tokens,
                           int64_t samples) {
    const int64_t divisors[] = {[AVERAGE_TOKEN] = tokens,
                                [AVERAGE_SEQUENCE] = samples * length,
                                [AVERAGE_SEQUENCE_SUM] = samples,
                                [AVERAGE_CONSTANT] = samples * config->generation.max_new_tokens};
    return 1 / (double)divisors[config->algorithm.average];
}

static void add_terms(struct minibatch *minibatch, const struct trajectory *trajectory,
                      const struct config *config, int64_t tokens, int64_t samples,
                      int64_t version) {
    int32_t length = trajectory_trained_tokens(trajectory);
    int32_t stale = trajectory_stale_tokens(trajectory, version); // which come first
    float weight = (float)token_weight(config, length, tokens, samples);
    // Without a reward there is no return for the critic to learn.
    float value_weight = trajectory_is_rewarded(trajectory) ? (float)(1 / (double)tokens) : 0;
    for (int32_t t = 0; t < length; t++) {
        ARRAY_PUSH(&minibatch->policy_terms,
                   (struct term){.weight = weight,
                                 .old = trajectory->logprobs.items[t],
                                 .reference = trajectory->reference ? trajectory->reference[t] : 0,
                                 .target = trajectory->advantages[t],
                                 .off_policy = t < stale});
        if (trajectory->values)
            ARRAY_PUSH(&minibatch->value_terms, (struct term){.weight = value_weight,
                                                              .old = trajectory->values[t],
                                                              .target = trajectory->returns[t]});
    }
}

struct minibatch minibatch_make(const struct trajectory *trajectories, size_t count,
                                const struct config *config, int64_t version) {
    struct minibatch minibatch = {0};
    int64_t tokens = 0, samples = 0; // an episode counts once, whatever its branches
    for (size_t i = 0; i < count; i++) {
        if (trajectories[i].in_loss) {
            for (size_t j = 0; j < trajectory_sample_count(&trajectories[i]); j++)
                ARRAY_PUSH(&minibatch.samples, trajectory_sample(&trajectories[i], j));
            samples++;
            tokens += trajectory_trained_tokens(&trajectories[i]);
        }
    }
    for (size_t i = 0; i < count; i++)
        if (trajectories[i].in_loss)
            add_terms(&minibatch, &trajectories[i], config, tokens, samples, version);
    return minibatch;
}

void minibatch_free(struct minibatch *minibatch) {
    ARRAY_FREE(&minibatch->samples);
    ARRAY_FREE(&minibatch->policy_terms);
    ARRAY_FREE(&minibatch->value_terms);
}
