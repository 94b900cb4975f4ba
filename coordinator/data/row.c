// Picks the columns that a task reads, and separates the prompt from what follows it.
#include "coordinator/data/row.h"

#include <ctype.h>
#include <string.h>

#include "common/base/text.h"
#include "coordinator/data/columns.h"
#include "coordinator/data/messages.h"

// How Anthropic's hh-rlhf, and the data sets modelled on it, mark turns in a string.
static const char human_mark[] = "\n\nHuman:", assistant_mark[] = "\n\nAssistant:";

enum row_use row_use_of(enum task task) {
    switch (task) {
    case TASK_SFT:
        return USE_SFT;
    case TASK_REWARD:
        return USE_REWARD;
    case TASK_DPO:
        return USE_DPO;
    case TASK_SCORE:
        return USE_SCORE;
    default:
        return USE_PROMPT;
    }
}

static void replace(json_t **place, json_t *value) {
    json_decref(*place);
    *place = value;
}

void row_free(struct row *row) {
    json_decref(row->prompt);
    json_decref(row->completions[0]);
    json_decref(row->completions[1]);
    json_decref(row->variables);
    json_decref(row->prompt_ids);
    *row = (struct row){0};
}

json_t *row_turn(const char *role, json_t *content) {
    return json_pack("[{sssO}]", "role", role, "content", content);
}

static void append_string(struct buffer *text, const json_t *string) {
    buffer_append(text, json_string_value(string), json_string_length(string));
}

static json_t *finish_string(struct buffer *text) {
    json_t *string = json_stringn_nocheck(text->bytes ? text->data : "", text->bytes);
    buffer_free(text);
    return string;
}

json_t *row_plain_text(const json_t *text) {
    struct buffer joined = {0};
    append_string(&joined, text);
    for (size_t i = 0; i < json_array_size(text); i++) {
        buffer_append(&joined, "\n\n", i ? 2 : 0);
        append_string(&joined, json_object_get(json_array_get(text, i), "content"));
    }
    return finish_string(&joined);
}

static bool has_role(const json_t *messages, size_t index, const char *role) {
    const char *actual =
        json_string_value(json_object_get(json_array_get(messages, index), "role"));
    return actual && strcmp(actual, role) == 0;
}

// A column as a string or a list of messages. A spreadsheet's numbers count as their text.
static json_t *read_text(const json_t *columns, const char *name, struct error *error) {
    json_t *value = columns_get(columns, name);
    if (json_is_string(value))
        return json_incref(value);
    if (json_is_number(value)) {
        char *digits = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
        json_t *string = json_string(digits);
        free(digits);
        return string;
    }
    return messages_read(value, name, error);
}

static bool read_completion(const json_t *columns, const char *name, struct row *row,
                            struct error *error) {
    return (row->completions[row->completion_count++] = read_text(columns, name, error)) != NULL;
}

static bool read_alpaca(const json_t *columns, const struct row_rules *rules, struct row *row,
                        struct error *error) {
    static const char *const parts[] = {"instruction", "input"};
    struct buffer prompt = {0};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        if (!columns_get(columns, parts[i]))
            continue;
        json_t *part = read_text(columns, parts[i], error);
        if (!part) {
            buffer_free(&prompt);
            return false;
        }
        json_t *plain = row_plain_text(part);
        buffer_append(&prompt, "\n\n", prompt.bytes && json_string_length(plain) ? 2 : 0);
        append_string(&prompt, plain);
        json_decref(plain);
        json_decref(part);
    }
    buffer_append(&prompt, "\n\n", rules->chat == SWITCH_OFF ? 2 : 0);
    row->prompt = finish_string(&prompt);
    return read_completion(columns, "output", row, error);
}

#define USED_BY(use) (1U << (use))
enum { PAIR_USES = USED_BY(USE_REWARD) | USED_BY(USE_DPO) };

