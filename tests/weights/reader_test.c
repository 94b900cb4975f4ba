// Reading weights as torch and transformers save them, whole and damaged.
#include <fcntl.h>
#include <unistd.h>

#include "common/base/number.h"
#include "common/base/random.h"
#include "tests/weights/units.h"

static const struct {
    const char *folder, *model;
    enum dtype dtype; // in which the two agree
} saved[] = {
    {"zip", "opt-350m", DTYPE_BF16},
    {"zip", "opt-350m", DTYPE_FP32},
    {"legacy", "gpt2", DTYPE_FP32},
    {"legacy", "gpt2", DTYPE_BF16},
    {"zip-shards", "bloom", DTYPE_FP16},
    {"safetensors-shards", "llama", DTYPE_BF16},
    {"deepspeed-chat", "opt-350m-reward", DTYPE_FP16},
};

static uint64_t digest_of(const char *folder, const struct model_shape *shape) {
    struct error error;
    uint64_t digest = 0;
    struct weights_reader *reader = weights_open(folder, shape, &error);
    assert_ok(reader && weights_digest(reader, &digest, &error));
    weights_close(reader);
    return digest;
}

Test(reader, the_digest_is_of_the_tensors_and_not_of_their_files) {
    struct model_shape shape = model_shape("bloom");
    uint64_t whole = digest_of(model_folder("bloom"), &shape);
    cr_assert_eq(digest_of(weights_folder("zip-shards"), &shape), whole);
    cr_assert_neq(digest_of(weights_folder("merged-bloom"), &shape), whole);
}

Test(reader, every_form_of_file_gives_the_same_units) {
    for (size_t i = 0; i < COUNT_OF(saved); i++) {
        struct model_shape shape = model_shape(saved[i].model);
        assert_same_units(weights_folder(saved[i].folder), model_folder(saved[i].model), &shape,
                          saved[i].dtype);
    }
}

// A value straight from the file, by its flat index.
static float stored_value(const struct catalog *catalog, const char *name, int64_t index) {
    struct error error;
    size_t at = 0;
    while (strcmp(catalog->tensors.items[at].name, name) != 0)
        cr_assert_lt(++at, catalog->tensors.count, "no %s", name);
    const struct stored_tensor *tensor = &catalog->tensors.items[at];
    int64_t bytes = dtype_bytes(tensor->dtype);
    float raw, value;
    assert_ok(stored_read(tensor->file, tensor->offset + index * bytes, bytes, &raw, &error));
    dtype_convert(&value, DTYPE_FP32, &raw, tensor->dtype, 1);
    return value;
}

static void assert_value(const char *model, enum tensor_id id, int64_t row, int64_t column,
                         const char *name, int64_t index) {
    struct error error;
    struct model_shape shape = model_shape(model);
    struct layout layout = layout_of_base(&shape, DTYPE_FP32);
    struct catalog catalog = {0};
    assert_ok(catalog_open(&catalog, model_folder(model), CATALOG_MODEL, &error));
    struct weights_reader *reader = weights_open(model_folder(model), &shape, &error);
    assert_ok(reader);
    float *unit = read_unit(reader, &layout, 2);
    struct tensor tensor = layout.types[0].tensors[id];
    cr_assert_eq(unit[tensor.element + row * tensor.columns + column],
                 stored_value(&catalog, name, index), "%s", name);
    free(unit);
    weights_close(reader);
    catalog_close(&catalog);
}

Test(reader, fused_tensors_have_their_rows_in_order) {
    struct model_shape shape = model_shape("bloom");
    int64_t key_of_head_2 = shape.hidden + 2 * shape.types[0].attention.head_size + 5;
    int64_t stored_row = (2 * 3 + 1) * shape.types[0].attention.head_size + 5;
    assert_value("bloom", TENSOR_QKV, key_of_head_2, 3,
                 "transformer.h.1.self_attention.query_key_value.weight",
                 stored_row * shape.hidden + 3);
    assert_value("bloom", TENSOR_QKV_BIAS, 0, key_of_head_2,
                 "transformer.h.1.self_attention.query_key_value.bias", stored_row);

    shape = model_shape("gpt2");
    assert_value("gpt2", TENSOR_OUT, 7, 3, "transformer.h.1.attn.c_proj.weight",
                 3 * shape.hidden + 7);

    shape = model_shape("llama");
    assert_value("llama", TENSOR_QKV,
                 (shape.types[0].attention.heads + shape.types[0].attention.kv_heads) *
                         shape.types[0].attention.head_size +
                     1,
                 3, "model.layers.1.self_attn.v_proj.weight", shape.hidden + 3);
    assert_value("llama", TENSOR_UP, shape.types[0].mlp.width, 3,
                 "model.layers.1.mlp.up_proj.weight", 3);
}

