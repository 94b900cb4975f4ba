// Finds where the sampled turn ends in the rendering of a stand-in conversation.
#include "coordinator/episodes/suffix.h"

#include <string.h>

#include "coordinator/text/message.h"
#include "coordinator/text/utf8.h"

// Some templates head a tool's result with the name or the id of its call, so those stay. So does
// the system's message, in which SmolLM3's looks for "/no_think".
static json_t *stand_in(const json_t *conversation, const json_t *reply) {
    json_t *system = json_array_get(conversation, 0);
    json_t *calls = json_deep_copy(json_object_get(reply, "tool_calls"));
    for (size_t i = 0; i < json_array_size(calls); i++)
        json_object_set_new(json_object_get(json_array_get(calls, i), "function"), "arguments",
                            json_object());
    return json_pack("[O* {ss ss} {ss ss so*}]",
                     message_is_of(system, FAMILY_SYSTEM) ? system : NULL, "role", "user",
                     "content", "Why?", "role", "assistant", "content", calls ? "" : "So",
                     "tool_calls", calls);
}

// The tools' schemas are most of the work, and no template writes them beside a tool's result. An
// empty list still chooses the template for tools.
static json_t *variables_for(const struct suffix_request *request) {
    json_t *variables = json_copy((json_t *)request->variables);
    for (size_t i = request->first; i < json_array_size(request->messages); i++)
        if (!message_is_of(json_array_get(request->messages, i), FAMILY_TOOL))
            return variables;
    if (json_array_size(json_object_get(variables, "tools")))
        json_object_set_new(variables, "tools", json_array());
    return variables;
}

// The model stops at the token that ends its turn, and does not write the new line after it.
static void trim_blank_tokens(const struct tokenizer *tokenizer, struct chat_encoding *encoding) {
    struct buffer text = {0};
    for (; encoding->ids.count; encoding->ids.count--) {
        text.bytes = 0;
        tokenizer_decode(tokenizer, &encoding->ids.items[encoding->ids.count - 1], 1,
                         DECODE_KEEP_SPECIAL, &text);
        if (utf8_skip_space(text.data, 0, text.bytes) < text.bytes)
            break;
    }
    buffer_free(&text);
}

// Where `before` ends within `whole`, or 0. If the template writes the turn differently once others
// follow it, that is after as many of its end token.
static size_t find_end(const struct chat_encoding *before, const struct chat_encoding *whole,
                       const struct end_tokens *end_tokens) {
    size_t count = before->ids.count, ends = 0;
    if (count <= whole->ids.count &&
        memcmp(before->ids.items, whole->ids.items, count * sizeof(int32_t)) == 0)
        return count;
    int32_t closing = before->ids.items[count - 1];
    if (!end_tokens_include(end_tokens, closing))
        return 0;
    for (size_t i = 0; i < count; i++)
        ends += before->ids.items[i] == closing;
    for (size_t i = 0; i < whole->ids.count; i++)
        if (whole->ids.items[i] == closing && --ends == 0)
            return i + 1;
    return 0;
}

// A turn that was cut short gets the end token that it lacks. And under GLM's template the model
// ends its turn by opening the next, so it has written the suffix's first token itself.
static size_t adjust_start(const struct suffix_request *request, const struct chat_encoding *whole,
                           size_t start) {
    const struct end_tokens *end_tokens = &request->end_tokens;
    bool template_closes = end_tokens_include(end_tokens, whole->ids.items[start - 1]);
    if (!end_tokens_include(end_tokens, request->last_token))
        return start - template_closes;
    return start + (!template_closes && start < whole->ids.count &&
                    end_tokens_include(end_tokens, whole->ids.items[start]));
}

bool suffix_encode(struct renderer renderer, const struct suffix_request *request,
                   struct chat_encoding *suffix) {
    json_t *messages = stand_in(request->messages, request->reply),
           *variables = variables_for(request);
    struct chat_request chat = {.messages = messages,
                                .variables = variables,
                                .context_messages = json_array_size(messages)};
    struct chat_encoding before = {0};
    struct error ignored; // a fault in the messages is met again when the whole is rendered
    bool ok = renderer_encode(renderer, &chat, &before, &ignored);
    trim_blank_tokens(renderer.tokenizer, &before);
    for (size_t i = request->first; i < json_array_size(request->messages); i++)
        json_array_append(messages, json_array_get(request->messages, i));
    chat = (struct chat_request){messages, variables, .ending = request->ending};
    ok = ok && before.ids.count && renderer_encode(renderer, &chat, suffix, &ignored);
    size_t start = ok ? find_end(&before, suffix, &request->end_tokens) : 0;
    ok = start > 0;
    if (ok) {
        start = adjust_start(request, suffix, start);
        suffix->ids.count -= start;
        memmove(suffix->ids.items, suffix->ids.items + start, suffix->ids.count * sizeof(int32_t));
    }
    chat_encoding_free(&before);
    json_decref(variables);
    json_decref(messages);
    return ok;
}

static void render(struct renderer renderer, const struct chat_request *request,
                   struct buffer *text) {
    struct chat_encoding encoding = {0};
    bool ok = renderer_encode(renderer, request, &encoding, &(struct error){0});
    tokenizer_decode(renderer.tokenizer, encoding.ids.items, ok ? encoding.ids.count : 0,
                     DECODE_KEEP_SPECIAL, text);
    chat_encoding_free(&encoding);
}

bool suffix_open_call(struct renderer renderer, const struct chat_request *chat, const char *name,
                      struct encoding *opening) {
    static const char mark[] = "stand_in_tool";
    json_t *reply = json_pack("{s[{ss ss s{ss}}]}", "tool_calls", "id", "standin00", "type",
                              "function", "function", "name", mark);
    json_t *messages = stand_in(chat->messages, reply);
    size_t count = json_array_size(messages);
    struct buffer whole = {0}, prompt = {0};
    render(renderer, &(struct chat_request){messages, chat->variables, .context_messages = count},
           &whole);
    json_array_remove(messages, count - 1);
    render(renderer, &(struct chat_request){messages, chat->variables, .ending = CHAT_PROMPT},
           &prompt);
    const char *end = prompt.bytes && strncmp(whole.data, prompt.data, prompt.bytes) == 0
                          ? strstr(whole.data + prompt.bytes, mark)
                          : NULL;
    if (end) {
        whole.bytes = end - whole.data;
        buffer_append(&whole, name, strlen(name));
    }
    bool ok = end && tokenizer_encode(renderer.tokenizer, whole.data + prompt.bytes,
                                      whole.bytes - prompt.bytes, ENCODE_PLAIN, opening,
                                      &(struct error){0});
    buffer_free(&whole);
    buffer_free(&prompt);
    json_decref(messages);
    json_decref(reply);
    return ok;
}
