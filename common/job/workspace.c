// Lays out each process's use of the lent memory.
#include "common/job/workspace.h"

int slot_of_unit(const struct partition *partition, int32_t unit) {
    if (unit == 0)
        return SLOT_EMBEDDING;
    if (unit == partition->units - 1)
        return SLOT_HEAD;
    return unit % 2 ? SLOT_ODD_LAYER : SLOT_EVEN_LAYER;
}

// The largest of units [first, end), whole.
static int64_t largest_unit(const struct partition *partition, int32_t first, int32_t end) {
    int64_t largest = 0;
    for (int32_t unit = first; unit < end; unit++)
        largest = larger(largest, partition_whole(partition, unit));
    return largest;
}

static int64_t slot_size(const struct partition *partition, int slot) {
    int32_t head = partition->units - 1;
    if (slot == SLOT_EMBEDDING)
        return partition_whole(partition, 0);
    return slot == SLOT_HEAD ? partition_whole(partition, head) : largest_unit(partition, 1, head);
}

static struct slots lay_out_slots(struct arena *arena, const struct job *job, int32_t index,
                                  bool backward) {
    struct slots slots = {0};
    if (index == NONE)
        return slots;
    const struct store *store = &job->stores[index];
    if (!store_is_resident(store)) {
        struct partition weights = partition_weights(job, store, 0);
        for (int slot = 0; slot < SLOT_COUNT; slot++)
            slots.weights[slot] = arena_take(arena, slot_size(&weights, slot));
    }
    if (backward && store->trainable && store->gradients.sharded) {
        struct partition state = partition_state(job, store, 0);
        for (int slot = 0; slot < SLOT_COUNT; slot++)
            slots.gradients[slot] = ARENA_TAKE(arena, float, slot_size(&state, slot));
    }
    return slots;
}

struct training_workspace training_workspace(struct arena *arena, const struct job *job,
                                             int32_t model, bool backward) {
    const struct plan *plan = &job->plan;
    int64_t rows = plan_pass_tokens(plan, backward);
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
    struct model model = job_generator(job, 0);
    int64_t sequences = plan->decode_rows, rows = larger(plan->prefill_rows, sequences);

    struct generation_workspace workspace;
    workspace.tokens = ARENA_TAKE(arena, int32_t, rows);
    workspace.positions = ARENA_TAKE(arena, int32_t, rows);
    workspace.segments = ARENA_TAKE(arena, struct segment, sequences);
    workspace.table_stride = (int32_t)divide_up(plan->max_positions, PAGE_TOKENS);
    workspace.page_table = ARENA_TAKE(arena, int32_t, sequences * workspace.table_stride);
    workspace.slot_table = ARENA_TAKE(arena, struct sequence_slots, sequences);
    workspace.sampling = ARENA_TAKE(arena, struct sampling, sequences);
    workspace.draws = ARENA_TAKE(arena, struct draw, sequences * DRAW_RING);
    workspace.expert_tally =
        shape_has_experts(&model.shape) ? ARENA_TAKE(arena, struct expert_tally, 1) : NULL;
    workspace.activations = activations_lay_out(
        arena, &model, (struct activation_sizes){RETAIN_NOTHING, rows, sequences, sequences});
    workspace.slot_bytes = model_state_bytes(&model, model.shape.layers);
    workspace.states = arena_take(arena, plan->state_slots * workspace.slot_bytes);
    workspace.page_bytes = larger(model_page_bytes(&model, model.shape.layers), ARENA_ALIGNMENT);
    workspace.pages = arena_take(arena, plan->cache_pages * workspace.page_bytes);
    return workspace;
}

int64_t slicing_workspace_bytes(const struct job *job) {
    if (job->generator == NONE || job_holds_whole_generator(job))
        return 0;
    const struct job_model *generator = &job->models[job->generator];
    const int32_t stores[] = {generator->base, generator->adapters};
    int64_t bytes = 0;
    for (int i = 0; i < 2 && stores[i] != NONE; i++) {
        struct partition partition = partition_weights(job, &job->stores[stores[i]], 0);
        bytes = larger(bytes, largest_unit(&partition, 0, partition.units));
    }
    return bytes;
}

struct staging_workspace staging_workspace(struct arena *arena, const struct job *job) {
    int64_t unit_bytes = 0, quantized_bytes = 0, adapter_bytes = 0;
    for (int32_t i = 0; i < job->store_count; i++) {
        const struct store *store = &job->stores[i];
        struct partition partition =
            store->trainable ? partition_state(job, store, 0) : partition_weights(job, store, 0);
        int64_t largest = largest_unit(&partition, 0, partition.units);
        int64_t bytes = store->trainable ? 4 * largest : largest;
        unit_bytes = larger(unit_bytes, bytes);
        if (store->lora.rank)
            adapter_bytes = larger(adapter_bytes, bytes);
        if (!store->quantized)
            continue;
        struct partition values = partition_state(job, store, 0);
        unit_bytes = larger(unit_bytes, 4 * largest_unit(&values, 1, values.units - 1));
        quantized_bytes = larger(quantized_bytes, largest_unit(&partition, 1, partition.units - 1));
    }
    struct staging_workspace workspace;
    workspace.unit = arena_take(arena, unit_bytes);
    workspace.quantized = arena_take(arena, quantized_bytes);
    workspace.adapters = arena_take(arena, adapter_bytes);
    return workspace;
}
