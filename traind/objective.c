// The head's outputs come to the host, where the loss is, and their slopes go back.
#include "traind/objective.h"

#include "traind/loss.h"

static struct score_tokens score_call(const struct objective *objective, struct chunk chunk) {
    const struct model *model = objective->pass->model;
    return (struct score_tokens){
        .distribution = {chunk.count, model->shape.vocabulary, activations_output_width(model),
                         objective->pass->activations.logits,
                         objective->batch->request->loss.inverse_temperature},
        .tokens = objective->targets + chunk.first,
        .scores = objective->workspace->scores + chunk.first};
}

static void evaluate(struct objective *objective, struct chunk run, struct token_slope *slopes) {
    const struct batch *batch = objective->batch;
    loss_evaluate(&batch->request->loss,
                  (struct loss_batch){objective->scores + run.first, batch->terms + run.first,
                                      slopes + run.first, run.count, batch->sequence_outputs,
                                      batch->sequences},
                  &objective->totals);
}

static struct chunk chunk_at(const struct objective *objective, struct chunk run, int64_t first) {
    int64_t rest = run.first + run.count - first;
    return (struct chunk){first, smaller(rest, objective->worker->job.plan.logit_rows)};
}

// A run of outputs whose slopes depend on nothing outside it. If it has several chunks, the logits
// of all but the last are gone by the time the slopes are known, and are computed again.
static bool run_tokens(struct objective *objective, struct chunk run, struct token_slope *slopes,
                       struct error *error) {
    struct backend *backend = objective->worker->backend;
    const struct training_workspace *workspace = objective->workspace;
    int64_t end = run.first + run.count, step = objective->worker->job.plan.logit_rows, newest = 0;
    for (int64_t first = run.first; first < end; first += step) {
        struct chunk chunk = chunk_at(objective, run, first);
        struct score_tokens call = score_call(objective, chunk);
        pass_logits(objective->pass, objective->view, chunk);
        backend->score_tokens(backend, &call);
        worker_progress(objective->worker);
        newest = first;
    }
    backend->copy(backend, LANE_COMPUTE, objective->scores + run.first,
                  workspace->scores + run.first, run.count * (int64_t)sizeof(struct token_score));
    if (!backend->finish(backend, error))
        return false;
    evaluate(objective, run, slopes);
    if (!objective->batch->request->backward)
        return true;

    backend->copy(backend, LANE_COMPUTE, workspace->slopes + run.first, slopes + run.first,
                  run.count * (int64_t)sizeof *slopes);
    for (int64_t first = newest; first >= run.first; first -= step) {
        struct chunk chunk = chunk_at(objective, run, first);
        struct score_tokens_backward call = {score_call(objective, chunk),
                                             workspace->slopes + first,
                                             objective->pass->activations.d_logits};
        if (first != newest)
            pass_logits(objective->pass, objective->view, chunk);
        backend->score_tokens_backward(backend, &call);
        pass_logits_backward(objective->pass, objective->view, chunk);
        worker_progress(objective->worker);
    }
    return true;
}

// A scalar is the first column of its row of logits, and they all fit in one chunk.
static bool run_scalars(struct objective *objective, struct chunk run, struct token_slope *slopes,
                        struct error *error) {
    struct backend *backend = objective->worker->backend;
    struct pass *pass = objective->pass;
    int64_t width = activations_output_width(pass->model), count = run.count * width;
    float *rows = NEW(float, count);
    pass_logits(pass, objective->view, run);
    backend->copy(backend, LANE_COMPUTE, rows, pass->activations.logits, 4 * count);
    bool ok = backend->finish(backend, error);
    for (int64_t i = 0; i < run.count; i++)
        objective->scores[i].logprob = rows[i * width];
    evaluate(objective, run, slopes);

    if (ok && objective->batch->request->backward) {
        for (int64_t i = 0; i < count; i++)
            rows[i] = i % width ? 0 : slopes[i / width].logprob;
        backend->copy(backend, LANE_COMPUTE, pass->activations.logits, rows, 4 * count);
        backend->convert(backend, pass->activations.d_logits, backend->dtype,
                         pass->activations.logits, DTYPE_FP32, count);
        pass_logits_backward(pass, objective->view, run);
    }
    free(rows);
    return ok;
}

bool objective_run(struct objective *objective, struct error *error) {
    const struct pass_request *request = objective->batch->request;
    struct chunk all = {0, objective->batch->outputs};
    bool scalar = objective->pass->model->shape.head == HEAD_SCALAR;
    bool by_chunk = !scalar && request->backward && loss_is_by_token(&request->loss);
    struct token_slope *slopes = NEW(struct token_slope, all.count);
    bool ok = true;
    for (int64_t first = 0; ok && first < all.count;) {
        struct chunk run = by_chunk ? chunk_at(objective, all, first) : all;
        ok = (scalar ? run_scalars : run_tokens)(objective, run, slopes, error);
        first += run.count;
    }
    free(slopes);
    return ok;
}
