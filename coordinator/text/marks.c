// Puts marks into messages, and reads them back from a rendering.
#include "coordinator/text/marks.h"

#include <ctype.h>
#include <stdio.h>

#include "common/base/number.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "coordinator/text/utf8.h"

// A mark is a prefix and the mark's number, all in digits, which pass unchanged through tojson and
// changes of case, and may stand in a name.
enum { NUMBER_DIGITS = 8, MAX_TAG_BYTES = 40, MAX_NEEDLE_BYTES = 32, NEAR_BYTES = 256 };

struct marker {
    struct marks *marks;
    const struct dialect *dialect;
    char prefix[32];
    size_t message;
};

size_t common_start(const char *a, size_t a_bytes, const char *b, size_t b_bytes) {
    size_t bytes = 0;
    while (bytes < a_bytes && bytes < b_bytes && a[bytes] == b[bytes])
        bytes++;
    return bytes;
}

// Its one 9 is its first digit, so no digits beside a mark can make the prefix start elsewhere.
static void choose_prefix(struct marker *marker, const struct buffer *text) {
    uint64_t bits = 0;
    do {
        bits = random_bits(bits, 1);
        snprintf(marker->prefix, sizeof marker->prefix, "9%012llo",
                 (unsigned long long)(bits >> 28));
    } while (memmem(text->data, text->bytes, marker->prefix, strlen(marker->prefix)));
}

// The length of the <tag>, [TAG] or /switch at `at`, or 0.
static size_t tag_bytes(const char *text, size_t at, size_t end) {
    size_t bytes = 1;
    if (text[at] == '/') {
        while (at + bytes < end &&
               (isalpha((unsigned char)text[at + bytes]) || text[at + bytes] == '_'))
            bytes++;
        return bytes;
    }
    int closer = text[at] == '<' ? '>' : text[at] == '[' ? ']' : 0;
    const char *last = closer ? memchr(text + at, closer, smaller(end - at, MAX_TAG_BYTES)) : NULL;
    return last ? last + 1 - (text + at) : 0;
}

// Templates test what a text starts with, and cut out what stands between tags. So a mark goes
// after the tags that open its piece, where it changes nothing and shares the fate of the words.
static size_t place_for_mark(const char *text, size_t start, size_t end) {
    size_t at = start;
    for (size_t bytes; at < end && (bytes = tag_bytes(text, at, end));)
        at = utf8_skip_space(text, at + bytes, end);
    return at < end ? at : start;
}

// Adds a mark for bytes [start, end) of the string, unless they are blank.
static struct mark *add_mark(struct marker *marker, enum mark_kind kind, const json_t *string,
                             size_t start, size_t end) {
    const char *text = json_string_value(string);
    struct mark mark = {.message = marker->message,
                        .kind = kind,
                        .text = text,
                        .offset = NOWHERE,
                        .place = NOWHERE};
    mark.start = utf8_skip_space(text, start, end);
    mark.end = utf8_trim_space(text, mark.start, end);
    if (mark.start == mark.end && kind != MARK_EMPTY)
        return NULL;
    mark.at = place_for_mark(text, mark.start, mark.end);
    mark.space = mark.start - start;
    mark.after = json_string_length(string) - mark.end;
    ARRAY_PUSH(&marker->marks->all, mark);
    return &marker->marks->all.items[marker->marks->all.count - 1];
}

// An assistant's text is reasoning up to each closing think tag, and the rest is its answer.
static void add_answer_marks(struct marker *marker, const json_t *string, bool has_calls) {
    const char *text = json_string_value(string);
    size_t bytes = json_string_length(string), first = marker->marks->all.count, start = 0;
    for (const char *close;
         (close = memmem(text + start, bytes - start, THINK_CLOSE, strlen(THINK_CLOSE)));) {
        start = utf8_skip_space(text, start, close - text);
        start += text_starts_with(text + start, THINK_OPEN) ? strlen(THINK_OPEN) : 0;
        add_mark(marker, MARK_REASONING, string, start, close - text);
        start = close - text + strlen(THINK_CLOSE);
    }
    if (!add_mark(marker, MARK_TEXT, string, start, bytes) && !has_calls)
        add_mark(marker, MARK_EMPTY, string, start, bytes);
    if (start > 0 && !marker->dialect->parses_thoughts && first < marker->marks->all.count) {
        struct mark *mark = &marker->marks->all.items[first];
        mark->space = mark->start = utf8_skip_space(text, 0, bytes);
    }
}

