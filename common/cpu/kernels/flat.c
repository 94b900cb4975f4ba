// Operations on flat arrays: the optimizer and what goes with it.
#include "common/base/random.h"
#include "common/cpu/kernels/kernels.h"

enum { FLAT_GRAIN = 4 * TASK_ELEMENTS };

static void adamw_task(const struct task *task) {
    const struct adamw op = *(const struct adamw *)task->arguments;
    float decay = 1 - op.learning_rate * op.weight_decay;
    for (int64_t i = task->first; i < task->end; i += LANES) {
        floats g = op.gradient_scale * load_floats(op.gradient + i);
        floats first = op.beta1 * load_floats(op.first + i) + (1 - op.beta1) * g;
        floats second = op.beta2 * load_floats(op.second + i) + (1 - op.beta2) * g * g;
        floats step = op.learning_rate * (first / op.correction1) /
                      (square_root(second / op.correction2) + op.epsilon);
        floats master = load_floats(op.master + i) * decay - step;
        store_floats(op.first + i, first);
        store_floats(op.second + i, second);
        store_floats(op.master + i, master);
        store(op.weights, task->dtype, i, master);
    }
}

static void adamw(struct backend *backend, const struct adamw *op) {
    pool_run(cpu_of(backend)->pool, adamw_task, op, op->count, FLAT_GRAIN);
}

static void fill_random_task(const struct task *task) {
    const struct fill_random op = *(const struct fill_random *)task->arguments;
    for (int64_t i = task->first; i < task->end; i += LANES) {
        floats noise = {0};
        for (int lane = 0; lane < LANES; lane++) {
            uint64_t counter = op.first + i + lane;
            noise[lane] =
                op.uniform ? 2 * random_uniform(op.key, counter) - 1 : random_bell(op.key, counter);
        }
        store(op.to, op.dtype, i, op.scale * noise);
    }
}

static void fill_random(struct backend *backend, const struct fill_random *op) {
    pool_run(cpu_of(backend)->pool, fill_random_task, op, op->count, FLAT_GRAIN);
}

struct conversion {
    void *to;
    const void *from;
    enum dtype to_dtype, from_dtype;
};

static void convert_task(const struct task *task) {
    const struct conversion op = *(const struct conversion *)task->arguments;
    for (int64_t i = task->first; i < task->end; i += LANES)
        store(op.to, op.to_dtype, i, load(op.from, op.from_dtype, i));
}

static void convert(struct backend *backend, void *to, enum dtype to_dtype, const void *from,
                    enum dtype from_dtype, int64_t count) {
    INVARIANT(count % 8 == 0); // a GPU would leave the rest
    struct conversion op = {to, from, to_dtype, from_dtype};
    pool_run(cpu_of(backend)->pool, convert_task, &op, count, FLAT_GRAIN);
}

struct mixture {
    float *to;
    const float *from;
    float keep, take;
};

static void blend_task(const struct task *task) {
    const struct mixture op = *(const struct mixture *)task->arguments;
    for (int64_t i = task->first; i < task->end; i += LANES)
        store_floats(op.to + i,
                     op.keep * load_floats(op.to + i) + op.take * load_floats(op.from + i));
}

static void blend(struct backend *backend, float *to, float keep, const float *from, float take,
                  int64_t count) {
    struct mixture op = {to, from, keep, take};
    pool_run(cpu_of(backend)->pool, blend_task, &op, count, FLAT_GRAIN);
}

struct squares {
    const float *values;
    double *sums; // of each task
};

// In fp64, where the square of no finite fp32 overflows.
static void squares_task(const struct task *task) {
    const struct squares *op = task->arguments;
    double lanes[8] = {0}, sum = 0;
    for (int64_t i = task->first; i < task->end; i += 8)
        for (int lane = 0; lane < 8; lane++)
            lanes[lane] += (double)op->values[i + lane] * op->values[i + lane];
    for (int lane = 0; lane < 8; lane++)
        sum += lanes[lane];
    op->sums[task->first / FLAT_GRAIN] = sum;
}

static void sum_squares(struct backend *backend, double *total, const float *values,
                        int64_t count) {
    int64_t tasks = divide_up(count, FLAT_GRAIN);
    struct squares op = {values, NEW(double, tasks)};
    pool_run(cpu_of(backend)->pool, squares_task, &op, count, FLAT_GRAIN);
    for (int64_t i = 0; i < tasks; i++)
        *total += op.sums[i];
    free(op.sums);
}

void AT_LEVEL(install_flat)(struct backend *backend) {
    backend->adamw = adamw;
    backend->fill_random = fill_random;
    backend->convert = convert;
    backend->blend = blend;
    backend->sum_squares = sum_squares;
}
