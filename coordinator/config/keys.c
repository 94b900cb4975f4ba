// Defines every key of run.json, and the presets of the RL tasks.
#include "coordinator/config/keys.h"

#define KEY(section, member, kind, default_text, help_text)                          \
    .name = #member, .type = KEY_##kind, .offset = offsetof(struct section, member), \
    .fallback = (default_text), .help = (help_text)
#define CHOICES(...) .choices = ((const char *const[]){__VA_ARGS__, NULL})
#define POSITIVE .above_low = true
#define BELOW_ONE .high = 1, .below_high = true
#define FREE .change = CHANGE_FREELY

#define TRAINING (BIT(TASK_DISTILL + 1) - 1)
#define RL (TRAINING & ~(BIT(TASK_PPO) - 1))
#define SAMPLING (RL | BIT(TASK_GENERATE))
#define DECODING (SAMPLING | BIT(TASK_SERVE))
#define WITH_DATA (BIT(TASK_EXPORT) - 1)

static const char *const task_names[] = {
    "sft",  "reward",      "dpo",     "ppo",      "grpo",  "dapo",   "dr_grpo", "gspo",
    "rloo", "reinforce++", "distill", "generate", "score", "export", "serve",   NULL};
#define FORM_NAME(constant, key, concurrency, extras) #key,
const char *const reward_form_names[] = {REWARD_FORMS(FORM_NAME) NULL};
const char *const builtin_names[] = {"number", "exact", "regex", "length", NULL};
const char *const tracker_names[] = {"wandb", "mlflow", NULL};

const char *task_name(enum task task) {
    return task_names[task];
}

// clang-format off
const struct preset config_presets[] = {
    //                              ppo       grpo     dapo     dr_grpo       gspo        rloo             reinforce++ distill
    {"algorithm.loss",             {"clip",   "clip",  "clip",  "clip",       "clip",     "clip",          "clip",     "clip"}},
    {"algorithm.advantage",        {"gae",    "group", "group", "group_mean", "group",    "leave_one_out", "return",   "group"}},
    {"algorithm.average",          {"token",  "token", "token", "constant",   "sequence", "sequence_sum",  "token",    "token"}},
    {"algorithm.ratio",            {"token",  "token", "token", "token",      "sequence", "token",         "token",    "token"}},
    {"algorithm.clip_low",         {"0.2",    "0.2",   "0.2",   "0.2",        "3e-4",     "0.2",           "0.2",      "0.2"}},
    {"algorithm.clip_high",        {"0.2",    "0.2",   "0.28",  "0.2",        "4e-4",     "0.2",           "0.2",      "0.2"}},
    {"algorithm.kl_coef",          {"0.01",   "0",     "0",     "0",          "0",        "0.05",          "0.01",     "0"}},
    {"algorithm.kl_in",            {"reward", "loss",  "loss",  "loss",       "loss",     "reward",        "reward",   "loss"}},
    {"algorithm.reward_clip",      {"10",     "0",     "0",     "0",          "0",        "0",             "0",        "0"}},
    {"algorithm.drop_flat_groups", {"false",  "false", "true",  "false",      "false",    "false",         "false",    "false"}},
    {"algorithm.teacher_coef",     {"0",      "0",     "0",     "0",          "0",        "0",             "0",        "1"}},
    {"training.minibatches",       {"1",      "1",     "4",     "1",          "4",        "1",             "1",        "1"}},
    {0},
};

const struct loss_preset config_loss_presets[] = {
    {"algorithm.clip_low",  CONFIG_LOSS_CISPO, "1"},
    {"algorithm.clip_high", CONFIG_LOSS_CISPO, "4"},
    {"algorithm.clip_low",  CONFIG_LOSS_DPPO,  "0.15"},
    {"algorithm.clip_high", CONFIG_LOSS_DPPO,  "0.15"},
    {"algorithm.dual_clip", CONFIG_LOSS_DPPO,  "20"},
    {0},
};
// clang-format on

static const struct key lora_keys[] = {
    {KEY(config_lora, rank, INTEGER, "0", "The rank of each update; 0 is off."), .high = 4096,
     .required = true, .aliases = "r dim lora_rank lora_dim"},
    {KEY(config_lora, alpha, REAL, "auto", "Updates are scaled by `alpha` ÷ `rank`."), POSITIVE,
     .usual = "`rank`", .aliases = "lora_alpha"},
    {KEY(config_lora, targets, TEXTS, NULL, "PEFT's module names, such as `q_proj`."),
     .usual = "every linear layer in the blocks", .aliases = "target_modules"},
    {0},
};

