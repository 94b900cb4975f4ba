// Routes a call, runs an exchange for each of its prompts, and answers as they advance.
#include "coordinator/http/endpoint.h"

#include <string.h>
#include <strings.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "coordinator/http/answers.h"
#include "coordinator/http/server.h"
#include "coordinator/text/message.h"
#include "coordinator/text/utf8.h"

struct http_endpoint {
    struct episodes *episodes;
    struct http_server *server;
    char *base_url;
    json_t *model; // as /v1/models lists it
    struct endpoint_totals totals;
    struct buffer output; // scratch
};

// A call for completions, from its start until it is released.
struct completion {
    struct http_endpoint *endpoint;
    struct http_call *call;
    struct parameters parameters;
    ARRAY(struct exchange *) exchanges; // by prompt
    struct choice_cursor *cursors;      // by index in the answer
    json_t *head;                       // the members that every chunk has
    bool streaming;                     // a chunk has been sent
};

// By enum refusal.
static const struct {
    int status;
    const char *code;
} refusals[] = {
    [REFUSAL_INVALID] = {400, NULL},
    [REFUSAL_TOO_LONG] = {400, "context_length_exceeded"},
    [REFUSAL_OUT_OF_TURNS] = {400, "max_turns_exceeded"},
    [REFUSAL_ENDED] = {401, "episode_ended"},
};

enum { AS_EVENT = 0 }; // in place of a status

// The episode of the task serve ends only with its server. Clients retry a 503, and not a 401.
#define STOPPING "the server is stopping"

static int append_output(const char *text, size_t bytes, void *output) {
    buffer_append(output, text, bytes);
    return 0;
}

// Takes the reference to `document`.
static void send_document(struct http_endpoint *endpoint, struct http_call *call, int status,
                          json_t *document) {
    struct buffer *output = &endpoint->output;
    output->bytes = 0;
    INVARIANT(json_dump_callback(document, append_output, output, JSON_COMPACT) == 0);
    json_decref(document);
    if (status == AS_EVENT)
        http_send_event(call, output->data, output->bytes);
    else
        http_send_json(call, status, output->data, output->bytes);
}

static void free_exchanges(struct completion *completion) {
    for (size_t i = 0; i < completion->exchanges.count; i++)
        exchange_free(completion->exchanges.items[i]);
    ARRAY_FREE(&completion->exchanges);
}

static void release(void *context) {
    struct completion *completion = context;
    free_exchanges(completion);
    parameters_free(&completion->parameters);
    json_decref(completion->head);
    free(completion->cursors);
    free(completion);
}

static void fail(struct completion *completion, int status, const char *code,
                 const struct error *error) {
    free_exchanges(completion);
    send_document(completion->endpoint, completion->call, completion->streaming ? AS_EVENT : status,
                  answer_error(status, code, completion->parameters.culprit, error));
    http_end_events(completion->call);
}

// Takes the reference to `choices`.
static void send_choices(struct completion *completion, json_t *choices, bool with_usage) {
    const struct parameters *parameters = &completion->parameters;
    json_t *document = json_copy(completion->head);
    json_object_set_new(document, "choices", choices);
    if (parameters->shows_ids && parameters->route == ROUTE_CHAT && !completion->streaming)
        json_object_set_new(document, "prompt_token_ids",
                            answer_prompt_ids(completion->exchanges.items[0]));
    if (with_usage)
        json_object_set_new(document, "usage",
                            answer_usage(completion->exchanges.items, completion->exchanges.count));
    completion->streaming = parameters->request.streamed;
    send_document(completion->endpoint, completion->call, completion->streaming ? AS_EVENT : 200,
                  document);
}

// In a stream, each is a chunk of its own.
static void send_news(struct completion *completion) {
    const struct parameters *parameters = &completion->parameters;
    struct choice_source source = {.parameters = parameters,
                                   .tokenizer =
                                       episodes_options(completion->endpoint->episodes)->tokenizer};
    json_t *choices = parameters->request.streamed ? NULL : json_array();
    for (size_t i = 0; i < completion->exchanges.count; i++) {
        source.exchange = completion->exchanges.items[i];
        source.prompt = json_array_get(parameters->prompts, i);
        for (source.choice = 0; source.choice < source.exchange->choice_count; source.choice++) {
            json_t *item = answer_choice(&source, &completion->cursors[source.index]);
            source.index++;
            if (choices)
                json_array_append_new(choices, item);
            else if (item)
                send_choices(completion, json_pack("[o]", item), false);
        }
    }
    if (choices)
        send_choices(completion, choices, true);
}

