// Brings the many shapes of a row to one: a prompt, and up to two completions that follow it.
#pragma once

#include "coordinator/config/config.h"

// What a task wants of a row.
enum row_use { USE_SFT, USE_REWARD, USE_DPO, USE_PROMPT, USE_SCORE };

#define USED_BY(use) (1U << (use))
enum { PAIR_USES = USED_BY(USE_REWARD) | USED_BY(USE_DPO) };

enum row_use row_use_of(enum task task);

struct row_rules {
    enum row_use use;
    enum config_switch chat; // SWITCH_AUTO refuses string prompts
    const char *system;
    bool lenient;   // as in dataset_request
    bool templated; // data.prompt_template has made "prompt", so only shapes that read it will do
    bool has_episodes;
};

// The prompt and the completions are all strings, or all lists of messages. A completion never
// repeats the prompt, which is empty for a plain text or a whole conversation.
struct row {
    json_t *prompt;
    json_t *completions[2];
    int completion_count;
    json_t *variables;  // of a conversation, for the chat template; may be NULL
    json_t *prompt_ids; // an array, in place of all the above
    json_t *notices;
    bool unfinished; // the prompt ends within a turn of the assistant, which what follows continues
    bool elaborate;  // as in dataset_counts
};

// Whether there are the columns of some shape that the task takes.
bool row_has_shape(const json_t *columns, const struct row_rules *rules, struct error *error);

// On failure too, the caller frees `row`.
bool row_read(const json_t *columns, const struct row_rules *rules, struct row *row,
              struct error *error);
void row_free(struct row *row);

// A list of one message.
json_t *row_turn(const char *role, json_t *content);

// The string itself, or the contents of the messages with a blank line between them.
json_t *row_plain_text(const json_t *text);

// Whether the last of the messages is the assistant's, and waits for no tool.
bool row_is_unfinished(const json_t *prompt);

size_t row_length(const json_t *text);           // in bytes of a string, or in messages
json_t *row_trimmed(const json_t *string);       // a new string; empty for any other value
void row_replace(json_t **place, json_t *value); // takes the reference