// The keys that every model has.
// clang-format off
#define MODEL_KEYS \
    {KEY(config_model, path, SOURCE, NULL, "A folder, a checkpoint or a hub name."), \
     .aliases = "name"}, \
    {KEY(config_model, tokenizer, SOURCE, NULL, "Another folder or hub name for the tokenizer."), \
     .usual = "the model's"}, \
    {KEY(config_model, init, CHOICE, "pretrained", \
         "`random` needs only `config.json` and a tokenizer."), \
     CHOICES("pretrained", "random")}, \
    {KEY(config_model, quantize, CHOICE, "auto", \
         "`nf4` holds the layers' matrices in 4 bits. They must be frozen, as under LoRA."), \
     CHOICES("none", "nf4"), .usual = "as the model is stored", \
     .aliases = "load_in_4bit quantization_config"}, \
    {KEY(config_model, adapter, SOURCE, NULL, "A PEFT LoRA adapter to load with the model.")}, \
    {KEY(config_model, chat_template, TEMPLATE, NULL, "Exported with the model."), \
     .usual = "the model's"}, \
    {KEY(config_model, chat_template_kwargs, OBJECT, NULL, \
         "Variables for the template, such as `{\"enable_thinking\": false}`.")}, \
    {KEY(config_model, eos_token, TEXT, NULL, "The end token. Exported with the model."), \
     .usual = "the model's"}

// The key of a model that is trained.
#define LORA_KEY \
    {KEY(config_model, lora, SECTION, NULL, "Trains low-rank adapters instead of the weights."), \
     .keys = lora_keys, .usual = "off", .aliases = "peft_config"}
// clang-format on

static const struct key policy_keys[] = {
    LORA_KEY,
    MODEL_KEYS,
    {KEY(config_model, response_template, OBJECT, NULL,
         "How tool calls and reasoning are read from a reply, in transformers' format."),
     .usual = "the tokenizer's, else known from the chat template", .tasks = DECODING},
    {0},
};
static const struct key reference_keys[] = {MODEL_KEYS, {0}};

_Static_assert(offsetof(struct config_critic, model) == 0, "a critic starts with its model");
static const struct key critic_keys[] = {
    {KEY(config_critic, learning_rate, REAL, "auto", "The critic's own peak rate."),
     .usual = "1e-5; ten times that with LoRA", .aliases = "lr"},
    {KEY(config_critic, warmup_steps, INTEGER, "0",
         "First steps, in which only the critic trains.")},
    LORA_KEY,
    MODEL_KEYS,
    {0},
};

static const struct key reward_model_keys[] = {
    {KEY(config_model, score_at, CHOICE, "auto",
         "Where the score is read: at the end token, or at the last token that the chat template "
         "writes, as TRL trains it."),
     CHOICES("end_token", "last_token"), .usual = "what the model records, else `end_token`"},
    MODEL_KEYS,
    {0},
};

static const struct key reward_keys[] = {
    {KEY(config_reward, model, MODEL, NULL, "A reward model."), .keys = reward_model_keys,
     .forms = BIT(FORM_MODEL)},
    {KEY(config_reward, builtin, CHOICE, NULL, "A rule that needs no code."),
     .choices = builtin_names, .forms = BIT(FORM_BUILTIN)},
    {KEY(config_reward, python, FUNCTION, NULL, "A TRL, verl or OpenRLHF reward function."),
     .forms = BIT(FORM_PYTHON)},
    {KEY(config_reward, command, WORDS, NULL,
         "A program and its arguments. It reads and writes a JSON line for each sample."),
     .forms = BIT(FORM_COMMAND)},
    {KEY(config_reward, url, TEXT, NULL, "A server that speaks OpenRLHF's protocol."),
     .forms = BIT(FORM_URL), FREE},
    {KEY(config_reward, name, TEXT, NULL, "Its name in the metrics."),
     .usual = "the rule's, function's or form's name", FREE},
    {KEY(config_reward, weight, REAL, "1", "Its factor in the sum."), .low = -1e9, .high = 1e9},
    {KEY(config_reward, timeout_seconds, REAL, "300", "The time allowed for one call."), POSITIVE,
     .high = 1e6, FREE},
    {KEY(config_reward, concurrency, INTEGER, "auto", "Child processes or requests at once."),
     .low = 1, .high = 1024, .usual = "8 for `url`, else 1", FREE},
    {KEY(config_reward, pattern, TEXT, NULL, "What `regex` looks for, in PCRE2 syntax."),
     .forms = BIT(FORM_BUILTIN)},
    {KEY(config_reward, target, INTEGER, "0",
         "The length in tokens that `length` aims at; 0 is none."),
     .forms = BIT(FORM_BUILTIN)},
    {KEY(config_reward, kwargs, OBJECT, NULL, "More arguments for the function."),
     .forms = BIT(FORM_PYTHON)},
    {KEY(config_reward, interpreter, PROGRAM, "python3", "The Python that runs the function."),
     .forms = BIT(FORM_PYTHON), FREE},
    {KEY(config_reward, style, CHOICE, "auto", "Whose calling convention the function follows."),
     CHOICES("trl", "verl", "openrlhf"), .usual = "told from its parameters",
     .forms = BIT(FORM_PYTHON)},
    {KEY(config_reward, directory, PATH, ".", "The child's working directory."),
     .usual = "where relative paths start", .forms = BIT(FORM_PYTHON) | BIT(FORM_COMMAND),
     .aliases = "cwd"},
    {0},
};

static const struct key tool_keys[] = {
    {KEY(config_tool, python, FUNCTION, NULL,
         "A function with type hints and a docstring, as TRL takes it.")},
    {KEY(config_tool, verl, PATH, NULL, "verl's YAML file of tool classes."),
     .aliases = "tool_config_path"},
    {KEY(config_tool, mcp, TEXTS, NULL, "An MCP server: its command as a list, or its URL."), FREE},
    {KEY(config_tool, timeout_seconds, REAL, "60", "The time allowed for one call of a tool."),
     POSITIVE, .high = 1e6, FREE},
    {0},
};

