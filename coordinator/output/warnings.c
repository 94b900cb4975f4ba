// One function for each sign of a run going wrong, and the table that says what to try.
#include "coordinator/output/warnings.h"

#include "coordinator/output/line.h"

enum { WINDOW = 10 }; // steps: a sign must hold over this many, so that noise does not set it off

// Over the lines that have the key; NaN if none has.
static double mean(const json_t *lines, const char *key) {
    double sum = 0, count = 0;
    for (size_t i = 0; i < json_array_size(lines); i++) {
        double value = line_number(json_array_get(lines, i), key);
        sum += isnan(value) ? 0 : value;
        count += !isnan(value);
    }
    return sum / count;
}

static size_t count_with_sign(const json_t *lines, const char *key, int sign) {
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(lines); i++)
        count += line_number(json_array_get(lines, i), key) * sign > 0;
    return count;
}

static const json_t *latest(const struct watch *watch) {
    return json_array_get(watch->recent, json_array_size(watch->recent) - 1);
}

// Each rule returns its message, or NULL.

static json_t *sampler_and_trainer_differ(const struct watch *watch) {
    const json_t *gap = json_object_get(latest(watch), "logprob_gap");
    if (json_is_null(gap))
        return json_string("logprob_gap is not finite: the policy's log-probs are NaN or infinite");
    if (json_number_value(gap) == 0)
        return NULL;
    return json_sprintf("logprob_gap is %.3g: the sampler's log-probs are not the trainer's, so "
                        "training is not exactly on-policy",
                        json_number_value(gap));
}

static json_t *entropy_collapses(const struct watch *watch) {
    double before = mean(watch->first, "entropy"), now = mean(watch->recent, "entropy");
    if (!(now < 0.05 && now < before / 10))
        return NULL;
    return json_sprintf(
        "the entropy has collapsed from %.3g to %.3g: the policy no longer explores", before, now);
}

static json_t *completions_repeat(const struct watch *watch) {
    double share = mean(watch->recent, "repeated_fraction");
    return share > 0.5 ? json_sprintf("%.0f%% of completions repeat one token", 100 * share) : NULL;
}

static json_t *kl_runs_away(const struct watch *watch) {
    double kl = mean(watch->recent, "kl"), target = watch->config->algorithm.kl_target;
    double for_each_token = kl / mean(watch->recent, "completion_tokens");
    bool far = (kl > 20 && for_each_token > 1) || (target > 0 && kl > 10 * target);
    if (!far || kl < 2 * line_number(json_array_get(watch->first, 0), "kl"))
        return NULL;
    return json_sprintf("KL is running away: %.3g for a completion, %.2g for a token", kl,
                        for_each_token);
}

static json_t *kl_stays_negative(const struct watch *watch) {
    double kl = mean(watch->recent, "kl");
    if (count_with_sign(watch->recent, "kl", -1) < WINDOW || kl > -0.1)
        return NULL;
    return json_sprintf("KL has stayed negative for %d steps (%.3g): its penalty is now a prize",
                        WINDOW, kl);
}

// Groups that are flat because the policy has learnt the task are no fault.
static json_t *groups_are_flat(const struct watch *watch) {
    double share = mean(watch->recent, "flat_fraction");
    double gain = mean(watch->recent, "reward") - mean(watch->first, "reward");
    if (!config_compares_groups(watch->config) || !(share > 0.8) ||
        !(gain <= mean(watch->first, "reward_std") / 2))
        return NULL;
    return json_sprintf("%.0f%% of groups are flat: their samples all get the same reward, and "
                        "teach nothing",
                        100 * share);
}

static bool is_constant(const json_t *lines, const char *name, double value) {
    for (size_t i = 0; i < json_array_size(lines); i++) {
        const json_t *line = json_array_get(lines, i);
        if (!(fabs(line_number(json_object_get(line, "rewards"), name) - value) < 1e-9 &&
              line_number(json_object_get(line, "reward_stds"), name) < 1e-9))
            return false;
    }
    return true;
}

