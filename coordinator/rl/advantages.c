// The advantage estimators. Each of ADVANTAGES in config.h has a row in `estimators`.
#include "coordinator/rl/advantages.h"

#include <math.h>

#include "coordinator/rewards/rewards.h"
#include "coordinator/rl/moments.h"

// One prompt's trajectories. Each arrives with its tokens' rewards in `advantages`, to be replaced.
struct group {
    const struct config *config;
    struct trajectory *items;
    size_t count;
};

static double clipped(double reward, const struct config_algorithm *algorithm) {
    double limit = algorithm->reward_clip;
    return limit > 0 ? fmin(fmax(reward, -limit), limit) : reward;
}

static double overlong_penalty(const struct trajectory *trajectory, const struct config *config) {
    double buffer = (double)config->algorithm.overlong_tokens;
    double room = (double)config->generation.max_new_tokens - buffer;
    return buffer > 0 ? fmin(0, (room - trajectory_completion(trajectory).count) / buffer) : 0;
}

static double final_reward(const struct trajectory *trajectory, const struct config *config) {
    return clipped(trajectory->reward + overlong_penalty(trajectory, config), &config->algorithm);
}

static void reward_tokens(struct trajectory *trajectory, const struct config *config,
                          double kl_coef) {
    int32_t length = trajectory_trained_tokens(trajectory);
    bool penalised = trajectory->reference && config->algorithm.kl_in == KL_IN_REWARD;
    double last = final_reward(trajectory, config);
    for (int32_t t = 0; t < length; t++) {
        double reward = t == length - 1 ? last : 0;
        if (penalised)
            reward -= kl_coef * ((double)trajectory->logprobs.items[t] - trajectory->reference[t]);
        trajectory->advantages[t] = (float)reward;
    }
}

static double total_reward(const struct trajectory *trajectory) {
    int32_t length = trajectory_trained_tokens(trajectory);
    double total = 0;
    for (int32_t t = 0; t < length; t++)
        total += trajectory->advantages[t];
    return total;
}

// Gives every token (total - the group's mean) * scale(the group's moments).
static void against_group(struct group group, double (*scale)(struct moments)) {
    struct moments moments = {0};
    for (size_t i = 0; i < group.count; i++)
        if (trajectory_is_rewarded(&group.items[i]))
            moments_add(&moments, total_reward(&group.items[i]));
    for (size_t i = 0; i < group.count; i++) {
        struct trajectory *trajectory = &group.items[i];
        if (!trajectory_is_rewarded(trajectory))
            continue;
        double advantage = (total_reward(trajectory) - moments.mean) * scale(moments);
        int32_t length = trajectory_trained_tokens(trajectory);
        for (int32_t t = 0; t < length; t++)
            trajectory->advantages[t] = (float)advantage;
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

// GAE over trained tokens [start, end), from each to the next. `unpaid` is added to the last one's
// reward. With no critic the values are 0 and lambda is 1, which leaves the discounted return.
static void discount_tokens(struct trajectory *trajectory, int32_t start, int32_t end,
                            double unpaid, const struct config_algorithm *algorithm) {
    double gamma = algorithm->gamma, lambda = trajectory->values ? algorithm->lambda : 1;
    double advantage = 0, next_value = 0;
    for (int32_t t = end - 1; t >= start; t--) {
        double value = trajectory->values ? trajectory->values[t] : 0;
        double reward = trajectory->advantages[t] + (t == end - 1 ? unpaid : 0);
        advantage = reward + gamma * next_value - value + gamma * lambda * advantage;
        trajectory->advantages[t] = (float)advantage;
        if (trajectory->returns)
            trajectory->returns[t] = (float)(advantage + value);
        next_value = value;
    }
}

// Branches have no order in time, so each ends with the episode's reward. The last has it already.
static void discounted(struct group group) {
    for (size_t i = 0; i < group.count; i++) {
        struct trajectory *trajectory = &group.items[i];
        if (trajectory->values)
            trajectory->returns = NEW(float, trajectory_trained_tokens(trajectory));
        size_t branches =
            trajectory_is_rewarded(trajectory) ? trajectory_sample_count(trajectory) : 0;
        int32_t start = 0;
        for (size_t branch = 0; branch < branches; branch++) {
            int32_t end = start + sample_trained_tokens(trajectory_sample(trajectory, branch));
            double unpaid = branch + 1 < branches ? final_reward(trajectory, group.config) : 0;
            discount_tokens(trajectory, start, end, unpaid, &group.config->algorithm);
            start = end;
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

static int32_t tokens_to_whiten(const struct trajectory *trajectory) {
    bool counts = trajectory->in_loss && trajectory_is_rewarded(trajectory);
    return counts ? trajectory_trained_tokens(trajectory) : 0;
}

static void whiten(struct trajectories *batch) {
    struct moments moments = {0};
    for (size_t i = 0; i < batch->count; i++)
        for (int32_t t = 0, length = tokens_to_whiten(&batch->items[i]); t < length; t++)
            moments_add(&moments, batch->items[i].advantages[t]);
    double scale = 1 / sqrt(moments_variance(moments) + 1e-8);
    for (size_t i = 0; i < batch->count; i++) {
        float *advantages = batch->items[i].advantages;
        for (int32_t t = 0, length = tokens_to_whiten(&batch->items[i]); t < length; t++)
            advantages[t] = (float)((advantages[t] - moments.mean) * scale);
    }
}

// The term is the token's own, so it is neither discounted nor compared with any other.
static void add_teacher(struct trajectory *trajectory, double coefficient) {
    for (size_t t = 0; trajectory->teacher && t < trajectory->logprobs.count; t++)
        trajectory->advantages[t] +=
            (float)(coefficient * ((double)trajectory->teacher[t] - trajectory->logprobs.items[t]));
}

void advantages_compute(struct trajectories *batch, const struct config *config, double kl_coef) {
    const struct config_algorithm *algorithm = &config->algorithm;
    for (size_t i = 0; i < batch->count; i++) {
        struct trajectory *trajectory = &batch->items[i];
        bool masked = algorithm->mask_truncated && trajectory->finish == FINISH_LENGTH;
        bool teaches = task_needs_rewards(config->task) ? trajectory_is_rewarded(trajectory)
                                                        : !trajectory_has_failed(trajectory);
        trajectory->in_loss = teaches && !masked;
        trajectory->advantages = NEW(float, trajectory_trained_tokens(trajectory));
        if (trajectory_is_rewarded(trajectory))
            reward_tokens(trajectory, config, kl_coef);
    }
    for (size_t first = 0; first < batch->count; first += batch->group)
        estimators[algorithm->advantage].estimate(
            (struct group){config, batch->items + first, batch->group});
    if (estimators[algorithm->advantage].whitened && algorithm->whiten)
        whiten(batch);
    for (size_t i = 0; algorithm->teacher_coef > 0 && i < batch->count; i++)
        add_teacher(&batch->items[i], algorithm->teacher_coef);
}

bool advantages_group_is_flat(const struct trajectories *batch, size_t first,
                              const struct config *config) {
    const struct config_algorithm *algorithm = &config->algorithm;
    struct moments moments = {0};
    for (size_t i = first; i < first + batch->group; i++) {
        const struct trajectory *trajectory = &batch->items[i];
        double value = rewards_select(config, algorithm->filter_by, trajectory->reward,
                                      trajectory->rewards, trajectory->extras);
        if (!isnan(value))
            moments_add(&moments, algorithm->filter_by ? value : clipped(value, algorithm));
    }
    return moments.squares == 0;
}
