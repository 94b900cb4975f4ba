// Writing model folders.
#include <signal.h>
#include <sys/resource.h>

#include "common/base/number.h"
#include "common/base/random.h"
#include "common/weights/model_config.h"
#include "common/weights/slices.h"
#include "tests/weights/units.h"

struct request {
    enum dtype dtype;
    int64_t shard_bytes;
    const char *source_folder; // of the configuration files; NULL for the model's own
    struct end_tokens end_tokens;
};

// Exports the model to "out", which it returns.
static const char *export_model(const char *name, struct request request, enum dtype via) {
    struct error error;
    struct model_shape shape = model_shape(name);
    const char *folder = scratch_path("out");
    assert_ok(folder_remove(folder, &error));
    struct weights_reader *reader = weights_open(model_folder(name), &shape, &error);
    assert_ok(reader);
    assert_ok(weights_adjust_shape(reader, &shape, &error));
    struct weights_export export = {.folder = folder,
                                    .shape = &shape,
                                    .dtype = request.dtype,
                                    .shard_bytes = request.shard_bytes};
    export_units(reader, &export, via);

    struct model_config config;
    struct config_export changes = {.folder = folder,
                                    .shape = &shape,
                                    .dtype = request.dtype,
                                    .end_tokens = request.end_tokens};
    const char *source = request.source_folder ? request.source_folder : model_folder(name);
    assert_ok(model_config_read(&config, source, "", &error));
    assert_ok(model_config_write(&config, &changes, &error));
    model_config_free(&config);
    return folder;
}

Test(writer, every_architecture_comes_back_byte_for_byte) {
    static const char *const names[] = {
        "opt",   "opt-350m", "bloom",       "gpt2",      "llama",        "mistral",
        "qwen2", "qwen3",    "gemma3_text", "granite",   "ministral3",   "olmo2",
        "olmo3", "phi3",     "smollm3",     "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"};
    for (size_t i = 0; i < 2 * COUNT_OF(names); i++) {
        const char *name = formatted("%s%s", names[i / 2], i % 2 ? "-reward" : "");
        const char *folder = export_model(name, (struct request){.dtype = DTYPE_BF16},
                                          i % 2 ? DTYPE_FP32 : DTYPE_BF16);
        assert_same_tensors(folder, model_folder(name), CATALOG_MODEL);

        struct error error;
        struct model_shape shape = model_shape(name), written;
        assert_ok(shape_read(folder, shape.head, &written, &error));
        cr_assert_arr_eq(&shape, &written, sizeof shape);
        json_t *config = settings_read(formatted("%s/config.json", model_folder(name)), &error);
        json_t *class = json_array_get(json_object_get(config, "architectures"), 0);
        assert_setting(folder, "config.json", "architectures",
                       formatted("['%s']", json_string_value(class)));
        json_decref(config);
    }
}

Test(writer, a_large_model_is_sharded) {
    const char *folder = export_model(
        "llama", (struct request){.dtype = DTYPE_BF16, .shard_bytes = 30000}, DTYPE_BF16);
    cr_assert(path_exists(formatted("%s/model-00001-of-00003.safetensors", folder)));
    cr_assert(!path_exists(formatted("%s/model.safetensors", folder)));
    assert_same_tensors(folder, model_folder("llama"), CATALOG_MODEL);
}

