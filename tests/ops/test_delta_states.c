// A row of Gated DeltaNet has the same bits however it is reached: packed, from a shared prefix,
// prefilled in pieces, decoded, or from a copy or a snapshot of a state.
#include "tests/ops/delta.h"

enum { TOKENS = 150, SLOTS = 6, MAX_ROWS = 4 };

// One sequence, and each of its rows as a single segment gives it.
struct fixture {
    struct rig *rig;
    struct delta call;
    struct state_slots states;
    int64_t input_bytes, output_bytes; // of a row
};

// Some tokens of the sequence, and the slots that they use.
struct piece {
    int32_t past, length;
    struct sequence_slots slots;
};

static void copy(struct rig *rig, void *to, const void *from, int64_t bytes) {
    rig->backend->copy(rig->backend, LANE_COMPUTE, to, from, bytes);
}

static void copy_slot(const struct fixture *fixture, int32_t to, int32_t from) {
    char *data = fixture->states.data;
    int64_t bytes = fixture->states.slot_bytes;
    copy(fixture->rig, data + to * bytes, data + from * bytes, bytes);
}

// Runs the pieces in one call, with states or else as segments that start from the first.
static void run_pieces(const struct fixture *fixture, const char *what, bool with_states,
                       const struct piece *pieces, int32_t count) {
    struct rig *rig = fixture->rig;
    struct segment segments[MAX_ROWS];
    struct sequence_slots table[MAX_ROWS];
    for (int32_t i = 0, rows = 0; i < count; rows += pieces[i++].length) {
        segments[i] = (struct segment){rows, pieces[i].length, pieces[i].past,
                                       with_states ? count - 1 - i : 0};
        table[count - 1 - i] = pieces[i].slots;
    }
    struct delta call = fixture->call;
    if (with_states) {
        call.states = fixture->states;
        call.states.table = rig_upload(rig, table, count * (int64_t)sizeof *table);
    }
    delta_set_segments(rig, &call, segments, count);
    char *projected = rig_garbage(rig, rig->dtype, delta_input_count(&call, PROJECTED));
    for (const struct segment *s = segments; s < segments + count; s++)
        copy(rig, projected + s->start * fixture->input_bytes,
             (const char *)fixture->call.projected + s->past * fixture->input_bytes,
             s->length * fixture->input_bytes);
    call.projected = projected;
    rig->backend->delta(rig->backend, &call);
    for (const struct segment *s = segments; s < segments + count; s++)
        expect_same(rig, what, (char *)call.y + s->start * fixture->output_bytes,
                    (char *)fixture->call.y + s->past * fixture->output_bytes,
                    s->length * fixture->output_bytes);
}

// Decodes the pieces side by side. A row is idle once its piece has ended.
static void decode(const struct fixture *fixture, const char *what, const struct piece *pieces,
                   int32_t count) {
    struct rig *rig = fixture->rig;
    struct sequence_slots table[MAX_ROWS];
    int32_t steps = 0;
    for (int32_t row = 0; row < count; row++) {
        table[row] = pieces[row].slots;
        steps = (int32_t)larger(steps, pieces[row].length);
    }
    int64_t rows = (int64_t)steps * count, size = dtype_bytes(rig->dtype);
    char *projected = rig_garbage(rig, rig->dtype, rows * fixture->input_bytes / size);
    char *y = rig_garbage(rig, rig->dtype, rows * fixture->output_bytes / size);
    char *expected = rig_garbage(rig, rig->dtype, rows * fixture->output_bytes / size);
    rig->backend->zero(rig->backend, expected, rows * fixture->output_bytes);
    int32_t positions[MAX_ROWS] = {0},
            *device_positions = rig_upload(rig, positions, sizeof positions);
    struct delta call = fixture->call;
    call.rows = count;
    call.segments = call.host_segments = NULL;
    call.segment_count = 0;
    call.scratch = NULL;
    call.positions = device_positions;
    call.states = fixture->states;
    call.states.table = rig_upload(rig, table, count * (int64_t)sizeof *table);
    for (int64_t step = 0; step < steps; step++) {
        for (int64_t row = 0, at = step * count; row < count; row++, at++) {
            positions[row] = step < pieces[row].length ? pieces[row].past + (int32_t)step : -1;
            if (positions[row] < 0)
                continue;
            copy(rig, projected + at * fixture->input_bytes,
                 (const char *)fixture->call.projected + positions[row] * fixture->input_bytes,
                 fixture->input_bytes);
            copy(rig, expected + at * fixture->output_bytes,
                 (char *)fixture->call.y + positions[row] * fixture->output_bytes,
                 fixture->output_bytes);
        }
        copy(rig, device_positions, positions, sizeof positions);
        call.projected = projected + step * count * fixture->input_bytes;
        call.y = y + step * count * fixture->output_bytes;
        rig->backend->delta_decode(rig->backend, &call);
    }
    expect_same(rig, what, y, expected, rows * fixture->output_bytes);
}

#define PIECES(...)                      \
    (const struct piece[]){__VA_ARGS__}, \
        sizeof((const struct piece[]){__VA_ARGS__}) / sizeof(struct piece)

static void check_shape(struct rig *rig, struct delta_shape shape) {
    static const struct segment whole = {0, TOKENS, 0, 0};
    rig_label(rig, "%d:%d heads of %d x %d", shape.key_heads, shape.value_heads, shape.key_size,
              shape.value_size);
    int64_t size = dtype_bytes(rig->dtype), slot_bytes = delta_state_layout_of(shape, size).bytes;
    struct fixture f = {
        .rig = rig,
        .call = delta_with_weights(rig, shape),
        .states = {rig_garbage(rig, DTYPE_FP32, SLOTS * slot_bytes / 4), slot_bytes, NULL},
        .input_bytes = size * delta_columns_of(shape).width,
        .output_bytes = size * shape.value_heads * shape.value_size};
    delta_set_segments(rig, &f.call, &whole, 1);
    f.call.projected = rig_random(rig, rig->dtype, delta_input_count(&f.call, PROJECTED), 1);
    rig->backend->delta(rig->backend, &f.call);

    run_pieces(&f, "a shared prefix", false,
               PIECES({0, 131, {0}}, {64, 2, {0}}, {128, 22, {0}}, {64, 40, {0}}));
    run_pieces(&f, "a first prefill", true,
               PIECES({0, 2, {.own = 1}}, {0, 48, {2, {{64, 4}}}}, {0, 31, {.own = 3}}));
    run_pieces(&f, "a further prefill", true, PIECES({48, 81, {2, {{64, 4}, {128, 5}}}}));
    decode(&f, "decoding",
           PIECES({0, 64 + STATE_REWIND, {.own = 0}}, {2, 20, {.own = 1}}, {129, 21, {.own = 2}},
                  {31, 34, {.own = 3}}));

    copy_slot(&f, 2, 1);
    decode(&f, "a copy", PIECES({22, 12, {.own = 2}}, {128, 18, {.own = 5}}));
    run_pieces(&f, "a snapshot, or a rewound state", true,
               PIECES({64, 17, {.own = 4}}, {64, 16, {.own = 0}}, {64, 1, {.own = 3}}));
    decode(&f, "decoding again",
           PIECES({81, 3, {.own = 4}}, {80, 3, {.own = 0}}, {65, 3, {.own = 3}}));
    rig_clear(rig);
}

static void check_shapes(struct rig *rig) {
    check_shape(rig, (struct delta_shape){2, 6, 32, 48});
    check_shape(rig, (struct delta_shape){1, 2, 128, 128});
}

ON_EACH_DEVICE(delta_invariance) {
    check_each(kind, check_shapes);
}
