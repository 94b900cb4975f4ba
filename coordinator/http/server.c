// A call that has nothing to send is suspended. The library then stops watching its socket, so this
// file watches it, to learn at once when the client leaves.
#include "coordinator/http/server.h"

#include <microhttpd.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base/number.h"
#include "common/remote/address.h"

enum { SPARE_DESCRIPTORS = 512, BLOCK_BYTES = 16 << 10, EVENTS_AT_ONCE = 64, LAST_RUNS = 4 };

struct http_server {
    struct event_loop *loop;
    struct http_handlers handlers;
    struct MHD_Daemon *daemon;
    char *url;
    int port;
    bool is_local;
    int poller; // has the library's own, `alarm`, and the sockets of calls that have had to wait
    int alarm;  // makes the loop's next wait return at once
    bool has_resumed;
    ARRAY(struct http_call *) calls;
};

struct http_call {
    struct http_server *server;
    size_t index; // in its `calls`
    struct MHD_Connection *connection;
    struct http_request request;
    size_t received_bytes;
    bool wants_body, handled, watched, suspended, abandoned;

    int status; // 0 until there is an answer
    bool is_stream, ended;
    struct buffer output;
    size_t sent_bytes;

    void (*release)(void *);
    void *context;
};

const char *http_header(const struct http_call *call, const char *name) {
    return MHD_lookup_connection_value(call->connection, MHD_HEADER_KIND, name);
}

void http_on_release(struct http_call *call, void (*release)(void *), void *context) {
    call->release = release;
    call->context = context;
}

static void set_watched(struct http_call *call, bool watched) {
    if (call->watched == watched)
        return;
    call->watched = watched;
    epoll_ctl(
        call->server->poller, watched ? EPOLL_CTL_ADD : EPOLL_CTL_DEL,
        MHD_get_connection_info(call->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
        &(struct epoll_event){.events = EPOLLRDHUP | EPOLLONESHOT, .data.ptr = call});
}

static void suspend(struct http_call *call) {
    set_watched(call, true);
    call->suspended = true;
    MHD_suspend_connection(call->connection);
}

static void resume(struct http_call *call) {
    if (!call->suspended)
        return;
    call->suspended = false;
    call->server->has_resumed = true;
    MHD_resume_connection(call->connection);
}

void http_send_json(struct http_call *call, int status, const char *text, size_t bytes) {
    call->status = status;
    buffer_append(&call->output, text, bytes);
    resume(call);
}

void http_send_event(struct http_call *call, const char *data, size_t bytes) {
    call->status = MHD_HTTP_OK;
    call->is_stream = true;
    buffer_append(&call->output, "data: ", strlen("data: "));
    buffer_append(&call->output, data, bytes);
    buffer_append(&call->output, "\n\n", 2);
    resume(call);
}

void http_end_events(struct http_call *call) {
    call->ended = true;
    resume(call);
}

static ssize_t read_stream(void *context, uint64_t position, char *block, size_t capacity) {
    (void)position;
    struct http_call *call = context;
    if (call->abandoned)
        return MHD_CONTENT_READER_END_WITH_ERROR;
    size_t bytes = smaller((int64_t)capacity, (int64_t)(call->output.bytes - call->sent_bytes));
    if (!bytes && call->ended)
        return MHD_CONTENT_READER_END_OF_STREAM;
    if (!bytes)
        suspend(call);
    memcpy(block, call->output.data + call->sent_bytes, bytes);
    call->sent_bytes += bytes;
    if (call->sent_bytes == call->output.bytes)
        call->sent_bytes = call->output.bytes = 0;
    return (ssize_t)bytes;
}

static enum MHD_Result queue_answer(struct http_call *call) {
    struct MHD_Response *response =
        call->is_stream ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, BLOCK_BYTES,
                                                            read_stream, call, NULL)
                        : MHD_create_response_from_buffer(call->output.bytes, call->output.data,
                                                          MHD_RESPMEM_PERSISTENT);
    INVARIANT(response);
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                            call->is_stream ? "text/event-stream" : "application/json");
    MHD_add_response_header(response, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    enum MHD_Result result = MHD_queue_response(call->connection, call->status, response);
    MHD_destroy_response(response);
    return result;
}

