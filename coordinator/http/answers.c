// A whole answer is made as a stream's chunk is, from a cursor at the start.
#include "coordinator/http/answers.h"

#include <math.h>
#include <string.h>

#include "coordinator/text/jinja/template.h"
#include "coordinator/text/message.h"
#include "coordinator/text/utf8.h"

static json_t *text_since(const struct buffer *text, size_t *cursor) {
    json_t *rest =
        json_stringn_nocheck(text->bytes ? text->data + *cursor : "", text->bytes - *cursor);
    *cursor = text->bytes;
    return rest;
}

static json_t *text_of_ids(const struct tokenizer *tokenizer, const int32_t *ids, size_t count) {
    struct buffer text = {0};
    tokenizer_decode(tokenizer, ids, count, DECODE_KEEP_SPECIAL, &text);
    return string_from_buffer(&text);
}

// JSON has no infinity, and OpenAI writes this in its place.
static json_t *logprob_of(struct draw draw) {
    return isnan(draw.logprob) ? json_null() : json_real(fmax(draw.logprob, -9999));
}

static json_t *chat_logprob(const struct tokenizer *tokenizer, struct draw draw) {
    json_t *token = text_of_ids(tokenizer, &draw.token, 1);
    const char *text = json_string_value(token);
    json_t *bytes = strstr(text, UTF8_REPLACEMENT) ? json_null() : json_array();
    for (size_t i = 0; json_is_array(bytes) && i < json_string_length(token); i++)
        json_array_append_new(bytes, json_integer((uint8_t)text[i]));
    return json_pack("{so so so}", "token", token, "logprob", logprob_of(draw), "bytes", bytes);
}

static json_t *chat_logprobs(const struct choice_source *source, const struct choice *choice,
                             size_t first) {
    json_t *content = json_array();
    for (size_t i = first; i < choice->tokens.count; i++) {
        const struct position_score *score = &choice->tokens.items[i];
        json_t *entry = chat_logprob(source->tokenizer, score->actual), *top = json_array();
        if (source->parameters->request.finds_likeliest)
            json_array_append_new(top, chat_logprob(source->tokenizer, score->likeliest));
        json_object_set_new(entry, "top_logprobs", top);
        json_array_append_new(content, entry);
    }
    return json_pack("{so}", "content", content);
}

// The first token of a prompt is not `predicted`. Two tokens may read alike, and then the likelier
// keeps the name.
static void add_text_logprob(const struct choice_source *source, json_t *lists,
                             struct position_score score, bool predicted, size_t *characters) {
    json_t *token = text_of_ids(source->tokenizer, &score.actual.token, 1);
    json_t *top = predicted ? json_object() : json_null();
    const struct draw shown[] = {score.actual, score.likeliest};
    for (int i = 0; predicted && i <= source->parameters->request.finds_likeliest; i++) {
        json_t *name = text_of_ids(source->tokenizer, &shown[i].token, 1);
        json_object_setn_new(top, json_string_value(name), json_string_length(name),
                             logprob_of(shown[i]));
        json_decref(name);
    }
    json_array_append_new(json_object_get(lists, "top_logprobs"), top);
    json_array_append_new(json_object_get(lists, "token_logprobs"),
                          predicted ? logprob_of(score.actual) : json_null());
    json_array_append_new(json_object_get(lists, "text_offset"),
                          json_integer((json_int_t)*characters));
    *characters += utf8_length(json_string_value(token), json_string_length(token));
    json_array_append_new(json_object_get(lists, "tokens"), token);
}

static json_t *text_logprobs(const struct choice_source *source, const struct choice *choice,
                             struct choice_cursor *cursor) {
    const struct exchange *exchange = source->exchange;
    json_t *lists =
        json_pack("{s[] s[] s[] s[]}", "tokens", "token_logprobs", "top_logprobs", "text_offset");
    for (size_t i = 0; exchange->prompt_scores && i < exchange->prompt.count; i++)
        add_text_logprob(source, lists, exchange->prompt_scores[i], i > 0, &cursor->characters);
    for (size_t i = cursor->tokens; i < choice->tokens.count; i++)
        add_text_logprob(source, lists, choice->tokens.items[i], true, &cursor->characters);
    return lists;
}

static json_t *calls_of(const json_t *message, bool streamed) {
    json_t *calls = json_deep_copy(json_object_get(message, "tool_calls")), *call;
    size_t index;
    json_array_foreach(calls, index, call) {
        json_t *function = json_object_get(call, "function");
        json_t *arguments = json_object_get(function, "arguments");
        struct buffer text = {0};
        INVARIANT(jinja_append_json(&text, arguments, &(struct error){0})); // see response.h
        json_object_set_new(function, "arguments", string_from_buffer(&text));
        if (streamed)
            json_object_set_new(call, "index", json_integer((json_int_t)index));
    }
    return calls;
}