// Only the first steps count: a reward that reaches its maximum later has done its work.
static json_t *reward_never_varies(const struct watch *watch) {
    json_t *rewards = json_object_get(json_array_get(watch->first, 0), "rewards"), *value;
    const char *name;
    if (!task_is_rl(watch->config->task))
        return NULL;
    json_object_foreach(rewards, name, value) {
        if (is_constant(watch->first, name, json_number_value(value)))
            return json_sprintf("the reward \"%s\" never varies: every sample so far got %g", name,
                                json_number_value(value));
    }
    return NULL;
}

static json_t *completions_hit_the_limit(const struct watch *watch) {
    double share = mean(watch->recent, "truncated_fraction");
    if (!(share > 0.5) || watch->config->generation.ignore_eos)
        return NULL;
    return json_sprintf("%.0f%% of completions hit the length limit (%lld new tokens)", 100 * share,
                        (long long)watch->config->generation.max_new_tokens);
}

// Dynamic loss scaling finds its level by skipping updates, and that level is far above 64.
static json_t *updates_are_skipped(const struct watch *watch) {
    size_t skipped = count_with_sign(watch->recent, "skipped_updates", 1);
    size_t steps = json_array_size(watch->recent);
    bool searching =
        watch->config->training.loss_scale.dynamic && line_number(latest(watch), "loss_scale") > 64;
    if (skipped < 2 || 2 * skipped <= steps || searching ||
        !(line_number(latest(watch), "skipped_updates") > 0))
        return NULL;
    return json_sprintf("updates keep being skipped, in %zu of the last %zu steps: their gradients "
                        "are not finite",
                        skipped, steps);
}

static json_t *samples_have_no_reward(const struct watch *watch) {
    double share = mean(watch->recent, "unrewarded") / mean(watch->recent, "samples");
    if (!(share > 0.1))
        return NULL;
    return json_sprintf("%.0f%% of samples have no reward, and are left out", 100 * share);
}

static json_t *tools_keep_failing(const struct watch *watch) {
    double errors = mean(watch->recent, "tool_errors"), calls = mean(watch->recent, "tool_calls");
    if (!(calls > 0 && errors > calls / 2))
        return NULL;
    return json_sprintf("tools keep failing: an episode has %.2g errors for %.2g calls", errors,
                        calls);
}

static const struct rule {
    const char *kind;
    int64_t steps; // it waits for this many, WINDOW at most, or for the job's last
    json_t *(*check)(const struct watch *);
    const char *hint;
} rules[] = {
    {"logprob_gap", 1, sampler_and_trainer_differ,
     "if it is finite, turn cluster.allow_mixed off or portable_kernels on; if not, lower "
     "training.learning_rate and prefer dtype \"bf16\" to \"fp16\""},
    {"entropy", WINDOW, entropy_collapses,
     "unless the task is solved, lower training.learning_rate, or raise algorithm.kl_coef or "
     "algorithm.entropy_coef"},
    {"repetition", 3, completions_repeat,
     "read samples.jsonl; if it began in training, check that the reward does not favour it, and "
     "lower training.learning_rate or raise algorithm.kl_coef"},
    {"kl_runaway", 3, kl_runs_away,
     "raise algorithm.kl_coef or lower training.learning_rate, and look in samples.jsonl for a "
     "policy that games its reward"},
    {"kl_negative", WINDOW, kl_stays_negative,
     "sample from the whole distribution: generation.top_p 1, top_k 0, min_p 0 and a temperature "
     "above 0"},
    {"flat_groups", WINDOW, groups_are_flat,
     "the prompts are too hard or too easy: raise generation.samples_per_prompt or the "
     "temperature, or add a reward that gives partial credit"},
    {"constant_reward", WINDOW, reward_never_varies,
     "check it against samples.jsonl: does it read the right column, and can the model earn it?"},
    {"length_limit", 3, completions_hit_the_limit,
     "raise generation.max_new_tokens, or check that the model ends its turn: data.chat, "
     "model.eos_token, generation.stop"},
    {"skipped_updates", 5, updates_are_skipped,
     "lower training.learning_rate, and prefer dtype \"bf16\" to \"fp16\""},
    {"no_reward", 3, samples_have_no_reward,
     "every reward gave them null or a value that is not finite: see those whose \"reward\" is "
     "null in samples.jsonl"},
    {"tool_errors", 3, tools_keep_failing,
     "each error is in samples.jsonl as a tool's result: see whether the tool or the model's call "
     "is at fault"},
};