static bool is_zero(const float *values, int64_t from, int64_t to) {
    while (from < to && values[from] == 0)
        from++;
    return from == to;
}

Test(reader, padding_and_a_missing_scalar_head_read_as_zeros) {
    struct error error;
    struct model_shape shape = model_shape("llama-reward");
    struct layout layout = layout_of_base(&shape, DTYPE_FP32);
    struct tensor tokens = layout.embedding.tensors[TENSOR_TOKENS],
                  head = layout.head.tensors[TENSOR_OUTPUT];
    for (int has_head = 0; has_head < 2; has_head++) {
        struct weights_reader *reader =
            weights_open(model_folder(has_head ? "llama-reward" : "llama"), &shape, &error);
        assert_ok(reader);
        cr_assert_eq(weights_have_scalar_head(reader), has_head);
        float *first = read_unit(reader, &layout, 0);
        float *last = read_unit(reader, &layout, layout.units - 1);
        cr_assert(is_zero(first, shape.vocabulary * tokens.columns, tokens.rows * tokens.columns));
        cr_assert_eq(is_zero(last + head.element, 0, head.columns), !has_head);
        cr_assert(is_zero(last + head.element, head.columns, head.rows * head.columns));
        cr_assert(is_zero(last, layout.head.tensors[TENSOR_FINAL_NORM].element + shape.hidden,
                          layout.head.elements));
        free(first);
        free(last);
        weights_close(reader);
    }
}