static const struct key environment_keys[] = {
    {KEY(config_environment, python, FUNCTION, NULL,
         "TRL's `environment_factory`, or OpenRLHF's agent class."),
     .required = true},
    {KEY(config_environment, timeout_seconds, REAL, "300",
         "The time allowed for one call of any of its methods."),
     POSITIVE, .high = 1e6, FREE},
    {0},
};

static const struct key agent_keys[] = {
    {KEY(config_agent, python, FUNCTION, NULL,
         "Gets those of `row`, `base_url`, `api_key` and `model` that it names.")},
    {KEY(config_agent, command, WORDS, NULL,
         "Gets the row on standard input, and `OPENAI_BASE_URL` and `OPENAI_API_KEY`.")},
    {0},
};

static const struct key episodes_keys[] = {
    {KEY(config_episodes, concurrency, INTEGER, "auto", "Episodes at once, each in a process."),
     .low = 1, .high = 4096, .usual = "512, or 64 for a command"},
    {KEY(config_episodes, timeout_seconds, REAL, "1800",
         "The time allowed for an episode, apart from its waits for the model."),
     POSITIVE, .high = 1e6},
    {KEY(config_episodes, interpreter, PROGRAM, "python3", "The Python that runs the user's code."),
     FREE},
    {KEY(config_episodes, directory, PATH, ".", "The working directory of that code."),
     .usual = "where relative paths start"},
    {0},
};

static const struct key part_keys[] = {
    {KEY(config_part, path, FILES, NULL, "One part of a mixture."), .required = true},
    {KEY(config_part, weight, REAL, NULL,
         "Its share of the rows that are drawn is in proportion to this."),
     POSITIVE, .required = true, .aliases = "probability prob ratio"},
    {KEY(config_part, config, TEXT, NULL, "The part's own config."), .usual = "`data.config`",
     .aliases = "name subset"},
    {KEY(config_part, split, TEXT, NULL, "The part's own split."), .usual = "`data.split`"},
    {KEY(config_part, columns, NAMES, NULL, "The part's own renames."), .usual = "`data.columns`"},
    {KEY(config_part, prompt_template, TEMPLATE, NULL, "The part's own template."),
     .usual = "`data.prompt_template`"},
    {0},
};

static const struct key set_keys[] = {
    {KEY(config_part, path, FILES, NULL, "The rows of one named set."), .required = true},
    {KEY(config_part, config, TEXT, NULL, "The set's own config."), .usual = "`data.config`",
     .aliases = "name subset"},
    {KEY(config_part, split, TEXT, NULL, "The set's own split."), .usual = "`data.eval_split`"},
    {KEY(config_part, columns, NAMES, NULL, "The set's own renames."), .usual = "`data.columns`"},
    {KEY(config_part, prompt_template, TEMPLATE, NULL, "The set's own template."),
     .usual = "`data.prompt_template`"},
    {0},
};

_Static_assert(offsetof(struct config_data, train) == 0, "KEY_ROWS reaches all of `data`");
static const struct key data_keys[] = {
    {KEY(config_data, train, ROWS, NULL, "The rows to train on, generate from or score."),
     .keys = part_keys, .usual = "required",
     .aliases = "dataset dataset_name train_files train_file"},
    {.name = "eval",
     .type = KEY_SETS,
     .help = "Held-out rows. In an object, each name has its files, or the keys below.",
     .keys = set_keys,
     .tasks = TRAINING,
     FREE,
     .aliases = "val_files validation test"},
    {KEY(config_data, config, TEXT, NULL, "The config of a data set that `train` or `eval` names."),
     .usual = "its default", .aliases = "dataset_config subset"},
    {KEY(config_data, split, TEXT, "train", "The split of a data set that `train` names."),
     .aliases = "dataset_train_split"},
    {KEY(config_data, eval_split, TEXT, "test", "The split of a data set that `eval` names."),
     .tasks = TRAINING, FREE, .aliases = "dataset_test_split"},
    {KEY(config_data, eval_fraction, REAL, "0",
         "The share of rows held out when there is no `eval`."),
     BELOW_ONE, .tasks = TRAINING},
    {KEY(config_data, slice, PAIR, "[0, 1]", "The part of one seeded shuffle of the rows to use."),
     .high = 1},
    {KEY(config_data, limit, INTEGER, "all", "Uses only this many rows, from the first."), .low = 1,
     .takes_all = true},
    {KEY(config_data, columns, NAMES, NULL,
         "Renames, as dotted paths: `{\"answer\": \"reward_model.ground_truth\"}`.")},
    {KEY(config_data, prompt_template, TEMPLATE, NULL,
         "Makes the prompt from a row's columns: `Question: {{ question }}`."),
     .aliases = "formatting_func input_template"},
    {KEY(config_data, system, TEXT, NULL, "A system message for rows that have none."),
     .aliases = "system_prompt"},
    {KEY(config_data, chat, SWITCH, "auto",
         "Whether a string prompt becomes a user turn of the chat template, or stays raw."),
     .usual = "required if the tokenizer has a template", .aliases = "apply_chat_template"},
    {KEY(config_data, max_prompt_tokens, INTEGER, "auto", "The longest prompt."), .low = 1,
     .usual = "512, shrunk to fit the model",
     .aliases = "max_prompt_length max_prompt_seq_len prompt_max_len"},
    {KEY(config_data, max_tokens, INTEGER, "auto",
         "The longest whole `sft`, `reward`, `dpo` or `score` row."),
     .low = 2, .usual = "1024, shrunk to fit the model",
     .aliases = "max_length max_seq_len max_seq_length"},
    {KEY(config_data, too_long, CHOICE, "auto",
         "What happens to a longer row. Truncated, a prompt loses its start, a completion its "
         "end."),
     CHOICES("drop", "truncate", "error"), .usual = "drop, but refuse to drop over a tenth"},
    {KEY(config_data, shuffle, BOOLEAN, "true", "Takes the rows in a new order in each epoch."),
     .tasks = TRAINING},
    {KEY(config_data, pretrain, FILES, NULL,
         "Text mixed in with weight `algorithm.pretrain_coef`."),
     .tasks = RL},
    {0},
};

