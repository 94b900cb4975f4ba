// The definitions: slow, and sharing no arithmetic with any back end.
#include "tests/ops/reference.h"

#include <math.h>

#include "common/base/random.h"
#include "tests/ops/reference_experts.h"
#include "tests/ops/rig.h"

static double get(const void *data, enum dtype dtype, int64_t i) {
    float value;
    dtype_convert(&value, DTYPE_FP32, skip_elements(data, dtype, i), dtype, 1);
    return value;
}

static void put(void *data, enum dtype dtype, int64_t i, double value) {
    dtype_convert(skip_elements(data, dtype, i), dtype, &(float){(float)value}, DTYPE_FP32, 1);
}

// In the dtype of the back end `b`. An array that is absent reads as zeros.
#define GET(data, i) ((data) ? get((data), b->dtype, (i)) : 0.0)
#define PUT(data, i, value) put((data), b->dtype, (i), (value))

static float *widened(struct backend *b, const void *data, int64_t count) {
    float *values = NEW(float, count);
    dtype_convert(values, DTYPE_FP32, data, b->dtype, count);
    return values;
}

static void add_scaled(struct backend *b, const struct add_scaled *op) {
    for (int64_t i = 0; i < op->rows * op->width; i++)
        PUT(op->y, i, (op->x ? GET(op->x, i) : 0) + (double)op->scale * GET(op->addend, i));
}

static void gather_rows(struct backend *b, const struct gather_rows *op) {
    for (int64_t r = 0; r < op->rows; r++) {
        int64_t source = op->index ? op->index[r] : r;
        for (int i = 0; i < op->width; i++)
            PUT(op->to, r * op->width + i,
                (source < 0 ? 0 : GET(op->from, source * op->width + i)) +
                    (op->accumulate ? GET(op->to, r * op->width + i) : 0));
    }
}

static void scatter_rows(struct backend *b, const struct scatter_rows *op) {
    enum dtype dtype = op->wide ? DTYPE_FP32 : b->dtype;
    int64_t count = op->rows ? (op->index[op->order[op->rows - 1]] + 1L) * op->width : 0;
    double *sums = NEW(double, count);
    for (int64_t i = 0; i < op->rows * op->width; i++)
        sums[(int64_t)op->index[i / op->width] * op->width + i % op->width] += GET(op->from, i);
    for (int64_t i = 0; i < count; i++)
        put(op->to, dtype, i, get(op->to, dtype, i) + sums[i]);
    free(sums);
}

static void norm(struct backend *b, const struct norm *op) {
    for (int64_t i = 0; op->addend && i < op->rows * op->width; i++)
        PUT(op->sum, i, GET(op->x, i) + GET(op->addend, i));
    float *all = widened(b, op->addend ? op->sum : op->x, op->rows * op->width);
    for (int64_t r = 0; r < op->rows; r++) {
        const float *x = all + r * op->width;
        double mean = 0, variance = op->epsilon;
        for (int i = 0; op->kind == NORM_LAYER && i < op->width; i++)
            mean += (double)x[i] / op->width;
        for (int i = 0; i < op->width; i++)
            variance += (x[i] - mean) * (x[i] - mean) / op->width;
        for (int i = 0; i < op->width; i++)
            PUT(op->y, r * op->width + i,
                (x[i] - mean) / sqrt(variance) * (op->zero_centered + GET(op->weight, i)) +
                    GET(op->bias, i));
        if (op->statistics) {
            op->statistics[2 * r] = (float)mean;
            op->statistics[2 * r + 1] = (float)(1 / sqrt(variance));
        }
    }
    free(all);
}

