// Works out the defaults that depend on other keys, and refuses keys that contradict each other.
#include <inttypes.h>
#include <string.h>
#include <strings.h>

#include "common/base/number.h"
#include "coordinator/config/loader.h"

#define ADVANTAGE_GROUPS(constant, name, groups, help) groups,
#define FORM_TRAITS(constant, key, concurrency, extras) {concurrency, extras},

static const struct {
    int64_t concurrency;
    bool gives_extras;
} form_traits[] = {REWARD_FORMS(FORM_TRAITS)[FORM_AGENT] = {1, true}};

bool config_compares_groups(const struct config *config) {
    static const bool compares[] = {ADVANTAGES(ADVANTAGE_GROUPS)};
    bool rewarded = config->rewards.count || config_has_own_reward(config);
    return task_is_rl(config->task) && compares[config->algorithm.advantage] &&
           (rewarded || task_needs_rewards(config->task));
}

static int64_t largest_pass_at(const struct config *config) {
    int64_t largest = 1;
    for (size_t i = 0; i < config->eval.pass_at.count; i++)
        largest = larger(largest, config->eval.pass_at.items[i]);
    return largest;
}

static void settle_trained(struct config_model *model, double *learning_rate, double usual_rate) {
    struct config_lora *lora = &model->lora;
    if (lora->rank && lora->alpha == CONFIG_AUTO)
        lora->alpha = (double)lora->rank;
    if (*learning_rate == CONFIG_AUTO)
        *learning_rate = lora->rank || model->adapter ? 10 * usual_rate : usual_rate;
}

static void settle_defaults(struct config *config) {
    struct config_training *training = &config->training;
    bool supervised = config->task == TASK_SFT || config->task == TASK_REWARD;
    settle_trained(&config->model, &training->learning_rate, supervised ? 2e-5 : 1e-6);
    settle_trained(&config->critic.model, &config->critic.learning_rate, 1e-5);
    if (training->steps == CONFIG_AUTO && training->epochs == CONFIG_AUTO)
        training->epochs = 1;
    if (config->data.eval.count)
        config->data.eval_fraction = 0;
    if (!task_trains(config->task))
        config->data.shuffle = false;

    int64_t *samples = &config->generation.samples_per_prompt;
    if (*samples == CONFIG_AUTO && config->task == TASK_GENERATE)
        *samples = largest_pass_at(config);
    if (*samples == CONFIG_AUTO)
        *samples = config_compares_groups(config) ? 8 : 1;
    if (config->eval.generation.samples_per_prompt == CONFIG_AUTO)
        config->eval.generation.samples_per_prompt =
            config->task == TASK_GENERATE ? *samples : largest_pass_at(config);
}

// A rule about several keys: what breaks it, and what the user is then told.
struct rule {
    bool broken;
    const char *message, *hint;
};

static bool check_rules(const struct rule *rules, size_t count, struct error *error) {
    for (size_t i = 0; i < count; i++) {
        if (rules[i].broken) {
            error_set(error, "%s", rules[i].message);
            return error_hint(error, "%s", rules[i].hint);
        }
    }
    return true;
}

static bool exceeds_total(int64_t prompt_tokens, const struct config_generation *generation) {
    return generation->max_total_tokens &&
           larger(prompt_tokens, 1) + larger(generation->max_new_tokens, 1) >
               generation->max_total_tokens;
}

