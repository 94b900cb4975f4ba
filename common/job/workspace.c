// Lays out each process's use of the lent memory.
#include "common/job/workspace.h"

#include "common/job/partition.h"
#include "common/model/pass.h"

int slot_of_unit(const struct layout *layout, int32_t unit) {
    enum unit_kind kind = layout_unit_kind(layout, unit);
    if (kind == UNIT_LAYER)
        return unit % 2 ? SLOT_ODD_LAYER : SLOT_EVEN_LAYER;
    return kind == UNIT_HEAD ? SLOT_HEAD : SLOT_EMBEDDING;
}

static struct slots lay_out_slots(struct arena *arena, const struct job *job, int32_t index,
                                  bool backward) {
    struct slots slots = {0};
    if (index == NONE)
        return slots;
    const struct store *store = &job->stores[index];
    struct partition partition = partition_of(store, job->ranks, 0);
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        int32_t unit = slot == SLOT_EMBEDDING ? 0
                       : slot == SLOT_HEAD    ? partition.layout.units - 1
                                              : 1;
        int64_t elements = partition_whole(&partition, unit);
        if (!store_is_resident(store))
            slots.weights[slot] = arena_take(arena, elements * dtype_bytes(job->dtype));
        if (backward && store->trainable && store->gradients.sharded)
            slots.gradients[slot] = ARENA_TAKE(arena, float, elements);
    }
    return slots;
}

struct training_workspace training_workspace(struct arena *arena, const struct job *job,
                                             int32_t model, bool backward) {
    const struct plan *plan = &job->plan;
    int64_t rows = plan->micro_batch_tokens;
    struct model described = job_model(job, model);
    struct activation_sizes sizes = {RETAIN_NOTHING, rows, rows, plan->logit_rows};
    if (backward)
        sizes.retention = plan->recompute ? RETAIN_INPUTS : RETAIN_ALL;
    if (described.shape.head == HEAD_SCALAR)
        sizes.logit_rows = rows;

    struct training_workspace workspace;
    workspace.indexes = ARENA_TAKE(arena, int32_t, TRAINING_INDEXES * round_up(rows, 4));
    workspace.segments = ARENA_TAKE(arena, struct segment, rows);
    workspace.scores = ARENA_TAKE(arena, struct token_score, rows);
    workspace.slopes = ARENA_TAKE(arena, struct token_slope, rows);
    workspace.sum_of_squares = ARENA_TAKE(arena, double, 1);
    workspace.base_slots = lay_out_slots(arena, job, job->models[model].base, backward);
    workspace.adapter_slots = lay_out_slots(arena, job, job->models[model].adapters, backward);
    workspace.activations = activations_lay_out(arena, &described, sizes);
    return workspace;
}

struct generation_workspace generation_workspace(struct arena *arena, const struct job *job) {
    const struct plan *plan = &job->plan;
    struct model model = job_model(job, job->generator);
    int64_t sequences = plan->decode_rows, rows = larger(plan->prefill_rows, sequences);

    struct generation_workspace workspace;
    workspace.tokens = ARENA_TAKE(arena, int32_t, rows);
    workspace.positions = ARENA_TAKE(arena, int32_t, rows);
    workspace.segments = ARENA_TAKE(arena, struct segment, sequences);
    workspace.table_stride = (int32_t)divide_up(plan->max_positions, PAGE_TOKENS);
    workspace.page_table = ARENA_TAKE(arena, int32_t, sequences * workspace.table_stride);
    workspace.sampling = ARENA_TAKE(arena, struct sampling, sequences);
    workspace.draws = ARENA_TAKE(arena, struct draw, sequences * DRAW_RING);
    workspace.activations = activations_lay_out(
        arena, &model, (struct activation_sizes){RETAIN_NOTHING, rows, sequences, sequences});
    workspace.page_bytes =
        model.shape.layers * pass_layer_page_elements(&model.shape) * dtype_bytes(job->dtype);
    workspace.pages = arena_take(arena, plan->cache_pages * workspace.page_bytes);
    return workspace;
}

struct staging_workspace staging_workspace(struct arena *arena, const struct job *job) {
    int64_t unit_bytes = 0, adapter_bytes = 0;
    for (int32_t i = 0; i < job->store_count; i++) {
        const struct store *store = &job->stores[i];
        struct partition partition = partition_of(store, job->ranks, 0);
        for (int32_t unit = 0; unit < partition.layout.units; unit++) {
            int64_t bytes = partition_whole(&partition, unit) *
                            dtype_bytes(store->trainable ? DTYPE_FP32 : job->dtype);
            unit_bytes = larger(unit_bytes, bytes);
            adapter_bytes = larger(adapter_bytes, store->lora.rank ? bytes : 0);
        }
    }
    struct staging_workspace workspace;
    workspace.unit = arena_take(arena, unit_bytes);
    workspace.adapters = arena_take(arena, adapter_bytes);
    return workspace;
}
