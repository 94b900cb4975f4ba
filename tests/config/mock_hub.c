// Answers as the Hugging Face hub does, with one request on each connection.
#include "tests/config/mock_hub.h"

#include <netinet/in.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "tests/support/support.h"

// The SHA-256 of a large file, and the name that git gives to any other.
static void print_digest(const struct mock_file *file, struct buffer *reply) {
    struct buffer hashed = {0};
    if (!file->large) {
        buffer_printf(&hashed, "blob %zu", strlen(file->contents));
        buffer_push(&hashed, '\0');
    }
    buffer_printf(&hashed, "%s", file->contents);
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned bytes;
    EVP_Digest(hashed.data, hashed.bytes, digest, &bytes, file->large ? EVP_sha256() : EVP_sha1(),
               NULL);
    for (unsigned i = 0; i < bytes; i++)
        buffer_printf(reply, "%02x", digest[i]);
    buffer_free(&hashed);
}

// What follows the commit in a path, or NULL.
static const char *after_commit(const char *path) {
    const char *commit = strstr(path, MOCK_COMMIT);
    commit = commit ? commit : strstr(path, MOCK_LATER_COMMIT);
    return commit ? commit + strlen(MOCK_COMMIT) : NULL;
}

static void list_files(const struct mock_hub *hub, const char *path, struct buffer *reply) {
    const char *latest = hub->commit ? hub->commit : MOCK_COMMIT;
    buffer_printf(reply, "200 OK\r\n\r\n{\"sha\": \"%s\", \"siblings\": [",
                  after_commit(path) ? strrchr(path, '/') + 1 : latest);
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
    buffer_printf(reply, "ETag: W/\"%s", hub->etag ? hub->etag : "");
    if (!hub->etag)
        print_digest(file, reply);
    buffer_printf(reply, "\"\r\n");
    const char *surplus = request[0] == 'G' && hub->surplus ? hub->surplus : "";
    buffer_printf(reply, "Content-Length: %zu\r\n\r\n", bytes + strlen(surplus));
    if (request[0] != 'G')
        return;
    if (file->large && hub->cut_after && bytes > hub->cut_after)
        bytes = hub->cut_after;
    buffer_printf(reply, "%.*s%s", (int)bytes, file->contents + first, surplus);
    if (hub->corrupt_downloads > 0) {
        hub->corrupt_downloads--;
        reply->data[reply->bytes - bytes] ^= 1;
    }
    hub->downloads++;
    hub->large_bytes += file->large ? bytes : 0;
}

static void answer(struct mock_hub *hub, bool at_hub, const char *request, struct buffer *reply) {
    char path[sizeof hub->listed] = "";
    sscanf(request, "%*s %255s", path);
    const char *name = after_commit(path);
    const struct mock_file *file = hub->files;
    while (file->name && !(name && name[0] && strcmp(file->name, name + 1) == 0))
        file++;
    hub->requests++;
    *(at_hub ? &hub->tokens_at_hub : &hub->tokens_elsewhere) +=
        strstr(request, "Bearer hf_secret\r\n") != NULL;
    buffer_printf(reply, "HTTP/1.0 ");
    if (hub->refusal && (!hub->refused || text_starts_with(request, hub->refused))) {
        buffer_printf(reply, "%s\r\n\r\n", hub->refusal);
        if (hub->refusals_left > 0 && --hub->refusals_left == 0)
            hub->refusal = NULL;
    } else if (strncmp(path, "/api/", 5) == 0) {
        memcpy(hub->listed, path, sizeof path);
        list_files(hub, path, reply);
    } else if (!file->name) {
        buffer_printf(reply, "404 Not Found\r\n\r\n");
    } else if (file->large && at_hub) {
        buffer_printf(reply, "302 Found\r\nLocation: http://127.0.0.1:%d%s\r\nX-Linked-ETag: \"",
                      hub->ports[1], path);
        print_digest(file, reply);
        buffer_printf(
            reply, "\"\r\nX-Linked-Size: %zu\r\nETag: \"pointer\"\r\nContent-Length: 5\r\n\r\n%s",
            strlen(file->contents), request[0] == 'G' ? "Found" : "");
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
    static const char *const inherited[] = {"HF_HUB_CACHE",
                                            "HF_HUB_DISABLE_IMPLICIT_TOKEN",
                                            "HF_HUB_DISABLE_SYMLINKS",
                                            "HF_HUB_OFFLINE",
                                            "HF_TOKEN",
                                            "HF_TOKEN_PATH",
                                            "HUGGINGFACE_HUB_CACHE",
                                            "HUGGING_FACE_HUB_TOKEN",
                                            "TRANSFORMERS_OFFLINE"};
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
