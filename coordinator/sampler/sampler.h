// The sampler: a service that continues sequences of tokens on the job's gends. It takes requests
// at any time, works on them from the event loop whenever the weights are lent for generation, and
// knows nothing of rows, rewards or steps.
//
// A request outlives any lease and any worker. Every token is reported as it is drawn, so the next
// holder of a lease continues from where the request stands. Its tokens depend on the request and
// the weights alone.
#pragma once

#include "coordinator/engine/engine.h"
#include "coordinator/text/tokenizer.h"

// All of it is copied. The tokens and `max_new_tokens` together must fit the plan's positions.
struct sample_request {
    const int32_t *tokens;
    int32_t token_count;
    int32_t sampled_tokens; // the last of them, in which a stop text may have begun
    int32_t max_new_tokens;
    struct sampling sampling;
    // It ends with any of these tokens, or with the one that completes any of these texts.
    struct end_tokens stop_tokens;
    struct config_texts stop_texts;
    int64_t group; // consecutive requests with the same number share a prompt
};

enum finish {
    FINISH_NONE,  // it goes on
    FINISH_STOP,  // at a stop token or a stop text
    FINISH_LENGTH // at `max_new_tokens`
};

const char *finish_name(enum finish finish); // NULL for FINISH_NONE

// What a request has gained. Each request's events come in order, and the last has a `finish`.
struct sample_event {
    int64_t id;
    const struct draw *draws; // valid until the event loop next runs
    int32_t draw_count;
    int64_t version;       // of the weights that drew them
    int32_t worker;        // the rank that did
    int32_t cached_tokens; // of those that it was sent, for which it needed no prefill
    enum finish finish;
};

struct sampler;

// `tokenizer` is for stop texts. The engine and it must outlive the sampler.
struct sampler *sampler_open(struct engine *engine, const struct tokenizer *tokenizer);
void sampler_close(struct sampler *sampler); // takes NULL

// Returns the request's id. They count up by one.
int64_t sampler_submit(struct sampler *sampler, const struct sample_request *request);
// No further event is given for the request, which may have finished already.
void sampler_cancel(struct sampler *sampler, int64_t id);

// Sends the workers what they are due, which the event loop does before each wait. It is for a
// caller that has other work to do before it waits.
void sampler_dispatch(struct sampler *sampler);

// Takes the next event, if there is one. It does not wait.
bool sampler_next(struct sampler *sampler, struct sample_event *event);

// Over every layer of every decoding step so far. It depends on how the requests were batched.
struct expert_tally sampler_expert_tally(const struct sampler *sampler);
