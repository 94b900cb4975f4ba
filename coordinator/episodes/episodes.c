// The set of episodes: their keys, their lives, and whose each of the sampler's events is.
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "coordinator/episodes/state.h"

static bool before_wait(void *context, struct error *error) {
    (void)error;
    episodes_advance(context);
    return true;
}

static struct response_format *open_format(const struct tokenizer *tokenizer, const json_t *given,
                                           struct error *error) {
    json_t *template = given ? json_incref((json_t *)given) : response_template_of(tokenizer);
    struct response_format *format = response_format_new(template, error);
    json_decref(template);
    if (!format) {
        error_context(error,
                      given ? "model.response_template" : "the tokenizer's response_template");
        error_hint(error, "set model.response_template to one that docs/serving.md describes");
    }
    return format;
}

bool episodes_check_template(const struct tokenizer *tokenizer, const json_t *response_template,
                             struct error *error) {
    struct response_format *format = open_format(tokenizer, response_template, error);
    bool ok = format != NULL;
    response_format_free(format);
    return ok;
}

struct episodes *episodes_open(const struct episodes_options *options, struct error *error) {
    struct response_format *format =
        open_format(options->tokenizer, options->response_template, error);
    if (!format)
        return NULL;
    struct episodes *episodes = NEW(struct episodes, 1);
    *episodes = (struct episodes){.options = *options, .format = format, .by_key = json_object()};
    event_loop_add_hook(options->loop, (struct event_handler){before_wait, episodes});
    return episodes;
}

void episodes_close(struct episodes *episodes) {
    if (!episodes)
        return;
    INVARIANT(json_object_size(episodes->by_key) == 0);
    event_loop_remove(episodes->options.loop, episodes);
    response_format_free(episodes->format);
    json_decref(episodes->by_key);
    ARRAY_FREE(&episodes->tickets);
    ARRAY_FREE(&episodes->unscored);
    free(episodes);
}

bool episodes_parse_calls(const struct episodes *episodes) {
    return response_format_has_calls(episodes->format);
}

const struct episodes_options *episodes_options(const struct episodes *episodes) {
    return &episodes->options;
}

bool episodes_are_sampling(const struct episodes *episodes) {
    return episodes->tickets.count > 0;
}

void episodes_submit(struct running *running, const struct sample_request *request, int32_t choice,
                     struct position_score *probed) {
    struct episodes *episodes = running->episodes;
    // A worker takes a group only when it has room for the largest so far, and turns come one by
    // one. Its cache shares their prompts all the same.
    struct sample_request alone = *request;
    alone.group = episodes->submitted++;
    int64_t id = sampler_submit(episodes->options.sampler, &alone);
    ARRAY_PUSH(&episodes->tickets, (struct ticket){id, running, choice, probed});
    running->unanswered++;
}

void episodes_withdraw(struct running *running) {
    struct episodes *episodes = running->episodes;
    size_t kept = 0;
    for (size_t i = 0; i < episodes->tickets.count; i++) {
        if (episodes->tickets.items[i].running == running)
            sampler_cancel(episodes->options.sampler, episodes->tickets.items[i].id);
        else
            episodes->tickets.items[kept++] = episodes->tickets.items[i];
    }
    episodes->tickets.count = kept;
    kept = 0;
    for (size_t i = 0; i < episodes->unscored.count; i++)
        if (episodes->unscored.items[i] != running)
            episodes->unscored.items[kept++] = episodes->unscored.items[i];
    episodes->unscored.count = kept;
}

static int compare_ids(const void *id, const void *ticket) {
    int64_t a = *(const int64_t *)id, b = ((const struct ticket *)ticket)->id;
    return (a > b) - (a < b);
}

static void take_event(struct episodes *episodes, const struct sample_event *event) {
    struct ticket *tickets = episodes->tickets.items;
    struct ticket *found =
        bsearch(&event->id, tickets, episodes->tickets.count, sizeof *tickets, compare_ids);
    INVARIANT(found);
    struct ticket ticket = *found;
    if (event->finish) {
        memmove(found, found + 1, (tickets + --episodes->tickets.count - found) * sizeof *found);
        ticket.running->unanswered--;
    }
    if (!ticket.probed) {
        exchange_take_event(ticket.running, ticket.choice, event);
        return;
    }
    ticket.probed->likeliest = event->draws[0];
    if (!ticket.running->unanswered)
        exchange_proceed(ticket.running);
}

void episodes_advance(struct episodes *episodes) {
    struct sampler *sampler = episodes->options.sampler;
    bool any = false;
    for (struct sample_event event; episodes->tickets.count && sampler_next(sampler, &event);) {
        take_event(episodes, &event);
        any = true;
    }
    if (any)
        sampler_dispatch(sampler); // what callers have begun or cancelled meanwhile
}

// Keys are looked up by their digests, so that the time of a search tells nothing about them.
struct key_digest {
    unsigned char bytes[SHA256_DIGEST_LENGTH];
};

static struct key_digest digest_key(const char *api_key) {
    struct key_digest digest;
    SHA256((const unsigned char *)api_key, strlen(api_key), digest.bytes);
    return digest;
}

struct episode *episode_begin(struct episodes *episodes, const struct episode_options *options) {
    struct episode *episode = NEW(struct episode, 1);
    *episode = (struct episode){.episodes = episodes, .options = *options};
    json_incref(options->variables);
    if (!options->max_turns)
        episode->options.max_turns = EPISODE_MAX_TURNS;
    unsigned long long secret[2];
    INVARIANT(getrandom(secret, sizeof secret, 0) == sizeof secret);
    snprintf(episode->api_key, sizeof episode->api_key, "baton-%016llx%016llx", secret[0],
             secret[1]);
    if (options->api_key)
        snprintf(episode->api_key, sizeof episode->api_key, "%s", options->api_key);
    struct key_digest digest = digest_key(episode->api_key);
    json_object_setn_new_nocheck(episodes->by_key, (const char *)&digest, sizeof digest,
                                 json_integer((json_int_t)(intptr_t)episode));
    return episode;
}

const char *episode_api_key(const struct episode *episode) {
    return episode->api_key;
}

struct episode *episodes_find(const struct episodes *episodes, const char *api_key) {
    struct key_digest digest = digest_key(api_key);
    json_t *address = json_object_getn(episodes->by_key, (const char *)&digest, sizeof digest);
    return (void *)(intptr_t)json_integer_value(address); // NOLINT(performance-no-int-to-ptr)
}

void episode_end(struct episode *episode) {
    episode->ended = true;
    while (episode->running.count)
        exchange_cancel(episode->running.items[episode->running.count - 1]);
}

bool episode_has_ended(const struct episode *episode) {
    return episode->ended;
}

bool episode_is_recorded(const struct episode *episode) {
    return !episode->options.unrecorded;
}

bool episode_is_waiting(const struct episode *episode) {
    return episode->running.count > 0;
}

void episode_free(struct episode *episode) {
    if (!episode)
        return;
    episode_end(episode);
    struct key_digest digest = digest_key(episode->api_key);
    json_object_deln(episode->episodes->by_key, (const char *)&digest, sizeof digest);
    for (size_t i = 0; i < episode->records.count; i++)
        record_free(episode->records.items[i]);
    ARRAY_FREE(&episode->records);
    ARRAY_FREE(&episode->running);
    ARRAY_FREE(&episode->places);
    json_decref(episode->options.variables);
    free(episode);
}

struct episode_counts episode_counts(const struct episode *episode) {
    return episode->counts;
}
