// HTTP requests to the hub, which carry the user's token to it and to no other host.
#pragma once

#include <curl/curl.h>

#include "coordinator/hub/environment.h"
#include "coordinator/hub/hub.h"

struct hub_client {
    CURL *curl;
    const struct hub_environment *environment;
    const struct hub_progress *progress; // may be NULL
    bool interrupted;                    // by `progress`
};

struct hub_reply {
    long status;         // 0 if none came
    char etag[160];      // the file's name among the blobs
    int64_t bytes;       // of the whole file, or -1
    bool linked;         // those two describe the large file that the reply redirects to
    int64_t first_byte;  // where in the file the body starts
    char error_code[32]; // such as "GatedRepo"
    // The seconds that Retry-After asks for, and those until a used-up RateLimit is reset; or -1.
    int64_t retry_seconds, reset_seconds;
};

struct hub_request {
    const char *path; // after the endpoint, escaped
    const char *name; // of the file or the repository, for notices
    int64_t first_byte;
    bool is_download; // of a file's contents, which has a timeout of its own
    bool tries_once;  // does not wait for a busy hub
    // Takes the body of a successful reply piece by piece, an empty one now and then while none
    // comes, and returns false to stop. NULL asks for the headers only.
    bool (*receive)(void *context, const struct hub_reply *reply, const char *data, size_t bytes);
    void *context;
};

bool hub_client_open(struct hub_client *client, const struct hub_environment *environment,
                     const struct hub_progress *progress, struct error *error);
void hub_client_close(struct hub_client *client);

// Escapes text for a URL, apart from the slashes if `keep_slashes`. The caller frees it.
char *hub_escape(const char *text, bool keep_slashes);

// Tells the client's `progress`, and fails if that wants to stop.
bool hub_report(struct hub_client *client, const char *name, int64_t done_bytes,
                int64_t total_bytes, struct error *error);

// Whether the reply is a rate limit, or a fault of the server that may pass.
bool hub_is_busy(const struct hub_reply *reply);

// Follows redirects, and waits for a busy hub, within bounds. A refusal by the hub is a failure,
// which the error explains.
bool hub_request(struct hub_client *client, const struct hub_request *request,
                 struct hub_reply *reply, struct error *error);
