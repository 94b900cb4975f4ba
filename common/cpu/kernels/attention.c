// Causal attention. For one head, with s = scale * q k^T + ALiBi, masked:
//
//   p = softmax(s)    y = p v
//   dv = p^T dy       ds = scale * p * (dy v^T - dy . y)    dq = ds k    dk = ds^T q
//
// Gates g make the output y * sigmoid(g). Then dg = dy * y * sigmoid(-g) in terms of that output,
// the dy above is dy * sigmoid(g), and dy . y is the same on either side of the gates.
//
// Keys are taken in blocks of PAGE_TOKENS at absolute positions, in order, with a running maximum
// and sum. A masked key adds an exact zero. So a query's result is the same whichever queries share
// its tile, and decoding is this very code on segments of one row.
#include <float.h>

#include "common/cpu/kernels/head.h"
#include "common/cpu/kernels/tile.h"

// A segment's queries for one kv head are numbered token by token, and within a token head by head.
enum { BATCH_QUERIES = 96, KEYS = PAGE_TOKENS };

struct query {
    int64_t row;
    int head, position;
};

static int group_size(const struct attention *op) {
    return op->heads / op->kv_heads;
}

static struct query query_at(const struct attention *op, const struct segment *segment, int kv_head,
                             int64_t number) {
    int token = (int)(number / group_size(op));
    return (struct query){.row = segment->start + token,
                          .head = kv_head * group_size(op) + (int)(number % group_size(op)),
                          .position = segment->past + token};
}

static int first_visible(const struct attention *op, int position) {
    return op->window ? (int)larger(0, position - op->window + 1) : 0;
}

static float score_scale(const struct attention *op) {
    return op->scale != 0 ? op->scale : 1 / sqrtf((float)op->head_size);
}

// From one head to the next in a task's arrays.
static int64_t head_stride(const struct attention *op) {
    return round_up(op->head_size, TILE_COLUMNS);
}

// Where a query's gates start in `qkv`.
static int64_t gates_offset(const struct attention *op, struct query query) {
    return qkv_offset(op, query.row, query.head) + op->head_size;
}

// Multiplies one head by the sigmoid of its gates, if it has any.
static void apply_gates(const struct attention *op, enum dtype dtype, struct query query,
                        float *x) {
    for (int k = 0; op->gated && k < op->head_size; k += LANES)
        store_floats(x + k, load_floats(x + k) *
                                sigmoid(load(op->qkv, dtype, gates_offset(op, query) + k)));
}

// A head's number in `y`.
static int64_t y_number(const struct attention *op, struct query query) {
    return query.row * op->heads + query.head;
}

// The keys of one kv head from `position` to the end of its block; with kv_heads added to `head`,
// the values. A page is [2 * kv_heads, PAGE_TOKENS, head_size].
static struct matrix stored_rows(const struct attention *op, enum dtype dtype,
                                 const struct segment *segment, int head, int position) {
    const struct kv_pages *cache = &op->cache;
    if (cache->data) {
        int64_t page =
            cache->table[(int64_t)segment->source * cache->table_stride + position / KEYS];
        int64_t offset =
            page * cache->page_stride + (head * KEYS + position % KEYS) * op->head_size;
        return (struct matrix){element(cache->data, dtype, offset), dtype, op->head_size};
    }
    int64_t row = position < segment->past ? segment->source + position
                                           : segment->start + position - segment->past;
    return (struct matrix){element(op->qkv, dtype, qkv_offset(op, row, op->heads + head)), dtype,
                           qkv_offset(op, 1, 0)};
}

// Turns q . k into s for the block of keys at position `block`, and returns the largest.
static float finish_scores(const struct attention *op, struct query query, int block,
                           float scores[KEYS]) {
    float scale = score_scale(op), slope = op->slopes ? op->slopes[query.head] : 0;
    int farthest = first_visible(op, query.position) - query.position;
    floats largest = splat(-INFINITY);
    for (int i = 0; i < KEYS; i += LANES) {
        integers offset = count_from(block + i - query.position);
        floats s = multiply_add(load_floats(scores + i), splat(scale),
                                slope * __builtin_convertvector(offset, floats));
        s = choose((offset > 0) | (offset < farthest), splat(-INFINITY), s);
        store_floats(scores + i, s);
        largest = maximum(s, largest);
    }
    return largest_lane(largest);
}

// Forward.

// Consecutive queries of one segment. For each kv head, they make a task.
struct batch {
    struct segment segment;
    int64_t first;
    int count;
};

