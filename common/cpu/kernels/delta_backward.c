// Gated DeltaNet, backward. A task takes one key head through every segment, so it has its columns
// of every gradient to itself. It saves the matrix after each chunk, and then takes the chunks in
// reverse, running each forward again first.
#include "common/cpu/kernels/delta.h"

struct arguments {
    const struct delta_backward *op;
    float *d_norms; // [key_heads, value_size]
};

// One value head, on its way back through a segment.
struct head_pass {
    const struct delta_backward *op;
    struct delta_head head;
    float *d_matrix;
    float *matrices; // after each token of a chunk but the last
    float *d_norm;
};
_Static_assert(sizeof(float[DELTA_CHUNK][MAX_DELTA_SIZE][MAX_DELTA_SIZE]) <= TASK_SCRATCH_BYTES,
               "a task has room for `d_matrix` and `matrices`");

// Before a chunk of the segment, which starts at `position`; NULL for zeros.
static const float *matrix_before(const struct delta_head *head, int32_t position) {
    const struct segment *segment = &head->segment;
    if (position == 0)
        return NULL;
    if (position == segment->past)
        return delta_saved(head, head->scratch.matrices, DELTA_CHUNK, segment->source, position);
    return delta_saved(head, head->scratch.matrices, DELTA_CHUNK, segment->start,
                       position - segment->past);
}

static void matrix_copy(const struct delta_head *head, float *to, const float *from) {
    if (from)
        memcpy(to, from, head->elements * sizeof *to);
    else
        memset(to, 0, head->elements * sizeof *to);
}

// Here a fork holds the gradient of the matrix there.
static float *fork_at(const struct delta_head *head, int32_t start, int32_t count) {
    return delta_saved(head, head->scratch.forks, PAGE_TOKENS, start, count);
}

static void save_matrices(const struct delta_head *head) {
    const struct segment *segment = &head->segment;
    for (int32_t done = DELTA_CHUNK; done <= segment->length; done += DELTA_CHUNK) {
        int32_t first = segment->past + done - DELTA_CHUNK;
        float *matrix =
            delta_saved(head, head->scratch.matrices, DELTA_CHUNK, segment->start, done);
        matrix_copy(head, matrix, matrix_before(head, first));
        struct delta_token token;
        for (int32_t position = first; position < first + DELTA_CHUNK; position++)
            AT_LEVEL(delta_step)(head, position, matrix, &token);
        if (done % PAGE_TOKENS == 0)
            matrix_copy(head, fork_at(head, segment->start, done), NULL);
    }
}

INLINE floats silu_slope(floats x) {
    floats open = sigmoid(x);
    return open * (1 + x * (1 - open));
}

// Gives the gradient of S^T q, and stores that of z.
static void gated_norm_backward(const struct head_pass *pass, int32_t position, const float *o,
                                float *d) {
    const struct delta_head *head = &pass->head;
    const struct delta *op = head->op;
    int32_t size = op->shape.value_size, column = head->number * size;
    int64_t row = delta_row(head, position), y_at = row * op->shape.value_heads * size + column;
    int64_t z_at = row * head->columns.width + head->columns.z + column;
    float scale = 1 / sqrtf(delta_dot(o, o, size) / (float)size + op->epsilon);
    for (int32_t i = 0; i < size; i += LANES) {
        floats z = load(op->projected, head->dtype, z_at + i), gate = z * sigmoid(z);
        floats dy = load(pass->op->dy, head->dtype, y_at + i), normed = load_floats(o + i) * scale;
        floats weight = load(op->norm, head->dtype, i);
        store_floats(pass->d_norm + i, load_floats(pass->d_norm + i) + dy * gate * normed);
        store(pass->op->d_projected, head->dtype, z_at + i, dy * normed * weight * silu_slope(z));
        store_floats(d + i, dy * gate * weight * scale / sqrtf((float)op->shape.key_size));
    }
    delta_add(d, -delta_dot(d, o, size) * scale * scale / (float)size, o, size);
}

// Takes `d_matrix` back past a token, given the gradient of its `output`, and fills in those of its
// inputs. `before` is the matrix that the token met, or NULL for zeros.
static void step_backward(const struct head_pass *pass, const float *before,
                          const struct delta_token *token, struct delta_token *d) {
    static const float zeros[MAX_DELTA_SIZE];
    const struct delta_shape *shape = &pass->head.op->shape;
    const float *q = token->parts[DELTA_QUERY], *k = token->parts[DELTA_KEY];
    int32_t width = shape->value_size;
    float decay = exponential(splat(token->g))[0], d_update[MAX_DELTA_SIZE] = {0};
    for (int32_t i = 0; i < shape->key_size; i++) {
        float *d_row = pass->d_matrix + (int64_t)i * width;
        delta_add(d_row, q[i], d->output, width);
        delta_add(d_update, k[i], d_row, width);
    }
    float *d_v = d->parts[DELTA_VALUE];
    delta_add(d_v, token->beta, d_update, width);
    d->beta = delta_dot(d_update, token->error, width);
    float by_update = token->beta * delta_dot(token->error, d->output, width);
    for (int32_t i = 0; i < shape->key_size; i++) {
        const float *row = before ? before + (int64_t)i * width : zeros;
        float *d_row = pass->d_matrix + (int64_t)i * width;
        d->parts[DELTA_QUERY][i] = decay * delta_dot(row, d->output, width) + k[i] * by_update;
        d->parts[DELTA_KEY][i] = token->beta * delta_dot(d_row, token->error, width) -
                                 decay * delta_dot(row, d_v, width);
        for (int32_t j = 0; j < width; j += LANES)
            store_floats(d_row + j, decay * (load_floats(d_row + j) - k[i] * load_floats(d_v + j)));
        d->g += delta_dot(d_row, row, width);
    }
}

