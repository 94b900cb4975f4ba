// Answers as the Hugging Face hub does, with one request on each connection.
#include "tests/config/mock_hub.h"

#include <netinet/in.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "tests/support/support.h"

static void list_files(const struct mock_hub *hub, struct buffer *reply) {
    buffer_printf(reply, "200 OK\r\n\r\n{\"sha\": \"" MOCK_COMMIT "\", \"siblings\": [");
    for (const struct mock_file *file = hub->files; file->name; file++)
        buffer_printf(reply, "%s{\"rfilename\": \"%s\"}", file == hub->files ? "" : ",",
                      file->name);
    buffer_printf(reply, "]}");
}

static void send_file(struct mock_hub *hub, const struct mock_file *file, const char *request,
                      struct buffer *reply) {
    const char *range = hub->ignores_ranges ? NULL : strstr(request, "Range: bytes=");
    size_t total = strlen(file->contents);
    size_t first = range ? strtoul(strchr(range, '=') + 1, NULL, 10) : 0, bytes = total - first;
    if (range)
        buffer_printf(reply, "206 Partial\r\nContent-Range: bytes %zu-%zu/%zu\r\n", first,
                      total - 1, total);
    else
        buffer_printf(reply, "200 OK\r\n");
    if (hub->etag)
        buffer_printf(reply, "ETag: \"%s\"\r\n", hub->etag);
    else
        buffer_printf(reply, "ETag: W/\"small%td\"\r\n", file - hub->files);
    const char *surplus = request[0] == 'G' && hub->surplus ? hub->surplus : "";
    buffer_printf(reply, "Content-Length: %zu\r\n\r\n", bytes + strlen(surplus));
    if (request[0] != 'G')
        return;
    if (file->large && hub->cut_after && bytes > hub->cut_after)
        bytes = hub->cut_after;
    buffer_printf(reply, "%.*s%s", (int)bytes, file->contents + first, surplus);
    hub->downloads++;
    hub->large_bytes += file->large ? bytes : 0;
}

static void answer(struct mock_hub *hub, bool at_hub, const char *request, struct buffer *reply) {
    char path[sizeof hub->listed] = "";
    sscanf(request, "%*s %255s", path);
    const char *name = strstr(path, MOCK_COMMIT "/");
    const struct mock_file *file = hub->files;
    while (file->name && !(name && strcmp(file->name, strchr(name, '/') + 1) == 0))
        file++;
    hub->requests++;
    *(at_hub ? &hub->tokens_at_hub : &hub->tokens_elsewhere) +=
        strstr(request, "Bearer hf_secret\r\n") != NULL;
    buffer_printf(reply, "HTTP/1.0 ");
    if (hub->refusal) {
        buffer_printf(reply, "%s\r\n\r\n", hub->refusal);
    } else if (strncmp(path, "/api/", 5) == 0) {
        memcpy(hub->listed, path, sizeof path);
        list_files(hub, reply);
    } else if (!file->name) {
        buffer_printf(reply, "404 Not Found\r\n\r\n");
    } else if (file->large && at_hub) {
        buffer_printf(
            reply,
            "302 Found\r\nLocation: http://127.0.0.1:%d%s\r\nX-Linked-ETag: \"large%td\"\r\n"
            "X-Linked-Size: %zu\r\nETag: \"pointer\"\r\nContent-Length: 5\r\n\r\n%s",
            hub->ports[1], path, file - hub->files, strlen(file->contents),
            request[0] == 'G' ? "Found" : "");
    } else if (at_hub && strncmp(path, "/moved/", 7) != 0) {
        buffer_printf(reply, "307 Moved\r\nLocation: /moved%s\r\n\r\n", path);
    } else {
        send_file(hub, file, request, reply);
    }
}

static void *serve(void *context) {
    struct mock_hub *hub = context;
    for (;;) {
        poll(hub->listeners, 2, -1);
        bool at_hub = hub->listeners[0].revents;
        int connection = accept(hub->listeners[!at_hub].fd, NULL, NULL);
        if (connection < 0)
            return NULL;
        char request[4096] = "";
        for (ssize_t bytes = 0, more = 1; more > 0 && !strstr(request, "\r\n\r\n"); bytes += more)
            more = read(connection, request + bytes, sizeof request - 1 - bytes);
        struct buffer reply = {0};
        answer(hub, at_hub, request, &reply);
        send(connection, reply.data, reply.bytes, MSG_NOSIGNAL);
        buffer_free(&reply);
        close(connection);
    }
}

void mock_hub_start(struct mock_hub *hub) {
    for (int i = 0; i < 2; i++) {
        struct sockaddr_in address = {.sin_family = AF_INET,
                                      .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
        socklen_t size = sizeof address;
        int listener = socket(AF_INET, SOCK_STREAM, 0);
        cr_assert(bind(listener, (struct sockaddr *)&address, size) == 0 &&
                  listen(listener, 8) == 0 &&
                  getsockname(listener, (struct sockaddr *)&address, &size) == 0);
        hub->listeners[i] = (struct pollfd){.fd = listener, .events = POLLIN};
        hub->ports[i] = ntohs(address.sin_port);
    }
    static const char *const inherited[] = {"HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN",
                                            "HF_TOKEN_PATH"};
    for (size_t i = 0; i < COUNT_OF(inherited); i++)
        unsetenv(inherited[i]);
    setenv("no_proxy", "*", 1);
    setenv("HF_HOME", scratch_path("home"), 1);
    setenv("HF_ENDPOINT", formatted("http://127.0.0.1:%d/", hub->ports[0]), 1);
    cr_assert_eq(pthread_create(&hub->thread, NULL, serve, hub), 0);
}

void mock_hub_stop(struct mock_hub *hub) {
    shutdown(hub->listeners[0].fd, SHUT_RDWR);
    pthread_join(hub->thread, NULL);
    close(hub->listeners[0].fd);
    close(hub->listeners[1].fd);
}
