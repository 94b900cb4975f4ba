// Hands out sequences, and takes in their tokens.
#include "coordinator/loop/generation.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/base/random.h"
#include "coordinator/loop/dealer.h"

struct dispatcher {
    const struct generation *generation;
    struct engine *engine;
    struct episodes *episodes;
    struct sampling sampling;
    struct end_tokens stop_tokens;
    struct dealer dealer;
    int32_t *holders;         // by rank: the incarnation that was dealt its claims, or NONE
    ARRAY(int32_t) positions; // by claim: where its next report must start
    size_t unfinished;
    size_t stop_bytes; // of the longest stop string
};

float generation_inverse_temperature(const struct config_generation *settings) {
    return settings->temperature > 0 ? (float)(1 / settings->temperature) : 1;
}

static struct sequence_request request_for(const struct dispatcher *dispatcher,
                                           const struct episode *episode, size_t claim) {
    const struct generation *generation = dispatcher->generation;
    uint64_t key = random_bits(dispatcher->engine->options.job->seed, RANDOM_SAMPLING);
    key =
        random_bits(random_bits(random_bits(key, generation->step), episode->row), episode->number);
    struct sampling sampling = dispatcher->sampling;
    sampling.key = key;
    return (struct sequence_request){.id = (int64_t)claim,
                                     .sampling = sampling,
                                     .stop_tokens = dispatcher->stop_tokens,
                                     .token_count = (int32_t)episode->sample.tokens.count,
                                     .limit = episode->prompt_tokens +
                                              (int32_t)generation->settings->max_new_tokens};
}

// Sends the claims that have just been dealt.
static void send_claims(struct dispatcher *dispatcher, int32_t rank) {
    const struct dealer *dealer = &dispatcher->dealer;
    ARRAY(struct sequence_request) requests = {0};
    ARRAY(int32_t) tokens = {0};
    for (size_t claim = dispatcher->positions.count; claim < dealer->claims.count; claim++) {
        const struct episode *episode =
            &dispatcher->episodes->items[dealer->claims.items[claim].episode];
        ARRAY_PUSH(&requests, request_for(dispatcher, episode, claim));
        ARRAY_PUSH(&dispatcher->positions, (int32_t)episode->sample.tokens.count);
        for (size_t i = 0; i < episode->sample.tokens.count; i++)
            ARRAY_PUSH(&tokens, episode->sample.tokens.items[i]);
    }
    if (requests.count)
        engine_send(dispatcher->engine, ROLE_GEND, rank,
                    &(struct message){.type = MESSAGE_GENERATE,
                                      .generate = {LIST_OF(requests), LIST_OF(tokens)}});
    ARRAY_FREE(&requests);
    ARRAY_FREE(&tokens);
}

static void cancel(const struct dispatcher *dispatcher, int64_t claim) {
    engine_send(dispatcher->engine, ROLE_GEND, dispatcher->dealer.claims.items[claim].rank,
                &(struct message){.type = MESSAGE_CANCEL, .cancelled = {&claim, 1}});
}

// Straight after they are made, while their workers still hold the lease.
static void send_cancellations(struct dispatcher *dispatcher) {
    for (size_t i = 0; i < dispatcher->dealer.cancelled.count; i++)
        cancel(dispatcher, dispatcher->dealer.cancelled.items[i]);
    dispatcher->dealer.cancelled.count = 0;
}

static void deal(struct dispatcher *dispatcher) {
    struct dealer *dealer = &dispatcher->dealer;
    int32_t workers = 0;
    for (int32_t rank = 0; rank < dealer->ranks; rank++) {
        struct sampler sampler = engine_sampler(dispatcher->engine, rank);
        workers += sampler.expected;
        if (sampler.holder != dispatcher->holders[rank])
            dealer_take_back(dealer, rank);
        dispatcher->holders[rank] = sampler.holder;
    }
    for (int32_t rank = 0; rank < dealer->ranks; rank++) {
        if (dispatcher->holders[rank] == NONE)
            continue;
        int32_t decode_rows = engine_sampler(dispatcher->engine, rank).decode_rows;
        dealer_deal(dealer, rank, dealer_quota(dealer, rank, workers, decode_rows), clock_now());
        send_cancellations(dispatcher);
        send_claims(dispatcher, rank);
    }
}

// Earlier tokens have been looked at, so any match ends in the newest. No token is shorter than a
// byte, and a few more than that keep a character that is cut off at the start out of any match.
static bool completes_stop_string(const struct dispatcher *dispatcher,
                                  const struct episode *episode) {
    const struct config_texts *stops = &dispatcher->generation->settings->stop;
    if (!stops->count)
        return false;
    int64_t length = episode_length(episode),
            tail = smaller(length, (int64_t)dispatcher->stop_bytes + 4);
    struct buffer text = {0};
    tokenizer_decode(dispatcher->generation->tokenizer, episode_completion(episode) + length - tail,
                     tail, DECODE_KEEP_SPECIAL, &text);
    bool found = false;
    for (size_t i = 0; i < stops->count; i++)
        found |= memmem(text.data, text.bytes, stops->items[i], strlen(stops->items[i])) != NULL;
    buffer_free(&text);
    return found;
}