static bool check_job(const struct loader *loader, struct error *error) {
    const struct config *config = loader->config;
    const struct config_data *data = &config->data;
    const struct config_generation *generation = &config->generation;
    const struct config_training *training = &config->training;
    const struct config_algorithm *algorithm = &config->algorithm;
    const struct config_loss_scale *scale = &training->loss_scale;
    bool has_rewards = config->rewards.count > 0, groups = config_compares_groups(config);
    const struct rule rules[] = {
        {!config->model.path && !(config->task == TASK_SCORE && has_rewards), "model is missing",
         "add a folder or a hub name, as \"model\" or as model.path"},
        {!data->train.count && task_has_data(config->task) && !loader->may_lack_rows,
         "data.train is missing", "add \"data\": {\"train\": \"rows.jsonl\"}"},
        {task_needs_rewards(config->task) && !has_rewards,
         "rewards is missing, and reinforcement learning needs at least one",
         "add \"rewards\": [{\"model\": PATH}], or a builtin, python, command or url reward"},
        {data->slice[0] >= data->slice[1], "data.slice is empty",
         "give its start and then its end, such as [0.2, 0.6]"},
        {training->steps != CONFIG_AUTO && training->epochs != CONFIG_AUTO,
         "training.steps and training.epochs are both set", "keep one of them"},
        {training->warmup_steps && training->warmup_ratio > 0,
         "training.warmup_ratio and training.warmup_steps are both set", "keep one of them"},
        {training->schedule_steps && training->schedule_steps < training->warmup_steps,
         "training.schedule_steps ends within training.warmup_steps", "shorten the warm-up"},
        {scale->dynamic && scale->initial < scale->minimum,
         "training.loss_scale.initial is below training.loss_scale.minimum", "raise it"},
        {groups && generation->samples_per_prompt < 2,
         "generation.samples_per_prompt is 1, and algorithm.advantage compares a prompt's samples",
         "take at least 2, or use the task ppo or reinforce++"},
        {groups &&
             (generation->temperature == 0 || generation->top_k == 1 || generation->min_p == 1),
         "generation.temperature 0, top_k 1 or min_p 1 makes a prompt's samples all alike, and "
         "algorithm.advantage compares them",
         "sample in training, and set eval.generation.temperature to 0 for greedy evaluations"},
        {algorithm->drop_flat_groups && generation->samples_per_prompt < 2,
         "algorithm.drop_flat_groups would drop every group, as generation.samples_per_prompt is 1",
         "take at least 2 samples, or turn it off"},
        {config->eval.generation.max_staleness > 0,
         "eval.generation.max_staleness is set, and an evaluation finishes every sample",
         "set it in generation alone"},
        {algorithm->dual_clip != 0 && algorithm->dual_clip <= 1,
         "algorithm.dual_clip is not above 1", "3 is usual, and 0 turns it off"},
        {algorithm->kl_target > 0 && algorithm->kl_coef == 0,
         "algorithm.kl_target cannot adapt an algorithm.kl_coef of 0",
         "set kl_coef to a starting value, such as 0.05"},
        {generation->max_new_tokens != CONFIG_AUTO &&
             algorithm->overlong_tokens > generation->max_new_tokens,
         "algorithm.overlong_tokens is more than generation.max_new_tokens",
         "it is the last part of that length: lower it"},
        {algorithm->mask_truncated && generation->ignore_eos && !generation->stop.count,
         "algorithm.mask_truncated would mask every sample, as generation.ignore_eos is set",
         "turn one of them off"},
        {algorithm->pretrain_coef > 0 && !data->pretrain.count,
         "algorithm.pretrain_coef is set without data.pretrain",
         "add the text, or remove the weight"},
        {algorithm->pretrain_coef == 0 && data->pretrain.count,
         "data.pretrain is set without algorithm.pretrain_coef",
         "add the weight, or remove the text"},
        {exceeds_total(data->max_prompt_tokens, generation),
         "data.max_prompt_tokens + generation.max_new_tokens is more than "
         "generation.max_total_tokens (DeepSpeed's hybrid_engine.max_out_tokens)",
         "lower one of the two, or raise the total"},
        {largest_pass_at(config) > config->eval.generation.samples_per_prompt,
         "eval.pass_at has a k above samples_per_prompt",
         "take at least k samples for each prompt"},
        {config->eval.pass_at.count && !has_rewards, "eval.pass_at is set without rewards",
         "add a reward that tells a right answer from a wrong one"},
    };
    return check_rules(rules, COUNT_OF(rules), error);
}

