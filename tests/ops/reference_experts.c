// The experts' operations, element by element and sharing no arithmetic with any back end.
#include "tests/ops/reference_experts.h"

#include <math.h>

#include "tests/ops/rig.h"

static double get(struct backend *b, const void *data, int64_t i) {
    float value;
    dtype_convert(&value, DTYPE_FP32, skip_elements(data, b->dtype, i), b->dtype, 1);
    return value;
}

static void put(struct backend *b, void *data, int64_t i, double value) {
    dtype_convert(skip_elements(data, b->dtype, i), b->dtype, &(float){(float)value}, DTYPE_FP32,
                  1);
}

static double logistic(double x) {
    return 1 / (1 + exp(-x));
}

static int32_t rank_of(const float *logits, int32_t experts, int32_t expert) {
    int32_t rank = 0;
    for (int32_t e = 0; e < experts; e++)
        rank += logits[e] > logits[expert] || (logits[e] == logits[expert] && e < expert);
    return rank;
}

// Of every expert, whether it was chosen or not.
static void probabilities(const struct route *op, int64_t row, double *to) {
    const struct routing *r = &op->routing;
    const float *logits = op->logits + row * op->stride;
    double total = 0;
    for (int32_t e = 0; e < r->experts; e++) {
        bool counts = !op->normalize || rank_of(logits, r->experts, e) < r->chosen;
        to[e] = counts ? exp((double)logits[e]) : 0;
        total += to[e];
    }
    for (int32_t e = 0; e < r->experts; e++)
        to[e] /= total;
}

static void route(struct backend *b, const struct route *op) {
    (void)b;
    const struct routing *r = &op->routing;
    for (int64_t row = 0; row < r->rows; row++) {
        double all[MAX_EXPERTS];
        probabilities(op, row, all);
        for (int32_t e = 0; e < r->experts; e++) {
            int32_t rank = rank_of(op->logits + row * op->stride, r->experts, e);
            if (rank < r->chosen) {
                r->choices[row * r->chosen + rank] = e;
                r->weights[row * r->chosen + rank] = (float)all[e];
            }
        }
    }
    int32_t place = 0;
    for (int32_t e = 0; e <= r->experts; e++) {
        r->starts[e] = place;
        for (int32_t choice = 0; choice < routing_places(r); choice++) {
            if (r->choices[choice] == e) {
                r->origins[place] = choice;
                r->places[choice] = place++;
            }
        }
        if (op->tally && e < r->experts) {
            op->tally->experts++;
            op->tally->touched += place > r->starts[e];
        }
    }
}

// By the whole Jacobian of the softmax.
static void route_backward(struct backend *b, const struct route_backward *op) {
    const struct routing *r = &op->forward.routing;
    for (int64_t row = 0; row < r->rows; row++) {
        double all[MAX_EXPERTS];
        probabilities(&op->forward, row, all);
        for (int32_t e = 0; e < op->forward.stride; e++) {
            double sum = 0;
            for (int64_t i = row * r->chosen; e < r->experts && i < (row + 1) * r->chosen; i++)
                sum += op->d_weights[i] * all[r->choices[i]] * ((r->choices[i] == e) - all[e]);
            put(b, op->d_logits, row * op->forward.stride + e, sum);
        }
    }
}

// A row or a column of a matrix.
struct line {
    const void *data;
    int64_t first, step;
};

static double dot(struct backend *b, struct line one, struct line other, int32_t count) {
    double sum = 0;
    for (int32_t i = 0; i < count; i++)
        sum += get(b, one.data, one.first + i * one.step) *
               get(b, other.data, other.first + i * other.step);
    return sum;
}

static struct line row_of(const void *matrix, int64_t row, int32_t width) {
    return (struct line){matrix, row * width, 1};
}

static struct line column_of(const void *matrix, int64_t first_row, int32_t width, int32_t column) {
    return (struct line){matrix, first_row * width + column, width};
}

static void grouped_linear(struct backend *b, const struct grouped_linear *op) {
    const struct routing *r = &op->routing;
    const struct grouped_adapter *lora = &op->adapter;
    float *y = NEW(float, op->outputs);
    for (int64_t choice = 0; choice < routing_places(r); choice++) {
        int64_t e = r->choices[choice], place = r->places[choice];
        struct line x = row_of(op->x, op->x_by_row ? choice / r->chosen : place, op->inputs);
        for (int32_t i = 0; i < lora->rank; i++)
            put(b, lora->low_rank, place * lora->rank + i,
                lora->scale *
                    dot(b, x, row_of(lora->a, e * lora->rank + i, op->inputs), op->inputs));
        for (int32_t i = 0; i < op->outputs; i++) {
            int64_t output = e * op->outputs + i;
            put(b, y, i,
                dot(b, x, row_of(op->weight, output, op->inputs), op->inputs) +
                    dot(b, row_of(lora->low_rank, place, lora->rank),
                        row_of(lora->b, output, lora->rank), lora->rank));
            if (op->y)
                put(b, op->y, place * op->outputs + i, get(b, y, i));
        }
        for (int32_t i = 0, width = op->outputs / 2; op->activated && i < width; i++)
            put(b, op->activated, place * width + i,
                r->weights[choice] * get(b, y, i) * logistic(get(b, y, i)) * get(b, y, width + i));
    }
    free(y);
}

