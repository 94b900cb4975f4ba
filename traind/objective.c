// The head's outputs come to the host, where the loss is, and their derivatives go back.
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

// Evaluates the loss on a run of `objective->outputs`. The arrays are the run's own.
static void evaluate(struct objective *objective, struct chunk run, const float *entropies,
                     float *d_outputs, float *d_entropies) {
    const struct batch *batch = objective->batch;
    loss_evaluate(&batch->request->loss,
                  (struct loss_batch){.outputs = objective->outputs + run.first,
                                      .entropies = entropies,
                                      .terms = batch->terms + run.first,
                                      .d_outputs = d_outputs,
                                      .d_entropies = d_entropies,
                                      .count = run.count,
                                      .sequence_outputs = batch->sequence_outputs,
                                      .sequences = batch->sequences},
                  &objective->totals);
}

// From the run's scores on the device, by way of the loss, to its slopes there if those are needed.
static bool evaluate_scores(struct objective *objective, struct chunk run, struct error *error) {
    struct backend *backend = objective->worker->backend;
    const struct training_workspace *workspace = objective->workspace;
    struct token_score *scores = NEW(struct token_score, run.count);
    struct token_slope *slopes = NEW(struct token_slope, run.count);
    float *entropies = NEW(float, 3 * run.count);
    float *d_logprobs = entropies + run.count, *d_entropies = d_logprobs + run.count;

    backend->copy(backend, LANE_COMPUTE, scores, workspace->scores + run.first,
                  run.count * (int64_t)sizeof *scores);
    bool ok = backend->finish(backend, error);
    for (int64_t i = 0; i < run.count; i++) {
        objective->outputs[run.first + i] = scores[i].logprob;
        entropies[i] = scores[i].entropy;
    }
    evaluate(objective, run, entropies, d_logprobs, d_entropies);
    if (ok && objective->batch->request->backward) {
        for (int64_t i = 0; i < run.count; i++)
            slopes[i] = (struct token_slope){d_logprobs[i], d_entropies[i]};
        backend->copy(backend, LANE_COMPUTE, workspace->slopes + run.first, slopes,
                      run.count * (int64_t)sizeof *slopes);
    }
    free(scores);
    free(slopes);
    free(entropies);
    return ok;
}

static struct chunk chunk_at(const struct objective *objective, struct chunk run, int64_t first) {
    int64_t rest = run.first + run.count - first;
    return (struct chunk){first, smaller(rest, objective->worker->job.plan.logit_rows)};
}

// A run of outputs whose slopes depend on nothing outside it. If it has several chunks, the logits
// of all but the last are gone by the time the slopes are known, and are computed again.
static bool run_tokens(struct objective *objective, struct chunk run, struct error *error) {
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
    if (!evaluate_scores(objective, run, error))
        return false;
    if (!objective->batch->request->backward)
        return true;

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
static bool run_scalars(struct objective *objective, struct chunk run, struct error *error) {
    struct backend *backend = objective->worker->backend;
    struct pass *pass = objective->pass;
    int64_t width = activations_output_width(pass->model), count = run.count * width;
    float *rows = NEW(float, count);
    float *entropies = NEW(float, 3 * run.count);
    float *d_values = entropies + run.count, *d_entropies = d_values + run.count;
    pass_logits(pass, objective->view, run);
    backend->copy(backend, LANE_COMPUTE, rows, pass->activations.logits, 4 * count);
    bool ok = backend->finish(backend, error);
    for (int64_t i = 0; i < run.count; i++)
        objective->outputs[run.first + i] = rows[i * width];
    evaluate(objective, run, entropies, d_values, d_entropies);

    if (ok && objective->batch->request->backward) {
        for (int64_t i = 0; i < count; i++)
            rows[i] = i % width ? 0 : d_values[i / width];
        backend->copy(backend, LANE_COMPUTE, pass->activations.logits, rows, 4 * count);
        backend->convert(backend, pass->activations.d_logits, backend->dtype,
                         pass->activations.logits, DTYPE_FP32, count);
        pass_logits_backward(pass, objective->view, run);
    }
    free(rows);
    free(entropies);
    return ok;
}

bool objective_run(struct objective *objective, struct error *error) {
    const struct pass_request *request = objective->batch->request;
    struct chunk all = {0, objective->batch->outputs};
    if (all.count == 0)
        return true;
    if (objective->pass->model->shape.head == HEAD_SCALAR)
        return run_scalars(objective, all, error);
    if (!request->backward || !loss_is_by_token(&request->loss))
        return run_tokens(objective, all, error);
    for (int64_t first = 0; first < all.count; first += objective->worker->job.plan.logit_rows)
        if (!run_tokens(objective, chunk_at(objective, all, first), error))
            return false;
    return true;
}
