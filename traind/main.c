// traind: runs forward and backward passes, for as long as it holds a lease.
#include "traind/trainer.h"

struct traind {
    struct worker *worker;
    struct model models[MAX_MODELS];
};

static void stop(void *state) {
    struct traind *traind = state;
    for (int32_t i = 0; i < traind->worker->job.model_count; i++)
        model_detach(&traind->models[i]);
    free(traind);
}

static void *start(struct worker *worker, struct error *error) {
    const struct job *job = &worker->job;
    struct traind *traind = NEW(struct traind, 1);
    traind->worker = worker;
    for (int32_t i = 0; i < job->model_count; i++) {
        traind->models[i] = job_model(job, i);
        if (!model_attach(&traind->models[i], worker->backend, job->plan.max_positions, error)) {
            stop(traind);
            return NULL;
        }
    }
    return traind;
}

static bool run_pass(struct traind *traind, const struct message *message, struct error *error) {
    struct worker *worker = traind->worker;
    struct batch batch;
    if (!batch_read(message, &worker->job, &batch))
        return worker_refuse(message, "its rows do not fit the plan", error);
    if (!(worker->cycle.models & model_bit(batch.request->model)))
        return worker_refuse(message, "the lease does not cover its model", error);

    float *outputs = NEW(float, batch.outputs);
    struct pass_result result;
    bool ok =
        trainer_run(worker, &traind->models[batch.request->model], &batch, outputs, &result, error);
    int64_t wanted = batch.request->loss.kind == LOSS_NONE ? batch.outputs : 0;
    if (ok)
        worker_send(worker, (struct message){.type = MESSAGE_PASSED,
                                             .request = message->request,
                                             .passed = {&result, {outputs, wanted}}});
    free(outputs);
    return ok;
}

static bool handle(void *state, const struct message *message, struct error *error) {
    switch (message->type) {
    case MESSAGE_PASS:
        return run_pass(state, message, error);
    case MESSAGE_GRANT:
    case MESSAGE_RECALL:
        return true; // nothing outlives a pass
    default:
        return worker_refuse(message, "it is not for a traind", error);
    }
}

int main(int argc, char **argv) {
    static const struct daemon traind = {.role = ROLE_TRAIND,
                                         .summary = "Scores and trains for a Baton job.",
                                         .start = start,
                                         .handle = handle,
                                         .stop = stop};
    return worker_main(&traind, argc, argv);
}