static void *d_sums_at(const struct delta_head *head, int64_t row, int32_t column) {
    return element((char *)head->op->scratch + head->scratch.d_mixed, head->dtype,
                   row * head->columns.z + column);
}

// Whether an earlier value head has the same columns of this part.
static bool is_shared(const struct delta_head *head, enum delta_part part) {
    return part != DELTA_VALUE && head->number % delta_group(head->op);
}

// From the gradient of q, k or v to that of the convolution's sums.
static void part_backward(const struct delta_head *head, int32_t position, enum delta_part part,
                          float *d) {
    float sums[MAX_DELTA_SIZE], x[MAX_DELTA_SIZE], scale = 1;
    int32_t size = delta_size(head, part);
    AT_LEVEL(delta_convolve)(head, position, part, sums, x);
    if (part != DELTA_VALUE) {
        scale = 1 / sqrtf(delta_dot(x, x, size) + UNIT_EPSILON);
        delta_add(d, -delta_dot(x, d, size) * scale * scale, x, size);
    }
    void *d_sums = d_sums_at(head, delta_row(head, position), delta_column(head, part));
    for (int32_t i = 0; i < size; i += LANES) {
        floats own = load_floats(d + i) * scale * silu_slope(load_floats(sums + i));
        store(d_sums, head->dtype, i,
              is_shared(head, part) ? own + load(d_sums, head->dtype, i) : own);
    }
}

static void gates_backward(const struct head_pass *pass, int32_t position,
                           const struct delta_token *token, const struct delta_token *d) {
    const struct delta_head *head = &pass->head;
    float rate = expf(delta_scalar(head->op->log_rates, head->dtype, head->number));
    float d_a = -d->g * rate * delta_sigmoid(AT_LEVEL(delta_step_size)(head, position));
    float d_b = d->beta * token->beta * (1 - token->beta);
    void *row = element(pass->op->d_projected, head->dtype,
                        delta_row(head, position) * head->columns.width + head->number);
    dtype_convert(element(row, head->dtype, head->columns.a), head->dtype, &d_a, DTYPE_FP32, 1);
    dtype_convert(element(row, head->dtype, head->columns.b), head->dtype, &d_b, DTYPE_FP32, 1);
    if (pass->op->d_log_rates)
        pass->op->d_log_rates[head->number] += d->g * token->g;
    if (pass->op->d_step_biases)
        pass->op->d_step_biases[head->number] += d_a;
}

static void chunk_backward(const struct head_pass *pass, int32_t first, int32_t count) {
    const struct delta_head *head = &pass->head;
    struct delta_token tokens[DELTA_CHUNK];
    const float *before[DELTA_CHUNK + 1] = {matrix_before(head, first)};
    float last[MAX_DELTA_SIZE * MAX_DELTA_SIZE];
    for (int32_t t = 0; t < count; t++) {
        float *after = t == count - 1 ? last : pass->matrices + t * head->elements;
        matrix_copy(head, after, before[t]);
        AT_LEVEL(delta_step)(head, first + t, after, &tokens[t]);
        before[t + 1] = after;
    }
    for (int32_t t = count - 1; t >= 0; t--) {
        struct delta_token d = {0};
        gated_norm_backward(pass, first + t, tokens[t].output, d.output);
        step_backward(pass, before[t], &tokens[t], &d);
        for (enum delta_part part = 0; part < DELTA_PARTS; part++)
            part_backward(head, first + t, part, d.parts[part]);
        gates_backward(pass, first + t, &tokens[t], &d);
    }
}

static void segment_backward(const struct head_pass *pass) {
    const struct delta_head *head = &pass->head;
    const struct segment *segment = &head->segment;
    matrix_copy(head, pass->d_matrix, NULL);
    for (int32_t end = segment->length; end > 0;) {
        int32_t first = (end - 1) / DELTA_CHUNK * DELTA_CHUNK;
        if (end % PAGE_TOKENS == 0)
            delta_add(pass->d_matrix, 1, fork_at(head, segment->start, end), head->elements);
        chunk_backward(pass, segment->past + first, end - first);
        end = first;
    }
    if (segment->past)
        delta_add(fork_at(head, segment->source, segment->past), 1, pass->d_matrix, head->elements);
}