static void norm_backward(struct backend *b, const struct norm_backward *op) {
    float *x = widened(b, op->x, op->rows * op->width);
    float *dy = widened(b, op->dy, op->rows * op->width);
    for (int64_t r = 0; r < op->rows; r++) {
        double mean = op->statistics[2 * r], inverse = op->statistics[2 * r + 1];
        double d_mean = 0, d_variance = 0;
        for (int64_t i = 0, at = r * op->width; i < op->width; i++, at++) {
            d_mean -= op->kind == NORM_LAYER
                          ? dy[at] * (op->zero_centered + GET(op->weight, i)) * inverse
                          : 0;
            d_variance -= dy[at] * (op->zero_centered + GET(op->weight, i)) * (x[at] - mean) *
                          pow(inverse, 3) / 2;
            if (op->d_weight)
                op->d_weight[i] += (float)(dy[at] * (x[at] - mean) * inverse);
            if (op->d_bias)
                op->d_bias[i] += dy[at];
        }
        for (int64_t i = 0, at = r * op->width; i < op->width; i++, at++)
            PUT(op->dx, at,
                dy[at] * (op->zero_centered + GET(op->weight, i)) * inverse +
                    (d_mean + d_variance * 2 * (x[at] - mean)) / op->width + GET(op->bypass, at));
    }
    free(x);
    free(dy);
}

static double activation(enum activation kind, double x) {
    if (kind == ACTIVATION_RELU)
        return fmax(x, 0);
    if (kind == ACTIVATION_GELU || kind == ACTIVATION_GEGLU)
        return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    return x / (1 + exp(-x));
}

// Where the input of output i is; for a gated kind, its gate.
static int64_t input_of(enum activation kind, int width, int64_t i) {
    return activation_is_gated(kind) ? i + i / width * width : i;
}

static void activate(struct backend *b, const struct activate *op) {
    for (int64_t i = 0; i < op->rows * op->width; i++) {
        int64_t at = input_of(op->kind, op->width, i);
        double up = activation_is_gated(op->kind) ? GET(op->x, at + op->width) : 1;
        PUT(op->y, i, activation(op->kind, GET(op->x, at)) * up);
    }
}

static void activate_backward(struct backend *b, const struct activate_backward *op) {
    const double h = 1e-6;
    for (int64_t i = 0; i < op->rows * op->width; i++) {
        int64_t at = input_of(op->kind, op->width, i);
        double x = GET(op->x, at), dy = GET(op->dy, i);
        double slope = op->kind == ACTIVATION_RELU
                           ? x > 0
                           : (activation(op->kind, x + h) - activation(op->kind, x - h)) / (2 * h);
        if (activation_is_gated(op->kind)) {
            slope *= GET(op->x, at + op->width);
            PUT(op->dx, at + op->width, dy * activation(op->kind, x));
        }
        PUT(op->dx, at, dy * slope);
    }
}

static double dot(const float *x, int64_t x_step, const float *y, int64_t y_step, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)x[i * x_step] * y[i * y_step];
    return sum;
}

static void adapt(struct backend *b, const struct linear *op, const float *x, int64_t index) {
    const struct linear_adapters *all = op->adapters;
    const struct linear_adapter *adapter = &all->items[index];
    float *a = widened(b, adapter->a, (int64_t)all->rank * op->inputs);
    for (int64_t r = 0; r < op->rows; r++) {
        int64_t low = (r * all->count + index) * all->rank;
        for (int64_t k = 0; k < all->rank; k++)
            PUT(all->low_rank, low + k,
                all->scale * dot(x + r * op->inputs, 1, a + k * op->inputs, 1, op->inputs));
        for (int64_t o = 0, at = r * op->y_stride + adapter->first; o < adapter->outputs; o++) {
            double y = GET(op->y, at + o);
            for (int64_t k = 0; k < all->rank; k++)
                y += GET(all->low_rank, low + k) * GET(adapter->b, o * all->rank + k);
            PUT(op->y, at + o, y);
        }
    }
    free(a);
}

