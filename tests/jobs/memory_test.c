// What the processes of a rank really hold, as the kernel counts it.
#include <glob.h>
#include <math.h>
#include <signal.h>
#include <sys/stat.h>

#include "common/base/number.h"
#include "tests/jobs/oracle.h"

enum { LAYERS = 32, HIDDEN = 192, FEED_FORWARD = 768, RANKS = 3 };

// One fp32 copy of the layers, beside which the embeddings are small.
static const double COPY_BYTES = 4.0 * LAYERS * HIDDEN * (4 * HIDDEN + 3 * FEED_FORWARD);

static struct job *deep_job(const char *name, const char *keys) {
    // ASan would hold on to what the job has freed.
    const char *options = getenv("ASAN_OPTIONS");
    setenv("ASAN_OPTIONS", formatted("%s:quarantine_size_mb=0", options ? options : ""), 1);
    model_copy("models/llama", "deep");
    scratch_file("deep/config.json",
                 formatted("{\"model_type\": \"llama\", \"num_hidden_layers\": %d,"
                           " \"hidden_size\": %d, \"intermediate_size\": %d,"
                           " \"num_attention_heads\": 3, \"vocab_size\": 280}",
                           LAYERS, HIDDEN, FEED_FORWARD));
    scratch_file("rows.jsonl", "{\"prompt\": \"A:\", \"completion\": \"1\"}\n");
    return job_new(name,
                   "{'model': {'path': 'deep', 'init': 'random'}, 'data': {'train': 'rows.jsonl'},"
                   " %s}",
                   keys);
}

struct rank {
    pid_t pids[3]; // its shardd's first; 0 for a role that the job lacks
};

static struct rank rank_of(const struct job *job, int rank) {
    return (struct rank){{job_process(job, formatted("shardd.%d", rank)),
                          job_process(job, formatted("gend.%d", rank)),
                          job_process(job, formatted("traind.%d", rank))}};
}

// All the pages of the regions that it owns, whether it has touched them or not.
static double shared_bytes(pid_t owner) {
    glob_t found;
    double bytes = 0;
    ino_t seen[64];
    size_t seen_count = 0;
    cr_assert(glob(formatted("/proc/%d/fd/*", owner), 0, NULL, &found) == 0);
    for (size_t i = 0; i < found.gl_pathc && seen_count < COUNT_OF(seen); i++) {
        char target[256] = {0};
        struct stat file;
        if (readlink(found.gl_pathv[i], target, sizeof target - 1) < 0 ||
            !strstr(target, "/dev/shm/") || stat(found.gl_pathv[i], &file) != 0 ||
            memmem(seen, seen_count * sizeof *seen, &file.st_ino, sizeof file.st_ino))
            continue;
        seen[seen_count++] = file.st_ino;
        bytes += (double)file.st_size;
    }
    globfree(&found);
    return bytes;
}

static double private_bytes(struct rank rank) {
    double bytes = 0;
    for (size_t i = 0; i < COUNT_OF(rank.pids); i++)
        if (rank.pids[i])
            bytes += KIB * number_after(file_text(formatted("/proc/%d/status", rank.pids[i])),
                                        "RssAnon:");
    return bytes;
}

static double held_bytes(struct rank rank) {
    return shared_bytes(rank.pids[0]) + private_bytes(rank);
}

static void stop(struct job *job) {
    cr_assert(kill(job->pid, SIGTERM) == 0);
    cr_assert_eq(job_wait(job), 128 + SIGTERM, "%s", job_stderr(job));
}

#define ENDLESS "'training': {'steps': 100000}, 'checkpoint': {'every': 0}"

// What a rank's processes take for themselves, which a sanitizer multiplies.
static double own_bytes(void) {
    struct job *job = job_new("tiny", "{'task': 'sft', 'model': 'models/llama',"
                                      " 'data': {'train': 'rows.jsonl'}, " ENDLESS "}");
    job_await_step(job_start(job), 1);
    double bytes = private_bytes(rank_of(job, 0));
    stop(job);
    return bytes;
}

// The allowance is for activations and the layers in transit.
static void assert_each_rank_holds(const struct job *job, double copies) {
    double own = own_bytes();
    for (int rank = 0; rank < RANKS; rank++) {
        double held = (held_bytes(rank_of(job, rank)) - own) / COPY_BYTES;
        cr_assert(held >= copies && held <= copies + 0.5, "%s: rank %d holds %.2f copies, not %.2f",
                  job->name, rank, held, copies);
    }
}

// In fp32 there are four copies: weights, gradients, and Adam's two moments.
static void memory_falls_as_zero_predicts(int stage, double sharded_copies) {
    struct job *job = deep_job("sft", "'task': 'sft', " ENDLESS);
    job_await_step(job_start(job_set(job, "ranks_per_node=%d sharding.stage=%d", RANKS, stage)), 1);
    assert_each_rank_holds(job, 4 - sharded_copies + sharded_copies / RANKS);
    stop(job);
}
TEST_WITH(memory_falls_as_zero_predicts, at_stage_0, 0, 0)
TEST_WITH(memory_falls_as_zero_predicts, at_stage_1, 1, 2)
TEST_WITH(memory_falls_as_zero_predicts, at_stage_2, 2, 3)
TEST_WITH(memory_falls_as_zero_predicts, at_stage_3, 3, 4)

