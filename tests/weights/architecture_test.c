// Reading config.json and generation_config.json.
#include "tests/weights/units.h"

static struct model_shape shape_of_text(const char *config) {
    struct error error;
    struct model_shape shape;
    scratch_file("config.json", config);
    assert_ok(shape_read(scratch_path(""), HEAD_LOGITS, &shape, &error));
    return shape;
}

static bool read_changed(const char *model, const char *changes, struct model_shape *shape,
                         struct error *error) {
    copy_with_changes(model_folder(model), "config.json", changes);
    return shape_read(scratch_path(""), HEAD_LOGITS, shape, error);
}

Test(architecture, missing_keys_take_the_defaults_of_transformers) {
    struct model_shape opt = shape_of_text("\xef\xbb\xbf{\"model_type\": \"opt\"}\r\n");
    cr_assert(opt.layers == 12 && opt.hidden == 768 && opt.types[0].attention.head_size == 64 &&
              opt.tied);
    cr_assert(opt.embedding_width == 768 && opt.final_norm && opt.position_offset == 2);
    struct model_shape gpt2 = shape_of_text("{\"model_type\": \"gpt2\"}");
    cr_assert(gpt2.types[0].mlp.width == 3072 && gpt2.vocabulary == 50257 &&
              gpt2.max_positions == 1024);
    struct model_shape mistral = shape_of_text("{\"model_type\": \"mistral\"}");
    cr_assert(mistral.types[0].attention.kv_heads == 8 &&
              mistral.types[0].attention.window == 4096 && !mistral.tied);
    struct model_shape qwen = shape_of_text("{\"model_type\": \"qwen3\", \"hidden_size\": 1024}");
    cr_assert(qwen.types[0].attention.head_size == 128 && qwen.types[0].attention.qk_norm &&
              qwen.types[0].attention.window == 0 && !qwen.types[0].attention.qkv_bias);
    cr_assert_str_eq(architecture_name(&qwen), "qwen3");
}

Test(architecture, bloom_has_two_names_for_its_sizes) {
    struct model_shape shape = shape_of_text(
        "{\"model_type\": \"bloom\", \"n_embed\": 1024, \"num_attention_heads\": 16}");
    cr_assert(shape.hidden == 1024 && shape.types[0].attention.heads == 16 &&
              shape.types[0].mlp.width == 4096);
    cr_assert(shape.max_positions == 0 && shape.position == POSITION_ALIBI);
}

Test(architecture, opt_350m_is_post_norm_with_narrow_embeddings) {
    struct model_shape shape = model_shape("opt-350m");
    cr_assert(shape.post_norm && !shape.final_norm && shape.embedding_width < shape.hidden);
}

Test(architecture, both_spellings_of_rotary_scaling_agree) {
    static const char scaling[] = "\"factor\": 32.0, \"low_freq_factor\": 1.0, \"rope_type\": "
                                  "\"llama3\", \"high_freq_factor\": 4, "
                                  "\"original_max_position_embeddings\": 8192";
    static const char *const configs[] = {
        "\"rope_theta\": 500000.0, \"rope_scaling\": {",
        "\"rope_scaling\": null, \"rope_parameters\": {\"rope_theta\": 500000, ",
    };
    for (size_t i = 0; i < COUNT_OF(configs); i++) {
        struct model_shape shape =
            shape_of_text(formatted("{\"model_type\": \"llama\", %s%s}}", configs[i], scaling));
        struct rotary_scaling found = shape.types[0].attention.rotary_scaling;
        cr_assert(shape.types[0].attention.rotary_base == 500000 && found.factor == 32);
        cr_assert(found.low_frequency_factor == 1 && found.high_frequency_factor == 4);
        cr_assert_eq(found.original_positions, 8192);
    }
}

#define SLIDING "'sliding_window': 9, 'use_sliding_window': true"