static void linear(struct backend *b, const struct linear *op) {
    float *x = widened(b, op->x, op->rows * op->inputs);
    float *weight = widened(b, op->weight, (int64_t)op->outputs * op->inputs);
    for (int64_t r = 0; r < op->rows; r++) {
        for (int64_t o = 0, at = r * op->y_stride; o < op->outputs; o++, at++) {
            double y = dot(x + r * op->inputs, 1, weight + o * op->inputs, 1, op->inputs);
            put(op->y, op->wide ? DTYPE_FP32 : b->dtype, at,
                op->scale * y + GET(op->bias, o) + (op->accumulate ? GET(op->y, at) : 0));
        }
    }
    for (int i = 0; op->adapters && i < op->adapters->count; i++)
        adapt(b, op, x, i);
    int width = activation_is_gated(op->activation) ? op->outputs / 2 : op->outputs;
    if (op->activation != ACTIVATION_NONE)
        activate(b, &(struct activate){op->activation, op->rows, width, op->y, op->activated});
    free(x);
    free(weight);
}

// Adds the adapter's share to `dx`, which is rounded once all are in.
static void adapt_backward(struct backend *b, const struct linear_backward *op, const float *dy,
                           double *dx, int64_t index) {
    const struct linear_adapters *all = op->adapters;
    const struct linear_adapter *adapter = &all->items[index];
    float *up = widened(b, adapter->b, (int64_t)adapter->outputs * all->rank);
    for (int64_t n = 0; n < op->rows * all->rank; n++) {
        int64_t r = n / all->rank, k = n % all->rank;
        int64_t low = (r * all->count + index) * all->rank + k;
        const float *own = dy + r * op->dy_stride + adapter->first;
        PUT(all->d_low_rank, low, dot(own, 1, up + k, all->rank, adapter->outputs));
        for (int64_t o = 0; adapter->d_b && o < adapter->outputs; o++)
            adapter->d_b[o * all->rank + k] += (float)(own[o] * GET(all->low_rank, low));
        double d = all->scale * GET(all->d_low_rank, low);
        for (int64_t i = 0; i < op->inputs; i++) {
            dx[r * op->inputs + i] += d * GET(adapter->a, k * op->inputs + i);
            if (adapter->d_a)
                adapter->d_a[k * op->inputs + i] += (float)(d * GET(op->x, r * op->inputs + i));
        }
    }
    free(up);
}

static void linear_backward(struct backend *b, const struct linear_backward *op) {
    int64_t weights = (int64_t)op->outputs * op->inputs, inputs = op->rows * op->inputs;
    float *x = widened(b, op->d_weight ? op->x : op->dy, op->d_weight ? inputs : 0);
    float *weight = widened(b, op->weight, weights);
    float *dy = widened(b, op->dy, op->rows * op->dy_stride);
    double *dx = NEW(double, inputs);
    for (int i = 0; op->adapters && i < op->adapters->count; i++)
        adapt_backward(b, op, dy, dx, i);
    for (int64_t i = 0; op->dx && i < inputs; i++)
        PUT(op->dx, i,
            op->scale * dot(dy + i / op->inputs * op->dy_stride, 1, weight + i % op->inputs,
                            op->inputs, op->outputs) +
                dx[i] + (op->accumulate ? GET(op->dx, i) : 0));
    for (int64_t i = 0; op->d_weight && i < weights; i++)
        op->d_weight[i] += (float)(op->scale * dot(dy + i / op->inputs, op->dy_stride,
                                                   x + i % op->inputs, op->inputs, op->rows));
    for (int o = 0; op->d_bias && o < op->outputs; o++)
        op->d_bias[o] += (float)dot(dy + o, op->dy_stride, &(float){1}, 0, op->rows);
    if (op->activation != ACTIVATION_NONE)
        activate_backward(b,
                          &(struct activate_backward){op->activation, op->rows, op->inputs,
                                                      op->unactivated, op->dx, op->d_unactivated});
    free(x);
    free(weight);
    free(dy);
    free(dx);
}

static int64_t head_at(const struct attention *op, int64_t row, int head) {
    int per_query = op->gated ? 2 : 1, queries = per_query * op->heads;
    int place = head < op->heads ? per_query * head : queries + head - op->heads;
    return (row * (queries + 2 * op->kv_heads) + place) * op->head_size;
}

static double score_scale(const struct attention *op) {
    return op->scale != 0 ? op->scale : 1 / sqrt(op->head_size);
}

