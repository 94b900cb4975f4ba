// A YAML file gives the job of its JSON twin, and each mistake in it is named with its line.
#include "coordinator/config/document.h"
#include "tests/config/loading.h"

// Four lines that make a job valid.
#define HEAD "task: sft\noutput_dir: out\nmodel: owner/name\ndata: {train: rows.jsonl}\n"

static struct config_jobs *try_yaml(const char *text, const char *const *settings,
                                    struct error *error) {
    return try_load_file(scratch_file("run.yaml", text), settings, error);
}

static json_t *resolve_all(const struct config_jobs *jobs) {
    json_t *all = json_array();
    for (size_t i = 0; i < jobs->count; i++)
        json_array_append_new(all, config_to_json(&jobs->items[i]));
    return all;
}

static const char typed[] = "%YAML 1.2\n"
                            "---\n"
                            "# Two jobs.\n"
                            "x-slow: &slow\n"
                            "  learning_rate: 1e-6  # a number\n"
                            "  steps: 1e2\n"
                            "x-small: &small {batch_size: 4, steps: 7}\n"
                            "output_dir: out\n"
                            "model: owner/name\n"
                            "data:\n"
                            "  train: [a.jsonl, 'b c.jsonl']\n"
                            "  shuffle: False\n"
                            "  limit:\n"
                            "  system: |\n"
                            "    Be brief.\n"
                            "    # Café\n"
                            "pipeline:\n"
                            "- name: sft\n"
                            "  task: sft\n"
                            "  training: *slow\n"
                            "- name: rl\n"
                            "  task: grpo\n"
                            "  model: '@sft'\n"
                            "  generation: {stop: [no, '1', 1_000]}\n"
                            "  rewards:\n"
                            "    - builtin: regex\n"
                            "      pattern: \\d+\n"
                            "  training:\n"
                            "    batch_size: 8\n"
                            "    <<: [*slow, *small]\n"
                            "---\n";

Test(yaml, gives_the_job_of_its_json_twin) {
    json_t *twin = resolve_all(load_jobs(
        "{'output_dir': 'out', 'model': 'owner/name', 'data': {'train': ['a.jsonl', 'b c.jsonl'],"
        "'shuffle': false, 'system': 'Be brief.\\n# Café\\n'}, 'pipeline': ["
        "{'name': 'sft', 'task': 'sft', 'training': {'learning_rate': 1e-6, 'steps': 100}},"
        "{'name': 'rl', 'task': 'grpo', 'model': '@sft', 'generation': {'stop': ['no', '1',"
        "'1_000']}, 'rewards': [{'builtin': 'regex', 'pattern': '\\\\d+'}],"
        "'training': {'learning_rate': 1e-6, 'steps': 100, 'batch_size': 8}}]}",
        NULL));
    struct buffer windows = {0};
    buffer_printf(&windows, "\xef\xbb\xbf");
    for (const char *at = typed; *at; at++)
        buffer_printf(&windows, "%s%c", *at == '\n' ? "\r" : "", *at);
    const char *paths[] = {scratch_file("run.yaml", typed), scratch_file("RUN.YML", windows.data)};
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        struct error error;
        struct config_jobs *jobs = try_load_file(paths[i], NULL, &error);
        assert_ok(jobs);
        json_t *resolved = resolve_all(jobs);
        cr_expect(json_equal(resolved, twin), "%s", paths[i]);
        json_decref(resolved);
    }
    buffer_free(&windows);
    json_decref(twin);
}

