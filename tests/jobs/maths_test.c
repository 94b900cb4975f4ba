// Every architecture, task and option gives the numbers that PyTorch gives.
#include "tests/jobs/oracle.h"

static void matches_pytorch(const char *stored) {
    assert_matches_oracle(job_run(oracle_job(stored, stored)), stored);
}

static void scores_match_transformers(const char *architecture) {
    matches_pytorch(formatted("score-%s", architecture));
}
TEST_EACH_ARCHITECTURE(scores_match_transformers)

static void greedy_tokens_match_transformers(const char *architecture) {
    matches_pytorch(formatted("greedy-%s", architecture));
}
TEST_EACH_ARCHITECTURE(greedy_tokens_match_transformers)

static void sft_gradients_match_pytorch(const char *architecture) {
    matches_pytorch(formatted("sft-%s", architecture));
}
TEST_EACH_ARCHITECTURE(sft_gradients_match_pytorch)

static void reward_gradients_match_pytorch(const char *architecture) {
    matches_pytorch(formatted("reward-%s", architecture));
}
TEST_EACH_ARCHITECTURE(reward_gradients_match_pytorch)

static void ppo_gradients_match_pytorch(const char *architecture) {
    matches_pytorch(formatted("ppo-%s", architecture));
}
TEST_EACH_ARCHITECTURE(ppo_gradients_match_pytorch)

static void lora_gradients_match_peft(const char *architecture) {
    matches_pytorch(formatted("lora-%s", architecture));
}
TEST_EACH_ARCHITECTURE(lora_gradients_match_peft)

TEST_WITH(matches_pytorch, a_text_is_scored_from_its_second_token, "score-text")
TEST_WITH(matches_pytorch, a_text_is_trained_whole, "sft-text")

TEST_WITH(matches_pytorch, sampling_at_a_temperature, "sample-temperature")
TEST_WITH(matches_pytorch, sampling_with_top_k, "sample-top_k")
TEST_WITH(matches_pytorch, sampling_with_top_p, "sample-top_p")
TEST_WITH(matches_pytorch, sampling_with_top_k_then_top_p, "sample-top_k_then_top_p")
TEST_WITH(matches_pytorch, sampling_with_top_p_then_min_p, "sample-min_p")

TEST_WITH(matches_pytorch, dpo_with_another_reference, "dpo")
TEST_WITH(matches_pytorch, dpo_keeps_the_starting_policy_as_reference, "dpo-steps")
TEST_WITH(matches_pytorch, dpo_with_label_smoothing, "dpo-smoothing")
TEST_WITH(matches_pytorch, dpo_with_lora, "dpo-lora")
TEST_WITH(matches_pytorch, ipo, "ipo")
TEST_WITH(matches_pytorch, apo_zero_with_an_sft_term, "apo-zero-sft")

TEST_WITH(matches_pytorch, grpo, "grpo")
TEST_WITH(matches_pytorch, dapo, "dapo")
TEST_WITH(matches_pytorch, dr_grpo, "dr_grpo")
TEST_WITH(matches_pytorch, gspo, "gspo")
TEST_WITH(matches_pytorch, rloo, "rloo")
TEST_WITH(matches_pytorch, reinforce_plus_plus, "reinforce++")

TEST_WITH(matches_pytorch, ratios_and_values_are_clipped_in_later_passes, "ppo-passes")
TEST_WITH(matches_pytorch, minibatches_of_unequal_size, "uneven-minibatches")
TEST_WITH(matches_pytorch, dual_clip, "dual-clip")
TEST_WITH(matches_pytorch, cispo, "cispo")
TEST_WITH(matches_pytorch, dppo, "dppo")
TEST_WITH(matches_pytorch, distillation_from_another_architecture, "distill")
TEST_WITH(matches_pytorch, a_teacher_beside_a_group_advantage, "teacher-grpo")
TEST_WITH(matches_pytorch, a_teacher_beside_a_critic, "teacher-ppo")
TEST_WITH(matches_pytorch, kl_in_the_loss, "kl-in-loss")
TEST_WITH(matches_pytorch, entropy_bonus, "entropy")
TEST_WITH(matches_pytorch, temperature_reaches_policy_and_reference, "temperature")
TEST_WITH(matches_pytorch, truncated_samples_are_masked, "mask-truncated")
TEST_WITH(matches_pytorch, overlong_samples_are_penalised, "overlong")
TEST_WITH(matches_pytorch, discounted_returns, "discount")
TEST_WITH(matches_pytorch, gae_with_clipped_rewards_and_no_whitening, "gae")
TEST_WITH(matches_pytorch, rewards_are_weighted_and_summed, "reward-weights")
TEST_WITH(matches_pytorch, pretraining_mix, "pretrain")
TEST_WITH(matches_pytorch, only_the_critic_trains_during_its_warmup, "critic-warmup")

TEST_WITH(matches_pytorch, adamw_at_a_constant_rate_with_an_average, "adamw-constant")
TEST_WITH(matches_pytorch, adamw_on_a_linear_schedule, "adamw-linear")
TEST_WITH(matches_pytorch, adamw_on_a_cosine_schedule, "adamw-cosine")
TEST_WITH(matches_pytorch, adamw_clips_policy_and_critic_apart, "adamw-ppo")