// The fixtures' tensors all fit in one block.
Test(writer, tensors_of_many_blocks_come_back) {
    static const char *const names[] = {"gpt2", "bloom", "llama"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct error error;
        struct model_shape shape;
        copy_with_changes(model_folder(names[i]), "config.json",
                          "{'num_hidden_layers': 1, 'hidden_size': 320, 'num_attention_heads': 10, "
                          "'intermediate_size': 512}");
        assert_ok(shape_read(scratch_path(""), HEAD_LOGITS, &shape, &error));
        struct layout layout = layout_of_base(&shape, DTYPE_FP32);
        float *values = NEW(float, layout_elements(&layout));
        for (int64_t at = 0; at < layout_elements(&layout); at++)
            values[at] = (float)(random_bits(1, at) % 256); // exact in bf16

        struct weights_export export = {
            .folder = scratch_path(names[i]), .shape = &shape, .dtype = DTYPE_BF16};
        struct weights_writer *writer = weights_create(&export, &error);
        assert_ok(writer);
        for (int32_t unit = 0; unit < layout.units; unit++)
            assert_ok(weights_write_unit(writer, &layout, unit, values, &error));
        assert_refused(weights_open(export.folder, &shape, &error), "not a safetensors file");
        assert_ok(weights_finish(writer, &error));
        weights_writer_close(writer);

        struct weights_reader *reader = weights_open(export.folder, &shape, &error);
        assert_ok(reader);
        float *layer = read_unit(reader, &layout, 1);
        cr_assert(memcmp(layer, values, layout.types[0].decayed_elements * sizeof(float)) == 0);
        free(layer);
        free(values);
        weights_close(reader);
    }
}

Test(writer, a_language_model_becomes_a_classifier_that_scores_the_end_token) {
    copy_with_changes(model_folder("llama"), "config.json",
                      "{'eos_token_id': 7, 'pad_token_id': 7, 'num_labels': 2}");
    struct request export = {.dtype = DTYPE_FP16, .source_folder = scratch_path("")};
    const char *folder = export_model("llama-reward", export, DTYPE_FP32);
    assert_setting(folder, "config.json", "architectures", "['LlamaForSequenceClassification']");
    assert_setting(folder, "config.json", "id2label", "{'0':'LABEL_0'}");
    assert_setting(folder, "config.json", "num_labels", "");
    assert_setting(folder, "config.json", "dtype", "'float16'");
    assert_setting(folder, "config.json", "pad_token_id", "null");
    cr_assert(!path_exists(formatted("%s/generation_config.json", folder)));

    export.end_tokens = (struct end_tokens){1, {9}};
    folder = export_model("llama-reward", export, DTYPE_FP32);
    assert_setting(folder, "config.json", "eos_token_id", "9");
    assert_setting(folder, "config.json", "pad_token_id", "7");
}

Test(writer, generation_settings_are_made_or_carried_over) {
    copy_with_changes(model_folder("opt"), "config.json", "{'bos_token_id': 3, 'eos_token_id': 4}");
    struct request export = {.source_folder = scratch_path("")};
    const char *folder = export_model("opt", export, DTYPE_FP32);
    assert_setting(folder, "generation_config.json", "bos_token_id", "3");
    assert_setting(folder, "generation_config.json", "eos_token_id", "4");

    scratch_file("generation_config.json", "{\"top_k\": 20, \"eos_token_id\": 4}");
    export.end_tokens = (struct end_tokens){2, {9, 4}};
    folder = export_model("opt", export, DTYPE_FP32);
    assert_setting(folder, "generation_config.json", "top_k", "20");
    assert_setting(folder, "generation_config.json", "eos_token_id", "[9,4]");
}

Test(writer, lack_of_space_is_an_error_that_names_the_file) {
    struct error error;
    struct model_shape shape = model_shape("llama");
    struct weights_export export = {.folder = scratch_path("out"), .shape = &shape};
    struct rlimit before;
    cr_assert(getrlimit(RLIMIT_FSIZE, &before) == 0 && signal(SIGXFSZ, SIG_IGN) != SIG_ERR);
    cr_assert(setrlimit(RLIMIT_FSIZE, &(struct rlimit){8 * KIB, before.rlim_max}) == 0);

    struct layout layout = layout_of_base(&shape, DTYPE_FP32);
    float *zeros = NEW(float, layout.embedding.elements);
    struct weights_writer *writer = weights_create(&export, &error);
    bool ok = writer && weights_write_unit(writer, &layout, 0, zeros, &error);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_refused(ok, "model.safetensors: File too large");
    weights_writer_close(writer);
    free(zeros);
}