// The first whose columns are all there applies.
static const struct shape {
    unsigned uses;
    const char *needs[2];
    enum {
        SHAPE_WHOLE,
        SHAPE_COMPLETION,
        SHAPE_CHOSEN,
        SHAPE_ALPACA,
        SHAPE_PROMPT,
        SHAPE_IDS
    } kind;
} shapes[] = {
    {USED_BY(USE_SFT), {"messages"}, SHAPE_WHOLE},
    {USED_BY(USE_SFT) | USED_BY(USE_SCORE), {"prompt", "completion"}, SHAPE_COMPLETION},
    {USED_BY(USE_SFT), {"chosen"}, SHAPE_CHOSEN},
    {USED_BY(USE_SFT), {"instruction", "output"}, SHAPE_ALPACA},
    {USED_BY(USE_SFT) | USED_BY(USE_SCORE), {"text"}, SHAPE_WHOLE},
    {USED_BY(USE_SFT), {"conversations"}, SHAPE_WHOLE},
    {USED_BY(USE_PROMPT), {"prompt_ids"}, SHAPE_IDS},
    {USED_BY(USE_PROMPT), {"prompt"}, SHAPE_PROMPT},
    {USED_BY(USE_PROMPT) | PAIR_USES, {"chosen", "rejected"}, SHAPE_CHOSEN},
    {USED_BY(USE_PROMPT), {"text"}, SHAPE_PROMPT},
};

static const struct shape *find_shape(const json_t *columns, enum row_use use,
                                      struct error *error) {
    for (const struct shape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++)
        if ((shape->uses & USED_BY(use)) && columns_get(columns, shape->needs[0]) &&
            (!shape->needs[1] || columns_get(columns, shape->needs[1])))
            return shape;
    struct buffer needed = {0};
    for (const struct shape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++) {
        if (!(shape->uses & USED_BY(use)))
            continue;
        buffer_printf(&needed, "%s\"%s\"", needed.bytes ? " or " : "", shape->needs[0]);
        if (shape->needs[1])
            buffer_printf(&needed, " with \"%s\"", shape->needs[1]);
    }
    columns_missing(columns, needed.data, error);
    buffer_free(&needed);
    return NULL;
}

bool row_has_shape(const json_t *columns, enum row_use use, struct error *error) {
    return find_shape(columns, use, error) != NULL;
}

static bool read_columns(const json_t *columns, const struct shape *shape,
                         const struct row_rules *rules, struct row *row, struct error *error) {
    switch (shape->kind) {
    case SHAPE_IDS:
        row->prompt_ids = json_incref(columns_get(columns, "prompt_ids"));
        return true;
    case SHAPE_PROMPT:
        return (row->prompt = read_text(columns, shape->needs[0], error)) != NULL;
    case SHAPE_WHOLE:
        return read_completion(columns, shape->needs[0], row, error);
    case SHAPE_ALPACA:
        return read_alpaca(columns, rules, row, error);
    default:
        if (columns_get(columns, "prompt") && !(row->prompt = read_text(columns, "prompt", error)))
            return false;
        if (shape->kind == SHAPE_COMPLETION)
            return read_completion(columns, "completion", row, error);
        return read_completion(columns, "chosen", row, error) &&
               (!columns_get(columns, "rejected") ||
                read_completion(columns, "rejected", row, error));
    }
}

static json_t *slice_of(const json_t *text, size_t start, size_t end) {
    if (json_is_string(text))
        return json_stringn_nocheck(json_string_value(text) + start, end - start);
    json_t *part = json_array();
    for (size_t i = start; i < end; i++)
        json_array_append(part, json_array_get(text, i));
    return part;
}

// In bytes of a string, or in messages.
static size_t length_of(const json_t *text) {
    return json_string_length(text) + json_array_size(text);
}

static size_t shared_length(const json_t *a, const json_t *b) {
    size_t shared = 0, most = length_of(a) < length_of(b) ? length_of(a) : length_of(b);
    const char *left = json_string_value(a), *right = json_string_value(b);
    while (shared < most &&
           (left ? left[shared] == right[shared]
                 : json_equal(json_array_get(a, shared), json_array_get(b, shared))))
        shared++;
    return shared;
}

// Makes the first `length` bytes or messages of the completions, which they share, the prompt.
static void cut_prompt(struct row *row, size_t length) {
    replace(&row->prompt, slice_of(row->completions[0], 0, length));
    for (int i = 0; i < row->completion_count; i++)
        replace(&row->completions[i],
                slice_of(row->completions[i], length, length_of(row->completions[i])));
}

static size_t shared_by_completions(const struct row *row) {
    return shared_length(row->completions[0], row->completions[row->completion_count - 1]);
}

