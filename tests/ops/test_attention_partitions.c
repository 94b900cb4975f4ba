// Long contexts, which a GPU decodes a partition at a time, and once for the rows that share one.
// Every row must have the bits that it gets when its sequence is packed alone.
#include "common/base/random.h"
#include "tests/ops/attention.h"

enum { PARTITION = 512 }; // keys, on a GPU

// The fork has the trunk's first tokens, in the same pages. The stranger shares nothing.
enum sequence { TRUNK, FORK, STRANGER, SEQUENCES, IDLE = SEQUENCES };

struct family_case {
    struct attention_shape shape;
    int length, shared_pages;
    int table_stride; // 0 for the least that holds `length`
    int most_rows;
    bool on_cpu;
};

// The sequences, one after another in each array.
struct family {
    struct family_case c;
    struct attention paged; // its cache holds them all
    int pages;              // of one
    void *qkv, *y;          // as they came, and as packed attention leaves it
    uint64_t draws;
};

static int draw(struct family *f, int limit) {
    return (int)(random_bits(7, f->draws++) % (uint64_t)limit);
}

static void *copy_of(struct rig *rig, const void *from, int64_t count) {
    void *to = rig_garbage(rig, rig->dtype, count);
    rig->backend->copy(rig->backend, LANE_COMPUTE, to, from, count * dtype_bytes(rig->dtype));
    return to;
}

static void *gathered(struct rig *rig, const void *from, int64_t width, const int32_t *index,
                      int rows) {
    struct gather_rows op = {rows, (int32_t)width, from, rig_upload(rig, index, rows * 4L),
                             .to = rig_garbage(rig, rig->dtype, rows * width)};
    rig->backend->gather_rows(rig->backend, &op);
    return op.to;
}

static const int32_t *page_table(struct rig *rig, const struct family *f,
                                 const enum sequence *sequences, int rows) {
    int64_t stride = f->paged.cache.table_stride;
    int32_t *table = NEW(int32_t, rows * stride);
    for (int row = 0; row < rows; row++)
        for (int page = 0; page < f->pages && sequences[row] != IDLE; page++) {
            int owner = sequences[row] == FORK && page < f->c.shared_pages ? TRUNK : sequences[row];
            table[row * stride + page] = (f->pages - page) * SEQUENCES - owner;
        }
    const int32_t *uploaded = rig_upload(rig, table, rows * stride * 4);
    free(table);
    return uploaded;
}

static struct family make_family(struct rig *rig, struct family_case c) {
    struct backend *b = rig->backend;
    struct attention packed = attention_model(rig, c.shape, c.length);
    struct family f = {c, packed, .pages = (int)divide_up(c.length, PAGE_TOKENS)};
    struct segment segments[SEQUENCES + 1] = {0};
    for (int i = 0; i < SEQUENCES; i++)
        segments[i] = (struct segment){.length = c.length, .source = i};

    int64_t width = qkv_width(&packed), count = (int64_t)SEQUENCES * c.length * width;
    f.qkv = rig_random(rig, rig->dtype, count, 1);
    b->copy(b, LANE_COMPUTE, skip_elements(f.qkv, rig->dtype, FORK * (c.length * width)), f.qkv,
            width * c.shared_pages * PAGE_TOKENS * dtype_bytes(rig->dtype));

    f.paged.cache = attention_cache(rig, &packed, SEQUENCES, c.length);
    f.paged.cache.table_stride = c.table_stride ? c.table_stride : f.pages;
    f.paged.cache.table = page_table(rig, &f, (enum sequence[]){TRUNK, FORK, STRANGER}, SEQUENCES);
    struct attention prefill = f.paged;
    attention_set_rows(rig, &prefill, segments);
    prefill.qkv = copy_of(rig, f.qkv, count);
    b->attention(b, &prefill);

    attention_set_rows(rig, &packed, segments);
    packed.qkv = copy_of(rig, f.qkv, count);
    b->attention(b, &packed);
    f.y = packed.y;
    expect_same(rig, "the prefill", prefill.y, f.y,
                packed.rows * y_width(&packed) * dtype_bytes(rig->dtype));
    return f;
}

static void check_batch(struct rig *rig, const struct family *f, const enum sequence *sequences,
                        const int32_t *positions, int rows, const char *what) {
    int32_t *index = NEW(int32_t, rows);
    for (int row = 0; row < rows; row++)
        index[row] = positions[row] < 0 ? -1 : (int)sequences[row] * f->c.length + positions[row];
    struct attention op = f->paged;
    op.rows = rows;
    op.positions = rig_upload(rig, positions, rows * 4L);
    op.cache.table = page_table(rig, f, sequences, rows);
    op.qkv = gathered(rig, f->qkv, qkv_width(&op), index, rows);
    op.y = rig_garbage(rig, rig->dtype, rows * y_width(&op));
    rig->backend->attention_decode(rig->backend, &op);
    expect_same(rig, what, op.y, gathered(rig, f->y, y_width(&op), index, rows),
                rows * y_width(&op) * dtype_bytes(rig->dtype));
    free(index);
}

