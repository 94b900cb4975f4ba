// Attention where the GPU changes course: batches that fill it, and segments with no rows.
#include "tests/ops/attention.h"

enum { SEQUENCES = 40, LONGEST = 2200 };

// Decodes the last token of many sequences at once, after a prefill of the rest.
static void check_crowd(struct rig *rig, struct attention_shape shape) {
    struct backend *b = rig->backend;
    rig_label(rig, "a crowd with %d/%d heads of %d", shape.heads, shape.kv_heads, shape.head_size);
    struct segment whole[SEQUENCES + 1] = {0}, prompts[SEQUENCES + 1] = {0};
    int32_t positions[SEQUENCES], last_rows[SEQUENCES];
    for (int i = 0; i < SEQUENCES; i++) {
        positions[i] = i == 0 ? LONGEST - 1 : 1 + i * 43 % 260;
        whole[i] = (struct segment){.length = positions[i] + 1};
        prompts[i] = (struct segment){.length = positions[i], .source = i};
    }
    struct attention packed = attention_model(rig, shape, LONGEST), prefill = packed;
    attention_set_rows(rig, &packed, whole);
    packed.qkv = rig_random(rig, rig->dtype, packed.rows * qkv_width(&packed), 1);

    // Each sequence has only the pages that it reaches.
    int stride = (int)divide_up(LONGEST, PAGE_TOKENS), pages = 0;
    int32_t *table = NEW(int32_t, (int64_t)SEQUENCES * stride);
    for (int i = 0; i < SEQUENCES; i++)
        for (int page = 0; page <= positions[i] / PAGE_TOKENS; page++)
            table[i * stride + page] = ++pages;
    prefill.cache = attention_cache(rig, &prefill, 1, pages * PAGE_TOKENS);
    prefill.cache.table = rig_upload(rig, table, 4L * SEQUENCES * stride);
    prefill.cache.table_stride = stride;
    free(table);

    struct attention decode = prefill;
    attention_set_rows(rig, &prefill, prompts);
    int32_t width = (int32_t)qkv_width(&packed);
    prefill.qkv = rig_garbage(rig, rig->dtype, prefill.rows * width);
    for (int i = 0; i < SEQUENCES; i++) {
        last_rows[i] = whole[i].start + positions[i];
        b->copy(b, LANE_COMPUTE,
                skip_elements(prefill.qkv, rig->dtype, (int64_t)prompts[i].start * width),
                skip_elements(packed.qkv, rig->dtype, (int64_t)whole[i].start * width),
                (int64_t)positions[i] * width * dtype_bytes(rig->dtype));
    }
    const int32_t *index = rig_upload(rig, last_rows, sizeof last_rows);
    int64_t outputs = SEQUENCES * y_width(&packed);
    decode.rows = SEQUENCES;
    decode.positions = rig_upload(rig, positions, sizeof positions);
    decode.qkv = rig_garbage(rig, rig->dtype, decode.rows * width);
    decode.y = rig_garbage(rig, rig->dtype, outputs);
    b->gather_rows(b,
                   &(struct gather_rows){SEQUENCES, width, packed.qkv, index, decode.qkv, false});

    b->attention(b, &packed);
    b->attention(b, &prefill);
    b->attention_decode(b, &decode);
    void *expected = rig_garbage(rig, rig->dtype, outputs);
    b->gather_rows(b, &(struct gather_rows){SEQUENCES, (int32_t)y_width(&packed), packed.y, index,
                                            expected, false});
    expect_same(rig, "y", decode.y, expected, outputs * dtype_bytes(rig->dtype));
    rig_clear(rig);
}

static void check_crowds(struct rig *rig) {
    static const struct attention_shape shapes[] = {
        {8, 8, 64, 0, 0},        {16, 8, 128, 0, ROTARY | HEAD_NORM},
        {8, 8, 72, 100, ALIBI},  {44, 4, 8, 200, ROTARY},
        {8, 4, 256, 0, QWEN3_5},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        check_crowd(rig, shapes[i]);
}

Test(cuda, attention_crowds) {
    require_device(DEVICE_CUDA);
    check_each(DEVICE_CUDA, check_crowds);
}

// The first segment has `first` rows, and the second shares 128 of them.
static void check_empty_segments_with(struct rig *rig, struct attention_shape shape, int first) {
    struct backend *b = rig->backend;
    rig_label(rig, "segments with no rows, and heads of %d", shape.head_size);
    int third = first + 70;
    struct segment full[] = {{.length = first}, {.length = 70, .past = 128}, {.length = 64}, {0}};
    struct segment padded[] = {
        {0, 0, 0, 0},         {0, first, 0, 0},      {first, 0, 64, 0},         {first, 70, 128, 0},
        {third, 0, 0, third}, {third, 64, 0, third}, {third + 64, 0, 64, third}};
    struct attention op = attention_model(rig, shape, third);
    attention_set_rows(rig, &op, full);
    int64_t qkv = op.rows * qkv_width(&op), y = op.rows * y_width(&op), heads = op.rows * op.heads;
    op.qkv = rig_random(rig, rig->dtype, qkv, 1);
    void *dy = rig_random(rig, rig->dtype, y, 1);

    struct attention_backward runs[2];
    for (int i = 0; i < 2; i++) {
        op.y = rig_garbage(rig, rig->dtype, y);
        op.log_sums = rig_garbage(rig, DTYPE_FP32, heads);
        runs[i] = (struct attention_backward){.forward = op,
                                              .dy = dy,
                                              .d_qkv = rig_garbage(rig, rig->dtype, qkv),
                                              .scratch = attention_scratch(rig, &op)};
        b->attention(b, &op);
        b->attention_backward(b, &runs[i]);
        op.segments = rig_upload(rig, padded, sizeof padded);
        op.host_segments = padded;
        op.segment_count = COUNT_OF(padded);
    }
    expect_same(rig, "y", runs[1].forward.y, runs[0].forward.y, y * dtype_bytes(rig->dtype));
    expect_same(rig, "d_qkv", runs[1].d_qkv, runs[0].d_qkv, qkv * dtype_bytes(rig->dtype));
    rig_clear(rig);
}

static void check_empty_segments(struct rig *rig) {
    check_empty_segments_with(rig, (struct attention_shape){4, 1, 32, 0, 0}, 130);
    if (rig->backend->kind == DEVICE_CUDA) {
        check_empty_segments_with(rig, (struct attention_shape){4, 1, 256, 0, 0}, 130);
        // Long enough for Hopper's fused backward pass.
        check_empty_segments_with(rig, (struct attention_shape){4, 1, 128, 0, 0}, 3500);
    }
}

ON_EACH_DEVICE(attention_empty_segments) {
    check_each(kind, check_empty_segments);
}