static bool completions_repeat_prompt(const struct row *row) {
    size_t length = length_of(row->prompt);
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
    while (start < end && isspace((unsigned char)*start))
        start++;
    while (start < end && isspace((unsigned char)end[-1]))
        end--;
    return json_stringn_nocheck(start, end - start);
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

// Turns every string of the row into messages.
static void make_conversation(struct row *row) {
    bool transcript = is_transcript(row->prompt);
    if (transcript) {
        const char *text = json_string_value(row->prompt);
        json_t *messages = json_array();
        append_transcript(messages, text,
                          text + json_string_length(row->prompt) - strlen(assistant_mark));
        replace(&row->prompt, messages);
    } else if (!json_is_array(row->prompt)) {
        replace(&row->prompt, row->prompt ? row_turn("user", row->prompt) : json_array());
    }
    for (int i = 0; i < row->completion_count; i++) {
        json_t **completion = &row->completions[i];
        const char *text = json_string_value(*completion);
        if (text && transcript)
            replace(completion, trimmed(text, text + json_string_length(*completion)));
        if (text)
            replace(completion, row_turn("assistant", *completion));
    }
}

static void separate_messages(struct row *row, const struct shape *shape) {
    size_t turns = json_array_size(row->prompt);
    if (row->completion_count == 0 || shape->kind == SHAPE_WHOLE)
        return;
    if (completions_repeat_prompt(row) && has_role(row->completions[0], turns, "assistant")) {
        cut_prompt(row, turns);
        return;
    }
    // An answer to the user starts with the assistant. Anything else is the whole conversation, and
    // a prompt beside it is only a copy of its question.
    bool answers = has_role(row->completions[0], 0, "assistant");
    if (turns > 0 && (answers || !has_role(row->prompt, turns - 1, "user")))
        return;
    size_t length = shared_by_completions(row);
    while (length > 0 &&
           !(has_role(row->completions[0], length, "assistant") &&
             has_role(row->completions[row->completion_count - 1], length, "assistant")))
        length--;
    cut_prompt(row, length);
}

// Returns whether the prompt is something said to the model, rather than the start of a text.
static bool separate_strings(struct row *row, const struct shape *shape, enum row_use use) {
    if (row->prompt) {
        if (shape->kind == SHAPE_CHOSEN && completions_repeat_prompt(row))
            cut_prompt(row, length_of(row->prompt));
        return true;
    }
    const char *text = json_string_value(row->completions[0]);
    size_t shared = shape->kind == SHAPE_CHOSEN ? shared_by_completions(row) : 0;
    size_t length = end_of_last_mark(text, shared);
    bool marked = length > 0;
    if (!marked && use != USE_SFT)
        for (length = shared; length > 0 && text[length] != ' ' && text[length] != '\n';)
            length--;
    cut_prompt(row, length);
    return marked;
}

bool row_read(const json_t *columns, const struct row_rules *rules, struct row *row,
              struct error *error) {
    *row = (struct row){0};
    const struct shape *shape = find_shape(columns, rules->use, error);
    if (!shape || !read_columns(columns, shape, rules, row, error))
        return false;
    if (row->prompt_ids)
        return true;
    bool conversation = json_is_array(row->prompt) || json_is_array(row->completions[0]) ||
                        json_is_array(row->completions[1]);
    if (!conversation && separate_strings(row, shape, rules->use)) {
        if (rules->chat == SWITCH_AUTO) {
            error_set(error, "the prompt is a string, and the tokenizer has a chat template");
            return error_hint(error, "set data.chat to true to make it a user's turn, or to false "
                                     "to leave it raw");
        }
        conversation = rules->chat == SWITCH_ON;
        if (!conversation && rules->system) {
            error_set(error, "data.system is set, but the prompt is raw text");
            return error_hint(error, "set data.chat to true, or remove data.system");
        }
    }
    if (rules->use == USE_PROMPT && row->completion_count == 0 && length_of(row->prompt) == 0)
        return error_set(error, "the prompt is empty");
    if (conversation) {
        make_conversation(row);
        separate_messages(row, shape);
        if (!(row->variables = messages_variables(columns, error)))
            return false;
    }
    if (rules->use == USE_PROMPT && length_of(row->prompt) == 0)
        return error_set(error, "\"chosen\" and \"rejected\" share no prompt");
    if (conversation && rules->system &&
        !has_role(length_of(row->prompt) ? row->prompt : row->completions[0], 0, "system"))
        json_array_insert_new(row->prompt, 0,
                              json_pack("{ssss}", "role", "system", "content", rules->system));
    int wanted = rules->use == USE_PROMPT ? 0 : USED_BY(rules->use) & PAIR_USES ? 2 : 1;
    while (row->completion_count > wanted)
        replace(&row->completions[--row->completion_count], NULL);
    return true;
}
