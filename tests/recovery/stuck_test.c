// Workers that will not go on, will not die, or come back as another build.
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "tests/recovery/trial.h"

static struct job *long_job(const char *settings) {
    struct job *job = job_start(job_set(trial_job("job", 100000), "%s", settings));
    job_await_step(job, 1);
    return job;
}

// The death of a traced process reaches its parent only once the tracer has taken note of it. To
// the parent that is a process stuck in a driver.
Test(stuck, a_worker_that_outlives_sigkill_is_named) {
    struct job *job = long_job("cluster.timeout_seconds=2");
    pid_t pid = job_process(job, "gend.1");
    if (ptrace(PTRACE_SEIZE, pid, NULL, NULL) != 0)
        cr_skip_test("this host lets no process be traced");
    cr_assert(kill(pid, SIGKILL) == 0);
    await(job_ended(job));
    cr_assert_eq(waitpid(pid, NULL, __WALL), pid);
    cr_assert_eq(job_wait(job), 1);
    assert_said(job,
                "error: gend.1 was silent for 2 seconds (cluster.timeout_seconds), and has not "
                "ended 2 seconds after SIGKILL");
    assert_said(job, formatted("hint: process %d is stuck", pid));
}

// With this process as its subreaper the group is not orphaned, so the kernel sends it nothing.
Test(stuck, a_stopped_worker_dies_with_the_coordinator) {
    struct job *job = long_job("");
    const char *const names[] = {"shardd.0", "gend.1", "traind.0"};
    pid_t pids[COUNT_OF(names)];
    for (size_t i = 0; i < COUNT_OF(names); i++)
        pids[i] = job_process(job, names[i]);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        cr_assert(kill(pids[i], SIGSTOP) == 0);
        await(strstr(file_text(formatted("/proc/%d/status", pids[i])), "T (stopped)"));
    }
    cr_assert(kill(job->pid, SIGKILL) == 0);
    cr_assert_eq(job_wait(job), 128 + SIGKILL);
}

Test(stuck, restarts_count_by_process) {
    const char *settings = "ranks_per_node=4 cluster.restarts=1";
    struct job *whole = job_run(job_set(trial_job("whole", 2), "%s", settings));
    arm("step-2.begin", SIGSTOP);
    struct job *job = job_start(job_set(trial_job("job", 2), "%s", settings));
    await_sigstop(job);
    for (int rank = 0; rank < 4; rank++)
        job_signal(job, formatted("gend.%d", rank), SIGKILL);
    cr_assert(kill(job->pid, SIGCONT) == 0);
    cr_assert_eq(job_wait(job), 0, "%s", job_stderr(job));
    cr_assert_eq(count_events(job, "death"), 4);
    assert_same_result(whole, job);
}

// Into the scratch folder, as if it had been installed there. `other` changes its build's name.
static const char *install(const char *name, bool other) {
    struct error error;
    struct buffer program = {0};
    assert_ok(file_read(build_path(formatted("%s/%s", name, name)), SIZE_MAX, &program, &error));
    const char *marker = BATON_VERSION "+";
    char *build = memmem(program.data, program.bytes, marker, strlen(marker));
    cr_assert(build);
    if (other)
        build[strlen(marker)] = '!';
    const char *path = scratch_path(formatted("bin/%s", name));
    assert_ok(folder_make(scratch_path("bin"), &error) &&
              file_write(path, program.data, program.bytes, &error));
    cr_assert(chmod(path, 0700) == 0);
    buffer_free(&program);
    return path;
}

Test(stuck, a_worker_that_restarts_from_another_build_is_refused) {
    install("shardd", false);
    install("gend", false);
    install("traind", false);
    struct job *job = trial_job("job", 100000);
    job->arguments[0] = install("coordinator", false);
    job_await_step(job_start(job), 1);
    install("gend", true);
    job_signal(job, "gend.0", SIGKILL);
    cr_assert_eq(job_wait(job), 1);
    assert_said(job, "error: gend.0 is of Baton's build " BATON_VERSION "+!");
    assert_said(job, "rebuilt or upgraded");
}
