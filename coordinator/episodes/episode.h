// Episodes: a program asks for the next assistant turn, and Baton records what it sampled.
//
// Sampled ids are never tokenized again. A request that extends an earlier exchange of its episode
// gets that exchange's ids, followed by the tokens of what is new; any other starts afresh. So an
// episode's turns form trees, and each path from a root to a leaf is a branch.
//
// Nothing that is recorded depends on the order in which requests arrive, short of which of them
// meets the limit on turns. Turns are asked for with exchange.h, or over HTTP.
#pragma once

#include "coordinator/data/sample.h"
#include "coordinator/sampler/sampler.h"
#include "coordinator/text/response.h"
#include "coordinator/trainer/trainer.h"

enum { EPISODE_MAX_TURNS = 1024, EPISODE_KEY_BYTES = 40 };

// All that these point to must outlive the episodes.
struct episodes_options {
    struct event_loop *loop;
    struct sampler *sampler; // while a turn is under way, all its events are taken here
    struct journal *journal;
    const struct tokenizer *tokenizer;
    const json_t *response_template; // model.response_template, or NULL
    struct end_tokens end_tokens;
    int32_t vocabulary, max_positions;
};

struct episodes;

// Fails for a response template that is broken. Turns advance from the event loop, whenever the
// weights are lent for generation.
struct episodes *episodes_open(const struct episodes_options *options, struct error *error);
void episodes_close(struct episodes *episodes); // after every episode_free; takes NULL

// Whether episodes_open would take this model.response_template, or NULL, with this tokenizer.
bool episodes_check_template(const struct tokenizer *tokenizer, const json_t *response_template,
                             struct error *error);
// Whether calls can be told from text in this model's replies.
bool episodes_parse_calls(const struct episodes *episodes);
const struct episodes_options *episodes_options(const struct episodes *episodes);

// Takes what the sampler has drawn, and notifies callers. The event loop does so before each wait,
// so this is for one who has just run it and would otherwise wait a tick to see the result.
void episodes_advance(struct episodes *episodes);
bool episodes_are_sampling(const struct episodes *episodes);

// A prompt's log-probs come from the trainer, so an exchange that asks for them waits for a call of
// episodes_score, which takes a cycle of its own.
bool episodes_await_scores(const struct episodes *episodes);
bool episodes_score(struct episodes *episodes, struct trainer *trainer, int32_t model,
                    struct error *error);

struct episode_options {
    uint64_t key; // of its random numbers
    // Must outlive the episode. `max_new_tokens` limits all that follows a branch's prompt.
    const struct config_generation *settings;
    int64_t max_turns; // over all branches; 0 for EPISODE_MAX_TURNS
    // NULL, or an object for the chat template: "tools", and the members of chat_template_kwargs. A
    // request's own take their place, one by one.
    json_t *variables;
    // Nothing is recorded and turns have no limit, and `settings` are only a request's defaults.
    bool unrecorded;
    const char *api_key;   // of an episode that has been freed; NULL for a new one
    int32_t max_positions; // if it has fewer than the `episodes_options` give; else 0
};

struct episode;

struct episode *episode_begin(struct episodes *episodes, const struct episode_options *options);
const char *episode_api_key(const struct episode *episode);                          // a secret
struct episode *episodes_find(const struct episodes *episodes, const char *api_key); // or NULL

// Turns under way fail and leave no record, and further ones are refused. It may be called twice.
void episode_end(struct episode *episode);
bool episode_has_ended(const struct episode *episode);
bool episode_is_recorded(const struct episode *episode);
bool episode_is_waiting(const struct episode *episode); // for a turn that is under way
void episode_free(struct episode *episode);             // ends it first; takes NULL

struct episode_counts {
    int32_t turns, tool_calls;
    int32_t malformed_turns; // that could not be parsed, and were given as plain text
    int64_t sampled_tokens, cached_tokens;
    bool out_of_tokens, out_of_turns; // a request was refused for this
};

struct episode_counts episode_counts(const struct episode *episode);

struct branch {
    // It ends with a sampled token. A turn that several branches share is trained in the first of
    // them, and is context in the others.
    struct sample sample;
    ARRAY(float) logprobs; // by trained token
    int32_t prompt_tokens; // before its first turn
    enum finish finish;    // of its last turn
    int32_t worker;        // the rank that drew its last token
    bool latest;           // its last turn finished last; of parallel requests, any may
    // The last request's messages and the reply, in the form of chat.h, with reasoning that the
    // caller dropped put back and calls' arguments as objects. NULL if that request was plain text.
    json_t *messages;
    size_t prompt_messages; // of those, before its first turn
};

struct branches {
    struct branch *items;
    size_t count, capacity;
};

// Those of most turns come first. There are none if no turn has finished. The caller owns them, and
// may move a branch's members away and leave zeros.
struct branches episode_branches(const struct episode *episode);
void branches_free(struct branches *branches);
