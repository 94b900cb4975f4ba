// The experts' linear maps and their gradients. A task takes some columns of one expert's result,
// and makes them a square block at a time.
#include "common/cpu/kernels/tile.h"

enum { BLOCK = 128, LINE = BLOCK + 16 }; // padding keeps a block's rows in different cache sets

struct workspace {
    float left[BLOCK][LINE], right[BLOCK][LINE];
    float sums[2][BLOCK][LINE]; // the second is for the ups of an activation
};
_Static_assert(sizeof(struct workspace) <= TASK_SCRATCH_BYTES, "a task's scratch holds it");

// An array with `width` elements for each place, or for each row.
struct place_array {
    const void *data;
    int32_t width;
    bool by_row;
};

// y = scale * the sum of the terms x * matrix^T. The second is LoRA's, and may have no width.
struct product {
    struct routing routing;
    int32_t columns;
    struct term {
        struct place_array x;
        const void *matrices; // [experts, columns, x.width]
    } terms[2];
    bool transposed; // the matrices are [experts, x.width, columns]
    float scale;
    void *y, *activated;
};

// For each expert, sums += left^T * right over its places.
struct outer_product {
    struct routing routing;
    struct place_array left, right;
    float *sums; // [experts, left.width, right.width]
};

struct span {
    int32_t first, count;
};

static struct span block_from(int64_t first, int64_t end) {
    return (struct span){(int32_t)first, (int32_t)smaller(BLOCK, end - first)};
}

static void widen_places(float (*to)[LINE], const struct routing *routing, struct place_array from,
                         enum dtype dtype, struct span places, struct span elements) {
    for (int32_t i = 0; i < places.count; i++) {
        int32_t place = places.first + i;
        int64_t row = from.by_row ? routing->origins[place] / routing->chosen : place;
        widen(to[i], element(from.data, dtype, row * from.width + elements.first), dtype,
              elements.count);
    }
}

static void multiply_block(const struct task *task, int32_t expert, struct span places,
                           struct span columns, float (*sums)[LINE]) {
    const struct product *product = task->arguments;
    struct workspace *space = task->scratch;
    memset(sums, 0, places.count * sizeof *sums);
    for (const struct term *term = product->terms; term < product->terms + 2; term++) {
        for (int32_t k = 0; k < term->x.width; k += BLOCK) {
            struct span depth = block_from(k, term->x.width);
            int64_t start = (int64_t)expert * product->columns * term->x.width;
            struct matrix matrix = {element(term->matrices, task->dtype, start), task->dtype,
                                    product->transposed ? product->columns : term->x.width};
            if (product->transposed)
                matrix_copy(space->right[0], LINE, matrix_from(matrix, k, columns.first),
                            depth.count, columns.count);
            else
                matrix_transpose(space->right[0], LINE, matrix_from(matrix, columns.first, k),
                                 columns.count, depth.count);
            widen_places(space->left, &product->routing, term->x, task->dtype, places, depth);
            tiles_multiply(&(struct tiles){.rows = places.count,
                                           .columns = columns.count,
                                           .depth = depth.count,
                                           .a = space->left[0],
                                           .a_stride = LINE,
                                           .a_step = 1,
                                           .b = space->right[0],
                                           .b_stride = LINE,
                                           .c = sums[0],
                                           .c_stride = LINE,
                                           .resume = true});
        }
    }
}

// Stores the sums in y if there is one, and leaves them as they would be read from there.
static void store_block(const struct task *task, struct span places, struct span columns,
                        float (*sums)[LINE]) {
    const struct product *product = task->arguments;
    float unkept[BLOCK];
    for (int32_t i = 0; i < places.count; i++) {
        int64_t at = (int64_t)(places.first + i) * product->columns + columns.first;
        void *to = product->y ? element(product->y, task->dtype, at) : unkept;
        for (int32_t j = 0; j < columns.count; j += LANES)
            store(to, task->dtype, j, product->scale * load_floats(&sums[i][j]));
        widen(sums[i], to, task->dtype, columns.count);
    }
}

static void activate_block(const struct task *task, struct span places, struct span columns) {
    const struct product *product = task->arguments;
    const struct workspace *space = task->scratch;
    for (int32_t i = 0; i < places.count; i++) {
        int64_t place = places.first + i, at = place * (product->columns / 2) + columns.first;
        float weight = product->routing.weights[product->routing.origins[place]];
        for (int32_t j = 0; j < columns.count; j += LANES) {
            floats gate = load_floats(&space->sums[0][i][j]);
            floats up = load_floats(&space->sums[1][i][j]);
            store(product->activated, task->dtype, at + j, weight * (gate * sigmoid(gate) * up));
        }
    }
}

static int32_t part_width(const struct product *product) {
    return product->activated ? product->columns / 2 : product->columns;
}