// Adds left^T * right to an expert's [rows, columns].
static void add_outer(struct backend *b, float *sums, int64_t expert, struct line left,
                      int32_t rows, struct line right, int32_t columns) {
    for (int32_t i = 0; sums && i < rows; i++)
        for (int32_t j = 0; j < columns; j++)
            sums[(expert * rows + i) * columns + j] +=
                (float)(get(b, left.data, left.first + i) * get(b, right.data, right.first + j));
}

static void grouped_linear_backward(struct backend *b, const struct grouped_linear_backward *op) {
    const struct routing *r = &op->routing;
    const struct grouped_adapter *lora = &op->adapter;
    for (int64_t choice = 0; choice < routing_places(r); choice++) {
        int64_t e = r->choices[choice], place = r->places[choice], row = choice / r->chosen;
        struct line x = row_of(op->x, op->x_by_row ? row : place, op->inputs);
        struct line dy = row_of(op->dy, op->dy_by_row ? row : place, op->outputs);
        struct line low_rank = row_of(lora->low_rank, place, lora->rank);
        struct line d_low_rank = row_of(lora->d_low_rank, place, lora->rank);
        for (int32_t i = 0; i < lora->rank; i++)
            put(b, lora->d_low_rank, place * lora->rank + i,
                lora->scale *
                    dot(b, dy, column_of(lora->b, e * op->outputs, lora->rank, i), op->outputs));
        for (int32_t i = 0; i < op->inputs; i++)
            put(b, op->dx, place * op->inputs + i,
                dot(b, dy, column_of(op->weight, e * op->outputs, op->inputs, i), op->outputs) +
                    dot(b, d_low_rank, column_of(lora->a, e * lora->rank, op->inputs, i),
                        lora->rank));
        add_outer(b, op->d_weight, e, dy, op->outputs, x, op->inputs);
        add_outer(b, lora->d_b, e, dy, op->outputs, low_rank, lora->rank);
        add_outer(b, lora->d_a, e, d_low_rank, lora->rank, x, op->inputs);
    }
}

static void grouped_activate_backward(struct backend *b,
                                      const struct grouped_activate_backward *op) {
    const struct routing *r = &op->routing;
    for (int64_t choice = 0; choice < routing_places(r); choice++) {
        int64_t place = r->places[choice];
        double d_weight = 0;
        for (int32_t i = 0; i < op->width; i++) {
            int64_t at = place * 2 * op->width + i;
            double gate = get(b, op->y, at), up = get(b, op->y, at + op->width), s = logistic(gate);
            double d = get(b, op->d_activated, place * op->width + i);
            d_weight += d * gate * s * up;
            put(b, op->dy, at, r->weights[choice] * d * up * (s + gate * s * (1 - s)));
            put(b, op->dy, at + op->width, r->weights[choice] * d * gate * s);
        }
        op->d_weights[choice] = (float)d_weight;
    }
}

static void combine(struct backend *b, const struct combine *op) {
    const struct routing *r = &op->routing;
    for (int64_t at = 0; at < r->rows * op->width; at++) {
        int64_t row = at / op->width;
        double sum = op->accumulate ? get(b, op->y, at) : 0;
        for (int64_t choice = row * r->chosen; choice < (row + 1) * r->chosen; choice++)
            sum += get(b, op->x, (int64_t)r->places[choice] * op->width + at % op->width);
        if (op->shared)
            sum += logistic(op->gates[row * op->gate_stride]) * get(b, op->shared, at);
        put(b, op->y, at, sum);
    }
}

static void combine_backward(struct backend *b, const struct combine_backward *op) {
    for (int64_t row = 0; row < op->rows; row++) {
        double s = logistic(op->gates[row * op->gate_stride]);
        for (int64_t at = row * op->width; at < (row + 1) * op->width; at++)
            put(b, op->d_shared, at, s * get(b, op->dy, at));
        put(b, op->d_gates, row * op->gate_stride,
            s * (1 - s) *
                dot(b, row_of(op->dy, row, op->width), row_of(op->shared, row, op->width),
                    op->width));
    }
}

void reference_install_experts(struct backend *b) {
    b->route = route;
    b->route_backward = route_backward;
    b->grouped_linear = grouped_linear;
    b->grouped_linear_backward = grouped_linear_backward;
    b->grouped_activate_backward = grouped_activate_backward;
    b->combine = combine;
    b->combine_backward = combine_backward;
}
