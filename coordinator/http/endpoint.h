// OpenAI's HTTP API for a set of episodes, served from the event loop. A request's API key says
// which episode it belongs to. docs/serving.md has the routes, the limits and the errors.
#pragma once

#include "coordinator/episodes/episode.h"

#define ENDPOINT_LOOPBACK "127.0.0.1:0"

struct endpoint_options {
    struct event_loop *loop;
    struct episodes *episodes; // must outlive the endpoint
    const char *listen;        // HOST:PORT, where port 0 takes any
    const char *model;         // the name that it lists; a request may give any
};

struct http_endpoint;

// Neither this nor endpoint_close is to be called from a handler of the loop.
struct http_endpoint *endpoint_open(const struct endpoint_options *options, struct error *error);
// End the episodes first, so that clients who are waiting are told. Takes NULL.
void endpoint_close(struct http_endpoint *endpoint);

const char *endpoint_base_url(const struct http_endpoint *endpoint); // ends in "/v1"
const char *endpoint_model(const struct http_endpoint *endpoint);    // as UTF-8
int endpoint_port(const struct http_endpoint *endpoint);
bool endpoint_is_local(const struct http_endpoint *endpoint); // only this host can reach it

// Of the requests that have been answered in full.
struct endpoint_totals {
    int64_t requests, prompt_tokens, completion_tokens;
};

struct endpoint_totals endpoint_totals(const struct http_endpoint *endpoint);
