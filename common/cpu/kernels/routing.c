// Choosing each row's experts, and the experts' other operations that go row by row.
#include <math.h>

#include "common/cpu/kernels/kernels.h"

static float sum_exponentials(const float *logits, int32_t experts, float top) {
    float sum = 0;
    for (int32_t expert = 0; expert < experts; expert++)
        sum += expf(logits[expert] - top);
    return sum;
}

static void choose_task(const struct task *task) {
    const struct route *op = task->arguments;
    const int32_t experts = op->routing.experts, chosen = op->routing.chosen;
    for (int64_t row = task->first; row < task->end; row++) {
        const float *logits = op->logits + row * op->stride;
        int32_t *choices = op->routing.choices + row * chosen;
        float *weights = op->routing.weights + row * chosen;
        bool taken[MAX_EXPERTS] = {0};
        float total = 0;
        for (int32_t rank = 0; rank < chosen; rank++) {
            int32_t best = -1;
            for (int32_t expert = 0; expert < experts; expert++)
                if (!taken[expert] && (best < 0 || logits[expert] > logits[best]))
                    best = expert;
            taken[best] = true;
            choices[rank] = best;
            weights[rank] = expf(logits[best] - logits[choices[0]]);
            total += weights[rank];
        }
        if (!op->normalize)
            total = sum_exponentials(logits, experts, logits[choices[0]]);
        for (int32_t rank = 0; rank < chosen; rank++)
            weights[rank] /= total;
    }
}

static void route(struct backend *backend, const struct route *op) {
    const struct routing *routing = &op->routing;
    for_rows(backend, choose_task, op, routing->rows, (int64_t)routing->experts * routing->chosen);

    int32_t places = (int32_t)routing_places(routing), next[MAX_EXPERTS] = {0};
    for (int32_t choice = 0; choice < places; choice++)
        next[routing->choices[choice]]++;
    routing->starts[0] = 0;
    for (int32_t expert = 0; expert < routing->experts; expert++) {
        routing->starts[expert + 1] = routing->starts[expert] + next[expert];
        if (op->tally) {
            op->tally->experts++;
            op->tally->touched += next[expert] > 0;
        }
        next[expert] = routing->starts[expert];
    }
    for (int32_t choice = 0; choice < places; choice++) {
        routing->places[choice] = next[routing->choices[choice]]++;
        routing->origins[routing->places[choice]] = choice;
    }
}

// d_logit = probability * (d_weight - the sum of weight * d_weight), with no d_weight for an expert
// that was not chosen.
static void route_backward_task(const struct task *task) {
    const struct route_backward *op = task->arguments;
    const struct route *forward = &op->forward;
    const int32_t experts = forward->routing.experts, chosen = forward->routing.chosen;
    float *d_logits = task->scratch;
    for (int64_t row = task->first; row < task->end; row++) {
        const int32_t *choices = forward->routing.choices + row * chosen;
        const float *weights = forward->routing.weights + row * chosen;
        const float *d_weights = op->d_weights + row * chosen;
        const float *logits = forward->logits + row * forward->stride;
        float mean = 0, top = logits[choices[0]];
        for (int32_t rank = 0; rank < chosen; rank++)
            mean += weights[rank] * d_weights[rank];

        memset(d_logits, 0, forward->stride * sizeof(float));
        if (!forward->normalize) {
            float factor = -mean / sum_exponentials(logits, experts, top);
            for (int32_t expert = 0; expert < experts; expert++)
                d_logits[expert] = expf(logits[expert] - top) * factor;
        }
        for (int32_t rank = 0; rank < chosen; rank++)
            d_logits[choices[rank]] = weights[rank] * (d_weights[rank] - mean);
        narrow(element(op->d_logits, task->dtype, row * forward->stride), task->dtype, d_logits,
               forward->stride);
    }
}

static void route_backward(struct backend *backend, const struct route_backward *op) {
    for_rows(backend, route_backward_task, op, op->forward.routing.rows, op->forward.stride);
}

static void activate_backward_task(const struct task *task) {
    const struct grouped_activate_backward op =
        *(const struct grouped_activate_backward *)task->arguments;
    const enum dtype dtype = task->dtype;
    for (int64_t place = task->first; place < task->end; place++) {
        int32_t origin = op.routing.origins[place];
        floats d_weight = splat(0);
        for (int i = 0; i < op.width; i += LANES) {
            int64_t at = place * 2 * op.width + i;
            floats gate = load(op.y, dtype, at), up = load(op.y, dtype, at + op.width);
            floats open = sigmoid(gate), d = load(op.d_activated, dtype, place * op.width + i);
            d_weight += d * gate * open * up;
            d *= op.routing.weights[origin];
            store(op.dy, dtype, at, d * up * open * (1.0F + gate * (1.0F - open)));
            store(op.dy, dtype, at + op.width, d * gate * open);
        }
        op.d_weights[origin] = sum_of_lanes(d_weight);
    }
}

static void grouped_activate_backward(struct backend *backend,
                                      const struct grouped_activate_backward *op) {
    for_rows(backend, activate_backward_task, op, routing_places(&op->routing), op->width);
}

static void combine_task(const struct task *task) {
    const struct combine op = *(const struct combine *)task->arguments;
    const enum dtype dtype = task->dtype;
    for (int64_t row = task->first; row < task->end; row++) {
        const int32_t *places = op.routing.places + row * op.routing.chosen;
        floats open = sigmoid(splat(op.shared ? op.gates[row * op.gate_stride] : 0));
        for (int i = 0; i < op.width; i += LANES) {
            floats sum = op.accumulate ? load(op.y, dtype, row * op.width + i) : splat(0);
            for (int32_t rank = 0; rank < op.routing.chosen; rank++)
                sum += load(op.x, dtype, (int64_t)places[rank] * op.width + i);
            if (op.shared)
                sum += open * load(op.shared, dtype, row * op.width + i);
            store(op.y, dtype, row * op.width + i, sum);
        }
    }
}

static void combine(struct backend *backend, const struct combine *op) {
    for_rows(backend, combine_task, op, op->routing.rows, (int64_t)op->width * op->routing.chosen);
}

static void combine_backward_task(const struct task *task) {
    const struct combine_backward op = *(const struct combine_backward *)task->arguments;
    const enum dtype dtype = task->dtype;
    for (int64_t row = task->first; row < task->end; row++) {
        floats open = sigmoid(splat(op.gates[row * op.gate_stride])), d_open = splat(0);
        for (int64_t at = row * op.width; at < (row + 1) * op.width; at += LANES) {
            floats d = load(op.dy, dtype, at);
            d_open += d * load(op.shared, dtype, at);
            store(op.d_shared, dtype, at, d * open);
        }
        float d_gate = sum_of_lanes(d_open) * open[0] * (1 - open[0]);
        dtype_convert(element(op.d_gates, dtype, row * op.gate_stride), dtype, &d_gate, DTYPE_FP32,
                      1);
    }
}

static void combine_backward(struct backend *backend, const struct combine_backward *op) {
    for_rows(backend, combine_backward_task, op, op->rows, op->width);
}

void AT_LEVEL(install_routing)(struct backend *backend) {
    backend->route = route;
    backend->route_backward = route_backward;
    backend->grouped_activate_backward = grouped_activate_backward;
    backend->combine = combine;
    backend->combine_backward = combine_backward;
}
