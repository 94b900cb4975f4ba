// Finds where each turn of the assistant starts and ends, in time linear in the conversation.
//
// A template that has one generation block for each turn says where they are. With any other, the
// marks give the places of a turn's pieces. The turn is widened from these, back to the end of the
// header that a generation prompt has, and on over the text that closes a turn. Rendering ever
// longer starts of the conversation would not do: it takes quadratic time, and templates such as
// Qwen3's write a turn differently once others follow it.
#include "coordinator/text/turns.h"

#include "common/base/number.h"
#include "common/base/text.h"
#include "coordinator/text/utf8.h"

// Noncharacters, which Unicode keeps for a program's own use.
#define STAND_IN "\xef\xb7\x90\xef\xb7\xaf"

// The frames are learnt when first needed, and have no data until then.
struct finder {
    const struct rendered *rendered;
    const struct buffer *text;
    struct buffer header;   // what a generation prompt adds
    struct buffer closing;  // what follows the content of a last turn
    struct buffer leads[2]; // all of a prompt after its last text: a user's, and a tool's result
    size_t done;            // where the body of the previous turn ends
    struct error *error;
};

static const json_t *message_at(const struct finder *finder, size_t index) {
    return json_array_get(finder->rendered->messages, index);
}

// Renders the first `count` messages, and then `last` with the stand-in as its content, if it is
// not NULL. Takes the reference to `last`.
static bool render_start(const struct finder *finder, size_t count, json_t *last,
                         enum chat_ending ending, struct jinja_output *output) {
    const struct rendered *rendered = finder->rendered;
    json_t *messages = json_array();
    for (size_t index = 0; index < count; index++)
        json_array_append(messages, json_array_get(rendered->messages, index));
    if (last) {
        json_object_set_new(last, "content", json_string(STAND_IN));
        json_array_append_new(messages, dialect_spell(&rendered->template->dialect, last));
        json_decref(last);
    }
    bool ok = chat_template_render(rendered->tokenizer, messages, rendered->variables, ending,
                                   output, finder->error);
    json_decref(messages);
    return ok;
}

// Fills `frame` with what follows the last stand-in of such a rendering.
static bool learn_tail(const struct finder *finder, size_t count, json_t *last,
                       enum chat_ending ending, struct buffer *frame) {
    struct jinja_output probe = {0};
    bool ok = render_start(finder, count, last, ending, &probe);
    const char *tail = NULL, *end = ok ? probe.text.data + probe.text.bytes : NULL;
    for (const char *at = probe.text.data;
         ok && (at = memmem(at, end - at, STAND_IN, strlen(STAND_IN)));)
        tail = at += strlen(STAND_IN);
    buffer_append(frame, tail, tail ? end - tail : 0);
    jinja_output_free(&probe);
    return ok;
}

static bool learn_closing(struct finder *finder, size_t turn) {
    struct buffer *closing = &finder->closing;
    if (!learn_tail(finder, turn, json_pack("{ss}", "role", "assistant"), CHAT_COMPLETE, closing))
        return false;
    const json_t *token = json_object_get(finder->rendered->tokenizer->files.roles, "eos_token");
    const char *name = json_string_value(token);
    const char *end = name && closing->data ? strstr(closing->data, name) : NULL;
    if (end)
        closing->bytes = end + json_string_length(token) - closing->data;
    return true;
}

static bool learn_header(struct finder *finder, size_t turn) {
    struct jinja_output without = {0}, with = {0};
    bool ok = render_start(finder, turn, NULL, CHAT_COMPLETE, &without) &&
              render_start(finder, turn, NULL, CHAT_PROMPT, &with);
    if (ok) {
        size_t start =
            common_start(without.text.data, without.text.bytes, with.text.data, with.text.bytes);
        buffer_append(&finder->header, with.text.data + start, with.text.bytes - start);
    }
    jinja_output_free(&without);
    jinja_output_free(&with);
    return ok;
}

