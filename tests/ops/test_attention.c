// Attention: the values of packed rows, and that every other way to compute a row gives its bits.
#include "tests/ops/attention.h"

enum { MOST_SEGMENTS = 8 };

struct attention_case {
    struct attention_shape shape;
    int segments[MOST_SEGMENTS][2]; // length and past
    bool frozen;                    // the norms' gradients are not wanted
};

static const struct attention_case odd_cases[] = {
    {{2, 2, 16, 0, 0}, {{0}}, false},
    {{1, 1, 8, 0, 0}, {{1}, {2}}, false},
    {{2, 2, 16, 0, 0}, {{63}, {1}, {64}, {65}, {131}}, false},
    {{3, 3, 64, 0, ALIBI}, {{5}, {100}}, false},
    {{6, 2, 24, 0, ROTARY}, {{70}, {9, 64}, {66, 64}, {3}}, false},
    {{2, 1, 80, 17, ROTARY}, {{150}}, false},
    {{2, 2, 96, 1, ALIBI}, {{67}}, false},
    {{2, 1, 128, 0, ROTARY | HEAD_NORM}, {{64}, {30, 64}, {7}}, false},
    {{7, 1, 16, 70, ROTARY | HEAD_NORM}, {{130}, {70, 128}, {1, 64}, {64}, {2, 64}}, false},
    {{4, 2, 40, 64, HEAD_NORM | ALIBI}, {{140}}, true},
};

static const struct attention_case option_cases[] = {
    {{4, 2, 32, 0, ROTARY | OWN_SCALE | LESS_A_QUARTER}, {{70}, {9, 64}}, false},
    {{2, 2, 24, 0, ALIBI | OWN_SCALE | QUERY_GROWTH}, {{110}}, false},
    {{4, 2, 24, 33, ROTARY | HEAD_NORM | ACROSS_HEADS}, {{70}, {9, 64}}, false},
    {{3, 1, 16, 0, HEAD_NORM | ACROSS_HEADS | NORM_OFFSET | GATED}, {{20}}, true},
    {{2, 1, 256, 0, QWEN3_5}, {{66}, {3, 64}}, false},
    {{2, 1, 136, 40, ROTARY | QUERY_GROWTH | GATED}, {{67}}, false},
};

static const struct attention_case real_cases[] = {
    {{12, 12, 64, 0, 0}, {{1024}, {511}, {77}}, false},
    {{32, 32, 80, 0, 0}, {{300}, {129}}, false},
    {{16, 16, 96, 0, ALIBI}, {{600}, {200, 512}}, false},
    {{12, 2, 128, 0, ROTARY}, {{700}, {400, 256}, {333, 256}, {1, 640}, {260}, {90, 256}}, false},
    {{16, 8, 128, 0, ROTARY | HEAD_NORM}, {{520}, {250, 128}}, false},
    {{8, 2, 128, 300, ROTARY}, {{1100}, {500, 1024}}, false},
    {{14, 2, 64, 0, ROTARY}, {{4200}}, false},
};

static const struct attention_case real_option_cases[] = {
    {{16, 4, 256, 0, QWEN3_5}, {{600}, {130, 192}, {65, 512}, {1, 64}, {129}}, false},
    {{2, 1, 256, 512, ROTARY | HEAD_NORM | NORM_OFFSET | OWN_SCALE}, {{1200}, {300, 1088}}, false},
    {{2, 2, 160, 70, ALIBI}, {{700}, {64}, {200, 64}}, false},
    {{8, 8, 128, 0, ROTARY | HEAD_NORM | ACROSS_HEADS}, {{700}, {70, 128}}, false},
    {{6, 2, 128, 0, ROTARY | LESS_A_QUARTER | QUERY_GROWTH | GATED}, {{520}, {70, 128}}, false},
    {{4, 4, 96, 0, ROTARY | OWN_SCALE}, {{520}}, false},
};

