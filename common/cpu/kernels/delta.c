// Gated DeltaNet, forward. A state holds the matrix at the start of its chunk, so decoding takes
// that chunk's earlier tokens again.
#include "common/cpu/kernels/delta.h"

const void *AT_LEVEL(delta_input)(const struct delta_head *head, int32_t position) {
    const struct segment *segment = &head->segment;
    if (position < segment->past && head->op->states.data)
        return delta_recent(head, delta_own_slot(head), position);
    int64_t row = position < segment->past ? segment->source + position : delta_row(head, position);
    return element(head->op->projected, head->dtype, row * head->columns.width);
}

floats AT_LEVEL(delta_taps)(const struct delta_head *head, int32_t column, int tap) {
    float all[LANES * DELTA_TAPS];
    widen(all, element(head->op->taps, head->dtype, (int64_t)column * DELTA_TAPS), head->dtype,
          COUNT_OF(all));
    floats taps;
    for (int i = 0; i < LANES; i++)
        taps[i] = all[i * DELTA_TAPS + tap];
    return taps;
}

void AT_LEVEL(delta_convolve)(const struct delta_head *head, int32_t position, enum delta_part part,
                              float *sums, float *activated) {
    int32_t column = delta_column(head, part), size = delta_size(head, part);
    memset(sums, 0, size * sizeof *sums);
    for (int32_t back = 0; back < DELTA_TAPS && back <= position; back++) {
        const void *input = AT_LEVEL(delta_input)(head, position - back);
        for (int32_t i = 0; i < size; i += LANES) {
            floats taps = AT_LEVEL(delta_taps)(head, column + i, DELTA_TAPS - 1 - back);
            store_floats(sums + i, multiply_add(taps, load(input, head->dtype, column + i),
                                                load_floats(sums + i)));
        }
    }
    for (int32_t i = 0; i < size; i += LANES)
        store_floats(activated + i, load_floats(sums + i) * sigmoid(load_floats(sums + i)));
}

float AT_LEVEL(delta_step_size)(const struct delta_head *head, int32_t position) {
    const void *input = AT_LEVEL(delta_input)(head, position);
    return delta_scalar(input, head->dtype, head->columns.a + head->number) +
           delta_scalar(head->op->step_biases, head->dtype, head->number);
}

static void scale_and_round(float *values, int32_t count, float scale, enum dtype dtype) {
    for (int32_t i = 0; i < count; i += LANES) {
        float stored[LANES];
        store(stored, dtype, 0, load_floats(values + i) * scale);
        store_floats(values + i, load(stored, dtype, 0));
    }
}

static void prepare(const struct delta_head *head, int32_t position, struct delta_token *token) {
    for (enum delta_part part = 0; part < DELTA_PARTS; part++) {
        float sums[MAX_DELTA_SIZE], *x = token->parts[part];
        int32_t size = delta_size(head, part);
        AT_LEVEL(delta_convolve)(head, position, part, sums, x);
        float scale = part == DELTA_VALUE ? 1 : 1 / sqrtf(delta_dot(x, x, size) + UNIT_EPSILON);
        scale_and_round(x, size, scale, head->dtype);
    }
    const void *input = AT_LEVEL(delta_input)(head, position);
    float step = AT_LEVEL(delta_step_size)(head, position);
    float rate = expf(delta_scalar(head->op->log_rates, head->dtype, head->number));
    token->beta = delta_sigmoid(delta_scalar(input, head->dtype, head->columns.b + head->number));
    token->g = -rate * (step > 20 ? step : log1pf(expf(step)));
}

static void update(const struct delta_shape *shape, float *matrix, struct delta_token *token) {
    const float *k = token->parts[DELTA_KEY];
    int32_t width = shape->value_size;
    floats decay = exponential(splat(token->g));
    memcpy(token->error, token->parts[DELTA_VALUE], width * sizeof(float));
    for (int32_t i = 0; i < shape->key_size; i++) {
        float *row = matrix + (int64_t)i * width;
        for (int32_t j = 0; j < width; j += LANES)
            store_floats(row + j, load_floats(row + j) * decay);
        delta_add(token->error, -k[i], row, width);
    }
    for (int32_t i = 0; i < shape->key_size; i++)
        delta_add(matrix + (int64_t)i * width, token->beta * k[i], token->error, width);
}

