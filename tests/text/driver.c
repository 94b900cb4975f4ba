// Lets a script compare Baton's tokenizer and chat templates with other implementations.
//
// Each line of standard input is a JSON request, and gets a line of JSON in reply:
//   {"open": FOLDER, "eos_token", "chat_template", "chat_template_kwargs"} -> {"size",
//   "end_of_turn"}
//   {"text": TEXT}                         -> {"ids", "text"}, encoded and decoded again
//   {"messages": [...], "prompt": BOOLEAN, "variables"}
//                                          -> {"text", "ids", "turns": [[message, start, end]]}
//   {"save": FOLDER}                       -> {}
// A reply has "error" too when something failed.
#include <stdio.h>

#include "coordinator/text/chat.h"
#include "tests/text/render.h"

static const char *get_string(const json_t *request, const char *key) {
    return json_string_value(json_object_get(request, key));
}

static void put_ids(json_t *reply, const int32_t *ids, size_t count) {
    json_t *list = json_array();
    for (size_t index = 0; index < count; index++)
        json_array_append_new(list, json_integer(ids[index]));
    json_object_set_new(reply, "ids", list);
}

static bool answer_text(const struct tokenizer *tokenizer, const json_t *text, json_t *reply,
                        struct error *error) {
    struct encoding encoding = {0};
    struct buffer decoded = {0};
    bool ok = tokenizer_encode(tokenizer, json_string_value(text), json_string_length(text),
                               ENCODE_ADD_SPECIAL, &encoding, error);
    tokenizer_decode(tokenizer, encoding.ids.items, encoding.ids.count, DECODE_KEEP_SPECIAL,
                     &decoded);
    put_ids(reply, encoding.ids.items, encoding.ids.count);
    json_object_set_new(reply, "text", json_stringn(decoded.data, decoded.bytes));
    buffer_free(&decoded);
    encoding_free(&encoding);
    return ok;
}

static bool answer_chat(const struct tokenizer *tokenizer, const json_t *request, json_t *reply,
                        struct error *error) {
    const json_t *messages = json_object_get(request, "messages");
    enum chat_ending ending =
        json_is_true(json_object_get(request, "prompt")) ? CHAT_PROMPT : CHAT_COMPLETE;
    struct buffer text = {0};
    struct chat_encoding encoding = {0};
    struct chat_request chat = {
        .messages = messages, .variables = json_object_get(request, "variables"), .ending = ending};
    bool ok = chat_render(tokenizer, messages, ending, &text, error) &&
              chat_encode(tokenizer, &chat, &encoding, error);
    json_object_set_new(reply, "text", json_stringn(text.data, text.bytes));
    put_ids(reply, encoding.ids.items, encoding.ids.count);
    json_t *turns = json_array();
    for (size_t index = 0; index < encoding.turns.count; index++) {
        const struct chat_turn *turn = &encoding.turns.items[index];
        json_array_append_new(turns, json_pack("[iii]", turn->message, turn->start, turn->end));
    }
    json_object_set_new(reply, "turns", turns);
    chat_encoding_free(&encoding);
    buffer_free(&text);
    return ok;
}

static bool answer(struct tokenizer **tokenizer, const json_t *request, json_t *reply,
                   struct error *error) {
    if (get_string(request, "open")) {
        struct tokenizer_overrides overrides = {get_string(request, "eos_token"),
                                                get_string(request, "chat_template"),
                                                json_object_get(request, "chat_template_kwargs")};
        tokenizer_close(*tokenizer);
        *tokenizer = tokenizer_open(get_string(request, "open"), &overrides, error);
        if (*tokenizer) {
            json_object_set_new(reply, "size", json_integer(tokenizer_size(*tokenizer)));
            json_object_set_new(reply, "end_of_turn", json_integer(chat_end_of_turn(*tokenizer)));
        }
        return *tokenizer;
    }
    if (!*tokenizer)
        return error_set(error, "no tokenizer is open");
    if (get_string(request, "save"))
        return tokenizer_save(*tokenizer, get_string(request, "save"), error);
    if (get_string(request, "text"))
        return answer_text(*tokenizer, json_object_get(request, "text"), reply, error);
    return answer_chat(*tokenizer, request, reply, error);
}

int main(void) {
    struct tokenizer *tokenizer = NULL;
    for (json_t *request;
         (request = json_loadf(stdin, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, NULL));) {
        json_t *reply = json_object();
        struct error error;
        if (!answer(&tokenizer, request, reply, &error))
            json_object_set_new(reply, "error", json_string(error.message));
        json_dumpf(reply, stdout, JSON_COMPACT);
        putchar('\n');
        json_decref(reply);
        json_decref(request);
    }
    tokenizer_close(tokenizer);
    return 0;
}
