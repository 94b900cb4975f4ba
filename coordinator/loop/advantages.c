// The advantage estimators. Each of ADVANTAGES in config.h has a row in `estimators`.
#include "coordinator/loop/advantages.h"

#include <math.h>

#include "coordinator/loop/moments.h"

// One prompt's episodes. Each arrives with its tokens' rewards in `advantages`, to be replaced.
struct group {
    const struct config_algorithm *algorithm;
    struct episode *episodes;
    size_t count;
};

// Mean and unbiased variance, by Welford's method.
static double moments_variance(struct moments moments) {
    return moments.count > 1 ? moments.squares / (moments.count - 1) : 0;
}

static bool is_rewarded(const struct episode *episode) {
    return !isnan(episode->reward);
}

static double shaped_reward(const struct episode *episode, const struct config *config) {
    const struct config_algorithm *algorithm = &config->algorithm;
    double reward = episode->reward, buffer = (double)algorithm->overlong_tokens;
    if (buffer > 0)
        reward +=
            fmin(0, ((double)config->generation.max_new_tokens - buffer - episode_length(episode)) /
                        buffer);
    if (algorithm->reward_clip > 0)
        reward = fmin(fmax(reward, -algorithm->reward_clip), algorithm->reward_clip);
    return reward;
}

static void reward_tokens(struct episode *episode, const struct config *config, double kl_coef) {
    int32_t length = episode_length(episode);
    bool penalised = episode->reference && config->algorithm.kl_in == KL_IN_REWARD;
    for (int32_t t = 0; t < length; t++) {
        double reward = t == length - 1 ? shaped_reward(episode, config) : 0;
        if (penalised)
            reward -= kl_coef * ((double)episode->logprobs.items[t] - episode->reference[t]);
        episode->advantages[t] = (float)reward;
    }
}

static double total_reward(const struct episode *episode) {
    double total = 0;
    for (int32_t t = 0; t < episode_length(episode); t++)
        total += episode->advantages[t];
    return total;
}

// Gives every token (total - the group's mean) * scale(the group's moments).
static void against_group(struct group group, double (*scale)(struct moments)) {
    struct moments moments = {0};
    for (size_t i = 0; i < group.count; i++)
        if (is_rewarded(&group.episodes[i]))
            moments_add(&moments, total_reward(&group.episodes[i]));
    for (struct episode *episode = group.episodes; episode < group.episodes + group.count;
         episode++) {
        double advantage = (total_reward(episode) - moments.mean) * scale(moments);
        for (int32_t t = 0; is_rewarded(episode) && t < episode_length(episode); t++)
            episode->advantages[t] = (float)advantage;
    }
}

static double by_deviation(struct moments moments) {
    return 1 / (sqrt(moments_variance(moments)) + 1e-4);
}

static double by_one(struct moments moments) {
    (void)moments;
    return 1;
}

// R - the mean of the others = (R - the mean of all) * n / (n - 1)
static double by_others(struct moments moments) {
    return moments.count > 1 ? moments.count / (moments.count - 1) : 0;
}

static void standardised(struct group group) {
    against_group(group, by_deviation);
}

static void centred(struct group group) {
    against_group(group, by_one);
}

static void leave_one_out(struct group group) {
    against_group(group, by_others);
}

// GAE. With no critic the values are 0 and lambda is 1, which leaves the discounted return.
static void discounted(struct group group) {
    for (struct episode *episode = group.episodes; episode < group.episodes + group.count;
         episode++) {
        double gamma = group.algorithm->gamma,
               lambda = episode->values ? group.algorithm->lambda : 1;
        double advantage = 0, next_value = 0;
        if (episode->values)
            episode->returns = NEW(float, episode_length(episode));
        for (int32_t t = episode_length(episode) - 1; is_rewarded(episode) && t >= 0; t--) {
            double value = episode->values ? episode->values[t] : 0;
            advantage =
                episode->advantages[t] + gamma * next_value - value + gamma * lambda * advantage;
            episode->advantages[t] = (float)advantage;
            if (episode->returns)
                episode->returns[t] = (float)(advantage + value);
            next_value = value;
        }
    }
}

static const struct {
    void (*estimate)(struct group);
    bool whitened; // if algorithm.whiten allows
} estimators[] = {
    [ADVANTAGE_GAE] = {discounted, true},
    [ADVANTAGE_RETURN] = {discounted, true},
    [ADVANTAGE_GROUP] = {standardised, false},
    [ADVANTAGE_GROUP_MEAN] = {centred, false},
    [ADVANTAGE_LEAVE_ONE_OUT] = {leave_one_out, false},
};

static void whiten(struct episodes *episodes) {
    struct episode *first = episodes->items, *end = first + episodes->count;
    struct moments moments = {0};
    for (struct episode *episode = first; episode < end; episode++)
        for (int32_t t = 0; episode->trained && t < episode_length(episode); t++)
            moments_add(&moments, episode->advantages[t]);
    double scale = 1 / sqrt(moments_variance(moments) + 1e-8);
    for (struct episode *episode = first; episode < end; episode++)
        for (int32_t t = 0; episode->trained && t < episode_length(episode); t++)
            episode->advantages[t] = (float)((episode->advantages[t] - moments.mean) * scale);
}

void advantages_compute(struct episodes *episodes, const struct config *config, double kl_coef) {
    const struct config_algorithm *algorithm = &config->algorithm;
    for (size_t i = 0; i < episodes->count; i++) {
        struct episode *episode = &episodes->items[i];
        episode->trained = is_rewarded(episode) && (episode->stopped || !algorithm->mask_truncated);
        episode->advantages = NEW(float, episode_length(episode));
        if (is_rewarded(episode))
            reward_tokens(episode, config, kl_coef);
    }
    for (size_t first = 0; first < episodes->count; first += episodes->group)
        estimators[algorithm->advantage].estimate(
            (struct group){algorithm, episodes->items + first, episodes->group});
    if (estimators[algorithm->advantage].whitened && algorithm->whiten)
        whiten(episodes);
}

bool advantages_group_is_flat(const struct episodes *episodes, size_t first,
                              const struct config *config) {
    struct moments moments = {0};
    for (size_t i = first; i < first + episodes->group; i++)
        if (is_rewarded(&episodes->items[i]))
            moments_add(&moments, shaped_reward(&episodes->items[i], config));
    return moments.squares == 0;
}

double advantages_token_weight(const struct config *config, const struct episode *episode,
                               int64_t tokens, int64_t samples) {
    const int64_t divisors[] = {[AVERAGE_TOKEN] = tokens,
                                [AVERAGE_SEQUENCE] = samples * episode_length(episode),
                                [AVERAGE_SEQUENCE_SUM] = samples,
                                [AVERAGE_CONSTANT] = samples * config->generation.max_new_tokens};
    return 1 / (double)divisors[config->algorithm.average];
}
