// Sends micro-batches to the ranks, round robin, and collects what comes back.
#include "coordinator/trainer/trainer.h"

#include <string.h>

#include "common/base/number.h"

// A micro-batch that has been sent.
struct pending {
    struct model_pass *pass;
    int64_t first_output, outputs;
    bool done;
    struct pass_result result;
};

struct trainer {
    struct engine *engine;
    struct model_pass *passes; // the caller's, from trainer_start until trainer_wait returns
    size_t pass_count;
    ARRAY(struct pending) pending;
    uint64_t first_request; // the number of the first of them; a reply to a lower one is late
    size_t awaited;
};

// A policy can sample the spare ids above its tokenizer's, for which a reward model or a critic
// with the same tokenizer may have no rows.
static void confine_tokens(int32_t *tokens, size_t count, int32_t vocabulary) {
    for (size_t i = 0; i < count; i++)
        tokens[i] = tokens[i] < vocabulary ? tokens[i] : 0;
}

static void send_pass(struct trainer *trainer, struct model_pass *pass, bool first, bool last) {
    const struct job *job = engine_job(trainer->engine);
    int32_t vocabulary = job->stores[job->models[pass->model].base].shape.vocabulary;
    int64_t tokens = plan_pass_tokens(&job->plan, pass->backward);
    struct packing packing = packing_make(&pass->workload, tokens, job->ranks);
    struct term *zeros = NEW(struct term, pass->terms ? 0 : tokens);
    int64_t first_output = 0;
    for (int64_t i = 0; i < packing.count; i++) {
        struct micro_batch *batch = &packing.batches[i];
        int64_t outputs = (int64_t)batch->output_rows.count;
        struct pass_request request = {.model = pass->model,
                                       .loss = pass->loss,
                                       .backward = pass->backward,
                                       .first = first && i < job->ranks,
                                       .last = last && i >= packing.count - job->ranks};
        confine_tokens(batch->tokens.items, batch->tokens.count, vocabulary);
        confine_tokens(batch->targets.items, batch->targets.count, vocabulary);
        struct message message = {
            .type = MESSAGE_PASS,
            .request = trainer->first_request + trainer->pending.count,
            .pass = {.request = &request,
                     .tokens = LIST_OF(batch->tokens),
                     .segments = LIST_OF(batch->segments),
                     .sequence_outputs = LIST_OF(batch->sequence_outputs),
                     .output_rows = LIST_OF(batch->output_rows),
                     .targets = LIST_OF(batch->targets),
                     .terms = {pass->terms ? pass->terms + first_output : zeros, outputs}}};
        engine_send(trainer->engine, ROLE_TRAIND, (int32_t)(i % job->ranks), &message);
        ARRAY_PUSH(
            &trainer->pending,
            (struct pending){.pass = pass, .first_output = first_output, .outputs = outputs});
        trainer->awaited++;
        first_output += outputs;
    }
    free(zeros);
    packing_free(&packing);
}

static bool take_reply(void *context, int32_t rank, const struct message *message,
                       struct error *error) {
    struct trainer *trainer = context;
    uint64_t index = message->request - trainer->first_request;
    if (index >= trainer->pending.count || trainer->pending.items[index].done)
        return true;
    struct pending *pending = &trainer->pending.items[index];
    if (pending->pass->loss.kind == LOSS_NONE) {
        if (message->passed.outputs.count != pending->outputs)
            return error_set(error, "traind.%d sent a result that makes no sense", rank);
        memcpy(pending->pass->outputs + pending->first_output, message->passed.outputs.items,
               pending->outputs * sizeof(float));
    }
    pending->result = *message->passed.result;
    pending->done = true;
    trainer->awaited--;
    return true;
}

static void add_result(struct pass_result *sum, const struct pass_result *part) {
    loss_totals_add(&sum->totals, &part->totals);
    sum->sum_of_squares += part->sum_of_squares;
}

static bool adds_to(const struct model_pass *pass, const struct model_pass *other) {
    return other->backward && other->model == pass->model;
}

static bool open_and_send(struct trainer *trainer, struct error *error) {
    struct model_pass *passes = trainer->passes;
    size_t count = trainer->pass_count;
    model_set models = 0;
    for (size_t i = 0; i < count; i++)
        models |= model_bit(passes[i].model);
    if (!engine_open(trainer->engine, PURPOSE_TRAIN, models, error))
        return false;
    for (size_t i = 0; i < count && !engine_cycle_is_aborted(trainer->engine); i++) {
        passes[i].result = (struct pass_result){0};
        send_pass(trainer, &passes[i], i == 0 || !adds_to(&passes[i], &passes[i - 1]),
                  i + 1 == count || !adds_to(&passes[i], &passes[i + 1]));
    }
    return true;
}

// Returns early, and well, if the cycle is aborted. Nothing is pending afterwards.
static bool collect(struct trainer *trainer, struct error *error) {
    bool ok = true;
    while (ok && trainer->awaited && !engine_cycle_is_aborted(trainer->engine))
        ok = event_loop_run_once(engine_loop(trainer->engine), error);
    for (size_t i = 0; i < trainer->pending.count; i++)
        add_result(&trainer->pending.items[i].pass->result, &trainer->pending.items[i].result);
    trainer->first_request += trainer->pending.count;
    trainer->pending.count = trainer->awaited = 0;
    return ok;
}

bool trainer_start(struct trainer *trainer, struct model_pass *passes, size_t count,
                   struct error *error) {
    trainer->passes = passes;
    trainer->pass_count = count;
    return open_and_send(trainer, error);
}

bool trainer_wait(struct trainer *trainer, struct error *error) {
    while (collect(trainer, error)) {
        if (!engine_cycle_is_aborted(trainer->engine))
            return true;
        if (!engine_close(trainer->engine, NULL, error) || !open_and_send(trainer, error))
            break;
    }
    return false;
}

bool trainer_score(struct trainer *trainer, struct model_pass *passes, size_t count,
                   struct error *error) {
    return count == 0 ||
           (trainer_start(trainer, passes, count, error) && trainer_wait(trainer, error) &&
            engine_close(trainer->engine, NULL, error));
}

struct trainer *trainer_open(struct engine *engine) {
    struct trainer *trainer = NEW(struct trainer, 1);
    trainer->engine = engine;
    engine_subscribe(engine, MESSAGE_PASSED, (struct message_handler){take_reply, trainer});
    return trainer;
}

void trainer_close(struct trainer *trainer) {
    if (!trainer)
        return;
    engine_subscribe(trainer->engine, MESSAGE_PASSED, (struct message_handler){0});
    ARRAY_FREE(&trainer->pending);
    free(trainer);
}
