// What only a GPU has: graphs, and room for arrays with more elements than 32 bits can count.
#include "tests/ops/attention.h"

// Long enough that attention starts on old keys while the operations before it still run.
enum { PAGES = 6, STEPS = PAGES * PAGE_TOKENS - 10 };
enum { DECODE_ROWS = 4, HIDDEN = 256, VOCABULARY = 1000 };

// A model of one layer, and its state in decoding.
struct decoder {
    struct gather_rows embed;
    struct norm norm;
    struct linear qkv, head;
    struct attention attention;
    struct sample_tokens sample;
};

// Each call makes the same one.
static struct decoder make_decoder(struct rig *rig) {
    enum dtype dtype = rig->dtype;
    struct decoder d = {0};
    rig->arrays_drawn = 0;
    int32_t *tokens = rig_upload(rig, (int32_t[DECODE_ROWS]){5, 6, 7, 8}, DECODE_ROWS * 4L);
    int32_t *positions = rig_upload(rig, (int32_t[DECODE_ROWS]){0, 0, -1, 0}, DECODE_ROWS * 4L);
    void *table = rig_random(rig, dtype, (int64_t)VOCABULARY * HIDDEN, 0.2F);
    void *x = rig_garbage(rig, dtype, (int64_t)DECODE_ROWS * HIDDEN);
    float *logits = rig_garbage(rig, DTYPE_FP32, (int64_t)DECODE_ROWS * VOCABULARY);

    d.attention = attention_model(rig, (struct attention_shape){4, 2, 64, 0, ROTARY}, STEPS);
    int32_t width = (int32_t)qkv_width(&d.attention);
    d.attention.rows = DECODE_ROWS;
    d.attention.positions = positions;
    d.attention.cache = attention_cache(rig, &d.attention, DECODE_ROWS, STEPS);
    d.attention.qkv = rig_garbage(rig, dtype, (int64_t)DECODE_ROWS * width);
    d.attention.y = x;
    d.embed = (struct gather_rows){DECODE_ROWS, HIDDEN, table, tokens, x, false};
    d.norm = (struct norm){NORM_RMS, DECODE_ROWS, HIDDEN,
                           1e-5F,    x,           .weight = rig_random(rig, dtype, HIDDEN, 1),
                           .y = x};
    d.qkv = (struct linear){DECODE_ROWS,
                            HIDDEN,
                            width,
                            x,
                            rig_random(rig, dtype, (int64_t)width * HIDDEN, 0.1F),
                            .scale = 1,
                            .y = d.attention.qkv,
                            .y_stride = width};
    d.head = (struct linear){DECODE_ROWS, HIDDEN,     VOCABULARY,  x,
                             table,       .scale = 1, .y = logits, .y_stride = VOCABULARY,
                             .wide = true};
    d.sample = (struct sample_tokens){{DECODE_ROWS, VOCABULARY, VOCABULARY, .logits = logits},
                                      .any_top_k = true,
                                      .any_top_p = true,
                                      .positions = positions,
                                      .tokens = tokens};
    struct sampling sampling[DECODE_ROWS];
    for (int row = 0; row < DECODE_ROWS; row++)
        sampling[row] = (struct sampling){row + 1, 1, .top_k = 100, .top_p = 0.95F};
    d.sample.distribution.sampling = rig_upload(rig, sampling, sizeof sampling);
    d.sample.draws = rig_garbage(rig, DTYPE_FP32, 2L * DECODE_ROWS * DRAW_RING);
    return d;
}

static void decode(struct backend *b, const struct decoder *d) {
    b->gather_rows(b, &d->embed);
    b->norm(b, &d->norm);
    b->linear(b, &d->qkv);
    b->attention_decode(b, &d->attention);
    b->linear(b, &d->head);
    b->sample_tokens(b, &d->sample);
}

