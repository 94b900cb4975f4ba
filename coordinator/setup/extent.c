// Token limits and worst cases.
#include "coordinator/setup/extent.h"

#include <math.h>

#include "common/base/number.h"

enum { UNKNOWN_ROWS = 1024 }; // that are held out of data which is not open

struct ceiling {
    int64_t positions;
    const char *owner; // a model's name, or NULL for generation.max_total_tokens
};

static int64_t positions_of(const struct job *job, int32_t model) {
    int32_t positions =
        model == NONE ? 0 : job->stores[job->models[model].base].shape.max_positions;
    return positions ? positions : INT32_MAX / 4;
}

// A reward model is not among these: it is given as much of a sample as it can take.
static struct ceiling ceiling_of(const struct job *job, const struct models *models,
                                 const struct config_generation *generation) {
    struct ceiling ceiling = {INT32_MAX / 4, "policy"};
    if (job->generator != NONE && generation->max_total_tokens)
        ceiling = (struct ceiling){generation->max_total_tokens, NULL};
    int32_t readers[] = {models->primary, models->reference, models->teacher, models->critic};
    for (size_t i = 0; i < COUNT_OF(readers); i++)
        if (positions_of(job, readers[i]) < ceiling.positions)
            ceiling = (struct ceiling){positions_of(job, readers[i]), job->models[readers[i]].name};
    return ceiling;
}

static bool exceeds(struct ceiling ceiling, const char *keys, int64_t tokens, struct error *error) {
    if (ceiling.owner)
        error_set(error, "%s: %lld tokens, and the %s has only %lld positions", keys,
                  (long long)tokens, ceiling.owner, (long long)ceiling.positions);
    else
        error_set(error, "%s: %lld tokens, and generation.max_total_tokens is %lld", keys,
                  (long long)tokens, (long long)ceiling.positions);
    return error_hint(error, "lower the limit, or leave it out to have it fitted");
}

// Evaluations take the same prompts, but may have a total of their own.
static bool check_evaluation(const struct config *config, struct error *error) {
    const struct config_generation *evaluation = &config->eval.generation;
    int64_t total = config->data.max_prompt_tokens + evaluation->max_new_tokens;
    if (!evaluation->max_total_tokens || total <= evaluation->max_total_tokens)
        return true;
    error_set(error,
              "data.max_prompt_tokens + eval.generation.max_new_tokens: %lld tokens, and "
              "eval.generation.max_total_tokens is %lld",
              (long long)total, (long long)evaluation->max_total_tokens);
    return error_hint(error, "lower one of the two, or raise the total");
}

static bool settle_generation(struct config *config, struct ceiling ceiling, struct error *error) {
    int64_t *prompt = &config->data.max_prompt_tokens, *fresh = &config->generation.max_new_tokens;
    int64_t *evaluated = &config->eval.generation.max_new_tokens;
    int64_t asked = larger(*fresh, *evaluated);
    if (*prompt == CONFIG_AUTO) {
        int64_t room = asked == CONFIG_AUTO ? ceiling.positions / 2 : ceiling.positions - asked;
        *prompt = larger(1, smaller(DEFAULT_PROMPT_TOKENS, room));
    }
    if (*fresh == CONFIG_AUTO)
        *fresh = larger(1, smaller(DEFAULT_NEW_TOKENS, ceiling.positions - *prompt));
    if (*evaluated == CONFIG_AUTO)
        *evaluated = *fresh;
    int64_t total = *prompt + larger(*fresh, *evaluated);
    if (total > ceiling.positions)
        return exceeds(ceiling,
                       *evaluated > *fresh
                           ? "data.max_prompt_tokens + eval.generation.max_new_tokens"
                           : "data.max_prompt_tokens + generation.max_new_tokens",
                       total, error);
    if (config->algorithm.overlong_tokens > *fresh) {
        error_set(error,
                  "algorithm.overlong_tokens is more than generation.max_new_tokens, which is %lld",
                  (long long)*fresh);
        return error_hint(error, "it is the last part of that length: lower it");
    }
    return check_evaluation(config, error);
}

