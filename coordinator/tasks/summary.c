// Means over trajectories and their groups.
#include "coordinator/tasks/summary.h"

#include <math.h>
#include <string.h>

#include "coordinator/rl/advantages.h"

static int reward_count(const struct summary *summary) {
    return summary->setup->rewards ? rewards_count(summary->setup->rewards) : 0;
}

struct summary summary_new(const struct setup *setup) {
    struct summary summary = {.setup = setup,
                              .passes = NEW(struct mean, setup->config.eval.pass_at.count)};
    summary.rewards = NEW(struct moments, reward_count(&summary));
    return summary;
}

void summary_free(struct summary *summary) {
    free(summary->rewards);
    free(summary->passes);
    for (size_t i = 0; i < summary->extras.count; i++)
        free(summary->extras.items[i].name);
    ARRAY_FREE(&summary->extras);
}

static void add(struct mean *mean, double value) {
    if (!isnan(value))
        mean_add(mean, value, 1);
}

static void spread_add(struct moments *spread, double value) {
    if (!isnan(value))
        moments_add(spread, value);
}

static void spread_report(struct moments spread, json_t *means, const char *mean_key, json_t *stds,
                          const char *std_key) {
    set_number(means, mean_key, spread.count ? spread.mean : NAN);
    set_number(stds, std_key, sqrt(spread.squares / spread.count));
}

static void add_extras(struct summary *summary, json_t *extras) {
    enum { MAX_EXTRAS = 64 };
    const char *name;
    json_t *value;
    json_object_foreach(extras, name, value) {
        size_t i = 0;
        while (i < summary->extras.count && strcmp(summary->extras.items[i].name, name) != 0)
            i++;
        if (i == MAX_EXTRAS)
            continue;
        if (i == summary->extras.count)
            ARRAY_PUSH(&summary->extras, (struct extra){.name = text_copy(name)});
        add(&summary->extras.items[i].mean, json_number_value(value));
    }
}

static void report_extras(const struct summary *summary, json_t *line) {
    if (!summary->extras.count)
        return;
    json_t *means = json_object();
    for (size_t i = 0; i < summary->extras.count; i++)
        set_number(means, summary->extras.items[i].name, mean_of(summary->extras.items[i].mean));
    json_object_set_new(line, "reward_extras", means);
}

// At least eight tokens, of which three quarters are the same as the one before.
static bool repeats_one_token(const struct trajectory *trajectory) {
    struct token_range completion = trajectory_completion(trajectory);
    int32_t length = completion.count, repeats = 0;
    for (int32_t t = 1; t < length; t++)
        repeats += completion.ids[t] == completion.ids[t - 1];
    return length >= 8 && 4 * repeats >= 3 * length;
}

// The chance that k of the n samples, drawn without replacement, include one of the right ones.
static double pass_at(int64_t k, int64_t n, int64_t right) {
    double all_wrong = 1;
    for (int64_t i = 0; i < k; i++)
        all_wrong *= fmax(0, (double)(n - right - i)) / (double)(n - i);
    return k <= n ? 1 - all_wrong : NAN;
}

static void add_group(struct summary *summary, const struct trajectories *batch, size_t first) {
    const struct config *config = &summary->setup->config;
    int64_t right = 0;
    for (size_t i = first; i < first + batch->group; i++) {
        const struct trajectory *trajectory = &batch->items[i];
        right += rewards_select(config, config->eval.pass_by, trajectory->reward,
                                trajectory->rewards, trajectory->extras) > 0;
    }
    for (size_t i = 0; i < config->eval.pass_at.count; i++)
        add(&summary->passes[i],
            pass_at(config->eval.pass_at.items[i], (int64_t)batch->group, right));
    if (batch->group > 1)
        add(&summary->flat, advantages_group_is_flat(batch, first, config));
}

