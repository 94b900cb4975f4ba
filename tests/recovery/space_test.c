// A disk and a /dev/shm that are really full: small mounts that only the test and its jobs see.
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/statvfs.h>

#include "common/base/number.h"
#include "tests/recovery/trial.h"

#define NO_SPACE "No space left on device"

static void mount_small(const char *folder) {
    struct error error;
    assert_ok(folder_make(folder, &error));
    if (unshare(CLONE_NEWNS) != 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount("small", folder, "tmpfs", 0, "size=128m") != 0)
        cr_skip_test("cannot mount a tmpfs (%s); `unshare -Ur tools/test` may be allowed to",
                     strerror(errno));
}

static void unmount_output(void) {
    umount2(scratch_path("job"), MNT_DETACH);
}

static int64_t free_bytes(const char *folder) {
    struct statvfs space;
    cr_assert(statvfs(folder, &space) == 0);
    return (int64_t)(space.f_bavail * space.f_frsize);
}

// Closing the descriptor gives the room back.
static int fill(const char *folder, int64_t left_bytes) {
    int ballast = open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
    cr_assert(ballast >= 0 && posix_fallocate(ballast, 0, free_bytes(folder) - left_bytes) == 0);
    return ballast;
}

static struct job *saving_job(const char *name) {
    return job_set(trial_job(name, 4), "checkpoint={'every':2,'keep':'all'} log.report=true");
}

static void resume_from(struct job *job, const char *checkpoint) {
    assert_said(job_run(job), formatted("checkpoints/%s\n", checkpoint));
    assert_same_result(job_run(saving_job("whole")), job);
    cr_assert_gt(count_events(job, "resume"), 0); // and every line of that file is whole
}

// The disk fills at `point`, so that `file` cannot be written.
static void fill_disk(const char *point, int64_t left_bytes, const char *file, const char *saved) {
    struct job *job = saving_job("job");
    mount_small(job_path(job, ""));
    arm(point, SIGSTOP);
    await_sigstop(job_start(job));
    int ballast = fill(job_path(job, ""), left_bytes);
    cr_assert(kill(job->pid, SIGCONT) == 0);
    cr_assert_eq(job_wait(job), 1, "%s", job_stderr(job));
    const char *error = strstr(job_stderr(job), "error: ");
    cr_assert(error && strstr(error, file) && strstr(error, NO_SPACE "\nhint: "), "%s",
              job_stderr(job));
    assert_checkpoints(job, saved);
    cr_assert(!path_exists(job_path(job, "final")));

    // Too soon.
    cr_assert_neq(job_wait(job_start(job)), 0);
    assert_said(job, NO_SPACE "\nhint: ");
    assert_checkpoints(job, saved);
    close(ballast);
    resume_from(job, strrchr(saved, 's'));
}

TestSuite(fill_disk, .fini = unmount_output);
TEST_WITH(fill_disk, under_a_manifest, "step-4.manifest", 0, "checkpoint.json", "step-2")
TEST_WITH(fill_disk, under_a_shard, "step-4.manifest", 256 * KIB, ".shard", "step-2")
TEST_WITH(fill_disk, under_the_result, "step-4.commit", 64 * KIB, "/final", "step-2 step-4")
TEST_WITH(fill_disk, under_the_logs, "step-4.begin", 0, ".jsonl", "step-2")

// With more and more room, each thing that the job puts there is in its turn the one to fail.
Test(space, a_full_dev_shm_is_a_clear_error_wherever_it_strikes) {
    mount_small("/dev/shm");
    int64_t all_bytes = free_bytes("/dev/shm");
    arm("step-4.begin", SIGSTOP);
    struct job *job = job_start(saving_job("job"));
    await_sigstop(job);
    int64_t needed_bytes = all_bytes - free_bytes("/dev/shm");
    cr_assert(kill(job->pid, SIGKILL) == 0);
    job_wait(job);

    const int64_t rooms[] = {0, needed_bytes / 8, needed_bytes / 2, needed_bytes - getpagesize()};
    for (size_t i = 0; i < COUNT_OF(rooms); i++) {
        await(free_bytes("/dev/shm") == all_bytes);
        int ballast = fill("/dev/shm", rooms[i]);
        job_fails(job, 1, "in /dev/shm: " NO_SPACE "\nhint: ");
        assert_checkpoints(job, "step-2");
        close(ballast);
    }
    resume_from(job, "step-2");
}