void AT_LEVEL(delta_step)(const struct delta_head *head, int32_t position, float *matrix,
                          struct delta_token *token) {
    const struct delta_shape *shape = &head->op->shape;
    int32_t width = shape->value_size;
    prepare(head, position, token);
    update(shape, matrix, token);
    memset(token->output, 0, sizeof token->output);
    for (int32_t i = 0; i < shape->key_size; i++)
        delta_add(token->output, token->parts[DELTA_QUERY][i], matrix + (int64_t)i * width, width);
    scale_and_round(token->output, width, 1 / sqrtf((float)shape->key_size), head->dtype);
}

static void gated_norm(const struct delta_head *head, int32_t position, const float *o) {
    const struct delta *op = head->op;
    const void *input = AT_LEVEL(delta_input)(head, position);
    int32_t size = op->shape.value_size, column = head->number * size;
    int64_t start = delta_row(head, position) * op->shape.value_heads * size + column;
    float scale = 1 / sqrtf(delta_dot(o, o, size) / (float)size + op->epsilon);
    for (int32_t i = 0; i < size; i += LANES) {
        floats z = load(input, head->dtype, head->columns.z + column + i);
        floats normed = load_floats(o + i) * scale * load(op->norm, head->dtype, i);
        store(op->y, head->dtype, start + i, normed * z * sigmoid(z));
    }
}

// The parts of a state.

static float *kept_matrix(const struct delta_head *head, char *slot) {
    return (float *)slot + head->number * head->elements;
}

static float *kept_gates(const struct delta_head *head, int32_t position) {
    float *gates = (float *)(delta_own_slot(head) + head->state.gates);
    return gates + (int64_t)2 * (head->number * DELTA_CHUNK + position % DELTA_CHUNK);
}

static void *kept_part(const struct delta_head *head, int32_t position, enum delta_part part) {
    int64_t width = head->columns.z - head->columns.keys;
    return element(delta_own_slot(head) + head->state.chunk, head->dtype,
                   position % DELTA_CHUNK * width + delta_column(head, part) - head->columns.keys);
}

static void restore(const struct delta_head *head, float *matrix) {
    int32_t past = head->segment.past;
    if (past >= DELTA_CHUNK)
        memcpy(matrix, kept_matrix(head, delta_own_slot(head)), head->elements * sizeof *matrix);
    for (int32_t position = past - past % DELTA_CHUNK; position < past; position++) {
        const float *gates = kept_gates(head, position);
        struct delta_token token = {.beta = gates[0], .g = gates[1]};
        for (enum delta_part part = DELTA_KEY; part < DELTA_PARTS; part++)
            widen(token.parts[part], kept_part(head, position, part), head->dtype,
                  delta_size(head, part));
        update(&head->op->shape, matrix, &token);
    }
}

static void keep(const struct delta_head *head, int32_t position, const float *matrix,
                 const struct delta_token *token) {
    float *gates = kept_gates(head, position);
    gates[0] = token->beta;
    gates[1] = token->g;
    for (enum delta_part part = DELTA_KEY; part < DELTA_PARTS; part++)
        narrow(kept_part(head, position, part), head->dtype, token->parts[part],
               delta_size(head, part));
    if ((position + 1) % DELTA_CHUNK == 0)
        memcpy(kept_matrix(head, delta_own_slot(head)), matrix, head->elements * sizeof *matrix);
}

// The head's columns of the segment's rows of projections that come just before `end`.
static void keep_recent(const struct delta_head *head, char *slot, int32_t end) {
    for (int32_t at = (int32_t)larger(head->segment.past, end - DELTA_RECENT); at < end; at++)
        for (enum delta_part part = 0; part < DELTA_PARTS; part++) {
            int32_t column = delta_column(head, part);
            memcpy(element(delta_recent(head, slot, at), head->dtype, column),
                   element(AT_LEVEL(delta_input)(head, at), head->dtype, column),
                   (size_t)delta_size(head, part) * dtype_bytes(head->dtype));
        }
}

