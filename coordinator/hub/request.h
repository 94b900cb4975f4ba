// HTTP requests to the hub, which carry the user's token to it and to no other host.
#pragma once

#include <curl/curl.h>

#include "coordinator/hub/hub.h"

struct hub_client {
    CURL *curl;
    char *endpoint;      // without a last slash
    char *authorization; // the header's line, or NULL
};

struct hub_reply {
    long status;         // 0 if none came
    char etag[160];      // the file's name among the blobs
    int64_t bytes;       // of the whole file, or -1
    bool linked;         // those two describe the large file that the reply redirects to
    int64_t first_byte;  // where in the file the body starts
    char error_code[32]; // such as "GatedRepo"
};

struct hub_request {
    const char *path; // after the endpoint, escaped
    int64_t first_byte;
    // Takes the body of a successful reply piece by piece, an empty one now and then while none
    // comes, and returns false to stop. NULL asks for the headers only.
    bool (*receive)(void *context, const struct hub_reply *reply, const char *data, size_t bytes);
    void *context;
};

// The value of an environment variable, or NULL if it is unset or empty.
const char *hub_variable(const char *name);

// `home` is the folder that holds the token file.
bool hub_client_open(struct hub_client *client, const char *home, struct error *error);
void hub_client_close(struct hub_client *client);

// Escapes text for a URL, apart from the slashes if `keep_slashes`. The caller frees it.
char *hub_escape(const char *text, bool keep_slashes);

// Follows redirects. A refusal by the hub is a failure, which the error explains.
bool hub_request(struct hub_client *client, const struct hub_request *request,
                 struct hub_reply *reply, struct error *error);
