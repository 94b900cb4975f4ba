// A checkpoint of format 1 is a model's units as they lie in memory. So where each tensor lies, and
// how it is arranged there, is fixed for good by tests/fixtures/checkpoints/format-1.txt.
#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "common/weights/slices.h"
#include "tests/weights/units.h"

static void describe(struct buffer *text, const char *title, const struct model_shape *shape,
                     const struct lora *lora, int32_t first_unit) {
    struct layout layout = layout_of(shape, lora, DTYPE_FP32);
    buffer_printf(text, "%s\n", title);
    for (int32_t unit = first_unit; unit < layout.units; unit++) {
        if (unit > 1 && unit < layout.units - 1)
            continue;
        struct slices slices = slices_of_unit(shape, lora, unit);
        buffer_printf(text, "  unit %d: %" PRId64 "\n", unit, layout_unit(&layout, unit)->elements);
        for (const struct slice *slice = slices.items; slice < slices.items + slices.count; slice++)
            buffer_printf(text, "    %s: at %" PRId64 ", %d rows %d apart\n", slice->name,
                          slice_offset(slice, layout_unit(&layout, unit)) / 4, slice->rows,
                          slice->stride);
        ARRAY_FREE(&slices);
    }
}

// Offsets do not show a transposition, or the order of the heads.
static void describe_values(struct buffer *text, struct weights_reader *reader,
                            struct layout layout) {
    uint64_t digest = 0;
    cr_assert(reader);
    for (int32_t unit = 0; unit < layout.units; unit++) {
        float *values = read_unit(reader, &layout, unit);
        digest = XXH3_64bits_withSeed(values, 4 * layout_unit(&layout, unit)->elements, digest);
        free(values);
    }
    weights_close(reader);
    buffer_printf(text, "  values: %016" PRIx64 "\n", digest);
}

static void describe_model(struct buffer *text, const char *name) {
    struct error error;
    struct model_shape shape = model_shape(name);
    describe(text, name, &shape, NULL, 0);
    describe_values(text, weights_open(model_folder(name), &shape, &error),
                    layout_of_base(&shape, DTYPE_FP32));

    struct lora lora;
    shape.head = HEAD_SCALAR;
    assert_ok(lora_resolve(&shape, 3, 3, NULL, 0, &lora, &error));
    describe(text, "with a scalar head", &shape, NULL, shape.layers + 1);
    describe(text, "with a scalar head and LoRA of rank 3", &shape, &lora, 0);
}

static void describe_adapter(struct buffer *text, const char *name) {
    struct error error;
    struct model_shape shape = model_shape(name);
    struct lora lora;
    struct weights_reader *reader =
        weights_open_adapter(weights_folder(formatted("adapter-%s", name)), &shape, &lora, &error);
    assert_ok(reader);
    buffer_printf(text, "adapter-%s\n", name);
    describe_values(text, reader, layout_of_adapters(&shape, &lora, DTYPE_FP32));
}

// Takes over `text`.
static void expect_stored(const char *stored, struct buffer *text) {
    bool found = strstr(stored, text->data) != NULL;
    if (!found)
        fputs(text->data, stdout);
    cr_expect(found, "format-1.txt lacks the lines above");
    buffer_free(text);
}

// A new architecture adds its lines, anywhere. A change to any other line needs a new format, and a
// reader for this one.
Test(format, every_tensor_lies_where_stored_checkpoints_have_it) {
    static const char *const adapted[] = {"bloom", "gpt2", "llama-reward"};
    struct error error;
    struct buffer stored = {0}, text = {0};
    assert_ok(file_read(source_path("tests/fixtures/checkpoints/format-1.txt"), 1 << 20, &stored,
                        &error));
    for (size_t i = 0; i < COUNT_OF(adapted); i++)
        describe_adapter(&text, adapted[i]);
    describe_model(&text, "opt-350m");
    expect_stored(stored.data, &text);
    for (size_t i = 0; architectures[i]; i++) {
        describe_model(&text, architectures[i]->model_type);
        expect_stored(stored.data, &text);
    }
    buffer_free(&stored);
}
