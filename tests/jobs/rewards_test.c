// Users' own rewards, in each form, get the right sample and row from a running job.
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>

#include "common/base/file.h"
#include "tests/jobs/oracle.h"

// Each gives a multiple of the row's answer, and fails on the answer 13.
static const char grader[] =
    "import json, sys\n"
    "def grade(completion, answer):\n"
    "    assert answer != 13, 'unlucky'\n"
    "    return answer * len(completion.encode())\n"
    "def by_group(completions, answer, **rest):\n"
    "    return [grade(*pair) for pair in zip(completions, answer)]\n"
    "if __name__ == '__main__':\n"
    "    for line in sys.stdin.buffer:\n"
    "        sample = json.loads(line)\n"
    "        print(-grade(sample['completion'], sample['row']['answer']), flush=True)\n";

static json_t *read_request(int client) {
    char request[8192] = {0};
    json_t *body = NULL;
    for (ssize_t got = 0, bytes = 1; bytes > 0 && !body; got += bytes) {
        bytes = read(client, request + got, sizeof request - 1 - got);
        const char *start = strstr(request, "\r\n\r\n");
        body = start ? json_loads(start, JSON_ALLOW_NUL, NULL) : NULL;
    }
    return body;
}

static void *serve(void *listener) {
    for (int client; (client = accept4(*(int *)listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        json_t *request = read_request(client);
        double answer = json_number_value(json_array_get(json_object_get(request, "labels"), 0));
        dprintf(client, "HTTP/1.1 %d X\r\nConnection: close\r\n\r\n", answer == 13 ? 422 : 200);
        dprintf(client,
                answer == 13 ? "unlucky %g" : "{\"rewards\": [%g], \"extra_logs\": {\"n\": [7]}}",
                answer / 4);
        json_decref(request);
        close(client);
    }
    return NULL;
}

// Starts a server on the loopback interface, which lasts until the test ends.
static const char *url_reward(void) {
    static int listener;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t bytes = sizeof address;
    pthread_t thread;
    listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    cr_assert(bind(listener, (struct sockaddr *)&address, bytes) == 0 &&
              listen(listener, 64) == 0 &&
              getsockname(listener, (struct sockaddr *)&address, &bytes) == 0 &&
              setenv("no_proxy", "127.0.0.1", 1) == 0 &&
              pthread_create(&thread, NULL, serve, &listener) == 0 && pthread_detach(thread) == 0);
    return formatted("{'name': 'server', 'url': 'http://127.0.0.1:%d/', 'weight': 8}",
                     ntohs(address.sin_port));
}

#define PYTHON_REWARD "{'name': 'function', 'python': 'grade.py:by_group', 'weight': 3}"
#define COMMAND_REWARD "{'name': 'program', 'command': ['python3', 'grade.py'], 'concurrency': 2}"

// Row r has the answer `first_answer` + r.
static struct job *grpo_with(const char *rewards, int first_answer) {
    struct buffer rows = {0};
    for (int row = 0; row < 6; row++)
        buffer_printf(&rows, "{\"prompt\": \"%d:\", \"answer\": %d}\n", row, first_answer + row);
    scratch_file("rows.jsonl", kept(rows.data));
    scratch_file("grade.py", grader);
    return job_new("grpo",
                   "{'task': 'grpo', 'model': 'models/gpt2', 'rewards': [%s], 'ranks_per_node': 2,"
                   " 'data': {'train': 'rows.jsonl'}, 'training': {'batch_size': 3},"
                   " 'generation': {'max_new_tokens': 6, 'samples_per_prompt': 3},"
                   " 'log': {'samples': 'all'}}",
                   rewards);
}

Test(rewards, every_form_is_weighted_and_summed_for_the_right_sample) {
    struct job *job =
        job_run(grpo_with(formatted(PYTHON_REWARD ", " COMMAND_REWARD ", %s", url_reward()), 1));
    assert_on_policy(job, 2);
    const json_t *samples = job_lines(job, "samples"), *sample;
    cr_assert_eq(json_array_size(samples), 18);
    double first_mean = 0;
    size_t i;
    json_array_foreach(samples, i, sample) {
        double answer = 1 + number_at(sample, "row");
        double graded = answer * (double)json_string_length(json_object_get(sample, "completion"));
        cr_assert_eq(number_at(sample, "reward"), 3 * graded - graded + 8 * answer / 4);
        first_mean += i < 9 ? graded / 9 : 0;
    }
    const json_t *means = json_object_get(job_line(job, "metrics", 0), "rewards");
    cr_assert_float_eq(number_at(means, "function"), first_mean, 1e-4);
    cr_assert_float_eq(number_at(means, "program"), -first_mean, 1e-4);
}

static void a_failing_reward_names_the_row_and_the_cause(const char *reward) {
    struct job *job = grpo_with(reward, 9);
    job_fails(job, 1, "row 4");
    cr_assert(strstr(job_stderr(job), "unlucky"), "%s", job_stderr(job));
}
TEST_WITH(a_failing_reward_names_the_row_and_the_cause, python, PYTHON_REWARD)
TEST_WITH(a_failing_reward_names_the_row_and_the_cause, command, COMMAND_REWARD)
TEST_WITH(a_failing_reward_names_the_row_and_the_cause, url, url_reward())

Test(rewards, a_failure_leaves_a_checkpoint_from_which_the_mended_job_resumes) {
    struct job *job =
        job_set(grpo_with(PYTHON_REWARD, 9), "data.shuffle=false training.batch_size=2");
    job_fails(job, 1, "row 4");
    cr_assert(strstr(job_stderr(job), "resumes from the checkpoint of step 2"), "%s",
              job_stderr(job));
    scratch_file("grade.py", "def by_group(completions): return [-1] * len(completions)\n");
    job_run(job);
    cr_assert_eq(json_array_size(job_lines(job, "metrics")), 3);
    cr_assert_gt(number_at(job_line(job, "metrics", 1), "reward"), 0);
    cr_assert_eq(number_at(job_line(job, "metrics", 2), "reward"), -3);
}

Test(rewards, a_process_that_dies_now_and_then_changes_no_result) {
    scratch_file("frail.py", "import itertools, os, grade\n"
                             "calls = itertools.count()\n"
                             "def by_group(completions, answer):\n"
                             "    if next(calls) == 2: os._exit(1)\n"
                             "    return grade.by_group(completions, answer)\n");
    struct job *job = job_run(grpo_with("{'python': 'frail.py:by_group'}", 1));
    cr_assert(strstr(job_stderr(job), "has died, and is started again"), "%s", job_stderr(job));
    const json_t *samples = job_lines(job, "samples"), *sample;
    cr_assert_eq(json_array_size(samples), 18);
    size_t i;
    json_array_foreach(samples, i, sample) {
        double bytes = (double)json_string_length(json_object_get(sample, "completion"));
        cr_assert_eq(number_at(sample, "reward"), (1 + number_at(sample, "row")) * bytes);
    }
}

Test(rewards, numbers_beside_the_value_are_logged_as_means) {
    scratch_file("more.py",
                 "def verl(solution_str, ground_truth):\n"
                 "    return {'score': 1, 'odd': ground_truth % 2 == 1,\n"
                 "            'said': solution_str, chr(0): 1}\n"
                 "def openrlhf(queries, labels):\n"
                 "    return {'rewards': [1], 'extra_logs': {'label': labels, 'pair': [1, 2]}}\n"
                 "def trl(completions, log_metric):\n"
                 "    log_metric('size', len(completions))\n"
                 "    return [0] * len(completions)\n");
    scratch_file("more.sh", "while read -r _; do echo '{\"reward\": 1, \"cost\": 0.5}'; done\n");
    const char *rewards = formatted("{'python': 'more.py:verl'}, {'python': 'more.py:openrlhf'},"
                                    "{'python': 'more.py:trl'},"
                                    "{'name': 'program', 'command': ['sh', 'more.sh']}, %s",
                                    url_reward());
    struct job *job = job_run(job_set(grpo_with(rewards, 1), "training.batch_size=6"));
    const json_t *extras = json_object_get(job_line(job, "metrics", 0), "reward_extras");
    cr_assert_eq(number_at(extras, "verl/odd"), 0.5);
    cr_assert_eq(number_at(extras, "openrlhf/label"), 3.5);
    cr_assert_eq(number_at(extras, "trl/size"), 3);
    cr_assert_eq(number_at(extras, "program/cost"), 0.5);
    cr_assert_eq(number_at(extras, "server/n"), 7);
    cr_assert_eq(json_object_size(extras), 5);
}

// TRL issue 5775.
Test(rewards, a_sample_with_no_value_is_left_out_and_counted) {
    scratch_file("gaps.py", "def f(completions): return [1, float('nan'), 3]\n");
    struct job *job = job_run(grpo_with("{'python': 'gaps.py:f'}", 1));
    const json_t *metrics = job_line(job, "metrics", 0);
    cr_assert_eq(number_at(metrics, "unrewarded"), 3);
    cr_assert_float_eq(number_at(metrics, "reward"), 2, 1e-6);
    cr_assert_gt(number_at(metrics, "grad_norm"), 0);
    cr_assert(json_is_null(json_object_get(job_line(job, "samples", 1), "reward")));
    cr_assert_float_eq(number_at(job_line(job, "samples", 2), "advantage"), 0.7071, 1e-3);
}

Test(rewards, a_function_reads_the_epoch_as_in_trl) {
    scratch_file("epoch.py", "def epoch(completions, trainer_state, **rest):\n"
                             "    return [trainer_state.epoch] * len(completions)\n");
    struct job *job =
        job_run(job_set(grpo_with("{'python': 'epoch.py:epoch'}", 1), "training.steps=4"));
    const double expected[] = {0, 0.5, 1, 1.5};
    for (int step = 0; step < 4; step++)
        cr_assert_float_eq(number_at(job_line(job, "metrics", step), "reward"), expected[step],
                           1e-8);
}

Test(rewards, generate_keeps_its_samples_when_a_reward_fails_for_good) {
    struct job *job =
        job_set(grpo_with("{'command': ['sh', '-c', 'read -r line; exit 1']}", 1), "task=generate");
    cr_assert_eq(job_wait(job_start(job)), 1, "%s", job_stderr(job));
    cr_assert_eq(json_array_size(job_lines(job, "samples")), 18);
    cr_assert(json_is_null(json_object_get(job_line(job, "samples", 0), "reward")));
}

Test(rewards, an_interrupt_does_not_wait_for_a_reward_to_be_imported) {
    scratch_file("slow.py", "import time\nopen('importing', 'w').close()\ntime.sleep(3600)\n");
    struct job *job = job_start(grpo_with("{'python': 'slow.py:never'}", 1));
    await(path_exists(scratch_path("importing")));
    cr_assert(kill(job->pid, SIGINT) == 0);
    cr_assert_eq(job_wait(job), 128 + SIGINT);
    cr_assert(strstr(job_stderr(job), "stopped by signal 2") && !strstr(job_stderr(job), "data"),
              "%s", job_stderr(job));
}

// Each row in turn is the one that has the column, so it is once among those that are held out.
Test(rewards, a_column_that_only_one_row_has_is_none_in_the_others) {
    scratch_file("bonus.py", "def named(completions, bonus):\n"
                             "    return [1 if each is None else each for each in bonus]\n"
                             "def among_all(completions, **columns):\n"
                             "    return named(completions, columns['bonus'])\n");
    for (int marked = 0; marked < 2; marked++) {
        const char *plain = "{\"prompt\": \"a\"}\n", *rich = "{\"prompt\": \"b\", \"bonus\": 5}\n";
        struct job *job = grpo_with("{'python': 'bonus.py:named'},"
                                    "{'python': 'bonus.py:among_all', 'weight': 10}",
                                    1);
        scratch_file("rows.jsonl", formatted("%s%s", marked ? plain : rich, marked ? rich : plain));
        job->name = formatted("row-%d", marked);
        job_run(
            job_set(job, "output_dir=%s data.eval_fraction=0.5 training.batch_size=1", job->name));
        bool trained = number_at(job_line(job, "samples", 0), "row") == marked;
        cr_assert_eq(number_at(job_line(job, "metrics", 0), "reward"), trained ? 55 : 11);
        cr_assert_eq(number_at(job_line(job, "eval", -1), "reward"), trained ? 11 : 55);
    }
}

Test(rewards, files_of_evaluation_that_lack_a_column_are_named) {
    scratch_file("eval.jsonl", "{\"prompt\": \"a\"}\n");
    job_fails(job_set(grpo_with(PYTHON_REWARD, 1), "data.eval=eval.jsonl"), 2,
              "data.eval: reward \"function\": the row needs \"answer\"");
}

Test(rewards, verls_answer_may_be_within_the_text_of_its_json) {
    scratch_file("truth.py", "def f(solution_str, ground_truth): return ground_truth\n");
    struct job *job = grpo_with("{'python': 'truth.py:f'}", 1);
    scratch_file("rows.jsonl",
                 "{\"prompt\": \"a\", \"reward_model\": \"{\\\"ground_truth\\\": 7}\"}\n");
    cr_assert_eq(number_at(job_line(job_run(job), "metrics", 0), "reward"), 7);
}
