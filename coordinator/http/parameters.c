// One table says which parameters there are and what each may be. Null is as good as absent.
#include "coordinator/http/parameters.h"

#include <math.h>
#include <string.h>

#include "common/base/number.h"
#include "coordinator/data/messages.h"
#include "coordinator/text/message.h"

enum kind {
    KIND_ANY,
    KIND_BOOLEAN,
    KIND_INTEGER,
    KIND_NUMBER,
    KIND_OBJECT,
    KIND_LIST,
    KIND_NEUTRAL
};
enum { BOTH = ROUTE_CHAT | ROUTE_TEXT };

static const struct parameter {
    const char *name;
    unsigned routes;
    enum kind kind;
    double low, high;
    const char *neutral; // the one value that is taken, since it changes nothing
} known_parameters[] = {
    {"messages", ROUTE_CHAT, .kind = KIND_LIST},
    {"tools", ROUTE_CHAT, .kind = KIND_LIST},
    {"tool_choice", ROUTE_CHAT, .kind = KIND_ANY},
    {"chat_template_kwargs", ROUTE_CHAT, .kind = KIND_OBJECT},
    {"continue_final_message", ROUTE_CHAT, .kind = KIND_BOOLEAN},
    {"add_generation_prompt", ROUTE_CHAT, .kind = KIND_BOOLEAN},
    {"logprobs", ROUTE_CHAT, .kind = KIND_BOOLEAN},
    {"top_logprobs", ROUTE_CHAT, KIND_INTEGER, .high = 1},
    {"max_completion_tokens", ROUTE_CHAT, KIND_INTEGER, .low = 1, .high = INT32_MAX},
    {"max_tokens", ROUTE_CHAT, KIND_INTEGER, .low = 1, .high = INT32_MAX},

    {"prompt", ROUTE_TEXT, .kind = KIND_ANY},
    {"add_special_tokens", ROUTE_TEXT, .kind = KIND_BOOLEAN},
    {"echo", ROUTE_TEXT, .kind = KIND_BOOLEAN},
    {"logprobs", ROUTE_TEXT, KIND_INTEGER, .high = 1},
    {"max_tokens", ROUTE_TEXT, KIND_INTEGER, .high = INT32_MAX},

    {"n", BOTH, KIND_INTEGER, .low = 1, .high = API_MAX_CHOICES},
    {"temperature", BOTH, KIND_NUMBER, .high = 1000},
    {"top_p", BOTH, KIND_NUMBER, .high = 1},
    {"top_k", BOTH, KIND_INTEGER, .low = -1, .high = INT32_MAX},
    {"min_p", BOTH, KIND_NUMBER, .high = 1},
    {"seed", BOTH, KIND_INTEGER, .low = -0x1p63, .high = 0x1p63},
    {"stop", BOTH, .kind = KIND_ANY},
    {"ignore_eos", BOTH, .kind = KIND_BOOLEAN},
    {"include_stop_str_in_output", BOTH, .kind = KIND_BOOLEAN},
    {"skip_special_tokens", BOTH, .kind = KIND_BOOLEAN},
    {"return_token_ids", BOTH, .kind = KIND_BOOLEAN},
    {"stream", BOTH, .kind = KIND_BOOLEAN},
    {"stream_options", BOTH, .kind = KIND_OBJECT},

    // Labels, which ask for nothing.
    {"model", BOTH, .kind = KIND_ANY},
    {"user", BOTH, .kind = KIND_ANY},
    {"metadata", BOTH, .kind = KIND_ANY},
    {"prompt_cache_key", BOTH, .kind = KIND_ANY},
    {"safety_identifier", BOTH, .kind = KIND_ANY},

    {"frequency_penalty", BOTH, KIND_NEUTRAL, .neutral = "0"},
    {"presence_penalty", BOTH, KIND_NEUTRAL, .neutral = "0"},
    {"repetition_penalty", BOTH, KIND_NEUTRAL, .neutral = "1"},
    {"min_tokens", BOTH, KIND_NEUTRAL, .neutral = "0"},
    {"logit_bias", BOTH, KIND_NEUTRAL, .neutral = "{}"},
    {"best_of", ROUTE_TEXT, KIND_NEUTRAL, .neutral = "1"},
    {"suffix", ROUTE_TEXT, KIND_NEUTRAL, .neutral = "\"\""},
    {"parallel_tool_calls", ROUTE_CHAT, KIND_NEUTRAL, .neutral = "true"},
    {"response_format", ROUTE_CHAT, KIND_NEUTRAL, .neutral = "{\"type\": \"text\"}"},
    {"modalities", ROUTE_CHAT, KIND_NEUTRAL, .neutral = "[\"text\"]"},
    {"service_tier", ROUTE_CHAT, KIND_NEUTRAL, .neutral = "\"auto\""},
    {"store", ROUTE_CHAT, KIND_NEUTRAL, .neutral = "false"},
};

