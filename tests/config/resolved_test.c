// The resolved run.json: it loads as the same job, and guards a resumed one. The schema and the
// reference in docs/ are those of the table.
#include "common/base/file.h"
#include "tests/config/loading.h"

#define RICH                                                                                    \
    "{'task': 'ppo', 'output_dir': 'out', 'training': {'steps': 10, 'learning_rate': "          \
    "1.2345678901234567e-6},"                                                                   \
    " 'model': {'path': 'a/b', 'lora': {'rank': 2}, 'chat_template_kwargs': {'think': false}}," \
    " 'data': {'train': 'rows', 'columns': {'a': 'b.c'}, 'eval_fraction': 0.1}, 'eval': "       \
    "{'pass_at': [2], 'pass_by': 'f/acc'},"                                                     \
    " 'rewards': [{'model': 'a/c'}, {'python': 'r.py:f', 'kwargs': {'k': 0.1}}, {'command': "   \
    "['x']},"                                                                                   \
    " {'url': 'http://localhost/'}, {'builtin': 'length', 'target': 5}]}"

static const char *store(const struct config *config) {
    struct error error;
    const char *path = scratch_file("out/run.json", "");
    json_t *resolved = config_to_json(config);
    assert_ok(file_write_json(path, resolved, &error));
    json_decref(resolved);
    return path;
}

static const char *contents_of(const char *path) {
    struct error error;
    struct buffer contents = {0};
    assert_ok(file_read(path, 1 << 20, &contents, &error));
    const char *text = formatted("%s", contents.data);
    buffer_free(&contents);
    return text;
}

Test(resolved, loads_as_the_same_job) {
    for (enum task task = 0; task < TASK_COUNT; task++) {
        struct error error;
        const char *teacher = task == TASK_DISTILL ? "teacher=owner/large" : NULL;
        const char *path =
            store(load(RICH, SETTINGS(formatted("task=%s", task_name(task)), teacher)));
        const char *first = contents_of(path);
        const struct config_jobs *again = try_load_file(path, NULL, &error);
        assert_ok(again);
        cr_assert_null(again->notices.data, "%s", again->notices.data);
        cr_assert_str_eq(contents_of(store(again->items)), first);
    }
}

Test(resolved, keeps_what_the_caller_filled_in) {
    struct error error;
    struct config *config = load("{" SFT ", 'training': {'epochs': 2}}", NULL);
    config->training.steps = 40;
    config->dtype = DTYPE_FP16;
    config->data.chat = SWITCH_OFF;
    const struct config_jobs *again = try_load_file(store(config), NULL, &error);
    assert_ok(again);
    config = again->items;
    cr_assert(config->training.steps == 40 && config->dtype == DTYPE_FP16 &&
              config->data.chat == SWITCH_OFF);
}

static bool may_resume_with(const char *setting, struct error *error) {
    const struct config *config = load(RICH, NULL);
    json_t *stored = json_load_file(store(config), 0, NULL), *given = json_incref(config->given);
    config = load(RICH, SETTINGS(setting));
    json_t *resolved = config_to_json(config);
    bool ok = config_check_resume(&(struct config_start){stored, given, NULL},
                                  &(struct config_start){resolved, config->given, NULL}, error);
    json_decref(stored);
    json_decref(given);
    json_decref(resolved);
    return ok;
}

Test(resolved, allows_the_same_experiment) {
    static const char *const changes[] = {
        "seed=0",
        "training.steps=11",
        "ranks_per_node=3",
        "device=cpu",
        "memory_gb=1",
        "sharding.stage=3",
        "training.recompute=true",
        "training.micro_batch_tokens=64",
        "log.samples=all",
        "checkpoint.every=0",
        "eval.every=5",
        "eval.generation.temperature=0",
        "cluster.timeout_seconds=5",
        "output_dir=moved",
        "rewards.1.timeout_seconds=1",
        "rewards.3.url=http://localhost:9/",
    };
    struct error error;
    for (size_t i = 0; i < COUNT_OF(changes); i++)
        assert_ok(may_resume_with(changes[i], &error));
}

