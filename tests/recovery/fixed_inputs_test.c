// A job's inputs are fixed when it starts, and what it has written stays its own.
#include <fcntl.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "tests/recovery/trial.h"

static struct job *pause_at(struct job *job, const char *point) {
    arm(point, SIGSTOP);
    await_sigstop(job_start(job));
    return job;
}

static int go_on(struct job *job) {
    cr_assert(kill(job->pid, SIGCONT) == 0);
    return job_wait(job);
}

static json_t *read_json(const char *path) {
    return kept_json(json_load_file(path, 0, NULL));
}

static struct job *dated_job(const char *name, int steps, const char *zone) {
    cr_assert(setenv("TZ", zone, 1) == 0);
    scratch_file("dated.jinja",
                 "{{ strftime_now('%d') }}"
                 "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}");
    scratch_file("chats.jsonl", "{\"messages\": [{\"role\": \"user\", \"content\": \"Day?\"},"
                                " {\"role\": \"assistant\", \"content\": \"Today.\"}]}\n");
    return job_set(quick_job(name, steps),
                   "data.train=chats.jsonl "
                   "model={'path':'models/llama','chat_template':'dated.jinja'}");
}

static json_t *inputs_at(const struct job *job, int step) {
    const char *manifest = formatted("checkpoints/step-%d/checkpoint.json", step);
    return json_object_get(read_json(job_path(job, manifest)), "inputs");
}

// The two zones are 24 hours apart.
Test(fixed_inputs, a_template_keeps_the_date_of_the_first_start) {
    job_run(dated_job("job", 1, "WEST+12"));
    struct job *job = job_run(dated_job("job", 2, "EAST-12"));
    cr_assert(json_equal(inputs_at(job, 1), inputs_at(job, 2)));
    cr_assert(!strstr(job_stderr(job), "warning"), "%s", job_stderr(job));
    cr_assert(
        !json_equal(inputs_at(job, 1), inputs_at(job_run(dated_job("new", 1, "EAST-12")), 1)));
}

// Another clock stands for a release that renders the same rows in another way.
Test(fixed_inputs, the_same_rows_with_other_tokens_are_named_and_other_rows_refused) {
    struct job *job = job_run(dated_job("job", 1, "UTC"));
    json_t *record = read_json(job_path(job, "resume.json"));
    json_t *first = json_object_get(json_object_get(record, "resume"), "first_start");
    json_object_set_new(first, "clock",
                        json_integer((json_int_t)number_at(first, "clock") - 86400));
    cr_assert(json_dump_file(record, job_path(job, "resume.json"), 0) == 0);
    assert_said(job_run(dated_job("job", 2, "UTC")), "tokenizes some rows differently");

    job = dated_job("job", 3, "UTC");
    scratch_file("chats.jsonl", "{\"text\": \"Other.\"}\n");
    assert_refused_unharmed(job, "data.train has changed");
}

// A copy of a job that a release which stored no digest of rows alone has stopped. Other rows stand
// for the same ones read in another way, if their file is older than the job.
static struct job *released_job(const char *pattern, const char *rows, time_t modified) {
    const char *stored = source_path("tests/fixtures/releases/95df5d4");
    struct job *copy = kept(NEW(struct job, 1));
    copy->name = "copy";
    job_argument(job_argument(job_argument(copy, "/bin/cp"), "-R"), formatted("%s/.", stored));
    job_run(job_argument(copy, scratch_path("")));
    const char *path = scratch_file("inputs/chats.jsonl", rows);
    struct timespec times[] = {{.tv_sec = modified}, {.tv_sec = modified}};
    cr_assert(utimensat(AT_FDCWD, path, times, 0) == 0);

    const char *record_path = scratch_path("stopped/grpo/resume.json");
    json_t *record = read_json(record_path);
    json_object_set_new(json_object_get(record, "data"), "train",
                        json_pack("[s]", scratch_path(pattern)));
    cr_assert(json_dump_file(record, record_path, 0) == 0);
    struct job *job = job_from_json("grpo", json_load_file(scratch_path("grpo.json"), 0, NULL));
    job->name = "stopped/grpo";
    return job_set(job, "output_dir=stopped/grpo data.train=%s", pattern);
}