static bool is_neutral(const json_t *value, const char *text) {
    json_t *neutral = json_loads(text, JSON_DECODE_ANY, NULL);
    bool same = json_is_number(neutral) && json_is_number(value)
                    ? json_number_value(neutral) == json_number_value(value)
                    : json_equal(neutral, value);
    json_decref(neutral);
    return same;
}

static bool check_value(const struct parameter *known, const json_t *value, struct error *error) {
    const char *name = known->name;
    double number = json_number_value(value);
    bool in_range = json_is_number(value) && number >= known->low && number <= known->high;
    switch (known->kind) {
    case KIND_BOOLEAN:
        return json_is_boolean(value) || error_set(error, "%s must be true or false", name);
    case KIND_INTEGER:
        return (in_range && json_is_integer(value)) ||
               error_set(error, "%s must be a whole number from %.0f to %.0f", name, known->low,
                         known->high);
    case KIND_NUMBER:
        return in_range ||
               error_set(error, "%s must be a number from %g to %g", name, known->low, known->high);
    case KIND_OBJECT:
        return json_is_object(value) || error_set(error, "%s must be an object", name);
    case KIND_LIST:
        return json_is_array(value) || error_set(error, "%s must be a list", name);
    case KIND_NEUTRAL:
        return is_neutral(value, known->neutral) ||
               error_set(error, "%s is not supported, except as %s", name, known->neutral);
    default:
        return true;
    }
}

static bool check_members(struct parameters *parameters, struct error *error) {
    const struct parameter *end = known_parameters + COUNT_OF(known_parameters);
    const char *name;
    json_t *value;
    json_object_foreach(parameters->body, name, value) {
        const struct parameter *known = known_parameters;
        while (known < end && !((known->routes & parameters->route) && !strcmp(known->name, name)))
            known++;
        parameters->culprit = name;
        if (json_is_null(value))
            continue;
        if (known == end)
            return error_set(error, "the parameter %.80s is not supported", name);
        if (!check_value(known, value, error))
            return false;
    }
    return true;
}

// Whatever fails next is this parameter's fault.
static json_t *take(struct parameters *parameters, const char *name) {
    json_t *value = json_object_get(parameters->body, name);
    parameters->culprit = name;
    return json_is_null(value) ? NULL : value;
}

static bool read_stop(struct parameters *parameters, struct error *error) {
    const json_t *given = take(parameters, "stop");
    struct config_texts *stop = &parameters->request.stop;
    stop->items = parameters->stop;
    for (size_t i = 0; i < (json_is_array(given) ? json_array_size(given) : given != NULL); i++) {
        const json_t *item = json_is_array(given) ? json_array_get(given, i) : given;
        const char *text = json_string_value(item);
        if (i == API_MAX_STOPS || !text || strlen(text) != json_string_length(item) ||
            strlen(text) > API_MAX_STOP_BYTES)
            return error_set(error,
                             "stop must be up to %d texts, of up to %d bytes and with no NUL",
                             API_MAX_STOPS, API_MAX_STOP_BYTES);
        if (*text)
            parameters->stop[stop->count++] = text;
    }
    return true;
}

static void read_sampling(struct parameters *parameters) {
    struct exchange_request *request = &parameters->request;
    const json_t *temperature = take(parameters, "temperature"), *top_p = take(parameters, "top_p");
    const json_t *top_k = take(parameters, "top_k"), *min_p = take(parameters, "min_p");
    const json_t *ignore_eos = take(parameters, "ignore_eos");
    request->wishes = (struct sampling_wishes){
        .has_temperature = temperature,
        .has_top_p = top_p,
        .has_top_k = top_k,
        .has_min_p = min_p,
        .has_ignore_eos = ignore_eos,
        // Less than this would overflow the logits, and is greedy in all but name.
        .temperature = json_number_value(temperature) < 1e-5 ? 0 : json_number_value(temperature),
        .top_p = fmax(json_number_value(top_p), 1e-9),
        .min_p = json_number_value(min_p),
        .top_k = larger(json_integer_value(top_k), 0),
        .ignore_eos = json_is_true(ignore_eos)};
    const json_t *seed = take(parameters, "seed"),
                 *most = take(parameters, "max_completion_tokens");
    request->seeded = seed != NULL;
    request->seed = (uint64_t)json_integer_value(seed);
    request->max_tokens = json_integer_value(most ? most : take(parameters, "max_tokens"));
    request->choices = (int32_t)larger(json_integer_value(take(parameters, "n")), 1);
    request->keeps_special = json_is_false(take(parameters, "skip_special_tokens"));
    request->keeps_stop = json_is_true(take(parameters, "include_stop_str_in_output"));
    request->streamed = json_is_true(take(parameters, "stream"));
    parameters->shows_ids = json_is_true(take(parameters, "return_token_ids"));
    parameters->streams_usage =
        json_is_true(json_object_get(take(parameters, "stream_options"), "include_usage"));
}

