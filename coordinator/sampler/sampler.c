// Sends requests to the gends, and takes in their tokens.
#include "coordinator/sampler/sampler.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/base/number.h"
#include "coordinator/sampler/affinity.h"
#include "coordinator/sampler/balancer.h"

struct request {
    struct work work; // first, so that the balancer's pointer is one to the request
    ARRAY(int32_t) tokens;
    int32_t prompt_tokens, limit;
    struct sampling sampling;
    struct end_tokens stop_tokens;
    ARRAY(char *) stop_texts;
    int64_t stop_bytes; // of the longest
};

struct sampler {
    struct engine *engine;
    const struct tokenizer *tokenizer;
    struct balancer balancer;
    struct expert_tally expert_tally;
    struct affinity affinity;
    int64_t next_id;

    // As the last look at the engine found them.
    uint64_t cycle_id;
    int32_t *holders; // by rank
    size_t *quotas;   // likewise

    // The events' draws lie one after another. A cancelled request's events have the id NONE.
    ARRAY(struct sample_event) events;
    ARRAY(struct draw) draws;
    size_t taken_events, taken_draws;
};

const char *finish_name(enum finish finish) {
    static const char *const names[] = {[FINISH_STOP] = "stop", [FINISH_LENGTH] = "length"};
    return names[finish];
}

static struct request *request_of(struct work *work) {
    return (struct request *)work;
}

static void request_free(struct request *request) {
    for (size_t i = 0; i < request->stop_texts.count; i++)
        free(request->stop_texts.items[i]);
    ARRAY_FREE(&request->stop_texts);
    ARRAY_FREE(&request->tokens);
    free(request);
}

int64_t sampler_submit(struct sampler *sampler, const struct sample_request *request) {
    INVARIANT(request->token_count > 0 && request->max_new_tokens > 0 &&
              request->max_new_tokens <=
                  engine_job(sampler->engine)->plan.max_positions - request->token_count);
    struct request *own = NEW(struct request, 1);
    *own = (struct request){.work = {.id = sampler->next_id++, .group = request->group},
                            .prompt_tokens = request->token_count - request->sampled_tokens,
                            .limit = request->token_count + request->max_new_tokens,
                            .sampling = request->sampling,
                            .stop_tokens = request->stop_tokens};
    own->work.preferred_rank =
        affinity_find(&sampler->affinity, request->tokens, request->token_count);
    ARRAY_APPEND(&own->tokens, request->tokens, request->token_count);
    for (size_t i = 0; i < request->stop_texts.count; i++) {
        const char *text = request->stop_texts.items[i];
        ARRAY_PUSH(&own->stop_texts, text_copy(text));
        own->stop_bytes = larger(own->stop_bytes, (int64_t)strlen(text));
    }
    balancer_add(&sampler->balancer, &own->work);
    return own->work.id;
}

void sampler_cancel(struct sampler *sampler, int64_t id) {
    for (size_t i = sampler->taken_events; i < sampler->events.count; i++)
        if (sampler->events.items[i].id == id)
            sampler->events.items[i].id = NONE;
    struct work *work = balancer_find(&sampler->balancer, id);
    if (!work)
        return;
    balancer_remove(&sampler->balancer, work);
    request_free(request_of(work));
}

bool sampler_next(struct sampler *sampler, struct sample_event *event) {
    while (sampler->taken_events < sampler->events.count) {
        *event = sampler->events.items[sampler->taken_events++];
        event->draws = sampler->draws.items + sampler->taken_draws;
        sampler->taken_draws += event->draw_count;
        if (event->id != NONE)
            return true;
    }
    sampler->events.count = sampler->taken_events = 0;
    sampler->draws.count = sampler->taken_draws = 0;
    return false;
}

// Ends the attempts of every worker that has lost its lease since the last look, and with them the
// need to cancel any.
static void follow_leases(struct sampler *sampler) {
    struct balancer *balancer = &sampler->balancer;
    uint64_t cycle_id = engine_cycle(sampler->engine, PURPOSE_GENERATE);
    bool same_cycle = cycle_id == sampler->cycle_id;
    for (int32_t rank = 0; rank < balancer->ranks; rank++) {
        int32_t holder = engine_gend(sampler->engine, rank).holder;
        if (!same_cycle || holder != sampler->holders[rank])
            balancer_take_back(balancer, rank);
        sampler->holders[rank] = holder;
    }
    if (same_cycle)
        return;
    int32_t own = engine_job(sampler->engine)->ranks;
    for (int32_t rank = own; sampler->cycle_id && rank < balancer->ranks; rank++)
        engine_note_pace(sampler->engine, rank, balancer_kept_pace(balancer, rank, own));
    balancer_reset(balancer);
    memset(&sampler->affinity, 0, sizeof sampler->affinity); // the caches are empty
    sampler->cycle_id = cycle_id;
}