struct forward {
    const struct attention *op;
    struct segment *row_segments; // [rows]: the segment of each row
    struct batch *batches;
};

struct forward_space {
    float q[BATCH_QUERIES * MAX_HEAD_SIZE], y[BATCH_QUERIES * MAX_HEAD_SIZE];
    float k_transposed[MAX_HEAD_SIZE][KEYS], v[KEYS * MAX_HEAD_SIZE];
    float p[TILE_ROWS][KEYS];
    floats sum[BATCH_QUERIES]; // of exp(s - largest), lane by lane
    float largest[BATCH_QUERIES];
    struct query queries[BATCH_QUERIES];
};
_Static_assert(sizeof(struct forward_space) <= TASK_SCRATCH_BYTES, "a task's scratch holds it");

static void prepare_task(const struct task *task) {
    const struct forward *forward = task->arguments;
    const struct attention *op = forward->op;
    const enum dtype dtype = task->dtype;
    const int size = op->head_size;
    for (int64_t row = task->first; row < task->end; row++) {
        const struct segment *segment = &forward->row_segments[row];
        if (segment->length == 0) {
            memset(element(op->y, dtype, row * op->heads * size), 0,
                   op->heads * size * dtype_bytes(dtype));
            continue;
        }
        heads_prepare(op, dtype, row);
        int position = segment->past + (int)(row - segment->start);
        for (int head = 0; op->cache.data && head < 2 * op->kv_heads; head++)
            memcpy((void *)stored_rows(op, dtype, segment, head, position).data,
                   element(op->qkv, dtype, qkv_offset(op, row, op->heads + head)),
                   size * dtype_bytes(dtype));
    }
}

// Turns one query's scores into exp(s - largest), and rescales its sums if `largest` has grown.
static void update_softmax(const struct attention *op, struct forward_space *space, int i,
                           int block, float p[KEYS]) {
    float largest = finish_scores(op, space->queries[i], block, p);
    if (largest > space->largest[i]) {
        floats shrink = exponential(splat(space->largest[i] - largest));
        space->largest[i] = largest;
        space->sum[i] *= shrink;
        float *y = space->y + i * head_stride(op);
        for (int k = 0; k < op->head_size; k += LANES)
            store_floats(y + k, load_floats(y + k) * shrink);
    }
    largest = space->largest[i];
    floats sum = space->sum[i];
    for (int k = 0; k < KEYS; k += LANES) {
        floats weight = exponential(load_floats(p + k) - largest);
        store_floats(p + k, weight);
        sum += weight;
    }
    space->sum[i] = sum;
}

// Takes the block of keys in `space` into the sums of one tile of queries.
static void attend_tile(const struct attention *op, struct forward_space *space, int first,
                        int rows, int block) {
    int start = (int)larger(0, first_visible(op, space->queries[first].position) - block);
    int end = (int)smaller(KEYS, space->queries[first + rows - 1].position + 1 - block);
    if (start >= end)
        return;
    int64_t stride = head_stride(op);
    tiles_multiply(&(struct tiles){rows, end, op->head_size, space->q + first * stride, stride, 1,
                                   space->k_transposed[0], KEYS, space->p[0], KEYS,
                                   .resume = false});
    for (int i = 0; i < rows; i++)
        update_softmax(op, space, first + i, block, space->p[i]);
    tiles_multiply(&(struct tiles){rows, op->head_size, end - start, space->p[0] + start, KEYS, 1,
                                   space->v + start * stride, stride, space->y + first * stride,
                                   stride, .resume = true});
}