// The factor for element `i` of the output of the query at `query`.
static double gate_at(const struct attention *op, const float *qkv, int64_t query, int i) {
    return op->gated ? 1 / (1 + exp(-(double)qkv[query + op->head_size + i])) : 1;
}

// Multiplies each pair, as a complex number, by cos + i * direction * sin, and a query by its
// growth.
static void rotate(const struct attention *op, int64_t row, int head, int direction, double *x) {
    int half = op->rotary_size / 2;
    for (int i = 0; op->rotations && i < half; i++) {
        const float *turn = op->rotations + ((int64_t)op->positions[row] * half + i) * 2;
        double real = x[i] * turn[0] - x[i + half] * direction * turn[1];
        x[i + half] = x[i] * direction * turn[1] + x[i + half] * turn[0];
        x[i] = real;
    }
    for (int i = 0; op->query_growth != 0 && head < op->heads && i < op->head_size; i++)
        x[i] *= 1 + op->query_growth *
                        log(1 + floor((double)op->positions[row] / op->query_growth_period));
}

// How many heads from `first` on are normed as one vector.
static int normed_together(const struct attention *op, int first) {
    if (!op->norm_across_heads)
        return 1;
    return first < op->heads ? op->heads : op->kv_heads;
}

static void prepare_heads(struct backend *b, const struct attention *op) {
    int size = op->head_size, heads = op->heads + op->kv_heads;
    double *x = NEW(double, (int64_t)op->heads *size);
    for (int64_t n = 0; n < op->rows * heads; n += normed_together(op, (int)(n % heads))) {
        int64_t row = n / heads;
        int first = (int)(n % heads), width = normed_together(op, first) * size;
        const void *weight = first < op->heads ? op->q_norm : op->k_norm;
        double variance = op->epsilon;
        for (int i = 0; i < width; i++) {
            x[i] = GET(op->qkv, head_at(op, row, first + i / size) + i % size);
            variance += x[i] * x[i] / width;
            if (op->unnormed)
                PUT(op->unnormed, n * size + i, x[i]);
        }
        for (int i = 0; weight && i < width; i++)
            x[i] *= (GET(weight, i) + op->norm_offset) / sqrt(variance);
        for (int i = 0; i < width; i += size)
            rotate(op, row, first, 1, x + i);
        for (int i = 0; i < width; i++)
            PUT(op->qkv, head_at(op, row, first + i / size) + i % size, x[i]);
    }
    free(x);
}

// What one query sees: for each key, where it is in `qkv` and its probability.
struct view {
    int count;
    int64_t *keys;
    double *p;
};

static struct view view_of(const struct attention *op, const float *qkv, int64_t row, int head) {
    const struct segment *segment = op->host_segments;
    while (row >= segment->start + segment->length)
        segment++;
    int own = op->positions[row], kv_head = head / (op->heads / op->kv_heads);
    struct view view = {.keys = NEW(int64_t, own + 1), .p = NEW(double, own + 1)};
    double sum = 0;
    for (int position = own; position >= 0 && (!op->window || view.count < op->window);
         position--) {
        int64_t key_row =
            position < segment->past ? segment->source + position : row - own + position;
        int64_t key = head_at(op, key_row, op->heads + kv_head);
        double score = dot(qkv + head_at(op, row, head), 1, qkv + key, 1, op->head_size);
        score = score * score_scale(op) +
                (op->slopes ? (double)op->slopes[head] * (position - own) : 0);
        view.keys[view.count] = key;
        sum += view.p[view.count++] = exp(score);
    }
    for (int j = 0; j < view.count; j++)
        view.p[j] /= sum;
    return view;
}

static void attention(struct backend *b, const struct attention *op) {
    prepare_heads(b, op);
    float *qkv = widened(b, op->qkv, head_at(op, op->rows, 0));
    const float *values = qkv + op->kv_heads * op->head_size; // each is this far after its key
    for (int64_t n = 0; n < op->rows * op->heads; n++) {
        struct view view = view_of(op, qkv, n / op->heads, (int)(n % op->heads));
        int64_t query = head_at(op, n / op->heads, (int)(n % op->heads));
        for (int i = 0; i < op->head_size; i++) {
            double y = 0;
            for (int j = 0; j < view.count; j++)
                y += view.p[j] * values[view.keys[j] + i];
            PUT(op->y, n * op->head_size + i, y * gate_at(op, qkv, query, i));
        }
        free(view.keys);
        free(view.p);
    }
    free(qkv);
}