// The reward never answers, so the job stays where it has used the model and released it.
Test(memory, under_stage_3_a_released_model_is_only_the_ranks_share) {
    struct job *job = deep_job("score", "'task': 'score', 'sharding': {'stage': 3},"
                                        "'rewards': [{'command': ['sh', '-c', 'cat >/dev/null']}]");
    job_start(job_set(job, "ranks_per_node=%d", RANKS));
    await(job_ended(job) || strstr(file_text(job_path(job, "events.jsonl")), "\"training\""));
    await(job_ended(job) || strcmp(text_at(job_inspect(job), "phase"), "reward") == 0);
    const json_t *policy = json_array_get(json_object_get(job_inspect(job), "models"), 0);
    cr_assert_str_eq(text_at(policy, "state"), "released");
    assert_each_rank_holds(job, 1.0 / RANKS);
    stop(job);
}

static struct job *grpo_in(const char *name, double budget_bytes) {
    struct job *job =
        deep_job(name, "'task': 'grpo', 'rewards': [{'builtin': 'length'}],"
                       "'generation': {'max_new_tokens': 2, 'samples_per_prompt': 64},"
                       "'sharding': {'stage': 0}, " ENDLESS);
    return job_set(job, "memory_gb=%.9f", budget_bytes / GIB);
}

// vLLM's issue 15254. The budget has no room for the cache beside what training needs.
Test(memory, the_switch_between_phases_stays_inside_a_budget_that_fits_only_one) {
    const char *plan = job_plan(grpo_in("roomy", GIB));
    double cache = number_after(plan, "in a cache of") * LAYERS * 2 * HIDDEN * sizeof(float);
    double budget = (number_after(plan, "device total") + 1) * MIB;

    struct job *job = grpo_in("tight", budget);
    cr_assert_eq(number_after(job_plan(job), "in a cache of"), number_after(plan, "in a cache of"));
    job_await_step(job_start(job), 1);
    struct rank rank = rank_of(job, 0);
    double peak = 0;
    await((peak = fmax(peak, held_bytes(rank)), json_array_size(job_lines(job, "metrics")) >= 3));
    cr_assert(peak <= budget && peak + cache > budget, "a peak of %.0f MiB, under:\n%s", peak / MIB,
              plan);
    stop(job);
}

// Each token of this model takes 48 KiB of cache, so a sample of 1,024 takes 48 MiB.
Test(memory, a_cache_of_a_few_samples_is_warned_of) {
    struct job *job = deep_job("job", "'task': 'generate', 'memory_gb': 2,"
                                      "'generation': {'max_new_tokens': 1000, 'ignore_eos': true,"
                                      "               'samples_per_prompt': 16}");
    const char *plan = job_plan(job);
    cr_assert_eq(number_after(plan, "the cache holds"), 16, "%s", plan);
    cr_assert_null(strstr(plan, "warning"), "%s", plan);

    job_set(job, "memory_gb=%.9f", (number_after(plan, "device total") + 1 - 13 * 48) / 1024);
    plan = job_plan(job);
    cr_assert_float_eq(number_after(plan, "the cache holds"), 3, 0.2, "%s", plan);
    cr_assert(strstr(plan, "warning: the KV cache holds only 3."), "%s", plan);

    job_start(job);
    await(job_ended(job) || strstr(job_stderr(job), "warning: the KV cache holds only 3."));
    await(job_ended(job) || strstr(file_text(job_path(job, "events.jsonl")), "\"small_cache\""));
    stop(job);
}

Test(memory, the_cache_is_planned_for_every_group_in_flight) {
    struct job *job =
        deep_job("job", "'task': 'grpo', 'rewards': [{'builtin': 'length'}],"
                        "'generation': {'max_new_tokens': 8, 'samples_per_prompt': 4}");
    cr_assert_eq(number_after(job_plan(job), "the cache holds"), 4);
    job_set(job, "generation.max_staleness=2");
    cr_assert_eq(number_after(job_plan(job), "the cache holds"), 3 * 4);
}

Test(memory, the_plan_gives_the_steps) {
    struct job *job = deep_job("job", "'task': 'sft', 'training': {'epochs': 7}");
    cr_assert(strstr(job_plan(job), "\n  7 steps\n"), "%s", job_plan(job));
}

// The chunks of logits set the order of sums, so a resumed job needs to know them.
Test(memory, a_checkpoint_holds_its_chunk_of_logits) {
    struct job *job = job_new("job", "{'task': 'sft', 'model': 'models/llama',"
                                     " 'data': {'train': 'data/answers.jsonl'},"
                                     " 'training': {'steps': 1, 'micro_batch_tokens': 20480}}");
    const char *path = job_path(job_run(job), "checkpoints/step-1/checkpoint.json");
    json_t *plan = json_object_get(kept_json(json_load_file(path, 0, NULL)), "plan");
    cr_assert_eq(number_at(plan, "logit_rows"), 4096);
}
