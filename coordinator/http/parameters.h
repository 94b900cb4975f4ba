// The body of a request for completions, checked against the parameters that Baton can honour.
#pragma once

#include "coordinator/episodes/exchange.h"

enum {
    API_MAX_CHOICES = 256, // of one request: its prompts times `n`
    API_MAX_STOPS = 64,
    API_MAX_STOP_BYTES = 256,
};

enum api_route { ROUTE_CHAT = 1, ROUTE_TEXT = 2 };

struct parameters {
    enum api_route route;
    json_t *body;
    // For the exchange of each prompt, which is one of `prompts` unless there are messages.
    struct exchange_request request;
    json_t *prompts; // each a string or a list of ids
    const char *stop[API_MAX_STOPS];

    bool echoes, shows_logprobs, shows_ids, streams_usage;
    const char *culprit; // after a failure: the parameter at fault, or NULL
};

// Fills in zeroed `parameters`, which are to be freed even after a failure.
bool parameters_read(struct parameters *parameters, enum api_route route, const struct buffer *body,
                     struct error *error);
void parameters_free(struct parameters *parameters);