// A new string, with the marks from number `first` on.
static json_t *insert_marks(const struct marker *marker, const json_t *string, size_t first) {
    const char *text = json_string_value(string);
    struct buffer marked = {0};
    size_t done = 0;
    for (size_t index = first; index < marker->marks->all.count; index++) {
        size_t at = marker->marks->all.items[index].at;
        buffer_append(&marked, text + done, at - done);
        buffer_printf(&marked, "%s%0*zu", marker->prefix, NUMBER_DIGITS, index);
        done = at;
    }
    buffer_append(&marked, text + done, json_string_length(string) - done);
    return string_from_buffer(&marked);
}

// Marks the string under `key`, if there is one. The object is a copy.
static void mark_member(struct marker *marker, json_t *object, const char *key,
                        enum mark_kind kind) {
    const json_t *string = json_object_get(object, key);
    size_t first = marker->marks->all.count;
    if (json_is_string(string) && add_mark(marker, kind, string, 0, json_string_length(string)))
        json_object_set_new(object, key, insert_marks(marker, string, first));
}

// As mark_member, for a text that starts `offset` bytes into its message's content.
static void mark_text(struct marker *marker, json_t *object, const char *key, const json_t *message,
                      size_t offset) {
    const json_t *string = json_object_get(object, key);
    size_t first = marker->marks->all.count;
    if (!json_is_string(string) || !message_has_role(message, "assistant")) {
        mark_member(marker, object, key, MARK_TEXT);
        return;
    }
    add_answer_marks(marker, string, json_object_get(message, "tool_calls"));
    for (size_t index = first; index < marker->marks->all.count; index++)
        marker->marks->all.items[index].offset = offset;
    json_object_set_new(object, key, insert_marks(marker, string, first));
}

// Replaces the list under `key` with one of copies, and returns it; or NULL if there is none.
static json_t *copy_items(json_t *message, const char *key) {
    const json_t *items = json_object_get(message, key);
    if (!json_is_array(items))
        return NULL;
    json_t *copies = json_array();
    for (size_t index = 0; index < json_array_size(items); index++)
        json_array_append_new(copies, json_copy(json_array_get(items, index)));
    json_object_set_new(message, key, copies);
    return copies;
}

static void mark_reasoning(struct marker *marker, json_t *message) {
    if (!message_reasoning(message))
        return;
    mark_member(marker, message, reasoning_fields[0], MARK_REASONING);
    for (size_t index = 1; index < REASONING_FIELDS; index++)
        json_object_set(message, reasoning_fields[index],
                        json_object_get(message, reasoning_fields[0]));
}

static void mark_call(struct marker *marker, json_t *call) {
    json_t *function = json_copy(json_object_get(call, "function"));
    json_t *holder = function ? function : call;
    mark_member(marker, holder, "name", MARK_CALL);
    // Text that could not be made the object that the template wants may come out as nothing.
    if (!(marker->dialect->arguments & FORM_STRING))
        mark_member(marker, holder, "arguments", MARK_CALL);
    json_object_set_new(call, "function", function);
}

static json_t *mark_message(struct marker *marker, json_t *given) {
    json_t *message = json_copy(given), *parts = copy_items(message, "content");
    mark_reasoning(marker, message);
    mark_text(marker, message, "content", given, 0);
    for (size_t index = 0, offset = 0; index < json_array_size(parts); index++) {
        json_t *part = json_array_get(parts, index);
        size_t bytes = json_string_length(json_object_get(part, "text"));
        mark_member(marker, part, "thinking", MARK_REASONING);
        mark_text(marker, part, "text", given, offset);
        offset += bytes;
    }
    json_t *calls = copy_items(message, "tool_calls");
    for (size_t index = 0; index < json_array_size(calls); index++)
        mark_call(marker, json_array_get(calls, index));
    return message;
}