static const struct key generation_keys[] = {
    {KEY(config_generation, max_new_tokens, INTEGER, "auto", "The longest completion."), .low = 1,
     .usual = "1024, shrunk to fit the model; in `serve`, all the room", .tasks = DECODING,
     .aliases = "max_completion_length max_response_length max_answer_seq_len max_tokens"},
    {KEY(config_generation, max_total_tokens, INTEGER, "0",
         "A limit on prompt and completion together, beside the model's own; 0 is none, or 8192 in "
         "`serve`."),
     .tasks = DECODING},
    {KEY(config_generation, max_turns, INTEGER, "0",
         "The assistant's turns in an episode; 0 is the limit of 1024."),
     .high = 1024, .tasks = SAMPLING, .aliases = "max_assistant_turns max_tool_calling_iterations"},
    {KEY(config_generation, temperature, REAL, "1", "Divides the logits; 0 is greedy."),
     .high = 1000},
    {KEY(config_generation, top_p, REAL, "1",
         "Samples from the likeliest tokens that have this much probability."),
     POSITIVE, .high = 1, .tasks = DECODING},
    {KEY(config_generation, top_k, INTEGER, "0", "Samples from this many tokens; 0 is all."),
     .tasks = DECODING},
    {KEY(config_generation, min_p, REAL, "0",
         "Samples from the tokens that are at least this many times as likely as the likeliest."),
     .high = 1, .tasks = DECODING},
    {KEY(config_generation, samples_per_prompt, INTEGER, "auto", "The size of a group."), .low = 1,
     .high = 65536, .usual = "8 with rewards and a group advantage, else 1", .tasks = SAMPLING,
     .aliases = "n num_generations n_samples_per_prompt group_size"},
    {KEY(config_generation, stop, TEXTS, NULL, "Strings that end a completion, as end tokens do."),
     .tasks = DECODING},
    {KEY(config_generation, ignore_eos, BOOLEAN, "false", "Goes on past end tokens."),
     .tasks = DECODING},
    {KEY(config_generation, max_staleness, INTEGER, "0",
         "Steps by which a sample may be begun before the one that trains on it."),
     .high = 16, .tasks = RL},
    {KEY(config_generation, tensor_parallel, INTEGER, "1",
         "Ranks that share one copy of the policy while generating. `auto` lets the planner "
         "choose."),
     .low = 1, .high = 1024, .takes_auto = true, .tasks = DECODING, FREE,
     .aliases = "tensor_parallel_size tensor_model_parallel_size vllm_tensor_parallel_size"},
    {0},
};

static const struct key loss_scale_keys[] = {
    {KEY(config_loss_scale, dynamic, BOOLEAN, "true", "Whether the scale adapts.")},
    {KEY(config_loss_scale, initial, REAL, "65536", "The first scale."), POSITIVE},
    {KEY(config_loss_scale, minimum, REAL, "1", "An overflow at this scale ends the job."),
     POSITIVE},
    {KEY(config_loss_scale, window, INTEGER, "1000", "Clean updates before the scale doubles."),
     .low = 1},
    {KEY(config_loss_scale, hysteresis, INTEGER, "2", "Overflows before the scale halves."),
     .low = 1},
    {0},
};