// A template that ignores add_generation_prompt may end every conversation with the header. Its
// closing then ends with its first special token.
static bool shorten_closing(struct finder *finder) {
    const struct tokenizer *tokenizer = finder->rendered->tokenizer;
    struct encoding encoding = {0};
    bool ok = tokenizer_encode(tokenizer, finder->closing.data, finder->closing.bytes,
                               ENCODE_OFFSETS, &encoding, finder->error);
    for (size_t index = 0; ok && index + 1 < encoding.ids.count; index++) {
        if (tokenizer_is_special(tokenizer, encoding.ids.items[index])) {
            finder->closing.bytes = encoding.offsets.items[index + 1];
            break;
        }
    }
    encoding_free(&encoding);
    return ok;
}

// Both come from the conversation's first turn, since a system message can change them.
static bool learn_frames(struct finder *finder, size_t turn) {
    for (size_t index = 0; index <= turn && !finder->header.data; index++) {
        if (!message_has_role(message_at(finder, index), "assistant"))
            continue;
        if ((!finder->closing.data && !learn_closing(finder, index)) ||
            (index > 0 && !learn_header(finder, index)))
            return false;
        if (index > 0 && finder->header.bytes == 0)
            return shorten_closing(finder);
    }
    return true;
}

static size_t matches(const struct finder *finder, size_t at, size_t limit, const char *text,
                      size_t bytes) {
    return common_start(finder->text->data + at, limit - at, text, bytes);
}

static size_t closing_bytes(const struct finder *finder) {
    return utf8_trim_space(finder->closing.data, 0, finder->closing.bytes);
}

// How much of a frame counts, when its first `bytes` match: not half a tag.
static size_t whole_tags(const struct buffer *frame, size_t bytes) {
    for (size_t at = bytes; bytes < frame->bytes && at-- > 0 && frame->data[at] != '>';)
        if (frame->data[at] == '<')
            return at;
    return bytes;
}

struct match {
    size_t end, bytes;
};

// The best match for a frame in [floor, body), and of those the last. It may match only in part: a
// generation prompt can open a thought that finished turns leave out.
static struct match find_frame(const struct finder *finder, const struct buffer *frame,
                               size_t floor, size_t body) {
    size_t closing = frame == &finder->header ? closing_bytes(finder) : 0;
    struct match best = {body, 0};
    for (size_t at = body; at-- > floor && best.bytes < frame->bytes;) {
        size_t bytes = whole_tags(frame, matches(finder, at, body, frame->data, frame->bytes));
        if (bytes > best.bytes)
            best = (struct match){at + bytes, bytes};
        if (closing && matches(finder, at, body, finder->closing.data, closing) == closing)
            break;
    }
    return best;
}

// Goes back from `place` over as much as the text has of the piece's bytes [start, end).
static size_t back_over(const struct finder *finder, size_t floor, size_t place, const char *piece,
                        size_t start, size_t end) {
    for (; place > floor && end > start && finder->text->data[place - 1] == piece[end - 1]; end--)
        place--;
    return place;
}

// Less any white space that it ends with.
static size_t end_of_piece(const struct finder *finder, const struct mark *mark, size_t limit) {
    return mark->place +
           matches(finder, mark->place, limit, mark->text + mark->at, mark->end - mark->at);
}

static size_t skip_closing(const struct finder *finder, size_t at, size_t limit) {
    size_t bytes = matches(finder, at, limit, finder->closing.data, finder->closing.bytes);
    return bytes >= closing_bytes(finder) ? at + bytes : at;
}

// Matches all that a prompt has after the text of the message before `turn`.
static bool find_lead(struct finder *finder, size_t turn, size_t floor, size_t body,
                      struct match *match) {
    json_t *previous = json_array_get(finder->rendered->messages, turn - 1);
    struct buffer *lead = &finder->leads[message_is_of(previous, FAMILY_TOOL)];
    if (!lead->data && !learn_tail(finder, turn - 1, json_copy(previous), CHAT_PROMPT, lead))
        return false;
    // The first one counts, since a turn of several parts may repeat the header.
    const char *text = finder->text->data;
    const char *found =
        lead->bytes ? memmem(text + floor, body - floor, lead->data, lead->bytes) : NULL;
    if (found) {
        *match = (struct match){found - text + lead->bytes, lead->bytes};
    } else if (!match->bytes || match->bytes < finder->header.bytes) {
        struct match partial = find_frame(finder, lead, floor, body);
        *match = partial.bytes ? partial : *match;
    }
    return true;
}

