// Sends requests to the hub with libcurl, and explains its refusals.
#include "coordinator/hub/request.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>
#include <strings.h>

#include "common/base/file.h"

#define BLANKS " \t\r\n"
enum { MAX_REDIRECTS = 8, CONNECT_SECONDS = 10, SILENT_SECONDS = 60, TOKEN_LIMIT_BYTES = 4096 };

const char *hub_variable(const char *name) {
    const char *value = getenv(name);
    return value && value[0] ? value : NULL;
}

// Letter case aside, as in schemes and the names of headers.
static bool opens_with(const char *text, const char *prefix) {
    return strncasecmp(text, prefix, strlen(prefix)) == 0;
}

static bool set_token(struct hub_client *client, const char *text, const char *source,
                      struct error *error) {
    const char *token = text + strspn(text, BLANKS);
    int length = 0;
    while (isgraph((unsigned char)token[length]))
        length++;
    if (token[length + strspn(token + length, BLANKS)]) {
        error_set(error, "%s does not hold just one token", source);
        return error_hint(error, "put the token there alone, as hf_...");
    }
    client->authorization =
        length ? text_format("Authorization: Bearer %.*s", length, token) : NULL;
    return true;
}

static bool find_token(struct hub_client *client, const char *home, struct error *error) {
    const char *token = hub_variable("HF_TOKEN"), *chosen_path = hub_variable("HF_TOKEN_PATH");
    if (token)
        return set_token(client, token, "HF_TOKEN", error);
    char *path = chosen_path ? text_copy(chosen_path) : path_join(home, "token");
    struct buffer contents = {0};
    bool ok = !path_exists(path) || (file_read_text(path, TOKEN_LIMIT_BYTES, &contents, error) &&
                                     set_token(client, contents.data, path, error));
    buffer_free(&contents);
    free(path);
    return ok;
}

bool hub_client_open(struct hub_client *client, const char *home, struct error *error) {
    const char *endpoint = hub_variable("HF_ENDPOINT");
    *client = (struct hub_client){
        .curl = curl_easy_init(),
        .endpoint = text_copy(endpoint ? endpoint : "https://huggingface.co"),
    };
    if (!client->curl)
        return error_set(error, "libcurl did not start");
    if (!opens_with(client->endpoint, "https://") && !opens_with(client->endpoint, "http://")) {
        error_set(error, "HF_ENDPOINT does not start with https:// or http://");
        return error_hint(error, "give the mirror's whole address, or unset it");
    }
    for (size_t end = strlen(client->endpoint); client->endpoint[end - 1] == '/'; end--)
        client->endpoint[end - 1] = '\0';
    return find_token(client, home, error);
}

void hub_client_close(struct hub_client *client) {
    curl_easy_cleanup(client->curl);
    free(client->endpoint);
    free(client->authorization);
}

char *hub_escape(const char *text, bool keep_slashes) {
    struct buffer escaped = {0};
    buffer_append(&escaped, "", 0);
    for (const unsigned char *byte = (const unsigned char *)text; *byte; byte++) {
        bool plain = isalnum(*byte) || strchr("-._~", *byte) || (*byte == '/' && keep_slashes);
        buffer_printf(&escaped, plain ? "%c" : "%%%02X", *byte);
    }
    return escaped.data;
}

struct exchange {
    const struct hub_request *request;
    struct hub_reply *reply;
};

static const char *header_value(const char *line, const char *name) {
    return opens_with(line, name) ? line + strlen(name) + strspn(line + strlen(name), BLANKS)
                                  : NULL;
}

static void copy_word(char *word, size_t size, const char *value) {
    value += opens_with(value, "W/") ? 2 : 0;
    value += *value == '"';
    snprintf(word, size, "%.*s", (int)strcspn(value, "\"" BLANKS), value);
}

static size_t take_header(char *data, size_t size, size_t count, void *context) {
    struct hub_reply *reply = ((struct exchange *)context)->reply;
    char *line = text_format("%.*s", (int)(size * count), data);
    const char *value;
    if (opens_with(line, "HTTP/")) {
        *reply =
            (struct hub_reply){.status = strtol(line + strcspn(line, " "), NULL, 10), .bytes = -1};
    } else if ((value = header_value(line, "x-linked-etag:")) ||
               (!reply->etag[0] && (value = header_value(line, "etag:")))) {
        copy_word(reply->etag, sizeof reply->etag, value);
    } else if ((value = header_value(line, "x-linked-size:"))) {
        reply->bytes = strtoll(value, NULL, 10);
        reply->linked = true;
    } else if ((value = header_value(line, "content-length:")) && !reply->linked) {
        reply->bytes = strtoll(value, NULL, 10);
    } else if ((value = header_value(line, "content-range: bytes"))) {
        reply->first_byte = strtoll(value, NULL, 10);
    } else if ((value = header_value(line, "x-error-code:"))) {
        copy_word(reply->error_code, sizeof reply->error_code, value);
    }
    free(line);
    return size * count;
}

