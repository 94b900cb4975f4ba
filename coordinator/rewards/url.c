// The reward that is a server speaking OpenRLHF's protocol.
#include <curl/curl.h>
#include <math.h>
#include <poll.h>

#include "common/base/clock.h"
#include "coordinator/rewards/reply.h"
#include "coordinator/rewards/scorer.h"

enum { ATTEMPTS = 8 };
static const double first_pause_seconds = 0.125; // doubles each time: 16 seconds in all

struct client {
    CURL *curl;
    struct curl_slist *headers;
    struct buffer body;
    char cause[CURL_ERROR_SIZE];
};

static bool stopped_within(const struct scorer *scorer, double seconds) {
    return poll(&(struct pollfd){scorer->stop, POLLIN, 0}, 1, (int)(seconds * 1000)) > 0;
}

static int should_abort(void *scorer, curl_off_t to_get, curl_off_t got, curl_off_t to_send,
                        curl_off_t sent) {
    (void)to_get, (void)got, (void)to_send, (void)sent;
    return stopped_within(scorer, 0);
}

static size_t receive(char *data, size_t size, size_t count, void *context) {
    struct buffer *body = context;
    buffer_append(body, data, size * count);
    return body->bytes > REPLY_MAX_BYTES ? 0 : size * count;
}

static bool url_open(struct scorer *scorer, struct error *error) {
    struct client *client = scorer->state = NEW(struct client, 1);
    CURL *curl = client->curl = curl_easy_init();
    if (!curl)
        return error_set(error, "libcurl does not start");
    // Without "Expect:", a long request waits a second for a go-ahead that few servers send.
    client->headers =
        curl_slist_append(curl_slist_append(NULL, "Content-Type: application/json"), "Expect:");
    curl_easy_setopt(curl, CURLOPT_URL, scorer->reward->url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, client->headers);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "baton/" BATON_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->cause);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &client->body);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, should_abort);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, scorer);
    return true;
}

static void url_close(struct scorer *scorer) {
    struct client *client = scorer->state;
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->headers);
    buffer_free(&client->body);
    free(client);
}

enum outcome { POST_DONE, POST_REFUSED, POST_WORTH_RETRYING };

static enum outcome post_once(struct client *client, double seconds, struct error *error) {
    client->body.bytes = 0;
    curl_easy_setopt(client->curl, CURLOPT_TIMEOUT_MS, (long)fmax(1, ceil(seconds * 1000)));
    CURLcode code = curl_easy_perform(client->curl);
    if (code == CURLE_WRITE_ERROR) {
        error_set(error, "the server's answer is longer than %d MiB", REPLY_MAX_BYTES >> 20);
        return POST_REFUSED;
    }
    if (code != CURLE_OK) {
        error_set(error, "%s", client->cause[0] ? client->cause : curl_easy_strerror(code));
        return code == CURLE_URL_MALFORMAT ? POST_REFUSED : POST_WORTH_RETRYING;
    }
    long status = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &status);
    if (status / 100 == 2)
        return POST_DONE;
    char what[64];
    snprintf(what, sizeof what, "the server answered with status %ld", status);
    reply_quote(what, &client->body, error);
    return status >= 500 || status == 408 || status == 429 ? POST_WORTH_RETRYING : POST_REFUSED;
}

// The reward's time limit covers all the attempts.
static bool post(struct scorer *scorer, struct error *error) {
    struct client *client = scorer->state;
    double deadline = clock_now() + scorer->reward->timeout_seconds;
    for (int attempt = 1;; attempt++) {
        enum outcome outcome = post_once(client, deadline - clock_now(), error);
        if (outcome != POST_WORTH_RETRYING)
            return outcome == POST_DONE;
        curl_off_t asked = 0;
        curl_easy_getinfo(client->curl, CURLINFO_RETRY_AFTER, &asked);
        double pause = fmax((double)asked, ldexp(first_pause_seconds, attempt - 1));
        bool out_of_time = clock_now() + pause >= deadline;
        if (attempt == ATTEMPTS || out_of_time || stopped_within(scorer, pause)) {
            error_context(error, "gave up after attempt %d", attempt);
            return error_hint(error, "check the server and the reward's url%s",
                              out_of_time ? ", or raise its timeout_seconds" : "");
        }
    }
}

static bool read_reply(const struct buffer *body, double *value, json_t *extras,
                       struct error *error) {
    json_t *reply = reply_parse(body);
    bool ok = reply_number(reply_unwrap(json_object_get(reply, "rewards")), value);
    json_object_del(reply, "rewards");
    json_object_update_missing(reply, json_object_get(reply, "extra_logs"));
    json_array_append(extras, reply);
    json_decref(reply);
    if (ok)
        return true;
    reply_quote("the server's answer is not a reward", body, error);
    return error_hint(error, "answer with {\"rewards\": [NUMBER]}");
}

static bool url_score(struct scorer *scorer, struct call *call, struct error *error) {
    struct client *client = scorer->state;
    const json_t *sample = json_array_get(call->samples, 0);
    json_t *prompt = json_object_get(sample, "full_prompt");
    const json_t *completion = json_object_get(sample, "full_completion");
    json_t *request = json_pack("{s[s%+%]s[O]s[O]}", "query", json_string_value(prompt),
                                json_string_length(prompt), json_string_value(completion),
                                json_string_length(completion), "prompts", prompt, "labels",
                                json_object_get(sample, "label"));
    char *json = json_dumps(request, JSON_COMPACT);
    INVARIANT(json);
    curl_easy_setopt(client->curl, CURLOPT_POSTFIELDS, json);
    bool ok = post(scorer, error) && read_reply(&client->body, call->values, call->extras, error);
    free(json);
    json_decref(request);
    return ok;
}

// libcurl has a socket, a pair that wakes it, and another while it looks up a name.
const struct scorer_form url_form = {url_open, url_score, url_close, .open_files = 6};