static bool check_loss(const struct config *config, struct error *error) {
    const struct config_algorithm *algorithm = &config->algorithm;
    bool of_pairs = algorithm->loss >= CONFIG_LOSS_SIGMOID;
    const struct rule rules[] = {
        {task_is_rl(config->task) && of_pairs, "algorithm.loss is one of DPO's, and the task is RL",
         "choose clip, cispo or dppo"},
        {config->task == TASK_DPO && !of_pairs,
         "algorithm.loss is one of RL's, and the task is dpo", "choose sigmoid, ipo or apo_zero"},
        {algorithm->label_smoothing > 0 && algorithm->loss != CONFIG_LOSS_SIGMOID,
         "algorithm.label_smoothing is only for the algorithm.loss sigmoid", "remove it"},
        {algorithm->dual_clip != 0 && algorithm->loss == CONFIG_LOSS_CISPO,
         "algorithm.dual_clip does not go with the algorithm.loss cispo",
         "remove it: clip_high caps the ratio, whatever the advantage"},
        {algorithm->ratio == RATIO_SEQUENCE && algorithm->loss == CONFIG_LOSS_DPPO,
         "algorithm.ratio sequence does not go with the algorithm.loss dppo",
         "that bounds each token's probability: set the ratio to token"},
    };
    return check_rules(rules, COUNT_OF(rules), error);
}

static bool check_teacher(const struct config *config, struct error *error) {
    const struct config_algorithm *algorithm = &config->algorithm;
    const struct config_model *teacher = &config->teacher;
    bool wanted = config->task == TASK_DISTILL || algorithm->teacher_coef > 0 || teacher->adapter ||
                  teacher->tokenizer || teacher->init == INIT_RANDOM;
    bool alone = config->task == TASK_DISTILL && !config->rewards.count;
    const struct rule rules[] = {
        {wanted && !teacher->path, "teacher is missing",
         "add a folder or a hub name, as \"teacher\" or as teacher.path"},
        {alone && algorithm->teacher_coef == 0,
         "algorithm.teacher_coef is 0 and rewards is missing, which leaves nothing to learn from",
         "remove teacher_coef, or add a reward"},
        {alone && algorithm->advantage == ADVANTAGE_GAE,
         "algorithm.advantage gae needs rewards, for its critic to predict",
         "remove it, or add a reward"},
        {alone && algorithm->kl_coef > 0 && algorithm->kl_in == KL_IN_REWARD,
         "algorithm.kl_in is reward, and rewards is missing", "set it to loss, or add a reward"},
        {alone && algorithm->drop_flat_groups, "algorithm.drop_flat_groups needs rewards",
         "turn it off, or add a reward"},
        {alone && algorithm->overlong_tokens, "algorithm.overlong_tokens needs rewards",
         "remove it, or add a reward"},
    };
    return check_rules(rules, COUNT_OF(rules), error);
}

bool settle_batches(const struct config *config, struct error *error) {
    const struct config_training *training = &config->training;
    if (training->minibatches <= training->batch_size)
        return true;
    error_set(error,
              "training.minibatches is %" PRId64 ", more than the training.batch_size of %" PRId64,
              training->minibatches, training->batch_size);
    return error_hint(error, "set fewer minibatches, or a larger batch");
}

static bool is_name_taken(const struct config_rewards *rewards, const struct config_reward *asker,
                          const char *name) {
    for (const struct config_reward *other = rewards->items;
         other < rewards->items + rewards->count; other++)
        if (other != asker && other->name && strcmp(other->name, name) == 0)
            return true;
    return false;
}

static const char *usual_name(const struct config_reward *reward) {
    if (reward->form == FORM_BUILTIN)
        return builtin_names[reward->builtin];
    if (reward->form == FORM_PYTHON)
        return strrchr(reward->python, ':') + 1;
    return reward_form_names[reward->form];
}

