// Exports a unit at a time through the staging workspace, so no model is ever whole in memory.
#include "shardd/export.h"

#include <string.h>

#include "common/job/workspace.h"
#include "common/weights/writer.h"

struct exporter {
    struct backend *backend;
    enum export_form form;
    struct model model;
    const struct holding *base, *adapters; // `adapters` may be NULL
    struct staging_workspace staging;
    struct layout layout; // of what is written, which may have another head than the base store
};

static void gather(const struct exporter *exporter, const struct holding *holding, int32_t unit,
                   void *whole) {
    bool average = exporter->form == EXPORT_AVERAGE && holding->store->averaged;
    holding_gather(holding, unit, average, whole);
}

// W[target] += scale * B * A, which is what linear_backward adds to dx, for dy = B and weight = A.
static void merge_adapters(const struct exporter *exporter) {
    const struct model *model = &exporter->model;
    for (int32_t i = 0; i < model->adapters.adapter_count; i++) {
        const struct adapter *adapter = &model->adapters.adapters[i];
        struct tensor target = model->base.tensors[adapter->target.tensor];
        target.offset += (int64_t)adapter->target.first_row * target.columns;
        struct linear_backward call = {
            .rows = adapter->target.rows,
            .inputs = target.columns,
            .outputs = adapter->a.rows,
            .weight = model_weight(model, exporter->staging.adapters, adapter->a),
            .scale = model->adapters.adapter_scale,
            .dy = model_weight(model, exporter->staging.adapters, adapter->b),
            .dy_stride = adapter->b.columns,
            .dx = (void *)model_weight(model, exporter->staging.unit, target),
            .accumulate = true};
        exporter->backend->linear_backward(exporter->backend, &call);
    }
}

static void stage_unit(const struct exporter *exporter, int32_t unit) {
    if (exporter->adapters)
        gather(exporter, exporter->adapters, unit, exporter->staging.adapters);
    if (exporter->form == EXPORT_ADAPTERS)
        return;
    gather(exporter, exporter->base, unit, exporter->staging.unit);
    if (layout_unit_kind(&exporter->layout, unit) == UNIT_LAYER)
        merge_adapters(exporter);
}

static void download_unit(const struct exporter *exporter, int32_t unit, char *host) {
    struct backend *backend = exporter->backend;
    const struct model *model = &exporter->model;
    int64_t size = dtype_bytes(model->dtype);
    if (exporter->form == EXPORT_ADAPTERS) {
        backend->copy(backend, LANE_COMPUTE, host, exporter->staging.adapters,
                      layout_unit_elements(&exporter->layout, unit) * size);
        return;
    }
    for (enum tensor_id id = 0; id < TENSOR_COUNT; id++) {
        struct tensor tensor = exporter->layout.tensors[id];
        if (!tensor.rows || tensor_unit_kind(id) != layout_unit_kind(&exporter->layout, unit))
            continue;
        const void *from =
            model_weight(model, exporter->staging.adapters, model->adapters.tensors[id]);
        if (!from)
            from = model_weight(model, exporter->staging.unit, model->base.tensors[id]);
        backend->copy(backend, LANE_COMPUTE, host + tensor.offset * size, from,
                      size * tensor.rows * tensor.columns);
    }
}

static struct weights_writer *create_writer(const struct exporter *exporter,
                                            const struct export_request *request,
                                            struct error *error) {
    struct weights_export export = {
        .folder = request->folder,
        .shape = &exporter->model.shape,
        .dtype = exporter->model.dtype,
        .source_folder = exporter->base->store->folder,
        .end_tokens = request->end_tokens,
        .lora = request->form == EXPORT_ADAPTERS ? &exporter->adapters->store->lora : NULL,
        .base_model = request->base_model};
    _Static_assert((int)MAX_END_TOKENS == (int)MAX_END_TOKENS, "one list is copied to the other");
    return weights_create(&export, error);
}

bool export_model(const struct holdings *holdings, const struct export_request *request,
                  struct error *error) {
    const struct worker *worker = holdings->worker;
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
    exporter.layout = request->form == EXPORT_ADAPTERS ? exporter.model.adapters
                                                       : layout_of_base(&exporter.model.shape);

    struct weights_writer *writer =
        worker->id.rank == 0 ? create_writer(&exporter, request, error) : NULL;
    bool ok = writer || worker->id.rank != 0;
    for (int32_t unit = 0; ok && unit < exporter.layout.units; unit++) {
        int64_t elements = writer ? layout_unit_elements(&exporter.layout, unit) : 0;
        char *host = memory_new(elements, dtype_bytes(backend->dtype));
        stage_unit(&exporter, unit);
        if (elements)
            download_unit(&exporter, unit, host);
        ok = backend->finish(backend, error) &&
             (!elements || weights_write_unit(writer, unit, backend->dtype, host, error));
        free(host);
    }
    ok = ok && (!writer || weights_finish(writer, error));
    weights_writer_close(writer);
    return ok;
}