// A gend ignores an id that it does not know, but may be sent nothing without a lease.
static void send_cancellations(struct sampler *sampler) {
    struct balancer *balancer = &sampler->balancer;
    for (size_t i = 0; i < balancer->cancelled.count; i++) {
        const struct cancellation *cancellation = &balancer->cancelled.items[i];
        if (sampler->holders[cancellation->rank] != NONE)
            engine_send(sampler->engine, ROLE_GEND, cancellation->rank,
                        &(struct message){.type = MESSAGE_CANCEL,
                                          .cancelled = {&cancellation->sequence_id, 1}});
    }
    balancer->cancelled.count = 0;
}

static void send_attempts(struct sampler *sampler, int32_t rank) {
    struct balancer *balancer = &sampler->balancer;
    ARRAY(struct sequence_request) sequences = {0};
    ARRAY(int32_t) tokens = {0};
    for (size_t i = 0; i < balancer->started.count; i++) {
        struct work *work;
        struct attempt *attempt =
            balancer_find_attempt(balancer, balancer->started.items[i], &work);
        if (attempt->rank != rank)
            continue;
        const struct request *request = request_of(work);
        attempt->start = (int32_t)request->tokens.count;
        ARRAY_PUSH(&sequences, (struct sequence_request){.id = attempt->sequence_id,
                                                         .sampling = request->sampling,
                                                         .stop_tokens = request->stop_tokens,
                                                         .token_count = attempt->start,
                                                         .limit = request->limit});
        ARRAY_APPEND(&tokens, request->tokens.items, request->tokens.count);
    }
    if (sequences.count)
        engine_send(sampler->engine, ROLE_GEND, rank,
                    &(struct message){.type = MESSAGE_GENERATE,
                                      .generate = {LIST_OF(sequences), LIST_OF(tokens)}});
    ARRAY_FREE(&sequences);
    ARRAY_FREE(&tokens);
}

void sampler_dispatch(struct sampler *sampler) {
    struct balancer *balancer = &sampler->balancer;
    follow_leases(sampler);
    int32_t workers = 0;
    for (int32_t rank = 0; rank < balancer->ranks; rank++)
        workers += engine_gend(sampler->engine, rank).expected;
    for (int32_t rank = 0; rank < balancer->ranks; rank++) {
        struct gend_status gend = engine_gend(sampler->engine, rank);
        sampler->quotas[rank] =
            gend.holder == NONE ? 0 : balancer_quota(balancer, rank, workers, gend.decode_rows);
    }
    balancer_assign(balancer, sampler->quotas, clock_now());
    send_cancellations(sampler);
    for (int32_t rank = 0; rank < balancer->ranks; rank++)
        if (sampler->quotas[rank])
            send_attempts(sampler, rank);
    balancer->started.count = 0;
}

// Earlier tokens have been looked at, so any match ends in the newest. No token is shorter than a
// byte, and a few more than that keep a character that is cut off at the start out of any match.
static bool completes_stop_text(const struct sampler *sampler, const struct request *request) {
    if (!request->stop_texts.count)
        return false;
    int64_t count = (int64_t)request->tokens.count;
    int64_t tail = smaller(count - request->prompt_tokens, request->stop_bytes + 4);
    struct buffer text = {0};
    tokenizer_decode(sampler->tokenizer, request->tokens.items + count - tail, tail,
                     DECODE_KEEP_SPECIAL, &text);
    bool found = false;
    for (size_t i = 0; i < request->stop_texts.count; i++) {
        const char *stop = request->stop_texts.items[i];
        found |= memmem(text.data, text.bytes, stop, strlen(stop)) != NULL;
    }
    buffer_free(&text);
    return found;
}

static enum finish add_token(const struct sampler *sampler, struct request *request,
                             int32_t token) {
    ARRAY_PUSH(&request->tokens, token);
    if (end_tokens_include(&request->stop_tokens, token) || completes_stop_text(sampler, request))
        return FINISH_STOP;
    return request->tokens.count == (size_t)request->limit ? FINISH_LENGTH : FINISH_NONE;
}

// The next turn starts with all of this one, or with its prompt if the client rewrites the reply.
// The last token has not been through the model.
static void note_prefixes(struct sampler *sampler, const struct request *request, int32_t rank) {
    const int32_t *tokens = request->tokens.items;
    affinity_note(&sampler->affinity, tokens, request->prompt_tokens, rank);
    affinity_note(&sampler->affinity, tokens, (int64_t)request->tokens.count - 1, rank);
}

