// gend: turns prefixes of tokens into samples, for as long as it holds a lease.
#include "common/base/text.h"
#include "gend/attach.h"
#include "gend/runner.h"

struct gend {
    struct worker *worker;
    struct runner runner;
    struct scheduler scheduler; // lasts for one lease, as the cache does
    struct prefill prefill;
};

static void stop(void *state) {
    struct gend *gend = state;
    scheduler_free(&gend->scheduler);
    runner_close(&gend->runner);
    prefill_free(&gend->prefill);
    free(gend);
}

static void *start(struct worker *worker, struct error *error) {
    struct gend *gend = NEW(struct gend, 1);
    gend->worker = worker;
    if (runner_open(&gend->runner, worker, error))
        return gend;
    stop(gend);
    return NULL;
}

static bool requests_are_sound(const struct gend *gend, const struct generate_body *body) {
    int64_t token_count = 0;
    for (int64_t i = 0; i < body->requests.count; i++) {
        const struct sequence_request *request = &body->requests.items[i];
        if (request->token_count < 1 || request->token_count >= request->limit ||
            request->limit > gend->worker->job.plan.max_positions ||
            request->stop_tokens.count > MAX_END_TOKENS)
            return false;
        token_count += request->token_count;
    }
    for (int64_t i = 0; i < body->tokens.count; i++)
        if (body->tokens.items[i] < 0 ||
            body->tokens.items[i] >= gend->runner.model.shape.vocabulary)
            return false;
    return token_count == body->tokens.count;
}

static bool handle(void *state, const struct message *message, struct error *error) {
    struct gend *gend = state;
    const struct plan *plan = &gend->worker->job.plan;
    switch (message->type) {
    case MESSAGE_GRANT:
        runner_begin_lease(&gend->runner);
        scheduler_init(&gend->scheduler, plan->decode_rows, plan->cache_pages, plan->state_slots);
        return true;
    case MESSAGE_GENERATE:
        if (!requests_are_sound(gend, &message->generate))
            return worker_refuse(message, "its sequences do not fit the plan", error);
        scheduler_add(&gend->scheduler, message->generate.requests.items,
                      message->generate.requests.count, message->generate.tokens.items);
        return true;
    case MESSAGE_CANCEL:
        for (int64_t i = 0; i < message->cancelled.count; i++)
            scheduler_cancel(&gend->scheduler, message->cancelled.items[i]);
        return true;
    case MESSAGE_RECALL:
        scheduler_free(&gend->scheduler);
        return true;
    default:
        return worker_refuse(message, "it is not for a gend", error);
    }
}

static bool has_work(const void *state) {
    const struct gend *gend = state;
    return gend->scheduler.running.count || gend->scheduler.waiting.count;
}

// One pass of prefill and one burst. Everything drawn is reported at once, so nothing is lost with
// this process.
static bool work(void *state, struct error *error) {
    struct gend *gend = state;
    struct worker *worker = gend->worker;
    struct scheduler *scheduler = &gend->scheduler;
    scheduler_prefill(scheduler, worker->job.plan.prefill_rows, &gend->prefill);
    runner_prefill(&gend->runner, scheduler, &gend->prefill);
    struct burst burst = scheduler_burst(scheduler, runner_burst_steps(&gend->runner));
    if (!burst.rows)
        return true;
    if (!runner_decode(&gend->runner, scheduler, burst, error))
        return false;

    struct progress_report report = {0};
    scheduler_advance(scheduler, burst, gend->runner.draws, &report);
    if (gend->runner.model.place.rank == 0) // the rest of its group have drawn the same
        worker_send(worker,
                    (struct message){.type = MESSAGE_PROGRESS,
                                     .request = worker->cycle_id,
                                     .progress = {&worker->cycle.versions[worker->job.generator],
                                                  LIST_OF(report.sequences),
                                                  LIST_OF(report.draws),
                                                  {&gend->runner.expert_tally, 1}}});
    ARRAY_FREE(&report.sequences);
    ARRAY_FREE(&report.draws);
    return true;
}

int main(int argc, char **argv) {
    static const struct daemon gend = {.role = ROLE_GEND,
                                       .summary = "Generates samples for a Baton job.",
                                       .start = start,
                                       .handle = handle,
                                       .has_work = has_work,
                                       .work = work,
                                       .stop = stop};
    bool supervised = argc > 1 && text_starts_with(argv[1], "--job");
    return supervised ? worker_main(&gend, argc, argv) : attach_main(argc, argv);
}
