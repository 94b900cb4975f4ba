// Python functions in the styles of TRL, verl and OpenRLHF.
#include <math.h>
#include <signal.h>
#include <sys/wait.h>

#include "common/base/file.h"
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
        "    assert trainer_state.epoch == 1.75 and trainer_state.is_world_process_zero\n"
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
        {"def f(:", "", "SyntaxError: invalid syntax (mine.py, line 1)"},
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
        {"return [{'points': 1}]", "returned {'points': 1}, not a number"},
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

// Samples whose completions count from 0.
static const char *many(int count, const char *members) {
    const char *samples = "";
    for (int i = 0; i < count; i++)
        samples = formatted("%s%s{'completion': '%d'%s}", samples, i ? ", " : "", i, members);
    return samples;
}

static const char *counted(int count) {
    const char *values = "";
    for (int i = 0; i < count; i++)
        values = formatted("%s%s%d", values, i ? " " : "", i);
    return values;
}

Test(python, the_style_says_which_key_is_the_reward) {
    const char *body = "return {'score': 1, 'rewards': 0.25}";
    assert_totals("1", function(formatted("def f(solution_str): %s", body), ""), "{}");
    assert_totals("0.25", function(formatted("def f(queries): %s", body), ""), "{}");
}

// The values of verl's NaiveRewardManager, after its SingleTurnAgentLoop.
Test(python, verl_adds_to_extra_info) {
    const char *reward = function("def f(data_source, solution_str, ground_truth, extra_info):\n"
                                  "    assert extra_info['rollout_reward_scores'] == {}\n"
                                  "    return extra_info['num_turns'] + extra_info.get('n', 0)\n",
                                  "");
    assert_totals("2 12", reward, "{}, {'row': {'extra_info': {'n': 10}}}");
}

Test(python, verls_batch_form_gets_lists) {
    const char *source = "def f(data_sources, solution_strs, ground_truths, extra_infos, scale):\n"
                         "    assert (data_sources, ground_truths) == (['s'] * 2, ['G'] * 2)\n"
                         "    assert extra_infos == [{'n': 1, 'rollout_reward_scores': {}}] * 2\n"
                         "    return [{'score': scale * int(text)} for text in solution_strs]\n";
    const char *samples = many(2, ", 'row': {'data_source': 's', 'extra_info': {'n': 1},"
                                  " 'reward_model': {'ground_truth': 'G'}}");
    static const char *const styles[] = {"auto", "verl"};
    for (size_t i = 0; i < COUNT_OF(styles); i++) {
        struct error error;
        const char *settings = formatted(", 'kwargs': {'scale': 3}, 'style': '%s'", styles[i]);
        const char *totals;
        assert_ok(totals = trial_totals(function(source, settings), samples, 2, &error));
        cr_assert_str_eq(totals, "0 3");
    }
}

// OpenRLHF passes by position, and gives "" when the job has no label_key.
Test(python, openrlhfs_labels_go_by_any_name) {
    const char *reward =
        function("def f(queries, prompts, truths): return [['', None, 'G'].index(*truths)]", "");
    assert_totals("0", reward, "{}");
    assert_totals("1 2", reward, "{}, {'row': {'answer': 'G'}}");
    assert_totals("2", reward, "{'row': {'truths': 'G'}}");
}

Test(python, a_column_that_only_some_rows_have_is_none) {
    const char *samples = "{'row': {}}, {'row': {'tests': 4}}";
    assert_totals("nan 4", function("def f(completions, tests): return tests", ""), samples);
    assert_totals("nan 4", function("def f(completions, **row): return row['tests']", ""), samples);
    assert_totals("nan 4", function("def f(completions, tests=[9]): return tests", ""), samples);
}

Test(python, trl_takes_any_iterable_and_averages_metrics) {
    struct error error;
    struct rewards *rewards;
    assert_ok(rewards = trial_open(function("def f(completions, log_metric):\n"
                                            "    for text in completions:\n"
                                            "        log_metric('size', int(text))\n"
                                            "    return map(int, completions)\n",
                                            ""),
                                   &error));
    json_t *samples = parsed(formatted("[%s]", many(4, "")));
    assert_ok(batch_run(rewards, samples, 4, &error));
    json_t *extras = rewards_extras(rewards, 0);
    cr_assert_eq(rewards_total(rewards, 3), 3);
    cr_assert_eq(json_number_value(json_object_get(extras, "f/size")), 1.5);
    json_decref(extras);
    json_decref(samples);
}

Test(python, a_field_of_trainer_state_is_true_or_named) {
    assert_fails("trainer_state has no total_flos; it has global_step",
                 function("def f(completions, trainer_state): trainer_state.total_flos", ""), "{}");
}

// No call can end before all have begun, and then the last ends first.
Test(python, async_calls_overlap) {
    const char *meeting = "import asyncio\n"
                          "turns = []\n"
                          "async def meet(text):\n"
                          "    turns.append(turn := asyncio.Event())\n"
                          "    if len(turns) < 12: await turn.wait()\n"
                          "    turns.pop()\n"
                          "    if turns: turns[-1].set()\n"
                          "    return int(text)\n";
    static const char *const functions[] = {
        "async def f(solution_str): return await meet(solution_str)",
        "async def f(completions): return [await meet(*completions)]",
        "class Grader:\n"
        "    async def __call__(self, completions): return [await meet(*completions)]\n"
        "f = Grader()"};
    for (size_t i = 0; i < COUNT_OF(functions); i++)
        assert_totals(counted(12), function(formatted("%s%s", meeting, functions[i]), ""),
                      many(12, ""));
}