static void add_episode(struct summary *summary, const struct episode_result *episode) {
    add(&summary->turns, episode->turns);
    add(&summary->tool_calls, episode->tool_calls);
    add(&summary->tool_errors, episode->tool_errors);
    add(&summary->branches, (double)episode->branches.count);
}

static void report_episodes(const struct summary *summary, json_t *line) {
    set_number(line, "turns", mean_of(summary->turns));
    set_number(line, "tool_calls", mean_of(summary->tool_calls));
    set_number(line, "tool_errors", mean_of(summary->tool_errors));
    set_number(line, "branches", mean_of(summary->branches));
    set_count(line, "failed_episodes", summary->failed_episodes);
}

void summary_add(struct summary *summary, const struct trajectories *batch) {
    for (size_t i = 0; i < batch->count; i++) {
        const struct trajectory *trajectory = &batch->items[i];
        if (i % batch->group == 0)
            add_group(summary, batch, i);
        if (trajectory_has_failed(trajectory)) {
            summary->failed_episodes++;
            continue;
        }
        if (trajectory->episode)
            add_episode(summary, trajectory->episode);
        summary->samples++;
        for (size_t j = 0; j < trajectory_sample_count(trajectory); j++)
            summary->tokens += (int64_t)trajectory_sample(trajectory, j)->tokens.count;
        summary->unrewarded += isnan(trajectory->reward);
        spread_add(&summary->reward, trajectory->reward);
        add(&summary->completion_tokens, trajectory_completion(trajectory).count);
        add(&summary->truncated, trajectory->finish == FINISH_LENGTH);
        add(&summary->repeated, repeats_one_token(trajectory));
        for (int reward = 0; reward < reward_count(summary); reward++)
            spread_add(&summary->rewards[reward], trajectory->rewards[reward]);
        add_extras(summary, trajectory->extras);
    }
}

void summary_add_teacher(struct summary *summary, const struct trajectories *batch) {
    for (size_t i = 0; i < batch->count; i++) {
        const struct trajectory *trajectory = &batch->items[i];
        for (size_t t = 0; trajectory->teacher && t < trajectory->logprobs.count; t++)
            mean_add(&summary->teacher_kl,
                     (double)trajectory->logprobs.items[t] - trajectory->teacher[t], 1);
    }
}

void summary_report(const struct summary *summary, json_t *line) {
    if (reward_count(summary)) {
        json_t *rewards = json_object(), *stds = json_object();
        for (int i = 0; i < reward_count(summary); i++) {
            const char *name = rewards_name(summary->setup->rewards, i);
            spread_report(summary->rewards[i], rewards, name, stds, name);
        }
        spread_report(summary->reward, line, "reward", line, "reward_std");
        json_object_set_new(line, "rewards", rewards);
        json_object_set_new(line, "reward_stds", stds);
        report_extras(summary, line);
        set_count(line, "unrewarded", summary->unrewarded);
        if (summary->flat.count)
            set_number(line, "flat_fraction", mean_of(summary->flat));
    }
    if (summary->setup->config.teacher.path)
        set_number(line, "teacher_kl", summary->teacher_kl.sum / summary->teacher_kl.count);
    set_number(line, "completion_tokens", mean_of(summary->completion_tokens));
    set_number(line, "truncated_fraction", mean_of(summary->truncated));
    set_number(line, "repeated_fraction", mean_of(summary->repeated));
    if (config_has_episodes(&summary->setup->config))
        report_episodes(summary, line);
}

void summary_report_passes(const struct summary *summary, json_t *line) {
    const struct config_counts *ks = &summary->setup->config.eval.pass_at;
    if (!ks->count)
        return;
    json_t *passes = json_object();
    for (size_t i = 0; i < ks->count; i++) {
        char *k = text_format("%lld", (long long)ks->items[i]);
        set_number(passes, k, summary->passes[i].sum / summary->passes[i].count);
        free(k);
    }
    json_object_set_new(line, "pass_at", passes);
}