static bool settle_reward(struct loader *loader, struct config_reward *reward,
                          struct error *error) {
    const struct config_rewards *rewards = &loader->config->rewards;
    if (reward->concurrency == CONFIG_AUTO)
        reward->concurrency = form_traits[reward->form].concurrency;
    if (!reward->name) {
        const char *name = usual_name(reward);
        for (int copy = 2; is_name_taken(rewards, reward, name); copy++)
            name = loader_keep(loader, text_format("%s_%d", usual_name(reward), copy));
        reward->name = name;
    }
    bool is_regex = reward->form == FORM_BUILTIN && reward->builtin == BUILTIN_REGEX;
    const struct rule rules[] = {
        {is_name_taken(rewards, reward, reward->name), "another reward has the same name",
         "rename one"},
        {reward->form == FORM_MODEL && !reward->model.path, "model.path is missing",
         "add the reward model's folder or hub name"},
        {is_regex && !reward->pattern, "pattern is missing",
         "add the expression that regex looks for"},
        {!is_regex && reward->pattern, "pattern is only for the builtin regex", "remove it"},
        {reward->target && reward->builtin != BUILTIN_LENGTH,
         "target is only for the builtin length", "remove it"},
        {reward->form == FORM_COMMAND && !(reward->command.count && reward->command.items[0][0]),
         "command names no program", "list the program and then its arguments"},
        {reward->url && strncasecmp(reward->url, "http://", 7) != 0 &&
             strncasecmp(reward->url, "https://", 8) != 0,
         "url does not start with http:// or https://", "write the server's whole address"},
    };
    return check_rules(rules, COUNT_OF(rules), error);
}

int config_selected_reward(const struct config *config, const char *selector, const char **key) {
    int found = -1;
    size_t found_bytes = 0; // a name may itself hold a slash, so the longest wins
    for (size_t i = 0; i < config->rewards.count; i++) {
        const char *name = config->rewards.items[i].name;
        size_t bytes = strlen(name);
        if (bytes > found_bytes && strncmp(selector, name, bytes) == 0 &&
            (selector[bytes] == '\0' || selector[bytes] == '/')) {
            found = (int)i;
            found_bytes = bytes;
        }
    }
    *key = selector[found_bytes] == '/' ? selector + found_bytes + 1 : NULL;
    return found;
}

static const char *reward_names(struct loader *loader) {
    const struct config_rewards *rewards = &loader->config->rewards;
    struct buffer names = {0};
    for (size_t i = 0; i < rewards->count; i++)
        buffer_printf(&names, "%s%s", i ? ", " : "", rewards->items[i].name);
    return names.data ? loader_keep(loader, names.data) : "none";
}

static bool check_selector(struct loader *loader, const char *path, const char *selector,
                           struct error *error) {
    if (!selector)
        return true;
    const char *key;
    int index = config_selected_reward(loader->config, selector, &key);
    if (index < 0) {
        error_set(error, "%s is \"%s\", which names no reward", path, selector);
        return error_hint(error, "write a reward's name, or REWARD/KEY; the job's rewards: %s",
                          reward_names(loader));
    }
    const struct config_reward *reward = &loader->config->rewards.items[index];
    if (key && !form_traits[reward->form].gives_extras) {
        error_set(error, "%s is \"%s\", but a %s reward gives nothing beside its value", path,
                  selector, reward_form_names[reward->form]);
        return error_hint(error, "write \"%s\"", reward->name);
    }
    return true;
}

static bool check_selectors(struct loader *loader, struct error *error) {
    const struct config *config = loader->config;
    const struct config_eval *eval = &config->eval;
    if (eval->pass_at.count && !eval->pass_by && config->rewards.count > 1)
        loader_notice(loader,
                      "eval.pass_at counts a sample as right when the weighted sum of all the "
                      "rewards (%s) is above 0; set eval.pass_by to the one that decides",
                      reward_names(loader));
    if (eval->pass_by && !eval->pass_at.count)
        loader_notice(loader, "eval.pass_by has no effect without eval.pass_at");
    return check_selector(loader, "eval.pass_by", eval->pass_by, error) &&
           check_selector(loader, "algorithm.filter_by", config->algorithm.filter_by, error);
}

// A reference is the starting policy, whole, unless it has a path.
static bool check_reference(const struct config_model *reference, struct error *error) {
    if (reference->path || !(reference->adapter || reference->init == INIT_RANDOM))
        return true;
    error_set(error, "reference.path is missing");
    return error_hint(error, "add it, or remove reference to use the starting policy");
}

static bool check_tool(const struct config_tool *tool, struct error *error) {
    const char *server = tool->mcp.count ? tool->mcp.items[0] : "";
    const struct rule rules[] = {
        {(tool->python != NULL) + (tool->verl != NULL) + (tool->mcp.count > 0) != 1,
         "it must have exactly one of python, verl and mcp",
         "list each by itself: [{\"python\": \"tools.py:add\"}, ...]"},
        {tool->mcp.count == 1 && strchr(server, ' ') && !strstr(server, "://"),
         "mcp is one string with spaces, and no shell reads it",
         "list the program and then its arguments"},
    };
    return check_rules(rules, COUNT_OF(rules), error);
}

