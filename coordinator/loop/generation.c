// Hands out sequences, and takes in their tokens.
#include "coordinator/loop/generation.h"

#include <string.h>

#include "common/base/random.h"

struct hand {
    int32_t holder; // the incarnation that was given its work, or NONE
    size_t load;    // unfinished episodes
};

struct dispatcher {
    const struct generation *generation;
    struct engine *engine;
    struct episodes *episodes;
    struct sampling sampling;
    struct hand *hands; // by rank
    size_t quota;       // the most that one has at a time
    size_t next;        // no episode before it lacks a worker
    size_t unfinished;
    size_t stop_bytes; // of the longest stop string
};

float generation_inverse_temperature(const struct config_generation *settings) {
    return settings->temperature > 0 ? (float)(1 / settings->temperature) : 1;
}

static struct sequence_request request_for(const struct dispatcher *dispatcher, size_t index) {
    const struct generation *generation = dispatcher->generation;
    const struct episode *episode = &dispatcher->episodes->items[index];
    uint64_t key = random_bits(dispatcher->engine->options.job->seed, RANDOM_SAMPLING);
    key =
        random_bits(random_bits(random_bits(key, generation->step), episode->row), episode->number);
    return (struct sequence_request){.id = (int64_t)index,
                                     .key = key,
                                     .token_count = (int32_t)episode->sample.tokens.count,
                                     .limit = episode->prompt_tokens +
                                              (int32_t)generation->settings->max_new_tokens};
}

// Whole groups go together, because they share their prompt's pages.
static void top_up(struct dispatcher *dispatcher, int32_t rank) {
    struct episodes *episodes = dispatcher->episodes;
    struct hand *hand = &dispatcher->hands[rank];
    ARRAY(struct sequence_request) requests = {0};
    ARRAY(int32_t) tokens = {0};
    while (dispatcher->next < episodes->count &&
           hand->load + episodes->group <= dispatcher->quota) {
        for (size_t end = dispatcher->next + episodes->group; dispatcher->next < end;
             dispatcher->next++) {
            struct episode *episode = &episodes->items[dispatcher->next];
            if (episode->worker != NONE)
                continue;
            episode->worker = rank;
            hand->load++;
            ARRAY_PUSH(&requests, request_for(dispatcher, dispatcher->next));
            for (size_t i = 0; i < episode->sample.tokens.count; i++)
                ARRAY_PUSH(&tokens, episode->sample.tokens.items[i]);
        }
    }
    if (requests.count)
        crew_send(&dispatcher->engine->crew, ROLE_GEND, rank,
                  &(struct message){
                      .type = MESSAGE_GENERATE,
                      .parts = {ONE(&dispatcher->sampling), ALL_OF(requests), ALL_OF(tokens)}});
    ARRAY_FREE(&requests);
    ARRAY_FREE(&tokens);
}

static void take_back(struct dispatcher *dispatcher, int32_t rank) {
    for (size_t i = 0; i < dispatcher->episodes->count; i++) {
        struct episode *episode = &dispatcher->episodes->items[i];
        if (episode->worker == rank && !episode->finished)
            episode->worker = NONE;
    }
    dispatcher->hands[rank].load = dispatcher->next = 0;
}

static void deal(struct dispatcher *dispatcher) {
    for (int32_t rank = 0; rank < dispatcher->engine->options.job->ranks; rank++) {
        struct hand *hand = &dispatcher->hands[rank];
        int32_t holder = engine_holder(dispatcher->engine, rank);
        if (holder != hand->holder && hand->load)
            take_back(dispatcher, rank);
        hand->holder = holder;
        if (holder != NONE)
            top_up(dispatcher, rank);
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
    episode->stopped = stop_tokens_have(&dispatcher->sampling.stop_tokens, draw.token) ||
                       completes_stop_string(dispatcher, episode);
    episode->finished = episode->stopped ||
                        episode_length(episode) == dispatcher->generation->settings->max_new_tokens;
}

static bool take_progress(struct dispatcher *dispatcher, int32_t rank,
                          const struct message *message, struct error *error) {
    const struct machine *machine = &dispatcher->engine->machine;
    if (message->type != MESSAGE_PROGRESS || message->request != machine->ticket)
        return true;
    int64_t version = *(const int64_t *)message->parts[0].items;
    if (version != machine->turn.versions[dispatcher->engine->options.job->generator])
        return error_set(error, "gend.%d sent samples of version %lld", rank, (long long)version);

    const struct sequence_progress *reports = message->parts[1].items;
    const struct draw *draws = message->parts[2].items;
    int64_t draws_left = message->parts[2].count;
    for (int64_t i = 0; i < message->parts[1].count; draws += reports[i++].draw_count) {
        struct sequence_progress report = reports[i];
        draws_left -= report.draw_count;
        if ((uint64_t)report.id >= dispatcher->episodes->count || report.draw_count < 0 ||
            draws_left < 0)
            return error_set(error, "gend.%d sent a report that makes no sense", rank);
        struct episode *episode = &dispatcher->episodes->items[report.id];
        if (episode->finished || episode->worker != rank ||
            report.position != (int64_t)episode->sample.tokens.count)
            continue;
        for (int32_t draw = 0; draw < report.draw_count && !episode->finished; draw++)
            add_draw(dispatcher, episode, draws[draw], version);
        if (!episode->finished)
            continue;
        if (!report.finished)
            crew_send(&dispatcher->engine->crew, ROLE_GEND, rank,
                      &(struct message){.type = MESSAGE_CANCEL, .parts = {ONE(&report.id)}});
        dispatcher->hands[rank].load--;
        dispatcher->unfinished--;
        dispatcher->generation->on_finished(dispatcher->generation->context, report.id);
    }
    return true;
}

// An even share, but no more than keeps a worker's batch full: the rest goes to whoever is first.
static size_t quota_of(const struct job *job, const struct episodes *episodes) {
    int64_t group = (int64_t)episodes->group, rows = job->plan.decode_rows;
    int64_t share = divide_up((int64_t)episodes->count / group, job->ranks) * group;
    return smaller(share, round_up(rows + rows / 4, group) + group);
}

bool generation_run(const struct generation *generation, struct error *error) {
    const struct config_generation *settings = generation->settings;
    const struct job *job = generation->engine->options.job;
    struct dispatcher dispatcher = {
        .generation = generation,
        .engine = generation->engine,
        .episodes = generation->episodes,
        .sampling = {.greedy = settings->temperature == 0,
                     .inverse_temperature = generation_inverse_temperature(settings),
                     .top_p = (float)settings->top_p,
                     .top_k = (int32_t)smaller(settings->top_k, INT32_MAX),
                     .stop_tokens = generation->end_tokens},
        .hands = NEW(struct hand, job->ranks),
        .quota = quota_of(job, generation->episodes),
        .unfinished = generation->episodes->count};
    if (settings->ignore_eos)
        dispatcher.sampling.stop_tokens.count = 0;
    for (size_t i = 0; i < settings->stop.count; i++)
        dispatcher.stop_bytes =
            larger((int64_t)dispatcher.stop_bytes, (int64_t)strlen(settings->stop.items[i]));

    deal(&dispatcher);
    generation->on_started(generation->context);
    bool ok = true;
    while (ok && dispatcher.unfinished) {
        struct arrival arrival;
        deal(&dispatcher);
        ok = engine_poll(generation->engine, -1, &arrival, error) &&
             (!arrival.came ||
              take_progress(&dispatcher, arrival.sender.rank, &arrival.message, error));
        message_free(&arrival.message);
    }
    free(dispatcher.hands);
    return ok;
}
