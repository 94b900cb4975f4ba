// The configuration of a mixture of experts, and its LoRA targets.
#include "common/weights/architecture.h"
#include "common/weights/slices.h"
#include "tests/weights/units.h"

static bool read_changed(const char *changes, struct model_shape *shape, struct error *error) {
    copy_with_changes(model_folder("qwen3_moe"), "config.json", changes);
    return shape_read(scratch_path(""), HEAD_LOGITS, shape, error);
}

Test(experts, bad_keys_are_refused_by_name) {
    static const char *const cases[][2] = {
        {"{'num_local_experts': 513}", "experts is 513"},
        {"{'num_experts_per_tok': 0}", "num_experts_per_tok is 0"},
        {"{'num_experts_per_tok': 7}", "num_experts_per_tok is 7, and there are 6 experts"},
        {"{'moe_intermediate_size': 12}", "moe_intermediate_size is 12"},
        {"{'decoder_sparse_step': 0}", "decoder_sparse_step is 0"},
        {"{'mlp_only_layers': 1}", "mlp_only_layers is 1"},
        {"{'mlp_only_layers': ['0']}", "mlp_only_layers is"},
    };
    struct error error;
    struct model_shape shape;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_refused(read_changed(cases[i][0], &shape, &error), cases[i][1]);
}

// The paths of the modules that `names` resolve to.
static const char *resolved(const struct model_shape *shape, const char *const *names,
                            size_t count) {
    struct error error;
    struct lora lora;
    assert_ok(lora_resolve(shape, 4, 4, names, count, &lora, &error));
    const char *paths = "";
    for (int32_t i = 0; i < lora.target_count; i++)
        paths = formatted("%s %s", paths, module_of_target(shape, &lora.targets[i])->name);
    return paths;
}

Test(experts, the_names_of_one_experts_modules_adapt_all_experts) {
    static const char *const names[] = {"gate_proj", "up_proj", "down_proj"};
    struct error error;
    struct lora lora;
    struct model_shape sparse = model_shape("qwen3_moe"), mixed;
    cr_expect_str_eq(resolved(&sparse, NULL, 0),
                     " self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj"
                     " mlp.experts.gate_up_proj mlp.experts.down_proj");
    cr_expect_str_eq(resolved(&sparse, names, 2), " mlp.experts.gate_up_proj");
    assert_refused(lora_resolve(&sparse, 4, 4, names, 1, &lora, &error),
                   "half of mlp.experts.gate_up_proj");
    assert_refused(lora_resolve(&sparse, 4, 4, (const char *[]){"gate"}, 1, &lora, &error),
                   "\"gate\"");

    assert_ok(read_changed("{'mlp_only_layers': [0]}", &mixed, &error));
    cr_expect_str_eq(resolved(&mixed, names + 2, 1), " mlp.down_proj mlp.experts.down_proj");
    cr_expect_str_eq(resolved(&mixed, (const char *[]){"mlp.gate_proj"}, 1), " mlp.gate_proj");
}
