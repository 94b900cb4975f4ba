// Makes the jobs, arms faults, and compares outcomes.
#include "tests/recovery/trial.h"

#include <dirent.h>

static void allow_faults(void) {
    cr_assert(setenv("BATON_FAULTS", scratch_path("faults"), 1) == 0);
}

struct job *trial_job(const char *name, int steps) {
    allow_faults();
    return job_new(name,
                   "{'task': 'ppo', 'model': 'models/qwen2', 'ranks_per_node': 2,"
                   " 'sharding': {'stage': 3}, 'rewards': [{'model': 'models/qwen2-reward'}],"
                   " 'data': {'train': 'data/prompts.jsonl', 'pretrain': 'data/texts.jsonl',"
                   "          'max_prompt_tokens': 96},"
                   " 'generation': {'max_new_tokens': 6, 'samples_per_prompt': 2},"
                   " 'algorithm': {'kl_target': 0.5, 'pretrain_coef': 0.1},"
                   " 'training': {'steps': %d, 'batch_size': 4, 'minibatches': 2, 'ema': 0.9,"
                   "              'learning_rate': 0.001, 'warmup_steps': 4},"
                   " 'log': {'samples': 'all', 'report': false}}",
                   steps);
}

struct job *quick_job(const char *name, int steps) {
    allow_faults();
    return job_new(name,
                   "{'task': 'sft', 'model': 'models/llama',"
                   " 'data': {'train': 'data/answers.jsonl'}, 'log': {'report': false},"
                   " 'training': {'steps': %d, 'batch_size': 2, 'learning_rate': 0.001}}",
                   steps);
}

struct job *attachment_new(const char *name, const char *place, const char *key_file) {
    struct job *job = kept(NEW(struct job, 1));
    job->name = name;
    job_argument(job_argument(job_argument(job, build_path("gend/gend")), "--attach"), place);
    return key_file ? job_argument(job_argument(job, "--key"), key_file) : job;
}

static json_t *untimed_lines(const struct job *job, const char *kind) {
    json_t *lines = job_lines(job, kind);
    for (size_t i = 0; i < json_array_size(lines); i++) {
        json_object_del(json_array_get(lines, i), "seconds");
        json_object_del(json_array_get(lines, i), "samples_per_second");
        json_object_del(json_array_get(lines, i), "worker");
    }
    return lines;
}

void assert_same_result(const struct job *expected, const struct job *actual) {
    static const char *const folders[] = {"final", "final-critic", "final-ema"};
    static const char *const kinds[] = {"metrics", "samples", "eval", "eval-samples"};
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        assert_same_weights(formatted("%s/%s", expected->name, folders[i]),
                            formatted("%s/%s", actual->name, folders[i]));
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        cr_assert(json_equal(untimed_lines(expected, kinds[i]), untimed_lines(actual, kinds[i])),
                  "%s.jsonl differs in %s and %s", kinds[i], expected->name, actual->name);
}

void arm(const char *point, int signal_number) {
    scratch_file(formatted("faults/%s", point), formatted("%d", signal_number));
}

bool is_armed(const char *point) {
    return path_exists(scratch_path(formatted("faults/%s", point)));
}

void await_sigstop(const struct job *job) {
    await(strstr(file_text(formatted("/proc/%d/stat", job->pid)), ") T "));
}

const char *checkpoint_names(const struct job *job) {
    struct dirent **entries = NULL;
    int count = scandir(job_path(job, "checkpoints"), &entries, NULL, versionsort);
    const char *names = "";
    for (int i = 0; i < count; i++) {
        if (entries[i]->d_name[0] != '.' && strcmp(entries[i]->d_name, "best") != 0)
            names = formatted("%s%s%s", names, *names ? " " : "", entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return names;
}

void assert_checkpoints(const struct job *job, const char *names) {
    const char *found = checkpoint_names(job);
    cr_assert(strcmp(found, names) == 0, "%s has \"%s\", not \"%s\":\n%s", job->name, found, names,
              job_stderr(job));
}

void assert_said(const struct job *job, const char *text) {
    cr_assert(strstr(job_stderr(job), text), "%s did not say \"%s\":\n%s", job->name, text,
              job_stderr(job));
}

size_t count_events(const struct job *job, const char *event) {
    const json_t *lines = job_lines(job, "events");
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(lines); i++)
        count += strcmp(text_at(json_array_get(lines, i), "event"), event) == 0;
    return count;
}

static const char *contents_of(const struct job *job) {
    return formatted("%s%s%s%s%s", checkpoint_names(job), file_text(job_path(job, "run.json")),
                     file_text(job_path(job, "resume.json")),
                     file_text(job_path(job, "metrics.jsonl")),
                     file_text(job_path(job, "events.jsonl")));
}

void assert_refused_unharmed(struct job *job, const char *text) {
    const char *before = contents_of(job);
    job_fails(job, EXIT_BAD_INPUT, text);
    cr_assert_str_eq(contents_of(job), before);
}