// The gradient of the sums at `position`, over all the segments that read this one's row at `read`.
static floats d_sums_of_readers(const struct delta_head *head, int32_t index, int32_t read,
                                int32_t position, int32_t column) {
    const struct delta *op = head->op;
    floats sum = {0};
    for (int32_t i = index; i < op->segment_count; i++) {
        struct segment reader = op->segments[i];
        if (i > index && (head->segment.past || !reader.past))
            break;
        int32_t offset = position - reader.past;
        if ((i == index || read < reader.past) && offset >= 0 && offset < reader.length)
            sum += load(d_sums_at(head, reader.start + offset, column), head->dtype, 0);
    }
    return sum;
}

static void convolution_backward(const struct head_pass *pass, int32_t index, int32_t column) {
    const struct delta_head *head = &pass->head;
    floats taps[DELTA_TAPS], d_taps[DELTA_TAPS] = {0};
    for (int tap = 0; tap < DELTA_TAPS; tap++)
        taps[tap] = AT_LEVEL(delta_taps)(head, column, tap);
    for (int32_t at = head->segment.past; at < head->segment.past + head->segment.length; at++) {
        int64_t place = delta_row(head, at) * head->columns.width + column;
        floats input = load(head->op->projected, head->dtype, place), d_input = {0};
        for (int tap = 0; tap < DELTA_TAPS; tap++) {
            floats d = d_sums_of_readers(head, index, at, at + DELTA_TAPS - 1 - tap, column);
            d_input += taps[tap] * d;
            d_taps[tap] += input * d;
        }
        store(pass->op->d_projected, head->dtype, place, d_input);
    }
    for (int i = 0; pass->op->d_taps && i < LANES * DELTA_TAPS; i++)
        pass->op->d_taps[column * DELTA_TAPS + i] += d_taps[i % DELTA_TAPS][i / DELTA_TAPS];
}

static struct head_pass pass_of(const struct task *task, int32_t index, int32_t number) {
    const struct arguments *arguments = task->arguments;
    const struct delta *forward = &arguments->op->forward;
    struct delta_head head = delta_head_of(forward, task->dtype, forward->segments[index], number);
    return (struct head_pass){.op = arguments->op,
                              .head = head,
                              .d_matrix = task->scratch,
                              .matrices = (float *)task->scratch + head.elements,
                              .d_norm =
                                  arguments->d_norms + task->first * forward->shape.value_size};
}

// A segment that has a past comes after its source, so it goes back first.
static void head_backward(const struct task *task, int32_t number, int32_t segment_count) {
    for (int32_t index = 0; index < segment_count; index++) {
        struct head_pass pass = pass_of(task, index, number);
        save_matrices(&pass.head);
    }
    for (int32_t index = segment_count - 1; index >= 0; index--) {
        struct head_pass pass = pass_of(task, index, number);
        segment_backward(&pass);
    }
}

static void head_convolution_backward(const struct task *task, int32_t number, int32_t index) {
    struct head_pass pass = pass_of(task, index, number);
    for (enum delta_part part = 0; part < DELTA_PARTS; part++)
        for (int32_t i = 0; !is_shared(&pass.head, part) && i < delta_size(&pass.head, part);
             i += LANES)
            convolution_backward(&pass, index, delta_column(&pass.head, part) + i);
}

static void key_head_task(const struct task *task) {
    const struct delta *forward = &((const struct arguments *)task->arguments)->op->forward;
    int32_t first = (int32_t)task->first * delta_group(forward), end = first + delta_group(forward);
    for (int32_t number = first; number < end; number++)
        head_backward(task, number, forward->segment_count);
    for (int32_t number = first; number < end; number++)
        for (int32_t index = 0; index < forward->segment_count; index++)
            head_convolution_backward(task, number, index);
}

static void delta_backward(struct backend *backend, const struct delta_backward *op) {
    const struct delta_shape *shape = &op->forward.shape;
    struct delta_columns columns = delta_columns_of(*shape);
    for (int64_t row = 0; row < op->forward.rows; row++) // for the padding
        memset(element(op->d_projected, backend->dtype, row * columns.width + columns.b), 0,
               (size_t)(columns.width - columns.b) * dtype_bytes(backend->dtype));
    struct arguments arguments = {op, NEW(float, (int64_t)shape->key_heads * shape->value_size)};
    pool_run(cpu_of(backend)->pool, key_head_task, &arguments, shape->key_heads, 1);
    for (int64_t head = 0; op->d_norm && head < shape->key_heads; head++)
        delta_add(op->d_norm, 1, arguments.d_norms + head * shape->value_size, shape->value_size);
    free(arguments.d_norms);
}

void AT_LEVEL(install_delta_backward)(struct backend *backend) {
    backend->delta_backward = delta_backward;
}