static void take_snapshots(const struct delta_head *head, int32_t done, const float *matrix) {
    const struct sequence_slots *slots = &head->op->states.table[head->segment.source];
    for (int i = 0; i < STATE_SNAPSHOTS; i++) {
        if (slots->snapshots[i].position != done)
            continue;
        char *slot = delta_slot(head, slots->snapshots[i].slot);
        memcpy(kept_matrix(head, slot), matrix, head->elements * sizeof *matrix);
        keep_recent(head, slot, done);
    }
}

static float *fork_at(const struct delta_head *head, int32_t start, int32_t count) {
    return delta_saved(head, head->scratch.forks, PAGE_TOKENS, start, count);
}

static void run_head(const struct delta_head *head, float *matrix) {
    const struct delta *op = head->op;
    const struct segment *segment = &head->segment;
    memset(matrix, 0, head->elements * sizeof *matrix);
    if (op->states.data)
        restore(head, matrix);
    else if (segment->past)
        memcpy(matrix, fork_at(head, segment->source, segment->past),
               head->elements * sizeof *matrix);
    for (int32_t position = segment->past; position < segment->past + segment->length; position++) {
        struct delta_token token;
        AT_LEVEL(delta_step)(head, position, matrix, &token);
        gated_norm(head, position, token.output);
        int32_t done = position + 1;
        if (op->states.data)
            keep(head, position, matrix, &token);
        if (op->states.data && op->segments)
            take_snapshots(head, done, matrix);
        if (!op->states.data && !segment->past && done % PAGE_TOKENS == 0)
            memcpy(fork_at(head, segment->start, done), matrix, head->elements * sizeof *matrix);
    }
}

// The value heads of a key head all read its recent projections, so those are replaced last.
static void run_key_head(const struct task *task, struct segment segment) {
    const struct delta *op = task->arguments;
    int32_t first = (int32_t)(task->first % op->shape.key_heads) * delta_group(op);
    for (int32_t number = first; number < first + delta_group(op); number++) {
        struct delta_head head = delta_head_of(op, task->dtype, segment, number);
        run_head(&head, task->scratch);
    }
    for (int32_t number = first; op->states.data && number < first + delta_group(op); number++) {
        struct delta_head head = delta_head_of(op, task->dtype, segment, number);
        keep_recent(&head, delta_own_slot(&head), segment.past + segment.length);
    }
}

// One key head of a segment and, without states, of those that start from its rows.
static void segment_task(const struct task *task) {
    const struct delta *op = task->arguments;
    int64_t index = task->first / op->shape.key_heads;
    if (!op->states.data && op->segments[index].past)
        return;
    do
        run_key_head(task, op->segments[index++]);
    while (!op->states.data && index < op->segment_count && op->segments[index].past);
}

static void delta(struct backend *backend, const struct delta *op) {
    pool_run(cpu_of(backend)->pool, segment_task, op,
             (int64_t)op->segment_count * op->shape.key_heads, 1);
}

// One key head of a row.
static void row_task(const struct task *task) {
    const struct delta *op = task->arguments;
    int32_t row = (int32_t)(task->first / op->shape.key_heads);
    int64_t width = (int64_t)delta_group(op) * op->shape.value_size;
    if (op->positions[row] >= 0)
        run_key_head(task, (struct segment){row, 1, op->positions[row], row});
    else
        memset(element(op->y, task->dtype, task->first * width), 0,
               width * dtype_bytes(task->dtype));
}

static void delta_decode(struct backend *backend, const struct delta *op) {
    pool_run(cpu_of(backend)->pool, row_task, op, op->rows * op->shape.key_heads, 1);
}

void AT_LEVEL(install_delta)(struct backend *backend) {
    backend->delta = delta;
    backend->delta_decode = delta_decode;
}
