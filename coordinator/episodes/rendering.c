// Renders a second time if the first has lost a call.
#include "coordinator/episodes/rendering.h"

#include "coordinator/data/messages.h"
#include "coordinator/text/jinja/template.h"
#include "coordinator/text/message.h"

static bool append_call(struct buffer *text, const json_t *call, struct error *error) {
    const json_t *function = json_object_get(call, "function");
    json_t *spelled = json_pack("{sO so?}", "name", json_object_get(function, "name"), "arguments",
                                structure_read(json_object_get(function, "arguments")));
    buffer_printf(text, "%s<tool_call>\n", text->bytes ? "\n" : "");
    bool ok = jinja_append_json(text, spelled, error);
    buffer_printf(text, "\n</tool_call>");
    json_decref(spelled);
    return ok;
}

static bool move_calls_into_text(json_t *message, struct error *error) {
    const json_t *calls = json_object_get(message, "tool_calls");
    if (!calls)
        return true;
    json_t *content = message_text(message);
    struct buffer text = {0};
    string_append(&text, content);
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(calls); i++)
        ok = append_call(&text, json_array_get(calls, i), error);
    json_object_set_new(message, "content", string_from_buffer(&text));
    json_object_del(message, "tool_calls");
    json_decref(content);
    return ok;
}

bool renderer_encode(struct renderer renderer, const struct chat_request *request,
                     struct chat_encoding *encoding, struct error *error) {
    if (!chat_encode(renderer.tokenizer, request, encoding, error))
        return false;
    if (!encoding->omitted[CHAT_CALL] ||
        !response_format_mentions(renderer.format, "<tool_call>") ||
        response_format_mentions(renderer.format, "<function="))
        return true;
    json_t *messages = json_deep_copy(request->messages);
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(messages); i++)
        ok = move_calls_into_text(json_array_get(messages, i), error);
    struct chat_request again = *request;
    again.messages = messages;
    ok = ok && chat_encode(renderer.tokenizer, &again, encoding, error);
    json_decref(messages);
    return ok;
}
