// Joins a generation prompt, a thought, and the template's own rendering of the answer.
#include "coordinator/text/thought.h"

#include "common/base/number.h"
#include "common/base/text.h"
#include "coordinator/text/omissions.h"
#include "coordinator/text/utf8.h"

// Where the tag starts, if the text ends with it and white space; or else NOWHERE.
static size_t find_last_tag(const struct buffer *text, const char *tag) {
    size_t end = utf8_trim_space(text->data, 0, text->bytes), bytes = strlen(tag);
    return end >= bytes && memcmp(text->data + end - bytes, tag, bytes) == 0 ? end - bytes
                                                                             : NOWHERE;
}

// Goes over white space and the tag, if that stands at `at`.
static size_t skip_tag(const char *text, size_t at, size_t end, const char *tag) {
    size_t start = utf8_skip_space(text, at, end);
    return end - start >= strlen(tag) && text_starts_with(text + start, tag) ? start + strlen(tag)
                                                                             : at;
}

// Fills the empty `thought` up to where the message's answer starts. Returns how much of it comes
// before the content.
static size_t read_thought(const json_t *message, struct buffer *thought) {
    if (message_reasoning(message))
        message_append_thought(thought, message_reasoning(message));
    size_t before = thought->bytes;
    json_t *content = message_text(message);
    const char *text = json_string_value(content), *after = text;
    size_t bytes = json_string_length(content);
    for (const char *close;
         (close = memmem(after, text + bytes - after, THINK_CLOSE, strlen(THINK_CLOSE)));)
        after = close + strlen(THINK_CLOSE);
    buffer_append(thought, text, after > text ? utf8_skip_space(text, after - text, bytes) : 0);
    json_decref(content);
    return before;
}

// How much of the thought's start the prompt has written already, from its own opening tag on.
static size_t opened_bytes(const struct buffer *thought, const struct buffer *prompt, size_t open) {
    size_t at = skip_tag(thought->data, 0, thought->bytes, THINK_OPEN);
    size_t space = open + strlen(THINK_OPEN);
    return at + common_start(thought->data + at, thought->bytes - at, prompt->data + space,
                             prompt->bytes - space);
}

// Makes `prompt` the whole text, and returns whether it could.
static bool join(const struct rendered *rendered, const struct chat_request *request,
                 struct buffer *prompt, struct turn *turn) {
    const struct buffer *text = &rendered->output.text;
    size_t open = find_last_tag(prompt, THINK_OPEN),
           shared = open == NOWHERE ? prompt->bytes : open;
    if (find_last_tag(prompt, THINK_CLOSE) != NOWHERE || shared > turn->body_end ||
        common_start(prompt->data, shared, text->data, text->bytes) < shared)
        return false;
    // The template may have written an empty thought, or only its end.
    size_t answer = skip_tag(text->data, shared, turn->body_end, THINK_OPEN);
    answer = skip_tag(text->data, answer, turn->body_end, THINK_CLOSE);
    answer = utf8_skip_space(text->data, answer, turn->body_end);

    struct buffer thought = {0};
    size_t before_content =
        read_thought(json_array_get(request->messages, turn->message), &thought);
    size_t opened = open == NOWHERE ? 0 : opened_bytes(&thought, prompt, open);
    size_t given = turn->message == request->context_messages ? request->context_bytes : 0;
    given += given ? before_content : 0;
    turn->start = prompt->bytes + (given > opened ? given - opened : 0);
    buffer_append(prompt, thought.data + opened, thought.bytes - opened);
    turn->body_end = prompt->bytes + turn->body_end - answer;
    turn->end = prompt->bytes + turn->end - answer;
    turn->start = smaller(turn->start, turn->body_end);
    buffer_append(prompt, text->data + answer, text->bytes - answer);
    buffer_free(&thought);
    return true;
}

bool thought_restore(struct rendered *rendered, const struct chat_request *request,
                     struct turns *turns, struct error *error) {
    size_t last = json_array_size(rendered->messages) - 1;
    struct turn *turn = turns->count ? &turns->items[turns->count - 1] : NULL;
    if (!turn || turn->message != last || last == 0 ||
        !rendered->template->dialect.has_think_tags || !omits_reasoning(rendered, last))
        return true;
    json_t *earlier = json_copy(rendered->messages);
    json_array_remove(earlier, last);
    struct jinja_output prompt = {0};
    bool ok = chat_template_render(rendered->tokenizer, earlier, rendered->variables, CHAT_PROMPT,
                                   &prompt, error);
    if (ok && join(rendered, request, &prompt.text, turn)) {
        buffer_clear(&rendered->output.text);
        buffer_append(&rendered->output.text, prompt.text.data, prompt.text.bytes);
        struct marks *marks = &rendered->marks;
        for (size_t index = marks->first.items[last]; index < marks->all.count; index++)
            if (marks->all.items[index].kind == MARK_REASONING)
                marks->all.items[index].place = turn->start;
    }
    jinja_output_free(&prompt);
    json_decref(earlier);
    return ok;
}