static void unprepare_heads(struct backend *b, const struct attention_backward *op, double *d_qkv) {
    const struct attention *f = &op->forward;
    int size = f->head_size, heads = f->heads + f->kv_heads;
    for (int64_t n = 0; n < f->rows * heads; n++)
        rotate(f, n / heads, (int)(n % heads), -1, d_qkv + head_at(f, n / heads, (int)(n % heads)));
    for (int64_t n = 0; f->q_norm && n < f->rows * heads;
         n += normed_together(f, (int)(n % heads))) {
        int first = (int)(n % heads), width = normed_together(f, first) * size;
        const void *weight = first < f->heads ? f->q_norm : f->k_norm;
        float *d_weight = first < f->heads ? op->d_q_norm : op->d_k_norm;
        float *x = widened(b, skip_elements(f->unnormed, b->dtype, n * size), width);
        double variance = dot(x, 1, x, 1, width) / width + f->epsilon, d_variance = 0;
        for (int i = 0; i < width; i++) {
            double *d = d_qkv + head_at(f, n / heads, first + i / size) + i % size;
            if (d_weight)
                d_weight[i] += (float)(*d * x[i] / sqrt(variance));
            *d *= GET(weight, i) + f->norm_offset;
            d_variance -= *d * x[i] / (2 * variance * sqrt(variance));
        }
        for (int i = 0; i < width; i++) {
            double *d = d_qkv + head_at(f, n / heads, first + i / size) + i % size;
            *d = *d / sqrt(variance) + d_variance * 2 * x[i] / width;
        }
        free(x);
    }
}

static void attention_backward(struct backend *b, const struct attention_backward *op) {
    const struct attention *f = &op->forward;
    int size = f->head_size, to_value = f->kv_heads * size;
    int64_t count = head_at(f, f->rows, 0);
    float *qkv = widened(b, f->qkv, count), *all_dy = widened(b, op->dy, f->rows * f->heads * size);
    double *d = NEW(double, count);
    for (int64_t n = 0; n < f->rows * f->heads; n++) {
        struct view view = view_of(f, qkv, n / f->heads, (int)(n % f->heads));
        int64_t query = head_at(f, n / f->heads, (int)(n % f->heads));
        float *dy = all_dy + n * size;
        for (int i = 0; f->gated && i < size; i++) {
            double gate = gate_at(f, qkv, query, i);
            for (int j = 0; j < view.count; j++)
                d[query + size + i] +=
                    dy[i] * view.p[j] * qkv[view.keys[j] + to_value + i] * gate * (1 - gate);
            dy[i] = (float)(dy[i] * gate);
        }
        double mean_dp = 0;
        for (int j = 0; j < view.count; j++)
            mean_dp += view.p[j] * dot(dy, 1, qkv + view.keys[j] + to_value, 1, size);
        for (int j = 0; j < view.count; j++) {
            int64_t key = view.keys[j];
            double ds =
                view.p[j] * (dot(dy, 1, qkv + key + to_value, 1, size) - mean_dp) * score_scale(f);
            for (int i = 0; i < size; i++) {
                d[query + i] += ds * qkv[key + i];
                d[key + i] += ds * qkv[query + i];
                d[key + to_value + i] += view.p[j] * dy[i];
            }
        }
        free(view.keys);
        free(view.p);
    }
    unprepare_heads(b, op, d);
    for (int64_t i = 0; i < count; i++)
        PUT(op->d_qkv, i, d[i]);
    free(qkv);
    free(all_dy);
    free(d);
}

static double scaled_logit(const struct distribution *d, int64_t row, int token) {
    return (double)d->logits[row * d->stride + token] * d->inverse_temperature;
}