static void check_graph(struct rig *rig) {
    struct backend *b = rig->backend;
    struct error error;
    rig_label(rig, "decoding by a graph");
    struct decoder direct = make_decoder(rig), recorded = make_decoder(rig);
    for (int step = 0; step < STEPS; step++)
        decode(b, &direct);
    b->graph_begin(b);
    decode(b, &recorded);
    struct graph *graph = b->graph_end(b, &error);
    assert_ok(graph);
    for (int step = 0; step < STEPS; step++)
        b->graph_replay(b, graph);
    expect_same(rig, "the draws", recorded.sample.draws, direct.sample.draws,
                sizeof(struct draw) * DECODE_ROWS * DRAW_RING);
    expect_same(rig, "the positions", recorded.sample.positions,
                rig_upload(rig, (int32_t[]){STEPS, STEPS, -1, STEPS}, DECODE_ROWS * 4L),
                DECODE_ROWS * 4L);
    b->graph_free(b, graph);
}

Test(cuda, graphs) {
    require_device(DEVICE_CUDA);
    check_each(DEVICE_CUDA, check_graph);
}

// The arrays of a vocabulary's head, forward and backward.
enum { WIDTH = 64, STRIDE = 50304, MANY_ROWS = 85400, FEW_ROWS = 8 };

struct head {
    int64_t rows;
    void *x, *dx, *d_logits;
    float *logits;
    struct token_score *scores;
};

static void run_head(struct rig *rig, struct head h, const void *weight, const int32_t *tokens,
                     const struct token_slope *slopes) {
    struct backend *b = rig->backend;
    b->linear(b, &(struct linear){h.rows, WIDTH, STRIDE, h.x, weight, .scale = 1, .y = h.logits,
                                  .y_stride = STRIDE, .wide = true});
    struct score_tokens score = {{h.rows, 50257, STRIDE, h.logits, 1, NULL}, tokens, h.scores};
    b->score_tokens(b, &score);
    b->score_tokens_backward(b, &(struct score_tokens_backward){score, slopes, h.d_logits});
    b->linear_backward(b, &(struct linear_backward){h.rows, WIDTH, STRIDE, NULL, weight, 1,
                                                    h.d_logits, STRIDE, .dx = h.dx});
}

// The rows round element 2^31, round element 2^32, and at the end must be what they are alone.
static void check_large_head(struct rig *rig, float *logits, void *d_logits) {
    enum dtype dtype = rig->dtype;
    void *weight = rig_random(rig, dtype, (int64_t)STRIDE * WIDTH, 0.3F);
    int32_t *tokens = rig_garbage(rig, DTYPE_FP32, MANY_ROWS);
    rig->backend->zero(rig->backend, tokens, MANY_ROWS * 4L);
    struct token_slope *slopes = rig_random(rig, DTYPE_FP32, 2L * MANY_ROWS, 1);
    struct head all = {MANY_ROWS,
                       rig_random(rig, dtype, (int64_t)MANY_ROWS * WIDTH, 1),
                       rig_garbage(rig, dtype, (int64_t)MANY_ROWS * WIDTH),
                       d_logits,
                       logits,
                       rig_garbage(rig, DTYPE_FP32, 3L * MANY_ROWS)};
    run_head(rig, all, weight, tokens, slopes);

    const int64_t firsts[] = {2 * GIB / STRIDE / 4 * 4, 4 * GIB / STRIDE / 4 * 4,
                              MANY_ROWS - FEW_ROWS};
    for (size_t i = 0; i < COUNT_OF(firsts); i++) {
        int64_t first = firsts[i], count = (int64_t)FEW_ROWS * STRIDE, inputs = FEW_ROWS * WIDTH;
        rig_label(rig, "row %lld of a large head", (long long)first);
        struct head few = {FEW_ROWS,
                           skip_elements(all.x, dtype, first * WIDTH),
                           rig_garbage(rig, dtype, inputs),
                           rig_garbage(rig, dtype, count),
                           rig_garbage(rig, DTYPE_FP32, count),
                           rig_garbage(rig, DTYPE_FP32, 3L * FEW_ROWS)};
        run_head(rig, few, weight, tokens, slopes + first);
        expect_same(rig, "logits", logits + first * STRIDE, few.logits, count * 4);
        expect_same(rig, "scores", all.scores + first, few.scores, FEW_ROWS * sizeof *few.scores);
        expect_same(rig, "d_logits", skip_elements(d_logits, dtype, first * STRIDE), few.d_logits,
                    count * 2);
        // A backward product may sum in another order for another count of rows.
        float *a = rig_floats(rig, skip_elements(all.dx, dtype, first * WIDTH), dtype, inputs);
        float *b = rig_floats(rig, few.dx, dtype, inputs);
        double differences = 0, squares = 0;
        for (int64_t k = 0; k < inputs; k++) {
            differences += (a[k] - b[k]) * (a[k] - b[k]);
            squares += b[k] * b[k];
        }
        cr_expect(differences < 1e-4 * squares, "%s: dx differs", rig->label);
        free(a);
        free(b);
    }
}

