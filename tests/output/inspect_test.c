// `inspect` on jobs that run, hang and end, on checkpoints, and on folders that are neither.
#include <glob.h>
#include <signal.h>
#include <stdio.h>

#include "tests/output/console.h"

#define INSPECT(status, ...)                                                                    \
    console_run(CONSOLE_PIPE, (const char *[]){build_path("tools/inspect"), __VA_ARGS__, NULL}, \
                status)

static struct job *two_rank_job(const char *name, int steps) {
    return job_new(name,
                   "{'task': 'sft', 'model': 'models/llama', 'data': {'train': 'data/texts.jsonl'},"
                   " 'ranks_per_node': 2, 'sharding': {'stage': 3},"
                   " 'training': {'steps': %d, 'batch_size': 2}}",
                   steps);
}

Test(inspect, a_stuck_job_shows_who_holds_it_up) {
    struct job *job = job_start(two_rank_job("stuck", 1000000));
    job_await_step(job, 1);
    pid_t pid = job_process(job, "traind.1");
    job_signal(job, "traind.1", SIGSTOP);
    const char *text;
    await(strstr(text = INSPECT(0, "stuck"), "traind.0 is waiting for") ||
          strstr(text, "coordinator is waiting for traind.1\n"));
    assert_has(text, "running, in phase");
    assert_has(
        text, formatted("traind.1 has stopped beating: it is suspended, and `kill -CONT %d`", pid));
    cr_assert(!strstr(text, "traind.0 has stopped") && !strstr(text, "shardd.1 has stopped"));

    job_signal(job, "coordinator", SIGKILL);
    kill(pid, SIGCONT);
    job_wait(job);
    assert_has(INSPECT(0, "stuck"), "not running");
}

Test(inspect, watching_ends_with_the_job) {
    struct job *job = job_start(two_rank_job("short", 20));
    job_await_step(job, 1);
    const char *text = INSPECT(0, "short", "--watch");
    cr_assert_eq(job_wait(job), 0);
    assert_has(text, "short: sft, 20 of 20 steps done, finished\n");
    assert_has(text, "\nMODEL   STATE     VERSION  LEASED TO\npolicy  released  20       -\n");
    assert_has(text, "\npolicy    1     cpu    ");
    assert_has(text, "\noptimizer  ");
    assert_has(text, "\nshardd.1     ");
}

Test(inspect, a_checkpoint_with_one_changed_byte_is_damaged) {
    struct job *job = job_run(two_rank_job("saved", 1));
    assert_has(INSPECT(0, "saved/checkpoints/step-1"), "a whole checkpoint");

    glob_t shards;
    cr_assert(glob(job_path(job, "checkpoints/step-1/policy*1*"), 0, NULL, &shards) == 0);
    FILE *shard = fopen(shards.gl_pathv[0], "r+be");
    globfree(&shards);
    int byte = fgetc(shard);
    cr_assert(fseek(shard, 0, SEEK_SET) == 0 && fputc(byte ^ 1, shard) != EOF && !fclose(shard));
    const char *text = INSPECT(1, "saved/checkpoints/step-1", "--json");
    json_t *pass = kept_json(json_loads(text, JSON_DISABLE_EOF_CHECK, NULL));
    const json_t *listed = json_object_get(pass, "shards");
    cr_assert(json_is_null(json_object_get(json_array_get(listed, 0), "fault")), "%s", text);
    assert_has(text_at(json_array_get(listed, 1), "fault"), "policy");
}

Test(inspect, a_folder_that_is_no_job_is_refused_with_a_hint) {
    assert_has(INSPECT(2, "missing"), "hint: give the output_dir of a job");
    scratch_file("runs/sft/status.json", "[]");
    assert_has(INSPECT(2, "runs/sft"), "another program's");
    assert_has(INSPECT(2, "runs"), "hint: give one of the jobs inside it, such as runs/sft\n");
}

Test(inspect, it_explains_itself) {
    assert_has(INSPECT(0, "--help"), "usage: inspect");
    assert_has(INSPECT(0, "--version"), BATON_VERSION);
    assert_has(INSPECT(2, "--json"), "usage: inspect");
    assert_has(INSPECT(2, "one", "--unknown"), "usage: inspect");
}