// A request divides the context between its prompt and its reply as it likes.
static bool settle_serving(struct config *config, const struct job *job, struct ceiling ceiling,
                           struct error *error) {
    int64_t *total = &config->generation.max_total_tokens,
            *fresh = &config->generation.max_new_tokens;
    if (*total > ceiling.positions)
        return exceeds(ceiling, "generation.max_total_tokens", *total, error);
    if (*fresh >= ceiling.positions)
        return exceeds(ceiling, "a prompt + generation.max_new_tokens", *fresh + 1, error);
    if (!*total)
        *total = smaller(ceiling.positions, larger(DEFAULT_SERVED_TOKENS, 2 * *fresh));
    if (*fresh == CONFIG_AUTO)
        *fresh = *total - 1;
    if (config->serve.max_sequences == CONFIG_AUTO)
        config->serve.max_sequences = job->device == DEVICE_CUDA ? 256 : 8;
    return true;
}

bool extent_settle_limits(struct config *config, const struct job *job, const struct models *models,
                          struct error *error) {
    struct ceiling ceiling = ceiling_of(job, models, &config->generation);
    if (config->task == TASK_SERVE)
        return settle_serving(config, job, ceiling, error);
    if (job->generator != NONE && !settle_generation(config, ceiling, error))
        return false;
    int64_t *row = &config->data.max_tokens;
    if (*row == CONFIG_AUTO)
        *row = smaller(DEFAULT_ROW_TOKENS, ceiling.positions);
    bool whole_rows = job->generator == NONE || config->data.pretrain.count;
    return !whole_rows || *row <= ceiling.positions ||
           exceeds(ceiling, "data.max_tokens", *row, error);
}

static int32_t longest_sample(const struct dataset *dataset) {
    return dataset ? dataset_counts(dataset)->longest_sample : 0;
}

// The most that a reward model is given. Another tokenizer may need more tokens for the same text.
static int64_t judged_tokens(const struct config *config, const struct job *job,
                             const struct models *models, int64_t sample_tokens) {
    int64_t most = 0;
    for (int i = 0; i < models->reward_model_count; i++) {
        const struct reward_model *reward_model = &models->reward_models[i];
        int64_t tokens = reward_model->same_tokens ? sample_tokens + 1 : 2 * sample_tokens + 256;
        if (models->primary == NONE)
            tokens = config->data.max_tokens;
        most = larger(most, smaller(tokens, positions_of(job, reward_model->model)));
    }
    return most;
}

int64_t extent_steps(const struct config *config, const struct dataset *train) {
    const struct config_training *training = &config->training;
    if (!task_trains(config->task))
        return 0;
    if (training->steps != CONFIG_AUTO)
        return training->steps;
    int64_t in_epoch = train ? divide_up(dataset_counts(train)->kept, training->batch_size) : 0;
    return (int64_t)ceil(training->epochs * (double)in_epoch);
}

// Its passes score prompts.
static struct demand serving_demand(const struct config *config) {
    int32_t total = (int32_t)config->generation.max_total_tokens;
    return (struct demand){.max_positions = total,
                           .passes = true,
                           .unit_tokens = total,
                           .update_tokens = config->serve.max_sequences * total,
                           .sequences = config->serve.max_sequences,
                           .conversations = true,
                           .group = 1,
                           .prompt_tokens = total - 1,
                           .new_tokens = 1,
                           .minibatches = 1,
                           .updates = 1,
                           .serves = true};
}

static int64_t rows_together(const struct config *config) {
    return config->task == TASK_REWARD || config->task == TASK_DPO ? 2 : 1;
}

// `found` is the longest row or prompt in the data, or 0 if that is not open. Episodes' programs
// make prompts that the data has not seen.
static int64_t longest_row(const struct config *config, const struct job *job, int64_t found) {
    if (found && !config_has_episodes(config))
        return found;
    return job->generator == NONE ? config->data.max_tokens : config->data.max_prompt_tokens;
}