static const struct key training_keys[] = {
    {KEY(config_training, steps, INTEGER, "auto", "The length of the job, instead of `epochs`."),
     .low = 1, .usual = "from `epochs`", .tasks = TRAINING, .change = CHANGE_UPWARD,
     .aliases = "max_steps"},
    {KEY(config_training, epochs, REAL, "auto", "Times through the rows, instead of `steps`."),
     POSITIVE, .high = 1e6, .usual = "1", .tasks = TRAINING, .change = CHANGE_UPWARD,
     .aliases = "num_train_epochs num_epochs total_epochs"},
    {KEY(config_training, batch_size, INTEGER, "32",
         "Rows in a step, over all ranks. In RL these are prompts, not samples."),
     .low = 1, .high = 1 << 24, .aliases = "train_batch_size per_device_train_batch_size"},
    {KEY(config_training, minibatches, INTEGER, "1", "Updates in one pass over a step's samples."),
     .low = 1, .tasks = RL},
    {KEY(config_training, passes, INTEGER, "1", "Passes over a step's samples."), .low = 1,
     .tasks = RL, .aliases = "ppo_epochs num_ppo_epochs num_iterations"},
    {KEY(config_training, learning_rate, REAL, "auto", "The peak rate."),
     .usual = "2e-5 in `sft` and `reward`, else 1e-6; ten times that with LoRA", .tasks = TRAINING,
     .aliases = "lr"},
    {KEY(config_training, schedule, CHOICE, "constant", "How the rate falls after the warm-up."),
     CHOICES("constant", "linear", "cosine"), .tasks = TRAINING,
     .aliases = "scheduler lr_scheduler_type"},
    {KEY(config_training, warmup_steps, INTEGER, "0", "Steps over which the rate rises."),
     .tasks = TRAINING, .aliases = "num_warmup_steps"},
    {KEY(config_training, warmup_ratio, REAL, "0",
         "The share of the schedule, rounded up to steps, instead of `warmup_steps`."),
     .high = 1, .tasks = TRAINING, .aliases = "lr_warmup_ratio lr_warmup_steps_ratio"},
    {KEY(config_training, warmup_type, CHOICE, "linear",
         "After u of W steps the rise is u ÷ W, or ln(u + 1) ÷ ln W."),
     CHOICES("linear", "log"), .tasks = TRAINING},
    {KEY(config_training, warmup_from, REAL, "0",
         "The share of the peak at which the rise starts."),
     .high = 1, .tasks = TRAINING},
    {KEY(config_training, decay_to, REAL, "0", "The share of the peak at which the fall ends."),
     .high = 1, .tasks = TRAINING},
    {KEY(config_training, schedule_steps, INTEGER, "0",
         "The step at which the fall ends; 0 is the job's last."),
     .tasks = TRAINING},
    {KEY(config_training, weight_decay, REAL, "0", "AdamW's decay, which spares biases and norms."),
     .tasks = TRAINING},
    {KEY(config_training, betas, PAIR, "[0.9, 0.95]", "AdamW's decay of its two moments."),
     BELOW_ONE, .tasks = TRAINING, .aliases = "adam_beta1 adam_beta2"},
    {KEY(config_training, eps, REAL, "1e-8", "AdamW's epsilon."), POSITIVE, .tasks = TRAINING,
     .aliases = "adam_epsilon"},
    {KEY(config_training, max_grad_norm, REAL, "1", "Clips the gradient's global norm; 0 is off."),
     .tasks = TRAINING, .aliases = "gradient_clipping grad_clip"},
    {KEY(config_training, ema, REAL, "0", "The decay of an averaged copy of the model; 0 is off."),
     BELOW_ONE, .tasks = TRAINING},
    {KEY(config_training, micro_batch_tokens, INTEGER, "auto",
         "Tokens that a rank works on at once."),
     .low = 1, .usual = "planned", FREE, .aliases = "micro_batch_size gradient_accumulation_steps"},
    {KEY(config_training, recompute, SWITCH, "auto", "Recomputes activations to save memory."),
     .usual = "planned", FREE, .aliases = "gradient_checkpointing"},
    {KEY(config_training, loss_scale, SECTION, NULL, "Loss scaling, for `fp16` only."),
     .keys = loss_scale_keys, .tasks = TRAINING},
    {0},
};

#define ADVANTAGE_NAME(constant, name, groups, help) name,
#define ADVANTAGE_HELP(constant, name, groups, help) " `" name "` " help "."
static const char *const advantage_names[] = {ADVANTAGES(ADVANTAGE_NAME) NULL};