static struct http_call *call_new(struct http_server *server, struct MHD_Connection *connection,
                                  const char *method, const char *path) {
    struct http_call *call = NEW(struct http_call, 1);
    *call = (struct http_call){server, server->calls.count, connection, .request = {method, path}};
    ARRAY_PUSH(&server->calls, call);
    const char *length = http_header(call, MHD_HTTP_HEADER_CONTENT_LENGTH);
    call->request.too_large = length && strtoull(length, NULL, 10) > HTTP_MAX_BODY_BYTES;
    call->wants_body = server->handlers.wants_body(server->handlers.context, call);
    return call;
}

// The library can answer only before a body or after it. So one that declares no length, and turns
// out too large, is read to its end if that comes soon, and otherwise cut off.
static enum MHD_Result take_body(struct http_call *call, const char *data, size_t *bytes) {
    call->received_bytes += *bytes;
    call->request.too_large = call->received_bytes > HTTP_MAX_BODY_BYTES;
    if (call->request.too_large)
        buffer_free(&call->request.body);
    else if (call->wants_body)
        buffer_append(&call->request.body, data, *bytes);
    *bytes = 0;
    return call->received_bytes <= 16 * (size_t)HTTP_MAX_BODY_BYTES ? MHD_YES : MHD_NO;
}

// Called with the headers, with each piece of the body, at its end, and after each resumption.
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *data, size_t *bytes, void **state) {
    (void)version;
    struct http_server *server = context;
    struct http_call *call = *state;
    if (!call) {
        call = *state = call_new(server, connection, method, path);
        if (!call->request.too_large)
            return MHD_YES;
    }
    if (*bytes)
        return take_body(call, data, bytes);
    if (call->abandoned)
        return MHD_NO;
    if (!call->handled) {
        call->handled = true;
        server->handlers.handle(server->handlers.context, call, &call->request);
        buffer_free(&call->request.body);
    }
    if (call->status)
        return queue_answer(call);
    suspend(call);
    return MHD_YES;
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode code) {
    (void)connection;
    (void)code;
    struct http_server *server = context;
    struct http_call *call = *state;
    if (!call)
        return;
    *state = NULL;
    set_watched(call, false);
    if (call->release)
        call->release(call->context);
    server->calls.items[call->index] = server->calls.items[--server->calls.count];
    server->calls.items[call->index]->index = call->index;
    buffer_free(&call->request.body);
    buffer_free(&call->output);
    free(call);
}

static void abandon(struct http_call *call) {
    call->abandoned = true;
    resume(call);
}

static bool on_ready(void *context, struct error *error) {
    struct http_server *server = context;
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = epoll_wait(server->poller, events, EVENTS_AT_ONCE, 0);
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr == &server->alarm)
            eventfd_read(server->alarm, &(eventfd_t){0});
        else if (events[i].data.ptr)
            abandon(events[i].data.ptr);
    }
    server->has_resumed = false;
    return MHD_run(server->daemon) == MHD_YES || error_set(error, "the HTTP server has failed");
}

// The library runs only as a handler, so that what a call submits is dispatched before the next
// wait.
static bool before_wait(void *context, struct error *error) {
    (void)error;
    struct http_server *server = context;
    MHD_UNSIGNED_LONG_LONG milliseconds;
    if (server->has_resumed ||
        (MHD_get_timeout(server->daemon, &milliseconds) == MHD_YES && milliseconds == 0))
        eventfd_write(server->alarm, 1);
    return true;
}

// Clients must not take the descriptors that the job needs for its files.
static unsigned allow_connections(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    rlim_t wanted = HTTP_MAX_CONNECTIONS + SPARE_DESCRIPTORS;
    wanted = wanted < limit.rlim_max ? wanted : limit.rlim_max;
    if (limit.rlim_cur < wanted)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){wanted, limit.rlim_max});
    return (unsigned)larger((int64_t)wanted - SPARE_DESCRIPTORS, (int64_t)wanted / 2);
}

