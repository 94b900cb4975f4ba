// The builtin rewards, and how values add up.
#include <math.h>

#include "common/base/file.h"
#include "tests/rewards/trial.h"

static const char *sample(const char *completion, const char *answer) {
    return formatted("{'completion': '%s', 'row': {'answer': %s}}", completion, answer);
}

Test(builtin, number_reads_the_final_answer) {
    static const struct {
        const char *completion, *answer, *value;
    } cases[] = {
        {"5 and 6\\n#### 1,234\\nso 7", "'2 + 2 = <<4>>4\\n#### 1234'", "1"},
        {"It costs $1,234.50.", "1234.5", "1"},
        {"18, or maybe 19", "18", "0"},
        {"#### 1. Add\\n$\\\\boxed{18 \\\\text{ eggs}}$ in 2 days", "'18'", "1"},
        {"#### Result\\n18", "18", "1"},
        {"\\\\boxed{1{,}000}", "1e3", "1"},
        {"\\\\boxed{-\\\\frac{1}{2}}", "-0.5", "1"},
        {"\\\\boxed{\\\\frac{1}{3}}", "'2/3'", "0"},
        {"\\\\boxed{2^{10}}", "10", "0"},
        {"a loss of -$5", "-5", "1"},
        {"\\u22125", "5", "0"},
        {"10-3", "3", "0"},
        {"1,2,3", "3", "0"},
        {"#### 2. Add them up\\nThat makes 18", "2", "0"},
        {"The answer is 18, from 9 times 2", "2", "0"},
        {"\\\\boxed{\\\\sqrt{2}}", "2", "0"},
        {"\\\\boxed{\\\\frac12}", "12", "0"},
        {"\\\\boxed{\\\\frac12}", "0.5", "1"},
        {"\\\\boxed{10,\\\\!000}", "10000", "1"},
        {"\\\\boxed{4} #### 5", "5", "0"},
        {"\\\\boxed{18", "18", "0"},
        {"0", "'#DIV/0!'", "nan"},
        {"2", "'\\\\sqrt{2} cm'", "nan"},
        {"0.1", "0.10000000149011612", "1"},
        {"1234567.1", "1234567.125", "0"},
        {"1234567890123456", "1234567890123456.0", "1"},
        {"100000000000000000000001", "'100000000000000000000000'", "0"},
        {"about .25", "'1/4'", "1"},
        {"9007199254740993", "9007199254740992", "0"},
        {"$final answer$ 18", "18", "0"},
        {"no idea", "0", "0"},
        {"", "0", "0"},
        {"4", "[3, '4']", "1"},
        {"4", "'unknown'", "nan"},
        {"4", "null", "nan"},
        {"5", "'2,5'", "nan"},
        {"0", "'1.203,00'", "nan"},
        {"203", "'1 203'", "nan"},
        {"3", "'2\\\\sqrt{3}'", "nan"},
        {"72", "'48 and 24 make 72'", "1"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_totals(cases[i].value, "{'builtin': 'number'}",
                      sample(cases[i].completion, cases[i].answer));
}

// math-verify reads none of these, and docs/rewards.md lists them.
Test(builtin, number_reads_the_usual_marks_of_an_answer) {
    static const char *const completions[] = {"<think>5 or 6</think><answer>-1000</answer>",
                                              "#### -1,000\\nQuestion: 7 more", "a loss of -$1000",
                                              "-1e3"};
    for (size_t i = 0; i < COUNT_OF(completions); i++)
        assert_totals("1", "{'builtin': 'number'}", sample(completions[i], "-1000"));
}

// The counts are those of docs/rewards.md.
Test(builtin, number_pays_only_where_math_verify_does) {
    struct error error;
    struct buffer file = {0};
    assert_ok(
        file_read(source_path("tests/fixtures/rewards/numbers.jsonl"), 1 << 20, &file, &error));
    json_t *samples = json_array();
    for (char *rest = file.data, *line; (line = strsep(&rest, "\n")) && *line;) {
        json_t *row = json_loads(line, 0, NULL);
        json_array_append_new(samples, json_pack("{sOso}", "completion",
                                                 json_object_get(row, "completion"), "row", row));
    }
    struct rewards *rewards;
    assert_ok(rewards = trial_open("{'builtin': 'number'}", &error));
    assert_ok(batch_run(rewards, samples, 1, &error));
    int right = 0, refused = 0, unread = 0;
    for (size_t slot = 0; slot < json_array_size(samples); slot++) {
        const json_t *row = json_object_get(json_array_get(samples, slot), "row");
        bool is_right = json_is_true(json_object_get(row, "math_verify"));
        double value = rewards_total(rewards, (int64_t)slot);
        cr_assert(is_right || value != 1, "line %zu is paid", slot + 1);
        right += is_right;
        refused += is_right && value == 0;
        unread += is_right && isnan(value);
    }
    cr_assert_eq(json_array_size(samples), 611);
    cr_assert(right == 297 && refused == 14 && unread == 36, "%d %d %d", right, refused, unread);
    json_decref(samples);
    buffer_free(&file);
}

Test(builtin, an_integer_that_pandas_wrote_as_a_real_is_that_integer) {
    const char *exact = "{'builtin': 'exact'}";
    assert_totals("1", exact, sample("42", "42.0"));
    assert_totals("1", exact, sample("42", "'42.0'")); // from CSV
    assert_totals("1", exact, sample("42.0", "42.0"));
    assert_totals("0", exact, sample("3.1", "'3.10'"));
    assert_totals("0", exact, sample("v2", "'v2.0'"));
    assert_totals("1", exact, sample("0.1", "0.10000000149011612"));
    assert_totals("1", "{'builtin': 'regex', 'pattern': '<(.*)>'}", sample("<-7>", "-7.0"));
}

Test(builtin, exact_ignores_only_outer_space) {
    assert_totals("1", "{'builtin': 'exact'}", sample(" Paris\\n", "'Paris'"));
    assert_totals("0", "{'builtin': 'exact'}", sample("paris", "'Paris'"));
    assert_totals("1", "{'builtin': 'exact'}", sample("42", "42"));
    assert_fails("row 100: the row's answer is not", "{'builtin': 'exact'}", sample("", "{}"));
}

Test(builtin, regex_matches_or_extracts) {
    assert_totals("1 0", "{'builtin': 'regex', 'pattern': '^\\\\w+!'}",
                  "{'completion': 'été!'}, {'completion': ' no!'}");
    const char *extracting = "{'builtin': 'regex', 'pattern': '<a>(.*?)</a>'}";
    assert_totals("1", extracting, sample("<a>x</a> no, <a> y </a>", "'y'"));
    assert_totals("0", extracting, sample("y", "'y'"));
    assert_fails("pattern, byte 2: not valid", "{'builtin': 'regex', 'pattern': '(a'}", "{}");
}

Test(builtin, length_counts_tokens) {
    const char *samples = "{'completion_ids': [5]}, {'completion_ids': [5, 6, 7, 8]}";
    assert_totals("1 4", "{'builtin': 'length'}", samples);
    assert_totals("-2 -1", "{'builtin': 'length', 'target': 3}", samples);
}

Test(builtin, the_answer_must_be_somewhere) {
    assert_totals("1", "{'builtin': 'number'}",
                  "{'completion': '3', 'row': {'reward_model': {'ground_truth': '3'}}}");
    assert_fails("reward \"number\": the row needs \"answer\", and has \"label\"",
                 "{'builtin': 'number'}", "{'row': {'label': 3}}");
}

// TRL issue 5775.
Test(builtin, the_sum_is_weighted_and_skips_what_is_not_a_number) {
    struct error error;
    struct rewards *rewards;
    assert_ok(rewards = trial_open("{'builtin': 'number', 'weight': 2},"
                                   "{'model': 'a/c', 'weight': -0.5, 'name': 'learnt'}",
                                   &error));
    json_t *samples = parsed(formatted("[%s, %s, %s, %s]", sample("1", "1"), sample("1", "1"),
                                       sample("1", "null"), sample("1", "null")));
    assert_ok(batch_run(rewards, samples, 1, &error));
    json_decref(samples);
    rewards_set(rewards, 0, 1, 3);
    rewards_set(rewards, 1, 1, INFINITY);
    rewards_set(rewards, 2, 1, 3);
    cr_assert_str_eq(rewards_name(rewards, 1), "learnt");
    cr_assert_eq(rewards_value(rewards, 0, 0), 1);
    cr_assert_eq(rewards_total(rewards, 0), 0.5);
    cr_assert_eq(rewards_total(rewards, 1), 2);
    cr_assert_eq(rewards_total(rewards, 2), -1.5);
    cr_assert(isnan(rewards_total(rewards, 3)));
}

Test(builtin, gsm8k_solutions_earn_their_own_answers) {
    struct error error;
    struct buffer file = {0};
    assert_ok(file_read(test_data_path("gsm8k/test.jsonl"), 1 << 24, &file, &error));
    json_t *samples = json_array();
    for (char *rest = file.data, *line; (line = strsep(&rest, "\n")) && *line;) {
        json_t *row = json_loads(line, 0, NULL), *solution = json_object_get(row, "answer");
        char digits[32] = "", *end = digits;
        for (const char *at = strrchr(json_string_value(solution), ' '); *at; at++)
            if (*at != ',')
                *end++ = *at;
        json_array_append_new(samples, json_pack("{sOs{sI}}", "completion", solution, "row",
                                                 "answer", strtoll(digits, NULL, 10)));
        json_decref(row);
    }
    struct rewards *rewards;
    assert_ok(rewards = trial_open("{'builtin': 'number', 'concurrency': 3}", &error));
    assert_ok(batch_run(rewards, samples, 1, &error));
    cr_assert_eq(json_array_size(samples), 1319);
    for (int slot = 0; slot < 1319; slot++)
        cr_assert_eq(rewards_total(rewards, slot), 1, "row %d", slot);
    json_decref(samples);
    buffer_free(&file);
}