static void product_task(const struct task *task) {
    const struct product *product = task->arguments;
    struct workspace *space = task->scratch;
    int32_t width = part_width(product), across = (int32_t)divide_up(width, BLOCK);
    int32_t expert = (int32_t)(task->first / across), end = product->routing.starts[expert + 1];
    struct span columns = block_from(task->first % across * BLOCK, width);
    for (int32_t first = product->routing.starts[expert]; first < end; first += BLOCK) {
        struct span places = block_from(first, end);
        for (int32_t part = 0; part * width < product->columns; part++) {
            struct span own = {columns.first + part * width, columns.count};
            multiply_block(task, expert, places, own, space->sums[part]);
            store_block(task, places, own, space->sums[part]);
        }
        if (product->activated)
            activate_block(task, places, columns);
    }
}

static void multiply(struct backend *backend, struct product product) {
    pool_run(cpu_of(backend)->pool, product_task, &product,
             product.routing.experts * divide_up(part_width(&product), BLOCK), 1);
}

// Makes the x of the product's second term from that of its first, and then the product.
static void multiply_adapted(struct backend *backend, struct product product, const void *matrices,
                             float scale) {
    multiply(backend, (struct product){.routing = product.routing,
                                       .columns = product.terms[1].x.width,
                                       .terms = {{product.terms[0].x, matrices}},
                                       .transposed = product.transposed,
                                       .scale = scale,
                                       .y = (void *)product.terms[1].x.data});
    if (product.y || product.activated)
        multiply(backend, product);
}

static void add_outer_block(const struct task *task, int32_t expert, struct span rows,
                            struct span columns) {
    const struct outer_product *product = task->arguments;
    const struct routing *routing = &product->routing;
    struct workspace *space = task->scratch;
    int32_t start = routing->starts[expert], end = routing->starts[expert + 1];
    if (start == end)
        return;
    for (int32_t first = start; first < end; first += BLOCK) {
        struct span places = block_from(first, end);
        widen_places(space->left, routing, product->left, task->dtype, places, rows);
        widen_places(space->right, routing, product->right, task->dtype, places, columns);
        tiles_multiply(&(struct tiles){.rows = rows.count,
                                       .columns = columns.count,
                                       .depth = places.count,
                                       .a = space->left[0],
                                       .a_stride = 1,
                                       .a_step = LINE,
                                       .b = space->right[0],
                                       .b_stride = LINE,
                                       .c = space->sums[0][0],
                                       .c_stride = LINE,
                                       .resume = first > start});
    }
    for (int32_t i = 0; i < rows.count; i++) {
        int64_t row = (int64_t)expert * product->left.width + rows.first + i;
        float *to = product->sums + row * product->right.width + columns.first;
        for (int32_t j = 0; j < columns.count; j += LANES)
            store_floats(to + j, load_floats(to + j) + load_floats(&space->sums[0][i][j]));
    }
}

static void outer_product_task(const struct task *task) {
    const struct outer_product *product = task->arguments;
    int64_t across = divide_up(product->right.width, BLOCK);
    struct span columns = block_from(task->first % across * BLOCK, product->right.width);
    for (int32_t row = 0; row < product->left.width; row += BLOCK)
        add_outer_block(task, (int32_t)(task->first / across), block_from(row, product->left.width),
                        columns);
}

static void add_gradient(struct backend *backend, struct outer_product product) {
    if (product.sums)
        pool_run(cpu_of(backend)->pool, outer_product_task, &product,
                 product.routing.experts * divide_up(product.right.width, BLOCK), 1);
}

static void grouped_linear(struct backend *backend, const struct grouped_linear *op) {
    const struct grouped_adapter *adapter = &op->adapter;
    struct place_array x = {op->x, op->inputs, op->x_by_row};
    struct place_array low_rank = {adapter->low_rank, adapter->rank, false};
    multiply_adapted(backend,
                     (struct product){.routing = op->routing,
                                      .columns = op->outputs,
                                      .terms = {{x, op->weight}, {low_rank, adapter->b}},
                                      .scale = 1,
                                      .y = op->y,
                                      .activated = op->activated},
                     adapter->a, adapter->scale);
}

static void grouped_linear_backward(struct backend *backend,
                                    const struct grouped_linear_backward *op) {
    const struct grouped_adapter *adapter = &op->adapter;
    struct place_array x = {op->x, op->inputs, op->x_by_row};
    struct place_array dy = {op->dy, op->outputs, op->dy_by_row};
    struct place_array low_rank = {adapter->low_rank, adapter->rank, false};
    struct place_array d_low_rank = {adapter->d_low_rank, adapter->rank, false};
    multiply_adapted(backend,
                     (struct product){.routing = op->routing,
                                      .columns = op->inputs,
                                      .terms = {{dy, op->weight}, {d_low_rank, adapter->a}},
                                      .transposed = true,
                                      .scale = 1,
                                      .y = op->dx},
                     adapter->b, adapter->scale);
    add_gradient(backend, (struct outer_product){op->routing, dy, x, op->d_weight});
    add_gradient(backend, (struct outer_product){op->routing, dy, low_rank, adapter->d_b});
    add_gradient(backend, (struct outer_product){op->routing, d_low_rank, x, adapter->d_a});
}

void AT_LEVEL(install_grouped)(struct backend *backend) {
    backend->grouped_linear = grouped_linear;
    backend->grouped_linear_backward = grouped_linear_backward;
}