static void add_draw(const struct dispatcher *dispatcher, struct episode *episode, struct draw draw,
                     int64_t version) {
    struct sample *sample = &episode->sample;
    struct span *last = &sample->spans.items[sample->spans.count - 1];
    if (last->trained && last->version == version) {
        ARRAY_PUSH(&sample->tokens, draw.token);
        last->end++;
    } else {
        sample_append(sample, &draw.token, 1, true, version);
    }
    ARRAY_PUSH(&episode->logprobs, draw.logprob);
    episode->stopped = end_tokens_include(&dispatcher->stop_tokens, draw.token) ||
                       completes_stop_string(dispatcher, episode);
    episode->finished = episode->stopped ||
                        episode_length(episode) == dispatcher->generation->settings->max_new_tokens;
}

// In a race, the one behind reports tokens that are known. They differ only if the job allows mixed
// workers, and then what that one draws next would not follow from the episode.
static void take_draws(struct dispatcher *dispatcher, struct sequence_progress report,
                       const struct draw *draws, int64_t version) {
    struct claim *claim = &dispatcher->dealer.claims.items[report.id];
    struct episode *episode = &dispatcher->episodes->items[claim->episode];
    int64_t known =
        smaller(report.draw_count, (int64_t)episode->sample.tokens.count - report.position);
    claim->drawn += report.draw_count;
    for (int64_t i = 0; i < known; i++) {
        if (draws[i].token != episode->sample.tokens.items[report.position + i]) {
            dealer_cancel(&dispatcher->dealer, report.id);
            return;
        }
    }
    if (known == report.draw_count)
        return;
    for (int64_t i = known; i < report.draw_count && !episode->finished; i++)
        add_draw(dispatcher, episode, draws[i], version);
    episode->worker = claim->rank;
    dealer_advance(&dispatcher->dealer, report.id, episode->finished, clock_now());
    if (!episode->finished)
        return;
    if (!report.finished)
        cancel(dispatcher, report.id);
    dispatcher->unfinished--;
    dispatcher->generation->on_finished(dispatcher->generation->context, claim->episode);
}

static bool take_progress(struct dispatcher *dispatcher, int32_t rank,
                          const struct message *message, struct error *error) {
    const struct machine *machine = &dispatcher->engine->machine;
    if (message->type != MESSAGE_PROGRESS || message->request != machine->cycle_id)
        return true;
    int64_t version = *message->progress.version;
    if (version != machine->cycle.versions[dispatcher->engine->options.job->generator])
        return error_set(error, "gend.%d sent samples of version %lld", rank, (long long)version);

    const struct claim *claims = dispatcher->dealer.claims.items;
    const struct sequence_progress *reports = message->progress.sequences.items;
    const struct draw *draws = message->progress.draws.items;
    int64_t draws_left = message->progress.draws.count;
    for (int64_t i = 0; i < message->progress.sequences.count; draws += reports[i++].draw_count) {
        struct sequence_progress report = reports[i];
        draws_left -= report.draw_count;
        if ((uint64_t)report.id >= dispatcher->positions.count || claims[report.id].rank != rank ||
            report.position != dispatcher->positions.items[report.id] || report.draw_count < 0 ||
            draws_left < 0)
            return error_set(error, "gend.%d sent a report that makes no sense", rank);
        dispatcher->positions.items[report.id] += report.draw_count;
        if (claims[report.id].live)
            take_draws(dispatcher, report, draws, version);
        send_cancellations(dispatcher);
    }
    return true;
}

bool generation_run(const struct generation *generation, struct error *error) {
    const struct config_generation *settings = generation->settings;
    int32_t ranks = generation->engine->options.job->ranks + MAX_REPLICAS;
    struct dispatcher dispatcher = {
        .generation = generation,
        .engine = generation->engine,
        .episodes = generation->episodes,
        .sampling = {.greedy = settings->temperature == 0,
                     .inverse_temperature = generation_inverse_temperature(settings),
                     .top_p = (float)settings->top_p,
                     .top_k = (int32_t)smaller(settings->top_k, INT32_MAX)},
        .stop_tokens = generation->end_tokens,
        .holders = NEW(int32_t, ranks),
        .unfinished = generation->episodes->count};
    dealer_init(&dispatcher.dealer, generation->episodes->count, generation->episodes->group,
                ranks);
    if (settings->ignore_eos)
        dispatcher.stop_tokens.count = 0;
    for (size_t i = 0; i < settings->stop.count; i++)
        dispatcher.stop_bytes =
            larger((int64_t)dispatcher.stop_bytes, (int64_t)strlen(settings->stop.items[i]));

    deal(&dispatcher);
    bool ok = generation->on_started(generation->context, error);
    while (ok && dispatcher.unfinished) {
        struct arrival arrival;
        deal(&dispatcher);
        ok = engine_poll(generation->engine, -1, &arrival, error) &&
             (!arrival.came ||
              take_progress(&dispatcher, arrival.sender.rank, &arrival.message, error) ||
              engine_reject(generation->engine, arrival.sender.rank, error));
        message_free(&arrival.message);
    }
    for (int32_t own = ranks - MAX_REPLICAS, rank = own; rank < ranks; rank++)
        engine_note_pace(generation->engine, rank, dealer_kept_pace(&dispatcher.dealer, rank, own));
    dealer_free(&dispatcher.dealer);
    free(dispatcher.holders);
    ARRAY_FREE(&dispatcher.positions);
    return ok;
}
