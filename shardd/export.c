// Exports a unit at a time through the staging workspace, so no model is ever whole in memory.
#include "shardd/export.h"

#include <string.h>

#include "common/job/workspace.h"
#include "common/weights/writer.h"
#include "shardd/disk.h"
#include "shardd/quantize.h"

struct exporter {
    struct backend *backend;
    enum export_form form;
    struct model model;                    // as it is staged, with nothing quantised
    const struct holding *base, *adapters; // `adapters` may be NULL
    struct staging_workspace staging;
    struct layout layout; // of what is written, which may have another head than the base store
    module_set replaced;  // of the base, that go into an adapter's folder
};

static void gather(const struct exporter *exporter, const struct holding *holding, int32_t unit,
                   void *whole) {
    bool average = exporter->form == EXPORT_AVERAGE && holding->store->averaged;
    if (!holding_is_quantized(holding, unit)) {
        holding_gather(holding, unit, average, whole);
        return;
    }
    struct laid_unit quantized = {layout_unit(&holding->layout, unit), exporter->staging.quantized};
    holding_gather(holding, unit, false, quantized.data);
    unit_dequantize(exporter->backend,
                    (struct laid_unit){layout_unit(&exporter->model.base, unit), whole}, quantized);
}

// target += scale * b * a, which is what linear_backward adds to dx, for dy = b and weight = a.
static void merge(const struct exporter *exporter, struct tensor target, struct tensor a,
                  struct tensor b) {
    struct linear_backward call = {.rows = target.rows,
                                   .inputs = target.columns,
                                   .outputs = a.rows,
                                   .weight = tensor_weights(a, exporter->staging.adapters),
                                   .scale = exporter->model.adapters.adapter_scale,
                                   .dy = tensor_weights(b, exporter->staging.adapters),
                                   .dy_stride = b.columns,
                                   .dx = (char *)exporter->staging.unit + target.offset,
                                   .accumulate = true};
    exporter->backend->linear_backward(exporter->backend, &call);
}

static void merge_adapters(const struct exporter *exporter, int32_t unit) {
    const struct model *model = &exporter->model;
    const struct unit_layout *base = layout_unit(&model->base, unit);
    const struct unit_layout *adapters = layout_unit(&model->adapters, unit);
    for (int32_t i = 0; i < adapters->adapter_count; i++) {
        const struct adapter *adapter = &adapters->adapters[i];
        struct tensor target = tensor_rows(base->tensors[adapter->target.tensor], adapter->rows);
        for (int32_t m = 0, count = adapter->matrices; m < count; m++)
            merge(exporter, tensor_share(target, m, count), tensor_share(adapter->a, m, count),
                  tensor_share(adapter->b, m, count));
    }
}

static void stage_unit(const struct exporter *exporter, int32_t unit) {
    if (exporter->adapters)
        gather(exporter, exporter->adapters, unit, exporter->staging.adapters);
    if (exporter->form != EXPORT_ADAPTERS || exporter->replaced)
        gather(exporter, exporter->base, unit, exporter->staging.unit);
    if (exporter->form != EXPORT_ADAPTERS)
        merge_adapters(exporter, unit);
}

static void download_unit(const struct exporter *exporter, int32_t unit, char *host) {
    struct backend *backend = exporter->backend;
    const struct model *model = &exporter->model;
    const struct unit_layout *written = layout_unit(&exporter->layout, unit);
    if (exporter->form == EXPORT_ADAPTERS) {
        backend->copy(backend, LANE_COMPUTE, host, exporter->staging.adapters, written->bytes);
        return;
    }
    const struct unit_layout *base = layout_unit(&model->base, unit);
    const struct unit_layout *adapters = layout_unit(&model->adapters, unit);
    for (enum tensor_id id = 0; id < TENSOR_COUNT; id++) {
        struct tensor tensor = written->tensors[id];
        if (!tensor.rows)
            continue;
        const void *from = tensor_weights(adapters->tensors[id], exporter->staging.adapters);
        if (!from)
            from = tensor_weights(base->tensors[id], exporter->staging.unit);
        backend->copy(backend, LANE_COMPUTE, host + tensor.offset, from, tensor_bytes(tensor));
    }
}