static bool find_start(struct finder *finder, const struct mark *first, size_t *start) {
    const struct marks *marks = &finder->rendered->marks;
    const struct mark *before =
        first->rank ? &marks->all.items[marks->by_place.items[first->rank - 1]] : NULL;
    size_t floor = smaller(first->place, larger(before ? before->place : 0, finder->done));
    size_t body = back_over(finder, floor, first->place, first->text, first->start, first->at);
    struct match match = find_frame(finder, &finder->header, floor, body);

    // Some templates have no header at all, some none after a tool's result, and some none between
    // two turns. Without one, only a plain text shows by itself where it starts.
    const json_t *previous = message_at(finder, first->message - 1);
    bool as_given =
        first->offset != NOWHERE && !finder->rendered->template->dialect.parses_thoughts;
    bool wrapped = first->kind == MARK_CALL || (first->kind == MARK_REASONING && !as_given);
    bool after_turn = before && before->kind != MARK_CALL &&
                      message_has_role(message_at(finder, before->message), "assistant");
    if (after_turn && wrapped && !match.bytes && !message_has_role(previous, "user")) {
        *start = skip_closing(finder, end_of_piece(finder, before, body), body);
        return true;
    }
    bool needs_lead = message_is_of(previous, FAMILY_TOOL)
                          ? !after_turn
                          : wrapped && message_has_role(previous, "user");
    if (needs_lead && before)
        floor = larger(floor, end_of_piece(finder, before, body));
    if (needs_lead && !find_lead(finder, first->message, floor, body, &match))
        return false;
    *start = match.bytes ? match.end
                         : back_over(finder, floor, body, first->text, first->start - first->space,
                                     first->start);
    return true;
}

// Where the text parts from that of the turn as a conversation's last, going on from the mark.
static size_t follow_last_turn(const struct finder *finder, const struct mark *last) {
    const struct rendered *rendered = finder->rendered;
    if (last->message + 1 == json_array_size(rendered->messages))
        return finder->text->bytes;
    struct rendered alone;
    size_t end = NOWHERE;
    if (rendered_make_alone(rendered, last->message, &alone)) {
        size_t index = last - rendered_marks(rendered, last->message).first;
        size_t place = rendered_marks(&alone, 1).first[index].place;
        if (place != NOWHERE)
            end = last->place + matches(finder, last->place, finder->text->bytes,
                                        alone.output.text.data + place,
                                        alone.output.text.bytes - place);
    }
    rendered_free(&alone);
    return end;
}

static bool find_end(const struct finder *finder, const struct mark *last, struct turn *turn) {
    const struct buffer *text = finder->text, *closing = &finder->closing;
    size_t rest = last->end - last->at, needed = closing_bytes(finder);
    turn->body_end = last->place + matches(finder, last->place, text->bytes, last->text + last->at,
                                           rest + last->after);
    turn->end = turn->body_end +
                matches(finder, turn->body_end, text->bytes, closing->data, closing->bytes);
    bool ends_in_text = last->kind != MARK_CALL && turn->body_end >= last->place + rest;
    if (ends_in_text && turn->end >= turn->body_end + needed)
        return true;

    size_t end = follow_last_turn(finder, last);
    if (end == NOWHERE)
        return ends_in_text ||
               error_set(finder->error, "%s: the template does not write the turn by itself",
                         finder->rendered->template->file->origin);
    turn->end = larger(end, turn->body_end);
    for (size_t at = end; needed && at-- > turn->body_end;) {
        if (matches(finder, at, end, closing->data, needed) == needed) {
            turn->end = at + matches(finder, at, end, closing->data, closing->bytes);
            break;
        }
    }
    return true;
}

// The message's first mark in the text, and the last of those that follow it with no other
// message's between. Returns whether that leaves any out.
static bool find_run(const struct rendered *rendered, size_t message, const struct mark **first,
                     const struct mark **last) {
    struct mark_range own = rendered_marks(rendered, message);
    size_t placed = 0, run = 0;
    *first = *last = NULL;
    for (const struct mark *mark = own.first; mark < own.end; mark++) {
        placed += mark->place != NOWHERE;
        if (mark->place != NOWHERE && (!*first || mark->rank < (*first)->rank))
            *first = mark;
    }
    const struct marks *marks = &rendered->marks;
    for (; run < placed; run++) {
        const struct mark *next = &marks->all.items[marks->by_place.items[(*first)->rank + run]];
        if (next->message != message)
            break;
        *last = next;
    }
    return run < placed;
}

