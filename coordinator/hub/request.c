// Sends requests to the hub with libcurl, and explains its refusals.
#include "coordinator/hub/request.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/terminal/terminal.h"

#define BLANKS " \t\r\n"
enum { MAX_REDIRECTS = 8, CONNECT_SECONDS = 10, POLL_MICROSECONDS = 100000 };

// For one request. The hub counts its rate limits over windows of five minutes.
enum { MAX_RETRIES = 5, MAX_WAIT_SECONDS = 900 };

static const struct hub_reply no_reply = {.bytes = -1, .retry_seconds = -1, .reset_seconds = -1};

// Letter case aside, as in schemes and the names of headers.
static bool opens_with(const char *text, const char *prefix) {
    return strncasecmp(text, prefix, strlen(prefix)) == 0;
}

bool hub_client_open(struct hub_client *client, const struct hub_environment *environment,
                     const struct hub_progress *progress, struct error *error) {
    *client = (struct hub_client){
        .curl = curl_easy_init(), .environment = environment, .progress = progress};
    return client->curl || error_set(error, "libcurl did not start");
}

void hub_client_close(struct hub_client *client) {
    curl_easy_cleanup(client->curl);
}

bool hub_report(struct hub_client *client, const char *name, int64_t done_bytes,
                int64_t total_bytes, struct error *error) {
    const struct hub_progress *progress = client->progress;
    if (progress && !progress->report(progress->context, name, done_bytes, total_bytes))
        client->interrupted = true;
    return !client->interrupted || error_set(error, "the download was interrupted");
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

// Retry-After is a number of seconds, or a date.
static int64_t parse_retry_after(const char *value) {
    if (isdigit((unsigned char)value[0]))
        return strtoll(value, NULL, 10);
    time_t date = curl_getdate(value, NULL), now = time(NULL);
    if (date < 0)
        return -1;
    return date > now ? date - now : 0;
}

// RateLimit is `"api";r=0;t=55`: the requests that remain, and the seconds until there are more.
static int64_t parse_rate_limit(const char *value) {
    char remaining[10], seconds[10];
    bool parsed = sscanf(value, "%*[^;]; r = %9[0-9] ; t = %9[0-9]", remaining, seconds) == 2;
    return parsed && strtol(remaining, NULL, 10) == 0 ? strtol(seconds, NULL, 10) : -1;
}

static size_t take_header(char *data, size_t size, size_t count, void *context) {
    struct hub_reply *reply = ((struct exchange *)context)->reply;
    char *line = text_format("%.*s", (int)(size * count), data);
    const char *value;
    if (opens_with(line, "HTTP/")) {
        *reply = no_reply;
        reply->status = strtol(line + strcspn(line, " "), NULL, 10);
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
    } else if ((value = header_value(line, "retry-after:"))) {
        reply->retry_seconds = parse_retry_after(value);
    } else if ((value = header_value(line, "ratelimit:"))) {
        reply->reset_seconds = parse_rate_limit(value);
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

static int take_progress(void *context, curl_off_t down_total, curl_off_t down, curl_off_t up_total,
                         curl_off_t up) {
    (void)down_total, (void)down, (void)up_total, (void)up;
    return !pass_on(context, "", 0);
}

// Whether `url` has the endpoint's scheme, host and port.
static bool is_at_hub(const char *endpoint, const char *url) {
    const char *host = strchr(endpoint, ':') + strlen("://");
    size_t length = (size_t)(host - endpoint) + strcspn(host, "/");
    return strncmp(url, endpoint, length) == 0 && url[length] == '/';
}

// As in Python, the given certificates replace the system's.
static void trust_only(CURL *curl, const char *certificates) {
    bool is_folder = path_is_folder(certificates);
    curl_easy_setopt(curl, CURLOPT_CAINFO, is_folder ? NULL : certificates);
    curl_easy_setopt(curl, CURLOPT_CAPATH, is_folder ? certificates : NULL);
}

static CURLcode send_once(struct hub_client *client, const char *url, struct exchange *exchange) {
    CURL *curl = client->curl;
    const struct hub_environment *environment = client->environment;
    struct curl_slist *headers = NULL;
    if (environment->token && is_at_hub(environment->endpoint, url)) {
        char *line = text_format("Authorization: Bearer %s", environment->token);
        headers = curl_slist_append(NULL, line);
        free(line);
    }
    long silent_seconds = exchange->request->is_download ? environment->download_seconds
                                                         : environment->metadata_seconds;
    char range[32];
    snprintf(range, sizeof range, "%" PRId64 "-", exchange->request->first_byte);
    *exchange->reply = no_reply;
    curl_easy_reset(curl);
    if (environment->certificates)
        trust_only(curl, environment->certificates);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "baton/" BATON_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)!exchange->request->receive);
    curl_easy_setopt(curl, CURLOPT_RANGE, exchange->request->first_byte ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, silent_seconds);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, take_progress);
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
    const char *token_hint = client->environment->token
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
    if (reply->status == 429) {
        error_set(error, "the hub limits the rate of requests (HTTP 429)");
        return error_hint(error, "try again later%s; what was downloaded is kept",
                          client->environment->token ? "" : ", or set HF_TOKEN for a higher limit");
    }
    error_set(error, "the hub answered with HTTP %ld", reply->status);
    return error_hint(error, "try again later; what was downloaded is kept");
}