// Hopper takes these backward in one kernel. Their prefixes end at both halves of its 128 keys.
static const struct attention_case long_cases[] = {
    {{4, 2, 128, 0, ROTARY}, {{3100}}, false},
    {{3, 1, 128, 0, ROTARY}, {{3300}, {70, 64}, {2900, 192}, {129, 256}, {1}, {64}}, false},
    {{2, 1, 128, 0, QWEN3_5}, {{130}, {3300, 128}}, false},
    {{1, 1, 128, 4096, ALIBI | OWN_SCALE}, {{63}, {3328}}, false},
};

static void label_shape(struct rig *rig, struct attention_shape shape, const char *how) {
    rig_label(rig, "%d/%d heads of %d, window %d, options %d, %s", shape.heads, shape.kv_heads,
              shape.head_size, shape.window, shape.options, how);
}

static void run_attention(struct rig *rig, const void *parameters) {
    const struct attention_case *c = parameters;
    struct backend *b = rig->backend;
    enum dtype dtype = rig->dtype;
    label_shape(rig, c->shape, "packed");
    struct segment segments[MOST_SEGMENTS] = {0};
    int64_t longest = 1;
    for (int i = 0; i < MOST_SEGMENTS; i++) {
        segments[i] = (struct segment){.length = c->segments[i][0], .past = c->segments[i][1]};
        longest = larger(longest, segments[i].past + segments[i].length);
    }
    struct attention op = attention_model(rig, c->shape, (int)longest);
    attention_set_rows(rig, &op, segments);
    int64_t qkv = op.rows * qkv_width(&op), y = op.rows * y_width(&op);
    int64_t unnormed = op.rows * (op.heads + op.kv_heads) * op.head_size;
    op.qkv = rig_random(rig, dtype, qkv, 1);
    op.log_sums = rig_garbage(rig, DTYPE_FP32, op.rows * op.heads);
    op.unnormed = op.q_norm ? rig_garbage(rig, dtype, unnormed) : NULL;
    b->attention(b, &op);
    rig_result(rig, "qkv", op.qkv, dtype, qkv, roundings(dtype, 2));
    rig_result(rig, "unnormed", op.unnormed, dtype, unnormed, EXACTLY);
    // Tensor cores take the probabilities, and their gradients, rounded to the dtype.
    rig_result(rig, "y", op.y, dtype, y, roundings(dtype, 6));

    struct attention_backward back = {.forward = op, .dy = rig_random(rig, dtype, y, 1)};
    back.d_qkv = rig_garbage(rig, dtype, qkv);
    back.scratch = attention_scratch(rig, &op);
    int64_t q_weights = norm_width(&op, op.heads), k_weights = norm_width(&op, op.kv_heads);
    if (op.q_norm && !c->frozen) {
        back.d_q_norm = rig_random(rig, DTYPE_FP32, q_weights, 1);
        back.d_k_norm = rig_random(rig, DTYPE_FP32, k_weights, 1);
    }
    b->attention_backward(b, &back);
    rig_result(rig, "d_qkv", back.d_qkv, dtype, qkv, roundings(dtype, 12));
    rig_result(rig, "d_q_norm", back.d_q_norm, DTYPE_FP32, q_weights, roundings(dtype, 12));
    rig_result(rig, "d_k_norm", back.d_k_norm, DTYPE_FP32, k_weights, roundings(dtype, 12));
}

ON_EACH_DEVICE(attention) {
    check_cases(kind, CASES(run_attention, odd_cases));
    if (kind == DEVICE_CUDA)
        check_cases(kind, CASES(run_attention, real_cases));
}

ON_EACH_DEVICE(attention_options) {
    check_cases(kind, CASES(run_attention, option_cases));
    if (kind == DEVICE_CUDA)
        check_cases(kind, CASES(run_attention, real_option_cases));
}

Test(cuda, attention_of_long_sequences) {
    require_device(DEVICE_CUDA);
    check_cases(DEVICE_CUDA, CASES(run_attention, long_cases));
}

// One sequence, and the results that it gets when it is packed alone.
struct sequence {
    struct attention_shape shape;
    struct attention model;
    int length;
    int64_t qkv_bytes, y_bytes; // of a row
    char *qkv, *y;              // on the host
};

