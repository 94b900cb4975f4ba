// What newcomers get wrong. Each mistake exits with 2, gives its cause and a hint, and writes
// nothing.
#include "common/base/file.h"
#include "tests/jobs/oracle.h"

// A change to a job that is right. `model` is a copy of a model, `rows.jsonl` holds its data.
struct mistake {
    const char *cause;
    const char *settings;
    const char *file, *contents; // written over, or removed if there are no contents
    const char *old;             // if set, only this text of the file is replaced
    off_t bytes;                 // if set, the file is cut to this length
};

static void damage(struct mistake mistake) {
    const char *path = scratch_path(mistake.file);
    if (mistake.bytes) {
        cr_assert(truncate(path, mistake.bytes) == 0);
    } else if (mistake.old) {
        const char *text = file_text(path), *found = strstr(text, mistake.old);
        cr_assert(found, "%s has no %s", mistake.file, mistake.old);
        scratch_file(mistake.file, formatted("%.*s%s%s", (int)(found - text), text,
                                             mistake.contents, found + strlen(mistake.old)));
    } else if (mistake.contents) {
        scratch_file(mistake.file, mistake.contents);
    } else {
        cr_assert(unlink(path) == 0);
    }
}

#define ROW "{\"prompt\": \"One and one?\", \"completion\": \"2\"}\n"

static void assert_explained(struct mistake mistake) {
    cr_assert(setenv("HF_HUB_OFFLINE", "1", 1) == 0 &&
              setenv("HF_HOME", scratch_path("hub"), 1) == 0);
    model_copy("models/llama", "model");
    scratch_file("rows.jsonl", ROW ROW);
    struct job *job = job_new(
        "run", "{'task': 'sft', 'model': {'path': 'model'}, 'data': {'train': 'rows.jsonl'}}");
    if (mistake.file)
        damage(mistake);
    job_fails(job_set(job, "%s", mistake.settings ? mistake.settings : ""), 2, mistake.cause);
    cr_assert(strstr(job_stderr(job), "\nhint: "), "no hint after %s", job_stderr(job));
    cr_assert(!path_exists(scratch_path("run")), "it wrote to output_dir");
}

#define MISTAKE(name, ...)                                        \
    Test(mistake, name) {                                         \
        assert_explained((struct mistake){.cause = __VA_ARGS__}); \
    }
#define REPLACE(path, text, replacement) .file = (path), .old = (text), .contents = (replacement)
#define WRITE(path, text) .file = (path), .contents = (text)
#define SET(text) .settings = (text)
#define GRPO "task=grpo rewards=[{'builtin':'length'}] "
#define REWARD(entry) SET("task=grpo rewards=[" entry "]")

// run.json
MISTAKE(no_run_json, "run.json", .file = "run.json")
MISTAKE(a_trailing_comma, "trailing comma", REPLACE("run.json", ".jsonl\"", ".jsonl\","))
MISTAKE(a_comment, "comments", REPLACE("run.json", "\"task\"", "// which\n\"task\""))
MISTAKE(yaml, "line 1", WRITE("run.json", "task: sft\nmodel: model\n"))
MISTAKE(no_task, "task", REPLACE("run.json", "\"task\": \"sft\",", ""))
MISTAKE(a_misspelt_task, "gpro", SET("task=gpro"))
MISTAKE(a_misspelt_key, "learning_rte", SET("training.learning_rte=1e-5"))
MISTAKE(another_trainers_key, "per_device_train_batch_size", SET("per_device_train_batch_size=4"))
MISTAKE(a_number_in_words, "training.steps", SET("training.steps=ten"))
MISTAKE(a_negative_rate, "learning_rate", SET("training.learning_rate=-1e-5"))
MISTAKE(an_empty_batch, "batch_size", SET("training.batch_size=0"))
MISTAKE(a_fourth_stage, "sharding.stage", SET("sharding.stage=4"))
MISTAKE(an_unknown_dtype, "int8", SET("dtype=int8"))
MISTAKE(a_setting_without_a_value, "training.steps", SET("training.steps"))
MISTAKE(a_missing_deepspeed_config, "ds_config.json", SET("deepspeed=ds_config.json"))
MISTAKE(an_unknown_job, "@stf", SET("pipeline=[{'name':'sft'},{'name':'more','model':'@stf'}]"))

Test(mistake, a_setting_without_its_option) {
    struct job *job = job_argument(job_new("run", "{}"), "training.steps=3");
    job_fails(job, 2, "training.steps=3 has no option before it\nhint: ");
}

// The machine
MISTAKE(too_little_memory, "are missing", SET("memory_gb=0.01"))
MISTAKE(too_many_ranks, "ranks_per_node", SET("ranks_per_node=4096"))
MISTAKE(an_output_folder_that_is_a_file, "rows.jsonl", SET("output_dir=rows.jsonl"))
MISTAKE(an_output_folder_that_cannot_be_made, "rows.jsonl", SET("output_dir=rows.jsonl/run"))

// Models
#define WEIGHTS "model/model.safetensors"
#define CONFIG "model/config.json"
MISTAKE(a_missing_model, "modle", SET("model=./modle"))
MISTAKE(a_hub_model_when_offline, "owner/name", SET("model=owner/name"))
MISTAKE(a_file_for_a_folder, "not a folder", SET("model=" WEIGHTS))
MISTAKE(no_config, "config.json", .file = CONFIG)
MISTAKE(a_cut_off_config, "config.json", .file = CONFIG, .bytes = 100)
MISTAKE(an_unsupported_architecture, "mamba", REPLACE(CONFIG, "\"llama\"", "\"mamba\""))
#define COMMIT "0123456789abcdef0123456789abcdef01234567"
MISTAKE(an_unsupported_architecture_with_weights_to_fetch, "mamba", SET("model=owner/name@" COMMIT),
        WRITE("hub/hub/models--owner--name/snapshots/" COMMIT "/config.json",
              "{\"model_type\": \"mamba\"}"))