Test(reader, weights_that_do_not_fit_the_configuration_are_refused) {
    static const char *const cases[][3] = {
        {"llama", "{'num_hidden_layers': 3}", "lack layers.2."},
        {"llama", "{'num_hidden_layers': 1}", "hold layers.1."},
        {"llama", "{'vocab_size': 100}",
         "embed_tokens.weight has the shape [271, 32], and the configuration calls for [100, 32]"},
        {"qwen2", "{'model_type': 'llama'}", "_proj.bias, for which config.json has no place"},
        {"opt", "{'tie_word_embeddings': false}", "lack lm_head.weight"},
        {"llama-reward", "{}", "lack lm_head.weight"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        struct model_shape shape;
        copy_with_changes(model_folder(cases[i][0]), "config.json", cases[i][1]);
        assert_ok(shape_read(scratch_path(""), HEAD_LOGITS, &shape, &error));
        assert_refused(weights_open(model_folder(cases[i][0]), &shape, &error), cases[i][2]);
    }
}

static const struct {
    const char *folder, *file, *model;
} single_files[] = {
    {"zip", "pytorch_model.bin", "opt-350m"},
    {"legacy", "pytorch_model.bin", "gpt2"},
    {"merged-bloom", "model.safetensors", "bloom"},
};

Test(reader, a_cut_off_file_is_named_as_such) {
    static const int64_t lengths[] = {0, 5, 300, 30000, -1};
    for (size_t i = 0; i < COUNT_OF(single_files); i++) {
        struct model_shape shape = model_shape(single_files[i].model);
        for (size_t j = 0; j < COUNT_OF(lengths); j++) {
            struct error error;
            copy_file(weights_folder(single_files[i].folder), single_files[i].file, lengths[j]);
            assert_refused(weights_open(scratch_path(""), &shape, &error), "cut off");
            cr_assert(strstr(error.message, single_files[i].file));
        }
    }
}

Test(reader, a_file_that_shrinks_after_opening_is_an_error) {
    struct error error;
    struct model_shape shape = model_shape("llama");
    copy_file(model_folder("llama"), "model.safetensors", MIB);
    struct weights_reader *reader = weights_open(scratch_path(""), &shape, &error);
    assert_ok(reader);
    copy_file(model_folder("llama"), "model.safetensors", 100);
    struct layout layout = layout_of_base(&shape, DTYPE_FP32);
    float *unit = NEW(float, layout.embedding.elements);
    assert_refused(weights_read_unit(reader, &layout, 0, unit, &error), "cut off");
    free(unit);
    weights_close(reader);
}

Test(reader, folders_without_weights) {
    struct error error;
    struct model_shape shape = model_shape("llama");
    const char *folder = scratch_path("");
    assert_refused(weights_open(folder, &shape, &error), "has no model.safetensors");
    scratch_file("pytorch_model.bin", "<!DOCTYPE html><title>Not Found</title>");
    assert_refused(weights_open(folder, &shape, &error), "not a PyTorch checkpoint");
    copy_file(weights_folder("safetensors-shards"), "model.safetensors.index.json", MIB);
    assert_refused(weights_open(folder, &shape, &error), ".safetensors: No such file");
    scratch_file("model.safetensors.index.json", "{\"weight_map\": {\"a\": \"../b\"}}");
    assert_refused(weights_open(folder, &shape, &error), "in the same folder");
    scratch_file("model.safetensors", "version https://git-lfs.github.com/spec/v1\nsize 9\n");
    assert_refused(weights_open(folder, &shape, &error), "Git LFS pointer");
    scratch_file("model.safetensors", "<!DOCTYPE html><title>Not Found</title>");
    assert_refused(weights_open(folder, &shape, &error), "not a safetensors file");
    scratch_file("model.safetensors", "\1\1\1\1\1\1\1\1{}");
    assert_refused(weights_open(folder, &shape, &error), "larger than the limit");
}

Test(reader, faulty_safetensors_entries) {
    static const char *const cases[][2] = {
        {"\"I8\", \"shape\": [2], \"data_offsets\": [0, 2]", "has the type I8"},
        {"\"F32\", \"shape\": [2], \"data_offsets\": [0, 2]", "is damaged"},
        {"\"F32\", \"shape\": [-1], \"data_offsets\": [4, 0]", "is damaged"},
        {"\"F32\", \"shape\": [4294967296, 4294967296], \"data_offsets\": [0, 0]", "is damaged"},
        {"\"F32\", \"shape\": [", "not valid JSON"},
    };
    struct model_shape shape = model_shape("gpt2");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        struct buffer file = {0};
        buffer_append(&file, &(uint64_t){200}, 8);
        buffer_printf(&file, "%-208s", formatted("{\"wte.weight\": {\"dtype\": %s}}", cases[i][0]));
        assert_ok(file_write(scratch_path("model.safetensors"), file.data, file.bytes, &error));
        assert_refused(weights_open(scratch_path(""), &shape, &error), cases[i][1]);
        buffer_free(&file);
    }
}

Test(reader, a_file_with_a_damaged_header_is_refused_or_reads_whole) {
    for (size_t i = 0; i < COUNT_OF(single_files); i++) {
        struct model_shape shape = model_shape(single_files[i].model);
        struct layout layout = layout_of_base(&shape, DTYPE_BF16);
        copy_file(weights_folder(single_files[i].folder), single_files[i].file, MIB);
        int file = open(scratch_path(single_files[i].file), O_RDWR);
        int refused = 0;
        for (uint64_t trial = 0; trial < 300; trial++) {
            struct error error;
            off_t at = (off_t)(random_bits(1, trial) % 3000);
            char old, damaged = (char)random_bits(2, trial);
            cr_assert(pread(file, &old, 1, at) == 1 && pwrite(file, &damaged, 1, at) == 1);
            struct weights_reader *reader = weights_open(scratch_path(""), &shape, &error);
            for (int32_t unit = 0; reader && unit < layout.units; unit++)
                free(read_unit(reader, &layout, unit));
            refused += !reader;
            weights_close(reader);
            cr_assert_eq(pwrite(file, &old, 1, at), 1);
        }
        cr_assert_gt(refused, 100);
        close(file);
    }
}