static struct weights_writer *create_writer(const struct exporter *exporter,
                                            const struct export_request *request,
                                            struct error *error) {
    struct weights_export export = {
        .folder = request->folder,
        .shape = &exporter->model.shape,
        .dtype = exporter->model.dtype,
        .lora = request->form == EXPORT_ADAPTERS ? &exporter->adapters->store->lora : NULL,
        .base_model = request->base_model,
        .replaced = exporter->replaced};
    return weights_create(&export, error);
}

static bool write_replaced(const struct exporter *exporter, struct weights_writer *writer,
                           int32_t unit, struct error *error) {
    struct backend *backend = exporter->backend;
    int64_t bytes = layout_unit(&exporter->model.base, unit)->bytes;
    char *host = NEW(char, bytes);
    backend->copy(backend, LANE_COMPUTE, host, exporter->staging.unit, bytes);
    bool ok = backend->finish(backend, error) &&
              weights_write_replaced(writer, &exporter->model.base, unit, host, error);
    free(host);
    return ok;
}

struct finisher {
    struct weights_writer *writer;
    struct disk_task task;
};

static void *flush_and_finish(void *context) {
    struct finisher *finisher = context;
    while (weights_flush_some(finisher->writer))
        finisher->task.blocks++;
    finisher->task.ok = weights_finish(finisher->writer, &finisher->task.error);
    finisher->task.done = true;
    return NULL;
}

static bool finish(struct weights_writer *writer, struct worker *worker, struct error *error) {
    struct finisher finisher = {.writer = writer};
    INVARIANT(pthread_create(&finisher.task.thread, NULL, flush_and_finish, &finisher) == 0);
    return disk_task_join(&finisher.task, worker, error);
}

bool export_model(const struct holdings *holdings, const struct export_request *request,
                  struct error *error) {
    struct worker *worker = holdings->worker;
    const struct job_model *stores = &worker->job.models[request->model];
    struct backend *backend = worker->backend;
    struct arena arena = {.start = (uintptr_t)worker->regions.mapped[REGION_GATHER]};
    struct exporter exporter = {
        .backend = backend,
        .form = request->form,
        .model = job_model(&worker->job, request->model),
        .base = &holdings->stores[stores->base],
        .adapters = stores->adapters == NONE ? NULL : &holdings->stores[stores->adapters],
        .staging = staging_workspace(&arena, &worker->job)};
    INVARIANT(exporter.adapters || request->form != EXPORT_ADAPTERS);
    exporter.model.base = layout_of_base(&exporter.base->store->shape, backend->dtype);
    exporter.replaced = request->form == EXPORT_ADAPTERS ? exporter.base->replaced : 0;
    exporter.layout = request->form == EXPORT_ADAPTERS
                          ? exporter.model.adapters
                          : layout_of_base(&exporter.model.shape, backend->dtype);

    struct weights_writer *writer =
        worker->id.rank == 0 ? create_writer(&exporter, request, error) : NULL;
    bool ok = writer || worker->id.rank != 0;
    for (int32_t unit = 0; ok && unit < exporter.layout.units; unit++) {
        int64_t bytes = writer ? layout_unit(&exporter.layout, unit)->bytes : 0;
        char *host = NEW(char, bytes);
        stage_unit(&exporter, unit);
        if (bytes)
            download_unit(&exporter, unit, host);
        ok = backend->finish(backend, error) &&
             (!bytes || weights_write_unit(writer, &exporter.layout, unit, host, error)) &&
             (!writer || !exporter.replaced || write_replaced(&exporter, writer, unit, error));
        free(host);
        worker_progress(worker);
    }
    ok = ok && (!writer || finish(writer, worker, error));
    weights_writer_close(writer);
    return ok;
}