// Copies the text less its marks to `plain`, and gives each mark the first place that it has there.
static void remove_marks(const struct marker *marker, const struct buffer *text,
                         struct buffer *plain) {
    struct marks *marks = marker->marks;
    size_t prefix_bytes = strlen(marker->prefix);
    const char *at = text->data, *end = at + text->bytes;
    for (const char *found; (found = memmem(at, end - at, marker->prefix, prefix_bytes));) {
        buffer_append(plain, at, found - at);
        at = found + prefix_bytes;
        size_t index = 0;
        for (int digit = 0; digit < NUMBER_DIGITS && isdigit((unsigned char)*at); digit++)
            index = index * 10 + (*at++ - '0');
        if (index >= marks->all.count || marks->all.items[index].place != NOWHERE)
            continue;
        marks->all.items[index].place = plain->bytes;
        marks->all.items[index].rank = marks->by_place.count;
        ARRAY_PUSH(&marks->by_place, index);
    }
    buffer_append(plain, at, end - at);
}

// Where the text has the mark's words from `floor` on: the nearest to `expected`, or else the
// first.
static size_t find_words(const struct mark *mark, const struct buffer *text, size_t floor,
                         size_t expected) {
    const char *words = mark->text + mark->at;
    size_t bytes = smaller(MAX_NEEDLE_BYTES, mark->end - mark->at);
    for (size_t step = 0; bytes && step < 2 * (size_t)NEAR_BYTES; step++) {
        size_t at = step % 2 ? expected - step / 2 : expected + step / 2;
        if (at >= floor && at < text->bytes &&
            common_start(text->data + at, text->bytes - at, words, bytes) == bytes)
            return at;
    }
    const char *found = memmem(text->data + floor, text->bytes - floor, words, bytes);
    return found ? (size_t)(found - text->data) : floor;
}

// Moves the places from `plain` to `text`. The two differ only where a mark has changed what the
// template does, as when it makes an empty text true; the next mark is then found by its words.
static void align(struct marks *marks, const struct buffer *plain, const struct buffer *text) {
    size_t from = 0, to = 0;
    for (size_t rank = 0; rank < marks->by_place.count; rank++) {
        struct mark *mark = &marks->all.items[marks->by_place.items[rank]];
        size_t gap = mark->place - from;
        size_t same = common_start(plain->data + from, gap, text->data + to, text->bytes - to);
        from = mark->place;
        to = same == gap ? to + gap : find_words(mark, text, to + same, to + gap);
        mark->place = to;
    }
}

bool rendered_make(struct rendered *rendered, enum chat_ending ending, struct error *error) {
    if (!chat_template_render(rendered->tokenizer, rendered->messages, rendered->variables, ending,
                              &rendered->output, error))
        return false;
    struct marks *marks = &rendered->marks;
    struct marker marker = {.marks = marks, .dialect = &rendered->template->dialect};
    choose_prefix(&marker, &rendered->output.text);
    json_t *messages = json_array();
    for (; marker.message < json_array_size(rendered->messages); marker.message++) {
        ARRAY_PUSH(&marks->first, marks->all.count);
        json_array_append_new(
            messages, mark_message(&marker, json_array_get(rendered->messages, marker.message)));
    }
    ARRAY_PUSH(&marks->first, marks->all.count);
    ARRAY_RESERVE(&marks->all, 1);

    struct jinja_output marked = {0};
    struct buffer plain = {0};
    bool ok = chat_template_render(rendered->tokenizer, messages, rendered->variables, ending,
                                   &marked, error);
    if (ok) {
        remove_marks(&marker, &marked.text, &plain);
        align(marks, &plain, &rendered->output.text);
    }
    buffer_free(&plain);
    jinja_output_free(&marked);
    json_decref(messages);
    return ok;
}

bool rendered_make_alone(const struct rendered *whole, size_t message, struct rendered *alone) {
    json_t *question = json_pack("{ss ss}", "role", "user", "content", "Why?");
    *alone = (struct rendered){
        .tokenizer = whole->tokenizer, .template = whole->template, .variables = whole->variables};
    alone->messages = json_pack("[oO]", dialect_spell(&whole->template->dialect, question),
                                json_array_get(whole->messages, message));
    json_decref(question);
    struct error ignored;
    return rendered_make(alone, CHAT_COMPLETE, &ignored);
}

void rendered_free(struct rendered *rendered) {
    json_decref(rendered->messages);
    jinja_output_free(&rendered->output);
    ARRAY_FREE(&rendered->marks.all);
    ARRAY_FREE(&rendered->marks.first);
    ARRAY_FREE(&rendered->marks.by_place);
}

struct mark_range rendered_marks(const struct rendered *rendered, size_t message) {
    const struct marks *marks = &rendered->marks;
    return (struct mark_range){marks->all.items + marks->first.items[message],
                               marks->all.items + marks->first.items[message + 1]};
}
