// run.json as typed fields, nested as its keys are. docs/configuration.md says what each means.
//
// After loading, every field holds the user's value or the default, except those marked "auto",
// whose default depends on the device, the model or the data: the caller fills those in. A key
// that the task does not use holds its default. Paths are absolute, so a model that does not
// start with '/' is a hub name. Absent text is NULL, and an option that is off is 0.
#pragma once

#include <jansson.h>

#include "common/base/dtype.h"
#include "common/base/memory.h"

#define CONFIG_AUTO (-1)       // in a number; an enum has its own last value for this
#define CONFIG_ALL INT64_MAX   // "all", in a count
#define DTYPE_AUTO DTYPE_COUNT // in `dtype`

// What the token limits become, where the model has the positions for them.
enum { DEFAULT_PROMPT_TOKENS = 512, DEFAULT_ROW_TOKENS = 1024, DEFAULT_NEW_TOKENS = 1024 };
enum { DEFAULT_SERVED_TOKENS = 8192 };

enum task {
    TASK_SFT,
    TASK_REWARD,
    TASK_DPO,
    TASK_PPO,
    TASK_GRPO,
    TASK_DAPO,
    TASK_DR_GRPO,
    TASK_GSPO,
    TASK_RLOO,
    TASK_REINFORCE,
    TASK_DISTILL,
    TASK_GENERATE,
    TASK_SCORE,
    TASK_EXPORT,
    TASK_SERVE,
    TASK_COUNT
};

const char *task_name(enum task task);

static inline bool task_trains(enum task task) {
    return task <= TASK_DISTILL;
}

static inline bool task_has_data(enum task task) {
    return task < TASK_EXPORT;
}

static inline bool task_is_rl(enum task task) {
    return task >= TASK_PPO && task <= TASK_DISTILL;
}

// Whether a sample without a reward teaches nothing.
static inline bool task_needs_rewards(enum task task) {
    return task_is_rl(task) && task != TASK_DISTILL;
}

enum config_switch { SWITCH_OFF, SWITCH_ON, SWITCH_AUTO };
enum config_device { CONFIG_DEVICE_CPU, CONFIG_DEVICE_CUDA, CONFIG_DEVICE_AUTO };
enum config_init { INIT_PRETRAINED, INIT_RANDOM };
enum config_quantize { QUANTIZE_NONE, QUANTIZE_NF4, QUANTIZE_AUTO };
enum config_too_long {
    CONFIG_TOO_LONG_DROP,
    CONFIG_TOO_LONG_TRUNCATE,
    CONFIG_TOO_LONG_ERROR,
    CONFIG_TOO_LONG_AUTO // drop, but no more than a tenth; it may stay so
};
enum config_schedule { SCHEDULE_CONSTANT, SCHEDULE_LINEAR, SCHEDULE_COSINE };
enum config_warmup { WARMUP_LINEAR, WARMUP_LOG };
enum config_loss {
    CONFIG_LOSS_CLIP,
    CONFIG_LOSS_CISPO,
    CONFIG_LOSS_DPPO,
    CONFIG_LOSS_SIGMOID, // from here on they are DPO's
    CONFIG_LOSS_IPO,
    CONFIG_LOSS_APO_ZERO
};
enum config_average { AVERAGE_TOKEN, AVERAGE_SEQUENCE, AVERAGE_SEQUENCE_SUM, AVERAGE_CONSTANT };
enum config_ratio { RATIO_TOKEN, RATIO_SEQUENCE };
enum config_kl_in { KL_IN_REWARD, KL_IN_LOSS };
enum config_score_at { SCORE_AT_END_TOKEN, SCORE_AT_LAST_TOKEN, SCORE_AT_AUTO };
enum config_best_is { BEST_IS_HIGHEST, BEST_IS_LOWEST, BEST_IS_AUTO };
enum config_builtin { BUILTIN_NUMBER, BUILTIN_EXACT, BUILTIN_REGEX, BUILTIN_LENGTH };
enum config_style { STYLE_TRL, STYLE_VERL, STYLE_OPENRLHF, STYLE_AUTO };

