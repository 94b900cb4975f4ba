// A job that a release began goes on with today's build, and ends where that release ended it.
//
// The same bytes are promised only on the same hardware: even with portable_kernels, the C library
// picks its exp, log and cos by the processor. So tokens and counts must be equal, and real numbers
// agree within rounding.
#include <math.h>

#include "common/base/file.h"
#include "tests/jobs/tensors.h"
#include "tests/releases/release.h"

static const char *const step_logs[] = {"metrics", "samples", "eval"};

// One job, in a copy of its release's folder.
struct stored_job {
    struct job *job;     // goes on in the copy
    struct job stopped;  // as the release left it; only read
    struct job finished; // as the release ended it; only read
    const char *checkpoint;
    int64_t step; // of the checkpoint
};

static struct stored_job copy_job(const char *folder, const char *name) {
    const char *release = last_name(folder), *original = formatted("%s.original", release);
    job_run(job_argument(job_argument(job_argument(program_new("copy", "/bin/cp"), "-R"), folder),
                         release));
    cr_assert(symlink(folder, scratch_path(original)) == 0);

    struct stored_job stored = {
        .job = program_new(formatted("%s/stopped/%s", release, name),
                           build_path("coordinator/coordinator")),
        .stopped.name = formatted("%s/stopped/%s", original, name),
        .finished.name = formatted("%s/finished/%s", original, name),
    };
    job_argument(job_argument(stored.job, "--config"), formatted("%s/%s.json", release, name));
    job_set(stored.job, "output_dir=%s", stored.job->name);
    struct paths checkpoints = paths_matching(job_path(stored.job, "checkpoints/step-*"));
    cr_assert_eq(checkpoints.count, 1);
    stored.checkpoint = checkpoints.items[0];
    stored.step = (int64_t)number_after(last_name(stored.checkpoint), "step-");
    return stored;
}

static void assert_inspect_opens(const struct stored_job *stored) {
    const json_t *status = job_inspect(stored->job);
    cr_assert(json_is_false(json_object_get(status, "running")));
    cr_assert_eq(number_at(status, "steps"),
                 number_at(job_line(&stored->finished, "metrics", -1), "step"));

    struct job *inspect = program_new("inspect", build_path("tools/inspect"));
    job_run(job_argument(job_argument(inspect, stored->checkpoint), "--json"));
    const json_t *report = kept_json(json_loads(job_stdout(inspect), 0, NULL));
    cr_assert(json_is_true(json_object_get(report, "whole")), "%s", job_stdout(inspect));
}

// Metrics and events hold times, so a step that was done again would not have the same bytes.
static void assert_lines_kept(const struct stored_job *stored, const char *kind, double last_step) {
    const char *file = formatted("%s.jsonl", kind);
    const char *before = file_text(job_path(&stored->stopped, file)), *end = before;
    const json_t *lines = job_lines(&stored->stopped, kind), *line;
    size_t i;
    json_array_foreach(lines, i, line) {
        if (json_number_value(json_object_get(line, "step")) <= last_step)
            end = strchr(end, '\n') + 1;
    }
    cr_assert(strncmp(file_text(job_path(stored->job, file)), before, (size_t)(end - before)) == 0,
              "%s/%s has lost earlier lines", stored->job->name, file);
}

static void assert_resumed(const struct stored_job *stored) {
    for (size_t i = 0; i < COUNT_OF(step_logs); i++)
        assert_lines_kept(stored, step_logs[i], (double)stored->step);
    assert_lines_kept(stored, "events", INFINITY);

    const json_t *events = job_lines(stored->job, "events"), *event;
    size_t i, resumes = 0;
    json_array_foreach(events, i, event) {
        if (strcmp(text_at(event, "event"), "resume") != 0)
            continue;
        cr_assert_eq(number_at(event, "step"), stored->step);
        resumes++;
    }
    cr_assert_eq(resumes, 1, "%s did not resume:\n%s", stored->job->name, job_stderr(stored->job));
}

static bool is_repeatable(const char *field) {
    return strcmp(field, "seconds") != 0 && strcmp(field, "samples_per_second") != 0 &&
           strcmp(field, "worker") != 0;
}

// `actual` may have more fields.
static void assert_agrees(json_t *expected, const json_t *actual, const char *where) {
    cr_assert(actual && json_typeof(actual) == json_typeof(expected),
              "%s is gone, or has another type", where);
    if (json_is_object(expected)) {
        const char *field;
        json_t *member;
        json_object_foreach(expected, field, member) {
            if (is_repeatable(field))
                assert_agrees(member, json_object_get(actual, field),
                              formatted("%s.%s", where, field));
        }
    } else if (json_is_array(expected)) {
        cr_assert_eq(json_array_size(actual), json_array_size(expected), "%s has another length",
                     where);
        for (size_t i = 0; i < json_array_size(expected); i++)
            assert_agrees(json_array_get(expected, i), json_array_get(actual, i),
                          formatted("%s[%zu]", where, i));
    } else if (json_is_real(expected)) {
        double was = json_real_value(expected), is = json_real_value(actual);
        cr_assert(fabs(is - was) <= ROUNDING * fmax(fabs(was), 1), "%s was %.9g and is %.9g", where,
                  was, is);
    } else {
        cr_assert(json_equal(expected, actual), "%s has changed", where);
    }
}

static void assert_weights_agree(const char *expected_folder, const char *actual_folder) {
    struct tensors expected = tensors_read(expected_folder), actual = tensors_read(actual_folder);
    cr_assert_eq(actual.count, expected.count, "%s has other tensors", actual_folder);
    for (const struct tensor *was = expected.items; was < expected.items + expected.count; was++) {
        const struct tensor *is = tensor_named(actual, was->name);
        cr_assert(is->rows == was->rows && is->count == was->count, "%s has another shape",
                  was->name);
        double norm = 0, distance = 0;
        for (int64_t i = 0; i < was->count; i++) {
            norm = hypot(norm, was->values[i]);
            distance = hypot(distance, is->values[i] - was->values[i]);
        }
        cr_assert(distance <= ROUNDING * norm, "%s: %s is off by %g of its norm", actual_folder,
                  was->name, distance / norm);
    }
}

static void assert_same_end(const struct stored_job *stored) {
    const char *name = stored->job->name;
    for (size_t i = 0; i < COUNT_OF(step_logs); i++)
        assert_agrees(job_lines(&stored->finished, step_logs[i]),
                      job_lines(stored->job, step_logs[i]),
                      formatted("%s/%s.jsonl", name, step_logs[i]));
    struct paths models = paths_matching(job_path(&stored->finished, "final*"));
    for (size_t i = 0; i < models.count; i++) {
        const char *model = last_name(models.items[i]);
        assert_weights_agree(formatted("%s/%s", stored->finished.name, model),
                             formatted("%s/%s", name, model));
    }
}

static void a_released_job_resumes(const char *name) {
    struct paths releases = stored_releases();
    for (size_t i = 0; i < releases.count; i++) {
        struct stored_job stored = copy_job(releases.items[i], name);
        assert_inspect_opens(&stored);
        job_run(stored.job);
        assert_resumed(&stored);
        assert_same_end(&stored);
        cr_assert_str_eq(text_at(job_inspect(stored.job), "phase"), "finished");
    }
}

TEST_WITH(a_released_job_resumes, grpo, "grpo")
TEST_WITH(a_released_job_resumes, lora, "lora")
TEST_WITH(a_released_job_resumes, ppo, "ppo")
