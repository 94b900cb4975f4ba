// DeepSpeed configs become native keys, or are refused by name.

#include "tests/config/loading.h"

#define WITH(keys) "{" SFT ", 'deepspeed': {" keys "}}"

// The config of DeepSpeed's issue 3594, in which stage 3 could not generate.
Test(deepspeed, a_hybrid_engine_config_passes_unchanged) {
    json_file(
        "ds_config.json",
        "{'train_micro_batch_size_per_gpu': 4, 'steps_per_print': 10,"
        " 'zero_optimization': {'stage': 3, 'offload_param': {'device': 'none'},"
        "  'offload_optimizer': {'device': 'none'}, 'stage3_param_persistence_threshold': 10000.0,"
        "  'stage3_max_live_parameters': 30000000.0, 'stage3_prefetch_bucket_size': 30000000.0,"
        "  'memory_efficient_linear': false},"
        " 'fp16': {'enabled': true, 'loss_scale_window': 100}, 'gradient_clipping': 1.0,"
        " 'prescale_gradients': false, 'wall_clock_breakdown': false,"
        " 'hybrid_engine': {'enabled': true, 'inference_tp_size': 1, 'release_inference_cache': "
        "false,"
        "  'pin_parameters': true, 'tp_gather_partition_size': 8}}");
    static const char *const tasks[] = {"task=generate", "task=ppo"};
    for (size_t i = 0; i < COUNT_OF(tasks); i++) {
        struct error error;
        struct config_jobs *jobs =
            load_jobs("{" GRPO ", 'deepspeed': 'ds_config.json'}", SETTINGS(tasks[i]));
        struct config *config = jobs->items;
        assert_ok(config_set_ranks(config, 2, &error));
        cr_assert(config->training.batch_size == 8 && config->dtype == DTYPE_FP16);
        cr_assert(config->sharding.stage == 3 && config->sharding.offload_parameters == SWITCH_OFF);
        cr_assert(config->log.every == 10 && !config->log.timing);
        cr_assert_eq(config->training.loss_scale.window, config->task == TASK_PPO ? 100 : 1000);
        cr_assert(strstr(jobs->notices.data, "the planner takes over"));
        cr_assert(strstr(jobs->notices.data, "hybrid_engine.pin_parameters"));
        cr_assert_str_eq(strchr(jobs->notices.data, '\n'), "\n");
    }
}

Test(deepspeed, auto_means_the_default) {
    struct error error;
    struct config *config =
        load(WITH("'train_batch_size': 'auto', 'gradient_accumulation_steps': 'auto', 'bf16': "
                  "{'enabled': 'auto'},"
                  "'optimizer': {'type': 'AdamW', 'params': {'lr': 'auto', 'betas': 'auto'}},"
                  "'scheduler': {'type': 'WarmupLR', 'params': {'warmup_num_steps': 'auto', "
                  "'warmup_min_lr': 'auto'}}"),
             SETTINGS("training.learning_rate=0.5"));
    assert_ok(config_set_ranks(config, 3, &error));
    cr_assert(config->training.batch_size == 32 && config->dtype == DTYPE_AUTO);
    cr_assert(config->training.learning_rate == 0.5 && config->training.betas[1] == 0.95);
    cr_assert_eq(config->training.warmup_steps, 0);
}

Test(deepspeed, batch_sizes) {
    static const struct {
        const char *total, *micro, *accumulation, *native;
        int64_t size; // on 4 ranks; 0 for a mismatch
    } cases[] = {
        {"24", "2", "3", "null", 24},      {"24", "2", "2", "null", 0},
        {"24", "2", "null", "null", 24},   {"24", "4", "null", "null", 0},
        {"24", "null", "3", "null", 24},   {"24", "null", "4", "null", 0},
        {"null", "2", "5", "null", 40},    {"null", "2", "null", "null", 8},
        {"6", "null", "null", "6", 6},     {"null", "2", "null", "8", 8},
        {"null", "2", "null", "16", 0},    {"null", "null", "3", "10", 10},
        {"null", "1e7", "1e7", "null", 0},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        struct config *config =
            load(formatted(WITH("'train_batch_size': %s, 'train_micro_batch_size_per_gpu': %s, "
                                "'gradient_accumulation_steps': %s"),
                           cases[i].total, cases[i].micro, cases[i].accumulation),
                 SETTINGS(formatted("training.batch_size=%s", cases[i].native)));
        bool ok = config_set_ranks(config, 4, &error);
        cr_assert_eq(ok ? config->training.batch_size : 0, cases[i].size, "case %zu", i);
        cr_assert(ok || strstr(error.message, "train_micro_batch_size_per_gpu"));
    }
}

