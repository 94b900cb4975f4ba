// The journal by itself: what it remembers over a resume, and how large the report can grow.
#include <criterion/criterion.h>
#include <criterion/redirect.h>

#include "common/base/file.h"
#include "common/terminal/terminal.h"
#include "coordinator/output/journal.h"
#include "tests/jobs/job.h"

TestSuite(journal, .init = cr_redirect_stderr);

static struct config job_of(int64_t steps) {
    return (struct config){.task = TASK_GRPO,
                           .output_dir = scratch_path(""),
                           .generation = {.top_p = 0.9, .temperature = 1},
                           .training.steps = steps,
                           .log = {.every = steps, .report = true, .tensorboard = true}};
}

// Runs steps (done, last], in which the reward is the step and no completion stops.
static void run_steps(const struct config *config, int done, int last, const char *completion) {
    struct error error;
    struct journal *journal = journal_open(config, done, &error);
    assert_ok(journal);
    journal_begin(journal, json_array());
    for (int step = done + 1; step <= last; step++) {
        if (completion)
            journal_sample(journal, json_pack("{si ss ss}", "step", step, "prompt", "Hi",
                                              "completion", completion));
        journal_metrics(journal, json_pack("{si si si s{sf}}", "step", step, "reward", step,
                                           "truncated_fraction", 1, "seconds", "total", 0.5));
    }
    journal_end(journal, NULL);
    assert_ok(journal_flush(journal, &error));
    journal_close(journal);
}

static json_t *report_data(void) {
    const char *start = strstr(file_text(scratch_path("report.html")), "id=\"data\">");
    cr_assert(start);
    start = strchr(start, '{');
    json_t *data = json_loadb(start, strcspn(start, "<"), 0, NULL);
    cr_assert(data);
    return kept_json(data);
}

static json_t *reward_curve(const json_t *data, const char *axis) {
    return json_object_get(json_object_get(json_object_get(data, "curves"), "reward"), axis);
}

static int occurrences(const char *text, const char *word) {
    int count = 0;
    for (; (text = strstr(text, word)); text++)
        count++;
    return count;
}

Test(journal, a_resumed_report_has_each_step_and_each_warning_once) {
    struct config config = job_of(12);
    run_steps(&config, 0, 9, "early");
    run_steps(&config, 6, 12, "late");
    json_t *data = report_data(), *steps = reward_curve(data, "steps");
    cr_assert_eq(json_array_size(steps), 12);
    for (size_t i = 0; i < 12; i++)
        cr_assert_eq(json_integer_value(json_array_get(steps, i)), (json_int_t)i + 1);
    cr_assert_str_eq(text_at(json_array_get(json_object_get(data, "early"), 0), "completion"),
                     "early");
    cr_assert_eq(number_at(json_array_get(json_object_get(data, "late"), 0), "step"), 12);
    cr_assert_eq(json_array_size(json_object_get(data, "warnings")), 2);
    const char *events = file_text(scratch_path("events.jsonl"));
    cr_assert_eq(occurrences(events, "\"length_limit\""), 1);
    cr_assert_eq(occurrences(events, "\"sampling\""), 1);
}

Test(journal, a_long_curve_is_thinned_to_means) {
    struct config config = job_of(5001);
    run_steps(&config, 0, 5001, NULL);
    json_t *steps = reward_curve(report_data(), "steps");
    json_t *values = reward_curve(report_data(), "values");
    cr_assert_eq(json_array_size(steps), 313); // of 16 steps each, and one of 9
    for (size_t i = 0; i < 312; i++)
        cr_assert_eq(json_number_value(json_array_get(values, i)), 16.0 * (double)i + 8.5);
    cr_assert_eq(json_integer_value(json_array_get(steps, 312)), 4997);
}

Test(journal, a_long_sample_keeps_its_ends) {
    struct buffer text = {0};
    for (int i = 0; i < 10000; i++)
        buffer_printf(&text, "%s", i ? "€" : "</script>");
    buffer_printf(&text, "end");
    struct config config = job_of(1);
    run_steps(&config, 0, 1, kept(text.data));
    const char *shown =
        text_at(json_array_get(json_object_get(report_data(), "early"), 0), "completion");
    cr_assert(strlen(shown) < 4100 && strstr(shown, "</script>€") && strstr(shown, "€end"));
}

Test(journal, a_report_that_cannot_be_written_does_not_end_the_job) {
    struct config config = job_of(2);
    scratch_file("report.html/in-the-way", "");
    run_steps(&config, 0, 2, NULL);
    cr_assert_eq(occurrences(file_text(scratch_path("metrics.jsonl")), "\n"), 2);
    cr_assert_eq(occurrences(file_text(scratch_path("events.jsonl")), "without the report"), 1);
}

Test(journal, control_codes_and_broken_bytes_are_spelt_out) {
    struct buffer text = {0};
    terminal_escape(&text, "é\033[2J\r\xc2\x9b\xff\x7f\n\xe2\x82", true);
    terminal_escape(&text, "\t\a\n", false);
    cr_assert_str_eq(kept(text.data), "é\\x1b[2J\\x0d\\xc2\\x9b\\xff\\x7f\\x0a\\xe2\\x82\t\\x07\n");
}
