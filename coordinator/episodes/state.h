// The inside of episodes and exchanges, for the files of this folder.
#pragma once

#include "coordinator/episodes/decoder.h"
#include "coordinator/episodes/exchange.h"
#include "coordinator/text/chat.h"

// A finished turn. Its ids are its parent's, then `context`, then `tokens`.
struct record {
    const struct record *parent; // NULL for a root
    uint64_t key;                // of its random numbers
    ARRAY(int32_t) context;
    ARRAY(struct position_score) tokens;
    enum finish finish;
    int32_t worker;

    int32_t turns, length;  // from the root to here
    int32_t prompt_tokens;  // the root's
    size_t prompt_messages; // likewise
    uint64_t ids_digest;

    // What the caller knows it by: the conversation with its reply, or else the whole text.
    json_t *messages;
    size_t text_bytes;
    uint64_t digest;
};

// A request's place in its episode. Requests that are alike in every way are numbered, and since
// nothing tells them apart, it does not matter which gets which number.
struct request_place {
    uint64_t digest;
    int32_t number, choices;
    int32_t running; // exchanges; more than one only if a retry has overtaken the first
    bool recorded;
};

struct episode {
    struct episodes *episodes;
    struct episode_options options;
    char api_key[EPISODE_KEY_BYTES];
    bool ended;
    ARRAY(struct running *) running;
    ARRAY(struct record *) records; // in order of finishing
    ARRAY(struct request_place) places;
    uint64_t begun; // exchanges, in place of `places` if it is not recorded
    struct episode_counts counts;
};

// A prompt, and how it is known to the caller.
struct prompt {
    const struct record *parent;
    json_t *messages; // with the parent's in place of the caller's copies; or NULL
    json_t *variables;
    json_t *text; // or NULL
    bool continues;
    size_t forced_tokens; // at its end, which are the start of the reply
};

// An exchange, with all that it needs while it runs.
struct running {
    struct exchange exchange; // first, so that a pointer to it is one to this
    struct episodes *episodes;
    struct episode *episode; // NULL once it is over
    struct prompt prompt;
    size_t place;
    struct exchange_request request; // of which no pointer but `context` is valid
    ARRAY(char *) stop;              // the caller's, and then the job's
    struct sample_request sampling;
    struct turn_decoder *decoders; // by choice

    bool submitted;       // its choices have been
    int32_t unanswered;   // requests in the sampler
    int64_t first_output; // of the pass that scores its prompt, or NONE before that
};

// A request in the sampler.
struct ticket {
    int64_t id;
    struct running *running;
    int32_t choice;
    struct position_score *probed; // what it finds the likeliest token for; NULL for a choice
};

struct episodes {
    struct episodes_options options;
    struct response_format *format;
    json_t *by_key;               // each episode's address, under the digest of its API key
    ARRAY(struct ticket) tickets; // by id
    ARRAY(struct running *) unscored;
    int64_t submitted; // requests, in all

    // Warnings that have been given.
    bool has_overruled, has_shortened, has_omitted[CHAT_PARTS];
};

// episodes.c
void episodes_submit(struct running *running, const struct sample_request *request, int32_t choice,
                     struct position_score *probed);
void episodes_withdraw(struct running *running); // from the sampler, and from scoring

// exchange.c
void exchange_take_event(struct running *running, int32_t index, const struct sample_event *event);
void exchange_proceed(struct running *running); // when nothing is unanswered; it may be freed
void exchange_cancel(struct running *running);  // likewise

// prompt.c. Fills in the exchange's ids and `running->prompt`.
bool prompt_build(struct running *running, const struct exchange_request *request,
                  enum refusal *refusal, struct error *error);

// history.c. Each finds the longest record that the prompt starts with, or NULL.
const struct record *history_match_messages(const struct episode *episode, const json_t *messages,
                                            const json_t *variables);
const struct record *history_match_text(const struct episode *episode, const json_t *text);
const struct record *history_match_ids(const struct episode *episode, const int32_t *ids,
                                       size_t count);
void history_add(struct running *running, int32_t index);
void record_copy_ids(const struct record *record, int32_t *ids); // `length` of them
void record_free(struct record *record);

// scores.c. Submits the next probes, if any position still needs one.
void scores_probe(struct running *running);
