// What a job shares with other jobs and other users of its host: nothing.
#include <glob.h>
#include <sys/stat.h>

#include "tests/recovery/trial.h"

static struct job *paused_job(const char *name) {
    arm("step-2.begin", SIGSTOP);
    struct job *job = job_start(trial_job(name, 4));
    await_sigstop(job);
    return job;
}

Test(neighbours, two_jobs_side_by_side_end_as_one_alone_does) {
    struct job *alone = job_run(trial_job("alone", 4));
    struct job *jobs[] = {paused_job("one"), paused_job("other"), paused_job("killed")};
    cr_assert(kill(jobs[2]->pid, SIGKILL) == 0); // its workers clear up after it
    job_wait(jobs[2]);
    cr_assert(kill(jobs[0]->pid, SIGCONT) == 0 && kill(jobs[1]->pid, SIGCONT) == 0);
    for (int i = 0; i < 2; i++) {
        cr_assert_eq(job_wait(jobs[i]), 0, "%s", job_stderr(jobs[i]));
        cr_assert_eq(count_events(jobs[i], "death"), 0);
        assert_same_result(alone, jobs[i]);
    }
}

Test(neighbours, the_temporary_folder_may_be_that_of_shared_memory) {
    struct job *job = quick_job("job", 1);
    memmove(job->arguments + 2, job->arguments, job->argument_count * sizeof(char *));
    job->arguments[0] = "/usr/bin/env";
    job->arguments[1] = "TMPDIR=/dev/shm";
    cr_assert_eq(json_array_size(job_lines(job_run(job), "metrics")), 1);
}

static void assert_private(const char *path) {
    struct stat status;
    cr_assert(stat(path, &status) == 0 && status.st_uid == getuid() && !(status.st_mode & 077),
              "%s is open to others", path);
}

// It must be a Unix socket, either without a name or in a private folder. An abstract name, which
// starts with @, is open to all. Returns whether it has one.
static bool check_socket(const char *table, ino_t inode) {
    const char *named = strstr(table, formatted(" %ju ", (uintmax_t)inode));
    cr_assert(named || strstr(table, formatted(" %ju\n", (uintmax_t)inode)), "not a Unix socket");
    if (!named)
        return false;
    named = strchr(named + 1, ' ') + 1;
    char *path = kept(strndup(named, strcspn(named, "\n")));
    cr_assert(path[0] == '/', "%s is open to others", path);
    *strrchr(path, '/') = '\0';
    assert_private(path);
    return true;
}

Test(neighbours, sockets_and_shared_memory_are_the_users_alone_under_any_umask) {
    static const char *const names[] = {"coordinator", "shardd.0", "gend.0", "traind.1"};
    umask(0);
    struct job *job = paused_job("job");
    cr_assert(!job_ended(job));
    assert_private(job->board);
    const char *table = file_text("/proc/net/unix");
    int sockets = 0, regions = 0;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        glob_t found;
        cr_assert(glob(formatted("/proc/%d/fd/*", job_process(job, names[i])), 0, NULL, &found) ==
                  0);
        for (char **path = found.gl_pathv; *path; path++) {
            char target[256] = "", own[256] = "";
            struct stat status;
            cr_assert(readlink(*path, target, sizeof target - 1) > 0 && stat(*path, &status) == 0);
            const char *ours = formatted("/proc/self/fd%s", strrchr(*path, '/'));
            if (readlink(ours, own, sizeof own - 1) > 0 && strcmp(own, target) == 0)
                continue; // the test runner's, which the job has inherited
            if (S_ISSOCK(status.st_mode))
                sockets += check_socket(table, status.st_ino);
            if (strstr(target, "/dev/shm/") == target) {
                assert_private(*path);
                regions++;
            }
        }
        globfree(&found);
    }
    cr_assert(sockets >= 2 && regions >= 3);
    cr_assert(kill(job->pid, SIGCONT) == 0 && job_wait(job) == 0);
}