static void attend_task(const struct task *task) {
    const struct forward *forward = task->arguments;
    const struct attention *op = forward->op;
    const enum dtype dtype = task->dtype;
    const struct batch *batch = &forward->batches[task->first / op->kv_heads];
    const int kv_head = (int)(task->first % op->kv_heads), size = op->head_size;
    const int64_t stride = head_stride(op);
    struct forward_space *space = task->scratch;

    for (int i = 0; i < batch->count; i++) {
        struct query query = query_at(op, &batch->segment, kv_head, batch->first + i);
        widen(space->q + i * stride, element(op->qkv, dtype, qkv_offset(op, query.row, query.head)),
              dtype, size);
        memset(space->y + i * stride, 0, stride * sizeof(float));
        space->queries[i] = query;
        space->largest[i] = -FLT_MAX; // finite, so that a masked score minus it is not NaN
        space->sum[i] = splat(0);
    }
    int end = space->queries[batch->count - 1].position + 1;
    for (int block = first_visible(op, space->queries[0].position) / KEYS * KEYS; block < end;
         block += KEYS) {
        int keys = (int)smaller(KEYS, end - block);
        matrix_transpose(space->k_transposed[0], KEYS,
                         stored_rows(op, dtype, &batch->segment, kv_head, block), keys, size);
        matrix_copy(space->v, stride,
                    stored_rows(op, dtype, &batch->segment, op->kv_heads + kv_head, block), keys,
                    size);
        for (int i = 0; i < batch->count; i += TILE_ROWS)
            attend_tile(op, space, i, (int)smaller(TILE_ROWS, batch->count - i), block);
    }
    for (int i = 0; i < batch->count; i++) {
        int64_t number = y_number(op, space->queries[i]);
        float sum = sum_of_lanes(space->sum[i]), *y = space->y + i * stride;
        for (int k = 0; k < size; k += LANES)
            store_floats(y + k, load_floats(y + k) / sum);
        apply_gates(op, dtype, space->queries[i], y);
        narrow(element(op->y, dtype, number * size), dtype, y, size);
        if (op->log_sums)
            op->log_sums[number] = space->largest[i] + logf(sum);
    }
}

// A row that is in no segment gets zeros.
static void attend(struct backend *backend, const struct attention *op,
                   const struct segment *segments, int64_t segment_count) {
    struct forward forward = {.op = op, .row_segments = NEW(struct segment, op->rows)};
    ARRAY(struct batch) batches = {0};
    for (int64_t s = 0; s < segment_count; s++) {
        for (int i = 0; i < segments[s].length; i++)
            forward.row_segments[segments[s].start + i] = segments[s];
        // The last queries see the most keys, and long tasks are best begun first.
        for (int64_t end = (int64_t)segments[s].length * group_size(op); end > 0;
             end -= BATCH_QUERIES) {
            int count = (int)smaller(BATCH_QUERIES, end);
            ARRAY_PUSH(&batches, (struct batch){segments[s], end - count, count});
        }
    }
    forward.batches = batches.items;
    for_rows(backend, prepare_task, &forward, op->rows, qkv_offset(op, 1, 0));
    pool_run(cpu_of(backend)->pool, attend_task, &forward, (int64_t)batches.count * op->kv_heads,
             1);
    free(forward.row_segments);
    ARRAY_FREE(&batches);
}

static void attention(struct backend *backend, const struct attention *op) {
    attend(backend, op, op->host_segments, op->segment_count);
}

static void attention_decode(struct backend *backend, const struct attention *op) {
    struct segment *segments = NEW(struct segment, op->rows);
    for (int32_t row = 0; row < op->rows; row++)
        segments[row] = (struct segment){row, op->positions[row] >= 0, op->positions[row], row};
    attend(backend, op, segments, op->rows);
    free(segments);
}

// Backward. A family is a segment with no past and those after it that share its prefix. One task
// has one kv head of one family, and so is the only one to add to its dq, dk and dv.

struct norm_gradients {
    float q[MAX_HEAD_SIZE], k[MAX_HEAD_SIZE];
};

struct backward {
    const struct attention_backward *op;
    struct norm_gradients *norm_gradients; // of each task, to be summed in order
};

struct backward_space {
    float k[KEYS * MAX_HEAD_SIZE], dk[KEYS * MAX_HEAD_SIZE], dv[KEYS * MAX_HEAD_SIZE];
    float k_transposed[MAX_HEAD_SIZE][KEYS], v_transposed[MAX_HEAD_SIZE][KEYS];
    float q[KEYS * MAX_HEAD_SIZE], dy[KEYS * MAX_HEAD_SIZE], dq[KEYS * MAX_HEAD_SIZE];
    float p[KEYS][KEYS], ds[KEYS][KEYS];
};
_Static_assert(sizeof(struct backward_space) <= TASK_SCRATCH_BYTES, "a task's scratch holds it");

// A query's part of `scratch`: the sum of its dq so far, and then dy . y.
static float *query_scratch(const struct attention_backward *op, struct query query) {
    return op->scratch +
           y_number(&op->forward, query) * (op->forward.head_size + ATTENTION_SCRATCH_EXTRA);
}

