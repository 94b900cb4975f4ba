// Encodes a conversation, and finds the assistant's turns among its tokens.
//
// A template that has one generation block for each turn says where they are. Any other is probed.
// Rendering ever longer starts of the conversation would not do, since templates such as Qwen3's
// write a turn differently once others follow it. So the whole conversation is rendered again with
// one turn replaced by a mark, and that turn's body is where the two texts differ. The body is then
// widened, back to the end of the header that a generation prompt has, and on over the text that
// closes a turn.
#include <string.h>

#include "common/base/number.h"
#include "common/base/text.h"
#include "coordinator/text/parts.h"
#include "coordinator/text/utf8.h"

// Noncharacters, which Unicode keeps for a program's own use.
#define MARK "\xef\xb7\x90\xef\xb7\xaf"

struct finder {
    const struct tokenizer *tokenizer;
    const json_t *messages, *variables;
    struct jinja_output whole;
    struct encoding encoding; // of `whole`
    struct buffer header;     // what a generation prompt adds
    struct buffer closing;    // what follows the content of a last turn
    struct jinja_output probe;
    size_t done; // where the body of the previous turn ends
    struct error *error;
};

static bool is_assistant(const json_t *messages, size_t index) {
    const json_t *role = json_object_get(json_array_get(messages, index), "role");
    return strcmp(json_string_value(role), "assistant") == 0;
}

static size_t common_start(const char *a, size_t a_bytes, const char *b, size_t b_bytes) {
    size_t bytes = 0;
    while (bytes < a_bytes && bytes < b_bytes && a[bytes] == b[bytes])
        bytes++;
    return bytes;
}

// Renders the first `count` messages into `probe`, with the mark in place of message `marked`.
static bool render_probe(struct finder *finder, size_t count, size_t marked,
                         enum chat_ending ending) {
    json_t *messages = json_array();
    for (size_t index = 0; index < count; index++) {
        json_t *message = json_array_get(finder->messages, index);
        if (index != marked)
            json_incref(message);
        else if (json_is_array(json_object_get(message, "content")))
            message = json_pack("{ss s[{ss ss}]}", "role", "assistant", "content", "type", "text",
                                "text", MARK);
        else
            message = json_pack("{ss ss}", "role", "assistant", "content", MARK);
        json_array_append_new(messages, message);
    }
    bool ok = chat_template_render(finder->tokenizer, messages, finder->variables, ending,
                                   &finder->probe, finder->error);
    json_decref(messages);
    return ok;
}

// Where the probe's last mark after `from` ends, or 0.
static size_t after_mark(const struct buffer *probe, size_t from) {
    size_t end = 0;
    for (const char *mark;
         (mark = memmem(probe->data + from, probe->bytes - from, MARK, strlen(MARK)));)
        end = from = mark - probe->data + strlen(MARK);
    return end;
}

// Learns the header and the closing from the assistant's turn `turn`.
static bool learn_frame(struct finder *finder, size_t turn) {
    const struct buffer *probe = &finder->probe.text;
    if (!render_probe(finder, turn + 1, turn, CHAT_COMPLETE))
        return false;
    size_t start = after_mark(probe, 0), bytes = start ? probe->bytes - start : 0;
    const json_t *end_token = json_object_get(finder->tokenizer->files.roles, "eos_token");
    const char *end = end_token ? strstr(probe->data + start, json_string_value(end_token)) : NULL;
    if (start && end)
        bytes = end + json_string_length(end_token) - (probe->data + start);
    finder->closing.bytes = 0;
    buffer_append(&finder->closing, probe->data + start, bytes);
    if (turn == 0)
        return true;

    if (!render_probe(finder, turn, turn, CHAT_COMPLETE))
        return false;
    struct buffer without = finder->probe.text;
    finder->probe.text = (struct buffer){0};
    bool ok = render_probe(finder, turn, turn, CHAT_PROMPT);
    start = common_start(without.data, without.bytes, probe->data, probe->bytes);
    buffer_append(&finder->header, probe->data + start, probe->bytes - start);
    buffer_free(&without);
    return ok;
}

// The end of the best match for the header between the previous closing and `body`. It may match
// only in part: a generation prompt can open a thought that finished turns leave out.
static size_t find_start(const struct finder *finder, size_t body) {
    const char *text = finder->whole.text.data;
    const struct buffer *header = &finder->header, *closing = &finder->closing;
    size_t closing_bytes = utf8_trim_space(closing->data, 0, closing->bytes);
    size_t start = body, best = 0;
    for (size_t at = body; at-- > finder->done && best < header->bytes;) {
        size_t bytes = common_start(text + at, body - at, header->data, header->bytes);
        if (bytes > best) {
            best = bytes;
            start = at + bytes;
        }
        if (closing_bytes &&
            common_start(text + at, body - at, closing->data, closing_bytes) == closing_bytes)
            break;
    }
    return start;
}

static size_t token_start(const struct finder *finder, int32_t token) {
    const struct encoding *encoding = &finder->encoding;
    return (size_t)token < encoding->ids.count ? (size_t)encoding->offsets.items[token]
                                               : finder->whole.text.bytes;
}