static const struct key algorithm_keys[] = {
    {KEY(config_algorithm, loss, CHOICE, "sigmoid",
         "The first three are RL's, and the others DPO's, whose default is `sigmoid`."),
     CHOICES("clip", "cispo", "dppo", "sigmoid", "ipo", "apo_zero"),
     .aliases = "loss_type loss_mode policy_loss"},
    {KEY(config_algorithm, beta, REAL, "0.1", "The strength of the tie to the reference."),
     POSITIVE, .tasks = BIT(TASK_DPO)},
    {KEY(config_algorithm, label_smoothing, REAL, "0",
         "The share of pairs taken to be mislabelled."),
     .high = 0.5, .below_high = true, .tasks = BIT(TASK_DPO)},
    {KEY(config_algorithm, sft_coef, REAL, "0", "The weight of the `sft` loss on the chosen side."),
     .tasks = BIT(TASK_DPO), .aliases = "rpo_alpha nll_loss_coef"},
    {KEY(config_algorithm, advantage, CHOICE, NULL,
         "How rewards become advantages." ADVANTAGES(ADVANTAGE_HELP)),
     .choices = advantage_names, .tasks = RL, .aliases = "adv_estimator advantage_estimator"},
    {KEY(config_algorithm, average, CHOICE, NULL,
         "The summed loss is divided by the tokens (`token`), the samples (`sequence_sum`) or "
         "samples × `max_new_tokens` (`constant`). `sequence` averages each sample's mean."),
     CHOICES("token", "sequence", "sequence_sum", "constant"), .tasks = RL,
     .aliases = "loss_agg_mode"},
    {KEY(config_algorithm, ratio, CHOICE, NULL,
         "The probability ratio is each token's, or a completion's geometric mean."),
     CHOICES("token", "sequence"), .tasks = RL, .aliases = "importance_sampling_level"},
    {KEY(config_algorithm, clip_low, REAL, NULL,
         "The ratio is clipped at 1 − this. Under `dppo`, how far a probability may fall."),
     .high = 1, .tasks = RL, .aliases = "epsilon cliprange clip_ratio clip"},
    {KEY(config_algorithm, clip_high, REAL, NULL,
         "The ratio is clipped at 1 + this. Under `dppo`, how far a probability may rise."),
     .tasks = RL, .aliases = "epsilon_high"},
    {KEY(config_algorithm, dual_clip, REAL, "0",
         "Caps the loss at this multiple, above 1, of a negative advantage; 0 is off. Under `dppo` "
         "it caps the ratio."),
     .tasks = RL},
    {KEY(config_algorithm, kl_coef, REAL, NULL,
         "The weight of the KL divergence from the reference."),
     .tasks = RL, .aliases = "kl_ctl init_kl_coef kl_loss_coef"},
    {KEY(config_algorithm, kl_in, CHOICE, NULL, "Where the KL term goes."),
     CHOICES("reward", "loss"), .tasks = RL},
    {KEY(config_algorithm, kl_target, REAL, "0", "Adapts `kl_coef` to reach this KL; 0 is off."),
     .tasks = RL, .aliases = "target_kl"},
    {KEY(config_algorithm, reward_clip, REAL, NULL,
         "Clamps a sample's reward to ± this; 0 is off."),
     .tasks = RL},
    {KEY(config_algorithm, gamma, REAL, "1", "The discount of `gae` and `return`."), .high = 1,
     .tasks = RL},
    {KEY(config_algorithm, lambda, REAL, "1", "The λ of `gae`."), .high = 1, .tasks = RL,
     .aliases = "lam"},
    {KEY(config_algorithm, whiten, BOOLEAN, "true",
         "Normalises `gae` and `return` over the step's tokens."),
     .tasks = RL},
    {KEY(config_algorithm, value_clip, REAL, "0.2", "How far a value may move from its old one."),
     POSITIVE, .tasks = RL, .aliases = "cliprange_value"},
    {KEY(config_algorithm, drop_flat_groups, BOOLEAN, NULL,
         "Replaces groups whose rewards are all equal with new prompts, for up to 10 rounds."),
     .tasks = RL},
    {KEY(config_algorithm, filter_by, TEXT, NULL,
         "The reward's name, or `REWARD/KEY`, whose values decide whether a group is flat."),
     .usual = "the sum of the rewards", .tasks = RL, .aliases = "filter_groups metric"},
    {KEY(config_algorithm, overlong_tokens, INTEGER, "0",
         "The reward falls by up to 1 over this many tokens before `max_new_tokens`; 0 is off."),
     .tasks = RL},
    {KEY(config_algorithm, mask_truncated, BOOLEAN, "false",
         "Leaves samples that hit the length limit out of the loss."),
     .tasks = RL, .aliases = "mask_truncated_completions"},
    {KEY(config_algorithm, entropy_coef, REAL, "0", "The weight of a bonus for entropy."),
     .tasks = RL},
    {KEY(config_algorithm, pretrain_coef, REAL, "0", "The weight of the loss on `data.pretrain`."),
     .tasks = RL, .aliases = "unsup_coef ptx_coef"},
    {KEY(config_algorithm, teacher_coef, REAL, "0",
         "A token's advantage gains this times the teacher's log-prob less the sampler's."),
     .tasks = RL, .aliases = "distillation_loss_coef opd_kl_coef"},
    {0},
};

static const struct key sharding_keys[] = {
    {KEY(config_sharding, stage, INTEGER, "auto",
         "As in ZeRO: 1 shards the optimizer's state, 2 also gradients, 3 also weights."),
     .high = 3, .usual = "planned", .aliases = "zero_stage"},
    {KEY(config_sharding, offload_optimizer, SWITCH, "auto",
         "Keeps the optimizer's state in host memory."),
     .usual = "planned"},
    {KEY(config_sharding, offload_parameters, SWITCH, "auto", "Keeps the weights in host memory."),
     .usual = "planned", .aliases = "offload_param"},
    {0},
};

static const struct key checkpoint_keys[] = {
    {KEY(config_checkpoint, every, INTEGER, "auto", "Steps between checkpoints; 0 turns them off."),
     .usual = "every 10 minutes and at the end", .aliases = "save_steps save_freq"},
    {KEY(config_checkpoint, keep, INTEGER, "2", "How many to keep, beside the best by evaluation."),
     .low = 1, .takes_all = true, .aliases = "save_total_limit"},
    {KEY(config_checkpoint, best_by, TEXT, NULL,
         "The figure of `eval.jsonl` that ranks them, such as `accuracy`, `pass_at/1` or "
         "`SET/reward`."),
     .usual = "the first set's `reward`, else `teacher_kl`, else `loss`",
     .aliases = "metric_for_best_model"},
    {KEY(config_checkpoint, best_is, CHOICE, "auto", "Which value of that figure is best."),
     CHOICES("highest", "lowest"),
     .usual = "`lowest` for `loss`, `perplexity` and `teacher_kl`, else `highest`",
     .aliases = "greater_is_better"},
    {0},
};