// Runs a chain of operations on rows of 4,096, in place in `x` but for the fp32 copy in `wide`.
static void run_rows(struct rig *rig, void *x, float *wide, int64_t first, int64_t rows,
                     const void *weight) {
    struct backend *b = rig->backend;
    int64_t count = rows * 4096;
    b->fill_random(b, &(struct fill_random){count, wide, DTYPE_FP32, 9, first * 4096, 1, false});
    b->convert(b, x, rig->dtype, wide, DTYPE_FP32, count);
    b->norm(b, &(struct norm){NORM_LAYER, rows, 4096, 1e-5F, x, .weight = weight, .y = x});
    b->activate(b, &(struct activate){ACTIVATION_GELU, rows, 4096, x, wide});
    b->gather_rows(b, &(struct gather_rows){rows, 4096, wide, NULL, x, true});
}

static void check_large_rows(struct rig *rig, float *wide, void *x) {
    rig_label(rig, "the last rows of a large array");
    int64_t rows = (int64_t)MANY_ROWS * STRIDE / 4096, count = FEW_ROWS * 4096L;
    void *weight = rig_random(rig, rig->dtype, 4096, 1), *few = rig_garbage(rig, rig->dtype, count);
    run_rows(rig, x, wide, 0, rows, weight);
    run_rows(rig, few, rig_garbage(rig, DTYPE_FP32, count), rows - FEW_ROWS, FEW_ROWS, weight);
    expect_same(rig, "x", skip_elements(x, rig->dtype, (rows - FEW_ROWS) * 4096), few, count * 2);
}

// The same tokens are decoded with their page first in the cache, and past element 2^32.
static void check_large_cache(struct rig *rig, void *memory) {
    rig_label(rig, "the last page of a large cache");
    void *results[2];
    for (int far = 0; far < 2; far++) {
        struct decoder d = make_decoder(rig);
        struct kv_pages *cache = &d.attention.cache;
        cache->data = memory;
        cache->page_stride = MIB;
        cache->page_count = 5000;
        int32_t table[DECODE_ROWS * PAGES];
        for (int i = 0; i < DECODE_ROWS * PAGES; i++)
            table[i] = far ? cache->page_count - 1 - i : i;
        cache->table = rig_upload(rig, table, sizeof table);
        for (int step = 0; step < 3; step++)
            decode(rig->backend, &d);
        results[far] = d.sample.draws;
    }
    expect_same(rig, "the draws", results[1], results[0],
                sizeof(struct draw) * DECODE_ROWS * DRAW_RING);
    // An offset that wrapped round would agree with itself, so the page must be where it belongs.
    expect_same(rig, "the page", skip_elements(memory, rig->dtype, 4999 * MIB), memory, 2);
}

static void check_large(struct rig *rig) {
    struct backend *b = rig->backend;
    struct error error;
    if (rig->dtype != DTYPE_BF16) // addresses do not depend on the type
        return;
    int64_t count = (int64_t)MANY_ROWS * STRIDE;
    float *wide = b->allocate(b, count * 4, PLACE_DEVICE, &error);
    void *narrow = wide ? b->allocate(b, count * 2, PLACE_DEVICE, &error) : NULL;
    if (!narrow)
        cr_skip_test("%s", error.message);
    check_large_head(rig, wide, narrow);
    check_large_rows(rig, wide, narrow);
    check_large_cache(rig, wide);
    b->deallocate(b, wide, PLACE_DEVICE);
    b->deallocate(b, narrow, PLACE_DEVICE);
}

Test(cuda, large_offsets) {
    require_device(DEVICE_CUDA);
    check_each(DEVICE_CUDA, check_large);
}