// Runs `op` on the sequence's rows at the given positions, and compares. A position of -1 is an
// idle row, and -2 a row of some other sequence.
static void check_rows(struct rig *rig, const struct sequence *s, struct attention op,
                       const int32_t *positions, const char *how) {
    label_shape(rig, s->shape, how);
    char *qkv = rig_noise(rig, rig->dtype, op.rows * qkv_width(&op), 1);
    for (int64_t r = 0; r < op.rows; r++) {
        if (positions[r] >= 0)
            memcpy(qkv + r * s->qkv_bytes, s->qkv + positions[r] * s->qkv_bytes, s->qkv_bytes);
        else if (positions[r] == -1)
            memset(qkv + r * s->qkv_bytes, 0xff, s->qkv_bytes);
    }
    op.qkv = rig_upload(rig, qkv, op.rows * s->qkv_bytes);
    (op.segments ? rig->backend->attention : rig->backend->attention_decode)(rig->backend, &op);
    char *y = rig_download(rig, op.y, op.rows * s->y_bytes), *zeros = NEW(char, s->y_bytes);
    int wrong = 0, first = 0;
    for (int r = (int)op.rows; r-- > 0;) {
        const char *expected = positions[r] < 0 ? zeros : s->y + positions[r] * s->y_bytes;
        if (positions[r] != -2 && memcmp(y + r * s->y_bytes, expected, s->y_bytes) != 0)
            wrong++, first = r;
    }
    cr_expect(wrong == 0, "%s: %d of %lld rows differ, from row %d at position %d", rig->label,
              wrong, (long long)op.rows, first, positions[first]);
    free(qkv);
    free(y);
    free(zeros);
}

// The sequence's start lies within one segment, and its end in another, with strangers all round.
static void check_shared_prefix(struct rig *rig, const struct sequence *s, int prefix) {
    struct segment segments[] = {{.length = 37},
                                 {.length = prefix + 9},
                                 {.length = 20, .past = PAGE_TOKENS},
                                 {.length = s->length - prefix, .past = prefix},
                                 {.length = 5},
                                 {0}};
    struct attention op = s->model;
    attention_set_rows(rig, &op, segments);
    int32_t *positions = NEW(int32_t, op.rows);
    for (int64_t r = 0; r < op.rows; r++)
        positions[r] = -2;
    for (int p = 0; p < s->length; p++)
        positions[p < prefix ? segments[1].start + p : segments[3].start + p - prefix] = p;
    check_rows(rig, s, op, positions, "packed with a shared prefix");
    free(positions);
}

enum { DECODE_STEPS = 5, MOST_COPIES = 40 };

// Copies of the sequence are prefilled, in chunks, to `ends` (-1 for an idle one), then decoded.
static void check_paged(struct rig *rig, const struct sequence *s, const int *ends, int copies) {
    int longest = 0, filled[MOST_COPIES] = {0};
    for (int i = 0; i < copies; i++)
        longest = (int)larger(longest, ends[i] + DECODE_STEPS);
    struct attention model = s->model;
    model.cache = attention_cache(rig, &model, copies, longest);

    static const int chunks[] = {70, 1, 57, 200, 1001, 1 << 20};
    for (size_t k = 0; k < COUNT_OF(chunks); k++) {
        struct segment segments[MOST_COPIES + 1] = {0};
        for (int i = copies, count = 0; i-- > 0;) {
            int length = (int)smaller(chunks[k], ends[i] - filled[i]);
            if (length > 0) {
                segments[count++] = (struct segment){0, length, filled[i], i};
                filled[i] += length;
            }
        }
        if (segments[0].length == 0)
            break;
        struct attention op = model;
        attention_set_rows(rig, &op, segments);
        int32_t *positions = rig_download(rig, op.positions, op.rows * 4);
        check_rows(rig, s, op, positions, "prefilled in chunks");
        free(positions);
    }
    for (int step = 0; step < DECODE_STEPS; step++) {
        int32_t positions[MOST_COPIES];
        for (int i = 0; i < copies; i++)
            positions[i] = ends[i] < 0 ? -1 : ends[i] + step;
        struct attention op = model;
        op.rows = copies;
        op.positions = rig_upload(rig, positions, copies * 4L);
        op.y = rig_garbage(rig, rig->dtype, copies * y_width(&op));
        check_rows(rig, s, op, positions, "decoded");
    }
}