static bool explain_failure(const struct hub_environment *environment, CURLcode code,
                            struct error *error) {
    error_set(error, "the request to the hub failed: %s", curl_easy_strerror(code));
    if (code != CURLE_PEER_FAILED_VERIFICATION && code != CURLE_SSL_CACERT_BADFILE)
        return error_hint(error, "check the network and HF_ENDPOINT, or give a local path");
    if (environment->certificates)
        return error_hint(error, "check the certificates in %s, which %s names",
                          environment->certificates, environment->certificates_by);
    return error_hint(error, "for a proxy or a mirror with its own certificate, set SSL_CERT_FILE");
}

static bool follow_redirects(struct hub_client *client, const struct hub_request *request,
                             struct hub_reply *reply, struct error *error) {
    struct exchange exchange = {request, reply};
    char *url = text_format("%s%s", client->environment->endpoint, request->path);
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
    if (code != CURLE_OK)
        return explain_failure(client->environment, code, error);
    return described || reply->status / 100 == 2 || refuse(client, reply, error);
}

bool hub_is_busy(const struct hub_reply *reply) {
    static const long statuses[] = {408, 429, 500, 502, 503, 504};
    for (size_t i = 0; i < COUNT_OF(statuses); i++)
        if (reply->status == statuses[i])
            return true;
    return false;
}

// The server rounds its seconds down, hence the one more. Where it names none: 1, 2, 4, 8, 8.
static double seconds_to_wait(const struct hub_reply *reply, int retries) {
    if (reply->status == 429 && reply->reset_seconds >= 0)
        return (double)reply->reset_seconds + 1;
    if (reply->retry_seconds >= 0)
        return (double)reply->retry_seconds + 1;
    return retries < 3 ? 1 << retries : 8;
}

static bool wait_seconds(struct hub_client *client, const struct hub_request *request,
                         double seconds, struct error *error) {
    for (double end = clock_now() + seconds; clock_now() < end; usleep(POLL_MICROSECONDS))
        if (!hub_report(client, request->name, request->first_byte, 0, error))
            return false;
    return true;
}

bool hub_request(struct hub_client *client, const struct hub_request *request,
                 struct hub_reply *reply, struct error *error) {
    double waited = 0;
    for (int retries = 0; !follow_redirects(client, request, reply, error); retries++) {
        if (!hub_is_busy(reply) || request->tries_once)
            return false;
        if (retries == MAX_RETRIES)
            return error_context(error, "after %d retries", retries);
        double seconds = seconds_to_wait(reply, retries);
        waited += seconds;
        if (waited > MAX_WAIT_SECONDS)
            return error_context(error, "a wait of %.0f s would pass the limit of %d s in all",
                                 seconds, MAX_WAIT_SECONDS);
        terminal_line("%s: %s; waiting %.0f s before retry %d of %d", request->name, error->message,
                      seconds, retries + 1, MAX_RETRIES);
        if (!wait_seconds(client, request, seconds, error))
            return false;
    }
    return true;
}