// The place of a byte of the message's content, counted from the nearest mark.
static size_t place_of_byte(const struct rendered *rendered, size_t message, size_t byte) {
    struct mark_range own = rendered_marks(rendered, message);
    const struct mark *nearest = NULL;
    for (const struct mark *mark = own.first; mark < own.end; mark++)
        if (mark->place != NOWHERE && mark->offset != NOWHERE &&
            (!nearest || mark->offset + mark->start - mark->space <= byte))
            nearest = mark;
    if (!nearest)
        return 0;
    return larger(0, (int64_t)(nearest->place + byte) - (int64_t)(nearest->offset + nearest->at));
}

// Whether the template has a generation block for each turn, which holds some of that turn.
static bool declares_turns(const struct rendered *rendered) {
    size_t block = 0, count = rendered->output.generations.count;
    for (size_t message = 0; message < json_array_size(rendered->messages); message++) {
        if (!message_has_role(json_array_get(rendered->messages, message), "assistant"))
            continue;
        if (block == count)
            return false;
        struct byte_range range = rendered->output.generations.items[block++];
        struct mark_range own = rendered_marks(rendered, message);
        bool placed = false, inside = false;
        for (const struct mark *mark = own.first; mark < own.end; mark++) {
            placed = placed || (mark->place != NOWHERE && mark->kind != MARK_EMPTY);
            inside = inside || (mark->place >= range.start && mark->place < range.end);
        }
        if (placed && !inside)
            return false;
    }
    return block == count;
}

static bool leaves_outside(const struct rendered *rendered, const struct turn *turn) {
    struct mark_range own = rendered_marks(rendered, turn->message);
    for (const struct mark *mark = own.first; mark < own.end; mark++)
        if (mark->place != NOWHERE && mark->kind != MARK_EMPTY &&
            (mark->place < turn->start || mark->place >= turn->end))
            return true;
    return false;
}

static bool find_turn(struct finder *finder, const struct mark *first, const struct mark *last,
                      struct turn *turn) {
    if (first->place < finder->done)
        return error_set(finder->error,
                         "%s: the template does not write the turns one after another",
                         finder->rendered->template->file->origin);
    if (!learn_frames(finder, turn->message) || !find_start(finder, first, &turn->start) ||
        !find_end(finder, last, turn))
        return false;
    finder->done = last->kind == MARK_CALL ? turn->end : turn->body_end;
    return true;
}

bool turns_find(const struct rendered *rendered, const struct chat_request *request,
                struct turns *turns, struct error *error) {
    struct finder finder = {.rendered = rendered, .text = &rendered->output.text, .error = error};
    const struct byte_range *block = rendered->output.generations.items;
    bool declared = declares_turns(rendered), ok = true;
    for (size_t message = 0; ok && message < json_array_size(rendered->messages); message++) {
        if (!message_has_role(message_at(&finder, message), "assistant"))
            continue;
        struct turn turn = {.message = message, .declared = declared};
        if (declared) {
            turn.start = block->start;
            turn.body_end = turn.end = block++->end;
        }
        if (message < request->context_messages ||
            !message_is_trained(message_at(&finder, message)))
            continue;
        const struct mark *first, *last;
        bool interrupted = find_run(rendered, message, &first, &last);
        turns->interrupted |= interrupted;
        if (!declared && !last)
            continue;
        if (!declared && !find_turn(&finder, first, last, &turn)) {
            error_context(error, "cannot tell which tokens message %zu has", message + 1);
            ok = error_hint(error, "in model.chat_template, put what the assistant says between "
                                   "{%% generation %%} and {%% endgeneration %%}");
        }
        if (message == request->context_messages && request->context_bytes)
            turn.start = larger(
                turn.start,
                smaller(turn.body_end, place_of_byte(rendered, message, request->context_bytes)));
        else if (declared && !interrupted && !turns->undeclared && leaves_outside(rendered, &turn))
            turns->undeclared = (int32_t)message + 1;
        ARRAY_PUSH(turns, turn);
    }
    buffer_free(&finder.header);
    buffer_free(&finder.closing);
    buffer_free(&finder.leads[0]);
    buffer_free(&finder.leads[1]);
    return ok;
}