// Takes up to KEYS queries against the `keys` keys in `space`, which start at position `block`.
static void backward_block(const struct attention_backward *op, enum dtype dtype,
                           struct backward_space *space, const struct query *queries, int rows,
                           int block, int keys) {
    const struct attention *f = &op->forward;
    const int size = f->head_size;
    const int64_t stride = head_stride(f);
    for (int i = 0; i < rows; i++) {
        widen(space->q + i * stride,
              element(f->qkv, dtype, qkv_offset(f, queries[i].row, queries[i].head)), dtype, size);
        widen(space->dy + i * stride, element(op->dy, dtype, y_number(f, queries[i]) * size), dtype,
              size);
        apply_gates(f, dtype, queries[i], space->dy + i * stride);
        widen(space->dq + i * stride, query_scratch(op, queries[i]), DTYPE_FP32, size);
    }
    tiles_multiply(&(struct tiles){rows, keys, size, space->q, stride, 1, space->k_transposed[0],
                                   KEYS, space->p[0], KEYS, .resume = false});
    tiles_multiply(&(struct tiles){rows, keys, size, space->dy, stride, 1, space->v_transposed[0],
                                   KEYS, space->ds[0], KEYS, .resume = false});
    float scale = score_scale(f);
    for (int i = 0; i < rows; i++) {
        finish_scores(f, queries[i], block, space->p[i]);
        float log_sum = f->log_sums[y_number(f, queries[i])];
        floats p_dp = {0};
        for (int k = 0; k < keys; k += LANES) {
            floats p = exponential(load_floats(space->p[i] + k) - log_sum);
            store_floats(space->p[i] + k, p);
            p_dp += p * load_floats(space->ds[i] + k);
        }
        // With few keys the rounding of y would show in dp - dy . y, and p . dp equals dy . y.
        float dy_y = f->positions[queries[i].row] < KEYS ? sum_of_lanes(p_dp)
                                                         : query_scratch(op, queries[i])[size];
        for (int k = 0; k < keys; k += LANES)
            store_floats(space->ds[i] + k, load_floats(space->p[i] + k) *
                                               (load_floats(space->ds[i] + k) - dy_y) * scale);
    }
    tiles_multiply(&(struct tiles){keys, size, rows, space->p[0], 1, KEYS, space->dy, stride,
                                   space->dv, stride, .resume = true});
    tiles_multiply(&(struct tiles){keys, size, rows, space->ds[0], 1, KEYS, space->q, stride,
                                   space->dk, stride, .resume = true});
    tiles_multiply(&(struct tiles){rows, size, keys, space->ds[0], KEYS, 1, space->k, stride,
                                   space->dq, stride, .resume = true});
    for (int i = 0; i < rows; i++)
        narrow(query_scratch(op, queries[i]), DTYPE_FP32, space->dq + i * stride, size);
}

// Takes every query of `segment` that can see them against the keys in `space`.
static void backward_segment(const struct attention_backward *op, const struct task *task,
                             const struct segment *segment, int block, int keys) {
    const struct attention *f = &op->forward;
    int kv_head = (int)(task->first % f->kv_heads);
    int64_t tokens = segment->length;
    if (f->window)
        tokens = smaller(tokens, (int64_t)block + keys - 1 + f->window - segment->past);
    int64_t end = tokens * group_size(f);
    for (int64_t first = larger(0, block - segment->past) * group_size(f); first < end;
         first += KEYS) {
        struct query queries[KEYS];
        int rows = (int)smaller(KEYS, end - first);
        for (int i = 0; i < rows; i++)
            queries[i] = query_at(f, segment, kv_head, first + i);
        backward_block(op, task->dtype, task->scratch, queries, rows, block, keys);
    }
}