// At each edge: the last two keys of a partition, and the first two of the next.
static void check_edges(struct rig *rig, const struct family *f) {
    static const enum sequence group[] = {TRUNK, TRUNK, TRUNK, TRUNK, FORK, FORK, FORK, FORK};
    for (int edge = PARTITION; edge + 1 < f->c.length; edge += PARTITION) {
        int32_t positions[COUNT_OF(group)];
        for (size_t row = 0; row < COUNT_OF(group); row++)
            positions[row] = edge - 2 + (int)row % 4;
        check_batch(rig, f, group, positions, COUNT_OF(group), "a group at an edge");
        check_batch(rig, f, group, positions + 1, 1, "a row alone before an edge");
        check_batch(rig, f, group, positions + 2, 1, "a row alone after an edge");
    }
}

// Runs of rows of one sequence, near its end or anywhere, with idle rows among them.
static void check_mixture(struct rig *rig, struct family *f, int rows, int mean_run) {
    enum sequence *sequences = NEW(enum sequence, rows), current = TRUNK;
    int32_t *positions = NEW(int32_t, rows);
    for (int row = 0; row < rows; row++) {
        if (row > 0 && draw(f, mean_run) == 0)
            current = draw(f, SEQUENCES + 1);
        int from_end = draw(f, draw(f, mean_run) ? PAGE_TOKENS : f->c.length);
        sequences[row] = current;
        positions[row] = current == IDLE ? -1 : f->c.length - 1 - from_end;
    }
    check_batch(rig, f, sequences, positions, rows, "a mixed batch");
    free(sequences);
    free(positions);
}

static void check_families(struct rig *rig) {
    static const struct family_case cases[] = {
        {{2, 1, 8, 0, ROTARY}, 520, 8, 0, 9, true},
        {{6, 1, 128, 0, ROTARY}, 33400, 470, 0, 300, false},
        {{2, 2, 64, 0, ALIBI}, 33400, 513, 0, 40, false},
        {{16, 4, 128, 0, ROTARY | HEAD_NORM}, 2100, 17, 0, 300, false},
        {{20, 1, 72, 0, ALIBI | HEAD_NORM}, 1600, 16, 0, 300, false},
        {{3, 3, 96, 0, ALIBI}, 1600, 15, 0, 300, false},
        {{16, 4, 256, 0, QWEN3_5}, 1600, 17, 0, 300, false},
        {{4, 2, 128, 0, ROTARY | HEAD_NORM | ACROSS_HEADS | QUERY_GROWTH}, 1100, 9, 0, 300, false},
        // Windows that start within a partition, and that the shorter rows have yet to fill.
        {{4, 2, 128, 1300, ROTARY}, 2700, 20, 0, 300, false},
        {{7, 1, 64, 700, ROTARY}, 2700, 20, 0, 300, false},
        {{2, 1, 256, 1024, ROTARY | OWN_SCALE}, 2200, 20, 0, 300, false},
        {{4, 1, 80, 1, 0}, 1100, 9, 0, 40, false},
        // Two partitions, which a large batch does not split.
        {{8, 4, 128, 0, ROTARY}, 1024, 9, 0, 300, false},
        {{4, 4, 64, 333, ALIBI}, 1024, 9, 0, 300, false},
        // More rows than one work list has.
        {{12, 2, 128, 0, ROTARY}, 1600, 9, 0, 800, false},
        // Page tables so long that the workspace has room for a few rows, and for none.
        {{32, 4, 128, 0, ROTARY}, 1100, 16, 1600, 70, false},
        {{32, 4, 128, 0, ROTARY}, 2200, 16, 40000, 9, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct family_case c = cases[i];
        if (!c.on_cpu && rig->backend->kind == DEVICE_CPU)
            continue;
        rig_label(rig, "%d/%d heads of %d, window %d, %d tokens", c.shape.heads, c.shape.kv_heads,
                  c.shape.head_size, c.shape.window, c.length);
        struct family f = make_family(rig, c);
        check_edges(rig, &f);
        for (int rows = c.most_rows; rows > 1; rows /= 3) {
            check_mixture(rig, &f, rows, 3);
            check_mixture(rig, &f, rows, 40);
        }
        rig_clear(rig);
    }
}

static void check_head_sizes(struct rig *rig) {
    for (int size = 8; size <= MAX_HEAD_SIZE; size += 8) {
        rig_label(rig, "heads of %d", size);
        struct attention_shape shape = {5, 1, size, 0, ROTARY | HEAD_NORM};
        struct family f = make_family(rig, (struct family_case){shape, 1100, .shared_pages = 9});
        check_edges(rig, &f);
        check_mixture(rig, &f, 30, 8);
        rig_clear(rig);
    }
}

ON_EACH_DEVICE(attention_partitions) {
    check_each(kind, check_families);
}

Test(cuda, attention_partitions_of_every_head_size) {
    require_device(DEVICE_CUDA);
    check_each(DEVICE_CUDA, check_head_sizes);
}