#define PLAIN_ROW "{\"prompt\": [{\"role\": \"user\", \"content\": \"Hi:\"}]}\n"
#define ROW_OF_PARTS                                                                   \
    "{\"prompt\": [{\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": " \
    "\"Hi:\"}]}]}\n"

Test(fixed_inputs, a_released_job_goes_on_with_rows_that_now_read_differently) {
    struct job *job = job_run(released_job("inputs/chats.jsonl", ROW_OF_PARTS, 1));
    assert_said(job, "tokenizes some rows differently");
    assert_said(job, "resuming");
    assert_said(job_run(job_set(job, "training.steps=6")), "resuming");
}

Test(fixed_inputs, a_released_job_goes_on_with_a_glob_that_now_matches_more) {
    struct job *job = job_run(released_job("inputs/**/chats.jsonl", PLAIN_ROW, 1));
    assert_said(job, "tokenizes some rows differently");
}

Test(fixed_inputs, a_checkpoint_without_its_record_is_not_taken_for_an_earlier_releases) {
    job_run(quick_job("job", 1));
    model_copy("job/checkpoints/step-1", "bare/checkpoints/step-1");
    struct job *bare = job_run(quick_job("bare", 2));
    const json_t *own = json_object_get(read_json(job_path(bare, "resume.json")), "resume");
    cr_assert(json_is_false(json_object_get(json_object_get(own, "first_start"), "lenient")));
}

Test(fixed_inputs, a_released_job_refuses_rows_that_it_can_tell_were_changed) {
    assert_refused_unharmed(released_job("inputs/chats.jsonl", PLAIN_ROW, 1),
                            "data.train has changed");
    assert_refused_unharmed(released_job("inputs/chats.jsonl", ROW_OF_PARTS, time(NULL) + 3600),
                            "data.train has changed");
}

Test(fixed_inputs, a_named_template_that_changes_is_refused) {
    model_copy("models/llama", "base");
    scratch_file("base/additional_chat_templates/tool_use.jinja", "one");
    job_run(job_set(quick_job("job", 1), "model=base data.chat=false"));
    scratch_file("base/additional_chat_templates/tool_use.jinja", "other");
    assert_refused_unharmed(job_set(quick_job("job", 2), "model=base data.chat=false"),
                            "model.templates_or_tokens has changed");
}

Test(fixed_inputs, a_model_that_was_overwritten_is_not_loaded_after_a_death) {
    model_copy("models/llama", "base");
    struct job *job = pause_at(job_set(quick_job("job", 3), "model=base"), "step-2.begin");
    struct tensors tensors = tensors_read("base");
    tensors.items[0].values[0] += 1;
    tensors_rewrite("base", tensors);
    job_signal(job, "shardd.0", SIGKILL);
    cr_assert_eq(go_on(job), EXIT_BAD_INPUT, "%s", job_stderr(job));
    assert_said(job, "model.path has changed since the job started");
    cr_assert(!path_exists(job_path(job, "final")));
}

static void exports_the_model_as_it_was(bool removed) {
    static const char *const files[] = {"final/config.json", "final/generation_config.json",
                                        "final/tokenizer.json", "checkpoints/step-2/config.json"};
    struct error error;
    struct job *calm = job_run(job_set(quick_job("calm", 2), "model=models/llama"));
    model_copy("models/llama", "base");
    struct job *job = pause_at(job_set(quick_job("job", 2), "model=base"), "step-2.begin");
    scratch_file("base/config.json", "{\"model_type\": \"llama\", \"rope_theta\": 5}");
    if (removed)
        assert_ok(folder_remove(scratch_path("base"), &error));
    cr_assert_eq(go_on(job), 0, "%s", job_stderr(job));
    assert_same_weights("calm/final", "job/final");
    for (size_t i = 0; i < COUNT_OF(files); i++)
        cr_assert_str_eq(file_text(job_path(job, files[i])), file_text(job_path(calm, files[i])));
}

TEST_WITH(exports_the_model_as_it_was, edited, false)
TEST_WITH(exports_the_model_as_it_was, removed, true)