Test(resolved, refuses_another_experiment_by_key) {
    static const char *const changes[][2] = {
        {"task=grpo", "with task \"ppo\", and it is now \"grpo\""},
        {"seed=1", "with seed 0, and it is now 1"},
        {"dtype=fp16", "dtype"},
        {"training.steps=9", "training.steps 10"},
        {"training.learning_rate=1.2345679e-6", "training.learning_rate"},
        {"model.lora.rank=3", "model.lora.rank"},
        {"model.chat_template_kwargs.think=true", "model.chat_template_kwargs"},
        {"data.train=other", "data.train"},
        // This puts the held-out rows back into training.
        {"data.eval=held",
         "data.eval_fraction 0.1, and it is now 0.0, after a change to data.eval"},
        {"algorithm.advantage=group", "with algorithm.advantage"},
        {"algorithm.kl_coef=0", "algorithm.kl_coef"},
        {"rewards.1.kwargs.k=1", "rewards.1.kwargs"},
        {"rewards.3={\"builtin\": \"exact\"}", "rewards.3.url"},
        {"rewards.5.builtin=exact", "5 rewards, and now has 6"},
    };
    struct error error;
    for (size_t i = 0; i < COUNT_OF(changes); i++)
        assert_refused(may_resume_with(changes[i][0], &error), changes[i][1]);
}

Test(resolved, the_schema_in_docs_is_current) {
    char *schema = config_schema();
    cr_assert(strcmp(contents_of(source_path("docs/run.schema.json")), schema) == 0,
              "run: coordinator --schema > docs/run.schema.json");
    free(schema);
}

Test(resolved, the_reference_in_docs_is_current) {
    char *reference = config_reference();
    const char *ending =
        strstr(contents_of(source_path("docs/configuration.md")), "## Reference\n");
    cr_assert(
        ending && strcmp(ending, reference) == 0,
        "replace the end of docs/configuration.md with the output of coordinator --reference");
    free(reference);
}

Test(resolved, the_examples_in_docs_load) {
    static const char *const pages[] = {"README.md", "docs/configuration.md",
                                        "docs/from-deepspeed.md", "docs/from-trl.md"};
    int examples = 0;
    scratch_file("ds_config.json", "{}");
    for (size_t i = 0; i < COUNT_OF(pages); i++) {
        const char *start = contents_of(source_path(pages[i]));
        for (; (start = strstr(start, "```json\n")); examples++) {
            start += strlen("```json\n");
            load(formatted("%.*s", (int)(strstr(start, "```") - start), start), NULL);
        }
    }
    cr_assert_geq(examples, 6);
}

Test(resolved, a_key_of_a_later_release_had_its_tasks_default) {
    json_t *old = config_to_json(load("{" GRPO "}", NULL));
    json_object_del(json_object_get(old, "algorithm"), "loss");
    const char *settings[] = {
        "algorithm={\"loss\": \"clip\"}",
        "algorithm={\"loss\": \"cispo\", \"clip_low\": 0.2, \"clip_high\": 0.2}"};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        const struct config *config = load("{" GRPO "}", SETTINGS(settings[i]));
        json_t *resolved = config_to_json(config);
        struct config_start before = {.resolved = old}, now = {resolved, config->given, NULL};
        struct error error;
        cr_expect_eq(config_check_resume(&before, &now, &error), i == 0, "%s", settings[i]);
        json_decref(resolved);
    }
    json_decref(old);
}

Test(resolved, a_key_of_a_later_release_had_its_default) {
    json_t *old = config_to_json(load("{" SFT "}", NULL));
    json_object_del(json_object_get(old, "training"), "warmup_ratio");
    json_object_del(json_object_get(old, "data"), "prompt_template");
    const char *settings[] = {"seed=0", "training.warmup_ratio=0", "training.warmup_ratio=0.1",
                              "data.prompt_template={{ a }}"};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        const struct config *config = load("{" SFT "}", SETTINGS(settings[i]));
        json_t *resolved = config_to_json(config);
        struct config_start before = {.resolved = old}, now = {resolved, config->given, NULL};
        struct error error;
        cr_expect_eq(config_check_resume(&before, &now, &error), i < 2, "%s", settings[i]);
        json_decref(resolved);
    }
    json_decref(old);
}
