// Linear layers: three matrix products, all made by one routine.
//
// A task makes one block of c = a * b. It widens a slab of a's rows, which stays in the level 2
// cache. Then it widens one narrow panel of b after another into the level 1 cache, and runs each
// strip of the slab against the panel, while the next panel is prefetched. The fewer the rows, the
// deeper the slab: in decoding it has the whole depth, and the weights stream by in their own
// order.
#include "common/cpu/kernels/tile.h"

enum {
    BLOCK_ROWS = 192,
    BLOCK_COLUMNS = 512,
    PANEL_DEPTH = TILE_COLUMNS > 16 ? 128 : 256,
    SLAB_FLOATS = BLOCK_ROWS * 256,
    SLAB_PADDING = 16, // after each row, to keep a strip's rows out of each other's cache sets
    TASKS_PER_THREAD = 4,
    CACHE_LINE_BYTES = 64
};

struct workspace {
    float panel[PANEL_DEPTH][TILE_COLUMNS];
    float slab[SLAB_FLOATS + BLOCK_ROWS * SLAB_PADDING];
    float sums[BLOCK_ROWS * BLOCK_COLUMNS]; // [panel][row][TILE_COLUMNS]
};
_Static_assert(sizeof(struct workspace) <= TASK_SCRATCH_BYTES, "a task's scratch holds it");

// c = scale * a * b + bias, plus the old c when accumulating.
struct product {
    int64_t rows, columns, depth;
    struct matrix a, b; // [rows, depth] and [depth, columns], unless stored transposed
    bool a_transposed, b_transposed;
    float scale;
    const void *bias;
    struct matrix c;
    bool accumulate;
    int64_t block_rows, block_columns;
};

struct block {
    int64_t row, column;
    int rows, columns;
    int strips, strip_rows; // strips are of equal height, since a thin one would be slow
    int64_t slab_start;
    int slab_depth;
};

// A strip takes strip_rows * (slab_depth + SLAB_PADDING) floats, in the order in which a is stored.
static void fill_slab(const struct product *product, const struct block *block, float *slab) {
    int64_t stride = block->slab_depth + SLAB_PADDING;
    if (!product->a_transposed) {
        matrix_copy(slab, stride, matrix_from(product->a, block->row, block->slab_start),
                    block->rows, block->slab_depth);
        return;
    }
    float line[BLOCK_ROWS + 8] = {0};
    for (int k = 0; k < block->slab_depth; k++) {
        struct matrix from = matrix_from(product->a, block->slab_start + k, block->row);
        widen(line, from.data, from.dtype, block->rows);
        // What is copied beyond a strip's height is overwritten at the next depth.
        for (int row = 0; row < block->rows; row += block->strip_rows)
            memcpy(slab + row * stride + k * block->strip_rows, line + row, 8 * sizeof(float));
    }
}

static struct matrix panel_source(const struct product *product, int64_t k, int64_t column) {
    return product->b_transposed ? matrix_from(product->b, column, k)
                                 : matrix_from(product->b, k, column);
}

// Gives one strip its share of prefetching the next columns' panel at depth k.
static void look_ahead(const struct product *product, const struct block *block, int64_t k,
                       int64_t column, int strip, struct tiles *tiles) {
    int64_t bytes = dtype_bytes(product->b.dtype);
    tiles->ahead = NULL;
    tiles->ahead_step = 0;
    if (column + TILE_COLUMNS > product->columns)
        return;
    if (!product->b_transposed) {
        for (int row = strip; row < tiles->depth; row += block->strips)
            for (int64_t i = 0; i < TILE_COLUMNS; i += CACHE_LINE_BYTES / bytes)
                __builtin_prefetch(panel_source(product, k + row, column + i).data, 0, 2);
    } else if (block->slab_depth == product->b.stride) { // the columns are one run of memory
        tiles->ahead_step = divide_up(TILE_COLUMNS * bytes, block->strips);
        tiles->ahead = (const char *)panel_source(product, 0, column).data +
                       k * TILE_COLUMNS * bytes + strip * tiles->depth * tiles->ahead_step;
    } else if (strip < TILE_COLUMNS) {
        tiles->ahead = panel_source(product, k, column + strip).data;
        tiles->ahead_step = bytes;
    }
}

