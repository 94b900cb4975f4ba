// Deals micro-batches to the ranks in turn, and collects what comes back.
#include "coordinator/loop/passes.h"

#include <math.h>
#include <string.h>

// A micro-batch that has been sent.
struct errand {
    struct sweep *sweep;
    int64_t first_output, outputs;
    bool done;
    struct pass_result result;
};

struct errands {
    ARRAY(struct errand) all;
    uint64_t first_request;
};

// A policy can sample the spare ids above its tokenizer's, for which a reward model or a critic
// with the same tokenizer may have no rows.
static void confine_tokens(int32_t *tokens, size_t count, int32_t vocabulary) {
    for (size_t i = 0; i < count; i++)
        tokens[i] = tokens[i] < vocabulary ? tokens[i] : 0;
}

static void send_sweep(struct engine *engine, struct sweep *sweep, bool first, bool last,
                       struct errands *errands) {
    const struct job *job = engine->options.job;
    int32_t vocabulary = job->stores[job->models[sweep->model].base].shape.vocabulary;
    struct packing packing =
        packing_make(&sweep->workload, job->plan.micro_batch_tokens, job->ranks);
    struct term *zeros = NEW(struct term, sweep->terms ? 0 : job->plan.micro_batch_tokens);
    int64_t first_output = 0;
    for (int64_t i = 0; i < packing.count; i++) {
        struct micro_batch *batch = &packing.batches[i];
        int64_t outputs = (int64_t)batch->output_rows.count;
        struct pass_request request = {.model = sweep->model,
                                       .loss = sweep->loss,
                                       .backward = sweep->backward,
                                       .first = first && i < job->ranks,
                                       .last = last && i >= packing.count - job->ranks};
        confine_tokens(batch->tokens.items, batch->tokens.count, vocabulary);
        confine_tokens(batch->targets.items, batch->targets.count, vocabulary);
        struct message message = {
            .type = MESSAGE_PASS,
            .request = ++engine->requests,
            .pass = {.request = &request,
                     .tokens = LIST_OF(batch->tokens),
                     .segments = LIST_OF(batch->segments),
                     .sequence_outputs = LIST_OF(batch->sequence_outputs),
                     .output_rows = LIST_OF(batch->output_rows),
                     .targets = LIST_OF(batch->targets),
                     .terms = {sweep->terms ? sweep->terms + first_output : zeros, outputs}}};
        worker_group_send(&engine->workers, ROLE_TRAIND, (int32_t)(i % job->ranks), &message);
        ARRAY_PUSH(
            &errands->all,
            (struct errand){.sweep = sweep, .first_output = first_output, .outputs = outputs});
        first_output += outputs;
    }
    free(zeros);
    packing_free(&packing);
}

// Returns whether the message completes an errand.
static bool take_reply(struct errands *errands, const struct message *message) {
    uint64_t index = message->request - errands->first_request;
    if (message->type != MESSAGE_PASSED || index >= errands->all.count ||
        errands->all.items[index].done)
        return false;
    struct errand *errand = &errands->all.items[index];
    errand->done = true;
    errand->result = *message->passed.result;
    if (errand->sweep->loss.kind == LOSS_NONE) {
        INVARIANT(message->passed.outputs.count == errand->outputs);
        memcpy(errand->sweep->outputs + errand->first_output, message->passed.outputs.items,
               errand->outputs * sizeof(float));
    }
    return true;
}

static void add_result(struct pass_result *sum, const struct pass_result *part) {
    sum->totals.loss += part->totals.loss;
    sum->totals.entropy += part->totals.entropy;
    sum->totals.clipped += part->totals.clipped;
    sum->totals.correct += part->totals.correct;
    sum->totals.gap = fmax(sum->totals.gap, part->totals.gap);
    sum->sum_of_squares += part->sum_of_squares;
}

static bool adds_to(const struct sweep *sweep, const struct sweep *other) {
    return other->backward && other->model == sweep->model;
}

// Returns early, and well, if the cycle is aborted.
static bool attempt(struct engine *engine, struct sweep *sweeps, size_t count,
                    struct error *error) {
    struct errands errands = {.first_request = engine->requests + 1};
    for (size_t i = 0; i < count && !engine->machine.aborted; i++) {
        sweeps[i].result = (struct pass_result){0};
        send_sweep(engine, &sweeps[i], i == 0 || !adds_to(&sweeps[i], &sweeps[i - 1]),
                   i + 1 == count || !adds_to(&sweeps[i], &sweeps[i + 1]), &errands);
    }
    for (size_t i = 0; i < count; i++)
        if (sweeps[i].meanwhile)
            sweeps[i].meanwhile(sweeps[i].context);
    bool ok = true;
    for (size_t awaited = errands.all.count; ok && awaited && !engine->machine.aborted;) {
        struct arrival arrival;
        ok = engine_poll(engine, -1, &arrival, error);
        awaited -= arrival.came && take_reply(&errands, &arrival.message);
        message_free(&arrival.message);
    }
    for (size_t i = 0; i < errands.all.count; i++)
        add_result(&errands.all.items[i].sweep->result, &errands.all.items[i].result);
    ARRAY_FREE(&errands.all);
    return ok;
}

bool passes_run(struct engine *engine, struct sweep *sweeps, size_t count, struct error *error) {
    model_set models = 0;
    for (size_t i = 0; i < count; i++)
        models |= model_bit(sweeps[i].model);
    for (;;) {
        if (!engine_open(engine, PURPOSE_TRAIN, models, error) ||
            !attempt(engine, sweeps, count, error))
            return false;
        if (!engine->machine.aborted)
            return true;
        if (!engine_close(engine, NULL, error))
            return false;
    }
}

bool passes_score(struct engine *engine, struct sweep *sweeps, size_t count, struct error *error) {
    return count == 0 ||
           (passes_run(engine, sweeps, count, error) && engine_close(engine, NULL, error));
}