Test(architecture, windows) {
    static const struct {
        const char *model, *changes;
        int32_t windows[2];
    } cases[] = {
        {"mistral", "{'sliding_window': 9}", {9, 9}},
        {"mistral", "{'sliding_window': null}", {0, 0}},
        {"llama", "{'sliding_window': 9}", {0, 0}},
        {"qwen2", "{'sliding_window': 9, 'max_window_layers': 0, 'layer_types': null}", {0, 0}},
        {"qwen2", "{" SLIDING "}", {0, 0}},
        {"qwen2", "{" SLIDING ", 'layer_types': null}", {0, 0}},
        {"qwen2", "{" SLIDING ", 'layer_types': null, 'max_window_layers': 0}", {9, 9}},
        {"qwen2", "{" SLIDING ", 'layer_types': null, 'max_window_layers': 1}", {0, 9}},
        {"qwen3", "{" SLIDING ", 'layer_types': ['sliding_attention']}", {9, 9}},
        {"qwen3", "{" SLIDING ", 'layer_types': ['sliding_attention', 'full_attention']}", {9, 0}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        struct model_shape shape;
        const int32_t *windows = cases[i].windows;
        assert_ok(read_changed(cases[i].model, cases[i].changes, &shape, &error));
        cr_assert_eq(shape.type_count, windows[0] == windows[1] ? 1 : 2, "%s", cases[i].changes);
        for (int32_t layer = 0; layer < 2; layer++)
            cr_assert_eq(shape_of_layer(&shape, layer)->attention.window, windows[layer], "%s",
                         cases[i].changes);
    }
}

Test(architecture, biases) {
    struct error error;
    struct model_shape shape;
    assert_ok(read_changed("llama", "{'attention_bias': true}", &shape, &error));
    cr_assert(shape.types[0].attention.qkv_bias && shape.types[0].attention.out_bias &&
              !shape.types[0].mlp.bias);
    assert_ok(read_changed("llama", "{'mlp_bias': true}", &shape, &error));
    cr_assert(!shape.types[0].attention.qkv_bias && !shape.types[0].attention.out_bias &&
              shape.types[0].mlp.bias);
    assert_ok(read_changed("opt", "{'enable_bias': false}", &shape, &error));
    cr_assert(!shape.types[0].attention.qkv_bias && !shape.types[0].attention.out_bias &&
              !shape.types[0].mlp.bias);
    shape = model_shape("qwen2");
    cr_assert(shape.types[0].attention.qkv_bias && !shape.types[0].attention.out_bias &&
              !shape.types[0].mlp.bias);
}

Test(architecture, what_is_not_implemented_is_refused_by_name) {
    static const char *const cases[][3] = {
        {"llama", "{'model_type': 'mixtral'}", "model_type is \"mixtral\""},
        {"llama", "{'num_local_experts': 8}", "num_local_experts is 8"},
        {"llama", "{'quantization_config': {'bits': 4}}", "quantization_config is"},
        {"llama", "{'transformers_weights': 'other.safetensors'}",
         "transformers_weights is \"other.safetensors\""},
        {"qwen3", "{'per_layer_config': {'1': {'sliding_window': 4}}}", "per_layer_config is"},
        {"llama", "{'rope_scaling': {'type': 'dynamic'}}", "rope_scaling: type is \"dynamic\""},
        {"qwen2", "{'rope_parameters': {'rope_type': 'yarn', 'attn_factor': 2}}",
         "attn_factor is 2"},
        {"llama", "{'rope_parameters': {'rope_type': 'llama3'}}", "factor is missing"},
        {"llama", "{'partial_rotary_factor': 0.5}", "partial_rotary_factor is 0.5"},
        {"llama", "{'hidden_act': 'relu'}", "hidden_act is \"relu\""},
        {"opt", "{'activation_function': 'gelu'}", "activation_function is \"gelu\""},
        {"opt", "{'layer_norm_elementwise_affine': false}", "layer_norm_elementwise_affine"},
        {"gpt2", "{'scale_attn_by_inverse_layer_idx': true}", "scale_attn_by_inverse_layer_idx"},
        {"bloom", "{'apply_residual_connection_post_layernorm': true}", "apply_residual"},
        {"qwen3", "{'layer_types': ['full_attention', 'linear_attention']}", "layer_types is"},
        {"qwen3",
         "{'layer_types': ['full_attention', 'sliding_attention'], 'num_hidden_layers': 3}",
         "layer_types has 2 entries"},
        {"gemma3_text", "{'final_logit_softcapping': 30}", "final_logit_softcapping is 30"},
        {"gemma3_text", "{'use_bidirectional_attention': true}", "use_bidirectional_attention"},
        {"gemma3_text", "{'hidden_activation': 'gelu'}", "hidden_activation is \"gelu\""},
        {"gemma3_text", "{'query_pre_attn_scalar': 0}", "query_pre_attn_scalar is 0"},
        {"gemma3_text", "{'layer_types': null, 'sliding_window_pattern': 0}",
         "sliding_window_pattern is 0"},
        {"gemma3_text", "{'rope_parameters': {'rope_theta': 10}}", "sliding_attention is missing"},
        {"gemma3", "{'text_config': null}", "text_config is"},
        {"gemma3", "{'text_config': {'model_type': 'gemma2'}}", "model_type is \"gemma2\""},
        {"mistral3", "{'quantization_config': {'quant_method': 'fp8'}}", "quantization_config is"},
        {"ministral3", "{'rope_parameters': null}", "rope_parameters is"},
        {"llama", "{'rope_scaling': {'type': 'yarn', 'llama_4_scaling_beta': 0.1}}",
         "llama_4_scaling_beta is 0.1"},
        {"granite", "{'logits_scaling': 0}", "logits_scaling is 0"},
        {"smollm3", "{'no_rope_layers': [1]}", "no_rope_layers is"},
        {"phi3", "{'lm_head_bias': true}", "lm_head_bias is true"},
        {"phi3", "{'rope_scaling': {'type': 'longrope'}}", "short_factor must be a list of"},
        {"phi3", "{'rope_parameters': {'partial_rotary_factor': 0.25}}", "multiples of 8"},
        {"qwen3_5_text", "{'linear_conv_kernel_dim': 3}", "linear_conv_kernel_dim is 3"},
        {"qwen3_5_text", "{'attn_output_gate': false}", "attn_output_gate is false"},
        {"qwen3_5_text", "{'linear_key_head_dim': 24}", "linear_key_head_dim is 24"},
        {"qwen3_5_text", "{'linear_value_head_dim': 256}", "linear_value_head_dim is 256"},
        {"qwen3_5_text", "{'linear_num_key_heads': 3}", "linear_num_key_heads is 3"},
        {"qwen3_5_text", "{'linear_num_key_heads': 0}", "linear_num_key_heads is 0"},
        {"qwen3_5_text", "{'layer_types': ['sliding_attention']}", "layer_types is"},
        {"qwen3_5_moe_text", "{'mlp_only_layers': [0]}", "mlp_only_layers is"},
        {"llama", "{'head_dim': 264}", "head_dim is 264"},
        {"llama", "{'intermediate_size': 44}", "intermediate_size is 44"},
        {"llama", "{'num_key_value_heads': 3}", "num_key_value_heads is 3"},
        {"gpt2", "{'n_embd': 24, 'n_head': 2}", "the head size is 12"},
        {"gpt2", "{'n_embd': 24, 'n_head': 5}", "not a multiple of the 5 heads"},
        {"gpt2", "{'n_head': 0}", "n_head is 0"},
        {"gpt2", "{'n_layer': 1000000}", "n_layer is 1000000"},
        {"gpt2", "{'n_positions': -1}", "n_positions is -1"},
        {"opt", "{'vocab_size': 1e30}", "vocab_size is 1e30"},
        {"opt", "{'hidden_size': '32'}", "hidden_size is \"32\""},
        {"opt", "{'tie_word_embeddings': 'no'}", "tie_word_embeddings is \"no\""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        struct model_shape shape;
        assert_refused(read_changed(cases[i][0], cases[i][1], &shape, &error), cases[i][2]);
        cr_assert(strstr(error.message, "config.json: "));
    }
}

Test(architecture, those_keys_may_spell_out_their_defaults) {
    static const char *const cases[] = {"{'transformers_weights': 'model.safetensors'}",
                                        "{'transformers_weights': 'model.safetensors.index.json'}",
                                        "{'per_layer_config': {}}", "{'per_layer_config': null}"};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        struct model_shape shape;
        assert_ok(read_changed("llama", cases[i], &shape, &error));
    }
}

Test(architecture, an_adapter_given_as_a_model_gets_a_hint) {
    struct error error;
    struct model_shape shape;
    assert_refused(shape_read(weights_folder("adapter-bloom"), HEAD_LOGITS, &shape, &error),
                   "config.json");
    cr_assert(strstr(error.hint, "is an adapter"));
}

Test(architecture, end_tokens_come_from_both_files) {
    struct error error;
    struct end_tokens tokens;
    assert_ok(end_tokens_read(scratch_path(""), &tokens, &error));
    cr_assert_eq(tokens.count, 0);
    scratch_file("config.json", "{\"eos_token_id\": [5, 7]}");
    scratch_file("generation_config.json", "{\"eos_token_id\": 7}");
    assert_ok(end_tokens_read(scratch_path(""), &tokens, &error));
    cr_assert(tokens.count == 2 && tokens.ids[0] == 7 && tokens.ids[1] == 5);
    scratch_file("generation_config.json", "{\"eos_token_id\": \"</s>\"}");
    assert_refused(end_tokens_read(scratch_path(""), &tokens, &error),
                   "generation_config.json: eos_token_id");
}