// Carries the sums of one panel's columns through the slab.
static void multiply_slab(const struct product *product, const struct block *block, int column,
                          struct workspace *space) {
    int columns = (int)smaller(TILE_COLUMNS, block->columns - column);
    int64_t stride = block->slab_depth + SLAB_PADDING;
    struct tiles tiles = {.columns = TILE_COLUMNS,
                          .a_stride = product->a_transposed ? 1 : stride,
                          .a_step = product->a_transposed ? block->strip_rows : 1,
                          .b = space->panel[0],
                          .b_stride = TILE_COLUMNS,
                          .c_stride = TILE_COLUMNS};
    for (int done = 0; done < block->slab_depth; done += PANEL_DEPTH) {
        int64_t k = block->slab_start + done;
        tiles.depth = (int)smaller(PANEL_DEPTH, block->slab_depth - done);
        tiles.resume = k > 0;
        struct matrix source = panel_source(product, k, block->column + column);
        if (product->b_transposed)
            matrix_transpose(space->panel[0], TILE_COLUMNS, source, columns, tiles.depth);
        else
            matrix_copy(space->panel[0], TILE_COLUMNS, source, tiles.depth, columns);

        for (int strip = 0, row = 0; row < block->rows; strip++, row += block->strip_rows) {
            tiles.rows = (int)smaller(block->strip_rows, block->rows - row);
            tiles.a = space->slab + row * stride + done * tiles.a_step;
            tiles.c = space->sums + column * block->rows + row * TILE_COLUMNS;
            look_ahead(product, block, k, block->column + column + TILE_COLUMNS, strip, &tiles);
            tiles_multiply(&tiles);
        }
    }
}

static void store_block(const struct product *product, const struct block *block, const float *sums,
                        enum dtype bias_dtype) {
    const struct product p = *product;
    const int rows = block->rows, columns = block->columns;
    const void *bias = p.bias ? element(p.bias, bias_dtype, block->column) : NULL;
    for (int row = 0; row < rows; row++) {
        void *c = (void *)matrix_from(p.c, block->row + row, block->column).data;
        for (int i = 0; i < columns; i += LANES) {
            int within = i % TILE_COLUMNS;
            floats x =
                p.scale * load_floats(sums + (i - within) * rows + row * TILE_COLUMNS + within);
            if (bias)
                x += load(bias, bias_dtype, i);
            if (p.accumulate)
                x += load(c, p.c.dtype, i);
            store(c, p.c.dtype, i, x);
        }
    }
}

static void block_task(const struct task *task) {
    const struct product *product = task->arguments;
    struct workspace *space = task->scratch;
    int64_t blocks_down = divide_up(product->rows, product->block_rows);
    struct block block = {.row = task->first % blocks_down * product->block_rows,
                          .column = task->first / blocks_down * product->block_columns};
    block.rows = (int)smaller(product->block_rows, product->rows - block.row);
    block.columns = (int)smaller(product->block_columns, product->columns - block.column);
    block.strips = (int)divide_up(block.rows, TILE_ROWS);
    block.strip_rows = (int)divide_up(block.rows, block.strips);

    int deepest = SLAB_FLOATS / (block.strips * block.strip_rows) / PANEL_DEPTH * PANEL_DEPTH;
    for (; block.slab_start < product->depth; block.slab_start += deepest) {
        block.slab_depth = (int)smaller(deepest, product->depth - block.slab_start);
        fill_slab(product, &block, space->slab);
        for (int column = 0; column < block.columns; column += TILE_COLUMNS)
            multiply_slab(product, &block, column, space);
    }
    if (product->depth == 0)
        memset(space->sums, 0, sizeof space->sums);
    store_block(product, &block, space->sums, task->dtype);
}

