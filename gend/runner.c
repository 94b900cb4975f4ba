// The device's side of generation.
#include "gend/runner.h"

#include <string.h>

#include "common/model/pass.h"

bool runner_open(struct runner *runner, struct worker *worker, struct error *error) {
    const struct job *job = &worker->job;
    const struct plan *plan = &job->plan;
    int64_t sequences = plan->decode_rows, rows = larger(plan->prefill_rows, sequences);
    struct model model = job_generator(job, worker->id.rank);
    *runner = (struct runner){
        .worker = worker,
        .model = model,
        .units = NEW(struct unit_view, model.base.units),
        .tokens = NEW(int32_t, rows),
        .positions = NEW(int32_t, rows),
        .page_table = NEW(int32_t, sequences * divide_up(plan->max_positions, PAGE_TOKENS)),
        .slots = NEW(struct sequence_slots, sequences),
        .sampling = NEW(struct sampling, sequences),
        .draws = NEW(struct draw, sequences * DRAW_RING)};
    return model_attach(&runner->model, worker->backend, plan->max_positions, error);
}

void runner_close(struct runner *runner) {
    struct backend *backend = runner->worker->backend;
    for (size_t i = 0; i < runner->recordings.count; i++)
        backend->graph_free(backend, runner->recordings.items[i].graph);
    ARRAY_FREE(&runner->recordings);
    model_detach(&runner->model);
    free(runner->units);
    free(runner->tokens);
    free(runner->positions);
    free(runner->page_table);
    free(runner->slots);
    free(runner->sampling);
    free(runner->draws);
}

static const void *leased_unit(const struct worker *worker, int32_t store, int32_t unit) {
    return store == NONE
               ? NULL
               : regions_at(&worker->regions, job_generator_unit(&worker->job, store, unit));
}

void runner_begin_lease(struct runner *runner) {
    const struct worker *worker = runner->worker;
    const struct job_model *generator = &worker->job.models[worker->job.generator];
    for (int32_t unit = 0; unit < runner->model.base.units; unit++)
        runner->units[unit] =
            (struct unit_view){.weights = leased_unit(worker, generator->base, unit),
                               .adapters = leased_unit(worker, generator->adapters, unit)};
    struct arena arena = {.start = (uintptr_t)worker->regions.mapped[REGION_SCRATCH]};
    runner->device = generation_workspace(&arena, &worker->job);
}

static void upload(const struct runner *runner, void *to, const void *from, int64_t bytes) {
    runner->model.backend->copy(runner->model.backend, LANE_COMPUTE, to, from, bytes);
}

static void upload_rows(const struct runner *runner, int64_t rows) {
    upload(runner, runner->device.tokens, runner->tokens, rows * (int64_t)sizeof(int32_t));
    upload(runner, runner->device.positions, runner->positions, rows * (int64_t)sizeof(int32_t));
}

static void upload_tables(const struct runner *runner, const struct scheduler *scheduler) {
    int64_t stride = runner->device.table_stride;
    for (size_t row = 0; row < scheduler->running.count; row++) {
        const struct sequence *sequence = &scheduler->running.items[row];
        memcpy(runner->page_table + row * stride, sequence->pages.items,
               sequence->pages.count * sizeof(int32_t));
        runner->slots[row] = sequence->slots;
    }
    upload(runner, runner->device.page_table, runner->page_table,
           (int64_t)(scheduler->running.count * stride * sizeof(int32_t)));
    if (runner->device.slot_bytes)
        upload(runner, runner->device.slot_table, runner->slots,
               (int64_t)(scheduler->running.count * sizeof *runner->slots));
}

// Within an array of pages or of slots, each of `bytes`.
static void make_copies(const struct runner *runner, const cache_copies *copies, char *array,
                        int64_t bytes) {
    for (size_t i = 0; i < copies->count; i++)
        upload(runner, array + copies->items[i].to * bytes, array + copies->items[i].from * bytes,
               bytes);
}

// Runs the uploaded rows through the embeddings and the layers. Without `prefill` it is decoding.
static struct pass run_body(const struct runner *runner, int64_t rows,
                            const struct prefill *prefill) {
    const struct generation_workspace *device = &runner->device;
    struct pass pass = {
        .model = &runner->model,
        .activations = device->activations,
        .rows = rows,
        .tokens.index = device->tokens,
        .positions.index = device->positions,
        .segments = prefill ? device->segments : NULL,
        .host_segments = prefill ? prefill->segments.items : NULL,
        .segment_count = prefill ? (int32_t)prefill->segments.count : 0,
        .cache = {.data = device->pages,
                  .page_stride = device->page_bytes / dtype_bytes(runner->model.dtype),
                  .page_count = runner->worker->job.plan.cache_pages,
                  .table = device->page_table,
                  .table_stride = device->table_stride},
        .states = {device->states, device->slot_bytes, device->slot_table},
        .expert_tally = prefill ? NULL : device->expert_tally,
        .output_count = rows};
    pass_embed(&pass, &runner->units[0]);
    for (int32_t layer = 0; layer < runner->model.shape.layers; layer++) {
        pass_layer(&pass, layer, &runner->units[1 + layer]);
        worker_progress(runner->worker);
    }
    return pass;
}