// Example 10.9 of the YAML 1.2.2 specification, and what only YAML 1.1 takes for other than text.
Test(yaml, scalars_follow_the_core_schema) {
    static const char *const cases[][2] = {
        {"[null, Null, ~, '', !!null '']", "[null, null, null, \"\", null]"},
        {"[true, True, false, FALSE]", "[true, true, false, false]"},
        {"[0, 0o7, 0x3A, -19, +3, 010]", "[0, 7, 58, -19, 3, 10]"},
        {"[0., -0.0, .5, +12e03, -2E+05, 1e-6]", "[0.0, -0.0, 0.5, 12000.0, -2e5, 1e-6]"},
        {"[no, on, y, 1_0, '1:30', 2024-01-02, 1.2.3, e, ., inf, 0x]",
         "[\"no\", \"on\", \"y\", \"1_0\", \"1:30\", \"2024-01-02\", \"1.2.3\", \"e\", \".\", "
         "\"inf\", \"0x\"]"},
        {"['1', !!str 1, ! 1, !!float 1, !!int '1']", "[\"1\", \"1\", \"1\", 1.0, 1]"},
        {"{1: a, true: b}", "{\"1\": \"a\", \"true\": \"b\"}"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        const char *path = scratch_file("a.yaml", formatted("a: %s", cases[i][0]));
        json_t *read = document_read(path, NULL, &error), *wanted = document_value(cases[i][1]);
        assert_ok(read);
        cr_expect(json_equal(json_object_get(read, "a"), wanted), "%s",
                  document_excerpt(read).text);
        json_decref(read);
        json_decref(wanted);
    }
}

Test(yaml, a_mistake_is_named_with_its_line) {
    static const struct mistake mistakes[] = {
        {HEAD "training:\n  steps: 3\n  lr: 1", "line 7: unknown key training.lr", "learning_rate"},
        {HEAD "training:\n  max grad norm: 1", "line 6: unknown key", "max_grad_norm"},
        {HEAD "training.steps: 1", "line 5: unknown key training.steps", "nesting"},
        {HEAD "training:\nsteps: 1", "line 6: unknown key steps", "training.steps"},
        {HEAD "log:\n\n  report: no", "line 7: log.report must be true or false, not \"no\"", ""},
        {HEAD "seed: true", "line 5: seed must be a whole number", ""},
        {HEAD "x-a: &a\n  stepz: 1\ntraining:\n  <<: *a", "line 6: unknown key training.stepz", ""},
        {HEAD "training:\n  steps: 1\n  epochs: 1", "line 6: training.steps and", "keep one"},
        {HEAD "critic:\n  lora:\n    alpha: 1", "line 6: critic.lora.rank is missing", "add"},
        {HEAD "rewards:\n- builtin: exact\n- builtin: exakt", "line 7: rewards.1.builtin", "exact"},
        {HEAD "pipeline:\n- name: a\n- name: b\n  seed: x", "job \"b\", line 8: seed must", ""},
        {HEAD "seed: x\npipeline:\n- name: a", "job \"a\", line 5: seed must", ""},
        {HEAD "pipeline:\n- name: a\n- name: a", "line 7: pipeline.1: an earlier job", "rename"},
        {HEAD "deepspeed:\n  fp16: {}\n  train_batch_size: x", "line 7: ", ""},
        {HEAD "task: dpo", "line 5: the key task is also on line 1", "once"},
        {HEAD "training:\n\tsteps: 1", "line 6: not valid YAML", "indent with spaces"},
        {HEAD "training:\n  steps: 1\n   eps: 1", "line 7: not valid YAML", "line up"},
        {HEAD "reference: @sft", "line 5: not valid YAML", "starts with @"},
        {HEAD "a: \"\\d\"", "line 5: not valid YAML", "single quotes"},
        {HEAD "a: 'open\nb: 1\n", "starts on line 5", "close the quote"},
        {HEAD "a: {{ question }}", "line 5: a key is not text", "quotes"},
        {HEAD "a: caf\xe9 au lait", "line 5: not valid YAML", "UTF-8"},
        {HEAD "a: \"\\0\"", "line 5: a string holds a NUL", "remove"},
        {HEAD "a: .inf", "line 5: .inf is not a finite number", "0 turns"},
        {HEAD "a: 1e999", "line 5: 1e999 is not a finite number", "0 turns"},
        {HEAD "a: !!python/tuple [1]", "line 5: this value cannot have the tag !!python/tuple", ""},
        {HEAD "a: !include b.yaml", "line 5: this value cannot have the tag !include", "remove"},
        {HEAD "a: *b", "line 5: *b names no anchor", "&b"},
        {HEAD "a: &a [*a]", "line 5: *a names no anchor", "earlier"},
        {HEAD "a:\n  <<: 1", "line 6: << takes a mapping", "*ANCHOR"},
        {HEAD "---\nseed: 1", "line 5: a second document", "pipeline"},
        {"task:sft", "line 1: the file must hold one mapping", "space after the colon"},
        {"# nothing\n", "the file is empty", "add"},
    };
    for (const struct mistake *at = mistakes; at < mistakes + COUNT_OF(mistakes); at++) {
        struct error error;
        cr_assert_not(try_yaml(at->text, NULL, &error), "accepted: %s", at->text);
        cr_expect(strstr(error.message, "run.yaml, ") && strstr(error.message, at->message),
                  "\"%s\" lacks \"%s\"", error.message, at->message);
        cr_expect(error.hint[0] && strstr(error.hint, at->hint), "%s: the hint \"%s\" lacks \"%s\"",
                  error.message, error.hint, at->hint);
    }
}

Test(yaml, a_setting_changes_one_use_of_an_anchor_and_has_no_line) {
    const char *text = HEAD "seed: 1\npipeline:\n- {name: a, training: &t {steps: 3}}\n"
                            "- {name: b, training: *t}\n";
    struct error error;
    struct config_jobs *jobs = try_yaml(text, SETTINGS("pipeline.b.training.steps=5"), &error);
    assert_ok(jobs);
    cr_expect_eq(jobs->items[0].training.steps, 3);
    cr_expect_eq(jobs->items[1].training.steps, 5);
    assert_refused(try_yaml(text, SETTINGS("seed=true"), &error), "job \"a\": seed must");
    assert_refused(try_yaml(text, SETTINGS("pipeline.b.training.steps=x"), &error),
                   "job \"b\": training.steps (from --set) must");
}

Test(yaml, a_deepspeed_config_may_be_yaml) {
    scratch_file("ds.yml", "train_batch_size: 24  # in all\n");
    cr_expect_eq(load("{" SFT ", 'deepspeed': 'ds.yml'}", NULL)->training.batch_size, 24);
}

Test(yaml, expansion_and_nesting_have_limits) {
    struct buffer wide = {0}, tall = {0}, open = {0};
    buffer_printf(&wide, "x-0: &a0 [a, a]\n");
    buffer_printf(&tall, "x-0: &a0 []\n");
    for (int i = 1; i < 100; i++) {
        buffer_printf(&wide, "x-%d: &a%d [*a%d, *a%d]\n", i, i, i - 1, i - 1);
        buffer_printf(&tall, "x-%d: &a%d [*a%d]\n", i, i, i - 1);
    }
    while (open.bytes < DOCUMENT_LIMIT_BYTES)
        buffer_push(&open, '[');
    struct error error;
    assert_refused(try_yaml(wide.data, NULL, &error), "line 18: the aliases expand to more than 1");
    assert_refused(try_yaml(tall.data, NULL, &error), "line 64: lists and mappings are nested");
    assert_refused(try_yaml(open.data, NULL, &error), "nested more than 64 deep");
    buffer_free(&wide);
    buffer_free(&tall);
    buffer_free(&open);
}