static bool pass_on(const struct exchange *exchange, const char *data, size_t bytes) {
    const struct hub_request *request = exchange->request;
    return exchange->reply->status / 100 != 2 || !request->receive ||
           request->receive(request->context, exchange->reply, data, bytes);
}

static size_t take_body(char *data, size_t size, size_t count, void *context) {
    return pass_on(context, data, size * count) ? size * count : 0;
}

static int take_pause(void *context, curl_off_t down_total, curl_off_t down, curl_off_t up_total,
                      curl_off_t up) {
    (void)down_total, (void)down, (void)up_total, (void)up;
    return !pass_on(context, "", 0);
}

// Whether `url` has the endpoint's scheme, host and port.
static bool is_at_hub(const struct hub_client *client, const char *url) {
    const char *host = strchr(client->endpoint, ':') + strlen("://");
    size_t length = (size_t)(host - client->endpoint) + strcspn(host, "/");
    return strncmp(url, client->endpoint, length) == 0 && url[length] == '/';
}

static CURLcode send_once(struct hub_client *client, const char *url, struct exchange *exchange) {
    CURL *curl = client->curl;
    struct curl_slist *headers = NULL;
    if (client->authorization && is_at_hub(client, url))
        headers = curl_slist_append(NULL, client->authorization);
    char range[32];
    snprintf(range, sizeof range, "%" PRId64 "-", exchange->request->first_byte);
    *exchange->reply = (struct hub_reply){.bytes = -1};
    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "baton/" BATON_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)!exchange->request->receive);
    curl_easy_setopt(curl, CURLOPT_RANGE, exchange->request->first_byte ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)SILENT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, take_pause);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, exchange);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    CURLcode code = curl_easy_perform(curl);
    curl_slist_free_all(headers);
    return code;
}

// The hub answers for a private repository as for a missing one. Nothing that a server sends is
// quoted, since it might repeat the token.
static bool refuse(const struct hub_client *client, const struct hub_reply *reply,
                   struct error *error) {
    const char *token_hint = client->authorization
                                 ? "check that your token is valid and may read it"
                                 : "set HF_TOKEN to a token that may read it";
    if (strcmp(reply->error_code, "GatedRepo") == 0) {
        error_set(error, "the repository is gated");
        return error_hint(error, "accept its terms on its page at the hub, and %s", token_hint);
    }
    if (strcmp(reply->error_code, "RevisionNotFound") == 0) {
        error_set(error, "the repository has no such revision");
        return error_hint(error, "after @ give a branch, a tag or a commit");
    }
    if (reply->status == 401 || reply->status == 403 || reply->status == 404) {
        error_set(error, "not found on the hub, or private (HTTP %ld)", reply->status);
        return error_hint(error, "check the spelling, of a folder too; if it is private, %s",
                          token_hint);
    }
    error_set(error, "the hub answered with HTTP %ld", reply->status);
    return error_hint(error, "try again later; what was downloaded is kept");
}

bool hub_request(struct hub_client *client, const struct hub_request *request,
                 struct hub_reply *reply, struct error *error) {
    struct exchange exchange = {request, reply};
    char *url = text_format("%s%s", client->endpoint, request->path);
    CURLcode code;
    bool described;
    for (int redirects = 0;; redirects++) {
        code = send_once(client, url, &exchange);
        described = !request->receive && reply->linked && reply->status < 400;
        const char *next = NULL;
        curl_easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &next);
        if (code != CURLE_OK || !next || described)
            break;
        bool as_secure = opens_with(next, "https://") ||
                         (opens_with(next, "http://") && opens_with(url, "http://"));
        if (!as_secure || redirects == MAX_REDIRECTS) {
            code = as_secure ? CURLE_TOO_MANY_REDIRECTS : CURLE_UNSUPPORTED_PROTOCOL;
            break;
        }
        free(url);
        url = text_copy(next);
    }
    free(url);
    if (code != CURLE_OK) {
        error_set(error, "the request to the hub failed: %s", curl_easy_strerror(code));
        return error_hint(error, "check the network and HF_ENDPOINT, or give a local path");
    }
    return described || reply->status / 100 == 2 || refuse(client, reply, error);
}
