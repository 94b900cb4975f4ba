// Python functions in the styles of TRL, verl and OpenRLHF.
#include "tests/rewards/trial.h"

static void need_python(void) {
    struct error error;
    if (!trial_open("{'command': ['python3', '-c', '']}", &error))
        cr_skip_test("python3 is not installed");
}

TestSuite(python, .timeout = 120);

static const char *function(const char *source, const char *settings) {
    need_python();
    scratch_file("code/mine.py", source);
    return formatted("{'python': 'code/mine.py:f'%s}", settings);
}

Test(python, trl_gets_each_group_in_order_with_its_columns) {
    const char *reward = function(
        "def f(prompts, completions, completion_ids, level, trainer_state, **rest):\n"
        "    print('chatter'); rest['log_metric']('x', 1)\n"
        "    assert prompts == ['Q', 'Q'] and completion_ids == [[4], [5]] and rest['other']\n"
        "    assert (trainer_state.global_step, trainer_state.max_steps) == (7, 9)\n"
        "    return [level[0] + int(''.join(completions)), None]\n",
        ", 'concurrency': 2");
#define GROUP(level)                                                                 \
    "{'prompt': 'Q', 'completion': '1', 'completion_ids': [4], 'row': {'other': 0, " \
    "'level': " level "}}, {'prompt': 'Q', 'completion': '2', 'completion_ids': [5]}"
    struct error error;
    const char *totals;
    assert_ok(totals = trial_totals(reward, GROUP("100") "," GROUP("200"), 2, &error));
    cr_assert_str_eq(totals, "112 nan 212 nan");
    assert_fails("the row needs \"level\"", reward, "{'row': {'other': 0}}");
}

Test(python, trl_gets_conversations_as_messages) {
    assert_totals("1",
                  function("async def f(completions, answer):\n"
                           "    return [completions == [[{'role': 'assistant', 'content': a}]]"
                           " for a in answer]\n",
                           ""),
                  "{'prompt': [{'role': 'user', 'content': 'Q'}], 'completion': 'é',"
                  " 'row': {'answer': 'é', 'unwanted': 1}}");
}

Test(python, verl_gets_one_sample_by_name) {
    scratch_file("code/beside.py", "BASE = 10\n");
    const char *body = " f(data_source, solution_str, ground_truth, extra_info=None, scale=1):\n"
                       "    from beside import BASE\n"
                       "    assert (data_source, solution_str, ground_truth) == ('s', 'A', 'G')\n"
                       "    return {'score': BASE + scale * extra_info['n'], 'why': 'so'}\n";
    const char *sample = "{'completion': 'A', 'row': {'data_source': 's', 'extra_info': {'n': 2},"
                         " 'reward_model': {'ground_truth': 'G'}}}";
    assert_totals("16", function(formatted("def%s", body), ", 'kwargs': {'scale': 3}"), sample);
    assert_totals("12", function(formatted("async def%s", body), ""), sample);
}

Test(python, openrlhf_gets_special_tokens) {
    const char *sample = "{'prompt': 'Q', 'completion': 'A', 'row': {'answer': 'G'}}";
    assert_totals(
        "3",
        function("import array\n"
                 "def f(queries, prompts, labels, **kwargs):\n"
                 "    assert (queries, prompts, labels) == (['<s>QA</s>'], ['<s>Q'], ['G'])\n"
                 "    return {'rewards': array.array('f', [3]), 'scores': [0]}\n",
                 ""),
        sample);
    assert_totals("9", function("def f(q, p, l): return len(q[0])", ", 'style': 'openrlhf'"),
                  sample);
}

Test(python, modules_and_factories_load) {
    need_python();
    scratch_file("package/rules.py", "def make(value):\n"
                                     "    return lambda completions: [value] * len(completions)\n");
    assert_totals("5", "{'python': 'package.rules:make', 'kwargs': {'value': 5}}", "{}");
}

Test(python, what_cannot_load_is_found_at_the_start) {
    static const struct {
        const char *source, *settings, *message;
    } faults[] = {
        {"\nimport baton_absent", "", "mine.py, line 2: ModuleNotFoundError"},
        {"def f(:", "", "SyntaxError"},
        {"def g(completions): pass", "", "has no function f"},
        {"def f(text): pass", "", "the parameters (text) are not those of"},
        {"def f(completions): pass", ", 'kwargs': {'k': 1}", "kwargs has k"},
        {"", ", 'interpreter': 'baton-no-python'", "cannot run baton-no-python"},
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        struct error error;
        assert_refused(trial_open(function(faults[i].source, faults[i].settings), &error),
                       faults[i].message);
    }
}

Test(python, failures_give_the_row_and_the_cause) {
    static const struct {
        const char *body, *message;
    } faults[] = {
        {"raise ValueError('bad sum')", "mine.py, line 2: ValueError: bad sum"},
        {"return [1, 2]", "row 100: the function returned [1, 2] for 1 completions"},
        {"return ['good']", "returned 'good', not a number"},
        {"import os; os._exit(9)", "exited with status 9"},
        {"input()", "EOFError"},
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++)
        assert_fails(faults[i].message,
                     function(formatted("def f(completions):\n    %s\n", faults[i].body), ""),
                     "{}");
    assert_fails(
        "no answer within",
        function("import time\ndef f(completions): time.sleep(600)", ", 'timeout_seconds': 0.2"),
        "{}");
}
