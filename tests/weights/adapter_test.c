// LoRA targets, and PEFT's adapter folders.
#include <math.h>

#include "tests/weights/units.h"

static const char *const adapted[] = {"bloom", "gpt2", "llama-reward"};

static struct weights_reader *open_adapter(const char *folder, const struct model_shape *shape,
                                           struct lora *lora) {
    struct error error;
    struct weights_reader *reader = weights_open_adapter(folder, shape, lora, &error);
    assert_ok(reader);
    return reader;
}

static const char *adapter_folder(const char *model) {
    return weights_folder(formatted("adapter-%s", model));
}

static float *read_last_layer(const char *folder, const struct model_shape *shape) {
    struct error error;
    struct layout layout = layout_of_base(shape, DTYPE_FP32);
    struct weights_reader *reader = weights_open(folder, shape, &error);
    assert_ok(reader);
    float *layer = read_unit(reader, &layout, shape->layers);
    weights_close(reader);
    return layer;
}

// Over the padded rank, as the engine multiplies.
static void merge(float *layer, struct tensor matrix, const struct adapter *adapter,
                  const float *adapters, float scale) {
    const float *a = adapters + adapter->a.element, *b = adapters + adapter->b.element;
    float *to = layer + matrix.element + adapter->rows.first * matrix.columns;
    for (int32_t row = 0; row < adapter->b.rows; row++)
        for (int32_t column = 0; column < matrix.columns; column++)
            for (int32_t k = 0; k < adapter->a.rows; k++)
                to[row * matrix.columns + column] +=
                    scale * b[row * adapter->b.columns + k] * a[k * matrix.columns + column];
}

Test(adapter, merging_gives_the_weights_that_peft_gives) {
    for (size_t i = 0; i < COUNT_OF(adapted); i++) {
        struct model_shape shape = model_shape(adapted[i]);
        struct lora lora;
        struct weights_reader *reader = open_adapter(adapter_folder(adapted[i]), &shape, &lora);
        cr_assert_eq(weights_have_scalar_head(reader), shape.head == HEAD_SCALAR);
        struct layout base = layout_of_base(&shape, DTYPE_FP32),
                      layout = layout_of_adapters(&shape, &lora, DTYPE_FP32);
        float *adapters = read_unit(reader, &layout, shape.layers);
        float *layer = read_last_layer(model_folder(adapted[i]), &shape);
        float *merged = read_last_layer(weights_folder(formatted("merged-%s", adapted[i])), &shape);
        for (int32_t j = 0; j < layout.types[0].adapter_count; j++)
            merge(layer, base.types[0].tensors[layout.types[0].adapters[j].target.tensor],
                  &layout.types[0].adapters[j], adapters, layout.adapter_scale);
        int64_t agreeing = 0;
        for (int64_t at = 0; at < base.types[0].elements; at++)
            agreeing += fabsf(layer[at] - merged[at]) < 1e-5F;
        cr_assert_eq(agreeing, base.types[0].elements, "%s", adapted[i]);
        free(adapters);
        free(layer);
        free(merged);
        weights_close(reader);
    }
}

Test(adapter, an_adapter_comes_back_byte_for_byte) {
    for (size_t i = 0; i < COUNT_OF(adapted); i++) {
        struct model_shape shape = model_shape(adapted[i]);
        struct lora lora, written;
        struct weights_reader *reader = open_adapter(adapter_folder(adapted[i]), &shape, &lora);
        struct weights_export export = {.folder = scratch_path(adapted[i]),
                                        .shape = &shape,
                                        .lora = &lora,
                                        .base_model = "owner/name"};
        export_units(reader, &export, DTYPE_FP32);
        assert_same_tensors(export.folder, adapter_folder(adapted[i]), CATALOG_ADAPTER);
        weights_close(open_adapter(export.folder, &shape, &written));
        cr_assert(written.rank == lora.rank && written.alpha == lora.alpha);
    }
    const char *file = "adapter_config.json";
    assert_setting(scratch_path("gpt2"), file, "target_modules", "['c_attn','mlp.c_proj']");
    assert_setting(scratch_path("gpt2"), file, "fan_in_fan_out", "true");
    assert_setting(scratch_path("bloom"), file, "base_model_name_or_path", "'owner/name'");
    assert_setting(scratch_path("llama-reward"), file, "modules_to_save", "['score']");
    assert_setting(scratch_path("llama-reward"), file, "task_type", "'SEQ_CLS'");
}

Test(adapter, what_is_not_implemented_is_refused_by_name) {
    static const char *const cases[][2] = {
        {"{'use_dora': true}", "use_dora is true"},
        {"{'peft_type': 'IA3'}", "peft_type is \"IA3\""},
        {"{'bias': 'all'}", "bias is \"all\""},
        {"{'rank_pattern': {'dense': 2}}", "rank_pattern is"},
        {"{'layers_to_transform': 0}", "layers_to_transform is 0"},
        {"{'init_lora_weights': 'pissa'}", "init_lora_weights is \"pissa\""},
        {"{'r': 0}", "r is 0"},
        {"{'r': 4}", "lora_A.weight has the shape [3, "},
    };
    struct error error;
    struct lora lora;
    struct model_shape shape = model_shape("bloom");
    copy_file(adapter_folder("bloom"), "adapter_model.safetensors", INT64_MAX);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        copy_with_changes(adapter_folder("bloom"), "adapter_config.json", cases[i][0]);
        assert_refused(weights_open_adapter(scratch_path(""), &shape, &lora, &error), cases[i][1]);
    }
    assert_refused(weights_open_adapter(adapter_folder("llama-reward"), &shape, &lora, &error),
                   "no weights for the first layer of a bloom model");
    shape.layers = 1;
    assert_refused(weights_open_adapter(adapter_folder("bloom"), &shape, &lora, &error),
                   "the adapter holds h.1.");
}

Test(adapter, targets_are_named_as_in_peft) {
    struct error error;
    struct lora lora;
    struct model_shape llama = model_shape("llama"), gpt2 = model_shape("gpt2");
    assert_ok(lora_resolve(&llama, 4, 8, NULL, 0, &lora, &error));
    cr_assert(lora.target_count == 7 && lora.rank == 4 && lora.alpha == 8);

    const char *const names[] = {"down_proj", "self_attn.v_proj", "v_proj"};
    assert_ok(lora_resolve(&llama, 4, 8, names, COUNT_OF(names), &lora, &error));
    cr_assert(lora.target_count == 2 && lora.targets[1].tensor == TENSOR_DOWN);
    const struct attention_shape *attention = &llama.types[0].attention;
    struct row_range rows = layout_of_adapters(&llama, &lora, DTYPE_FP32).types[0].adapters[0].rows;
    cr_assert_eq(rows.first, (attention->heads + attention->kv_heads) * attention->head_size);
    cr_assert_eq(rows.count, attention->kv_heads * attention->head_size);

    assert_ok(lora_resolve(&gpt2, 4, 8, (const char *[]){"c_proj"}, 1, &lora, &error));
    cr_assert_eq(lora.target_count, 2);
    assert_refused(lora_resolve(&gpt2, 4, 8, (const char *[]){"proj"}, 1, &lora, &error),
                   "\"proj\"");
    cr_assert(strstr(error.hint, "c_attn, attn.c_proj, c_fc, mlp.c_proj"));
    assert_refused(lora_resolve(&gpt2, 0, 8, NULL, 0, &lora, &error), "rank is 0");
}
