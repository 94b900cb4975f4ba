// Picks the columns that a task reads, and brings them to a prompt and its completions.
#include "coordinator/data/row.h"

#include <ctype.h>
#include <string.h>

#include "coordinator/data/columns.h"
#include "coordinator/data/messages.h"
#include "coordinator/data/notices.h"
#include "coordinator/data/preamble.h"
#include "coordinator/data/prompt.h"
#include "coordinator/data/unused.h"
#include "coordinator/text/message.h"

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

void row_replace(json_t **place, json_t *value) {
    json_decref(*place);
    *place = value;
}

void row_free(struct row *row) {
    json_decref(row->prompt);
    json_decref(row->completions[0]);
    json_decref(row->completions[1]);
    json_decref(row->variables);
    json_decref(row->prompt_ids);
    json_decref(row->notices);
    *row = (struct row){0};
}

json_t *row_turn(const char *role, json_t *content) {
    return json_pack("[{sssO}]", "role", role, "content", content);
}

size_t row_length(const json_t *text) {
    return json_string_length(text) + json_array_size(text);
}

json_t *row_trimmed(const json_t *string) {
    const char *text = json_string_value(string);
    size_t start = 0, end = json_string_length(string);
    while (start < end && isspace((unsigned char)text[start]))
        start++;
    while (start < end && isspace((unsigned char)text[end - 1]))
        end--;
    return json_stringn_nocheck(text ? text + start : "", end - start);
}

json_t *row_plain_text(const json_t *text) {
    struct buffer joined = {0};
    string_append(&joined, text);
    for (size_t i = 0; i < json_array_size(text); i++) {
        json_t *content = message_text(json_array_get(text, i));
        buffer_append(&joined, "\n\n", i ? 2 : 0);
        string_append(&joined, content);
        json_decref(content);
    }
    return string_from_buffer(&joined);
}

static const json_t *last_message(const json_t *messages) {
    return json_array_get(messages, json_array_size(messages) - 1);
}

bool row_is_unfinished(const json_t *prompt) {
    const json_t *last = last_message(prompt);
    return message_has_role(last, "assistant") && !json_object_get(last, "tool_calls");
}

struct reader {
    const json_t *columns;
    const struct row_rules *rules;
    struct row *row;
    struct error *error;
};

// Whether a string in the column stands for messages. An answer to a string, or a corpus's text,
// may well be about a conversation, and stays text.
static bool stands_for_messages(const struct reader *reader, const char *name,
                                const json_t *value) {
    const char *text = json_string_value(value);
    if (strcmp(name, "messages") == 0 || strcmp(name, "conversations") == 0)
        return structure_opens(text);
    if (strcmp(name, "completion") == 0)
        return json_is_array(reader->row->prompt) && messages_are_spelled(value);
    return (strcmp(name, "prompt") == 0 || strcmp(name, "chosen") == 0 ||
            strcmp(name, "rejected") == 0) &&
           messages_are_spelled(value);
}

static bool is_plain(const json_t *message) {
    const json_t *content = json_object_get(message, "content");
    return json_is_string(content) && !strstr(json_string_value(content), THINK_CLOSE) &&
           !json_object_get(message, "tool_calls") && !json_object_get(message, "weight") &&
           !message_reasoning(message) && !message_is_of(message, FAMILY_TOOL);
}

// A column as a string or a list of messages. A spreadsheet's numbers count as their text.
static json_t *read_text(const struct reader *reader, const char *name) {
    json_t *value = columns_find(reader->columns, name);
    if (json_is_string(value) && !stands_for_messages(reader, name, value))
        return json_incref(value);
    if (json_is_number(value))
        return columns_scalar_text(value);
    json_t *messages = messages_read(value, name, reader->error);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *given = json_array_get(value, i), *message = json_array_get(messages, i);
        reader->row->elaborate |=
            !is_plain(message) || !(json_object_get(given, "from") || json_equal(given, message));
    }
    return messages;
}

static bool read_prompt(const struct reader *reader, const char *name) {
    row_replace(&reader->row->prompt, read_text(reader, name));
    return reader->row->prompt != NULL;
}

static bool read_completion(const struct reader *reader, const char *name) {
    struct row *row = reader->row;
    json_t *completion = read_text(reader, name);
    row->completions[row->completion_count++] = completion;
    return completion != NULL;
}