// Makes dk and dv for one block of `owner`'s own keys. Segments from `sharers` to `end` may see it.
static void backward_keys(const struct task *task, const struct segment *owner,
                          const struct segment *sharers, const struct segment *end, int block) {
    const struct backward *backward = task->arguments;
    const struct attention_backward *op = backward->op;
    const struct attention *f = &op->forward;
    const enum dtype dtype = task->dtype;
    const int kv_head = (int)(task->first % f->kv_heads), size = f->head_size;
    const int64_t stride = head_stride(f);
    struct backward_space *space = task->scratch;

    int keys = (int)smaller(KEYS, owner->past + owner->length - block);
    struct matrix k = stored_rows(f, dtype, owner, kv_head, block);
    matrix_copy(space->k, stride, k, keys, size);
    matrix_transpose(space->k_transposed[0], KEYS, k, keys, size);
    matrix_transpose(space->v_transposed[0], KEYS,
                     stored_rows(f, dtype, owner, f->kv_heads + kv_head, block), keys, size);
    memset(space->dk, 0, keys * stride * sizeof(float));
    memset(space->dv, 0, keys * stride * sizeof(float));

    backward_segment(op, task, owner, block, keys);
    for (const struct segment *sharer = sharers; sharer < end; sharer++)
        if (block < sharer->past)
            backward_segment(op, task, sharer, block, keys);

    for (int i = 0; i < keys; i++) {
        int64_t row = owner->start + block - owner->past + i;
        int head = f->heads + kv_head;
        head_prepare_backward(f, dtype, row, head, space->dk + i * stride,
                              backward->norm_gradients[task->first].k);
        narrow(element(op->d_qkv, dtype, qkv_offset(f, row, head)), dtype, space->dk + i * stride,
               size);
        narrow(element(op->d_qkv, dtype, qkv_offset(f, row, head + f->kv_heads)), dtype,
               space->dv + i * stride, size);
    }
}

static void gates_backward(const struct attention_backward *op, enum dtype dtype,
                           struct query query) {
    const struct attention *f = &op->forward;
    int64_t gates = gates_offset(f, query), start = y_number(f, query) * f->head_size;
    for (int k = 0; k < f->head_size; k += LANES)
        store(op->d_qkv, dtype, gates + k,
              load(op->dy, dtype, start + k) * load(f->y, dtype, start + k) *
                  sigmoid(-load(f->qkv, dtype, gates + k)));
}

static void backward_task(const struct task *task) {
    const struct backward *backward = task->arguments;
    const struct attention_backward *op = backward->op;
    const struct attention *f = &op->forward;
    const enum dtype dtype = task->dtype;
    const int kv_head = (int)(task->first % f->kv_heads), size = f->head_size;
    const struct segment *root = &f->host_segments[task->first / f->kv_heads], *end = root + 1;
    if (root->past)
        return;
    while (end < f->host_segments + f->segment_count && end->past)
        end++;
    // The family's rows are consecutive, so its queries can be walked as if they were one
    // segment's.
    struct segment family = {.start = root->start};
    int64_t queries = (int64_t)(end[-1].start + end[-1].length - root->start) * group_size(f);

    for (int64_t i = 0; i < queries; i++) {
        struct query query = query_at(f, &family, kv_head, i);
        int64_t start = y_number(f, query) * size;
        float *dq = query_scratch(op, query);
        floats dy_y = {0};
        for (int k = 0; k < size; k += LANES) {
            dy_y += load(op->dy, dtype, start + k) * load(f->y, dtype, start + k);
            store_floats(dq + k, splat(0));
        }
        dq[size] = sum_of_lanes(dy_y);
        if (f->gated)
            gates_backward(op, dtype, query);
    }
    for (const struct segment *owner = root; owner < end; owner++)
        for (int block = owner->past; block < owner->past + owner->length; block += KEYS)
            backward_keys(task, owner, owner == root ? root + 1 : end, end, block);
    for (int64_t i = 0; i < queries; i++) {
        struct query query = query_at(f, &family, kv_head, i);
        float *dq = query_scratch(op, query);
        head_prepare_backward(f, dtype, query.row, query.head, dq,
                              backward->norm_gradients[task->first].q);
        narrow(element(op->d_qkv, dtype, qkv_offset(f, query.row, query.head)), dtype, dq, size);
    }
}

static void attention_backward(struct backend *backend, const struct attention_backward *op) {
    int64_t tasks = (int64_t)op->forward.segment_count * op->forward.kv_heads;
    struct backward backward = {op, NEW(struct norm_gradients, tasks)};
    pool_run(cpu_of(backend)->pool, backward_task, &backward, tasks, 1);
    if (op->forward.norm_across_heads)
        heads_norm_backward(op, backend->dtype);
    for (int64_t task = 0; task < tasks; task++) {
        for (int i = 0; i < op->forward.head_size; i++) {
            if (op->d_q_norm)
                op->d_q_norm[i] += backward.norm_gradients[task].q[i];
            if (op->d_k_norm)
                op->d_k_norm[i] += backward.norm_gradients[task].k[i];
        }
    }
    free(backward.norm_gradients);
}

void AT_LEVEL(install_attention)(struct backend *backend) {
    backend->attention = attention;
    backend->attention_decode = attention_decode;
    backend->attention_backward = attention_backward;
}
