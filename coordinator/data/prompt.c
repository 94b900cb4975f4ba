// Finds the prompt that a pair shares, and the turns of a transcript.
#include "coordinator/data/prompt.h"

#include "common/base/text.h"
#include "coordinator/text/message.h"

// How Anthropic's hh-rlhf, and the data sets modelled on it, mark turns in a string.
static const char human_mark[] = "\n\nHuman:", assistant_mark[] = "\n\nAssistant:";

static bool has_role(const json_t *messages, size_t index, const char *role) {
    return message_has_role(json_array_get(messages, index), role);
}

static json_t *slice_of(const json_t *text, size_t start, size_t end) {
    if (json_is_string(text))
        return json_stringn_nocheck(json_string_value(text) + start, end - start);
    json_t *part = json_array();
    for (size_t i = start; i < end; i++)
        json_array_append(part, json_array_get(text, i));
    return part;
}

static size_t shared_length(const json_t *a, const json_t *b) {
    if (json_is_string(a) != json_is_string(b))
        return 0;
    size_t shared = 0, most = row_length(a) < row_length(b) ? row_length(a) : row_length(b);
    const char *left = json_string_value(a), *right = json_string_value(b);
    while (shared < most &&
           (left ? left[shared] == right[shared]
                 : json_equal(json_array_get(a, shared), json_array_get(b, shared))))
        shared++;
    return shared;
}

// Makes the first `length` bytes or messages of the completions, which they share, the prompt.
static void cut_prompt(struct row *row, size_t length) {
    row_replace(&row->prompt, slice_of(row->completions[0], 0, length));
    for (int i = 0; i < row->completion_count; i++)
        row_replace(&row->completions[i],
                    slice_of(row->completions[i], length, row_length(row->completions[i])));
}

static size_t shared_by_completions(const struct row *row) {
    return shared_length(row->completions[0], row->completions[row->completion_count - 1]);
}

static bool completions_repeat_prompt(const struct row *row) {
    size_t length = row_length(row->prompt);
    return length > 0 && shared_by_completions(row) >= length &&
           shared_length(row->prompt, row->completions[0]) == length;
}

// Where the last assistant's mark within the first `bytes` of `text` ends, or 0.
static size_t end_of_last_mark(const char *text, size_t bytes) {
    const size_t mark_bytes = sizeof assistant_mark - 1;
    for (size_t end = bytes; end >= mark_bytes; end--)
        if (memcmp(text + end - mark_bytes, assistant_mark, mark_bytes) == 0)
            return end;
    return 0;
}

static json_t *trimmed(const char *start, const char *end) {
    json_t *text = json_stringn_nocheck(start, end - start), *words = row_trimmed(text);
    json_decref(text);
    return words;
}

// Adds the turns of a transcript that opens with the human's mark. A mark of whoever is already
// speaking stays text, since many templates insist that roles alternate.
static void append_transcript(json_t *messages, const char *text, const char *end) {
    for (bool human = true; text < end; human = !human) {
        text += strlen(human ? human_mark : assistant_mark);
        const char *next_mark = human ? assistant_mark : human_mark;
        const char *next = memmem(text, end - text, next_mark, strlen(next_mark));
        json_array_append_new(messages, json_pack("{ssso}", "role", human ? "user" : "assistant",
                                                  "content", trimmed(text, next ? next : end)));
        text = next ? next : end;
    }
}

static bool is_transcript(const json_t *prompt) {
    const char *text = json_string_value(prompt);
    size_t bytes = json_string_length(prompt);
    return text && text_starts_with(text, human_mark) && end_of_last_mark(text, bytes) == bytes;
}

void prompt_make_messages(struct row *row) {
    bool transcript = is_transcript(row->prompt);
    if (transcript) {
        const char *text = json_string_value(row->prompt);
        json_t *messages = json_array();
        append_transcript(messages, text,
                          text + json_string_length(row->prompt) - strlen(assistant_mark));
        row_replace(&row->prompt, messages);
    } else if (!json_is_array(row->prompt)) {
        row_replace(&row->prompt, row->prompt ? row_turn("user", row->prompt) : json_array());
    }
    for (int i = 0; i < row->completion_count; i++) {
        json_t **completion = &row->completions[i];
        const char *text = json_string_value(*completion);
        if (text && transcript)
            row_replace(completion, row_trimmed(*completion));
        if (text)
            row_replace(completion, row_turn("assistant", *completion));
    }
}

void prompt_separate_messages(struct row *row) {
    size_t turns = json_array_size(row->prompt);
    if (completions_repeat_prompt(row) && has_role(row->completions[0], turns, "assistant")) {
        cut_prompt(row, turns);
        row->unfinished = false;
        return;
    }
    // An answer to the user starts with the assistant. Anything else is the whole conversation, and
    // a prompt beside it is only a copy of its question.
    bool answers = has_role(row->completions[0], 0, "assistant");
    bool finishes = row->unfinished && turns > 1 &&
                    shared_length(row->prompt, row->completions[0]) >= turns - 1;
    if (turns > 0 && !finishes && (answers || !has_role(row->prompt, turns - 1, "user")))
        return;
    json_t *system = json_incref(json_array_get(row->prompt, 0));
    bool keeps_system = message_is_of(system, FAMILY_SYSTEM) &&
                        !message_is_of(json_array_get(row->completions[0], 0), FAMILY_SYSTEM);
    size_t length = shared_by_completions(row);
    while (length > 0 &&
           !(has_role(row->completions[0], length, "assistant") &&
             has_role(row->completions[row->completion_count - 1], length, "assistant")))
        length--;
    cut_prompt(row, length);
    row->unfinished = false;
    row->elaborate |= keeps_system || finishes;
    if (keeps_system)
        json_array_insert(row->prompt, 0, system);
    json_decref(system);
}

bool prompt_separate_strings(struct row *row, bool paired, enum row_use use) {
    if (row->prompt) {
        if (paired && completions_repeat_prompt(row))
            cut_prompt(row, row_length(row->prompt));
        return true;
    }
    const char *text = json_string_value(row->completions[0]);
    size_t shared = paired ? shared_by_completions(row) : 0;
    size_t length = end_of_last_mark(text, shared);
    bool marked = length > 0;
    if (!marked && use != USE_SFT)
        for (length = shared; length > 0 && text[length] != ' ' && text[length] != '\n';)
            length--;
    cut_prompt(row, length);
    return marked;
}

bool prompt_is_within(const struct row *row, const json_t *prompt) {
    const json_t *chosen = row->completions[0];
    if (json_is_array(chosen))
        return !has_role(chosen, 0, "assistant") ||
               (json_array_size(chosen) > 1 && has_role(chosen, 1, "user"));
    size_t shared = shared_by_completions(row);
    json_t *words = row_trimmed(prompt);
    bool quoted =
        json_string_length(words) && memmem(json_string_value(chosen), shared,
                                            json_string_value(words), json_string_length(words));
    json_decref(words);
    return quoted || end_of_last_mark(json_string_value(chosen), shared) > 0;
}
