// Writes a test's run.json and rows, and opens them.
#include "tests/data/trial.h"

static struct job current;

__attribute__((destructor)) static void close_current(void) {
    job_close(&current);
}

const char *requoted(const char *text) {
    char *copy = (char *)formatted("%s", text);
    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    return copy;
}

const struct job *trial_open(struct trial trial, struct error *error) {
    static const char template[] =
        ", 'chat_template': '{% if tools %}{{ tools | tojson }}{% endif %}{{ opening }}"
        "{% for m in messages %}<{{ m.role }}>\\n{{ m.content }}<|end|>\\n"
        "{% endfor %}{% if add_generation_prompt %}<assistant>\\n{% endif %}'";
    const char *file = trial.file ? trial.file : "rows.jsonl";
    if (trial.rows)
        scratch_file(file, requoted(trial.rows));
    const char *own = trial.template ? formatted(", 'chat_template': '%s'",
                                                 scratch_file("own.jinja", trial.template))
                                     : NULL;
    const char *config =
        formatted("{'task': '%s', 'output_dir': 'out', 'model': {'path': '%s/%s'%s}, %s"
                  " 'data': {'train': '%s'%s%s}}",
                  trial.task, source_path("tests/fixtures/models"),
                  trial.tokenizer == WITH_START ? "opt" : "gpt2",
                  own                                ? own
                  : trial.tokenizer == WITH_TEMPLATE ? template
                                                     : "",
                  strcmp(trial.task, "grpo") == 0 ? "'rewards': [{'builtin': 'length'}]," : "",
                  file, trial.settings ? ", " : "", trial.settings ? trial.settings : "");
    job_close(&current);
    return job_open(scratch_file("run.json", requoted(config)), &current, error) ? &current : NULL;
}

const char *shown(const struct job *job, const struct dataset *dataset) {
    struct error error;
    struct buffer text = {0};
    for (int64_t i = 0; i < dataset_counts(dataset)->kept; i++) {
        struct example example;
        assert_ok(dataset_example(dataset, i, &example, &error));
        for (int j = 0; j < example.sample_count; j++) {
            buffer_printf(&text, "%s", j ? " / " : i ? "\n" : "");
            show_sample(job->tokenizer, &example.samples[j], &text);
        }
        example_free(&example);
    }
    const char *result = formatted("%s", text.data);
    buffer_free(&text);
    return result;
}

void trial_expect_text(const char *expected, struct trial trial) {
    struct error error;
    const struct job *job;
    assert_ok(job = trial_open(trial, &error));
    const char *actual = shown(job, job->data.train);
    cr_assert_str_eq(actual, expected, "expected %s\nbut got %s", expected, actual);
}

void trial_expect_error(const char *text, struct trial trial) {
    struct error error;
    assert_refused(trial_open(trial, &error), text);
}

void trial_expect_warning(const char *text, struct trial trial) {
    struct error error;
    const struct job *job;
    assert_ok(job = trial_open(trial, &error));
    const char *first = json_string_value(json_array_get(job->data.warnings, 0));
    cr_assert_eq(json_array_size(job->data.warnings), text != NULL, "%s: %s", trial.rows, first);
    cr_assert(!text || strstr(first, text), "expected a warning about %s\nbut got %s", text, first);
}
