// Which rows a job gets, how long they may be, and in what order they come.
#include "coordinator/data/shuffle.h"
#include "tests/data/trial.h"

enum { ROWS = 1000 };

// Prompts that are their row's number; one in every `period` is too long for a limit of 8.
static void write_numbers(int period) {
    struct buffer rows = {0};
    for (int row = 0; row < ROWS; row++)
        buffer_printf(&rows, "{\"prompt\": \"%0*d\"}\n", (row + 1) % period ? 1 : 12, row);
    scratch_file("rows.jsonl", rows.data);
    buffer_free(&rows);
}

static const struct job *open_numbers(const char *settings) {
    struct error error;
    const struct job *job;
    assert_ok(job = trial_open((struct trial){"grpo", NULL, settings}, &error));
    return job;
}

// Adds 1 for each of the data set's rows, and returns how many it has.
static int64_t tally(const struct dataset *dataset, int seen[ROWS]) {
    struct error error;
    for (int64_t i = 0; i < dataset_counts(dataset)->kept; i++) {
        struct example example;
        struct example_text text;
        assert_ok(dataset_example(dataset, i, &example, &error));
        assert_ok(dataset_text(dataset, i, &text, &error));
        cr_assert_eq(strtol(json_string_value(text.prompt), NULL, 10), example.row);
        seen[example.row]++;
        example_text_free(&text);
        example_free(&example);
    }
    return dataset_counts(dataset)->kept;
}

Test(selection, slices_and_held_out_rows_partition_the_file) {
    write_numbers(ROWS + 1);
    int seen[ROWS] = {0}, early = 0;
    cr_assert_eq(tally(open_numbers("'slice': [0, 0.2]")->data.train, seen), 200);
    for (int row = 0; row < ROWS / 2; row++)
        early += seen[row];
    cr_assert(early > 70 && early < 130, "%d", early);
    const struct job *job = open_numbers("'slice': [0.2, 1], 'eval_fraction': 0.1");
    cr_assert_eq(tally(job->data.train, seen), 720);
    cr_assert_eq(tally(job->data.evals.items[0].dataset, seen), 80);
    for (int row = 0; row < ROWS; row++)
        cr_assert_eq(seen[row], 1);
    cr_assert_eq(dataset_counts(open_numbers("'slice': [0, 0.2], 'limit': 7")->data.train)->kept,
                 7);
}

Test(selection, a_limit_reads_no_further) {
    assert_shows("a\nb", "grpo", "{'prompt': 'a'}\n{'prompt': 'b'}\nbroken", "'limit': 2");
    assert_trial_refused("data.eval_fraction leaves none", "grpo", NULL,
                         "'limit': 1, 'eval_fraction': 0.5");
}

Test(selection, eval_and_pretrain_have_their_own_files) {
    scratch_file("rows.jsonl", "{\"q\": \"a\"}");
    scratch_file("eval.csv", "q\nb\nc\n");
    scratch_file("corpus.txt", "d\n");
    const struct job *job = open_numbers(
        "'columns': {'prompt': 'q'}, 'limit': 1, 'eval': 'eval.csv', 'pretrain': 'corpus.txt'},"
        "'algorithm': {'pretrain_coef': 1");
    cr_assert_str_eq(shown(job, job->data.evals.items[0].dataset), "b\nc");
    cr_assert_str_eq(shown(job, job->data.pretrain), "[d<|end|>]");
}

// Unsloth issue 1642.
Test(selection, an_overlong_row_is_found_at_the_start) {
    write_numbers(900);
    assert_trial_refused("line 900: the prompt has 12 tokens, and data.max_prompt_tokens is 8",
                         "grpo", NULL, "'max_prompt_tokens': 8, 'too_long': 'error'");
    struct dataset_counts counts =
        *dataset_counts(open_numbers("'max_prompt_tokens': 8")->data.train);
    cr_assert(counts.kept == 999 && counts.dropped == 1 && counts.longest_prompt == 3);
    counts =
        *dataset_counts(open_numbers("'max_prompt_tokens': 8, 'too_long': 'truncate'")->data.train);
    cr_assert(counts.kept == 1000 && counts.truncated == 1 && counts.longest_prompt == 8);
    cr_assert_eq(dataset_counts(open_numbers("'max_prompt_tokens': 12")->data.train)->kept, 1000);
}

Test(selection, over_a_tenth_is_dropped_only_on_request) {
    write_numbers(10);
    cr_assert_eq(dataset_counts(open_numbers("'max_prompt_tokens': 8")->data.train)->dropped, 100);
    write_numbers(9);
    assert_trial_refused("111 of 1000 rows are too long", "grpo", NULL, "'max_prompt_tokens': 8");
    const struct job *job = open_numbers("'max_prompt_tokens': 8, 'too_long': 'drop'");
    cr_assert_eq(dataset_counts(job->data.train)->dropped, 111);
    assert_trial_refused("leaves none", "grpo", "{'prompt': '12'}",
                         "'max_prompt_tokens': 1, 'too_long': 'drop'");
}