static const struct key eval_keys[] = {
    {KEY(config_eval, every, INTEGER, "0",
         "Steps between evaluations; 0 is only the start and the end."),
     .tasks = TRAINING, .aliases = "eval_steps test_freq"},
    {KEY(config_eval, generation, SECTION, NULL, "Overrides `generation` in evaluations."),
     .keys = generation_keys,
     .usual = "as `generation`, with one sample, or as many as `pass_at` needs", .tasks = RL},
    {KEY(config_eval, pass_at, COUNTS, NULL, "The values of k for the unbiased pass@k."), .low = 1,
     .high = 65536, .tasks = SAMPLING},
    {KEY(config_eval, pass_by, TEXT, NULL,
         "The reward's name, or `REWARD/KEY`, that is above 0 when a sample passes."),
     .usual = "the sum of the rewards", .tasks = SAMPLING},
    {0},
};

static const struct key log_keys[] = {
    {KEY(config_log, samples, INTEGER, "4", "Samples written for each step."), .takes_all = true},
    {KEY(config_log, eval_samples, INTEGER, "all", "Samples written for each evaluation of a set."),
     .takes_all = true, .tasks = RL},
    {KEY(config_log, every, INTEGER, "1", "Steps between progress lines, when not on a terminal."),
     .low = 1, .aliases = "logging_steps"},
    {KEY(config_log, timing, BOOLEAN, "true", "Shows where each step's time went.")},
    {KEY(config_log, tensorboard, BOOLEAN, "true", "Writes `tensorboard/`.")},
    {KEY(config_log, report, BOOLEAN, "true", "Writes `report.html`.")},
    {KEY(config_log, trackers, TEXTS, NULL, "Where each step's figures are sent."),
     .choices = tracker_names, .tasks = WITH_DATA, .aliases = "report_to logger"},
    {KEY(config_log, interpreter, PROGRAM, "python3",
         "The Python that has the trackers' clients.")},
    {KEY(config_log, flush_seconds, REAL, "120", "The longest wait for trackers at the job's end."),
     .high = 1e6},
    {0},
};

static const struct key serve_keys[] = {
    {KEY(config_serve, listen, TEXT, "127.0.0.1:8000",
         "`HOST:PORT`; port 0 takes any that is free.")},
    {KEY(config_serve, max_sequences, INTEGER, "auto",
         "Replies that a rank samples at once, which sizes its KV cache. More wait their turn."),
     .low = 1, .high = 65536, .usual = "256 on CUDA, 8 on the CPU", .aliases = "max_num_seqs"},
    {0},
};

static const struct key cluster_keys[] = {
    {KEY(config_cluster, listen, TEXT, NULL,
         "`tcp://HOST:PORT`, where node 0 takes calls from other hosts."),
     .usual = "off, or `leader` if there are several nodes"},
    {KEY(config_cluster, nodes, INTEGER, "auto", "Hosts, each of which runs the same command."),
     .low = 1, .high = 1024, .usual = "from Slurm or torchrun, or 1",
     .aliases = "nnodes num_nodes"},
    {KEY(config_cluster, node, INTEGER, "auto", "Which of them this is. Node 0 leads."),
     .high = 1023, .usual = "from Slurm or torchrun", .aliases = "node_rank"},
    {KEY(config_cluster, leader, TEXT, NULL, "`tcp://HOST:PORT`, where the others call node 0."),
     .usual = "`listen`, or from Slurm or torchrun", .aliases = "master_addr"},
    {KEY(config_cluster, key_file, PATH, NULL,
         "The key that callers need. Node 0 makes it if it is missing."),
     .usual = "`job.key` in `output_dir`"},
    {KEY(config_cluster, allow_mixed, BOOLEAN, "false",
         "Admits workers of another build or device, whose numbers may differ.")},
    {KEY(config_cluster, timeout_seconds, REAL, "60",
         "A process silent this long is treated as dead."),
     POSITIVE, .high = 1e6},
    {KEY(config_cluster, restarts, INTEGER, "3",
         "Restarts at one place before the job gives up; 0 ends it at the first death."),
     .aliases = "max_restarts"},
    {0},
};

