// Paces a job through its reward.
#include "tests/cluster/paced.h"

static const char reward[] =
    "count=0\n"
    "while read -r line; do\n"
    "    count=$((count + 1))\n"
    "    until [ -e \"allowed-$(((count + 7) / 8))\" ]; do sleep 0.02; done\n"
    "    echo ${#line}\n"
    "done\n";

struct job *paced_job(const char *name, const char *settings) {
    scratch_file("reward.sh", reward);
    struct job *job =
        job_new(name,
                "{'task': 'grpo', 'model': {'path': 'models/qwen2'},"
                " 'rewards': [{'command': ['sh', 'reward.sh'], 'timeout_seconds': %d}],"
                " 'data': {'train': 'data/prompts.jsonl', 'max_prompt_tokens': 96},"
                " 'generation': {'max_new_tokens': 12, 'samples_per_prompt': 2},"
                " 'training': {'steps': %d, 'batch_size': 4, 'learning_rate': 0.01},"
                " 'log': {'samples': 'all', 'report': false}}",
                DEADLINE_SECONDS, PACED_STEPS);
    return job_set(job, "%s", settings);
}

void paced_allow(int steps) {
    for (int step = 1; step <= steps; step++)
        scratch_file(formatted("allowed-%d", step), "");
}

static bool is_at(struct job *job, int step, const char *phase) {
    cr_assert(!job_ended(job), "%s", job_stderr(job));
    if (!path_exists(job_path(job, "status.json")))
        return false;
    const json_t *status = job_inspect(job);
    return number_at(status, "step") == step - 1 && strcmp(text_at(status, "phase"), phase) == 0;
}

void paced_await(struct job *job, int step) {
    await(is_at(job, step, "reward"));
}

struct job *paced_start(struct job *job) {
    paced_await(job_start(job), 1);
    return job;
}

static void signal_own_gends(const struct job *job, int signal_number) {
    const json_t *processes = json_object_get(job_inspect(job), "processes"), *process;
    size_t i;
    json_array_foreach(processes, i, process) {
        if (strcmp(text_at(process, "role"), "gend") == 0 &&
            json_is_false(json_object_get(process, "attached")))
            job_signal(job, text_at(process, "name"), signal_number);
    }
}

void paced_step_on_attachments(struct job *job, int step) {
    signal_own_gends(job, SIGSTOP);
    paced_allow(step - 1);
    await(is_at(job, step, "release"));
    signal_own_gends(job, SIGCONT);
    paced_await(job, step);
}

void paced_finish(struct job *job, const char *settings) {
    paced_allow(2 * PACED_STEPS); // a restart repeats some
    cr_assert_eq(job_wait(job), 0, "%s", job_stderr(job));
    struct job *calm = job_run(paced_job("calm", settings));
    assert_same_weights("calm/final", formatted("%s/final", job->name));
    assert_same_samples(calm, job);
    assert_on_policy(job, PACED_STEPS);
}

size_t count_events_of(const struct job *job, const char *event, const char *process) {
    const json_t *lines = job_lines(job, "events"), *line;
    size_t i, count = 0;
    json_array_foreach(lines, i, line) {
        count += strcmp(text_at(line, "event"), event) == 0 &&
                 strcmp(text_at(line, "process"), process) == 0;
    }
    return count;
}

void await_joins(struct job *job, const char *process, size_t count) {
    await(job_ended(job) || count_events_of(job, "join", process) >= count);
    cr_assert(!job_ended(job), "%s", job_stderr(job));
}

void assert_drawn_by(const struct job *job, int step, const char *worker) {
    for (int i = 0; i < PACED_SAMPLES; i++)
        cr_assert_str_eq(
            text_at(job_line(job, "samples", (step - 1) * PACED_SAMPLES + i), "worker"), worker,
            "step %d", step);
}
