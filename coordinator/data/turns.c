// Renders a row's conversation, says what its template leaves out, and splits it where need be.
#include "coordinator/data/turns.h"

#include "common/base/number.h"
#include "coordinator/data/notices.h"
#include "coordinator/data/parts.h"
#include "coordinator/text/chat.h"
#include "coordinator/text/message.h"
#include "coordinator/text/utf8.h"

// What a template may leave out. Without the first two, the row would say something else.
static const struct omission {
    const char *what;
    bool fatal;
} omissions[CHAT_PARTS] = {
    [CHAT_TEXT] = {"the text", true},
    [CHAT_CALL] = {"a tool call", true},
    [CHAT_TEXT_BESIDE_CALLS] = {"the text beside the tool calls", false},
    [CHAT_REASONING] = {"the reasoning", false},
    [CHAT_NAME] = {"the \"name\"", false},
    [CHAT_LOSS] = {"from its generation block, and so from the loss, a part", false},
    [CHAT_TOOLS] = {"the row's \"tools\"", false},
    [CHAT_DOCUMENTS] = {"the row's \"documents\"", false},
};

struct conversation {
    struct encoder *encoder;
    json_t *messages;
    struct chat_request request; // of the whole
    struct chat_encoding encoding;
    bool full; // a sample has gone past the limit, so later turns are lost
};

static bool check_omissions(struct conversation *conversation) {
    struct encoder *encoder = conversation->encoder;
    for (enum chat_part part = 0; part < CHAT_PARTS; part++) {
        int32_t number = conversation->encoding.omitted[part];
        if (!number)
            continue;
        if (!omissions[part].fatal || encoder->rules->lenient) {
            notices_add(&encoder->row->notices, "the chat template leaves out %s%s",
                        omissions[part].what, part < CHAT_TOOLS ? " of a message" : "");
            continue;
        }
        const json_t *role =
            json_object_get(json_array_get(conversation->messages, number - 1), "role");
        error_set(encoder->error,
                  "the chat template leaves out %s of message %d, whose role is \"%.40s\"",
                  omissions[part].what, number, json_string_value(role));
        return error_hint(encoder->error, "set model.chat_template to a template that takes such a "
                                          "message in that place, or change the row");
    }
    return true;
}

// Encodes the first `end` messages, of which those from `start` on may be trained.
static bool encode_part(struct conversation *conversation, size_t start, size_t end) {
    json_t *messages = json_array();
    for (size_t i = 0; i < end; i++)
        json_array_append(messages, json_array_get(conversation->messages, i));
    struct chat_request request = conversation->request;
    request.messages = messages;
    request.context_bytes = start == request.context_messages ? request.context_bytes : 0;
    request.context_messages = start;
    struct encoder *encoder = conversation->encoder;
    bool ok = chat_encode(encoder->tokenizer, &request, &conversation->encoding, encoder->error);
    json_decref(messages);
    encoder->row->elaborate |= conversation->encoding.respelled;
    return ok && check_omissions(conversation);
}

static void add_sample(struct conversation *conversation) {
    struct encoder *encoder = conversation->encoder;
    const struct chat_encoding *encoding = &conversation->encoding;
    struct sample *sample = example_add_sample(encoder->example);
    size_t done = 0, end = encoding->ids.count;
    for (size_t i = 0; i < encoding->turns.count; i++) {
        struct chat_turn turn = encoding->turns.items[i];
        encode_append(sample, encoding->ids.items, done, turn.start, false);
        encode_append(sample, encoding->ids.items, turn.start, turn.end, true);
        done = turn.end;
        // A reward is read at the end token, not at the new line that a template puts after it.
        if (encoder->rules->use == USE_REWARD &&
            (size_t)turn.message + 1 == json_array_size(conversation->messages))
            end = done;
    }
    encode_append(sample, encoding->ids.items, done, end, false);
    encoder->tokens += (int64_t)end;
    conversation->full = (int64_t)end > encoder->max_tokens || encoder->tokens > EXAMPLE_MAX_TOKENS;
}

static bool is_trained(const struct conversation *conversation, size_t index) {
    return message_is_trained(json_array_get(conversation->messages, index));
}

// A sample for each trained turn among messages [start, end).
static bool add_turns(struct conversation *conversation, size_t start, size_t end) {
    for (size_t index = start; index < end && !conversation->full; index++) {
        if (!is_trained(conversation, index))
            continue;
        if (!encode_part(conversation, index, index + 1))
            return false;
        add_sample(conversation);
    }
    return true;
}