static void check_sequence(struct rig *rig, struct attention_shape shape, int length) {
    label_shape(rig, shape, "packed alone");
    struct sequence s = {shape, attention_model(rig, shape, length + 9), .length = length};
    s.qkv_bytes = qkv_width(&s.model) * dtype_bytes(rig->dtype);
    s.y_bytes = y_width(&s.model) * dtype_bytes(rig->dtype);
    s.qkv = rig_noise(rig, rig->dtype, length * qkv_width(&s.model), 1);
    struct segment whole[] = {{.length = length}, {0}};
    struct attention op = s.model;
    attention_set_rows(rig, &op, whole);
    op.qkv = rig_upload(rig, s.qkv, length * s.qkv_bytes);
    op.log_sums = rig_garbage(rig, DTYPE_FP32, op.rows * op.heads);
    rig->backend->attention(rig->backend, &op);
    s.y = rig_download(rig, op.y, length * s.y_bytes);

    check_shared_prefix(rig, &s, PAGE_TOKENS);
    check_shared_prefix(rig, &s, (length - 1) / PAGE_TOKENS * PAGE_TOKENS);
    // Decoding crosses the edges of pages, and of the larger pieces that a kernel may cut keys
    // into.
    int last = length - DECODE_STEPS, half = length / 2 / PAGE_TOKENS * PAGE_TOKENS - 2;
    check_paged(rig, &s, &last, 1);
    check_paged(rig, &s,
                (int[]){62, -1, 0, half, (int)smaller(last, 4094), (int)smaller(last, 510)}, 6);
    if (rig->backend->kind == DEVICE_CUDA) {
        int ends[MOST_COPIES];
        for (int i = 0; i < MOST_COPIES; i++)
            ends[i] = i * 37 % 140 - 1;
        check_paged(rig, &s, ends, MOST_COPIES);
    }
    free(s.qkv);
    free(s.y);
    rig_clear(rig);
}

static void check_invariance(struct rig *rig) {
    static const struct {
        struct attention_shape shape;
        int length;
        bool on_cpu;
    } sequences[] = {
        {{2, 2, 16, 0, ALIBI}, 200, true},
        {{5, 1, 24, 0, ROTARY | HEAD_NORM}, 150, true},
        {{2, 1, 64, 50, ROTARY}, 270, true},
        {{4, 4, 64, 0, 0}, 4300, false},
        {{3, 3, 80, 0, 0}, 700, false},
        {{4, 4, 96, 0, ALIBI}, 1100, false},
        {{6, 1, 128, 0, ROTARY}, 4300, false},
        {{4, 2, 128, 1000, ROTARY | HEAD_NORM}, 2200, false},
        {{20, 1, 64, 0, ROTARY}, 600, false},
        {{4, 2, 32, 0, QWEN3_5 | ACROSS_HEADS | QUERY_GROWTH | OWN_SCALE}, 150, true},
        {{8, 2, 256, 0, QWEN3_5}, 1700, false},
        {{2, 1, 256, 512, ROTARY | HEAD_NORM | NORM_OFFSET | OWN_SCALE}, 1300, false},
        {{4, 4, 128, 0, ROTARY | HEAD_NORM | ACROSS_HEADS}, 700, false},
        {{4, 1, 128, 0, ROTARY | LESS_A_QUARTER | QUERY_GROWTH}, 700, false},
    };
    for (size_t i = 0; i < COUNT_OF(sequences); i++)
        if (sequences[i].on_cpu || rig->backend->kind == DEVICE_CUDA)
            check_sequence(rig, sequences[i].shape, sequences[i].length);
}

ON_EACH_DEVICE(attention_invariance) {
    check_each(kind, check_invariance);
}
