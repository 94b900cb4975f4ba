// From the passes' results to the shardds' updates.
#include "coordinator/tasks/update.h"

bool update_start(struct run *run, struct model_pass *passes, size_t count, struct error *error) {
    for (size_t i = 0; i < count; i++) {
        passes[i].backward = true;
        passes[i].loss.scale = (float)run->at.loss_scale.value;
    }
    return trainer_start(run->trainer, passes, count, error);
}

bool update_finish(struct run *run, const struct model_pass *passes, size_t count,
                   struct step_totals *totals, struct error *error) {
    if (!trainer_wait(run->trainer, error))
        return false;

    struct gradient gradients[MAX_MODELS];
    size_t models = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t model = passes[i].model;
        if (i + 1 == count || passes[i + 1].model != model)
            gradients[models++] =
                (struct gradient){.model = model,
                                  .sum_of_squares = passes[i].result.sum_of_squares,
                                  .learning_rate = run_learning_rate(run, model)};
        if (model == run->models->primary)
            totals->loss += passes[i].result.totals.loss;
    }
    struct close_request request;
    if (!optimizer_decide(run->config, engine_versions(run->engine), gradients, models,
                          &run->at.loss_scale, &request, error))
        return false;
    totals->skipped += !request.commit;
    if (models && gradients[0].model == run->models->primary) {
        totals->updates++;
        totals->grad_norm += gradients[0].norm;
    }
    if (request.commit)
        run_set_mid_update(run, true);
    return engine_close(run->engine, &request, error);
}