static int open_socket(const struct addrinfo *place) {
    int listener = socket(place->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), on = 1;
    if (listener < 0 || (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
                         setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0 &&
                         bind(listener, place->ai_addr, place->ai_addrlen) == 0 &&
                         listen(listener, HTTP_MAX_CONNECTIONS) == 0))
        return listener;
    close(listener); // which leaves errno as it is
    return -1;
}

// An address that stands for every interface is shown as this host's name.
static void describe(struct http_server *server, int listener) {
    struct sockaddr_storage bound = {0};
    socklen_t bytes = sizeof bound;
    char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "";
    getsockname(listener, (struct sockaddr *)&bound, &bytes);
    getnameinfo((struct sockaddr *)&bound, bytes, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    server->port = atoi(port);
    server->is_local = strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0;
    if (strcmp(host, "0.0.0.0") == 0 || strcmp(host, "::") == 0)
        gethostname(host, sizeof host);
    server->url = text_format(strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host, port);
}

static int listen_on(const char *text, struct error *error) {
    struct address address;
    if (!address_parse(text, &address, error) || address.port < 0) {
        error_set(error, "\"%s\" is not an address with a port", text);
        error_hint(error, "write HOST:PORT, such as 127.0.0.1:8000");
        return -1;
    }
    char *port = text_format("%d", address.port);
    struct addrinfo *found = NULL;
    int status = getaddrinfo(strcmp(address.host, "*") == 0 ? "0.0.0.0" : address.host, port,
                             &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    free(port);
    if (status != 0) {
        error_set(error, "cannot find the host %s: %s", address.host, gai_strerror(status));
        return -1;
    }
    int listener = open_socket(found);
    if (listener < 0) {
        error_system(error, "cannot listen on %s", text);
        error_hint(error, "choose another address, or port 0 for any that is free");
    }
    freeaddrinfo(found);
    return listener;
}

bool http_can_listen(const char *listen, struct error *error) {
    int listener = listen_on(listen, error);
    return listener >= 0 && close(listener) == 0;
}

static bool watch(const struct http_server *server, int descriptor, void *tag) {
    return epoll_ctl(server->poller, EPOLL_CTL_ADD, descriptor,
                     &(struct epoll_event){.events = EPOLLIN, .data.ptr = tag}) == 0;
}

struct http_server *http_server_open(struct event_loop *loop, const char *listen,
                                     struct http_handlers handlers, struct error *error) {
    int listener = listen_on(listen, error);
    if (listener < 0)
        return NULL;
    struct http_server *server = NEW(struct http_server, 1);
    *server = (struct http_server){.loop = loop,
                                   .handlers = handlers,
                                   .poller = epoll_create1(EPOLL_CLOEXEC),
                                   .alarm = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
    describe(server, listener);
    server->daemon = MHD_start_daemon(
        MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL, on_request, server,
        MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_NOTIFY_COMPLETED, on_completed, server,
        MHD_OPTION_CONNECTION_LIMIT, allow_connections(), MHD_OPTION_CONNECTION_TIMEOUT,
        (unsigned)HTTP_IDLE_SECONDS, MHD_OPTION_END);
    if (!server->daemon || !watch(server, server->alarm, &server->alarm) ||
        !watch(server, MHD_get_daemon_info(server->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd,
               NULL)) {
        error_system(error, "cannot start the HTTP server");
        http_server_close(server);
        return NULL;
    }
    event_loop_add_descriptor(loop, server->poller, (struct event_handler){on_ready, server});
    event_loop_add_hook(loop, (struct event_handler){before_wait, server});
    return server;
}

void http_server_close(struct http_server *server) {
    if (!server)
        return;
    event_loop_remove(server->loop, server);
    if (server->daemon) {
        for (int run = 0; run < LAST_RUNS; run++)
            MHD_run(server->daemon);
        for (size_t i = 0; i < server->calls.count; i++)
            abandon(server->calls.items[i]); // the library cannot stop while any is suspended
        MHD_stop_daemon(server->daemon);
    }
    close(server->poller);
    close(server->alarm);
    ARRAY_FREE(&server->calls);
    free(server->url);
    free(server);
}

const char *http_server_url(const struct http_server *server) {
    return server->url;
}

int http_server_port(const struct http_server *server) {
    return server->port;
}

bool http_server_is_local(const struct http_server *server) {
    return server->is_local;
}