static bool read_alpaca_prompt(const struct reader *reader) {
    static const char *const parts[] = {"instruction", "input"};
    struct buffer prompt = {0};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        if (!columns_get(reader->columns, parts[i]))
            continue;
        json_t *part = read_text(reader, parts[i]);
        if (!part) {
            buffer_free(&prompt);
            return false;
        }
        json_t *plain = row_plain_text(part);
        buffer_append(&prompt, "\n\n", prompt.bytes && json_string_length(plain) ? 2 : 0);
        string_append(&prompt, plain);
        json_decref(plain);
        json_decref(part);
    }
    buffer_append(&prompt, "\n\n", reader->rules->chat == SWITCH_OFF ? 2 : 0);
    reader->row->prompt = string_from_buffer(&prompt);
    return true;
}

// Where LLaMA-Factory and Axolotl keep the prompt of a pair that has no "prompt".
static bool read_other_prompt(const struct reader *reader) {
    static const char *const names[] = {"messages", "conversations", "instruction", "question",
                                        "input"};
    struct row *row = reader->row;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const json_t *value = columns_find(reader->columns, names[i]);
        if (!columns_has_value(value))
            continue;
        if (prompt_is_within(row, value))
            return true;
        row->elaborate = true;
        if (!(strcmp(names[i], "instruction") == 0 ? read_alpaca_prompt(reader)
                                                   : read_prompt(reader, names[i])))
            return false;
        // Some data sets keep the whole chosen conversation there.
        json_t *answer = row_plain_text(row->completions[0]);
        json_t *last = message_text(last_message(row->prompt));
        if (row_is_unfinished(row->prompt) && json_equal(last, answer))
            json_array_remove(row->prompt, json_array_size(row->prompt) - 1);
        json_decref(last);
        json_decref(answer);
        return true;
    }
    return true;
}

static bool read_pair(const struct reader *reader) {
    bool has_prompt = columns_get(reader->columns, "prompt");
    return (!has_prompt || read_prompt(reader, "prompt")) && read_completion(reader, "chosen") &&
           (!columns_get(reader->columns, "rejected") || read_completion(reader, "rejected")) &&
           (has_prompt || read_other_prompt(reader));
}

// A conversation that stops short of its answer may have that in a column of its own.
static bool read_whole(const struct reader *reader, const char *name) {
    static const char *const answers[] = {"completion", "chosen", "output"};
    struct row *row = reader->row;
    if (!read_completion(reader, name))
        return false;
    const json_t *last = last_message(row->completions[0]);
    for (size_t i = 0; last && !message_has_role(last, "assistant") && i < COUNT_OF(answers); i++) {
        if (!columns_get(reader->columns, answers[i]))
            continue;
        row->prompt = row->completions[--row->completion_count];
        row->elaborate = true;
        return read_completion(reader, answers[i]);
    }
    return true;
}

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

static bool is_allowed(const struct shape *shape, const struct row_rules *rules) {
    bool reads_prompt = shape->kind == SHAPE_CHOSEN || strcmp(shape->needs[0], "prompt") == 0;
    return (shape->uses & USED_BY(rules->use)) && (reads_prompt || !rules->templated);
}

static const struct shape *find_shape(const json_t *columns, const struct row_rules *rules,
                                      struct error *error) {
    for (const struct shape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++)
        if (is_allowed(shape, rules) && columns_get(columns, shape->needs[0]) &&
            (!shape->needs[1] || columns_get(columns, shape->needs[1])))
            return shape;
    struct buffer needed = {0};
    for (const struct shape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++) {
        if (!is_allowed(shape, rules))
            continue;
        buffer_printf(&needed, "%s\"%s\"", needed.bytes ? " or " : "", shape->needs[0]);
        if (shape->needs[1])
            buffer_printf(&needed, " with \"%s\"", shape->needs[1]);
    }
    columns_missing(columns, needed.data, error);
    buffer_free(&needed);
    return NULL;
}

// A new object of the columns, with verl's "extra_info" decoded, and the usual names added to
// those of OpenAI's preference format.
static json_t *with_usual_names(const json_t *columns) {
    json_t *usual = json_copy((json_t *)columns);
    json_object_set_new(usual, "extra_info", structure_read(columns_get(columns, "extra_info")));
    if (!columns_get(columns, "preferred_output") || columns_get(columns, "chosen"))
        return usual;
    json_t *input = structure_read(columns_get(columns, "input"));
    json_object_set(usual, "chosen", json_object_get(columns, "preferred_output"));
    json_object_set(usual, "rejected", json_object_get(columns, "non_preferred_output"));
    if (json_is_object(input)) {
        json_object_del(usual, "input");
        json_object_update(usual, input);
    }
    json_decref(input);
    return usual;
}