static void add(json_t *warnings, const char *kind, int64_t step, json_t *message,
                const char *hint) {
    json_array_append_new(warnings, json_pack("{ss sI so ss}", "kind", kind, "step",
                                              (json_int_t)step, "message", message, "hint", hint));
}

json_t *warnings_at_start(const struct config *config) {
    const struct config_generation *generation = &config->generation;
    json_t *warnings = json_array();
    const char *limit = generation->top_p < 1   ? "top_p"
                        : generation->top_k > 0 ? "top_k"
                        : generation->min_p > 0 ? "min_p"
                                                : NULL;
    if (task_is_rl(config->task) && generation->temperature > 0 && limit)
        add(warnings, "sampling", 0,
            json_sprintf("generation.%s makes sampling differ from the distribution that is "
                         "trained, which biases the gradient and the KL",
                         limit),
            "train with top_p 1, top_k 0 and min_p 0, and set them in eval.generation only");
    return warnings;
}

json_t *warnings_after_step(struct watch *watch, json_t *line) {
    if (!watch->first) {
        watch->first = json_array();
        watch->recent = json_array();
    }
    if (json_array_size(watch->first) < WINDOW)
        json_array_append(watch->first, line);
    else
        json_array_remove(watch->recent, 0);
    json_array_append(watch->recent, line);

    const struct config *config = watch->config;
    int64_t step = line_step(line);
    bool last = !task_trains(config->task) || step == config->training.steps;
    int64_t steps_seen = (int64_t)json_array_size(watch->first); // a fork's first is not step 1
    json_t *warnings = json_array();
    for (size_t i = 0; i < COUNT_OF(rules); i++) {
        bool due = !(watch->given >> i & 1) && (steps_seen >= rules[i].steps || last);
        json_t *message = due ? rules[i].check(watch) : NULL;
        if (message) {
            add(warnings, rules[i].kind, step, message, rules[i].hint);
            watch->given |= 1U << i;
        }
    }
    return warnings;
}

// Near chance is what guessing reaches one time in twenty, within 52% to 70%.
json_t *warnings_after_evaluation(const struct config *config, const json_t *line) {
    double accuracy = line_number(line, "accuracy"), pairs = line_number(line, "rows");
    double margin = fmin(fmax(1.645 * 0.5 / sqrt(pairs), 0.02), 0.2);
    const char *set = line_set(line);
    json_t *warnings = json_array();
    if (config->task == TASK_REWARD && line_step(line) == config->training.steps &&
        accuracy < 0.5 + margin)
        add(warnings, "chance", line_step(line),
            json_sprintf("the reward model ranks %.1f%% of %.0f held-out pairs%s%s rightly, which "
                         "is %s chance: RL against it would learn noise",
                         100 * accuracy, pairs, set ? " of " : "", set ? set : "",
                         accuracy < 0.5 - margin ? "below" : "near"),
            "check that chosen and rejected are not swapped or cut to the same text; then try "
            "more pairs, another training.learning_rate or a larger model");
    return warnings;
}

void watch_free(struct watch *watch) {
    json_decref(watch->first);
    json_decref(watch->recent);
}