Test(deepspeed, precision_and_offload) {
    const struct config *config =
        load(WITH("'fp16': {'enabled': true, 'loss_scale': 0, 'initial_scale_power': 12}"), NULL);
    cr_assert(config->training.loss_scale.dynamic && config->training.loss_scale.initial == 4096);
    config =
        load(WITH("'fp16': {'enabled': true, 'loss_scale': 128, 'initial_scale_power': 12}"), NULL);
    cr_assert(!config->training.loss_scale.dynamic && config->training.loss_scale.initial == 128);
    config = load(WITH("'fp16': {'enabled': false}, 'bfloat16': {'enabled': true}, 'wandb': "
                       "{'enabled': false},"
                       "'zero_optimization': {'stage': 2, 'offload_param': {'device': 'cpu'},"
                       " 'offload_optimizer': {'device': 'cpu', 'pin_memory': true}}"),
                  NULL);
    cr_assert_eq(config->dtype, DTYPE_BF16);
    cr_assert(config->sharding.offload_optimizer == SWITCH_ON &&
              config->sharding.offload_parameters == SWITCH_OFF);
}

// DeepSpeed's rate is min + (max − min) × γ, with γ = ln(u + 1) ÷ ln W and then (T − u) ÷ (T − W).
Test(deepspeed, warmup_and_decay) {
    const struct config *config = load(WITH("'optimizer': {'type': 'Adam', 'params': {'lr': 1}}, "
                                            "'scheduler': {'type': 'WarmupDecayLR',"
                                            " 'params': {'warmup_min_lr': 1e-5, 'warmup_max_lr': "
                                            "1e-4, 'warmup_num_steps': 9, 'total_num_steps': 19}}"),
                                       NULL);
    const struct config_training *training = &config->training;
    static const double rates[][2] = {{0, 1e-5},    {2, 5.5e-5}, {8, 1e-4}, {9, 1e-4},
                                      {14, 5.5e-5}, {19, 1e-5},  {30, 1e-5}};
    for (size_t i = 0; i < COUNT_OF(rates); i++)
        cr_assert_float_eq(training->learning_rate *
                               config_rate_factor(training, (int64_t)rates[i][0]),
                           rates[i][1], 1e-18);
    cr_assert_eq(training->betas[1], 0.999);
}

Test(deepspeed, refusals) {
    static const struct mistake mistakes[] = {
        {WITH("'zero_optimisation': {}"), "zero_optimisation is not a key",
         "mean zero_optimization?"},
        {WITH("'aio': {}"), "aio is not a key", "from-deepspeed.md"},
        {WITH("'zero_optimization': {'offload_param': {'device': 'nvme', 'nvme_path': '/a'}}"),
         "offload_param.device is \"nvme\"", "cpu"},
        {WITH("'zero_optimization': {'stage': 4}"),
         "sharding.stage (from DeepSpeed's zero_optimization.stage)", "ZeRO"},
        {WITH("'optimizer': {'type': 'Lamb'}"), "optimizer.type is \"Lamb\"", "AdamW"},
        {WITH("'optimizer': {'type': 'Adam', 'params': {'adam_w_mode': false, 'weight_decay': 1}}"),
         "adam_w_mode", "decay"},
        {WITH("'scheduler': {'type': 'OneCycle'}"), "scheduler.type is \"OneCycle\"", "WarmupLR"},
        {WITH("'amp': {'enabled': true}"), "amp is", "turn it off"},
        {WITH("'train_batch_size': 1.5"), "train_batch_size must be a whole number", "auto"},
        {WITH("'fp16': true"), "fp16 must be an object", "auto"},
        {WITH("'fp16': {'enabled': true}, 'bf16': {'enabled': true}"),
         "bf16.enabled asks for dtype \"bf16\", but dtype (from DeepSpeed's fp16.enabled)",
         "remove"},
        {"{" SFT ", 'sharding': {'stage': 2}, 'deepspeed': {'zero_optimization': {'stage': 3}}}",
         "zero_optimization.stage asks for sharding.stage 3, but sharding.stage is 2", "remove"},
        {"{" SFT ", 'dtype': 'fp16', 'deepspeed': {'fp16': {'enabled': false}}}",
         "fp16.enabled is false, but dtype", "remove"},
        {"{" GRPO ", 'generation': {'max_new_tokens': 512}, 'deepspeed': {'hybrid_engine': "
         "{'max_out_tokens': 512}}}",
         "max_out_tokens", "lower"},
        {"{" SFT ", 'deepspeed': true}", "an object or a path", "ds_config.json"},
    };
    assert_mistakes(mistakes, COUNT_OF(mistakes));
}
