// data.train as a list of {"path", "weight"}.
#include "tests/data/trial.h"

enum { FEW = 10, MANY = 90, ROWS = FEW + MANY };

static struct job job;

static void close_job(void) {
    job_close(&job);
}

TestSuite(mixture, .fini = close_job);

static void write_rows(const char *name, const char *row, int count) {
    struct buffer rows = {0};
    for (int i = 0; i < count; i++)
        buffer_printf(&rows, "%s\n", requoted(row));
    scratch_file(name, rows.data);
    buffer_free(&rows);
}

// The two parts have rows of different shapes.
static bool try_mixture(const char *train, const char *more, struct error *error) {
    write_rows("few.jsonl", "{'text': 'a long text'}", FEW);
    write_rows("many.jsonl", "{'prompt': 'a', 'completion': 'b'}", MANY);
    job_close(&job);
    const char *config =
        formatted("{'task': 'sft', 'output_dir': 'out', 'model': '%s', 'data': {'train': %s%s}}",
                  source_path("tests/fixtures/models/gpt2"), train, more);
    return job_open(scratch_file("run.json", requoted(config)), &job, error);
}

static const char *weighted(double few, double many) {
    return formatted("[{'path': 'few.jsonl', 'weight': %g}, {'path': ['many.*'], 'weight': %g}]",
                     few, many);
}

static const struct dataset *open_mixture(double few, double many, const char *more) {
    struct error error;
    assert_ok(try_mixture(weighted(few, many), more, &error));
    return job.data.train;
}

Test(mixture, an_epoch_has_each_part_by_weight_and_every_row_comes_equally_often) {
    const struct dataset *dataset = open_mixture(7, 3, "");
    int seen[ROWS] = {0};
    for (int epoch = 0; epoch < 3; epoch++) {
        int few = 0, early = 0;
        for (int position = 0; position < ROWS; position++) {
            int64_t index = dataset_order(dataset, epoch, position);
            seen[index]++;
            few += index < FEW;
            early += index < FEW && position < ROWS / 2;
        }
        cr_assert_eq(few, 70);
        cr_assert(early > 25 && early < 45, "the parts are interleaved: %d", early);
    }
    for (int row = 0; row < ROWS; row++)
        cr_assert_eq(seen[row], row < FEW ? 21 : 1, "row %d", row);
}

Test(mixture, a_tiny_weight_still_has_a_draw) {
    size_t count;
    const struct mixture_part *parts = dataset_parts(open_mixture(1e-9, 1, ""), &count);
    cr_assert(count == 2 && parts[0].draws == 1 && parts[1].draws == ROWS - 1);
}

Test(mixture, the_digests_follow_the_shares) {
    struct dataset_counts first = *dataset_counts(open_mixture(1, 3, ""));
    cr_assert_eq(dataset_counts(open_mixture(0.25, 0.75, ""))->digest, first.digest);
    cr_assert_neq(dataset_counts(open_mixture(3, 1, ""))->digest, first.digest);
    cr_assert_neq(dataset_counts(job.data.train)->rows_digest, first.rows_digest);
}

Test(mixture, a_limit_is_for_each_part_and_held_out_rows_are_not_drawn) {
    size_t count;
    const char *limits[] = {", 'limit': 4", ", 'limit': 4, 'slice': [0, 0.9]"};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        const struct mixture_part *parts = dataset_parts(open_mixture(1, 1, limits[i]), &count);
        cr_assert(parts[0].rows == 4 && parts[1].rows == 4);
    }
    const struct mixture_part *parts =
        dataset_parts(open_mixture(1, 1, ", 'eval_fraction': 0.2"), &count);
    cr_assert(parts[0].rows + parts[1].rows == 80 && parts[0].draws == 40 && parts[1].draws == 40);
    cr_assert_eq(dataset_counts(job.data.evals.items[0].dataset)->kept, 20);
}

Test(mixture, a_part_may_have_its_own_columns_and_template) {
    struct error error;
    assert_ok(try_mixture("[{'path': 'many.jsonl', 'weight': 1},"
                          " {'path': 'few.jsonl', 'weight': 1, 'prompt_template': 'Say:{{ 1 }}', "
                          "'columns': {'completion': 'text'}},"
                          " {'path': 'many.jsonl', 'weight': 1}]",
                          ", 'limit': 1, 'prompt_template': '{{ prompt }}?'", &error));
    assert_ok(datasets_precheck(job.jobs.items, &error));
    cr_assert_str_eq(shown(&job, job.data.train),
                     "a?[b<|end|>]\nSay:1[a long text<|end|>]\na?[b<|end|>]");
    struct example_text text;
    assert_ok(dataset_text(job.data.train, 1, &text, &error));
    cr_assert_str_eq(json_string_value(text.prompt), "Say:1");
    example_text_free(&text);
}

Test(mixture, mistakes_are_named) {
    const char *cases[][3] = {
        {weighted(1, 1), ", 'max_tokens': 4, 'too_long': 'drop'", "data.train.0 has no rows left"},
        {weighted(1, 1), ", 'shuffle': false", "data.shuffle is false"},
        {weighted(1, 0), "", "data.train.1.weight must be a number above 0"},
        {"[{'path': 'few.jsonl'}]", "", "data.train.0.weight is missing"},
        {"[{'path': [], 'weight': 1}]", "", "data.train.0.path is empty"},
        {"[{'path': 'few.jsonl', 'wieght': 1}]", "", "unknown key data.train.0.wieght"},
        {"['few.jsonl', {'path': 'few.jsonl', 'weight': 1}]", "", "data.train.0 must be an object"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        assert_refused(try_mixture(cases[i][0], cases[i][1], &error), cases[i][2]);
    }
}