MISTAKE(a_page_for_a_model, "without its page's address",
        SET("model=https://huggingface.co/owner/name"))
MISTAKE(a_quantized_model, "quantiz",
        REPLACE(CONFIG, "{", "{\"quantization_config\": {\"quant_method\": \"gptq\"},"))
MISTAKE(another_models_config, "layers.2",
        REPLACE(CONFIG, "\"num_hidden_layers\": 2", "\"num_hidden_layers\": 3"))
MISTAKE(no_weights, "weights", .file = WEIGHTS)
MISTAKE(cut_off_weights, "model.safetensors", .file = WEIGHTS, .bytes = 30000)
MISTAKE(a_pointer_for_weights, "LFS",
        WRITE(WEIGHTS, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 64776\n"))
MISTAKE(no_tokenizer, "tokenizer", .file = "model/tokenizer.json")
MISTAKE(a_cut_off_tokenizer, "tokenizer.json", .file = "model/tokenizer.json", .bytes = 1000)
MISTAKE(an_unknown_end_token, "<|im_end|>", SET("model.eos_token=<|im_end|>"))
MISTAKE(another_models_lora_target, "c_attn", SET("model.lora={'rank':8,'targets':['c_attn']}"))
MISTAKE(a_model_for_an_adapter, "adapter", SET("model.adapter=models/llama"))
MISTAKE(more_tokens_than_positions, "positions", SET("data.max_tokens=4096"))
MISTAKE(a_path_past_the_limit, "at most", SET(formatted("output_dir=%04000d", 0)))
MISTAKE(a_cause_after_a_long_path, "too long", SET(formatted("output_dir=%02000d", 0)))

// Data
MISTAKE(a_missing_data_file, "rows.jsonl", .file = "rows.jsonl")
MISTAKE(a_pattern_that_matches_nothing, "*.parquet", SET("data.train=*.parquet"))
MISTAKE(an_empty_data_file, "rows.jsonl", WRITE("rows.jsonl", ""))
MISTAKE(a_cut_off_row, "line 2", .file = "rows.jsonl", .bytes = sizeof ROW + 20)
MISTAKE(python_syntax_in_a_row, "line 2", WRITE("rows.jsonl", ROW "{'prompt': 'Two?'}\n"))
MISTAKE(other_columns, "question",
        WRITE("rows.jsonl", "{\"question\": \"?\", \"answer\": \"2\"}\n"))
MISTAKE(a_misspelt_column, "qestion", SET("data.columns={'prompt':'qestion'}"))
MISTAKE(a_null_text, "line 2",
        WRITE("rows.jsonl", ROW "{\"prompt\": \"?\", \"completion\": null}\n"))
MISTAKE(no_pairs_for_dpo, "chosen", SET("task=dpo"))
MISTAKE(chat_without_a_template, "template", SET("data.chat=true"))
MISTAKE(rows_that_are_all_too_long, "max_tokens", SET("data.max_tokens=4"))

// These are told before any model is fetched.
#define UNFETCHED "model=owner/name "
MISTAKE(a_missing_file_and_a_model_to_fetch, "no file matches", SET(UNFETCHED "data.eval=gone.csv"))
MISTAKE(a_missing_column_and_a_model_to_fetch, "\"rejected\"", SET(UNFETCHED "task=dpo"))
MISTAKE(a_bad_output_folder_and_a_model_to_fetch, "cannot write in",
        SET(UNFETCHED "output_dir=rows.jsonl/a/b"))

// Rewards
MISTAKE(rl_without_rewards, "rewards", SET("task=ppo"))
MISTAKE(groups_of_one, "samples_per_prompt", SET(GRPO "generation.samples_per_prompt=1"))
MISTAKE(an_evaluation_past_its_total, "eval.generation.max_total_tokens",
        SET(GRPO "eval.generation.max_total_tokens=8"))
MISTAKE(a_penalty_longer_than_the_fitted_length, "overlong_tokens",
        SET(GRPO "algorithm.overlong_tokens=1000"))
MISTAKE(a_language_model_as_reward, "head", REWARD("{'model':'model'}"))
MISTAKE(no_answers_to_compare_with, "answer", REWARD("{'builtin':'number'}"))
MISTAKE(a_broken_pattern, "pattern", REWARD("{'builtin':'regex','pattern':'(a'}"))
MISTAKE(a_missing_python_file, "judge.py", REWARD("{'python':'judge.py:score'}"))
MISTAKE(a_missing_python_file_and_rows_to_tokenize, "judge.py",
        REWARD("{'python':'judge.py:score'}"), WRITE("rows.jsonl", ROW "{\n"))
MISTAKE(a_misspelt_function, "scor", REWARD("{'python':'judge.py:scor'}"),
        WRITE("judge.py", "def score(completions, **rest): ...\n"))
MISTAKE(a_missing_import, "not_installed", REWARD("{'python':'judge.py:score'}"),
        WRITE("judge.py", "import not_installed\n"))
MISTAKE(a_missing_program, "judge", REWARD("{'command':['./judge']}"))
