// Long jobs: under random faults, and watched for growth.
#include <dirent.h>
#include <stdio.h>
#include <sys/stat.h>

#include "common/base/random.h"
#include "tests/recovery/trial.h"

enum { STEPS = 24, ATTACHMENTS = 2, MOST_PAUSE_MICROSECONDS = 300000 };

struct chaos {
    uint64_t draws;
    int faults;
    struct job *attachments[ATTACHMENTS];
};

static off_t size_of(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 ? status.st_size : 0;
}

static int setting(const char *name, int fallback) {
    const char *text = getenv(name);
    return text ? atoi(text) : fallback;
}

static size_t draw(struct chaos *chaos, size_t count) {
    return random_bits(setting("BATON_CHAOS_SEED", 0), chaos->draws++) % count;
}

static struct job *chaos_job(const char *name) {
    const char *settings = getenv("BATON_CHAOS_SETTINGS");
    return job_set(trial_job(name, STEPS),
                   "generation.max_new_tokens=96 generation.ignore_eos=true checkpoint.every=3 "
                   "cluster.timeout_seconds=1 cluster.restarts=1000 %s",
                   settings ? settings : "");
}

// Returns once the job is seen to move on, so that the next fault finds it in full swing.
static void let_recover(struct job *job) {
    const char *path = job_path(job, "metrics.jsonl");
    for (off_t size = size_of(path), before = size; size <= before && !job_ended(job);
         usleep(2000)) {
        before = size;
        size = size_of(path);
    }
}

// One is attached where there is none. One that is there is killed, stopped, frozen or thawed.
static void meddle(struct chaos *chaos, struct job *job) {
    static const int signals[] = {SIGKILL, SIGTERM, SIGSTOP, SIGCONT};
    struct job *attachment = chaos->attachments[draw(chaos, ATTACHMENTS)];
    int signal_number = signals[draw(chaos, COUNT_OF(signals))];
    let_recover(job);
    chaos->faults++;
    if (job_ended(attachment)) {
        job_wait(attachment);
        job_start(attachment);
        return;
    }
    kill(-attachment->pid, signal_number == SIGSTOP ? SIGSTOP : SIGCONT);
    kill(attachment->pid, signal_number);
    if (signal_number == SIGKILL || signal_number == SIGTERM)
        job_wait(attachment);
}

// The coordinator is killed or told to stop, and a worker is killed or frozen. The next fault may
// come while the job is still recovering from this one.
static void strike(struct chaos *chaos, struct job *job) {
    static const char *const names[] = {"coordinator", "shardd.0", "shardd.1", "gend.0",
                                        "gend.1",      "traind.0", "traind.1"};
    size_t victim = draw(chaos, COUNT_OF(names));
    int signal_number = draw(chaos, 3) ? SIGKILL : victim ? SIGSTOP : SIGTERM;
    if (draw(chaos, 2))
        let_recover(job);
    pid_t pid = job_process(job, names[victim]);
    if (!job_process(job, "shardd.1") || pid <= 0 || getpgid(pid) != job->pid ||
        kill(pid, signal_number) != 0)
        return;
    chaos->faults++;
    await(job_ended(job) || kill(pid, 0) != 0);
    if (victim == 0 && job_wait(job) == 128 + signal_number)
        job_start(job);
}

static void weather(struct chaos *chaos, struct job *job, int faults) {
    await(job_ended(job) || path_exists(job_path(job, "status.json")));
    for (int i = 0; i < ATTACHMENTS; i++)
        chaos->attachments[i] =
            job_start(attachment_new(formatted("attachment%d", i), job->name, NULL));
    while (chaos->faults < faults && !job_ended(job)) {
        usleep(draw(chaos, MOST_PAUSE_MICROSECONDS));
        (draw(chaos, 3) ? strike : meddle)(chaos, job);
    }
    cr_assert_eq(job_wait(job), 0, "%s", job_stderr(job));
    for (int i = 0; i < ATTACHMENTS; i++) {
        if (!job_ended(chaos->attachments[i]))
            kill(-chaos->attachments[i]->pid, SIGCONT);
        job_wait(chaos->attachments[i]);
    }
}

static int count_attachments_samples(const struct job *job) {
    const json_t *lines = job_lines(job, "samples");
    int count = 0;
    for (size_t i = 0; i < json_array_size(lines); i++)
        count += strcmp(text_at(json_array_get(lines, i), "worker"), "gend.1") > 0;
    return count;
}

Test(chaos, every_job_ends_as_the_undisturbed_one) {
    struct job *calm = job_run(chaos_job("calm"));
    struct chaos chaos = {0};
    int wanted = setting("BATON_CHAOS_FAULTS", 10), jobs = 0, samples = 0;
    while (chaos.faults < wanted) {
        struct job *job = job_start(chaos_job(formatted("storm%d", jobs++)));
        weather(&chaos, job, (int)smaller(wanted, chaos.faults + 20));
        assert_same_result(calm, job);
        samples += count_attachments_samples(job);
    }
    cr_log_info("%d faults in %d jobs; attachments finished %d samples", chaos.faults, jobs,
                samples);
}

struct footprint {
    long resident_pages, mappings, descriptors;
};

static struct footprint footprint_of(pid_t pid) {
    struct footprint footprint = {0};
    footprint.resident_pages =
        strtol(strchr(file_text(formatted("/proc/%d/statm", pid)), ' '), NULL, 10);
    for (const char *at = file_text(formatted("/proc/%d/maps", pid)); *at; at++)
        footprint.mappings += *at == '\n';
    DIR *folder = opendir(formatted("/proc/%d/fd", pid));
    cr_assert(folder);
    while (readdir(folder))
        footprint.descriptors++;
    closedir(folder);
    return footprint;
}

// vLLM 51258. The steps that are looked at are half-way between two checkpoints.
Test(chaos, five_hundred_steps_with_checkpoints_level_off) {
    static const char *const names[] = {"coordinator", "shardd.0", "gend.0", "traind.0"};
    static const char *const points[] = {"step-105.begin", "step-495.begin"};
    struct footprint seen[2][COUNT_OF(names)];
    arm(points[0], SIGSTOP);
    arm(points[1], SIGSTOP);
    struct job *job = job_start(
        job_set(trial_job("job", 500), "ranks_per_node=1 checkpoint.every=10 training.batch_size=1 "
                                       "training.minibatches=1 generation.max_new_tokens=2 "
                                       "algorithm.pretrain_coef=0 data.pretrain=null"));
    for (int look = 0; look < 2; look++) {
        await_sigstop(job);
        for (size_t i = 0; i < COUNT_OF(names); i++)
            seen[look][i] = footprint_of(job_process(job, names[i]));
        cr_assert(!is_armed(points[look]) && kill(job->pid, SIGCONT) == 0);
    }
    cr_assert_eq(job_wait(job), 0, "%s", job_stderr(job));
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct footprint early = seen[0][i], late = seen[1][i];
        cr_assert_eq(late.descriptors, early.descriptors, "%s", names[i]);
#ifndef __SANITIZE_ADDRESS__ // which holds freed memory back
        cr_assert_leq(late.mappings, early.mappings + 4, "%s", names[i]);
        cr_assert_leq(late.resident_pages - early.resident_pages, 4 * MIB / getpagesize(), "%s",
                      names[i]);
#endif
    }
}