Test(selection, a_prompt_loses_its_start_and_a_completion_its_end) {
    const char *six = "'max_tokens': 6, 'too_long': 'truncate'";
    assert_shows("5678[X<|end|>]\n1[ABCDE]\n678[ABC]\n[123456]", "sft",
                 "{'prompt': '12345678', 'completion': 'X'}{'prompt': '1', 'completion': 'ABCDEF'}"
                 "{'prompt': '12345678', 'completion': 'ABCDEF'}{'text': '123456'}",
                 six);
    const char *pair = "{'prompt': '12345', 'chosen': 'A', 'rejected': 'BCDEF'}";
    assert_shows("345[A<|end|>] / 345[BCD]", "dpo", pair, six);
    assert_shows("345[A<|end|>] / 345[BC<|end|>]", "reward", pair, six);
    assert_shows("<|end|>45", "grpo", "{'prompt': '12345'}",
                 "'max_prompt_tokens': 3, 'too_long': 'truncate'", WITH_START);
}

// DeepSpeedExamples issue 571.
Test(selection, a_pair_identical_after_truncation_is_counted) {
    struct error error;
    const struct job *job;
    struct trial trial = {"reward",
                          "{'prompt': 'Q', 'chosen': '123456', 'rejected': '123457'}"
                          "{'prompt': 'Q', 'chosen': '1', 'rejected': '2'}",
                          "'max_tokens': 6, 'too_long': 'truncate'"};
    assert_ok(job = trial_open(trial, &error));
    const struct dataset_counts *counts = dataset_counts(job->data.train);
    cr_assert(counts->kept == 2 && counts->identical_pairs == 1 && counts->truncated == 1);
    cr_assert(counts->longest_sample == 6 && counts->tokens == 18);
}

Test(selection, the_digest_follows_content_and_not_names) {
    static const char *const rows[] = {"{'prompt': 'a', 'answer': 1}",
                                       "{'prompt': 'a', 'answer': 1}",
                                       "{'prompt': 'a', 'answer': 2}"};
    uint64_t digests[COUNT_OF(rows)];
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        struct error error;
        const struct job *job;
        struct trial trial = {"grpo", rows[i], .file = formatted("%zu.jsonl", i)};
        assert_ok(job = trial_open(trial, &error));
        digests[i] = dataset_counts(job->data.train)->digest;
    }
    cr_assert(digests[0] == digests[1] && digests[1] != digests[2]);
}

Test(selection, each_epoch_has_its_own_repeatable_order) {
    write_numbers(ROWS + 1);
    const struct dataset *dataset = open_numbers(NULL)->data.train;
    int64_t order[ROWS], unmoved = 0;
    for (int i = 0; i < ROWS; i++) {
        order[i] = dataset_order(dataset, 1, i);
        unmoved += (order[i] == i) + (order[i] == dataset_order(dataset, 0, i));
    }
    cr_assert_lt(unmoved, 12);
    dataset = open_numbers(NULL)->data.train;
    for (int i = 0; i < ROWS; i++)
        cr_assert_eq(dataset_order(dataset, 1, i), order[i]);
    dataset = open_numbers("'shuffle': false")->data.train;
    for (int i = 0; i < ROWS; i++)
        cr_assert_eq(dataset_order(dataset, 1, i), i);
}

Test(selection, shuffles_are_permutations_and_fair) {
    for (int count = 1; count < 300; count++) {
        bool seen[300] = {0};
        int distinct = 0;
        for (int i = 0; i < count; i++) {
            int64_t at = shuffle_index(count, count, i);
            distinct += at < count && !seen[at];
            seen[at] = true;
        }
        cr_assert_eq(distinct, count);
    }
    int firsts[5] = {0};
    for (int key = 0; key < 5000; key++)
        firsts[shuffle_index(random_bits(1, key), 5, 0)]++;
    for (int i = 0; i < 5; i++)
        cr_assert(abs(firsts[i] - 1000) < 120); // over four standard deviations
}

Test(selection, scoring_with_rewards_alone_needs_no_tokenizer) {
    struct error error;
    struct job job;
    scratch_file("rows.csv", "prompt,completion\nQ,A\n");
    const char *config = "{'task': 'score', 'output_dir': 'out', 'data': {'train': 'rows.csv'},"
                         " 'rewards': [{'builtin': 'regex', 'pattern': 'A'}]}";
    assert_ok(job_open(scratch_file("run.json", requoted(config)), &job, &error));
    struct example_text text;
    assert_ok(dataset_text(job.data.train, 0, &text, &error));
    cr_assert_str_eq(json_string_value(text.completion), "A");
    example_text_free(&text);
    job_close(&job);
}

Test(selection, every_prompt_of_hh_rlhf_ends_with_the_assistants_mark) {
    struct error error;
    const struct job *job;
    struct trial trial = {"grpo", NULL, "'max_prompt_tokens': 9999",
                          .file = test_data_path("hh-rlhf/harmless-base-test.jsonl.gz")};
    assert_ok(job = trial_open(trial, &error));
    cr_assert_eq(dataset_counts(job->data.train)->kept, 2312);
    for (int64_t i = 0; i < 2312; i++) {
        struct example_text text;
        assert_ok(dataset_text(job->data.train, i, &text, &error));
        cr_assert_str_eq(json_string_value(text.prompt) + json_string_length(text.prompt) - 12,
                         "\n\nAssistant:");
        example_text_free(&text);
    }
}