void runner_prefill(struct runner *runner, const struct scheduler *scheduler,
                    const struct prefill *prefill) {
    const struct generation_workspace *device = &runner->device;
    int64_t rows = 0;
    for (size_t i = 0; i < prefill->segments.count; i++) {
        const struct segment *segment = &prefill->segments.items[i];
        const int32_t *tokens = scheduler->running.items[segment->source].tokens.items;
        for (int32_t at = segment->past; at < segment->past + segment->length; at++, rows++) {
            runner->tokens[rows] = tokens[at];
            runner->positions[rows] = at;
        }
    }
    make_copies(runner, &prefill->states_before, device->states, device->slot_bytes);
    if (rows) {
        upload_rows(runner, rows);
        upload_tables(runner, scheduler);
        upload(runner, device->segments, prefill->segments.items,
               (int64_t)(prefill->segments.count * sizeof(struct segment)));
        run_body(runner, rows, prefill);
    }
    make_copies(runner, &prefill->states_after, device->states, device->slot_bytes);
    make_copies(runner, &prefill->pages, device->pages, device->page_bytes);
}

static void run_step(const struct runner *runner, struct step_shape shape) {
    int32_t rows = shape.rows;
    const struct generation_workspace *device = &runner->device;
    const struct model *model = &runner->model;
    struct head_view view = {runner->units[model->base.units - 1], runner->units[0]};
    struct pass pass = run_body(runner, rows, NULL);
    pass_features(&pass, &view);
    pass_logits(&pass, &view, (struct chunk){0, rows});
    struct sample_tokens call = {
        .distribution = {rows, model->shape.vocabulary, activations_output_width(model),
                         device->activations.logits, .sampling = device->sampling},
        .any_top_k = shape.any_top_k,
        .any_top_p = shape.any_top_p,
        .any_min_p = shape.any_min_p,
        .positions = device->positions,
        .tokens = device->tokens,
        .draws = device->draws};
    model->backend->sample_tokens(model->backend, &call);
}

static bool uses_graphs(const struct runner *runner) {
    return runner->model.backend->graph_begin != NULL;
}

int32_t runner_burst_steps(const struct runner *runner) {
    return uses_graphs(runner) ? DRAW_RING : 1;
}

// Rounds the rows up to one of a few sizes, so that a shrinking batch needs few recordings.
static int32_t padded_rows(const struct runner *runner, int32_t sequences) {
    if (!uses_graphs(runner))
        return sequences;
    int32_t step = sequences <= 32 ? 8 : sequences <= 128 ? 16 : 32;
    return (int32_t)smaller(round_up(sequences, step), runner->worker->job.plan.decode_rows);
}

static struct graph *find_recording(const struct runner *runner, struct step_shape shape) {
    for (size_t i = 0; i < runner->recordings.count; i++) {
        struct step_shape other = runner->recordings.items[i].shape;
        if (other.rows == shape.rows && other.any_top_k == shape.any_top_k &&
            other.any_top_p == shape.any_top_p && other.any_min_p == shape.any_min_p)
            return runner->recordings.items[i].graph;
    }
    return NULL;
}

// The first step of its shape runs directly, and is then recorded for all that follow.
static bool step(struct runner *runner, struct step_shape shape, struct error *error) {
    struct backend *backend = runner->model.backend;
    struct graph *graph = find_recording(runner, shape);
    if (graph) {
        backend->graph_replay(backend, graph);
        return true;
    }
    run_step(runner, shape);
    if (!uses_graphs(runner))
        return true;
    backend->graph_begin(backend);
    run_step(runner, shape);
    graph = backend->graph_end(backend, error);
    if (graph)
        ARRAY_PUSH(&runner->recordings, (struct recording){shape, graph});
    return graph != NULL;
}

bool runner_decode(struct runner *runner, const struct scheduler *scheduler, struct burst burst,
                   struct error *error) {
    struct backend *backend = runner->model.backend;
    int32_t sequences = burst.rows;
    struct step_shape shape = {.rows = padded_rows(runner, sequences)};
    for (int32_t row = 0; row < sequences; row++) {
        const struct sequence *sequence = &scheduler->running.items[row];
        struct sampling sampling = sequence->sampling;
        runner->tokens[row] = sequence->tokens.items[sequence->cached];
        runner->positions[row] = sequence->cached;
        runner->sampling[row] = sampling;
        shape.any_top_k |= !sampling.greedy && sampling.top_k > 0;
        shape.any_top_p |= !sampling.greedy && sampling.top_p < 1;
        shape.any_min_p |= !sampling.greedy && sampling.min_p > 0;
    }
    for (int32_t row = sequences; row < shape.rows; row++) {
        runner->tokens[row] = runner->positions[row] = -1;
        runner->sampling[row] = (struct sampling){.inverse_temperature = 1, .greedy = true};
    }
    upload_rows(runner, shape.rows);
    upload_tables(runner, scheduler);
    upload(runner, runner->device.sampling, runner->sampling,
           shape.rows * (int64_t)sizeof(struct sampling));

    struct expert_tally *tally = runner->device.expert_tally;
    if (tally)
        backend->zero(backend, tally, sizeof *tally);
    for (int32_t i = 0; i < burst.steps; i++)
        if (!step(runner, shape, error))
            return false;
    backend->copy(backend, LANE_COMPUTE, runner->draws, runner->device.draws,
                  (int64_t)sizeof(struct draw) * sequences * DRAW_RING);
    if (tally)
        backend->copy(backend, LANE_COMPUTE, &runner->expert_tally, tally, sizeof *tally);
    return backend->finish(backend, error);
}
