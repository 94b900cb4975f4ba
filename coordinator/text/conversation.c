// Takes a conversation to tokens: spells it for its template, renders it, and marks the turns.
#include "common/base/number.h"
#include "common/base/text.h"
#include "coordinator/text/omissions.h"
#include "coordinator/text/thought.h"
#include "coordinator/text/utf8.h"

// Noncharacters, which Unicode keeps for a program's own use.
#define CUT_HERE "\xef\xb7\x91\xef\xb7\xae"

// The rendering, as tokens.
struct tokens {
    const struct tokenizer *tokenizer;
    const struct buffer *text;
    struct encoding encoding;
};

static size_t token_start(const struct tokens *tokens, int32_t token) {
    const struct encoding *encoding = &tokens->encoding;
    return (size_t)token < encoding->ids.count ? (size_t)encoding->offsets.items[token]
                                               : tokens->text->bytes;
}

// How many tokens start before the byte.
static int32_t tokens_before(const struct tokens *tokens, size_t byte) {
    int32_t low = 0, high = (int32_t)tokens->encoding.ids.count;
    while (low < high) {
        int32_t middle = low + (high - low) / 2;
        if (token_start(tokens, middle) < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_special(const struct tokens *tokens, int32_t token) {
    const struct encoding *encoding = &tokens->encoding;
    return (size_t)token < encoding->ids.count &&
           tokenizer_is_special(tokens->tokenizer, encoding->ids.items[token]);
}

// The tokens that overlap the body, and those of the closing, less any white space that it ends
// with.
static struct chat_turn cover(const struct tokens *tokens, const struct turn *turn) {
    int32_t start = tokens_before(tokens, turn->start), end = tokens_before(tokens, turn->body_end);
    start -= start > 0 && token_start(tokens, start) > turn->start;
    int32_t count = (int32_t)tokens->encoding.ids.count;
    for (int32_t token = end; token < count && token_start(tokens, token + 1) <= turn->end;
         token++) {
        size_t at = token_start(tokens, token);
        if (at + strspn(tokens->text->data + at, " \t\r\n") < token_start(tokens, token + 1))
            end = token + 1;
    }
    // Some templates end a turn with another token when it is not the last.
    bool closed = turn->declared || (end > start && is_special(tokens, end - 1));
    return (struct chat_turn){(int32_t)turn->message, start,
                              end + (!closed && is_special(tokens, end))};
}

static bool tokenize(const struct rendered *rendered, const struct turns *turns,
                     struct chat_encoding *encoding, struct error *error) {
    struct tokens tokens = {.tokenizer = rendered->tokenizer, .text = &rendered->output.text};
    bool ok =
        tokenizer_encode(tokens.tokenizer, tokens.text->data, tokens.text->bytes,
                         turns->count ? ENCODE_OFFSETS : ENCODE_PLAIN, &tokens.encoding, error);
    for (size_t index = 0; ok && index < tokens.encoding.ids.count; index++)
        ARRAY_PUSH(&encoding->ids, tokens.encoding.ids.items[index]);
    int32_t done = 1; // the first token is predicted from nothing
    for (size_t index = 0; ok && index < turns->count; index++) {
        struct chat_turn turn = cover(&tokens, &turns->items[index]);
        turn.start = (int32_t)larger(turn.start, done);
        if (turn.start < turn.end) {
            ARRAY_PUSH(&encoding->turns, turn);
            done = turn.end;
        }
    }
    encoding_free(&tokens.encoding);
    return ok;
}

// Ends the text where the last message's content does, as transformers' continue_final_message.
static bool leave_open(struct rendered *rendered, struct error *error) {
    size_t last = json_array_size(rendered->messages) - 1;
    json_t *messages = json_copy(rendered->messages);
    json_t *message = json_deep_copy(json_array_get(messages, last));
    json_array_set_new(messages, last, message);
    json_t *parts = json_object_get(message, "content");
    json_t *holder =
        json_is_array(parts) ? json_array_get(parts, json_array_size(parts) - 1) : message;
    const char *key = holder == message ? "content" : "text";
    struct buffer content = {0}, *text = &rendered->output.text;
    string_append(&content, json_object_get(holder, key));
    buffer_printf(&content, CUT_HERE " "); // the space shows whether the template trims
    json_object_set_new(holder, key, string_from_buffer(&content));
    bool ok = chat_template_render(rendered->tokenizer, messages, rendered->variables,
                                   CHAT_COMPLETE, &rendered->output, error);
    json_decref(messages);
    if (!ok)
        return false;
    const char *cut = NULL, *end = text->data + text->bytes;
    for (const char *at = text->data; (at = memmem(at, end - at, CUT_HERE, strlen(CUT_HERE))); at++)
        cut = at;
    if (!cut)
        return error_set(error, "%s: the template leaves out the turn that is to be continued",
                         rendered->template->file->origin);
    text->bytes = cut - text->data;
    if (cut[strlen(CUT_HERE)] != ' ')
        text->bytes = utf8_trim_space(text->data, 0, text->bytes);
    return true;
}

static json_t *spell(const struct dialect *dialect, const json_t *messages) {
    json_t *spelled = json_array();
    for (size_t index = 0; index < json_array_size(messages); index++)
        json_array_append_new(spelled, dialect_spell(dialect, json_array_get(messages, index)));
    return spelled;
}

bool chat_encode(const struct tokenizer *tokenizer, const struct chat_request *request,
                 struct chat_encoding *encoding, struct error *error) {
    encoding->ids.count = encoding->turns.count = 0;
    *encoding = (struct chat_encoding){.ids = encoding->ids, .turns = encoding->turns};
    const struct chat_template *template = chat_choose(tokenizer, request->variables, error);
    if (!template)
        return false;
    json_t *variables = dialect_spell_variables(&template->dialect, request->variables);
    struct rendered rendered = {.tokenizer = tokenizer,
                                .template = template,
                                .messages = spell(&template->dialect, request->messages),
                                .variables = variables};
    struct turns turns = {0};
    bool complete = request->ending == CHAT_COMPLETE;
    bool ok = rendered_make(&rendered, request->ending, error) &&
              (!complete || turns_find(&rendered, request, &turns, error));
    if (ok && complete && request->restores_reasoning)
        ok = thought_restore(&rendered, request, &turns, error);
    if (ok) {
        omissions_find(&rendered, request, encoding);
        encoding->omitted[CHAT_LOSS] = turns.undeclared;
        encoding->partial |= turns.interrupted;
        encoding->respelled = !json_equal(rendered.messages, request->messages) ||
                              template != chat_choose(tokenizer, NULL, &(struct error){0}) ||
                              strstr(template->file->source, "strftime_now");
    }
    ok = ok && (request->ending != CHAT_CONTINUE || leave_open(&rendered, error)) &&
         tokenize(&rendered, &turns, encoding, error);
    ARRAY_FREE(&turns);
    rendered_free(&rendered);
    json_decref(variables);
    return ok;
}

void chat_encoding_free(struct chat_encoding *encoding) {
    ARRAY_FREE(&encoding->ids);
    ARRAY_FREE(&encoding->turns);
}

static bool is_added(const struct tokenizer *tokenizer, int32_t token) {
    const json_t *added = json_object_get(tokenizer->files.description, "added_tokens");
    for (size_t index = 0; index < json_array_size(added); index++)
        if (json_integer_value(json_object_get(json_array_get(added, index), "id")) == token)
            return true;
    return false;
}

static bool is_blank(const struct tokenizer *tokenizer, int32_t token) {
    struct buffer text = {0};
    tokenizer_decode(tokenizer, &token, 1, DECODE_KEEP_SPECIAL, &text);
    bool blank = utf8_skip_space(text.data, 0, text.bytes) == text.bytes;
    buffer_free(&text);
    return blank;
}

// The added token that ends the first turn, or TOKEN_NONE. A generation block may go on past it, to
// the end of the line, or stop short of it.
static int32_t last_token(const struct tokenizer *tokenizer, const struct chat_encoding *encoding) {
    if (encoding->turns.count == 0)
        return TOKEN_NONE;
    const int32_t *ids = encoding->ids.items;
    struct chat_turn turn = encoding->turns.items[0];
    while (turn.end - 1 > turn.start && is_blank(tokenizer, ids[turn.end - 1]))
        turn.end--;
    if (is_added(tokenizer, ids[turn.end - 1]))
        return ids[turn.end - 1];
    bool closed =
        (size_t)turn.end < encoding->ids.count && tokenizer_is_special(tokenizer, ids[turn.end]);
    return closed ? ids[turn.end] : TOKEN_NONE;
}

int32_t chat_end_of_turn(const struct tokenizer *tokenizer) {
    json_t *question = json_pack("{ss ss}", "role", "user", "content", "Why?");
    json_t *messages = json_pack("[o{ss ss}]", question, "role", "assistant", "content", "So");
    struct chat_request request = {.messages = messages};
    struct chat_encoding last = {0}, followed = {0};
    struct error ignored;
    chat_encode(tokenizer, &request, &last, &ignored);
    json_array_append(messages, question);
    chat_encode(tokenizer, &request, &followed, &ignored);

    // A last turn may go on to end the whole text, as in Phi-3; or end with a token of its own, as
    // in gpt-oss; or with none, as in GLM, where the model stops by opening the user's turn.
    int32_t token = last_token(tokenizer, &last), earlier = last_token(tokenizer, &followed);
    bool ends_both = token == TOKEN_NONE;
    for (size_t turn = 0; turn < last.turns.count; turn++)
        for (int32_t at = last.turns.items[turn].start; at < last.turns.items[turn].end; at++)
            ends_both = ends_both || last.ids.items[at] == earlier;
    chat_encoding_free(&last);
    chat_encoding_free(&followed);
    json_decref(messages);
    return ends_both ? earlier : token;
}