static void score_tokens(struct backend *b, const struct score_tokens *op) {
    (void)b;
    const struct distribution *d = &op->distribution;
    for (int64_t r = 0; r < d->rows; r++) {
        double sum = 0, entropy = 0;
        for (int i = 0; i < d->vocabulary; i++)
            sum += exp(scaled_logit(d, r, i));
        for (int i = 0; i < d->vocabulary; i++) {
            double p = exp(scaled_logit(d, r, i)) / sum;
            entropy -= p * log(p);
        }
        op->scores[r] = (struct token_score){(float)(scaled_logit(d, r, op->tokens[r]) - log(sum)),
                                             (float)entropy, (float)log(sum)};
    }
}

static void score_tokens_backward(struct backend *b, const struct score_tokens_backward *op) {
    const struct distribution *d = &op->forward.distribution;
    for (int64_t r = 0; r < d->rows; r++) {
        struct token_score score = op->forward.scores[r];
        for (int i = 0; i < d->stride; i++) {
            double log_p = i < d->vocabulary ? scaled_logit(d, r, i) - score.log_sum : -1e9;
            double dz = op->slopes[r].logprob * ((i == op->forward.tokens[r]) - exp(log_p)) -
                        op->slopes[r].entropy * exp(log_p) * (log_p + score.entropy);
            PUT(op->d_logits, r * d->stride + i, dz * d->inverse_temperature);
        }
    }
}

static void adamw(struct backend *b, const struct adamw *op) {
    for (int64_t i = 0; i < op->count; i++) {
        double g = (double)op->gradient_scale * op->gradient[i], rate = op->learning_rate;
        double first = (double)op->beta1 * op->first[i] + (1.0 - op->beta1) * g;
        double second = (double)op->beta2 * op->second[i] + (1.0 - op->beta2) * g * g;
        op->first[i] = (float)first;
        op->second[i] = (float)second;
        op->master[i] = (float)(op->master[i] * (1 - rate * op->weight_decay) -
                                rate * first / op->correction1 /
                                    (sqrt(second / op->correction2) + op->epsilon));
        PUT(op->weights, i, op->master[i]);
    }
}

static void fill_random(struct backend *b, const struct fill_random *op) {
    (void)b;
    for (int64_t i = 0; i < op->count; i++)
        put(op->to, op->dtype, i,
            op->scale * (op->uniform ? 2.0 * random_uniform(op->key, op->first + i) - 1
                                     : random_bell(op->key, op->first + i)));
}

static void convert(struct backend *b, void *to, enum dtype to_dtype, const void *from,
                    enum dtype from_dtype, int64_t count) {
    (void)b;
    dtype_convert(to, to_dtype, from, from_dtype, count);
}

static void blend(struct backend *b, float *to, float keep, const float *from, float take,
                  int64_t count) {
    (void)b;
    for (int64_t i = 0; i < count; i++)
        to[i] = (float)((double)keep * to[i] + (double)take * from[i]);
}

static void sum_squares(struct backend *b, double *total, const float *values, int64_t count) {
    (void)b;
    *total += dot(values, 1, values, 1, count);
}

struct backend *reference_open(enum dtype dtype) {
    struct error error;
    struct backend *b = backend_open(&(struct backend_options){.dtype = dtype}, &error);
    assert_ok(b);
    b->add_scaled = add_scaled;
    b->gather_rows = gather_rows;
    b->scatter_rows = scatter_rows;
    b->norm = norm;
    b->norm_backward = norm_backward;
    b->activate = activate;
    b->activate_backward = activate_backward;
    b->linear = linear;
    b->linear_backward = linear_backward;
    b->attention = attention;
    b->attention_decode = NULL;
    b->attention_backward = attention_backward;
    b->score_tokens = score_tokens;
    b->score_tokens_backward = score_tokens_backward;
    b->sample_tokens = NULL;
    b->adamw = adamw;
    b->fill_random = fill_random;
    b->convert = convert;
    b->blend = blend;
    b->sum_squares = sum_squares;
    reference_install_experts(b);
    return b;
}
