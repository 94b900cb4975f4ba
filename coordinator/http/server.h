// An HTTP server on the event loop, round libmicrohttpd. Nothing here blocks, and a call may be
// answered at any time after it has been handed over.
#pragma once

#include "coordinator/events/event_loop.h"

enum {
    HTTP_MAX_BODY_BYTES = 16 << 20,
    HTTP_MAX_CONNECTIONS = 8192,
    HTTP_IDLE_SECONDS = 600, // of a client; the time that it waits for an answer does not count
};

struct http_call;

struct http_request {
    const char *method, *path;
    struct buffer body; // empty if it is not wanted, or too large
    bool too_large;
};

struct http_handlers {
    // Given the headers. A body that is not wanted is read and dropped.
    bool (*wants_body)(void *context, const struct http_call *);
    void (*handle)(void *context, struct http_call *, const struct http_request *);
    void *context;
};

struct http_server;

// `listen` is HOST:PORT.
bool http_can_listen(const char *listen, struct error *error);
struct http_server *http_server_open(struct event_loop *loop, const char *listen,
                                     struct http_handlers handlers, struct error *error);
// Sends what has been answered, as far as clients take it at once, and drops the rest.
void http_server_close(struct http_server *server); // takes NULL

const char *http_server_url(const struct http_server *server); // http://HOST:PORT
int http_server_port(const struct http_server *server);
bool http_server_is_local(const struct http_server *server);

const char *http_header(const struct http_call *call, const char *name); // or NULL

// `release` is called once, when the call is over: answered in full, or left by its client. The
// call is not valid after that.
void http_on_release(struct http_call *call, void (*release)(void *), void *context);

// An answer is either one document, or a stream of server-sent events and then its end.
void http_send_json(struct http_call *call, int status, const char *text, size_t bytes);
void http_send_event(struct http_call *call, const char *data, size_t bytes);
void http_end_events(struct http_call *call);