const struct key config_keys[] = {
    {KEY(config, task, CHOICE, NULL, "What the job does. The last four train nothing."),
     .choices = task_names, .required = true},
    {KEY(config, output_dir, PATH, NULL, "The folder for all that the job writes."),
     .required = true, FREE, .aliases = "output out"},
    {KEY(config, resume_from, PATH, NULL,
         "Another job's checkpoint, to go on from with its optimizer, step and place in the data."),
     .tasks = TRAINING, .aliases = "resume_from_checkpoint resume_from_path"},
    {KEY(config, seed, INTEGER, "0", "Decides random weights, the order of rows and the samples."),
     .high = 0x1p53},
    {KEY(config, device, CHOICE, "auto", "A GPU that is present but unusable is an error."),
     CHOICES("cpu", "cuda"), .usual = "`cuda` if there is a GPU", FREE},
    {KEY(config, ranks_per_node, INTEGER, "auto", "Ranks on each host, one for each GPU."),
     .low = 1, .high = 1024, .usual = "the visible GPUs, or 1", FREE,
     .aliases = "ranks gpus num_gpus nproc_per_node"},
    {KEY(config, dtype, CHOICE, "auto", "The type of weights and activations."),
     CHOICES("fp32", "bf16", "fp16"), .usual = "`bf16` on CUDA, `fp32` on the CPU",
     .aliases = "torch_dtype precision"},
    {KEY(config, memory_gb, REAL, "auto", "The budget for each rank, in GiB."), POSITIVE,
     .high = 1e6, .usual = "what the device has free", FREE},
    {KEY(config, portable_kernels, BOOLEAN, "false",
         "Leaves out the kernels for Hopper, or for AVX2 and AVX-512."),
     FREE},
    {KEY(config, model, MODEL, NULL, "The model to train or run."), .keys = policy_keys,
     .usual = "required", .aliases = "model_name_or_path model_name policy actor"},
    {KEY(config, reference, MODEL, NULL, "What KL is measured from. Loaded only when used."),
     .keys = reference_keys, .usual = "the starting policy", .tasks = RL | BIT(TASK_DPO),
     .aliases = "ref_model"},
    {KEY(config, teacher, MODEL, NULL, "The model to distil, which has the policy's vocabulary."),
     .keys = reference_keys, .usual = "required in `distill`", .tasks = RL,
     .aliases = "teacher_model teacher_model_name_or_path"},
    {KEY(config, critic, MODEL, NULL, "The value model of `gae`."), .keys = critic_keys,
     .usual = "the first reward model, else the policy's base with a new head", .tasks = RL,
     .aliases = "value_model"},
    {KEY(config, rewards, REWARDS, NULL,
         "Summed. Each has one of `model`, `builtin`, `python`, `command` and `url`."),
     .keys = reward_keys, .tasks = SAMPLING | BIT(TASK_SCORE),
     .aliases = "reward_model reward_funcs"},
    {KEY(config, tools, TOOLS, NULL,
         "What the model may call. Each has one of `python`, `verl` and `mcp`."),
     .keys = tool_keys, .tasks = SAMPLING},
    {KEY(config, environment, SECTION, NULL,
         "An object for each episode, which answers the model."),
     .keys = environment_keys, .tasks = SAMPLING, .aliases = "environment_factory agent_func_path"},
    {KEY(config, agent, SECTION, NULL, "A program that runs each episode, through OpenAI's API."),
     .keys = agent_keys, .tasks = SAMPLING,
     .aliases = "rollout_func agent_loop agent_loop_config_path"},
    {KEY(config, episodes, SECTION, NULL, "How tools, an environment or an agent are run."),
     .keys = episodes_keys, .tasks = SAMPLING, FREE},
    {KEY(config, data, SECTION, NULL, "Where the rows come from, and how they become tokens."),
     .keys = data_keys, .tasks = WITH_DATA},
    {KEY(config, generation, SECTION, NULL, "How completions are sampled."),
     .keys = generation_keys, .tasks = DECODING | BIT(TASK_SCORE)},
    {KEY(config, training, SECTION, NULL, "Batches and the optimizer."), .keys = training_keys},
    {KEY(config, algorithm, SECTION, NULL, "The loss of `dpo` and of the RL tasks."),
     .keys = algorithm_keys, .tasks = RL | BIT(TASK_DPO)},
    {KEY(config, sharding, SECTION, NULL, "Where weights, gradients and optimizer state live."),
     .keys = sharding_keys, FREE},
    {KEY(config, checkpoint, SECTION, NULL, "What the job can resume from."),
     .keys = checkpoint_keys, .tasks = TRAINING, FREE},
    {KEY(config, eval, SECTION, NULL, "Evaluation on held-out rows."), .keys = eval_keys,
     .tasks = TRAINING | BIT(TASK_GENERATE), FREE},
    {KEY(config, log, SECTION, NULL, "What the job shows and writes as it runs."), .keys = log_keys,
     FREE},
    {KEY(config, serve, SECTION, NULL, "The HTTP server."), .keys = serve_keys,
     .tasks = BIT(TASK_SERVE), FREE},
    {KEY(config, cluster, SECTION, NULL,
         "Several hosts, and the supervision of the job's processes."),
     .keys = cluster_keys, FREE},
    {.name = "deepspeed",
     .type = KEY_IMPORT,
     .help = "A DeepSpeed config, which sets the keys here.",
     .aliases = "ds_config deepspeed_config"},
    {.name = "pipeline",
     .type = KEY_JOBS,
     .help = "Jobs to run in order. Each has a `name`, and overrides the other keys."},
    {.name = "$schema", .type = KEY_REMARK, .help = "Tells an editor where `run.schema.json` is."},
    {0},
};
