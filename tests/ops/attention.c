// Sets up the arguments of attention.
#include "tests/ops/attention.h"

#include <math.h>

struct attention attention_model(struct rig *rig, struct attention_shape shape, int longest) {
    int unrotated = (shape.options & LESS_A_QUARTER ? shape.head_size / 4 : 0) +
                    (shape.options & LESS_A_HALF ? shape.head_size / 2 : 0);
    struct attention op = {.heads = shape.heads,
                           .kv_heads = shape.kv_heads,
                           .head_size = shape.head_size,
                           .window = shape.window,
                           .scale =
                               shape.options & OWN_SCALE ? 0.6F / sqrtf((float)shape.head_size) : 0,
                           .gated = shape.options & GATED,
                           .norm_across_heads = shape.options & ACROSS_HEADS,
                           .norm_offset = shape.options & NORM_OFFSET ? 1 : 0,
                           .epsilon = 1e-3F,
                           .rotary_size = shape.head_size - unrotated,
                           .query_growth = shape.options & QUERY_GROWTH ? 0.1F : 0,
                           .query_growth_period = 50};
    if (shape.options & ALIBI) {
        float *slopes = NEW(float, op.heads);
        for (int head = 0; head < op.heads; head++)
            slopes[head] = exp2f(-8.0F * (float)(head + 1) / (float)op.heads);
        op.slopes = rig_upload(rig, slopes, op.heads * 4L);
        free(slopes);
    }
    if (shape.options & ROTARY) {
        int half = op.rotary_size / 2;
        float *turns = NEW(float, 2L * longest * half);
        for (int64_t i = 0; i < half; i++) {
            float frequency = powf(1e4F, -(float)i / (float)half);
            for (int64_t position = 0; position < longest; position++) {
                turns[2 * (position * half + i)] = cosf((float)position * frequency);
                turns[2 * (position * half + i) + 1] = sinf((float)position * frequency);
            }
        }
        op.rotations = rig_upload(rig, turns, 8L * longest * half);
        free(turns);
    }
    if (shape.options & HEAD_NORM) {
        float spread = shape.options & NORM_OFFSET ? 0.3F : 1;
        op.q_norm = rig_random(rig, rig->dtype, norm_width(&op, op.heads), spread);
        op.k_norm = rig_random(rig, rig->dtype, norm_width(&op, op.kv_heads), spread);
    }
    return op;
}

void attention_set_rows(struct rig *rig, struct attention *op, struct segment *segments) {
    ARRAY(int32_t) positions = {0};
    int32_t root = 0, count = 0;
    for (; segments[count].length; count++) {
        struct segment *segment = &segments[count];
        segment->start = (int32_t)positions.count;
        root = segment->past ? root : segment->start;
        segment->source = op->cache.data ? segment->source : root;
        for (int i = 0; i < segment->length; i++)
            ARRAY_PUSH(&positions, segment->past + i);
    }
    op->rows = (int64_t)positions.count;
    op->positions = rig_upload(rig, positions.items, op->rows * 4);
    op->segments = rig_upload(rig, segments, count * (int64_t)sizeof *segments);
    op->host_segments = segments;
    op->segment_count = count;
    op->y = rig_garbage(rig, rig->dtype, op->rows * y_width(op));
    ARRAY_FREE(&positions);
}

struct kv_pages attention_cache(struct rig *rig, const struct attention *op, int sequences,
                                int longest) {
    // The stride leaves room for other layers, and page 0 belongs to no sequence.
    struct kv_pages cache = {.page_stride = 2L * op->kv_heads * PAGE_TOKENS * op->head_size + 1024,
                             .table_stride = (int32_t)divide_up(longest, PAGE_TOKENS)};
    int pages = sequences * cache.table_stride;
    int32_t *table = NEW(int32_t, pages);
    for (int i = 0; i < pages; i++)
        table[i] = pages - (i % cache.table_stride * sequences + i / cache.table_stride);
    cache.page_count = pages + 1;
    cache.table = rig_upload(rig, table, pages * 4L);
    cache.data = rig_garbage(rig, rig->dtype, cache.page_count * cache.page_stride);
    free(table);
    return cache;
}

float *attention_scratch(struct rig *rig, const struct attention *op) {
    return rig_garbage(rig, DTYPE_FP32,
                       op->rows * attention_scratch_floats(op->heads, op->kv_heads, op->head_size));
}