bool row_has_shape(const json_t *columns, const struct row_rules *rules, struct error *error) {
    json_t *usual = with_usual_names(columns);
    bool found = find_shape(usual, rules, error) != NULL;
    json_decref(usual);
    return found;
}

static bool read_columns(const struct reader *reader, const struct shape *shape) {
    switch (shape->kind) {
    case SHAPE_IDS:
        reader->row->prompt_ids = structure_read(columns_get(reader->columns, "prompt_ids"));
        return true;
    case SHAPE_PROMPT:
        return read_prompt(reader, shape->needs[0]);
    case SHAPE_WHOLE:
        return read_whole(reader, shape->needs[0]);
    case SHAPE_ALPACA:
        return read_alpaca_prompt(reader) && read_completion(reader, "output");
    case SHAPE_COMPLETION:
        return read_prompt(reader, "prompt") && read_completion(reader, "completion");
    default:
        return read_pair(reader);
    }
}

// Whether strings that are said to the model become messages.
static bool decide_chat(const struct row_rules *rules, bool *conversation, struct error *error) {
    if (rules->chat == SWITCH_AUTO) {
        error_set(error, "the prompt is a string, and the tokenizer has a chat template");
        return error_hint(error, "set data.chat to true to make it a user's turn, or to false "
                                 "to leave it raw");
    }
    *conversation = rules->chat == SWITCH_ON;
    if (*conversation || !rules->system)
        return true;
    error_set(error, "data.system is set, but the prompt is raw text");
    return error_hint(error, "set data.chat to true, or remove data.system");
}

static bool read_variables(const struct reader *reader, bool conversation) {
    struct row *row = reader->row;
    if (!conversation) {
        if (row_length(row->prompt) && columns_has_value(columns_get(reader->columns, "tools")))
            notices_add(&row->notices,
                        "\"tools\" is set, but raw text goes through no chat template");
        return true;
    }
    row->variables = messages_variables(reader->columns, reader->error);
    row->elaborate |= json_object_size(row->variables) > 0;
    return row->variables != NULL;
}

static bool arrange(const struct reader *reader, const struct shape *shape) {
    struct row *row = reader->row;
    enum row_use use = reader->rules->use;
    bool asks = json_is_string(row->prompt), whole = shape->kind == SHAPE_WHOLE && !row->prompt;
    bool conversation = json_is_array(row->prompt) || json_is_array(row->completions[0]) ||
                        json_is_array(row->completions[1]);
    if (!conversation && prompt_separate_strings(row, shape->kind == SHAPE_CHOSEN, use) &&
        !decide_chat(reader->rules, &conversation, reader->error))
        return false;
    if (use == USE_PROMPT && row->completion_count == 0 && row_length(row->prompt) == 0)
        return error_set(reader->error, "the prompt is empty");
    row->unfinished = row_is_unfinished(row->prompt);
    if (conversation)
        prompt_make_messages(row);
    if (conversation && row->completion_count > 0 && !whole)
        prompt_separate_messages(row);
    row->elaborate |= row->unfinished;
    if (use == USE_PROMPT && row_length(row->prompt) == 0)
        return error_set(reader->error, "\"chosen\" and \"rejected\" share no prompt");
    if ((USED_BY(use) & PAIR_USES) && row_length(row->prompt) == 0 &&
        json_object_size(reader->columns) > 2)
        notices_add(&row->notices, "the pair has no prompt; if another column holds it, name that "
                                   "in data.columns");
    preamble_add_history(row, reader->columns, use,
                         conversation && asks && json_array_size(row->prompt) == 1);
    if (conversation)
        preamble_add_system(row, reader->columns, reader->rules->system);
    return read_variables(reader, conversation);
}

bool row_read(const json_t *columns, const struct row_rules *rules, struct row *row,
              struct error *error) {
    *row = (struct row){0};
    json_t *usual = with_usual_names(columns);
    struct reader reader = {usual, rules, row, error};
    const struct shape *shape = find_shape(usual, rules, error);
    bool ok = shape && read_columns(&reader, shape) &&
              (row->prompt_ids || arrange(&reader, shape)) &&
              unused_check(usual, rules, row, error);
    int wanted = rules->use == USE_PROMPT ? 0 : USED_BY(rules->use) & PAIR_USES ? 2 : 1;
    while (row->completion_count > wanted)
        row_replace(&row->completions[--row->completion_count], NULL);
    json_decref(usual);
    return ok;
}
