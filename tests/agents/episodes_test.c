// Episodes in real jobs, with nothing but Python's standard library. tests/peers has the rest.
#include <math.h>
#include <signal.h>

#include "common/base/file.h"
#include "tests/jobs/oracle.h"

// Two turns. Of the prompt "Hi:", every episode fails; of any other, those whose first turn has a
// length that divides by five.
static const char environment[] =
    "import os, time\n"
    "class Game:\n"
    "    async def reset(self, states):\n"
    "        assert states['observation'] != 'Hi:'\n"
    "        self.turns = 0\n"
    "        return states\n"
    "    async def step(self, states):\n"
    "        self.turns += 1\n"
    "        if os.path.exists('wait'):\n"
    "            open('pids.new', 'w').write(f'{os.getpid()} {os.getppid()}')\n"
    "            os.rename('pids.new', 'pids')\n"
    "            time.sleep(1000)\n"
    "        size = len(states['action_text'].encode())\n"
    "        assert self.turns > 1 or size % 5\n"
    "        return dict(rewards=size, environment_feedback=' and', done=self.turns == 2)\n";

static struct job *game_job(const char *settings) {
    scratch_file("game.py", environment);
    struct job *job = job_new(
        "job", "{'task': 'grpo', 'model': {'path': 'models/qwen2'},"
               " 'environment': {'python': 'game.py:Game'},"
               " 'data': {'train': 'data/prompts.jsonl', 'max_prompt_tokens': 96, 'limit': 4},"
               " 'generation': {'max_new_tokens': 100, 'samples_per_prompt': 3,"
               "                'stop': ['a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i', 'j']},"
               " 'training': {'steps': 2, 'batch_size': 4, 'learning_rate': 0.01},"
               " 'episodes': {'concurrency': 4}, 'log': {'samples': 'all', 'report': false}}");
    return job_set(job, "%s", settings);
}

Test(episodes, a_step_does_not_use_the_room_of_longer_evaluations) {
    scratch_file("long.py", "class Game:\n"
                            "    async def reset(self, states):\n"
                            "        return dict(observation='7' * 190)\n"
                            "    async def step(self, states):\n"
                            "        return dict(rewards=1, environment_feedback='', done=True)\n");
    struct job *job = job_run(game_job("environment.python=long.py:Game generation.stop=[] "
                                       "generation.ignore_eos=true training.steps=1 "
                                       "eval.generation.max_new_tokens=150"));
    cr_assert_eq(number_at(job_line(job, "metrics", 0), "completion_tokens"), 96 + 100 - 190);
}

static void trains_without_the_failed(const char *settings) {
    struct job *job = job_run(game_job(settings));
    assert_on_policy(job, 2);
    const json_t *metrics = job_line(job, "metrics", 0);
    cr_assert_geq(number_at(metrics, "failed_episodes"), 3);
    cr_assert_gt(number_at(metrics, "turns"), 1);
    cr_assert_gt(number_at(metrics, "grad_norm"), 0);
    const json_t *lines = job_lines(job, "samples"), *line;
    size_t i;
    json_array_foreach(lines, i, line) {
        cr_assert_neq(number_at(line, "row"), 1);
        cr_assert(isfinite(number_at(line, "advantage")));
    }
}

TEST_WITH(trains_without_the_failed, in_dapo, "task=dapo")
TEST_WITH(trains_without_the_failed, in_dr_grpo, "task=dr_grpo")
TEST_WITH(trains_without_the_failed, in_gspo, "task=gspo")
TEST_WITH(trains_without_the_failed, in_rloo_at_stage_1,
          "task=rloo ranks_per_node=2 sharding.stage=1")
TEST_WITH(trains_without_the_failed, in_reinforce_at_stage_2,
          "task=reinforce++ ranks_per_node=2 sharding.stage=2")
TEST_WITH(trains_without_the_failed, with_recurrent_layers, "model.path=models/qwen3_5_text")
TEST_WITH(trains_without_the_failed, in_ppo_with_a_reward_model,
          "task=ppo rewards=[{'model':'models/qwen2-reward'}]")

Test(episodes, a_reward_that_takes_groups_gets_those_that_have_not_failed) {
    scratch_file("reward.py",
                 "def size(completions): return [len(completions)] * len(completions)\n");
    // With an agent it runs in a process of its own, and not beside the environments.
    scratch_file("agent.py",
                 "import json, urllib.request as web\n"
                 "def run(row, base_url, api_key):\n"
                 "    body = json.dumps(dict(model='any', prompt=row['prompt'])).encode()\n"
                 "    headers = {'Authorization': 'Bearer ' + api_key}\n"
                 "    reply = web.urlopen(web.Request(base_url + '/completions', body, headers))\n"
                 "    assert len(json.load(reply)['choices'][0]['text']) % 2\n");
    struct job *job = job_run(game_job("task=generate environment=null agent.python=agent.py:run "
                                       "rewards=[{'python':'reward.py:size'}]"));
    int kept[4] = {0};
    const json_t *lines = job_lines(job, "samples"), *line;
    size_t i;
    json_array_foreach(lines, i, line) kept[(int)number_at(line, "row")]++;
    json_array_foreach(lines, i, line)
        cr_assert_eq(number_at(line, "reward"), kept[(int)number_at(line, "row")]);
    cr_assert(json_array_size(lines) > 0 && json_array_size(lines) < 12);
}

struct pids {
    pid_t worker, pool;
};

// Returns once an episode hangs.
static struct pids start_waiting(struct job *job) {
    scratch_file("wait", "");
    job_start(job_set(job, "episodes.concurrency=1"));
    await(path_exists(scratch_path("pids")));
    char *rest;
    pid_t worker = (pid_t)strtol(file_text(scratch_path("pids")), &rest, 10);
    return (struct pids){worker, (pid_t)strtol(rest, NULL, 10)};
}

static bool is_gone(pid_t pid) {
    const char *state = strrchr(file_text(formatted("/proc/%d/stat", pid)), ')');
    return !state || state[2] == 'Z';
}

static void ends_with_the_coordinator(int signal_number) {
    struct job *job = game_job("");
    struct pids pids = start_waiting(job);
    cr_assert(kill(job->pid, signal_number) == 0);
    cr_assert_eq(job_wait(job), 128 + signal_number);
    await(is_gone(pids.worker) && is_gone(pids.pool));
}

TEST_WITH(ends_with_the_coordinator, when_it_is_killed, SIGKILL)
TEST_WITH(ends_with_the_coordinator, when_it_is_stopped, SIGTERM)

Test(episodes, a_pool_that_dies_is_started_again) {
    struct job *job = game_job("");
    struct pids pids = start_waiting(job);
    cr_assert(unlink(scratch_path("wait")) == 0 && kill(pids.pool, SIGKILL) == 0);
    cr_assert_eq(job_wait(job), 0, "%s", job_stderr(job));
    cr_assert(strstr(job_stderr(job), "left out: the process was killed by signal 9"));
    assert_on_policy(job, 2);
    await(is_gone(pids.worker));
}