// Each form of reward: its constant, the key that chooses it, its usual concurrency, and whether it
// can give numbers beside its value. A file in coordinator/rewards/ defines KEY_form.
#define REWARD_FORMS(ROW)           \
    ROW(MODEL, model, 1, false)     \
    ROW(BUILTIN, builtin, 1, false) \
    ROW(PYTHON, python, 1, true)    \
    ROW(COMMAND, command, 1, true)  \
    ROW(URL, url, 8, true)
#define FORM_CONSTANT(constant, key, concurrency, extras) FORM_##constant,
// The last is the reward that an environment or an agent gives. No key chooses it.
enum config_reward_form { REWARD_FORMS(FORM_CONSTANT) FORM_AGENT };

// Each advantage: its constant, its name, whether it compares a prompt's samples, and what it does.
// coordinator/rl/advantages.c has its function.
#define ADVANTAGES(ROW)                                                     \
    ROW(GAE, "gae", false, "uses a critic")                                 \
    ROW(GROUP, "group", true, "standardises a prompt's rewards")            \
    ROW(GROUP_MEAN, "group_mean", true, "centres them")                     \
    ROW(LEAVE_ONE_OUT, "leave_one_out", true, "subtracts the others' mean") \
    ROW(RETURN, "return", false, "is the discounted return")
#define ADVANTAGE_CONSTANT(constant, name, groups, help) ADVANTAGE_##constant,
enum config_advantage { ADVANTAGES(ADVANTAGE_CONSTANT) };

struct config_texts {
    const char *const *items; // followed by a NULL, when there are any
    size_t count;
};

struct config_counts {
    const int64_t *items;
    size_t count;
};

struct config_lora {
    int64_t rank; // 0 without LoRA
    double alpha;
    struct config_texts targets; // PEFT's module names; none for every linear layer in the blocks
};

struct config_model {
    const char *path;      // a folder, a checkpoint or a hub name
    const char *tokenizer; // likewise; NULL for the model's own
    enum config_init init;
    enum config_quantize quantize; // auto, which stays so: the model's files decide
    const char *adapter;           // a PEFT folder or hub name
    const char *chat_template;     // the template's text
    json_t *chat_template_kwargs;  // an object, or NULL
    json_t *response_template;     // likewise
    const char *eos_token;
    struct config_lora lora;
    enum config_score_at score_at; // of a reward model; auto, which may stay so
};

struct config_critic {
    struct config_model model; // no path: the first reward model, else the policy's base
    double learning_rate;
    int64_t warmup_steps;
};

struct config_reward {
    enum config_reward_form form;
    const char *name; // never NULL, and unique in the job
    double weight, timeout_seconds;
    int64_t concurrency;

    struct config_model model;

    enum config_builtin builtin;
    const char *pattern; // regex
    int64_t target;      // length, in tokens

    const char *python; // "/folder/file.py:function" or "module:function"
    json_t *kwargs;     // an object, or NULL
    const char *interpreter;
    enum config_style style;

    struct config_texts command;
    const char *directory; // where a Python or command child runs

    const char *url;
};

struct config_rewards {
    struct config_reward *items;
    size_t count;
};

// Exactly one of the first three is set.
struct config_tool {
    const char *python, *verl;
    struct config_texts mcp; // a command, or one URL
    double timeout_seconds;
};

struct config_tools {
    struct config_tool *items;
    size_t count;
};

struct config_environment {
    const char *python;
    double timeout_seconds;
};

struct config_agent {
    const char *python;
    struct config_texts command;
};

struct config_episodes {
    int64_t concurrency;
    double timeout_seconds;
    const char *interpreter, *directory;
};

// A part of data.train's mixture, or one of data.eval's named sets.
struct config_part {
    const char *name; // of a set
    struct config_texts path;
    double weight;
    // Each of these is NULL for that of `data`.
    const char *config, *split, *prompt_template;
    json_t *columns;
};

struct config_mixture {
    struct config_part *items;
    size_t count;
};