static bool read_tools(struct parameters *parameters, struct error *error) {
    const json_t *tools = take(parameters, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *inner = json_object_get(tool, "function");
        if (!json_string_length(json_object_get(inner ? inner : tool, "name")))
            return error_set(error, "tool %zu is not a function with a name", i + 1);
    }
    parameters->request.variables = messages_variables(parameters->body, error);
    if (!parameters->request.variables)
        return false;

    const json_t *choice = take(parameters, "tool_choice");
    const char *word = json_is_string(choice) ? json_string_value(choice) : choice ? "" : "auto";
    const char *name =
        json_string_value(json_object_get(json_object_get(choice, "function"), "name"));
    parameters->request.without_calls = strcmp(word, "none") == 0;
    parameters->request.forced_call = strcmp(word, "required") == 0 ? "" : name;
    return parameters->request.without_calls || parameters->request.forced_call ||
           strcmp(word, "auto") == 0 ||
           error_set(error, "tool_choice must be \"auto\", \"none\", \"required\" or a function");
}

static bool read_chat(struct parameters *parameters, struct error *error) {
    struct exchange_request *request = &parameters->request;
    parameters->shows_logprobs = json_is_true(take(parameters, "logprobs"));
    request->finds_likeliest = json_integer_value(take(parameters, "top_logprobs")) > 0;
    if (request->finds_likeliest && !parameters->shows_logprobs)
        return error_set(error, "top_logprobs needs logprobs");
    request->continues = json_is_true(take(parameters, "continue_final_message"));
    const json_t *opens = take(parameters, "add_generation_prompt");
    if (opens && json_is_true(opens) == request->continues)
        return error_set(error, "add_generation_prompt must be false just when "
                                "continue_final_message is true");
    if (!json_array_size(take(parameters, "messages")))
        return error_set(error, "messages must be a list of at least one message");
    const json_t *messages = messages_read(take(parameters, "messages"), "messages", error);
    request->messages = messages;
    if (!messages)
        return false;
    if (request->continues &&
        !message_has_role(json_array_get(messages, json_array_size(messages) - 1), "assistant"))
        return error_set(error, "continue_final_message needs a last message of the assistant");
    return read_tools(parameters, error);
}

static bool is_prompt(const json_t *value) {
    for (size_t i = 0; i < json_array_size(value); i++) {
        const json_t *id = json_array_get(value, i);
        if (!json_is_integer(id) || json_integer_value(id) != (int32_t)json_integer_value(id))
            return false;
    }
    return json_is_string(value) || json_is_array(value);
}

static bool read_text(struct parameters *parameters, struct error *error) {
    struct exchange_request *request = &parameters->request;
    const json_t *logprobs = take(parameters, "logprobs");
    parameters->shows_logprobs = logprobs != NULL;
    parameters->echoes = json_is_true(take(parameters, "echo"));
    request->finds_likeliest = json_integer_value(logprobs) > 0;
    request->scores_prompt = parameters->echoes && logprobs;
    request->without_special = json_is_false(take(parameters, "add_special_tokens"));
    request->only_scores = take(parameters, "max_tokens") && !request->max_tokens;
    if (request->only_scores && !request->scores_prompt)
        return error_set(error, "max_tokens may be 0 only with echo and logprobs");

    json_t *given = take(parameters, "prompt");
    parameters->prompts = is_prompt(given) ? json_pack("[O]", given) : json_incref(given);
    size_t count = json_array_size(parameters->prompts);
    bool sound = count > 0;
    for (size_t i = 0; i < count; i++)
        sound &= is_prompt(json_array_get(parameters->prompts, i));
    if (!sound)
        return error_set(error, "prompt must be a text, a list of token ids, or a list of either");
    return count * request->choices <= API_MAX_CHOICES ||
           error_set(error, "the prompts times n may be at most %d", API_MAX_CHOICES);
}

bool parameters_read(struct parameters *parameters, enum api_route route, const struct buffer *body,
                     struct error *error) {
    json_error_t fault;
    parameters->route = route;
    parameters->body =
        json_loadb(body->bytes ? body->data : "", body->bytes, JSON_ALLOW_NUL, &fault);
    if (!parameters->body)
        return error_set(error, "the body is not valid JSON at byte %d: %s", fault.position,
                         fault.text);
    if (!json_is_object(parameters->body))
        return error_set(error, "the body must be a JSON object");
    if (!check_members(parameters, error))
        return false;
    read_sampling(parameters);
    if (!read_stop(parameters, error) ||
        !(route == ROUTE_CHAT ? read_chat(parameters, error) : read_text(parameters, error)))
        return false;
    parameters->culprit = "stream";
    if (parameters->request.streamed && (parameters->echoes || parameters->request.finds_likeliest))
        return error_set(error, "a stream has neither echo nor the likeliest tokens' log-probs");
    parameters->culprit = NULL;
    return true;
}

void parameters_free(struct parameters *parameters) {
    json_decref((json_t *)parameters->request.messages);
    json_decref(parameters->request.variables);
    json_decref(parameters->prompts);
    json_decref(parameters->body);
}