static void finish(struct completion *completion) {
    if (completion->streaming) {
        if (completion->parameters.streams_usage)
            send_choices(completion, json_array(), true);
        http_send_event(completion->call, "[DONE]", strlen("[DONE]"));
        http_end_events(completion->call);
    }
    struct endpoint_totals *totals = &completion->endpoint->totals;
    json_t *usage = answer_usage(completion->exchanges.items, completion->exchanges.count);
    totals->requests++;
    totals->prompt_tokens += json_integer_value(json_object_get(usage, "prompt_tokens"));
    totals->completion_tokens += json_integer_value(json_object_get(usage, "completion_tokens"));
    json_decref(usage);
    free_exchanges(completion);
}

static void on_progress(void *context) {
    struct completion *completion = context;
    bool finished = true;
    for (size_t i = 0; i < completion->exchanges.count; i++) {
        const struct exchange *exchange = completion->exchanges.items[i];
        finished &= exchange->state == EXCHANGE_FINISHED;
        if (exchange->state != EXCHANGE_CANCELLED)
            continue;
        if (exchange->recorded)
            fail(completion, 401, "episode_ended",
                 &(struct error){.message = "the episode has ended"});
        else
            fail(completion, 503, NULL, &(struct error){.message = STOPPING});
        return;
    }
    if (finished || completion->parameters.request.streamed)
        send_news(completion);
    if (finished)
        finish(completion);
}

static bool begin_exchange(struct completion *completion, struct episode *episode,
                           const json_t *prompt, enum refusal *refusal, struct error *error) {
    const char *retries =
        http_header(completion->call, "X-Stainless-Retry-Count"); // OpenAI's clients
    int32_t *ids = NEW(int32_t, json_array_size(prompt));
    for (size_t i = 0; i < json_array_size(prompt); i++)
        ids[i] = (int32_t)json_integer_value(json_array_get(prompt, i));
    struct exchange_request request = completion->parameters.request;
    request.text = json_is_string(prompt) ? prompt : NULL;
    request.ids = ids;
    request.id_count = json_array_size(prompt);
    request.is_retry = retries && strtol(retries, NULL, 10) > 0;
    request.notify = on_progress;
    request.context = completion;
    struct exchange *exchange = exchange_begin(episode, &request, refusal, error);
    free(ids);
    if (exchange)
        ARRAY_PUSH(&completion->exchanges, exchange);
    return exchange != NULL;
}

static json_t *make_head(const struct completion *completion) {
    const struct parameters *parameters = &completion->parameters;
    bool is_chat = parameters->route == ROUTE_CHAT;
    const char *chat_object =
        parameters->request.streamed ? "chat.completion.chunk" : "chat.completion";
    return json_pack("{so ss sI sO}", "id",
                     json_sprintf("%s-%016llx", is_chat ? "chatcmpl" : "cmpl",
                                  (unsigned long long)completion->exchanges.items[0]->key),
                     "object", is_chat ? chat_object : "text_completion", "created",
                     (json_int_t)clock_wall(), "model",
                     json_object_get(completion->endpoint->model, "id"));
}

static void complete(struct http_endpoint *endpoint, struct http_call *call,
                     struct episode *episode, enum api_route route, const struct buffer *body) {
    struct completion *completion = NEW(struct completion, 1);
    *completion = (struct completion){.endpoint = endpoint, .call = call};
    http_on_release(call, release, completion);
    const struct parameters *parameters = &completion->parameters;
    enum refusal refusal = REFUSAL_INVALID;
    struct error error;
    bool ok = parameters_read(&completion->parameters, route, body, &error);
    size_t prompts = route == ROUTE_CHAT ? 1 : json_array_size(parameters->prompts);
    for (size_t i = 0; ok && i < prompts; i++)
        ok = begin_exchange(completion, episode, json_array_get(parameters->prompts, i), &refusal,
                            &error);
    if (!ok) {
        fail(completion, refusals[refusal].status, refusals[refusal].code, &error);
        return;
    }
    completion->cursors = NEW(struct choice_cursor, prompts * parameters->request.choices);
    completion->head = make_head(completion);
}

