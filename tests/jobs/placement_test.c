// Where tensors live and how a batch is cut never changes a token, and a gradient only by rounding.
#include "tests/jobs/oracle.h"

struct placement {
    int stage, ranks;
    bool offload_optimizer, offload_parameters, recompute, small_micro_batches;
};

// Every combination of the first five. The stored jobs add LoRA to each.
enum { PLACEMENTS = 4 * 2 * 2 * 2 * 3 };

static struct placement placement_numbered(int number) {
    return (struct placement){.stage = number % 4,
                              .offload_optimizer = number & 4,
                              .offload_parameters = number & 8,
                              .recompute = number & 16,
                              .ranks = 1 + number / 32,
                              .small_micro_batches = __builtin_parity(number)};
}

static const char *truth(bool value) {
    return value ? "true" : "false";
}

static struct job *placed_job(const char *stored, const char *name, struct placement placement) {
    int smallest = strstr(stored, "reward") ? 320 : 160; // holds the longest pair, or row
    return job_set(oracle_job(stored, name),
                   "sharding.stage=%d ranks_per_node=%d sharding.offload_optimizer=%s "
                   "sharding.offload_parameters=%s training.recompute=%s "
                   "training.micro_batch_tokens=%d",
                   placement.stage, placement.ranks, truth(placement.offload_optimizer),
                   truth(placement.offload_parameters), truth(placement.recompute),
                   placement.small_micro_batches ? smallest : 2048);
}

static void placements_train_alike(const char *stored) {
    struct job *plain = job_run(placed_job(stored, "plain", (struct placement){.ranks = 1}));
    assert_matches_oracle(plain, stored);
    for (int i = 0; i < PLACEMENTS; i++) {
        struct placement placement = placement_numbered(i);
        const char *name = formatted("row%d-stage%d-on%d", i, placement.stage, placement.ranks);
        struct job *job = job_run(placed_job(stored, name, placement));
        assert_same_training(plain, job, stored);
        assert_matches_oracle(job, stored);
    }
}
TEST_WITH(placements_train_alike, sft, "steps-sft")
TEST_WITH(placements_train_alike, reward, "steps-reward")
TEST_WITH(placements_train_alike, ppo, "steps-ppo")
TEST_WITH(placements_train_alike, sft_with_lora, "steps-lora-sft")
TEST_WITH(placements_train_alike, ppo_with_lora, "steps-lora-ppo")

// Each stage on two ranks, with and without offloaded weights.
Test(placements_train_alike, distillation_with_lora) {
    for (int i = 0; i < 8; i++) {
        struct placement placement = {.stage = i % 4, .ranks = 2, .offload_parameters = i / 4};
        struct job *job = placed_job("steps-lora-distill", formatted("row%d", i), placement);
        assert_matches_oracle(job_run(job), "steps-lora-distill");
    }
}

static void greedy_tokens_are_the_same_at_every_stage(const char *architecture) {
    const char *stored = formatted("greedy-%s", architecture);
    struct job *whole = job_run(job_set(oracle_job(stored, "whole"), "sharding.stage=0"));
    for (int stage = 1; stage <= 3; stage++) {
        struct job *job = oracle_job(stored, formatted("stage%d", stage));
        job_run(job_set(job, "sharding.stage=%d ranks_per_node=2", stage));
        assert_same_samples(whole, job);
    }
}
TEST_EACH_ARCHITECTURE(greedy_tokens_are_the_same_at_every_stage)

static void stage_3_samples_and_trains_as_stage_0(const char *architecture) {
    const char *stored = formatted("ppo-%s", architecture);
    struct job *whole = job_run(job_set(oracle_job(stored, "whole"), "sharding.stage=0"));
    for (int ranks = 1; ranks <= 3; ranks++) {
        struct job *job = oracle_job(stored, formatted("ranks%d", ranks));
        job_run(job_set(job, "sharding.stage=3 ranks_per_node=%d", ranks));
        assert_same_samples(whole, job);
        assert_same_training(whole, job, stored);
        assert_on_policy(job, 1);
    }
}
TEST_EACH_ARCHITECTURE(stage_3_samples_and_trains_as_stage_0)

// Samples cross the attention kernels' blocks of keys, and Mistral's window many times.
static void sampler_and_trainer_agree_in_half_precision(const char *architecture) {
    static const char *const variants[] = {"dtype=bf16", "dtype=fp16 model.lora.rank=8"};
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        struct job *job = job_new(formatted("variant%zu", i),
                                  "{'task': 'grpo', 'model': {'path': 'models/%s'},"
                                  " 'rewards': [{'model': 'models/%s-reward'}],"
                                  " 'data': {'train': 'data/prompts.jsonl', 'limit': 2,"
                                  "          'max_prompt_tokens': 96},"
                                  " 'generation': {'max_new_tokens': 70, 'ignore_eos': true,"
                                  "                'samples_per_prompt': 2},"
                                  " 'training': {'steps': 2, 'batch_size': 2,"
                                  "              'learning_rate': 0.01,"
                                  "              'loss_scale': {'initial': 16}}}",
                                  architecture, architecture);
        assert_on_policy(job_run(job_set(job, "%s", variants[i])), 2);
    }
}
TEST_EACH_ARCHITECTURE(sampler_and_trainer_agree_in_half_precision)

static struct job *sft_job(const char *name, const char *file, int rows) {
    struct job *job = job_new(name,
                              "{'task': 'sft', 'model': 'models/llama',"
                              " 'data': {'train': '%s', 'limit': %d, 'max_tokens': 204},"
                              " 'training': {'steps': 1, 'batch_size': %d}}",
                              file, rows, rows);
    return job_set(job, EXPOSE_GRADIENT);
}

static void assert_same_gradient(const struct job *expected, const struct job *actual) {
    assert_same_change("models/llama", formatted("%s/final", expected->name),
                       formatted("%s/final", actual->name));
}

Test(batches, short_and_long_answers_weigh_the_same_however_they_are_cut) {
    scratch_file("rows.jsonl", formatted("{\"prompt\": \"A:\", \"completion\": \"1\"}\n"
                                         "{\"prompt\": \"B:\", \"completion\": \"%0199d\"}\n",
                                         7));
    const char *micro = "training.micro_batch_tokens";
    struct job *one = job_run(job_set(sft_job("one", "rows.jsonl", 2), "%s=512", micro));
    struct job *cut = job_run(job_set(sft_job("cut", "rows.jsonl", 2), "%s=204", micro));
    struct job *spread = job_run(job_set(sft_job("spread", "rows.jsonl", 2), "ranks_per_node=2"));
    assert_same_gradient(one, cut);
    assert_same_gradient(one, spread);
}

static void two_ranks_have_the_gradient_of_one(int rows) {
    struct job *one = job_run(sft_job("one", "data/answers.jsonl", rows));
    for (int stage = 0; stage <= 3; stage += 3) {
        struct job *two = sft_job(formatted("stage%d", stage), "data/answers.jsonl", rows);
        job_run(job_set(two, "ranks_per_node=2 sharding.stage=%d", stage));
        assert_same_gradient(one, two);
    }
}
TEST_WITH(two_ranks_have_the_gradient_of_one, on_five_rows, 5)
TEST_WITH(two_ranks_have_the_gradient_of_one, on_one_row, 1)
