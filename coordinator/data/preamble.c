// Reads a row's system message and its earlier exchanges.
#include "coordinator/data/preamble.h"

#include "coordinator/data/columns.h"
#include "coordinator/data/messages.h"
#include "coordinator/data/notices.h"
#include "coordinator/text/message.h"

// LLaMA-Factory's earlier exchanges, [[question, answer], ...], as messages. A column that is
// anything else gives none.
static json_t *read_history(const json_t *columns) {
    json_t *pairs = structure_read(columns_find(columns, "history")), *messages = json_array();
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        json_t *question, *answer;
        if (json_unpack(json_array_get(pairs, i), "[oo!]", &question, &answer) != 0 ||
            !json_is_string(question) || !json_is_string(answer)) {
            json_array_clear(messages);
            break;
        }
        json_array_append_new(messages, json_pack("{ss sO}", "role", "user", "content", question));
        json_array_append_new(messages,
                              json_pack("{ss sO}", "role", "assistant", "content", answer));
    }
    json_decref(pairs);
    return messages;
}

void preamble_add_history(struct row *row, const json_t *columns, enum row_use use, bool fits) {
    json_t *history = read_history(columns);
    if (json_array_size(history) && fits) {
        row->elaborate = true;
        json_array_extend(history, row->prompt);
        row_replace(&row->prompt, json_incref(history));
        if (use == USE_SFT) {
            json_array_extend(history, row->completions[0]);
            row_replace(&row->completions[0], json_incref(history));
            row_replace(&row->prompt, json_array());
        }
    } else if (columns_has_value(history) || json_array_size(columns_find(columns, "history"))) {
        notices_add(&row->notices, "\"history\" is set, but it is used only as pairs of strings, "
                                   "before a string prompt with data.chat true");
    }
    json_decref(history);
}

void preamble_add_system(struct row *row, const json_t *columns, const char *job_system) {
    const json_t *opening = row_length(row->prompt) ? row->prompt : row->completions[0];
    json_t *text = columns_find(columns, "system");
    if (!json_string_length(text))
        text = columns_find(columns, "system_prompt");
    if (message_is_of(json_array_get(opening, 0), FAMILY_SYSTEM)) {
        row->elaborate |= !message_has_role(json_array_get(opening, 0), "system");
        return;
    }
    row->elaborate |= json_string_length(text) > 0;
    text = json_string_length(text) ? json_incref(text) : json_string(job_system);
    if (text)
        json_array_insert_new(row->prompt, 0,
                              json_pack("{ss so}", "role", "system", "content", text));
}