// The size of the fewest equal pieces of `total`, each a multiple of `unit` and at most `limit`.
static int64_t piece_size(int64_t total, int64_t limit, int64_t unit) {
    return round_up(divide_up(total, divide_up(total, limit)), unit);
}

static void multiply(struct backend *backend, struct product product) {
    if (product.rows == 0 || product.columns == 0)
        return;
    product.block_rows = piece_size(product.rows, BLOCK_ROWS, 8);
    int64_t blocks_down = divide_up(product.rows, product.block_rows);
    // Narrower blocks, down to where widening the slab would cost more than idle threads do.
    int64_t threads = cpu_of(backend)->options.threads;
    int64_t across = threads > 1 ? divide_up(threads * TASKS_PER_THREAD, blocks_down) : 1;
    int64_t widest = smaller(BLOCK_COLUMNS, larger(64, divide_up(product.columns, across)));
    product.block_columns = piece_size(product.columns, widest, TILE_COLUMNS);
    pool_run(cpu_of(backend)->pool, block_task, &product,
             blocks_down * divide_up(product.columns, product.block_columns), 1);
}

// An adapter's columns of `low_rank` or `d_low_rank`.
static struct matrix low_rank_part(const struct linear_adapters *adapters, const void *array,
                                   enum dtype dtype, int32_t index) {
    struct matrix whole = {array, dtype, (int64_t)adapters->count * adapters->rank};
    return matrix_from(whole, 0, (int64_t)index * adapters->rank);
}

static void adapt(struct backend *backend, const struct linear *op, int32_t index) {
    enum dtype dtype = backend->dtype;
    const struct linear_adapters *adapters = op->adapters;
    const struct linear_adapter *adapter = &adapters->items[index];
    struct matrix low_rank = low_rank_part(adapters, adapters->low_rank, dtype, index);
    struct matrix y = {op->y, dtype, op->y_stride};
    multiply(backend, (struct product){.rows = op->rows,
                                       .columns = adapters->rank,
                                       .depth = op->inputs,
                                       .a = {op->x, dtype, op->inputs},
                                       .b = {adapter->a, dtype, op->inputs},
                                       .b_transposed = true,
                                       .scale = adapters->scale,
                                       .c = low_rank});
    multiply(backend, (struct product){.rows = op->rows,
                                       .columns = adapter->outputs,
                                       .depth = adapters->rank,
                                       .a = low_rank,
                                       .b = {adapter->b, dtype, adapters->rank},
                                       .b_transposed = true,
                                       .scale = 1,
                                       .c = matrix_from(y, 0, adapter->first),
                                       .accumulate = true});
}

static void linear(struct backend *backend, const struct linear *op) {
    enum dtype dtype = backend->dtype;
    if (op->quantized.codes)
        backend->dequantize(backend, &(struct dequantize){(int64_t)op->outputs * op->inputs,
                                                          op->quantized, (void *)op->weight});
    multiply(backend, (struct product){.rows = op->rows,
                                       .columns = op->outputs,
                                       .depth = op->inputs,
                                       .a = {op->x, dtype, op->inputs},
                                       .b = {op->weight, dtype, op->inputs},
                                       .b_transposed = true,
                                       .scale = op->scale,
                                       .bias = op->bias,
                                       .c = {op->y, op->wide ? DTYPE_FP32 : dtype, op->y_stride},
                                       .accumulate = op->accumulate});
    for (int32_t i = 0; op->adapters && i < op->adapters->count; i++)
        adapt(backend, op, i);
    if (op->activation == ACTIVATION_NONE)
        return;
    int32_t width = activation_is_gated(op->activation) ? op->outputs / 2 : op->outputs;
    backend->activate(backend,
                      &(struct activate){op->activation, op->rows, width, op->y, op->activated});
}