// Of two attempts, the one behind reports tokens that are known. They differ only if the job allows
// mixed workers, and then what that one draws next would not follow from the request.
static void take_draws(struct sampler *sampler, struct request *request, struct attempt *attempt,
                       struct sequence_progress report, const struct draw *draws, int64_t version) {
    struct balancer *balancer = &sampler->balancer;
    int64_t known = smaller(report.draw_count, (int64_t)request->tokens.count - report.position);
    attempt->drawn += report.draw_count;
    for (int64_t i = 0; i < known; i++) {
        if (draws[i].token != request->tokens.items[report.position + i]) {
            balancer_cancel(balancer, &request->work, attempt);
            return;
        }
    }
    if (known == report.draw_count)
        return;

    struct sample_event event = {.id = request->work.id,
                                 .version = version,
                                 .worker = attempt->rank,
                                 .cached_tokens = report.cached_tokens};
    for (int64_t i = known; i < report.draw_count && !event.finish; i++, event.draw_count++) {
        ARRAY_PUSH(&sampler->draws, draws[i]);
        event.finish = add_token(sampler, request, draws[i].token);
    }
    ARRAY_PUSH(&sampler->events, event);
    if (!event.finish) {
        balancer_advance(balancer, &request->work, attempt);
        return;
    }
    if (!report.finished) // the gend knows nothing of stop texts
        ARRAY_PUSH(&balancer->cancelled, (struct cancellation){attempt->rank, report.id});
    note_prefixes(sampler, request, attempt->rank);
    balancer_finish(balancer, &request->work, attempt, clock_now());
    request_free(request);
}

// A report from an earlier cycle, or on an attempt that has ended, is only late.
static bool take_progress(void *context, int32_t rank, const struct message *message,
                          struct error *error) {
    struct sampler *sampler = context;
    const struct progress_body *body = &message->progress;
    if (message->request != engine_cycle(sampler->engine, PURPOSE_GENERATE))
        return true;
    int64_t version = *body->version;
    if (version != engine_versions(sampler->engine)[engine_job(sampler->engine)->generator])
        return error_set(error, "gend.%d sent samples of version %lld", rank, (long long)version);

    for (int64_t i = 0; i < body->expert_tallies.count; i++) {
        sampler->expert_tally.experts += body->expert_tallies.items[i].experts;
        sampler->expert_tally.touched += body->expert_tallies.items[i].touched;
    }
    int64_t first = 0;
    for (int64_t i = 0; i < body->sequences.count; i++) {
        struct sequence_progress report = body->sequences.items[i];
        struct work *work;
        struct attempt *attempt = balancer_find_attempt(&sampler->balancer, report.id, &work);
        bool sound = report.draw_count >= 0 && report.draw_count <= body->draws.count - first;
        if (attempt)
            sound &= attempt->rank == rank && report.position == attempt->start + attempt->drawn;
        if (!sound)
            return error_set(error, "gend.%d sent a report that makes no sense", rank);
        if (attempt)
            take_draws(sampler, request_of(work), attempt, report, body->draws.items + first,
                       version);
        first += report.draw_count;
    }
    return true;
}

static bool before_wait(void *context, struct error *error) {
    (void)error;
    sampler_dispatch(context);
    return true;
}

struct sampler *sampler_open(struct engine *engine, const struct tokenizer *tokenizer) {
    int32_t ranks = engine_job(engine)->ranks + MAX_REPLICAS;
    struct sampler *sampler = NEW(struct sampler, 1);
    sampler->engine = engine;
    sampler->tokenizer = tokenizer;
    sampler->holders = NEW(int32_t, ranks);
    sampler->quotas = NEW(size_t, ranks);
    balancer_init(&sampler->balancer, ranks);
    engine_subscribe(engine, MESSAGE_PROGRESS, (struct message_handler){take_progress, sampler});
    event_loop_add_hook(engine_loop(engine), (struct event_handler){before_wait, sampler});
    return sampler;
}

void sampler_close(struct sampler *sampler) {
    if (!sampler)
        return;
    event_loop_remove(engine_loop(sampler->engine), sampler);
    engine_subscribe(sampler->engine, MESSAGE_PROGRESS, (struct message_handler){0});
    for (size_t i = 0; i < sampler->balancer.works.count; i++)
        request_free(request_of(sampler->balancer.works.items[i]));
    balancer_free(&sampler->balancer);
    ARRAY_FREE(&sampler->events);
    ARRAY_FREE(&sampler->draws);
    free(sampler->holders);
    free(sampler->quotas);
    free(sampler);
}

struct expert_tally sampler_expert_tally(const struct sampler *sampler) {
    return sampler->expert_tally;
}