// An exchange is all that the assistant and its tools say before the user speaks again. Most
// templates keep the reasoning of the last one, so it can be one sample.
static bool add_exchanges(struct conversation *conversation) {
    size_t count = json_array_size(conversation->messages);
    size_t start = conversation->request.context_messages, end = start;
    for (size_t index = start; index <= count && !conversation->full; index++) {
        if (index < count &&
            !message_has_role(json_array_get(conversation->messages, index), "user")) {
            end = is_trained(conversation, index) ? index + 1 : end;
            continue;
        }
        if (start == end)
            continue;
        if (!encode_part(conversation, start, end))
            return false;
        if (!conversation->encoding.partial)
            add_sample(conversation);
        else if (!add_turns(conversation, start, end))
            return false;
        start = end;
    }
    return true;
}

static bool has_assistant(const struct conversation *conversation, bool trained) {
    size_t count = json_array_size(conversation->messages);
    for (size_t index = conversation->request.context_messages; index < count; index++)
        if (trained ? is_trained(conversation, index)
                    : message_has_role(json_array_get(conversation->messages, index), "assistant"))
            return true;
    return false;
}

static bool add_samples(struct conversation *conversation) {
    struct encoder *encoder = conversation->encoder;
    const struct chat_encoding *whole = &conversation->encoding;
    bool sft = encoder->rules->use == USE_SFT;
    if (!encode_part(conversation, conversation->request.context_messages,
                     json_array_size(conversation->messages)))
        return false;
    // A row that is only to be dropped is not worth splitting.
    if (sft && whole->partial &&
        (encoder->truncates || (int64_t)whole->ids.count <= encoder->max_tokens))
        return add_exchanges(conversation);
    if (whole->partial && !sft)
        notices_add(&encoder->row->notices,
                    "the chat template leaves out part of a turn that others follow, such as its "
                    "reasoning; only sft trains each turn in a context of its own");
    bool all_context =
        sft && has_assistant(conversation, false) && !has_assistant(conversation, true);
    if (conversation->request.ending == CHAT_COMPLETE && whole->turns.count == 0 && !all_context)
        return error_set(encoder->error,
                         "the conversation has no turn of the assistant to learn or score");
    add_sample(conversation);
    return true;
}

// Makes one turn of the prompt's last, unfinished one and of the completion's first.
static void join_turn(struct conversation *conversation) {
    size_t index = --conversation->request.context_messages;
    json_t *begun = json_array_get(conversation->messages, index);
    json_t *turn = json_copy(json_array_get(conversation->messages, index + 1));
    json_t *start = message_text(begun), *rest = message_text(turn);
    struct buffer text = {0};
    string_append(&text, start);
    conversation->request.context_bytes = text.bytes;
    string_append(&text, rest);
    json_object_set_new(turn, "content", string_from_buffer(&text));
    if (!message_reasoning(turn))
        json_object_set(turn, "reasoning_content", message_reasoning(begun));
    json_array_set_new(conversation->messages, index, turn);
    json_array_remove(conversation->messages, index + 1);
    json_decref(start);
    json_decref(rest);
}

// Whether the prompt's last message starts with a special token, as a template's own output does.
static bool is_rendered(const struct encoder *encoder) {
    enum { TOKEN_BYTES = 64 };
    const json_t *prompt = encoder->row->prompt;
    const json_t *message = json_array_get(prompt, json_array_size(prompt) - 1);
    const json_t *content = json_object_get(message, "content");
    const char *text = json_string_value(content);
    if (!message_has_role(message, "user") || !text || (*text != '<' && *text != '['))
        return false;
    size_t bytes = utf8_valid_bytes(text, smaller(json_string_length(content), TOKEN_BYTES));
    struct encoding start = {0};
    struct error ignored;
    bool special =
        tokenizer_encode(encoder->tokenizer, text, bytes, ENCODE_PLAIN, &start, &ignored) &&
        start.ids.count && tokenizer_is_special(encoder->tokenizer, start.ids.items[0]);
    encoding_free(&start);
    return special;
}

bool turns_encode(struct encoder *encoder, const json_t *completion) {
    const struct row *row = encoder->row;
    enum chat_ending open = row->unfinished ? CHAT_CONTINUE : CHAT_PROMPT;
    struct conversation conversation = {
        .encoder = encoder,
        .messages = json_copy(row->prompt),
        // A reward model reads what its template gives it, in training as in use.
        .request = {.variables = row->variables,
                    .ending = completion ? CHAT_COMPLETE : open,
                    .context_messages = json_array_size(row->prompt),
                    .restores_reasoning = encoder->rules->use != USE_REWARD},
    };
    json_array_extend(conversation.messages, (json_t *)completion);
    if (row->unfinished && message_has_role(json_array_get(completion, 0), "assistant"))
        join_turn(&conversation);
    if (is_rendered(encoder))
        notices_add(&encoder->row->notices,
                    "the prompt starts with a special token; if a chat "
                    "template has rendered it already, set data.chat to false");
    bool ok = add_samples(&conversation);
    chat_encoding_free(&conversation.encoding);
    json_decref(conversation.messages);
    return ok;
}