static struct evaluation_demand evaluation_demand(const struct config *config,
                                                  const struct job *job,
                                                  const struct models *models,
                                                  const struct datasets *data) {
    const struct config_generation *settings = &config->eval.generation;
    bool holds_out = config->data.eval.count || config->data.eval_fraction > 0;
    int64_t longest = 0, rows = holds_out && !data->evals.count ? UNKNOWN_ROWS : 0;
    for (size_t i = 0; i < data->evals.count; i++) {
        longest = larger(longest, longest_sample(data->evals.items[i].dataset));
        rows = larger(rows, dataset_counts(data->evals.items[i].dataset)->kept);
    }
    longest = longest_row(config, job, longest ? longest : longest_sample(data->train));
    struct evaluation_demand demand = {0};
    if (job->generator != NONE) {
        demand.group = (int32_t)settings->samples_per_prompt;
        demand.sequences = divide_up(rows, job->ranks) * demand.group;
        demand.prompt_tokens = (int32_t)longest;
        demand.new_tokens = (int32_t)settings->max_new_tokens;
        longest += demand.new_tokens;
    }
    demand.max_positions = (int32_t)larger(longest, judged_tokens(config, job, models, longest));
    if (job->generator == NONE || models->reward_model_count || models->teacher != NONE)
        demand.scored_tokens = larger(rows_together(config) * longest, demand.max_positions);
    return demand;
}

struct demand extent_demand(const struct config *config, const struct job *job,
                            const struct models *models, const struct datasets *data) {
    if (config->task == TASK_EXPORT)
        return (struct demand){.max_positions = 1, .unit_tokens = 1};
    if (config->task == TASK_SERVE)
        return serving_demand(config);
    bool trains = task_trains(config->task);
    int64_t rows = data->train ? dataset_counts(data->train)->kept : config->training.batch_size;
    const struct dataset *sized =
        data->train || !data->evals.count ? data->train : data->evals.items[0].dataset;
    int64_t longest = longest_row(config, job, longest_sample(sized));
    int64_t together = rows_together(config);
    int64_t sequences = together * (trains ? smaller(rows, config->training.batch_size) : rows);
    if (config->task == TASK_SFT && data->train) // a row may have several samples
        sequences *= divide_up(dataset_counts(data->train)->samples, rows);

    bool reinforces = task_is_rl(config->task);
    bool only_samples = config->task == TASK_GENERATE || (reinforces && config->only_evaluates);
    struct demand demand = {.passes = !only_samples || models->reward_model_count ||
                                      models->teacher != NONE};
    demand.minibatches = reinforces ? (int32_t)config->training.minibatches : 1;
    demand.updates = reinforces ? demand.minibatches * (int32_t)config->training.passes : 1;
    if (job->generator != NONE) {
        demand.group = (int32_t)config->generation.samples_per_prompt;
        demand.staleness = (int32_t)config->generation.max_staleness;
        demand.sequences = divide_up((1 + demand.staleness) * sequences, job->ranks) * demand.group;
        demand.conversations = config_has_episodes(config);
        demand.prompt_tokens = (int32_t)longest;
        demand.new_tokens = (int32_t)config->generation.max_new_tokens;
        longest += demand.new_tokens;
        sequences = divide_up(sequences, trains ? config->training.minibatches : 1) * demand.group;
    }
    int64_t judged = judged_tokens(config, job, models, longest);
    int64_t pretrained = config->data.pretrain.count && !data->pretrain
                             ? config->data.max_tokens
                             : longest_sample(data->pretrain);
    demand.max_positions = (int32_t)larger(larger(longest, judged), pretrained);
    demand.unit_tokens = demand.passes ? larger(together * longest, demand.max_positions) : 1;
    demand.update_tokens = divide_up(sequences, job->ranks * together) * together * (longest + 1);
    if (trains)
        demand.evaluation = evaluation_demand(config, job, models, data);
    return demand;
}