static json_t *chat_message(const struct choice *choice, struct choice_cursor *cursor,
                            bool streamed) {
    json_t *message = cursor->begun ? json_object() : json_pack("{ss}", "role", "assistant");
    json_t *calls = calls_of(choice->message, streamed);
    if (choice->texts->content.bytes > cursor->content_bytes || (!cursor->begun && !calls))
        json_object_set_new(message, "content",
                            text_since(&choice->texts->content, &cursor->content_bytes));
    else if (!streamed)
        json_object_set_new(message, "content", json_null());
    if (choice->texts->reasoning.bytes > cursor->reasoning_bytes)
        json_object_set_new(message, "reasoning_content",
                            text_since(&choice->texts->reasoning, &cursor->reasoning_bytes));
    if (calls)
        json_object_set_new(message, "tool_calls", calls);
    return message;
}

static json_t *completion_text(const struct choice_source *source, const struct choice *choice,
                               struct choice_cursor *cursor) {
    if (!source->parameters->echoes)
        return text_since(&choice->texts->content, &cursor->content_bytes);
    struct buffer text = {0};
    if (json_is_string(source->prompt))
        string_append(&text, source->prompt);
    else
        tokenizer_decode(source->tokenizer, source->exchange->prompt.items,
                         source->exchange->prompt.count, DECODE_KEEP_SPECIAL, &text);
    buffer_append(&text, choice->texts->content.data, choice->texts->content.bytes);
    return string_from_buffer(&text);
}

static const char *finish_reason(const struct choice *choice) {
    if (choice->finish != FINISH_STOP)
        return choice->finish == FINISH_LENGTH ? "length" : NULL;
    return json_object_get(choice->message, "tool_calls") ? "tool_calls" : "stop";
}

// What Baton and vLLM give beyond OpenAI's members.
static void add_extensions(const struct choice_source *source, const struct choice *choice,
                           const struct choice_cursor *cursor, json_t *item) {
    const struct exchange *exchange = source->exchange;
    if (source->parameters->shows_ids) {
        json_t *ids = json_array();
        for (size_t i = cursor->tokens; i < choice->tokens.count; i++)
            json_array_append_new(ids, json_integer(choice->tokens.items[i].actual.token));
        json_object_set_new(item, "token_ids", ids);
        if (source->prompt && !cursor->begun)
            json_object_set_new(item, "prompt_token_ids", answer_prompt_ids(exchange));
    }
    if (choice->malformed)
        json_object_set_new(item, "parse_error", json_string(choice->malformed));
    if (choice->finish && exchange->recorded) {
        json_object_set_new(item, "turns_left", json_integer(exchange->turns_left));
        json_object_set_new(item, "tokens_left",
                            json_integer(exchange->tokens_left - (int64_t)choice->tokens.count));
    }
}

json_t *answer_choice(const struct choice_source *source, struct choice_cursor *cursor) {
    const struct parameters *parameters = source->parameters;
    const struct choice *choice = &source->exchange->choices[source->choice];
    bool is_chat = parameters->route == ROUTE_CHAT, streamed = parameters->request.streamed;
    if (cursor->ended || (cursor->tokens == choice->tokens.count && !choice->finish))
        return NULL;
    json_t *logprobs = NULL;
    if (parameters->shows_logprobs)
        logprobs = is_chat ? chat_logprobs(source, choice, cursor->tokens)
                           : text_logprobs(source, choice, cursor);
    json_t *item = json_pack("{si so? ss?}", "index", source->index, "logprobs", logprobs,
                             "finish_reason", finish_reason(choice));
    if (is_chat)
        json_object_set_new(item, streamed ? "delta" : "message",
                            chat_message(choice, cursor, streamed));
    else
        json_object_set_new(item, "text", completion_text(source, choice, cursor));
    add_extensions(source, choice, cursor, item);
    cursor->tokens = choice->tokens.count;
    cursor->begun = true;
    cursor->ended = choice->finish != FINISH_NONE;
    return item;
}

json_t *answer_prompt_ids(const struct exchange *exchange) {
    json_t *ids = json_array();
    for (size_t i = 0; i < exchange->prompt.count; i++)
        json_array_append_new(ids, json_integer(exchange->prompt.items[i]));
    return ids;
}

json_t *answer_usage(struct exchange *const *exchanges, size_t count) {
    json_int_t prompt = 0, completion = 0, cached = 0;
    for (size_t i = 0; i < count; i++) {
        prompt += (json_int_t)exchanges[i]->prompt.count;
        cached += exchanges[i]->choices[0].cached_tokens;
        for (int32_t j = 0; j < exchanges[i]->choice_count; j++)
            completion += (json_int_t)exchanges[i]->choices[j].tokens.count;
    }
    return json_pack("{sI sI sI s{sI}}", "prompt_tokens", prompt, "completion_tokens", completion,
                     "total_tokens", prompt + completion, "prompt_tokens_details", "cached_tokens",
                     cached);
}

json_t *answer_error(int status, const char *code, const char *parameter,
                     const struct error *error) {
    char *given = text_format("%s%s%s", error->message, *error->hint ? "; " : "", error->hint);
    struct buffer message = {0};
    utf8_append_mended(&message, given, strlen(given)); // it may quote the client's bytes
    free(given);
    return json_pack("{s{so ss ss? ss?}}", "error", "message", string_from_buffer(&message), "type",
                     status < 500 ? "invalid_request_error" : "server_error", "param", parameter,
                     "code", code);
}