static bool check_episodes(const struct loader *loader, struct error *error) {
    const struct config *config = loader->config;
    const struct config_agent *agent = &config->agent;
    for (size_t i = 0; i < config->tools.count; i++)
        if (!check_tool(&config->tools.items[i], error))
            return error_context(error, "tools.%zu", i);
    bool samples = task_is_rl(config->task) || config->task == TASK_GENERATE;
    bool has_episodes = config_has_episodes(config);
    const struct rule rules[] = {
        {samples && (document_get(loader->own, "agent") || config_has_agent(config)) &&
             !agent->python == !agent->command.count,
         "agent must have exactly one of python and command",
         "write {\"python\": \"FILE.py:FUNCTION\"} or {\"command\": [PROGRAM, ...]}"},
        {config_has_agent(config) && (config->tools.count || config->environment.python),
         "agent does not go with tools or environment", "an agent runs its own tools: keep one"},
        {!has_episodes &&
             larger(config->generation.max_turns, config->eval.generation.max_turns) > 1,
         "generation.max_turns is set, and nothing answers the model's turns",
         "add tools, an environment or an agent"},
        {has_episodes && config->generation.max_staleness,
         "generation.max_staleness does not go with tools, an environment or an agent",
         "an episode cannot be cut and saved between steps: set it to 0"},
        {has_episodes && config->data.too_long == CONFIG_TOO_LONG_TRUNCATE,
         "data.too_long \"truncate\" does not go with tools, an environment or an agent",
         "their prompts are messages, which are not cut: choose \"drop\" or \"error\""},
        {samples && !has_episodes && config->model.response_template,
         "model.response_template is set, and the job parses no reply",
         "add tools, an environment or an agent, or remove it"},
        {samples && !has_episodes && document_get(loader->own, "episodes"),
         "episodes is set, and the job has none", "add tools, an environment or an agent"},
        {config_has_own_reward(config) && is_name_taken(&config->rewards, NULL, "agent"),
         "a reward is called agent, as the environment's or agent's own reward is", "rename it"},
    };
    return check_rules(rules, COUNT_OF(rules), error);
}

static void settle_episodes(struct loader *loader) {
    struct config *config = loader->config;
    if (config->episodes.concurrency == CONFIG_AUTO)
        config->episodes.concurrency = config->agent.command.count ? 64 : 512;
    if (!config->episodes.directory)
        config->episodes.directory = loader->folder;
    if (!config_has_own_reward(config))
        return;
    struct config_rewards *rewards = &config->rewards;
    struct config_reward *items =
        loader_keep(loader, NEW(struct config_reward, rewards->count + 1));
    for (size_t i = 0; i < rewards->count; i++)
        items[i] = rewards->items[i];
    items[rewards->count] =
        (struct config_reward){.form = FORM_AGENT, .name = "agent", .weight = 1};
    *rewards = (struct config_rewards){items, rewards->count + 1};
}

bool settle_job(struct loader *loader, struct error *error) {
    struct config *config = loader->config;
    settle_defaults(config);
    for (size_t i = 0; i < config->rewards.count; i++)
        if (!settle_reward(loader, &config->rewards.items[i], error))
            return error_context(error, "rewards.%zu", i);
    if (!check_episodes(loader, error))
        return false;
    settle_episodes(loader);
    if (config->critic.model.path && config->algorithm.advantage != ADVANTAGE_GAE)
        loader_notice(loader, "critic has no effect, as algorithm.advantage is not gae");
    if (config->teacher.path && config->algorithm.teacher_coef == 0)
        loader_notice(loader, "teacher is only measured against, as algorithm.teacher_coef is 0");
    bool awaits_ranks = config->batch_rule.micro || config->batch_rule.accumulation;
    return check_loss(config, error) && check_teacher(config, error) && check_job(loader, error) &&
           check_selectors(loader, error) && check_reference(&config->reference, error) &&
           (awaits_ranks || settle_batches(config, error));
}
