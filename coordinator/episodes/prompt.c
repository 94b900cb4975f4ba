// A request's ids: those of the turn that it extends, and then the tokens of what is new.
#include <string.h>

#include "coordinator/episodes/state.h"
#include "coordinator/episodes/suffix.h"
#include "coordinator/text/message.h"

enum { MAX_TOKEN_BYTES = 128 }; // a text of more than this for each position is not tokenized

static void start_from(struct running *running, const struct record *parent) {
    running->prompt.parent = parent;
    ARRAY_RESERVE(&running->exchange.prompt, parent->length);
    record_copy_ids(parent, running->exchange.prompt.items);
    running->exchange.prompt.count = parent->length;
}

static struct renderer renderer_of(const struct episodes *episodes) {
    return (struct renderer){episodes->options.tokenizer, episodes->format};
}

static void warn_of_omissions(struct episodes *episodes, const struct chat_encoding *encoding) {
    static const char *const parts[CHAT_PARTS] = {[CHAT_TEXT] = "the text of a message",
                                                  [CHAT_CALL] = "a tool call",
                                                  [CHAT_TOOLS] = "the tools"};
    for (enum chat_part part = 0; part < CHAT_PARTS; part++) {
        if (!parts[part] || !encoding->omitted[part] || episodes->has_omitted[part])
            continue;
        episodes->has_omitted[part] = true;
        journal_warning(episodes->options.journal,
                        "the chat template has left %s out of a request, so the model has not seen "
                        "it; set model.chat_template to one that writes it",
                        parts[part]);
    }
}

static bool from_messages(struct running *running, const json_t *messages, struct error *error) {
    const struct episodes_options *options = &running->episodes->options;
    struct prompt *prompt = &running->prompt;
    const struct record *parent =
        history_match_messages(running->episode, messages, prompt->variables);
    enum chat_ending ending = prompt->continues ? CHAT_CONTINUE : CHAT_PROMPT;
    struct chat_encoding encoding = {0};
    prompt->messages = json_copy((json_t *)messages);
    bool extends = false;
    if (parent) {
        size_t known = json_array_size(parent->messages);
        struct suffix_request request = {
            .reply = json_array_get(parent->messages, known - 1),
            .last_token = parent->tokens.items[parent->tokens.count - 1].actual.token,
            .end_tokens = options->end_tokens,
            .messages = messages,
            .first = known,
            .variables = prompt->variables,
            .ending = ending};
        extends = suffix_encode(renderer_of(running->episodes), &request, &encoding);
        for (size_t i = 0; extends && i < known; i++)
            json_array_set(prompt->messages, i, json_array_get(parent->messages, i));
    }
    if (extends)
        start_from(running, parent);
    struct chat_request whole = {messages, prompt->variables, .ending = ending};
    bool ok = extends || renderer_encode(renderer_of(running->episodes), &whole, &encoding, error);
    warn_of_omissions(running->episodes, &encoding);
    ARRAY_APPEND(&running->exchange.prompt, encoding.ids.items, encoding.ids.count);
    chat_encoding_free(&encoding);
    return ok;
}

static bool has_tool(const json_t *tools, const char *name) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *inner = json_object_get(tool, "function");
        const char *own = json_string_value(json_object_get(inner ? inner : tool, "name"));
        if (!*name || (own && strcmp(own, name) == 0))
            return true;
    }
    return false;
}

static bool force_call(struct running *running, const char *name, struct error *error) {
    struct chat_request chat = {.messages = running->prompt.messages,
                                .variables = running->prompt.variables};
    if (!has_tool(json_object_get(chat.variables, "tools"), name) || running->prompt.continues)
        return error_set(
            error,
            "tool_choice asks for a call, which needs a new turn and its tool among the tools");
    struct encoding opening = {0};
    bool ok = suffix_open_call(renderer_of(running->episodes), &chat, name, &opening);
    ARRAY_APPEND(&running->exchange.prompt, opening.ids.items, opening.ids.count);
    running->prompt.forced_tokens = opening.ids.count;
    encoding_free(&opening);
    return ok ||
           error_set(error, "tool_choice asks for a call, and the chat template does not show "
                            "how one starts");
}

static bool from_text(struct running *running, const struct exchange_request *request,
                      struct error *error) {
    const struct record *parent = history_match_text(running->episode, request->text);
    size_t known = parent ? parent->text_bytes : 0;
    running->prompt.text = json_incref((json_t *)request->text);
    if (parent)
        start_from(running, parent);
    struct encoding encoding = {0};
    bool ok = tokenizer_encode(
        running->episodes->options.tokenizer, json_string_value(request->text) + known,
        json_string_length(request->text) - known,
        parent || request->without_special ? ENCODE_PLAIN : ENCODE_ADD_SPECIAL, &encoding, error);
    ARRAY_APPEND(&running->exchange.prompt, encoding.ids.items, encoding.ids.count);
    encoding_free(&encoding);
    return ok;
}

// Templates may drop what the assistant has said, so that is not counted.
static size_t least_bytes(const struct exchange_request *request) {
    size_t bytes = json_string_length(request->text);
    for (size_t i = 0; i < json_array_size(request->messages); i++) {
        const json_t *message = json_array_get(request->messages, i);
        json_t *text = message_text(message);
        bytes += message_has_role(message, "assistant") ? 0 : json_string_length(text);
        json_decref(text);
    }
    return bytes;
}

static bool check_ids(const struct running *running, struct error *error) {
    const struct exchange *exchange = &running->exchange;
    int32_t vocabulary = running->episodes->options.vocabulary;
    for (size_t i = 0; i < exchange->prompt.count; i++)
        if (exchange->prompt.items[i] < 0 || exchange->prompt.items[i] >= vocabulary)
            return error_set(error, "the prompt has the token %d, and the model has only %d",
                             exchange->prompt.items[i], vocabulary);
    return exchange->prompt.count > 0 || error_set(error, "the prompt is empty");
}

bool prompt_build(struct running *running, const struct exchange_request *request,
                  enum refusal *refusal, struct error *error) {
    struct prompt *prompt = &running->prompt;
    struct exchange *exchange = &running->exchange;
    int32_t positions = running->episodes->options.max_positions;
    size_t bytes = least_bytes(request);
    if (bytes > (size_t)positions * MAX_TOKEN_BYTES) {
        *refusal = REFUSAL_TOO_LONG;
        return error_set(error,
                         "this model's maximum context length is %d tokens, and the prompt has "
                         "%zu bytes",
                         positions, bytes);
    }
    prompt->continues = request->continues;
    prompt->variables = json_object();
    json_object_update(prompt->variables, running->episode->options.variables);
    json_object_update(prompt->variables, request->variables);

    bool ok = true;
    if (request->messages)
        ok = from_messages(running, request->messages, error) &&
             (!request->forced_call || force_call(running, request->forced_call, error));
    else if (request->text)
        ok = from_text(running, request, error);
    else
        ARRAY_APPEND(&exchange->prompt, request->ids, request->id_count);
    if (ok && !prompt->parent)
        prompt->parent =
            history_match_ids(running->episode, exchange->prompt.items, exchange->prompt.count);
    return ok && check_ids(running, error);
}