static void bias_gradient_task(const struct task *task) {
    const struct linear_backward op = *(const struct linear_backward *)task->arguments;
    floats sums[TASK_COLUMNS / LANES] = {0};
    for (int64_t row = 0; row < op.rows; row++)
        for (int64_t i = task->first, k = 0; i < task->end; i += LANES, k++)
            sums[k] += load(op.dy, task->dtype, row * op.dy_stride + i);
    for (int64_t i = task->first, k = 0; i < task->end; i += LANES, k++)
        store_floats(op.d_bias + i, load_floats(op.d_bias + i) + sums[k]);
}

// The gradients of y = scale * x * weight^T. Either of dx and d_weight may be NULL.
struct gradients {
    int64_t rows, inputs, outputs;
    struct matrix x, dy, dx;
    const void *weight;
    float scale;
    bool accumulate;
    float *d_weight;
};

static void multiply_gradients(struct backend *backend, struct gradients op) {
    if (op.d_weight && op.rows > 0)
        multiply(backend, (struct product){.rows = op.outputs,
                                           .columns = op.inputs,
                                           .depth = op.rows,
                                           .a = op.dy,
                                           .a_transposed = true,
                                           .b = op.x,
                                           .scale = op.scale,
                                           .c = {op.d_weight, DTYPE_FP32, op.inputs},
                                           .accumulate = true});
    if (op.dx.data)
        multiply(backend, (struct product){.rows = op.rows,
                                           .columns = op.inputs,
                                           .depth = op.outputs,
                                           .a = op.dy,
                                           .b = {op.weight, backend->dtype, op.inputs},
                                           .scale = op.scale,
                                           .c = op.dx,
                                           .accumulate = op.accumulate});
}

static void adapt_backward(struct backend *backend, const struct gradients *base,
                           const struct linear_adapters *adapters, int32_t index) {
    const struct linear_adapter *adapter = &adapters->items[index];
    struct matrix low_rank = low_rank_part(adapters, adapters->low_rank, backend->dtype, index);
    struct matrix d_low_rank = low_rank_part(adapters, adapters->d_low_rank, backend->dtype, index);
    multiply_gradients(backend, (struct gradients){.rows = base->rows,
                                                   .inputs = adapters->rank,
                                                   .outputs = adapter->outputs,
                                                   .x = low_rank,
                                                   .dy = matrix_from(base->dy, 0, adapter->first),
                                                   .dx = d_low_rank,
                                                   .weight = adapter->b,
                                                   .scale = 1,
                                                   .d_weight = adapter->d_b});
    multiply_gradients(backend, (struct gradients){.rows = base->rows,
                                                   .inputs = base->inputs,
                                                   .outputs = adapters->rank,
                                                   .x = base->x,
                                                   .dy = d_low_rank,
                                                   .dx = base->dx,
                                                   .weight = adapter->a,
                                                   .scale = adapters->scale,
                                                   .accumulate = true,
                                                   .d_weight = adapter->d_a});
}

static void linear_backward(struct backend *backend, const struct linear_backward *op) {
    enum dtype dtype = backend->dtype;
    if (op->d_bias)
        pool_run(cpu_of(backend)->pool, bias_gradient_task, op, op->outputs, TASK_COLUMNS);
    struct gradients base = {.rows = op->rows,
                             .inputs = op->inputs,
                             .outputs = op->outputs,
                             .x = {op->x, dtype, op->inputs},
                             .dy = {op->dy, dtype, op->dy_stride},
                             .dx = {op->dx, dtype, op->inputs},
                             .weight = op->weight,
                             .scale = op->scale,
                             .accumulate = op->accumulate,
                             .d_weight = op->d_weight};
    multiply_gradients(backend, base);
    for (int32_t i = 0; op->adapters && i < op->adapters->count; i++)
        adapt_backward(backend, &base, op->adapters, i);
    if (op->activation != ACTIVATION_NONE)
        backend->activate_backward(backend, &(struct activate_backward){op->activation, op->rows,
                                                                        op->inputs, op->unactivated,
                                                                        op->dx, op->d_unactivated});
}

void AT_LEVEL(install_linear)(struct backend *backend) {
    backend->linear = linear;
    backend->linear_backward = linear_backward;
}
