// Sorts the pieces that a template has left out: some it never writes, and some only in a last
// turn.
#include "coordinator/text/omissions.h"

#include <string.h>

static void omit(struct chat_encoding *encoding, enum chat_part part, size_t message) {
    if (!encoding->omitted[part])
        encoding->omitted[part] = (int32_t)message + 1;
}

bool omits_reasoning(const struct rendered *rendered, size_t message) {
    struct mark_range own = rendered_marks(rendered, message);
    for (const struct mark *mark = own.first; mark < own.end; mark++)
        if (mark->kind == MARK_REASONING && mark->place == NOWHERE)
            return true;
    return false;
}

static enum chat_part part_of(const struct mark *mark, const json_t *message) {
    if (mark->kind != MARK_TEXT)
        return mark->kind == MARK_CALL ? CHAT_CALL : CHAT_REASONING;
    return json_object_get(message, "tool_calls") ? CHAT_TEXT_BESIDE_CALLS : CHAT_TEXT;
}

// Whether the template writes the piece when its turn is the last. `alone` is made on first use.
static bool is_written_last(const struct rendered *rendered, const struct mark *mark,
                            struct rendered *alone) {
    if (mark->kind == MARK_REASONING && rendered->template->dialect.has_think_tags)
        return true; // by the template, or else restored
    if (!alone->messages)
        rendered_make_alone(rendered, mark->message, alone);
    size_t index = mark - rendered_marks(rendered, mark->message).first;
    return alone->marks.by_place.count && rendered_marks(alone, 1).first[index].place != NOWHERE;
}

static void check_pieces(const struct rendered *rendered, size_t index, bool trained,
                         struct chat_encoding *encoding) {
    const json_t *message = json_array_get(rendered->messages, index);
    bool followed = index + 1 < json_array_size(rendered->messages);
    struct mark_range own = rendered_marks(rendered, index);
    struct rendered alone = {0};
    for (const struct mark *mark = own.first; mark < own.end; mark++) {
        if (mark->place != NOWHERE || mark->kind == MARK_EMPTY)
            continue;
        enum chat_part part = part_of(mark, message);
        // The model is sampled without what a template drops from earlier turns.
        if (part == CHAT_REASONING && !trained)
            continue;
        bool transient = part == CHAT_REASONING || part == CHAT_TEXT_BESIDE_CALLS;
        if (transient && followed && is_written_last(rendered, mark, &alone))
            encoding->partial |= trained;
        else
            omit(encoding, part, index);
    }
    rendered_free(&alone);
}

// Names are few and short, so each distinct one is searched for, once.
static bool lacks_name(const struct rendered *rendered, const json_t *name, json_t *found) {
    const struct buffer *text = &rendered->output.text;
    if (!json_string_length(name) || json_object_get(found, json_string_value(name)))
        return false;
    json_object_set_new_nocheck(found, json_string_value(name), json_true());
    return !memmem(text->data, text->bytes, json_string_value(name), json_string_length(name));
}

void omissions_find(const struct rendered *rendered, const struct chat_request *request,
                    struct chat_encoding *encoding) {
    const struct dialect *dialect = &rendered->template->dialect;
    size_t count = json_array_size(rendered->messages);
    json_t *names = json_object();
    for (size_t index = 0; index < count; index++) {
        const json_t *message = json_array_get(request->messages, index);
        bool trained = request->ending == CHAT_COMPLETE
                           ? index >= request->context_messages && message_is_trained(message)
                           : request->ending == CHAT_CONTINUE && index + 1 == count;
        check_pieces(rendered, index, trained, encoding);
        if (dialect->reasoning == REASONING_NONE && message_reasoning(message))
            omit(encoding, CHAT_REASONING, index);
        if (!encoding->omitted[CHAT_NAME] && !message_is_of(message, FAMILY_TOOL) &&
            lacks_name(rendered, json_object_get(message, "name"), names))
            omit(encoding, CHAT_NAME, index);
    }
    json_decref(names);
    if (json_array_size(json_object_get(rendered->variables, "tools")) && !dialect->has_tools)
        omit(encoding, CHAT_TOOLS, 0);
    if (json_array_size(json_object_get(rendered->variables, "documents")) &&
        !strstr(rendered->template->file->source, "documents"))
        omit(encoding, CHAT_DOCUMENTS, 0);
}