Test(python, an_async_failure_names_its_own_row) {
    assert_fails("row 101: ",
                 function("import asyncio\n"
                          "async def f(solution_str):\n"
                          "    await asyncio.sleep(0 if solution_str == '1' else 600)\n"
                          "    raise SystemExit(3)\n",
                          ""),
                 many(3, ""));
}

Test(python, the_users_own_event_loops_do_no_harm) {
    const char *start = "import asyncio\nasyncio.run(asyncio.sleep(0))\n";
    assert_totals("1", function(formatted("%sasync def f(solution_str): return 1", start), ""),
                  "{}");
    assert_totals("1 1",
                  function(formatted("%sdef f(solution_str):\n"
                                     "    asyncio.run(asyncio.sleep(0))\n"
                                     "    return asyncio.sleep(0, 1)\n",
                                     start),
                           ""),
                  "{}, {}");
}

// With 60 calls under way, no process would ever answer them all.
Test(python, overlapping_calls_outlive_repeated_deaths) {
    const char *reward = function("import asyncio, itertools, os\n"
                                  "count = itertools.count()\n"
                                  "async def f(solution_str):\n"
                                  "    if next(count) == 25: os._exit(1)\n"
                                  "    await asyncio.sleep(0.01)\n"
                                  "    return int(solution_str)\n",
                                  "");
    assert_totals(counted(60), reward, many(60, ""));
}

Test(python, the_call_that_kills_is_found_among_others) {
    const char *reward = function("import asyncio, os\n"
                                  "async def f(solution_str):\n"
                                  "    if solution_str == '1': os._exit(7)\n"
                                  "    return await asyncio.sleep(0.01, 1)\n",
                                  "");
    assert_fails("row 101: the process exited with status 7", reward, many(4, ""));
}

Test(python, relative_imports_work) {
    scratch_file("code/beside.py", "VALUE = 3\n");
    assert_totals("3",
                  function("def f(solution_str):\n"
                           "    from .beside import VALUE\n"
                           "    return VALUE\n",
                           ""),
                  "{}");
    scratch_file("src/grading/__init__.py", "BASE = 10\n");
    scratch_file("src/grading/shared.py", "from grading import BASE\n");
    scratch_file("src/grading/rules/__init__.py", "");
    scratch_file("src/grading/rules/sums.py", "from ..shared import BASE\n"
                                              "def f(solution_str): return BASE\n");
    assert_totals("10", "{'python': 'src/grading/rules/sums.py:f'}", "{}");
}

Test(python, a_file_may_have_the_name_of_a_module) {
    need_python();
    scratch_file("token.py", "raise RuntimeError('the bridge has imported this')\n");
    scratch_file("statistics.py", "from statistics import mean\n"
                                  "def f(solution_str): return mean([1, 3])\n");
    assert_totals("2", "{'python': 'statistics.py:f'}", "{}");
}

Test(python, only_a_missing_package_is_to_be_installed) {
    struct error error;
    cr_assert_null(trial_open(function("import baton_absent", ""), &error));
    cr_assert(strstr(error.hint, "install it"));
    cr_assert_null(trial_open(function("from json import absent", ""), &error));
    cr_assert_str_empty(error.hint);
    cr_assert_null(trial_open(function("from .absent import x", ""), &error));
    cr_assert_str_empty(error.hint);
}

static int interrupt_once_importing(void) {
    return path_exists(scratch_path("importing")) ? SIGINT : 0;
}

Test(python, a_signal_ends_an_import) {
    struct error error;
    const char *reward = function("import time\nopen('importing', 'w')\ntime.sleep(600)", "");
    trial_watch(interrupt_once_importing);
    cr_assert_null(trial_open(reward, &error));
    cr_assert_str_eq(error.message, "stopped by signal 2");
    cr_assert_eq(waitpid(-1, NULL, WNOHANG), -1);
}

Test(python, a_selector_picks_a_value_or_a_number_beside_it) {
    const char *reward = formatted(
        "{'builtin': 'length'}, %s",
        function("def f(solution_str): return {'score': 5, 'acc': True}", ", 'weight': 0.5"));
    struct error error;
    struct rewards *rewards;
    trial_set("algorithm.filter_by=f/acc");
    assert_ok(rewards = trial_open(reward, &error));
    json_t *samples = parsed("[{'completion_ids': [1, 2, 3]}]");
    assert_ok(batch_run(rewards, samples, 1, &error));
    json_t *extras = rewards_extras(rewards, 0);
    double total = rewards_total(rewards, 0);
    double values[] = {rewards_value(rewards, 0, 0), rewards_value(rewards, 0, 1)};
    cr_assert_eq(rewards_select(trial_config(), NULL, total, values, extras), 5.5);
    cr_assert_eq(rewards_select(trial_config(), "f", total, values, extras), 5);
    cr_assert_eq(rewards_select(trial_config(), "f/acc", total, values, extras), 1);
    cr_assert(isnan(rewards_select(trial_config(), "f/acc", total, values, NULL)));
    json_decref(extras);
    json_decref(samples);

    trial_set("algorithm.filter_by=f/accuracy");
    assert_refused(trial_totals(reward, "{}", 1, &error), "no number called \"accuracy\"");
    cr_assert(strstr(error.hint, "it gave: acc"));
}

Test(python, a_file_that_has_changed_is_not_imported_after_a_death) {
    scratch_file("changing.py", "import os\n"
                                "def score(solution_str):\n"
                                "    print('# changed', file=open(__file__, 'a'), flush=True)\n"
                                "    os._exit(1)\n");
    assert_fails("changing.py has changed since the job started", "{'python': 'changing.py:score'}",
                 "{'completion': 'a'}");
}