struct config_data {
    struct config_texts train, eval, pretrain; // paths, globs and hf:// addresses
    struct config_mixture mixture; // if `train` has weights; that then lists the parts' paths
    struct config_mixture sets;    // likewise if `eval` has names
    const char *config, *split, *eval_split; // of the data sets that are named
    double eval_fraction;
    double slice[2];
    int64_t limit;               // or CONFIG_ALL
    json_t *columns;             // an object of strings, or NULL
    const char *prompt_template; // the template's text
    const char *system;
    enum config_switch chat;               // auto
    int64_t max_prompt_tokens, max_tokens; // auto
    enum config_too_long too_long;         // auto
    bool shuffle;
};

struct config_generation {
    int64_t max_new_tokens;   // auto
    int64_t max_total_tokens; // a limit on prompt + completion, like the model's positions
    double temperature, top_p, min_p;
    int64_t top_k, samples_per_prompt;
    int64_t max_turns;
    struct config_texts stop;
    bool ignore_eos;
    int64_t max_staleness;
    int64_t tensor_parallel; // or CONFIG_AUTO
};

struct config_loss_scale {
    bool dynamic; // if not, the scale stays at `initial`
    double initial, minimum;
    int64_t window, hysteresis;
};

struct config_training {
    int64_t steps;      // auto when `epochs` is set: work it out from them
    double epochs;      // auto when `steps` was given
    int64_t batch_size; // final after config_set_ranks
    int64_t minibatches, passes;
    double learning_rate;
    enum config_schedule schedule; // config_rate_factor reads this and the next six
    int64_t warmup_steps;
    double warmup_ratio;
    enum config_warmup warmup_type;
    double warmup_from, decay_to;
    int64_t schedule_steps;
    double weight_decay, betas[2], eps, max_grad_norm;
    double ema;
    int64_t micro_batch_tokens;   // auto
    enum config_switch recompute; // auto
    struct config_loss_scale loss_scale;
};

struct config_algorithm {
    enum config_loss loss;
    double beta, label_smoothing, sft_coef;
    enum config_advantage advantage;
    enum config_average average;
    enum config_ratio ratio;
    double clip_low, clip_high, dual_clip;
    double kl_coef, kl_target;
    enum config_kl_in kl_in;
    double reward_clip;
    double gamma, lambda, value_clip;
    bool whiten, drop_flat_groups, mask_truncated;
    const char *filter_by; // a selector: see config_selected_reward
    int64_t overlong_tokens;
    double entropy_coef, pretrain_coef, teacher_coef;
};

struct config_sharding {
    int64_t stage;                                            // auto
    enum config_switch offload_optimizer, offload_parameters; // auto
};

struct config_checkpoint {
    int64_t every; // steps; 0 for no checkpoints; auto, which may stay so, for every ten minutes
    int64_t keep;  // or CONFIG_ALL
    const char *best_by;
    enum config_best_is best_is; // auto, which stays so
};

struct config_eval {
    int64_t every;                       // steps; 0 for only the start and the end
    struct config_generation generation; // whole: `generation` with the overrides applied
    struct config_counts pass_at;
    const char *pass_by; // a selector: see config_selected_reward
};

struct config_log {
    int64_t samples;      // for each step, or CONFIG_ALL
    int64_t eval_samples; // for each evaluation of a set, or CONFIG_ALL
    int64_t every;        // steps between progress lines
    bool timing;          // progress shows the split of a step's time
    bool tensorboard, report;
    struct config_texts trackers; // of tracker_names
    const char *interpreter;      // which has their clients
    double flush_seconds;
};

enum { TRACKER_COUNT = 2 };
extern const char *const tracker_names[TRACKER_COUNT + 1]; // ends with NULL

struct config_serve {
    const char *listen;
    int64_t max_sequences; // auto
};

struct config_cluster {
    const char *listen, *leader, *key_file; // NULL unless given
    int64_t nodes, node;
    bool allow_mixed;
    double timeout_seconds;
    int64_t restarts;
};

// DeepSpeed's three batch sizes, 0 where not given, kept until the number of ranks is known.
struct config_batch_rule {
    int64_t total, micro, accumulation;
    bool native; // training.batch_size was given too
};