// How many tokens start before the byte.
static int32_t tokens_before(const struct finder *finder, size_t byte) {
    int32_t low = 0, high = (int32_t)finder->encoding.ids.count;
    while (low < high) {
        int32_t middle = low + (high - low) / 2;
        if (token_start(finder, middle) < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

// The tokens that overlap the bytes.
static struct chat_turn cover(const struct finder *finder, size_t message,
                              struct byte_range range) {
    int32_t start = tokens_before(finder, range.start);
    start -= start > 0 && token_start(finder, start) > range.start;
    return (struct chat_turn){(int32_t)message, start, tokens_before(finder, range.end)};
}

static bool is_special(const struct finder *finder, int32_t token) {
    const struct encoding *encoding = &finder->encoding;
    return (size_t)token < encoding->ids.count &&
           finder->tokenizer->vocabulary.tokens.items[encoding->ids.items[token]].special;
}

// Takes in the tokens of the closing, less any white space that it ends with.
static void close_turn(const struct finder *finder, size_t body_end, struct chat_turn *turn) {
    const struct buffer *text = &finder->whole.text;
    size_t limit = body_end + common_start(text->data + body_end, text->bytes - body_end,
                                           finder->closing.data, finder->closing.bytes);
    int32_t count = (int32_t)finder->encoding.ids.count;
    for (int32_t token = turn->end; token < count && token_start(finder, token + 1) <= limit;
         token++) {
        size_t start = token_start(finder, token);
        if (start + strspn(text->data + start, " \t\r\n") < token_start(finder, token + 1))
            turn->end = token + 1;
    }
    // Some templates end a turn with another token when it is not the last.
    bool closed = turn->end > turn->start && is_special(finder, turn->end - 1);
    turn->end += !closed && is_special(finder, turn->end);
}

static bool probe_turn(struct finder *finder, size_t message, struct chat_turn *turn) {
    if ((!finder->header.data && !learn_frame(finder, message)) ||
        !render_probe(finder, json_array_size(finder->messages), message, CHAT_COMPLETE))
        return false;
    const struct buffer *text = &finder->whole.text, *probe = &finder->probe.text;
    struct byte_range body = {common_start(text->data, text->bytes, probe->data, probe->bytes),
                              text->bytes};
    if (body.start == text->bytes && body.start == probe->bytes)
        return true; // the template leaves this turn out
    // The content may start as the mark does.
    while (body.start > 0 && text_continues(probe->data[body.start]))
        body.start--;
    size_t mark_end = after_mark(probe, body.start);
    if (!mark_end || body.start < finder->done)
        return error_set(
            finder->error, "%s: the template does not write the turns one after another",
            chat_choose(finder->tokenizer, finder->variables, finder->error)->file->origin);
    for (size_t at = probe->bytes;
         at > mark_end && body.end > body.start && probe->data[at - 1] == text->data[body.end - 1];
         at--)
        body.end--;
    body.start = find_start(finder, body.start);
    *turn = cover(finder, message, body);
    close_turn(finder, body.end, turn);
    finder->done = body.end;
    return true;
}

static bool find_turns(struct finder *finder, struct chat_encoding *encoding) {
    size_t count = json_array_size(finder->messages), turns = 0, block = 0;
    for (size_t message = 0; message < count; message++)
        turns += is_assistant(finder->messages, message);
    int32_t done = 1; // the first token is predicted from nothing
    for (size_t message = 0; message < count; message++) {
        if (!is_assistant(finder->messages, message))
            continue;
        struct chat_turn turn = {0};
        if (finder->whole.generations.count == turns) {
            turn = cover(finder, message, finder->whole.generations.items[block++]);
        } else if (!probe_turn(finder, message, &turn)) {
            error_context(finder->error, "cannot tell which tokens message %zu has", message + 1);
            return error_hint(finder->error,
                              "in model.chat_template, put what the assistant says "
                              "between {%% generation %%} and {%% endgeneration %%}");
        }
        turn.start = (int32_t)larger(turn.start, done);
        if (turn.start < turn.end) {
            ARRAY_PUSH(&encoding->turns, turn);
            done = turn.end;
        }
    }
    return true;
}

bool chat_encode(const struct tokenizer *tokenizer, const json_t *messages, const json_t *variables,
                 enum chat_ending ending, struct chat_encoding *encoding, struct error *error) {
    encoding->ids.count = encoding->turns.count = 0;
    struct finder finder = {
        .tokenizer = tokenizer, .messages = messages, .variables = variables, .error = error};
    const struct buffer *text = &finder.whole.text;
    bool ok = chat_template_render(tokenizer, messages, variables, ending, &finder.whole, error) &&
              tokenizer_encode(tokenizer, text->data, text->bytes,
                               ending == CHAT_PROMPT ? ENCODE_PLAIN : ENCODE_OFFSETS,
                               &finder.encoding, error) &&
              (ending == CHAT_PROMPT || find_turns(&finder, encoding));
    for (size_t index = 0; ok && index < finder.encoding.ids.count; index++)
        ARRAY_PUSH(&encoding->ids, finder.encoding.ids.items[index]);
    jinja_output_free(&finder.whole);
    jinja_output_free(&finder.probe);
    encoding_free(&finder.encoding);
    buffer_free(&finder.header);
    buffer_free(&finder.closing);
    return ok;
}

void chat_encoding_free(struct chat_encoding *encoding) {
    ARRAY_FREE(&encoding->ids);
    ARRAY_FREE(&encoding->turns);
}
