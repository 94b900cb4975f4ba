// `inspect` on several runs.
#include <stdio.h>

#include "tests/output/console.h"

#define INSPECT(status, ...)                                                                    \
    console_run(CONSOLE_PIPE, (const char *[]){build_path("tools/inspect"), __VA_ARGS__, NULL}, \
                status)

static struct job *sft_job(const char *name) {
    return job_new(name, "{'task': 'sft', 'model': 'models/llama',"
                         " 'data': {'train': 'data/texts.jsonl', 'eval_fraction': 0.2},"
                         " 'training': {'steps': 12, 'batch_size': 2, 'learning_rate': 1e-3}}");
}

static double result(const json_t *comparison, const char *name, size_t run) {
    const json_t *value =
        json_array_get(json_object_get(json_object_get(comparison, "results"), name), run);
    cr_assert(json_is_number(value), "%s", name);
    return json_number_value(value);
}

static void append(const char *path, const char *text) {
    FILE *file = fopen(path, "ae");
    cr_assert(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

Test(compare, shows_the_keys_that_differ_and_each_runs_results) {
    struct job *jobs[] = {job_run(sft_job("slow")),
                          job_run(job_set(sft_job("fast"), "training.learning_rate=0.01"))};
    assert_has(INSPECT(0, "slow", "fast"), "the runs differ in 1 key\n\n"
                                           "KEY                     slow   fast\n"
                                           "training.learning_rate  0.001  0.01\n");
    assert_has(INSPECT(0, "slow", "slow"), "differ in 0 keys\n\nRESULT ");

    append(job_path(jobs[1], "metrics.jsonl"), "{\"step\": 13, \"lo"); // as if still running
    json_t *comparison = kept_json(json_loads(INSPECT(0, "slow", "fast", "--json"), 0, NULL));
    for (size_t run = 0; run < COUNT_OF(jobs); run++) {
        double loss = 0;
        for (int step = 2; step < 12; step++)
            loss += number_at(job_line(jobs[run], "metrics", step), "loss") / 10;
        cr_expect_eq(result(comparison, "step", run), 12);
        cr_expect_float_eq(result(comparison, "loss", run), loss, 1e-12);
        cr_expect_eq(result(comparison, "eval/loss", run),
                     number_at(job_line(jobs[run], "eval", -1), "loss"));
    }

    append(job_path(jobs[1], "metrics.jsonl"), "\n");
    assert_has(INSPECT(2, "slow", "fast"), "fast/metrics.jsonl, line 13: ");
    assert_has(INSPECT(2, "slow", "missing"), "missing is not the folder of a job");
    assert_has(INSPECT(2, "slow", "slow", "--html", "no/page.html"), "cannot write no/page.html");
    assert_has(INSPECT(2, "slow", "slow", "--watch"), "usage: inspect");
}

Test(compare, a_long_value_is_cut_to_where_it_differs_and_stays_text) {
    const char *names[] = {"a", "b"}, *ends[] = {"kind", "\\u001b[2Jcurt"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        scratch_file(formatted("%s/status.json", names[i]), "{\"processes\": []}");
        scratch_file(formatted("%s/metrics.jsonl", names[i]), "");
        scratch_file(formatted("%s/eval.jsonl", names[i]), "");
        scratch_file(formatted("%s/resume.json", names[i]),
                     formatted("{\"data\": {\"system\": \"%0100d and be %s\"}%s}", 0, ends[i],
                               i ? ", \"rewards\": [{\"weight\": 2}]" : ""));
    }
    const char *text = INSPECT(0, "a", "b");
    assert_has(text, "\ndata.system       ...0000 and be kind  ...0000 and be \\x1b[2Jcurt\n");
    assert_has(text, "\nrewards.0.weight  -                    2\n");
}