static struct episode *episode_of(const struct http_endpoint *endpoint,
                                  const struct http_call *call) {
    const char *header = http_header(call, "Authorization"), scheme[] = "Bearer ";
    if (!header || strncasecmp(header, scheme, strlen(scheme)) != 0)
        return NULL;
    return episodes_find(endpoint->episodes, header + strlen(scheme));
}

static bool wants_body(void *endpoint, const struct http_call *call) {
    return episode_of(endpoint, call) != NULL;
}

static PRINTF_LIKE(5) void refuse(struct http_endpoint *endpoint, struct http_call *call,
                                  int status, const char *code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *message = text_format_list(format, arguments);
    va_end(arguments);
    struct error error;
    error_set(&error, "%s", message);
    free(message);
    send_document(endpoint, call, status, answer_error(status, code, NULL, &error));
}

static void handle(void *context, struct http_call *call, const struct http_request *request) {
    struct http_endpoint *endpoint = context;
    struct episode *episode = episode_of(endpoint, call);
    const char *path = request->path;
    bool is_chat = strcmp(path, "/v1/chat/completions") == 0,
         lists = strcmp(path, "/v1/models") == 0;
    bool completes = is_chat || strcmp(path, "/v1/completions") == 0;
    const char *method = completes ? "POST" : "GET";
    if (!episode)
        refuse(endpoint, call, 401, "invalid_api_key",
               "the API key is missing or wrong, or its episode has ended; send it as "
               "\"Authorization: Bearer KEY\"");
    else if (episode_has_ended(episode) && !episode_is_recorded(episode))
        refuse(endpoint, call, 503, NULL, STOPPING);
    else if (episode_has_ended(episode))
        refuse(endpoint, call, 401, "episode_ended", "the episode of this API key has ended");
    else if (request->too_large)
        refuse(endpoint, call, 413, "request_too_large", "the body may have at most %d bytes",
               HTTP_MAX_BODY_BYTES);
    else if (!completes && !lists && !text_starts_with(path, "/v1/models/"))
        refuse(endpoint, call, 404, "unknown_url",
               "there is no %.200s, only /v1/chat/completions, /v1/completions and /v1/models",
               path);
    else if (strcmp(request->method, method) != 0)
        refuse(endpoint, call, 405, "method_not_allowed", "%.200s takes only %s", path, method);
    else if (completes)
        complete(endpoint, call, episode, is_chat ? ROUTE_CHAT : ROUTE_TEXT, &request->body);
    else
        send_document(endpoint, call, 200,
                      lists ? json_pack("{ss s[O]}", "object", "list", "data", endpoint->model)
                            : json_incref(endpoint->model));
}

struct http_endpoint *endpoint_open(const struct endpoint_options *options, struct error *error) {
    struct http_endpoint *endpoint = NEW(struct http_endpoint, 1);
    struct buffer name = {0};
    utf8_append_mended(&name, options->model, strlen(options->model));
    endpoint->episodes = options->episodes;
    endpoint->model =
        json_pack("{so ss sI ss si}", "id", string_from_buffer(&name), "object", "model", "created",
                  (json_int_t)clock_wall(), "owned_by", "baton", "max_model_len",
                  episodes_options(options->episodes)->max_positions);
    endpoint->server =
        http_server_open(options->loop, options->listen,
                         (struct http_handlers){wants_body, handle, endpoint}, error);
    if (!endpoint->server) {
        endpoint_close(endpoint);
        return NULL;
    }
    endpoint->base_url = text_format("%s/v1", http_server_url(endpoint->server));
    return endpoint;
}

void endpoint_close(struct http_endpoint *endpoint) {
    if (!endpoint)
        return;
    http_server_close(endpoint->server);
    json_decref(endpoint->model);
    buffer_free(&endpoint->output);
    free(endpoint->base_url);
    free(endpoint);
}

const char *endpoint_base_url(const struct http_endpoint *endpoint) {
    return endpoint->base_url;
}

const char *endpoint_model(const struct http_endpoint *endpoint) {
    return json_string_value(json_object_get(endpoint->model, "id"));
}

int endpoint_port(const struct http_endpoint *endpoint) {
    return http_server_port(endpoint->server);
}

bool endpoint_is_local(const struct http_endpoint *endpoint) {
    return http_server_is_local(endpoint->server);
}

struct endpoint_totals endpoint_totals(const struct http_endpoint *endpoint) {
    return endpoint->totals;
}