static const char *listing_of(const char *folder) {
    struct job *find = kept(NEW(struct job, 1));
    find->name = "find";
    job_argument(job_argument(find, "/usr/bin/find"), scratch_path(folder));
    return job_stdout(job_run(job_argument(job_argument(find, "-printf"), "%p %i %s %T@\\n")));
}

// The first job is stopped at `point`, and wakes to find the second's result.
static void a_job_whose_folder_was_taken_writes_nothing_there(const char *point) {
    struct error error;
    struct job *first =
        pause_at(job_set(quick_job("job", 2), "log.report=true checkpoint.every=1"), point);
    assert_ok(folder_remove(scratch_path("job"), &error));
    job_run(job_set(quick_job("second", 3), "output_dir=job seed=5"));
    scratch_file("job/checkpoints/step-4.partial/checkpoint.json", "");
    const char *before = listing_of("job");
    cr_assert_eq(go_on(first), 1, "%s", job_stderr(first));
    assert_said(first, "was removed or replaced while the job ran");
    cr_assert_str_eq(listing_of("job"), before);
}

TEST_WITH(a_job_whose_folder_was_taken_writes_nothing_there, step, "step-1.begin")
TEST_WITH(a_job_whose_folder_was_taken_writes_nothing_there, update, "version-1.applied")

Test(fixed_inputs, a_result_that_is_cut_short_is_exported_again) {
    static const char *const files[] = {"final/model.safetensors", "final/tokenizer.json",
                                        "final-adapter/adapter_model.safetensors"};
    const char *lora = "model={'path':'models/llama','lora':{'rank':2}}";
    job_run(job_set(quick_job("calm", 1), "%s", lora));
    struct job *job = job_run(job_set(quick_job("job", 1), "%s", lora));
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        struct stat status;
        cr_assert(stat(job_path(job, files[i]), &status) == 0);
        cr_assert(truncate(job_path(job, files[i]), status.st_size - 2) == 0);
        assert_said(job_run(job), "is written again");
        assert_same_weights("calm/final", "job/final");
        assert_said(job_run(job), "finished already");
    }
    struct error error;
    assert_ok(folder_remove(job_path(job, "final-adapter"), &error));
    assert_said(job_run(job), "final-adapter is missing");
    cr_assert(path_exists(job_path(job, "final-adapter/adapter_model.safetensors")));
    assert_ok(folder_remove(job_path(job, "final-adapter"), &error));
    assert_ok(folder_remove(job_path(job, "checkpoints"), &error));
    assert_said(job_run(job), "and so is the last checkpoint");
    assert_said(job, "finished already");
}

Test(fixed_inputs, what_rows_say_in_vain_is_named_at_the_start_and_in_a_plan) {
    struct job *job = dated_job("job", 1, "UTC");
    scratch_file("chats.jsonl", "{\"messages\": [{\"role\": \"user\", \"content\": \"A\", \"name\":"
                                " \"Ann\"}, {\"role\": \"assistant\", \"content\": \"B\"}]}\n");
    assert_said(job_run(job), "leaves out the \"name\"");
    assert_said(job_run(job_argument(job, "--plan")), "leaves out the \"name\"");
}

Test(fixed_inputs, a_failed_checkpoint_has_the_hint_of_its_cause) {
    scratch_file("job/checkpoints", "");
    job_fails(quick_job("job", 1), 1, "hint: a file stands where a folder should");
}

Test(fixed_inputs, a_checkpoint_without_permission_is_not_blamed_on_space) {
    if (geteuid() == 0 && prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0) != 0)
        cr_skip_test("cannot start a job that root's permissions do not reach");
    struct job *job = job_run(quick_job("job", 1));
    cr_assert(chmod(job_path(job, "checkpoints"), 0555) == 0);
    int status = job_wait(job_start(job_set(job, "training.steps=2")));
    cr_assert(chmod(job_path(job, "checkpoints"), 0755) == 0);
    cr_assert_eq(status, 1, "%s", job_stderr(job));
    assert_said(job, "Permission denied\nhint: give this user access to it");
    cr_assert(!strstr(job_stderr(job), "space") && !strstr(job_stderr(job), "room"));
    assert_checkpoints(job, "step-1");
    assert_said(job_run(job), "resuming");
}
