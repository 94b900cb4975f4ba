// An exchange: one request of an episode, and the turns that are sampled for it, its choices.
//
// It is recorded when all its choices have finished. One that is freed before then leaves no trace,
// and the same request then gets the same random numbers again.
#pragma once

#include "coordinator/episodes/episode.h"

// What a caller asks of sampling. A recorded episode takes the job's settings instead.
struct sampling_wishes {
    bool has_temperature, has_top_p, has_top_k, has_min_p, has_ignore_eos;
    double temperature, top_p, min_p;
    int64_t top_k;
    bool ignore_eos;
};

// Zeros are the usual choices. Nothing here need outlive exchange_begin.
struct exchange_request {
    // The prompt is the first of these three that is not NULL.
    const json_t *messages; // as messages_read gives them
    const json_t *text;     // a string
    const int32_t *ids;
    size_t id_count;

    json_t *variables;  // as in episode_options
    bool continues;     // the last message is left open, and the reply is the rest of it
    bool without_calls; // the tools are shown, but no call is looked for
    // NULL, or the reply is begun for the model: as a call of this tool, or of any if it is "".
    const char *forced_call;
    bool without_special; // the text is tokenized without the tokens round it, such as a BOS

    int32_t choices;    // 0 for one
    int64_t max_tokens; // 0 for the episode's limit
    struct config_texts stop;
    struct sampling_wishes wishes;
    bool seeded;
    uint64_t seed;
    bool is_retry; // of a request whose reply never arrived, so it is not another turn

    bool keeps_special; // special tokens appear in the reply, the end token among them
    bool keeps_stop;    // so does the text of `stop` that ended it

    // Only in an episode that is not recorded.
    bool scores_prompt; // see episodes_score
    bool finds_likeliest;
    bool only_scores; // nothing is sampled

    // Called from episodes_advance, episodes_score or episode_end, when the exchange is over or, if
    // it is `streamed`, has gained tokens. It may free the exchange and begin others. May be NULL.
    void (*notify)(void *context);
    void *context;
    bool streamed;
};

// A position of a sequence: its token, and the one that was likeliest there.
struct position_score {
    struct draw actual, likeliest; // `likeliest.token` is TOKEN_NONE until it is known
    int64_t version;
};

struct choice {
    ARRAY(struct position_score) tokens;
    enum finish finish;
    int32_t worker, cached_tokens;
    // The reply so far. After a prompt of text or ids, all of it is content.
    const struct response_texts *texts;
    // Once it has finished, after a prompt of messages: the reply in the form of chat.h, where each
    // call has an "id" and its arguments as they were parsed.
    json_t *message;
    char *malformed; // NULL, or why its calls were left as text
};

enum exchange_state { EXCHANGE_RUNNING, EXCHANGE_FINISHED, EXCHANGE_CANCELLED };

// For the caller to read.
struct exchange {
    enum exchange_state state; // it is cancelled by the end of its episode
    ARRAY(int32_t) prompt;
    struct position_score *prompt_scores; // with `scores_prompt`; the first has only its token
    struct choice *choices;
    int32_t choice_count;
    uint64_t key;

    bool recorded;
    int64_t tokens_left; // in its branch, before the reply
    int64_t turns_left;  // in its episode, after it
};

enum refusal {
    REFUSAL_INVALID,
    REFUSAL_TOO_LONG, // no room is left for the reply, in the episode or in the model
    REFUSAL_OUT_OF_TURNS,
    REFUSAL_ENDED,
};

// Returns NULL for a request that is refused, of which nothing is recorded.
struct exchange *exchange_begin(struct episode *episode, const struct exchange_request *request,
                                enum refusal *refusal, struct error *error);
// Before or after the episode is freed, and before the episodes are closed. Takes NULL.
void exchange_free(struct exchange *exchange);
