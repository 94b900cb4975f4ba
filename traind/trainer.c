// The loop over units, forward and backward.
#include "traind/trainer.h"

#include "traind/objective.h"
#include "traind/stream.h"

struct trainer {
    struct worker *worker;
    struct stream base, adapters;
    struct pass pass;
    int32_t head; // the last unit
    // The embeddings and the head stay in their slots, and open for gradients, from their first use
    // to their last. So a tied matrix is reduced once, when both its gradients are in.
    struct head_view ends;
};

static struct unit_view view_unit(struct trainer *trainer, int32_t unit, int32_t next) {
    worker_progress(trainer->worker);
    return (struct unit_view){.weights = stream_weights(&trainer->base, unit, next),
                              .adapters = stream_weights(&trainer->adapters, unit, next)};
}

static void begin_gradient(struct trainer *trainer, int32_t unit, struct unit_view *view) {
    view->gradients = stream_begin_gradient(&trainer->base, unit);
    view->adapter_gradients = stream_begin_gradient(&trainer->adapters, unit);
}

static void end_gradient(struct trainer *trainer, int32_t unit) {
    stream_end_gradient(&trainer->base, unit);
    stream_end_gradient(&trainer->adapters, unit);
}

static void forward(struct trainer *trainer) {
    trainer->ends.embedding = view_unit(trainer, 0, 1);
    pass_embed(&trainer->pass, &trainer->ends.embedding);
    for (int32_t unit = 1; unit < trainer->head; unit++) {
        struct unit_view view = view_unit(trainer, unit, unit + 1);
        pass_layer(&trainer->pass, unit - 1, &view);
    }
    trainer->ends.head = view_unit(trainer, trainer->head, NONE);
    pass_features(&trainer->pass, &trainer->ends);
    begin_gradient(trainer, 0, &trainer->ends.embedding);
    begin_gradient(trainer, trainer->head, &trainer->ends.head);
}

static void backward(struct trainer *trainer) {
    pass_features_backward(&trainer->pass, &trainer->ends);
    end_gradient(trainer, trainer->head);
    for (int32_t unit = trainer->head - 1; unit > 0; unit--) {
        struct unit_view view = view_unit(trainer, unit, unit - 1);
        begin_gradient(trainer, unit, &view);
        pass_layer_backward(&trainer->pass, unit - 1, &view);
        end_gradient(trainer, unit);
    }
    pass_embed_backward(&trainer->pass, &trainer->ends.embedding);
    end_gradient(trainer, 0);
}

bool trainer_run(struct worker *worker, const struct model *model, const struct batch *batch,
                 float *outputs, struct pass_result *result, struct error *error) {
    struct backend *backend = worker->backend;
    const struct pass_request *request = batch->request;
    const struct job_model *stores = &worker->job.models[request->model];
    struct arena arena = {.start = (uintptr_t)worker->regions.mapped[REGION_GATHER]};
    struct training_workspace workspace =
        training_workspace(&arena, &worker->job, request->model, request->backward);

    struct trainer trainer = {.worker = worker, .head = model->base.units - 1};
    struct objective objective = {.worker = worker,
                                  .batch = batch,
                                  .workspace = &workspace,
                                  .pass = &trainer.pass,
                                  .view = &trainer.ends,
                                  .outputs = outputs};
    stream_open(&trainer.base, worker, stores->base, 0, &workspace.base_slots, request);
    stream_open(&trainer.adapters, worker, stores->adapters, 1, &workspace.adapter_slots, request);
    trainer.pass = batch_upload(batch, model, &workspace, &objective.targets);

    forward(&trainer);
    bool ok = objective_run(&objective, error);
    *result = (struct pass_result){.totals = objective.totals};
    if (!ok || !request->backward)
        return ok;

    backward(&trainer);
    backend->zero(backend, workspace.sum_of_squares, sizeof(double));
    stream_close(&trainer.base, workspace.sum_of_squares);
    stream_close(&trainer.adapters, workspace.sum_of_squares);
    if (!request->last)
        return true;
    backend->copy(backend, LANE_COMPUTE, &result->sum_of_squares, workspace.sum_of_squares,
                  sizeof(double));
    return backend->finish(backend, error);
}