struct config {
    enum task task;
    const char *output_dir, *resume_from;
    int64_t seed;
    enum config_device device; // auto
    int64_t ranks_per_node;    // auto
    enum dtype dtype;          // auto
    double memory_gb;          // auto
    bool portable_kernels;
    struct config_model model;     // only `score` may have no path
    struct config_model reference; // no path: the starting policy
    struct config_model teacher;   // no path: none
    struct config_critic critic;
    struct config_rewards rewards;
    struct config_tools tools;
    struct config_environment environment;
    struct config_agent agent;
    struct config_episodes episodes;
    struct config_data data;
    struct config_generation generation;
    struct config_training training;
    struct config_algorithm algorithm;
    struct config_sharding sharding;
    struct config_checkpoint checkpoint;
    struct config_eval eval;
    struct config_log log;
    struct config_serve serve;
    struct config_cluster cluster;

    const char *name; // in a pipeline; otherwise NULL
    json_t *given;    // the keys as the user has written them
    struct config_batch_rule batch_rule;
    int64_t inference_tp_size; // DeepSpeed's, where generation.tensor_parallel is not given; or 0
    bool only_evaluates;       // under --evaluate: nothing is trained, whatever the task
};

static inline bool config_has_agent(const struct config *config) {
    return config->agent.python || config->agent.command.count;
}

// Whether the last of its rewards is of FORM_AGENT.
static inline bool config_has_own_reward(const struct config *config) {
    return config->environment.python || config_has_agent(config);
}

// Whether a program runs each sample, which may then have several turns.
static inline bool config_has_episodes(const struct config *config) {
    return config->tools.count || config_has_own_reward(config);
}

// The jobs of one file, in order: one, unless it has a `pipeline`. Owns all that they point to.
struct config_jobs {
    struct config *items;
    size_t count;
    const char *output_dir; // the file's own, which holds a pipeline's folders
    struct buffer notices;  // whole lines for the user; `data` is NULL when there are none
    ARRAY(void *) blocks;
    json_t *values;
};

// Reads and checks the file, with each of `settings` ("KEY.PATH=VALUE") applied in turn. On
// failure there is nothing to free.
bool config_load(const char *path, const char *const *settings, size_t setting_count,
                 struct config_jobs *jobs, struct error *error);
// The same for a job that is only to be planned, which may leave out data.train.
bool config_load_to_plan(const char *path, const char *const *settings, size_t setting_count,
                         struct config_jobs *jobs, struct error *error);
void config_jobs_free(struct config_jobs *jobs);

// The second step of loading, once the number of ranks over all nodes is known: settles
// training.batch_size, which a DeepSpeed config gives for each rank.
bool config_set_ranks(struct config *config, int64_t ranks, struct error *error);

// Every key that the task uses, as a document that loads as the same job. What is still auto is
// written as "auto", and so is `epochs` once `steps` is set. The caller releases it.
json_t *config_to_json(const struct config *config);

// What one start of a job was given.
struct config_start {
    const json_t *resolved; // from config_to_json, with the auto fields filled in
    const json_t *given;
    const json_t *digests; // by key; files that have one are compared by it, and not by their names
};

// Refuses a difference that would make it another experiment, by the name of the key that caused
// it.
bool config_check_resume(const struct config_start *before, const struct config_start *now,
                         struct error *error);

// A part of data.train, with the keys of `data` for those that it leaves out. Without a mixture,
// part 0 is all of data.train.
struct config_part config_train_part(const struct config_data *data, size_t index);

// The same for the sets of data.eval. Files with no name are one set.
size_t config_eval_count(const struct config_data *data);
struct config_part config_eval_part(const struct config_data *data, size_t index);
char *config_eval_key(const struct config_part *set); // data.eval[.NAME], which the caller frees

// The paths of one part after another. The caller frees `items`.
struct config_texts config_mixture_paths(const struct config_mixture *mixture);

// Whether the job trains on how each sample compares with the others of its prompt.
bool config_compares_groups(const struct config *config);

// A selector is a reward's name, or "REWARD/KEY" for a number that the reward gives beside its
// value. Returns the reward's index, or -1, and points `key` at KEY, or at NULL if there is none.
int config_selected_reward(const struct config *config, const char *selector, const char **key);

// What the learning rates are multiplied by after `steps_done` steps. `steps` must be filled in.
double config_rate_factor(const struct config_training *training, int64_t steps_done);

// The JSON Schema, and the reference in Markdown. The caller frees them.
char *config_schema(void);
char *config_reference(void);
